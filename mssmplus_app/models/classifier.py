"""The last link of the chain: a linear path, a network, or their sum."""

import torch
from torch import Tensor, nn

from mssmplus_app.stats.streaming import spans
from mssmplus_app.stats.tensors import standard_scaling

PEOPLE_AT_ONCE = 16


class Classifier(nn.Module):
    """From inputs (batch, n, channels) to logits. It is float32 outside training, so every device agrees."""

    centre: Tensor
    scale: Tensor
    control: Tensor
    coefficients: Tensor
    intercept: Tensor

    def __init__(self, shape: tuple[int, ...], network: nn.Module | None) -> None:
        super().__init__()
        self.centre, self.scale = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.ones(shape))
        self.control = nn.Buffer(torch.zeros(shape))  # the mean control's inputs, from which attributions count
        self.coefficients, self.intercept = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.zeros(()))
        self.network = network

    def fit_scaling(self, inputs: Tensor, is_control: Tensor) -> None:
        self.centre, self.scale = standard_scaling(inputs, 0)
        self.control = torch.tensordot(is_control / is_control.sum(), inputs, 1)

    def set_linear_path(self, coefficients: Tensor, intercept: float) -> None:
        self.coefficients, self.intercept = coefficients.view_as(self.centre), torch.tensor(float(intercept))

    def standardize(self, inputs: Tensor) -> Tensor:
        return (inputs - self.centre) * self.scale

    def linear_path(self, inputs: Tensor) -> Tensor:
        return (self.standardize(inputs) * self.coefficients).sum((1, 2)) + self.intercept

    def forward(self, inputs: Tensor) -> Tensor:
        logits = self.linear_path(inputs)
        return logits if self.network is None else logits + self.network(self.standardize(inputs))

    @torch.no_grad()
    def logits(self, inputs: Tensor) -> Tensor:
        return torch.cat([self(batch).cpu() for batch in self._batches(inputs)])

    def attributions(self, inputs: Tensor) -> Tensor:
        """(n_people, n): each input's part in the step from the mean control's logit to the person's.

        These are integrated gradients by the midpoint rule: exact for the linear path, close for the network.
        """
        parts = []
        for batch in self._batches(inputs):
            midpoint = ((batch + self.control) / 2).requires_grad_()
            (gradient,) = torch.autograd.grad(self(midpoint).sum(), midpoint)
            parts.append((gradient * (batch - self.control)).sum(2).cpu())
        return torch.cat(parts)

    @torch.no_grad()
    def attention(self, inputs: Tensor) -> Tensor | None:
        """(n_people, n_patches), for the networks that attend to supervertices."""
        attend = getattr(self.network, "attention", None)
        return torch.cat([attend(self.standardize(batch)).cpu() for batch in self._batches(inputs)]) if attend else None

    def _batches(self, inputs: Tensor) -> list[Tensor]:
        self.eval()
        return [inputs[span].to(self.centre.device) for span in spans(len(inputs), PEOPLE_AT_ONCE)]
