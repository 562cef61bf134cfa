"""Each visit's time, and what follows from it: the order, the baseline and later ages."""

from datetime import date, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_phenotype import census_of, look, values, write

from mssmplus_app.messages import InputError

BASELINE = "participant_id|diagnosis_bl|age_bl / sub-x|CN|70"


def timeline(root, sessions, **options):
    """Label, years, age and diagnosis of sub-x's scans, in the census's order."""
    names = " ".join(f"x_ses-{session}" for session in sessions)
    table = look(root, " ".join(census_of(root, names, **options).names), **options).table
    table = table[["session_id", "years", "age", "diagnosis"]].round(2).astype(object)
    return [(label[4:], *rest) for label, *rest in table.where(table.notna(), None).to_numpy()]


def sessions_table(root, column, cells):
    rows = " / ".join(f"ses-{label}|{cell}" for label, cell in cells.items())
    write(root, "sub-x/sub-x_sessions.tsv", f"session_id|{column} / {rows}")


@pytest.mark.parametrize(
    "labels", ["scmri m06", "v02 init", "4sc 4m12", "initial followup", "test retest", "preop postop", "M024 M000"]
)
def test_dates_order_the_visits(tmp_path, labels):
    first, second = labels.split()
    write(tmp_path, "participants.tsv", BASELINE)
    sessions_table(tmp_path, "acq_time", {second: "2016-03-01T09:00:00", first: "2011-03-01T09:00:00"})
    assert timeline(tmp_path, [second, first]) == [(first, 0, 70, "CN"), (second, 5, 75, None)]


@pytest.mark.parametrize(
    ("label", "years"),
    {
        **{"M024": 2, "m24": 2, "m06": 0.5, "month24": 2, "24m": 2, "y4": 4, "1yr": 1, "d3025": 8.28},
        **dict.fromkeys(["4m24", "followup", "tp2", "wave2", "02", "retest"]),
    }.items(),
)
def test_a_follow_up_never_takes_the_baselines_values(tmp_path, label, years):
    write(tmp_path, "participants.tsv", BASELINE)
    assert timeline(tmp_path, [label]) == [(label, years, years and 70 + years, None)]


@pytest.mark.parametrize("label", ["M000", "bl", "sc", "1", "wave1", "d0000", "A", "mri", "20110301"])
def test_an_only_visit_is_the_baseline(tmp_path, label):
    write(tmp_path, "participants.tsv", BASELINE)
    assert timeline(tmp_path, [label]) == [(label, 0, 70, "CN")]


def test_a_later_age_is_worked_out_or_unknown(tmp_path):
    write(tmp_path, "participants.tsv", "participant_id|diagnosis|age / sub-x|AD|70")
    assert timeline(tmp_path, ["M096", "M000"]) == [("M000", 0, 70, "AD"), ("M096", 8, 78, "AD")]
    assert timeline(tmp_path, ["10", "2", "1"]) == [
        ("1", 0, 70, "AD"),
        ("2", None, None, "AD"),
        ("10", None, None, "AD"),
    ]
    assert timeline(tmp_path, ["20130301", "20110301"])[1] == ("20130301", 2, 72, "AD")


def test_ages_order_visits_and_labels_refine_whole_years(tmp_path):
    sessions_table(tmp_path, "age", {"north": 73.5, "south": 71})
    assert timeline(tmp_path, ["north", "south"]) == [("south", 0, 71, None), ("north", 2.5, 73.5, None)]
    sessions_table(tmp_path, "age", {"M000": 70, "M006": 70, "M018": 71})
    assert [years for _, years, *_ in timeline(tmp_path, ["M000", "M006", "M018"])] == [0, 0.5, 1.5]


def test_a_label_fills_the_gap_between_dates(tmp_path):
    sessions_table(tmp_path, "acq_time", {"M000": "2011-03-01", "M012": "n/a", "M024": "2013-03-01"})
    assert [years for _, years, *_ in timeline(tmp_path, ["M024", "M012", "M000"])] == [0, 1, 2]


def test_a_column_of_days_is_a_clock_only_if_it_starts_at_zero(tmp_path):
    sessions_table(tmp_path, "days", {"1": 0, "2": 457})
    assert [years for _, years, *_ in timeline(tmp_path, ["1", "2"])] == [0, 1.25]
    sessions_table(tmp_path, "days", {"1": 40, "2": 12})
    assert [row[:2] for row in timeline(tmp_path, ["1", "2"])] == [("1", 0), ("2", None)]


def test_an_unknown_order_stops_only_if_it_matters(tmp_path):
    write(tmp_path, "participants.tsv", BASELINE)
    with pytest.raises(InputError, match=r"Nothing tells the order of sub-x's visits \(.*ses-init"):
        timeline(tmp_path, ["v02", "init"])
    write(tmp_path, "participants.tsv", "participant_id|diagnosis / sub-x|CN")
    assert [diagnosis for *_, diagnosis in timeline(tmp_path, ["v02", "init"])] == ["CN", "CN"]
    sessions_table(tmp_path, "diagnosis", {"v02": "CN", "init": "AD"})
    with pytest.raises(InputError, match="Nothing tells the order"):
        timeline(tmp_path, ["v02", "init"])


@pytest.mark.parametrize(
    "dates",
    ["3/1/2011 9/30/2012", "01.03.2011 30.09.2012", "01-Mar-2011 30-Sep-2012", "2011/03/01 2012/09/30", "40603 41182"],
)
def test_dates_as_spreadsheets_save_them(tmp_path, dates):
    sessions_table(tmp_path, "EXAMDATE", dict(zip(["one", "another"], dates.split(), strict=True)))
    assert [row[:2] for row in timeline(tmp_path, ["another", "one"])] == [("one", 0), ("another", 1.59)]


