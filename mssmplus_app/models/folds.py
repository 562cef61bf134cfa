"""Who trains and who is tested in each fold, and the sums that one pass over the features gathers for all folds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import Literal

import numpy as np
import pandas as pd
import torch

from mssmplus_app.features import FeatureSet
from mssmplus_app.models.normalizer import Normalizer
from mssmplus_app.models.patches import Patches
from mssmplus_app.stats.design import Design, Overlap, age_design, effective_size, least_squares_projector
from mssmplus_app.stats.harmonization import ComBat
from mssmplus_app.stats.pls import label_contrast
from mssmplus_app.stats.residuals import as_rows, row_sums
from mssmplus_app.stats.streaming import Features, blocks, reads
from mssmplus_app.stats.tensors import inverse_spread, own_threads

VALIDATION_PARTS = 10


@dataclass(frozen=True)
class Split:
    """Rows of a table of people. ``reference`` are the independent controls of the age model, if there are any."""

    name: str
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    reference: np.ndarray

    @classmethod
    def testing(
        cls, name: str, test: np.ndarray, rows: np.ndarray, labels: np.ndarray, reference: np.ndarray, seed: int
    ) -> "Split":
        """Divide the rest of ``rows``, without a look at the labels of ``test``."""
        rest = np.setdiff1d(rows, test)
        validates = stratified_parts(labels[rest], VALIDATION_PARTS, seed, restart=True) == 0
        return cls(name, rest[~validates], rest[validates], test, reference)


def cross_validation(rows: np.ndarray, labels: np.ndarray, reference: np.ndarray, folds: int, seed: int) -> list[Split]:
    fold_of = stratified_parts(labels[rows], folds, seed)
    return [Split.testing(str(fold + 1), rows[fold_of == fold], rows, labels, reference, seed) for fold in range(folds)]


def stratified_parts(labels: np.ndarray, count: int, seed: int, *, restart: bool = False) -> np.ndarray:
    """Deal each group's people in random order to parts 0, 1, ...; with ``restart`` each group begins at part 0."""
    order = np.lexsort((np.random.default_rng([seed, count]).random(len(labels)), labels))
    turn = np.arange(len(labels)) - (np.searchsorted(labels[order], labels[order]) if restart else 0)
    return (turn % count)[np.argsort(order)]


@dataclass(frozen=True)
class FitRules:
    """How a table of people, with its ``label`` column, is used."""

    covariates: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    batch: str | None = None
    age_degree: int = 1
    published: bool = False
    seed: int = 0
    baseline: tuple[str, ...] = ()  # what a clinic already knows, beside the covariates
    outcome: Literal["classes", "number"] = "classes"

    def design(self, people: pd.DataFrame, columns: tuple[str, ...] | None = None) -> Design:
        columns = self.covariates if columns is None else columns
        return Design.fit(people, columns, self.categories, max(self.age_degree, 1))


@dataclass(frozen=True)
class FoldSums:
    """Only their own means and weights depend on validation or test people, unless the protocol is published."""

    split: Split
    protocol: FitRules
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


INNER_PARTS = 5
LEAST_OVERLAP = 0.5  # with a smaller effective share of the people, weighted training does harm


def gather_folds(
    features: Features,
    feature_set: FeatureSet,
    people: pd.DataFrame,
    splits: Sequence[Split],
    protocol: FitRules,
    patches: Patches,
    advance: Callable[[int], object] = lambda vertices: None,
) -> list[FoldSums]:
    """Each fold is summed by one thread, so the number of threads changes nothing."""
    with own_threads() as in_threads:
        folds = list(in_threads(lambda s: _Sums(features, feature_set, people, s, protocol, patches), splits))
        for span, values in reads(features):
            list(in_threads(methodcaller("add", span.start, values), folds))
            advance(len(values))
    return [each.fold for each in folds]


