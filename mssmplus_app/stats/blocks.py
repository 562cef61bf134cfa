"""Features too large for memory, read a block of vertices at a time."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch

from mssmplus_app.stats.tensors import as_tensor

READ_VALUES = 2**25
CACHE_VALUES = 2**20


class Features(Protocol):
    """Finite values of shape (n_vertices, n_maps, n_people) that can be sliced by vertex. A NumPy array will do."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, vertices: slice, /) -> np.ndarray: ...


def spans(length: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + max(step, 1), length)) for start in range(0, length, max(step, 1)))


def reads(features: Features) -> Iterator[tuple[slice, np.ndarray]]:
    """Spans of vertices, long enough for a disk to stream, with their values."""
    n_vertices, n_maps, n_people = features.shape
    for span in spans(n_vertices, READ_VALUES // (n_maps * n_people)):
        yield span, features[span]


def blocks(features: Features) -> Iterator[tuple[slice, torch.Tensor]]:
    """Spans of vertices that stay in a processor's cache, with their values, which the caller must not change."""
    for outer, read in reads(features):
        for inner in spans(len(read), CACHE_VALUES // read[0].size):
            yield slice(outer.start + inner.start, outer.start + inner.stop), as_tensor(read[inner])
