"""Who answers a question: a role for every scan, a reason for every exclusion, and what is held equal."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from mssmplus_app.cohort import change
from mssmplus_app.cohort.cohort import Cohort
from mssmplus_app.cohort.conditions import Condition, as_text, counted
from mssmplus_app.cohort.outcomes import Outcome, outcome_of
from mssmplus_app.cohort.phenotype import STANDARD
from mssmplus_app.cohort.values import UNKNOWN_VENDOR as UNKNOWN
from mssmplus_app.features import FeatureSet
from mssmplus_app.io.tables import column_key
from mssmplus_app.messages import Exit, InputError, count, listing
from mssmplus_app.options import QuestionOptions

PAPERS_COVARIATES = ("age", "sex", "vendor")
# Categories, of which "unknown" is one: no one is left out for the lack of a sidecar.
SCANNER_COLUMNS = ("vendor", "site", "field_strength", "software")
DEFAULT_COVARIATES = ("age", "sex", *SCANNER_COLUMNS)
DEFAULT_BASELINE, NEARLY_ALL = "hippocampus", 0.9
FIRST_COLUMNS = ["participant_id", "session_id", *STANDARD, "role", "reason", "scan", "label"]
REFERENCE_PER_STRATUM = 25


@dataclass(frozen=True, eq=False)
class Roles:
    """``table`` has a row for every scan and listed person; its ``reason`` is None unless ``role`` is ``excluded``.

    ``options`` spell each column as the table does, and name the covariates and the baseline that the data left.
    ``eligible`` marks the scans that are sound and meet the conditions, whether or not the question has use for them.
    """

    table: pd.DataFrame
    eligible: pd.Series
    outcome: Outcome
    options: QuestionOptions
    categories: frozenset[str]
    notes: tuple[str, ...]

    def summary(self) -> str:
        """Counts by group and vendor, exclusions by reason, and the notes."""
        used, excluded = (self.table[(self.table["role"] == "excluded") == side] for side in (False, True))
        people = used.drop_duplicates("participant_id")
        scans = count(len(used), "scan") if self.options.change else "one scan each"
        lines = [
            f"People used: {len(people):,}, with {scans}. Covariates: {listing(self.options.covariates or (), 20)}."
        ]
        if len(used):
            groups = people["diagnosis"].fillna("n/a")
            if self.outcome.groups and self.outcome.groups != self.outcome.diagnoses[::-1]:
                groups = people["label"].map(dict(zip((1, 0), self.outcome.groups, strict=True))).fillna("n/a")
            counts = people.groupby(["role", groups.rename("group"), "vendor"]).size()
            counts = counts.unstack(fill_value=0).rename_axis(columns=None)
            counts.insert(len(counts.columns), "total", counts.sum(axis=1), allow_duplicates=True)
            lines += [
                f"  {line}" for line in counts.reset_index(allow_duplicates=True).to_string(index=False).split("\n")
            ]
        return "\n".join([*lines, *_exclusions(excluded), *(f"Note: {note}" for note in self.notes)])


def _exclusions(excluded: pd.DataFrame) -> list[str]:
    reasons = sorted(excluded.groupby("reason")["scan"], key=lambda group: -len(group[1]))
    lines = [f"Excluded: {len(excluded):,}"] * bool(reasons)
    lines += [f"  {len(scans):>5,}  {reason} ({listing(scans, 3)})" for reason, scans in reasons[:20]]
    return lines + [f"  and {len(reasons) - 20:,} more reasons, which cohort.tsv gives"] * (len(reasons) > 20)


def assign_roles(
    cohort: Cohort,
    options: QuestionOptions,
    needed: FeatureSet,
    faults: Mapping[str, str],
    *,
    need_labels: bool = True,
    categories: tuple[str, ...] = (),
) -> Roles:
    """``faults`` say, by a scan's name, why its features cannot be used; ``categories`` stay text even if digits.

    Without ``need_labels`` everyone usable gets a role, whatever values they lack.
    """
    casting = _Casting(cohort, options, needed, faults, categories)
    casting.apply_conditions()
    eligible = casting.table["reason"].isna()
    casting.label(strictly=need_labels)
    if need_labels:
        casting.require_columns()
        casting.settle_covariates()
        casting.settle_baseline()
        casting.set_aside_age_reference()
    else:
        casting.take_everyone()
    notes = (*casting.notes, *casting.outcome.notes(casting.table, cohort), *casting.notes_on_covariates())
    return Roles(casting.table, eligible, casting.outcome, casting.options, casting.categories, notes)


class _Casting:
    """The steps of ``assign_roles``. A row without a ``reason`` is still a candidate."""

    def __init__(
        self, cohort: Cohort, options: QuestionOptions, needed: FeatureSet, faults: Mapping[str, str], texts: tuple
    ) -> None:
        self.cohort, self._spellings = cohort, {column_key(name): name for name in texts}
        self.outcome, self.options = outcome_of(options, self._spelt), self._in_one_spelling(options)
        self.where = [self._condition(text, "--where") for text in options.where]
        self.holdout = self._condition(options.holdout, "--holdout") if options.holdout else None
        texts += tuple(filter(None, [self.options.harmonize, self.options.leave_out]))
        columns = list(self._spellings.values())
        asked = (each.value for each in (*self.where, self.holdout) if each and each.column == "diagnosis")
        diagnoses = (*self.outcome.diagnoses, *asked)
        self.census = cohort.census(needed, columns, categories=texts, diagnoses=diagnoses, faults=faults)
        self.categories, self.notes = self.census.categories | set(SCANNER_COLUMNS), list(self.census.notes)
        table = self.census.table.assign(role="excluded", label=np.nan)
        self.table = table[FIRST_COLUMNS + [name for name in table if name not in FIRST_COLUMNS]].copy()
        if "age" in self.outcome.columns:  # brain age: removing age would remove the outcome
            self.options = replace(self.options, age_degree=0)

    def _spelt(self, name: str) -> str:
        return self._spellings.setdefault(column_key(name), self.cohort.spelt(name))

    def _condition(self, text: str, flag: str) -> Condition:
        condition = Condition.parse(text, flag)
        return replace(condition, column=self._spelt(condition.column))

    def _in_one_spelling(self, options: QuestionOptions) -> QuestionOptions:
        spelt: dict = {}
        for name in ("covariates", "baseline", "subgroups", "describe"):
            if given := getattr(options, name):
                spelt[name] = [self._spelt(column) for column in given if column.lower() != "none"]
        for name in ("harmonize", "interaction", "leave_out"):
            spelt[name] = getattr(options, name) and self._spelt(getattr(options, name))
        return replace(options, **spelt)

    @property
    def candidates(self) -> pd.DataFrame:
        return self.table[self.table["reason"].isna()]

    @property
    def analysed(self) -> pd.DataFrame:
        return self.table[self.table["role"] == "analysis"].drop_duplicates("participant_id")

    def exclude(self, rows: pd.Series, reason: str | pd.Series) -> None:
        """The first reason stands."""
        self.table["reason"] = self.table["reason"].mask(rows & self.table["reason"].isna(), reason)

    def apply_conditions(self) -> None:
        self._require_someone()
        for condition in self.where:
            self._require_values(condition.column, "--where needs", "no usable scan")
            if not (met := condition.holds(self.table))[self.candidates.index].any():
                raise InputError(
                    f"--where {condition} leaves no scan. The values: {counted(self.candidates[condition.column])}.",
                    Exit.EMPTY_SELECTION,
                )
            self.exclude(self.table[condition.column].isna(), f"no {condition.column}, which --where asks about")
            self.exclude(~met, f"does not meet --where {condition}")
        if (least := self.options.min_age) is not None:
            self.exclude(self.table["age"] < least, f"younger than --min-age {least:g}")
        if (most := self.options.max_age) is not None:
            self.exclude(self.table["age"] > most, f"older than --max-age {most:g}")
        self._require_someone()

    def _require_someone(self) -> None:
        if self.candidates.empty:
            lines = [*_exclusions(self.table), *(f"Note: {note}" for note in self.notes)]
            raise InputError("\n".join(["No scan is left to analyse.", *lines]), Exit.EMPTY_SELECTION)

    def label(self, *, strictly: bool) -> None:
        table, person = self.table, self.table["participant_id"]
        table["label"], reasons = self.outcome.label(table, self.cohort)
        if self.options.change:  # the first visit's label holds for all
            known = table.dropna(subset=list(self.outcome.columns)).drop_duplicates("participant_id")
            first = known.assign(reason=reasons).set_index("participant_id")
            table["label"], reasons = person.map(first["label"]), person.map(first["reason"]).fillna(reasons)
        if strictly:
            self.outcome.require(table, self.census)
            self.exclude(table["label"].isna(), reasons)

    def require_columns(self) -> None:
        """Stop if an option names a column without values. Age is optional otherwise; a note says when it is absent."""
        options = self.options
        limits = {options.min_age, options.max_age} != {None}
        about_age = "age" in self.cohort.sources.column or options.age_degree > 1 or limits
        named = [options.harmonize, options.interaction, self.holdout.column if self.holdout else None]
        named += ["age"] * about_age
        others = [options.leave_out, *(options.subgroups or ()), *options.describe]
        for name in filter(None, (*(options.covariates or ()), *(options.baseline or ()), *named, *others)):
            self._require_values(name, "The options need", "no one who takes part")
        for other in (*(options.covariates or ()), *(options.baseline or ()), options.harmonize, options.interaction):
            if other in self.outcome.columns:
                raise InputError(
                    f"{other} is what the question is about, so it cannot also be a covariate, a baseline, a batch or "
                    "an interaction. Leave it out there.",
                    Exit.USAGE,
                )
        if len(self.candidates) and self.candidates["age"].isna().all():
            self.table["age"] = np.nan
            self.notes.append(
                "No one has an age, so age is not corrected for. If a column holds it, use --column age=COLUMN."
            )

    def _require_values(self, name: str, need: str, who: str) -> None:
        if len(self.candidates) and self.candidates[name].isna().all():
            raise InputError(
                f"{need} {name}, and {who} has a value for it. {self.census.columns_found} Name its column with "
                f"--column {name}=COLUMN, or give a table with --phenotype."
            )

    def _is_known(self, name: str) -> bool:
        return bool((self.candidates[name].notna() & (self.candidates[name] != UNKNOWN)).any())

    def _default_covariates(self) -> list[str]:
        usual = PAPERS_COVARIATES if self.options.published else DEFAULT_COVARIATES
        return [name for name in usual if name not in self.outcome.columns and self._is_known(name)]

    def take_everyone(self) -> None:
        covariates = self._default_covariates() if self.options.covariates is None else self.options.covariates
        self.options = replace(self.options, covariates=tuple(filter(self._is_known, covariates)))
        self._choose_scans()

    def settle_covariates(self) -> None:
        """Choose people and covariates together: a covariate that is dropped must have cost no one their place."""
        options, start = self.options, self.table
        covariates = self._default_covariates() if options.covariates is None else list(options.covariates)
        if options.covariates is None:
            absent = (name for name in ("sex", "vendor") if not self._is_known(name))
            self.notes += [f"No one has a {name}, so it is no covariate." for name in absent]
        uses_age = options.age_degree > 0 or {options.min_age, options.max_age} != {None}
        required = ["age" if uses_age else None, options.harmonize, options.interaction, *(options.baseline or ())]
        required = [name for name in required if name and start[name][self.candidates.index].notna().any()]
        while True:
            self.table = start.copy()
            for name in (*required, *(name for name in covariates if name not in SCANNER_COLUMNS)):
                self.exclude(self.table[name].isna(), f"no {name}")
            self._choose_scans()
            self._hold_out()
            values = {name: as_levels(self.analysed[name]).unique() for name in covariates}
            if not (constant := next((name for name in covariates if len(values[name]) == 1), None)):
                break
            covariates.remove(constant)
            if options.covariates or constant in PAPERS_COVARIATES:
                self.notes.append(
                    f"The covariate {constant} is dropped, since its only value is {values[constant][0]}."
                )
        self.options = replace(options, covariates=tuple(covariates))
        for name in filter(None, (*(options.covariates or ()), *(options.baseline or ()), options.harmonize)):
            self.census.require_repeated(name, self.analysed)
        if options.harmonize and self.analysed[options.harmonize].nunique() == 1:
            self.notes.append(
                f"Everyone analysed has the same {options.harmonize}, so --harmonize finds no difference to remove."
            )

    def _choose_scans(self) -> None:
        """All visits for ``--change``; else the earliest with a label, else the earliest. Rows are in visit order."""
        if self.options.change:
            reasons = change.unusable_visits(self.candidates, self.cohort).reindex(self.table.index)
            self.exclude(reasons.notna(), reasons)
            self.table.loc[self.candidates.index, "role"] = "analysis"
            return
        preferred = self.candidates.sort_values("label", key=pd.isna, kind="stable")
        self.table.loc[preferred.drop_duplicates("participant_id").index, "role"] = "analysis"
        self.exclude(self.table["role"] == "excluded", "another scan of this person is used")

    def _give_role(self, people: pd.Series, role: str) -> None:
        """To all the scans in use of these people."""
        self.table.loc[self.table["participant_id"].isin(people) & (self.table["role"] != "excluded"), "role"] = role

    def _hold_out(self) -> None:
        if not self.holdout or (analysed := self.analysed).empty:
            return
        if not (held := self.holdout.holds(analysed)).any():
            raise InputError(
                f"--holdout {self.holdout} matches no one usable. The values are: "
                f"{counted(analysed[self.holdout.column])}.",
                Exit.EMPTY_SELECTION,
            )
        self._give_role(analysed["participant_id"][held], "holdout")

    def settle_baseline(self) -> None:
        if self.options.baseline is not None:
            return
        known = self.analysed[DEFAULT_BASELINE].notna()
        is_outcome = any(column.lower().startswith(DEFAULT_BASELINE) for column in self.outcome.columns)
        is_free = not (self.options.published or is_outcome or DEFAULT_BASELINE in (self.options.covariates or ()))
        self.options = replace(
            self.options, baseline=(DEFAULT_BASELINE,) * bool(is_free and known.mean() >= NEARLY_ALL)
        )
        if self.options.baseline and not known.all():
            self.notes.append(
                f"The baseline models take the average hippocampus for {count((~known).sum(), 'person', 'people')} "
                "whose volume is unknown."
            )

    def set_aside_age_reference(self) -> None:
        """The paper's independent controls for the age model, where the cohort can spare them."""
        people, size = self.analysed, REFERENCE_PER_STRATUM
        if self.options.age_degree == 0 or not self.outcome.groups or people["age"].isna().all():
            return
        strata = [rows.index[rows["label"] == 0] for _, rows in people.groupby(["vendor", "sex"], dropna=False)]
        if min(map(len, strata)) < size or 4 * size * len(strata) > sum(map(len, strata)):
            self.notes.append(
                f"There are too few controls to set {size} aside for each vendor and sex, so the age model uses each "
                "fold's training controls."
            )
            return
        rng = np.random.default_rng(self.options.seed)
        chosen = np.concatenate([rng.choice(controls, size, replace=False) for controls in strata])
        self._give_role(people["participant_id"][chosen], "age_reference")
        self.notes.append(
            f"The age model is fitted on {len(chosen)} controls ({size} for each vendor and sex) set aside."
        )

    def notes_on_covariates(self) -> Iterator[str]:
        """What holding a category equal costs, and which scanner differences are not held equal."""
        people, held = self.analysed.dropna(subset="label"), (*(self.options.covariates or ()), self.options.harmonize)
        columns = {name: as_levels(people[name]) for name in held if name and name in self.categories}
        for name, levels in columns.items():
            if alone := int((people["label"].groupby(levels).transform("nunique") == 1).sum()):
                same = "group" if self.outcome.groups else "outcome"
                yield (
                    f"For {alone:,} of {len(people):,} people, everyone with their {name} has the same {same}. With "
                    f"{name} held equal they tell nothing about the effect, so there is less power."
                )
        for name in () if self.options.published else SCANNER_COLUMNS:
            own = as_levels(people[name])
            is_implied = any((own.groupby(levels).nunique() == 1).all() for levels in columns.values())
            if own.nunique() > 1 and not is_implied and name not in (*held, *self.outcome.columns):
                yield f"{name} varies ({counted(own)}) and is not among the --covariates, so it may pass as disease."


def as_levels(column: pd.Series) -> pd.Series:
    """A column's values as categories, of which "unknown" is one."""
    return column.map(as_text, na_action="ignore").astype(object).fillna(UNKNOWN)
