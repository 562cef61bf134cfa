"""``--analyses vendors``: do the findings hold on each vendor's scanners, and do the scanners show in the features?"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from mssmplus_app.cohort.requirements import least_group_size
from mssmplus_app.cohort.values import UNKNOWN_VENDOR
from mssmplus_app.io.files import write_table
from mssmplus_app.maps.effects import write_group_maps
from mssmplus_app.maps.testing import EffectTest
from mssmplus_app.messages import InputError
from mssmplus_app.models.chain import ModelSpec, Preparation
from mssmplus_app.models.evaluation import evaluate
from mssmplus_app.models.fitting import Experiment
from mssmplus_app.models.folds import Split
from mssmplus_app.models.recipes import Recipe
from mssmplus_app.models.ridge import fit_ridge
from mssmplus_app.stats.metrics import auroc
from mssmplus_app.stats.tensors import standard_scaling
from mssmplus_app.stats.vendors import matched_subsets, welch_tests
from mssmplus_app.study.plan import Needs, Plan
from mssmplus_app.study.study import Study

PLAIN_PLS = Recipe(pool_weights=False, balance_families=False)


def needs(plan: Plan) -> Needs:
    _comparable_vendors(plan.people, plan.settings.folds)
    return Needs(plan.methods(), rounds=2, maps=True)  # the subsets, and each vendor left out


def _comparable_vendors(people: pd.DataFrame, folds: int) -> list[str]:
    """Those with enough cases and controls to be cross-validated alone."""
    analysed, least = people[people["role"] == "analysis"], least_group_size(folds)
    counts = pd.crosstab(analysed["vendor"], analysed["label"].map({1: "cases", 0: "controls"}).rename("group"))
    vendors = [vendor for vendor in counts.index[counts.min(axis=1) >= least] if vendor != UNKNOWN_VENDOR]
    if len(vendors) < 2:
        raise InputError(
            f"--analyses vendors needs two vendors with at least {least} cases and {least} controls each:\n{counts}\n"
            "Add people, name the vendor's column with --column vendor=COLUMN, or leave this analysis out."
        )
    return vendors


def run(study: Study, folder: Path) -> None:
    folder, vendors = folder / "vendors", _comparable_vendors(study.people, study.settings.folds)
    rows = np.intersect1d(study.rows("analysis"), np.flatnonzero(study.people["vendor"].isin(vendors)))
    rng = np.random.default_rng(study.settings.seed)
    subsets = matched_subsets(study.people["vendor"].to_numpy(str)[rows], study.labels[rows], rng)
    _within_vendors(study, {vendor: rows[subset] for vendor, subset in subsets.items()}, folder)
    _leave_one_out(study, vendors, folder)
    experiment = Experiment.of(study)
    _compare_means(experiment, vendors, folder)
    harmonized = study.cohort.batch or "vendor"
    predictability = [
        _predictability(replace(experiment, protocol=replace(study.protocol, batch=batch)), vendors).assign(
            harmonized=name
        )
        for name, batch in (("no", None), ("yes", harmonized))
    ]
    write_table(folder / "predictability.tsv", pd.concat(predictability))
    cases = int(study.labels[rows[subsets[vendors[0]]]].sum())
    study.facts["vendors"] = {
        "vendors": {vendor: f"vendor-{number}" for number, vendor in enumerate(subsets, 1)},
        "subset_cases": cases,
        "subset_controls": len(subsets[vendors[0]]) - cases,
        "harmonized_column": harmonized,
    }


def _within_vendors(study: Study, subsets: dict[str, np.ndarray], folder: Path) -> None:
    shares, metrics, predictions = [], [], []
    for number, (vendor, rows) in enumerate(subsets.items(), 1):
        # Folders are numbered, for a vendor's name is the user's text.
        summary = write_group_maps(folder / f"vendor-{number}", EffectTest.of(study, rows).results(), study)
        shares.append(summary.assign(vendor=vendor, folder=f"vendor-{number}"))
        experiment = Experiment.of(study, rows)
        experiment.run(study.methods(), f"Training on {vendor}")
        predictions.append(experiment.predictions(study.methods()).assign(vendor=vendor))
        metrics.append(experiment.evaluate(predictions[-1]).table().assign(vendor=vendor))
    for name, tables in {"shares": shares, "metrics": metrics, "predictions": predictions}.items():
        write_table(folder / f"{name}.tsv", pd.concat(tables).set_index("vendor").reset_index())


def _leave_one_out(study: Study, vendors: list[str], folder: Path) -> None:
    """No one from the tested vendor takes part in any fit, so there is no separate age reference."""
    experiment = Experiment.of(study)
    labels, rows = experiment.people["label"].to_numpy(), np.arange(len(experiment.people))
    splits = [
        Split.testing(vendor, rows[experiment.people["vendor"] == vendor], rows, labels, rows[:0], study.settings.seed)
        for vendor in vendors
    ]
    experiment = replace(experiment, splits=splits)
    experiment.run(study.methods(), "Leaving each vendor out")
    predictions, tested = experiment.predictions(study.methods()), experiment.tested
    tables = [
        evaluate(own, tested[tested["fold"] == vendor], study.protocol).table().assign(vendor=vendor)
        for vendor, own in predictions.groupby("fold")
    ]
    write_table(folder / "left_out_metrics.tsv", pd.concat(tables).set_index("vendor").reset_index())
    write_table(folder / "left_out_predictions.tsv", predictions)


def _compare_means(experiment: Experiment, vendors: list[str], folder: Path) -> None:
    """Each person's mean score over the cortex, from the fold in which they were tested."""
    experiment.gather()
    study, patches, tested, means, tests = experiment.study, experiment.patches, experiment.tested, [], []
    for feature_set in study.settings.features:
        method, values = ModelSpec("sv-vit", feature_set, PLAIN_PLS), []
        for split in experiment.splits:
            fold, people = experiment.fold(split), experiment.people
            own, preparation = fold.means_of(feature_set, split.test), Preparation.of(method, fold, people, patches)
            scores = preparation.inputs(experiment.features, people.iloc[split.test], own)
            values.append(np.average(scores[..., 0].numpy(), axis=1, weights=patches.sizes))
        table = tested[["participant_id", "session_id", "vendor", "label"]].assign(mean_score=np.concatenate(values))
        table = table[table["vendor"].isin(vendors)]
        means.append(table.assign(features=feature_set.name))
        result = welch_tests(table["mean_score"].to_numpy(), table["vendor"].to_numpy(str), study.settings.alpha)
        tests.append(result.assign(features=feature_set.name))
    for name, tables in {"means": means, "welch": tests}.items():
        write_table(folder / f"{name}.tsv", pd.concat(tables).set_index("features").reset_index())


