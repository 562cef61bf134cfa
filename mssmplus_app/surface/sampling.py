"""Intensities along the white surface's normals, as FreeSurfer's ``mri_vol2surf`` reads them."""

from dataclasses import dataclass

import numba
import numpy as np

from mssmplus_app.features import GRAY_FRACTIONS, WHITE_DEPTHS_MM
from mssmplus_app.surface.mesh import Mesh, face_normal


@dataclass(frozen=True, eq=False)
class Volume:
    """A 3D image, and the (4, 4) affine from its zero-based voxel indices to the frame of the surfaces."""

    voxels: np.ndarray
    voxel_to_mm: np.ndarray

    def to_voxels(self, points_mm: np.ndarray) -> np.ndarray:
        inverse = np.linalg.inv(self.voxel_to_mm)
        return points_mm @ inverse[:3, :3].T + inverse[:3, 3]


@dataclass(frozen=True, eq=False)
class Profiles:
    """(n_vertices, n_depths) intensities at ``GRAY_FRACTIONS`` and ``WHITE_DEPTHS_MM``; NaN where invalid."""

    gray: np.ndarray
    white: np.ndarray

    @property
    def contrast(self) -> np.ndarray:
        """(n_vertices, 8): gray over white, in the order of ``CONTRAST_MAPS``."""
        return np.repeat(self.gray, self.white.shape[1], axis=1) / np.tile(self.white, self.gray.shape[1])


def sample_profiles(volume: Volume, white: Mesh, thickness_mm: np.ndarray, *, method: str = "trilinear") -> Profiles:
    """A sample is invalid when it lies outside the volume, or is not a positive, finite number."""
    depths_mm = np.empty((white.n_vertices, len(GRAY_FRACTIONS) + len(WHITE_DEPTHS_MM)))
    depths_mm[:, : len(GRAY_FRACTIONS)] = np.outer(thickness_mm, GRAY_FRACTIONS)
    depths_mm[:, len(GRAY_FRACTIONS) :] = np.negative(WHITE_DEPTHS_MM)
    samples = sample_along_normals(volume, white, depths_mm, method=method)
    samples[(samples <= 0) | np.isinf(samples)] = np.nan
    return Profiles(*np.hsplit(samples, [len(GRAY_FRACTIONS)]))


def sample_along_normals(volume: Volume, mesh: Mesh, depths_mm: np.ndarray, *, method: str = "trilinear") -> np.ndarray:
    """Float32 intensities at ``depths_mm`` (n_vertices, n_depths), positive outwards; NaN outside the volume.

    ``method`` is ``trilinear`` or ``nearest``.
    """
    if method not in ("trilinear", "nearest"):
        raise ValueError(f"method is {method!r}, not 'trilinear' or 'nearest'")
    if volume.voxels.ndim != 3 or depths_mm.ndim != 2 or len(depths_mm) != mesh.n_vertices:
        raise ValueError(f"Need a 3D volume and ({mesh.n_vertices}, n_depths) depths")
    steps = vertex_normals(mesh) @ np.linalg.inv(volume.voxel_to_mm)[:3, :3].T
    return _sample(volume.voxels, volume.to_voxels(mesh.coordinates), steps, depths_mm, method == "nearest")


def vertex_normals(mesh: Mesh) -> np.ndarray:
    """(n_vertices, 3), outward: the normalised sum of the faces' unit normals, as in FreeSurfer 7; else 0."""
    if mesh.faces.min() < 0 or mesh.faces.max() >= mesh.n_vertices:
        raise ValueError("A face names a vertex that does not exist")
    return _normals(mesh.coordinates.astype(np.float64), mesh.faces)


@numba.njit(cache=True)
def _normals(points: np.ndarray, faces: np.ndarray) -> np.ndarray:
    sums = np.zeros_like(points)
    for face in range(len(faces)):
        normal = _unit(*face_normal(points, faces, face))
        for corner in range(3):
            for axis in range(3):
                sums[faces[face, corner], axis] += normal[axis]
    for v in range(len(sums)):
        sums[v, 0], sums[v, 1], sums[v, 2] = _unit(sums[v, 0], sums[v, 1], sums[v, 2])
    return sums


@numba.njit(cache=True)
def _unit(x: float, y: float, z: float) -> tuple[float, float, float]:
    length = np.sqrt(x * x + y * y + z * z)
    return (x / length, y / length, z / length) if length > 0 else (0.0, 0.0, 0.0)


@numba.njit(cache=True)
def _sample(voxels: np.ndarray, starts: np.ndarray, steps: np.ndarray, depths: np.ndarray, nearest: bool) -> np.ndarray:
    samples = np.full(depths.shape, np.nan, np.float32)
    nx, ny, nz = voxels.shape
    for v in range(depths.shape[0]):
        for d in range(depths.shape[1]):
            x = starts[v, 0] + depths[v, d] * steps[v, 0]
            y = starts[v, 1] + depths[v, d] * steps[v, 1]
            z = starts[v, 2] + depths[v, d] * steps[v, 2]
            if not (-0.5 < x < nx - 0.5 and -0.5 < y < ny - 0.5 and -0.5 < z < nz - 0.5):  # NaN is outside too
                continue
            if nearest:  # halves round up, not to the even neighbour
                samples[v, d] = voxels[min(int(x + 0.5), nx - 1), min(int(y + 0.5), ny - 1), min(int(z + 0.5), nz - 1)]
            else:
                samples[v, d] = _trilinear(voxels, max(x, 0.0), max(y, 0.0), max(z, 0.0))
    return samples


@numba.njit(cache=True)
def _trilinear(voxels: np.ndarray, x: float, y: float, z: float) -> float:
    (nx, ny, nz), i, j, k = voxels.shape, int(x), int(y), int(z)
    total = 0.0
    for kk, wz in ((k, k + 1 - z), (min(k + 1, nz - 1), z - k)):
        for jj, wy in ((j, j + 1 - y), (min(j + 1, ny - 1), y - j)):
            total += wz * wy * ((i + 1 - x) * voxels[i, jj, kk] + (x - i) * voxels[min(i + 1, nx - 1), jj, kk])
    return total
