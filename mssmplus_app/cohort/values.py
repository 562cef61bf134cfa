"""What a cell's text means: an age, a sex, a vendor, a diagnosis, a date or a number."""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from dateutil import parser

from mssmplus_app.io.tables import MISSING, Row, Table
from mssmplus_app.messages import InputError

MAX_AGE = 120
AGE = re.compile(r"(?i)(?:>=?|≥)? ?\+?(\d+(?:[.,]\d*)?(?:e\+?0?[012])?) ?\+? ?(?:y|yrs?|years?)?")
PER_YEAR = {"month": 12, "week": 52.18, "day": 365.25}
SEXES = dict.fromkeys(("f", "female", "woman", "women"), "F") | dict.fromkeys(("m", "male", "man", "men"), "M")
VENDORS = {"Siemens": r"siemens", "GE": r"^ge(\b|_|ms|health|medical)|general.?electric", "Philips": r"philips"}
UNKNOWN_VENDOR = "unknown"
NOT_KNOWN = MISSING - {""} | {"missing", "unknown", "not known", "not available", "not applicable", "not done"}
NUMBER = re.compile(r"[-+\u2212]?(\d[\d.,' ]*|[.,]\d+)([eE][-+]?\d{1,2})?")
PLAIN_NUMBER = re.compile(r"[-+]?(\d{1,20}([.,]\d*)?|[.,]\d+)([eE][-+]?\d{1,2})?")
TWO_READINGS = re.compile(r"\D?[1-9]\d{0,2}[.,]\d{3}")  # 1,234
BOUND = re.compile(r"^[<>≤≥]=? ?")
IS_BOUND = re.compile(r"[<>≤≥]=? ?\d|[\d.,]+ ?\+")
CAPPED = " (capped)"
DATE = re.compile(r"(?i)(\d{1,4}([-/. ])(\d{1,2}|[a-z]{3,9})\2\d{1,4}|[a-z]{3,9}\.? \d{1,2},? \d{4})([T ,].{0,30})?")
# What data sets write for a missing value: -1, -4, 88, 99, 998, 9999, -999, 888.8 and the like.
CODES = frozenset(
    [*range(-9, 0), 88.8, 888.8, 99.9, 999.9]
    + [sign * int(digit * length) for sign in (1, -1) for digit in "789" for length in range(2, 8)]
    + [10**length - less for length in range(2, 6) for less in range(2, 6)]
)
ELAPSED = {  # columns of time since the baseline, with their units in a year
    **dict.fromkeys(("years", "yearsbl", "yearssincebaseline", "yearsfrombaseline"), 1.0),
    **dict.fromkeys(("months", "monthbl", "monthssincebaseline", "monthsfrombaseline"), 12.0),
    **dict.fromkeys(("days", "dayssincebaseline", "daysfrombaseline", "daystovisit", "mrdelay"), 365.25),
}
# ADNI writes a visit's diagnosis as CN, MCI or Dementia, and the baseline's in finer groups.
ADNI_GROUPS = {"smc": "CN", "emci": "MCI", "lmci": "MCI"}
ADNI_NAMES = {"nl": "CN", "emci": "MCI", "lmci": "MCI", "ad": "Dementia"}  # that a question may use as well


class Cell(NamedTuple):
    """A value that is not missing, with its place and with its column's entry in the JSON sidecar."""

    text: str
    row: Row
    column: "Column"
    about: Mapping[str, Any]
    years_later: float = 0  # for an age that was recorded at another visit

    @property
    def name(self) -> str:
        return self.row.table.columns[self.column.key]

    @property
    def source(self) -> str:
        later = f" {'+' if self.years_later > 0 else '-'} {abs(self.years_later):.3g} years" if self.years_later else ""
        return f"{self.row.table.path.name}:{self.name}{later}{CAPPED * self.is_capped}"

    @property
    def code(self) -> str:
        """The text, without the ``.0`` that numerical software appends to a code."""
        return re.sub(r"^(\d+)[.,]0+$", r"\1", self.text) if self.text.endswith("0") else self.text

    @property
    def levels(self) -> dict[str, str]:
        """What each code means."""
        levels = self.about.get("Levels")
        meanings = levels.items() if isinstance(levels, dict) else ()
        described = {code: level.get("Description") if isinstance(level, dict) else level for code, level in meanings}
        return {code: " ".join(level.split()) if isinstance(level, str) else "" for code, level in described.items()}

    @property
    def meaning(self) -> str:
        """What ``Levels`` says of the code, else the code."""
        return (self.levels.get(self.code) if self.about else "") or self.code

    @property
    def is_capped(self) -> bool:
        """Whether it gives a limit in place of the value, as ``89+`` and ``>1700`` do."""
        return bool(IS_BOUND.match(self.text))

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.row.table.path}, line {self.row.line}: {self.name} is {self.text[:60]!r}, {cause}")


