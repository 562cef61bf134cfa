import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mssmplus_app.cohort.census import Census
from mssmplus_app.features import FeatureSet
from mssmplus_app.io.feature_files import ScanFiles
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


def census_of(root, names, records=None, **options):
    """``records`` are the feature sidecars of the first scans."""
    scans, sidecars = [parse_id(name) for name in names.split()], [{"gwc": each} for each in records or ()]
    files = {scan.name: ScanFiles(scan, {}, sidecars.pop(0) if sidecars else {}) for scan in scans}
    return Census(Sources(bids_dir=root, output_dir=root / "out", **options), files)


def look(root, names, extra=(), groups=("AD", "CN"), harmonize=None, **options):
    """The values of the scans that are named, in the order of the names."""
    census = census_of(root, names, **options)
    described = census.describe(FeatureSet(()), extra, {}, categories=[harmonize], diagnoses=groups)
    return replace(described, table=described.table.set_index("scan").loc[list(census.files)].reset_index())


def values(described, column):
    return described.table[column].astype(object).where(described.table[column].notna(), None).tolist()


def one_column(root, name, texts, about=None, **options):
    rows = " / ".join(f"sub-{number}|{text}" for number, text in enumerate(texts))
    write(root, "participants.tsv", f"participant_id|{name} / {rows}")
    write(root, "participants.json", {name: about or {}})
    return look(root, " ".join(map(str, range(len(texts)))), [name], **options)


def test_nothing_is_demanded(tmp_path):
    described = look(tmp_path, "01", ["site", "MMSE"])
    assert [values(described, name) for name in ("diagnosis", "age", "site", "vendor")] == [[None]] * 3 + [["unknown"]]
    assert described.notes == ("No table has a column MMSE.",)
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


@pytest.mark.parametrize("age", ["55-60", "999", "-4", "0", "inf", "old", "1950-03-01"])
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
        ("diagnosis_bl|age_bl|SES / 01|AD|74|3", "diagnosis / ses-M000|n/a", [["AD", None], [74, 75.5]]),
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
        assert values(look(tmp_path, "01_ses-A", phenotype=places[:1] * (age == 1)), "age") == [age]
        place.unlink()


def test_rows_that_miss_their_scan_are_reported(tmp_path):
    table = write(tmp_path, "p.csv", "participant_id,session_id,age / 01,bl,70 / ,A,71 / 02,A,72")
    notes = look(tmp_path, "01_ses-A 02_ses-A", phenotype=table).notes
    assert notes == (
        "p.csv: lines without a valid participant_id are ignored: 3.",
        "p.csv has no row for sub-01_ses-A.",
    )
    with pytest.raises(InputError, match=r"p.csv matches no scan. Its visits are bl, and the scans are sub-01_ses-A"):
        look(tmp_path, "01_ses-A", phenotype=table)
    with pytest.raises(InputError, match=r"p.csv matches no one. It names 01, 02, and the scans are sub-x"):
        look(tmp_path, "x", phenotype=table)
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
    assert described.categories == {"diagnosis", "sex", "vendor", "site", "scanner", "software", "hand"}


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


@pytest.mark.parametrize("rows", ['01,70.5,"6,000"', "01;70,5;6.000", "01,\uff17\uff10\uff0e\uff15,6000"])
def test_the_tables_other_columns_explain_a_mark(tmp_path, rows):
    table = write(tmp_path, "p.csv", f"subject,age,volume / {rows}".replace(",", rows[2], 2))
    described = look(tmp_path, "01", ["volume"], phenotype=table)
    assert (values(described, "age"), values(described, "volume")) == ([70.5], [6000])


@given(st.lists(st.integers(-(10**9), 10**9), min_size=1, max_size=5), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_in_any_convention(tmp_path_factory, hundredths, marks):
    texts = [f"{number / 100:,.2f}".translate(str.maketrans(",.", marks)) for number in hundredths]
    described = one_column(tmp_path_factory.mktemp("study"), "volume", texts)
    assert values(described, "volume") == [number / 100 for number in hundredths]


EDUCATION = ["16", "11", "13", "15", "8", "20", "12", "16"]


@pytest.mark.parametrize("code", ["99", "88", "-4", "-1", "999", "9999", "-999", "99.0", "888.8"])
def test_a_code_for_a_missing_value_stops_with_its_line(tmp_path, code):
    with pytest.raises(InputError, match=f"line 10: EDUC is '{code}', far from"):
        one_column(tmp_path, "EDUC", [*EDUCATION, code])


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("age", "61 65 70 72 75 79 88 99"),
        ("score", "80 85 90 91 95 88 99 100"),
        ("z", "-1 -4 -2.5 0.3 1.2 2 -0.4 0.1"),
        ("change", "-1 -3 -5 0 2 1 4 0 1"),
        ("side", "-1 0 1 1 0 -1 0 1 0"),
        ("sign", "-1 1 1 1 1 1 -1 -1"),
    ],
)
def test_true_values_that_look_like_codes_stay(tmp_path, name, texts):
    assert values(one_column(tmp_path, name, texts.split()), name) == list(map(float, texts.split()))


