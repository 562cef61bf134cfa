"""The kinds of outcome: two classes, or a number. Each owns its loss, its link and its calibration.

A model's *score* is a logit for classes, and the predicted value itself for a number.
"""

from abc import ABC, abstractmethod

import numpy as np
from scipy.special import expit, logit
from torch import Tensor, nn

from mssmplus_app.stats.design import logistic_fit


class Outcome(ABC):
    column: str  # what a table calls a prediction

    @abstractmethod
    def typical(self, labels: np.ndarray) -> np.ndarray:
        """Which people give the age model, and the starting point of an explanation."""

    @abstractmethod
    def link(self, scores: np.ndarray) -> np.ndarray:
        """From scores to predictions."""

    @abstractmethod
    def constant(self, labels: np.ndarray, weights: np.ndarray | None = None) -> float:
        """The best score when nothing is known about a person."""

    @abstractmethod
    def unit(self, errors: np.ndarray) -> float:
        """The step in a score that counts as 1 in ``loss``, given how far some scores are from the labels."""

    @abstractmethod
    def loss(self, scores: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """The negative log-likelihood, summed over people. Scores and labels are divided by their ``unit``."""

    @abstractmethod
    def fit(
        self, columns: np.ndarray, labels: np.ndarray, weights: np.ndarray, penalty: float
    ) -> tuple[np.ndarray, float]:
        """The coefficients and the intercept of a linear model of the score."""

    @abstractmethod
    def margins(self, scores: np.ndarray, labels: np.ndarray) -> tuple[float, float] | None:
        """What to add to a score for the ends of its 95% prediction interval, from held-out scores."""

    def calibrate(
        self, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray, penalty: float, least: float = 0.0
    ) -> tuple[float, float]:
        """The slope and the intercept that suit held-out ``scores``.

        Scores that run the wrong way do so by chance. Their slope is ``least`` for each standard deviation.
        """
        spread = max(float(scores.std()), 1e-12)
        (slope,), intercept = self.fit(scores[:, None] / spread, labels, weights, penalty)
        if slope <= 0:
            constant = self.constant(labels, weights)
            slope, intercept = least * self.unit(labels - constant), constant
        return float(slope / spread), intercept


class Classes(Outcome):
    column = "probability"

    def typical(self, labels: np.ndarray) -> np.ndarray:
        return labels == 0

    def link(self, scores: np.ndarray) -> np.ndarray:
        return expit(scores)

    def constant(self, labels: np.ndarray, weights: np.ndarray | None = None) -> float:
        return float(logit(np.average(labels, weights=weights)))

    def unit(self, errors: np.ndarray) -> float:
        return 1.0

    def loss(self, scores: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        return nn.functional.binary_cross_entropy_with_logits(scores, labels, weights, reduction="sum")

    def fit(
        self, columns: np.ndarray, labels: np.ndarray, weights: np.ndarray, penalty: float
    ) -> tuple[np.ndarray, float]:
        return logistic_fit(columns, labels, weights, penalty)

    def margins(self, scores: np.ndarray, labels: np.ndarray) -> None:
        return None


class Number(Outcome):
    column = "prediction"

    def typical(self, labels: np.ndarray) -> np.ndarray:
        return np.ones(len(labels), bool)

    def link(self, scores: np.ndarray) -> np.ndarray:
        return scores

    def constant(self, labels: np.ndarray, weights: np.ndarray | None = None) -> float:
        return float(np.average(labels, weights=weights))

    def unit(self, errors: np.ndarray) -> float:
        return float(errors.std()) or 1.0

    def loss(self, scores: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        return (weights * (scores - labels).square()).sum() / 2

    def fit(
        self, columns: np.ndarray, labels: np.ndarray, weights: np.ndarray, penalty: float
    ) -> tuple[np.ndarray, float]:
        centre, mean = weights @ columns / weights.sum(), self.constant(labels, weights)
        weighted = weights * (columns - centre).T
        squares = weighted @ (columns - centre) + penalty * np.eye(len(centre))
        coefficients = np.linalg.solve(squares, weighted @ (labels - mean))
        return coefficients, mean - float(centre @ coefficients)

    def margins(self, scores: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
        """Conformal, so that a skewed outcome gets a skewed interval. Rounded, so that it is no one's own error."""
        low, high = (float(f"{end:.3g}") for end in np.quantile(labels - scores, [0.025, 0.975], method="weibull"))
        return low, high


CLASSES, NUMBER = Classes(), Number()
OUTCOMES = {"classes": CLASSES, "number": NUMBER}
