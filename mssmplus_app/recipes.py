"""The values of ``--models``, their recipes, and the ``--config`` file that changes them.

This module loads no torch, so that ``--help`` can read it.
"""

import tomllib
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from mssmplus_app.messages import Exit, InputError


@dataclass(frozen=True)
class Recipe:
    """The defaults are SV-ViT's; ``docs/models.md`` explains each departure from the paper."""

    share_weights: bool = True  # one set of PLS weights for each supervertex, not for each vertex
    pool_weights: bool = True  # pull them towards those of the places where the groups differ most
    balance_families: bool = True  # each family enters PLS and the linear path with the same total variance
    channels: Literal["families", "pls"] = "families"  # a token holds each family's mean beside the PLS score, or not
    limit: float = 5.0  # in standard deviations: an input further from the rest of its scan is a fault; 0 for no limit

    tokens: Literal["means", "vertices"] = "means"
    context: Literal["regions", "all"] = "regions"  # tokens attend to the regions' means, or to every token
    linear_path: bool = True  # a ridge model of the inputs, to which the network adds
    attention_prior: bool = True  # attention starts from where the training groups differ
    gain: bool = False  # a learned factor for each token
    position_scale: float = 0.02
    width: int = 24
    depth: int = 2
    heads: int = 3
    mlp: int = 48
    dropout: float = 0.0

    learning_rate: float = 3e-3
    weight_decay: float = 0.01
    batch_size: int = 20
    tokens_per_step: int = 32  # a training step reads so many, drawn at random; 0 for all
    epochs: int = 15
    patience: int = 5
    min_validation: int = 50  # with fewer validation people their loss is noise, and the last epoch is kept

    def tokens_read(self, n_patches: int) -> int:
        """In one training step."""
        return min(self.tokens_per_step or n_patches, n_patches)


# A network that reads PLS scores alone, and in which every token attends to all the others.
PLAIN = Recipe(
    channels="pls",
    context="all",
    width=48,
    mlp=192,
    dropout=0.1,
    learning_rate=1e-3,
    batch_size=16,
    tokens_per_step=512,
    epochs=30,
    patience=10,
)


def with_published_pls(recipe: Recipe) -> Recipe:
    return replace(recipe, share_weights=False, pool_weights=False, balance_families=False, limit=0.0)


# The paper's network and training, with no additions.
PUBLISHED = replace(
    with_published_pls(PLAIN),
    tokens="vertices",
    linear_path=False,
    attention_prior=False,
    position_scale=1.0,
    depth=6,
    heads=6,
    dropout=0.25,
    learning_rate=5e-5,
    tokens_per_step=0,
    epochs=400,
    patience=40,
    min_validation=1,
)


@dataclass(frozen=True)
class Model:
    """A linear model or, with a ``network``, what ``models/networks/MODULE.py`` builds as ``NAME(patches, recipe)``."""

    title: str
    network: str | None = None  # MODULE:NAME
    recipe: Recipe = field(default_factory=Recipe)
    published: Recipe | None = None  # by default its own recipe, with the paper's PLS
    reads: Literal["scans", "covariates", "baseline"] = "scans"  # the baseline includes the covariates
    is_transformer: bool = False  # so depth, heads and mlp apply

    @property
    def reads_supervertices(self) -> bool:
        return self.network is not None and self.recipe.tokens == "means"


# The rivals read every vertex and have no linear path. SiT keeps the gain, without which few people teach it little.
RIVAL = replace(PLAIN, tokens="vertices", linear_path=False, attention_prior=False, tokens_per_step=0, min_validation=1)
SIT = replace(RIVAL, gain=True, mlp=48, learning_rate=3e-3, weight_decay=2.0, epochs=20)
CONVOLUTIONAL = replace(RIVAL, width=16, dropout=0.5)

