"""The first links of the chain, which treat each map at each vertex alone: harmonise, correct for age, standardise."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pandas as pd
import torch

from mssmplus_app.features import FeatureSet
from mssmplus_app.stats.blocks import Features, blocks
from mssmplus_app.stats.design import Design
from mssmplus_app.stats.harmonization import ComBat
from mssmplus_app.stats.tensors import as_float32


@dataclass(frozen=True)
class Normalizer:
    feature_set: FeatureSet
    combat: ComBat | None
    age: Design
    coefficients: torch.Tensor  # (n_vertices, n_maps, 1 + degree): the training people's level, and the age model
    scale: torch.Tensor  # (n_vertices, n_maps): 1 / standard deviation, or 0 where nothing varies

    def harmonizer(self, people: pd.DataFrame) -> Callable[[slice, torch.Tensor], torch.Tensor]:
        return self.combat.corrector(people) if self.combat else lambda _, values: values

    def apply(self, features: Features, people: pd.DataFrame) -> Iterator[tuple[slice, torch.Tensor]]:
        """Blocks of standardised values (n_vertices, n_maps, n_people). No diagnosis is read."""
        basis, harmonize = as_float32(self.age.matrix(people, intercept=True)), self.harmonizer(people)
        for span, values in blocks(features):
            corrected = residuals(harmonize(span, values), self.coefficients[span], basis)
            yield span, corrected.mul_(self.scale[span, :, None])

    def of_set(self, feature_set: FeatureSet) -> "Normalizer":
        if feature_set == self.feature_set:
            return self
        maps = feature_set.positions_in(self.feature_set)
        combat = self.combat.of_maps(maps) if self.combat else None
        return Normalizer(feature_set, combat, self.age, self.coefficients[:, maps], self.scale[:, maps])


def residuals(values: torch.Tensor, coefficients: torch.Tensor, basis: torch.Tensor) -> torch.Tensor:
    return torch.addmm(values.flatten(0, 1), coefficients.flatten(0, 1), basis.T, alpha=-1).view(values.shape)