class _Sums:
    """A fold whose arrays are filled as the vertices go by."""

    def __init__(
        self,
        features: Features,
        feature_set: FeatureSet,
        people: pd.DataFrame,
        split: Split,
        protocol: FitRules,
        patches: Patches,
    ) -> None:
        (n_vertices, n_maps, n_people), labels = features.shape, people["label"].to_numpy(float)
        weights, weighted = _loss_weights(people, split, protocol)
        fitted = np.sort(np.r_[split.train, split.validation, split.test]) if protocol.published else split.train
        parts, contrasts = _inner_parts(labels, fitted, weights, protocol)
        reference = split.reference if len(split.reference) else fitted[labels[fitted] == 0]
        age = age_design(people.iloc[reference], protocol.age_degree)
        basis, share = age.matrix(people, intercept=True), np.isin(np.arange(n_people), fitted) / len(fitted)
        projector = least_squares_projector(basis, reference)
        projector[:, 0] += share - projector @ (basis.T @ share)  # the intercept centres the training people
        # ``_around`` is the model around which a map's spread is taken, as ``row_sums`` wants it.
        if protocol.published:  # PLS and then the age model is the same, with weights from the uncorrected maps
            sums, self._around = [projector, contrasts, share[:, None]], (-1, as_rows(basis[:, :1]))
        else:
            sums, self._around = [projector, contrasts - projector @ (basis.T @ contrasts)], (0, as_rows(basis))
        self._weights, self._share, self._patches = as_rows(np.hstack(sums)), share.astype(np.float32), patches
        self._means = torch.zeros(len(patches) + 1, n_maps, n_people)
        combat = _fit_combat(features, people, split, protocol)
        coefficients, covariances = (torch.empty(n_vertices, n_maps, each.shape[1]) for each in (basis, contrasts))
        normalizer = Normalizer(feature_set, combat, age, coefficients, torch.empty(n_vertices, n_maps))
        self._standardizer = normalizer.applied_to(people)
        self.fold = FoldSums(split, protocol, normalizer, weighted, weights, parts, covariances, self._means[:-1])

    def add(self, first_vertex: int, read: np.ndarray) -> None:
        normalizer, covariances = self.fold.normalizer, self.fold.covariances
        for inner, block in blocks(read):
            span = slice(first_vertex + inner.start, first_vertex + inner.stop)
            values = self._standardizer.harmonize(span, block)
            sums, variances = map(torch.from_numpy, row_sums(values.numpy(), self._weights, *self._around, self._share))
            terms, scale = normalizer.coefficients.shape[2], inverse_spread(variances.sqrt(), sums[..., 0])
            normalizer.coefficients[span], normalizer.scale[span] = sums[..., :terms], scale
            covariances[span] = sums[..., terms : terms + covariances.shape[2]] * scale[..., None]
            self._standardizer.add(self._means, span, values, *self._patches.shares(span))


def _loss_weights(people: pd.DataFrame, split: Split, protocol: FitRules) -> tuple[np.ndarray, bool]:
    """Overlap weights from the training people's model of the covariates, where the groups overlap enough."""
    weights, training = np.ones(len(people)), people.iloc[split.train]
    if protocol.published or not protocol.covariates:
        return weights, False
    overlap = Overlap.fit(training, protocol.design(training))
    if effective_size(overlap.weights(training), training["label"].to_numpy()) < LEAST_OVERLAP * len(training):
        return weights, False
    for rows in (split.train, split.validation):
        weights[rows] = overlap.weights(people.iloc[rows])
    return weights, True


def _inner_parts(
    labels: np.ndarray, fitted: np.ndarray, weights: np.ndarray, protocol: FitRules
) -> tuple[np.ndarray, np.ndarray]:
    """Each training person's part, from 1, and the label contrasts of all of them and without each part."""
    parts, count = np.zeros(len(labels), int), 0 if protocol.published else INNER_PARTS
    if count:
        parts[fitted] = 1 + stratified_parts(labels[fitted], count, protocol.seed)
    inside = weights * np.isin(np.arange(len(labels)), fitted)
    variants = [inside, *(inside * (parts != part) for part in range(1, count + 1))]
    return parts, np.column_stack([label_contrast(labels, each) for each in variants])


def _fit_combat(features: Features, people: pd.DataFrame, split: Split, protocol: FitRules) -> ComBat | None:
    if not protocol.batch:
        return None
    rows = np.union1d(split.train, split.reference)
    # Only biology is kept: a covariate such as vendor would protect the very differences between sites.
    biology = tuple(name for name in ("age", "sex") if name in people and name != protocol.batch)
    return ComBat.fit(features, people, rows, protocol.batch, protocol.design(people.iloc[rows], biology))
