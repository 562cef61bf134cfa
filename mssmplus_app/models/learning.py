"""Fitting a chain to the training people of one fold."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mssmplus_app.features import FAMILIES
from mssmplus_app.models.chain import Chain, Effects, ModelSpec, Preparation, Reading, TableModel
from mssmplus_app.models.classifier import PEOPLE_AT_ONCE, Classifier
from mssmplus_app.models.folds import FoldSums
from mssmplus_app.models.networks.transformers import SVViT
from mssmplus_app.models.patches import Patches
from mssmplus_app.models.ridge import Ridge, block_factors, fit_ridge
from mssmplus_app.models.training import Examples, earned_weight, is_far_worse, train
from mssmplus_app.recipes import MODELS
from mssmplus_app.stats.design import Design, HeldEqual
from mssmplus_app.stats.pls import label_contrast
from mssmplus_app.stats.streaming import Features, spans
from mssmplus_app.stats.tensors import as_float32, standard_scaling

MOST_GAIN = 5.0  # where patches hardly differ from their region, the difference is noise


@dataclass(frozen=True)
class Fit:
    """A fitted chain, and what it makes of the fold's test people."""

    chain: Chain
    tested: Reading | None  # None if the fold tests no one
    baseline: TableModel | None = None  # joins the chain's score with the baseline, where the rules name one
    history: list[dict[str, float]] = field(default_factory=list)  # a network's losses in each epoch
    network_weight: float | None = None  # the share of the network's output that is added to the linear path
    failed: bool = False  # the network is clearly worse than a linear model of the same inputs


def fit_chain(
    method: ModelSpec,
    fold: FoldSums,
    features: Features,
    people: pd.DataFrame,
    patches: Patches,
    device: torch.device | str = "cpu",
    *,
    explain: bool = True,
) -> Fit:
    """Fit a value of ``--models``. ``features`` hold its own maps, and are read only if it ``needs_vertices``."""
    rules, test = fold.rules, fold.split.test
    learner, preparation = _Learner(method, fold, people, patches), Preparation.of(method, fold, patches)
    chain = Chain(method, patches, fold.normalizer, preparation.pls[..., :1].contiguous())
    if not method.reads_scans:
        chain = replace(chain, table=learner.fit_table(learner.design_of(MODELS[method.model].reads)))
        return Fit(chain, chain.read(features, people.iloc[test]))
    # A training person's PLS scores come from weights that were fitted without their inner part.
    inputs = preparation.inputs(features, people, fold.means_of(method.feature_set), fold.parts)
    torch.manual_seed(rules.seed)
    classifier = method.classifier(inputs.shape[1:], patches)
    covariates, left_out = learner.fit_linear_path(classifier, inputs)
    tested = inputs[test]
    baseline = learner.fit_table(learner.design_of("baseline"), left_out) if rules.baseline else None
    fit = Fit(replace(chain, classifier=classifier, covariates=covariates), None, baseline)
    if method.is_network:
        fit = learner.fit_network(fit, inputs, left_out, device)
    return replace(fit, tested=fit.chain.read_inputs(tested, explain=explain) if len(test) else None)


