"""What a question is about: two groups, a number, ordered stages or conversion. Each gives every scan a label."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd

from mssmplus_app.cohort.change import GIVE_TIMES
from mssmplus_app.cohort.cohort import Cohort
from mssmplus_app.cohort.conditions import Condition, counted, is_one_of
from mssmplus_app.cohort.phenotype import Phenotypes
from mssmplus_app.messages import Exit, InputError, count, listing
from mssmplus_app.options import DEFAULT_GROUPS, DEFAULT_WITHIN_YEARS, QuestionOptions

A_DAY = 1 / 365  # three calendar years are 1,095 or 1,096 days


class Outcome:
    """The base of the kinds below. ``groups`` names the cases and the controls, where the labels are 1 and 0."""

    option: ClassVar[str]
    name: str
    groups: tuple[str, str] | None = None

    @property
    def kind(self) -> Literal["classes", "number"]:
        return "classes" if self.groups else "number"

    @property
    def columns(self) -> tuple[str, ...]:
        """Those that the labels are made from."""
        return ("diagnosis",)

    @property
    def diagnoses(self) -> tuple[str, ...]:
        """The values of the diagnosis that are asked about."""
        return ()

    @property
    def record(self) -> dict[str, Any]:
        """For ``analysis.json`` and a saved model."""
        return {"option": self.option, "kind": self.kind, "name": self.name, "groups": self.groups}

    def label(self, table: pd.DataFrame, cohort: Cohort) -> tuple[pd.Series, pd.Series]:
        """Each row's label, and what to say of the rows that have none."""
        raise NotImplementedError

    def require(self, table: pd.DataFrame, census: Phenotypes) -> None:
        """Stop, with the cause, if the labelled ``table`` cannot answer the question."""
        for column in self.columns:
            if column in census.absent:
                raise InputError(
                    f"There is no {column} column. {census.columns_found} Name it with --column {column}=COLUMN, or "
                    "give a table with --phenotype."
                )

    def notes(self, table: pd.DataFrame, cohort: Cohort) -> Iterator[str]:
        """What a reader should know of the people who got a role."""
        yield from ()


def outcome_of(options: QuestionOptions, spelt: Callable[[str], str]) -> Outcome:
    """``spelt`` gives the one spelling of a column's name."""
    if options.outcome:
        return Score(spelt(options.outcome))
    if options.trend:
        return Stages(options.trend)
    if options.converts:
        return Conversion(options.converts[0], options.converts[1], options.within or DEFAULT_WITHIN_YEARS)
    case, control = options.groups or DEFAULT_GROUPS
    conditions = (Condition.of_group(group) for group in (control, case))
    return Groups((case, control), tuple(replace(each, column=spelt(each.column)) for each in conditions))


@dataclass(frozen=True)
class Score(Outcome):
    option: ClassVar[str] = "outcome"
    name: str

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.name,)

    def label(self, table: pd.DataFrame, cohort: Cohort) -> tuple[pd.Series, pd.Series]:
        numbers = pd.to_numeric(table[self.name], errors="coerce").astype(float)
        if (texts := table.loc[numbers.isna() & table["reason"].isna(), self.name].dropna()).size:
            raise InputError(
                f"--outcome needs numbers, but {self.name} holds text: {counted(texts)}. Compare two values with "
                "--groups, or ordered diagnoses with --trend.",
                Exit.USAGE,
            )
        return numbers, pd.Series(f"no {self.name}", table.index)


class _Levels(Outcome):
    """The label is the place of the one condition that a scan meets."""

    conditions: Sequence[Condition]

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(each.column for each in self.conditions))

    @property
    def diagnoses(self) -> tuple[str, ...]:
        return tuple(each.value for each in self.conditions if each.column == "diagnosis")

    def label(self, table: pd.DataFrame, cohort: Cohort) -> tuple[pd.Series, pd.Series]:
        met = {each: each.holds(table) for each in self.conditions}
        for first, second in combinations(self.conditions, 2):
            if (both := met[first] & met[second]).any() or first == second:
                raise InputError(
                    f"--{self.option}: a scan cannot be in both groups, but {count(both.sum(), 'scan')} would meet "
                    f"{first} as well as {second}.",
                    Exit.USAGE,
                )
        labels = pd.Series(np.select(list(met.values()), np.arange(len(met), dtype=float), np.nan), table.index)
        elsewhere = "in neither group" if self.groups else "in none of the stages"
        reasons = pd.Series(f"{listing(self.columns)} is {elsewhere}", table.index, object)
        if self.columns == ("diagnosis",):
            reasons = "diagnosis " + table["diagnosis"].fillna("").astype(str) + f" is {elsewhere}"
        for column in self.columns:
            reasons = reasons.mask(table[column].isna(), f"no {column}")
        return labels, reasons

    def require(self, table: pd.DataFrame, census: Phenotypes) -> None:
        super().require(table, census)
        for condition in reversed(self.conditions):
            _require_someone_meets(condition, table, f"--{self.option}")