def test_the_sidecar_settles_a_code(tmp_path):
    texts = [*EDUCATION, "99"]
    assert values(one_column(tmp_path, "EDUC", texts, {"Levels": {"99": "Unknown"}}), "EDUC")[-2:] == [16, None]
    assert values(one_column(tmp_path, "EDUC", texts, {"Maximum": 100}), "EDUC")[-1] == 99
    with pytest.raises(InputError, match="line 10"):  # the other people's rows tell, although they are not analysed
        write(tmp_path, "participants.json", {})
        look(tmp_path, "8", ["EDUC"], participant_label="8")


def test_dates_are_times_and_other_personal_texts_are_refused(tmp_path):
    described = one_column(tmp_path, "scanned", ["2011-01-01", "2011-07-02", "2013-01-01T09:00:00"])
    assert values(described, "scanned") == pytest.approx([2011, 2011.5, 2013], abs=0.004)
    described = one_column(tmp_path, "code", [f"MR{number}" for number in (*range(9), 1)])
    with pytest.raises(InputError, match=r"code has a different text for almost everyone \(9 values for 10 people"):
        described.require_repeated("code", described.table)


def test_tables_elsewhere_in_the_dataset(tmp_path):
    write(tmp_path, "participants.tsv", "participant_id|group / sub-01|CN")
    write(tmp_path, "phenotype/demographics.tsv", "participant_id|age / sub-01|72.5")
    write(tmp_path, "phenotype/broken.tsv", "question|answer / 1|2")
    write(tmp_path, "sessions.tsv", "participant_id|session_id|diagnosis / sub-01|ses-M000|MCI / sub-01|ses-M024|AD")
    described = look(tmp_path, "01_ses-M000 01_ses-M024")
    assert [values(described, "diagnosis"), values(described, "age")] == [["MCI", "AD"], [72.5, 74.5]]
    assert "phenotype/broken.tsv is ignored" in described.notes[0]


def test_several_tables_and_named_identifiers(tmp_path):
    first = write(tmp_path, "a.csv", "Patient,Event,dx / 01,y2,AD / 01,baseline,n/a")
    second = write(tmp_path, "b.csv", "subject,dx,MMSE / 01,MCI,27")
    column = {"participant_id": "patient", "session_id": "event"}
    described = look(tmp_path, "01_ses-M000 01_ses-M024", ["mmse"], phenotype=[first, second], column=column)
    assert [values(described, "diagnosis"), values(described, "mmse")] == [["MCI", "AD"], [27, 27]]
    assert described.notes[-1].startswith("a.csv, b.csv each have diagnosis")
    described = look(tmp_path, "01_ses-M000 01_ses-M024", phenotype=[second, first], column=column)
    assert values(described, "diagnosis") == ["MCI", "MCI"]
    with pytest.raises(InputError, match="--column participant_id=COLUMN"):
        look(tmp_path, "01", phenotype=first)


@pytest.mark.parametrize(
    ("column", "identifier", "label"),
    [
        ("participant_id", "002_S_9001", "ADNI002S9001"),
        ("PTID", "002_S_9001", "002S9001"),
        ("participant_id", "sub-ADNI002S9001", "002S9001"),
        ("RID", "295", "ADNI002S0295"),
        ("ID", "OAS1_0001_MR1", "OASIS10001"),
        ("subject", "pat-07", "pat07"),
        ("subject", "7.0", "7"),
    ],
)
def test_identifiers_match_their_labels(tmp_path, column, identifier, label):
    write(tmp_path, "participants.tsv", f"participant_id|diagnosis / sub-{label}|CN / sub-70|CN")
    table = write(tmp_path, "revised.csv", f"{column},DX / {identifier},AD")
    assert values(look(tmp_path, f"{label} 70", phenotype=table), "diagnosis") == ["AD", "CN"]
    assert values(look(tmp_path, f"{label} 70", exclude=table), "reason") == ["listed in --exclude", None]


