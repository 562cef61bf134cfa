"""Features too large for memory, read a block of vertices at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

READ_VALUES = 2**24  # enough for the disk to stream
CACHE_VALUES = 2**20  # few enough to stay in a processor's cache


class Features(Protocol):
    """Finite values of shape (n_vertices, n_maps, n_people) that can be sliced by vertex. A NumPy array will do."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, vertices: slice, /) -> np.ndarray: ...


def spans(length: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + max(step, 1), length)) for start in range(0, length, max(step, 1)))


def blocks(
    features: Features, device: torch.device | str = "cpu", size: int | None = None
) -> Iterator[tuple[slice, torch.Tensor]]:
    """Each span of ``size`` vertices with its float32 values, which the caller must not change."""
    n_vertices, n_maps, n_people = features.shape
    read = READ_VALUES // (n_maps * n_people)
    size = max(1, size or (CACHE_VALUES // (n_maps * n_people) if torch.device(device).type == "cpu" else read))
    for outer in spans(n_vertices, max(1, read // size) * size):
        values = torch.from_numpy(np.require(features[outer], np.float32, ["C", "W"])).to(device)
        for inner in spans(len(values), size):
            yield slice(outer.start + inner.start, outer.start + inner.stop), values[inner]


def product(rows: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """``rows @ others.T`` for large float32 matrices."""
    if rows.is_cuda or not torch.backends.mkldnn.is_available():
        return rows @ others.T
    # As a 1x1 convolution it goes to oneDNN, which unlike MKL uses all of an AMD processor: nearly twice the speed.
    kernels = others.contiguous()[:, :, None, None]
    image = rows.contiguous()[None, :, None, :].permute(0, 3, 1, 2)
    return torch.mkldnn_convolution(image, kernels, None, (0, 0), (1, 1), (1, 1), 1)[0, :, :, 0].T


@contextmanager
def own_threads() -> Iterator[int]:
    """The number of torch's threads, for the caller to start. Meanwhile torch and BLAS compute on one each."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1, "blas"):
            yield threads
    finally:
        torch.set_num_threads(threads)


def as_float32(values: ArrayLike, device: torch.device | str = "cpu") -> torch.Tensor:
    return torch.tensor(np.ascontiguousarray(values), dtype=torch.float32, device=device)


def inverse_spread(spread: torch.Tensor, level: torch.Tensor) -> torch.Tensor:
    """1 / spread, and 0 where all that varies around ``level`` is float32 rounding."""
    return torch.where(spread > 1e-5 * level.abs() + 1e-20, 1 / spread, 0)


def standard_scaling(scores: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The centre and ``inverse_spread`` along ``dim``, of scores that come from standardised maps."""
    spread, centre = torch.std_mean(scores, dim)
    return centre, inverse_spread(spread, centre.abs() + 0.1)  # near 0 they still carry the rounding of those maps
