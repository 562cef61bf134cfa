"""A group run's folder as the report reads it, and the blocks that its sections are made of.

``templates/blocks.html`` has a macro for each kind of block.
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import matplotlib.figure
import numpy as np
import pandas as pd
from PIL import Image

from mssmplus_app.features import FeatureSet
from mssmplus_app.io.files import read_json, read_result
from mssmplus_app.io.surface_maps import read_surface_map
from mssmplus_app.io.template import Template
from mssmplus_app.recipes import reads_scans
from mssmplus_app.reports.page import data_uri
from mssmplus_app.reports.plots import CASE_COLOUR, CONTROL_COLOUR, FAINT
from mssmplus_app.reports.wording import Phrases

TEXT_COLUMNS = ("group", "note", "warning", "direction", "regions", "peak_region", "region", "outlier", "compared_with")
PNG_OPTIONS: dict[str, Any] = {"dpi": (300, 300), "compress_level": 2}
MOST_EMBEDDED_BYTES = 1_000_000  # of one table; mail servers refuse large pages
LONG = 30  # rows, beyond which a table scrolls


@dataclass(frozen=True)
class Finding:
    """A plain sentence on top of its section. The few that are ``first`` stand on the first screen."""

    text: str
    doubtful: bool = False
    first: bool = False


@dataclass(frozen=True)
class Headline:
    """A large number for the first screen."""

    value: str
    label: str


@dataclass(frozen=True)
class Text:
    text: str
    lead: str = ""
    style: str = ""  # a class of the style sheet
    files: Sequence[str] = ()


@dataclass(frozen=True)
class Figure:
    """The first one that is an ``opening`` stands on the first screen, and the others stay in their sections."""

    title: str
    caption: str
    image: str  # a data URI
    name: str  # under which a reader saves it
    folded: bool = False
    opening: bool = False


@dataclass(frozen=True)
class Table:
    """``cells`` are text, and ``files`` hold the same in full. The first ``labels`` columns are no numbers."""

    title: str
    caption: str
    cells: Mapping[str, Any]
    files: Sequence[str] = ()
    labels: int = 1
    folded: bool = False

    @cached_property
    def rows(self) -> list[list[str]]:
        return pd.DataFrame(dict(self.cells)).to_numpy(object).tolist()

    @property
    def is_long(self) -> bool:
        return len(self.rows) > LONG


@dataclass(frozen=True)
class Viewer:
    scene: dict[str, Any]


@dataclass(frozen=True)
class References:
    entries: Sequence[str]


Blocks = Iterator[Finding | Headline | Text | Figure | Table | Viewer | References]


class Results:
    """``saver`` compresses the brain pictures while the plots are drawn; ``saved`` tells how that went."""

    def __init__(self, folder: Path, template: Template, saver: Executor) -> None:
        self.folder, self.template, self._saver = folder, template, saver
        self.saved: list[Future] = []
        self.facts: dict[str, Any] = read_json(folder / "analysis.json")
        self.settings: dict[str, Any] = self.facts["settings"]
        self.question = Phrases(self.facts["question"])
        self.table, self.surface_map = cache(self._read_table), cache(self._read_map)

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def _read_table(self, name: str) -> pd.DataFrame:
        return read_result(self.folder / name, TEXT_COLUMNS)

    def _read_map(self, subfolder: str, ending: str) -> dict[str, np.ndarray] | None:
        return read_surface_map(self.folder / subfolder, self.template, ending)

    @cached_property
    def scans(self) -> pd.DataFrame:
        """The rows of ``cohort.tsv`` that were used, with the name of their ``group``."""
        used = self.table("cohort.tsv").query("role != 'excluded'")
        return used.assign(group=self.group_names(used["label"]))

    @cached_property
    def people(self) -> pd.DataFrame:
        """Each person's first row of ``scans``."""
        return self.scans.drop_duplicates("participant_id")

    def group_names(self, labels: pd.Series) -> pd.Series:
        """One name for everyone where there are no groups."""
        if not (self.question.groups and labels.notna().any()):
            return pd.Series("everyone", labels.index, object)
        return labels.map(dict(zip((1, 0), self.question.groups, strict=True))).astype(object).fillna("unlabelled")

    @property
    def colours(self) -> dict[str, str]:
        """Of the groups."""
        return dict(zip(self.question.groups, (CASE_COLOUR, CONTROL_COLOUR), strict=False)) | {"unlabelled": FAINT}

    @cached_property
    def main_set(self) -> str:
        """The largest. What the report leads with never depends on the results."""
        if "model" in self.facts:
            return self.facts["model"]["features"]
        return max(self.settings["features"], key=lambda name: len(FeatureSet.parse(name).families))

    def main_row(self, table: pd.DataFrame) -> pd.Series:
        """The main set's first row with SV-ViT, or else with another network, or else with a simpler model."""
        rows = table[table["features"] == self.main_set]
        ranks = [(not reads_scans(name), "+" in name, name == "linear", name != "sv-vit") for name in rows["model"]]
        return rows.iloc[ranks.index(min(ranks))]

    def figure(
        self, name: str, picture: matplotlib.figure.Figure | Image.Image, title: str, caption: str, **placing: bool
    ) -> Figure:
        """Save a picture for print, and return its block for the page."""
        (folder := self.folder / "figures").mkdir(exist_ok=True)
        if isinstance(picture, Image.Image):
            block = Figure(title, caption, data_uri(picture), f"{name}.jpg", **placing)
            self.saved.append(self._saver.submit(picture.save, folder / f"{name}.png", **PNG_OPTIONS))
            return block
        picture.savefig(path := folder / f"{name}.svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return Figure(title, caption, data_uri(path.read_bytes(), "image/svg+xml"), path.name, **placing)

    def embedded(self, name: str) -> str | None:
        """A table or text as a data URI, unless it is too large."""
        path = self.folder / name
        return data_uri(path.read_bytes(), "text/plain") if path.stat().st_size <= MOST_EMBEDDED_BYTES else None


def rows_of(table: pd.DataFrame, method: pd.Series) -> pd.DataFrame:
    return table[(table["features"] == method["features"]) & (table["model"] == method["model"])]
