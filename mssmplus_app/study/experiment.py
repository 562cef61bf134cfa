"""Cross-validation as resumable jobs: one for each fold's pass over the features, one for each fit."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from mssmplus_app.dataset.selection import TRAINING_ROLES
from mssmplus_app.dataset.store import StoredFeatures
from mssmplus_app.jobs.costs import Cost
from mssmplus_app.jobs.dispatch import run_all
from mssmplus_app.jobs.job import Job, fingerprint
from mssmplus_app.models.devices import choose_device
from mssmplus_app.models.evaluation import Evaluation
from mssmplus_app.models.fold import Fold, Protocol
from mssmplus_app.models.inputs import Method
from mssmplus_app.models.patches import Patches
from mssmplus_app.models.pipeline import Pipeline
from mssmplus_app.models.splits import Split, cross_validation
from mssmplus_app.study import costs
from mssmplus_app.study.predictions import evaluate, group_means, prediction_table
from mssmplus_app.study.study import Study
from mssmplus_app.study.torch_jobs import load_result, save_result, use_given_threads

WORTH_WORKERS_S = 8  # starting one takes about three seconds


@dataclass(frozen=True)
class Outcome:
    """One fit's results on its test people. ``maps`` are (2, n_patches): the weighted means of controls and cases."""

    logits: np.ndarray
    maps: dict[str, np.ndarray]
    history: list[dict[str, float]]
    learned: dict[str, Any]


@dataclass(frozen=True)
class Experiment:
    """People, their features and the splits that every method shares."""

    study: Study
    people: pd.DataFrame
    features: StoredFeatures
    splits: list[Split]
    protocol: Protocol
    patches: Patches
    _digests: dict[str, str] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, study: Study, rows: np.ndarray | None = None) -> "Experiment":
        """Cross-validation of everyone analysed, or of ``rows`` alone with an age model of their own."""
        rows = study.rows(*TRAINING_ROLES) if rows is None else rows
        people, settings = study.people.iloc[rows].reset_index(drop=True), study.settings
        analysed, reference = (np.flatnonzero(people["role"] == role) for role in ("analysis", "age_reference"))
        splits = cross_validation(analysed, people["label"].to_numpy(), reference, settings.folds, settings.seed)
        return cls(study, people, study.features.of_people(rows), splits, study.protocol, study.patches)

    def run(self, methods: Iterable[Method], title: str) -> None:
        """Do the folds and fits that are not done yet."""
        size = self.size
        self._run({self._fold_job(split): costs.of_fold(size) for split in self.splits}, "Preparing folds")
        methods = sorted(methods, key=lambda method: -costs.of_fit(method, size).seconds)
        jobs = {self._fit_job(method, split): costs.of_fit(method, size) for split in self.splits for method in methods}
        on_gpu = choose_device(self.study.settings.device).type == "cuda" and any(each.is_network for each in methods)
        self._run(jobs, title, alone=on_gpu)
        self.study.facts["recipes"] |= {each.model: asdict(each.recipe) for each in methods if each.is_network}

    @property
    def size(self) -> costs.Size:
        sites = self.people[self.protocol.batch].nunique() if self.protocol.batch else 0
        return costs.Size(len(self.people), *self.features.shape[:2], len(self.patches), sites)

    @property
    def tested(self) -> pd.DataFrame:
        """The test people, fold after fold: the order of every method's predictions."""
        return pd.concat(
            [self.people.iloc[split.test].assign(fold=split.name) for split in self.splits], ignore_index=True
        )

    def fold(self, split: Split) -> Fold:
        return _load(self._fold_job(split).folder)[0]

    def outcome(self, method: Method, split: Split) -> Outcome:
        return load_result(self._fit_job(method, split).folder / "outcome.pt")

    def pipeline(self, method: Method, split: Split) -> Pipeline:
        learned = self.outcome(method, split).learned
        classifier = method.classifier(learned["state"]["centre"].shape, self.patches)
        classifier.load_state_dict(learned["state"])
        return Pipeline(
            method, self.patches, self.fold(split).normalizer, learned["pls"], learned["design"], classifier
        )

    def predictions(self, methods: Iterable[Method]) -> pd.DataFrame:
        tested, tables = self.tested, []
        for method in methods:
            logits = np.concatenate([self.outcome(method, split).logits for split in self.splits])
            tables.append(prediction_table(method, tested, expit(logits)))
        return pd.concat(tables, ignore_index=True)

    def evaluate(self, predictions: pd.DataFrame) -> Evaluation:
        return evaluate(predictions, self.tested, self.protocol)

    def _run(self, jobs: dict[Job, Cost], title: str, *, alone: bool = False) -> None:
        pending = {job: cost for job, cost in jobs.items() if not job.is_done()}
        if pending:
            alone = alone or sum(cost.seconds for cost in pending.values()) < WORTH_WORKERS_S
            memory_gb = max(cost.memory_gb for cost in pending.values())
            run_all(list(pending), self.study.settings, title, memory_gb=memory_gb, reserved_gb=1, workers=int(alone))

    def _fold_job(self, split: Split) -> Job:
        if split.name not in self._digests:
            columns = ["checksum", "label", "age", "sex", *self.protocol.covariates, self.protocol.batch or "label"]
            table = self.people[list(dict.fromkeys(columns))].to_json()
            geometry = self.patches.labels, self.patches.members, self.patches.regions
            self._digests[split.name] = fingerprint(table, self.features.feature_set, split, self.protocol, geometry)
        digest, parts = self._digests[split.name], (self.features, self.people, split, self.protocol, self.patches)
        return Job(f"fold {split.name}", self.study.settings.work / "folds" / digest, digest, partial(_gather, *parts))

    def _fit_job(self, method: Method, split: Split) -> Job:
        if method.model == "covariates":  # the same for every feature set
            method = replace(method, feature_set=self.features.feature_set)
        fold, settings = self._fold_job(split), self.study.settings
        digest = fingerprint(fold.fingerprint, method)
        features = self.features.of_set(method.feature_set) if method.needs_vertices else None
        write = partial(_fit, fold.folder, method, features, settings.device)
        name = f"{method.model} on {method.feature_set.name}, fold {split.name}"
        return Job(name, settings.work / "fits" / digest, digest, write)


def _gather(
    features: StoredFeatures, people: pd.DataFrame, split: Split, protocol: Protocol, patches: Patches, folder: Path
) -> None:
    use_given_threads()
    fold = Fold.gather(features, features.feature_set, people, split, protocol, patches)
    save_result((fold, people, patches), folder / "fold.pt")


@lru_cache(maxsize=1)
def _load(folder: Path) -> tuple[Fold, pd.DataFrame, Patches]:
    return load_result(folder / "fold.pt")


def _fit(fold_folder: Path, method: Method, features: Any, device: str, folder: Path) -> None:
    use_given_threads()
    fold, people, patches = _load(fold_folder)
    place = choose_device(device if method.is_network else "cpu")
    pipeline, inputs, history = Pipeline.fit(method, fold, features, people, patches, place)
    reading, tested = pipeline.read(inputs), people.iloc[fold.split.test]
    maps = {"attribution": reading.attributions, "attention": reading.attention}
    means = group_means(tested, fold.protocol)
    learned = {"pls": pipeline.pls, "design": pipeline.design, "state": pipeline.classifier.cpu().state_dict()}
    summaries = {name: means @ values for name, values in maps.items() if values is not None}
    save_result(Outcome(reading.logits, summaries, history, learned), folder / "outcome.pt")
