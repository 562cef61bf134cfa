import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mssmplus_app.cohort.phenotype import describe
from mssmplus_app.io.scans import parse_id
from mssmplus_app.messages import InputError
from mssmplus_app.options import Sources


def write(root, name, content):
    """A table from text with | for a tab and ' / ' for a line break, or JSON from a dict."""
    path = root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        json.dumps(content) if isinstance(content, dict) else content.replace("|", "\t").replace(" / ", "\n")
    )
    return path


def look(root, names, extra=(), groups=("AD", "CN"), harmonize=None, **options):
    scans = [parse_id(name) for name in names.split()]
    return describe(
        scans,
        Sources(bids_dir=root, output_dir=root / "out", **options),
        extra,
        categories=[harmonize],
        diagnoses=groups,
    )


def values(described, column):
    return described.table[column].astype(object).where(described.table[column].notna(), None).tolist()


def one_column(root, name, texts, about=None, **options):
    rows = " / ".join(f"sub-{number}|{text}" for number, text in enumerate(texts))
    write(root, "participants.tsv", f"participant_id|{name} / {rows}")
    write(root, "participants.json", {name: about or {}})
    return look(root, " ".join(map(str, range(len(texts)))), [name], **options)


def test_nothing_is_demanded(tmp_path):
    described = look(tmp_path, "01", ["site"])
    assert [values(described, name) for name in ("diagnosis", "age", "site", "vendor")] == [[None]] * 3 + [["unknown"]]
    assert described.notes == ("No table has a column site.",)
    assert look(tmp_path, "").table.empty


def test_spreadsheet_habits(tmp_path):
    table = write(
        tmp_path, "p.csv", "Our study / Subject;Group;Age;Gender / 02;cn;68;Male / 01;ad ;71,5;f / 03;AD;;female"
    )
    described = look(tmp_path, "01 02 03", phenotype=table)
    assert values(described, "diagnosis") == ["AD", "CN", "AD"]
    assert values(described, "age") == [71.5, 68, None]
    assert values(described, "sex") == ["F", "M", "F"]


def test_ages(tmp_path):
    described = one_column(tmp_path, "age", ["71.5", "89+", "n/a", "", "071Y"])
    assert values(described, "age") == [71.5, 89, None, None, 71]
    assert "age" not in described.categories
    assert "capped" in described.table["age_source"][1] and "sub-1" in described.notes[0]
    assert values(one_column(tmp_path, "age", ["840"], {"Units": "month"}), "age") == [70]


@pytest.mark.parametrize("age", ["55-60", "999", "-4", "inf", "old", "1950-03-01"])
def test_impossible_age_names_its_row(tmp_path, age):
    with pytest.raises(InputError, match=f"participants.tsv, line 3: age is '{age}'"):
        one_column(tmp_path, "age", ["70", age])


def test_codes_come_from_levels_and_are_never_guessed(tmp_path):
    assert values(one_column(tmp_path, "sex", ["1", "2"]), "sex") == ["1", "2"]
    levels = {"Levels": {"1": "women", "2": {"Description": "Male"}}}
    assert values(one_column(tmp_path, "sex", ["1.0", "2"], levels), "sex") == ["F", "M"]
    levels = {"Levels": {"1": "AD", "2": "CN"}}
    assert values(one_column(tmp_path, "diagnosis", ["1", "2"], levels), "diagnosis") == ["AD", "CN"]
    assert values(one_column(tmp_path, "diagnosis", ["1", "2"], levels, groups=("1", "2")), "diagnosis") == ["1", "2"]
    with pytest.raises(InputError, match="a code for '16-20'"):
        one_column(tmp_path, "age", ["4"], {"Levels": {"4": "16-20"}})


def test_vendors_from_sidecars(tmp_path):
    makers = [
        "SIEMENS",
        "Siemens Healthineers",
        "GE MEDICAL SYSTEMS",
        "General Electric",
        "Philips Healthcare",
        "Gemini",
    ]
    for number, maker in enumerate(makers):
        write(tmp_path, f"sub-{number}/anat/sub-{number}_T1w.json", {"Manufacturer": maker})
    expected = ["Siemens", "Siemens", "GE", "GE", "Philips", "Gemini", "unknown"]
    assert values(look(tmp_path, "0 1 2 3 4 5 6"), "vendor") == expected


def test_a_row_for_each_session(tmp_path):
    rows = "participant_id|session_id|age|sex / 01|ses-A|70|F / 01|B|71|n/a / 01|ses-A|70.0|female / 01|C|999|F"
    write(tmp_path, "participants.tsv", rows)
    described = look(tmp_path, "01_ses-B 01_ses-A")
    assert (values(described, "age"), values(described, "sex")) == ([71, 70], ["F", "F"])
    write(tmp_path, "participants.tsv", rows + " / 01|A|75|F")
    with pytest.raises(InputError, match="lines 2 and 6: sub-01_ses-A has age '70' and '75'"):
        look(tmp_path, "01_ses-A")


