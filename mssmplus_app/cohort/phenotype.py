"""Each scan's diagnosis, age, sex, vendor and further columns, with the source of every value."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from mssmplus_app.cohort import values
from mssmplus_app.cohort.records import USUAL_COLUMNS, StudyTables
from mssmplus_app.cohort.values import Cell
from mssmplus_app.io.scans import Scan
from mssmplus_app.io.tables import column_key
from mssmplus_app.messages import Exit, InputError, listing
from mssmplus_app.options import Sources

STANDARD = tuple(USUAL_COLUMNS)
RESERVED = ("participant_id", "session_id", "role", "reason", "scan", "label")
Parser = Callable[[Cell], Any]


@dataclass(frozen=True, eq=False)
class Phenotypes:
    """``table`` has a row for each scan. Columns in ``categories`` hold str or None, the other values float."""

    table: pd.DataFrame
    categories: frozenset[str]
    notes: tuple[str, ...]
    absent: frozenset[str] = frozenset()  # the names for which no table has a column
    columns_found: str = ""  # what the tables have instead, for messages


def describe(
    scans: Sequence[Scan],
    sources: Sources,
    extra: Sequence[str] = (),
    *,
    categories: Collection[str] = (),
    diagnoses: Sequence[str] = (),
) -> Phenotypes:
    """Join the study's tables. No value is demanded; those of ``extra`` in ``categories`` stay text, digits too."""
    return describe_from(open_records(sources, extra, diagnoses), scans, categories)


def open_records(sources: Sources, extra: Sequence[str], diagnoses: Sequence[str] = ()) -> StudyTables:
    names = list(dict.fromkeys((*STANDARD, *extra)))
    for name in names:
        if name in RESERVED or (name.endswith("_source") and name.removesuffix("_source") in names):
            raise InputError(
                f"cohort.tsv has its own column {name}. Give yours another name with --column NAME={name}.", Exit.USAGE
            )
    if unknown := sources.column.keys() - {name.lower() for name in names}:
        raise InputError(f"--column {listing(sorted(unknown))}=...: the name is none of {listing(names)}.", Exit.USAGE)
    return StudyTables(sources, names, diagnoses)


def describe_from(
    records: StudyTables, scans: Sequence[Scan], categories: Collection[str], unused: Collection[Scan] = ()
) -> Phenotypes:
    """As ``describe``. A faulty value of a scan in ``unused`` is left missing, since it harms no result."""
    used = [scan for scan in scans if scan not in unused]
    notes = records.check_identifiers({scan.subject for scan in used}) + records.notes_on_gaps(used)
    columns = {name: _read_column(records, name, scans, name in categories, unused) for name in records.columns}
    table = pd.DataFrame(
        {
            "participant_id": [scan.participant_id for scan in scans],
            "session_id": [scan.session_id for scan in scans],
            **{name: column for name, (column, _) in columns.items()},
            **{f"{name}_source": sources for name, (_, sources) in columns.items()},
        }
    )
    table["vendor"] = table["vendor"].where(table["vendor"].notna(), values.UNKNOWN_VENDOR)
    absent = [name for name in columns if not records.has_column(name)]
    found = _columns_found(records)
    for name in absent:
        if column := records.sources.column.get(name.lower()):
            raise InputError(f"--column {name}={column}: there is no column {column}. {found}", Exit.USAGE)
    notes += [f"No table has a column {name}." for name in absent if name not in STANDARD]
    notes += _notes_on_values(table.loc[[scan not in unused for scan in scans]])
    texts = frozenset(name for name in columns if table[name].dtype == object)
    return Phenotypes(table, texts, tuple(notes), frozenset(absent), found)


