"""One scan's steps after its reconstruction: its feature files, its page, and the end of results that are stale."""

import os
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mssmplus_app.app.settings import Settings
from mssmplus_app.features import FAMILIES, SPACES
from mssmplus_app.io import formats
from mssmplus_app.io.derivatives import feature_name, read_record, sidecar, sidecar_of
from mssmplus_app.io.files import write_json, write_text
from mssmplus_app.io.freesurfer import HEMISPHERES, READ, Reconstruction, has_content
from mssmplus_app.io.origin import person_lock
from mssmplus_app.io.scans import Scan
from mssmplus_app.io.template import Template
from mssmplus_app.measure.reconstruction import measure_reconstruction
from mssmplus_app.reports.participant import section_name, write_report, write_section
from mssmplus_app.work.environment import without_compiler
from mssmplus_app.work.jobs import Digests, Job, files_of, fingerprint, outdated, stamp, withdraw
from mssmplus_app.work.resources import GB, Cost

USUAL_SURFACE_BYTES = 5e6  # about 140,000 vertices
PREDICTION_RECEIPT = ".done-prediction.json"
Inputs = dict[str, str | None]


def input_digests(scan: Scan, reconstruction: Reconstruction | None, digests: Digests) -> Inputs:
    """What a scan's results rest on, with None for a file that is gone.

    Files that are only out of reach are left out: images that were dropped, a link that was not fetched, or a whole
    reconstruction that this run cannot see.
    """
    inputs: Inputs = {}
    images = [digest for image in scan.images if (digest := digests.of(image)) and has_content(image)]
    if images and len(images) == len(scan.images):
        inputs["T1w"] = " ".join(images)
    if reconstruction:
        files = {reconstruction.file(hemi, name): f"{hemi} {name}" for name in READ for hemi in HEMISPHERES}
        for path, name in files.items():
            if (digest := digests.of(path)) or not os.path.lexists(path):
                inputs[name] = digest
    return inputs


def withdraw_outdated(folder: Path, inputs: Inputs, archive: Path | None = None) -> bool:
    """Delete the results in ``folder`` that were made from other inputs, and say whether there were any.

    Where the inputs may be lost for good, an ``archive`` keeps a copy that nothing mistakes for a result.
    """
    receipts = outdated(folder, inputs)
    if receipts and archive:
        archive.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(archive, "w", strict_timestamps=False) as copy:
            for path in filter(Path.exists, (path for receipt in receipts for path in files_of(receipt))):
                copy.write(path, path.name)
    # A score whose receipt does not say what it was made from cannot be trusted beside new features.
    score = folder / PREDICTION_RECEIPT
    for receipt in [score] * (score.exists() and not read_record(score).get("made_from")) + receipts:
        withdraw(receipt)
    return bool(receipts)