def _predictability(experiment: Experiment, vendors: list[str]) -> pd.DataFrame:
    """How well a linear model tells each vendor's controls from the others'. Cases would give the disease away."""
    experiment.gather()
    vendor_of, controls = experiment.people["vendor"].to_numpy(str), np.flatnonzero(experiment.people["label"] == 0)
    rows = []
    for split in experiment.splits:
        fold, train, test = (
            experiment.fold(split),
            *(np.intersect1d(each, controls) for each in (split.train, split.test)),
        )
        for feature_set in experiment.study.settings.features:
            means = fold.means_of(feature_set).flatten(0, 1).T
            means = means * standard_scaling(means[train], 0)[1]
            for vendor in vendors:
                known, unseen = (vendor_of[each] == vendor for each in (train, test))
                if known.any() and unseen.any() and not unseen.all():
                    scores = means[test] @ fit_ridge(means[train], known * 1.0, np.ones(len(train))).coefficients
                    rows.append([feature_set.name, vendor, auroc(unseen, scores.numpy(), np.ones((1, len(test))))[0]])
    folds = pd.DataFrame(rows, columns=["features", "vendor", "auroc"]).groupby(["features", "vendor"], sort=False)
    return folds["auroc"].agg(auroc="mean", auroc_sd="std").reset_index()
