"""The one training loop."""

import copy
import logging
import math
import time
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mssmplus_app.models.classifier import Classifier
from mssmplus_app.models.recipes import Recipe
from mssmplus_app.stats.streaming import spans

log = logging.getLogger(__name__)
REPORT_INTERVAL_S = 120
MANY_TOKENS = 1024  # in a step; with fewer, a processor is quicker in float32


@dataclass(frozen=True)
class Examples:
    """``rows`` of ``inputs``, with their labels, loss weights, and the logits that the network adds to."""

    inputs: Tensor
    rows: Tensor
    labels: Tensor
    weights: Tensor
    offsets: Tensor
    n_tokens: int

    def loss(self, classifier: Classifier, batch: Tensor | slice) -> Tensor:
        """The weighted sum of cross-entropies."""
        assert classifier.network is not None
        device = classifier.centre.device
        inputs = classifier.standardize(self.inputs[self.rows[batch]].to(device))
        with torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bfloat16(device, self.n_tokens)):
            logits = classifier.network(inputs)
        labels, weights, offsets = (each[batch].to(device) for each in (self.labels, self.weights, self.offsets))
        return nn.functional.binary_cross_entropy_with_logits(
            logits.float() + offsets, labels, weights, reduction="sum"
        )


def has_fast_bfloat16(device: torch.device, n_tokens: int) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return n_tokens >= MANY_TOKENS and torch.cpu._is_avx512_bf16_supported()


def make_optimizer(classifier: Classifier, recipe: Recipe) -> torch.optim.Optimizer:
    return torch.optim.AdamW(
        classifier.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True
    )


def step(classifier: Classifier, optimizer: torch.optim.Optimizer, examples: Examples, batch: Tensor) -> Tensor:
    loss = examples.loss(classifier.train(), batch)
    optimizer.zero_grad()
    (loss / len(batch)).backward()
    optimizer.step()
    return loss.detach()


def train(classifier: Classifier, training: Examples, validation: Examples, recipe: Recipe) -> list[dict[str, float]]:
    """AdamW on a cosine schedule. Keeps the best epoch by validation loss, and returns each epoch's losses."""
    n, optimizer = len(training.rows), make_optimizer(classifier, recipe)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, recipe.epochs * math.ceil(n / recipe.batch_size))
    history: list[dict[str, float]] = []
    best_loss, best_epoch, best_state = math.inf, 0, copy.deepcopy(classifier.state_dict())
    started = reported = time.monotonic()
    for epoch in range(1, recipe.epochs + 1):
        losses = []
        for batch in torch.randperm(n).tensor_split(math.ceil(n / recipe.batch_size)):
            losses.append(step(classifier, optimizer, training, batch))
            schedule.step()
        loss = _mean_loss(classifier, validation, recipe.batch_size)
        history.append({"epoch": epoch, "train_loss": float(torch.stack(losses).sum()) / n, "validation_loss": loss})
        if loss < best_loss or len(validation.rows) < recipe.min_validation:
            best_loss, best_epoch, best_state = loss, epoch, copy.deepcopy(classifier.state_dict())
        if epoch - best_epoch >= recipe.patience:
            break
        if (now := time.monotonic()) - reported > REPORT_INTERVAL_S:
            reported, minutes_left = now, (now - started) / epoch * (recipe.epochs - epoch) / 60
            log.warning("Epoch %d, validation loss %.3f; at most %.0f min left in this fit.", epoch, loss, minutes_left)
    classifier.load_state_dict(best_state)
    return history


@torch.no_grad()
def _mean_loss(classifier: Classifier, examples: Examples, batch_size: int) -> float:
    batches = spans(len(examples.rows), batch_size)
    return sum(float(examples.loss(classifier.eval(), batch)) for batch in batches) / len(examples.rows)
