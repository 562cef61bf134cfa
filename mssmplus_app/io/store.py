"""The feature store: pages that each hold one family of a few scans, vertex after vertex.

A block of vertices for a whole cohort is then one contiguous read from each page.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from mssmplus_app.features import FAMILIES, FeatureSet
from mssmplus_app.threads import given_threads, in_threads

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


def write_page(path: Path, scans: np.ndarray) -> None:
    """``scans`` has shape (width, n_maps, n_vertices)."""
    with path.open("wb") as file:
        for first in range(0, scans.shape[2], 256):  # few enough vertices to be transposed within the cache
            file.write(np.ascontiguousarray(scans[..., first : first + 256].T).data)