class _Learner:
    """One method and the training people of one fold."""

    def __init__(self, method: ModelSpec, fold: FoldSums, people: pd.DataFrame, patches: Patches) -> None:
        self.method, self.fold, self.people, self.patches = method, fold, people, patches
        self.rules, self.outcome, self.training = fold.rules, fold.rules.kind, people.iloc[fold.train]
        self.labels, self.weights = self.training["label"].to_numpy(float), fold.weights[fold.train]

    def design_of(self, reads: str) -> Design:
        """Of the ``covariates``, or of the ``baseline``, which includes them."""
        columns = (*self.rules.covariates, *(self.rules.baseline if reads == "baseline" else ()))
        return self.rules.design(self.training, tuple(dict.fromkeys(columns)), one_hot=not self.rules.published)

    def fit_table(self, design: Design, left_out: np.ndarray | None = None) -> TableModel:
        """A model of these columns and, where they are given, of the training people's held-out scan scores."""
        matrix, scans = design.matrix(self.training), np.zeros(len(self.labels)) if left_out is None else left_out
        spreads = np.ones(matrix.shape[1]) if design.one_hot else matrix.std(0, ddof=1)
        spreads = np.append(spreads, self.outcome.unit(self.labels))
        slopes, intercept = self.outcome.fit(np.column_stack([matrix, scans]) / spreads, self.labels, self.weights, 1)
        slopes = slopes / spreads
        if left_out is not None and slopes[-1] < 0:  # scans that count the wrong way do so by chance
            return self.fit_table(design)
        typical = (matrix @ slopes[:-1])[self.outcome.typical(self.labels)].mean()
        return TableModel(Effects(design, as_float32(slopes[:-1])), intercept, float(slopes[-1]), float(typical))

    def fit_linear_path(self, classifier: Classifier, inputs: Tensor) -> tuple[Effects, np.ndarray]:
        """Fit all of the classifier but its network, and take the covariates' effects out of ``inputs``.

        Returns those effects, and each training person's score from a linear path that was fitted without them.
        """
        method, rows, design = self.method, self.fold.train, self.fold.design
        held = HeldEqual.of(self.training, design, self.weights)
        centre, classifier.scale = _scaling(inputs[rows], held)
        if method.is_network and not method.recipe.linear_path:  # the linear model then only serves as a yardstick
            means = self.fold.means_of(method.feature_set, rows).permute(2, 0, 1).contiguous()
            ridge, _ = self._ridge(means * _scaling(means.clone(), held)[1], method.family_scales, held)
        else:
            scales = method.family_scales if method.reads_maps else torch.ones(1)
            standard = inputs[rows].sub_(centre).mul_(classifier.scale)[..., -len(scales) :]
            ridge, classifier.coefficients[:, -len(scales) :] = self._ridge(standard, scales, held)
            classifier.intercept.fill_(ridge.intercept)
        covariates = Effects(design, torch.tensordot(as_float32(ridge.projector), inputs[rows], 1))
        free, typical = covariates.remove_from(inputs, self.people)[rows], self.outcome.typical(self.labels)
        classifier.centre = torch.std_mean(free, 0)[1]
        classifier.control = torch.tensordot(as_float32(typical / typical.sum()), free, 1)
        classifier.intercept += ((classifier.centre - centre) * classifier.scale * classifier.coefficients).sum()
        return covariates, ridge.left_out

    def _ridge(self, standard: Tensor, scales: Tensor, held: HeldEqual) -> tuple[Ridge, Tensor]:
        """A ridge model of ``standard`` (n_people, n, channels), and its coefficients (n, channels)."""
        plain = self.rules.published
        in_regions = not plain and standard.shape[1] == len(self.patches)
        expand, sizes = _by_scale(standard, held, self.patches) if in_regions else (torch.clone, [])
        columns = expand(standard).mul_(scales)
        if in_regions:
            columns *= (factors := self._block_factors(columns, sizes, held))
            scales = scales * factors
        ridge = fit_ridge(columns.flatten(1), self.labels, self.weights, self.outcome, held=held, by_evidence=not plain)
        # The columns are linear in the inputs, so the gradient carries their coefficients back.
        person = torch.zeros(1, *standard.shape[1:], requires_grad=True)
        score = (expand(person) * scales).flatten() @ ridge.coefficients
        return ridge, torch.autograd.grad(score, person)[0][0]

    def _block_factors(self, columns: Tensor, sizes: list[int], held: HeldEqual) -> Tensor:
        """(n, channels): how much each family counts at each scale. ``sizes`` are the scales' lengths along n."""
        families = self.method.feature_set.families
        widths = [len(FAMILIES[family].maps) for family in families] if columns.shape[2] > 1 else [1]
        blocks = (block.flatten(1) for scale in columns.split(sizes, 1) for block in scale.split(widths, 2))
        factors = block_factors(blocks, self.labels, held).view(len(sizes), len(widths))
        return factors.repeat_interleave(torch.tensor(sizes), 0).repeat_interleave(torch.tensor(widths), 1)

    def fit_network(self, fit: Fit, inputs: Tensor, left_out: np.ndarray, device: torch.device | str) -> Fit:
        """Train the network on what the linear path misses in left-out people. ``inputs`` are used up."""
        classifier, recipe, published = fit.chain.classifier, self.method.recipe, self.rules.published
        assert classifier and classifier.network
        for span in spans(len(inputs), PEOPLE_AT_ONCE):
            inputs[span] = classifier.standardize(inputs[span])
        offsets = self._offsets(classifier, inputs, left_out)
        unit = self.outcome.unit(self.labels - offsets[self.fold.train])
        training, validation = self._examples(classifier.tokens(inputs), offsets, unit)
        if isinstance(classifier.network, SVViT) and recipe.attention_prior:
            classifier.network.prior[:] = self._attention_prior(training)
        classifier.to(device)
        history = train(classifier.network, training, validation, recipe)
        if published or not len(validation.rows):
            classifier.network_weight.fill_(unit)
            return replace(fit, history=history)
        outputs = validation.all_outputs(classifier.network.eval(), PEOPLE_AT_ONCE)
        weight = earned_weight(outputs, validation) if recipe.linear_path else 1.0
        classifier.network_weight.fill_(unit * weight)
        linear = offsets[self.fold.train] if recipe.linear_path else self._with_covariates(left_out)
        yardstick = as_float32(linear[np.searchsorted(self.fold.train, validation.rows.numpy())] / unit)
        failed = is_far_worse(weight * outputs, yardstick - validation.offsets, validation)
        return replace(fit, history=history, network_weight=weight, failed=failed)

    def _offsets(self, classifier: Classifier, standard: Tensor, left_out: np.ndarray) -> np.ndarray:
        """(n_people,): the scores that the network adds to. They hold the covariates, so it gains nothing by them."""
        offsets, rows, has_path = np.zeros(len(self.people)), self.fold.train, self.method.recipe.linear_path
        if self.rules.published:
            offsets[self.fold.validation] = classifier.linear_path(standard[self.fold.validation])
            offsets[rows] = left_out * has_path
        elif has_path:
            offsets[rows] = self._with_covariates(left_out)
        else:
            offsets[rows] = self._with_covariates(None)
            classifier.intercept.fill_(self.outcome.constant(self.labels, self.weights))
        return offsets

    def _with_covariates(self, left_out: np.ndarray | None) -> np.ndarray:
        """The training people's scores from a model of the covariates and of these scores of their scans."""
        table = self.fit_table(self.fold.design, left_out)
        scans = Reading(np.zeros(len(self.labels)) if left_out is None else left_out)
        return scans.through(table, self.training).logits

    def _examples(self, tokens: Tensor, offsets: np.ndarray, unit: float) -> list[Examples]:
        """For training and for validation. No one is set aside who would neither stop training nor weigh it."""
        fold, recipe = self.fold, self.method.recipe
        is_used = self.rules.published or recipe.linear_path or len(fold.validation) >= recipe.min_validation
        validation = fold.validation if is_used else fold.validation[:0]
        labels, n_tokens = self.people["label"].to_numpy(float), recipe.tokens_read(len(self.patches))

        def of(rows: np.ndarray) -> Examples:
            own, weights, added = (as_float32(each[rows]) for each in (labels / unit, fold.weights, offsets / unit))
            return Examples(tokens, torch.tensor(rows), own, weights, added, n_tokens, self.outcome)

        return [of(np.setdiff1d(fold.train, validation)), of(validation)]

    def _attention_prior(self, training: Examples) -> Tensor:
        """log(1 + z²), for z how strongly each token's first channel follows the label."""
        contrast = as_float32(label_contrast(training.labels.double().numpy(), training.weights.double().numpy()))
        z = contrast @ training.tokens[training.rows, :, 0] / contrast.norm().clamp(min=1e-12)
        return (self.patches.means(z) if self.method.by_vertex else z).square().log1p()