@dataclass(frozen=True, eq=False)
class Column:
    """One column of a table, or of all the people's tables of one kind. Its other cells explain a doubtful one."""

    key: str
    rows: Sequence[Row]
    dictionary: Callable[[Table], Mapping[str, Any]]

    def cell(self, row: Row) -> Cell | None:
        if not (text := row.text(self.key)):
            return None
        about = self.dictionary(row.table).get(self.key)
        cell = Cell(text, row, self, about if isinstance(about, dict) else {})
        return None if about and cell.levels.get(cell.code, "").lower() in NOT_KNOWN else cell

    def __iter__(self) -> Iterator[Cell]:
        return filter(None, map(self.cell, self.rows))

    @cached_property
    def decimal_mark(self) -> str:
        """The mark that the column's numbers, or else the table's, prove to be decimal. Empty if none does."""
        if mark := next(filter(None, (_evident_mark(cell.text) for cell in self)), ""):
            return mark
        # Semicolons separate cells where commas are decimal, and there a point may group thousands.
        if not any(cell.row.table.header.delimiter == ";" or "," in cell.text for cell in self):
            return "."
        marks = {_evident_mark(text.strip()) for row in self.rows[:200] for text in row.texts} - {""}
        return marks.pop() if len(marks) == 1 else ""

    @cached_property
    def day_comes_first(self) -> bool | None:
        """In dates such as 01/02/2011; None if no other date of the column tells."""
        pairs = {
            (int(found[1]), int(found[2])) for cell in self if (found := re.match(r"(\d\d?)\D(\d\d?)\D", cell.text))
        }
        signs = {first > 12 for first, second in pairs if max(first, second) > 12}
        return signs.pop() if len(signs) == 1 else None

    @cached_property
    def numbers(self) -> list[float]:
        """Those that can be read."""
        numbers, rows = list[float](), defaultdict(list)
        for row in self.rows:
            with suppress(InputError):
                rows[row.text(self.key)].append(row)
        for alike in rows.values():
            with suppress(InputError):
                numbers += [read_number(cell)] * len(alike) if (cell := self.cell(alike[0])) else []
        return numbers

    @cached_property
    def missing_codes(self) -> set[float]:
        """The usual codes for a missing value that stand far from the other numbers."""
        numbers, distinct = self.numbers, set(self.numbers)
        # Small negative numbers are values where they continue a scale, as in -2, -1, 0, 1.
        below = distinct.intersection(range(-9, 0))
        is_scale = {-2, -1} <= below or (len(below) > 2 and not distinct.isdisjoint((0, 1, 2)))
        is_scale |= distinct <= {-1, 0, 1} and numbers.count(-1) >= len(numbers) / 10
        others = [number for number in numbers if number not in CODES or (is_scale and number in below)]
        if len(others) < 5:
            return set()
        low, high, spread = min(others), max(others), float(np.std(others))

        def is_far(code: float) -> bool:
            nearest = min(max(code, low), high)
            is_beyond = abs(code) > abs(nearest) and abs(code - nearest) > max(3 * spread, abs(nearest) / 2)
            return is_beyond or code < 0 <= low

        return set(filter(is_far, CODES & distinct))


