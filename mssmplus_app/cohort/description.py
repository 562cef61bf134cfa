"""The tables that say who took part in a question, and who did not."""

from collections.abc import Iterator

import pandas as pd

from mssmplus_app.cohort.outliers import find_outliers, list_outliers
from mssmplus_app.cohort.phenotype import MEANS
from mssmplus_app.cohort.question import Question
from mssmplus_app.cohort.roles import SCANNER_COLUMNS, as_levels

ROLE_TITLES = {"analysis": "Analysed", "age_reference": "Age reference", "holdout": "Held out"}
CHARACTERISTICS = ["variable", "level", "group", "n", "mean", "sd", "min", "max", "share"]


def describe_cohort(question: Question) -> dict[str, pd.DataFrame]:
    """Each table by the name of its file, without ``.tsv``."""
    table, groups = question.table, question.outcome.groups
    people = question.scans.drop_duplicates("participant_id")
    names = people["label"].map({1: groups[0], 0: groups[1]}).astype(object).fillna("unlabelled") if groups else "all"
    people = people.assign(**{"": names})  # under a name that no column of the user's can have
    return {
        "cohort": table.drop(columns="scan").astype({"label": "Int64" if groups else float}),
        "quality": (quality := find_outliers(_quality(question))),
        "outliers": list_outliers(quality),
        "flow": _flow(table, people),
        "demographics": _demographics(people),
        "characteristics": pd.DataFrame(_characteristics(question, people), columns=CHARACTERISTICS),
    }


def _quality(question: Question) -> pd.DataFrame:
    measured = question.table[question.table["scan"].isin(question.cohort.files)].reset_index(drop=True)
    figures = [each.record.get("Quality", {}).get("Figures", {}) for each in question.cohort.files_of(measured["scan"])]
    read = question.cohort.files_of(question.scans["scan"])
    for name, family in MEANS.items():  # feature files that were made elsewhere have no sidecar with the mean
        if family in question.feature_set.families:
            measured[name] = measured[name].fillna(measured["scan"].map(question.cohort.store.means(read, family)))
    shown = ["participant_id", "session_id", "diagnosis", "vendor", "site", "role", "quality"]
    return measured[[*shown, *MEANS]].join(pd.DataFrame(figures))


def _flow(table: pd.DataFrame, people: pd.DataFrame) -> pd.DataFrame:
    # Each failure has its own figures, which cohort.tsv keeps.
    reasons = table["reason"].dropna().str.replace(r"(?s)^(failed quality control):.*", r"\1", regex=True)
    steps = [("Found", "scans, and listed people without one", len(table))]
    steps += [("Excluded", reason, size) for reason, size in reasons.value_counts().items()]
    if later := int((table["role"] != "excluded").sum()) - len(people):
        steps.append(("Follow-up", "later scans of the people below", later))
    for role, title in ROLE_TITLES.items():
        groups = people.loc[people["role"] == role, ""]
        steps += [(title, group, size) for group, size in groups.value_counts().sort_index().items()]
    return pd.DataFrame(steps, columns=["step", "detail", "n"])


def _demographics(people: pd.DataFrame) -> pd.DataFrame:
    people = people.assign(group=people[""], female=people["sex"] == "F", male=people["sex"] == "M")
    parts = [people.assign(vendor="all")] + [people] * (people["vendor"].nunique() > 1)
    ages = {f"age_{name}": ("age", "std" if name == "sd" else name) for name in ("mean", "sd", "min", "max")}
    counts = {"n_female": ("female", "sum"), "n_male": ("male", "sum")}
    table = pd.concat(
        part.groupby(["role", "vendor", "group"], as_index=False).agg(n=("group", "size"), **ages, **counts)
        for part in parts
    )
    order = list(ROLE_TITLES).index
    return table.sort_values("role", key=lambda roles: roles.map(order), kind="stable", ignore_index=True)


def _characteristics(question: Question, people: pd.DataFrame) -> Iterator[list[object]]:
    """Of those analysed, for all and by group: a row for each number, and for each level of a category."""
    options, analysed = question.options, people[people["role"] == "analysis"]
    asked = (*question.outcome.columns, *question.held_equal_names, *(options.baseline or ()), *options.describe)
    groups = {"all": analysed, **dict(list(analysed.groupby("")))}
    for name in dict.fromkeys(("age", "sex", "diagnosis", *SCANNER_COLUMNS, *asked)):
        levels = sorted(set(as_levels(analysed[name])))
        if levels == ["unknown"]:
            continue
        for level in levels if name in question.categories else [None]:
            for group, own in groups.items():
                if level is None:
                    yield [name, None, group, own[name].count(), *own[name].agg(["mean", "std", "min", "max"]), None]
                else:
                    has = as_levels(own[name]) == level
                    yield [name, level, group, has.sum(), None, None, None, None, has.mean()]