@pytest.mark.parametrize(
    "content",
    [
        "id,dx / OAS2_9001_MR2,AD / OAS2_9001_MR1,CN",
        "Subject ID,MRI ID,Visit,dx / OAS2_9001,OAS2_9001_MR2,2,AD / OAS2_9001,OAS2_9001_MR1,1,CN",
    ],
)
def test_a_table_or_a_list_may_name_a_visit_by_its_folder(tmp_path, content):
    table, listed = write(tmp_path, "people.csv", content), write(tmp_path, "bad.txt", "OAS2_9001_MR2")
    described = look(tmp_path, "OAS29001_ses-MR1 OAS29001_ses-MR2", phenotype=table, exclude=listed)
    assert values(described, "diagnosis") == ["CN", "AD"]
    assert values(described, "reason") == [None, "listed in --exclude"]


@pytest.mark.parametrize("last", ["Total", "MEAN:", "all people"])
def test_a_row_of_totals_is_no_person_who_was_left_out(tmp_path, last):
    table = write(tmp_path, "p.csv", f"id,dx,age / 01,AD,70 / 02,CN,72 / {last},,71")
    assert list(census_of(tmp_path, "01 02", phenotype=table).study.tables.people) == ["01", "02"]


def test_identifiers_that_collide_are_refused(tmp_path):
    table = write(tmp_path, "p.csv", "subject,dx / 1_23,AD / 12_3,AD")
    with pytest.raises(InputError, match="lines 2 and 3: '1_23' and '12_3' are both sub-123"):
        look(tmp_path, "123", phenotype=table)


ADNIMERGE = """RID,PTID,VISCODE,SITE,EXAMDATE,DX_bl,AGE,PTGENDER,ABETA,FLDSTRENG,Hippocampus,ICV,DX,Years_bl
9001,002_S_9001,m24,2,2013-03-01,LMCI,70.0,Female,,1.5 Tesla MRI,5000,1500000,Dementia,2.0
9001,002_S_9001,bl,2,2011-03-01,LMCI,70.0,Female,>1700,1.5 Tesla MRI,6000,1500000,MCI,0
9001,002_S_9001,m36,2,2014-03-01,LMCI,70.0,Female,,,,,Dementia,3.0
9001,002_S_9001,m06,2,2011-08-31,LMCI,70.0,Female,,,,,,0.5
9002,011_S_9002,bl,11,2012-01-15,AD,80.5,Male,640.2,3 Tesla MRI,4500,1500000,,0
9003,011_S_9003,bl,11,2012-02-15,SMC,66.1,Male,1200,3 Tesla MRI,7500,1500000,CN,0
"""
ADNI_SCANS = " ".join(
    f"ADNI{name}" for name in ("002S9001_ses-M000", "002S9001_ses-M006", "002S9001_ses-M024", "011S9002", "011S9003")
)


def test_adnimerge_as_downloaded(tmp_path):
    table = write(tmp_path, "ADNIMERGE.csv", ADNIMERGE)
    described = look(tmp_path, ADNI_SCANS, ["ABETA", "Hippocampus"], phenotype=table)
    expected = {
        "age": [70, 70.5, 72, 80.5, 66.1],
        "years": [0, 0.5, 2, 0, 0],
        "hippocampus": [0.004, None, 1 / 300, 0.003, 0.005],
        "Hippocampus": [6000, None, 5000, 4500, 7500],
        "field_strength": [1.5, None, 1.5, 3, 3],
        "ABETA": [1700, None, None, 640.2, 1200],
    }
    for name, numbers in expected.items():
        np.testing.assert_allclose(described.table[name], np.array(numbers, float), rtol=0.003, err_msg=name)
    assert values(described, "sex") == list("FFFMM") and values(described, "site") == ["2"] * 3 + ["11"] * 2
    assert values(described, "age_source")[2] == "ADNIMERGE.csv:AGE + 2 years"
    visits = census_of(tmp_path, ADNI_SCANS, phenotype=table).study.visits(["MCI", "AD"])
    assert visits["years"].round(1).tolist()[:4] == [0, 0.5, 2, 3] and visits["diagnosis"][3] == "AD"


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        (("AD", "CN"), ["MCI", None, "AD", "AD", "CN"]),
        (("dementia", "CN"), ["MCI", None, "dementia", "dementia", "CN"]),
        (("EMCI,LMCI", "SMC"), ["LMCI", None, "AD", "AD", "SMC"]),
    ],
)
def test_adnis_diagnoses_take_the_names_that_are_asked_about(tmp_path, groups, expected):
    table = write(tmp_path, "ADNIMERGE.csv", ADNIMERGE)
    assert values(look(tmp_path, ADNI_SCANS, groups=groups, phenotype=table), "diagnosis") == expected


