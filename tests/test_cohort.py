import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mssmplus_app.app.settings import Settings
from mssmplus_app.cohort.roles import select_cohort
from mssmplus_app.io.bids import find_scans
from mssmplus_app.io.files import write_table
from mssmplus_app.io.scans import parse_id
from mssmplus_app.io.selection import read_people
from mssmplus_app.messages import InputError


def people(cases=20, controls=20, **columns):
    numbers = range(cases + controls)
    table = {
        "participant_id": [f"sub-{number:02}" for number in numbers],
        "diagnosis": ["AD"] * cases + ["CN"] * controls,
        "age": [60.0 + number * 7 % 20 for number in numbers],
        "sex": ["FM"[number % 2] for number in numbers],
    }
    return pd.DataFrame(table).assign(**columns)


def choose(root, table, problems=None, need_labels=True, extra=(), scans=None, **options):
    write_table(root / "participants.tsv", table)
    scans = list(read_people(root / "participants.tsv")) if scans is None else scans
    chosen = Settings(root, root / "out", "group", **options)
    return select_cohort(scans, chosen, problems or {}, need_labels=need_labels, extra=extra)


def reasons(cohort):
    return cohort.table.set_index("scan")["reason"].dropna().to_dict()


def named(cohort, role):
    return cohort.table["scan"][cohort.table["role"] == role].tolist()


def test_everyone_is_accounted_for(tmp_path):
    table = people()
    table.loc[3, "age"], table.loc[4, "diagnosis"], table.loc[5, "diagnosis"] = None, None, "NON AD dem"
    table.loc[0, "age"] = 999  # harmless, since the person has no scan
    (tmp_path / "sub-01/anat").mkdir(parents=True)
    (tmp_path / "sub-01/anat/sub-01_T1w.nii").touch()
    problems = {"sub-02": "duplicate of sub-06", "sub-98": "missing file"}

    cohort = choose(tmp_path, table, problems, scans=[parse_id(name) for name in [*table["participant_id"][2:], "99"]])

    assert reasons(cohort) == problems | {
        "sub-00": "no T1w image and no features",
        "sub-01": "no features; run the participant level",
        "sub-03": "no age",
        "sub-04": "no diagnosis",
        "sub-05": "diagnosis NON AD dem is in neither group",
        "sub-99": "no diagnosis",
    }
    assert named(cohort, "excluded") == sorted(reasons(cohort))
    assert (
        " ".join(cohort.table.columns[:10])
        == "participant_id session_id diagnosis age sex vendor role reason scan label"
    )
    assert cohort.covariates == ("age", "sex")
    assert "analysis AD 14 14" in " ".join(cohort.summary().split()) and "2  no diagnosis" in cohort.summary()


def test_a_person_counts_once_with_the_earliest_usable_scan(tmp_path):
    table = pd.concat([people(session_id=session) for session in ("M108", "M24", "M000")], ignore_index=True)
    table.loc[80, "diagnosis"] = "MCI"

    cohort = choose(tmp_path, table, {"sub-01_ses-M000": "failed quality control"})

    assert named(cohort, "analysis")[:3] == ["sub-00_ses-M24", "sub-01_ses-M24", "sub-02_ses-M000"]
    assert (len(named(cohort, "analysis")), len(cohort.table)) == (40, 120)
    assert "earlier visit for sub-00_ses-M24, sub-01_ses-M24. If" in cohort.summary()


def test_groups(tmp_path):
    table = people(diagnosis=["EMCI", "lmci", "MCI", "CN"] * 10)
    cohort = choose(tmp_path, table, groups=("emci, LMCI", "cn"), covariates=())
    assert cohort.table["label"].fillna(-1).tolist() == [1, 1, -1, 0] * 10
    with pytest.raises(InputError, match=r"diagnosis AD.*EMCI \(10\).*--groups"):
        choose(tmp_path, table)
    with pytest.raises(InputError, match="both groups"):
        choose(tmp_path, table, groups=("MCI,cn", "CN"))
    with pytest.raises(InputError, match="has: participant_id, status, age, sex"):
        choose(tmp_path, table.rename(columns={"diagnosis": "status"}))


def test_age_is_optional_until_asked_for(tmp_path):
    table = people().drop(columns="age")
    cohort = choose(tmp_path, table)
    assert cohort.covariates == ("sex",) and not reasons(cohort) and "No one has an age" in cohort.notes[0]
    for options in {"covariates": ("age",)}, {"min_age": 60}, {"age_degree": 2}:
        with pytest.raises(InputError, match="--column age="):
            choose(tmp_path, table, **options)
    assert not reasons(choose(tmp_path, table.assign(age=[None, 70] * 20), age_degree=0, covariates=()))


