"""Tables of scores from a table of predictions.

Predictions have the columns ``features``, ``model``, ``fold``, ``label``, and ``probability`` or ``prediction``. Every
feature set and model has the same people in the same order, so differences are paired.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from mssmplus_app.io.files import write_table
from mssmplus_app.messages import count
from mssmplus_app.models.chain import ModelSpec
from mssmplus_app.models.folds import FitRules
from mssmplus_app.models.outcomes import OUTCOMES
from mssmplus_app.recipes import WITH_BASELINE, reads_scans
from mssmplus_app.stats import metrics
from mssmplus_app.stats.metrics import Estimate, Sample

Key = tuple[str, str]  # a feature set and a model
Metric = Callable[[Sample, np.ndarray], Estimate]
Row = dict[str, Any]

UNKNOWN = "unknown"
USUAL_SUBGROUPS = ("sex", "vendor", "age")
AGE_BANDS = {"under 65": 0, "65 to 74": 65, "75 and over": 75}
MOST_VALUES = 6  # a column with more different numbers is cut into thirds


class TwoClasses:
    """How the probabilities of being a case are judged."""

    chance, least = 0.5, 3
    scores: ClassVar[dict[str, Metric]] = {
        "auroc": metrics.plain_auroc,
        "auroc_balanced": metrics.balanced_auroc,
        "auprc": metrics.average_precision,
        "sensitivity": metrics.sensitivity,
        "specificity": metrics.specificity,
        "brier": metrics.brier,
    }
    compared: Sequence[str] = ("auroc", "auroc_balanced", "auprc")
    in_subgroups: Sequence[str] = ("auroc",)
    first_columns: Sequence[str] = (
        *("auroc", "auroc_low", "auroc_high", "auroc_sd"),
        *("auroc_balanced", "auprc", "auprc_sd"),
    )
    title, far_below = "AUROC", 0.1
    slope, balanced_size = staticmethod(metrics.logistic_slope), staticmethod(metrics.balanced_size)

    def counts(self, labels: np.ndarray) -> Row:
        return {"n_cases": int(labels.sum()), "n_controls": int((1 - labels).sum())}

    def too_few(self, labels: np.ndarray) -> str | None:
        """Why these people get no score of their own."""
        cases, controls = self.counts(labels).values()
        if min(cases, controls) >= self.least:
            return None
        found = f"{count(cases, 'case')} and {count(controls, 'control')}"
        return f"Too small to score: {found}, where {self.least} of each are needed."

    def level(self, labels: np.ndarray) -> Row:
        return {"prevalence": labels.mean()}

    def means(self, labels: np.ndarray, values: np.ndarray) -> Row:
        groups = {"cases": values[labels == 1], "controls": values[labels == 0]}
        return {f"mean_probability_{name}": own.mean() if len(own) else np.nan for name, own in groups.items()}

    def contrast(self, sample: Sample) -> np.ndarray:
        """Signed weights whose sum over a map compares the groups, with the covariates held equal."""
        return sample.overlap * (2 * sample.labels - 1)


class Number:
    """How predicted numbers are judged."""

    chance, least = 0.0, 8
    scores: ClassVar[dict[str, Metric]] = {
        "r": metrics.correlation,
        "r_balanced": metrics.partial_correlation,
        "r2": metrics.r_squared,
        "mae": metrics.mean_absolute_error,
    }
    compared: Sequence[str] = ("r", "r_balanced", "r2", "mae")
    in_subgroups: Sequence[str] = ("r", "r2", "mae")
    first_columns: Sequence[str] = ("r", "r_low", "r_high", "r_sd")
    title, far_below = "r", 0.2
    slope, balanced_size = staticmethod(metrics.linear_slope), staticmethod(metrics.partial_size)

    def counts(self, labels: np.ndarray) -> Row:
        return {}

    def too_few(self, labels: np.ndarray) -> str | None:
        if len(labels) < self.least:
            return f"Too small to score: {count(len(labels), 'person', 'people')}, where {self.least} are needed."
        return None if np.ptp(labels) else "Not scored: everyone here has the same outcome."

    def level(self, labels: np.ndarray) -> Row:
        return {"mean_label": labels.mean()}

    def means(self, labels: np.ndarray, values: np.ndarray) -> Row:
        return self.level(labels) | {"mean_prediction": values.mean()}

    def contrast(self, sample: Sample) -> np.ndarray:
        return sample.residuals(sample.labels)


JUDGES: dict[str, TwoClasses | Number] = {"classes": TwoClasses(), "number": Number()}


class Evaluation:
    """The scores of some predictions. Row i of ``people`` is the i-th person of each feature set and model.

    Several folds mean cross-validation, and one an external test. Of a person's several rows the first counts.
    ``subgroups`` are columns of ``people``, and ``prevalence`` is the share of cases for the predictive values.
    ``failed`` are the networks that did clearly worse than a linear model on their own validation people.
    """

    def __init__(
        self,
        predictions: pd.DataFrame,
        people: pd.DataFrame,
        rules: FitRules,
        subgroups: Sequence[str] = (),
        prevalence: float | None = None,
        failed: Collection[Key] = (),
    ) -> None:
        once = ~people["participant_id"].duplicated().to_numpy()
        by_model = {key: rows[once] for key, rows in predictions.groupby(["features", "model"], sort=False)}
        self.people, self.rules, self.judge = people[once].reset_index(drop=True), rules, JUDGES[rules.outcome]
        self.values = {key: rows[rules.kind.column].to_numpy(float) for key, rows in by_model.items()}
        self.sample = _sample(self.people, next(iter(by_model.values()))["fold"].to_numpy(), rules)
        self.labels = self.sample.labels
        self._subgroups, self._prevalence, self._failed = subgroups, prevalence, failed
        self.estimate = cache(self._estimate)

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """By the name of their file."""
        pairs = [(key, other) for key in self.values for other in _rivals(key) if other in self.values]
        return {"metrics": self.table(), "differences": self.differences(pairs), "subgroups": self.subgroups()}

    def table(self, names: Iterable[str] | None = None) -> pd.DataFrame:
        """A row for each feature set and model, with all scores or with the named ones."""
        labels, judge = self.labels, self.judge
        sizes = {"n": len(labels), **judge.level(labels), "n_balanced": round(judge.balanced_size(self.sample))}
        rows = [
            self._scores(key, names or judge.scores) | sizes | {"warning": self.warning(key)} for key in self.values
        ]
        table = pd.DataFrame(rows)
        return table[list(dict.fromkeys(["features", "model", *judge.first_columns, *table]))]

    def differences(self, pairs: Iterable[tuple[Key, Key]]) -> pd.DataFrame:
        """The first of each pair less the second."""
        names = self.judge.compared
        rows = [
            [*key, *other, *(end for name in names for end in _ends(self.difference(key, other, name)))]
            for key, other in pairs
        ]
        deltas = [column for name in names for column in _with_ends(f"delta_{name}")]
        return pd.DataFrame(rows, columns=["features", "model", "baseline_features", "baseline_model", *deltas])

    def difference(self, key: Key, other: Key, name: str) -> Estimate:
        return self.estimate(key, name) - self.estimate(other, name)

    def subgroups(self) -> pd.DataFrame:
        """Scores within each value of the usual and the chosen columns, over all folds together."""
        rows, judge = [], self.judge
        for column in dict.fromkeys([*self.people.columns.intersection(USUAL_SUBGROUPS), *self._subgroups]):
            for value, members in rows_by_value(self.people, column, self.rules).items():
                labels = self.labels[members]
                sample = Sample.pooled(labels, cross_validated=self.sample.cross_validated)
                who, note = {"variable": column, "value": value, **judge.counts(labels)}, judge.too_few(labels)
                for (features, model), everyone in self.values.items():
                    row, own = {"features": features, "model": model} | who, everyone[members]
                    for name in judge.in_subgroups:
                        row |= columns_of(name, metrics.unknown(sample) if note else self._apply(name, sample, own))
                    rows.append(row | judge.means(labels, own) | {"n": len(labels), "note": note})
        return pd.DataFrame(rows)

    def warning(self, key: Key) -> str | None:
        """Whether a fit failed, as far as its predictions show. A sound network is never far below the linear model."""
        if not np.isfinite(self.values[key]).all():
            return "The fit failed: some of its predictions are not numbers."
        if key in self._failed:
            return "The fit probably failed: in training, the network did clearly worse than a linear model."
        linear = key[0], "linear" + WITH_BASELINE * key[1].endswith(WITH_BASELINE)
        if linear not in self.values or not reads_scans(key[1]):
            return None
        name, judge = self.judge.compared[0], self.judge
        gap, theirs = self.difference(key, linear, name), self.estimate(linear, name)
        if theirs.low > judge.chance and -gap.value >= judge.far_below / (2 if gap.high < 0 else 1):
            return (
                f"The fit probably failed: its {judge.title} is {self.estimate(key, name).value:.2f}, where a linear "
                f"model of the same features reaches {theirs.value:.2f}. Its score says little about these features."
            )
        return None

    def _estimate(self, key: Key, name: str) -> Estimate:
        return self._apply(name, self.sample, self.values[key])

    def _apply(self, name: str, sample: Sample, values: np.ndarray) -> Estimate:
        return self.judge.scores[name](sample, values) if np.isfinite(values).all() else metrics.unknown(sample)

    def _scores(self, key: Key, names: Iterable[str]) -> Row:
        row: Row = {"features": key[0], "model": key[1]}
        for name in names:
            row |= columns_of(name, estimate := self.estimate(key, name))
            if f"{name}_sd" in self.judge.first_columns:
                row[f"{name}_sd"] = np.std(estimate.by_fold, ddof=1) if len(estimate.by_fold) > 1 else np.nan
        if not np.isfinite(self.values[key]).all():
            return row | {"calibration_slope": np.nan}
        if self._prevalence is not None and self.rules.outcome == "classes":
            positive, negative = metrics.predictive_values(self.sample, self.values[key], self._prevalence)
            row |= {"assumed_prevalence": self._prevalence} | columns_of("ppv", positive) | columns_of("npv", negative)
        return row | {"calibration_slope": self.judge.slope(self.labels, self.values[key])}


def columns_of(name: str, estimate: Estimate) -> Row:
    return dict(zip(_with_ends(name), _ends(estimate), strict=True))


def _with_ends(name: str) -> tuple[str, str, str]:
    return name, f"{name}_low", f"{name}_high"


def _ends(estimate: Estimate) -> tuple[float, float, float]:
    return estimate.value, estimate.low, estimate.high


def _rivals(key: Key) -> list[Key]:
    """What a model is compared with."""
    features, model = key
    if not reads_scans(model):
        rivals = [(features, "covariates")]
    elif model.endswith(WITH_BASELINE):
        rivals = [(features, "baseline"), (features, model.removesuffix(WITH_BASELINE))]
    else:
        rivals = [(features, "linear"), (features, "covariates"), (features, "baseline"), ("thickness", model)]
    return [each for each in rivals if each != key]


def _sample(people: pd.DataFrame, fold_of: np.ndarray, rules: FitRules) -> Sample:
    """The covariates of a fold only score its people; nothing is trained with them."""
    folds = [np.flatnonzero(fold_of == fold) for fold in pd.unique(fold_of)]
    covariates = people[people.columns.intersection([*rules.covariates, rules.batch])]
    categories, degree = (*rules.categories, rules.batch or ""), max(rules.age_degree, 1)
    labels = people["label"].to_numpy(float)
    return Sample(labels, folds, len(folds) > 1, None if covariates.empty else covariates, categories, degree)


def rows_by_value(people: pd.DataFrame, column: str, rules: FitRules) -> dict[str, np.ndarray]:
    """The rows with each value of a column. Numbers with many values come in bands, and missing values last."""
    values = people[column]
    if pd.api.types.is_numeric_dtype(values) and column not in rules.categories:
        values = _bands(values.astype(float), by_age=column == "age")
    rows = {str(value): members for value, members in values.groupby(values, observed=True).indices.items()}
    if values.isna().any():
        rows[UNKNOWN] = np.union1d(rows.pop(UNKNOWN, []), np.flatnonzero(values.isna())).astype(int)
    return rows


def _bands(numbers: pd.Series, *, by_age: bool) -> pd.Series:
    if by_age and numbers.median() >= 60:  # the usual bands of dementia studies would not divide a younger cohort
        return pd.cut(numbers, [*AGE_BANDS.values(), np.inf], right=False, labels=list(AGE_BANDS))
    if numbers.nunique() <= MOST_VALUES:
        return numbers.astype("category").cat.rename_categories("{:.12g}".format)
    # Edges are rounded first, so that a band's name says exactly who is in it.
    digits = 1 - int(np.floor(np.log10(numbers.std())))
    edges = np.unique(numbers.quantile([1 / 3, 2 / 3], interpolation="lower").round(digits))
    lows, highs = ["", *(f"{edge:.12g} " for edge in edges)], [*(f"under {edge:.12g}" for edge in edges), "and over"]
    names = [low + "to " * (0 < at < len(edges)) + high for at, (low, high) in enumerate(zip(lows, highs, strict=True))]
    return pd.cut(numbers, [-np.inf, *edges, np.inf], right=False, labels=names)


def can_evaluate(labels: pd.Series, outcome: str = "classes") -> bool:
    """Whether an external test with these labels has scores: it needs both groups, or several different numbers."""
    known = labels.dropna().to_numpy(float)
    return len(np.unique(known)) == 2 if outcome == "classes" else not JUDGES[outcome].too_few(known)


def prediction_table(
    method: ModelSpec, people: pd.DataFrame, values: np.ndarray, outcome: str = "classes"
) -> pd.DataFrame:
    table = people[["participant_id", "session_id", "fold", "label"]]
    table = table.astype({"label": "Int64" if outcome == "classes" else float})
    table.insert(0, "model", method.model)
    table.insert(0, "features", method.feature_set.name)
    return table.assign(**{OUTCOMES[outcome].column: values})


def write_evaluation(folder: Path, predictions: pd.DataFrame, evaluation: Evaluation | None) -> None:
    """Write the predictions and, where they can be evaluated, their scores."""
    tables = {"predictions": predictions} | (evaluation.tables if evaluation else {})
    for name, table in tables.items():
        write_table(folder / f"{name}.tsv", table)


def group_means(people: pd.DataFrame, rules: FitRules) -> np.ndarray:
    """(2, n_people): the weights of a mean over the controls and over the cases, with the covariates held equal.

    For a number, the two groups are the people below and above what their covariates predict.
    """
    sample, judge = _sample(people, np.zeros(len(people)), rules), JUDGES[rules.outcome]
    contrast = judge.contrast(sample)
    weights = np.maximum((contrast if contrast.any() else judge.contrast(sample.unadjusted)) * [[-1], [1]], 0)
    return weights / np.maximum(weights.sum(1, keepdims=True), 1e-12)
