"""A study's tables, joined: which rows describe which person and visit, and which of them gives a value."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from mssmplus_app.cohort import values
from mssmplus_app.cohort.values import ELAPSED, Cell, Column
from mssmplus_app.cohort.visits import Visit, arrange, match_visits
from mssmplus_app.io.bids import read_object, t1w_stem
from mssmplus_app.io.scans import Scan, Subjects, legal, parse_folder_name, parse_id
from mssmplus_app.io.selection import identifying_columns, scan_of
from mssmplus_app.io.tables import FILENAME, PERSON, SESSION, VISIT, Row, Table, column_key, read_table
from mssmplus_app.messages import Exit, InputError, listing
from mssmplus_app.options import Sources

USUAL_COLUMNS = {
    "diagnosis": ("diagnosis", "dx", "group", "research_group"),
    "age": ("age", "age_years", "age_at_scan", "age_at_visit"),
    "sex": ("sex", "gender", "PTGENDER", "M/F"),
    "vendor": ("vendor", "manufacturer"),
    "site": ("site", "site_id", "site_name", "centre", "center"),
    "field_strength": ("field_strength", "MagneticFieldStrength", "tesla", "FLDSTRENG"),
    "acq_time": ("acq_time", "acq_date", "scan_date", "EXAMDATE", "examination_date", "visit_date", "VISDATE", "date"),
}
BASELINE_COLUMNS = {"diagnosis": ("diagnosis_bl", "diagnosis_sc", "dx_bl"), "age": ("age_bl",)}
CLOCKS: dict[str, Callable[[Cell], float | None]] = {
    "acq_time": values.parse_date,
    "age": values.parse_age,
    "time since baseline": values.parse_elapsed,
}
# The kinds of table in their order of precedence. A dataset's rows of whole people come after all rows of visits.
GIVEN, SCANS, SESSIONS, ALL_SESSIONS, PARTICIPANTS, ELSEWHERE = range(6)
NO_PERSON = ("", "total", "totals", "sum", "count", "mean", "average", "median", "sd")  # in a table's last rows
RANK = attrgetter("rank")


class Source:
    """One table, or all the people's tables of one kind. ``inherited`` is the JSON sidecar that those share."""

    def __init__(self, kind: int, tables: Sequence[Table], inherited: Path | None = None, position: int = 0) -> None:
        self.kind, self.rank, self.tables, self._inherited = kind, (kind, position), tables, inherited
        self.rows = [row for table in tables for row in table.rows]
        self.keys = {key for table in tables for key in table.columns}
        self.is_adnimerge = bool(self.keys & {"dxbl", "yearsbl", "examdatebl"}) and values.is_adnis(self.keys)
        self.dates_scans = bool(self.keys & {"acqtime", "acqdate", "scandate"})  # and not clinical visits
        self._columns: dict[str, Column] = {}
        self._dictionaries: dict[Table, dict[str, Any]] = {}

    @property
    def path(self) -> Path:
        """Of its first table."""
        return self.tables[0].path

    def cells(self, rows: Sequence[Row], keys: Sequence[str]) -> list[Cell]:
        """From the first of these columns that the rows' table has."""
        if not (key := rows[0].table.find(keys)):
            return []
        if key not in self._columns:
            self._columns[key] = Column(key, self.rows, self._dictionary)
        return list(filter(None, map(self._columns[key].cell, rows)))

    def _dictionary(self, table: Table) -> dict[str, Any]:
        """What the JSON sidecars say of each column, by key."""
        if table not in self._dictionaries:
            self._dictionaries[table] = self._shared | _read_dictionary(table.path.with_suffix(".json"))
        return self._dictionaries[table]

    @cached_property
    def _shared(self) -> dict[str, Any]:
        return _read_dictionary(self._inherited) if self._inherited else {}


def _read_dictionary(path: Path) -> dict[str, Any]:
    return {column_key(name): about for name, about in read_object(path).items()} if os.path.lexists(path) else {}


class Place(NamedTuple):
    """The rows of one table that describe a visit, or with ``is_personal`` the whole person."""

    source: Source
    rows: list[Row]
    is_personal: bool = False

    @property
    def rank(self) -> tuple:
        return self.is_personal and self.source.kind != GIVEN, self.source.rank, self.is_personal


