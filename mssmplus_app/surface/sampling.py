"""Intensities along the white surface's normals, as FreeSurfer's ``mri_vol2surf`` reads them."""

from dataclasses import dataclass

import numba
import numpy as np

from mssmplus_app.features import GRAY_FRACTIONS, WHITE_DEPTHS_MM
from mssmplus_app.surface.mesh import Mesh, face_normal

METHODS = ("trilinear", "nearest")
GRAY, WHITE = GRAY_FRACTIONS.index(0.4), WHITE_DEPTHS_MM.index(1.0)  # the samples that stand for each tissue
# In a real scan, the ratios at 200,000 vertices lay between 0.5 and 2.4 times their median.
RATIO_FACTOR = 3
DARKEST_WHITE = 0.2  # of the median, which is far more than a bias field takes
LEAST_BLANK_SHARE = 0.001  # of a hemisphere's cortex: about a square centimetre


@dataclass(frozen=True, eq=False)
class Volume:
    """A 3D image in the frame of the surfaces.

    Parameters
    ----------
    voxels : 3D array
    voxel_to_mm : array of shape (4, 4)
        From zero-based voxel indices to the surfaces' coordinates. For FreeSurfer's surfaces this is nibabel's
        ``header.get_vox2ras_tkr()``.

    Examples
    --------
    >>> Volume(np.ones((4, 4, 4)), np.diag([2, 2, 2, 1])).to_voxels(np.array([[2, 4, 6]]))
    array([[1., 2., 3.]])
    """

    voxels: np.ndarray
    voxel_to_mm: np.ndarray

    def __post_init__(self) -> None:
        voxels, affine = np.asarray(self.voxels), np.asarray(self.voxel_to_mm, float)
        if voxels.ndim != 3 or not voxels.size or voxels.dtype.kind not in "fiub":
            raise ValueError(f"voxels must be a 3D array of numbers, not {voxels.dtype} of shape {voxels.shape}.")
        if affine.shape != (4, 4) or not np.isfinite(affine).all() or np.linalg.matrix_rank(affine) < 4:
            raise ValueError("voxel_to_mm must be a (4, 4) affine that can be inverted.")
        is_usual = voxels.dtype in (np.uint8, np.float32, np.float64)  # each other type would be compiled anew
        object.__setattr__(self, "voxels", voxels if is_usual else voxels.astype(np.float32))
        object.__setattr__(self, "voxel_to_mm", affine)

    @property
    def voxel_mm(self) -> np.ndarray:
        return np.linalg.norm(self.voxel_to_mm[:3, :3], axis=0)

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

    def blanks(self, white: Mesh, cortex: np.ndarray) -> np.ndarray:
        """A mask of the larger patches of cortex where the image shows no tissue, as after a defacer's cut."""
        gray, deep = self.gray[:, GRAY], self.white[:, WHITE]
        is_flat = (gray == deep) & (self.gray[:, 0] == deep) & (self.gray[:, -1] == deep)
        blank, least = cortex & (np.isnan(gray + deep) | is_flat), LEAST_BLANK_SHARE * np.count_nonzero(cortex)
        if np.count_nonzero(blank) < least:
            return np.zeros_like(blank)
        pieces = white.pieces(blank)
        blank &= np.bincount(pieces)[pieces] >= least
        # An image that was resampled after the cut is dimmed beside it, too.
        return cortex & (white.adjacency @ (white.adjacency @ blank) | blank)


def sample_profiles(volume: Volume, white: Mesh, thickness_mm: np.ndarray, *, method: str = "trilinear") -> Profiles:
    """Sample gray matter at four depths and white matter at two, along each vertex's normal.

    A sample is invalid when it lies outside the volume, or touches a voxel that is not a positive, finite number.
    So is white matter that is nearly black, and gray matter whose ratio to it is absurd for this image.

    Parameters
    ----------
    volume : Volume
    white : Mesh
    thickness_mm : array of shape (n_vertices,)
    method : {"trilinear", "nearest"}

    Returns
    -------
    Profiles
        Its ``contrast`` holds the eight ratios of each vertex.

    Examples
    --------
    >>> darker_upwards = Volume(np.tile(100.0 - 10 * np.arange(8), (4, 4, 1)), np.eye(4))
    >>> flat = Mesh([[1, 1, 2], [2, 1, 2], [1, 2, 2]], [[0, 1, 2]])
    >>> sample_profiles(darker_upwards, flat, [2.5, 2.5, 2.5]).gray[0]
    array([75., 70., 65., 60.], dtype=float32)
    """
    if np.shape(thickness_mm) != (white.n_vertices,):
        raise ValueError(f"thickness_mm must have the shape ({white.n_vertices},), not {np.shape(thickness_mm)}.")
    depths_mm = np.empty((white.n_vertices, len(GRAY_FRACTIONS) + len(WHITE_DEPTHS_MM)))
    depths_mm[:, : len(GRAY_FRACTIONS)] = np.outer(thickness_mm, GRAY_FRACTIONS)
    depths_mm[:, len(GRAY_FRACTIONS) :] = np.negative(WHITE_DEPTHS_MM)
    samples = _sample_along_normals(volume, white, depths_mm, method, lowest=0.0)
    gray, deep = np.hsplit(samples, [len(GRAY_FRACTIONS)])
    some_gray, some_deep = gray[::8, GRAY], deep[::8, WHITE]
    _discard_absurd(samples, len(GRAY_FRACTIONS), median(some_deep), median(some_gray / some_deep))
    return Profiles(gray, deep)


