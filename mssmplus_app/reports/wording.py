"""Names, numbers and questions as a reader sees them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from mssmplus_app.features import FAMILIES
from mssmplus_app.recipes import model_title, reads_scans

NOTHING = "\N{EN DASH}"
VIEW_ORDER = "Each hemisphere is seen from the outside and from the middle; L is the left one."
SET_TITLES = {"mssmplus": "MSSM+", "mssm": "MSSM"} | {name: family.title for name, family in FAMILIES.items()}
FAMILY_OF = {name: family for family in FAMILIES.values() for name in family.maps}
COLUMN_TITLES = {
    "field_strength": "field strength",
    "software": "reconstruction software",
    "hippocampus": "relative hippocampal volume",
}


@dataclass(frozen=True)
class Phrases:
    """How to speak of a question, from its ``record`` in ``analysis.json``."""

    record: Mapping[str, Any]

    @property
    def name(self) -> str:
        return column_title(self.record["name"])

    @property
    def groups(self) -> tuple[str, ...]:
        """The cases and the controls; empty where the outcome is a number."""
        return tuple(self.record["groups"] or ())

    @property
    def title(self) -> str:
        if self.record["option"] == "trend":
            title = f"Trend over {series(self.record['stages'])}"
        elif self.record["option"] == "converts":
            title = capital(self.name)
        else:
            title = " against ".join(self.groups) or f"{capital(self.name)} and the cortex"
        moderator = self.record["interaction"]
        return title + ": yearly change" * self.record["change"] + (f", by {moderator}" if moderator else "")

    @property
    def effect(self) -> str:
        """A clause that follows "where"."""
        what, groups = "the yearly change" if self.record["change"] else "the cortex", series(self.groups)
        if moderator := self.record["interaction"]:
            link = f"difference in {what} between {groups}" if self.groups else f"link between {what} and {self.name}"
            return f"the {link} depends on {moderator}"
        return f"{what} differs between {groups}" if self.groups else f"{what} varies with {self.name}"

    @property
    def more(self) -> str:
        return "a later stage" if self.record["option"] == "trend" else f"higher {self.name}"

    def direction(self, changes: str) -> str:
        """A clause that gives the direction of the effect, from words such as "thinner cortex"."""
        if moderator := self.record["interaction"]:
            first, second = self.record["interaction_levels"] or (None, None)
            where = f"where {moderator} is {second} rather than {first}" if second else f"at higher {moderator}"
            return f"the effect of {self.groups[0] if self.groups else self.more} shifts towards {changes} {where}"
        if self.groups:
            return f"the {self.groups[0]} group shows {changes} than the {self.groups[1]} group"
        return f"{self.more} goes with {changes}"

    @property
    def effect_size(self) -> str:
        """What a map of ``stat-d`` holds."""
        if moderator := self.record["interaction"]:
            return f"Interaction with {moderator}, in SD"
        if self.groups:
            return "Cohen's d, {} less {}".format(*self.groups)
        return "SD per stage" if self.record["option"] == "trend" else f"SD per unit of {self.name}"


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def prose(title: str) -> str:
    """A title as it stands inside a sentence; acronyms keep their capitals."""
    title = title.replace("Linear model", "the linear model")
    return title[0].lower() + title[1:] if re.match(r"[A-Z][a-z]+\b", title) else title


def series(words: Iterable[str]) -> str:
    *others, last = [*words] or ["none"]
    return f"{', '.join(others)} and {last}" if others else last


def column_title(name: str) -> str:
    return COLUMN_TITLES.get(name, name)


def column_series(names: Iterable[str]) -> str:
    return series(map(column_title, names))


def set_title(name: str) -> str:
    return SET_TITLES.get(name, name)


def family_series(names: Iterable[str]) -> str:
    return series(FAMILIES[name].noun for name in names)


def map_title(name: str) -> str:
    """With the two depths of a contrast map."""
    depths = re.search(r"_g(\d+)_w(\d+)$", name)
    return FAMILY_OF[name].title + (f" ({depths[1]}%, {int(depths[2]) / 1000:g} mm)" if depths else "")


def method_title(features: str, model: str) -> str:
    if not reads_scans(model):
        return model_title(model)
    alone, plus, _ = model.partition("+")
    return f"{model_title(alone)} on {prose(set_title(features))}" + " with the baseline" * bool(plus)


def method_prose(row: pd.Series) -> str:
    return prose(method_title(row["features"], row["model"]))


def method_titles(table: pd.DataFrame, prefix: str = "") -> pd.Series:
    return pd.Series(map(method_title, table[f"{prefix}features"], table[f"{prefix}model"]), table.index, object)


def number(value: Any, style: str = ".3f") -> str:
    """What is rounded to zero has no sign."""
    return NOTHING if pd.isna(value) else re.sub(r"^[-+](?=[0.]+%?$)", "", format(value, style))


def headline_score(value: Any) -> str:
    """With two decimals, unless those would pass it off as perfect."""
    return number(value, ".3f" if 0.995 <= value < 1 else ".2f")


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


def scan_names(table: pd.DataFrame) -> pd.Series:
    return table["participant_id"] + (" " + table["session_id"].astype(object)).fillna("")
