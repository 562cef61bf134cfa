"""Participant and session labels: their spelling and their order."""

import re
from collections.abc import Iterable

from mssmplus_app.dataset.scan import Scan

LEGAL_LABEL = re.compile(r"[A-Za-z0-9+]+")
FIRST_VISITS = ("", "sc", "screening", "bl", "baseline", "pre")
Key = tuple[str | int, ...]


def natural(text: str | None) -> Key:
    """A sort key that compares digits as numbers and ignores case: M6 comes before M012, and M00 equals m000."""
    parts = re.split(r"([0-9]{1,30})", (text or "").lower())
    return tuple(int(part) if index % 2 else part for index, part in enumerate(parts))


def loose(label: str) -> Key:
    """Equal for labels that differ by what spreadsheets and typists change: case, signs, leading zeros, ``.0``."""
    return natural(re.sub(r"\.0+$|[\W_]", "", label))


def visit_order(session: str | None) -> tuple[int, Key]:
    name = (session or "").lower()
    return FIRST_VISITS.index(name) if name in FIRST_VISITS else len(FIRST_VISITS), natural(name)


def in_order(scans: Iterable[Scan]) -> list[Scan]:
    return sorted(scans, key=lambda scan: (natural(scan.subject), scan.subject, visit_order(scan.session), scan.name))


def parse_id(participant: str, session: str = "") -> Scan:
    """From ``sub-01``, ``01`` or ``sub-01_ses-A``, and ``ses-A`` or ``A``."""
    subject, *joined = re.split(r"(?i)[_/]ses-", re.sub(r"(?i)^sub-", "", participant), maxsplit=1)
    return Scan(subject, re.sub(r"(?i)^ses-", "", session) or next(iter(joined), None))
