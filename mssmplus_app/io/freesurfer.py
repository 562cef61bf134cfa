"""FreeSurfer reconstructions: which files they hold, where the tools put them, and whose they are."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from mssmplus_app.features import FAMILIES
from mssmplus_app.io.scans import LEGAL_LABEL, Scan, legal, likely_visits, parse_folder_name, parse_id
from mssmplus_app.messages import Exit, InputError, listing
from mssmplus_app.options import Sources

HEMISPHERES = {"L": "lh", "R": "rh"}
VOLUME, STATS = "orig.mgz", "aseg.stats"
FOR_RESAMPLING = ("sphere.reg", "cortex.label")
REQUIRED = (*(name for each in FAMILIES.values() if each.is_required for name in each.files), *FOR_RESAMPLING)
READ = (*dict.fromkeys(name for each in FAMILIES.values() for name in each.files), *FOR_RESAMPLING, STATS)
USUAL_PLACES = (
    "derivatives/freesurfer",
    "derivatives/*[fs]mriprep*/sourcedata/freesurfer",
    "derivatives/sourcedata/freesurfer",
    "sourcedata/freesurfer",
    "derivatives/*[fs]mriprep*/freesurfer",
    "derivatives/freesurfer?*",
    "derivatives/fastsurfer*",
)
NOBODYS = re.compile(r"\..*|fsaverage.*|.*_average|cvs_avg.*|.*\.(superseded|interrupted)\d+")
LONG = ".long."  # in the name of a longitudinal folder, between the visit's name and that of the person's base
CLINICA = "t1/freesurfer_cross_sectional"
MAC_LINK_BYTES = 1067


@dataclass(frozen=True)
class Reconstruction:
    """One subject folder. ``name`` is a file's name without its ``lh.`` or ``rh.``, and ``hemi`` is L or R."""

    folder: Path

    @property
    def volume(self) -> Path:
        return self.file("L", VOLUME)

    def file(self, hemi: str, name: str) -> Path:
        if name.endswith((".mgz", ".stats")):
            return self.folder / f"{'stats' if name == STATS else 'mri'}/{name}"
        path = self.folder / f"{'label' if name.endswith('.label') else 'surf'}/{HEMISPHERES[hemi]}.{name}"
        if name == "pial" and not (path.exists() and path.stat().st_size > MAC_LINK_BYTES):
            # Since version 7 it is a link, which copies lose or turn into a little text.
            originals = (path.with_name(f"{path.name}.{image}") for image in ("T2", "FLAIR", "T1"))
            return next(filter(Path.exists, originals), path)
        return path

    def has(self, name: str) -> bool:
        return all(self.file(hemi, name).exists() for hemi in HEMISPHERES)

    def files(self, names: Sequence[str]) -> list[Path]:
        return list(dict.fromkeys(self.file(hemi, name) for name in dict.fromkeys(names) for hemi in HEMISPHERES))

    @property
    def locks(self) -> list[Path]:
        candidates = (self.folder / f"scripts/IsRunning.{sides}" for sides in ("lh+rh", "lh", "rh"))
        return [lock for lock in candidates if os.path.lexists(lock)]

    def fault(self, required: Sequence[str] = REQUIRED) -> str | None:
        """Why it cannot be used, as far as that shows without reading a file. Markers of success prove nothing."""
        if locks := self.locks:
            return (
                f"{locks[0]} says that recon-all is still running, or was killed. Wait for it; or delete that file "
                "and run recon-all again, without -i."
            )
        try:
            lacking = [path for path in self.files(required) if not has_content(path)]
        except OSError as error:
            return f"{error.filename} cannot be read ({error.strerror}). Check its permissions."
        if not lacking:
            return None
        others = f"{len(lacking)} files are lacking. " if lacking[1:] else ""
        if _is_unfetched(lacking[0]):
            return others + absence(lacking[0])
        tool = "FastSurfer, which needs --surfreg before version 2" if self._fastsurfer_log else "recon-all"
        return f"{others}{absence(lacking[0])} Finish this reconstruction with {tool}, or copy it again."

    @property
    def version(self) -> str | None:
        """Of the FreeSurfer that began it, such as ``7.4.1``. FastSurfer calls FreeSurfer, so it has one too."""
        return stamped_version(self.folder / "scripts/build-stamp.txt")

    @property
    def software(self) -> str | None:
        """The tool and its version, such as ``FreeSurfer 7.4.1`` or ``FastSurfer 2.3.0``."""
        if (log := self._fastsurfer_log) is None:
            return self.version and f"FreeSurfer {self.version}"
        logs = (_text(self.folder / "scripts" / name) for name in ("deep-seg.log", "build.log"))
        found = re.search(r"(?mi)^(?:(?:FastSurfer )?Version:? *)?v?(\d+\.\d+\.\d+)", "\n".join([*logs, log]))
        # FastSurfer names its longitudinal folders like any others, although their images are resampled.
        return "FastSurfer" + "-long" * ("= LONG - " in log) + (f" {found[1]}" if found else "")

    @property
    def base(self) -> str | None:
        """The name of the person's base, if this is one of FreeSurfer's longitudinal folders."""
        return self.folder.name.partition(LONG)[2] or None

    @property
    def surface_holes(self) -> int | None:
        """Topological defects of both hemispheres before their repair, which only the cross-sectional run counts."""
        if self.base:
            name = self.folder.name.partition(LONG)[0]
            in_clinica = self.folder.parent.name == "freesurfer_longitudinal"
            place = self.folder.parents[3] / CLINICA if in_clinica else self.folder.parent
            return Reconstruction(place / name).surface_holes
        found = re.search(r"Measure SurfaceHoles,.*?, *(\d+)[.\d]*, *unitless", _text(self.file("L", STATS)))
        return int(found[1]) if found else None

    @property
    def _fastsurfer_log(self) -> str | None:
        path = self.folder / "scripts/recon-surf.log"
        return _text(path) if os.path.lexists(path) else None