def parse_age(cell: Cell) -> float:
    """In years. A capped age such as ``89+`` is its bound."""
    if cell.about and cell.code.isdigit() and not AGE.fullmatch(cell.meaning):
        raise cell.error(f"a code for {cell.meaning!r}. Give ages in years with --phenotype.")
    match = AGE.fullmatch(cell.meaning if cell.about and cell.code.isdigit() else cell.text)
    units = str(cell.about.get("Units")).lower().removesuffix("s")
    if match and 0 < (years := (number := float(match[1].replace(",", "."))) / PER_YEAR.get(units, 1)) <= MAX_AGE:
        _refuse_missing_code(cell, number)
        return years + cell.years_later
    raise cell.error(
        f"which is no age above 0 and up to {MAX_AGE} years. Write one number, or n/a, there or in a --phenotype table."
    )


def parse_sex(cell: Cell) -> str:
    return SEXES.get(cell.meaning.lower()) or SEXES.get(cell.text.lower().removesuffix("."), cell.code)


def parse_vendor(cell: Cell) -> str:
    return vendor_of(cell.meaning) or vendor_of(cell.text) or cell.code


def vendor_of(manufacturer: str) -> str | None:
    known = (vendor for vendor, pattern in VENDORS.items() if re.search(pattern, manufacturer.lower()))
    return next(known, UNKNOWN_VENDOR if manufacturer.lower() == UNKNOWN_VENDOR else None)


def parse_field_strength(cell: Cell) -> float | None:
    if (tesla := nominal_tesla(cell.meaning)) or cell.text.lower() in NOT_KNOWN:
        return tesla
    raise cell.error("which is no field strength. Write it in tesla, as 1.5 or 3, or write n/a.")


def nominal_tesla(text: str) -> float | None:
    """Magnets are sold as 1.5 T and 3 T, and report 1.494 or 2.89; some report gauss."""
    if not (match := re.fullmatch(r"(?i)(\d{1,6}(?:[.,]\d*)?) ?(t|tesla)?( mri)?", text)):
        return None
    tesla = float(match[1].replace(",", "."))
    tesla /= 10_000 if tesla >= 500 else 1
    nominal = next((each for each in (1.0, 1.5, 3.0, 7.0) if abs(tesla / each - 1) < 0.05), round(tesla, 2))
    return nominal if 0 < nominal < 25 else None


def alternatives(option: str) -> list[str]:
    """The values of a comma list, and the whole, which may be one value with a comma in it."""
    values = (" ".join(value.split()) for value in (*option.split(","), option))
    return list(dict.fromkeys(filter(None, values)))


def parse_diagnosis(cell: Cell, asked: Mapping[str, str]) -> str:
    """Spelt as in ``asked``, whose keys are in lower case, if the code or its meaning is one of them."""
    text = cell.meaning if cell.code.isdigit() else cell.code
    names = [cell.code, cell.meaning, text.removesuffix(".")]
    if is_adnis(cell.row.table.columns):
        text, enrolled = text.rpartition(" to ")[2], cell.row.text("dxbl")  # older files write "MCI to Dementia"
        text = "AD" if text.lower() == "dementia" else text
        finer = [enrolled] if ADNI_GROUPS.get(enrolled.lower()) == text else []
        names = [*finer, *names, text, ADNI_NAMES.get(text.lower(), text)]
    return next((asked[name.casefold()] for name in names if name.casefold() in asked), text)


def is_adnis(keys: Container[str]) -> bool:
    """Whether a table with these columns is one of ADNI's."""
    return any(key in keys for key in ("ptid", "viscode", "viscode2"))


def parse_date(cell: Cell) -> float:
    """In years, such as 2011.16."""
    if re.fullmatch(r"\d{5}([.,]\d+)?", cell.text):  # a spreadsheet's count of days, shown as a number
        return _years(datetime(1899, 12, 30) + timedelta(float(cell.text.replace(",", "."))))
    if (years := iso_years(cell.text)) is not None:
        return years
    if DATE.fullmatch(cell.text):
        first, second, *_ = re.split(r"[-/., ]", cell.text)
        is_doubtful = first.isdigit() and second.isdigit() and len(first) < 3 and int(first) != int(second)
        day_first = is_doubtful and cell.column.day_comes_first
        if day_first is None and max(int(first), int(second)) <= 12:
            raise cell.error("where either the day or the month may come first. Write dates as 2011-03-31.")
        with suppress(ValueError, OverflowError):
            return _years(parser.parse(cell.text, dayfirst=bool(day_first), ignoretz=True))
    raise cell.error("which is no date. Write dates as 2011-03-31, or write n/a.")


