"""Covariates as numbers, and the ways to hold them equal."""

import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import expit


@dataclass(frozen=True)
class Design:
    """Turns people into columns. What is missing or was never seen counts as the average.

    A category has centred columns for all its levels but the first. With ``one_hot`` it has a column of 0 and 1 for
    every level instead, which suits a fit that pulls the levels towards each other.
    """

    numbers: dict[str, tuple[float, float, int]]  # mean, standard deviation, polynomial degree
    levels: dict[str, dict[str, float]]  # each level's share or, with ``one_hot``, its count
    one_hot: bool = False

    @classmethod
    def fit(
        cls,
        people: pd.DataFrame,
        columns: Iterable[str],
        categories: Collection[str] = (),
        age_degree: int = 1,
        *,
        one_hot: bool = False,
    ) -> "Design":
        numbers, levels = {}, {}
        for column in columns:
            values = people[column].dropna()
            if values.nunique() < 2:
                continue
            if column in categories:
                levels[column] = values.astype(str).value_counts(normalize=not one_hot).sort_index().to_dict()
            else:
                numbers[column] = (float(values.mean()), float(values.std()), age_degree if column == "age" else 1)
        return cls(numbers, levels, one_hot)

    @property
    def columns(self) -> list[str]:
        """The columns of the table that it reads."""
        return [*self.numbers, *self.levels]

    @property
    def counts(self) -> np.ndarray:
        """For each column of a ``one_hot`` matrix, the people of its level; infinite for a number."""
        powers = sum(degree for _, _, degree in self.numbers.values())
        return np.array([np.inf] * powers + [count for own in self.levels.values() for count in own.values()])

    def matrix(self, people: pd.DataFrame, *, intercept: bool = False) -> np.ndarray:
        """Shape (n_people, n_columns), with the intercept first."""
        columns, people = [np.ones((len(people), int(intercept)))], people.reindex(columns=self.columns)
        for name, (mean, sd, degree) in self.numbers.items():
            standard = np.nan_to_num((people[name].to_numpy(float, na_value=np.nan) - mean) / sd)
            columns.append(standard[:, None] ** np.arange(1, degree + 1))
        for name, sizes in self.levels.items():
            member = people[name].to_numpy(str)[:, None] == np.array(list(sizes))
            known, shares = member.any(1, keepdims=True), np.array(list(sizes.values()))
            columns.append(
                np.where(known, member, shares / shares.sum()) if self.one_hot else ((member - shares) * known)[:, 1:]
            )
        return np.hstack(columns)

    def without_levels_under(self, least: int) -> "Design":
        """A ``one_hot`` design that knows only the levels of at least so many people."""
        kept = {name: {level: n for level, n in own.items() if n >= least} for name, own in self.levels.items()}
        return replace(self, levels={name: own for name, own in kept.items() if own})


LEVEL_PENALTY = 1.0  # a level's effect is estimated as if one more, average, person had that level


@dataclass(frozen=True)
class HeldEqual:
    """A weighted linear model of some people's covariates, to be taken out of their values and their outcome alike.

    Categories are random effects. A large site is thus held fully equal, and a site of one person still takes part.
    """

    basis: np.ndarray  # (n_people, 1 + k): the intercept, and the covariates
    weights: np.ndarray
    projector: np.ndarray  # (1 + k, n_people): from values to coefficients
    axes: np.ndarray  # (n_people, rank): the eigenvectors of the weighted hat matrix
    explained: np.ndarray  # (rank,): its eigenvalues

    @classmethod
    def of(cls, people: pd.DataFrame, design: Design, weights: np.ndarray) -> "HeldEqual":
        """``design`` is ``one_hot``."""
        basis, root = design.matrix(people, intercept=True), np.sqrt(weights)[:, None]
        penalties = np.diag(np.r_[0, np.isfinite(design.counts) * LEVEL_PENALTY**0.5])
        # With the penalties as further rows, this is plain least squares.
        solver = np.linalg.pinv(np.vstack([root * basis, penalties]), 1e-8)[:, : len(basis)]
        span = np.linalg.qr(root * basis)[0]
        explained, turn = np.linalg.eigh(span.T @ (root * basis) @ solver @ span)
        return cls(basis, weights, solver * root.T, span @ turn, explained.clip(0, 1))

    @classmethod
    def nothing(cls, weights: np.ndarray) -> "HeldEqual":
        """Only the mean is taken out."""
        return cls.of(pd.DataFrame(index=range(len(weights))), Design({}, {}, one_hot=True), weights)

    @property
    def leverage(self) -> np.ndarray:
        return self.axes**2 @ self.explained

    @property
    def root_factors(self) -> np.ndarray:
        """(rank, n_people): ``values - axes @ root_factors @ values`` applies the residual maker's square root."""
        return (1 - np.sqrt(1 - self.explained))[:, None] * self.axes.T

    def residuals(self, values: np.ndarray) -> np.ndarray:
        return values - self.basis @ (self.projector @ values)

    def contrast(self, labels: np.ndarray) -> np.ndarray:
        """The vector whose product with a map is its covariance with the label, when the covariates are held equal."""
        return self.weights / self.weights.sum() * self.residuals(labels)


