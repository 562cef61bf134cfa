"""A scan, which is one person at one visit: how its labels are spelt elsewhere, and what a visit's label tells."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple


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
Key = tuple[str | int, ...]


@lru_cache(maxsize=2**14)
def parse_id(participant: str, session: str = "") -> Scan:
    """From ``sub-01``, ``01`` or ``sub-01_ses-A``, and ``ses-A`` or ``A``."""
    subject, *joined = re.split(r"(?i)[_/]ses-", re.sub(r"(?i)^sub-", "", participant), maxsplit=1)
    return Scan(subject, re.sub(r"(?i)^ses-", "", session) or next(iter(joined), None))


# What follows a person's number, and can only be a visit. After ADNI's form of number, anything is one.
VISIT_ENDINGS = (
    re.compile(r"(?i)(.*?\d{3}_S_\d{4,5})[_.-](.+)"),
    re.compile(r"(?i)(.*\d)_MR_(d\d+)"),
    re.compile(
        r"(?i)(.*\d)[_.-](bl|baseline|screening|retest|(?:fu|follow[_-]?up)[_-]?\d*|\d+(?:months?|years?|weeks?)"
        r"|mr\d|(?:tp|time|timepoint|visit|wave|ses|session|month|year|week)[_-]?\d+)"
    ),
)
DOUBTFUL_ENDING = re.compile(
    r"(?i)(.*?\d)(?:[_.-]?[a-f]|[_.-](?:(?:[dmtvwy]|mri|scan|run)\d{1,4}|\d{1,3}[dmwy]?|pre|post"
    r"|(?:19|20)\d\d(?:[_.-]?\d\d){0,2}))"
)


@lru_cache(maxsize=2**14)
def parse_folder_name(name: str) -> Scan:
    """As ``parse_id``, and also from a name that ends in its visit, such as ``OAS2_0001_MR1`` or ``002_S_9001_m24``."""
    if (scan := parse_id(name)).session:
        return scan
    return next((Scan(found[1], found[2]) for each in VISIT_ENDINGS if (found := each.fullmatch(scan.subject))), scan)


def likely_visits(names: Collection[str]) -> list[str]:
    """Some of these people's names that look like one person's visits, such as ``p01_1`` and ``p01_2``, if any do.

    They could also be the people of one site. But a study has more people than visits, and fewer sites than people.
    """
    by_stem: dict[str, list[str]] = {}
    for name in names:
        by_stem.setdefault(found[1] if (found := DOUBTFUL_ENDING.fullmatch(name)) else name, []).append(name)
    repeated = [own for own in by_stem.values() if own[1:]]
    return repeated[0] if repeated and len(repeated) >= max(map(len, repeated)) else []


@lru_cache(maxsize=2**14)
def legal(label: str) -> str:
    """Without the signs that BIDS forbids, as ``002S9001`` for ``002_S_9001``. The number 7.0 is 7, and not 70."""
    return "".join(LEGAL_LABEL.findall(re.sub(r"^(\d+)[.,]0+$", r"\1", label)))


@lru_cache(maxsize=2**14)
def natural(text: str | None) -> Key:
    """A sort key that compares digits as numbers and ignores case: M6 comes before M012, and M00 equals m000."""
    parts = re.split(r"([0-9]{1,30})", (text or "").lower())
    return tuple(int(part) if index % 2 else part for index, part in enumerate(parts))


def loose(label: str) -> Key:
    """Equal for labels that differ by what spreadsheets and typists change: case, signs, leading zeros, ``.0``."""
    return natural(legal(label).replace("+", ""))


class Subjects:
    """Finds the label that a table's identifier means, among the ``known`` labels."""

    def __init__(self, known: Collection[str]) -> None:
        self.known, self._others = known, dict[str, list[str]]()
        for label in known:
            for spelling in _other_spellings(label):
                self._others.setdefault(spelling, []).append(label)

    def find(self, identifier: str, *, is_roster_number: bool = False) -> str:
        """The known label; for a stranger, the identifier without its illegal signs."""
        label = identifier if identifier in self.known else legal(identifier)
        if label in self.known:
            return label
        meant = (is_roster_number and self._others.get(f"RID {label}")) or self._others.get(label, [])
        return meant[0] if len(meant) == 1 else label

    def find_scan(self, identifier: str, *, is_roster_number: bool = False) -> Scan:
        """The person, and the visit if the identifier holds one, as the name of a reconstruction's folder may."""
        written, folder = parse_id(identifier), parse_folder_name(identifier)
        subject = self.find(written.subject, is_roster_number=is_roster_number)
        if subject not in self.known and legal(folder.subject) in self.known:
            subject, written = legal(folder.subject), folder
        return Scan(subject, legal(written.session or "") or None)


