"""The feature store: a cohort's feature files, copied once into pages that each hold one family of a few scans.

A page goes vertex after vertex, so a block of vertices for a whole cohort is one contiguous read from each page.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from mssmplus_app.features import FAMILIES, FeatureSet
from mssmplus_app.io.derivatives import read_record
from mssmplus_app.io.feature_files import ScanFiles, announce, read_family
from mssmplus_app.io.files import write_json
from mssmplus_app.io.template import Template
from mssmplus_app.messages import InputError
from mssmplus_app.threads import given_threads, in_threads
from mssmplus_app.work.jobs import Job, fingerprint, is_finished, stamp
from mssmplus_app.work.resources import GB
from mssmplus_app.work.workspace import Workspace

PAGE_WIDTHS = {"fsaverage": 32, "fsaverage6": 128, "fsaverage5": 256}
WORTH_WORKERS_GB = 0.5
VALUES_A_THREAD = 2**22


@dataclass(frozen=True)
class Page:
    """A float32 file of shape (n_vertices, n_maps, ``width``), whose ``columns`` are the cohort's ``rows``."""

    path: Path
    family: str
    width: int
    columns: np.ndarray
    rows: np.ndarray
    first_vertex: int = 0

    def read(self, vertices: slice) -> np.ndarray:
        n_maps, count = len(FAMILIES[self.family].maps), vertices.stop - vertices.start
        size, first = n_maps * self.width, self.first_vertex + vertices.start
        values = np.fromfile(self.path, np.float32, count * size, offset=4 * first * size)
        return values.reshape(count, n_maps, self.width)[..., self.places[0]]

    @cached_property
    def places(self) -> list[slice | np.ndarray]:
        """``columns`` and ``rows``; as slices where they are consecutive, which NumPy copies many times faster."""
        return [
            slice(each[0], each[-1] + 1) if (np.diff(each) == 1).all() else each for each in (self.columns, self.rows)
        ]


@dataclass(frozen=True)
class StoredFeatures:
    """A cohort's features on disk, sliced by vertex like an array of shape (n_vertices, n_maps, n_people)."""

    pages: tuple[Page, ...]
    feature_set: FeatureSet
    n_vertices: int
    n_people: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.n_vertices, len(self.feature_set.maps), self.n_people

    def __getitem__(self, vertices: slice) -> np.ndarray:
        vertices = slice(*vertices.indices(self.n_vertices))
        values = np.empty((vertices.stop - vertices.start, *self.shape[1:]), np.float32)
        first_maps = {name: self.feature_set.maps.index(FAMILIES[name].maps[0]) for name in self.feature_set.families}

        def fill(pages: Sequence[Page]) -> None:
            for page in pages:
                own, first = page.read(vertices), first_maps[page.family]
                values[:, first : first + own.shape[1], page.places[1]] = own

        threads = min(given_threads(), 1 + values.size // VALUES_A_THREAD)
        list(in_threads(fill, [self.pages[first::threads] for first in range(threads)], threads))
        return values

    def of_set(self, feature_set: FeatureSet) -> "StoredFeatures":
        pages = tuple(page for page in self.pages if page.family in feature_set.families)
        return replace(self, pages=pages, feature_set=feature_set)

    def of_vertices(self, span: slice) -> "StoredFeatures":
        pages = tuple(replace(page, first_vertex=page.first_vertex + span.start) for page in self.pages)
        return replace(self, pages=pages, n_vertices=span.stop - span.start)

    def of_people(self, rows: np.ndarray) -> "StoredFeatures":
        place = np.full(self.n_people, -1)
        place[rows] = np.arange(len(rows))
        kept = [(page, place[page.rows] >= 0) for page in self.pages]
        pages = (
            replace(page, columns=page.columns[its], rows=place[page.rows[its]]) for page, its in kept if its.any()
        )
        return replace(self, pages=tuple(pages), n_people=len(rows))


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


def write_page(path: Path, scans: np.ndarray) -> None:
    """``scans`` has shape (width, n_maps, n_vertices)."""
    with path.open("wb") as file:
        for first in range(0, scans.shape[2], 256):  # few enough vertices to be transposed within the cache
            file.write(np.ascontiguousarray(scans[..., first : first + 256].T).data)


def _without_folders(fault: str, pair: Sequence[Path]) -> str:
    """A reason goes into tables that are shared, so it names no path of this machine."""
    for path in pair:
        if path.is_symlink() and not path.exists():
            return f"{path.name} is a link to a missing file; fetch it, or run the participant level again"
        fault = fault.replace(str(path), path.name)
    return fault.replace(" Copy or make it again.", " Copy it again, or run the participant level again.")
