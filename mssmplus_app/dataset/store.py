"""The feature store: pages that each hold one family of a few scans, vertex after vertex.

A block of vertices for a whole cohort is then one contiguous read from each page.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mssmplus_app.dataset.formats import read_maps
from mssmplus_app.dataset.template import Hemisphere, Template
from mssmplus_app.errors import InputError
from mssmplus_app.features import FAMILIES, FeatureSet

MAX_MISSING_SHARE = 0.05
MAX_VALUE = 1e6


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
        shape = len(FAMILIES[self.family].maps), self.width
        count, size = vertices.stop - vertices.start, shape[0] * shape[1]
        values = np.fromfile(
            self.path, np.float32, count * size, offset=4 * (self.first_vertex + vertices.start) * size
        )
        return values.reshape(count, *shape)[..., _as_slice(self.columns)]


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
        for page in self.pages:
            maps = FeatureSet((page.family,)).positions_in(self.feature_set)
            values[:, maps[0] : maps[-1] + 1, _as_slice(page.rows)] = page.read(vertices)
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


def _as_slice(indices: np.ndarray) -> slice | np.ndarray:
    """Consecutive indices as a slice, which NumPy copies many times faster."""
    return slice(indices[0], indices[-1] + 1) if (np.diff(indices) == 1).all() else indices


def write_page(path: Path, scans: np.ndarray) -> None:
    """``scans`` has shape (width, n_maps, n_vertices)."""
    with path.open("wb") as file:
        for first in range(0, scans.shape[2], 256):  # few enough vertices to be transposed within the cache
            file.write(np.ascontiguousarray(scans[..., first : first + 256].T).data)


def read_family(paths: Sequence[Path], family: str, template: Template) -> tuple[np.ndarray, np.ndarray]:
    """A scan's finite values (n_maps, n_cortex), and the cortex vertices that were missing and are filled in."""
    sides = [_read_side(path, family, side) for path, side in zip(paths, template, strict=True)]
    return np.hstack([values for values, _ in sides]), np.flatnonzero(np.concatenate([gaps for _, gaps in sides]))


def _read_side(path: Path, family: str, side: Hemisphere) -> tuple[np.ndarray, np.ndarray]:
    arrays, names = read_maps(path), FAMILIES[family].maps
    if len(arrays) == len(names) == 1:
        arrays = dict(zip(names, arrays.values(), strict=True))
    if not set(names) <= set(arrays) or any(arrays[name].size != side.n_vertices for name in names):
        raise InputError(f"{path.name} should hold {', '.join(names)}, with {side.n_vertices:,} values each")
    values = np.stack([arrays[name].ravel()[side.cortex] for name in names]).astype(np.float32, copy=False)
    missing = ~(np.abs(values) < MAX_VALUE).all(0) | ((not FAMILIES[family].is_signed) & (values == 0).any(0))
    if missing.mean() > MAX_MISSING_SHARE:
        raise InputError(f"{path.name} has no valid value at {missing.mean():.0%} of the cortex")
    if missing.any():
        _fill_from_neighbours(values, missing.copy(), side)
    return values, missing


def _fill_from_neighbours(values: np.ndarray, missing: np.ndarray, side: Hemisphere) -> None:
    """From the scan's own values alone, so that a person scores the same in any company."""
    values[:, missing] = 0
    while missing.any():
        gaps = np.flatnonzero(missing)
        neighbours = side.cortex_adjacency[gaps]
        counts = neighbours @ (~missing).astype(np.float32)
        if not counts.any():  # an island
            values[:, gaps] = np.median(values[:, ~missing], axis=1, keepdims=True)
            return
        values[:, gaps] = (neighbours @ values.T).T / np.maximum(counts, 1)
        missing[gaps] = counts == 0
