"""Who answers a question, and with what label. No feature is read, so the feature files are empty."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mssmplus_app as mp
from mssmplus_app.cohort.conditions import Condition
from mssmplus_app.io.bids import list_scans
from mssmplus_app.io.derivatives import feature_name
from mssmplus_app.io.files import write_table
from mssmplus_app.io.scans import parse_id
from mssmplus_app.io.selection import read_people
from mssmplus_app.messages import InputError
from mssmplus_app.options import QuestionOptions, Sources, split_options


@pytest.fixture(scope="module", autouse=True)
def _template_at_home(template, tmp_path_factory):
    home = tmp_path_factory.mktemp("freesurfer")
    (home / "subjects").symlink_to(template.folder.parent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FREESURFER_HOME", str(home))
        yield


def people(cases=20, controls=20, **columns):
    numbers = range(cases + controls)
    table = {
        "participant_id": [f"sub-{number:02}" for number in numbers],
        "diagnosis": ["AD"] * cases + ["CN"] * controls,
        "age": [60.0 + number * 7 % 20 for number in numbers],
        "sex": ["FM"[number % 2] for number in numbers],
    }
    return pd.DataFrame(table).assign(**columns)


def question_of(root, output, scans, problems=None, need_labels=True, folds=4, **options):
    shutil.rmtree(output, ignore_errors=True)
    for scan in scans:
        scan.anat_dir(output).mkdir(parents=True)
        for hemi in "LR":
            (scan.anat_dir(output) / feature_name(scan, hemi, "fsaverage5", "thickness")).touch()
    where, asked = split_options(options, Sources, QuestionOptions)
    question = mp.ask(mp.load_cohort(root, output, "thickness", **where), need_labels=need_labels, **asked)
    question = replace(question, faults=problems) if problems else question
    if need_labels:
        question.require(folds)
    return question


def choose(root, table, problems=None, scans=None, **options):
    write_table(root / "participants.tsv", table)
    scans = list(read_people(root / "participants.tsv")) if scans is None else scans
    return question_of(root, root.with_name(f"{root.name}-out"), scans, problems, **options)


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
    problems = {"sub-02": "duplicate of sub-06"}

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
    assert "another diagnosis before the scan that is used: 1 (sub-00)" in cohort.summary()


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
    assert cohort.covariates == ("sex",) and not reasons(cohort) and "No one has an age" in cohort.roles.notes[0]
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
    assert (cohort.covariates, cohort.options.harmonize, reasons(cohort)) == (("age", "site"), "site", {})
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
        ((3, 3), (2, 30), {"folds": None}, "3 in each group"),
        ((4, 4), (3, 4), {"folds": None, "age_degree": 4}, "5 covariate columns.*8 in all"),
    ],
)
def test_too_few_people(tmp_path, enough, too_few, options, message):
    assert len(named(choose(tmp_path, people(*enough), **options), "analysis")) == sum(enough)
    with pytest.raises(InputError, match=message):
        choose(tmp_path, people(*too_few), **options)


def test_age_reference(tmp_path):
    table = people(20, 220, site=["a"] * 220 + ["b"] * 20)
    cohort = choose(tmp_path, table, holdout="site=B")
    reference = cohort.table[cohort.table["role"] == "age_reference"]

    assert reference.groupby(["label", "site", "sex"]).size().to_dict() == {(0, "a", "F"): 25, (0, "a", "M"): 25}
    assert len(named(cohort, "holdout")) == 20
    assert choose(tmp_path, table[::-1], holdout="site=B").table.equals(cohort.table)
    assert named(choose(tmp_path, table, holdout="site=B", seed=1), "age_reference") != list(reference["scan"])
    assert not named(choose(tmp_path, table, age_degree=0), "age_reference")
    assert not named(choose(tmp_path, people(20, 199)), "age_reference")
    assert not named(choose(tmp_path, people(20, 500, vendor=["GE"] * 480 + ["Philips"] * 40)), "age_reference")


def test_holdout_that_matches_no_one_lists_the_values(tmp_path):
    with pytest.raises(InputError, match=r"ADNI \(40\)"):
        choose(tmp_path, people(study="ADNI"), holdout="study=OASIS")


def test_exclude_list(tmp_path):
    table = pd.concat([people(session_id="1"), people(session_id="2")])
    (tmp_path / "list.txt").write_text("sub-01\nsub-02_ses-1\nsub-77\n")
    cohort = choose(tmp_path, table, exclude=tmp_path / "list.txt")
    assert named(cohort, "analysis")[:2] == ["sub-00_ses-1", "sub-02_ses-2"]
    assert "exclude no one: sub-77" in cohort.roles.notes[0]
    (tmp_path / "list.txt").write_text("1\n")
    with pytest.raises(InputError, match="write sub-01"):
        choose(tmp_path, table, exclude=tmp_path / "list.txt")


def test_exclude_takes_the_training_set_of_an_earlier_run(tmp_path):
    table = pd.concat([people(session_id="1"), people(session_id="2")]).assign(site=(["x"] * 39 + ["y"]) * 2)
    trained = choose(tmp_path, table, {"sub-00_ses-1": "bad", "sub-00_ses-2": "bad"}, holdout="site=y")
    stranger = trained.table[-4:-3].assign(participant_id="sub-0039")  # of another dataset, and no misspelling
    write_table(tmp_path / "cohort.tsv", pd.concat([trained.table, stranger]))

    cohort = choose(tmp_path, table, need_labels=False, exclude=tmp_path / "cohort.tsv")

    assert named(cohort, "analysis") == ["sub-00_ses-1", "sub-39_ses-1"]


def test_scoring_needs_no_values(tmp_path):
    table = pd.DataFrame({"participant_id": ["01", "01", "02", "02"], "session_id": list("1212")})
    cohort = choose(tmp_path, table.assign(diagnosis=["MCI", "AD", None, "MCI"]), need_labels=False, describe=["etiv"])
    assert named(cohort, "analysis") == ["sub-01_ses-2", "sub-02_ses-1"]
    assert cohort.table["etiv"].isna().all() and cohort.roles.notes == ("No table has a column etiv.",)
    assert len(named(choose(tmp_path, table, need_labels=False), "analysis")) == 2
    only = choose(tmp_path, table, need_labels=False, participant_label=("02",), session_label=("2",))
    assert list(reasons(only).values()) == ["not in --participant-label"] * 2 + ["not in --session-label"]
    with pytest.raises(InputError, match=r"(?s)No scan is left.*1  bad"):
        choose(tmp_path, table[:1], {"sub-01_ses-1": "bad"}, need_labels=False)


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
        participant_id=[f"x{number // 3}" for number in range(12)], session_id=list("123") * 4, sex="F"
    )
    table = choose(tmp_path_factory.mktemp("study"), pd.concat([people(session_id="1"), varied])).table
    used = table[table["role"] != "excluded"]

    complete = varied[varied["diagnosis"].isin(["AD", "CN"]) & varied["age"].notna()].drop_duplicates("participant_id")
    assert list(used["scan"][40:]) == list("sub-" + complete["participant_id"] + "_ses-" + complete["session_id"])
    assert table["reason"].isna().equals(table["role"] != "excluded") and len(table) == 52


def labels(question):
    return dict(zip(question.people["participant_id"], question.people["label"], strict=True))


def test_scanners_are_held_equal_by_default_and_cost_no_one_their_place(tmp_path):
    table = people(site=[2, 11, None, 2] * 10, field_strength=[1.5, 3] * 20)
    question = choose(tmp_path, table)
    assert (question.covariates, reasons(question)) == (("age", "sex", "site", "field_strength"), {})
    assert set(question.people["site"]) == {"2", "11", "unknown"}
    assert choose(tmp_path, table, protocol="published").covariates == ("age", "sex")
    assert "field_strength varies (1.5 (20), 3 (20)) and is not" in choose(tmp_path, table, covariates="age").summary()


def test_sites_that_hold_one_group_only_are_a_stated_loss(tmp_path):
    table = people(centre=["a"] * 5 + ["b", "c"] * 15 + ["d"] * 5)
    assert "For 10 of 40 people" in choose(tmp_path, table, covariates="centre").summary()


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("AV45>1.11", [2, 3]),
        (" av45 <= 1.11 ", [0, 1]),
        ("AV45>=1.11e0", [1, 2, 3]),
        ("AV45=0.90,2", [0, 3]),
        ("study=a b,C", [0, 2, 3]),
    ],
)
def test_conditions(tmp_path, text, kept):
    table = people(AV45=[0.9, 1.11, 1.2, 2, None] * 8, study=["A B", "a", "c", "C", None] * 8)
    question = choose(tmp_path, table, where=text, folds=None)
    assert sorted({int(name[4:]) % 5 for name in named(question, "analysis")}) == kept
    assert question.roles.eligible.sum() == 8 * len(kept)


@given(st.text(st.sampled_from("ab_1.,<>=! ()'"), max_size=8))
def test_any_text_is_a_condition_or_a_message(text):
    try:
        condition = Condition.parse(text, "--where")
    except InputError as error:
        assert "is no condition" in str(error)
    else:
        assert str(condition).replace(" ", "") == text.replace(" ", "")


def test_groups_and_holdout_by_condition(tmp_path):
    table = people(AV45=[0.9, 1.11, 1.2, 2, None] * 8).drop(columns="diagnosis")
    question = choose(tmp_path, table, groups=("AV45>1.11", "AV45<=1.11"), holdout="age>=78")
    assert question.table["label"].fillna(-1).tolist() == [0, 0, 1, 1, -1] * 8
    assert set(reasons(question).values()) == {"no AV45"}
    assert set(question.people["age"][question.rows("holdout")]) == {79}
    with pytest.raises(InputError, match="cannot be in both groups, but 8 scans"):
        choose(tmp_path, table, groups=("AV45>=1.11", "AV45<=1.11"))


def test_an_outcome_takes_people_of_any_diagnosis(tmp_path):
    table = people(diagnosis=["AD", "MCI", None, "CN"] * 10, MMSE=[None, *range(20, 30)] * 3 + [25] * 7)
    question = choose(tmp_path, table, outcome="mmse")
    assert labels(question) == table.dropna(subset="MMSE").set_index("participant_id")["MMSE"].to_dict()
    assert set(reasons(question).values()) == {"no mmse"} and not named(question, "age_reference")


def test_age_as_the_outcome_is_neither_removed_nor_shown_to_a_model(tmp_path):
    question = choose(tmp_path, people(), outcome="Age")
    assert (question.covariates, question.options.age_degree) == (("sex",), 0)
    assert question.people["age"].isna().all() and question.people["label"].equals(people()["age"])


def test_a_trend_counts_the_stages_in_the_order_given(tmp_path):
    question = choose(
        tmp_path, people(diagnosis=["AD", "lmci", "CN", "EMCI", "FTD"] * 8), trend=("CN", "EMCI,LMCI", "AD")
    )
    assert question.table["label"].fillna(-1).tolist() == [2, 1, 0, 1, -1] * 8


def test_an_interaction_holds_both_main_effects_equal(tmp_path):
    question = choose(tmp_path, people(APOE4=["no", "no", "yes"] * 13 + [None]), interaction="APOE4")
    case, carrier = question.people["label"], question.people["APOE4"] == "yes"
    design = np.column_stack([np.ones(39), question.held_equal])
    fitted = design @ np.linalg.lstsq(design, np.column_stack([case, carrier, question.tested - case * carrier]))[0]
    np.testing.assert_allclose(fitted, np.column_stack([case, carrier, question.tested - case * carrier]), atol=1e-9)
    assert question.record["interaction_levels"] == ["no", "yes"] and reasons(question) == {"sub-39": "no APOE4"}


def visits(courses):
    """From each person's diagnoses by month."""
    rows = [
        (f"sub-{name}", f"M{month:03}", diagnosis, 60 + len(name) + number % 9 + month / 12)
        for number, (name, course) in enumerate(courses.items())
        for month, diagnosis in course.items()
    ]
    return pd.DataFrame(rows, columns=["participant_id", "session_id", "diagnosis", "age"])


