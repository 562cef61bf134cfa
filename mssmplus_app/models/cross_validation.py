"""Cross-validated scores, their explanations, saved models and the external test."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from mssmplus_app.cohort.cohort import Cohort
from mssmplus_app.cohort.question import Question
from mssmplus_app.io.files import write_table
from mssmplus_app.io.formats import write_labels
from mssmplus_app.io.surface_maps import statistic_ending, surface_paths, write_cortex_maps
from mssmplus_app.models.card import cohort_digest, describe_population
from mssmplus_app.models.chain import ModelSpec
from mssmplus_app.models.ensemble import Ensemble
from mssmplus_app.models.evaluation import Evaluation, evaluate, prediction_table, score_in_batches, write_evaluation
from mssmplus_app.models.fitting import Experiment, Setup, recipes_of
from mssmplus_app.models.patches import by_region
from mssmplus_app.models.saving import save_model
from mssmplus_app.stats.design import effective_size


def cross_validate(source: Cohort | Question, **options: Any) -> "CrossValidation":
    """Train each model on some people and test it on the others, until everyone has been tested once."""
    setup = Setup.of(source, options).read()
    experiment, methods = Experiment.of(setup), setup.methods()
    experiment.run(methods, "Training")
    return CrossValidation(experiment, methods)


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation:
    """Each person's prediction from a fold that did not train on them, the scores, and the fitted models."""

    experiment: Experiment
    methods: Sequence[ModelSpec]

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """As ``predictions.tsv``."""
        return self.experiment.predictions(self.methods)

    @cached_property
    def evaluation(self) -> Evaluation:
        return self.experiment.evaluate(self.predictions)

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """As ``metrics.tsv``."""
        return self.evaluation.table()

    @cached_property
    def facts(self) -> dict[str, Any]:
        experiment = self.experiment
        own = {
            "weighted_folds": sum(experiment.fold(split).weighted for split in experiment.splits),
            "effective_size": effective_size(self.evaluation.overlap, self.evaluation.labels),
            "unharmonized": _unharmonized(experiment),
        }
        return {"recipes": recipes_of(self.methods), "classify": own}

    @property
    def warnings(self) -> list[str]:
        rules, facts, found = self.experiment.protocol, self.facts["classify"], []
        if rules.covariates and not rules.published and facts["weighted_folds"] < len(self.experiment.splits):
            found.append(
                f"The groups barely overlap in {', '.join(rules.covariates)} (effective sample size "
                f"{facts['effective_size']:.0f} of {len(self.experiment.tested)}), so training was not weighted in "
                "every fold. Trust the balanced AUROC, not the plain one."
            )
        if small := facts["unharmonized"]:
            found.append(
                f"Too few training people to harmonise, in some or all folds: {rules.batch} {', '.join(small)}."
            )
        return found

    def save(self, folder: str | PathLike) -> None:
        """Write ``classification/``, ``explanations/``, ``models/`` and ``holdout/`` into a folder."""
        folder, experiment, question = Path(folder), self.experiment, self.experiment.setup.question
        write_evaluation(folder / "classification", self.predictions, self.evaluation, experiment.tested)
        write_table(folder / "classification/training.tsv", _training_curves(experiment, self.methods))
        write_explanations(folder / "explanations", experiment, self.methods)
        if question.options.published:
            return
        held_out = []
        for method, results in zip(self.methods, self.metrics.to_dict("records"), strict=True):
            model = _ensemble(experiment, method, results)
            save_model(model, folder / "models" / f"{method.feature_set.name}_{method.model}")
            if len(question.rows("holdout")):
                held_out.append(_score_holdout(question, model))
        if held_out:
            people, predictions = question.people.iloc[question.rows("holdout")], pd.concat(held_out)
            both_groups = people["label"].nunique() == 2
            external = evaluate(predictions, people, experiment.protocol) if both_groups else None
            write_evaluation(folder / "holdout", predictions, external, people)


