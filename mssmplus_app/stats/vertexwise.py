"""Each vertex's statistic beside its own permutations, a tile at a time."""

import threading
from collections.abc import Sequence

import numpy as np
import torch
from scipy import stats

from mssmplus_app.stats.labellings import Labellings
from mssmplus_app.stats.refitting import refitted_r2
from mssmplus_app.stats.streaming import spans
from mssmplus_app.stats.tensors import as_tensor, inverse_spread, product
from mssmplus_app.surface.vectors import aligned_zeros

TIE = 1 - 1e-5  # statistics closer than this differ by rounding
Columns = dict[str, np.ndarray]  # what is kept of one feature set, vertex after vertex


def joined(parts: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


class Vertexwise:
    """Tests ``sets`` of map positions. Several threads may call it at once."""

    def __init__(self, labellings: Labellings, sets: Sequence[Sequence[int]], map_scales: np.ndarray, p: float) -> None:
        self.labellings, self.map_scales, self._kept = labellings, map_scales.astype(np.float32), threading.local()
        self.sets = [np.arange(len(map_scales))[list(maps)].tolist() for maps in sets]
        t, n = stats.t.isf(p / 2, labellings.degrees_of_freedom), len(labellings.rows)
        self._least_r2 = np.array(t**2 / (t**2 + labellings.degrees_of_freedom), np.float32)  # of one map
        self._highest_failing = n - 1 - int(p * n + 1e-9)  # of several, as a rank among the labellings

    def __call__(self, rows: np.ndarray, basis: np.ndarray | None, usable: np.ndarray | bool) -> list[Columns]:
        """For each set, from a tile's ``rows`` (n_rows, n_maps, n_people) and their ``basis``."""
        device = self.labellings.rows.device
        residuals, levels = self.labellings.residualize(as_tensor(rows).to(device))
        spread = None if basis is None else as_tensor(basis).to(device)
        grams, observed = self._moments(residuals, spread)
        lengths = grams.diagonal(dim1=1, dim2=2).sqrt()
        unit = inverse_spread(lengths, levels if spread is None else spread @ levels).cpu().numpy() * usable
        scales, correlations, r2 = unit * self.map_scales, observed.cpu().numpy() * unit, self._table(len(unit))
        scaled = grams.cpu().numpy() * scales[:, :, None] * scales[:, None, :]
        refitted_r2(residuals, spread, self.labellings.padded, scales, scaled, self.sets, r2)
        columns = []
        for maps, own in zip(self.sets, r2[:, : len(unit), : len(self.labellings.rows)], strict=True):
            tested = unit[:, maps].min(1) > 0
            own[~tested] = 0
            ranks = joined([self._rank(own[some], len(maps)) for some in spans(len(own), 16)])  # within the cache
            r = correlations[:, maps] * tested[:, None]
            columns.append(ranks | {"tested": tested, "correlations": r, "weights": r * self.map_scales[maps]})
        return columns

    def _table(self, n_vertices: int) -> np.ndarray:
        """Each thread keeps its own, since fresh memory would cost as much as filling it."""
        if not hasattr(self._kept, "r2") or self._kept.r2.shape[1] < n_vertices:
            self._kept.r2 = aligned_zeros((len(self.sets), n_vertices, len(self.labellings.padded)))
        return self._kept.r2

    def _moments(self, residuals: torch.Tensor, basis: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        """At each vertex, the products of its maps with each other and with the observed labelling."""
        observed = residuals @ self.labellings.rows[0]
        if basis is None:
            return residuals @ residuals.mT, observed
        by_column = residuals.flatten(1).T.contiguous()
        pieces = (product(some, by_column).view(-1, *residuals.shape[1:]) for some in basis.split(128))
        return torch.cat([values @ values.mT for values in pieces]), basis @ observed

    def _rank(self, r2: np.ndarray, n_maps: int) -> Columns:
        """For (n_vertices, n_labellings): how many labellings reach the observed value, and which ones pass."""
        place = self._highest_failing
        passed = r2 > (self._least_r2 if n_maps == 1 else np.partition(r2, place, axis=1)[:, place, None])
        vertices, passes = np.divmod(np.flatnonzero(passed), r2.shape[1])
        return {
            "r2": r2[:, 0],
            "as_large": (r2 >= r2[:, :1] * TIE).view(np.uint8).sum(1, dtype=np.int32),
            "observed_passes": passed[:, 0].copy(),
            "pass_counts": np.bincount(vertices, minlength=len(r2)),
            "passes": passes.astype(np.int32),
        }
