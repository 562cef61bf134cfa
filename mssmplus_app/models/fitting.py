"""Cross-validation as resumable jobs: one pass over the features for the folds, and a job for each fit."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mssmplus_app.cohort.cohort import Cohort
from mssmplus_app.cohort.question import Question, as_question
from mssmplus_app.cohort.store import StoredFeatures
from mssmplus_app.features import FeatureSet, union
from mssmplus_app.io.selection import TRAINING_ROLES
from mssmplus_app.messages import Exit, InputError, progress
from mssmplus_app.models import costs
from mssmplus_app.models.chain import Chain, ModelSpec
from mssmplus_app.models.devices import describe_device, expects_gpu, on_device, require_device
from mssmplus_app.models.evaluation import group_means, prediction_table
from mssmplus_app.models.folds import FitRules, FoldSums, Normalizer, Split, cross_validation, gather_folds
from mssmplus_app.models.learning import fit_chain
from mssmplus_app.models.patches import DEFAULT_COUNTS, Patches
from mssmplus_app.models.training import has_fast_bfloat16
from mssmplus_app.options import DEFAULT_MODELS, ModelOptions, QuestionOptions, split_options
from mssmplus_app.recipes import MODELS, Config, reads_scans
from mssmplus_app.stats.streaming import spans
from mssmplus_app.work.jobs import Job, fingerprint, is_finished
from mssmplus_app.work.resources import PARENT_GB, Cost
from mssmplus_app.work.torch_jobs import load_result, save_result, use_given_threads
from mssmplus_app.work.workspace import Workspace

WORTH_WORKERS_S = 8  # starting one takes about three seconds


@dataclass(frozen=True)
class Gathering:
    """A ``Task``: one pass over the features for several folds. Each of ``folders`` is named by its fingerprint."""

    features: StoredFeatures
    people: pd.DataFrame
    rules: FitRules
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
            folds = gather_folds(*cohort, self.splits, self.rules, self.patches, bar.update)
        for fold, folder in zip(folds, self.folders, strict=True):
            Job(self.name, folder, folder.name, partial(self._save, fold)).run()

    def _save(self, fold: FoldSums, folder: Path) -> None:
        # Apart, so that a chain does not keep everyone's patch means in memory.
        save_result(fold.normalizer, folder / "normalizer.pt")
        save_result((vars(fold) | {"normalizer": None}, self.people, self.patches), folder / "fold.pt")


def load_normalizer(folder: Path) -> Normalizer:
    return load_result(folder / "normalizer.pt")


@lru_cache(maxsize=1)
def load_fold(folder: Path) -> tuple[FoldSums, pd.DataFrame, Patches]:
    parts, people, patches = load_result(folder / "fold.pt")
    return FoldSums(**parts | {"normalizer": load_normalizer(folder)}), people, patches


@lru_cache(maxsize=1)
def _group_means(folder: Path) -> np.ndarray:
    fold, people, _ = load_fold(folder)
    return group_means(people.iloc[fold.split.test], fold.rules)


@dataclass(frozen=True)
class FitResult:
    """One fit's results on its test people. ``maps`` are (2, n_patches): the weighted means of controls and cases."""

    logits: np.ndarray
    maps: dict[str, np.ndarray] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list)
    network_weight: float | None = None  # the share of the network's output that is added to the linear path
    failed: bool = False  # the network is clearly worse than the linear model
    with_baseline: np.ndarray | None = None  # the logits of MODEL+baseline
    device: dict[str, str] | None = None


def fit(fold_folder: Path, method: ModelSpec, features: StoredFeatures, device: str, folder: Path) -> None:
    use_given_threads()
    fold, people, patches = load_fold(fold_folder)
    with on_device(device if method.is_network else "cpu") as place:
        fitted = fit_chain(method, fold, features, people, patches, place)
    bfloat16 = method.is_network and has_fast_bfloat16(place, method.recipe.tokens_read(len(patches)))
    chain, reading, tested = fitted.chain, fitted.tested, people.iloc[fold.split.test]
    assert reading
    maps = {name: _group_means(fold_folder) @ values for name, values in reading.explanations.items()}
    combined = reading.through(fitted.baseline, tested).logits if fitted.baseline else None
    training = fitted.history, fitted.network_weight, fitted.failed
    save_result(
        FitResult(reading.logits, maps, *training, combined, describe_device(place, bfloat16)), folder / "result.pt"
    )
    state = chain.classifier and chain.classifier.cpu().state_dict()
    learned = vars(chain) | {"normalizer": None, "patches": None, "classifier": state}  # the fold has those two
    save_result((learned, fitted.baseline), folder / "chain.pt")


