"""Covariates as numbers, and the weights that hold them equal between two groups."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import expit, log_expit


@dataclass(frozen=True)
class Design:
    """Turns people into centred columns. What is missing or was never seen counts as the average."""

    numbers: dict[str, tuple[float, float, int]]  # mean, standard deviation, polynomial degree
    levels: dict[str, dict[str, float]]  # each level's share

    @classmethod
    def fit(
        cls, people: pd.DataFrame, columns: Iterable[str], categories: Collection[str] = (), age_degree: int = 1
    ) -> "Design":
        numbers, levels = {}, {}
        for column in columns:
            values = people[column].dropna()
            if values.nunique() < 2:
                continue
            if column in categories:
                levels[column] = values.astype(str).value_counts(normalize=True).sort_index().to_dict()
            else:
                numbers[column] = (float(values.mean()), float(values.std()), age_degree if column == "age" else 1)
        return cls(numbers, levels)

    def matrix(self, people: pd.DataFrame, *, intercept: bool = False) -> np.ndarray:
        """Shape (n_people, n_columns), with the intercept first."""
        columns = [np.ones((len(people), int(intercept)))]
        for name, (mean, sd, degree) in self.numbers.items():
            standard = np.nan_to_num((people[name].to_numpy(float, na_value=np.nan) - mean) / sd)
            columns.append(standard[:, None] ** np.arange(1, degree + 1))
        for name, shares in self.levels.items():
            member = people[name].to_numpy(str)[:, None] == np.array(list(shares))
            columns.append(((member - np.array(list(shares.values()))) * member.any(1, keepdims=True))[:, 1:])
        return np.hstack(columns)


def logistic_fit(
    columns: np.ndarray, labels: np.ndarray, weights: np.ndarray | float = 1.0, penalty: float = 0.01
) -> tuple[np.ndarray, float]:
    """Coefficients and intercept, as scikit-learn's with C = 1 / penalty, whose import would outlast most fits."""
    design = np.column_stack([columns, np.ones(len(labels))]).astype(np.float64)
    penalties = np.append(np.full(columns.shape[1], penalty), 0)

    def loss(beta: np.ndarray) -> tuple[float, np.ndarray]:
        logits = design @ beta
        misfit = -np.sum(weights * log_expit(logits * (2 * labels - 1))) + penalties @ beta**2 / 2
        return misfit, design.T @ (weights * (expit(logits) - labels)) + penalties * beta

    beta = minimize(loss, np.zeros(design.shape[1]), jac=True, method="BFGS").x
    return beta[:-1], float(beta[-1])


@dataclass(frozen=True)
class Overlap:
    """Overlap weights: a case counts 1 - p and a control p, for p the chance of being a case given the covariates."""

    design: Design
    coefficients: np.ndarray
    intercept: float

    @classmethod
    def fit(cls, people: pd.DataFrame, design: Design) -> "Overlap":
        return cls(design, *logistic_fit(design.matrix(people), people["label"].to_numpy()))

    def weights(self, people: pd.DataFrame) -> np.ndarray:
        """With mean 1 in each group, so that the share of cases stays what it is."""
        labels = people["label"].to_numpy(int)
        weights = np.abs(labels - expit(self.design.matrix(people) @ self.coefficients + self.intercept)) + 1e-12
        return weights * np.bincount(labels)[labels] / np.bincount(labels, weights)[labels]


def effective_size(weights: np.ndarray, labels: np.ndarray) -> float:
    """How many unweighted people would give the same precision (Kish), summed over the two groups."""
    return sum(effective_sizes(weights, labels))


def effective_sizes(weights: np.ndarray, labels: np.ndarray) -> list[float]:
    """Of the cases and of the controls."""
    return [float(weights[labels == group].sum() ** 2 / (weights[labels == group] ** 2).sum()) for group in (1, 0)]


def age_design(reference: pd.DataFrame, degree: int) -> Design:
    """Powers of age; none with degree 0, or where no one has an age."""
    return Design.fit(reference, ["age"] if degree else [], age_degree=degree)


def least_squares_projector(basis: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """P such that ``values @ P`` are the coefficients of ``basis`` (n_people, k), fitted on ``rows`` alone."""
    projector = np.zeros_like(basis)
    projector[rows] = np.linalg.pinv(basis[rows]).T
    return projector