def stamped_version(path: Path) -> str | None:
    """The version in a ``build-stamp.txt``. Some builds of version 5 and 6 say only ``stable5`` or ``stable6``."""
    text = _text(path)
    found = re.search(r"(?<![\d.])(\d+\.\d+\.\d+)", text) or re.search(r"stable(\d)\b", text)
    return found[1] if found else None


def _text(path: Path) -> str:
    with suppress(OSError), path.open(errors="replace") as file:
        return file.read(2**16)
    return ""


def absence(path: Path) -> str:
    """What to say about a file that is not there."""
    if _is_unfetched(path):
        return f"{path} has not been fetched. Run: datalad get {path.parent.parent}"
    if path.is_symlink() and not path.exists():
        return f"{path} is a link to {path.readlink()}, which is missing."
    if is_mac_link(path):
        return f"{path} was a link, which a copy over a Mac share has turned into text."
    return f"{path} is {'empty' if path.is_file() else 'missing'}."


def has_content(path: Path) -> bool:
    size = path.stat().st_size if path.is_file() else 0
    return size > 0 and not (size == MAC_LINK_BYTES and is_mac_link(path))


def is_mac_link(path: Path) -> bool:
    return _text(path).startswith("XSym\n")


def _is_unfetched(path: Path) -> bool:
    return not path.exists() and "/annex/objects/" in os.path.realpath(path)


def own_subjects_dir(sources: Sources) -> Path:
    """The only subjects folder that is ever written to."""
    return sources.output_dir / "sourcedata" / "freesurfer"


def subjects_dirs(sources: Sources) -> list[Path]:
    """The existing folders in which reconstructions and templates are looked for, in order."""
    places = [sources.bids_dir] * holds_reconstructions(sources.bids_dir)
    if given := sources.fs_subjects_dir:
        places += [given, given / "sourcedata" / "freesurfer"]
    else:
        places += [place for pattern in USUAL_PLACES for place in sorted(sources.bids_dir.glob(pattern))]
    return [place for place in dict.fromkeys([*places, own_subjects_dir(sources)]) if place.is_dir()]


def names_in(folder: Path) -> list[str]:
    """Links count whether or not their content was fetched."""
    try:
        return sorted(entry.name for entry in os.scandir(folder))
    except OSError:  # one absent or forbidden folder must not stop the others; its scan is listed as skipped
        return []


def is_reconstruction(folder: Path) -> bool:
    return os.path.isdir(f"{folder}/surf") or os.path.isdir(f"{folder}/mri/orig")  # noqa: PTH112, which never raises


def holds_reconstructions(folder: Path) -> bool:
    """Whether this is a FreeSurfer subjects folder rather than a BIDS dataset. The first person decides."""
    for person in (folder / name for name in names_in(folder) if name.startswith("sub-")):
        if is_reconstruction(person):
            return True
        if any(os.path.lexists(person / name) for name in ("anat", ".origin.json")) or any(person.glob("ses-*/anat")):
            return False
    return any(_reconstructions_in(folder))


