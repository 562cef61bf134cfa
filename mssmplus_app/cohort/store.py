"""Copy a cohort's feature files into the store, once."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mssmplus_app.features import FAMILIES, FeatureSet
from mssmplus_app.io.derivatives import read_record
from mssmplus_app.io.feature_files import ScanFiles, announce, read_family
from mssmplus_app.io.files import write_json
from mssmplus_app.io.store import Page, StoredFeatures, write_page
from mssmplus_app.io.template import Template
from mssmplus_app.messages import InputError
from mssmplus_app.work.jobs import Job, fingerprint, is_finished, stamp
from mssmplus_app.work.resources import GB
from mssmplus_app.work.workspace import Workspace

PAGE_WIDTHS = {"fsaverage": 32, "fsaverage6": 128, "fsaverage5": 256}
WORTH_WORKERS_GB = 0.5


@dataclass(frozen=True)
class Slot:
    """Where one family of one scan lies, and what was learnt in reading it."""

    folder: Path
    column: int
    width: int
    name: str  # of the scan and the family
    checksum: str = ""
    missing: Sequence[int] = ()
    mean: float | None = None  # over the cortex, by area, and over the family's maps
    fault: str | None = None


class Store:
    """Scans are known by the content of their files: nothing stale is reused, and a copied study is not read again."""

    def __init__(self, workspace: Workspace, template: Template) -> None:
        self.workspace, self.template = workspace, template
        self._folder = workspace.folder / "store"
        self._keys: dict[str, str] = {}  # by the slot's name
        self._slots: dict[str, Slot] = {}
        for folder in sorted(self._folder.glob("[!.]*")):
            if is_finished(folder, folder.name):
                self._read_page(folder)

    def pending_gb(self, files: Sequence[ScanFiles], feature_set: FeatureSet) -> float:
        maps = sum(len(FAMILIES[family].maps) * len(self._absent(files, family)) for family in feature_set.families)
        return 4 * maps * self.template.n_cortex / GB

    def load(self, files: Sequence[ScanFiles], feature_set: FeatureSet) -> None:
        jobs, width = [], PAGE_WIDTHS[self.template.space]
        for family in feature_set.families:
            absent = self._absent(files, family)
            for first in range(0, len(absent), width):
                page = {_name(each, family): each.paths[family] for each in absent[first : first + width]}
                digest = fingerprint({name: [*map(stamp, pair)] for name, pair in page.items()}, self.template.record)
                write = partial(_write, page, family, self.template, self.workspace)
                jobs.append(Job(f"{family} of {absent[first].scan.name}", self._folder / digest, digest, write))
        if not jobs:
            return
        page_gb = 4 * 8 * min(width, len(files)) * self.template.n_cortex / GB
        workers = 0 if self.pending_gb(files, feature_set) > WORTH_WORKERS_GB else 1
        self.workspace.run_all(jobs, "Reading features", memory_gb=0.3 + page_gb, reserved_gb=0.6, workers=workers)
        for job in jobs:
            self._keys |= {slot.name: key for key, slot in self._read_page(job.folder).items()}

    def means(self, files: Sequence[ScanFiles], family: str) -> dict[str, float | None]:
        """By the scan's name, the family's mean over the cortex. The scans that have it are loaded."""
        files = [each for each in files if family in each.paths]
        self.load(files, FeatureSet.of([family]))
        return {each.scan.name: self.slot(each, family).mean for each in files}

    def features(self, files: Sequence[ScanFiles], feature_set: FeatureSet) -> StoredFeatures:
        pages = []
        for family in feature_set.families:
            by_page = defaultdict(list)
            for row, each in enumerate(files):
                slot = self.slot(each, family)
                by_page[slot.folder / "values.f32", slot.width].append((slot.column, row))
            pages += [Page(path, family, width, *np.array(places).T) for (path, width), places in by_page.items()]
        return StoredFeatures(tuple(pages), feature_set, self.template.n_cortex, len(files))

    def missing(self, files: Sequence[ScanFiles], feature_set: FeatureSet) -> dict[str, np.ndarray]:
        """By family, the cortex vertices at which one of these scans had no value of its own."""
        masks = {family: np.zeros(self.template.n_cortex, bool) for family in feature_set.families}
        for family, mask in masks.items():
            mask[[vertex for each in files for vertex in self.slot(each, family).missing]] = True
        return masks

    def slot(self, files: ScanFiles, family: str) -> Slot:
        return self._slots[self._key(files, family)]

    def fault(self, files: ScanFiles, feature_set: FeatureSet) -> str | None:
        return next(filter(None, (self.slot(files, family).fault for family in feature_set.families)), None)

    def checksum(self, files: ScanFiles, feature_set: FeatureSet) -> str:
        """Of each family's values, so it is the same for one scan under two labels."""
        return "-".join(self.slot(files, family).checksum for family in feature_set.families)

    def _key(self, files: ScanFiles, family: str) -> str:
        if (name := _name(files, family)) not in self._keys:
            self._keys[name] = _key_of(name, files.paths[family], self.template, self.workspace)
        return self._keys[name]

    def _absent(self, files: Sequence[ScanFiles], family: str) -> list[ScanFiles]:
        """The files of a scan that the store has never seen are not opened here, so that they are read only once."""
        seen = {slot.name for slot in self._slots.values()}
        return [each for each in files if _name(each, family) not in seen or self._key(each, family) not in self._slots]

    def _read_page(self, folder: Path) -> dict[str, Slot]:
        scans = read_record(folder / "slots.json")
        slots = {key: Slot(folder, column, len(scans), **facts) for column, (key, facts) in enumerate(scans.items())}
        self._slots |= slots
        return slots


def _name(files: ScanFiles, family: str) -> str:
    return f"{files.scan.name} {family}"


def _key_of(name: str, pair: Sequence[Path], template: Template, workspace: Workspace) -> str:
    with workspace.digests(pair[0].parent) as digests:
        return fingerprint(name, [digests.of(path) for path in pair], template.record)


def _write(page: dict[str, list[Path]], family: str, template: Template, workspace: Workspace, folder: Path) -> None:
    values = np.zeros((len(page), len(FAMILIES[family].maps), template.n_cortex), np.float32)
    areas = template.to_cortex(side.areas_mm2 for side in template)
    shares, slots = (areas / areas.sum()).astype(np.float32), dict[str, dict[str, Any]]()
    announce(path for pair in page.values() for path in pair)
    for own, (name, pair) in zip(values, page.items(), strict=True):
        slot = slots[_key_of(name, pair, template, workspace)] = {"name": name}
        try:
            missing = read_family(pair, family, template, own)
            mean = round(float((own * shares).sum(axis=1).mean()), 6)
            slot |= {"checksum": hashlib.sha256(own.data).hexdigest()[:12], "missing": missing, "mean": mean}
        except InputError as error:
            if isinstance(error.__cause__, OSError):  # permissions or a network hiccup: not to be remembered
                raise
            slot["fault"] = _without_folders(str(error), pair)
    write_page(folder / "values.f32", values)
    write_json(folder / "slots.json", slots)


def _without_folders(fault: str, pair: Sequence[Path]) -> str:
    """A reason goes into tables that are shared, so it names no path of this machine."""
    for path in pair:
        if path.is_symlink() and not path.exists():
            return f"{path.name} is a link to a missing file; fetch it, or run the participant level again"
        fault = fault.replace(str(path), path.name)
    return fault.replace(" Copy or make it again.", " Copy it again, or run the participant level again.")
