"""The statistic of every labelling and feature set on a tile of vertices, with PLS refitted for each labelling.

At a vertex let Z be the residualised, standardised maps, y a labelling, d = Z'y and C = Z'Z. The squared correlation
of y with its own PLS score Zd is (d'd)² / (d'Cd). With one map that is the linear model.
"""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numba
import numpy as np
import torch
from torch import Tensor

from mssmplus_app.stats.labellings import LANES, Labellings
from mssmplus_app.stats.streaming import spans
from mssmplus_app.stats.tensors import as_tensor, inverse_spread, product
from mssmplus_app.surface.tiles import PIECE_SIZE, Tile
from mssmplus_app.surface.vectors import aligned_zeros, load, store, zeros

PRODUCT_VALUES = 3 * 2**19  # of one product, which should stay in the cache
RUN = 17 * LANES  # labellings in one product with a sketch; not a power of 2, whose rows would collide in the cache
SKETCH_LOSS = 5e-5  # the share of the variance that each of a sketch's two steps may leave out


@dataclass(frozen=True)
class Sketch:
    """A tile's residuals to within 1% of their spread, in a third of the rows. Only random labellings are tested on it.

    It is found without the labels. Each piece of the tile has a few patterns, which are sums of the tile's patterns.
    """

    rows: np.ndarray  # (n_patterns, n_maps, n_people)
    to_pieces: np.ndarray  # (n_pieces, n_piece_patterns, n_patterns)
    to_vertices: np.ndarray  # (n_vertices, n_piece_patterns)

    @classmethod
    def of(cls, residuals: Tensor, basis: np.ndarray, scales: np.ndarray) -> "Sketch":
        """``scales`` (n_vertices, n_maps) standardise the maps."""
        rows = (residuals * as_tensor(scales.mean(0))[:, None]).flatten(1).double()
        energies, axes = np.linalg.eigh((rows @ rows.T).numpy())
        values = basis @ (axes * np.sqrt(np.maximum(energies, 0))) * scales.any(1, keepdims=True)
        sizes = np.linalg.norm(values, axis=1, keepdims=True)
        inverse = np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes > 0)
        (patterns,), (strengths,) = _leading((values * inverse)[None])
        pieces = np.pad(patterns, ((0, -len(basis) % PIECE_SIZE), (0, 0))).reshape(-1, PIECE_SIZE, len(strengths))
        local, _ = _leading(pieces * strengths)
        sketched = torch.tensordot(as_tensor(patterns.T @ (basis * inverse)), residuals, 1).numpy()
        parts = sketched, local.mT @ pieces, np.vstack(list(local))[: len(basis)] * sizes
        return cls(*(np.ascontiguousarray(part, np.float32) for part in parts))


