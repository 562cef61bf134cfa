"""One family of one scan, read from its two files, with what is missing filled in."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from mssmplus_app.dataset.formats import read_maps
from mssmplus_app.dataset.template import Hemisphere, Template
from mssmplus_app.errors import InputError
from mssmplus_app.features import FAMILIES

MAX_MISSING_SHARE = 0.05
MAX_VALUE = 1e6


def read_family(paths: Sequence[Path], family: str, template: Template, values: np.ndarray) -> np.ndarray:
    """Fill ``values`` (n_maps, n_cortex) with finite numbers. Returns the cortex vertices that lacked one."""
    sides = zip(paths, template, strict=True)
    missing = [_read_side(path, family, side, values[:, template.spans[side.hemi]]) for path, side in sides]
    return np.flatnonzero(np.concatenate(missing))


def announce(paths: Iterable[Path]) -> None:
    """Let the disk fetch files while others are decoded."""
    for path in paths:
        with suppress(OSError, AttributeError), path.open("rb") as file:  # reading it will tell what is wrong
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)


def _read_side(path: Path, family: str, side: Hemisphere, values: np.ndarray) -> np.ndarray:
    arrays, names = read_maps(path), FAMILIES[family].maps
    if len(arrays) == len(names) == 1:
        arrays = dict(zip(names, arrays.values(), strict=True))
    if not set(names) <= set(arrays) or any(arrays[name].size != side.n_vertices for name in names):
        raise InputError(f"{path.name} should hold {', '.join(names)}, with {side.n_vertices:,} values each")
    missing = np.zeros(values.shape[1], bool)
    for row, name in zip(values, names, strict=True):
        row[:] = arrays[name].ravel()[side.cortex]
        missing |= ~(np.abs(row) < MAX_VALUE)
        if not FAMILIES[family].is_signed:
            missing |= row == 0
    if missing.mean() > MAX_MISSING_SHARE:
        raise InputError(f"{path.name} has no valid value at {missing.mean():.0%} of the cortex")
    if missing.any():
        _fill_from_neighbours(values, missing.copy(), side)
    return missing


def _fill_from_neighbours(values: np.ndarray, missing: np.ndarray, side: Hemisphere) -> None:
    """From the scan's own values alone, so that a person scores the same in any company."""
    values[:, missing] = 0
    while missing.any():
        gaps = np.flatnonzero(missing)
        neighbours = side.cortex_adjacency[gaps]
        counts = neighbours @ (~missing).astype(np.float32)
        if not counts.any():  # an island
            values[:, gaps] = np.median(values[:, ~missing], axis=1, keepdims=True)
            return
        values[:, gaps] = (neighbours @ values.T).T / np.maximum(counts, 1)
        missing[gaps] = counts == 0
