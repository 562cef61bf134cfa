"""Who is in the study: a role for every scan, and a reason for every exclusion."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mssmplus_app.app.settings import DEFAULT_COVARIATES, Settings
from mssmplus_app.cohort import requirements
from mssmplus_app.cohort.census import account_for
from mssmplus_app.cohort.phenotype import STANDARD, Phenotypes, describe_from, open_records
from mssmplus_app.cohort.values import UNKNOWN_VENDOR, alternatives
from mssmplus_app.io.scans import Scan
from mssmplus_app.io.selection import requested_subjects
from mssmplus_app.io.tables import column_key
from mssmplus_app.messages import Exit, InputError, listing

FIRST_COLUMNS = ["participant_id", "session_id", *STANDARD, "role", "reason", "scan", "label"]


@dataclass(frozen=True, eq=False)
class Cohort:
    """``table`` has a row for every scan and listed person; ``reason`` is None unless ``role`` is ``excluded``."""

    table: pd.DataFrame
    covariates: tuple[str, ...]
    categories: frozenset[str]
    batch: str | None
    notes: tuple[str, ...]

    @property
    def people(self) -> pd.DataFrame:
        """The rows that have a role, numbered anew."""
        return self.table[self.table["role"] != "excluded"].reset_index(drop=True)

    def summary(self) -> str:
        """Counts by group and vendor, exclusions by reason, and the notes."""
        used, excluded = (self.table[(self.table["role"] == "excluded") == side] for side in (False, True))
        lines = [f"People used: {len(used):,}, with one scan each. Covariates: {listing(self.covariates, 20)}."]
        if len(used):
            counts = used.fillna({"diagnosis": "n/a"}).groupby(["role", "diagnosis", "vendor"]).size()
            counts = counts.unstack(fill_value=0).rename_axis(columns=None)
            counts.insert(len(counts.columns), "total", counts.sum(axis=1), allow_duplicates=True)
            lines += [
                f"  {line}" for line in counts.reset_index(allow_duplicates=True).to_string(index=False).split("\n")
            ]
        reasons = sorted(excluded.groupby("reason")["scan"], key=lambda group: -len(group[1]))
        lines += [f"Excluded: {len(excluded):,}"] * bool(reasons)
        lines += [f"  {len(scans):>5,}  {reason} ({listing(scans, 3)})" for reason, scans in reasons[:20]]
        lines += [f"  and {len(reasons) - 20:,} more reasons, which cohort.tsv gives"] * (len(reasons) > 20)
        return "\n".join(lines + [f"Note: {note}" for note in self.notes])


@dataclass(frozen=True)
class _Asked:
    """The columns that the options name, each under one spelling."""

    covariates: tuple[str, ...]
    batch: str | None
    holdout: str | None
    columns: tuple[str, ...]

    @classmethod
    def by(cls, settings: Settings, extra: Sequence[str]) -> "_Asked":
        covariates = DEFAULT_COVARIATES if settings.covariates is None else settings.covariates
        batch, holdout = settings.harmonize, settings.holdout and settings.holdout[0]
        spelling: dict[str, str] = {}
        for name in filter(None, (*STANDARD, *extra, *covariates, batch, holdout)):
            spelling.setdefault(column_key(name), name)
        return cls(
            tuple(dict.fromkeys(spelling[column_key(name)] for name in covariates)),
            spelling[column_key(batch)] if batch else None,
            spelling[column_key(holdout)] if holdout else None,
            (*spelling.values(), *extra),
        )


def select_cohort(
    scans: Sequence[Scan],
    settings: Settings,
    problems: Mapping[str, str],
    *,
    need_labels: bool = True,
    extra: Sequence[str] = (),
    categories: Collection[str] = (),
) -> Cohort:
    """Give a role to ``scans``, which have feature files, and account for the rest of the dataset.

    ``problems`` says, by a scan's name, why its features cannot be used. Without ``need_labels`` everyone usable is
    analysed, whatever values they lack. ``extra`` and ``categories`` are those of ``describe``.
    """
    asked = _Asked.by(settings, extra)
    # A column that only selects the holdout is compared as text.
    texts = {*categories, *(name for name in [asked.holdout] if name and name not in (*asked.covariates, *extra))}
    table, described, notes = _describe_everyone(scans, settings, problems, asked.columns, texts)
    _require_someone(table, notes)
    if not need_labels:
        _exclude_by_age(table, settings)
        _require_someone(table, notes)
        _take_one_scan_each(table)
        covariates = tuple(name for name in asked.covariates if _is_present(_candidates(table), name))
        return Cohort(table, covariates, described.categories, asked.batch, tuple(notes))
    _exclude_other_diagnoses(table, described, settings)
    notes += _require_columns(table, asked, described, settings)
    _exclude_by_age(table, settings)
    table, covariates, dropped = _settle_covariates(table, asked, settings)
    if asked.batch and table.loc[table["role"] == "analysis", asked.batch].nunique() == 1:
        notes.append(f"Everyone analysed has the same {asked.batch}, so --harmonize finds no difference to remove.")
    notes += dropped + _notes_on_ages(table) + requirements.set_aside_age_reference(table, settings)
    cohort = Cohort(table, covariates, described.categories, asked.batch, tuple(notes))
    requirements.require_enough_people(table, covariates, cohort.categories, settings, cohort.summary)
    requirements.require_overlap(table, covariates, cohort.categories, asked.batch, settings)
    return cohort


def _describe_everyone(
    scans: Sequence[Scan], settings: Settings, problems: Mapping[str, str], columns: Sequence[str], texts: set[str]
) -> tuple[pd.DataFrame, Phenotypes, list[str]]:
    """The cohort's table before any role is given: those without a reason are the candidates."""
    records = open_records(settings, columns)
    reasons, notes = account_for(scans, records.subjects, settings, problems)
    if subjects := requested_subjects(settings):
        records.ignored = {scan.subject for scan in reasons} - subjects
    described = describe_from(records, list(reasons), texts, unused={scan for scan in reasons if reasons[scan]})
    table = described.table.assign(
        role="excluded",
        reason=pd.Series(list(reasons.values()), dtype=object),
        scan=[scan.name for scan in reasons],
        label=_labels(described.table["diagnosis"], settings.groups),
    )
    order = FIRST_COLUMNS + [column for column in table if column not in FIRST_COLUMNS]
    return table[order].copy(), described, [*notes, *described.notes]


