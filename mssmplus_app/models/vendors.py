"""``--analyses vendors``: do the findings hold on each vendor's scanners, and do the scanners show in the features?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from mssmplus_app.cohort.cohort import Cohort
from mssmplus_app.cohort.question import Question
from mssmplus_app.cohort.requirements import least_group_size
from mssmplus_app.cohort.values import UNKNOWN_VENDOR
from mssmplus_app.maps.effects import Effect, map_effect
from mssmplus_app.messages import Exit, InputError
from mssmplus_app.models.chain import ModelSpec, Preparation
from mssmplus_app.models.evaluation import Evaluation
from mssmplus_app.models.experiments import Findings, failed_fits, leave_out
from mssmplus_app.models.fitting import Experiment, Setup, recipes_of
from mssmplus_app.models.ridge import fit_ridge
from mssmplus_app.options import MapOptions, ModelOptions, QuestionOptions, split_options
from mssmplus_app.recipes import Recipe
from mssmplus_app.stats.metrics import auroc
from mssmplus_app.stats.tensors import standard_scaling
from mssmplus_app.stats.vendors import matched_subsets, welch_tests

SUBSET, EVERYONE = "matched subset", "everyone of the vendor"
PLAIN_PLS = Recipe(pool_weights=False, balance_families=False)


@dataclass(frozen=True, eq=False, repr=False)
class VendorFindings(Findings):
    effects: Sequence[Effect] = ()

    def save(self, folder: str | PathLike) -> None:
        super().save(folder)
        for number, effect in enumerate(self.effects, 1):  # numbered, for a vendor's name is the user's text
            effect.save(folder, f"vendors/vendor-{number}")


def vendor_methods(setup: Setup) -> list[ModelSpec]:
    _comparable_vendors(setup)
    return 2 * setup.methods()  # in the subsets, and with each vendor left out


def _comparable_vendors(setup: Setup) -> list[str]:
    """Those with enough cases and controls to be cross-validated alone."""
    if setup.rules.outcome != "classes":
        raise InputError(
            f"--analyses vendors matches the vendors in their cases and controls, but {setup.question.outcome.name} "
            "is a number. Use --subgroups vendor and --leave-out vendor in its place.",
            Exit.USAGE,
        )
    analysed, least = setup.question.people.query("role == 'analysis'"), least_group_size(setup.options.folds)
    counts = pd.crosstab(analysed["vendor"], analysed["label"].map({1: "cases", 0: "controls"}).rename("group"))
    vendors = [vendor for vendor in counts.index[counts.min(axis=1) >= least] if vendor != UNKNOWN_VENDOR]
    if len(vendors) < 2:
        raise InputError(
            f"--analyses vendors needs two vendors with at least {least} cases and {least} controls each:\n{counts}\n"
            "Add people, name the vendor's column with --column vendor=COLUMN, or leave this analysis out."
        )
    return vendors


def compare_vendors(source: Cohort | Question, **options: Any) -> VendorFindings:
    """Ask whether the findings hold on each vendor's scanners, and whether the scanners show in the features.

    Parameters
    ----------
    source : Cohort or Question
        It must compare two groups, and have two vendors with at least 8 people of each group.
    **options
        Those of `map_effect` and of `cross_validate`.

    Returns
    -------
    VendorFindings
        Its ``tables`` are the files of ``vendors/``, and its ``effects`` are the maps of each vendor's subset. The
        column ``people`` of a table says whom the table is about.

    Examples
    --------
    >>> quick = {"features": "thickness", "models": "linear", "permutations": 99}
    >>> found = mp.compare_vendors(cohort, groups=("MMSE<29", "MMSE>=29"), **quick)
    >>> found.tables["metrics"][["vendor", "people"]].to_numpy().tolist()
    [['Philips', 'matched subset'], ['Siemens', 'matched subset']]
    """
    mapping, modelling, asked = split_options(options, MapOptions, ModelOptions, QuestionOptions)
    setup = Setup.of(source, modelling | asked)
    _comparable_vendors(setup)  # before anything is read
    setup = setup.read()
    question, people = setup.question, setup.question.people
    vendors, labels = _comparable_vendors(setup), people["label"].to_numpy(float)
    rows = np.intersect1d(question.rows("analysis"), np.flatnonzero(people["vendor"].isin(vendors)))
    matched = matched_subsets(
        people["vendor"].to_numpy(str)[rows], labels[rows], np.random.default_rng(setup.rules.seed)
    )
    subsets = {vendor: rows[subset] for vendor, subset in matched.items()}
    effects = [map_effect(question.of_people(subset), **mapping) for subset in subsets.values()]
    experiment, harmonized = Experiment.of(setup), setup.rules.batch or "vendor"
    tables = _within_vendors(setup, subsets, effects) | _left_out(setup)
    tables |= _compare_means(experiment, vendors, effects[0].options.alpha)
    tables["predictability"] = pd.concat(
        _predictability(replace(experiment, rules=replace(setup.rules, batch=batch)), vendors).assign(harmonized=name)
        for name, batch in (("no", None), ("yes", harmonized))
    )
    cases = int(labels[subsets[vendors[0]]].sum())
    facts = {
        "vendors": {vendor: f"vendor-{number}" for number, vendor in enumerate(subsets, 1)},
        "subset_cases": cases,
        "subset_controls": len(subsets[vendors[0]]) - cases,
        "harmonized_column": harmonized,
    }
    return VendorFindings("vendors", tables, {"recipes": recipes_of(setup.methods()), "vendors": facts}, (), effects)


def _within_vendors(setup: Setup, subsets: dict[str, np.ndarray], effects: Sequence[Effect]) -> dict[str, pd.DataFrame]:
    shares, metrics, predictions = [], [], []
    for number, ((vendor, rows), effect) in enumerate(zip(subsets.items(), effects, strict=True), 1):
        experiment = Experiment.of(setup, rows)
        experiment.run(setup.methods(), f"Training on {vendor}")
        predictions.append(experiment.predictions(setup.methods()).assign(vendor=vendor))
        evaluation = Evaluation(
            predictions[-1], experiment.tested, setup.rules, failed=failed_fits(experiment, setup.methods())
        )
        who = {"vendor": vendor, "n": len(rows), **evaluation.judge.counts(evaluation.labels)}
        metrics.append(evaluation.table().assign(**who))
        shares.append(effect.summary.assign(folder=f"vendor-{number}", **who))
    named = {"shares": shares, "metrics": metrics, "predictions": predictions}
    return {name: _joined(tables, "vendor", SUBSET) for name, tables in named.items()}


def _joined(tables: Sequence[pd.DataFrame], first_column: str, people: str) -> pd.DataFrame:
    return pd.concat(tables).set_index(first_column).reset_index().assign(people=people)


def _left_out(setup: Setup) -> dict[str, pd.DataFrame]:
    tables = leave_out(setup, "vendor", setup.methods()).tables
    scored = tables["metrics"].query("note.isna()").drop(columns=["variable", "note"])
    return {
        "left_out_metrics": _joined([scored.rename(columns={"value": "vendor"})], "vendor", EVERYONE),
        "left_out_predictions": tables["predictions"].assign(people=EVERYONE),
    }


def _compare_means(experiment: Experiment, vendors: list[str], alpha: float) -> dict[str, pd.DataFrame]:
    """Each person's mean score over the cortex, from the fold in which they were tested."""
    experiment.gather()
    setup, patches, tested, means, tests = experiment.setup, experiment.patches, experiment.tested, [], []
    for feature_set in setup.question.feature_sets:
        method, values = ModelSpec("sv-vit", feature_set, PLAIN_PLS), []
        for split in experiment.splits:
            fold, people = experiment.fold(split), experiment.people
            own, preparation = fold.means_of(feature_set, split.test), Preparation.of(method, fold, patches)
            scores = preparation.inputs(experiment.features, people.iloc[split.test], own)
            values.append(np.average(scores[..., 0].numpy(), axis=1, weights=patches.sizes))
        table = tested[["participant_id", "session_id", "vendor", "label"]].assign(mean_score=np.concatenate(values))
        table = table[table["vendor"].isin(vendors)]
        means.append(table.assign(features=feature_set.name))
        result = welch_tests(table["mean_score"].to_numpy(), table["vendor"].to_numpy(str), alpha)
        tests.append(result.assign(features=feature_set.name, n=len(table)))
    return {"means": _joined(means, "features", EVERYONE), "welch": _joined(tests, "features", EVERYONE)}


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
        for feature_set in experiment.setup.question.feature_sets:
            means = fold.means_of(feature_set).flatten(0, 1).T
            means = means * standard_scaling(means[train], 0)[1]
            for vendor in vendors:
                known, unseen = (vendor_of[each] == vendor for each in (train, test))
                if known.any() and unseen.any() and not unseen.all():
                    scores = means[test] @ fit_ridge(means[train], known * 1.0, np.ones(len(train))).coefficients
                    rows.append([feature_set.name, vendor, auroc(unseen, scores.numpy(), np.ones((1, len(test))))[0]])
    folds = pd.DataFrame(rows, columns=["features", "vendor", "auroc"]).groupby(["features", "vendor"], sort=False)
    n = int((experiment.tested["label"] == 0).sum())
    return folds["auroc"].agg(auroc="mean", auroc_sd="std").reset_index().assign(n=n, people="controls")
