"""A training step at 2,560 tokens, beside a plain implementation of the published network."""

import argparse
from dataclasses import replace
from pathlib import Path

import torch
from timing import comparison, seconds
from torch import Tensor, nn

from mssmplus_app.features import FeatureSet
from mssmplus_app.io.template import load_template
from mssmplus_app.models.chain import ModelSpec
from mssmplus_app.models.patches import Patches
from mssmplus_app.models.training import Examples, make_optimizer, step
from mssmplus_app.recipes import PUBLISHED, Recipe

BATCH = 16


class PlainBlock(nn.Module):
    """Float32, with the attention matrix written out and dropout on it."""

    def __init__(self, width: int, heads: int, mlp: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.norm, self.dropout = heads, nn.LayerNorm(width), nn.Dropout(dropout)
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, mlp), nn.GELU(), self.dropout, nn.Linear(mlp, width)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.project(self.norm(tokens)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attention = self.dropout((query @ key.mT * query.shape[-1] ** -0.5).softmax(-1))
        tokens = tokens + self.dropout(self.merge((attention @ value).transpose(1, 2).flatten(2)))
        return tokens + self.dropout(self.mlp(tokens))


class PlainViT(nn.Module):
    def __init__(self, n_tokens: int, patch_size: int) -> None:
        super().__init__()
        width, size = PUBLISHED.width, (PUBLISHED.width, PUBLISHED.heads, PUBLISHED.mlp, PUBLISHED.dropout)
        self.embed, self.head = nn.Linear(patch_size, width), nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 1))
        self.position, self.class_token = (
            nn.Parameter(torch.randn(n_tokens + 1, width)),
            nn.Parameter(torch.randn(1, 1, width)),
        )
        self.blocks = nn.Sequential(*(PlainBlock(*size) for _ in range(PUBLISHED.depth)))

    def forward(self, patches: Tensor) -> Tensor:
        tokens = torch.cat([self.class_token.expand(len(patches), -1, -1), self.embed(patches)], 1) + self.position
        return self.head(self.blocks(tokens)[:, 0])[:, 0]


def plain_step(patches: Patches, device: torch.device) -> tuple[float, float]:
    """Without a GPU one scan at a time fits best; two are timed, and the time is scaled to the batch."""
    network, size = PlainViT(*patches.members.shape).to(device), BATCH if device.type == "cuda" else 1
    optimizer, inputs = (
        torch.optim.AdamW(network.parameters()),
        torch.randn(size, *patches.members.shape, device=device),
    )

    def work() -> None:
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(network(inputs), torch.ones(size, device=device)).backward()
        optimizer.step()

    time_s, memory = measured(work, device)
    return time_s * BATCH / size, memory


def our_step(model: str, recipe: Recipe, patches: Patches, device: torch.device) -> tuple[float, float]:
    method = ModelSpec(model, FeatureSet.parse("mssmplus"), recipe)
    shape = (len(patches.labels), 1) if method.by_vertex else (len(patches), 1 + len(method.feature_set.maps))
    classifier, rows = method.classifier(shape, patches), torch.arange(BATCH)
    tokens, network = classifier.tokens(torch.randn(BATCH, *shape)), classifier.to(device).network
    examples = Examples(
        tokens, rows, rows % 2.0, torch.ones(BATCH), torch.zeros(BATCH), recipe.tokens_read(len(patches))
    )
    optimizer = make_optimizer(network, recipe)
    return measured(lambda: step(network, optimizer, examples, rows), device)


def measured(work, device: torch.device) -> tuple[float, float]:
    """Seconds, and the GPU's peak memory in GB."""
    if device.type != "cuda":
        return seconds(work, 2, warm_up=True), float("nan")
    torch.cuda.reset_peak_memory_stats()
    return seconds(
        lambda: (work(), torch.cuda.synchronize()), 10, warm_up=True
    ), torch.cuda.max_memory_allocated() / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fsaverage", type=Path, help="FreeSurfer's fsaverage folder")
    patches = Patches.make(load_template("fsaverage", parser.parse_args().fsaverage))
    ours = {
        "`sv-vit`": ("sv-vit", Recipe()),
        "`sv-vit`, `tokens_per_step = 0`": ("sv-vit", replace(Recipe(), tokens_per_step=0)),
        "`sv-vit`, published recipe": ("sv-vit", PUBLISHED),
        "`sv-vit-regional`": ("sv-vit-regional", Recipe()),
    }
    for device in map(torch.device, ["cpu", *["cuda"] * torch.cuda.is_available()]):
        plain, steps = (
            plain_step(patches, device),
            {name: our_step(*how, patches, device) for name, how in ours.items()},
        )
        print(
            comparison(
                [
                    (f"A step of {BATCH} scans, {name} ({device})", "the plain network", plain[0], own[0])
                    for name, own in steps.items()
                ]
            )
        )
        if device.type == "cuda":
            print(
                f"\nPeak GB: plain {plain[1]:.1f}, " + ", ".join(f"{name} {own[1]:.2f}" for name, own in steps.items())
            )


if __name__ == "__main__":
    main()
