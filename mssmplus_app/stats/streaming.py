"""Features too large for memory, read a block of vertices at a time."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np
import torch

from mssmplus_app.stats.tensors import as_tensor

READ_VALUES = 2**25  # 128 MB of float32
CACHE_VALUES = 2**20  # 4 MB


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
    if isinstance(features, np.ndarray):
        yield slice(0, n_vertices), features
        return
    every = list(spans(n_vertices, READ_VALUES // (n_maps * n_people)))
    with ThreadPoolExecutor(1) as reader:  # the disk fetches the next span while this one is worked on
        ahead = None
        for following, span in enumerate(every, 1):
            values = ahead.result() if ahead else features[span]
            ahead = reader.submit(features.__getitem__, every[following]) if following < len(every) else None
            yield span, values


def blocks(features: Features) -> Iterator[tuple[slice, torch.Tensor]]:
    """Spans of vertices that stay in a processor's cache, with their values, which the caller must not change."""
    for outer, read in reads(features):
        for inner in spans(len(read), CACHE_VALUES // read[0].size):
            yield slice(outer.start + inner.start, outer.start + inner.stop), as_tensor(read[inner])
