"""Who trains and who is tested in each fold, and what one pass over the features fits and sums for all folds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import Literal

import numpy as np
import pandas as pd
import torch

from mssmplus_app.features import FeatureSet
from mssmplus_app.models.outcomes import OUTCOMES, Outcome
from mssmplus_app.models.patches import Patches
from mssmplus_app.stats.design import Design, HeldEqual, age_design, least_squares_projector
from mssmplus_app.stats.harmonization import ComBat
from mssmplus_app.stats.residuals import add_residuals, as_rows, row_sums
from mssmplus_app.stats.streaming import Features, blocks, reads
from mssmplus_app.stats.tensors import inverse_spread, own_threads

STRATA = 5  # of a number
INNER_PARTS = 5
PUBLISHED_VALIDATION_PARTS = 10


@dataclass(frozen=True)
class Split:
    """Rows of a table of people. ``reference`` are the independent controls of the age model, if there are any."""

    name: str
    train: np.ndarray
    test: np.ndarray
    reference: np.ndarray

    @classmethod
    def testing(cls, name: str, test: np.ndarray, rows: np.ndarray, reference: np.ndarray) -> "Split":
        """The rest of ``rows`` train."""
        return cls(name, np.setdiff1d(rows, test), test, reference)


def cross_validation(
    rows: np.ndarray, labels: np.ndarray, reference: np.ndarray, folds: int, seed: int, sites: np.ndarray | None = None
) -> list[Split]:
    """Folds that are alike in their labels and, where ``sites`` gives everyone's code, in their sites."""
    fold_of = stratified_parts(labels[rows], folds, seed)
    if sites is not None:
        fold_of = _parts_by_site(_strata(labels[rows]), sites[rows], folds, seed)
    return [Split.testing(str(fold + 1), rows[fold_of == fold], rows, reference) for fold in range(folds)]


def stratified_parts(labels: np.ndarray, count: int, seed: int, *, restart: bool = False) -> np.ndarray:
    """Deal each stratum's people in random order to parts 0, 1, ...; with ``restart`` each begins at part 0."""
    strata = _strata(labels)
    order = np.lexsort((np.random.default_rng([seed, count]).random(len(labels)), strata))
    turn = np.arange(len(labels)) - (np.searchsorted(strata[order], strata[order]) if restart else 0)
    return (turn % count)[np.argsort(order)]


def _strata(labels: np.ndarray) -> np.ndarray:
    """Each class, or each fifth of the values of a number."""
    values, ranks = np.unique(labels, return_inverse=True)
    return ranks * min(STRATA, len(values)) // max(len(values), 1)


def _parts_by_site(strata: np.ndarray, sites: np.ndarray, count: int, seed: int) -> np.ndarray:
    """A site too small to share out stays whole, so that its people can be compared with each other when tested."""
    rng, sizes = np.random.default_rng([seed, count]), np.bincount(sites)
    parts, places = np.full(len(sites), -1), np.bincount(strata)
    # Each part has its places for each stratum, so the parts end as alike as they would be without sites.
    free = np.zeros((count, len(places)), int)
    np.add.at(free, (np.arange(len(strata)) % count, np.sort(strata)), 1)
    for site in sorted(rng.permutation(np.flatnonzero(sizes < 2 * count)), key=lambda site: -sizes[site]):
        left = free - np.bincount(strata[sites == site], minlength=len(places))
        if (fits := left.min(1) >= 0).any():
            part = np.where(fits, (free**2 - left**2).sum(1), -1).argmax()
            parts[sites == site], free[part] = part, left[part]
    for stratum, room in enumerate(free.T):
        rows = np.flatnonzero((parts < 0) & (strata == stratum))
        turns = np.concatenate([(np.arange(n) + rng.random()) / max(n, 1) for n in room])  # evenly spaced in each part
        parts[rows[np.lexsort((rng.random(len(rows)), sites[rows]))]] = np.repeat(range(count), room)[turns.argsort()]
    return parts


@dataclass(frozen=True)
class FitRules:
    """How a table of people, with its ``label`` and perhaps a ``weight`` column, is used."""

    covariates: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    batch: str | None = None
    age_degree: int = 1
    published: bool = False
    seed: int = 0
    baseline: tuple[str, ...] = ()  # what a clinic already knows, beside the covariates
    outcome: Literal["classes", "number"] = "classes"

    @property
    def kind(self) -> Outcome:
        return OUTCOMES[self.outcome]

    def design(self, people: pd.DataFrame, columns: tuple[str, ...] | None = None, *, one_hot: bool = False) -> Design:
        columns = self.covariates if columns is None else columns
        categories = (*self.categories, self.batch or "")
        return Design.fit(people, columns, categories, max(self.age_degree, 1), one_hot=one_hot)

    def held_equal(self, people: pd.DataFrame) -> Design:
        """What no model of the scans may learn from. Age and the batch are among it whenever they are corrected for.

        Those corrections see the labels, so they would otherwise give a left-out person's label away.
        """
        corrected = ["age"] * (self.age_degree > 0) + [self.batch] * bool(self.batch)
        columns = () if self.published else tuple(dict.fromkeys([*self.covariates, *filter(None, corrected)]))
        return self.design(people, columns, one_hot=True)

    def sites(self, people: pd.DataFrame) -> np.ndarray | None:
        """Everyone's level, as a code, of the category with the most levels among those that are held equal."""
        levels = self.held_equal(people).levels
        if not levels:
            return None
        column = max(levels, key=lambda name: len(levels[name]))
        return pd.factorize(people[column], use_na_sentinel=False)[0]


