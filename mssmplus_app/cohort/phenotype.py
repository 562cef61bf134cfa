"""Each scan's diagnosis, age, sex, facts and further columns, with the source of every value."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mssmplus_app.cohort import values
from mssmplus_app.cohort.records import PARTICIPANTS, USUAL_COLUMNS, Person, StudyTables
from mssmplus_app.cohort.values import Cell
from mssmplus_app.cohort.visits import Visit
from mssmplus_app.io.scans import Scan
from mssmplus_app.io.selection import IDENTIFYING
from mssmplus_app.io.tables import column_key
from mssmplus_app.io.volumes import VOLUMES
from mssmplus_app.messages import Exit, InputError, listing

STANDARD = ("diagnosis", "age", "sex", "vendor")
SCANNER = ("site", "field_strength", "scanner", "software")
MEANS = {"mean_thickness": "thickness", "mean_gwc": "gwc"}  # with their families
FACTS = (*SCANNER, "voxel_mm", "surface_holes", *VOLUMES, "hippocampus", *MEANS, "years")
RESERVED = ("participant_id", "session_id", "role", "reason", "scan", "label")
CATEGORIES = {column_key(name) for name in (*USUAL_COLUMNS["site"], "scanner", "software")}
ADNI_VOLUMES = {"hippocampus_mm3": "Hippocampus", "etiv_mm3": "ICV"}
FOLDERS = re.compile(r"^/.*?/(?=[^/]*\.\w+[, ])")  # notes are shared, so they name a file without its folders
PARSERS: dict[str, Callable[[Cell], Any]] = {
    "age": values.parse_age,
    "sex": values.parse_sex,
    "vendor": values.parse_vendor,
    "field_strength": values.parse_field_strength,
    "acq_time": values.parse_date,
}


@dataclass(frozen=True, eq=False)
class Phenotypes:
    """``table`` has a row for each scan. Columns in ``categories`` hold str or None, the other values float."""

    table: pd.DataFrame
    categories: frozenset[str]
    notes: tuple[str, ...]
    absent: frozenset[str] = frozenset()  # the names for which no table has a column
    columns_found: str = ""  # what the tables have instead, for messages

    def require_repeated(self, name: str, people: pd.DataFrame) -> None:
        """Stop at text that differs for almost everyone. It would name them in a model, and explain nothing."""
        texts = people[name].dropna()
        if name in self.categories and texts.nunique() > max(5, 0.7 * len(texts)):
            raise InputError(
                f"{name} has a different text for almost everyone ({texts.nunique():,} values for {len(texts):,} "
                "people), so it cannot be held equal or be part of a model. Leave it out, or write it as a number "
                "or as a date such as 2011-03-31.",
                Exit.USAGE,
            )


class Reading(NamedTuple):
    """One column for all scans. A value that cannot be read is missing, and has its entry in ``faults``."""

    values: pd.Series
    sources: pd.Series
    faults: Mapping[int, InputError]
    is_weak: Sequence[bool] = ()  # the values that the scan's own sidecar overrules


class Study:
    """Reads columns for these ``scans``, each once. ``measured`` gives the facts that a scan's own files record."""

    def __init__(self, tables: StudyTables, scans: Sequence[Scan], measured: Callable[[Scan], Mapping]) -> None:
        self.tables, self.scans, self._measured_of = tables, scans, measured
        self._visits = [(tables.people[scan.subject], tables.visits[scan]) for scan in scans]
        self._readings: dict[tuple, Reading] = {}
        self._courses: dict[tuple[str, ...], pd.DataFrame] = {}

    def describe(
        self,
        extra: Sequence[str],
        used: Sequence[bool],
        *,
        categories: Collection[str] = (),
        diagnoses: Sequence[str] = (),
        own: Mapping[str, pd.Series] | None = None,
        forgiving: bool = False,
    ) -> Phenotypes:
        """The standard values, the facts and ``extra``. ``own`` are columns that take the place of the tables'.

        A faulty value stops the run if its scan is ``used`` and its column is asked about, unless ``forgiving``.
        """
        own, names = own or {}, list(dict.fromkeys((*STANDARD, *FACTS, *extra)))
        notes = self._check_names(names, forgiving) + self.tables.notes
        read = {name: self._column(name, name in categories, diagnoses) for name in names if name not in own}
        read |= {name: _own_column(own[name], name in categories) for name in names if name in own}
        asked = [name for name in names if name in (*STANDARD, "site", "field_strength", *extra)]
        for name in names:
            if fault := next((fault for row, fault in read[name].faults.items() if used[row]), None):
                if name in asked and not forgiving:
                    raise fault
                notes.append(f"Some values of {name} are left empty. {FOLDERS.sub('', str(fault))}")
        if not forgiving:
            self._require_order(used, diagnoses)
            notes += self.tables.overlaps(asked)
        table = self._table(names, read, own)
        absent = [name for name in names if table[name].isna().all() and not self.tables.has_column(name)]
        notes += [f"No table has a column {name}." for name in absent if name not in (*STANDARD, *FACTS)]
        notes += _notes_on_values(table[np.asarray(used, bool)])
        texts = frozenset(name for name in names if table[name].dtype == object)
        return Phenotypes(table, texts, tuple(notes), frozenset(absent), self.tables.columns_found)

    @property
    def diagnoses(self) -> pd.Series:
        return self._column("diagnosis", False, ()).values

    def visits(self, diagnoses: Sequence[str]) -> pd.DataFrame:
        """Every visit of these people, with or without a scan, in order."""
        if (asked := tuple(diagnoses)) not in self._courses:
            people = dict.fromkeys(person for person, _ in self._visits)
            pairs = [(person, visit) for person in people for visit in person.visits]
            scans = {visit: scan for scan, visit in self.tables.visits.items()}
            named = _identifiers([scans.get(visit) or Scan(person.subject, visit.session) for person, visit in pairs])
            found = self._read("diagnosis", pairs, True, diagnoses).values
            self._courses[asked] = named.assign(years=[visit.years for _, visit in pairs], diagnosis=found)
        return self._courses[asked].copy()

    def _check_names(self, names: Sequence[str], forgiving: bool) -> list[str]:
        for name in names:
            if name in RESERVED or (name.endswith("_source") and name.removesuffix("_source") in names):
                raise InputError(
                    f"cohort.tsv has its own column {name}. Give yours another name with --column NAME={name}.",
                    Exit.USAGE,
                )
        renamed = {
            name: column for name, column in self.tables.sources.column.items() if name not in sum(IDENTIFYING, ())
        }
        for name, column in renamed.items():
            if not self.tables.has_column(name):
                found = self.tables.columns_found
                raise InputError(f"--column {name}={column}: there is no column {column}. {found}", Exit.USAGE)
        unused = sorted(renamed.keys() - {name.lower() for name in names} - {"acq_time"})
        if misspelt := [name for name in unused if get_close_matches(name, names, cutoff=0.8) and not forgiving]:
            raise InputError(f"--column {misspelt[0]}=...: the name is none of {listing(names, 30)}.", Exit.USAGE)
        return [f"--column gives the name {name}, which no other option uses." for name in unused]

    def _require_order(self, used: Sequence[bool], diagnoses: Sequence[str]) -> None:
        """Stop where nothing tells which of a person's scans came first, and a value depends on that."""
        found = self._column("diagnosis", False, diagnoses).values
        rows: dict[Person, list[int]] = {}
        for row in np.flatnonzero(used).tolist():
            if not (person := self._visits[row][0]).is_ordered:
                rows.setdefault(person, []).append(row)
        for person, own in rows.items():
            if found[own].nunique() > 1 or any(self.tables.needs_baseline(*self._visits[row]) for row in own):
                labels = listing(f"ses-{visit.session}" for visit in person.visits if visit.is_scanned)
                raise InputError(
                    f"Nothing tells the order of sub-{person.subject}'s visits ({labels}), so it is unknown which one "
                    "is the baseline. Give each visit a date (acq_time) or an age, in the sessions tables or with "
                    f"--phenotype. {' '.join(self.tables.notes)}".strip()
                )

    def _table(self, names: Sequence[str], read: Mapping[str, Reading], own: Collection[str]) -> pd.DataFrame:
        columns = {name: read[name].values for name in names}
        if "hippocampus" not in own and columns["hippocampus"].isna().all():
            volume, head = (pd.to_numeric(columns[name], errors="coerce") for name in ADNI_VOLUMES)
            columns["hippocampus"] = (volume / head.where(head > 0)).astype(float)
        sources = {
            f"{name}_source": read[name].sources
            for name in names
            if name not in FACTS or read[name].sources.notna().any()
        }
        return pd.concat([_identifiers(self.scans), pd.DataFrame(columns | sources)], axis=1)

    def _column(self, name: str, as_text: bool, diagnoses: Sequence[str]) -> Reading:
        as_text = (as_text and name not in ("age", "field_strength")) or column_key(name) in CATEGORIES
        key = (name, as_text, *(diagnoses if name == "diagnosis" else ()))
        if key not in self._readings:
            reading = self._read(name, self._visits, as_text, diagnoses)
            self._readings[key] = self._with_facts(name, reading) if name in ("vendor", *FACTS) else reading
        return self._readings[key]

    def _read(
        self, name: str, visits: Sequence[tuple[Person, Visit]], as_text: bool, diagnoses: Sequence[str] = ()
    ) -> Reading:
        cells: dict[int, list[Cell]] = {}
        faults: dict[int, InputError] = {}
        for row, (person, visit) in enumerate(visits if self.tables.has_column(name) else ()):
            try:
                if found := self.tables.cells(person, visit, name):
                    cells[row] = found
            except InputError as error:
                faults[row] = error
        parse = _parser(name, as_text, (found[0] for found in cells.values()), diagnoses)
        read: list[Any] = [None] * len(visits)
        sources, is_weak = read.copy(), [False] * len(visits)
        for row, found in cells.items():
            try:
                read[row] = _agreed_value(*visits[row], found, parse)
                sources[row], is_weak[row] = found[0].source, self._is_weak(name, found[0])
            except InputError as error:
                faults[row] = error
        is_text = name in ("diagnosis", "sex", "vendor") or parse is values.parse_text
        column = _in_one_spelling(read) if is_text else pd.Series(read, dtype=float)
        return Reading(column, pd.Series(sources, dtype=object), faults, is_weak)

    def _is_weak(self, name: str, cell: Cell) -> bool:
        """A person's vendor may not be this visit's, and ADNIMERGE may describe another scan of the visit."""
        if name in self.tables.sources.column:
            return False
        return (name == "vendor" and cell.row in self._participants_rows) or cell.column.key == "fldstreng"

    @cached_property
    def _participants_rows(self) -> set:
        places = (place for person in self.tables.people.values() for place in person.personal)
        return {row for place in places if place.source.kind == PARTICIPANTS for row in place.rows}

    @cached_property
    def _measured(self) -> pd.DataFrame:
        facts = pd.DataFrame([self._measured_of(scan) for scan in self.scans], dtype=object)
        facts = facts.reindex(index=range(len(self.scans)), columns=["vendor", "serial", *FACTS]).astype(object)
        # Two machines of one model are told apart within a person, without writing a serial number anywhere.
        known = facts.assign(subject=[scan.subject for scan in self.scans]).dropna(subset=["scanner", "serial"])
        machines = known.drop_duplicates(["subject", "scanner", "serial"])
        machines = machines.assign(number=machines.groupby(["subject", "scanner"]).cumcount() + 1).query("number > 1")
        numbers = {(each.subject, each.scanner, each.serial): each.number for each in machines.itertuples()}
        for row, machine in zip(known.index, known[["subject", "scanner", "serial"]].to_numpy(), strict=True):
            if number := numbers.get(tuple(machine)):
                facts.loc[row, "scanner"] = f"{machine[1]} (machine {number})"
        return facts.assign(years=[visit.years for _, visit in self._visits])

    def _with_facts(self, name: str, reading: Reading) -> Reading:
        """A table's measurements are never mixed with the scans' own, whose units or software may differ."""
        measured, given = self._measured[name], reading.values.notna()
        if name in ADNI_VOLUMES and not given.any() and self.tables.has_adnimerge:
            theirs = {key: self._column(column, False, ()) for key, column in ADNI_VOLUMES.items()}
            whole = pd.concat([each.values for each in theirs.values()], axis=1).notna().all(axis=1)
            if whole.sum() > self._measured[list(ADNI_VOLUMES)].notna().all(axis=1).sum() / 0.9:
                return theirs[name]._replace(faults={})
        if name not in ("vendor", *SCANNER) and given.any():
            return reading
        is_own = measured.notna() & ~(given & ~pd.Series(reading.is_weak, dtype=bool))
        if name == "vendor" and name in self.tables.sources.column:
            is_own[:] = False
        column = reading.values.astype(object).mask(is_own, measured)
        sources = reading.sources.mask(is_own, "T1w.json:Manufacturer" if name == "vendor" else np.nan)
        if name == "vendor":
            column = column.where(column.notna(), values.UNKNOWN_VENDOR)
        is_text = reading.values.dtype == object
        return Reading(
            _in_one_spelling(column) if is_text else pd.to_numeric(column, errors="coerce").astype(float),
            sources,
            reading.faults,
        )


