"""A trained model: the mean of the folds' chains, calibrated on their held-out scores."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mssmplus_app.features import FeatureSet
from mssmplus_app.models.chain import Chain, ModelSpec, Reading
from mssmplus_app.models.folds import FitRules
from mssmplus_app.models.patches import Patches
from mssmplus_app.stats.streaming import Features
from mssmplus_app.stats.tensors import as_float32, standard_scaling


@dataclass(frozen=True)
class Scores:
    """What a model makes of some people. Where the outcome is a number, ``probabilities`` hold its predicted values."""

    probabilities: np.ndarray
    reading: Reading
    deviations: np.ndarray  # (n_people, n_patches, n_maps): z-scores against controls of the same age
    by_fold: np.ndarray  # (n_folds, n_people): what each fold's chain alone would predict
    interval: np.ndarray | None  # (n_people, 2): the 95% prediction interval of a number


@dataclass(frozen=True)
class Ensemble:
    chains: list[Chain]
    rules: FitRules
    slope: float
    intercept: float
    control_mean: Tensor  # (n_patches, n_maps), of held-out controls' patch means
    control_scale: Tensor  # 1 / their standard deviation
    usual_distances: dict[str, float]  # by family: beyond this root mean square deviation a scan is unlike the cohort
    card: dict[str, Any]
    region_scale: Tensor | None = None  # (n_regions, n_maps): ``control_scale`` of the regions' means, from format 3
    margins: tuple[float, float] | None = None  # from a predicted number to the ends of its interval

    @classmethod
    def of(
        cls,
        chains: list[Chain],
        rules: FitRules,
        means: Tensor,
        logits: np.ndarray,
        labels: np.ndarray,
        card: dict[str, Any],
    ) -> "Ensemble":
        """From everyone's patch ``means`` (n_patches, n_maps, n_people) and ``logits`` in the fold that tested them."""
        feature_set, outcome = chains[0].method.feature_set, rules.kind
        typical, patches = means[..., outcome.typical(labels)], chains[0].patches
        centre, scale = standard_scaling(typical, 2)
        regional = torch.tensordot(as_float32(patches.region_shares), typical, 1)
        distances = family_distances(((means.permute(2, 0, 1) - centre) * scale).numpy(), feature_set)
        usual = {family: round(1.25 * float(np.percentile(each, 99)), 1) for family, each in distances.items()}
        slope, intercept = outcome.calibrate(logits, labels, np.ones(len(labels)), penalty=0.1)
        margins = outcome.margins(slope * logits + intercept, labels)
        chains, region_scale = [each.shareable() for each in chains], standard_scaling(regional, 2)[1]
        return cls(chains, rules, slope, intercept, centre, scale, usual, card, region_scale, margins)

    @property
    def method(self) -> ModelSpec:
        return self.chains[0].method

    @property
    def patches(self) -> Patches:
        return self.chains[0].patches

    @property
    def harmonized_sites(self) -> set[str]:
        """Those that every fold knows."""
        sites = [set(combat.sites) for each in self.chains if (combat := each.normalizer.combat)]
        return set.intersection(*sites) if sites else set()

    @cached_property
    def typical(self) -> float:
        """The score of the typical person, from which attributions count."""
        return self.slope * float(np.mean([each.typical for each in self.chains])) + self.intercept

    @property
    def columns(self) -> list[str]:
        """Those of the people's table that it reads. A missing column or value counts as the training average."""
        return list(dict.fromkeys(name for each in self.chains for own in each.designs for name in own.columns))

    @property
    def known_levels(self) -> dict[str, list[str]]:
        """For each category that it reads, the values whose effect some fold knows."""
        known: dict[str, set[str]] = {}
        for design in (design for each in self.chains for design in each.designs):
            for column, levels in design.levels.items():
                known.setdefault(column, set()).update(levels)
        return {column: sorted(levels) for column, levels in known.items()}

    def score(self, features: Features, people: pd.DataFrame, *, explain: bool = True) -> Scores:
        """``features`` hold the model's own maps. A person's score does not depend on the others."""
        readings, means = [], torch.zeros(*self.control_mean.shape, len(people))
        for chain in self.chains:
            own = chain.patch_means(features, people)
            readings.append(chain.read(features, people, own, explain=explain))
            means += own / len(self.chains)

        def mean(part: str, factor: float = 1) -> Any:
            values = [getattr(reading, part) for reading in readings]
            return None if values[0] is None else factor * np.mean(values, axis=0)

        by_fold = self.slope * np.array([each.logits for each in readings]) + self.intercept
        parts = mean("attributions", self.slope), mean("attention"), mean("from_columns", self.slope)
        reading, link = Reading(by_fold.mean(0), *parts), self.rules.kind.link
        deviations = (means.permute(2, 0, 1) - self.control_mean) * self.control_scale
        interval = None if self.margins is None else reading.logits[:, None] + self.margins
        return Scores(link(reading.logits), reading, deviations.numpy(), link(by_fold), interval)

    def adapted(self, features: Features, controls: pd.DataFrame) -> "Ensemble":
        """A copy whose harmonisation also knows the sites of these controls."""
        chains = []
        for chain in self.chains:
            normalizer = chain.normalizer.of_set(self.method.feature_set)
            combat = normalizer.combat and normalizer.combat.adapted(features, controls)
            chains.append(replace(chain, normalizer=replace(normalizer, combat=combat)))
        return replace(self, chains=chains)


def family_distances(deviations: np.ndarray, feature_set: FeatureSet) -> dict[str, np.ndarray]:
    """Each person's root mean square deviation in each family."""
    return {
        family: np.sqrt(np.square(deviations[..., FeatureSet((family,)).positions_in(feature_set)]).mean((1, 2)))
        for family in feature_set.families
    }
