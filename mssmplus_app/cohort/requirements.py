"""What a cohort can support: an age reference, enough people, and groups that overlap in their covariates."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import pandas as pd

from mssmplus_app.app.settings import Settings
from mssmplus_app.messages import InputError

CROSS_VALIDATED = {"classify", "sweep", "ablation"}
REFERENCE_PER_STRATUM = 25


def set_aside_age_reference(table: pd.DataFrame, settings: Settings) -> list[str]:
    """The paper's independent controls for the age model, where the cohort can spare them."""
    people = table[table["role"] == "analysis"]
    if settings.age_degree == 0 or people["age"].isna().all():
        return []
    strata = [rows.index[rows["label"] == 0] for _, rows in people.groupby(["vendor", "sex"], dropna=False)]
    size = REFERENCE_PER_STRATUM
    if min(map(len, strata)) < size or 4 * size * len(strata) > sum(map(len, strata)):
        return [f"The age model is fitted on training controls: {size} for each vendor and sex cannot be spared."]
    rng = np.random.default_rng(settings.seed)
    for controls in strata:
        table.loc[rng.choice(controls, size, replace=False), "role"] = "age_reference"
    return [f"The age model is fitted on {size * len(strata)} controls ({size} for each vendor and sex) set aside."]


def least_group_size(folds: int) -> int:
    """The fewest cases, and controls, that can be cross-validated."""
    return max(8, 2 * folds)


def require_enough_people(
    table: pd.DataFrame,
    covariates: Sequence[str],
    categories: Collection[str],
    settings: Settings,
    summary: Callable[[], str],
) -> None:
    people = table[table["role"] == "analysis"]
    widths = {name: people[name].nunique() - 1 for name in categories} | {"age": max(1, settings.age_degree)}
    columns = sum(max(0, widths.get(name, 1)) for name in covariates)
    each, total = 3, max(6, columns + 3)
    purpose, remedy = f"Maps with {columns} covariate columns need", "use fewer --covariates"
    if CROSS_VALIDATED & set(settings.analyses) and (total <= 20 or len(people) >= total):
        each, total = least_group_size(settings.folds), max(20, 4 * settings.folds)
        purpose, remedy = f"Classification with {settings.folds} folds needs", "ask for --analyses maps alone"
    cases, controls = ((people["label"] == label).sum() for label in (1, 0))
    if min(cases, controls) < each or len(people) < total:
        raise InputError(
            f"Too few people: {cases} {settings.groups[0]} and {controls} {settings.groups[1]}. {purpose} at least "
            f"{each} in each group and {total} in all. Add people, or {remedy}.\n{summary()}"
        )


def require_overlap(
    table: pd.DataFrame, covariates: Sequence[str], categories: Collection[str], batch: str | None, settings: Settings
) -> None:
    """Stop at a column that tells the diagnosis: to hold it equal would remove the disease as well."""
    people = table[table["role"] == "analysis"]
    group = people["label"].map({1: settings.groups[0], 0: settings.groups[1]}).rename("group")
    for name in filter(None, (*covariates, batch)):
        column = people[name].rename(name if name != "group" else "value")
        if name in categories:
            overlap = group.groupby(column).nunique().max() > 1
        else:
            overlap = column.groupby(group).min().max() <= column.groupby(group).max().min()
        if overlap:
            continue
        is_discrete = name in categories or column.nunique() <= 10
        shown = pd.crosstab(column, group) if is_discrete else column.groupby(group).agg(["count", "min", "max"])
        others = " ".join(other for other in covariates if other != name) or "none"
        raise InputError(
            f"{name} alone tells the two groups apart, so its effect cannot be told from the disease's:\n"
            f"{shown.to_string(max_rows=20)}\nAdd people so that the groups overlap in it, or go on "
            f"{f'with --covariates {others}' if name in covariates else 'without --harmonize'} and accept that the "
            "results mix the two."
        )
