"""Exact threshold-free cluster enhancement (TFCE; Smith and Nichols 2009), with E = 1 and H = 2.

A vertex's value is the integral of (its cluster's area at the threshold h) * h² from 0 to its height. With E = 1 that
is a sum over all vertices, of their area times b³ / 3, where b is the highest threshold at which the two share a
cluster. The b's are the levels of a *merge tree*, whose leaves are clusters and whose other nodes join two of them.

A permutation needs only its largest value, which lies at a peak. Its leaves can then be the few hundred *basins* of
vertices that climb to the same peak, so that no vertex has to be sorted.
"""

import numba
import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from mssmplus_app.surface.vectors import load, store

GROUP = 16  # maps whose values at a vertex fill one cache line
USUAL_RING = 6
SHORTCUTS = 64  # levels at which a basin's node in the tree is looked up, and not walked to
RECENT_PAIRS = 4096


def tfce(values: ArrayLike, adjacency: sparse.sparray, areas: ArrayLike | None = None) -> np.ndarray:
    """Enhance a map exactly, without a step size. Positive and negative values form separate clusters.

    Parameters
    ----------
    values : shape (n_vertices,)
        A statistic such as t. It must be finite.
    adjacency : sparse, shape (n_vertices, n_vertices)
        Which vertices touch.
    areas : shape (n_vertices,), optional
        By default each vertex counts 1.

    Returns
    -------
    ndarray, shape (n_vertices,)
        The integral of cluster area times height squared, with the sign of the value.

    Examples
    --------
    >>> from scipy import sparse
    >>> line = sparse.eye_array(3, k=1) + sparse.eye_array(3, k=-1)
    >>> tfce([3, 3, -3], line).round(3).tolist()
    [18.0, 18.0, -9.0]
    """
    values = np.asarray(values, np.float32)
    areas = np.ones(values.shape) if areas is None else np.asarray(areas, float)
    if values.ndim != 1 or areas.shape != values.shape or adjacency.shape != values.shape * 2:
        raise ValueError(
            f"values, adjacency and areas must be of the same vertices, but their shapes are {values.shape}, "
            f"{adjacency.shape} and {areas.shape}"
        )
    if not np.isfinite(values).all():
        raise ValueError("values must be finite; set the vertices that were not tested to 0")
    enhancer = Enhancer(adjacency, areas)
    return enhancer.enhance(values[enhancer.order])[enhancer.places]


