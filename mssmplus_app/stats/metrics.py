"""Scores of predictions, with 95% intervals.

An interval comes from each person's influence on the score; for the AUROC that is DeLong's method. Influences cannot
show an error that no one made, so a score's variance is never less than its textbook formula gives.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.linalg import orth
from scipy.optimize import brentq
from scipy.special import logit

from mssmplus_app.stats.design import Design, Overlap, logistic_fit

Z_95 = 1.96
# In cross-validation a pair of people counts twice, once in each role. On noise that doubles a score's variance.
CROSS_VALIDATION_FACTOR = 2
LEAST_OVERLAP = 0.25  # a case and a control with the same covariates weigh 0.5 each


def by_threshold(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weight of cases and of controls at or above each distinct score, from the highest down."""
    order = np.argsort(-scores)
    last_of_ties = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    ranked = weights[:, order]
    cases = np.cumsum(ranked * labels[order], axis=1)[:, last_of_ties]
    return cases, np.cumsum(ranked, axis=1)[:, last_of_ties] - cases


def auroc(labels: ArrayLike, scores: ArrayLike, weights: ArrayLike) -> np.ndarray:
    """The area under the ROC curve, for several weightings of the same people at once.

    Parameters
    ----------
    labels : shape (n_people,)
        1 for a case and 0 for a control.
    scores : shape (n_people,)
        Higher for a case.
    weights : shape (n_weightings, n_people)

    Returns
    -------
    numpy.ndarray of shape (n_weightings,)

    Examples
    --------
    >>> auroc([0, 0, 1, 1], [0.1, 0.6, 0.4, 0.9], [[1, 1, 1, 1], [1, 0, 1, 1]]).tolist()
    [0.75, 1.0]
    """
    cases, controls = by_threshold(*_checked(labels, scores, weights))
    heights = cases - np.diff(cases, prepend=0) / 2
    return (np.diff(controls, prepend=0) * heights).sum(1) / (cases[:, -1] * controls[:, -1])


def auprc(labels: ArrayLike, scores: ArrayLike, weights: ArrayLike) -> np.ndarray:
    """The area under the precision-recall curve (average precision), for several weightings at once.

    Parameters
    ----------
    labels, scores, weights
        As for `auroc`.

    Returns
    -------
    numpy.ndarray of shape (n_weightings,)

    Examples
    --------
    >>> auprc([0, 0, 1, 1], [0.1, 0.6, 0.4, 0.9], [[1, 1, 1, 1]]).round(2).tolist()
    [0.83]
    """
    cases, controls = by_threshold(*_checked(labels, scores, weights))
    return (np.diff(cases, prepend=0) * cases / np.maximum(cases + controls, 1e-30)).sum(1) / cases[:, -1]