@pytest.mark.parametrize("columns", ["diagnosis_sc|age_bl", "diagnosis|age"])
def test_visits_win_and_baseline_fills_only_the_baseline(tmp_path, columns):
    write(tmp_path, "participants.tsv", f"participant_id|{columns} / sub-01|LMCI|70")
    visits = "session_id|diagnosis|age / ses-M024|AD|72 / ses-M000|MCI|n/a / ses-M012|n/a|71"
    write(tmp_path, "sub-01/sub-01_sessions.tsv", visits)

    described = look(tmp_path, "01_ses-M000 01_ses-M012 01_ses-M024")

    assert values(described, "diagnosis") == ["MCI", None, "AD"]
    assert values(described, "age") == [70, 71, 72]
    assert values(described, "age_source")[:2] == [
        f"participants.tsv:{columns.split('|')[1]}",
        "sub-01_sessions.tsv:age",
    ]
    assert values(look(tmp_path, "01_ses-M012"), "diagnosis") == [None]


@pytest.mark.parametrize(
    ("participants", "sessions", "expected"),
    [
        ("sex / 01|F", "diagnosis|age / ses-M000|AD|74 / ses-M018|AD|75", [["AD", "AD"], [74, 75]]),
        ("diagnosis_bl|age_bl|SES / 01|AD|74|3", "diagnosis / ses-M000|n/a", [["AD", None], [74, None]]),
        ("diagnosis|age / 01|CON|74", "age / ses-M000|74 / ses-M018|75", [["CON", "CON"], [74, 75]]),
    ],
    ids=["AIBL", "OASIS-1", "NIFD"],
)
def test_clinica_layouts(tmp_path, participants, sessions, expected):
    write(tmp_path, "participants.tsv", f"participant_id|{participants}")
    write(tmp_path, "sub-01/sub-01_sessions.tsv", f"session_id|{sessions}")
    described = look(tmp_path, "01_ses-M000 01_ses-M018")
    assert [values(described, "diagnosis"), values(described, "age")] == expected


def test_order_of_precedence(tmp_path):
    write(tmp_path, "sub-01/ses-A/anat/sub-01_ses-A_T1w.nii", "")
    places = [
        write(tmp_path, "p.tsv", "participant_id|age / 01|1"),
        write(
            tmp_path, "sub-01/ses-A/sub-01_ses-A_scans.tsv", "filename|age / x_bold.nii|9 / anat/sub-01_ses-A_T1w.nii|2"
        ),
        write(tmp_path, "sub-01/sub-01_sessions.tsv", "session_id|age / ses-A|3"),
        write(tmp_path, "participants.tsv", "participant_id|age / 01|4"),
    ]
    for age, place in enumerate(places, 1):
        assert values(look(tmp_path, "01_ses-A", phenotype=places[0]), "age") == [age]
        place.unlink()


def test_rows_that_miss_their_scan_are_reported(tmp_path):
    table = write(tmp_path, "p.csv", "participant_id,session_id,age / 01,bl,70 / ,A,71")
    notes = look(tmp_path, "01_ses-A", phenotype=table).notes
    assert notes == (
        "p.csv: lines without a valid participant_id are ignored: 3.",
        "p.csv has no row for sub-01_ses-A.",
    )
    write(tmp_path, "p.csv", "participant_id,age / 1,70")
    with pytest.raises(InputError, match=r"line 2.*'1'.*write sub-01"):
        look(tmp_path, "01", phenotype=table)


def test_column_option(tmp_path):
    write(tmp_path, "participants.tsv", "participant_id|diagnosis|a_stat|role / 01|AD|n/a|x / 02|CN|A+|y")
    assert values(look(tmp_path, "01 02", column={"diagnosis": "A_STAT"}), "diagnosis") == [None, "A+"]
    assert values(look(tmp_path, "01 02", ["arm"], column={"arm": "role"}), "arm") == ["x", "y"]
    with pytest.raises(InputError, match=r"no column amyloid.*a_stat"):
        look(tmp_path, "01", column={"diagnosis": "amyloid"})
    with pytest.raises(InputError, match="--column NAME=role"):
        look(tmp_path, "01", ["role"])
    with pytest.raises(InputError, match="none of diagnosis, age"):
        look(tmp_path, "01", column={"diagnsis": "a_stat"})


def test_which_columns_are_categories(tmp_path):
    codes = ["2", "11", "941"]
    assert values(one_column(tmp_path, "site", codes), "site") == codes
    assert values(one_column(tmp_path, "coil", codes, harmonize="coil"), "coil") == codes
    assert values(one_column(tmp_path, "coil", codes, {"Levels": {"2": "head"}}), "coil") == codes
    assert values(one_column(tmp_path, "coil", codes), "coil") == [2, 11, 941]
    described = one_column(tmp_path, "hand", ["Left", "left", "left", "<b>both</b>"])
    assert values(described, "hand") == ["left", "left", "left", "<b>both</b>"]
    assert described.categories == {"diagnosis", "sex", "vendor", "hand"}


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["28", "30", "17", "refused"], "line 5.*holds numbers"),
        (["1,534", "987"], "line 2.*decimal or group thousands"),
    ],
)
def test_doubtful_numbers_stop(tmp_path, texts, message):
    with pytest.raises(InputError, match=message):
        one_column(tmp_path, "score", texts)


@given(st.lists(st.integers(-(10**9), 10**9), min_size=1, max_size=5), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_in_any_convention(tmp_path_factory, hundredths, marks):
    texts = [f"{number / 100:,.2f}".translate(str.maketrans(",.", marks)) for number in hundredths]
    described = one_column(tmp_path_factory.mktemp("study"), "volume", texts)
    assert values(described, "volume") == [number / 100 for number in hundredths]
