"""FreeSurfer reconstructions: where the tools that make them put them, and which files they hold."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mssmplus_app.features import FAMILIES
from mssmplus_app.io.bids import list_scans
from mssmplus_app.io.scans import Scan
from mssmplus_app.options import Sources

HEMISPHERES = {"L": "lh", "R": "rh"}
VOLUME = "orig.mgz"
FOR_RESAMPLING = ("sphere.reg", "cortex.label")
REQUIRED = (*(name for each in FAMILIES.values() if each.is_required for name in each.files), *FOR_RESAMPLING)
READ = (*(name for each in FAMILIES.values() for name in each.files), *FOR_RESAMPLING)
USUAL_PLACES = (
    "derivatives/freesurfer",
    "derivatives/*[fs]mriprep*/sourcedata/freesurfer",
    "derivatives/sourcedata/freesurfer",
    "sourcedata/freesurfer",
    "derivatives/*[fs]mriprep*/freesurfer",
    "derivatives/freesurfer?*",
    "derivatives/fastsurfer*",
)


@dataclass(frozen=True)
class Reconstruction:
    """One subject folder. ``name`` is a file's name without its ``lh.`` or ``rh.``, and ``hemi`` is L or R."""

    folder: Path

    @property
    def volume(self) -> Path:
        return self.folder / "mri" / VOLUME

    def file(self, hemi: str, name: str) -> Path:
        if name == VOLUME:
            return self.volume
        path = self.folder / ("label" if name.endswith(".label") else "surf") / f"{HEMISPHERES[hemi]}.{name}"
        if name == "pial" and not (path.exists() and path.stat().st_size > 1024):
            # Since version 7 it is a link, which copies lose or turn into a line of text.
            originals = (path.with_name(f"{path.name}.{image}") for image in ("T2", "FLAIR", "T1"))
            return next(filter(Path.exists, originals), path)
        return path

    def has(self, name: str) -> bool:
        return all(self.file(hemi, name).exists() for hemi in HEMISPHERES)

    def files(self, names: Sequence[str]) -> list[Path]:
        return list(dict.fromkeys(self.file(hemi, name) for name in names for hemi in HEMISPHERES))

    @property
    def locks(self) -> list[Path]:
        candidates = (self.folder / f"scripts/IsRunning.{sides}" for sides in ("lh+rh", "lh", "rh"))
        return [lock for lock in candidates if os.path.lexists(lock)]

    def fault(self, required: Sequence[str] = REQUIRED) -> str | None:
        """Why it cannot be used, as far as that shows without opening a file. Markers of success prove nothing."""
        if locks := self.locks:
            return (
                f"{locks[0]} says that recon-all is still running, or was killed. Wait for it; or delete that file "
                "and run recon-all again, without -i."
            )
        try:
            lacking = [path for path in self.files(required) if not _has_content(path)]
        except OSError as error:
            return f"{error.filename} cannot be read ({error.strerror}). Check its permissions."
        if not lacking:
            return None
        others = f"{len(lacking)} files are lacking. " if lacking[1:] else ""
        if _is_unfetched(lacking[0]):
            return others + absence(lacking[0])
        return f"{others}{absence(lacking[0])} Finish this reconstruction with recon-all, or copy it again."

    @property
    def version(self) -> str | None:
        """Of the FreeSurfer that began it, such as ``7.4.1``."""
        found = re.search(r"(?<![\d.])\d+\.\d+\.\d+", self._text("scripts/build-stamp.txt"))
        return found[0] if found else None

    @property
    def surface_holes(self) -> int | None:
        """Topological defects of both hemispheres before their repair."""
        found = re.search(r"Measure SurfaceHoles,.*?, *(\d+), *unitless", self._text("stats/aseg.stats"))
        return int(found[1]) if found else None

    def _text(self, name: str) -> str:
        with suppress(OSError), (self.folder / name).open(errors="replace") as file:
            return file.read(2**16)
        return ""


def absence(path: Path) -> str:
    """What to say about a file that is not there."""
    if _is_unfetched(path):
        return f"{path} has not been fetched. Run: datalad get {path.parent.parent}"
    if path.is_symlink() and not path.exists():
        return f"{path} is a link to {path.readlink()}, which is missing."
    return f"{path} is {'empty' if path.is_file() else 'missing'}."


def _is_unfetched(path: Path) -> bool:
    return not path.exists() and "/annex/objects/" in os.path.realpath(path)


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def own_subjects_dir(sources: Sources) -> Path:
    """The only subjects folder that is ever written to."""
    return sources.output_dir / "sourcedata" / "freesurfer"


def subjects_dirs(sources: Sources) -> list[Path]:
    """The existing folders in which reconstructions and templates are looked for, in order."""
    if given := sources.fs_subjects_dir:
        places = [given, given / "sourcedata" / "freesurfer"]
    else:
        places = [place for pattern in USUAL_PLACES for place in sorted(sources.bids_dir.glob(pattern))]
    return [place for place in dict.fromkeys([*places, own_subjects_dir(sources)]) if place.is_dir()]


class Reconstructions:
    """Finds the reconstruction of each scan in the ``subjects_dirs``."""

    def __init__(self, sources: Sources) -> None:
        self.bids_dir, self.places = sources.bids_dir, subjects_dirs(sources)
        self._bases = {
            place / name.rpartition(".long.")[2]
            for place in self.places
            for name in (entry.name for entry in os.scandir(place))
            if ".long." in name
        }

    def find(self, scan: Scan) -> Reconstruction | None:
        """The first that is usable, or else the first. Longitudinal folders and their base are never taken."""
        found = [Reconstruction(each) for each in self._candidates(scan) if each.is_dir() and not self._is_base(each)]
        return min(found, key=lambda each: bool(found[1:] and each.fault()), default=None)

    def explain_absence(self, scan: Scan) -> str:
        for folder in filter(Path.is_dir, (place / scan.participant_id for place in self.places)):
            if self._is_base(folder):
                return f"{folder} is a longitudinal base, and there is no cross-sectional {scan.name} beside it."
            if (folder / "surf").is_dir():
                return (
                    f"{folder} could come from any of this person's sessions. If it was made from this one alone, "
                    f"link or rename it to {scan.name}."
                )
        where = f"in {' or '.join(map(str, self.places))}" if self.places else "in the usual places"
        return f"There is no reconstruction under that name {where}; --fs-subjects-dir names another folder."

    def _candidates(self, scan: Scan) -> Iterator[Path]:
        clinica = Path(scan.participant_id, scan.session_id, "t1/freesurfer_cross_sectional", scan.name)
        for place in self.places:
            yield place / scan.name
            yield from (place / "subjects" / clinica, place / clinica) if scan.session else ()
        personal = [place / scan.participant_id for place in self.places] if scan.session else []
        personal = [folder for folder in personal if (folder / "surf").is_dir()]
        if personal and sum(bool(visit.images) for visit in list_scans(self.bids_dir, [scan.subject])) == 1:
            yield from personal

    def _is_base(self, folder: Path) -> bool:
        return folder in self._bases or os.path.lexists(folder / "base-tps")
