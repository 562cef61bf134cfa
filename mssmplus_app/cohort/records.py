"""Which cell of which file describes a scan: the order of precedence among a study's tables."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mssmplus_app.cohort.values import Cell
from mssmplus_app.io.bids import list_scans, read_object, t1w_metadata, t1w_stem
from mssmplus_app.io.derivatives import read_record
from mssmplus_app.io.scans import LEGAL_LABEL, Scan, natural, parse_id, visit_order
from mssmplus_app.io.selection import require_same_spelling
from mssmplus_app.io.tables import FILENAME, PERSON, SESSION, Row, Table, column_key, read_table
from mssmplus_app.messages import listing
from mssmplus_app.options import Sources

USUAL_COLUMNS = {
    "diagnosis": ("diagnosis", "dx", "group", "research_group"),
    "age": ("age", "age_years", "age_at_scan"),
    "sex": ("sex", "gender"),
    "vendor": ("vendor", "manufacturer"),
}
BASELINE_COLUMNS = {"diagnosis": ("diagnosis_bl", "diagnosis_sc", "dx_bl"), "age": ("age_bl",)}
FOLLOW_UP = re.compile(r"M(?!0+$)\d{2,3}")  # Clinica names a session by the months since baseline


class StudyTables:
    """A study's tables. Each is read once, and only if one of its people is asked about."""

    def __init__(self, sources: Sources, names: Sequence[str], diagnoses: Sequence[str] = ()) -> None:
        self.sources, self.diagnoses = sources, diagnoses
        self.columns = {name: self._columns_of(name) for name in names}
        self._keep = {column for groups in self.columns.values() for group in groups for column in group}
        self._tables: dict[Path, Table | None] = {}
        self._sidecars: dict[Path, dict[str, Any]] = {}
        self._baselines: dict[str, tuple[Any, ...]] = {}
        self.phenotype = self._read(sources.phenotype[0], PERSON) if sources.phenotype else None
        self.participants = self._read(sources.bids_dir / "participants.tsv", PERSON)
        self.ignored: set[str] = set()  # subjects whose values are not looked up
        self._people = {table: _by_person(table) for table in (self.phenotype, self.participants) if table}

    @property
    def tables(self) -> list[Table]:
        """Those read so far."""
        return [table for table in self._tables.values() if table]

    @property
    def subjects(self) -> set[str]:
        return {subject for people in self._people.values() for subject in people if LEGAL_LABEL.fullmatch(subject)}

    def has_column(self, name: str) -> bool:
        return any(_find_column(table, group) for table in self.tables for group in self.columns[name])

    def check_identifiers(self, subjects: set[str]) -> list[str]:
        """Stop at a label that seems misspelt, and return notes on the rows that describe no one."""
        known = subjects | {path.name[4:] for path in self.sources.bids_dir.glob("sub-*")}
        notes = []
        for table, people in self._people.items():
            lines = {Scan(subject): rows[0].line for subject, rows in people.items()}
            require_same_spelling(table.path, lines, subjects, known)
            illegal = {subject for subject in people.keys() - known if not LEGAL_LABEL.fullmatch(subject)}
            if ignored := sorted(table.unnamed_lines + [row.line for subject in illegal for row in people[subject]]):
                notes.append(
                    f"{table.path.name}: lines without a valid participant_id are ignored: {listing(ignored)}."
                )
        return notes

    def notes_on_gaps(self, scans: Sequence[Scan]) -> list[str]:
        """Which scans a table passes over. A misspelt session would otherwise take other values unnoticed."""
        gaps = defaultdict(list)
        for scan in scans:
            for table in self._people:
                sessions = [row.scan.session for row in self._rows_of(scan, table)]
                if (sessions or table is self.phenotype) and all(sessions) and not _has_visit(sessions, scan):
                    gaps[table.path.name].append(scan.name)
            if (visits := self._sessions_table(scan)) and not _has_visit(map(_session, visits.rows), scan):
                gaps["The person's sessions.tsv"].append(scan.name)
        return [f"{table} has no row for {listing(names, 4)}." for table, names in gaps.items()]

    def cells(self, scan: Scan, name: str) -> list[Cell]:
        """The cells of the first place that has this value for the scan; several if rows are repeated."""
        return [] if scan.subject in self.ignored else next(filter(None, self._places(scan, name)), [])

    def _places(self, scan: Scan, name: str) -> Iterator[list[Cell]]:
        """Candidates, in order of precedence."""
        own, participant = self._rows_of(scan, self.phenotype), self._rows_of(scan, self.participants)
        yield self._cells(self.phenotype, _of_visit(own, scan), name, scan)
        yield self._cells(self.phenotype, _of_person(own, name), name, scan)
        scans_table, sessions = self._scans_table(scan), self._sessions_table(scan)
        yield self._cells(scans_table, self._of_image(scans_table, scan), name, scan)
        visits = [row for row in sessions.rows if _same_visit(_session(row), scan)] if sessions else []
        yield self._cells(sessions, visits, name, scan)
        yield self._cells(self.participants, _of_visit(participant, scan), name, scan)
        if name == "vendor" and name not in self.sources.column:
            yield self._manufacturer(scan)
        # Where the visits have a column of their own for what changes, the person's value is the baseline's.
        changes = name in BASELINE_COLUMNS and sessions and _find_column(sessions, self.columns[name][0])
        if not changes or self.is_baseline(scan):
            yield self._cells(self.participants, _of_person(participant, name), name, scan)

    def _rows_of(self, scan: Scan, table: Table | None) -> list[Row]:
        return self._people[table].get(scan.subject, []) if table else []

    def is_baseline(self, scan: Scan) -> bool:
        """Whether no folder or table knows an earlier visit; it does not depend on the scans that were selected."""
        if scan.subject not in self._baselines:
            sessions = [visit.session for visit in list_scans(self.sources.bids_dir, [scan.subject])]
            sessions += [visit.session for visit in list_scans(self.sources.output_dir, [scan.subject])]
            sessions += [row.scan.session for people in self._people.values() for row in people.get(scan.subject, [])]
            sessions += [_session(row) for row in table.rows] if (table := self._sessions_table(scan)) else []
            self._baselines[scan.subject] = tuple(visit_order(session) for session in sessions if session)
        order = visit_order(scan.session)
        return not FOLLOW_UP.fullmatch(scan.session or "") and all(
            order <= each for each in self._baselines[scan.subject]
        )

    def _columns_of(self, name: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The columns that may hold a value for any visit, and those for the baseline alone."""
        if column := self.sources.column.get(name.lower()):
            is_baseline = name in BASELINE_COLUMNS and column.lower().endswith(("_bl", "_sc"))
            return ((), (column,)) if is_baseline else ((column,), ())
        return USUAL_COLUMNS.get(name, (name,)), BASELINE_COLUMNS.get(name, ())

    def _cells(self, table: Table | None, rows: Sequence[Row], name: str, scan: Scan) -> list[Cell]:
        if not table or not rows:
            return []
        for columns, for_baseline in zip(self.columns[name], (False, True), strict=True):
            key = _find_column(table, columns)
            filled = [row for row in rows if key in row.cells]
            if filled and (not for_baseline or self.is_baseline(scan)):
                about = self._dictionary(table.path).get(key)
                column, delimiter = table.columns[key], table.header.delimiter
                return [Cell(row.cells[key], table.path, row.line, column, about, delimiter) for row in filled]
        return []

    def _manufacturer(self, scan: Scan) -> list[Cell]:
        name = t1w_metadata(self.sources.bids_dir, scan).get("Manufacturer")
        if not name:  # a scan of another dataset brings it along with its features
            sidecars = scan.anat_dir(self.sources.output_dir).glob("*_hemi-L_*.json")
            name = next((read_record(path).get("Manufacturer") for path in sidecars), None)
        text = " ".join(str(name or "").split())
        return [Cell(text, Path("T1w.json"), 0, "Manufacturer")] if text.lower() not in ("", "n/a") else []

    def _of_image(self, table: Table | None, scan: Scan) -> list[Row]:
        if not table:
            return []
        stem = t1w_stem(self.sources.bids_dir, scan)
        return [row for row in table.rows if Path(row.identifier).name.startswith(f"{stem}.")]

    def _sessions_table(self, scan: Scan) -> Table | None:
        return self._read(self.sources.bids_dir / f"{scan.participant_id}/{scan.participant_id}_sessions.tsv", SESSION)

    def _scans_table(self, scan: Scan) -> Table | None:
        return self._read(scan.anat_dir(self.sources.bids_dir).with_name(f"{scan.name}_scans.tsv"), FILENAME)

    def _read(self, path: Path, identifiers: Sequence[str]) -> Table | None:
        if path not in self._tables:
            self._tables[path] = read_table(path, identifiers, self._keep) if os.path.lexists(path) else None
        return self._tables[path]

    def _dictionary(self, table: Path) -> dict[str, Any]:
        """What a table's JSON sidecar says of each column, by key. Per-person tables inherit the dataset's."""
        if table not in self._sidecars:
            inherited = self.sources.bids_dir / f"{table.stem.rpartition('_')[2]}.json"
            paths = [inherited] if table.name.startswith("sub-") else []
            found = [read_object(path) for path in (*paths, table.with_suffix(".json")) if os.path.lexists(path)]
            self._sidecars[table] = {column_key(name): about for each in found for name, about in each.items()}
        return self._sidecars[table]


def _find_column(table: Table, columns: Sequence[str]) -> str:
    return next((key for key in map(column_key, columns) if key in table.columns), "")


def _by_person(table: Table) -> dict[str, list[Row]]:
    people = defaultdict(list)
    for row in table.rows:
        people[row.scan.subject].append(row)
    return dict(people)


def _session(row: Row) -> str | None:
    return parse_id("", row.identifier).session


def _same_visit(session: str | None, scan: Scan) -> bool:
    """A scan without a session may be any of the person's visits, which must then agree."""
    return bool(session) and (not scan.session or natural(session) == natural(scan.session))


def _has_visit(sessions: Iterable[str | None], scan: Scan) -> bool:
    return any(_same_visit(session, scan) for session in sessions)


def _of_visit(rows: Sequence[Row], scan: Scan) -> list[Row]:
    return [row for row in rows if _same_visit(row.scan.session, scan)]


def _of_person(rows: Sequence[Row], name: str) -> list[Row]:
    """Rows without a session; sex may come from any visit."""
    return [row for row in rows if name == "sex" or not row.scan.session]
