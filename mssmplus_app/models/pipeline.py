"""The whole chain from features to a logit: harmonise, correct for age, standardise, PLS, tokens, classifier.

Cross-validation, the sweep, vendor subsets, external tests and the scoring of a patient all use ``Pipeline``.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mssmplus_app.models.classifier import Classifier
from mssmplus_app.models.fold import Fold
from mssmplus_app.models.inputs import Preparation
from mssmplus_app.models.method import Method
from mssmplus_app.models.networks.svvit import SVViT
from mssmplus_app.models.patches import Patches
from mssmplus_app.models.ridge import fit_ridge
from mssmplus_app.models.training import Examples, train
from mssmplus_app.stats.blocks import Features
from mssmplus_app.stats.design import logistic_fit
from mssmplus_app.stats.pls import label_contrast
from mssmplus_app.stats.tensors import as_float32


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
class Pipeline(Preparation):
    """A fitted chain, for people whom it has not seen."""

    classifier: Classifier

    @classmethod
    def fit(
        cls,
        method: Method,
        fold: Fold,
        features: Features,
        people: pd.DataFrame,
        patches: Patches,
        device: torch.device | str = "cpu",
    ) -> tuple["Pipeline", Tensor, list[dict[str, float]]]:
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


def _fit_linear_path(classifier: Classifier, method: Method, fold: Fold, inputs: Tensor, labels: np.ndarray) -> Tensor:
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
    method: Method,
    fold: Fold,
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