def sample_along_normals(volume: Volume, mesh: Mesh, depths_mm: np.ndarray, *, method: str = "trilinear") -> np.ndarray:
    """Read a volume at any depths along each vertex's normal.

    Parameters
    ----------
    volume : Volume
    mesh : Mesh
    depths_mm : array of shape (n_vertices, n_depths)
        Positive outwards.
    method : {"trilinear", "nearest"}

    Returns
    -------
    shape (n_vertices, n_depths), float32
        NaN outside the volume, and beside a voxel that is not finite.

    Examples
    --------
    >>> heights = Volume(np.tile(np.arange(8.0), (4, 4, 1)), np.eye(4))
    >>> flat = Mesh([[1, 1, 2], [2, 1, 2], [1, 2, 2]], [[0, 1, 2]])
    >>> sample_along_normals(heights, flat, [[-0.5, 9]] * 3)[0]
    array([1.5, nan], dtype=float32)
    """
    depths_mm = np.ascontiguousarray(depths_mm, float)
    if depths_mm.ndim != 2 or len(depths_mm) != mesh.n_vertices:
        raise ValueError(f"depths_mm must have the shape ({mesh.n_vertices}, n_depths), not {depths_mm.shape}.")
    return _sample_along_normals(volume, mesh, depths_mm, method, lowest=-np.inf)


def _sample_along_normals(volume: Volume, mesh: Mesh, depths_mm: np.ndarray, method: str, lowest: float) -> np.ndarray:
    if method not in METHODS:
        raise ValueError(f"method must be 'trilinear' or 'nearest', not {method!r}.")
    steps = vertex_normals(mesh) @ np.linalg.inv(volume.voxel_to_mm)[:3, :3].T
    return _sample(volume.voxels, volume.to_voxels(mesh.coordinates), steps, depths_mm, method == "nearest", lowest)


def vertex_normals(mesh: Mesh) -> np.ndarray:
    """(n_vertices, 3), outward: the normalised sum of the faces' unit normals, as in FreeSurfer 7; else 0."""
    return _normals(mesh.coordinates.astype(np.float64), mesh.faces)


def median(values: np.ndarray) -> float:
    """Of the finite values; NaN if there is none."""
    known = np.sort(values[np.isfinite(values)])  # a vectorised sort is quicker than np.median's selection
    return float(known[len(known) // 2]) if len(known) else np.nan


@numba.njit(cache=True, nogil=True)
def _discard_absurd(samples: np.ndarray, n_gray: int, usual_white: float, usual_ratio: float) -> None:
    for v in range(len(samples)):
        for w in range(n_gray, samples.shape[1]):
            if samples[v, w] < DARKEST_WHITE * usual_white:
                samples[v, w] = np.nan
            usual_gray = usual_ratio * samples[v, w]
            for g in range(n_gray):
                if samples[v, g] < usual_gray / RATIO_FACTOR or samples[v, g] > usual_gray * RATIO_FACTOR:
                    samples[v, g] = np.nan


@numba.njit(cache=True, nogil=True)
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


@numba.njit(cache=True, nogil=True)
def _sample(
    voxels: np.ndarray, starts: np.ndarray, steps: np.ndarray, depths: np.ndarray, nearest: bool, lowest: float
) -> np.ndarray:
    """A sample is NaN if a voxel that has a share in it is not finite, or not above ``lowest``."""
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
                x, y, z = min(int(x + 0.5), nx - 1), min(int(y + 0.5), ny - 1), min(int(z + 0.5), nz - 1)
            samples[v, d] = _trilinear(voxels, max(x, 0.0), max(y, 0.0), max(z, 0.0), lowest)
    return samples


@numba.njit(cache=True)
def _trilinear(voxels: np.ndarray, x: float, y: float, z: float, lowest: float) -> float:
    (nx, ny, nz), i, j, k = voxels.shape, int(x), int(y), int(z)
    # On a voxel's centre its neighbour has no share, and is not looked at.
    next_i, next_j, next_k = min(i + (x > i), nx - 1), min(j + (y > j), ny - 1), min(k + (z > k), nz - 1)
    total = 0.0
    for kk, wz in ((k, k + 1 - z), (next_k, z - k)):
        for jj, wy in ((j, j + 1 - y), (next_j, y - j)):
            here, beside = voxels[i, jj, kk], voxels[next_i, jj, kk]
            if not (here > lowest and beside > lowest):
                return np.nan
            total += wz * wy * ((i + 1 - x) * here + (x - i) * beside)
    return total if np.isfinite(total) else np.nan
