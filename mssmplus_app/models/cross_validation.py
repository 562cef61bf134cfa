"""``--analyses classify``: cross-validated scores, their explanations, saved models and the external test."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from mssmplus_app.io.files import write_table
from mssmplus_app.io.formats import write_labels
from mssmplus_app.io.surface_maps import statistic_ending, surface_paths, write_cortex_maps
from mssmplus_app.models.card import cohort_digest, describe_population
from mssmplus_app.models.chain import ModelSpec
from mssmplus_app.models.ensemble import Ensemble
from mssmplus_app.models.evaluation import evaluate, prediction_table, score_in_batches, write_evaluation
from mssmplus_app.models.fitting import Experiment
from mssmplus_app.models.patches import by_region
from mssmplus_app.models.saving import save_model
from mssmplus_app.stats.design import effective_size
from mssmplus_app.study.plan import Needs, Plan
from mssmplus_app.study.study import Study


def needs(plan: Plan) -> Needs:
    return Needs(plan.methods())


def run(study: Study, folder: Path) -> None:
    experiment, methods = Experiment.of(study), study.methods()
    experiment.run(methods, "Training")
    predictions = experiment.predictions(methods)
    evaluation = experiment.evaluate(predictions)
    metrics = write_evaluation(folder / "classification", predictions, evaluation, experiment.tested)
    write_table(folder / "classification/training.tsv", _training_curves(experiment, methods))
    write_explanations(folder / "explanations", experiment, methods)
    study.facts["classify"] = {
        "weighted_folds": sum(experiment.fold(split).weighted for split in experiment.splits),
        "effective_size": effective_size(evaluation.overlap, evaluation.labels),
        "unharmonized": _unharmonized(experiment),
    }
    _warn(study, study.facts["classify"])
    if study.settings.published:
        return
    held_out = []
    for method, results in zip(methods, metrics.to_dict("records"), strict=True):
        model = _ensemble(experiment, method, results)
        save_model(model, folder / "models" / f"{method.feature_set.name}_{method.model}")
        if len(study.rows("holdout")):
            held_out.append(_score_holdout(study, model))
    if held_out:
        people, predictions = study.people.iloc[study.rows("holdout")], pd.concat(held_out)
        both_groups = people["label"].nunique() == 2
        external = evaluate(predictions, people, study.protocol) if both_groups else None
        write_evaluation(folder / "holdout", predictions, external, people)


def _warn(study: Study, facts: dict[str, Any]) -> None:
    cohort, settings = study.cohort, study.settings
    if cohort.covariates and not settings.published and facts["weighted_folds"] < settings.folds:
        study.warnings.append(
            f"The groups barely overlap in {', '.join(cohort.covariates)} (effective sample size "
            f"{facts['effective_size']:.0f} of {len(study.rows('analysis'))}), so training was not weighted in every "
            "fold. Trust the balanced AUROC, not the plain one."
        )
    if small := facts["unharmonized"]:
        study.warnings.append(
            f"Too few training people to harmonise, in some or all folds: {cohort.batch} {', '.join(small)}."
        )


def _unharmonized(experiment: Experiment) -> list[str]:
    combats = filter(None, (experiment.fold(split).normalizer.combat for split in experiment.splits))
    return sorted({site for combat in combats for site in set(experiment.people[combat.column]) - set(combat.sites)})


def _training_curves(experiment: Experiment, methods: list[ModelSpec]) -> pd.DataFrame:
    rows = [
        {"features": method.feature_set.name, "model": method.model, "fold": split.name, **epoch}
        for method in methods
        for split in experiment.splits
        for epoch in experiment.outcome(method, split).history
    ]
    return pd.DataFrame(rows, columns=["features", "model", "fold", "epoch", "train_loss", "validation_loss"])


def _ensemble(experiment: Experiment, method: ModelSpec, results: dict) -> Ensemble:
    study, splits = experiment.study, experiment.splits
    card = {
        "Use": "Research use only. Not a medical device.",
        "Population": describe_population(experiment.tested, study.settings.groups, filter(None, [study.cohort.batch])),
        "FeatureSettings": {family: study.feature_settings[family] for family in method.feature_set.families},
        "TrainedOn": [cohort_digest(experiment.people)],
        "CrossValidation": {name: value for name, value in results.items() if pd.notna(value)},
    }
    pipelines = [experiment.pipeline(method, split) for split in splits]
    means = torch.cat([experiment.fold(split).means_of(method.feature_set, split.test) for split in splits], dim=2)
    labels = experiment.tested["label"].to_numpy()
    return Ensemble.of(pipelines, experiment.protocol, means, experiment.logits(method), labels, card)


def _score_holdout(study: Study, model: Ensemble) -> pd.DataFrame:
    rows = study.rows("holdout")
    people = study.people.iloc[rows].assign(fold="holdout")
    batches = score_in_batches(model, study.features.of_people(rows), people)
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


def write_supervertices(study: Study, folder: Path) -> None:
    patches, table = study.patches, study.patches.table()
    paths = surface_paths(folder, study.template, "seg-supervertex_dseg.label")
    for hemi, labels in study.template.to_meshes(patches.spread(table["index"].to_numpy())).items():
        own = table[table["hemi"] == hemi]
        names = [f"{region}_{index}" for region, index in zip(own["region"], own["index"], strict=True)]
        write_labels(paths[hemi], hemi, labels, names)
    write_table(folder / "supervertices.tsv", table)
    study.facts["supervertices"] = {
        "method": study.supervertex_method,
        "per_hemisphere": len(patches) // 2,
        "covered_share": float((patches.labels >= 0).mean()),
        **patches.facts,
    }
