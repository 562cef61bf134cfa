"""The one reader of the tables that users bring. Every cell stays text; ``cohort/values.py`` interprets it."""

import csv
import io
import re
import sys
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from mssmplus_app.io.files import unescape_formula
from mssmplus_app.messages import Exit, InputError, listing

# ADNI's tables number their rows in ID, so its PTID and RID come first.
PERSON = ("participant_id", "subject_id", "participant", "subject", "sub", "PTID", "RID", "OASISID", "id")
SESSION = ("session_id", "session", "VISCODE2", "VISCODE")  # not "ses", which in OASIS is socioeconomic status
VISIT = (*SESSION, "visit", "visit_id", "visit_code", "visit_label", "timepoint", "wave")  # outside BIDS's own tables
FILENAME = ("filename",)
MISSING = frozenset(
    {"", "n/a", "na", "n.a.", "nan", "<na>", "null", "#n/a", "\\n", "-", "--", "\u2013", "\u2014", ".", "?"}
)
KEPT_AS_TEXT = re.compile(r"""^=?"(.*)"$|^'(.*)'$|^'(?=\d)""")  # how spreadsheets guard a cell
# Invisible signs go, and the full-width letters and digits of East Asian keyboards become plain ones.
PLAIN = dict.fromkeys(map(ord, "\ufeff\u200b")) | {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)}
DELIMITERS = "\t,;|"
MAX_BYTES, MAX_LINES, MAX_COLUMNS, MAX_TITLE_LINES = 64 * 2**20, 200_000, 20_000, 30
MANY_CELLS = 4_000_000  # beyond this, equal texts share their memory, which costs time


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    identifier: str

    @property
    def width(self) -> int:
        return max(position for position, name in enumerate(self.names, 1) if name)


