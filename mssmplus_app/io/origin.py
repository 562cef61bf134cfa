"""Whose results lie under a label, so that a second person with that label never replaces them."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from xxhash import xxh3_128

from mssmplus_app.io.derivatives import read_record
from mssmplus_app.io.files import write_json
from mssmplus_app.io.freesurfer import Reconstruction
from mssmplus_app.io.scans import Scan
from mssmplus_app.messages import InputError

RECORD = ".origin.json"
SAMPLE_BYTES = 2**15


def file_digest(path: Path) -> str | None:
    """Of the whole content; None if that cannot be read. XXH3 keeps up with the disk, which SHA-256 does not."""
    try:
        with path.open("rb", buffering=0) as file:
            return hashlib.file_digest(file, xxh3_128).hexdigest()
    except OSError:
        return None


def content_mark(path: Path) -> str | None:
    """A digest of the middle of a file, which tells images apart at a glance; None if it has no content."""
    try:
        with path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - SAMPLE_BYTES, 0) // 2)
            sample = file.read(SAMPLE_BYTES)
    except OSError:
        return None
    if sample and not sample.strip(sample[:1]):  # the blank background of an uncompressed image
        return file_digest(path)
    return hashlib.sha256(sample).hexdigest()[:16] if sample else None


def image_digests(output_dir: Path, scan: Scan) -> list[str]:
    """Marks of the T1w images that the scan had when it was measured. Two scans that share one share an image."""
    return read_record(output_dir / scan.participant_id / RECORD).get(scan.name, {}).get("Images", [])


def person_lock(output_dir: Path, scan: Scan) -> FileLock:
    """Guards what a person's sessions share."""
    (output_dir / scan.participant_id).mkdir(parents=True, exist_ok=True)
    return FileLock(output_dir / scan.participant_id / ".lock")


@dataclass(frozen=True)
class Origin:
    """A source dataset. Its path says nothing: containers mount all datasets at one path, or one at many."""

    name: str
    folder_id: int  # the inode, which a mount or a move keeps

    @classmethod
    def of(cls, bids_dir: Path) -> "Origin":
        return cls(str(read_record(bids_dir / "dataset_description.json").get("Name") or ""), bids_dir.stat().st_ino)

    def check(self, output_dir: Path, scan: Scan, reconstruction: Reconstruction | None) -> dict[str, Any]:
        """Raise ``InputError`` if the label is someone else's; else return the person's record with this scan in it."""
        folder = output_dir / scan.participant_id
        claims, new = read_record(folder / RECORD), self._entry(scan, reconstruction)
        if old := claims.get(scan.name):
            same = _same_scan(old, new)
            new["Images"] = new["Images"] or old["Images"]  # images that were dropped to save space
        else:  # a further session, which replaces nothing
            old = next(iter(claims.values()), new)
            same = old["Dataset"] == new["Dataset"] and bool(new["Dataset"] or old["Folder"] == new["Folder"])
        if not same:
            raise InputError(
                f"{folder} holds the results of another {scan.participant_id}, from the dataset {old['Dataset']!r}. "
                "Two people cannot share a label: give one a new label, or use another output folder. If they are "
                "one person, delete that folder."
            )
        return dict(sorted({**claims, scan.name: new}.items()))

    def claim(self, output_dir: Path, scan: Scan, reconstruction: Reconstruction | None) -> None:
        """``check``, and record that the label is this person's."""
        path = output_dir / scan.participant_id / RECORD
        if self.check(output_dir, scan, reconstruction) != read_record(path):
            with person_lock(output_dir, scan):
                write_json(path, self.check(output_dir, scan, reconstruction))

    def _entry(self, scan: Scan, reconstruction: Reconstruction | None) -> dict[str, Any]:
        files = {"Images": scan.images, "Reconstruction": [reconstruction.volume] if reconstruction else []}
        marks = {kind: sorted(filter(None, map(content_mark, paths))) for kind, paths in files.items()}
        return {"Dataset": self.name, "Folder": self.folder_id, **marks}


def _same_scan(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Within one dataset, any one likeness is enough. Across datasets, all that can be compared must agree."""
    alike = [bool(set(old[kind]) & set(new[kind])) for kind in ("Images", "Reconstruction") if old[kind] and new[kind]]
    if old["Dataset"] == new["Dataset"]:
        return old["Folder"] == new["Folder"] or any(alike)
    return bool(alike) and all(alike)