def iso_years(text: str) -> float | None:
    """Of ``2011-03-31`` or ``20110331``, with or without a time of day."""
    if "18" <= text[:2] <= "22":
        with suppress(ValueError):
            return _years(datetime.fromisoformat(text))
    return None


def _years(moment: datetime) -> float:
    """The time of day only orders the visits of one day."""
    since = moment.replace(tzinfo=None) - datetime(2000, 1, 1)
    return 2000 + since.days / 365.25 + since.seconds * 1e-11


def parse_elapsed(cell: Cell) -> float | None:
    """Years since the baseline. A column named just ``years`` or ``days`` may count other things, unless it has a 0."""
    is_vague = cell.column.key in ("years", "months", "days") and 0 not in cell.column.numbers
    return None if is_vague else read_number(cell) / ELAPSED[cell.column.key]


def parse_number(cell: Cell) -> float:
    """A value beyond an assay's range, such as ``>1700``, is that limit."""
    _refuse_missing_code(cell, number := read_number(cell))
    return number


def read_number(cell: Cell) -> float:
    text = BOUND.sub("", cell.text.replace("\u2212", "-"))
    if TWO_READINGS.fullmatch(text):
        if not (mark := cell.column.decimal_mark):
            raise cell.error("where the mark may be decimal or group thousands. Write 1234 or 1.2340.")
        return float(text.replace(",", ".") if mark in text else re.sub("[.,]", "", text))
    if not PLAIN_NUMBER.fullmatch(text):
        mark = _evident_mark(text) or "."
        thousands = "[.' ]" if mark == "," else "[,' ]"
        if not re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}({thousands}\d{{3}}){{1,6}}([{mark}]\d+)?", text):
            raise cell.error("but the column holds numbers. Write a number or n/a, or give it Levels in its JSON.")
        text = re.sub(thousands, "", text)
    return float(text.replace(",", "."))


def _evident_mark(text: str) -> str:
    marks = re.findall(r"[.,]", text) if NUMBER.fullmatch(text) and not DATE.fullmatch(text) else []
    if len(marks) > 1:
        return marks[-1] if marks[0] != marks[-1] else {".": ",", ",": "."}[marks[0]]
    return marks[0] if marks and not TWO_READINGS.fullmatch(text) else ""


def _refuse_missing_code(cell: Cell, number: float) -> None:
    if number not in CODES or number not in cell.column.missing_codes:
        return
    limit = cell.about.get("Minimum" if number < 0 else "Maximum")
    if not (isinstance(limit, int | float) and abs(limit) >= abs(number) and limit * number > 0):
        raise cell.error(
            "far from the column's other values, so it is probably a code for a missing value. Write n/a in its "
            f'place. If it is a true value, give {cell.name} a "Minimum" and a "Maximum" in '
            f"{cell.row.table.path.with_suffix('.json').name}."
        )


def kind_of(cells: Iterable[Cell]) -> Callable[[Cell], Any]:
    """The parser for a column that has no standard meaning."""
    distinct = {cell.text: cell for cell in cells}
    if any(
        level.lower() not in NOT_KNOWN for cell in distinct.values() if cell.about for level in cell.levels.values()
    ):
        return parse_text
    if sum(bool(DATE.fullmatch(text)) for text in distinct) > len(distinct) / 2:
        return parse_date
    # A stray word among measurements must be reported: as categories they would be fitted without complaint.
    numbers = sum(bool(NUMBER.fullmatch(text)) for text in distinct)
    numbers += sum(cell.is_capped for cell in distinct.values()) if numbers > 1 else 0
    return parse_text if numbers < len(distinct) and numbers <= max(2, len(distinct) / 2) else parse_number


def parse_text(cell: Cell) -> str:
    return cell.code