def _is_one_of(column: pd.Series, option: str) -> pd.Series:
    wanted = {value.casefold() for value in alternatives(option)}
    wanted |= {value.removesuffix(".0") for value in wanted}
    return column.map(lambda value: str(value).casefold().removesuffix(".0") in wanted).astype(bool) & column.notna()


def _labels(diagnosis: pd.Series, groups: tuple[str, str]) -> np.ndarray:
    case, control = ({value.casefold() for value in alternatives(group)} for group in groups)
    if case & control:
        raise InputError(f"--groups {' '.join(groups)}: a diagnosis cannot be in both groups.", Exit.USAGE)
    return np.select([_is_one_of(diagnosis, group) for group in groups], [1.0, 0.0], np.nan)


def _candidates(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["reason"].isna()]


def _exclude(table: pd.DataFrame, rows: pd.Series, reason: str | pd.Series) -> None:
    """The first reason stands."""
    table["reason"] = table["reason"].mask(rows & table["reason"].isna(), reason)


def _counted(column: pd.Series) -> str:
    counts = column.astype(object).fillna("n/a").value_counts()
    return listing((f"{value} ({count:,})" for value, count in counts.items()), 20)


def _is_present(table: pd.DataFrame, name: str) -> bool:
    return bool((table[name].notna() & (name != "vendor" or table[name] != UNKNOWN_VENDOR)).any())


def _require_someone(table: pd.DataFrame, notes: Sequence[str]) -> None:
    if _candidates(table).empty:
        summary = Cohort(table, (), frozenset(), None, tuple(notes)).summary().partition("\n")[2]
        raise InputError(f"No scan is left to analyse.\n{summary}", Exit.EMPTY_SELECTION)


def _exclude_other_diagnoses(table: pd.DataFrame, described: Phenotypes, settings: Settings) -> None:
    if "diagnosis" in described.absent:
        raise InputError(
            f"There is no diagnosis column. {described.columns_found} Name it with --column diagnosis=COLUMN, or give "
            "a table with --phenotype."
        )
    for label, group in zip((1, 0), settings.groups, strict=True):
        if not (table["label"] == label).any():
            usable = _candidates(table)
            remedy = "Choose two with --groups CASE CONTROL, or another column with --column diagnosis=COLUMN."
            if usable["diagnosis"].isna().all():
                remedy = f"Check that the tables' participant_id and session_id match: {listing(usable['scan'], 3)}."
            raise InputError(
                f"No scan has the diagnosis {group}. The values are: {_counted(usable['diagnosis'])}. {remedy}"
            )
    _exclude(table, table["diagnosis"].isna(), "no diagnosis")
    _exclude(table, table["label"].isna(), "diagnosis " + table["diagnosis"].fillna("") + " is in neither group")


