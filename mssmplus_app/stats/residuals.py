"""What a linear model of the people leaves of each map at each vertex, summed while that row is in the cache.

``values`` are (n_vertices, n_maps, n_people), and ``basis`` is (k, n_people).
"""

import numba
import numpy as np

ANY_ORDER = {"reassoc", "contract"}  # lets a sum use vector instructions


def as_rows(columns: np.ndarray) -> np.ndarray:
    """From (n_people, k) to what these loops take."""
    return np.ascontiguousarray(columns.T, np.float32)


@numba.njit(cache=True, nogil=True, fastmath=ANY_ORDER)
def row_sums(values: np.ndarray, weights: np.ndarray, first: int, basis: np.ndarray, share: np.ndarray) -> tuple:
    """Each row's products with ``weights`` (n_sums, n_people), and its mean square residual, weighted by ``share``.

    The products from number ``first`` on are the coefficients of ``basis``.
    """
    _require(values.shape[2] == weights.shape[1] == basis.shape[1] == len(share))
    sums, squares = np.empty((*values.shape[:2], len(weights)), np.float32), np.empty(values.shape[:2], np.float32)
    residual = np.empty(values.shape[2], np.float32)
    for vertex, index in np.ndindex(squares.shape):
        row = values[vertex, index]
        for number in range(len(weights)):
            total = np.float32(0)
            for person in range(len(row)):
                total += row[person] * weights[number, person]
            sums[vertex, index, number] = total
        _subtract(row, sums[vertex, index, first:], basis, residual)
        total = np.float32(0)
        for person in range(len(row)):
            total += residual[person] * residual[person] * share[person]
        squares[vertex, index] = total
    return sums, squares


@numba.njit(cache=True, nogil=True, fastmath=ANY_ORDER)
def add_residuals(
    values: np.ndarray,
    coefficients: np.ndarray,
    basis: np.ndarray,
    factors: np.ndarray,
    totals: np.ndarray,
    places: np.ndarray,
) -> None:
    """Add each vertex's residuals, times its ``factors`` (n_vertices, n_maps), to ``totals`` at its place."""
    _require(_fits(values, coefficients, basis) and factors.shape == values.shape[:2] and len(places) == len(values))
    _require(totals.shape[1:] == values.shape[1:] and 0 <= places.min() <= places.max() < len(totals))
    residual = np.empty(values.shape[2], np.float32)
    for vertex, index in np.ndindex(factors.shape):
        _subtract(values[vertex, index], coefficients[vertex, index], basis, residual)
        total, factor = totals[places[vertex], index], factors[vertex, index]
        for person in range(len(residual)):
            total[person] += factor * residual[person]


@numba.njit(cache=True, nogil=True, fastmath=ANY_ORDER)
def group_moments(
    values: np.ndarray, coefficients: np.ndarray, basis: np.ndarray, groups: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Each group's mean and sample variance of the residuals: (2, n_groups, n_vertices, n_maps).

    ``groups`` are unsigned; people who are in none have the number after the last.
    """
    _require(_fits(values, coefficients, basis) and len(groups) == values.shape[2])
    moments = np.empty((2, len(counts), *values.shape[:2]), np.float32)
    residual, sums = np.empty(values.shape[2], np.float32), np.empty((len(counts) + 1, 2))
    for vertex, index in np.ndindex(values.shape[:2]):
        _subtract(values[vertex, index], coefficients[vertex, index], basis, residual)
        sums[:] = 0
        for person in range(len(groups)):
            value = np.float64(residual[person])
            sums[groups[person], 0] += value
            sums[groups[person], 1] += value * value
        for group, count in enumerate(counts):
            moments[0, group, vertex, index] = mean = sums[group, 0] / count
            moments[1, group, vertex, index] = max(sums[group, 1] - count * mean * mean, 0) / max(count - 1, 1)
    return moments


@numba.njit(cache=True, nogil=True, fastmath=ANY_ORDER)
def rescale_residuals(
    values: np.ndarray,
    coefficients: np.ndarray,
    basis: np.ndarray,
    groups: np.ndarray,
    shifts: np.ndarray,
    gains: np.ndarray,
) -> np.ndarray:
    """The values with each residual less its group's shift, times its gain; both (n_vertices, n_maps, n_groups)."""
    _require(_fits(values, coefficients, basis) and shifts.shape[:2] == gains.shape[:2] == values.shape[:2])
    result, residual = np.empty_like(values), np.empty(values.shape[2], np.float32)
    for vertex, index in np.ndindex(values.shape[:2]):
        row, shift, gain = values[vertex, index], shifts[vertex, index], gains[vertex, index]
        _subtract(row, coefficients[vertex, index], basis, residual)
        for person in range(len(groups)):
            change = (residual[person] - shift[groups[person]]) * gain[groups[person]] - residual[person]
            result[vertex, index, person] = row[person] + change
    return result


@numba.njit(cache=True)
def _fits(values: np.ndarray, coefficients: np.ndarray, basis: np.ndarray) -> bool:
    return coefficients.shape[:2] == values.shape[:2] and basis.shape == (coefficients.shape[2], values.shape[2])


@numba.njit(cache=True)
def _require(shapes_agree: bool) -> None:
    """The loops check no index."""
    if not shapes_agree:
        raise ValueError("The values do not have the vertices, maps or people of the model")


@numba.njit(cache=True, inline="always")
def _subtract(row: np.ndarray, coefficients: np.ndarray, basis: np.ndarray, residual: np.ndarray) -> None:
    for person in range(len(row)):
        residual[person] = row[person] - coefficients[0] * basis[0, person]
    for term in range(1, len(basis)):
        coefficient = coefficients[term]
        for person in range(len(row)):
            residual[person] -= coefficient * basis[term, person]