def test_facts_come_from_sidecars_and_a_users_column_wins(tmp_path):
    record = {
        "Software": "FastSurfer 2.3.0",
        "VoxelSize": 0.8,
        "MagneticFieldStrength": 2.89362,
        "Volumes": {"etiv_mm3": 1.6e6, "hippocampus_mm3": 8000.0},
        "Means": {"thickness": 2.5},
        "Quality": {"Figures": {"SurfaceHoles": 31}},
    }
    write(tmp_path, "sub-2/anat/sub-2_T1w.json", {"MagneticFieldStrength": 1.494, "ManufacturersModelName": "Avanto"})
    records = [record, {"FreeSurferVersion": "7.4.1"}]
    described = look(tmp_path, "1 2", records=records)
    expected = {
        "software": ["FastSurfer 2", "FreeSurfer 7"],
        "field_strength": [3, 1.5],
        "scanner": [None, "Avanto"],
        "voxel_mm": [0.8, None],
        "hippocampus": [0.005, None],
        "mean_thickness": [2.5, None],
        "surface_holes": [31, None],
    }
    assert {name: values(described, name) for name in expected} == expected
    assert not described.notes and "site_source" not in described.table

    write(
        tmp_path, "participants.tsv", "participant_id|field_strength|hippocampus|etiv_mm3 / 1|1.5T|n/a|x / 2|n/a|3.1|y"
    )
    described = look(tmp_path, "1 2", records=records)
    assert [values(described, name) for name in ("field_strength", "hippocampus")] == [[1.5, 1.5], [None, 3.1]]


def test_a_fault_in_a_column_that_nobody_asks_about_harms_nothing(tmp_path):
    write(
        tmp_path, "participants.tsv", "participant_id|etiv_mm3|MMSE / 1|1500|30 / 2|1400|28 / 3|1450|12 / 4|lost|oops"
    )
    (note,) = look(tmp_path, "1 2 3 4").notes
    assert note.startswith("Some values of etiv_mm3 are left empty. participants.tsv, line 5")


@pytest.mark.parametrize("name", ["sub-2/sub-2_sessions.tsv", "sub-2/sub-2_scans.tsv", "sub-2/anat/sub-2_T1w.json"])
def test_a_persons_unreadable_file_stops_the_run_only_if_they_are_used(tmp_path, name):
    write(tmp_path, name, "")
    assert values(look(tmp_path, "1 2", exclude=write(tmp_path, "bad.txt", "2")), "reason")[0] is None
    with pytest.raises(InputError, match=name):
        look(tmp_path, "1 2")


def test_another_machine_of_the_same_model_is_another_scanner(tmp_path):
    for session, serial in {"1": "167024", "2": "66012", "3": "167024"}.items():
        sidecar = {"ManufacturersModelName": "Prisma", "DeviceSerialNumber": serial}
        write(tmp_path, f"sub-1/ses-{session}/anat/sub-1_ses-{session}_T1w.json", sidecar)
    assert values(look(tmp_path, "1_ses-1 1_ses-2 1_ses-3"), "scanner") == ["Prisma", "Prisma (machine 2)", "Prisma"]


@pytest.mark.parametrize(("header", "column"), [("SITE", {}), ("site_id", {}), ("clinic", {"site": "clinic"})])
def test_sites_under_any_name_are_categories(tmp_path, header, column):
    write(tmp_path, "participants.tsv", f"participant_id|{header} / 1|2 / 2|11.0 / 3|941")
    assert values(look(tmp_path, "1 2 3", column=column), "site") == ["2", "11", "941"]


def test_one_image_under_two_labels_is_one_person(tmp_path):
    images = {"a": {"1": "x"}, "b": {"1": "x", "2": "y"}, "c": {"1": "z"}}
    for subject, own in images.items():
        record = {f"sub-{subject}_ses-{session}": {"Images": [image]} for session, image in own.items()}
        write(tmp_path, f"out/sub-{subject}/.origin.json", record)
    scans = "a_ses-1 b_ses-1 b_ses-2 c_ses-1"
    write(tmp_path, "participants.tsv", "participant_id|diagnosis / a|AD / b|AD / c|CN")
    assert values(look(tmp_path, scans), "reason") == [
        None,
        "duplicate of sub-a_ses-1: their T1w image is the same",
        "the same person as sub-a, since another scan is a duplicate",
        None,
    ]
    write(tmp_path, "participants.tsv", "participant_id|diagnosis / a|AD / b|CN / c|CN")
    *conflicts, other = values(look(tmp_path, scans), "reason")
    assert all("different diagnoses, sub-a_ses-1 (AD), sub-b_ses-1 (CN)" in each for each in conflicts) and not other
    assert values(look(tmp_path, scans, exclude=write(tmp_path, "bad.txt", "sub-b")), "reason")[0] is None