def _identifiers(scans: Sequence[Scan]) -> pd.DataFrame:
    return pd.DataFrame(
        {"participant_id": [scan.participant_id for scan in scans], "session_id": [scan.session_id for scan in scans]}
    )


def _parser(name: str, as_text: bool, cells: Iterable[Cell], diagnoses: Sequence[str]) -> Callable[[Cell], Any]:
    if name == "diagnosis":
        asked = {value.casefold(): value for group in diagnoses for value in values.alternatives(group)}
        return partial(values.parse_diagnosis, asked=asked)
    return PARSERS.get(name) or (values.parse_text if as_text else values.kind_of(cells))


def _agreed_value(person: Person, visit: Visit, cells: Sequence[Cell], parse: Callable[[Cell], Any]) -> Any:
    first, *others = cells
    value = parse(first)
    for cell in others:
        if str(parse(cell)).casefold() != str(value).casefold():
            raise InputError(
                f"{cell.row.table.path}, lines {first.row.line} and {cell.row.line}: "
                f"{Scan(person.subject, visit.session).name} has {cell.name} {first.text[:60]!r} and "
                f"{cell.text[:60]!r}. Keep the row of the visit that was scanned, or give each row its own session_id."
            )
    return value


def _own_column(column: pd.Series, as_text: bool) -> Reading:
    """One that a user has put into ``Cohort.scans``."""
    column = column.astype(object).where(column.notna(), None)
    kind = pd.api.types.infer_dtype(column)
    if kind in ("floating", "integer", "mixed-integer-float", "boolean", "empty"):
        column = column.astype(float).replace([np.inf, -np.inf], np.nan)
        column = _in_one_spelling(column.map("{:.10g}".format, na_action="ignore")) if as_text else column
    else:
        column = _in_one_spelling(column.map(str, na_action="ignore"))
    return Reading(column, pd.Series("Cohort.scans", column.index, object).where(column.notna(), None), {})


def _in_one_spelling(column: Iterable[Any]) -> pd.Series:
    """Texts that differ only by case take the commonest form. Anything else is missing."""
    texts = [text if isinstance(text, str) else None for text in column]
    commonest: dict[str, str] = {}
    for text, _ in Counter(sorted(filter(None, texts))).most_common():
        commonest.setdefault(text.casefold(), text)
    return pd.Series([commonest[text.casefold()] if text else None for text in texts], dtype=object)


def _notes_on_values(table: pd.DataFrame) -> list[str]:
    notes = []
    for name in (name for name in table if f"{name}_source" in table and table[name].dtype != object):
        is_capped = [isinstance(source, str) and source.endswith(values.CAPPED) for source in table[f"{name}_source"]]
        if any(is_capped):
            kind = "Capped ages, such as 89+," if name == "age" else f"Capped values of {name}, such as >1700,"
            notes.append(f"{kind} are taken at their bound: {listing(table['participant_id'][is_capped].unique())}.")
    if codes := sorted(set(table["sex"].dropna()) - {"F", "M"}):
        notes.append(
            f"These values of sex are kept as they are: {listing(codes)}. Levels in the table's JSON explain codes."
        )
    return notes
