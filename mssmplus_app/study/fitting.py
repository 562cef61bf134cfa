"""What the jobs of a cross-validation do, and the files that they leave in the work folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mssmplus_app.dataset.store import StoredFeatures
from mssmplus_app.jobs.job import Job, is_finished
from mssmplus_app.models.devices import choose_device
from mssmplus_app.models.fold import Fold, Protocol
from mssmplus_app.models.gathering import gather_folds
from mssmplus_app.models.method import Method
from mssmplus_app.models.normalizer import Normalizer
from mssmplus_app.models.patches import Patches
from mssmplus_app.models.pipeline import Pipeline
from mssmplus_app.models.splits import Split
from mssmplus_app.progress import progress
from mssmplus_app.study.predictions import group_means
from mssmplus_app.study.torch_jobs import load_result, save_result, use_given_threads


@dataclass(frozen=True)
class Gathering:
    """A ``Task``: one pass over the features for several folds. Each of ``folders`` is named by its fingerprint."""

    features: StoredFeatures
    people: pd.DataFrame
    protocol: Protocol
    patches: Patches
    splits: Sequence[Split]
    folders: Sequence[Path]

    @property
    def name(self) -> str:
        return f"fold {', '.join(split.name for split in self.splits)}"

    def is_done(self) -> bool:
        return all(is_finished(folder, folder.name) for folder in self.folders)

    def run(self) -> None:
        use_given_threads()
        cohort = self.features, self.features.feature_set, self.people
        with progress(None, "Summing the folds", self.features.n_vertices) as bar:
            folds = gather_folds(*cohort, self.splits, self.protocol, self.patches, bar.update)
        for fold, folder in zip(folds, self.folders, strict=True):
            Job(self.name, folder, folder.name, partial(self._save, fold)).run()

    def _save(self, fold: Fold, folder: Path) -> None:
        # Apart, so that a pipeline does not keep everyone's patch means in memory.
        save_result(fold.normalizer, folder / "normalizer.pt")
        save_result((vars(fold) | {"normalizer": None}, self.people, self.patches), folder / "fold.pt")


def load_normalizer(folder: Path) -> Normalizer:
    return load_result(folder / "normalizer.pt")


@lru_cache(maxsize=1)
def load_fold(folder: Path) -> tuple[Fold, pd.DataFrame, Patches]:
    parts, people, patches = load_result(folder / "fold.pt")
    return Fold(**parts | {"normalizer": load_normalizer(folder)}), people, patches


@dataclass(frozen=True)
class Outcome:
    """One fit's results on its test people. ``maps`` are (2, n_patches): the weighted means of controls and cases."""

    logits: np.ndarray
    maps: dict[str, np.ndarray]
    history: list[dict[str, float]]
    learned: dict[str, Any]


def fit(fold_folder: Path, method: Method, features: StoredFeatures, device: str, folder: Path) -> None:
    use_given_threads()
    fold, people, patches = load_fold(fold_folder)
    place = choose_device(device if method.is_network else "cpu")
    pipeline, inputs, history = Pipeline.fit(method, fold, features, people, patches, place)
    reading, means = pipeline.read(inputs), group_means(people.iloc[fold.split.test], fold.protocol)
    learned = {"pls": pipeline.pls, "design": pipeline.design, "state": pipeline.classifier.cpu().state_dict()}
    summaries = {name: means @ values for name, values in reading.explanations.items()}
    save_result(Outcome(reading.logits, summaries, history, learned), folder / "outcome.pt")


def load_outcome(folder: Path) -> Outcome:
    return load_result(folder / "outcome.pt")
