"""The statistic of every labelling and feature set on a tile of vertices, with PLS refitted for each labelling.

At a vertex let Z be the residualised, standardised maps, y a labelling, d = Z'y and C = Z'Z. The squared correlation
of y with its own PLS score Zd is (d'd)² / (d'Cd). With one map that is the linear model.
"""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numba
import numpy as np
import torch
from torch import Tensor

from mssmplus_app.stats.labellings import LANES, Labellings
from mssmplus_app.stats.streaming import spans
from mssmplus_app.stats.tensors import as_tensor, inverse_spread, product
from mssmplus_app.surface.tiles import Tile
from mssmplus_app.surface.vectors import aligned_zeros, load, store, zeros

PRODUCT_VALUES = 3 * 2**19  # of one product, which should stay in the cache


@dataclass(frozen=True)
class Moments:
    """All that a tile's statistics need besides the products with the labellings."""

    scales: np.ndarray  # (n_vertices, n_maps): from residuals to Z; 0 where a map is not tested
    grams: np.ndarray  # (n_vertices, n_maps, n_maps): C
    correlations: np.ndarray  # (n_vertices, n_maps): of each map with the observed labelling


class Vertexwise:
    """Statistics of ``sets`` of map positions on the tiles of one surface. Several threads may call it at once."""

    def __init__(self, labellings: Labellings, sets: Sequence[Sequence[int]], map_scales: np.ndarray) -> None:
        self.labellings, self.sets, self.map_scales = labellings, sets, map_scales.astype(np.float32)
        self._plan, self._kept = _shared_sums(sets), threading.local()

    def moments(self, residuals: Tensor, levels: Tensor, tile: Tile, usable: np.ndarray | bool) -> Moments:
        """From a tile's ``residuals`` (n_rows, n_maps, n_people), and the ``levels`` that were taken out of them."""
        grams = torch.cat([values @ values.mT for values in _at_vertices(residuals, tile)])
        observed = residuals @ self.labellings.rows[0]
        if tile.basis is not None:
            observed, levels = as_tensor(tile.basis) @ observed, as_tensor(tile.basis) @ levels
        unit = inverse_spread(grams.diagonal(dim1=1, dim2=2).sqrt(), levels).numpy() * usable
        scales = unit * self.map_scales
        return Moments(scales, grams.numpy() * scales[:, :, None] * scales[:, None, :], observed.numpy() * unit)

    def squares(self, residuals: Tensor, tile: Tile, moments: Moments) -> np.ndarray:
        """(n_maps, n_people): each person's share of the variance, summed over the tile's vertices."""
        values = torch.cat(list(_at_vertices(residuals, tile))) * as_tensor(moments.scales)[..., None]
        return values.square_().sum(0).numpy()

    def tested(self, moments: Moments) -> list[np.ndarray]:
        """For each set, the vertices at which all of its maps vary."""
        return [moments.scales[:, maps].min(1) > 0 for maps in self.sets]

    def observed(self, moments: Moments) -> np.ndarray:
        """The observed labelling's ``table``: (n_sets, n_vertices)."""
        d = np.zeros((*moments.scales.shape, LANES), np.float32)
        d[..., 0] = moments.correlations * self.map_scales
        table = np.empty((len(self.sets), len(d), LANES), np.float32)
        self._fill(d, Moments(np.sign(moments.scales), moments.grams, moments.correlations), table, 0)
        return table[..., 0] * self.tested(moments)

    def table(self, residuals: Tensor, tile: Tile, moments: Moments, labellings: Tensor) -> np.ndarray:
        """(n_sets, n_vertices, n_labellings): r² for a set of several maps, and r with its sign for one map.

        The number of ``labellings`` is a multiple of ``LANES``. The thread's next call overwrites the result, since
        fresh memory would cost as much as filling it.
        """
        shape = len(self.sets), len(moments.scales), len(labellings)
        if not hasattr(self._kept, "memory") or len(self._kept.memory) < np.prod(shape):
            self._kept.memory = aligned_zeros((int(np.prod(shape)),))
        table = self._kept.memory[: np.prod(shape)].reshape(shape)
        for first, products in _products(residuals, tile, labellings):
            self._fill(products.contiguous().numpy(), moments, table, first)
        for own, tested in zip(table, self.tested(moments), strict=True):
            own[~tested] = 0
        return table

    def _fill(self, products: np.ndarray, moments: Moments, table: np.ndarray, first: int) -> None:
        d = aligned_zeros((products.shape[1], LANES))
        _statistics(products, d, moments.scales, moments.grams, *self._plan, table, first)


def _at_vertices(residuals: Tensor, tile: Tile) -> Iterator[Tensor]:
    """The values (n_vertices, n_maps, n_people) that a tile's rows stand for, a few vertices at a time."""
    if tile.basis is None:
        yield residuals
    else:
        by_column = residuals.flatten(1).T.contiguous()
        for some in as_tensor(tile.basis).split(128):
            yield product(some, by_column).view(-1, *residuals.shape[1:])


def _products(residuals: Tensor, tile: Tile, labellings: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Runs of labellings: the first one's number, and their products with the maps, (n_vertices, n_maps, n)."""
    n_vertices, (n_rows, n_maps, _) = len(tile.vertices), residuals.shape
    step = max(PRODUCT_VALUES // (n_vertices * n_maps * LANES), 1) * LANES
    if tile.basis is None:
        for run in spans(len(labellings), step):
            yield run.start, product(residuals.flatten(0, 1), labellings[run]).view(n_vertices, n_maps, -1)
        return
    basis, by_map = as_tensor(tile.basis), residuals.transpose(0, 1).flatten(0, 1)
    for outer in spans(len(labellings), 8 * step):
        coefficients = product(labellings[outer], by_map).view(-1, n_maps, n_rows).transpose(0, 1)
        for run in spans(coefficients.shape[1], step):
            spread = product(basis, coefficients[:, run].flatten(0, 1))
            yield outer.start + run.start, spread.view(n_vertices, n_maps, -1)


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
def _statistics(
    products: np.ndarray,
    d: np.ndarray,
    scales: np.ndarray,
    grams: np.ndarray,
    members: np.ndarray,
    steps: np.ndarray,
    table: np.ndarray,
    first: int,
) -> None:
    n_vertices, n_maps, n_labellings = products.shape
    for vertex in range(n_vertices):
        for lane in range(0, n_labellings, LANES):
            for i in range(n_maps):
                own = load(products, (vertex * n_maps + i) * n_labellings + lane, LANES)
                store(d, i * LANES, own * scales[vertex, i])
            done, dd, dcd = np.uint32(0), zeros(LANES), zeros(LANES) + 1e-30
            for step in range(len(steps)):
                number, start, end = steps[step, 0], steps[step, 1], steps[step, 2]
                place = (number * table.shape[1] + vertex) * table.shape[2] + first + lane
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