@dataclass(eq=False)
class Person:
    subject: str
    visits: list[Visit] = field(default_factory=list)  # in order, as far as anything tells it
    places: dict[Visit, list[Place]] = field(default_factory=lambda: defaultdict(list))  # by precedence
    personal: list[Place] = field(default_factory=list)
    visit_sources: set[Source] = field(default_factory=set)
    is_ordered: bool = True
    repeats_age: set[Source] = field(default_factory=set)  # where the baseline's age stands in every visit's row

    def sources_of(self, visit: Visit) -> set[Source]:
        return {place.source for place in self.places[visit]}


class StudyTables:
    """Every table of a study, read once. ``folders`` are the visits on disk, and say whether each has a scan.

    ``is_whole`` says that they are the whole dataset. Then the people whom only a table knows are joined too.
    """

    def __init__(self, sources: Sources, folders: Mapping[Scan, bool], *, is_whole: bool = True) -> None:
        self.sources, self.is_whole, self.notes = sources, is_whole, list[str]()
        self.people: dict[str, Person] = {}
        self.visits: dict[Scan, Visit] = {}
        self.lines: dict[Source, dict[str, int]] = {}  # where a table of people first names each one
        self.unreadable: dict[str, InputError] = {}  # by subject; it matters only if that person is used
        self._undated: dict[Source, str] = {}
        self._times: dict[tuple[Table, str, str], float | None] = {}
        self._names: dict[tuple[str, Source], tuple[Sequence[str], Sequence[str]]] = {}
        self._person_columns, self._visit_columns = identifying_columns(sources.column)
        for scan, is_scanned in folders.items():
            self._add_visit(scan, is_scanned)
        own, general = self._join_own_tables(), self._read_general_tables()
        self.all = [*general, *own]
        self.subjects = Subjects(self._known_labels(general))
        for source in sorted(general, key=lambda source: source.kind == GIVEN):
            self._join(source)
        for person in self.people.values():
            self._settle(person)
        self.notes += [f"Some visits have no time. {error}" for error in self._undated.values()]

    def cells(self, person: Person, visit: Visit, name: str) -> list[Cell]:
        """The cells of the first place that has this value for the visit; several if rows are repeated."""
        if found := self._own_cells(person, visit, name):
            return found
        if name == "sex":
            return self._of_any_visit(person, name, at_baseline=False)
        if visit.is_baseline and name in BASELINE_COLUMNS:
            found = self._of_any_visit(person, name, at_baseline=True)
        return found or (self._age_from_another_visit(person, visit) if name == "age" else [])

    def needs_baseline(self, person: Person, visit: Visit) -> bool:
        """Whether the visit lacks a value that it would have if it were known to be the baseline."""
        lacking = [name for name in BASELINE_COLUMNS if not self.cells(person, visit, name)]
        was_baseline, visit.is_baseline = visit.is_baseline, True
        try:
            return any(self.cells(person, visit, name) for name in lacking)
        finally:
            visit.is_baseline = was_baseline

    @cached_property
    def has_adnimerge(self) -> bool:
        return any(source.is_adnimerge for source in self.all)

    @property
    def given(self) -> list[Source]:
        """The --phenotype tables."""
        return [source for source in self.all if source.kind == GIVEN]

    def overlaps(self, names: Iterable[str]) -> list[str]:
        """Notes on the values that several --phenotype tables give."""
        files = {name: [each.path.name for each in self.given if any(self._columns(name, each))] for name in names}
        return [
            f"{listing(own)} each have {name}. Where more than one gives a value, the first one's is used."
            for name, own in files.items()
            if own[1:]
        ]

    def has_column(self, name: str) -> bool:
        return any(any(self._columns(name, source)) for source in self.all)

    @property
    def column_names(self) -> list[str]:
        """Of all tables, in their own spelling."""
        names = {key: name for source in self.all[::-1] for each in source.tables for key, name in each.columns.items()}
        return [name for key, name in names.items() if key not in ("participantid", "sessionid", "filename")]

    @property
    def columns_found(self) -> str:
        """What the tables have, for messages."""
        found = []
        for source in (each for each in self.all if each.tables):
            kind = source.path.name.rpartition("_")[2] if source.kind in (SCANS, SESSIONS) else ""
            names = {name: None for table in source.tables for name in table.columns.values()}
            found.append(f"{kind or source.path.name} has: {listing(names, 40)}.")
        return " ".join(found) or f"{self.sources.bids_dir} has no participants.tsv."

    def _add_visit(self, scan: Scan, is_scanned: bool) -> None:
        self.visits[scan] = Visit(scan.session, is_scanned)
        self.people.setdefault(scan.subject, Person(scan.subject)).visits.append(self.visits[scan])

    def _join_own_tables(self) -> list[Source]:
        """Each person's ``sessions.tsv`` and each visit's ``scans.tsv``."""
        root = self.sources.bids_dir
        paths = {
            scan: f"{root}/{scan.participant_id}/{f'{scan.session_id}/' * bool(scan.session)}{scan.name}_scans.tsv"
            for scan in self.visits
        }
        of_scans = {scan: own for scan, path in paths.items() if (own := self._own_table(scan.subject, path, FILENAME))}
        scans = Source(SCANS, list(of_scans.values()), root / "scans.json")
        for scan, table in of_scans.items():
            stem = t1w_stem(root, scan)
            if rows := [row for row in table.rows if row.identifier.rpartition("/")[2].startswith(f"{stem}.")]:
                self.people[scan.subject].places[self.visits[scan]].append(Place(scans, rows))
                self.people[scan.subject].visit_sources.add(scans)
        files = {subject: f"{root}/sub-{subject}/sub-{subject}_sessions.tsv" for subject in self.people}
        of_people = {name: own for name, path in files.items() if (own := self._own_table(name, path, SESSION))}
        sessions = Source(SESSIONS, list(of_people.values()), root / "sessions.json")
        for subject, table in of_people.items():
            by_label = defaultdict(list)
            for row in table.rows:
                by_label[legal(parse_id("", row.identifier).session or "")].append(row)
            self._join_visits(self.people[subject], sessions, by_label)
        return [scans, sessions]

    def _own_table(self, subject: str, path: str, identifiers: Sequence[str]) -> Table | None:
        try:
            return read_table(Path(path), identifiers) if os.path.lexists(path) else None
        except InputError as error:
            self.unreadable.setdefault(subject, error)
            return None

    def _read_general_tables(self) -> list[Source]:
        root, identifiers = self.sources.bids_dir, (*self._person_columns, *PERSON)
        paths = [(GIVEN, path) for path in self.sources.phenotype]
        paths += [(ALL_SESSIONS, root / "sessions.tsv"), (PARTICIPANTS, root / "participants.tsv")]
        paths += [(ELSEWHERE, path) for path in sorted(root.glob("phenotype/[!.]*.tsv"))]
        found = []
        for position, (kind, path) in enumerate(paths):
            try:
                if os.path.lexists(path):
                    found.append(Source(kind, [read_table(path, identifiers)], position=position))
            except InputError:
                if kind != ELSEWHERE:
                    raise
                self.notes.append(f"phenotype/{path.name} is ignored. Give it with --phenotype to see its fault.")
        for column in (*self._person_columns, *self._visit_columns):
            if not any(column_key(column) in source.keys for source in found):
                names = listing((name for source in found for name in source.tables[0].columns.values()), 40)
                raise InputError(f"--column names {column}, but the tables' columns are: {names}.", Exit.USAGE)
        return found

    def _known_labels(self, general: Iterable[Source]) -> set[str]:
        """Of folders, and those that are written with their prefix, which other spellings are matched to."""
        written = {row.identifier for source in general if source.kind == PARTICIPANTS for row in source.rows}
        labels = {parse_id(each).subject for each in written if each.startswith("sub-")}
        unmatched = Subjects(self.people)
        return {*self.people, *(label for label in labels if unmatched.find(label) == label)}

    def _join(self, source: Source) -> None:
        table, date_keys = source.tables[0], self._columns("acq_time", source)[0]
        visit_key = table.find((*self._visit_columns, *(SESSION if source.kind == PARTICIPANTS else VISIT)))
        people = self._rows_by_person(source, visit_key)
        self.lines[source] = {subject: next(iter(rows.values()))[0].line for subject, rows in people.items()}
        for subject, by_label in people.items():
            if subject not in self.people and self.is_whole and source.kind != ELSEWHERE:
                self._add_visit(Scan(subject), False)
            if not (person := self.people.get(subject)):
                continue
            rows = by_label.pop("", [])
            if rows[1:] and len(dated := _grouped(rows, table.find((*date_keys, *ELAPSED)))) > 1:
                by_label |= {f" {text}": own for text, own in dated.items()}  # visits that only their times tell apart
            elif rows:
                person.personal.append(Place(source, rows, is_personal=True))
            self._join_visits(person, source, by_label)

    def _rows_by_person(self, source: Source, visit_key: str) -> dict[str, dict[str, list[Row]]]:
        """By subject, and then by the visit's label, which is empty for a row of the whole person."""
        table, first_rows = source.tables[0], dict[str, Row]()
        people: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
        ignored = list(table.unnamed_lines)
        for row in table.rows:
            subject, session = scan_of(row, visit_key, self.subjects)
            if subject not in self.subjects.known and (" " in row.identifier or subject.lower() in NO_PERSON):
                ignored.append(row.line)
                continue
            first = row if row.identifier.startswith("sub-") else first_rows.setdefault(subject, row)
            if first.identifier != row.identifier and subject in self.people:
                _require_same_person(first, row, subject)
            people[subject][session or ""].append(row)
        if ignored and source.kind != ELSEWHERE:
            lines = listing(sorted(ignored))
            self.notes.append(f"{table.path.name}: lines without a valid participant_id are ignored: {lines}.")
        return people

    def _join_visits(self, person: Person, source: Source, by_label: Mapping[str, list[Row]]) -> None:
        if not by_label:
            return
        places = {label: Place(source, rows) for label, rows in by_label.items()}

        def date_of(subject: Visit | str) -> float | None:
            own = [places[subject]] if isinstance(subject, str) else person.places[subject]
            if isinstance(subject, Visit) and not subject.session:
                own = own + person.personal
            return next(filter(None, (self._time(place, "acq_time") for place in own)), None)

        has_diagnosis = any(any(self._columns("diagnosis", place.source)) for place in person.personal)
        # A questionnaire's own visits are of no use, and must not pass for the baseline.
        adds_visits, known = source.kind != ELSEWHERE or any(self._columns("diagnosis", source)), set(person.visits)
        for visit, labels in match_visits(person.visits, places, date_of, has_diagnosis).items():
            if visit in known or adds_visits:
                person.visits += [visit] * (visit not in known)
                person.places[visit].append(Place(source, [row for label in labels for row in by_label[label]]))
                person.visit_sources.add(source)

    def _settle(self, person: Person) -> None:
        """Put the person's places in the order of precedence, and their visits in the order of time."""
        dates: dict[Source, dict[Visit, float]] = defaultdict(dict)
        ages: dict[Source, dict[Visit, float]] = defaultdict(dict)
        elapsed: dict[Visit, float] = {}
        for visit in person.visits:
            places = person.places[visit]
            for place in places:
                for clock, name in (dates, "acq_time"), (ages, "age"):
                    if time := self._time(place, name):
                        clock[place.source][visit] = time
            places[:] = sorted(places + person.personal, key=RANK)
            for place in reversed(places):
                if not place.is_personal and (time := self._time(place, "time since baseline")) is not None:
                    elapsed[visit] = time
        constant = {source for source, own in ages.items() if len(set(own.values())) == 1}
        person.is_ordered = arrange(
            person.visits,
            [dates[source] for source in sorted(dates, key=lambda each: (not each.dates_scans, each.rank))],
            elapsed,
            [ages[source] for source in sorted(ages, key=RANK) if source not in constant],
        )
        for source in constant:
            years = [visit.years for visit in ages[source] if not math.isnan(visit.years)] or [0]
            precision = 0.1 if any(age % 1 for age in ages[source].values()) else 1
            if max(years) - min(years) >= precision or source.is_adnimerge:
                person.repeats_age.add(source)

    def _time(self, place: Place, name: str) -> float | None:
        """A clock's reading, in years. A faulty date gets a note; other faults show when their column is used."""
        if not (keys := self._columns(name, place.source)[0]):
            return None
        row = place.rows[0]
        try:
            if (known := (row.table, name, row.text(row.table.find(keys)))) not in self._times:
                cells = place.source.cells([row], keys)
                self._times[known] = CLOCKS[name](cells[0]) if cells else None
            return self._times[known]
        except InputError as error:
            if name == "acq_time":
                self._undated.setdefault(place.source, str(error).replace(str(row.table.path), row.table.path.name))
            return None

    def _columns(self, name: str, source: Source) -> tuple[Sequence[str], Sequence[str]]:
        """The source's columns that may hold a value for any visit, and those for the baseline alone."""
        if (name, source) not in self._names:
            usual = tuple(ELAPSED) if name == "time since baseline" else USUAL_COLUMNS.get(name, (name,))
            choices: tuple[Sequence[str], ...] = usual, BASELINE_COLUMNS.get(name, ())
            if column := self.sources.column.get(name.lower()):
                is_baseline = name in BASELINE_COLUMNS and column.lower().endswith(("_bl", "_sc"))
                choices = ((), (column,)) if is_baseline else ((column,), ())
            elif name == "hippocampus" and source.is_adnimerge:  # there a volume, and here a share of the head
                choices = (), ()
            first, second = ([key for key in map(column_key, each) if key in source.keys] for each in choices)
            self._names[name, source] = first, second
        return self._names[name, source]

    def _own_cells(self, person: Person, visit: Visit, name: str) -> list[Cell]:
        for place in person.places[visit]:
            usual, at_baseline = self._columns(name, place.source)
            if (
                usual
                and self._holds_at(person, visit, place, name)
                and (found := place.source.cells(place.rows, usual))
            ):
                return found
            if at_baseline and visit.is_baseline and (found := place.source.cells(place.rows, at_baseline)):
                return found
        return []

    def _holds_at(self, person: Person, visit: Visit, place: Place, name: str) -> bool:
        """Whether the place's value is this visit's, or may be the baseline's alone."""
        if name == "age" and place.source in person.repeats_age:
            return visit.is_baseline
        if not place.is_personal or name not in BASELINE_COLUMNS or visit.is_baseline:
            return True
        if name == "age" and visit.is_first and "ageatscan" in place.source.keys:
            return True
        if name == "age" and not (visit.is_first and math.isnan(visit.since_baseline)):
            return False
        # Where the visits have a column of their own for what changes, the dataset's value is the baseline's.
        return place.source.kind == GIVEN or not any(self._columns(name, other)[0] for other in person.visit_sources)

    def _of_any_visit(self, person: Person, name: str, *, at_baseline: bool) -> list[Cell]:
        """A value that the rows of other visits give too."""
        for place in sorted((each for own in person.places.values() for each in own), key=RANK):
            usual, baseline = self._columns(name, place.source)
            is_repeated = name == "age" and (place.is_personal or place.source in person.repeats_age)
            keys = [*baseline, *(usual if is_repeated else ())] if at_baseline else usual
            if keys and (found := place.source.cells(place.rows, keys)):
                return found
        return []

    def _age_from_another_visit(self, person: Person, visit: Visit) -> list[Cell]:
        """The nearest known age, and the time since. Without that time the age is unknown."""
        if math.isnan(visit.years):
            return []
        timed = (other for other in person.visits if other is not visit and not math.isnan(other.years))
        for other in sorted(timed, key=lambda other: abs(other.years - visit.years)):
            if found := self._own_cells(person, other, "age"):
                return [cell._replace(years_later=visit.years - other.years) for cell in found]
        found = [] if math.isnan(visit.since_baseline) else self._of_any_visit(person, "age", at_baseline=True)
        return [cell._replace(years_later=visit.since_baseline) for cell in found]


def _grouped(rows: Iterable[Row], key: str) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.text(key)].append(row)
    return groups


def _require_same_person(first: Row, second: Row, subject: str) -> None:
    """``1_23`` and ``12_3`` are two people, although their labels are one."""
    if len({parse_folder_name(row.identifier).subject.removesuffix(".0") for row in (first, second)}) > 1:
        raise InputError(
            f"{first.table.path}, lines {first.line} and {second.line}: {first.identifier!r} and "
            f"{second.identifier!r} are both sub-{subject} once their illegal signs are removed. Rename one of them."
        )
