"""The chain from features to a score: harmonise, correct for age, standardise, make tokens, classify.

Cross-validation, the sweep, external tests and the scoring of a patient all use ``Chain``.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mssmplus_app.features import FeatureSet
from mssmplus_app.models.classifier import Classifier
from mssmplus_app.models.folds import FoldSums
from mssmplus_app.models.networks import build_network
from mssmplus_app.models.networks.transformers import SVViT
from mssmplus_app.models.normalizer import Normalizer, Standardizer
from mssmplus_app.models.patches import Patches
from mssmplus_app.models.recipes import NETWORKS, Recipe
from mssmplus_app.models.ridge import fit_ridge
from mssmplus_app.models.training import Examples, train
from mssmplus_app.stats.design import Design, logistic_fit
from mssmplus_app.stats.pls import label_contrast, pls_weights
from mssmplus_app.stats.streaming import Features, blocks
from mssmplus_app.stats.tensors import as_float32


@dataclass(frozen=True)
class ModelSpec:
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


POOLING = 3  # how strongly the cortex-wide profile of the disease counts beside a patch's own


@dataclass(frozen=True)
class Preparation:
    """The fitted chain up to the classifier. Its ``normalizer`` is the fold's, and may cover more maps than it uses."""

    method: ModelSpec
    patches: Patches
    normalizer: Normalizer
    pls: Tensor  # (n_vertices or n_patches, n_maps, n_columns), as ``fit_pls`` gives them
    design: Design  # of the covariates model

    @classmethod
    def of(cls, method: ModelSpec, fold: FoldSums, people: pd.DataFrame, patches: Patches) -> "Preparation":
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


def fit_pls(method: ModelSpec, fold: FoldSums, patches: Patches) -> Tensor:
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


@dataclass(frozen=True)
class Reading:
    """What a pipeline makes of some people. The last two are (n_people, n_patches), where the model has them."""

    logits: np.ndarray
    attributions: np.ndarray | None = None
    attention: np.ndarray | None = None

    @property
    def explanations(self) -> dict[str, np.ndarray]:
        named = {"attribution": self.attributions, "attention": self.attention}
        return {name: values for name, values in named.items() if values is not None}


@dataclass(frozen=True)
class Chain(Preparation):
    """A fitted chain, for people whom it has not seen."""

    classifier: Classifier

    @classmethod
    def fit(
        cls,
        method: ModelSpec,
        fold: FoldSums,
        features: Features,
        people: pd.DataFrame,
        patches: Patches,
        device: torch.device | str = "cpu",
    ) -> tuple["Chain", Tensor, list[dict[str, float]]]:
        """The pipeline of the fold's training people, the test people's inputs, and each epoch's losses.

        ``features`` hold the method's own maps, and are read only if it ``needs_vertices``.
        """
        torch.manual_seed(fold.protocol.seed)
        labels, preparation = people["label"].to_numpy(float), Preparation.of(method, fold, people, patches)
        # A training person's inputs come from PLS weights that were fitted without their inner part.
        inputs = preparation.inputs(features, people, fold.means_of(method.feature_set), fold.parts)
        classifier = method.classifier(inputs.shape[1:], patches)
        classifier.fit_scaling(inputs[fold.split.train], as_float32(labels[fold.split.train] == 0))
        left_out = _fit_linear_path(classifier, method, fold, inputs, labels)
        history = _fit_network(classifier.to(device), method, fold, inputs, labels, patches, left_out)
        pls = preparation.pls[..., :1].contiguous()
        pipeline = cls(method, patches, fold.normalizer, pls, preparation.design, classifier)
        return pipeline, inputs[fold.split.test], history

    def read(self, inputs: Tensor, *, explain: bool = True) -> Reading:
        logits = self.classifier.logits(inputs).double().numpy()
        if not explain or self.method.model == "covariates":
            return Reading(logits)
        parts, attention = self.classifier.attributions(inputs), self.classifier.attention(inputs)
        attributions = (
            self.patches.means(parts.T).T * as_float32(self.patches.sizes) if self.method.by_vertex else parts
        )
        return Reading(logits, attributions.numpy(), None if attention is None else attention.numpy())


def _fit_linear_path(
    classifier: Classifier, method: ModelSpec, fold: FoldSums, inputs: Tensor, labels: np.ndarray
) -> Tensor:
    """Returns each training person's logit from a path fitted without them: the network learns what that misses."""
    rows = fold.split.train
    if method.is_network and not method.recipe.linear_path:
        return torch.zeros(len(rows))
    standard = inputs[rows].sub_(classifier.centre).mul_(classifier.scale).flatten(1)
    if method.model == "covariates":  # unweighted, for it is there to show what the covariates alone can tell
        coefficients, intercept = logistic_fit(standard.numpy(), labels[rows], penalty=1)
        classifier.set_linear_path(as_float32(coefficients), intercept)
        return torch.zeros(len(rows))
    ridge = fit_ridge(standard, labels[rows], fold.weights[rows])
    classifier.set_linear_path(ridge.coefficients, ridge.intercept)
    return as_float32(ridge.left_out)


def _fit_network(
    classifier: Classifier,
    method: ModelSpec,
    fold: FoldSums,
    inputs: Tensor,
    labels: np.ndarray,
    patches: Patches,
    left_out: Tensor,
) -> list[dict[str, float]]:
    if classifier.network is None:
        return []
    train_rows, validation_rows = fold.split.train, fold.split.validation
    if isinstance(classifier.network, SVViT) and method.recipe.attention_prior:
        contrast = as_float32(label_contrast(labels[train_rows], fold.weights[train_rows]))
        z = contrast @ inputs[train_rows, :, 0] * classifier.scale[:, 0].cpu() / contrast.norm()
        classifier.network.prior[:] = (patches.means(z) if method.by_vertex else z).square().log1p()
    offsets = classifier.linear_path(inputs[validation_rows].to(classifier.centre.device)).cpu()
    n_tokens = method.recipe.tokens_read(len(patches))
    training, validation = (
        Examples(inputs, torch.tensor(rows), as_float32(labels[rows]), as_float32(fold.weights[rows]), own, n_tokens)
        for rows, own in ((train_rows, left_out), (validation_rows, offsets))
    )
    return train(classifier, training, validation, method.recipe)