MODELS = {
    "sv-vit": Model("SV-ViT", "transformers:SVViT", published=PUBLISHED, is_transformer=True),
    "sv-vit-regional": Model(
        "Regional SV-ViT",
        "transformers:RegionalSVViT",
        Recipe(epochs=25),
        with_published_pls(PLAIN),
        is_transformer=True,
    ),
    "sit": Model("SiT", "rivals:SiT", SIT, is_transformer=True),
    "spiralnet": Model("SpiralNet++", "rivals:spiralnet", replace(CONVOLUTIONAL, learning_rate=5e-4)),
    "splinecnn": Model("SplineCNN", "rivals:splinecnn", CONVOLUTIONAL),
    "hgnn": Model("HGNN+", "rivals:hgnn", replace(CONVOLUTIONAL, learning_rate=3e-3)),
    "linear": Model("Linear model"),
    "covariates": Model("Covariates alone", reads="covariates"),
    "baseline": Model("Baseline", reads="baseline"),
}
NETWORKS = {name: model for name, model in MODELS.items() if model.network}
WITH_BASELINE = "+baseline"  # after the name of a model that reads scans


def model_title(name: str) -> str:
    return MODELS[name.removesuffix(WITH_BASELINE)].title + " with the baseline" * name.endswith(WITH_BASELINE)


def reads_scans(name: str) -> bool:
    return MODELS[name.removesuffix(WITH_BASELINE)].reads == "scans"


NETWORK_KEYS = {"recipe": "default", **{each.name: each.default for each in fields(Recipe)}}
SECTIONS: dict[str, dict[str, Any]] = {"maps": {"balance_families": True}} | dict.fromkeys(
    ("networks", *NETWORKS), NETWORK_KEYS
)
CHOICES = {
    "recipe": ("default", "published"),
    "channels": ("families", "pls"),
    "tokens": ("means", "vertices"),
    "context": ("regions", "all"),
}
LIMITS = {"width": 1024, "depth": 48, "heads": 64, "mlp": 8192, "batch_size": 4096, "dropout": 0.95}


@dataclass(frozen=True)
class Config:
    sections: dict[str, dict[str, Any]] = field(default_factory=dict)
    published: bool = False

    def __post_init__(self) -> None:
        for section, values in self.sections.items():
            _check_section(section, values)
        for name, model in NETWORKS.items():
            if model.is_transformer and (recipe := self.recipe(name)).width % recipe.heads:
                raise ValueError(f"the width of {name}, {recipe.width}, is no multiple of its {recipe.heads} heads")

    @classmethod
    def read(cls, path: Path | None, *, published: bool = False) -> "Config":
        try:
            return cls(tomllib.loads(path.read_text("utf-8-sig")) if path else {}, published)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{path}: {error}. Correct the file; docs/models.md lists the keys.", Exit.USAGE
            ) from error

    @property
    def balances_maps(self) -> bool:
        """Whether each family has the same total variance in the maps' PLS."""
        return not self.published and (SECTIONS["maps"] | self.sections.get("maps", {}))["balance_families"]

    def recipe(self, name: str) -> Recipe:
        name = name.removesuffix(WITH_BASELINE)
        model, recipe = MODELS[name], MODELS[name].recipe
        changes = self.sections.get("networks", {}) | self.sections.get(name, {}) if model.network else {}
        if changes.pop("recipe", "published" if self.published else "default") == "published":
            recipe = model.published or with_published_pls(recipe)
        if model.network and not model.reads_supervertices:  # the rivals always read every vertex
            changes |= {"tokens": "vertices", "tokens_per_step": 0, "context": "all"}
        return replace(recipe, **changes)


def _check_section(section: str, values: Any) -> None:
    if section not in SECTIONS or not isinstance(values, dict):
        raise ValueError(f"{section} is none of the sections {', '.join(f'[{name}]' for name in SECTIONS)}")
    for key, value in values.items():
        if key not in SECTIONS[section]:
            raise ValueError(f"[{section}] has no key {key}, only {', '.join(SECTIONS[section])}")
        kind, high = type(SECTIONS[section][key]), LIMITS.get(key, 10_000)
        if key in CHOICES:
            valid, expected = value in CHOICES[key], " or ".join(f'"{choice}"' for choice in CHOICES[key])
        elif kind is bool:
            valid, expected = type(value) is bool, "true or false"
        else:
            low = int(kind is int and key != "tokens_per_step")
            valid, expected = type(value) in (int, kind) and low <= value <= high, f"a number from {low} to {high}"
        if not valid:
            raise ValueError(f"[{section}] {key} = {value!r} should be {expected}")