def test_conversion(tmp_path):
    courses = {
        "early": {0: "MCI", 12: "AD"},
        "atlimit": {0: "MCI", 36: "AD"},
        "reverts": {0: "MCI", 12: "AD", 48: "MCI"},
        "stable": {0: "MCI", 36: "MCI"},
        "recovers": {0: "MCI", 48: "CN"},
        "late": {0: "MCI", 36: "MCI", 60: "AD"},
        "short": {0: "MCI", 24: "MCI", 48: None},
        "unseen": {0: "MCI", 24: "MCI", 48: "AD"},
        "healthy": {0: "CN", 12: "MCI", 24: "AD"},
    }
    table = visits(courses)
    scanned = [parse_id(row.participant_id, row.session_id) for row in table.itertuples() if row.session_id <= "M012"]
    question = choose(tmp_path, table, scans=scanned, converts=("MCI", "AD"), folds=None, covariates="none")

    assert {name[4:]: label for name, label in labels(question).items()} == {
        **dict.fromkeys(["early", "atlimit", "reverts"], 1),
        **dict.fromkeys(["stable", "recovers", "late"], 0),
    }
    assert set(question.people["session_id"]) == {"ses-M000"}
    assert "less than 3 years" in reasons(question)["sub-short_ses-M000"]
    assert "may have converted before" in reasons(question)["sub-unseen_ses-M000"]
    assert reasons(question)["sub-healthy_ses-M000"] == "does not start as MCI"
    assert "after 3 years, and stay controls: 1 (sub-late)" in question.summary()
    longer = choose(tmp_path, table, scans=scanned, converts=("MCI", "AD"), within=4, need_labels=False)
    assert [labels(longer)[f"sub-{name}"] for name in ("unseen", "recovers")] == [1, 0]


