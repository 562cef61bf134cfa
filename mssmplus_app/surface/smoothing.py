"""FreeSurfer's surface smoothing: repeated means over neighbours, computed as one Chebyshev polynomial."""

import math

import numba
import numpy as np
from numpy.polynomial import Chebyshev
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from mssmplus_app.surface.mesh import check_mask
from mssmplus_app.surface.vectors import aligned_zeros, load, store, zeros
from mssmplus_app.threads import given_threads, in_threads

LANES = 16  # maps that go through the mesh together: one cache line a vertex
USUAL_RING = 7  # a vertex and its six neighbours
TOLERANCE = 1e-6  # of the polynomial, relative to a map's spread


def smoothing_steps(fwhm_mm: float, mean_vertex_area_mm2: float) -> int:
    """How many neighbour means FreeSurfer takes for a Gaussian of that width.

    Parameters
    ----------
    fwhm_mm : float
        The Gaussian's full width at half its maximum.
    mean_vertex_area_mm2 : float

    Returns
    -------
    int

    Examples
    --------
    >>> smoothing_steps(10, 82219.96 / 163842)  # fsaverage
    74
    """
    if not (0 <= fwhm_mm < math.inf and mean_vertex_area_mm2 > 0):
        raise ValueError(f"the width must be 0 or more and the area above 0, not {fwhm_mm} and {mean_vertex_area_mm2}")
    variance = fwhm_mm**2 / math.log(256)
    return math.floor(1.14 * 4 * math.pi * variance / (7 * mean_vertex_area_mm2) + 0.5)


class Smoother:
    """Replaces each vertex of ``mask`` by the mean of itself and its neighbours in the mask, ``steps`` times.

    Call it with maps of shape (n_vertices, ...). It returns float32, with 0 outside the mask, whatever stood there.

    Parameters
    ----------
    adjacency : sparse, shape (n_vertices, n_vertices)
        Which vertices touch.
    mask : shape (n_vertices,)
        True or 1 for the vertices that take part, and False or 0 for the others.
    steps : int
        See ``smoothing_steps``.

    Examples
    --------
    >>> line = sparse.eye_array(4, k=1) + sparse.eye_array(4, k=-1)
    >>> Smoother(line, [1, 1, 1, 0], steps=1)([0, 6, 0, 9]).round().tolist()
    [3.0, 2.0, 3.0, 0.0]
    """

    def __init__(self, adjacency: sparse.csr_array, mask: ArrayLike, steps: int) -> None:
        adjacency = sparse.csr_array(adjacency).astype(bool)
        mask = check_mask(mask, adjacency.shape[0], "mask")
        if steps < 0 or steps != int(steps):
            raise ValueError(f"steps must be a whole number of 0 or more, not {steps}")
        steps, adjacency = int(steps), adjacency + adjacency.T
        graph = sparse.csr_array(adjacency[mask][:, mask] + sparse.eye_array(int(mask.sum()), dtype=bool))
        order = reverse_cuthill_mckee(graph, symmetric_mode=True) if mask.any() else np.empty(0, int)
        graph = graph[order][:, order]  # neighbours now lie close in memory
        self._n_vertices, self._vertices = len(mask), np.flatnonzero(mask)[order]
        sizes = np.diff(graph.indptr)
        self._polynomial, lowest = _power_series(steps, sizes.max(initial=2))
        # The averaging operator, its eigenvalues mapped from [lowest, 1] to [-1, 1]. Short weights make each row sum
        # to exactly 1 in float32; an error there would grow with every step.
        weights = np.round(2 / (1 - lowest) / sizes * 2**23) / 2**23
        factors = np.column_stack([weights, 1 - sizes * weights]).astype(np.float32)
        reach = np.abs(np.subtract(*graph.nonzero())).max(initial=1)
        self._operator = graph.indptr.astype(np.uint32), graph.indices.astype(np.uint32), factors, int(reach)

    def __call__(self, maps: ArrayLike, *, threads: int | None = None) -> np.ndarray:
        maps = np.atleast_1d(maps)
        if len(maps) != self._n_vertices:
            raise ValueError(f"maps have {len(maps):,} vertices, and the mask has {self._n_vertices:,}")
        columns = np.ascontiguousarray(maps, np.float32).reshape(len(maps), -1)
        smooth = np.zeros(columns.shape, np.float32)

        def smooth_lanes(firsts: np.ndarray) -> None:
            rows = aligned_zeros((3, len(self._vertices), LANES))
            for first in firsts:
                # The level is taken out, so that float32 rounds only the variation.
                level = columns[self._vertices[::97], first : first + LANES].mean(0)
                _gather(columns, self._vertices, first, level, rows[0])
                total = _evaluate(self._polynomial, rows, *self._operator)
                _scatter(total, level, smooth, self._vertices, first)

        firsts = np.arange(0, columns.shape[1], LANES)
        if len(self._vertices) and len(firsts):
            threads = min(threads or given_threads(), len(firsts))
            list(in_threads(smooth_lanes, np.array_split(firsts, threads), threads))
        return smooth.reshape(maps.shape)


