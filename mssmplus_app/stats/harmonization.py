"""ComBat (Johnson, Li and Rabinovic 2007), fitted on some people and applied to others without their diagnosis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import pad

from mssmplus_app.stats.design import Design, least_squares_projector
from mssmplus_app.stats.residuals import as_rows, group_moments, rescale_residuals, row_sums
from mssmplus_app.stats.streaming import Features, blocks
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
        basis, weights = as_rows(np.column_stack([np.ones(len(people)), kept])), as_rows(pooled)
        coefficients = torch.empty(*features.shape[:2], len(basis))

        def fit_span(span: slice, values: torch.Tensor) -> torch.Tensor:
            sums, _ = row_sums(values.numpy(), weights, 0, basis[:1], basis[0])
            return coefficients[span].copy_(torch.from_numpy(sums))

        sites = np.where(np.isin(np.arange(len(people)), rows), _positions(site_of, names), len(names))
        means, variances = _site_moments(features, fit_span, basis, sites, counts)
        spread = torch.einsum("s,svf->vf", as_float32((counts - 1) / len(rows)), variances).sqrt()
        spread *= inverse_spread(spread, coefficients[..., 0]) > 0
        none = torch.empty(0, *spread.shape)
        blank = cls(column, [], design, coefficients[..., :-1].contiguous(), spread, none, none)
        return blank._with_sites(names, counts, means, variances)

    def adapted(self, features: Features, controls: pd.DataFrame) -> "ComBat":
        """A copy that also knows the sites of these controls."""
        site_of = controls[self.column].to_numpy(str)
        names, counts = np.unique(site_of, return_counts=True)
        basis, sites = as_rows(self.design.matrix(controls, intercept=True)), _positions(site_of, names)
        moments = _site_moments(features, lambda span, _: self.coefficients[span], basis, sites, counts)
        return self._with_sites(names, counts, *moments)

    def corrector(self, people: pd.DataFrame) -> Callable[[slice, torch.Tensor], torch.Tensor]:
        """A function that harmonises these people's values (n_vertices, n_maps, n_people) on a span of vertices."""
        basis = as_rows(self.design.matrix(people, intercept=True))
        present, sites = np.unique(_positions(people[self.column].to_numpy(str), self.sites), return_inverse=True)
        known, groups = present[present < len(self.sites)], sites.astype(np.uint32)

        def correct(span: slice, values: torch.Tensor) -> torch.Tensor:
            shifts, gains = (
                pad(each[:, span][known].permute(1, 2, 0), (0, 1), value=neutral).contiguous().numpy()
                for each, neutral in ((self.shifts, 0), (self.gains, 1))
            )
            arrays = values.contiguous().numpy(), self.coefficients[span].contiguous().numpy()
            return torch.from_numpy(rescale_residuals(*arrays, basis, groups, shifts, gains))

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


def _positions(site_of: np.ndarray, names: Sequence[str] | np.ndarray) -> np.ndarray:
    """Of each person's site among ``names``; after the last if it is not there."""
    return pd.Index(names, dtype=object).get_indexer(site_of) % (len(names) + 1)


def _site_moments(
    features: Features,
    coefficients: Callable[[slice, torch.Tensor], torch.Tensor],
    basis: np.ndarray,
    sites: np.ndarray,
    counts: np.ndarray,
) -> torch.Tensor:
    """Each site's mean and sample variance of the residuals, as (2, n_sites, n_vertices, n_maps)."""
    moments, groups = np.empty((2, len(counts), *features.shape[:2]), np.float32), sites.astype(np.uint32)
    for span, values in blocks(features):
        own = coefficients(span, values).contiguous().numpy()
        moments[:, :, span] = group_moments(values.numpy(), own, basis, groups, counts)
    return torch.from_numpy(moments)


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