def test_age_limits_include_their_bounds(tmp_path):
    table = choose(tmp_path, people(), min_age=62, max_age=77).table
    assert table["age"][table["role"] == "analysis"].agg(["min", "max"]).tolist() == [62, 77]


def test_constant_covariate_is_dropped_and_costs_no_one(tmp_path):
    table = people(field=[None] + [3] * 39, Site=[2, 11, 941, 2] * 10)
    cohort = choose(tmp_path, table, covariates=("Age", "field", "site"), harmonize="SITE")
    assert (cohort.covariates, cohort.batch, reasons(cohort)) == (("age", "site"), "site", {})
    assert set(cohort.table["site"]) == {"2", "11", "941"} and "site" in cohort.categories
    assert "field is dropped" in cohort.summary()


@pytest.mark.parametrize(
    ("column", "shown"),
    [
        (["a"] * 20 + ["b", "c"] * 10, r"a +20 +0"),
        ([1] * 20 + [0] * 20, r"1.0 +20 +0"),
        (range(40), r"CN +20 +20.0 +39"),
    ],
)
def test_covariate_that_tells_the_diagnosis_stops(tmp_path, column, shown):
    with pytest.raises(InputError, match=rf"(?s)proxy alone.*{shown}.*--covariates age"):
        choose(tmp_path, people(proxy=column), covariates=("age", "proxy"))


@pytest.mark.parametrize(
    ("enough", "too_few", "options", "message"),
    [
        ((8, 12), (7, 30), {}, "8 in each group and 20 in all"),
        ((10, 10), (9, 10), {}, "8 in each group and 20 in all"),
        ((20, 20), (19, 30), {"folds": 10}, "20 in each group"),
        ((3, 3), (2, 30), {"analyses": ("maps",)}, "3 in each group"),
        ((4, 4), (3, 4), {"analyses": ("maps",), "age_degree": 4}, "5 covariate columns.*8 in all"),
    ],
)
def test_too_few_people(tmp_path, enough, too_few, options, message):
    assert len(named(choose(tmp_path, people(*enough), **options), "analysis")) == sum(enough)
    with pytest.raises(InputError, match=message):
        choose(tmp_path, people(*too_few), **options)


def test_age_reference(tmp_path):
    table = people(20, 220, site=["a"] * 220 + ["b"] * 20)
    cohort = choose(tmp_path, table, holdout=("site", "B"))
    reference = cohort.table[cohort.table["role"] == "age_reference"]

    assert reference.groupby(["label", "site", "sex"]).size().to_dict() == {(0, "a", "F"): 25, (0, "a", "M"): 25}
    assert len(named(cohort, "holdout")) == 20
    assert choose(tmp_path, table[::-1], holdout=("site", "B")).table.equals(cohort.table)
    assert named(choose(tmp_path, table, holdout=("site", "B"), seed=1), "age_reference") != list(reference["scan"])
    assert not named(choose(tmp_path, table, age_degree=0), "age_reference")
    assert not named(choose(tmp_path, people(20, 199)), "age_reference")
    assert not named(choose(tmp_path, people(20, 500, vendor=["GE"] * 480 + ["Philips"] * 40)), "age_reference")


def test_holdout_that_matches_no_one_lists_the_values(tmp_path):
    with pytest.raises(InputError, match=r"ADNI \(40\)"):
        choose(tmp_path, people(study="ADNI"), holdout=("study", "OASIS"))


def test_exclude_list(tmp_path):
    table = pd.concat([people(session_id="A"), people(session_id="B")])
    (tmp_path / "list.txt").write_text("sub-01\nsub-02_ses-A\nsub-77\n")
    cohort = choose(tmp_path, table, exclude=tmp_path / "list.txt")
    assert named(cohort, "analysis")[:2] == ["sub-00_ses-A", "sub-02_ses-B"]
    assert "exclude no one: sub-77" in cohort.notes[0]
    (tmp_path / "list.txt").write_text("1\n")
    with pytest.raises(InputError, match="write sub-01"):
        choose(tmp_path, table, exclude=tmp_path / "list.txt")


def test_exclude_takes_the_training_set_of_an_earlier_run(tmp_path):
    table = pd.concat([people(session_id="A"), people(session_id="B")]).assign(site=(["x"] * 39 + ["y"]) * 2)
    trained = choose(tmp_path, table, {"sub-00_ses-A": "bad", "sub-00_ses-B": "bad"}, holdout=("site", "y"))
    stranger = trained.table[-4:-3].assign(participant_id="sub-0039")  # of another dataset, and no misspelling
    write_table(tmp_path / "cohort.tsv", pd.concat([trained.table, stranger]))

    cohort = choose(tmp_path, table, need_labels=False, exclude=tmp_path / "cohort.tsv")

    assert named(cohort, "analysis") == ["sub-00_ses-A", "sub-39_ses-A"]


