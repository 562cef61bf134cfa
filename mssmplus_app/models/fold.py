"""All that a fold's feature sets and models are fitted from."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from mssmplus_app.features import FeatureSet
from mssmplus_app.models.normalizer import Normalizer
from mssmplus_app.models.splits import Split
from mssmplus_app.stats.design import Design


@dataclass(frozen=True)
class Protocol:
    """How a table of people, with its ``label`` column, is used."""

    covariates: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    batch: str | None = None
    age_degree: int = 1
    published: bool = False
    seed: int = 0

    def design(self, people: pd.DataFrame, columns: tuple[str, ...] | None = None) -> Design:
        columns = self.covariates if columns is None else columns
        return Design.fit(people, columns, self.categories, max(self.age_degree, 1))


@dataclass(frozen=True)
class Fold:
    """Only their own means and weights depend on validation or test people, unless the protocol is published."""

    split: Split
    protocol: Protocol
    normalizer: Normalizer
    weighted: bool
    weights: np.ndarray  # (n_people,): of the training and validation people in the loss
    parts: np.ndarray  # (n_people,): which column of ``covariances`` scores each person
    covariances: torch.Tensor  # (n_vertices, n_maps, 1 + parts): with the label; column k is without inner part k
    patch_means: torch.Tensor  # (n_patches, n_maps, n_people), of the standardised maps

    @property
    def feature_set(self) -> FeatureSet:
        return self.normalizer.feature_set

    def means_of(self, feature_set: FeatureSet, rows: np.ndarray | slice = slice(None)) -> torch.Tensor:
        """The ``patch_means`` of some maps and people."""
        means = self.patch_means[..., rows]
        return means if feature_set == self.feature_set else means[:, feature_set.positions_in(self.feature_set)]