@dataclass(frozen=True, eq=False)
class Setup:
    """A question with the options of its models: what all its cross-validations share."""

    question: Question
    options: ModelOptions

    @classmethod
    def of(cls, source: Cohort | Question, options: Mapping[str, Any]) -> "Setup":
        """From the keywords of a public function. It stops at once if the question cannot be cross-validated."""
        own, asked = split_options(options, ModelOptions, QuestionOptions)
        setup = cls(as_question(source, asked), ModelOptions(**own))
        if unknown := [name for name in setup.options.models or () if name not in MODELS]:
            raise InputError(f"--models {unknown[0]}: the models are {', '.join(MODELS)}.", Exit.USAGE)
        setup.question.require(setup.options.folds)
        require_device(setup.workspace)
        return setup

    def read(self, feature_set: FeatureSet | None = None) -> "Setup":
        question = self.question.read(feature_set)
        question.require(self.options.folds)  # damaged scans may have left too few
        return replace(self, question=question)

    @property
    def workspace(self) -> Workspace:
        return self.question.cohort.workspace

    @cached_property
    def config(self) -> Config:
        return Config.read(self.options.config, published=self.question.options.published)

    @property
    def named_models(self) -> list[str]:
        """Those that ``models`` names and that read features."""
        return [model for model in self.options.models or () if reads_scans(model)]

    def methods(self, sets: Iterable[FeatureSet] | None = None, models: Sequence[str] = ()) -> list[ModelSpec]:
        """Each model on each feature set; by default, those of the options."""
        models = models or self.options.models or DEFAULT_MODELS
        sets = self.question.feature_sets if sets is None else sets
        return [ModelSpec(model, feature_set, self.config.recipe(model)) for feature_set in sets for model in models]

    @cached_property
    def rules(self) -> FitRules:
        question, asked = self.question, self.question.options
        return FitRules(
            covariates=question.covariates,
            categories=tuple(sorted(question.categories)),
            batch=asked.harmonize,
            age_degree=asked.age_degree,
            published=asked.published,
            seed=asked.seed,
            baseline=asked.baseline or (),
            outcome=question.outcome.kind,
        )

    @property
    def supervertex_method(self) -> str:
        return self.options.supervertex_method or ("bfs" if self.question.options.published else "partition")

    @property
    def patches(self) -> Patches:
        return _patches(self.question.cohort.template, self.supervertex_method, self.options.supervertices)

    def costs(self, methods: Sequence[ModelSpec]) -> dict[str, list[Cost]]:
        """The jobs of one cross-validation of each of these, by stage, before anything is read."""
        people, template, batch = self.question.people, self.question.cohort.template, self.rules.batch
        patches, folds = 2 * (self.options.supervertices or DEFAULT_COUNTS[template.space]), self.options.folds
        maps, sites = len(union(each.feature_set for each in methods).maps), people[batch].nunique() if batch else 0
        size = costs.Size(len(people), template.n_cortex, maps, patches, sites)
        at_once = costs.folds_at_once(size, folds, self.workspace.resources)
        fitted = [each for each in methods if each == each.alone]
        return {
            "Preparing a fold": [costs.of_folds(size, at_once).repeated(folds / at_once)],
            "The largest fit": [costs.of_fit(method, size) for method in fitted for _ in range(folds)],
        }


_patches = lru_cache(maxsize=2)(Patches.make)


def recipes_of(methods: Iterable[ModelSpec]) -> dict[str, Any]:
    """For ``analysis.json``."""
    return {each.model: asdict(each.recipe) for each in methods if each.is_network and each == each.alone}