@dataclass(eq=False)
class Table:
    path: Path
    header: Header
    rows: list["Row"] = field(default_factory=list)
    unnamed_lines: list[int] = field(default_factory=list)  # rows with values and no identifier

    @cached_property
    def columns(self) -> dict[str, str]:
        """The file's spelling of each column, by its key."""
        return {column_key(name): name for name in self.header.names if column_key(name)}

    @cached_property
    def positions(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {key: [] for key in self.columns}
        for position, name in enumerate(self.header.names):
            found.get(column_key(name), []).append(position)
        return found

    def find(self, names: Iterable[str]) -> str:
        """The key of the first of these columns that the table has, or an empty text."""
        for name in names:
            if (key := column_key(name)) in self.columns:
                return key
        return ""


@dataclass(eq=False, slots=True)
class Row:
    """Its cells are tidied only when they are read, so a fault in an unused column harms nothing."""

    table: Table
    line: int
    texts: tuple[str, ...]  # which the garbage collector need not visit
    identifier: str = ""

    def text(self, key: str) -> str:
        """Empty if the value or the column is missing."""
        found = ""
        for position in self.table.positions.get(key, ()):
            text = _tidy(self.texts[position]) if position < len(self.texts) else ""
            if text and found and text != found:
                raise InputError(
                    f"{self.table.path}, line {self.line}: two columns are named {key}, and hold {found[:60]!r} and "
                    f"{text[:60]!r}. Rename one."
                )
            found = found or text
        return found


@lru_cache(maxsize=2**15)
def column_key(name: str) -> str:
    """Equal for ``participant_id``, ``Participant ID`` and ``ParticipantID``."""
    return re.sub(r"[\W_]", "", name.casefold())


@lru_cache(maxsize=2**15)
def _tidy(text: str) -> str:
    text = " ".join((text if text.isascii() else text.translate(PLAIN)).split())
    if text.startswith(("=", '"', "'")):
        text = unescape_formula(KEPT_AS_TEXT.sub(r"\1\2", text))
    return "" if text.lower() in MISSING else text


def read_table(path: Path, identifiers: Sequence[str], lines: Sequence[str] | None = None) -> Table:
    """Read the rows below the line of column names, which must hold one of ``identifiers``."""
    lines = read_lines(path) if lines is None else lines
    header = find_header(lines, identifiers)
    if not header:
        first = next((line.strip() for line in lines if line.strip()), "")
        remedy = " If the people's column has another name, give it with --column participant_id=COLUMN."
        raise InputError(
            f"{path} has no {identifiers[0]} column: it {f'begins with {first[:100]!r}' if first else 'is empty'}. "
            f"It needs a line of at most {MAX_COLUMNS:,} column names, separated by tabs, commas or semicolons."
            + remedy
            * (PERSON[0] in identifiers)
        )
    table, is_huge = Table(path, header), len(lines) * header.width > MANY_CELLS
    for line, texts in _records(path, lines, header):
        row = Row(table, line, tuple(map(sys.intern, texts) if is_huge else texts))
        row.identifier = row.text(header.identifier)
        if column_key(row.identifier) == header.identifier:  # tables joined end to end
            _require_same_header(row)
        elif row.identifier:
            table.rows.append(row)
        elif any(map(_tidy, texts)):
            table.unnamed_lines.append(line)
    return table


def read_lines(path: Path) -> list[str]:
    """Of a text file, or of a workbook's first sheet as if it were saved with tabs."""
    from bs4 import UnicodeDammit

    try:
        with path.open("rb") as file:
            content = file.read(min(path.stat().st_size, MAX_BYTES) + 1)
    except OSError as error:
        remedy = " Fetch it with datalad get." if path.is_symlink() and not path.exists() else ""
        raise InputError(f"{path} cannot be read: {error.strerror}.{remedy}", Exit.MISSING_INPUT) from error
    _require_within_limits(path, len(content), 0)
    if content.startswith(b"PK\x03\x04"):
        return _sheet_lines(path, content)
    _require_within_limits(path, 0, max(content.count(b"\n"), content.count(b"\r")))
    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    if "\0" in text:
        raise InputError(f"{path} is not a text table. Save it as TSV or CSV in UTF-8, or as an .xlsx workbook.")
    return text.replace("\r\n", "\n").replace("\r", "\n").split("\n")


def _require_within_limits(path: Path, size: int, lines: int) -> None:
    if size > MAX_BYTES or lines > MAX_LINES:
        raise InputError(
            f"{path} is beyond the limit for a table, {MAX_BYTES // 2**20} MB and {MAX_LINES:,} lines. "
            "Keep only the rows and columns that the analysis needs."
        )


def _sheet_lines(path: Path, content: bytes) -> list[str]:
    from openpyxl import load_workbook

    saved = io.StringIO()
    writer = csv.writer(saved, delimiter="\t", lineterminator="\n")
    try:
        unpacked = sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist())
        _require_within_limits(path, unpacked // 4, 0)  # a cell takes several times more room in XML than in text
        with warnings.catch_warnings(action="ignore"):  # about styles and other things that are not read
            sheet = load_workbook(io.BytesIO(content), read_only=True, data_only=True).worksheets[0]
            sheet.reset_dimensions()  # some programs record them wrongly
            for line, cells in enumerate(sheet.values, 1):
                writer.writerow(" ".join(cell.split()) if isinstance(cell, str) else cell for cell in cells)
                _require_within_limits(path, saved.tell(), line)
    except InputError:
        raise
    except Exception as error:  # a damaged workbook can fail anywhere in the library
        raise InputError(f"{path} cannot be read as a workbook. Save it as TSV or CSV, or as .xlsx.") from error
    return saved.getvalue().split("\n")


def find_header(lines: Sequence[str], identifiers: Sequence[str]) -> Header | None:
    """The line of column names, which titles and comments may precede."""
    candidates, wanted = [], [column_key(name) for name in identifiers]
    for number, line in enumerate(lines[:MAX_TITLE_LINES], 1):
        if re.match(r"(sub|ses)-(?!id\b)[A-Za-z0-9+]+([\t,;|]|$)", line):  # the rows have begun
            break
        for delimiter in [each for each in DELIMITERS if each in line] or DELIMITERS[:1]:
            if line.count(delimiter) < MAX_COLUMNS:
                names = [name.strip(" \t\xa0\ufeff\"'") for name in _split(line, delimiter)]
                keys = {column_key(name) for name in names}
                candidates += [Header(number, delimiter, names, key) for key in wanted if key in keys][:1]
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
            if last > line and any(
                text.partition("\n")[2].count(header.delimiter) >= max(width - 1, 1) for text in texts
            ):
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


def _require_same_header(row: Row) -> None:
    found, first = ([key for key in map(column_key, names) if key] for names in (row.texts, row.table.header.names))
    if found != first:
        raise InputError(
            f"{row.table.path}, line {row.line}: a second table begins, with columns {listing(row.texts)}. Merge the "
            "two, or save them as two files."
        )
