"""Resumable work: one notion of "already done", with its lock and its atomic write."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from filelock import FileLock

from mssmplus_app import __version__
from mssmplus_app.io.derivatives import read_record
from mssmplus_app.io.files import write_json

RECEIPT = ".done.json"


def fingerprint(*parts: Any) -> str:
    """A digest of settings, arrays and files. A file counts by its real path, size and modification time."""
    return hashlib.sha256(json.dumps([__version__, parts], sort_keys=True, default=_describe).encode()).hexdigest()[:24]


def _describe(part: Any) -> Any:
    if isinstance(part, Path):
        try:
            status = part.stat()
        except OSError:
            return [str(part), None]
        return [os.path.realpath(part), status.st_size, status.st_mtime_ns]
    if isinstance(part, np.ndarray) and part.dtype.kind in "biuf":
        return [part.shape, part.dtype.str, hashlib.sha256(part.tobytes()).hexdigest()]
    return asdict(part) if is_dataclass(part) and not isinstance(part, type) else part.tolist()


def is_finished(folder: Path, digest: str, receipt: str = RECEIPT) -> bool:
    """Whether the folder holds, whole, the files of the job with that fingerprint."""
    record = read_record(folder / receipt)
    try:
        return record["fingerprint"] == digest and all(
            (folder / name).stat().st_size == size for name, size in record["sizes"].items()
        )
    except (OSError, KeyError):
        return False


class Task(Protocol):
    """What can be dispatched: a ``Job``, or picklable work that has to resume in place."""

    @property
    def name(self) -> str: ...

    def is_done(self) -> bool: ...

    def run(self) -> None: ...


@dataclass(frozen=True)
class Job:
    """Work whose files appear in ``folder`` together or not at all.

    ``write`` fills the draft folder that it is given, and must be picklable. Jobs with different ``receipt`` names
    may share a folder: each replaces only its own files.
    """

    name: str
    folder: Path
    fingerprint: str
    write: Callable[[Path], None]
    receipt: str = RECEIPT

    def is_done(self) -> bool:
        return is_finished(self.folder, self.fingerprint, self.receipt)

    def read_receipt(self) -> dict[str, Any]:
        """What the last finished run left: its ``fingerprint`` and its files' ``sizes``; empty if there was none."""
        return read_record(self.folder / self.receipt)

    def run(self) -> None:
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        draft, former = self._sibling("draft"), self._sibling("former")
        with FileLock(self._sibling("lock")):
            if former.exists() and not self.folder.exists():  # a run was killed between the two renames below
                former.rename(self.folder)
            _remove(draft, former)
            if self.is_done():
                return
            try:
                draft.mkdir()
                self.write(draft)
                write_json(draft / self.receipt, {"fingerprint": self.fingerprint, "sizes": _file_sizes(draft)})
                if self.folder.exists():
                    self._copy_files_of_others(draft)
                    self.folder.rename(former)
                draft.rename(self.folder)
                _remove(former)
            finally:
                _remove(draft)

    def _sibling(self, role: str) -> Path:
        return self.folder.with_name(f".{self.folder.name}.{role}")

    def _copy_files_of_others(self, draft: Path) -> None:
        for name in _file_sizes(self.folder).keys() - _file_sizes(draft) - self.read_receipt().get("sizes", {}).keys():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(self.folder / name, draft / name)


def _file_sizes(folder: Path) -> dict[str, int]:
    return {str(path.relative_to(folder)): path.stat().st_size for path in sorted(folder.rglob("*")) if path.is_file()}


def _remove(*folders: Path) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
