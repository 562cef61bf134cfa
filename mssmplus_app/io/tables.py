"""The one reader of the tables that users bring. Every cell stays text; ``values`` interprets it."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from bs4 import UnicodeDammit

from mssmplus_app.io.scans import Scan, parse_id
from mssmplus_app.messages import Exit, InputError, listing

PERSON = ("participant_id", "subject_id", "participant", "subject", "sub", "id")
SESSION = ("session_id", "session")  # not "ses", which in OASIS is socioeconomic status
FILENAME = ("filename",)
MISSING = frozenset(
    {"", "n/a", "na", "n.a.", "nan", "<na>", "null", "#n/a", "\\n", "-", "--", "\u2013", "\u2014", ".", "?"}
)
DELIMITERS = "\t,;|"
MAX_BYTES, MAX_LINES, MAX_COLUMNS, MAX_TITLE_LINES = 64 * 2**20, 200_000, 20_000, 30


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    identifier: str

    @property
    def width(self) -> int:
        return max(position for position, name in enumerate(self.names, 1) if name)


class Row(NamedTuple):
    """``cells`` holds the values that are not missing, by the key of their column."""

    line: int
    identifier: str
    cells: dict[str, str]

    @property
    def scan(self) -> Scan:
        """Whom a row of a table of people describes; without a session if it describes the whole person."""
        sessions = (self.cells[key] for key in map(column_key, SESSION) if key in self.cells)
        return parse_id(self.identifier, next(sessions, ""))


@dataclass(frozen=True, eq=False)
class Table:
    path: Path
    header: Header
    rows: list[Row]
    unnamed_lines: list[int]  # rows with values and no identifier

    @cached_property
    def columns(self) -> dict[str, str]:
        """The file's spelling of each column, by its key."""
        return {column_key(name): name for name in self.header.names if name}


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Equal for ``participant_id``, ``Participant ID`` and ``ParticipantID``."""
    return re.sub(r"[\W_]", "", name.casefold())


def read_table(path: Path, identifiers: Sequence[str], keep: Collection[str]) -> Table:
    """Read the rows below the first line that names one of ``identifiers``, and of them the columns in ``keep``."""
    lines = read_lines(path)
    header = find_header(lines, identifiers)
    if not header:
        first = next((line.strip() for line in lines if line.strip()), "")
        raise InputError(
            f"{path} has no {identifiers[0]} column: it {f'begins with {first[:100]!r}' if first else 'is empty'}. "
            f"It needs a line of at most {MAX_COLUMNS:,} column names, separated by tabs, commas or semicolons."
        )
    keys = [column_key(name) for name in header.names]
    wanted = {column_key(name) for name in (*keep, *SESSION, header.identifier)}
    kept = [(position, key) for position, key in enumerate(keys) if key in wanted]
    rows, unnamed = [], []
    for line, texts in _records(path, lines, header):
        cells = _cells(path, line, texts, kept)
        identifier = cells.pop(header.identifier, "")
        if column_key(identifier) == header.identifier:  # tables joined end to end repeat their header
            _require_same_header(path, line, texts, keys)
        elif identifier:
            rows.append(Row(line, identifier, cells))
        elif cells:
            unnamed.append(line)
    return Table(path, header, rows, unnamed)


def read_lines(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        remedy = " Fetch it with datalad get." if path.is_symlink() and not path.exists() else ""
        raise InputError(f"{path} cannot be read: {error.strerror}.{remedy}", Exit.MISSING_INPUT) from error
    if len(content) > MAX_BYTES or max(content.count(b"\n"), content.count(b"\r")) > MAX_LINES:
        raise InputError(
            f"{path} is beyond the limit for a table, {MAX_BYTES // 2**20} MB and {MAX_LINES:,} lines. "
            "Keep only the rows and columns that the analysis needs."
        )
    # A byte-order mark, then these in order. Statistical detectors garble short UTF-8 tables.
    text = UnicodeDammit(content or b"\n", user_encodings=["utf-8", "windows-1252"]).unicode_markup
    if text is None or "\0" in text:
        raise InputError(f"{path} is not a text table. Save it as TSV or CSV, in UTF-8.")
    return re.split(r"\r\n|\r|\n", text.replace("\ufeff", "").replace("\u200b", ""))


def find_header(lines: Sequence[str], identifiers: Sequence[str]) -> Header | None:
    """The line of column names, which titles and comments may precede."""
    candidates = []
    for number, line in enumerate(lines[:MAX_TITLE_LINES], 1):
        if re.match(r"sub-(?!id\b)[A-Za-z0-9+]+([\t,;|]|$)", line):  # the rows have begun
            break
        for delimiter in DELIMITERS:
            if line.count(delimiter) < MAX_COLUMNS:
                names = [name.strip(" \t\xa0\"'") for name in _split(line, delimiter)]
                keys = {column_key(name) for name in names}
                found = [key for key in map(column_key, identifiers) if key in keys]
                candidates += [Header(number, delimiter, names, key) for key in found[:1]]
    # A title may hold an identifier's name too, but the header is wider.
    return max(candidates, key=lambda header: header.width, default=None)


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []


def _records(path: Path, lines: Sequence[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    """The rows' first line numbers and cells, without comments."""
    for number, text in enumerate(lines, 1):
        if text.count(header.delimiter) >= MAX_COLUMNS:
            raise InputError(f"{path}, line {number}: beyond the limit of {MAX_COLUMNS:,} columns. Remove unused ones.")
    body = (f"{line}\n" for line in lines[header.line :])
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True)
    width, line = header.width, header.line + 1
    identifier_leads = column_key(header.names[0]) == header.identifier
    try:
        for texts in reader:
            last = header.line + reader.line_num
            if last > line and any(text.count(header.delimiter) >= width - 1 for text in texts if "\n" in text):
                raise csv.Error("a quotation mark opens here and swallows the rows below")
            if texts and not (texts[0].startswith("#") and (identifier_leads or len(texts) < width)):
                if any(text.strip() for text in texts[width:]):
                    raise csv.Error(f"it has {len(texts)} cells, and the header has {width}")
                yield line, texts
            line = last + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: {error}. Enclose a value that holds {header.delimiter!r} in a pair of "
            "double quotation marks, and remove stray ones."
        ) from error


def _cells(path: Path, line: int, texts: Sequence[str], kept: Sequence[tuple[int, str]]) -> dict[str, str]:
    cells: dict[str, str] = {}
    for position, key in kept:
        text = " ".join(texts[position].split()) if position < len(texts) else ""
        text = re.sub(r"""^=?"(.*)"$|^'(.*)'$|^'(?=\d)""", r"\1\2", text)  # how spreadsheets keep a cell as text
        if text.lower() not in MISSING and cells.setdefault(key, text) != text:
            raise InputError(
                f"{path}, line {line}: two columns are named {key}, and hold {cells[key]!r} and {text!r}. Rename one."
            )
    return cells


def _require_same_header(path: Path, line: int, texts: Sequence[str], keys: Sequence[str]) -> None:
    if [key for key in map(column_key, texts) if key] != [key for key in keys if key]:
        raise InputError(f"{path}, line {line}: a second table begins, with columns {listing(texts)}. Merge the two.")
