"""The people and sessions that ``--participant-label``, ``--session-label`` and ``--exclude`` name."""

import difflib
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from mssmplus_app.io.scans import LEGAL_LABEL, Scan, Subjects, in_order, legal, loose, natural, parse_id, read_label
from mssmplus_app.io.tables import PERSON, VISIT, Row, Table, find_header, read_lines, read_table
from mssmplus_app.messages import Exit, InputError, listing
from mssmplus_app.options import Sources

ROLES = ("analysis", "age_reference", "holdout", "excluded")
TRAINING_ROLES = ROLES[:2]
IDENTIFYING = (  # the names that --column takes for the person's column, and for the visit's
    ("participant_id", "participant", "person", "subject", "subject_id", "id"),
    ("session_id", "session", "visit"),
)
MAX_LIST_CHARACTERS = 1_000_000


def select(scans: Sequence[Scan], sources: Sources, place: str = "") -> tuple[list[Scan], list[str]]:
    """The scans that the label options ask for, in order, and a line for each person who lacks those sessions."""
    place = place or f"the feature files of {sources.output_dir}"
    subjects, sessions = requested_subjects(sources), requested_sessions(sources)
    require_labels("--participant-label", subjects, {scan.subject for scan in scans}, place)
    scans = in_order(scan for scan in scans if not subjects or scan.subject in subjects)
    chosen = [scan for scan in scans if not sessions or scan.session in sessions]
    if not chosen:
        require_labels("--session-label", sessions, {scan.session for scan in scans if scan.session}, place)
    kept = {scan.subject for scan in chosen}
    skipped = dict.fromkeys(scan.participant_id for scan in scans if scan.subject not in kept)
    lines = [f"{person}: no session {' or '.join(sorted(sessions))}" for person in skipped]
    unmatched = sorted(sessions - {scan.session for scan in chosen})
    return chosen, lines + [f"ses-{session}: no one has this session" for session in unmatched]


def requested_subjects(sources: Sources) -> set[str]:
    """``--participant-label`` without prefixes and illegal signs, and with a file replaced by the labels in it."""
    labels = set()
    for word in sources.participant_label:
        if not os.path.isfile(word):  # noqa: PTH113, since Path.is_file raises on a very long word
            labels.add(legal(word.removeprefix("sub-")))
        elif listed := read_people(Path(word), sources.column):
            labels |= {legal(scan.subject) for scan in listed}
        else:
            raise InputError(f"--participant-label: {word} names no one. Write one label a line.", Exit.EMPTY_SELECTION)
    return labels


def requested_sessions(sources: Sources) -> set[str]:
    return {legal(label.removeprefix("ses-")) for label in sources.session_label}


def require_labels(flag: str, wanted: set[str], found: set[str], place: str) -> None:
    if unknown := sorted(wanted - found, key=natural):
        known = sorted(found, key=natural)
        close = [label for label in known if loose(label) == loose(unknown[0])]
        close = close or difflib.get_close_matches(unknown[0], known, n=2, cutoff=0.8)
        hint = f"Did you mean {' or '.join(close)}?" if close else f"The labels there are: {listing(known)}."
        if close and not LEGAL_LABEL.fullmatch(close[0]):
            hint = f"Underscores and other signs are illegal in a BIDS label: rename {close[0]} to {legal(close[0])}."
        raise InputError(f"{flag} {listing(unknown)}: not in {place}. {hint}", Exit.EMPTY_SELECTION)


def read_exclusions(sources: Sources, scans: Collection[Scan]) -> tuple[set[Scan], list[str]]:
    """Those of ``scans`` that the ``--exclude`` file names, and a note on the entries that name none."""
    if not (path := sources.exclude):
        return set(), []
    if not (listed := read_people(path, sources.column, subjects := Subjects({scan.subject for scan in scans}))):
        return set(), [f"{path.name} names no one, so --exclude has no effect."]
    typed = {entry.subject: line for entry, line in listed.items() if line}
    require_same_spelling(path, typed, subjects.known, subjects.known)
    by_name: dict[tuple[str, object], list[Scan]] = defaultdict(list)
    for scan in scans:
        for visit in {None, scan.session, scan.session and read_label(scan.session).meaning}:
            by_name[scan.subject, visit].append(scan)
    named = {
        entry: by_name[entry.subject, entry.session] or by_name[entry.subject, read_label(entry.session).meaning]
        for entry in listed
    }
    unknown = [entry.name for entry, found in named.items() if not found]
    note = f"These entries of {path.name} match no scan and exclude no one: {listing(unknown)}."
    return {scan for found in named.values() for scan in found}, [note] if unknown else []