@dataclass(frozen=True)
class Normalizer:
    """The first links of the chain, which treat each map at each vertex alone: harmonise, correct for age, scale."""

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


@dataclass(frozen=True)
class FoldSums:
    """Only their own means depend on the test people, unless the protocol is published."""

    split: Split
    rules: FitRules
    normalizer: Normalizer
    train: np.ndarray  # those of the split, less the published protocol's validation people
    validation: np.ndarray  # whom a network may set aside to watch its training
    design: Design  # of what is held equal
    weights: np.ndarray  # (n_people,): in the loss, with mean 1 among the training people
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


def gather_folds(
    features: Features,
    feature_set: FeatureSet,
    people: pd.DataFrame,
    splits: Sequence[Split],
    rules: FitRules,
    patches: Patches,
    advance: Callable[[int], object] = lambda vertices: None,
) -> list[FoldSums]:
    """Each fold is summed by one thread, so the number of threads changes nothing."""
    with own_threads() as in_threads:
        folds = list(in_threads(lambda s: _Sums(features, feature_set, people, s, rules, patches), splits))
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
        rules: FitRules,
        patches: Patches,
    ) -> None:
        (n_vertices, n_maps, n_people), labels = features.shape, people["label"].to_numpy(float)
        weights = np.asarray(people.get("weight", np.ones(n_people)), float)
        weights = weights / weights[split.train].mean()
        train, validation, parts = _inner_parts(labels, split, rules)
        fitted = np.union1d(split.train, split.test) if rules.published else train
        design = rules.held_equal(people.iloc[train])
        contrasts = _contrasts(people, fitted, weights, parts, design)
        reference = split.reference if len(split.reference) else fitted[rules.kind.typical(labels[fitted])]
        age = age_design(people.iloc[reference], rules.age_degree)
        basis, share = age.matrix(people, intercept=True), np.isin(np.arange(n_people), fitted) / len(fitted)
        projector = least_squares_projector(basis, reference)
        projector[:, 0] += share - projector @ (basis.T @ share)  # the intercept centres the training people
        # ``_around`` is the model around which a map's spread is taken, as ``row_sums`` wants it.
        if rules.published:  # PLS and then the age model is the same, with weights from the uncorrected maps
            sums, self._around = [projector, contrasts, share[:, None]], (-1, as_rows(basis[:, :1]))
        else:
            sums, self._around = [projector, contrasts - projector @ (basis.T @ contrasts)], (0, as_rows(basis))
        self._weights, self._share, self._patches = as_rows(np.hstack(sums)), share.astype(np.float32), patches
        self._means = torch.zeros(len(patches) + 1, n_maps, n_people)
        combat = _fit_combat(features, people, np.union1d(train, split.reference), rules)
        coefficients, covariances = (torch.empty(n_vertices, n_maps, each.shape[1]) for each in (basis, contrasts))
        normalizer = Normalizer(feature_set, combat, age, coefficients, torch.empty(n_vertices, n_maps))
        self._standardizer = normalizer.applied_to(people)
        self.fold = FoldSums(
            split, rules, normalizer, train, validation, design, weights, parts, covariances, self._means[:-1]
        )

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


def _inner_parts(labels: np.ndarray, split: Split, rules: FitRules) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The training and the validation rows, and each training person's part, from 1."""
    rows, parts = split.train, np.zeros(len(labels), int)
    if rules.published:
        validates = stratified_parts(labels[rows], PUBLISHED_VALIDATION_PARTS, rules.seed, restart=True) == 0
        return rows[~validates], rows[validates], parts
    parts[rows] = 1 + stratified_parts(labels[rows], INNER_PARTS, rules.seed)
    return rows, np.flatnonzero(parts == 1), parts


def _contrasts(
    people: pd.DataFrame, fitted: np.ndarray, weights: np.ndarray, parts: np.ndarray, design: Design
) -> np.ndarray:
    """(n_people, 1 + parts): the label's contrast among the ``fitted`` rows, and among them without each part."""
    labels = people["label"].to_numpy(float)
    variants = [fitted, *(fitted[parts[fitted] != part] for part in range(1, parts.max() + 1))]
    contrasts = np.zeros((len(people), len(variants)))
    for column, rows in enumerate(variants):
        contrasts[rows, column] = HeldEqual.of(people.iloc[rows], design, weights[rows]).contrast(labels[rows])
    return contrasts


def _fit_combat(features: Features, people: pd.DataFrame, rows: np.ndarray, rules: FitRules) -> ComBat | None:
    if not rules.batch:
        return None
    labels = people["label"].to_numpy(float)
    # Only biology is kept: a covariate such as vendor would protect the very differences between sites.
    biology = tuple(name for name in ("age", "sex") if name in people and name != rules.batch)
    centred = people.assign(label=labels - labels[rows][rules.kind.typical(labels[rows])].mean())
    return ComBat.fit(features, centred, rows, rules.batch, rules.design(people.iloc[rows], biology))