@dataclass(frozen=True)
class Groups(_Levels):
    option: ClassVar[str] = "groups"
    groups: tuple[str, str]
    conditions: tuple[Condition, ...] = ()  # of the controls and of the cases

    @property
    def name(self) -> str:  # type: ignore[override]
        return " and ".join(self.groups)

    def notes(self, table: pd.DataFrame, cohort: Cohort) -> Iterator[str]:
        if self.columns != ("diagnosis",):
            return
        used = table[table["role"] != "excluded"].drop_duplicates("participant_id")
        around = _visits_around(used, cohort.visits(self.diagnoses))
        is_control, is_case = (each.holds(around) for each in self.conditions)
        case, control = self.groups
        if later := _named(around[(around["label"] == 0) & (around["since"] > 0) & is_case]):
            yield f"These controls ({control}) were diagnosed {case} at a later visit, and stay controls: {later}."
        if earlier := _named(around[(around["since"] < 0) & ~is_case & ~is_control]):
            yield (
                f"These people had another diagnosis before the scan that is used: {earlier}. A model that they train "
                "cannot be tested on their conversion; --where years=0 keeps first visits only."
            )


@dataclass(frozen=True)
class Stages(_Levels):
    option: ClassVar[str] = "trend"
    stages: tuple[str, ...]

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"stage ({', '.join(self.stages)})"

    @property
    def conditions(self) -> Sequence[Condition]:  # type: ignore[override]
        return [Condition("diagnosis", "=", stage) for stage in self.stages]

    @property
    def record(self) -> dict[str, Any]:
        return super().record | {"stages": self.stages}


@dataclass(frozen=True)
class Conversion(Outcome):
    option: ClassVar[str] = "converts"
    start: str
    end: str
    within: float

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"conversion from {self.start} to {self.end} within {self.within:g} years"

    @property
    def groups(self) -> tuple[str, str]:  # type: ignore[override]
        return f"{self.start} converters", f"stable {self.start}"

    @property
    def diagnoses(self) -> tuple[str, ...]:
        return self.start, self.end

    @property
    def record(self) -> dict[str, Any]:
        return super().record | {"from": self.start, "to": self.end, "within": self.within}

    def label(self, table: pd.DataFrame, cohort: Cohort) -> tuple[pd.Series, pd.Series]:
        """Time counts from the first scan that can be used, at which the diagnosis must still be the first one."""
        starts = is_one_of(table["diagnosis"], self.start)
        if (starts & is_one_of(table["diagnosis"], self.end)).any():
            raise InputError("--converts: a diagnosis cannot be both FROM and TO.", Exit.USAGE)
        labels, reasons = pd.Series(np.nan, table.index), pd.Series("not this person's first scan", table.index, object)
        first = table[table["reason"].isna()].drop_duplicates("participant_id")
        reasons[first.index] = f"does not start as {self.start}"
        earliest = table.dropna(subset="diagnosis").drop_duplicates("participant_id")
        first = first[starts[first.index] & first["participant_id"].isin(earliest["participant_id"][starts])]
        around = _visits_around(first, cohort.visits(self.diagnoses))
        around["converted"] = is_one_of(around["diagnosis"], self.end)
        reasons[first.index] = "the visits have no times"
        for row, visits in around.dropna(subset="since").groupby("row"):
            labels[row], reasons[row] = self._course(visits)
        return labels, reasons

    def _course(self, visits: pd.DataFrame) -> tuple[float, str]:
        converted_at = min(visits.loc[visits["converted"], "since"], default=np.inf)
        if converted_at <= 0:
            return np.nan, f"was diagnosed {self.end} before this scan"
        if converted_at <= self.within + A_DAY:
            return 1, ""
        if visits["since"].between(self.within - A_DAY, converted_at, inclusive="left").any():
            return 0, ""
        if np.isfinite(converted_at):
            return np.nan, f"first seen with {self.end} after {self.within:g} years, and may have converted before"
        return np.nan, f"followed for less than {self.within:g} years, without {self.end}"

    def require(self, table: pd.DataFrame, census: Phenotypes) -> None:
        super().require(table, census)
        _require_someone_meets(Condition("diagnosis", "=", self.start), table, "--converts")
        if table["years"].isna().all():
            raise InputError(f"--converts needs the time of each visit, and no visit has one. {GIVE_TIMES}")

    def notes(self, table: pd.DataFrame, cohort: Cohort) -> Iterator[str]:
        around = _visits_around(table[(table["role"] != "excluded")], cohort.visits(self.diagnoses))
        if later := _named(around[(around["label"] == 0) & is_one_of(around["diagnosis"], self.end)]):
            yield f"These controls were diagnosed {self.end} after {self.within:g} years, and stay controls: {later}."


def _require_someone_meets(condition: Condition, table: pd.DataFrame, flag: str) -> None:
    if condition.holds(table).any():
        return
    usable, column = table[table["reason"].isna()], condition.column
    remedy = f"Choose others with {flag}, or another column with --column {column}=COLUMN."
    if usable[column].isna().all():
        remedy = f"Check that the tables' participant_id and session_id match: {listing(usable['scan'], 3)}."
    wanted = f"has the diagnosis {condition.value}" if column == "diagnosis" else f"meets {condition}"
    raise InputError(f"No scan {wanted}. The values are: {counted(usable[column])}. {remedy}")


def _visits_around(scans: pd.DataFrame, visits: pd.DataFrame) -> pd.DataFrame:
    """Each diagnosed visit of these scans' people, with the scan's ``row`` and ``label`` and the years ``since`` it."""
    anchors = scans.reindex(columns=["participant_id", "label", "years"]).reset_index(names="row")
    around = anchors.merge(visits.dropna(subset="diagnosis"), on="participant_id", suffixes=("_scan", ""))
    return around.assign(since=around["years"].astype(float) - around["years_scan"].astype(float))


def _named(rows: pd.DataFrame) -> str:
    people = rows["participant_id"].unique()
    return f"{len(people):,} ({listing(people, 4)})" if len(people) else ""