def _require_columns(table: pd.DataFrame, asked: _Asked, described: Phenotypes, settings: Settings) -> list[str]:
    """Stop if an option names a column without values. Age is optional otherwise, and a note says when it is absent."""
    usable = _candidates(table)
    about_age = "age" in settings.column or settings.age_degree > 1 or {settings.min_age, settings.max_age} != {None}
    needed = [*(asked.covariates if settings.covariates else ()), asked.batch, asked.holdout, about_age and "age"]
    for name in needed:
        if isinstance(name, str) and len(usable) and usable[name].isna().all():
            raise InputError(
                f"The options need {name}, and no one in the two groups has a value for it. {described.columns_found} "
                f"Name its column with --column {name}=COLUMN, or give a table with --phenotype."
            )
    if usable.empty or usable["age"].notna().any():
        return []
    table["age"] = np.nan
    return ["No one has an age, so age is not corrected for. If a column holds it, use --column age=COLUMN."]


def _exclude_by_age(table: pd.DataFrame, settings: Settings) -> None:
    if settings.min_age is not None:
        _exclude(table, table["age"] < settings.min_age, f"younger than --min-age {settings.min_age:g}")
    if settings.max_age is not None:
        _exclude(table, table["age"] > settings.max_age, f"older than --max-age {settings.max_age:g}")


def _notes_on_ages(table: pd.DataFrame) -> list[str]:
    """One age for a person cannot tell a rescan from a visit years later."""
    repeated = table[table.duplicated(["participant_id", "age"]) & table["age"].notna() & (table["role"] != "excluded")]
    if repeated.empty:
        return []
    return [f"The age is that of an earlier visit for {listing(repeated['scan'])}. If time passed, give ages by visit."]


def _take_one_scan_each(table: pd.DataFrame) -> None:
    """The earliest in either group, else the earliest: the table is in order of visits."""
    preferred = _candidates(table).sort_values("label", key=pd.isna, kind="stable")
    table.loc[preferred.drop_duplicates("participant_id").index, "role"] = "analysis"
    _exclude(table, table["role"] == "excluded", "another scan of this person is used")


def _settle_covariates(
    candidates: pd.DataFrame, asked: _Asked, settings: Settings
) -> tuple[pd.DataFrame, tuple[str, ...], list[str]]:
    """Choose people and covariates together: a covariate that is dropped must have cost no one their place."""
    usable = _candidates(candidates)
    covariates = [name for name in asked.covariates if settings.covariates or _is_present(usable, name)]
    notes = [
        f"No one has a {name}, so it is no covariate." for name in asked.covariates if name not in (*covariates, "age")
    ]
    uses_age = settings.age_degree > 0 or {settings.min_age, settings.max_age} != {None}
    required = [name for name in ("age" if uses_age else None, asked.batch) if name and _is_present(usable, name)]
    while True:
        table = candidates.copy()
        for name in (*required, *covariates):
            _exclude(table, table[name].isna(), f"no {name}")
        _take_one_scan_each(table)
        if settings.holdout and asked.holdout:
            _hold_out(table, asked.holdout, settings.holdout[1])
        analysed = table[table["role"] == "analysis"]
        constant = next((name for name in covariates if analysed[name].nunique() == 1), None)
        if not constant:
            return table, tuple(covariates), notes
        covariates.remove(constant)
        notes.append(f"The covariate {constant} is dropped, since its only value is {analysed[constant].iloc[0]}.")


def _hold_out(table: pd.DataFrame, name: str, value: str) -> None:
    used = table["role"] == "analysis"
    held = used & _is_one_of(table[name], value)
    if used.any() and not held.any():
        raise InputError(
            f"--holdout {name}={value} matches no one usable. The values are: {_counted(table[name][used])}.",
            Exit.EMPTY_SELECTION,
        )
    table.loc[held, "role"] = "holdout"
