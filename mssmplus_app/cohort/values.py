"""What a cell's text means: an age, a sex, a vendor, a diagnosis or a number."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mssmplus_app.messages import InputError

MAX_AGE = 120
AGE = re.compile(r"(?i)(?:>=?|≥)? ?\+?(\d+(?:[.,]\d*)?(?:e\+?0?[012])?) ?\+? ?(?:y|yrs?|years?)?")
PER_YEAR = {"month": 12, "week": 52.18, "day": 365.25}
SEXES = dict.fromkeys(("f", "female", "woman", "women"), "F") | dict.fromkeys(("m", "male", "man", "men"), "M")
VENDORS = {"Siemens": r"siemens", "GE": r"^ge(\b|_|ms|health|medical)|general.?electric", "Philips": r"philips"}
UNKNOWN_VENDOR = "unknown"
NUMBER = re.compile(r"[-+\u2212]?(\d[\d.,' ]*|[.,]\d+)([eE][-+]?\d{1,2})?")


class Cell(NamedTuple):
    """A value that is not missing, with its place and with its column's entry in the JSON sidecar."""

    text: str
    path: Path
    line: int
    column: str
    about: Any = None
    delimiter: str = "\t"

    @property
    def source(self) -> str:
        return f"{self.path.name}:{self.column}"

    @property
    def code(self) -> str:
        """The text, without the ``.0`` that numerical software appends to a code."""
        return re.sub(r"^(\d+)[.,]0+$", r"\1", self.text)

    @property
    def levels(self) -> dict[str, Any]:
        levels = self.described("Levels")
        return levels if isinstance(levels, dict) else {}

    @property
    def meaning(self) -> str:
        """What ``Levels`` says of the code, else the code."""
        level = self.levels.get(self.code)
        level = level.get("Description") if isinstance(level, dict) else level
        return " ".join(level.split()) or self.code if isinstance(level, str) else self.code

    def described(self, field: str) -> Any:
        return self.about.get(field) if isinstance(self.about, dict) else None

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.path}, line {self.line}: {self.column} is {self.text[:60]!r}, {cause}")


def parse_age(cell: Cell) -> float:
    """In years. A capped age such as ``89+`` is its bound."""
    if cell.code.isdigit() and cell.meaning != cell.code and not AGE.fullmatch(cell.meaning):
        raise cell.error(f"a code for {cell.meaning!r}. Give ages in years with --phenotype.")
    match = AGE.fullmatch(cell.meaning if cell.code.isdigit() else cell.text)
    units = str(cell.described("Units")).lower().removesuffix("s")
    if match and (years := float(match[1].replace(",", ".")) / PER_YEAR.get(units, 1)) <= MAX_AGE:
        return years
    raise cell.error(
        f"which is no age from 0 to {MAX_AGE} years. Write one number, or n/a, there or in a --phenotype table."
    )


def is_capped(cell: Cell) -> bool:
    return bool(re.search(r"^[>≥]|\d ?\+", cell.text))


def parse_sex(cell: Cell) -> str:
    return SEXES.get(cell.meaning.lower()) or SEXES.get(cell.text.lower(), cell.code)


def parse_vendor(cell: Cell) -> str:
    texts = cell.meaning.lower(), cell.text.lower()
    known = (vendor for vendor, pattern in VENDORS.items() if any(re.search(pattern, text) for text in texts))
    return next(known, UNKNOWN_VENDOR if cell.text.lower() == UNKNOWN_VENDOR else cell.code)


def alternatives(option: str) -> list[str]:
    """The values of a comma list, and the whole, which may be one value with a comma in it."""
    values = (" ".join(value.split()) for value in (*option.split(","), option))
    return list(dict.fromkeys(filter(None, values)))


def parse_diagnosis(cell: Cell, groups: Sequence[str]) -> str:
    """Spelt as in ``groups`` if the code or its meaning is one of them."""
    spelling = {value.casefold(): value for group in groups for value in alternatives(group)}
    asked = spelling.get(cell.code.casefold()) or spelling.get(cell.meaning.casefold())
    return asked or (cell.meaning if cell.code.isdigit() else cell.code)


def decimal_mark(cells: Sequence[Cell]) -> str:
    """The mark that one column's numbers prove to be decimal; empty where 1,234 could be read both ways."""
    for cell in cells:
        marks = re.findall(r"[.,]", cell.text)
        if len(marks) > 1:
            return marks[-1] if marks[0] != marks[-1] else {".": ",", ",": "."}[marks[0]]
        if marks and not re.fullmatch(r"\D?[1-9]\d{0,2}[.,]\d{3}", cell.text):
            return marks[0]
    # Semicolons separate cells where commas are decimal, and there a point may group thousands.
    return "" if any(cell.delimiter == ";" or "," in cell.text for cell in cells) else "."


def parse_number(cell: Cell, mark: str) -> float:
    text = cell.text.replace("\u2212", "-")
    if not mark and re.search(r"[.,]", text):
        raise cell.error("where the mark may be decimal or group thousands. Write 1234 or 1.2340.")
    thousands = "[.' ]" if mark == "," else "[,' ]"
    if re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}({thousands}\d{{3}})+([{mark or '.'}]\d+)?", text):
        text = re.sub(thousands, "", text)
    if not re.fullmatch(r"[-+]?(\d{1,20}([.,]\d*)?|[.,]\d+)([eE][-+]?\d{1,2})?", text):
        raise cell.error("but the column holds numbers. Write a number or n/a, or give the column Levels in its JSON.")
    return float(text.replace(",", "."))
