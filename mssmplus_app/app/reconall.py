"""FreeSurfer's recon-all, for scans that have no reconstruction. It takes hours, so it resumes in place."""

import math
import os
import re
import shlex
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from mssmplus_app.app.settings import Settings
from mssmplus_app.io.bids import other_image, unsuitability
from mssmplus_app.io.derivatives import read_record
from mssmplus_app.io.files import write_json
from mssmplus_app.io.formats import reading
from mssmplus_app.io.freesurfer import (
    Reconstruction,
    absence,
    has_content,
    is_mac_link,
    own_subjects_dir,
    stamped_version,
)
from mssmplus_app.io.origin import content_mark
from mssmplus_app.io.scans import Scan
from mssmplus_app.messages import Exit, InputError
from mssmplus_app.threads import given_threads
from mssmplus_app.work.jobs import Digests
from mssmplus_app.work.resources import Cost
from mssmplus_app.work.workspace import DISK_FULL, Step

FINISHED = 3  # stages
MAX_FIELD_OF_VIEW_MM = 256
DISK_GB = 0.35
COREGISTERED = {"T2w": "T2", "FLAIR": "FLAIR"}  # BIDS' name and FreeSurfer's
LINKED_TEMPLATES = ("fsaverage", "lh.EC_average", "rh.EC_average")
# Our end of the pipe closes however this process ends; the shell then kills recon-all and all that it has started.
END_WITH_PIPE = "exec 3<&0 </dev/null; (read _ <&3; kill -s KILL 0) & "


class Call(NamedTuple):
    """One call of recon-all, after which so many stages are ``reached``. Its needs are usual ones, not measured."""

    directive: str
    reached: int
    hours: float
    memory_gb: float
    threads: int | None = None


def calls_of(version: str | None) -> tuple[Call, ...]:
    """How this version of FreeSurfer is run."""
    # With several threads the repair of a surface's topology differs from run to run. Later versions see to that.
    major, minor = _numbers(version)
    if (major, minor) == (8, 0):  # its -autorecon1 stops at a file that only -autorecon2 makes
        return (Call("all", 3, 4, 24, threads=1),)
    if major >= 8:  # neural networks take the place of the slowest steps, and need the memory
        return Call("autorecon1", 1, 1, 24), Call("autorecon2", 2, 1.5, 24), Call("autorecon3", 3, 1.5, 24)
    slower = 1.5 if major < 7 else 1
    second = Call("autorecon2", 2, 4.5 * slower, 4, threads=1)
    return Call("autorecon1", 1, 0.5 * slower, 4), second, Call("autorecon3", 3, 2 * slower, 4)


def _numbers(version: str | None) -> list[int]:
    """Major and minor. An unknown version is taken for 7."""
    return [int(part) for part in f"{version or 7}.0".split(".")[:2]]


