"""What a question needs of its people: enough of them, and an outcome that the covariates do not give away."""

import pandas as pd

from mssmplus_app.cohort.conditions import counted
from mssmplus_app.cohort.roles import Roles, as_levels
from mssmplus_app.messages import Exit, InputError


def least_group_size(folds: int) -> int:
    """The fewest cases, and controls, that can be cross-validated."""
    return max(8, 2 * folds)


def require_answerable(roles: Roles, folds: int | None) -> None:
    """For maps or, with ``folds``, for cross-validation too."""
    people = roles.table[roles.table["role"] == "analysis"].drop_duplicates("participant_id")
    _require_enough_people(roles, people, folds)
    if people["label"].nunique() < 2:
        raise InputError(
            f"Everyone analysed has the same {roles.outcome.name}, {people['label'].iloc[0]:g}, so there is nothing to "
            "map or predict. Choose another outcome."
        )
    for name in filter(None, (*(roles.options.covariates or ()), roles.options.harmonize)):
        _require_overlap(roles, people, name)
    if roles.options.interaction:
        _require_interaction(roles, people, roles.options.interaction)


def _require_enough_people(roles: Roles, people: pd.DataFrame, folds: int | None) -> None:
    options, groups = roles.options, roles.outcome.groups
    widths = {name: as_levels(people[name]).nunique() - 1 for name in roles.categories if name in people}
    widths["age"] = max(1, options.age_degree)
    columns = sum(max(0, widths.get(name, 1)) for name in options.covariates or ()) + 2 * bool(options.interaction)
    each, total = 3, max(6, columns + 3)
    widest = max(options.covariates or (), key=lambda name: widths.get(name, 1), default="")
    purpose = f"Maps with {columns} covariate columns need"
    remedy = f"leave out {widest} with --covariates {_without(roles, widest)}" if total > 6 else "ask another question"
    if folds and (total <= 20 or len(people) >= total):
        each, total = least_group_size(folds), max(20, 4 * folds)
        purpose = f"{'Classification' if groups else 'Prediction'} with {folds} folds needs"
        remedy = "ask for --analyses maps alone"
    found, needed, smallest = f"{len(people)}", f"{total}", each
    if groups:
        cases, controls = ((people["label"] == label).sum() for label in (1, 0))
        found, needed = f"{cases} {groups[0]} and {controls} {groups[1]}", f"{each} in each group and {total} in all"
        smallest = min(cases, controls)
    if smallest < each or len(people) < total:
        who = "people with two visits" if options.change else "people"
        raise InputError(
            f"Too few {who}: {found}. {purpose} at least {needed}. Add people, or {remedy}.\n{roles.summary()}"
        )


def _without(roles: Roles, name: str) -> str:
    """The other covariates, as the option takes them."""
    return " ".join(other for other in roles.options.covariates or () if other != name) or "none"


def _require_overlap(roles: Roles, people: pd.DataFrame, name: str) -> None:
    """Stop at a column that tells the outcome: to hold it equal would remove the effect as well."""
    groups, covariates = roles.outcome.groups, roles.options.covariates or ()
    outcome = (people["label"].map({1: groups[0], 0: groups[1]}) if groups else people["label"]).rename("group")
    column = people[name].rename(name if name != "group" else "value")
    if name in roles.categories:
        column = as_levels(column)
        overlap = outcome.groupby(column).nunique().max() > 1
    elif groups:
        overlap = column.groupby(outcome).min().max() <= column.groupby(outcome).max().min()
    else:
        overlap = abs(column.corr(outcome)) < 1 - 1e-9
    if overlap:
        return
    is_discrete = name in roles.categories or column.nunique() <= 10
    shown = pd.crosstab(column, outcome) if is_discrete else column.groupby(outcome).agg(["count", "min", "max"])
    way = f"with --covariates {_without(roles, name)}" if name in covariates else "without --harmonize"
    tells = "the two groups apart" if groups else f"the {roles.outcome.name}"
    raise InputError(
        f"{name} alone tells {tells}, so its effect cannot be told from the disease's:\n"
        f"{shown.to_string(max_rows=20, max_cols=10)}\nAdd people so that the groups overlap in it, or go on "
        f"{way} and accept that the results mix the two."
    )


def _require_interaction(roles: Roles, people: pd.DataFrame, name: str) -> None:
    column, groups = people[name], roles.outcome.groups
    if column.nunique() < 2 or (name in roles.categories and column.nunique() > 2):
        raise InputError(
            f"--interaction needs a number that varies, or two categories, and {name} has: {counted(column)}. Choose "
            "another column, or two of its values with --where.",
            Exit.USAGE,
        )
    if groups and (column.groupby(people["label"]).nunique() < 2).any():
        shown = pd.crosstab(column, people["label"].map({1: groups[0], 0: groups[1]}).rename("group"))
        raise InputError(
            f"--interaction {name} needs {name} to vary within both groups:\n{shown.to_string(max_rows=20)}\nAdd "
            "people, or choose another column."
        )
