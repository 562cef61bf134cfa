"""The chain from features to a score: harmonise, correct for age, make inputs, take out the covariates, classify.

Cross-validation, the sweep, external tests and the scoring of a patient all use ``Chain``.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mssmplus_app.features import FAMILIES, FeatureSet
from mssmplus_app.models.classifier import Classifier
from mssmplus_app.models.folds import FoldSums, Normalizer, Standardizer
from mssmplus_app.models.networks import build_network
from mssmplus_app.models.patches import Patches
from mssmplus_app.recipes import MODELS, NETWORKS, WITH_BASELINE, Recipe, reads_scans
from mssmplus_app.stats.design import Design
from mssmplus_app.stats.harmonization import MIN_SITE_SIZE
from mssmplus_app.stats.pls import pls_weights
from mssmplus_app.stats.streaming import Features, blocks
from mssmplus_app.stats.tensors import as_float32

POOLING = 3  # how strongly the cortex-wide profile of the disease counts beside a patch's own
VERTEX_TAILS = 3  # sound values of single vertices lie so many times further out than those of supervertices


@dataclass(frozen=True)
class ModelSpec:
    """``model`` is a value of ``--models``, perhaps followed by ``+baseline``."""

    model: str
    feature_set: FeatureSet
    recipe: Recipe

    @property
    def alone(self) -> "ModelSpec":
        """Without the baseline that is added to it."""
        return replace(self, model=self.model.removesuffix(WITH_BASELINE))

    @property
    def reads_scans(self) -> bool:
        return reads_scans(self.model)

    @property
    def is_network(self) -> bool:
        return self.alone.model in NETWORKS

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

    @property
    def reads_maps(self) -> bool:
        """Whether its inputs end with the supervertex means of each map. A network's begin with the PLS score."""
        return not self.by_vertex and (not self.fuses or self.recipe.channels == "families")

    @property
    def family_scales(self) -> Tensor:
        maps = self.feature_set.maps
        return as_float32(self.feature_set.balancing_scales if self.recipe.balance_families else np.ones(len(maps)))

    def classifier(self, shape: tuple[int, ...], patches: Patches) -> Classifier:
        """An unfitted one."""
        mixing, network = None, None
        if self.fuses and self.reads_maps:
            sizes = [1, *(len(FAMILIES[family].maps) for family in self.feature_set.families)]
            mixing = torch.block_diag(*(torch.full((size, 1), 1 / size) for size in sizes))
            mixing = mixing if NETWORKS[self.alone.model].is_transformer else mixing[:, :1]  # others read the PLS score
        if self.is_network:
            network = build_network(self.alone.model, patches, self.recipe, 1 if mixing is None else mixing.shape[1])
        return Classifier(shape, network, mixing, self.recipe.limit * (VERTEX_TAILS if self.by_vertex else 1))


def with_baselines(methods: Iterable[ModelSpec]) -> list[ModelSpec]:
    """These methods, the baseline for each of their feature sets, and each model of the scans with the baseline."""
    methods = list(methods)
    baselines = [ModelSpec("baseline", each.feature_set, MODELS["baseline"].recipe) for each in methods]
    combined = [replace(each, model=each.alone.model + WITH_BASELINE) for each in methods if each.reads_scans]
    return list({(each.feature_set, each.model): each for each in [*methods, *baselines, *combined]}.values())


@dataclass(frozen=True)
class Preparation:
    """The fitted chain up to the inputs. Its ``normalizer`` is the fold's, and may cover more maps than it uses."""

    method: ModelSpec
    patches: Patches
    normalizer: Normalizer
    pls: Tensor  # (n_vertices or n_patches, n_maps, n_columns), as ``fit_pls`` gives them

    @classmethod
    def of(cls, method: ModelSpec, fold: FoldSums, patches: Patches) -> "Preparation":
        return cls(method, patches, fold.normalizer, fit_pls(method, fold, patches))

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
        parts, method = np.zeros(len(people), int) if parts is None else parts, self.method
        if method.by_vertex:
            return self._from_vertices(features, people, parts)[..., None]
        channels = [means.permute(2, 0, 1)] if method.reads_maps else []
        if method.needs_vertices:
            channels.insert(0, self._from_vertices(features, people, parts)[..., None])
        elif method.fuses:
            channels.insert(0, _scores(self.pls, means, parts).T[..., None])
        return torch.cat(channels, 2).contiguous()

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
    scales = method.family_scales[:, None]
    covariances = (patches.means(fold.covariances) if recipe.share_weights else fold.covariances)[:, maps] * scales
    if recipe.pool_weights:
        # Where the groups do not differ, a patch's own weights are noise. With those of the places where they do, it
        # measures the same thing as they, and a classifier can use it as their reference.
        strength = torch.nn.functional.normalize(covariances.square().sum(1, keepdim=True), p=1, dim=0, eps=1e-30)
        covariances = covariances + POOLING * (strength * covariances).sum(0)
    return pls_weights(covariances) * scales


