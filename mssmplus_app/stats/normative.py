"""Z-scores against controls, from a linear mixed model whose scale is set by its errors on people left out."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

FOLDS = 10
PENALTIES = np.logspace(-2, 3, 11)  # the variance between people over that between levels, such as sites
PRIOR_PEOPLE = 5  # a site's spread is drawn towards the overall one, as if by so many people more
TRUSTED_PEOPLE = 30  # with so many controls, their own tails count as much as those of a normal distribution
FEWEST_BATCHES = 4  # from which the shift of a further one can be bounded


def z_scores(
    values: np.ndarray, fixed: np.ndarray, levels: np.ndarray, person: np.ndarray, reference: np.ndarray
) -> np.ndarray:
    """Each scan's deviation from the ``reference`` scans, by a model that has seen no scan of the same person.

    ``values`` are (n_scans, n_maps, n_regions). ``fixed`` (n_scans, k) holds the intercept, age and the like. Each
    column of ``levels`` numbers a category from 0, such as the site. ``person`` numbers each scan's person from 0,
    and ``reference`` lists one row for each control. A z-score that cannot be known is NaN.
    """
    batch = np.unique(levels, axis=0, return_inverse=True)[1] if levels.size else np.zeros(len(values), int)
    design = np.hstack([fixed, *(np.eye(column.max() + 1)[column] for column in levels.T)])
    fold = np.full(person.max() + 1, FOLDS)  # the last fold leaves no control out
    fold[person[reference[np.argsort(batch[reference], kind="stable")]]] = np.arange(len(reference)) % FOLDS
    scores = np.full(values.shape, np.nan)
    for number in np.unique(fold[person]):
        rows = np.flatnonzero(fold[person] == number)
        seen = reference[fold[person[reference]] != number]
        if len(np.unique(batch[seen])) < FEWEST_BATCHES:
            rows = rows[(levels[rows, None] == np.unique(levels[seen], axis=0)).any(1).all(1)]
        for index, own in enumerate(values.swapaxes(0, 1)):
            norm = _Norm.fit(own[seen], design[seen], fixed.shape[1])
            scores[rows, index] = norm.errors(own[rows], design[rows]) / norm.scales(batch[seen], batch[rows])
    return scores


@dataclass(frozen=True)
class _Norm:
    """One map's regions. ``left_out`` are the controls' own ``errors``, had each been left out."""

    coefficients: np.ndarray
    covariance: np.ndarray
    left_out: np.ndarray
    freedom: float

    @classmethod
    def fit(cls, values: np.ndarray, design: np.ndarray, n_fixed: int) -> "_Norm":
        """The levels' shifts are shrunk by the one of ``PENALTIES`` with the highest restricted likelihood."""
        n, is_level, mean = len(values), np.arange(design.shape[1]) >= n_fixed, values.mean(0)
        centred = values - mean
        gram, products, squares = design.T @ design, design.T @ centred, (centred**2).sum(0)

        def precision(penalty: float) -> np.ndarray:
            return gram + np.diag(np.where(is_level, penalty, 1e-6))

        def misfit(penalty: float) -> float:
            left = squares - (products * np.linalg.solve(precision(penalty), products)).sum(0)
            size = np.linalg.slogdet(precision(penalty))[1] - is_level.sum() * np.log(penalty)
            return (n - n_fixed) * np.log(np.maximum(left, 1e-30)).mean() + size

        covariance = np.linalg.inv(precision(min(PENALTIES, key=misfit)))
        coefficients, leverage = covariance @ products, ((design @ covariance) * design).sum(1)
        left_out = (centred - design @ coefficients) / np.sqrt(np.maximum(1 - leverage, 1e-9))[:, None]
        left_out[:, squares <= n * (1e-6 * mean) ** 2] = np.nan  # what varies is only rounding
        coefficients[0] += mean
        return cls(coefficients, covariance, left_out, max(n - leverage.sum(), 1))

    def errors(self, values: np.ndarray, design: np.ndarray) -> np.ndarray:
        """Smaller where the expected value is itself uncertain: at a small or unseen site, or at an unusual age."""
        uncertainty = ((design @ self.covariance) * design).sum(1)
        return (values - design @ self.coefficients) / np.sqrt(1 + uncertainty)[:, None]

    def scales(self, own_batches: np.ndarray, batches: np.ndarray) -> np.ndarray:
        """(n_scans, n_regions): the error that is one z. Mean absolute errors give a failed scan less say than SDs."""
        sizes, n = np.abs(self.left_out), len(self.left_out)
        by_region = sizes.mean(0)
        if not (known := by_region > 0).any():
            return np.full((len(batches), len(by_region)), np.nan)
        relative = sizes[:, known] / ((n * by_region[known] - sizes[:, known]) / (n - 1))
        length, by_person = 1 + max(own_batches.max(), batches.max(initial=0)), relative.mean(1)
        sums = np.bincount(own_batches, by_person, length) + PRIOR_PEOPLE * by_person.mean()
        counts = np.bincount(own_batches, minlength=length) + PRIOR_PEOPLE
        others = (sums[own_batches] - by_person) / (counts[own_batches] - 1)
        # Real errors have heavy tails, so 1.96 is put where 5% of the controls lie beyond.
        observed, trust = np.quantile(relative / others[:, None], 0.95), n / (n + TRUSTED_PEOPLE)
        limit = trust * observed + (1 - trust) * stats.t.isf(0.025, self.freedom) * np.sqrt(np.pi / 2)
        return (sums / counts)[batches, None] * by_region * limit / stats.norm.isf(0.025)