@dataclass(frozen=True)
class Experiment:
    """People, their features and the splits that every method shares."""

    setup: Setup
    people: pd.DataFrame
    features: StoredFeatures
    splits: list[Split]
    rules: FitRules
    patches: Patches

    @classmethod
    def of(cls, setup: Setup, rows: np.ndarray | None = None) -> "Experiment":
        """Cross-validation of everyone analysed, or of ``rows`` alone with an age model of their own."""
        question = setup.question
        rows = question.rows(*TRAINING_ROLES) if rows is None else rows
        people = question.people.iloc[rows].reset_index(drop=True)
        analysed, reference = (np.flatnonzero(people["role"] == role) for role in ("analysis", "age_reference"))
        rules, labels = setup.rules, people["label"].to_numpy()
        splits = cross_validation(analysed, labels, reference, setup.options.folds, rules.seed, rules.sites(people))
        return cls(setup, people, question.features().of_people(rows), splits, setup.rules, setup.patches)

    def gather(self) -> None:
        """Prepare the folds that are not done yet, as many in one pass as the memory allows."""
        workspace, folders = self.setup.workspace, self._fold_folders
        splits = [split for split in self.splits if not is_finished(folders[split.name], folders[split.name].name)]
        at_once = costs.folds_at_once(self.size, len(splits), workspace.resources)
        shared = self.features, self.people, self.rules, self.patches
        groups = [splits[some] for some in spans(len(splits), at_once)]
        tasks = [Gathering(*shared, group, [folders[split.name] for split in group]) for group in groups]
        workspace.run_all(tasks, "Preparing folds", memory_gb=costs.of_folds(self.size, at_once).memory_gb, workers=1)

    def run(self, methods: Iterable[ModelSpec], title: str) -> None:
        """Do the folds and fits that are not done yet."""
        self.gather()
        each_cost = {method.alone: costs.of_fit(method.alone, self.size) for method in methods}
        by_cost = sorted(each_cost, key=lambda method: -each_cost[method].seconds)
        # A GPU takes one network at a time, and the other fits need not queue for it.
        on_gpu = [each for each in by_cost if each.is_network and expects_gpu(self.setup.workspace.device)]
        for group, alone in (([each for each in by_cost if each not in on_gpu], False), (on_gpu, True)):
            jobs = {self._fit_job(method, split): each_cost[method] for split in self.splits for method in group}
            self._run_jobs({job: cost for job, cost in jobs.items() if not job.is_done()}, title, alone=alone)

    def _run_jobs(self, jobs: Mapping[Job, Cost], title: str, *, alone: bool) -> None:
        if jobs:
            memory_gb = max(cost.memory_gb for cost in jobs.values())
            workers = int(alone or sum(cost.seconds for cost in jobs.values()) < WORTH_WORKERS_S)
            self.setup.workspace.run_all(list(jobs), title, memory_gb=memory_gb, reserved_gb=PARENT_GB, workers=workers)

    @cached_property
    def size(self) -> costs.Size:
        sites = self.people[self.rules.batch].nunique() if self.rules.batch else 0
        return costs.Size(len(self.people), *self.features.shape[:2], len(self.patches), sites)

    @cached_property
    def tested(self) -> pd.DataFrame:
        """The test people, fold after fold: the order of every method's predictions."""
        return pd.concat(
            [self.people.iloc[split.test].assign(fold=split.name) for split in self.splits], ignore_index=True
        )

    def fold(self, split: Split) -> FoldSums:
        return load_fold(self._fold_folders[split.name])[0]

    def result(self, method: ModelSpec, split: Split) -> FitResult:
        result = load_result(self._fit_job(method.alone, split).folder / "result.pt")
        if method == method.alone:
            return result
        assert result.with_baseline is not None
        return FitResult(result.with_baseline)

    def chain(self, method: ModelSpec, split: Split) -> Chain:
        parts, baseline = load_result(self._fit_job(method.alone, split).folder / "chain.pt")
        if state := parts["classifier"]:
            parts["classifier"] = method.classifier(state["centre"].shape, self.patches)
            parts["classifier"].load_state_dict(state)
        normalizer = load_normalizer(self._fold_folders[split.name])
        chain = Chain(**parts | {"method": method.alone, "patches": self.patches, "normalizer": normalizer})
        return chain if method == method.alone else chain.plus(baseline)

    def logits(self, method: ModelSpec) -> np.ndarray:
        return np.concatenate([self.result(method, split).logits for split in self.splits])

    def predictions(self, methods: Iterable[ModelSpec]) -> pd.DataFrame:
        link, outcome = self.rules.kind.link, self.rules.outcome
        tables = [prediction_table(method, self.tested, link(self.logits(method)), outcome) for method in methods]
        return pd.concat(tables, ignore_index=True)

    @cached_property
    def _fold_folders(self) -> dict[str, Path]:
        """By the split's name. Each is named by its fingerprint."""
        rules = self.rules
        columns = [
            "checksum",
            "label",
            "weight",
            "age",
            "sex",
            *rules.covariates,
            *rules.baseline,
            rules.batch or "age",
        ]
        geometry = self.patches.labels, self.patches.members, self.patches.regions
        table = self.people[list(dict.fromkeys(columns))].to_json()
        shared = fingerprint(table, self.features.feature_set, self.rules, geometry)
        return {split.name: self.setup.workspace.folder / "folds" / fingerprint(shared, split) for split in self.splits}

    def _fit_job(self, method: ModelSpec, split: Split) -> Job:
        if not method.reads_scans:  # the same for every feature set
            method = replace(method, feature_set=self.features.feature_set)
        fold, workspace = self._fold_folders[split.name], self.setup.workspace
        digest = fingerprint(fold.name, method)
        write = partial(fit, fold, method, self.features.of_set(method.feature_set), workspace.device)
        name = f"{method.model} on {method.feature_set.name}, fold {split.name}"
        return Job(name, workspace.folder / "fits" / digest, digest, write)
