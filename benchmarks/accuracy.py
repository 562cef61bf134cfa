"""How well the models score people: on real regional values painted on fsaverage5, and on the simulator's diseases.

The recipes were chosen on ABIDE's other sites and on seeds from 100 up. Only the parts on OASIS-1 and IXI have a real
outcome; see real_cohorts.py for their credit.
"""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
import real_cohorts
import torch
from simulated import MSSMPLUS, demo_patches, demo_template, labelled
from sklearn.base import BaseEstimator
from sklearn.linear_model import ElasticNetCV, LinearRegression, LogisticRegression, RidgeClassifierCV, RidgeCV
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timing import markdown

from mssmplus_app.demo.simulation import DISEASES, Scenario, Simulation
from mssmplus_app.features import FeatureSet
from mssmplus_app.models.chain import ModelSpec
from mssmplus_app.models.evaluation import Evaluation, prediction_table
from mssmplus_app.models.folds import FitRules, FoldSums, Split, cross_validation, gather_folds
from mssmplus_app.models.learning import Fit, fit_chain
from mssmplus_app.models.patches import Patches
from mssmplus_app.recipes import MODELS, NETWORKS, Recipe

MSSM, THICKNESS = FeatureSet.parse("mssm"), FeatureSet.parse("thickness")
CATEGORIES = ("sex", "site", "field_strength")
CLASSIFIERS = {
    "scikit-learn's logistic model": GridSearchCV(
        LogisticRegression(max_iter=500), {"C": np.logspace(-4, 1, 6)}, scoring="neg_log_loss"
    ),
    "scikit-learn's ridge": RidgeClassifierCV(np.logspace(0, 5, 16)),
}
REGRESSORS = {
    "scikit-learn's ridge": RidgeCV(np.logspace(0, 5, 16)),
    "scikit-learn's elastic net": ElasticNetCV(l1_ratio=[0.1, 0.5, 1], alphas=30, max_iter=5000),
}
EFFECTS = {"adni": 0.5, "one-sided": 1.5}  # the others have 1
TRAINING_PEOPLE, TEST_PEOPLE = 180, 300  # one fold of 240 people, with more test people to measure it well


@dataclass
class Trial:
    """A cohort in memory with its folds. ``tables`` gathers each model's predictions."""

    features: np.ndarray
    people: pd.DataFrame
    folds: list[FoldSums]
    patches: Patches
    tables: list[pd.DataFrame]

    @classmethod
    def painted(cls, cohort: real_cohorts.Painted, feature_set: FeatureSet, rules: FitRules) -> "Trial":
        people, rows = cohort.people.assign(session_id=None), np.arange(len(cohort.people))
        splits = cross_validation(rows, people["label"].to_numpy(), rows[:0], 4, rules.seed, rules.sites(people))
        features, patches = cohort.features(feature_set), Patches.make(real_cohorts.real_template())
        return cls(features, people, gather_folds(features, feature_set, people, splits, rules, patches), patches, [])

    @classmethod
    def simulated(cls, disease: str, seed: int) -> "Trial":
        how = {"disease": disease, "effect": EFFECTS.get(disease, 1), "seed": seed, "world": seed}
        simulation = Simulation(demo_template(), Scenario(TRAINING_PEOPLE + TEST_PEOPLE, **how))
        people, features = labelled(simulation).assign(session_id=None), simulation.features(MSSMPLUS)
        rows, rules = np.arange(len(people)), FitRules(("age", "sex", "site"), CATEGORIES, seed=seed)
        split = Split.testing("1", rows[TRAINING_PEOPLE:], rows, rows[:0])
        return cls(
            features,
            people,
            gather_folds(features, MSSMPLUS, people, [split], rules, demo_patches()),
            demo_patches(),
            [],
        )

    @property
    def rules(self) -> FitRules:
        return self.folds[0].rules

    @property
    def tested(self) -> pd.DataFrame:
        return pd.concat(self.people.iloc[each.split.test].assign(fold=each.split.name) for each in self.folds)

    def run(self, model: str, feature_set: FeatureSet | None = None) -> list[Fit]:
        """A set other than the trial's own is only for the models that read no vertices."""
        method = ModelSpec(model, feature_set or self.folds[0].feature_set, MODELS[model].recipe)
        fits = [fit_chain(method, each, self.features, self.people, self.patches, explain=False) for each in self.folds]
        name = f"`{model}`" + (f" on {feature_set.name} alone" if feature_set else "")
        self._add(name, [fit.tested.logits for fit in fits])
        if fits[0].baseline:
            tested = (self.people.iloc[each.split.test] for each in self.folds)
            both = [fit.tested.through(fit.baseline, own).logits for fit, own in zip(fits, tested, strict=True)]
            self._add(f"`{model}+baseline`", both)
        return fits

    def run_peers(self, peers: dict[str, BaseEstimator], regional: np.ndarray, *, adjusted: bool = False) -> None:
        """On the table of regions itself. ``adjusted`` first regresses the covariates out, within each fold."""
        labels = self.people["label"].to_numpy()
        for name, peer in peers.items():
            scores = []
            for fold in self.folds:
                train, values = fold.split.train, regional
                if adjusted:
                    covariates = self.rules.design(self.people.iloc[train]).matrix(self.people)
                    values = values - LinearRegression().fit(covariates[train], values[train]).predict(covariates)
                model = make_pipeline(StandardScaler(), peer).fit(values[train], labels[train])
                scores.append(getattr(model, "decision_function", model.predict)(values[fold.split.test]))
            self._add(name + ", covariates regressed out" * adjusted, scores)

    def scores(self, *names: str) -> pd.DataFrame:
        table = Evaluation(pd.concat(self.tables), self.tested, self.rules).table()
        return table.set_index("model")[list(names)]

    def _add(self, name: str, scores: Sequence[np.ndarray]) -> None:
        values = self.rules.kind.link(np.concatenate(scores))
        table = prediction_table(ModelSpec("linear", MSSM, Recipe()), self.tested, values, self.rules.outcome)
        self.tables.append(table.assign(model=name))


