"""Simulated cohorts in memory, for the benchmarks of accuracy and validity."""

import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from torch import Tensor

from mssmplus_app.demo.simulation import Scenario, Simulation
from mssmplus_app.demo.template import write_template
from mssmplus_app.features import FeatureSet
from mssmplus_app.io.template import Template
from mssmplus_app.models.chain import Chain, ModelSpec
from mssmplus_app.models.folds import FitRules, FoldSums, Split, gather_folds
from mssmplus_app.models.patches import Patches
from mssmplus_app.models.recipes import Config, Recipe
from mssmplus_app.stats.metrics import auroc

MSSMPLUS = FeatureSet.parse("mssmplus")
PROTOCOL = FitRules(covariates=("age", "sex", "vendor"), categories=("sex", "vendor"))
SCRATCH = tempfile.TemporaryDirectory()


@cache
def demo_template() -> Template:
    return write_template(Path(SCRATCH.name))


@cache
def demo_patches(count: int | None = None) -> Patches:
    return Patches.make(demo_template(), count=count)


def labelled(simulation: Simulation) -> pd.DataFrame:
    return simulation.people.assign(label=(simulation.people.diagnosis == "AD").astype(float))


@dataclass
class Trial:
    """The first of four folds of a cohort, whose test set is enlarged with further people to measure it well."""

    features: np.ndarray
    people: pd.DataFrame
    fold: FoldSums
    patches: Patches

    @classmethod
    def of(cls, scenario: Scenario, patches: Patches, test_people: int = 450) -> "Trial":
        size = scenario.people
        simulation = Simulation(demo_template(), Scenario(**{**vars(scenario), "people": size * 3 // 4 + test_people}))
        people, features = labelled(simulation), simulation.features(MSSMPLUS)
        rows, labels = np.arange(len(people)), people.label.to_numpy()
        split = Split.testing("1", rows[-test_people:], rows, labels, rows[:0], scenario.seed)
        return cls(features, people, gather_folds(features, MSSMPLUS, people, [split], PROTOCOL, patches)[0], patches)

    def fit(self, model: str, recipe: Recipe | None = None) -> tuple[Chain, Tensor, list[dict[str, float]]]:
        method = ModelSpec(model, MSSMPLUS, recipe or Config().recipe(model))
        return Chain.fit(method, self.fold, self.features, self.people, self.patches)

    def auroc(self, fit: tuple[Chain, Tensor, list[dict[str, float]]]) -> float:
        labels, (pipeline, inputs, _) = self.people.label.to_numpy()[self.fold.split.test], fit
        return float(auroc(labels, pipeline.read(inputs, explain=False).logits, np.ones((1, len(labels))))[0])
