"""The first links of the chain, which treat each map at each vertex alone: harmonise, correct for age, standardise."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from mssmplus_app.features import FeatureSet
from mssmplus_app.stats.design import Design
from mssmplus_app.stats.harmonization import ComBat
from mssmplus_app.stats.residuals import add_residuals, as_rows


@dataclass(frozen=True)
class Normalizer:
    feature_set: FeatureSet
    combat: ComBat | None
    age: Design
    coefficients: torch.Tensor  # (n_vertices, n_maps, 1 + degree): the training people's level, and the age model
    scale: torch.Tensor  # (n_vertices, n_maps): 1 / standard deviation, or 0 where nothing varies

    def applied_to(self, people: pd.DataFrame) -> "Standardizer":
        basis = as_rows(self.age.matrix(people, intercept=True))
        return Standardizer(self, self.combat.corrector(people) if self.combat else lambda _, values: values, basis)

    def of_set(self, feature_set: FeatureSet) -> "Normalizer":
        if feature_set == self.feature_set:
            return self
        maps = feature_set.positions_in(self.feature_set)
        combat = self.combat.of_maps(maps) if self.combat else None
        return Normalizer(feature_set, combat, self.age, self.coefficients[:, maps], self.scale[:, maps])


@dataclass(frozen=True)
class Standardizer:
    """A normalizer for certain people, whose diagnosis it never reads. Values are (n_vertices, n_maps, n_people)."""

    normalizer: Normalizer
    harmonize: Callable[[slice, torch.Tensor], torch.Tensor]
    basis: np.ndarray  # (1 + degree, n_people), of the age model

    def __call__(self, span: slice, harmonized: torch.Tensor) -> torch.Tensor:
        standard, count = torch.zeros(harmonized.shape), len(harmonized)
        self.add(standard, span, harmonized, np.arange(count), np.ones(count, np.float32))
        return standard

    def add(
        self, totals: torch.Tensor, span: slice, harmonized: torch.Tensor, places: np.ndarray, shares: np.ndarray
    ) -> None:
        """Add a share of each vertex's standardised values to ``totals`` at its place."""
        coefficients, scale = self.normalizer.coefficients[span].contiguous(), self.normalizer.scale[span].numpy()
        values, factors = harmonized.contiguous().numpy(), np.ascontiguousarray(scale * shares[:, None])
        add_residuals(values, coefficients.numpy(), self.basis, factors, totals.numpy(), places)
