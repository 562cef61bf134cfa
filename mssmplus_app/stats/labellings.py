"""The diagnosis and its permutations, freed of the covariates."""

import numpy as np
import torch
from scipy import linalg

from mssmplus_app.stats.refitting import LANES
from mssmplus_app.stats.streaming import spans
from mssmplus_app.stats.tensors import as_float32, inverse_spread


class Labellings:
    """``rows`` (1 + count, n_people) have unit length, and the observed one first; ``padded`` adds rows of zeros."""

    def __init__(
        self,
        labels: np.ndarray,
        covariates: np.ndarray | None,
        strata: np.ndarray | None,
        count: int,
        rng: np.random.Generator,
        device: torch.device,
    ) -> None:
        n = len(labels)
        nuisance = linalg.orth(np.column_stack([np.ones(n), np.empty((n, 0)) if covariates is None else covariates]))
        residual = labels - nuisance @ (nuisance.T @ labels)
        self.degrees_of_freedom, self.length = n - nuisance.shape[1] - 1, float(np.linalg.norm(residual))
        if self.degrees_of_freedom < 1 or not self.length > 1e-6:
            raise ValueError("the covariates leave no difference between the groups to test")
        self._nuisance, shuffled = as_float32(nuisance, device), _shuffles(residual, strata, count, rng)
        self.padded = torch.zeros(-(-len(shuffled) // LANES) * LANES, n, device=device)
        self.rows = self.padded[: len(shuffled)]
        for some in spans(len(shuffled), 1024):
            residuals, levels = self.residualize(as_float32(shuffled[some], device))
            self.rows[some] = residuals * inverse_spread(residuals.norm(dim=1), levels)[:, None]

    def residualize(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """What the covariates leave along the last axis, and the length of the mean, which sets its rounding."""
        mean = values.mean(-1, keepdim=True)
        rows = (values - mean).flatten(0, -2)
        residuals = rows.addmm_(rows @ self._nuisance, self._nuisance.T, alpha=-1).view(values.shape)
        return residuals, mean[..., 0] * values.shape[-1] ** 0.5


def _shuffles(values: np.ndarray, strata: np.ndarray | None, count: int, rng: np.random.Generator) -> np.ndarray:
    """``values`` and then ``count`` permutations of them within each stratum."""
    rows = np.tile(values.astype(np.float32), (count + 1, 1))
    strata = np.zeros(len(values)) if strata is None else np.asarray(strata)
    for stratum in np.unique(strata):
        rows[1:, strata == stratum] = rng.permuted(rows[1:, strata == stratum], axis=1)
    return rows
