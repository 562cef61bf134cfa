"""A trained model: the mean of the folds' pipelines, calibrated on their held-out scores."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import expit
from torch import Tensor

from mssmplus_app.features import FeatureSet
from mssmplus_app.models.chain import Chain, ModelSpec, Reading
from mssmplus_app.models.folds import FitRules
from mssmplus_app.models.patches import Patches
from mssmplus_app.stats.design import logistic_fit
from mssmplus_app.stats.streaming import Features
from mssmplus_app.stats.tensors import standard_scaling


@dataclass(frozen=True)
class Scores:
    """``deviations`` (n_people, n_patches, n_maps) are z-scores against controls of the same age."""

    probabilities: np.ndarray
    reading: Reading
    deviations: np.ndarray


@dataclass(frozen=True)
class Ensemble:
    pipelines: list[Chain]
    protocol: FitRules
    slope: float
    intercept: float
    control_mean: Tensor  # (n_patches, n_maps), of held-out controls' patch means
    control_scale: Tensor  # 1 / their standard deviation
    usual_distances: dict[str, float]  # by family: beyond this root mean square deviation a scan is unlike the cohort
    card: dict[str, Any]

    @classmethod
    def of(
        cls,
        pipelines: list[Chain],
        protocol: FitRules,
        means: Tensor,
        logits: np.ndarray,
        labels: np.ndarray,
        card: dict[str, Any],
    ) -> "Ensemble":
        """From everyone's patch ``means`` (n_patches, n_maps, n_people) and ``logits`` in the fold that tested them."""
        feature_set = pipelines[0].method.feature_set
        centre, scale = standard_scaling(means[..., labels == 0], 2)
        distances = family_distances(((means.permute(2, 0, 1) - centre) * scale).numpy(), feature_set)
        usual = {family: round(1.25 * float(np.percentile(each, 99)), 1) for family, each in distances.items()}
        return cls(pipelines, protocol, *_calibrate(logits, labels), centre, scale, usual, card)

    @property
    def method(self) -> ModelSpec:
        return self.pipelines[0].method

    @property
    def patches(self) -> Patches:
        return self.pipelines[0].patches

    @property
    def harmonized_sites(self) -> set[str]:
        """Those that every fold knows."""
        sites = [set(combat.sites) for each in self.pipelines if (combat := each.normalizer.combat)]
        return set.intersection(*sites) if sites else set()

    def score(self, features: Features, people: pd.DataFrame, *, explain: bool = True) -> Scores:
        """``features`` hold the model's own maps. A person's score does not depend on the others."""
        readings, means = [], torch.zeros(*self.control_mean.shape, len(people))
        for pipeline in self.pipelines:
            own = pipeline.patch_means(features, people)
            readings.append(pipeline.read(pipeline.inputs(features, people, own), explain=explain))
            means += own / len(self.pipelines)

        def mean(part: str, factor: float = 1) -> Any:
            values = [getattr(reading, part) for reading in readings]
            return None if values[0] is None else factor * np.mean(values, axis=0)

        reading = Reading(
            mean("logits", self.slope) + self.intercept, mean("attributions", self.slope), mean("attention")
        )
        deviations = (means.permute(2, 0, 1) - self.control_mean) * self.control_scale
        return Scores(expit(reading.logits), reading, deviations.numpy())

    def adapted(self, features: Features, controls: pd.DataFrame) -> "Ensemble":
        """A copy whose harmonisation also knows the sites of these controls."""
        pipelines = []
        for pipeline in self.pipelines:
            normalizer = pipeline.normalizer.of_set(self.method.feature_set)
            combat = normalizer.combat and normalizer.combat.adapted(features, controls)
            pipelines.append(replace(pipeline, normalizer=replace(normalizer, combat=combat)))
        return replace(self, pipelines=pipelines)


def family_distances(deviations: np.ndarray, feature_set: FeatureSet) -> dict[str, np.ndarray]:
    """Each person's root mean square deviation in each family."""
    return {
        family: np.sqrt(np.square(deviations[..., FeatureSet((family,)).positions_in(feature_set)]).mean((1, 2)))
        for family in feature_set.families
    }


def _calibrate(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    spread = max(float(logits.std()), 1e-6)
    (slope,), intercept = logistic_fit(logits[:, None] / spread, labels, penalty=0.1)
    # Scores that run the wrong way do so by chance: such a model knows the share of cases and nothing else.
    return (slope / spread, intercept) if slope > 0 else (0.0, float(np.log(labels.mean() / (1 - labels.mean()))))