def _reconstructions_in(place: Path) -> Iterator[tuple[str, Path]]:
    """Each folder with the name that says whose it is."""
    for name in (name for name in names_in(place) if not NOBODYS.fullmatch(name)):
        if is_reconstruction(place / name):
            yield name, place / name
        elif name == "subjects":
            yield from _reconstructions_in(place / name)
        else:
            for session in (each for each in names_in(place / name) if each.startswith("ses-")):
                folders = place / name / session, place / name / session / CLINICA / f"{name}_{session}"
                yield from ((f"{name}_{session}", folder) for folder in folders if is_reconstruction(folder))


def name_reconstructions(place: Path) -> dict[Scan, Path]:
    """The scans of a subjects folder that stands in for a BIDS dataset. Names lose the signs that BIDS forbids."""
    folders = list(_reconstructions_in(place))
    streams = [(folder.parent, name.partition(LONG)) for name, folder in folders if LONG in name]
    pairs = [(parent / visit, parent / base) for parent, (visit, _, base) in streams]
    bases, named = {base for _, base in pairs}, dict[Scan, Path]()
    for name, folder in folders:
        if LONG in name or folder in bases or _is_marked_base(folder):
            continue
        parsed = parse_folder_name(name)
        scan = Scan(legal(parsed.subject), legal(parsed.session or "") or None)
        if not scan.subject:
            raise InputError(f"{folder} has no Latin letter or digit in its name. Rename it.", Exit.INVALID_DATASET)
        if not named.setdefault(scan, folder).samefile(folder):
            raise InputError(
                f"{named[scan]} and {folder} would both be {scan.name}, because a label holds only letters and digits. "
                "Rename one of them.",
                Exit.INVALID_DATASET,
            )
    _require_whole_people(named, dict(pairs))
    return named


def _require_whole_people(named: Mapping[Scan, Path], bases: Mapping[Path, Path]) -> None:
    """One person under two labels would land on both sides of a cross-validation. ``bases`` are by a visit's folder."""
    remedy, first_of = "Name each visit PERSON_ses-VISIT; a folder of links will do.", dict[Path, Scan]()
    for scan, folder in named.items():
        if (base := bases.get(folder)) and (first := first_of.setdefault(base, scan)).subject != scan.subject:
            raise InputError(
                f"{named[first]} and {folder} share the longitudinal base {base.name}, so they are one person, but "
                f"their names would make them two. {remedy}",
                Exit.INVALID_DATASET,
            )
    without_visit = {folder.name: folder for scan, folder in named.items() if not scan.session}
    if alike := likely_visits(without_visit):
        raise InputError(
            f"{without_visit[alike[0]]} and {alike[1]} look like visits of one person, but their names would make them "
            f"two. {remedy} If they are different people, name them PERSON_ses-1.",
            Exit.INVALID_DATASET,
        )


def _is_marked_base(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in ("base-tps", "base-tps.fastsurfer"))


def _readings(name: str) -> set[Scan]:
    """The scans that a folder's name could stand for, such as ``002_S_9001`` or ``OAS39001_MR_d0129``."""
    marked = parse_id(name.replace("_MR_", "_ses-"))
    words = LEGAL_LABEL.findall(marked.subject)
    pairs = [(words[:end], words[end:]) for end in range(1, len(words) + 1)]
    if marked.session:
        pairs = [(words, LEGAL_LABEL.findall(marked.session))]
    # Two numbers are never joined: 1_1 is more likely the first visit of person 1 than person 11.
    apart = (pair for pair in pairs if not any(re.search(r"\d \d", " ".join(part)) for part in pair))
    splits = {("".join(subject), "".join(session) or None) for subject, session in apart}
    in_adni = {(f"ADNI{subject}", session) for subject, session in splits if re.fullmatch(r"\d{3}S\d{4,5}", subject)}
    return {Scan(*labels) for labels in splits | in_adni}


