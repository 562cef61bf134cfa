"""ComBat (Johnson, Li and Rabinovic 2007), fitted on some people and applied to others without their diagnosis."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from mssmplus_app.stats.age import least_squares_projector
from mssmplus_app.stats.blocks import Features, blocks
from mssmplus_app.stats.design import Design
from mssmplus_app.stats.tensors import as_float32, inverse_spread

MIN_SITE_SIZE = 5  # below this a site's mean is mostly its people's own, and would put their data in a saved model


@dataclass(frozen=True)
class ComBat:
    """Each site's shift and gain at each vertex and map. A small or unknown site is left as it is."""

    column: str
    sites: list[str]
    design: Design
    coefficients: torch.Tensor  # (n_vertices, n_maps, k): what a control with these covariates measures
    spread: torch.Tensor  # (n_vertices, n_maps): pooled over the sites
    shifts: torch.Tensor  # (n_sites, n_vertices, n_maps), in the maps' units
    gains: torch.Tensor  # the same shape

    @classmethod
    def fit(cls, features: Features, people: pd.DataFrame, rows: np.ndarray, column: str, design: Design) -> "ComBat":
        """Fit on ``rows``. Their ``label`` is a covariate, so that a site with more cases keeps its disease."""
        site_of = people[column].to_numpy(str)
        names, counts = np.unique(site_of[rows], return_counts=True)
        membership = (site_of[:, None] == names).astype(float)
        kept = np.column_stack([design.matrix(people), people["label"].fillna(0)])
        projector = least_squares_projector(np.hstack([membership, kept]), rows)
        # From each site's own intercept to their mean, weighted by size.
        pooled = np.column_stack([projector[:, : len(names)] @ counts / len(rows), projector[:, len(names) :]])
        basis, to_coefficients = as_float32(np.column_stack([np.ones(len(people)), kept])), as_float32(pooled)
        coefficients = torch.empty(*features.shape[:2], basis.shape[1])

        def residuals(span: slice, values: torch.Tensor) -> torch.Tensor:
            coefficients[span] = values @ to_coefficients
            return values - coefficients[span] @ basis.T

        means, variances = _site_moments(features, site_of, rows, names, residuals)
        spread = torch.einsum("s,svf->vf", as_float32((counts - 1) / len(rows)), variances).sqrt()
        spread *= inverse_spread(spread, coefficients[..., 0]) > 0
        none = torch.empty(0, *spread.shape)
        blank = cls(column, [], design, coefficients[..., :-1].contiguous(), spread, none, none)
        return blank._with_sites(names, counts, means, variances)

    def adapted(self, features: Features, controls: pd.DataFrame) -> "ComBat":
        """A copy that also knows the sites of these controls."""
        site_of = controls[self.column].to_numpy(str)
        names, counts = np.unique(site_of, return_counts=True)
        basis = as_float32(self.design.matrix(controls, intercept=True))
        moments = _site_moments(
            features, site_of, np.arange(len(controls)), names, lambda span, x: x - self.coefficients[span] @ basis.T
        )
        return self._with_sites(names, counts, *moments)

    def corrector(self, people: pd.DataFrame) -> Callable[[slice, torch.Tensor], torch.Tensor]:
        """A function that harmonises these people's values (n_vertices, n_maps, n_people) on a span of vertices."""
        basis = as_float32(self.design.matrix(people, intercept=True))
        member = people[self.column].to_numpy(str)[None, :] == np.array(self.sites, str)[:, None]
        present = torch.from_numpy(np.flatnonzero(member.any(1)))
        membership = as_float32(member)[present]

        def correct(span: slice, values: torch.Tensor) -> torch.Tensor:
            shift = self.shifts[:, span][present].permute(1, 2, 0) @ membership
            extra_gain = (self.gains[:, span][present] - 1).permute(1, 2, 0) @ membership
            moved = values - shift
            return moved.addcmul_(moved - self.coefficients[span] @ basis.T, extra_gain)

        return correct

    def of_maps(self, maps: list[int]) -> "ComBat":
        sliced = {name: getattr(self, name)[:, maps] for name in ("coefficients", "spread")}
        return replace(self, **sliced, shifts=self.shifts[..., maps], gains=self.gains[..., maps])

    def _with_sites(
        self, names: np.ndarray, counts: np.ndarray, means: torch.Tensor, variances: torch.Tensor
    ) -> "ComBat":
        large = np.flatnonzero(counts >= MIN_SITE_SIZE)
        others = [index for index, site in enumerate(self.sites) if site not in names[large]]
        shifts, gains = torch.zeros(len(large), *self.spread.shape), torch.ones(len(large), *self.spread.shape)
        for slot, site in enumerate(large):
            for index, spread in enumerate(self.spread.T):
                varies = spread > 0
                sd = spread[varies]
                shift, variance = _shrink(
                    means[site, varies, index] / sd, variances[site, varies, index] / sd**2, counts[site]
                )
                shifts[slot, varies, index], gains[slot, varies, index] = shift * sd, variance.rsqrt()
        return replace(
            self,
            sites=[*(self.sites[index] for index in others), *names[large].tolist()],
            shifts=torch.cat([self.shifts[others], shifts]),
            gains=torch.cat([self.gains[others], gains]),
        )


def _site_moments(
    features: Features,
    site_of: np.ndarray,
    rows: np.ndarray,
    names: np.ndarray,
    residuals: Callable[[slice, torch.Tensor], torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each site's mean and sample variance of the residuals, as (n_sites, n_vertices, n_maps)."""
    membership = as_float32((site_of[:, None] == names) & np.isin(np.arange(len(site_of)), rows)[:, None])
    counts = membership.sum(0)
    means, variances = torch.empty(2, len(names), *features.shape[:2])
    for span, values in blocks(features):
        residual = residuals(span, values)
        mean = residual @ membership / counts
        variance = (residual - mean @ membership.T).square_() @ membership / (counts - 1).clamp(min=1)
        means[:, span], variances[:, span] = mean.permute(2, 0, 1), variance.permute(2, 0, 1)
    return means, variances


def _shrink(means: torch.Tensor, variances: torch.Tensor, n: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Empirical Bayes estimates for one site and map, under a normal and an inverse-gamma prior over the vertices."""
    if len(means) < 2:
        return torch.zeros_like(means), torch.ones_like(means)
    prior_mean, prior_variance = means.mean(), means.var()
    shape = 2 + variances.mean() ** 2 / variances.var().clamp(min=1e-12)
    rate = variances.mean() * (shape - 1)
    shift, variance = means, variances.clamp(min=1e-6)
    for _ in range(30):
        shift = (n * prior_variance * means + variance * prior_mean) / (n * prior_variance + variance)
        squares = (n - 1) * variances + n * (means - shift) ** 2
        previous, variance = variance, ((squares / 2 + rate) / (n / 2 + shape - 1)).clamp(min=1e-6)
        if (variance / previous - 1).abs().max() < 1e-5:
            break
    return shift, variance
