"""From a person's mesh to a template's, through their registered spheres."""

import numba
import numpy as np

from mssmplus_app.surface.mesh import Mesh, check_mask, check_points

MAX_REACH = 6  # cells; a query that finds nothing this near is left to a k-d tree
DONOR_SHARE = 0.01  # a hole in a map is filled with means over this share of the valid vertices


def resample(
    values: np.ndarray, source: np.ndarray, target: np.ndarray, wanted: np.ndarray | None = None
) -> np.ndarray:
    """Average maps as ``mri_surf2surf`` does, by nearest neighbours in both directions.

    Parameters
    ----------
    values : shape (n_source, n_maps)
        NaN takes no part. A target left without a value takes that of the nearest source that has one.
    source, target : shape (n_source, 3), (n_target, 3)
        The vertices of the registered spheres.
    wanted : shape (n_target,), boolean
        The other targets get 0.

    Returns
    -------
    shape (n_target, n_maps), float32
        NaN only in a map that has no value anywhere.

    Examples
    --------
    >>> source, target = [[0, 0, 100], [0, 1, 100], [0, 0, -100]], [[0, 0, 100], [0, 0, -100]]
    >>> resample([[1], [2], [7]], source, target).ravel()
    array([1.5, 7. ], dtype=float32)
    """
    source, target, values = check_points(source, "source"), check_points(target, "target"), np.asarray(values)
    if values.ndim != 2 or len(values) != len(source) or not values.size or values.dtype.kind not in "fiub":
        raise ValueError(f"values must be numbers of shape ({len(source)}, n_maps), not {values.dtype} {values.shape}.")
    values = values if values.dtype == np.float64 else values.astype(np.float32, copy=False)
    wanted = None if wanted is None else check_mask(wanted, len(target), "wanted")
    chosen = nearest(source, target)
    unchosen = np.flatnonzero(np.bincount(chosen, minlength=len(source)) == 0)
    targets = np.concatenate([np.arange(len(target)), nearest(target, source[unchosen])])
    means = _means(values, np.concatenate([chosen, unchosen]), targets, len(target))
    if wanted is not None:
        means[~wanted] = 0
    _fill_gaps(means, values, source, target)
    return means


