"""Tables of scores from a table of predictions.

Predictions have the columns ``features``, ``model``, ``fold``, ``label`` and ``probability``, and the same people in
the same order for every feature set and model. Scores are means over folds. Intervals come from resampling people
within fold and group, with the same resamples for all, so differences are paired. Resamples cannot
show an error that no one made, so a score's interval is widened to that of its formula, where that is wider.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logit

from mssmplus_app.io.files import write_table
from mssmplus_app.io.store import StoredFeatures
from mssmplus_app.messages import progress
from mssmplus_app.models.chain import ModelSpec
from mssmplus_app.models.ensemble import Ensemble, Scores
from mssmplus_app.models.folds import FitRules
from mssmplus_app.stats import metrics
from mssmplus_app.stats.design import Overlap, effective_sizes, logistic_fit
from mssmplus_app.stats.streaming import spans

RESAMPLES = 1000
METRICS: dict[str, metrics.Metric] = {
    "auroc": metrics.auroc,
    "auroc_balanced": metrics.auroc,
    "auprc": metrics.auprc,
    "sensitivity": metrics.sensitivity,
    "specificity": metrics.specificity,
    "brier": metrics.brier,
}
FIRST_METRICS = ["auroc", "auroc_low", "auroc_high", "auroc_sd", "auroc_balanced", "auprc", "auprc_sd"]
SUBGROUP_SCORES = ["auroc", "auroc_low", "auroc_high", "mean_probability_cases", "mean_probability_controls"]
RANKING = ("auroc", "auroc_balanced", "auprc")
Key = tuple[str, str]


class Evaluation:
    """``overlap`` are the people's weights for ``auroc_balanced``."""

    def __init__(self, predictions: pd.DataFrame, overlap: np.ndarray, seed: int) -> None:
        by_method = predictions.groupby(["features", "model"], sort=False)
        self.probabilities = {key: rows["probability"].to_numpy() for key, rows in by_method}
        people = by_method.get_group(next(iter(self.probabilities)))
        self.labels, self.overlap, folds = people["label"].to_numpy(int), overlap, pd.factorize(people["fold"])[0]
        counts = metrics.bootstrap_counts(2 * folds + self.labels, RESAMPLES, np.random.default_rng(seed))
        self._folds = [(folds == fold, counts[:, folds == fold]) for fold in np.unique(folds)]
        self._scores = cache(self._score)
        controls, cases = np.bincount(self.labels, minlength=2)
        self._variances = {
            "auroc": metrics.auroc_variance(cases, controls),
            "auroc_balanced": metrics.auroc_variance(*effective_sizes(overlap, self.labels)),
            "auprc": metrics.share_variance(cases),
            "sensitivity": metrics.share_variance(cases),
            "specificity": metrics.share_variance(controls),
        }

    def table(self, names: Iterable[str] = METRICS) -> pd.DataFrame:
        table = pd.DataFrame(self._row(key, names) for key in self.probabilities)
        return table[list(dict.fromkeys(["features", "model", *FIRST_METRICS, *table]))]

    def differences(self, pairs: Iterable[tuple[Key, Key]]) -> pd.DataFrame:
        """The first of each pair less the second."""
        rows = []
        for key, baseline in pairs:
            gaps = [(self._scores(key, name) - self._scores(baseline, name)).mean(0) for name in RANKING]
            rows.append([*key, *baseline, *(value for gap in gaps for value in _with_interval(gap))])
        deltas = [f"delta_{name}{end}" for name in RANKING for end in ("", "_low", "_high")]
        return pd.DataFrame(rows, columns=["features", "model", "baseline_features", "baseline_model", *deltas])

    def subgroups(self, groupings: pd.DataFrame) -> pd.DataFrame:
        """Results for each value of each column, over all folds together. One row of ``groupings`` is one person."""
        rows = []
        for variable, values in groupings.items():
            for value, members in values.groupby(values, observed=True).indices.items():
                labels = self.labels[members]
                counts = metrics.bootstrap_counts(labels, RESAMPLES, np.random.default_rng(0))
                for key, everyone in self.probabilities.items():
                    own, sizes = everyone[members], np.bincount(labels, minlength=2)
                    area = [np.nan] * 3
                    if sizes.min() >= 3:
                        area = _with_interval(metrics.auroc(labels, own, counts), metrics.auroc_variance(*sizes))
                    means = [own[labels == label].mean() if sizes[label] else np.nan for label in (1, 0)]
                    rows.append([*key, variable, value, sizes[1], sizes[0], *area, *means])
        return pd.DataFrame(
            rows, columns=["features", "model", "variable", "value", "n_cases", "n_controls", *SUBGROUP_SCORES]
        )

    def _score(self, key: Key, name: str) -> np.ndarray:
        """(n_folds, 1 + resamples): the observed score first."""
        weights, own = self.overlap if name == "auroc_balanced" else np.ones(len(self.labels)), self.probabilities[key]
        return np.array(
            [METRICS[name](self.labels[rows], own[rows], each * weights[rows]) for rows, each in self._folds]
        )

    def _row(self, key: Key, names: Iterable[str]) -> dict[str, object]:
        row: dict[str, object] = {"features": key[0], "model": key[1]}
        for name in names:
            scores = self._scores(key, name)
            row |= zip(
                (name, f"{name}_low", f"{name}_high"),
                _with_interval(scores.mean(0), self._variances.get(name)),
                strict=True,
            )
            if name in ("auroc", "auprc"):
                row[f"{name}_sd"] = scores[:, 0].std(ddof=1) if len(scores) > 1 else np.nan
        (slope,), _ = logistic_fit(logit(self.probabilities[key].clip(1e-7, 1 - 1e-7))[:, None], self.labels)
        return row | {"calibration_slope": slope, "n": len(self.labels), "prevalence": self.labels.mean()}


