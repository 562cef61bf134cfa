"""The people and sessions that ``--participant-label``, ``--session-label`` and ``--exclude`` name."""

import difflib
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from mssmplus_app.io.scans import LEGAL_LABEL, Scan, in_order, loose, natural, parse_id
from mssmplus_app.io.tables import PERSON, Table, find_header, read_lines, read_table
from mssmplus_app.messages import Exit, InputError, listing
from mssmplus_app.options import Sources

ROLES = ("analysis", "age_reference", "holdout", "excluded")
TRAINING_ROLES = ROLES[:2]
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
    """``--participant-label`` without prefixes, with a file replaced by the labels in it."""
    labels = set()
    for word in sources.participant_label:
        if not os.path.isfile(word):  # noqa: PTH113, since Path.is_file raises on a very long word
            labels.add(word.removeprefix("sub-"))
        elif listed := read_people(Path(word)):
            labels |= {scan.subject for scan in listed}
        else:
            raise InputError(f"--participant-label: {word} names no one. Write one label a line.", Exit.EMPTY_SELECTION)
    return labels


def requested_sessions(sources: Sources) -> set[str]:
    return {label.removeprefix("ses-") for label in sources.session_label}


def require_labels(flag: str, wanted: set[str], found: set[str], place: str) -> None:
    if unknown := sorted(wanted - found, key=natural):
        known = sorted(found, key=natural)
        close = [label for label in known if loose(label) == loose(unknown[0])]
        close = close or difflib.get_close_matches(unknown[0], known, n=2, cutoff=0.8)
        hint = f"Did you mean {' or '.join(close)}?" if close else f"The labels there are: {listing(known)}."
        raise InputError(f"{flag} {listing(unknown)}: not in {place}. {hint}", Exit.EMPTY_SELECTION)


def read_exclusions(path: Path, scans: Collection[Scan]) -> tuple[set[Scan], list[str]]:
    """Those of ``scans`` that an ``--exclude`` file names, and a note on the entries that name none."""
    listed = read_people(path)
    if not listed:
        return set(), [f"{path.name} names no one, so --exclude has no effect."]
    subjects = {scan.subject for scan in scans}
    require_same_spelling(path, {entry: line for entry, line in listed.items() if line}, subjects, subjects)
    named = {(entry.subject, natural(entry.session)) for entry in listed}
    known = {(scan.subject, natural(session)) for scan in scans for session in (scan.session, None)}
    excluded = {scan for scan in scans if {(scan.subject, natural(each)) for each in (scan.session, None)} & named}
    unknown = [entry.name for entry in listed if (entry.subject, natural(entry.session)) not in known]
    note = f"These entries of {path.name} match no scan and exclude no one: {listing(unknown)}."
    return excluded, [note] if unknown else []


def require_same_spelling(path: Path, lines: dict[Scan, int], wanted: set[str], known: Collection[str]) -> None:
    """Stop where a file seems to mean a ``wanted`` person by a label that is no one's, as ``1`` for ``01``."""
    unlisted = {loose(subject): subject for subject in wanted - {entry.subject for entry in lines}}
    for entry, line in lines.items() if unlisted else ():
        if entry.subject not in known and (meant := unlisted.get(loose(entry.subject))):
            raise InputError(
                f"{path}, line {line}: there is no participant {entry.subject!r}, but there is {meant!r}. If that is "
                f"who you mean, write sub-{meant}; spreadsheets drop the leading zeros of bare numbers."
            )


def read_people(path: Path) -> Mapping[Scan, int | None]:
    """The people or scans of a list or a table, each with the line where it was typed.

    Of a ``cohort.tsv``, the training set, without lines: its labels were not typed, so their spelling is right.
    """
    lines = read_lines(path)
    header = find_header(lines, PERSON)
    if header and header.width > 1:
        return _people_of_table(read_table(path, PERSON, {"role"}))
    if sum(map(len, lines)) > MAX_LIST_CHARACTERS:
        raise InputError(f"{path} is beyond the limit for a list, {MAX_LIST_CHARACTERS:,} characters. Shorten it.")
    entries = ((number, line) for number, line in enumerate(lines, 1) if not header or number != header.line)
    return {scan: number for number, line in entries for scan in _people_of_line(line)}


def _people_of_table(table: Table) -> Mapping[Scan, int | None]:
    roles = [row.cells.get("role", "").lower() for row in table.rows]
    if not set(roles) & set(ROLES):
        return {row.scan: row.line for row in table.rows}
    for row, role in zip(table.rows, roles, strict=True):
        if role not in ROLES:
            raise InputError(
                f"{table.path}, line {row.line}: the role {role!r} is none of {listing(ROLES)}. Correct the line."
            )
    trained = (row for row, role in zip(table.rows, roles, strict=True) if role in TRAINING_ROLES)
    return {Scan(row.scan.subject): None for row in trained}


def _people_of_line(line: str) -> list[Scan]:
    spaced = re.sub(r"[\s,;|\"']+", " ", line.partition("#")[0])
    words = re.sub(r"(?i) ses-", "_ses-", spaced).split()
    # Beside a label with its prefix, other words are remarks.
    labels = [word for word in words if word.lower().startswith("sub-")] or words
    return [parse_id(word) for word in labels if LEGAL_LABEL.search(word)]
