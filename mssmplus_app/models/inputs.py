"""The middle of the chain: from standardised maps, through PLS, to what a classifier takes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mssmplus_app.models.fold import Fold
from mssmplus_app.models.method import Method
from mssmplus_app.models.normalizer import Normalizer, Standardizer
from mssmplus_app.models.patches import Patches
from mssmplus_app.stats.blocks import Features, blocks
from mssmplus_app.stats.design import Design
from mssmplus_app.stats.pls import pls_weights
from mssmplus_app.stats.tensors import as_float32

POOLING = 3  # how strongly the cortex-wide profile of the disease counts beside a patch's own


@dataclass(frozen=True)
class Preparation:
    """The fitted chain up to the classifier. Its ``normalizer`` is the fold's, and may cover more maps than it uses."""

    method: Method
    patches: Patches
    normalizer: Normalizer
    pls: Tensor  # (n_vertices or n_patches, n_maps, n_columns), as ``fit_pls`` gives them
    design: Design  # of the covariates model

    @classmethod
    def of(cls, method: Method, fold: Fold, people: pd.DataFrame, patches: Patches) -> "Preparation":
        design = fold.protocol.design(people.iloc[fold.split.train])
        return cls(method, patches, fold.normalizer, fit_pls(method, fold, patches), design)

    def patch_means(self, features: Features, people: pd.DataFrame) -> Tensor:
        """(n_patches, n_maps, n_people), of the method's standardised maps."""
        means = torch.zeros(len(self.patches) + 1, *features.shape[1:])
        standardizer = self._standardizer(people)
        for span, values in blocks(features):
            standardizer.add(means, span, standardizer.harmonize(span, values), *self.patches.shares(span))
        return means[:-1]

    def inputs(
        self, features: Features, people: pd.DataFrame, means: Tensor, parts: np.ndarray | None = None
    ) -> Tensor:
        """(n_people, n, channels), given their ``patch_means``. ``features`` are read only if the method needs them.

        ``parts`` names each person's column of ``pls``. The first, and default, is for people who trained nothing.
        """
        parts = np.zeros(len(people), int) if parts is None else parts
        if self.method.model == "covariates":
            return as_float32(self.design.matrix(people, intercept=True))[..., None]
        if self.method.needs_vertices:
            return self._from_vertices(features, people, parts)[..., None]
        tokens = _scores(self.pls, means, parts)[:, None] if self.method.is_network else means
        return tokens.permute(2, 0, 1).contiguous()

    def _standardizer(self, people: pd.DataFrame) -> Standardizer:
        return self.normalizer.of_set(self.method.feature_set).applied_to(people)

    def _from_vertices(self, features: Features, people: pd.DataFrame, parts: np.ndarray) -> Tensor:
        patches, by_vertex = self.patches, self.method.by_vertex
        weights = self.pls[patches.labels] if len(self.pls) == len(patches) else self.pls
        inputs = torch.zeros(len(people), len(weights) if by_vertex else len(patches) + 1)
        standardizer = self._standardizer(people)
        for span, values in blocks(features):
            scores = _scores(weights[span], standardizer(span, standardizer.harmonize(span, values)), parts)
            if by_vertex:
                inputs[:, span] = scores.T
            else:
                patches.add_to_means(inputs.T, span, scores)
        return inputs if by_vertex else inputs[:, :-1]


def fit_pls(method: Method, fold: Fold, patches: Patches) -> Tensor:
    """Weights (n_vertices or n_patches, n_maps, 1 + parts) on the standardised maps; ones where nothing is fused."""
    maps, recipe = method.feature_set.positions_in(fold.feature_set), method.recipe
    if not method.fuses:
        return torch.ones(len(patches), len(maps), fold.covariances.shape[2])
    scales = as_float32(method.feature_set.balancing_scales if recipe.balance_families else np.ones(len(maps)))[:, None]
    covariances = fold.covariances[:, maps] * scales
    if recipe.share_weights:
        covariances = patches.means(covariances)
    if recipe.pool_weights:
        # Where the groups do not differ, a patch's own weights are noise. With those of the places where they do, it
        # measures the same thing as they, and a classifier can use it as their reference.
        strength = torch.nn.functional.normalize(covariances.square().sum(1, keepdim=True), p=1, dim=0, eps=1e-30)
        covariances = covariances + POOLING * (strength * covariances).sum(0)
    return pls_weights(covariances) * scales


def _scores(weights: Tensor, values: Tensor, parts: np.ndarray) -> Tensor:
    return (weights.mT @ values)[:, torch.tensor(parts), torch.arange(len(parts))]
