"""A scan, which is one person at one visit, and the spelling and order of its labels."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Scan:
    """Labels without their ``sub-`` and ``ses-``. ``images`` are the chosen T1w files, where they are known."""

    subject: str
    session: str | None = None
    images: tuple[Path, ...] = field(default=(), compare=False)

    @property
    def participant_id(self) -> str:
        return f"sub-{self.subject}"

    @property
    def session_id(self) -> str:
        return f"ses-{self.session}" if self.session else "n/a"

    @property
    def name(self) -> str:
        """``sub-01`` or ``sub-01_ses-A``: how its file names begin."""
        return f"{self.participant_id}_{self.session_id}" if self.session else self.participant_id

    def anat_dir(self, root: Path) -> Path:
        return root.joinpath(self.participant_id, self.session_id if self.session else "", "anat")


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
