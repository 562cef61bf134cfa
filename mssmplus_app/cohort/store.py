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
from mssmplus_app.work.jobs import Job, fingerprint, is_finished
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
    checksum: str = ""
    missing: Sequence[int] = ()
    fault: str | None = None


class Store:
    """Scans are known by the fingerprints of their files, so nothing stale is reused and any subset is found."""

    def __init__(self, workspace: Workspace, template: Template) -> None:
        self.workspace, self.template = workspace, template
        self._folder = workspace.folder / "store"
        self._keys: dict[tuple[str, str], str] = {}
        self._slots: dict[str, Slot] = {}
        self._read_pages()

    def pending_gb(self, files: Sequence[ScanFiles], feature_set: FeatureSet) -> float:
        maps = sum(len(FAMILIES[family].maps) * len(self._absent(files, family)) for family in feature_set.families)
        return 4 * maps * self.template.n_cortex / GB

    def load(self, files: Sequence[ScanFiles], feature_set: FeatureSet) -> None:
        jobs, width = [], PAGE_WIDTHS[self.template.space]
        for family in feature_set.families:
            absent = self._absent(files, family)
            for first in range(0, len(absent), width):
                paths = {self._key(each, family): each.paths[family] for each in absent[first : first + width]}
                digest, write = fingerprint(list(paths)), partial(_write, paths, family, self.template)
                jobs.append(Job(f"{family} of {absent[first].scan.name}", self._folder / digest, digest, write))
        page_gb = 4 * 8 * min(width, len(files)) * self.template.n_cortex / GB
        workers = 0 if self.pending_gb(files, feature_set) > WORTH_WORKERS_GB else 1
        self.workspace.run_all(jobs, "Reading features", memory_gb=0.3 + page_gb, reserved_gb=0.6, workers=workers)
        self._read_pages()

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
        if (key := (files.scan.name, family)) not in self._keys:
            self._keys[key] = fingerprint(files.paths[family], self.template.record)
        return self._keys[key]

    def _absent(self, files: Sequence[ScanFiles], family: str) -> list[ScanFiles]:
        return [each for each in files if self._key(each, family) not in self._slots]

    def _read_pages(self) -> None:
        for folder in sorted(self._folder.glob("[!.]*")):
            if is_finished(folder, folder.name):
                scans = read_record(folder / "scans.json")
                for column, (key, facts) in enumerate(scans.items()):
                    self._slots[key] = Slot(folder, column, len(scans), **facts)


def _write(paths: dict[str, list[Path]], family: str, template: Template, folder: Path) -> None:
    values = np.zeros((len(paths), len(FAMILIES[family].maps), template.n_cortex), np.float32)
    facts: dict[str, dict[str, Any]] = {}
    announce(path for pair in paths.values() for path in pair)
    for column, (key, pair) in enumerate(paths.items()):
        try:
            missing = read_family(pair, family, template, values[column])
            facts[key] = {"checksum": hashlib.sha256(values[column]).hexdigest()[:12], "missing": missing}
        except InputError as error:
            if isinstance(error.__cause__, OSError):  # permissions or a network hiccup: not to be remembered
                raise
            facts[key] = {"fault": str(error)}
    write_page(folder / "values.f32", values)
    write_json(folder / "scans.json", facts)