def _by_scale(standard: Tensor, held: HeldEqual, patches: Patches) -> tuple[Callable[[Tensor], Tensor], list[int]]:
    """The function that gives each patch less its region, each region, and each pair of left and right regions.

    The lengths of those three scales come with it. Each has the same total variance in these people. A small lesion
    would otherwise be lost in the variation of whole regions, and a wide disease in the number of patches.
    """
    regions, pairs = (patches.region_means(bilateral=both) for both in (False, True))

    def parts(values: Tensor) -> list[Tensor]:
        means = [torch.einsum("rp,npc->nrc", pool, values).contiguous() for pool in (regions, pairs)]
        return [means[0][:, regions.argmax(0)].neg_().add_(values), *means]

    factors = torch.cat(
        [
            _scaling(each, held)[1].clamp(max=MOST_GAIN) * (len(patches) / each.shape[1]) ** 0.5
            for each in parts(standard)
        ]
    )
    return lambda values: torch.cat(parts(values), 1).mul_(factors), [len(patches), len(regions), len(pairs)]


def _scaling(values: Tensor, held: HeldEqual) -> tuple[Tensor, Tensor]:
    """The mean of the training people's ``values``, which are changed, and 1 / their spread at equal covariates."""
    centre, rows = values.mean(0), values.flatten(1)
    rows.addmm_(as_float32(held.basis[:, 1:]), as_float32(held.projector[1:]) @ rows, alpha=-1)
    return centre, standard_scaling(values, 0)[1]
