"""Scores of a classifier, for many weightings of the same people at once.

``weights`` has shape (n_weightings, n_people): a bootstrap resample is a row of counts.
"""

from collections.abc import Callable

import numpy as np
from scipy.optimize import brentq

Metric = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def by_threshold(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weight of cases and of controls at or above each distinct score, from the highest down."""
    order = np.argsort(-scores)
    last_of_ties = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    ranked = weights[:, order]
    cases = np.cumsum(ranked * labels[order], axis=1)[:, last_of_ties]
    return cases, np.cumsum(ranked, axis=1)[:, last_of_ties] - cases


def auroc(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    cases, controls = by_threshold(labels, scores, weights)
    heights = cases - np.diff(cases, prepend=0) / 2
    return (np.diff(controls, prepend=0) * heights).sum(1) / (cases[:, -1] * controls[:, -1])


def auprc(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Average precision."""
    cases, controls = by_threshold(labels, scores, weights)
    return (np.diff(cases, prepend=0) * cases / np.maximum(cases + controls, 1e-30)).sum(1) / cases[:, -1]


def sensitivity(labels: np.ndarray, probabilities: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return weights @ (labels * (probabilities >= 0.5)) / (weights @ labels)


def specificity(labels: np.ndarray, probabilities: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return weights @ ((1 - labels) * (probabilities < 0.5)) / (weights @ (1 - labels))


def brier(labels: np.ndarray, probabilities: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return weights @ (labels - probabilities) ** 2 / weights.sum(1)


def bootstrap_counts(strata: np.ndarray, resamples: int, rng: np.random.Generator) -> np.ndarray:
    """A row of ones, then how often each person is drawn in each resample of their own stratum."""
    counts = np.ones((resamples + 1, len(strata)))
    for stratum in np.unique(strata):
        size = int((strata == stratum).sum())
        counts[1:, strata == stratum] = rng.multinomial(size, np.full(size, 1 / size), resamples)
    return counts


def score_interval(estimate: float, variance: Callable[[float], float]) -> tuple[float, float]:
    """The true values from 0 to 1 that have the estimate within 1.96 of their own standard errors."""
    inside = min(max(estimate, 1e-12), 1 - 1e-12)
    low, high = (brentq(lambda true: abs(true - inside) - 1.96 * variance(true) ** 0.5, inside, end) for end in (0, 1))
    return low, high


def share_variance(n: float) -> Callable[[float], float]:
    """Binomial, for Wilson's interval."""
    return lambda share: share * (1 - share) / n


def auroc_variance(cases: float, controls: float) -> Callable[[float], float]:
    """Hanley and McNeil's, as Newcombe (2006) made it symmetric in the groups."""
    others = (cases + controls) / 2 - 1
    return lambda a: a * (1 - a) * (1 + others * ((1 - a) / (2 - a) + a / (1 + a))) / (cases * controls)
