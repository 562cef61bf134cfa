"""``--analyses classify``: cross-validated scores, their explanations, saved models and the external test."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from mssmplus_app.dataset.files import write_table
from mssmplus_app.dataset.model_card import cohort_digest, describe_population
from mssmplus_app.models.ensemble import Ensemble
from mssmplus_app.models.method import Method
from mssmplus_app.models.saving import save_model
from mssmplus_app.stats.design import effective_size
from mssmplus_app.study.experiment import Experiment
from mssmplus_app.study.explanations import write_explanations
from mssmplus_app.study.plan import Needs, Plan
from mssmplus_app.study.predictions import evaluate, prediction_table, score_in_batches, write_evaluation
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


def _training_curves(experiment: Experiment, methods: list[Method]) -> pd.DataFrame:
    rows = [
        {"features": method.feature_set.name, "model": method.model, "fold": split.name, **epoch}
        for method in methods
        for split in experiment.splits
        for epoch in experiment.outcome(method, split).history
    ]
    return pd.DataFrame(rows, columns=["features", "model", "fold", "epoch", "train_loss", "validation_loss"])


def _ensemble(experiment: Experiment, method: Method, results: dict) -> Ensemble:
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