@dataclass(frozen=True)
class Measurement:
    """A ``Task``: all that decides a scan's files under ``root``. ``provenance`` goes into every sidecar."""

    name: str
    scan: Scan
    root: Path
    reconstruction: Reconstruction
    template: Template
    sampling: str
    compute_lgi: bool
    provenance: Mapping[str, Any]
    digests: Digests

    @property
    def folder(self) -> Path:
        return self.scan.anat_dir(self.root)

    def is_done(self) -> bool:
        if not (self.folder / _receipt(self.template.space)).exists():  # spares reading the inputs of new scans
            return False
        with self.digests:
            job, inputs = self._job()
            return job.is_done() and not outdated(self.folder, inputs)

    def run(self) -> None:
        with self.digests, without_compiler():
            job, inputs = self._job()
            withdraw_outdated(self.folder, inputs)
            job.run()

    @property
    def cost(self) -> Cost:
        recon = self.reconstruction
        white = recon.file("L", "white")
        size = min(white.stat().st_size / USUAL_SURFACE_BYTES, 15) if white.is_file() else 1
        images = sum(each.measure == "contrast" and recon.has(each.files[0]) for each in FAMILIES.values()) or 1
        values = 2 * SPACES[self.template.space] * (images * len(FAMILIES["gwc"].maps) + 5)
        seconds, memory_gb = 0.1 + 0.3 * size * images, 0.35 + 0.15 * size * images
        if self.compute_lgi:
            seconds, memory_gb = seconds + 12 * size, memory_gb + 0.3 * max(size, 1)
        return Cost(seconds, memory_gb, (values * 4 * 4 / 3 + 2e6) / GB)  # float32 in base64, and the report

    def _job(self) -> tuple[Job, Inputs]:
        """The job, and the inputs of whatever else is in the folder. A score's include the features."""
        recon, space = self.reconstruction, self.template.space
        inputs = input_digests(self.scan, recon, self.digests)
        present = {name: digest for name, digest in inputs.items() if digest}
        measured = {name: digest for name, digest in present.items() if name != "T1w"}  # which may be dropped later
        facts = recon.folder.name, recon.version, recon.software, recon.base and recon.surface_holes
        digest = fingerprint(measured, facts, self.template.record, self.sampling, self.compute_lgi, self.provenance)
        job = Job(self.name, self.folder, digest, self._write, _receipt(space), self.digests, present)
        return job, inputs | {space: digest}

    def _write(self, folder: Path) -> None:
        recon, space = self.reconstruction, self.template.space
        result = measure_reconstruction(
            recon.folder, self.template, sampling=self.sampling, compute_lgi=self.compute_lgi
        )
        record = {**self.provenance, **result.facts}
        for family, sides in result.maps.items():
            for hemi, values in sides.items():
                path = folder / feature_name(self.scan, hemi, space, family)
                formats.write_maps(path, hemi, dict(zip(FAMILIES[family].maps, values.T, strict=True)))
                write_json(sidecar_of(path), sidecar(**result.describe(family, hemi), **record))
        pictured = result.image, result.natives, self.template, result.maps
        write_section(folder / section_name(space), self.scan, record, *pictured)


def _receipt(space: str) -> str:
    return f".done-{space}.json"  # a scan may be kept in several spaces


def has_computed_lgi(scan: Scan, root: Path, space: str) -> bool:
    """Whether an earlier run had ``--compute-lgi`` for this scan."""
    paths = (scan.anat_dir(root) / feature_name(scan, hemi, space, "lgi") for hemi in HEMISPHERES)
    return any(read_record(sidecar_of(path)).get("Settings", {}).get("Method") == "MSSM+" for path in paths)


def prediction_job(scan: Scan, settings: Settings, space: str, digest: str, write: Callable[[Path], None]) -> Job:
    """The job that writes a measured scan's score. ``digest`` stands for all that it rests on but the features."""
    folder = scan.anat_dir(settings.output_dir)
    features = read_record(folder / _receipt(space))
    made_from = {**features.get("made_from", {}), space: features.get("fingerprint", "")}
    digest, digests = fingerprint(digest, made_from), settings.workspace.digests(folder)
    return Job(scan.name, folder, digest, write, PREDICTION_RECEIPT, digests, made_from)


@dataclass(frozen=True)
class Page:
    """A ``Task``: the person's page shows the sections that their scans have now, or is gone if there are none."""

    name: str
    scan: Scan
    root: Path
    work_dir: Path

    @property
    def path(self) -> Path:
        return self.root / f"{self.scan.participant_id}.html"

    def is_done(self) -> bool:
        with suppress(OSError, ValueError):
            return self._note.read_text() == fingerprint(self._sections(), stamp(self.path))
        return False

    def run(self) -> None:
        with person_lock(self.root, self.scan):
            if not (sections := self._sections()):
                self.path.unlink(missing_ok=True)
                return
        write_report(self.root, self.scan)
        with suppress(OSError):  # the note only saves the next run from putting the page together again
            write_text(self._note, fingerprint(sections, stamp(self.path)))

    @property
    def _note(self) -> Path:
        return self.work_dir / "pages" / fingerprint(str(self.path))

    def _sections(self) -> list[Any]:
        person, name = self.root / self.scan.participant_id, section_name("*")
        return [stamp(path) for path in sorted([*person.glob(f"anat/{name}"), *person.glob(f"ses-*/anat/{name}")])]