def test_controls_who_later_became_cases_are_named(tmp_path):
    table = visits(
        {f"p{number}": {0: ["AD", "CN"][number % 2], 24: "AD" if number < 2 else None} for number in range(8)}
    )
    assert "at a later visit, and stay controls: 1 (sub-p1)" in choose(tmp_path, table, folds=None).summary()


def test_change_takes_the_first_visits_group_and_one_scanner(tmp_path):
    courses = {f"p{number}": {0: ["AD", "CN"][number % 2], 12: "AD", 24: None} for number in range(8)}
    table = visits(
        courses | {"once": {0: "AD"}, "mci": {0: "MCI", 12: "AD", 24: "AD"}, "moved": {0: "CN", 6: "CN", 30: "CN"}}
    )
    table["field_strength"] = np.where(
        (table["participant_id"] == "sub-moved") & (table["session_id"] == "M000"), 1.5, 3
    )
    question = choose(tmp_path, table, change=True, folds=None)

    assert labels(question) == {"sub-moved": 0} | {f"sub-p{number}": 1 - number % 2 for number in range(8)}
    assert len(question.scans) == 26 and question.people["participant_id"].is_unique
    assert "scanner or software differs" in reasons(question)["sub-moved_ses-M000"]
    assert "no second visit" in reasons(question)["sub-once_ses-M000"]
    assert reasons(question)["sub-mci_ses-M024"] == "diagnosis MCI is in neither group"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outcome": "note"}, "--outcome needs numbers, but note holds text"),
        ({"outcome": "same"}, "Everyone analysed has the same same"),
        ({"outcome": "MMSE"}, "There is no MMSE column"),
        ({"outcome": "age", "covariates": "age"}, "age is what the question is about"),
        ({"outcome": "age", "groups": ("AD", "CN")}, "--groups and --outcome each say"),
        ({"trend": ("CN", "AD")}, "three or more"),
        ({"trend": ("CN", "MCI", "AD")}, "No scan has the diagnosis MCI"),
        ({"interaction": "note"}, "or two categories"),
        ({"interaction": "same"}, "a number that varies"),
        ({"change": True}, "Too few people with two visits: 0 AD"),
        ({"converts": ("MCI", "AD"), "change": True}, "does not go with --change"),
        ({"converts": ("CN", "AD")}, "Too few people|no visit has one"),
        ({"within": 2}, "--converts, which is not given"),
        ({"where": "note>2"}, "note holds text"),
        ({"where": "age>200"}, "leaves no scan"),
        ({"where": "__import__('os')"}, "is no condition"),
        ({"change": True, "protocol": "published"}, "two groups at one visit"),
    ],
)
def test_bad_questions_stop_with_the_cause(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        choose(tmp_path, people(note=list("abcd") * 10, same=5), **options)


def real_cohort(real_data, tmp_path, name, **options):
    root = real_data / "bids/participants" / name
    return question_of(root, tmp_path / "out", list(read_people(root / "participants.tsv")), **options)


@pytest.mark.parametrize(
    ("name", "options", "cases", "controls", "covariates"),
    [
        ("ds000030", {"groups": ("SCHZ", "control")}, 50, 130, ("age", "sex")),
        ("ds003346", {"groups": ("CUD", "HC")}, 74, 62, ("age", "sex")),
        ("ds004199", {"groups": ("fcd", "hc")}, 85, 85, ("sex",)),
        ("ds004504", {"groups": ("A", "C")}, 36, 29, ("age", "sex")),
    ],
)
def test_real_tables_with_groups(real_data, tmp_path, name, options, cases, controls, covariates):
    cohort = real_cohort(real_data, tmp_path, name, **options)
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
def test_real_tables_that_name_their_fault(real_data, tmp_path, name, options, message):
    with pytest.raises(InputError, match=message):
        real_cohort(real_data, tmp_path, name, **options)


def test_real_tree_with_three_waves(real_data, tmp_path):
    root = real_data / "bids/skeletons/ds004856"
    question = question_of(root, tmp_path / "out", list_scans(root), need_labels=False, column={"age": "AgeMRI_W1"})
    table = question.table.set_index("scan")
    assert table.loc["sub-1003_ses-wave1", ["age", "sex", "vendor", "role"]].tolist() == [
        54,
        "M",
        "Philips",
        "analysis",
    ]
    assert (table["role"] == "analysis").sum() == 5
