"""SV-ViT with attention inside each region, and then across the regions."""

import torch
from torch import Tensor, nn

from mssmplus_app.models.networks.svvit import Block, SVViT
from mssmplus_app.models.patches import Patches
from mssmplus_app.models.recipe import Recipe


class RegionalSVViT(SVViT):
    """Each region's summary attends to its own supervertices; the encoder then sees the summaries alone."""

    def __init__(self, patches: Patches, recipe: Recipe) -> None:
        super().__init__(patches, recipe)
        inside = nn.functional.one_hot(torch.tensor(patches.regions)).T.float()  # (n_regions, n_patches)
        self.mean = nn.Buffer(inside / inside.sum(1, keepdim=True), persistent=False)
        self.mask = nn.Buffer(inside.log(), persistent=False)
        self.summarize = Block(recipe)

    def forward(self, scores: Tensor) -> Tensor:
        return self.encoder(self.summarize(*self._regional_question(scores)), (self.mask + self.prior).logsumexp(1))

    def attention(self, scores: Tensor) -> Tensor:
        question = self._regional_question(scores)
        on_regions = self.encoder.attention(self.summarize(*question), (self.mask + self.prior).logsumexp(1))
        return (on_regions[:, None] @ self.summarize.attention(*question))[:, 0]

    def _regional_question(self, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tokens, drawn = self.tokens(scores), self.draw()
        return self.mean @ tokens, tokens[:, drawn], (self.mask + self.prior)[:, drawn]

    def draw(self) -> Tensor | slice:
        """With one of every region, which would otherwise have nothing to attend to."""
        if isinstance(drawn := super().draw(), slice):
            return drawn
        one_each = (self.mean * (1 + torch.rand_like(self.prior))).argmax(1)
        return torch.cat([drawn.to(one_each.device), one_each]).unique()