def _unharmonized(experiment: Experiment) -> list[str]:
    combats = filter(None, (experiment.fold(split).normalizer.combat for split in experiment.splits))
    return sorted({site for combat in combats for site in set(experiment.people[combat.column]) - set(combat.sites)})


def _training_curves(experiment: Experiment, methods: Sequence[ModelSpec]) -> pd.DataFrame:
    rows = [
        {"features": method.feature_set.name, "model": method.model, "fold": split.name, **epoch}
        for method in methods
        for split in experiment.splits
        for epoch in experiment.outcome(method, split).history
    ]
    return pd.DataFrame(rows, columns=["features", "model", "fold", "epoch", "train_loss", "validation_loss"])


def _ensemble(experiment: Experiment, method: ModelSpec, results: dict) -> Ensemble:
    question, splits = experiment.setup.question, experiment.splits
    card = {
        "Use": "Research use only. Not a medical device.",
        "Population": describe_population(
            experiment.tested, question.outcome.groups, filter(None, [experiment.protocol.batch])
        ),
        "FeatureSettings": {family: question.feature_settings[family] for family in method.feature_set.families},
        "TrainedOn": [cohort_digest(question.scans[question.scans["role"] != "holdout"])],
        "CrossValidation": {name: value for name, value in results.items() if pd.notna(value)},
    }
    pipelines = [experiment.pipeline(method, split) for split in splits]
    means = torch.cat([experiment.fold(split).means_of(method.feature_set, split.test) for split in splits], dim=2)
    labels = experiment.tested["label"].to_numpy()
    return Ensemble.of(pipelines, experiment.protocol, means, experiment.logits(method), labels, card)


def _score_holdout(question: Question, model: Ensemble) -> pd.DataFrame:
    rows = question.rows("holdout")
    people = question.people.iloc[rows].assign(fold="holdout")
    batches = score_in_batches(model, question.features().of_people(rows), people)
    return prediction_table(model.method, people, np.concatenate([scores.probabilities for _, scores in batches]))


def write_explanations(folder: Path, experiment: Experiment, methods: Sequence[ModelSpec]) -> None:
    """From test people only: the cases' attribution less the controls', and the attention of both."""
    tables, patches = [], experiment.patches
    for method in methods:
        outcomes = [experiment.outcome(method, split) for split in experiment.splits]
        means = {name: np.mean([each.maps[name] for each in outcomes], axis=0) for name in outcomes[0].maps}
        maps = {
            name: (case - control if name == "attribution" else (case + control) / 2)
            for name, (control, case) in means.items()
        }
        if not maps:
            continue
        for name, values in maps.items():
            ending = statistic_ending(method.feature_set.name, name, model=method.model)
            write_cortex_maps(folder, patches.template, ending, {name: patches.spread(values)})
        tables.append(patches.explained(maps).assign(features=method.feature_set.name, model=method.model))
    if tables:
        table = pd.concat(tables).set_index(["features", "model"]).reset_index()
        write_table(folder / "supervertices.tsv", table)
        write_table(folder / "regions.tsv", by_region(table, "features", "model"))


@dataclass(frozen=True)
class Supervertices:
    """The patches of a run, as label files and a table."""

    setup: Setup
    warnings: Sequence[str] = ()

    @property
    def facts(self) -> dict[str, Any]:
        patches, method = self.setup.patches, self.setup.supervertex_method
        own = {"per_hemisphere": len(patches) // 2, "covered_share": float((patches.labels >= 0).mean())}
        return {"supervertices": {"method": method, **own, **patches.facts}}

    def save(self, folder: Path) -> None:
        patches, table = self.setup.patches, self.setup.patches.table()
        paths = surface_paths(folder, patches.template, "seg-supervertex_dseg.label")
        for hemi, labels in patches.template.to_meshes(patches.spread(table["index"].to_numpy())).items():
            own = table[table["hemi"] == hemi]
            names = [f"{region}_{index}" for region, index in zip(own["region"], own["index"], strict=True)]
            write_labels(paths[hemi], hemi, labels, names)
        write_table(folder / "supervertices.tsv", table)