def logistic_fit(
    columns: np.ndarray, labels: np.ndarray, weights: np.ndarray | float = 1.0, penalty: float = 0.01
) -> tuple[np.ndarray, float]:
    """The coefficients and intercept of a logistic model, whose squared coefficients cost ``penalty`` / 2."""
    from sklearn.exceptions import ConvergenceWarning  # these imports take a second
    from sklearn.linear_model import LogisticRegression

    padded = np.column_stack([columns, np.zeros(len(labels))])  # scikit-learn wants at least one column
    model = LogisticRegression(C=1 / penalty, solver="newton-cholesky", tol=1e-8)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # it warns if it starts at the optimum
        model.fit(padded, labels, np.ones(len(labels)) * weights)
    return model.coef_[0, :-1], float(model.intercept_[0])


@dataclass(frozen=True)
class Overlap:
    """Overlap weights: a case counts 1 - p and a control p, for p the chance of being a case given the covariates.

    Under these weights the two groups have the same mean of every column of the design.

    Examples
    --------
    >>> import pandas as pd
    >>> people = pd.DataFrame({"label": [1, 1, 1, 0, 0, 0], "age": [80, 75, 68, 74, 66, 60]})
    >>> weights = Overlap.fit(people, Design.fit(people, ["age"])).weights(people)
    >>> (weights * people["age"]).groupby(people["label"]).mean().round().tolist()
    [71.0, 71.0]
    """

    design: Design
    coefficients: np.ndarray
    intercept: float

    @classmethod
    def fit(cls, people: pd.DataFrame, design: Design, penalty: float = 0.01) -> "Overlap":
        """``people`` has the design's columns, and a ``label`` of 1 for a case and 0 for a control."""
        if set(people["label"]) != {0, 1}:
            raise ValueError("Overlap weights need a label of 0 or 1 for everyone, and people of both groups.")
        return cls(design, *logistic_fit(design.matrix(people), people["label"].to_numpy(), penalty=penalty))

    def chances(self, people: pd.DataFrame) -> np.ndarray:
        """Each person's p."""
        return expit(self.design.matrix(people) @ self.coefficients + self.intercept)

    def weights(self, people: pd.DataFrame) -> np.ndarray:
        """With mean 1 in each group, so that the share of cases stays what it is."""
        labels = people["label"].to_numpy(int)
        weights = np.abs(labels - self.chances(people)) + 1e-12
        return weights * np.bincount(labels)[labels] / np.bincount(labels, weights)[labels]


def age_design(reference: pd.DataFrame, degree: int) -> Design:
    """Powers of age; none with degree 0, or where no one has an age."""
    return Design.fit(reference, ["age"] if degree else [], age_degree=degree)


def least_squares_projector(basis: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """P such that ``values @ P`` are the coefficients of ``basis`` (n_people, k), fitted on ``rows`` alone."""
    projector = np.zeros_like(basis)
    projector[rows] = np.linalg.pinv(basis[rows]).T
    return projector
