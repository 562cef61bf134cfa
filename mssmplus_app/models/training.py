"""The one training loop."""

import copy
import logging
import math
import time
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mssmplus_app.messages import InputError
from mssmplus_app.models.outcomes import CLASSES, Outcome
from mssmplus_app.recipes import Recipe
from mssmplus_app.stats.streaming import spans

log = logging.getLogger(__name__)
REPORT_INTERVAL_S = 120
NOTABLE_LOSS = 0.1  # for each person; a coin has 0.69
MANY_TOKENS = 1024  # in a step; with fewer, a processor is quicker in float32


@dataclass(frozen=True)
class Examples:
    """``rows`` of ``tokens``, with their labels, loss weights, and the scores that the network adds to."""

    tokens: Tensor
    rows: Tensor
    labels: Tensor
    weights: Tensor
    offsets: Tensor
    n_tokens: int
    outcome: Outcome = CLASSES

    def outputs(self, network: nn.Module, batch: Tensor | slice) -> Tensor:
        device = next(network.parameters()).device
        tokens = self.tokens[self.rows[batch]].to(device)
        if not has_fast_bfloat16(device, self.n_tokens):
            return network(tokens)
        with torch.autocast(device.type, torch.bfloat16):
            return network(tokens).float()

    def loss(self, outputs: Tensor, batch: Tensor | slice = slice(None)) -> Tensor:
        """The weighted sum over the batch."""
        labels, weights, offsets = (
            each[batch].to(outputs.device) for each in (self.labels, self.weights, self.offsets)
        )
        return self.outcome.loss(outputs + offsets, labels, weights)

    @torch.no_grad()
    def all_outputs(self, network: nn.Module, batch_size: int) -> Tensor:
        batches = spans(len(self.rows), batch_size)
        return torch.cat([torch.empty(0), *(self.outputs(network, batch).cpu() for batch in batches)])


def has_fast_bfloat16(device: torch.device, n_tokens: int) -> bool:
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and n_tokens >= MANY_TOKENS and torch.cpu._is_avx512_bf16_supported()


def make_optimizer(network: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    return torch.optim.AdamW(network.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True)


def step(network: nn.Module, optimizer: torch.optim.Optimizer, examples: Examples, batch: Tensor) -> Tensor:
    loss = examples.loss(examples.outputs(network, batch), batch)
    optimizer.zero_grad()
    (loss / len(batch)).backward()
    optimizer.step()
    return loss.detach()


def train(network: nn.Module, training: Examples, validation: Examples, recipe: Recipe) -> list[dict[str, float]]:
    """AdamW on a cosine schedule. Keeps the best epoch by validation loss, and returns each epoch's losses."""
    n, optimizer = len(training.rows), make_optimizer(network, recipe)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, recipe.epochs * math.ceil(n / recipe.batch_size))
    history: list[dict[str, float]] = []
    best_loss, best_epoch, best_state = math.inf, 0, None
    started = reported = time.monotonic()
    for epoch in range(1, recipe.epochs + 1):
        losses = []
        network.train()
        for batch in torch.randperm(n).tensor_split(math.ceil(n / recipe.batch_size)):
            losses.append(step(network, optimizer, training, batch))
            schedule.step()
        train_loss = _finite(float(torch.stack(losses).sum()) / n, epoch, recipe)
        network.train(not recipe.dropout)  # without dropout that mode only draws tokens, which is enough for a watch
        loss = float(validation.loss(validation.all_outputs(network, recipe.batch_size)) / len(validation.rows))
        history.append({"epoch": epoch, "train_loss": train_loss, "validation_loss": loss})
        if len(validation.rows) >= recipe.min_validation:
            if _finite(loss, epoch, recipe) < best_loss:
                best_loss, best_epoch, best_state = loss, epoch, copy.deepcopy(network.state_dict())
            if epoch - best_epoch >= recipe.patience:
                break
        if (now := time.monotonic()) - reported > REPORT_INTERVAL_S:
            reported, minutes_left = now, (now - started) / epoch * (recipe.epochs - epoch) / 60
            log.warning("Epoch %d, validation loss %.3f; at most %.0f min left in this fit.", epoch, loss, minutes_left)
    if best_state:
        network.load_state_dict(best_state)
    return history


def _finite(loss: float, epoch: int, recipe: Recipe) -> float:
    if not math.isfinite(loss):
        raise InputError(
            f"Training failed: the loss is {loss} in epoch {epoch}. Set a learning_rate below "
            f"{recipe.learning_rate:g} in the --config file, or leave this network out of --models."
        )
    return loss


WEIGHTS = torch.linspace(0, 1.5, 61)
# Most networks add little to the linear path, and a few add a lot.
LOG_PRIOR = (torch.exp(-WEIGHTS / 0.1) + 0.003).log()


def earned_weight(outputs: Tensor, validation: Examples) -> float:
    """How much of a network's ``outputs`` to add to the linear path: the posterior mean, from the validation people."""
    losses = torch.stack([validation.loss(weight * outputs) for weight in WEIGHTS])
    return float((LOG_PRIOR - losses).softmax(0) @ WEIGHTS)


def is_far_worse(outputs: Tensor, others: Tensor, validation: Examples) -> bool:
    """Whether the validation people's loss with ``outputs`` exceeds that with ``others`` by two standard errors."""
    people = spans(len(outputs), 1)
    gaps = torch.stack([validation.loss(outputs[one], one) - validation.loss(others[one], one) for one in people])
    return bool(gaps.mean() > max(2 * gaps.std() / len(gaps) ** 0.5, NOTABLE_LOSS)) if len(gaps) > 1 else False