def require_same_spelling(path: Path, lines: Mapping[str, int], wanted: Iterable[str], known: Collection[str]) -> None:
    """Stop where a file seems to mean a ``wanted`` person by a label that is no one's, as ``1`` for ``01``."""
    unlisted = {loose(subject): subject for subject in wanted if subject not in lines}
    for subject, line in lines.items() if unlisted else ():
        if subject not in known and (meant := unlisted.get(loose(subject))):
            raise InputError(
                f"{path}, line {line}: there is no participant {subject!r}, but there is {meant!r}. If that is "
                f"who you mean, write sub-{meant}; spreadsheets drop the leading zeros of bare numbers."
            )


def identifying_columns(named: Mapping[str, str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The columns that ``--column`` gives for the person and for the visit."""
    person, visit = (tuple(named[name] for name in names if name in named) for names in IDENTIFYING)
    return person, visit


def scan_of(row: Row, visit_key: str, subjects: Subjects) -> tuple[str, str | None]:
    """Whom a row of a table of people describes; without a session if it describes the whole person."""
    written = subjects.find_scan(row.identifier, is_roster_number=row.table.header.identifier == "rid")
    return written.subject, legal(parse_id("", row.text(visit_key)).session or "") or written.session


def read_people(
    path: Path, named: Mapping[str, str] | None = None, subjects: Subjects | None = None
) -> Mapping[Scan, int | None]:
    """The people or scans of a list or a table, each with the line where it was typed. ``named`` is ``--column``.

    Of a ``cohort.tsv``, the training set, without lines: its labels were not typed, so their spelling is right.
    """
    lines, (person, visit), subjects = read_lines(path), identifying_columns(named or {}), subjects or Subjects(())
    header = find_header(lines, (*person, *PERSON))
    if header and (header.width > 1 or header.identifier == "rid"):
        return _people_of_table(read_table(path, (*person, *PERSON), lines), (*visit, *VISIT), subjects)
    if sum(map(len, lines)) > MAX_LIST_CHARACTERS:
        raise InputError(f"{path} is beyond the limit for a list, {MAX_LIST_CHARACTERS:,} characters. Shorten it.")
    entries = ((number, line) for number, line in enumerate(lines, 1) if not header or number != header.line)
    return {subjects.find_scan(word): number for number, line in entries for word in _identifiers_in(line)}


def _people_of_table(table: Table, visits: Sequence[str], subjects: Subjects) -> Mapping[Scan, int | None]:
    roles = {row: row.text("role").lower() for row in table.rows}
    if not set(roles.values()) & set(ROLES):
        visit_key = table.find(visits)
        return {Scan(*scan_of(row, visit_key, subjects)): row.line for row in table.rows}
    for row, role in roles.items():
        if role not in ROLES:
            raise InputError(
                f"{table.path}, line {row.line}: the role {role!r} is none of {listing(ROLES)}. Correct the line."
            )
    return {Scan(parse_id(row.identifier).subject): None for row, role in roles.items() if role in TRAINING_ROLES}


def _identifiers_in(line: str) -> list[str]:
    spaced = re.sub(r"[\s,;|\"'=\ufeff\u200b]+", " ", line.partition("#")[0])
    words = re.sub(r"(?i) ses-", "_ses-", spaced).split()
    # Beside a label with its prefix, other words are remarks.
    labels = [word for word in words if word.lower().startswith("sub-")] or words
    return [word for word in labels if LEGAL_LABEL.search(word)]
