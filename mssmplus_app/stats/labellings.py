"""The tested variable and its random stand-ins, freed of the covariates.

A *labelling* is one such vector of unit length. How the stand-ins are drawn decides when the test is valid:

``flip``
    Each person's value keeps its size and gets a random sign. A person who weighs much in the observed comparison
    weighs as much in every random one, so the null holds however the noise differs between people, places and sites.
``mix``
    A permutation of the values, plus a smaller share of flipped ones. It is for a comparison that rests on so few
    people that their signs have too few patterns.
``permute``
    The values are permuted, and nothing else. It is valid only if everyone's noise is alike.

With the first two, each person's maps are also scaled to one size. That makes people alike enough to be swapped, and
keeps one noisy scan from hiding an effect.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import linalg

from mssmplus_app.stats.streaming import spans
from mssmplus_app.stats.tensors import as_float32, inverse_spread

LANES = 64  # labellings that are worked out together
RANDOMIZATIONS = ("auto", "flip", "mix", "permute")
FEWEST_TO_FLIP = 15  # with fewer people, flipping found the caudate's planted effects much less often than permuting
FLIPPED_SHARE = 0.15  # of a mix's variance; more is safer if spread differs locally, but costs power


class Labellings:
    """``rows`` (1 + count, n_people) hold the observed labelling first. ``spare`` rows are further random ones.

    With weights, every person's values are multiplied by the root of their weight, as in weighted least squares.
    """

    def __init__(
        self,
        labels: ArrayLike,
        covariates: ArrayLike | None,
        strata: ArrayLike | None,
        weights: ArrayLike | None,
        *,
        count: int,
        spare: int,
        randomization: str,
        rng: np.random.Generator,
    ) -> None:
        labels, covariates, groups, roots = _checked(labels, covariates, strata, weights)
        nuisance = linalg.orth(np.column_stack([roots, roots[:, None] * covariates]))
        centred = roots * (labels - np.average(labels, weights=roots**2))
        residual = centred - nuisance @ (nuisance.T @ centred)
        self.degrees_of_freedom, self.length = len(labels) - nuisance.shape[1] - 1, float(np.linalg.norm(residual))
        if self.degrees_of_freedom < 1 or not self.length > 1e-6 * np.linalg.norm(centred):
            raise ValueError("the covariates leave nothing of the tested variable to test")
        self.effective_people = len(labels) * self.length**2 / float(centred @ centred)
        self._nuisance, self._roots = as_float32(nuisance), None if weights is None else as_float32(roots)
        members = roots[:, None] * (groups[:, None] == np.unique(groups))
        # Flips take no notice of strata, which is right only if the covariates have removed their means.
        can_flip = strata is None or np.allclose(members, nuisance @ (nuisance.T @ members), atol=1e-6)
        if randomization == "auto":
            randomization = (
                "flip" if can_flip and 1 / np.sum((residual / self.length) ** 4) >= FEWEST_TO_FLIP else "mix"
            )
        if randomization == "flip" and not can_flip:
            raise ValueError("signs can be flipped only if the strata are also among the covariates")
        self.randomization = randomization
        self.flipped_share = {"flip": 1, "mix": FLIPPED_SHARE * can_flip, "permute": 0}[randomization]
        self.padded = self._draw(residual, groups, 1 + count, rng)
        self.rows, self.spare = self.padded[: 1 + count], self._draw(residual, groups, 1 + spare, rng)[1 : 1 + spare]

    def residualize(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """What the covariates leave along the last axis, and the length of the mean, which sets its rounding."""
        mean = values.mean(-1, keepdim=True)
        centred = values - mean
        if self._roots is not None:
            centred *= self._roots
        return _without(centred, self._nuisance), mean[..., 0] * values.shape[-1] ** 0.5

    def equalizer(
        self, count: np.ndarray, sums: np.ndarray, squares: np.ndarray
    ) -> Callable[[torch.Tensor], torch.Tensor]:
        """A function that scales residuals (n_rows, n_maps, n_people) so that everyone's noise has one size.

        The arguments (n_maps, n_people) are the residuals' sums over a surface. A size is taken around the person's own
        mean. That mean is most of the variance of contrast, and scaling it away would weaken a widespread effect.

        The covariates are fitted again to the scaled maps. Otherwise the noisiest people's pull on the first fit would
        come back as a difference from the others.
        """
        nuisance = self._nuisance.numpy().astype(np.float64)
        free = np.maximum(1 - (nuisance**2).sum(1), 0)  # 0 for someone who is fitted exactly, such as a site's only one
        least = 0.01 * squares.mean(1, keepdims=True) + 1e-30  # maps that vary by their mean alone are not scaled
        variances = np.maximum(squares - sums**2 / np.maximum(count, 1), 0) / (free + 1e-3) + least
        gains = (variances.mean(1, keepdims=True) / variances) ** 0.5
        refits = [(as_float32(own), as_float32(np.linalg.qr(own[:, None] * nuisance)[0])) for own in gains]

        def equalize(residuals: torch.Tensor) -> torch.Tensor:
            return torch.stack([_without(residuals[:, at] * own, basis) for at, (own, basis) in enumerate(refits)], 1)

        return equalize

    def _draw(self, residual: np.ndarray, groups: np.ndarray, count: int, rng: np.random.Generator) -> torch.Tensor:
        """The observed labelling and random ones, ``count`` in all, and rows of zeros up to a multiple of ``LANES``."""
        padded = np.zeros((-(-count // LANES) * LANES, len(residual)), np.float32)
        padded[:count], random = residual, padded[1:count]
        for group in np.unique(groups) if self.flipped_share < 1 else ():
            random[:, groups == group] = rng.permuted(random[:, groups == group], axis=1)
        if self.flipped_share:
            random *= np.sqrt(1 - self.flipped_share)
            signs = 2 * rng.integers(0, 2, random.shape, np.int8) - 1
            random += signs * (np.sqrt(self.flipped_share) * residual).astype(np.float32)
        rows = torch.from_numpy(padded)
        for some in spans(count, 1024):
            left, _ = self.residualize(rows[some] if self._roots is None else rows[some] / self._roots)
            rows[some] = left * inverse_spread(left.norm(dim=1), rows[some].norm(dim=1))[:, None]
        return rows


def _without(values: torch.Tensor, basis: torch.Tensor) -> torch.Tensor:
    """Take the orthonormal columns of ``basis`` out of the last axis, in place."""
    rows = values.view(-1, values.shape[-1])
    return rows.addmm_(rows @ basis, basis.T, alpha=-1).view(values.shape)


def _checked(
    labels: ArrayLike, covariates: ArrayLike | None, strata: ArrayLike | None, weights: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The labels, the covariates at a common size, the strata as numbers, and the roots of weights with mean 1."""
    labels = np.asarray(labels, float)
    if labels.ndim != 1:
        raise ValueError(f"labels must have one value for each person, but their shape is {labels.shape}")
    n = len(labels)
    covariates = np.empty((n, 0)) if covariates is None else np.asarray(covariates, float)
    groups = np.zeros(n) if strata is None else np.unique(np.asarray(strata), return_inverse=True)[1]
    weights = np.ones(n) if weights is None else np.asarray(weights, float)
    for name, values in {"labels": labels, "covariates": covariates, "strata": groups, "weights": weights}.items():
        if values.shape[:1] != (n,) or values.ndim > 1 + (name == "covariates"):
            raise ValueError(f"there are {n:,} labels, but {name} have the shape {values.shape}")
        if not np.isfinite(values).all():
            raise ValueError(f"{name} must be finite; leave out the people whose value is missing")
    if not (weights > 0).all():
        raise ValueError("weights must be above 0; leave out the people who should not count")
    if len(np.unique(labels)) < 2:
        raise ValueError("labels are the same for everyone, so there is nothing to test")
    covariates = np.column_stack([covariates])
    sizes = np.abs(covariates).max(0)
    return labels, covariates / np.where(sizes > 0, sizes, 1), groups, np.sqrt(weights / weights.mean())
