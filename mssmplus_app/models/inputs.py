"""The middle of the chain: from standardised maps, through PLS, to what a classifier takes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mssmplus_app.features import FeatureSet
from mssmplus_app.models.catalogue import NETWORKS
from mssmplus_app.models.classifier import Classifier
from mssmplus_app.models.fold import Fold
from mssmplus_app.models.networks import build_network
from mssmplus_app.models.normalizer import Normalizer
from mssmplus_app.models.patches import Patches
from mssmplus_app.models.recipe import Recipe
from mssmplus_app.stats.blocks import Features, as_float32
from mssmplus_app.stats.pls import pls_weights

POOLING = 3  # how strongly the cortex-wide profile of the disease counts beside a patch's own


@dataclass(frozen=True)
class Method:
    """What is to be fitted: a value of ``--models`` on a feature set."""

    model: str
    feature_set: FeatureSet
    recipe: Recipe

    @property
    def is_network(self) -> bool:
        return self.model in NETWORKS

    @property
    def fuses(self) -> bool:
        return self.is_network and len(self.feature_set.maps) > 1

    @property
    def by_vertex(self) -> bool:
        return self.is_network and self.recipe.tokens == "vertices"

    @property
    def needs_vertices(self) -> bool:
        """Whether its inputs take more than the supervertex means of the maps."""
        return self.by_vertex or (self.fuses and not self.recipe.share_weights)

    def classifier(self, shape: tuple[int, ...], patches: Patches) -> Classifier:
        return Classifier(shape, build_network(self.model, patches, self.recipe) if self.is_network else None)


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


def from_patch_means(method: Method, means: Tensor, pls: Tensor, parts: np.ndarray) -> Tensor:
    """(n_people, n_patches, channels). Each person is scored with the column of ``pls`` that ``parts`` names."""
    return (_scores(pls, means, parts)[:, None] if method.is_network else means).permute(2, 0, 1).contiguous()


def from_vertices(
    method: Method,
    features: Features,
    people: pd.DataFrame,
    normalizer: Normalizer,
    patches: Patches,
    pls: Tensor,
    parts: np.ndarray,
) -> Tensor:
    """(n_people, n_cortex or n_patches, 1), for the methods that need a pass over the features."""
    weights = pls[patches.labels] if len(pls) == len(patches) else pls
    inputs = torch.zeros(len(people), len(weights) if method.by_vertex else len(patches) + 1)
    for span, values in normalizer.apply(features, people):
        scores = _scores(weights[span], values, parts)
        if method.by_vertex:
            inputs[:, span] = scores.T
        else:
            patches.add_to_means(inputs.T, span, scores)
    return (inputs if method.by_vertex else inputs[:, :-1])[..., None]


def _scores(weights: Tensor, values: Tensor, parts: np.ndarray) -> Tensor:
    return (weights.mT @ values)[:, torch.tensor(parts), torch.arange(len(parts))]
