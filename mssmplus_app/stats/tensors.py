"""Float32 arithmetic in torch that the statistics and the models share."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

from mssmplus_app.threads import in_threads


def as_tensor(values: np.ndarray) -> torch.Tensor:
    """Float32, and no copy if it can be helped."""
    return torch.from_numpy(np.require(values, np.float32, ["C", "W"]))


def product(rows: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """``rows @ others.T`` for large float32 matrices."""
    if not torch.backends.mkldnn.is_available():
        return rows @ others.T
    # As a 1x1 convolution it goes to oneDNN, which unlike MKL uses all of an AMD processor: nearly twice the speed.
    kernels = others.contiguous()[:, :, None, None]
    image = rows.contiguous()[None, :, None, :].permute(0, 3, 1, 2)
    return torch.mkldnn_convolution(image, kernels, None, (0, 0), (1, 1), (1, 1), 1)[0, :, :, 0].T


@contextmanager
def own_threads() -> Iterator[Callable[[Callable, Iterable], Iterator]]:
    """Gives ``in_threads`` with as many as torch would use. Meanwhile torch and BLAS compute on one each."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1, "blas"):
            # A new thread takes up torch's setting, and hands it to MKL, only once it asks for it.
            yield partial(in_threads, threads=threads, start=torch.get_num_threads)
    finally:
        torch.set_num_threads(threads)


def as_float32(values: ArrayLike) -> torch.Tensor:
    return torch.tensor(np.ascontiguousarray(values), dtype=torch.float32)


def inverse_spread(spread: torch.Tensor, level: torch.Tensor) -> torch.Tensor:
    """1 / spread, and 0 where all that varies around ``level`` is float32 rounding."""
    return torch.where(spread > 1e-5 * level.abs() + 1e-20, 1 / spread, 0)


def standard_scaling(scores: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The centre and ``inverse_spread`` along ``dim``, of scores that come from standardised maps."""
    spread, centre = torch.std_mean(scores, dim)
    return centre, inverse_spread(spread, centre.abs() + 0.1)  # near 0 they still carry the rounding of those maps
