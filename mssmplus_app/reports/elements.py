"""What a section of the group report is made of. ``templates/blocks.html`` has a macro of each name."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class Finding:
    """A plain sentence for the first screen."""

    text: str
    doubtful: bool = False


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


@dataclass(frozen=True)
class Figure:
    title: str
    caption: str
    image: str  # a data URI
    file: str
    folded: bool = False


@dataclass(frozen=True)
class Cell:
    text: str
    link: str | None = None
    marked: bool = False


@dataclass(frozen=True)
class Table:
    """``cells`` are text or ``Cell``; ``files`` hold the same in full. The first ``labels`` columns are no numbers."""

    title: str
    caption: str
    cells: pd.DataFrame
    files: Sequence[str]
    labels: int = 1
    folded: bool = False


@dataclass(frozen=True)
class Viewer:
    scene: dict[str, Any]
    library: str


@dataclass(frozen=True)
class References:
    entries: Sequence[str]


Elements = Iterator[Finding | Headline | Text | Figure | Table | Viewer | References]