def fusion() -> Iterator[pd.DataFrame]:
    """Ten cohorts of 240 people from ABIDE, with ADNI's pattern added to thickness and contrast."""
    for seed in range(1, 11):
        cohort = real_cohorts.abide(seed, sites="reporting")
        trial = Trial.painted(cohort, MSSM, FitRules(("age", "sex", "site"), CATEGORIES, seed=seed))
        for model, feature_set in (("sv-vit", None), ("linear", None), ("sv-vit", THICKNESS)):
            trial.run(model, feature_set)
        for adjusted in (False, True):
            trial.run_peers(CLASSIFIERS, np.hstack(list(cohort.tables.values())), adjusted=adjusted)
        yield trial.scores("auroc", "calibration_slope")


def confounding() -> Iterator[pd.DataFrame]:
    """Six such cohorts with no disease, whose cases come mostly from some sites, and six from 1.5 T scanners."""
    for seed, confound in product(range(1, 7), ("site", "field")):
        cohort = real_cohorts.abide(seed, sites="reporting", disease="none", confound=confound)
        covariates = tuple(name for name in ("age", *CATEGORIES) if name in cohort.people)
        trial = Trial.painted(cohort, MSSM, FitRules(covariates, CATEGORIES, seed=seed))
        for model in ("sv-vit", "linear", "covariates"):
            trial.run(model)
        yield trial.scores("auroc", "auroc_balanced").add_prefix(f"{confound}: ", axis=1)


def oasis() -> Iterator[pd.DataFrame]:
    """OASIS-1: 93 people with dementia and 95 controls, by thickness, with the hippocampus as baseline. Five seeds."""
    for seed in range(1, 6):
        cohort, rules = (
            real_cohorts.oasis1(seed),
            FitRules(("age", "sex"), CATEGORIES, seed=seed, baseline=("hippocampus",)),
        )
        trial = Trial.painted(cohort, THICKNESS, rules)
        for model in ("sv-vit", "linear", "covariates", "baseline"):
            trial.run(model)
        trial.run_peers(CLASSIFIERS, cohort.tables["thickness"].to_numpy())
        yield trial.scores("auroc", "auroc_balanced", "calibration_slope")


def brain_age() -> Iterator[pd.DataFrame]:
    """IXI: the age of 558 people, by thickness. Three seeds."""
    for seed in range(1, 4):
        cohort, rules = (
            real_cohorts.ixi(seed),
            FitRules(("sex",), CATEGORIES, age_degree=0, seed=seed, outcome="number"),
        )
        trial = Trial.painted(cohort, THICKNESS, rules)
        for model in ("sv-vit", "linear"):
            trial.run(model)
        trial.run_peers(REGRESSORS, cohort.tables["thickness"].to_numpy())
        yield trial.scores("mae", "r")


def networks() -> Iterator[pd.DataFrame]:
    """Every model on every disease of the simulator, with 180 training people and 300 test people. One seed."""
    for disease in DISEASES:
        trial, seconds = Trial.simulated(disease, seed=1), []
        for model in ("linear", *NETWORKS):
            started = time.process_time()
            trial.run(model)
            seconds.append(time.process_time() - started)
        yield trial.scores("auroc").set_axis([disease], axis=1).assign(seconds=seconds)


PARTS: dict[str, Callable[[], Iterator[pd.DataFrame]]] = {
    part.__name__: part for part in (fusion, confounding, oasis, brain_age, networks)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    torch.set_num_threads(1)
    for name in parser.parse_args().parts:
        if name != "networks" and not real_cohorts.DATA.is_dir():
            print(f"Skipping {name}: set MSSMPLUS_DATA to the folder of real tables.\n")
            continue
        results = pd.concat(PARTS[name]()).groupby("model", sort=False)
        low, high = (each.map("{:.2f}".format) for each in (results.min(), results.max()))
        ranges = (" (" + low + " to " + high + ")").where(results.count() > 1, "")
        table = results.mean().map("{:.3f}".format) + ranges
        print(f"{PARTS[name].__doc__} Mean (range).\n\n{markdown(table.reset_index())}\n", flush=True)


if __name__ == "__main__":
    main()