def test_scoring_needs_no_values(tmp_path):
    table = pd.DataFrame({"participant_id": ["01", "01", "02", "02"], "session_id": list("ABAB")})
    cohort = choose(tmp_path, table.assign(diagnosis=["MCI", "AD", None, "MCI"]), need_labels=False, extra=["etiv"])
    assert named(cohort, "analysis") == ["sub-01_ses-B", "sub-02_ses-A"]
    assert cohort.table["etiv"].isna().all() and cohort.notes == ("No table has a column etiv.",)
    assert len(named(choose(tmp_path, table, need_labels=False), "analysis")) == 2
    only = choose(tmp_path, table, need_labels=False, participant_label=("02",), session_label=("B",))
    assert list(reasons(only).values()) == ["not in --participant-label"] * 2 + ["not in --session-label"]
    with pytest.raises(InputError, match=r"(?s)No scan is left.*1  bad"):
        choose(tmp_path, table[:1], {"sub-01_ses-A": "bad"}, need_labels=False)


def test_datasets_are_pooled_through_phenotype(tmp_path):
    table = people(vendor=["GE", "GE", "SIEMENS", "Philips"] * 10)
    write_table(tmp_path / "pooled.tsv", table[10:])
    scans = [parse_id(name) for name in table["participant_id"]]
    pooled = choose(tmp_path, table[:10], scans=scans, phenotype=tmp_path / "pooled.tsv")
    assert pooled.table.iloc[:, :10].equals(choose(tmp_path, table).table.iloc[:, :10])


@settings(max_examples=10)
@given(
    st.lists(
        st.tuples(st.sampled_from(["AD", "CN", "MCI", None]), st.sampled_from([70, None])), min_size=12, max_size=12
    )
)
def test_roles_are_consistent_whatever_is_missing(tmp_path_factory, visits):
    varied = pd.DataFrame(visits, columns=["diagnosis", "age"]).assign(
        participant_id=[f"x{number // 3}" for number in range(12)], session_id=list("ABC") * 4, sex="F"
    )
    table = choose(tmp_path_factory.mktemp("study"), pd.concat([people(session_id="A"), varied])).table
    used = table[table["role"] != "excluded"]

    complete = varied[varied["diagnosis"].isin(["AD", "CN"]) & varied["age"].notna()].drop_duplicates("participant_id")
    assert list(used["scan"][40:]) == list("sub-" + complete["participant_id"] + "_ses-" + complete["session_id"])
    assert table["reason"].isna().equals(table["role"] != "excluded") and len(table) == 52


def real_cohort(real_data, name, **options):
    root = real_data / "bids/participants" / name
    return select_cohort(
        list(read_people(root / "participants.tsv")), Settings(root, root / "out", "group", **options), {}
    )


@pytest.mark.parametrize(
    ("name", "options", "cases", "controls", "covariates"),
    [
        ("ds000030", {"groups": ("SCHZ", "control")}, 50, 130, ("age", "sex")),
        ("ds003346", {"groups": ("CUD", "HC")}, 74, 62, ("age", "sex")),
        ("ds004199", {"groups": ("fcd", "hc")}, 85, 85, ("sex",)),
        ("ds004504", {"groups": ("A", "C")}, 36, 29, ("age", "sex")),
    ],
)
def test_real_tables_with_groups(real_data, name, options, cases, controls, covariates):
    cohort = real_cohort(real_data, name, **options)
    used = cohort.table[cohort.table["role"] == "analysis"]
    assert used["label"].value_counts().to_dict() == {1: cases, 0: controls}
    assert cohort.covariates == covariates and set(used["sex"]) == {"F", "M"}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        *((name, {}, "no diagnosis column") for name in ("ds000114", "ds002778", "ds003416", "ds004173", "ds004856")),
        ("ds000221", {"column": {"age": "age (5-year bins)"}}, "line 2.*'55-60'"),
        ("ds004199", {"column": {"age": "age_scan"}}, "a code for '.*years'"),
        ("ds004504", {}, r"A \(36\), C \(29\), F \(23\)"),
    ],
)
def test_real_tables_that_name_their_fault(real_data, name, options, message):
    with pytest.raises(InputError, match=message):
        real_cohort(real_data, name, **options)


def test_real_tree_with_three_waves(real_data):
    root = real_data / "bids/skeletons/ds004856"
    options = Settings(root, root / "out", "group", column={"age": "AgeMRI_W1"})
    table = select_cohort(find_scans(options)[0], options, {}, need_labels=False).table.set_index("scan")
    assert table.loc["sub-1003_ses-wave1", ["age", "sex", "vendor", "role"]].tolist() == [
        54,
        "M",
        "Philips",
        "analysis",
    ]
    assert (table["role"] == "analysis").sum() == 5