def _fill_gaps(means: np.ndarray, values: np.ndarray, source: np.ndarray, target: np.ndarray) -> None:
    gaps = np.unique(np.flatnonzero(np.isnan(means)) // means.shape[1])
    if not gaps.size:
        return
    known = ~np.isnan(values)
    # Most gaps are shared by all maps, so one search serves them together; what it leaves is done map by map.
    for maps in (slice(None), *(slice(column, column + 1) for column in range(means.shape[1]))):
        rows = gaps[np.isnan(means[gaps, maps]).any(axis=1)]
        if rows.size and (donors := np.flatnonzero(known[:, maps].any(axis=1))).size:
            donated = values[donors[nearest(source[donors], target[rows])], maps]
            means[rows, maps] = np.where(np.isnan(means[rows, maps]), donated, means[rows, maps])


def fill_holes(values: np.ndarray, holes: np.ndarray, usable: np.ndarray, sphere: Mesh) -> None:
    """Give the vertices of ``holes`` the mean of the nearest few square centimetres of ``usable`` vertices.

    The nearest vertex alone would spread its noise over the hole, where a model would take it for a finding.
    """
    from scipy.spatial import KDTree

    donors = np.flatnonzero(usable & ~holes & ~np.isnan(values).any(axis=1))
    donors = donors[:: 1 + len(donors) // 4000]
    if not donors.size:
        return
    ranks = np.arange(1 + int(DONOR_SHARE * len(donors))) + 1
    nearby = KDTree(sphere.coordinates[donors]).query(sphere.coordinates[holes], ranks)[1]
    values[holes] = sum(values[donors[column]] for column in nearby.T) / len(ranks)


def jacobian(white: Mesh, sphere: Mesh) -> np.ndarray:
    """How much registration stretched the surface at each vertex, relative to the whole, as in ``mris_jacobian``.

    Parameters
    ----------
    white, sphere : Mesh
        The same vertices before and after registration.

    Returns
    -------
    shape (n_vertices,), float32

    Examples
    --------
    >>> triangle = Mesh(np.eye(3), [[0, 1, 2]])
    >>> jacobian(triangle, Mesh(100 * triangle.coordinates, triangle.faces))
    array([1., 1., 1.], dtype=float32)
    """
    if white.n_vertices != sphere.n_vertices:
        raise ValueError(f"white has {white.n_vertices:,} vertices, but sphere has {sphere.n_vertices:,}.")
    before, after = white.vertex_areas, sphere.vertex_areas
    return (after / np.maximum(before, 1e-5) * (before.sum() / after.sum())).astype(np.float32)


def nearest(points: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """The index of each query's nearest point, exactly.

    For points that are spread over a surface, this grid is about 8 times as fast as SciPy's k-d tree
    (22 ms against 170 ms from a real hemisphere to fsaverage).
    """
    points = check_points(points, "points").astype(np.float32, copy=False)
    queries = check_points(queries, "queries").astype(np.float32, copy=False)
    if not points.size:
        raise ValueError("There must be at least one point.")
    low, cells = float(points.min()), min(int(np.sqrt(len(points)) / 4) + 1, 128)
    cell_mm = (float(points.max()) - low) / cells or 1.0
    found = _search(points, queries, low, cell_mm, cells)
    if (far := found < 0).any():
        from scipy.spatial import KDTree

        found[far] = KDTree(points, 64, balanced_tree=False, compact_nodes=False).query(queries[far])[1]
    return found


@numba.njit(cache=True, nogil=True)
def _search(points: np.ndarray, queries: np.ndarray, low: float, cell_mm: float, cells: int) -> np.ndarray:
    """Look in the cells that a box around the query touches, and widen it until it holds the best point's distance."""
    starts, order, binned = _sort_into_cells(points, low, cell_mm, cells)
    found = np.full(len(queries), -1)
    for query in range(len(queries)):
        x, y, z = np.float64(queries[query, 0]), np.float64(queries[query, 1]), np.float64(queries[query, 2])
        reach, best, winner = 0.25 * cell_mm, np.inf, -1
        while reach <= MAX_REACH * cell_mm:
            first, last = _cell(z - reach, low, cell_mm, cells), _cell(z + reach, low, cell_mm, cells)
            for i in range(_cell(x - reach, low, cell_mm, cells), _cell(x + reach, low, cell_mm, cells) + 1):
                for j in range(_cell(y - reach, low, cell_mm, cells), _cell(y + reach, low, cell_mm, cells) + 1):
                    row = (i * cells + j) * cells
                    for slot in range(starts[row + first], starts[row + last + 1]):
                        squared = (binned[slot, 0] - x) ** 2 + (binned[slot, 1] - y) ** 2 + (binned[slot, 2] - z) ** 2
                        if squared < best:
                            best, winner = squared, slot
            if np.sqrt(best) <= reach:
                found[query] = order[winner]
                break
            reach = min(np.sqrt(best), 2 * reach)
    return found


@numba.njit(cache=True)
def _sort_into_cells(points: np.ndarray, low: float, cell_mm: float, cells: int) -> tuple:
    """Where each cell starts, and the points' indices and coordinates in the order of the cells."""
    homes, starts = np.zeros(len(points), np.int64), np.zeros(cells**3 + 1, np.int32)
    for point in range(len(points)):
        for axis in range(3):
            homes[point] = homes[point] * cells + _cell(np.float64(points[point, axis]), low, cell_mm, cells)
        starts[homes[point]] += 1
    for cell in range(cells**3):
        starts[cell + 1] += starts[cell]
    order, binned = np.empty(len(points), np.int32), np.empty_like(points)
    for point in range(len(points) - 1, -1, -1):
        starts[homes[point]] -= 1
        order[starts[homes[point]]] = point
        for axis in range(3):
            binned[starts[homes[point]], axis] = points[point, axis]
    return starts, order, binned


@numba.njit(cache=True, error_model="numpy")
def _cell(coordinate: float, low: float, cell_mm: float, cells: int) -> int:
    return int(min(max((coordinate - low) * (1 / cell_mm), 0.0), cells - 1.0))


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _means(values: np.ndarray, sources: np.ndarray, targets: np.ndarray, n_targets: int) -> np.ndarray:
    sums = np.zeros((n_targets, values.shape[1]), np.float32)
    counts = np.zeros_like(sums)
    for pair in range(len(sources)):
        source, target = sources[pair], targets[pair]
        for column in range(values.shape[1]):
            if not np.isnan(values[source, column]):
                sums[target, column] += values[source, column]
                counts[target, column] += 1
    sums /= counts
    return sums