@dataclass(frozen=True)
class ReconAll:
    """One scan's reconstruction. A record beside the subject folder marks it as ours, and says how far it has come."""

    scan: Scan
    subjects_dir: Path
    licence: Path | None
    version: str | None
    digests: Digests
    runs: tuple[Path, ...] = ()  # those of the scan's images that recon-all is given

    @classmethod
    def of(cls, scan: Scan, settings: Settings, digests: Digests) -> "ReconAll":
        home = Path(os.environ["FREESURFER_HOME"]) if os.environ.get("FREESURFER_HOME") else None
        usual = [home / name for name in ("license.txt", ".license")] if home else []
        places = [settings.fs_license_file or Path(os.environ.get("FS_LICENSE", "")), *usual]
        licence = next((place.absolute() for place in places if place.is_file()), None)
        version = stamped_version(home / "build-stamp.txt") if home else None
        return cls(scan, own_subjects_dir(settings), licence, version, digests)

    @property
    def name(self) -> str:
        return self.scan.name

    @property
    def reconstruction(self) -> Reconstruction:
        return Reconstruction(self.subjects_dir / self.name)

    @property
    def record_path(self) -> Path:
        return self.subjects_dir / f".{self.name}.json"

    @property
    def lock(self) -> FileLock:
        self.subjects_dir.mkdir(parents=True, exist_ok=True)
        return FileLock(self.subjects_dir / f".{self.name}.lock")

    @property
    def cost(self) -> Cost:
        calls = [call for call in calls_of(self.version) if call.reached > self.finished()]
        return Cost(3600 * sum(call.hours for call in calls), calls_of(self.version)[0].memory_gb, DISK_GB)

    def steps(self) -> list[Step]:
        return [
            Step(Stage(self.name, self, call), "recon-all", call.memory_gb, 3600 * call.hours, call.threads)
            for call in calls_of(self.version)
        ]

    def finished(self) -> int:
        """The stages that are done. All are in a folder that someone else made or finished: it is never touched."""
        recon, record = self.reconstruction, read_record(self.record_path)
        if not (recon.folder.exists() and record):
            return FINISHED * recon.folder.exists()
        if self._images_differ(record):
            return 0
        if record["Finished"] == FINISHED or not ((recon.folder / "scripts/recon-all.error").exists() or recon.fault()):
            return FINISHED
        return record["Finished"] if record.get("Version", self.version) == self.version else 0

    def checked(self) -> tuple["ReconAll", list[str]]:
        """With its ``runs`` chosen, and a line for each one left out. Raises ``InputError`` if it could not start."""
        self.require_program("recon-all")
        for path in (self.reconstruction.folder, *self.scan.images):
            if sign := re.search(r"[^\w/.,:%+=-]|-version|-help", str(path)):
                raise InputError(f"recon-all misreads a path with {sign[0]!r} in it, such as {path}. Use another path.")
        if ".nii" in str(self.subjects_dir) and _numbers(self.version)[0] >= 8:
            raise InputError(f"FreeSurfer 8 misreads a folder with '.nii' in its path, such as {self.subjects_dir}.")
        if kind := unsuitability(self.scan.images[0]):
            raise InputError(f"recon-all needs a whole T1w image, but {self.scan.images[0].name} is {kind}.")
        runs, remarks = _matching_runs(self.scan.images)
        return replace(self, runs=runs), remarks

    def require_program(self, program: str) -> None:
        if not shutil.which(program):
            raise InputError(
                f"{program} cannot be run, because it is not on the PATH. Use the MSSM+ image that holds FreeSurfer, "
                "or install FreeSurfer 7.4.1 (https://surfer.nmr.mgh.harvard.edu) and source its SetUpFreeSurfer.sh."
            )
        if not self.licence:
            raise InputError(
                f"{program} cannot be run without a FreeSurfer licence. Get one, free, from "
                "https://surfer.nmr.mgh.harvard.edu/registration.html and name it with --fs-license-file."
            )

    def run_to(self, stages: int) -> None:
        with self.lock, self.digests:
            finished = self.finished()
            for call in (call for call in calls_of(self.version) if finished < call.reached <= stages):
                self._clear_away(finished)
                self._mend_links()
                self._record(finished)
                self.execute(self._command(call, is_first=not finished), f"recon-all -{call.directive}")
                if call.reached == FINISHED and (fault := self.reconstruction.fault()):
                    raise InputError(f"recon-all reported success, but {fault}")
                self._record(finished := call.reached)

    def execute(self, command: str, title: str) -> None:
        """Run one of FreeSurfer's programs, with its output added to the scan's log."""
        log_path = self.subjects_dir / f"{self.name}.log"
        environment = os.environ | {"SUBJECTS_DIR": str(self.subjects_dir), "FS_LICENSE": str(self.licence)}
        with log_path.open("ab") as log:
            start, streams = log.tell(), dict[str, Any](stdin=subprocess.PIPE, stdout=log, stderr=log)
            with subprocess.Popen(
                END_WITH_PIPE + command,
                shell=True,
                cwd=self.subjects_dir,
                env=environment,
                start_new_session=True,
                **streams,
            ) as process:
                status = process.wait()
        if status:
            lines = log_path.read_bytes()[start:].decode(errors="replace").strip().splitlines()[-30:]
            last = next((line for line in lines if "ERROR" in line), "".join(lines[-1:]))[:300]
            is_full = any(words in line for line in lines for words in DISK_FULL)
            raise InputError(
                f"{title} failed with status {status}: {last} See {log_path}. The same command resumes at that step.",
                Exit.CANNOT_WRITE if is_full or shutil.disk_usage(log_path).free < 2**20 else Exit.BAD_DATA,
            )

    def _clear_away(self, finished: int) -> None:
        """Undo what an interrupted stage did. Files are only moved, since some may be the user's corrections."""
        folder, record = self.reconstruction.folder, read_record(self.record_path)
        if not folder.exists():
            return
        role = "superseded" if record["Finished"] and not finished else "interrupted"
        aside = next(path for number in count(1) if not (path := Path(f"{folder}.{role}{number}")).exists())
        if not finished:  # recon-all imports images only into a folder that does not exist
            folder.rename(aside)
            return
        # recon-all skips steps whose files look up to date, as a half-written one does. Its stale lock goes last.
        for name in sorted(set(self._files()) - set(record["Files"]), key=lambda name: name.startswith("scripts/")):
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).rename(aside / name)

    def _mend_links(self) -> None:
        """recon-all links its templates here, and stops at a link that a move or a copy has broken."""
        for link in (self.subjects_dir / name for name in LINKED_TEMPLATES):
            if (link.is_symlink() and not link.exists()) or is_mac_link(link):
                link.unlink(missing_ok=True)
                if (target := Path(os.environ.get("FREESURFER_HOME", "/"), "subjects", link.name)).exists():
                    with suppress(FileExistsError):  # another scan's job was quicker
                        link.symlink_to(target)

    def _command(self, call: Call, is_first: bool) -> str:
        from nipype.interfaces import freesurfer

        class WholeStage(freesurfer.ReconAll):
            def _is_resuming(self) -> bool:  # nipype would skip each step whose files exist, whole or not
                return False

        threads = call.threads or given_threads()
        interface = WholeStage(
            subject_id=self.name, subjects_dir=self.subjects_dir, directive=call.directive, openmp=threads
        )
        if is_first:
            interface.inputs.T1_files = list(self.runs)
            shape, voxel_mm = _geometry(self.runs[0])
            if max(size * step for size, step in zip(shape, voxel_mm, strict=False)) > MAX_FIELD_OF_VIEW_MM:
                interface.inputs.flags = ["-cw256"]
        return interface.cmdline

    def _record(self, finished: int) -> None:
        images = [self.digests.of(image) for image in self.scan.images]
        record = {"Digests": images, "Version": self.version, "Finished": finished, "Files": self._files()}
        write_json(self.record_path, record)

    def _files(self) -> list[str]:
        folder = self.reconstruction.folder
        return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())

    def _images_differ(self, record: dict[str, Any]) -> bool:
        """Images that were dropped since, as DataLad users do to save space, have not changed."""
        key, digest_of = ("Digests", self.digests.of) if "Digests" in record else ("Images", content_mark)  # or 0.2.0's
        now = [has_content(image) and digest_of(image) for image in self.scan.images]
        return bool(now) and all(now) and now != record[key]