def _other_spellings(label: str) -> Iterable[str]:
    """How the studies' own tables name a person whom Clinica's converters have renamed, and the reverse."""
    if label.startswith(("ADNI", "AIBL", "NIFD")):
        yield label[4:]
    if label.startswith("OASIS1"):
        yield from (f"OAS{label[5:]}", f"OAS{label[5:]}MR1")
    if adni := re.fullmatch(r"(ADNI)?\d{3}S(\d{4,5})", label):
        yield from (f"RID {int(adni[2])}", f"ADNI{label}")


class Label(NamedTuple):
    """What a visit's label tells. Labels of one ``series`` come in the order of their ``rank``."""

    series: str
    rank: float = 0
    years: float | None = None  # since the baseline
    is_follow_up: bool = False

    @property
    def is_baseline(self) -> bool:
        return self.years == 0

    @property
    def meaning(self) -> tuple[str, float]:
        """Equal for two names of one visit: ``bl`` and ``M000``, ``y2`` and ``m24``, ``2`` and ``wave2``."""
        if self.years is not None:
            return "time", round(self.years, 3)
        return "" if self.series in COUNTERS else self.series, self.rank


SCREENING = re.compile(r"4?(sc|scmri|screen|screening)")
BASELINE = re.compile(r"4?bl|base|baseline|initial|test|pre(op|test|treatment)?")
FOLLOW_UP = re.compile(r"(?:followup|fu|retest|post(?:op|test|treatment)?|4m)(\d{0,3})")  # 4m12 is ADNI4's
UNITS = {"d|days?": 365.25, "w|wks?|weeks?": 52.18, "m|mos?|months?": 12, "y|yrs?|years?": 1}
COUNTERS = ("", "v", "visit", "t", "tp", "time", "timepoint", "wave", "s", "ses", "session", "scan", "mr", "mri")


@lru_cache(maxsize=2**14)
def read_label(session: str | None) -> Label:
    """Only what is certain. ADNI's ``init``, for one, is a baseline for some people and a late visit for others."""
    name = legal(session or "").lower()
    if SCREENING.fullmatch(name) or BASELINE.fullmatch(name):
        return Label("time", -1 if SCREENING.fullmatch(name) else 0, 0)
    if later := FOLLOW_UP.fullmatch(name):
        return Label("follow-up", int(later[1] or 0), is_follow_up=True)
    for unit, in_a_year in UNITS.items():
        timed = re.fullmatch(rf"(?:{unit})(\d{{1,5}})|(\d{{1,5}})(?:{unit})", name)
        if timed and (years := int(timed[1] or timed[2]) / in_a_year) < 100:
            return Label("time", years, years)
    if counted := re.fullmatch(r"([a-z]*)(\d{1,14})", name):
        return Label(counted[1], int(counted[2]))
    return Label("letter", ord(name)) if len(name) == 1 else Label(f"={name}")


def visit_order(session: str | None) -> tuple[float, float, Key]:
    """A sort key from the label alone, for lists of work. An analysis orders visits by their times."""
    label = read_label(session) if session else Label("", years=-1)
    return (label.years, label.rank, natural(session)) if label.years is not None else (100, 0, natural(session))


def in_order(scans: Iterable[Scan]) -> list[Scan]:
    return sorted(scans, key=lambda scan: (natural(scan.subject), scan.subject, visit_order(scan.session), scan.name))
