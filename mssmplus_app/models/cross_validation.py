"""Cross-validated scores, their explanations, saved models and the external test."""

import math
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
from mssmplus_app.messages import Exit, InputError, listing
from mssmplus_app.models.card import make_card
from mssmplus_app.models.chain import ModelSpec, with_baselines
from mssmplus_app.models.ensemble import Ensemble
from mssmplus_app.models.evaluation import Evaluation, can_evaluate, prediction_table, write_evaluation
from mssmplus_app.models.experiments import Findings, failed_fits, leave_out, network_fits, values_to_leave_out
from mssmplus_app.models.fitting import Experiment, Setup, recipes_of
from mssmplus_app.models.patches import by_region
from mssmplus_app.models.saving import save_model
from mssmplus_app.models.trainers import keep_cohort_table
from mssmplus_app.stats.streaming import spans

PEOPLE_AT_ONCE = 256


def cross_validate(source: Cohort | Question, **options: Any) -> "CrossValidation":
    """Train each model on some people and test it on the others, until everyone has been tested once.

    Parameters
    ----------
    source : Cohort or Question
    **options
        The command's options, with ``_`` for ``-``. For the models: ``models``, ``folds``, ``supervertices``,
        ``supervertex_method``, ``prevalence`` and ``config``. With a Cohort, also those of `ask`, such as ``groups``,
        ``outcome``, ``features``, ``baseline``, ``subgroups`` and ``leave_out``.

    Returns
    -------
    CrossValidation

    Examples
    --------
    >>> result = mp.cross_validate(cohort, features="thickness", models="linear", baseline="none")
    >>> result.metrics[["features", "model"]].to_numpy().tolist()
    [['thickness', 'linear']]
    >>> scores = mp.cross_validate(cohort, outcome="MMSE", features="thickness", models="linear").metrics
    >>> {"r", "r2", "mae"} <= set(scores)
    True
    """
    setup = Setup.of(source, options)
    planned_methods(setup)  # stops before anything is read
    setup = setup.read()
    experiment, methods, column = Experiment.of(setup), classify_methods(setup), setup.question.options.leave_out
    experiment.run(methods, "Training")
    return CrossValidation(experiment, methods, leave_out(setup, column, methods) if column else None)


def classify_methods(setup: Setup) -> list[ModelSpec]:
    return with_baselines(setup.methods()) if setup.rules.baseline else setup.methods()


def planned_methods(setup: Setup) -> list[ModelSpec]:
    """Each model as often as it will be cross-validated. Options that the cohort does not allow stop here."""
    if setup.options.prevalence and setup.rules.outcome != "classes":
        raise InputError(
            f"--prevalence is a share of cases, but {setup.question.outcome.name} is a number. Leave it out.",
            Exit.USAGE,
        )
    column = setup.question.options.leave_out
    left_out = sum(not note for _, note in values_to_leave_out(setup, column).values()) if column else 0
    return classify_methods(setup) * (1 + math.ceil(left_out / setup.options.folds))


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation:
    """Each person's prediction from a fold that did not train on them, the scores, and the fitted models.

    `cross_validate` makes one.

    Attributes
    ----------
    predictions, metrics, differences, subgroups : pandas.DataFrame
        As the files of those names in ``classification/``.
    left_out : Findings or None
        With ``leave_out``, its ``tables`` are the files of ``leave_out/``.
    warnings : list of str

    Examples
    --------
    >>> result = mp.cross_validate(cohort, features="thickness", models="linear")
    >>> result.save(tmp / "scores")
    >>> (tmp / "scores/classification/metrics.tsv").exists()
    True
    """

    experiment: Experiment
    methods: Sequence[ModelSpec]
    left_out: Findings | None = None

    def __repr__(self) -> str:
        scores = self.metrics[["features", "model", *self.evaluation.judge.first_columns[:3]]]
        return f"<CrossValidation of {len(self.experiment.tested):,} people>\n{scores.round(3).to_string(index=False)}"

    @cached_property
    def predictions(self) -> pd.DataFrame:
        return self.experiment.predictions(self.methods)

    @cached_property
    def evaluation(self) -> Evaluation:
        return self._evaluate(self.predictions, self.experiment.tested)

    @property
    def metrics(self) -> pd.DataFrame:
        return self.evaluation.tables["metrics"]

    @property
    def differences(self) -> pd.DataFrame:
        return self.evaluation.tables["differences"]

    @property
    def subgroups(self) -> pd.DataFrame:
        return self.evaluation.tables["subgroups"]

    @cached_property
    def facts(self) -> dict[str, Any]:
        devices = [fit.device for _, fit in network_fits(self.experiment, self.methods)]
        distinct = [device for at, device in enumerate(devices) if device not in devices[:at]]
        return {"recipes": recipes_of(self.methods), "devices": distinct}

    @cached_property
    def warnings(self) -> list[str]:
        rules, (n, balanced), found = self.experiment.rules, self.metrics[["n", "n_balanced"]].iloc[0], []
        if balanced < n / 2:
            found.append(
                f"Few people can be compared once the covariates ({', '.join(rules.covariates)}) are held equal: the "
                f"{n:,} people count like {balanced:,}. Go by the balanced score, whose interval allows for this."
            )
        if small := _unharmonized(self.experiment):
            found.append(
                f"These values of {rules.batch} have too few training people to be harmonised, in some or all folds: "
                f"{listing(small)}."
            )
        unscored = self.subgroups.dropna(subset="note").drop_duplicates(["variable", "value"])
        for column in self.experiment.setup.question.options.subgroups or ():
            if len(values := unscored["value"][unscored["variable"] == column]):
                found.append(
                    f"These values of {column} could not be scored, and subgroups.tsv says why: {listing(values)}."
                )
        flagged = self.metrics.dropna(subset="warning")
        found += [f"{row.model} on {row.features}: {row.warning}" for row in flagged.itertuples()]
        return found + list(self.left_out.warnings if self.left_out else ())

    def save(self, folder: str | PathLike) -> None:
        """Write ``classification/``, ``explanations/``, ``models/``, ``holdout/`` and ``leave_out/`` into a folder."""
        folder, experiment, question = Path(folder), self.experiment, self.experiment.setup.question
        write_evaluation(folder / "classification", self.predictions, self.evaluation)
        if self.left_out:
            self.left_out.save(folder)
        write_training(folder / "classification", experiment, self.methods)
        write_explanations(folder / "explanations", experiment, self.methods)
        if question.options.published:
            return
        keep_cohort_table(question, folder)
        held_out = []
        for method, results in zip(self.methods, self.metrics.to_dict("records"), strict=True):
            model = _ensemble(experiment, method, results)
            save_model(model, folder / "models" / f"{method.feature_set.name}_{method.model}")
            if len(question.rows("holdout")):
                held_out.append(_score_holdout(question, model))
        if held_out:
            people, predictions = question.people.iloc[question.rows("holdout")], pd.concat(held_out)
            judged = can_evaluate(people["label"], experiment.rules.outcome)
            write_evaluation(folder / "holdout", predictions, self._evaluate(predictions, people) if judged else None)

    def _evaluate(self, predictions: pd.DataFrame, people: pd.DataFrame) -> Evaluation:
        setup = self.experiment.setup
        subgroups = setup.question.options.subgroups or ()
        if "age" in setup.question.outcome.columns:  # hidden from the models, but it still makes subgroups
            people = people.assign(age=people["scan"].map(setup.question.scans.set_index("scan")["age"]))
        failed = failed_fits(self.experiment, self.methods)
        return Evaluation(predictions, people, setup.rules, subgroups, setup.options.prevalence, failed)


