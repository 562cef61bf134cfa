"""The statistic of a labelling whose PLS is refitted, for every labelling and feature set on a tile of vertices.

At a vertex let Z be the residualised, standardised maps, y a residualised labelling of unit length, d = Z'y and
C = Z'Z. The squared correlation of y with its own PLS score Zd is (d'd)² / (d'Cd). With one map that is the GLM.
"""

from collections.abc import Iterator, Sequence

import numba
import numpy as np
import torch
from torch import Tensor

from mssmplus_app.stats.streaming import spans
from mssmplus_app.stats.tensors import product
from mssmplus_app.surface.vectors import aligned_zeros, load, store, zeros

LANES = 64  # labellings that are worked out together; their number must be a multiple of it
PRODUCT_VALUES = {"cpu": 3 * 2**19, "cuda": 2**25}  # of one product: on a processor it should stay in the cache


def refitted_r2(
    residuals: Tensor,
    basis: Tensor | None,
    labellings: Tensor,
    scales: np.ndarray,
    grams: np.ndarray,
    sets: Sequence[Sequence[int]],
    r2: np.ndarray,
) -> None:
    """Fill ``r2`` (n_sets, n_vertices, n_labellings).

    A vertex's Z is its row of ``basis`` times ``residuals`` (n_rows, n_maps, n_people), times its ``scales``
    (n_vertices, n_maps). ``grams`` (n_vertices, n_maps, n_maps) are its C.
    """
    ends, members = np.cumsum([len(maps) for maps in sets], dtype=np.uint32), np.concatenate(sets).astype(np.uint32)
    d = aligned_zeros((grams.shape[1], LANES))
    forms = grams * (2 - np.eye(grams.shape[1], dtype=np.float32))  # each pair of maps is visited once
    for first, products in _products(residuals, basis, labellings):
        _fill(_on_host(products), d, scales, forms, members, ends, r2, first)


def _products(residuals: Tensor, basis: Tensor | None, labellings: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Runs of labellings: the first one's number, and their products with the maps, (n_vertices, n_maps, n)."""
    n_rows, n_maps, _ = residuals.shape
    n_vertices = n_rows if basis is None else len(basis)
    step = max(PRODUCT_VALUES[residuals.device.type] // (n_vertices * n_maps * LANES), 1) * LANES
    if basis is None:
        for run in spans(len(labellings), step):
            yield run.start, product(residuals.flatten(0, 1), labellings[run]).view(n_vertices, n_maps, -1)
        return
    by_map = residuals.transpose(0, 1).flatten(0, 1)
    for outer in spans(len(labellings), 8 * step):
        coefficients = product(labellings[outer], by_map).view(-1, n_maps, n_rows).transpose(0, 1)
        for run in spans(coefficients.shape[1], step):
            spread = product(basis, coefficients[:, run].flatten(0, 1))
            yield outer.start + run.start, spread.view(n_vertices, n_maps, -1)


def _on_host(values: Tensor) -> np.ndarray:
    if values.is_cuda:  # pinned memory is filled several times faster
        values = torch.empty(values.shape, pin_memory=True).copy_(values)
    return values.contiguous().numpy()


@numba.njit(cache=True, nogil=True)
def _fill(
    products: np.ndarray,
    d: np.ndarray,
    scales: np.ndarray,
    forms: np.ndarray,
    members: np.ndarray,
    ends: np.ndarray,
    r2: np.ndarray,
    first: int,
) -> None:
    n_vertices, n_maps, n_labellings = products.shape
    for vertex in range(n_vertices):
        for lane in range(0, n_labellings, LANES):
            for i in range(n_maps):
                own = load(products, (vertex * n_maps + i) * n_labellings + lane, LANES)
                store(d, i * LANES, own * scales[vertex, i])
            start = np.uint32(0)
            for number, end in enumerate(ends):
                dd, dcd = zeros(LANES), zeros(LANES) + 1e-30
                for slot in range(start, end):
                    i, cd = members[slot], zeros(LANES)
                    for earlier in range(start, slot + np.uint32(1)):
                        cd += load(d, members[earlier] * LANES, LANES) * forms[vertex, i, members[earlier]]
                    own = load(d, i * LANES, LANES)
                    dd, dcd = dd + own * own, dcd + own * cd
                store(r2, (number * r2.shape[1] + vertex) * r2.shape[2] + first + lane, dd * dd / dcd)
                start = end