def _with_interval(scores: np.ndarray, variance: Callable[[float], float] | None = None) -> list[float]:
    """The observed score, which comes first, and the ends of its interval."""
    ends = [*np.percentile(scores[1:], [2.5, 97.5]), *(metrics.score_interval(scores[0], variance) if variance else ())]
    return [scores[0], min(ends), max(ends)]


PEOPLE_AT_ONCE = 256
AGE_BANDS = {"under 65": 0, "65 to 74": 65, "75 and over": 75}


def prediction_table(method: ModelSpec, people: pd.DataFrame, probabilities: np.ndarray) -> pd.DataFrame:
    table = people[["participant_id", "session_id", "fold", "label"]].astype({"label": "Int64"})
    table.insert(0, "model", method.model)
    table.insert(0, "features", method.feature_set.name)
    return table.assign(probability=probabilities)


def evaluate(predictions: pd.DataFrame, people: pd.DataFrame, protocol: FitRules) -> Evaluation:
    return Evaluation(predictions, _scoring_weights(people, protocol), protocol.seed)


def write_evaluation(
    folder: Path, predictions: pd.DataFrame, evaluation: Evaluation | None, people: pd.DataFrame
) -> pd.DataFrame:
    """Write the predictions and, where they can be evaluated, their scores. Returns the table of metrics."""
    write_table(folder / "predictions.tsv", predictions)
    if evaluation is None:
        return pd.DataFrame()
    ages = pd.cut(people["age"], [*AGE_BANDS.values(), np.inf], right=False, labels=list(AGE_BANDS))
    write_table(folder / "subgroups.tsv", evaluation.subgroups(people[["sex", "vendor"]].assign(age=ages)))
    write_table(folder / "differences.tsv", evaluation.differences(_baseline_pairs(list(evaluation.probabilities))))
    write_table(folder / "metrics.tsv", metrics := evaluation.table())
    return metrics


def group_means(people: pd.DataFrame, protocol: FitRules) -> np.ndarray:
    """(2, n_people): the weights of a mean over the controls and over the cases, with the covariates held equal."""
    weights = _scoring_weights(people, protocol) * (people["label"].to_numpy() == [[0], [1]])
    return weights / np.maximum(weights.sum(1, keepdims=True), 1e-12)


def score_in_batches(
    model: Ensemble, features: StoredFeatures, people: pd.DataFrame
) -> Iterator[tuple[pd.DataFrame, Scores]]:
    for batch in progress(list(spans(len(people), PEOPLE_AT_ONCE)), "Scoring"):
        own = features.of_set(model.method.feature_set).of_people(np.arange(len(people))[batch])
        yield people.iloc[batch], model.score(own, people.iloc[batch], explain=False)


def _baseline_pairs(keys: Sequence[tuple[str, str]]) -> list[tuple[tuple[str, str], tuple[str, str]]]:
    """Each model against the baselines on the same features, and against itself on thickness alone."""
    pairs = [
        (key, baseline)
        for key in keys
        for baseline in ((key[0], "linear"), (key[0], "covariates"), ("thickness", key[1]))
        if key[1] != "covariates"
    ]
    return [(key, baseline) for key, baseline in pairs if baseline != key and baseline in keys]


def _scoring_weights(people: pd.DataFrame, protocol: FitRules) -> np.ndarray:
    """Overlap weights from all of these people. They only score; nothing is trained with them."""
    return Overlap.fit(people, protocol.design(people)).weights(people)