def _checked(labels: ArrayLike, scores: ArrayLike, weights: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    labels, scores, weights = np.asarray(labels, float), np.asarray(scores, float), np.array(weights, float, ndmin=2)
    if not labels.shape == scores.shape == weights.shape[1:]:
        raise ValueError(f"Labels {labels.shape}, scores {scores.shape} and weights {weights.shape} differ in people.")
    if not (((labels == 0) | (labels == 1)).all() and np.isfinite(scores).all()):
        raise ValueError("Every label must be 0 or 1, and every score must be a finite number.")
    return labels, scores, weights


@dataclass(frozen=True)
class Estimate:
    """A score, its interval and its standard error. Each person's ``influence`` is how far they move the score."""

    value: float
    low: float
    high: float
    error: float
    influence: np.ndarray
    by_fold: Sequence[float] = ()

    def __sub__(self, other: "Estimate") -> "Estimate":
        """The difference between two scores of the same people."""
        scale = np.linalg.norm(self.influence) * np.linalg.norm(other.influence)
        correlation = self.influence @ other.influence / scale if scale > 1e-20 else 0
        variance = self.error**2 + other.error**2 - 2 * correlation * self.error * other.error
        gap, error = self.value - other.value, np.sqrt(np.maximum(variance, 0)).round(7)
        return Estimate(gap, gap - Z_95 * error, gap + Z_95 * error, error, self.influence - other.influence)


@dataclass(frozen=True)
class Sample:
    """Tested people: their labels, the rows of each fold, and the covariates that a balanced score holds equal."""

    labels: np.ndarray
    folds: Sequence[np.ndarray]
    cross_validated: bool
    covariates: pd.DataFrame | None = None
    categories: Collection[str] = ()
    age_degree: int = 1

    @classmethod
    def pooled(cls, labels: np.ndarray, *, cross_validated: bool) -> "Sample":
        return cls(labels, [np.arange(len(labels))], cross_validated)

    @cached_property
    def unadjusted(self) -> "Sample":
        return replace(self, covariates=None)

    def _design(self, rows: np.ndarray) -> tuple[pd.DataFrame, Design]:
        assert self.covariates is not None
        people = self.covariates.iloc[rows]
        return people.assign(label=self.labels[rows]), Design.fit(people, people, self.categories, self.age_degree)

    @cached_property
    def overlap(self) -> np.ndarray:
        """Weights that give the cases and the controls of each fold the same covariates; 0 where nothing can.

        Weights from everyone would not do: what they leave over in a fold is the opposite of what its model learned.
        """
        weights = np.zeros(len(self.labels))
        for rows in self.folds:
            labels = self.labels[rows]
            chance = labels.mean()
            if self.covariates is not None and np.ptp(labels):
                people, design = self._design(rows)
                chance = Overlap.fit(people, design, penalty=1e-4).chances(people)  # a site of one group weighs nothing
            own = np.abs(labels - chance)
            weights[rows] = own * (own.sum() / 2 >= LEAST_OVERLAP)
        return weights

    @cached_property
    def bases(self) -> list[np.ndarray]:
        """Orthonormal columns for the intercept and the covariates of each fold."""
        if self.covariates is None:
            return [np.full((len(rows), 1), len(rows) ** -0.5) for rows in self.folds]
        return [orth(design.matrix(people, intercept=True), 1e-9) for people, design in map(self._design, self.folds)]

    def residuals(self, values: np.ndarray) -> np.ndarray:
        """What each fold's mean and covariates leave of the values."""
        left = np.zeros(len(values))
        for rows, basis in zip(self.folds, self.bases, strict=True):
            own = values[rows] - basis @ (basis.T @ values[rows])
            left[rows] = own * (np.linalg.norm(own) > 1e-6 * np.linalg.norm(values[rows]))  # or else it is rounding
        return left

    @property
    def factor(self) -> float:
        return CROSS_VALIDATION_FACTOR if self.cross_validated else 1

    def bounded(
        self, value: float, influence: np.ndarray, formula: Callable[[float], float], lowest: float = 0
    ) -> Estimate:
        """A score from ``lowest`` to 1, whose variance at a true value is at least what ``formula`` gives."""
        factor = self.factor * max(1, influence @ influence / max(formula(value), 1e-12))
        low, high = score_interval(value, lambda true: factor * formula(true), lowest)
        # At the interval's middle, since the formula gives no variance at a perfect score.
        return Estimate(value, low, high, np.sqrt(factor * formula((low + high) / 2)), influence)

    def positive(self, value: float, influence: np.ndarray, variance: float) -> Estimate:
        """A mean error. It is skewed, so its interval is taken on the logarithmic scale."""
        error = np.sqrt(self.factor * variance)
        ratio = np.exp(min(Z_95 * error / max(value, 1e-12), 20))
        return Estimate(value, value / ratio, value * ratio, error, influence)


def score_interval(estimate: float, variance: Callable[[float], float], lowest: float = 0) -> tuple[float, float]:
    """The true values from ``lowest`` to 1 that have the estimate within 1.96 of their own standard errors."""
    inside = min(max(estimate, lowest + 1e-12), 1 - 1e-12)
    low, high = (
        brentq(lambda true: abs(true - inside) - Z_95 * variance(true) ** 0.5, inside, end) for end in (lowest, 1)
    )
    return min(low, estimate), max(high, estimate)


def unknown(sample: Sample, low: float = np.nan, high: float = np.nan) -> Estimate:
    return Estimate(np.nan, low, high, np.nan, np.zeros(len(sample.labels)))


# Two classes


def balanced_auroc(sample: Sample, scores: np.ndarray) -> Estimate:
    """The mean of the folds' AUROCs under overlap weights. A fold counts by the share of its overlap that is left."""
    influence, areas, shares, sizes = np.zeros(len(scores)), [], [], []
    for rows in sample.folds:
        labels, weights = sample.labels[rows], sample.overlap[rows]
        if weights.any():
            area, own = _auroc_influence(labels, scores[rows], weights)
            shares.append(weights.sum() / (len(rows) * labels.var()))
            influence[rows] = shares[-1] * own
            areas.append(area)
            sizes.append([_effective_size(weights[labels == group]) for group in (1, 0)])
    if not areas:
        return unknown(sample, 0, 1)
    share, (cases, controls) = np.divide(shares, sum(shares)), np.transpose(sizes)
    pairs, others = share**2 @ (1 / (cases * controls)), share**2 @ (((cases + controls) / 2 - 1) / (cases * controls))

    def newcombe(area: float) -> float:  # Hanley and McNeil's variance, as Newcombe (2006) made it symmetric
        return area * (1 - area) * (pairs + others * ((1 - area) / (2 - area) + area / (1 + area)))

    value, influence = float(np.clip(share @ areas, 0, 1)), influence / sum(shares)
    return replace(sample.bounded(value, influence, newcombe), by_fold=areas)


def plain_auroc(sample: Sample, scores: np.ndarray) -> Estimate:
    return balanced_auroc(sample.unadjusted, scores)


def balanced_size(sample: Sample) -> float:
    """How many unweighted people would give the balanced AUROC its precision."""
    cells = (sample.overlap[rows][sample.labels[rows] == group] for rows in sample.folds for group in (0, 1))
    return sum(_effective_size(weights) for weights in cells if weights.any())


def _effective_size(weights: np.ndarray) -> float:
    return float(weights.sum() ** 2 / (weights @ weights))


def _auroc_influence(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """A person's placement is the share of the other group that they are rightly ranked against."""
    is_case, rank = labels == 1, np.unique(-scores, return_inverse=True)[1]
    cases, controls = (each[0] / each[0, -1] for each in by_threshold(labels, scores, weights[None]))
    cases_above, controls_above = (each - np.diff(each, prepend=0) / 2 for each in (cases, controls))
    placements = np.where(is_case, 1 - controls_above[rank], cases_above[rank])
    share = weights / np.where(is_case, weights[is_case].sum(), weights[~is_case].sum())
    area = float(share[is_case] @ placements[is_case])
    return area, share * (placements - area) / np.sqrt(np.maximum(1 - share, 0.5))


def average_precision(sample: Sample, scores: np.ndarray) -> Estimate:
    """The mean of the folds' AUPRCs."""
    influence, areas = np.zeros(len(scores)), []
    for rows in sample.folds:
        labels, rank = sample.labels[rows], np.unique(-scores[rows], return_inverse=True)[1]
        if np.ptp(labels):
            cases, controls = (each[0] for each in by_threshold(labels, scores[rows], np.ones((1, len(rows)))))
            precision, found = cases / (cases + controls), np.diff(cases, prepend=0)
            areas.append(found @ precision / cases[-1])
            # A case raises the precision at every threshold below it, and a control lowers it.
            rise, fall = (
                np.cumsum((found * each / (cases + controls))[::-1])[::-1] for each in (1 - precision, precision)
            )
            own = np.where(labels == 1, (precision + rise)[rank], -fall[rank]) / cases[-1]
            influence[rows] = own - np.where(labels == 1, own[labels == 1].mean(), own[labels == 0].mean())
    if not areas:
        return unknown(sample, 0, 1)
    value, influence, n_cases = float(np.mean(areas)), influence / len(areas), sample.labels.sum()
    found, chance = sample.bounded(value, influence, lambda area: area * (1 - area) / n_cases), sample.labels.mean()
    # Near chance Wilson's error is far too wide for a difference, and near 1 the influences miss errors no one made.
    error = np.hypot(np.sqrt(sample.factor * influence @ influence), found.error * (value - chance) / (1 - chance))
    return replace(found, error=error, by_fold=areas)


def sensitivity(sample: Sample, probabilities: np.ndarray) -> Estimate:
    return _share(sample, probabilities >= 0.5, sample.labels == 1)


def specificity(sample: Sample, probabilities: np.ndarray) -> Estimate:
    return _share(sample, probabilities < 0.5, sample.labels == 0)


def _share(sample: Sample, hits: np.ndarray, members: np.ndarray) -> Estimate:
    """With Wilson's interval."""
    value, n = float(hits[members].mean()), members.sum()
    influence = members * (hits - value) / n
    return sample.bounded(value, influence, lambda share: share * (1 - share) / n)


def brier(sample: Sample, probabilities: np.ndarray) -> Estimate:
    errors, n = (sample.labels - probabilities) ** 2, len(probabilities)
    value, is_case = float(errors.mean()), sample.labels == 1
    influence = (errors - np.where(is_case, errors[is_case].mean(), errors[~is_case].mean())) / n
    chance = probabilities * (1 - probabilities) + 1e-12  # the variance of a label, if the probability is right
    if_calibrated = 4 * chance @ (probabilities - np.average(probabilities, weights=chance)) ** 2 / n**2
    found = sample.positive(value, influence, max(influence @ influence, if_calibrated))
    return replace(found, high=min(found.high, 1))


def predictive_values(sample: Sample, probabilities: np.ndarray, prevalence: float) -> tuple[Estimate, Estimate]:
    """The positive and the negative predictive value at a probability of 0.5, where ``prevalence`` are cases."""

    def of_call(called: np.ndarray, group: np.ndarray, prior: float) -> Estimate:
        right, wrong = _share(sample, called, group), _share(sample, called, ~group)
        if not called.any():
            return unknown(sample, 0, 1)
        # The ends of the likelihood ratio, from those of its two shares (Donner and Zou 2012).
        least, inverse_most = _least_ratio(right, wrong), _least_ratio(wrong, right)
        ratios = np.array([[right.value, least, 1], [wrong.value, 1, inverse_most]])
        value, low, high = prior * ratios[0] / (prior * ratios[0] + (1 - prior) * ratios[1])
        return replace(unknown(sample, low, high), value=value)

    positive, is_case = probabilities >= 0.5, sample.labels == 1
    return of_call(positive, is_case, prevalence), of_call(~positive, ~is_case, 1 - prevalence)


def _least_ratio(top: Estimate, bottom: Estimate) -> float:
    product, squares = top.value * bottom.value, top.low * (2 * top.value - top.low)
    root = np.sqrt(max(product**2 - squares * bottom.high * (2 * bottom.value - bottom.high), 0))
    return squares / (product + root) if squares > 0 else 0


def logistic_slope(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """The calibration slope: 1 when the probabilities are as sure as they should be."""
    (slope,), _ = logistic_fit(logit(probabilities.clip(1e-7, 1 - 1e-7))[:, None], labels)
    return float(slope)


# A number


def partial_correlation(sample: Sample, predictions: np.ndarray) -> Estimate:
    """The mean of the folds' correlations without their covariates. A fold counts by the share of its people left."""
    labels, predictions = sample.residuals(sample.labels), sample.residuals(predictions)
    influence, correlations, shares, freedom = np.zeros(len(labels)), [], [], []
    for rows, basis in zip(sample.folds, sample.bases, strict=True):
        if labels[rows].any():
            x, y = (each[rows] / max(np.linalg.norm(each[rows]), 1e-30) for each in (labels, predictions))
            correlations.append(x @ y)
            freedom.append(len(rows) - basis.shape[1])
            shares.append(freedom[-1] / (len(rows) - 1))
            own = x * y - correlations[-1] * (x**2 + y**2) / 2
            influence[rows] = shares[-1] * own * np.sqrt(len(rows) / freedom[-1])
    if not correlations:
        return unknown(sample, -1, 1)
    share, influence = np.divide(shares, sum(shares)), influence / sum(shares)
    value, at_zero = float(np.clip(share @ correlations, -1, 1)), np.sum(share**2 / freedom)
    return replace(sample.bounded(value, influence, lambda r: at_zero * (1 - r**2) ** 2, -1), by_fold=correlations)


def correlation(sample: Sample, predictions: np.ndarray) -> Estimate:
    return partial_correlation(sample.unadjusted, predictions)


def partial_size(sample: Sample) -> float:
    """How many people without covariates would give the partial correlation its precision."""
    return sum(len(basis) - basis.shape[1] + 1 for basis in sample.bases)


def r_squared(sample: Sample, predictions: np.ndarray) -> Estimate:
    """One less the squared error as a share of the labels' variance, over all folds together."""
    errors, spread = (sample.labels - predictions) ** 2, (sample.labels - sample.labels.mean()) ** 2
    unexplained, n = errors.sum() / spread.sum(), len(errors)
    influence = (unexplained * spread - errors) / spread.sum()
    # The second term is chance in the labels' own mean, which is all that is left when a model predicts no more.
    left = sample.positive(unexplained, influence, influence @ influence * n / (n - 1) + (2 * unexplained / n) ** 2)
    return replace(left, value=1 - unexplained, low=1 - left.high, high=1 - left.low)


def mean_absolute_error(sample: Sample, predictions: np.ndarray) -> Estimate:
    errors, n = np.abs(sample.labels - predictions), len(predictions)
    influence = (errors - errors.mean()) / np.sqrt(n * (n - 1))
    return sample.positive(errors.mean(), influence, influence @ influence)


def linear_slope(labels: np.ndarray, predictions: np.ndarray) -> float:
    """The calibration slope: 1 when the predictions are spread as widely as they should be."""
    return float(np.polyfit(predictions - predictions.mean(), labels, 1)[0]) if np.ptp(predictions) else np.nan