def _leading(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each matrix's first left singular vectors and values: as many as leave out ``SKETCH_LOSS`` of all of them."""
    energies, axes = np.linalg.eigh(matrices.mT @ matrices)
    count = max(int(np.count_nonzero(np.cumsum(energies.sum(0)) > SKETCH_LOSS * energies.sum())), 1)
    strengths = np.sqrt(np.maximum(energies[:, -count:], 1e-8))
    return matrices @ axes[..., -count:] / strengths[:, None], strengths


@dataclass(frozen=True)
class Moments:
    """All that a tile's statistics need besides the products with the labellings."""

    scales: np.ndarray  # (n_vertices, n_maps): from residuals to Z; 0 where a map is not tested
    grams: np.ndarray  # (n_vertices, n_maps, n_maps): C
    correlations: np.ndarray  # (n_vertices, n_maps): of each map with the observed labelling
    sketch: Sketch | None = None  # of a tile with a basis


class Vertexwise:
    """Statistics of ``sets`` of map positions on the tiles of one surface. Several threads may call it at once."""

    def __init__(self, labellings: Labellings, sets: Sequence[Sequence[int]], map_scales: np.ndarray) -> None:
        self.labellings, self.sets, self.map_scales = labellings, sets, map_scales.astype(np.float32)
        self._plan, self._kept = _shared_sums(sets), threading.local()

    def moments(self, residuals: Tensor, levels: Tensor, tile: Tile, usable: np.ndarray) -> Moments:
        """From a tile's ``residuals`` (n_rows, n_maps, n_people), and the ``levels`` that were taken out of them."""
        observed = residuals @ self.labellings.rows[0]
        pieces: Iterable[Tensor] = [residuals]
        if tile.basis is not None:
            basis, rows = as_tensor(tile.basis), residuals.flatten(1).numpy()
            observed, levels = basis @ observed, basis @ levels
            pieces = (as_tensor(some.numpy() @ rows).view(-1, *residuals.shape[1:]) for some in basis.split(128))
        grams = torch.cat([values @ values.mT for values in pieces])
        unit = inverse_spread(grams.diagonal(dim1=1, dim2=2).sqrt(), levels).numpy() * usable
        scales = unit * self.map_scales
        return Moments(scales, grams.numpy() * scales[:, :, None] * scales[:, None, :], observed.numpy() * unit)

    def tested(self, moments: Moments) -> list[np.ndarray]:
        """For each set, the vertices at which all of its maps vary."""
        return [moments.scales[:, maps].min(1) > 0 for maps in self.sets]

    def observed(self, moments: Moments) -> np.ndarray:
        """The observed labelling's ``table``: (n_sets, n_vertices)."""
        d = np.zeros((*moments.scales.shape, LANES), np.float32)
        d[..., 0] = moments.correlations * self.map_scales
        table = np.empty((len(self.sets), len(d), LANES), np.float32)
        self._fill(d, replace(moments, scales=np.sign(moments.scales), sketch=None), table, 0)
        return table[..., 0] * self.tested(moments)

    def table(self, residuals: Tensor, moments: Moments, labellings: Tensor) -> np.ndarray:
        """(n_sets, n_vertices, n_labellings): r² for a set of several maps, and r with its sign for one map.

        ``residuals`` are the sketch's rows, if there is one. The number of ``labellings`` is a multiple of ``LANES``.
        The thread's next call overwrites the result, since fresh memory would cost as much as filling it.
        """
        shape = len(self.sets), len(moments.scales), len(labellings)
        if not hasattr(self._kept, "memory") or len(self._kept.memory) < np.prod(shape):
            self._kept.memory = aligned_zeros((int(np.prod(shape)),))
        table = self._kept.memory[: np.prod(shape)].reshape(shape)
        rows, step = residuals.flatten(0, 1), max(PRODUCT_VALUES // (moments.scales.size * LANES), 1) * LANES
        for run in spans(len(labellings), RUN if moments.sketch else step):
            products = product(rows, labellings[run]).contiguous().view(-1, residuals.shape[1], run.stop - run.start)
            self._fill(products.numpy(), moments, table, run.start)
        for own, tested in zip(table, self.tested(moments), strict=True):
            own[~tested] = 0
        return table

    def _fill(self, products: np.ndarray, moments: Moments, table: np.ndarray, first: int) -> None:
        d, sketch = aligned_zeros((products.shape[1], LANES)), moments.sketch
        model = moments.scales, moments.grams, *self._plan
        if sketch:
            local = aligned_zeros((len(d), sketch.to_vertices.shape[1], LANES))
            _from_sketch(products, sketch.to_pieces, sketch.to_vertices, local, d, model, table, first)
        else:
            _from_vertices(products, d, model, table, first)


def _shared_sums(sets: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """A list of maps and, for each set, its number and where it starts and ends in the list.

    A set that begins with all maps of the set before has the same start, and so goes on with that set's sums.
    """
    members: list[int] = []
    steps, start = [], 0
    for number in sorted(range(len(sets)), key=lambda number: list(sets[number])):
        maps = list(sets[number])
        if len(members) - start < 2 or maps[: len(members) - start] != members[start:]:
            start = len(members)
        members[start:] = maps
        steps.append((number, start, len(members)))
    return np.array(members, np.uint32), np.array(steps, np.uint32)


@numba.njit(cache=True, nogil=True)
def _from_vertices(products: np.ndarray, d: np.ndarray, model: tuple, table: np.ndarray, first: int) -> None:
    (n_vertices, n_maps, n_labellings), scales = products.shape, model[0]
    for vertex in range(n_vertices):
        for lane in range(0, n_labellings, LANES):
            for i in range(n_maps):
                own = load(products, (vertex * n_maps + i) * n_labellings + lane, LANES)
                store(d, i * LANES, own * scales[vertex, i])
            _store_statistics(d, model, table, vertex, first + lane)


@numba.njit(cache=True, nogil=True)
def _from_sketch(
    products: np.ndarray,
    to_pieces: np.ndarray,
    to_vertices: np.ndarray,
    local: np.ndarray,
    d: np.ndarray,
    model: tuple,
    table: np.ndarray,
    first: int,
) -> None:
    (n_patterns, n_maps, n_labellings), n_local, scales = products.shape, local.shape[1], model[0]
    for lane in range(0, n_labellings, LANES):
        for piece in range(len(to_pieces)):
            for i in range(n_maps):
                for j in range(n_local):
                    own = zeros(LANES)
                    for k in range(n_patterns):
                        own += load(products, (k * n_maps + i) * n_labellings + lane, LANES) * to_pieces[piece, j, k]
                    store(local, (i * n_local + j) * LANES, own)
            for vertex in range(piece * PIECE_SIZE, min((piece + 1) * PIECE_SIZE, len(scales))):
                for i in range(n_maps):
                    own = zeros(LANES)
                    for j in range(n_local):
                        own += load(local, (i * n_local + j) * LANES, LANES) * to_vertices[vertex, j]
                    store(d, i * LANES, own * scales[vertex, i])
                _store_statistics(d, model, table, vertex, first + lane)


@numba.njit(cache=True, inline="always")
def _store_statistics(d: np.ndarray, model: tuple, table: np.ndarray, vertex: int, column: int) -> None:
    _, grams, members, steps = model
    done, dd, dcd = np.uint32(0), zeros(LANES), zeros(LANES) + 1e-30
    for step in range(len(steps)):
        number, start, end = steps[step, 0], steps[step, 1], steps[step, 2]
        place = (number * table.shape[1] + vertex) * table.shape[2] + column
        if end - start == 1:
            i, done = members[start], end
            store(table, place, load(d, i * LANES, LANES) * (1 / np.sqrt(grams[vertex, i, i] + 1e-30)))
            continue
        if start == done:
            dd, dcd = zeros(LANES), zeros(LANES) + 1e-30
        for slot in range(done, end):
            i, cd = members[slot], zeros(LANES)
            for earlier in range(start, slot):
                cd += load(d, members[earlier] * LANES, LANES) * grams[vertex, i, members[earlier]]
            own = load(d, i * LANES, LANES)
            dd, dcd = dd + own * own, dcd + own * (cd * 2 + own * grams[vertex, i, i])
        store(table, place, dd * dd / dcd)
        done = end