def _scores(weights: Tensor, values: Tensor, parts: np.ndarray) -> Tensor:
    return (weights.mT @ values)[:, torch.tensor(parts), torch.arange(len(parts))]


@dataclass(frozen=True)
class Effects:
    """What some columns of the people's table add to their inputs or to their score."""

    design: Design
    coefficients: Tensor  # (n_columns, ...)

    def of(self, people: pd.DataFrame) -> Tensor:
        return torch.tensordot(as_float32(self.design.matrix(people)), self.coefficients, 1)

    def remove_from(self, inputs: Tensor, people: pd.DataFrame) -> Tensor:
        """In place, for the inputs may fill the memory."""
        inputs.flatten(1).addmm_(as_float32(self.design.matrix(people)), self.coefficients.flatten(1), alpha=-1)
        return inputs

    def shareable(self) -> "Effects":
        """Without the levels of only a few people, whose effect would be little else than those people's own data."""
        if not self.design.one_hot:
            return self
        kept = torch.from_numpy(self.design.counts >= MIN_SITE_SIZE)
        return Effects(self.design.without_levels_under(MIN_SITE_SIZE), self.coefficients[kept])


@dataclass(frozen=True)
class TableModel:
    """A linear model of the people's table and, with ``scan_weight``, of the score of their scans."""

    effects: Effects
    intercept: float
    scan_weight: float = 0.0
    typical: float = 0.0  # the mean of the effects among the typical training people


@dataclass(frozen=True)
class Reading:
    """What a chain makes of some people.

    ``attributions`` and ``attention`` are (n_people, n_patches), where the model has them. The attributions and
    ``from_columns``, the part of the people's table, lead from the typical person's score to ``logits``.
    """

    logits: np.ndarray
    attributions: np.ndarray | None = None
    attention: np.ndarray | None = None
    from_columns: np.ndarray | None = None

    @property
    def explanations(self) -> dict[str, np.ndarray]:
        named = {"attribution": self.attributions, "attention": self.attention}
        return {name: values for name, values in named.items() if values is not None}

    def through(self, table: TableModel, people: pd.DataFrame) -> "Reading":
        """This reading of the people's scans, joined with their rows of the table."""
        effects, weight = table.effects.of(people).double().numpy(), table.scan_weight
        attributions = None if self.attributions is None else weight * self.attributions
        logits = weight * self.logits + effects + table.intercept
        return Reading(logits, attributions, self.attention, effects - table.typical)


@dataclass(frozen=True)
class Chain(Preparation):
    """A fitted chain, for people whom it has not seen. It reads their scans, their table, or both."""

    classifier: Classifier | None = None
    covariates: Effects | None = None  # on the classifier's inputs
    table: TableModel | None = None

    @property
    def designs(self) -> list[Design]:
        """Of all that it reads in the people's table."""
        effects = filter(None, [self.covariates, self.table.effects if self.table else None])
        return [self.normalizer.age, *(each.design for each in effects)]

    @property
    def typical(self) -> float:
        """The score of the mean control or, for a number, of the mean person."""
        scans = float(self.classifier.logits(self.classifier.control[None])) if self.classifier else 0.0
        return self.table.scan_weight * scans + self.table.typical + self.table.intercept if self.table else scans

    def read(
        self, features: Features, people: pd.DataFrame, means: Tensor | None = None, *, explain: bool = True
    ) -> Reading:
        """``features`` hold the method's own maps. Given the people's ``patch_means``, few methods read them."""
        reading = Reading(np.zeros(len(people)))
        if self.classifier:
            inputs = self.inputs(features, people, self.patch_means(features, people) if means is None else means)
            inputs = self.covariates.remove_from(inputs, people) if self.covariates else inputs
            reading = self.read_inputs(inputs, explain=explain)
        return reading.through(self.table, people) if self.table else reading

    def read_inputs(self, inputs: Tensor, *, explain: bool = True) -> Reading:
        """Of the scans alone, from inputs that are free of the covariates."""
        assert self.classifier
        logits = self.classifier.logits(inputs).double().numpy()
        if not explain:
            return Reading(logits)
        parts, attention = self.classifier.attributions(inputs), self.classifier.attention(inputs)
        if self.method.by_vertex:
            parts = self.patches.means(parts.T).T * as_float32(self.patches.sizes)
        return Reading(logits, parts.numpy(), None if attention is None else attention.numpy())

    def shareable(self) -> "Chain":
        """A copy that holds nothing about the people of a tiny site, and scores them as people of an unknown one."""
        table = self.table and replace(self.table, effects=self.table.effects.shareable())
        return replace(self, covariates=self.covariates and self.covariates.shareable(), table=table)

    def plus(self, baseline: TableModel) -> "Chain":
        return replace(self, method=replace(self.method, model=self.method.model + WITH_BASELINE), table=baseline)
