"""Smoothed maps, held as a few coefficients for each tile of the surface.

Smoothing by 10 mm leaves about 80 independent patterns on 512 neighbouring vertices of fsaverage. Anything linear in
the people, such as the product with ten thousand labellings, can be done on their coefficients and spread afterwards.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mssmplus_app.surface.mesh import check_points
from mssmplus_app.surface.smoothing import Smoother
from mssmplus_app.threads import given_threads, in_threads

TILE_SIZE, PIECE_SIZE = 512, 64  # the vertices of a tile with a basis are listed in compact pieces
PROBES, SPARE_PROBES = 256, 48  # the patterns are found in smoothed noise, of which some maps must be left over
TOLERANCE = 1e-5  # the share of its spread that smoothed noise may lose; float32 loses a third as much


@dataclass(frozen=True)
class Tile:
    """The values at ``vertices`` are ``basis`` (n_vertices, n_rows) times the ``rows`` of the coefficients.

    Without a basis, the rows are the values themselves.
    """

    vertices: np.ndarray
    rows: slice
    basis: np.ndarray | None = None


def plain_tiles(n_vertices: int, size: int = TILE_SIZE) -> list[Tile]:
    """Consecutive vertices, as they are."""
    ends = [(first, min(first + size, n_vertices)) for first in range(0, n_vertices, size)]
    return [Tile(np.arange(*each), slice(*each)) for each in ends]


def smooth_tiles(smoothers: Sequence[Smoother], points: np.ndarray, n_people: int) -> list[Tile]:
    """Tiles for whatever one of ``smoothers`` returns, with a basis where it saves work. They depend on no data.

    Parameters
    ----------
    smoothers : sequence of Smoother
    points : shape (n_vertices, 3)
        They should be near each other only if they are so along the surface, as on a sphere.
    n_people : int

    Returns
    -------
    list of Tile

    Examples
    --------
    >>> from scipy import sparse
    >>> line, points = sparse.eye_array(512, k=1), np.arange(512)[:, None] * [1, 0, 0]
    >>> smoother = Smoother(line, np.ones(512), steps=400)
    >>> tiles = smooth_tiles([smoother], points, n_people=200)
    >>> len(compress(smoother(np.ones((512, 200))), tiles)) < 100
    True
    """
    points = check_points(points, "points")
    most = min(PROBES - SPARE_PROBES, n_people * TILE_SIZE // (n_people + TILE_SIZE))
    if most < 100:  # finding the patterns would take longer than they save
        return plain_tiles(len(points))
    rng, probes = np.random.default_rng(0), np.zeros((len(points), PROBES), np.float32)
    for smoother in smoothers:
        probes += smoother(rng.standard_normal(probes.shape, np.float32))
    pieces, tiles, first = _bisect(points, np.arange(len(points)), TILE_SIZE), [], 0
    pieces = [np.concatenate(_bisect(points, vertices, PIECE_SIZE)) for vertices in pieces]
    bases = in_threads(lambda vertices: _patterns(probes[vertices], most), pieces, given_threads())
    for vertices, basis in zip(pieces, bases, strict=True):
        n_rows = len(vertices) if basis is None else basis.shape[1]
        tiles.append(Tile(vertices, slice(first, first := first + n_rows), basis))
    return tiles


def compress(smooth: np.ndarray, tiles: Sequence[Tile]) -> np.ndarray:
    """From smoothed maps to their coefficients. ``smooth_tiles`` has an example.

    Parameters
    ----------
    smooth : shape (n_vertices, ...)
    tiles : sequence of Tile

    Returns
    -------
    ndarray, shape (n_rows, ...)
    """
    if len(smooth) != (n_vertices := sum(len(tile.vertices) for tile in tiles)):
        raise ValueError(f"the maps have {len(smooth):,} vertices, and the tiles have {n_vertices:,}")
    columns = smooth.reshape(len(smooth), -1)
    coefficients = np.empty((tiles[-1].rows.stop, columns.shape[1]), np.float32)
    for tile in tiles:
        own = columns[tile.vertices]
        coefficients[tile.rows] = own if tile.basis is None else tile.basis.T @ own
    return coefficients.reshape(-1, *smooth.shape[1:])


def _bisect(points: np.ndarray, vertices: np.ndarray, size: int) -> list[np.ndarray]:
    """Compact pieces, cut across their longest axis. All but one are full."""
    if len(vertices) <= size:
        return [vertices]
    own = points[vertices]
    ordered = vertices[np.argsort(own[:, np.ptp(own, axis=0).argmax()], kind="stable")]
    half = max(len(vertices) // size // 2, 1) * size
    return _bisect(points, ordered[:half], size) + _bisect(points, ordered[half:], size)


def _patterns(probes: np.ndarray, most: int) -> np.ndarray | None:
    """Orthonormal columns that span the probes, or None if that takes more than ``most``."""
    probes = probes.astype(np.float64)
    energies, axes = np.linalg.eigh(probes.T @ probes)
    rank = np.count_nonzero(np.cumsum(energies) > TOLERANCE**2 * energies.sum())
    if not 0 < rank <= most * len(probes) / TILE_SIZE:
        return None
    return (probes @ (axes[:, -rank:] / np.sqrt(energies[-rank:]))).astype(np.float32)
