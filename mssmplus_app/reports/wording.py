"""Names and numbers as a reader sees them."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from mssmplus_app.features import FAMILIES
from mssmplus_app.models.recipes import MODELS

NOTHING = "\N{EN DASH}"
SIDES = {"L": "left", "R": "right"}
VIEW_ORDER = "Left lateral, left medial, right medial and right lateral pial surface."
SET_TITLES = {"mssmplus": "MSSM+", "mssm": "MSSM"} | {name: family.title for name, family in FAMILIES.items()}


def set_title(name: str) -> str:
    return SET_TITLES.get(name, name)


def method_title(features: str, model: str) -> str:
    title = MODELS[model].title
    return title if model == "covariates" else f"{title} on {prose(set_title(features))}"


def prose(title: str) -> str:
    """A title as it stands inside a sentence; acronyms keep their capitals."""
    title = title.replace("Linear model", "the linear model")
    return title[0].lower() + title[1:] if title.split()[0][1:].islower() else title


def method_titles(table: pd.DataFrame, prefix: str = "") -> pd.Series:
    return pd.Series(map(method_title, table[f"{prefix}features"], table[f"{prefix}model"]), table.index, object)


def number(value: Any, style: str = ".3f") -> str:
    return NOTHING if pd.isna(value) else format(value, style)


def numbers(values: pd.Series, style: str = ".3f") -> pd.Series:
    return pd.Series([number(value, style) for value in values], values.index, object)


def estimate(row: pd.Series, name: str, style: str = ".3f") -> str:
    """A score with the interval that the ``_low`` and ``_high`` columns give."""
    value, low, high = (number(row[name + end], style) for end in ("", "_low", "_high"))
    return value if value == NOTHING else f"{value} ({low} to {high})"


def estimates(table: pd.DataFrame, name: str, style: str = ".3f") -> pd.Series:
    return pd.Series([estimate(row, name, style) for _, row in table.iterrows()], table.index, object)


def with_spread(means: pd.Series, spreads: pd.Series, style: str = ".3f") -> pd.Series:
    return numbers(means, style) + (" ± " + numbers(spreads, style)).where(spreads.notna(), "")


def series(words: Iterable[str]) -> str:
    *others, last = [*words] or ["none"]
    return f"{', '.join(others)} and {last}" if others else last