@dataclass
class Reconstructions:
    """Finds each scan's reconstruction in ``places``.

    ``people`` are all labels of the dataset, and ``visits`` all scans of the people who are asked about. ``named`` are
    the folders of a subjects folder that is the dataset itself.
    """

    places: Sequence[Path]
    people: Collection[str]
    visits: Sequence[Scan]
    named: Mapping[Scan, Path] = field(default_factory=dict)
    _known_streams: dict[Path, tuple[dict[str, str], Counter[str]]] = field(default_factory=dict)

    def find(self, scan: Scan) -> Reconstruction | None:
        """The first that is usable, or else the first. Longitudinal folders and their base are never taken."""
        folders = [each for each in self._candidates(scan) if each.is_dir() and not self._is_base(each)]
        found = [Reconstruction(each) for each in folders or self._named_otherwise(scan)]
        return min(found, key=lambda each: bool(found[1:] and each.fault()), default=None)

    def longitudinal(self, cross: Reconstruction) -> Reconstruction | None:
        """What FreeSurfer's longitudinal stream made of the same scan, from the base with the most visits."""
        folder = cross.folder
        if folder.parent.match(CLINICA):
            found = sorted(folder.parents[1].glob(f"long-*/freesurfer_longitudinal/{folder.name}{LONG}*"))
            return Reconstruction(found[-1]) if found else None
        base = self.base_of(folder)
        return Reconstruction(folder.with_name(f"{folder.name}{LONG}{base}")) if base else None

    def base_of(self, folder: Path) -> str | None:
        return self._streams(folder.parent)[0].get(folder.name)

    def explain_absence(self, scan: Scan) -> str:
        for folder in filter(Path.is_dir, (place / scan.participant_id for place in self.places)):
            if self._is_base(folder):
                return f"{folder} is a longitudinal base, and there is no cross-sectional {scan.name} beside it."
        for folder in self._by_reading.get(Scan(scan.subject), {}) if scan.session else ():
            return (
                f"{folder} could come from any of this person's sessions. If it was made from this one alone, "
                f"link or rename it to {scan.name}."
            )
        where = f"in {' or '.join(map(str, self.places))}" if self.places else "in the usual places"
        return f"There is no reconstruction under that name {where}; --fs-subjects-dir names another folder."

    def _candidates(self, scan: Scan) -> Iterator[Path]:
        if self.named:
            yield self.named[scan]
            return
        for place in self.places:
            yield place / scan.name
            if scan.session:
                clinica = f"{scan.participant_id}/{scan.session_id}/{CLINICA}/{scan.name}"
                yield from (place / "subjects" / clinica, place / clinica)
        if scan.session and self._sessions[scan.subject] == 1:
            yield from filter(is_reconstruction, (place / scan.participant_id for place in self.places))

    def _named_otherwise(self, scan: Scan) -> list[Path]:
        """The one folder whose name can only mean this scan."""
        meanings = [scan, Scan(scan.subject)] if self._sessions[scan.subject] == 1 else [scan]
        found = {folder: people for each in meanings for folder, people in self._by_reading.get(each, {}).items()}
        for folder, people in found.items():
            if len(people) > 1:
                raise InputError(
                    f"{folder} could belong to any of {listing(sorted(people))}. Link or rename it to its scan's name."
                )
        if len({folder.resolve() for folder in found}) > 1:
            raise InputError(f"{listing(found)} could each be its reconstruction. Link or rename one to {scan.name}.")
        return list(found)

    @cached_property
    def _by_reading(self) -> dict[Scan, dict[Path, set[str]]]:
        """For each scan, the folders that could be its own, each with all the people whom its name could mean."""
        index: dict[Scan, dict[Path, set[str]]] = defaultdict(dict)
        for name, folder in (each for place in self.places for each in _reconstructions_in(place)):
            readings = {each for each in _readings(name) if each.subject in self.people}
            for each in readings if LONG not in name and not self._is_base(folder) else ():
                index[each][folder] = {reading.participant_id for reading in readings}
        return index

    @cached_property
    def _sessions(self) -> Counter[str]:
        return Counter(visit.subject for visit in self.visits if visit.images)

    def _streams(self, place: Path) -> tuple[dict[str, str], Counter[str]]:
        """The base of each visit that has a longitudinal folder here, and each base's number of visits."""
        if place not in self._known_streams:
            pairs = [name.split(LONG, 1) for name in names_in(place) if LONG in name]
            sizes = Counter(base for _, base in pairs)
            self._known_streams[place] = dict(sorted(pairs, key=lambda pair: (sizes[pair[1]], pair[1]))), sizes
        return self._known_streams[place]

    def _is_base(self, folder: Path) -> bool:
        return folder.name in self._streams(folder.parent)[1] or _is_marked_base(folder)
