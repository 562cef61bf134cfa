"""The last link of the chain: a linear path, a network, or their sum."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from mssmplus_app.stats.streaming import spans
from mssmplus_app.surface.quality import MAD_TO_SD

PEOPLE_AT_ONCE = 16


class Classifier(nn.Module):
    """From inputs (batch, n, channels) to scores. It is float32 outside training, so every device agrees.

    ``mixing`` (channels, the network's channels) makes the network's tokens; without it they are the inputs.
    """

    centre: Tensor
    scale: Tensor
    control: Tensor
    coefficients: Tensor
    intercept: Tensor
    network_weight: Tensor

    def __init__(
        self, shape: tuple[int, ...], network: nn.Module | None, mixing: Tensor | None = None, limit: float = 0
    ) -> None:
        super().__init__()
        self.centre, self.scale = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.ones(shape))
        self.control = nn.Buffer(torch.zeros(shape))  # the typical person's inputs, from which attributions count
        self.coefficients, self.intercept = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.zeros(()))
        self.network, self.network_weight, self.limit = network, nn.Buffer(torch.ones(())), limit
        self.mixing = None if mixing is None else nn.Buffer(mixing, persistent=False)

    def standardize(self, inputs: Tensor) -> Tensor:
        return without_faults((inputs - self.centre) * self.scale, self.limit)

    def tokens(self, standard: Tensor) -> Tensor:
        return standard if self.mixing is None else standard @ self.mixing

    def linear_path(self, standard: Tensor) -> Tensor:
        return (standard * self.coefficients).sum((1, 2)) + self.intercept

    def forward(self, standard: Tensor) -> Tensor:
        scores = self.linear_path(standard)
        return scores if self.network is None else scores + self.network_weight * self.network(self.tokens(standard))

    @torch.no_grad()
    def logits(self, inputs: Tensor) -> Tensor:
        return torch.cat([self(batch).cpu() for batch in self._batches(inputs)])

    def attributions(self, inputs: Tensor) -> Tensor:
        """(n_people, n): each input's part in the step from the typical person's score to this person's.

        These are integrated gradients by the midpoint rule: exact for the linear path, close for the network.
        """
        parts, control = [], self.standardize(self.control[None])
        for batch in self._batches(inputs):
            midpoint = ((batch + control) / 2).requires_grad_()
            (gradient,) = torch.autograd.grad(self(midpoint).sum(), midpoint)
            parts.append((gradient * (batch - control)).sum(2).cpu())
        return torch.cat(parts)

    @torch.no_grad()
    def attention(self, inputs: Tensor) -> Tensor | None:
        """(n_people, n_patches), for the networks that attend to supervertices."""
        attend = getattr(self.network, "attention", None)
        return torch.cat([attend(self.tokens(batch)).cpu() for batch in self._batches(inputs)]) if attend else None

    def _batches(self, inputs: Tensor) -> Iterator[Tensor]:
        self.eval()
        return (self.standardize(inputs[span].to(self.centre.device)) for span in spans(len(inputs), PEOPLE_AT_ONCE))


def without_faults(standard: Tensor, limit: float) -> Tensor:
    """Let an input fade into the scan's median as it goes from ``limit`` to twice that many standard deviations.

    It must be that far both from the training mean and from the rest of its own scan, so a scanner that shifts or
    stretches a whole map changes nothing.
    """
    if not limit or not (suspect := (standard.abs() > limit).any(1)).any():
        return standard
    maps, mended = standard.mT[suspect], standard.clone()  # medians are slow, and few maps need them
    median = maps.median(1, keepdim=True).values
    distance = (maps - median).abs()
    spread = (MAD_TO_SD * distance.median(1, keepdim=True).values).clamp(min=1)
    excess = torch.minimum(distance, maps.abs()) / (limit * spread)
    mended.mT[suspect] = torch.where(excess > 1, median + (maps - median) * (2 / excess - 1).clamp(min=0), maps)
    return mended
