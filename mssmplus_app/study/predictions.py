"""Tables of predictions, and what is needed to judge them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from mssmplus_app.dataset.files import write_table
from mssmplus_app.dataset.store import StoredFeatures
from mssmplus_app.models.ensemble import Ensemble, Scores
from mssmplus_app.models.evaluation import Evaluation
from mssmplus_app.models.fold import Protocol
from mssmplus_app.models.method import Method
from mssmplus_app.progress import progress
from mssmplus_app.stats.blocks import spans
from mssmplus_app.stats.design import Overlap

PEOPLE_AT_ONCE = 256
AGE_BANDS = {"under 65": 0, "65 to 74": 65, "75 and over": 75}


def prediction_table(method: Method, people: pd.DataFrame, probabilities: np.ndarray) -> pd.DataFrame:
    table = people[["participant_id", "session_id", "fold", "label"]].astype({"label": "Int64"})
    table.insert(0, "model", method.model)
    table.insert(0, "features", method.feature_set.name)
    return table.assign(probability=probabilities)


def evaluate(predictions: pd.DataFrame, people: pd.DataFrame, protocol: Protocol) -> Evaluation:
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


def group_means(people: pd.DataFrame, protocol: Protocol) -> np.ndarray:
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


def _scoring_weights(people: pd.DataFrame, protocol: Protocol) -> np.ndarray:
    """Overlap weights from all of these people. They only score; nothing is trained with them."""
    return Overlap.fit(people, protocol.design(people)).weights(people)
