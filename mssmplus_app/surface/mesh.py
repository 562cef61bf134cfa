"""Triangle meshes."""

from dataclasses import dataclass
from functools import cached_property

import numba
import numpy as np
from scipy import sparse


@dataclass(frozen=True, eq=False)
class Mesh:
    """``coordinates`` (n_vertices, 3) in mm, and ``faces`` (n_faces, 3), anticlockwise seen from outside."""

    coordinates: np.ndarray
    faces: np.ndarray

    @property
    def n_vertices(self) -> int:
        return len(self.coordinates)

    @cached_property
    def adjacency(self) -> sparse.csr_array:
        """Symmetric and boolean: which vertices share an edge."""
        edges = self.faces.ravel(), np.roll(self.faces, 1, axis=1).ravel()
        directed = sparse.csr_array((np.ones(self.faces.size, bool), edges), shape=(self.n_vertices,) * 2)
        return directed + directed.T

    @cached_property
    def face_areas(self) -> np.ndarray:
        return _face_areas(self.coordinates.astype(np.float64), self.faces)

    @cached_property
    def vertex_areas(self) -> np.ndarray:
        """A third of each incident face, in square millimetres."""
        return np.bincount(self.faces.ravel(), np.repeat(self.face_areas / 3, 3), self.n_vertices)

    def largest_piece(self, mask: np.ndarray) -> np.ndarray:
        """The largest connected part of a mask of vertices, as a mask."""
        _, pieces = sparse.csgraph.connected_components(self.adjacency[mask][:, mask])
        return np.isin(np.arange(self.n_vertices), np.flatnonzero(mask)[pieces == np.bincount(pieces).argmax()])


@numba.njit(cache=True, inline="always")
def face_normal(points: np.ndarray, faces: np.ndarray, face: int) -> tuple[float, float, float]:
    """For compiled loops: outward, and twice as long as the face is large."""
    a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
    ux, uy, uz = points[b, 0] - points[a, 0], points[b, 1] - points[a, 1], points[b, 2] - points[a, 2]
    vx, vy, vz = points[c, 0] - points[a, 0], points[c, 1] - points[a, 1], points[c, 2] - points[a, 2]
    return uy * vz - uz * vy, uz * vx - ux * vz, ux * vy - uy * vx


@numba.njit(cache=True, boundscheck=True)
def _face_areas(points: np.ndarray, faces: np.ndarray) -> np.ndarray:
    areas = np.empty(len(faces))
    for face in range(len(faces)):
        x, y, z = face_normal(points, faces, face)
        areas[face] = np.sqrt(x * x + y * y + z * z) / 2
    return areas
