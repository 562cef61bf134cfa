"""Schaer's local gyrification index: how much pial surface lies under a patch of the brain's outer envelope."""

import heapq

import numba
import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from skimage.measure import marching_cubes

from mssmplus_app.surface.mesh import Mesh
from mssmplus_app.surface.sampling import vertex_normals
from mssmplus_app.threads import given_threads, in_threads

CLOSING_RADIUS_MM = 7.5
SMOOTHING_STEPS = 30
PATCH_RADIUS_MM = 25.0
PATCH_SPACING_MM = 8.0
WIDTHS_MM = (30, 300)  # a patch must not swallow the surface, nor the grid the memory


def local_gyrification(pial: Mesh) -> np.ndarray:
    """Compute the local gyrification index of one hemisphere.

    Parameters
    ----------
    pial : Mesh
        A closed surface in one piece, in millimetres.

    Returns
    -------
    shape (n_vertices,), float32
        1 where the surface is smooth, and up to about 5 over the insula. A vertex takes the mean of the patches that
        hold it, weighted by its nearness to their axes, or 0 if there is no such patch.

    Examples
    --------
    >>> sphere = cohort.template.hemispheres[0].sphere
    >>> index = local_gyrification(Mesh(0.3 * sphere.coordinates, sphere.faces))
    >>> round(float(np.median(index)), 1)
    1.0
    """
    if not isinstance(pial, Mesh):
        raise TypeError(f"pial must be a Mesh, such as Mesh(coordinates, faces), not {type(pial).__name__}.")
    _check(pial)
    pial = Mesh(pial.coordinates.astype(np.float64), pial.faces)
    outer = outer_surface(pial)
    beneath = KDTree(pial.coordinates).query(outer.coordinates)[1]
    normals = vertex_normals(outer)

    def patch(centre: int) -> tuple[np.ndarray, np.ndarray, float]:
        outer_area, perimeter = _outer_patch(outer, centre)
        pial_area, inside = _pial_patch(pial, beneath[perimeter], outer.coordinates[centre])
        off_axis = np.cross(pial.coordinates[inside] - outer.coordinates[centre], normals[centre])
        return inside, 1 / (1 + np.linalg.norm(off_axis, axis=1)), pial_area / outer_area

    centres = np.unique(outer.coordinates // PATCH_SPACING_MM, axis=0, return_index=True)[1]
    sums, weights = np.zeros((2, pial.n_vertices))
    for inside, weight, ratio in in_threads(patch, centres, given_threads()):
        sums[inside] += weight * ratio
        weights[inside] += weight
    return np.divide(sums, weights, out=sums, where=weights > 0).astype(np.float32)


def outer_surface(pial: Mesh) -> Mesh:
    """The envelope that a ball rolling over the surface traces, found on a 1 mm grid and smoothed."""
    points = np.vstack([pial.coordinates, pial.coordinates[pial.faces].mean(axis=1)])
    margin = CLOSING_RADIUS_MM + 2
    origin = points.min(axis=0) - margin
    empty = np.ones(np.ceil(np.ptp(points, axis=0) + 2 * margin + 1).astype(int), bool)
    empty[tuple((points - origin).round().astype(int).T)] = False
    # Closing by two distance transforms costs the same for any ball.
    spaces, _ = ndimage.label(ndimage.distance_transform_edt(empty) > CLOSING_RADIUS_MM)
    depth = ndimage.distance_transform_edt(spaces != spaces[0, 0, 0])
    coordinates, faces, *_ = marching_cubes(depth, CLOSING_RADIUS_MM + 0.5, gradient_direction="ascent")
    return _smoothed(_without_islands(Mesh(coordinates + origin, faces)))


def _check(pial: Mesh) -> None:
    widths = np.ptp(pial.coordinates, axis=0)
    if not np.all((widths >= WIDTHS_MM[0]) & (widths <= WIDTHS_MM[1])):
        raise ValueError(f"The surface measures {' by '.join(f'{mm:.0f}' for mm in widths)} mm, so it is no hemisphere")
    if (pieces := connected_components(pial.adjacency)[0]) > 1:
        raise ValueError(f"The surface falls into {pieces:,} pieces, so it is no hemisphere")


def _without_islands(mesh: Mesh) -> Mesh:
    kept = mesh.largest_piece(np.ones(mesh.n_vertices, bool))
    return Mesh(mesh.coordinates[kept], (np.cumsum(kept) - 1)[mesh.faces[kept[mesh.faces[:, 0]]]])


def _smoothed(mesh: Mesh) -> Mesh:
    ring = mesh.adjacency + sparse.eye_array(mesh.n_vertices)
    coordinates, sizes = mesh.coordinates, ring.sum(axis=1)[:, None]
    for _ in range(SMOOTHING_STEPS):
        coordinates = ring @ coordinates / sizes
    return Mesh(coordinates, mesh.faces)


def _outer_patch(outer: Mesh, centre: int) -> tuple[float, np.ndarray]:
    """The area within the patch radius that is connected to the centre, and its perimeter as (n_edges, 2) vertices."""
    distances = cdist(outer.coordinates[[centre]], outer.coordinates)[0]
    near = np.flatnonzero(distances <= PATCH_RADIUS_MM)
    _, pieces = connected_components(outer.adjacency[near][:, near], directed=False)
    fence = np.zeros(outer.n_vertices, bool)
    fence[near[pieces == pieces[near == centre]]] = True
    inside = _enclosed(outer, fence, distances)  # with the tip of any lobe that the patch encircles
    corners = inside.view(np.uint8)[outer.faces]
    n_inside = corners[:, 0] + corners[:, 1] + corners[:, 2]
    rim = n_inside == 2
    return outer.face_areas[n_inside == 3].sum(), outer.faces[rim][corners[rim] == 1].reshape(-1, 2)


def _pial_patch(pial: Mesh, perimeter: np.ndarray, centre_mm: np.ndarray) -> tuple[float, np.ndarray]:
    """The area and the vertices that are enclosed when each pair of the perimeter is joined across the sulci."""
    fence = _shortest_paths(pial.adjacency.indptr, pial.adjacency.indices, pial.coordinates, perimeter)
    inside = np.flatnonzero(_enclosed(pial, fence, cdist([centre_mm], pial.coordinates)[0]))
    return pial.vertex_areas[inside] @ (1 - fence[inside] / 2), inside


def _enclosed(mesh: Mesh, fence: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Mask of the fence and of all that it cuts off from the far side of the mesh."""
    posts = np.flatnonzero(fence)
    far_mm = (distances[posts].max(initial=0) + distances.max()) / 2
    return _cut_off(mesh.adjacency.indptr, mesh.adjacency.indices, posts, distances, far_mm)


@numba.njit(cache=True, nogil=True)
def _cut_off(
    starts: np.ndarray, neighbours: np.ndarray, posts: np.ndarray, distances: np.ndarray, far_mm: float
) -> np.ndarray:
    """Search from beside each post, always from the furthest vertex, so that a way out is found in few steps."""
    inside, outside = np.zeros(len(distances), np.bool_), np.zeros(len(distances), np.bool_)
    inside[posts] = True
    for post in posts:
        for seed in neighbours[starts[post] : starts[post + 1]]:
            if inside[seed] or outside[seed]:
                continue
            inside[seed], seen, frontier, escaped = True, [seed], [(-distances[seed], seed)], False
            while frontier and not escaped:
                vertex = heapq.heappop(frontier)[1]
                for other in neighbours[starts[vertex] : starts[vertex + 1]]:
                    if outside[other] or distances[other] > far_mm:
                        escaped = True
                    if not (inside[other] or outside[other]):
                        inside[other] = True
                        seen.append(other)
                        heapq.heappush(frontier, (-distances[other], other))
            for vertex in seen:
                inside[vertex], outside[vertex] = not escaped, escaped
    return inside


@numba.njit(cache=True, nogil=True)
def _shortest_paths(starts: np.ndarray, neighbours: np.ndarray, points: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Mask of the vertices on a shortest path between each pair, by A* search."""
    on_path, search = np.zeros(len(points), np.bool_), np.full(len(points), -1, np.int32)
    lengths, previous = np.empty(len(points)), np.empty(len(points), np.int64)
    for number, (source, target) in enumerate(pairs):
        search[source], lengths[source], frontier = number, 0, [(0.0, source)]
        while frontier[0][1] != target:
            least, vertex = heapq.heappop(frontier)
            if least > lengths[vertex] + _distance(points, vertex, target):  # it was reached by a shorter way since
                continue
            for other in neighbours[starts[vertex] : starts[vertex + 1]]:
                further = lengths[vertex] + _distance(points, vertex, other)
                if search[other] != number or further < lengths[other]:
                    search[other], lengths[other], previous[other] = number, further, vertex
                    heapq.heappush(frontier, (further + _distance(points, other, target), np.int64(other)))
        on_path[source] = True
        while target != source:
            on_path[target], target = True, previous[target]
    return on_path


@numba.njit(cache=True, inline="always")
def _distance(points: np.ndarray, a: int, b: int) -> float:
    x, y, z = points[a, 0] - points[b, 0], points[a, 1] - points[b, 1], points[a, 2] - points[b, 2]
    return np.sqrt(x * x + y * y + z * z)