def _unharmonized(experiment: Experiment) -> list[str]:
    combats = filter(None, (experiment.fold(split).normalizer.combat for split in experiment.splits))
    return sorted({site for combat in combats for site in set(experiment.people[combat.column]) - set(combat.sites)})


def write_training(folder: Path, experiment: Experiment, methods: Sequence[ModelSpec]) -> None:
    """The networks' losses in each epoch, and how each of their fits ended."""
    epochs, ends, names = [], [], ["features", "model", "fold"]
    for own, fit in network_fits(experiment, methods):
        epochs += [own | epoch for epoch in fit.history]
        ends.append([*own.values(), len(fit.history), fit.network_weight, fit.failed])
    write_table(
        folder / "training.tsv", pd.DataFrame(epochs, columns=[*names, "epoch", "train_loss", "validation_loss"])
    )
    write_table(folder / "fits.tsv", pd.DataFrame(ends, columns=[*names, "epochs", "network_weight", "failed"]))


def _ensemble(experiment: Experiment, method: ModelSpec, results: dict) -> Ensemble:
    question, splits = experiment.setup.question, experiment.splits
    card = make_card(question, method.feature_set, results)
    chains = [experiment.chain(method, split) for split in splits]
    means = torch.cat([experiment.fold(split).means_of(method.feature_set, split.test) for split in splits], dim=2)
    labels = experiment.tested["label"].to_numpy()
    return Ensemble.of(chains, experiment.rules, means, experiment.logits(method), labels, card)


def _score_holdout(question: Question, model: Ensemble) -> pd.DataFrame:
    rows = question.rows("holdout")
    people = question.people.iloc[rows].assign(fold="holdout")
    features, tables = question.features(model.method.feature_set), []
    for batch in spans(len(rows), PEOPLE_AT_ONCE):
        scores = model.score(features.of_people(rows[batch]), people.iloc[batch], explain=False)
        tables.append(prediction_table(model.method, people.iloc[batch], scores.probabilities, model.rules.outcome))
        if scores.interval is not None:
            tables[-1][["prediction_low", "prediction_high"]] = scores.interval
    return pd.concat(tables)


def write_explanations(folder: Path, experiment: Experiment, methods: Sequence[ModelSpec]) -> None:
    """From test people only: the cases' attribution less the controls', and the attention of both.

    For a number, the people above what their covariates predict stand for the cases.
    """
    tables, patches = [], experiment.patches
    for method in methods:
        fits = [experiment.result(method, split) for split in experiment.splits]
        means = {name: np.mean([each.maps[name] for each in fits], axis=0) for name in fits[0].maps}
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