@dataclass(frozen=True)
class Stage:
    """A ``Task``: one call of recon-all."""

    name: str
    recon_all: ReconAll
    call: Call

    def is_done(self) -> bool:
        return self.recon_all.finished() >= self.call.reached

    def run(self) -> None:
        self.recon_all.run_to(self.call.reached)


@dataclass(frozen=True)
class Coregistration:
    """A ``Task``: a T2w or FLAIR image brought onto the T1w's grid, as ``recon-all -T2pial`` does before it moves the
    pial surface. Stopping there keeps thickness comparable with that of people who have no such image."""

    name: str
    recon_all: ReconAll
    image: Path
    kind: str  # T2 or FLAIR

    @classmethod
    def wanted(cls, recon_all: ReconAll, settings: Settings) -> Iterator["Coregistration"]:
        """Those that are asked for, and those that were made before and have to follow their image."""
        for suffix, kind in COREGISTERED.items():
            is_wanted = suffix in settings.coregister or _note_of(recon_all, kind).exists()
            if is_wanted and (image := other_image(settings.bids_dir, recon_all.scan, suffix)):
                yield cls(recon_all.name, recon_all, image, kind)

    @property
    def step(self) -> Step:
        return Step(self, "bbregister", memory_gb=2, seconds=900)

    @property
    def result(self) -> Path:
        return self.recon_all.reconstruction.file("L", f"{self.kind}.prenorm.mgz")

    def require_means(self) -> None:
        self.recon_all.require_program("bbregister")
        _matching_runs((self.image,))

    def is_done(self) -> bool:
        """Also true of a file that the user made, and of one whose image was dropped since."""
        note = read_record(_note_of(self.recon_all, self.kind))
        with self.recon_all.digests as digests:
            if not (result := digests.of(self.result)):
                return False
            return note.get("Result") != result or digests.of(self.image) in (None, note["Image"])

    def run(self) -> None:
        mri, digests = self.result.parent, self.recon_all.digests
        transform, draft = mri / f"transforms/{self.kind}.coregistered.lta", mri / f"{self.kind}.draft.mgz"
        commands = (  # FreeSurfer's --T2 means that gray matter is brighter than white, as it is in FLAIR too
            ["bbregister", "--s", self.name, "--mov", self.image, "--lta", transform, "--init-coreg", "--T2"],
            ["mri_convert", "-odt", "float", "-at", transform, "-rl", mri / "orig.mgz", self.image, draft],
        )
        with self.recon_all.lock, digests:
            if self.is_done():
                return
            self.result.unlink(missing_ok=True)
            image = digests.of(self.image)
            for words in commands:
                self.recon_all.execute(shlex.join(map(str, words)), str(words[0]))
            write_json(_note_of(self.recon_all, self.kind), {"Image": image, "Result": digests.of(draft)})
            draft.rename(self.result)


