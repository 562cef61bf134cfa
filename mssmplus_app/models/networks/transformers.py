"""SV-ViT: a vision transformer whose tokens are supervertices."""

import torch
from torch import Tensor, nn

from mssmplus_app.models.patches import Patches
from mssmplus_app.recipes import Recipe

GAIN_RATE = 30  # gains must move much further than other weights in the same few steps
SHARPNESS = 4
COMMON_SHARE = 0.8  # of a person's mean, taken out of their tokens: whole it would drown what differs between places


class Block(nn.Module):
    """A pre-norm transformer block. Attention is fused, so it has no dropout and no matrix is kept."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        width, self.heads = recipe.width, recipe.heads
        self.norm, self.query, self.key_value = (
            nn.LayerNorm(width),
            nn.Linear(width, width),
            nn.Linear(width, 2 * width),
        )
        self.merge = nn.Sequential(nn.Linear(width, width), nn.Dropout(recipe.dropout))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, recipe.mlp),
            nn.GELU(),
            nn.Linear(recipe.mlp, width),
            nn.Dropout(recipe.dropout),
        )

    def forward(self, tokens: Tensor, context: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """``tokens`` (batch, n, width) attend to ``context``, which is themselves unless it is given."""
        query, key, value = self._project(tokens, context)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, mask)
        tokens = tokens + self.merge(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)

    def attention(self, tokens: Tensor, context: Tensor, mask: Tensor | None = None) -> Tensor:
        """(batch, n_tokens, n_context), as a mean over the heads."""
        query, key, _ = self._project(tokens, context)
        return (query @ key.mT / query.shape[-1] ** 0.5 + (0 if mask is None else mask)).softmax(-1).mean(1)

    def _project(self, tokens: Tensor, context: Tensor | None) -> list[Tensor]:
        normed = self.norm(tokens)
        projected = self.query(normed), *self.key_value(normed if context is None else self.norm(context)).chunk(2, -1)
        return [each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in projected]


class Encoder(nn.Module):
    """Tokens (batch, n, width) to logits, through a class token."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.class_token = nn.Parameter(recipe.position_scale * torch.randn(1, 1, recipe.width))
        self.blocks = nn.Sequential(*(Block(recipe) for _ in range(recipe.depth - 1)))
        self.last, self.head = Block(recipe), nn.Sequential(nn.LayerNorm(recipe.width), nn.Linear(recipe.width, 1))

    def forward(self, tokens: Tensor, prior: Tensor, context: Tensor | None = None) -> Tensor:
        """``prior`` (n,) is added to the class token's attention scores in the last block.

        Before that block the tokens attend to ``context``, or to each other if there is none.
        """
        return self.head(self.last(*self._last_question(tokens, prior, context)))[:, 0, 0]

    def attention(self, tokens: Tensor, prior: Tensor, context: Tensor | None = None) -> Tensor:
        """(batch, n): where the class token looks in the last block."""
        return self.last.attention(*self._last_question(tokens, prior, context))[:, 0, 1:]

    def _last_question(self, tokens: Tensor, prior: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Only the class token is read afterwards, so in the last block only it needs a query."""
        tokens = torch.cat([self.class_token.expand(len(tokens), -1, -1), tokens], dim=1)
        for block in self.blocks:
            tokens = block(tokens, context)
        return tokens[:, :1], tokens, nn.functional.pad(prior, (1, 0))[None]


class SVViT(nn.Module):
    """From scores (batch, n_patches, channels) or (batch, n_cortex, 1), as ``recipe.tokens`` says, to logits."""

    def __init__(self, patches: Patches, recipe: Recipe, channels: int = 1) -> None:
        super().__init__()
        by_vertex = recipe.tokens == "vertices"
        self.members = nn.Buffer(torch.tensor(patches.members), persistent=False) if by_vertex else None
        self.embed = nn.Linear(patches.members.shape[1] if by_vertex else channels, recipe.width)
        self.gain = nn.Parameter(torch.zeros(len(patches), recipe.width)) if recipe.gain else None
        self.position = nn.Parameter(recipe.position_scale * torch.randn(len(patches), recipe.width))
        self.encoder, self.prior = Encoder(recipe), nn.Buffer(torch.zeros(len(patches)))
        self.tokens_per_step = recipe.tokens_read(len(patches))
        self.regions = Regions(patches, recipe) if recipe.context == "regions" else None
        if self.regions is not None:
            # Attention that starts out even has next to no gradient, and a short training may never get going.
            for block in self.encoder.blocks.children():
                block.get_parameter("query.weight").data *= SHARPNESS
            self.encoder.head.get_parameter("1.weight").data /= SHARPNESS

    def forward(self, scores: Tensor) -> Tensor:
        drawn, scores = self.draw(), self.by_patch(scores)
        return self.encoder(self.tokens(scores, drawn), self.prior[drawn], self.summaries(scores))

    def attention(self, scores: Tensor) -> Tensor:
        """(batch, n_patches)"""
        scores = self.by_patch(scores)
        return self.encoder.attention(self.tokens(scores), self.prior, self.summaries(scores))

    def draw(self) -> Tensor | slice:
        """The tokens of this step. Attention is a weighted mean, which a sample estimates at a fraction of the cost."""
        if not self.training or self.tokens_per_step == len(self.prior):
            return slice(None)
        return torch.randperm(len(self.prior))[: self.tokens_per_step].to(self.prior.device)

    def by_patch(self, scores: Tensor) -> Tensor:
        if self.regions is not None:
            scores = scores - COMMON_SHARE * scores.mean(1, keepdim=True)
        if self.members is None:
            return scores
        return nn.functional.pad(scores[..., 0], (0, 1))[:, self.members]  # the padding, -1, reads the added 0

    def tokens(self, scores: Tensor, drawn: Tensor | slice = slice(None)) -> Tensor:
        embedded, position = self.embed(scores[:, drawn]), self.position[drawn]
        if self.regions is not None:
            position = position + self.regions.position[self.regions.of_patch[drawn]]
        return (embedded if self.gain is None else embedded * (1 + GAIN_RATE * self.gain[drawn])) + position

    def summaries(self, scores: Tensor) -> Tensor | None:
        """A token for each region, from all of its supervertices, whichever of them were drawn."""
        if self.regions is None:
            return None
        return self.embed(torch.einsum("rp,bpc->brc", self.regions.mean, scores)) + self.regions.position


class Regions(nn.Module):
    """Which region each supervertex is in, and the position embedding that a region's supervertices share.

    Each hemisphere starts with a large embedding of its own, so that the two sides can be compared from the first step.
    """

    def __init__(self, patches: Patches, recipe: Recipe) -> None:
        super().__init__()
        self.mean = nn.Buffer(patches.region_means(), persistent=False)
        self.of_patch = nn.Buffer(self.mean.argmax(0), persistent=False)
        is_right = (self.mean.argmax(1) >= len(patches) // 2).long()
        own = recipe.position_scale * torch.randn(len(self.mean), recipe.width)
        self.position = nn.Parameter(own + torch.randn(2, recipe.width)[is_right])


class RegionalSVViT(SVViT):
    """Each region's summary attends to its own supervertices; the encoder then sees the summaries alone."""

    def __init__(self, patches: Patches, recipe: Recipe, channels: int = 1) -> None:
        super().__init__(patches, recipe, channels)
        self.mean = nn.Buffer(patches.region_means(), persistent=False)
        self.mask = nn.Buffer((self.mean > 0).log(), persistent=False)
        self.summarize = Block(recipe)

    def forward(self, scores: Tensor) -> Tensor:
        return self.encoder(self.summarize(*self._regional_question(scores)), (self.mask + self.prior).logsumexp(1))

    def attention(self, scores: Tensor) -> Tensor:
        question = self._regional_question(scores)
        on_regions = self.encoder.attention(self.summarize(*question), (self.mask + self.prior).logsumexp(1))
        return (on_regions[:, None] @ self.summarize.attention(*question))[:, 0]

    def _regional_question(self, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        drawn, scores = self.draw(), self.by_patch(scores)
        mask = (self.mask + self.prior)[:, drawn]
        if (summaries := self.summaries(scores)) is not None:
            return summaries, self.tokens(scores, drawn), mask
        tokens = self.tokens(scores)
        return self.mean @ tokens, tokens[:, drawn], mask

    def draw(self) -> Tensor | slice:
        """With one of every region, which would otherwise have nothing to attend to."""
        if isinstance(drawn := super().draw(), slice):
            return drawn
        one_each = (self.mean * (1 + torch.rand_like(self.prior))).argmax(1)
        return torch.cat([drawn, one_each]).unique()
