"""Triangle meshes."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numba
import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from scipy import sparse


def check_points(points: ArrayLike, name: str) -> np.ndarray:
    """Finite (n_points, 3) coordinates, as floats in the machine's byte order, which compiled loops need."""
    array = np.asarray(points)
    if array.ndim != 2 or array.shape[1] != 3 or array.dtype.kind not in "fiu":
        raise ValueError(f"{name} must be numbers of shape (n, 3), not {array.dtype} of shape {array.shape}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but some are NaN or infinite.")
    return np.ascontiguousarray(array, np.float32 if array.dtype.itemsize <= 4 else np.float64)


def check_mask(mask: ArrayLike, length: int, name: str) -> np.ndarray:
    """A boolean for each vertex. Zeros and ones will do, but a list of vertex numbers is refused."""
    array = np.asarray(mask)
    if array.shape != (length,) or (array.dtype != bool and not np.isin(array, (0, 1)).all()):
        raise ValueError(f"{name} must hold True or False for each of the {length:,} vertices.")
    return array.astype(bool, copy=False)


@dataclass(frozen=True, eq=False)
class Mesh:
    """A surface of triangles.

    Parameters
    ----------
    coordinates : array of shape (n_vertices, 3)
        In millimetres.
    faces : integer array of shape (n_faces, 3)
        Each triangle's vertices, counted from 0 and anticlockwise when seen from outside. Both arrays can come
        straight from ``nibabel.freesurfer.read_geometry``.

    Examples
    --------
    >>> Mesh([[0, 0, 0], [3, 0, 0], [0, 2, 0]], [[0, 1, 2]]).vertex_areas
    array([1., 1., 1.])
    """

    coordinates: np.ndarray
    faces: np.ndarray

    def __post_init__(self) -> None:
        coordinates, faces = check_points(self.coordinates, "coordinates"), np.asarray(self.faces)
        if faces.ndim != 2 or faces.shape[1] != 3 or faces.dtype.kind not in "iu":
            raise ValueError(f"faces must be integers of shape (n, 3), not {faces.dtype} of shape {faces.shape}.")
        faces = np.ascontiguousarray(faces, np.int32 if np.can_cast(faces.dtype, np.int32) else np.int64)
        if faces.size and not 0 <= faces.min() <= faces.max() < len(coordinates):
            raise ValueError(f"a face names a vertex that does not exist; there are {len(coordinates):,}")
        object.__setattr__(self, "coordinates", coordinates)
        object.__setattr__(self, "faces", faces)

    @property
    def n_vertices(self) -> int:
        return len(self.coordinates)

    @cached_property
    def adjacency(self) -> "sparse.csr_array":
        """Symmetric and boolean: which vertices share an edge."""
        from scipy import sparse  # measuring a sound scan does not need it

        edges = self.faces.ravel(), np.roll(self.faces, 1, axis=1).ravel()
        directed = sparse.csr_array((np.ones(self.faces.size, bool), edges), shape=(self.n_vertices,) * 2)
        return directed + directed.T

    @cached_property
    def face_areas(self) -> np.ndarray:
        """In square millimetres."""
        return _face_areas(self.coordinates.astype(np.float64), self.faces)

    @cached_property
    def vertex_areas(self) -> np.ndarray:
        """A third of each incident face, in square millimetres."""
        return np.bincount(self.faces.ravel(), np.repeat(self.face_areas / 3, 3), self.n_vertices)

    def pieces(self, mask: np.ndarray) -> np.ndarray:
        """Number the connected parts of a mask of vertices from 1. The other vertices get 0."""
        from scipy.sparse.csgraph import connected_components

        mask, numbers = check_mask(mask, self.n_vertices, "mask"), np.zeros(self.n_vertices, int)
        numbers[mask] = 1 + connected_components(self.adjacency[mask][:, mask])[1]
        return numbers

    def largest_piece(self, mask: np.ndarray) -> np.ndarray:
        """The largest connected part of a mask of vertices, as a mask."""
        pieces = self.pieces(mask)
        return pieces == 1 + np.bincount(pieces, minlength=2)[1:].argmax()


@numba.njit(cache=True, inline="always")
def face_normal(points: np.ndarray, faces: np.ndarray, face: int) -> tuple[float, float, float]:
    """For compiled loops: outward, and twice as long as the face is large."""
    a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
    ux, uy, uz = points[b, 0] - points[a, 0], points[b, 1] - points[a, 1], points[b, 2] - points[a, 2]
    vx, vy, vz = points[c, 0] - points[a, 0], points[c, 1] - points[a, 1], points[c, 2] - points[a, 2]
    return uy * vz - uz * vy, uz * vx - ux * vz, ux * vy - uy * vx


@numba.njit(cache=True, nogil=True)
def _face_areas(points: np.ndarray, faces: np.ndarray) -> np.ndarray:
    areas = np.empty(len(faces))
    for face in range(len(faces)):
        x, y, z = face_normal(points, faces, face)
        areas[face] = np.sqrt(x * x + y * y + z * z) / 2
    return areas