def _read_column(
    records: StudyTables, name: str, scans: Sequence[Scan], as_text: bool, unused: Collection[Scan]
) -> tuple[pd.Series, pd.Series]:
    """Each scan's value, as float or as object, and its source."""
    cells = {scan: _unless_faulty(partial(records.cells, scan, name), scan in unused) or [] for scan in scans}
    used = [cell for scan, found in cells.items() if scan not in unused for cell in found]
    is_text = name != "age" and (as_text or name in STANDARD or _is_category(name, used))
    parse = _parser(name, is_text, used, records.diagnoses)
    read = [_unless_faulty(partial(_agreed_value, scan, cells[scan], parse), scan in unused) for scan in scans]
    sources = pd.Series([_source(name, cells[scan]) for scan in scans], dtype=object)
    return _in_one_spelling(read) if is_text else pd.Series(read, dtype=float), sources


def _unless_faulty(read: Callable[[], Any], forgiven: bool) -> Any:
    try:
        return read()
    except InputError:
        if not forgiven:
            raise
        return None


def _is_category(name: str, cells: Sequence[Cell]) -> bool:
    if column_key(name) == "site" or any(cell.levels for cell in cells):
        return True
    # A stray word among measurements must be reported: as categories they would be fitted without complaint.
    distinct = {cell.text for cell in cells}
    numbers = sum(bool(values.NUMBER.fullmatch(text)) for text in distinct)
    return numbers < len(distinct) and numbers <= max(2, len(distinct) / 2)


def _parser(name: str, is_text: bool, cells: Sequence[Cell], diagnoses: Sequence[str]) -> Parser:
    standard: dict[str, Parser] = {
        "diagnosis": partial(values.parse_diagnosis, groups=diagnoses),
        "age": values.parse_age,
        "sex": values.parse_sex,
        "vendor": values.parse_vendor,
    }
    if name in standard or is_text:
        return standard.get(name, lambda cell: cell.code)
    by_file: dict[Path, list[Cell]] = defaultdict(list)
    for cell in cells:
        by_file[cell.path] += [cell] if values.NUMBER.fullmatch(cell.text) else []
    marks = {path: values.decimal_mark(numbers) for path, numbers in by_file.items()}
    return lambda cell: values.parse_number(cell, marks.get(cell.path) or values.decimal_mark([cell]))


def _agreed_value(scan: Scan, cells: Sequence[Cell], parse: Parser) -> Any:
    read = [parse(cell) for cell in cells]
    for cell, value in zip(cells, read, strict=True):
        if str(value).casefold() != str(read[0]).casefold():
            raise InputError(
                f"{cell.path}, lines {cells[0].line} and {cell.line}: {scan.name} has {cell.column} "
                f"{cells[0].text[:60]!r} and {cell.text[:60]!r}. Keep one row, or give each its own session_id."
            )
    return read[0] if read else None


def _in_one_spelling(texts: Sequence[str | None]) -> pd.Series:
    """Values that differ only by case take the commonest form."""
    commonest: dict[str, str] = {}
    for text, _ in Counter(sorted(filter(None, texts))).most_common():
        commonest.setdefault(text.casefold(), text)
    return pd.Series([text and commonest[text.casefold()] for text in texts], dtype=object)


def _source(name: str, cells: Sequence[Cell]) -> str | None:
    if not cells:
        return None
    return cells[0].source + (" (capped)" if name == "age" and values.is_capped(cells[0]) else "")


def _columns_found(records: StudyTables) -> str:
    by_kind: dict[str, dict[str, str]] = defaultdict(dict)
    for table in records.tables:
        name = table.path.name
        by_kind[name.rpartition("_")[2] if name.startswith("sub-") else name] |= table.columns
    found = [f"{kind} has: {listing(columns.values(), 40)}." for kind, columns in by_kind.items()]
    return " ".join(found) or f"{records.sources.bids_dir} has no participants.tsv."


def _notes_on_values(table: pd.DataFrame) -> list[str]:
    capped = table["participant_id"][table["age_source"].str.endswith("(capped)", na=False)].unique()
    codes = sorted(set(table["sex"].dropna()) - {"F", "M"})
    notes = {
        f"Capped ages, such as 89+, are taken at their bound: {listing(capped)}.": len(capped),
        f"These values of sex are kept as they are: {listing(codes)}. Levels in the table's JSON explain codes.": codes,
    }
    return [note for note, applies in notes.items() if applies]