def _power_series(steps: int, largest_ring: int) -> tuple[np.ndarray, float]:
    """Chebyshev coefficients of x**steps over the operator's eigenvalues; about half as many as steps at 10 mm."""
    lowest = 2 / largest_ring - 1  # Gershgorin's bound
    series = Chebyshev.interpolate(lambda x: x**steps, steps, domain=(lowest, 1)).coef
    tails = np.cumsum(np.abs(series[::-1]))[::-1]
    kept = series[tails > TOLERANCE]
    return (kept / kept.sum()).astype(np.float32), lowest


@numba.njit(cache=True, nogil=True)
def _gather(columns: np.ndarray, vertices: np.ndarray, first: int, level: np.ndarray, rows: np.ndarray) -> None:
    for row, vertex in enumerate(vertices):
        if len(level) == LANES:
            store(rows, row * LANES, load(columns, vertex * columns.shape[1] + first, LANES) - load(level, 0, LANES))
        else:
            for lane in range(len(level)):
                rows[row, lane] = columns[vertex, first + lane] - level[lane]


@numba.njit(cache=True, nogil=True)
def _scatter(rows: np.ndarray, level: np.ndarray, columns: np.ndarray, vertices: np.ndarray, first: int) -> None:
    for row, vertex in enumerate(vertices):
        if len(level) == LANES:
            store(columns, vertex * columns.shape[1] + first, load(rows, row * LANES, LANES) + load(level, 0, LANES))
        else:
            for lane in range(len(level)):
                columns[vertex, first + lane] = rows[row, lane] + level[lane]


@numba.njit(cache=True, nogil=True)
def _evaluate(
    polynomial: np.ndarray, rows: np.ndarray, starts: np.ndarray, rings: np.ndarray, factors: np.ndarray, reach: int
) -> np.ndarray:
    """The polynomial of the maps in ``rows[0]``, by Chebyshev's recurrence, whose terms take turns in two rows.

    No neighbour lies further than ``reach`` in memory. So each term follows the one before at that distance, in one
    sweep over the mesh, and finds it in the cache.
    """
    total = rows[2]
    for at in range(0, total.size, LANES):
        store(rows[1], at, zeros(LANES))
        store(total, at, load(rows[0], at, LANES) * polynomial[0])
    for front in range(0, len(total) + len(polynomial) * reach, reach):
        for degree in range(1, len(polynomial)):
            newer, older, first = rows[1 - degree % 2], rows[degree % 2], front - degree * reach
            twice, coefficient = np.float32(min(degree, 2)), polynomial[degree]
            for vertex in range(max(first, 0), min(first + reach, len(total))):
                row, at = np.uint32(vertex), vertex * LANES  # an unsigned index needs no test of its sign
                ring = zeros(LANES)
                start, stop = starts[row], starts[row + np.uint32(1)]
                if stop - start == USUAL_RING:  # a loop of fixed length is unrolled
                    for slot in range(USUAL_RING):
                        ring += load(newer, rings[start + np.uint32(slot)] * LANES, LANES)
                else:
                    for slot in range(start, stop):
                        ring += load(newer, rings[slot] * LANES, LANES)
                mean = ring * factors[row, 0] + load(newer, at, LANES) * factors[row, 1]
                term = mean * twice - load(older, at, LANES)
                store(older, at, term)
                store(total, at, load(total, at, LANES) + term * coefficient)
    return total