def _note_of(recon_all: ReconAll, kind: str) -> Path:
    return recon_all.subjects_dir / f".{recon_all.name}.{kind}.json"


def _matching_runs(images: tuple[Path, ...]) -> tuple[tuple[Path, ...], list[str]]:
    """The largest set of 3D images with one grid, since recon-all can join no others; and why the rest is left out."""
    for image in images:
        if not has_content(image):
            raise InputError(f"FreeSurfer needs the image, but {absence(image)}")
    grids, by_grid = {image: _geometry(image) for image in images}, defaultdict(list)
    for image, (shape, voxel_mm) in grids.items():
        if len(shape) == 3:
            by_grid[shape, voxel_mm].append(image)
    sizes = {image: " x ".join(map(str, shape)) for image, (shape, _) in grids.items()}
    if not by_grid:
        raise InputError(f"FreeSurfer needs one 3D image, but {images[0]} has {sizes[images[0]]} voxels. Split it.")
    _, runs = max(by_grid.items(), key=lambda item: (len(item[1]), math.prod(item[0][0])))
    sizes = {image: f"{sizes[image]} voxels of {' x '.join(map(str, grids[image][1]))} mm" for image in images}
    return tuple(runs), [
        f"{image.name} is left out of recon-all: it has {sizes[image]}, and {runs[0].name} has {sizes[runs[0]]}."
        for image in images
        if image not in runs
    ]


def _geometry(path: Path) -> tuple[tuple[int, ...], tuple[float, ...]]:
    """An image's shape, without a fourth axis of one frame, and its voxel size in millimetres."""
    import nibabel as nib

    with reading(path):
        header: Any = nib.load(path).header
        shape = header.get_data_shape()
        frames = [size for size in shape[3:] if size > 1]
        return (*shape[:3], *frames), tuple(round(float(step), 3) for step in header.get_zooms()[:3])
