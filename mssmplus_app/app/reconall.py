"""FreeSurfer's recon-all, for scans that have no reconstruction. It takes hours, so it resumes in place."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock

from mssmplus_app.app.settings import Settings
from mssmplus_app.io.derivatives import read_record
from mssmplus_app.io.files import write_json
from mssmplus_app.io.formats import reading
from mssmplus_app.io.freesurfer import Reconstruction, absence, own_subjects_dir
from mssmplus_app.io.origin import content_mark
from mssmplus_app.io.scans import Scan
from mssmplus_app.messages import InputError
from mssmplus_app.threads import given_threads
from mssmplus_app.work.resources import Cost

STAGES = ("autorecon1", "autorecon2", "autorecon3")
MAX_FIELD_OF_VIEW_MM = 256
RECON_ALL_COST = Cost(7 * 3600, 4.0, 0.35)  # usual figures for version 7; not measured here
# Our end of the pipe closes however this process ends; the shell then kills recon-all and all that it has started.
END_WITH_PIPE = "exec 3<&0 </dev/null; (read _ <&3; kill -s KILL 0) & "


@dataclass(frozen=True)
class ReconAll:
    """A ``Task``. A record beside the subject folder marks it as ours, and says how far it has come."""

    scan: Scan
    subjects_dir: Path
    licence: Path | None

    @classmethod
    def of(cls, scan: Scan, settings: Settings) -> "ReconAll":
        home = os.environ.get("FREESURFER_HOME")
        usual = [Path(home, name) for name in ("license.txt", ".license")] if home else []
        places = [settings.fs_license_file or Path(os.environ.get("FS_LICENSE", "")), *usual]
        return cls(scan, own_subjects_dir(settings), next((p.absolute() for p in places if p.is_file()), None))

    @property
    def name(self) -> str:
        return self.scan.name

    @property
    def reconstruction(self) -> Reconstruction:
        return Reconstruction(self.subjects_dir / self.name)

    @property
    def record_path(self) -> Path:
        return self.subjects_dir / f".{self.name}.json"

    def is_done(self) -> bool:
        """Also true of a folder that someone else made, or finished by hand: such a folder is never touched."""
        recon, record = self.reconstruction, read_record(self.record_path)
        if not (recon.folder.exists() and record):
            return recon.folder.exists()
        if self._images_differ(record):
            return False
        failed = (recon.folder / "scripts/recon-all.error").exists()
        return record["Finished"] == len(STAGES) or not (failed or recon.fault())

    def require_means(self) -> None:
        """Raise ``InputError`` if recon-all could not start."""
        if not shutil.which("recon-all"):
            raise InputError(
                "recon-all cannot make one, because it is not on the PATH. Use the MSSM+ image that holds FreeSurfer, "
                "or install FreeSurfer 7.4.1 (https://surfer.nmr.mgh.harvard.edu) and source its SetUpFreeSurfer.sh."
            )
        if not self.licence:
            raise InputError(
                "recon-all cannot make one without a FreeSurfer licence. Get one, free, from "
                "https://surfer.nmr.mgh.harvard.edu/registration.html and name it with --fs-license-file."
            )
        for path in (self.subjects_dir, *self.scan.images):
            if re.search(r"[^\w/.,:@%+=-]", str(path)):
                raise InputError(f"recon-all cannot work with spaces or special signs in {path}. Use another path.")
        for image in self.scan.images:
            if not content_mark(image):
                raise InputError(f"recon-all needs the T1w image, but {absence(image)}")

    def run(self) -> None:
        self.subjects_dir.mkdir(parents=True, exist_ok=True)
        with FileLock(self.subjects_dir / f".{self.name}.lock"):
            if self.is_done():
                return
            flags = ["-cw256"] if max(map(_field_of_view_mm, self.scan.images)) > MAX_FIELD_OF_VIEW_MM else []
            for stage in range(self._recover(), len(STAGES)):
                self._record(finished=stage)
                self._run_stage(stage, flags if stage == 0 else [])
            if fault := self.reconstruction.fault():
                raise InputError(f"recon-all reported success, but {fault}")
            self._record(finished=len(STAGES))

    def _recover(self) -> int:
        """Undo what an interrupted stage did, and return the stage to go on with."""
        folder, record = self.reconstruction.folder, read_record(self.record_path)
        if not folder.exists():
            return 0
        if self._images_differ(record):  # hours of work, and perhaps edits, so it is kept
            folder.rename(next(path for n in count(1) if not (path := Path(f"{folder}.superseded{n}")).exists()))
            return 0
        if record["Finished"] == 0:  # recon-all imports images only into a folder that does not exist
            shutil.rmtree(folder)
            return 0
        # recon-all skips steps whose files look up to date, as a half-written one does. Its stale lock goes last.
        for name in sorted(set(self._files()) - set(record["Files"]), key=lambda name: name.startswith("scripts/")):
            (folder / name).unlink()
        return record["Finished"]

    def _run_stage(self, stage: int, flags: list[str]) -> None:
        log_path = self.subjects_dir / f"{self.name}.log"
        environment = os.environ | {"SUBJECTS_DIR": str(self.subjects_dir), "FS_LICENSE": str(self.licence)}
        with (
            log_path.open("ab" if stage else "wb") as log,
            subprocess.Popen(
                END_WITH_PIPE + self._command(stage, flags),
                shell=True,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self.subjects_dir,
                env=environment,
                start_new_session=True,
            ) as process,
        ):
            status = process.wait()
        if status:
            lines = log_path.read_text(errors="replace").strip().splitlines()[-30:]
            last = next((line for line in lines if "ERROR" in line), "".join(lines[-1:]))[:300]
            raise InputError(
                f"recon-all -{STAGES[stage]} failed with status {status}: {last} See {log_path}. The same command "
                "resumes at that stage."
            )

    def _command(self, stage: int, flags: list[str]) -> str:
        from nipype.interfaces import freesurfer

        class WholeStage(freesurfer.ReconAll):
            def _is_resuming(self) -> bool:  # nipype would skip each step whose files exist, whole or not
                return False

        threads = given_threads()
        interface = WholeStage(
            subject_id=self.name, subjects_dir=self.subjects_dir, directive=STAGES[stage], openmp=threads
        )
        if flags:
            interface.inputs.flags = flags
        if stage == 0:
            interface.inputs.T1_files = list(self.scan.images)
        return interface.cmdline

    def _record(self, finished: int) -> None:
        images = [content_mark(image) for image in self.scan.images]
        write_json(self.record_path, {"Images": images, "Finished": finished, "Files": self._files()})

    def _files(self) -> list[str]:
        folder = self.reconstruction.folder
        return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())

    def _images_differ(self, record: dict[str, Any]) -> bool:
        """Images that were dropped since, as DataLad users do to save space, have not changed."""
        marks = [content_mark(image) for image in self.scan.images]
        return all(marks) and marks != record["Images"]


def _field_of_view_mm(path: Path) -> float:
    import nibabel as nib

    with reading(path):
        header: Any = nib.load(path).header
        return max(size * step for size, step in zip(header.get_data_shape()[:3], header.get_zooms(), strict=False))