class Enhancer:
    """TFCE on one mesh, for maps whose vertices follow ``order``. ``places`` says where each vertex is in it."""

    def __init__(self, adjacency: sparse.sparray, areas: np.ndarray) -> None:
        upper = sparse.triu(adjacency.astype(bool) + adjacency.astype(bool).T, 1, "csr")
        graph = sparse.csr_array(upper + upper.T)
        self.order = reverse_cuthill_mckee(graph, symmetric_mode=True)  # neighbours then lie close in memory
        self.places, graph = np.argsort(self.order), graph[self.order][:, self.order]
        self._rings = graph.indptr.astype(np.uint32), graph.indices.astype(np.uint32)
        self._areas = areas[self.order].astype(np.float64)

    def enhance(self, heights: np.ndarray) -> np.ndarray:
        return np.sign(heights) * self._at_peaks(heights, np.arange(len(heights), dtype=np.uint32), len(heights))

    def lay_out(self, maps: np.ndarray, vertices: np.ndarray, groups: np.ndarray) -> None:
        """Put ``maps`` (len(vertices), n_maps) into ``groups`` (n_groups, n_vertices, ``GROUP``), for ``largest``."""
        _lay_out(maps, self.places[vertices], groups[: maps.shape[1] // GROUP])

    def largest(self, maps: np.ndarray) -> list[float]:
        """The largest absolute value of each enhanced column of ``maps`` (n_vertices, n_maps)."""
        rows = np.empty(maps.shape[::-1], np.float32)
        for first in range(0, len(maps), 1024):  # few enough vertices to be transposed within the cache
            rows[:, first : first + 1024] = maps[first : first + 1024].T
        above, numbers = np.empty((2, len(maps)), np.uint32)
        return [self._at_peaks(row, above, _basins(row, *self._rings, above, numbers)).max() for row in rows]

    def _at_peaks(self, heights: np.ndarray, basins: np.ndarray, count: int) -> np.ndarray:
        """The absolute TFCE value at the top of each of ``count`` basins."""
        pairs, saddles = _saddles(heights, basins, *self._rings)
        falling = np.argsort(-saddles)
        parents, levels = np.zeros(2 * count, np.uint32), np.zeros(2 * count)
        root = _merge(pairs[falling], saddles[falling], np.arange(2 * count), parents, levels)
        parents[parents == 0] = root
        shortcuts = np.empty((root + 1, max(min(SHORTCUTS, len(heights) // (2 * count)), 1)), np.uint32)
        per_height, sums = shortcuts.shape[1] / max(levels[count], 1e-30), np.zeros((3, root + 1))
        _fill_shortcuts(parents, levels, per_height, shortcuts)
        _integrate(heights, basins, self._areas, parents, levels, shortcuts, per_height, *sums)
        return sums[0, :count] / 3


@numba.njit(cache=True, nogil=True)
def _lay_out(maps: np.ndarray, places: np.ndarray, groups: np.ndarray) -> None:
    for group in range(len(groups)):
        for row, place in enumerate(places):
            store(groups[group], place * GROUP, load(maps, row * maps.shape[1] + group * GROUP, GROUP))


@numba.njit(cache=True, nogil=True)
def _basins(heights: np.ndarray, starts: np.ndarray, rings: np.ndarray, above: np.ndarray, numbers: np.ndarray) -> int:
    """Count the basins, and fill ``above`` with the one that each vertex's steepest way is in. Height 0 is basin 0."""
    count = 1
    for vertex in range(len(heights)):
        if heights[vertex] == 0:  # half of a fused map
            above[vertex], numbers[vertex] = vertex, 0
            continue
        sign, best, start, stop = np.sign(heights[vertex]), np.uint32(vertex), starts[vertex], starts[vertex + 1]
        highest = heights[vertex] * sign
        if stop - start == USUAL_RING:  # a loop of fixed length is unrolled
            for slot in range(USUAL_RING):
                other = rings[start + np.uint32(slot)]
                height = heights[other] * sign
                best, highest = other if height > highest else best, max(height, highest)
        else:
            for slot in range(start, stop):
                height = heights[rings[slot]] * sign
                best, highest = rings[slot] if height > highest else best, max(height, highest)
        above[vertex], numbers[vertex] = best, count
        count += best == vertex
    moved = True
    while moved:  # each sweep at least doubles the way that a vertex has come
        moved = False
        for vertex in range(len(above)):
            above[vertex] = above[above[vertex]]
        for back in range(len(above)):
            at = np.uint32(len(above) - 1 - back)
            step = above[above[at]]
            moved, above[at] = moved | (step != above[at]), step
    for vertex in range(len(above)):
        above[vertex] = numbers[above[vertex]]
    return count


@numba.njit(cache=True, nogil=True)
def _saddles(
    heights: np.ndarray, basins: np.ndarray, starts: np.ndarray, rings: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of basins of one sign that touch, and the heights at which they do. A pair may come more than once."""
    pairs, levels = np.empty((len(rings) // 2 + 1, 2), np.uint32), np.empty(len(rings) // 2 + 1, np.float32)
    pairs[0], levels[0], recent, count = 0, 0, np.zeros(RECENT_PAIRS, np.uint32), 1
    for one in range(len(heights)):
        if heights[one] == 0:
            continue
        start, stop, low = starts[one], starts[one + 1], basins[one]
        if stop - start == USUAL_RING:
            highest = low
            for slot in range(USUAL_RING):
                highest = max(highest, basins[rings[start + np.uint32(slot)]])
            if highest == low:  # most vertices lie inside their basin
                continue
        for slot in range(start, stop):
            other = rings[slot]
            high, level = basins[other], max(min(heights[one], heights[other]), -max(heights[one], heights[other]))
            if (high > low) & (level > 0):  # the level is below 0 if the signs differ
                key = (low * np.uint32(61) + high) % np.uint32(RECENT_PAIRS)
                if (pairs[recent[key], 0] != low) | (pairs[recent[key], 1] != high):
                    pairs[count, 0], pairs[count, 1], levels[count], recent[key] = low, high, 0, count
                    count += 1
                levels[recent[key]] = max(levels[recent[key]], level)
    return pairs[1:count], levels[1:count]


@numba.njit(cache=True, nogil=True)
def _merge(pairs: np.ndarray, saddles: np.ndarray, newest: np.ndarray, parents: np.ndarray, levels: np.ndarray) -> int:
    """Union-find, from the highest saddle down. Parents come after their children; the last is the root, at level 0."""
    node = len(parents) // 2
    for pair in range(len(pairs)):
        one, other = np.int64(pairs[pair, 0]), np.int64(pairs[pair, 1])
        while newest[one] != one:
            newest[one] = newest[newest[one]]
            one = newest[one]
        while newest[other] != other:
            newest[other] = newest[newest[other]]
            other = newest[other]
        if one != other:
            parents[one] = parents[other] = newest[one] = newest[other] = node
            levels[node] = saddles[pair]
            node += 1
    return node


@numba.njit(cache=True, nogil=True)
def _fill_shortcuts(parents: np.ndarray, levels: np.ndarray, per_height: float, shortcuts: np.ndarray) -> None:
    """For each node and band of heights, the last ancestor that lies above the whole band."""
    for node in range(len(shortcuts) - 1, -1, -1):
        parent = parents[node]
        passed = min(int(levels[parent] * per_height), shortcuts.shape[1] - 1)
        for band in range(shortcuts.shape[1]):
            shortcuts[node, band] = shortcuts[parent, band] if band < passed else node


@numba.njit(cache=True, nogil=True)
def _integrate(
    heights: np.ndarray,
    basins: np.ndarray,
    areas: np.ndarray,
    parents: np.ndarray,
    levels: np.ndarray,
    shortcuts: np.ndarray,
    per_height: float,
    value: np.ndarray,
    area: np.ndarray,
    children: np.ndarray,
) -> None:
    """Fill in each node's ``value`` (three times its TFCE), its ``area``, and the area of its ``children``."""
    for vertex in range(len(heights)):  # a vertex belongs to the node that is its cluster at its own height
        height = np.float64(abs(heights[vertex]))
        if height == 0:
            continue
        node = shortcuts[basins[vertex], np.uint32(min(height * per_height, shortcuts.shape[1] - 1))]
        while levels[parents[node]] > height:
            node = parents[node]
        area[node] += areas[vertex]
        value[node] += areas[vertex] * height * height * height
    for node in range(len(area) - 1):
        area[node] += children[node]
        children[parents[node]] += area[node]
    for node in range(len(area) - 2, -1, -1):
        parent = parents[node]
        value[node] += value[parent] + (children[parent] - area[node]) * levels[parent] ** 3
