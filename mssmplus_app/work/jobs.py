"""Resumable work: one notion of "already done", with its lock and its atomic write.

Files count by their content, so a copied study redoes nothing and a changed one is never missed.
"""

import hashlib
import json
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, is_dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
from filelock import FileLock

from mssmplus_app import __version__
from mssmplus_app.io.derivatives import read_record
from mssmplus_app.io.files import write_text
from mssmplus_app.io.origin import file_digest

RECEIPT = ".done.json"
SECOND_NS = 10**9


def fingerprint(*parts: Any) -> str:
    """A digest of settings, arrays and the content of files. For large files, pass what ``Digests`` remembers."""
    return hashlib.sha256(json.dumps([__version__, parts], sort_keys=True, default=_describe).encode()).hexdigest()[:24]


def _describe(part: Any) -> Any:
    if isinstance(part, Path):
        return file_digest(part)
    if isinstance(part, np.ndarray) and part.dtype.kind in "biuf":
        return [part.shape, part.dtype.str, hashlib.sha256(part.tobytes()).hexdigest()]
    return asdict(part) if is_dataclass(part) and not isinstance(part, type) else part.tolist()


def stamp(path: Path) -> list[int] | None:
    """Changes whenever the file does: no program can set the last of these times. None if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class Digests:
    """Digests of a few files with distinct names. A file is read again only when its ``stamp`` has changed.

    What a ``with`` block learns is kept in ``path``, unless ``keep`` is false. Losing that file costs only time.
    """

    def __init__(self, path: Path, keep: bool = True) -> None:
        self.path, self.keep, self._is_saved = path, keep, True

    @cached_property
    def _known(self) -> dict[str, Any]:
        return read_record(self.path)

    def of(self, file: Path, *, is_draft: bool = False) -> str | None:
        """None if the file cannot be read. A draft is a file that nobody else can be writing to."""
        if not (now := stamp(file)):
            return None
        if (known := self._known.get(file.name)) and known[:-1] == now:
            return known[-1]
        is_settled = is_draft or _is_past(now[-1])
        if (digest := file_digest(file)) and is_settled:
            self._known[file.name], self._is_saved = [*now, digest], False
        return digest

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.keep and not self._is_saved:
            with suppress(OSError):
                write_text(self.path, json.dumps(self._known))
            self._is_saved = True


def _is_past(time_ns: int) -> bool:
    """A second change within one tick of the file system's clock would leave the stamp as it is."""
    tick_ns = SECOND_NS // 50 if time_ns % SECOND_NS else 2 * SECOND_NS
    return abs(time.time_ns() - time_ns) > tick_ns


def is_finished(folder: Path, digest: str, receipt: str = RECEIPT, digests: Digests | None = None) -> bool:
    """Whether the folder holds, whole, the files of the job with that fingerprint."""
    record = read_record(folder / receipt)
    try:
        if record["fingerprint"] != digest:
            return False
        if digests:
            return all(digests.of(folder / name) == written for name, written in record["digests"].items())
        return all((folder / name).stat().st_size == size for name, size in record["sizes"].items())
    except (OSError, KeyError):
        return False


class Task(Protocol):
    """What can be dispatched: a ``Job``, or other picklable work. ``run`` skips what is done already."""

    @property
    def name(self) -> str: ...

    def is_done(self) -> bool: ...

    def run(self) -> None: ...


@dataclass(frozen=True)
class Job:
    """Work whose files appear in ``folder`` together or not at all.

    ``write`` fills the draft folder that it is given, and must be picklable. Jobs with different ``receipt`` names
    may share a folder: each replaces only its own files. These are checked by size, or by content if there are
    ``digests``. ``made_from`` names the state of the inputs, by which ``outdated`` knows when the files are stale.
    """

    name: str
    folder: Path
    fingerprint: str
    write: Callable[[Path], None]
    receipt: str = RECEIPT
    digests: Digests | None = None
    made_from: Mapping[str, str] = field(default_factory=dict, hash=False)

    def is_done(self) -> bool:
        return is_finished(self.folder, self.fingerprint, self.receipt, self.digests)

    def run(self) -> None:
        with _exclusive(self.folder) as folder:
            if self.is_done():
                return
            draft, former = _sibling(folder, "draft"), _sibling(folder, "former")
            try:
                draft.mkdir()
                self.write(draft)
                self._write_receipt(draft)
                if folder.exists():
                    self._keep_files_of_others(folder, draft)
                    folder.rename(former)
                draft.rename(folder)
                _remove(former)
            finally:
                _remove(draft)

    def _write_receipt(self, draft: Path) -> None:
        files = {str(path.relative_to(draft)): path for path in sorted(draft.rglob("*")) if path.is_file()}
        sizes = {name: path.stat().st_size for name, path in files.items()}
        record = {"fingerprint": self.fingerprint, "made_from": self.made_from, "sizes": sizes}
        if self.digests:
            record["digests"] = {name: self.digests.of(path, is_draft=True) for name, path in files.items()}
        write_text(draft / self.receipt, json.dumps(record, indent=1))

    def _keep_files_of_others(self, folder: Path, draft: Path) -> None:
        new = (path.relative_to(draft) for path in draft.rglob("*") if path.is_file())
        own = {*files_of(folder / self.receipt), *(folder / name for name in new)}

        def ignore(parent: str, names: list[str]) -> list[str]:
            return [name for name in names if Path(parent, name) in own]

        shutil.copytree(folder, draft, symlinks=True, ignore=ignore, dirs_exist_ok=True)


def files_of(receipt: Path) -> list[Path]:
    """The files that a job made, and last its receipt."""
    names = [name for name in read_record(receipt).get("sizes", {}) if not name.startswith("/") and "../" not in name]
    return [*(receipt.parent / name for name in names), receipt]


def outdated(folder: Path, now: Mapping[str, str | None]) -> list[Path]:
    """The receipts of the folder's jobs that were made from something else than there is ``now``.

    An input that is gone has the value None. One about which nothing is known is left out, and outdates nothing.
    """
    receipts = {path: read_record(path).get("made_from", {}) for path in folder.glob(".done*.json")}
    return [path for path, then in receipts.items() if any(now.get(name, was) != was for name, was in then.items())]


def withdraw(receipt: Path) -> None:
    """Delete the files that a job made. Sidecars go late, so that a map is never seen without its quality."""
    with _exclusive(receipt.parent):
        for path in sorted(files_of(receipt), key=lambda path: path.suffix == ".json"):
            path.unlink(missing_ok=True)


@contextmanager
def _exclusive(folder: Path) -> Iterator[Path]:
    """Lock the folder, undo what a killed run left, and give the folder's real place."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    former = _sibling(folder, "former")
    with FileLock(_sibling(folder, "lock")):
        if former.exists() and not folder.exists():  # a run was killed between its two renames
            former.rename(folder)
        _remove(_sibling(folder, "draft"), former)
        yield folder


def _sibling(folder: Path, role: str) -> Path:
    return folder.with_name(f".{folder.name}.{role}")


def _remove(*folders: Path) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
