"""Conditions on a column, for ``--where``, ``--groups`` and ``--holdout``. They are parsed, never evaluated."""

import operator
import re
from dataclasses import dataclass

import pandas as pd

from mssmplus_app.cohort.values import alternatives
from mssmplus_app.messages import Exit, InputError, listing

COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
GRAMMAR = re.compile(r"([^<>=!]*[^<>=!\s])\s*(<=|>=|<|>|=)\s*([^<>=\s].*)", re.DOTALL)
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")


@dataclass(frozen=True)
class Condition:
    column: str
    sign: str
    value: str

    @classmethod
    def parse(cls, text: str, flag: str) -> "Condition":
        match = GRAMMAR.fullmatch(text.strip())
        if not match or (match[2] != "=" and not NUMBER.fullmatch(match[3])):
            raise InputError(
                f"{flag} {text[:100]!r} is no condition. Write COLUMN=VALUE or COLUMN=VALUE,VALUE, or a column, one of "
                "< <= > >= and a number with a decimal point, such as 'MMSE>=20'. In a shell, put it in quotes.",
                Exit.USAGE,
            )
        return cls(*match.groups())

    @classmethod
    def of_group(cls, text: str) -> "Condition":
        """A condition, or else diagnoses."""
        return cls.parse(text, "--groups") if re.match(r"[^<>=]+[<>=]", text) else cls("diagnosis", "=", text)

    def __str__(self) -> str:
        return f"{self.column}{self.sign}{self.value}"

    def holds(self, table: pd.DataFrame) -> pd.Series:
        """For each row. It does not hold where the value is missing."""
        column = table[self.column]
        if self.sign == "=":
            return is_one_of(column, self.value)
        numbers = pd.to_numeric(column, errors="coerce")
        if (texts := column[numbers.isna()].dropna()).size:
            raise InputError(
                f"{self} compares numbers, but {self.column} holds text: {counted(texts)}. Name the values instead, as "
                f"in {self.column}=VALUE,VALUE.",
                Exit.USAGE,
            )
        return COMPARISONS[self.sign](numbers, float(self.value))


def is_one_of(column: pd.Series, values: str) -> pd.Series:
    """Whether each value is in a comma list, whatever its letter case or its spelling as a number."""
    wanted = {_comparable(value) for value in alternatives(values)}
    return column.isin([value for value in column.dropna().unique() if _comparable(value) in wanted])


def counted(column: pd.Series) -> str:
    """A column's commonest values with their counts, for a message."""
    counts = column.map(as_text, na_action="ignore").astype(object).fillna("n/a").value_counts()
    return listing((f"{value} ({count:,})" for value, count in counts.items()), 20)


def as_text(value: object) -> str:
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def _comparable(value: object) -> str | float:
    return float(text) if NUMBER.fullmatch(text := str(value)) else text.casefold()