def test_dates_with_two_readings_are_not_guessed(tmp_path):
    write(tmp_path, "participants.tsv", BASELINE)
    sessions_table(tmp_path, "acq_time", {"one": "01/03/2011", "another": "02/01/2011"})
    with pytest.raises(InputError, match=r"line \d: acq_time is .* either the day or the month"):
        timeline(tmp_path, ["one", "another"])


@pytest.mark.parametrize(("column", "label"), [("VISCODE", "m24"), ("Visit", "y2"), ("timepoint", "Month 24")])
def test_a_tables_visit_reaches_its_own_scan(tmp_path, column, label):
    sessions_table(tmp_path, "diagnosis", {"M000": "MCI", "M024": "MCI"})
    table = write(tmp_path, "p.csv", f"participant_id,{column},DX / sub-x,{label},AD")
    assert [row[-1] for row in timeline(tmp_path, ["M000", "M024"], phenotype=table)] == ["MCI", "AD"]
    write(tmp_path, "participants.tsv", "participant_id|diagnosis / sub-y|MCI")
    write(tmp_path, "p.csv", f"participant_id,{column},DX / sub-y,{label},AD")
    assert values(look(tmp_path, "y", phenotype=table), "diagnosis") == ["MCI"]


@pytest.mark.parametrize(("label", "sessions"), [("1", ["M000", "M024"]), ("bl", ["01", "02"])])
def test_the_first_count_is_the_baseline(tmp_path, label, sessions):
    table = write(tmp_path, "p.csv", f"subject,visit,dx / x,{label},MCI")
    assert [row[-1] for row in timeline(tmp_path, sessions, phenotype=table)] == ["MCI", None]


def test_clinical_visits_find_their_scans_by_date(tmp_path):
    rows = "x,2011-02-10,MCI / x,2012-03-01,MCI / x,2013-04-01,AD"
    table = write(tmp_path, "p.csv", f"subject,visit_date,dx / {rows}")
    found = timeline(tmp_path, ["20110301", "20130301", "20150301"], phenotype=table)
    assert [row[-1] for row in found] == ["MCI", "AD", None]


def test_screenings_and_questionnaires_do_not_move_the_baseline(tmp_path):
    write(tmp_path, "participants.tsv", BASELINE)
    write(tmp_path, "phenotype/diary.tsv", "participant_id|date|mood / sub-x|2010-01-01|3 / sub-x|2010-01-02|4")
    rows = "x,sc,2011-01-10,CN / x,bl,2011-03-01,CN / x,m12,2012-04-01,MCI"
    table = write(tmp_path, "p.csv", f"PTID,VISCODE2,EXAMDATE,DX / {rows}")
    assert timeline(tmp_path, ["M000", "M012"], phenotype=table) == [
        ("M000", 0, 70, "CN"),
        ("M012", 1.09, 71.09, "MCI"),
    ]
    sessions_table(tmp_path, "acq_time", {"M000": "1901-03-01", "M012": "1902-03-01"})  # shifted, as BIDS advises
    assert [row[1] for row in timeline(tmp_path, ["M000", "M012"], phenotype=table)] == [0, 1]


def test_an_age_that_is_repeated_in_every_row_is_the_baselines(tmp_path):
    sessions_table(tmp_path, "age", dict.fromkeys(["M000", "M006", "M012"], 70.3))
    assert [row[2] for row in timeline(tmp_path, ["M000", "M006", "M012"])] == [70.3, 70.8, 71.3]


LABELS = ["M000", "m06", "y2", "init", "v02", "retest", "wave3", "zeta", "4m12", "B"]


@given(
    st.permutations(LABELS),
    st.lists(st.integers(40, 900), min_size=1, max_size=4),
    st.sampled_from(["acq_time", "age", "Years_bl"]),
    st.booleans(),
    st.randoms(),
)
def test_labels_and_row_order_never_overrule_the_times(tmp_path_factory, labels, gaps, clock, in_one_table, random):
    root, days = tmp_path_factory.mktemp("study"), [sum(gaps[:count]) for count in range(len(gaps) + 1)]
    times = {
        "acq_time": [date(2011, 3, 1) + timedelta(each) for each in days],
        "age": [round(70.1 + each / 365.25, 4) for each in days],
        "Years_bl": [round(each / 365.25, 4) for each in days],
    }[clock]
    labels = labels[: len(days)]
    rows = [
        f"sub-x|ses-{label}|{time}|stage{stage}" for stage, (label, time) in enumerate(zip(labels, times, strict=True))
    ]
    random.shuffle(rows)
    name = "sessions.tsv" if in_one_table else "sub-x/sub-x_sessions.tsv"
    write(root, name, " / ".join([f"participant_id|session_id|{clock}|diagnosis", *rows]))
    write(root, "participants.tsv", "participant_id|age_bl / sub-x|70.1")

    found = timeline(root, random.sample(labels, len(labels)))

    assert [(row[0], row[3]) for row in found] == [(label, f"stage{stage}") for stage, label in enumerate(labels)]
    for position in (1, 2):  # years and ages advance by the true gaps
        steps = [row[position] - found[0][position] for row in found]
        assert steps == pytest.approx([each / 365.25 for each in days], abs=0.011)
