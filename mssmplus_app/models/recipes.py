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
    """The defaults are SV-ViT's; ``docs/models.md`` gives what each departure from the paper gains."""

    share_weights: bool = True  # one set of PLS weights for each supervertex, not for each vertex
    pool_weights: bool = True  # pull them towards those of the places where the groups differ most
    balance_families: bool = True  # each family enters PLS with the same total variance

    tokens: Literal["means", "vertices"] = "means"
    linear_path: bool = True  # a ridge model of the inputs, to which the network adds
    attention_prior: bool = True  # attention starts from where the training groups differ
    gain: bool = False  # a learned factor for each token
    position_scale: float = 0.02
    width: int = 48
    depth: int = 2
    heads: int = 3
    mlp: int = 192
    dropout: float = 0.1

    learning_rate: float = 1e-3
    weight_decay: float = 0.01
    batch_size: int = 16
    tokens_per_step: int = 512  # a training step reads so many, drawn at random; 0 for all
    epochs: int = 30
    patience: int = 10
    min_validation: int = 50  # with fewer validation people their loss is noise, and the last epoch is kept

    def tokens_read(self, n_patches: int) -> int:
        """In one training step."""
        return min(self.tokens_per_step or n_patches, n_patches)


# The paper's network and training, with no additions.
PUBLISHED = Recipe(
    share_weights=False,
    pool_weights=False,
    balance_families=False,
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
    """A baseline or, with a ``network``, what ``models/networks/MODULE.py`` builds as ``NAME(patches, recipe)``."""

    title: str
    network: str | None = None  # MODULE:NAME
    recipe: Recipe = field(default_factory=Recipe)
    published: Recipe | None = None  # where the paper gives one
    is_transformer: bool = False  # so depth, heads and mlp apply
    step_s: float = 1.0  # of 16 scans on fsaverage and one core, with their share of testing; for what --dry-run tells

    @property
    def reads_supervertices(self) -> bool:
        return self.network is not None and self.recipe.tokens == "means"


# The rivals read every vertex and have no linear path. SiT keeps the gain, without which few people teach it little.
RIVAL = Recipe(tokens="vertices", linear_path=False, attention_prior=False, tokens_per_step=0, min_validation=1)
SIT = replace(RIVAL, gain=True, mlp=48, learning_rate=3e-3, weight_decay=2.0, epochs=20)
CONVOLUTIONAL = replace(RIVAL, width=16, dropout=0.5)

MODELS = {
    "sv-vit": Model("SV-ViT", "transformers:SVViT", published=PUBLISHED, is_transformer=True, step_s=0.12),
    "sv-vit-regional": Model("Regional SV-ViT", "transformers:RegionalSVViT", is_transformer=True, step_s=0.035),
    "sit": Model("SiT", "rivals:SiT", SIT, is_transformer=True, step_s=0.15),
    "spiralnet": Model("SpiralNet++", "rivals:spiralnet", replace(CONVOLUTIONAL, learning_rate=5e-4), step_s=1.7),
    "splinecnn": Model("SplineCNN", "rivals:splinecnn", CONVOLUTIONAL, step_s=1.4),
    "hgnn": Model("HGNN+", "rivals:hgnn", replace(CONVOLUTIONAL, learning_rate=3e-3), step_s=0.3),
    "linear": Model("Linear model"),
    "covariates": Model("Covariates alone"),
}
NETWORKS = {name: model for name, model in MODELS.items() if model.network}


NETWORK_KEYS = {"recipe": "default", **{each.name: each.default for each in fields(Recipe)}}
SECTIONS: dict[str, dict[str, Any]] = {"maps": {"balance_families": False}} | dict.fromkeys(
    ("networks", *NETWORKS), NETWORK_KEYS
)
CHOICES = {"recipe": ("default", "published"), "tokens": ("means", "vertices")}
LIMITS = {"width": 1024, "depth": 48, "heads": 64, "mlp": 8192, "batch_size": 4096, "dropout": 0.95}


@dataclass(frozen=True)
class Config:
    sections: dict[str, dict[str, Any]] = field(default_factory=dict)
    published: bool = False

    @classmethod
    def read(cls, path: Path | None, *, published: bool = False) -> "Config":
        try:
            config = cls(tomllib.loads(path.read_text("utf-8-sig")) if path else {}, published)
            for section, values in config.sections.items():
                _check_section(section, values)
            for model in NETWORKS:
                if config.recipe(model).width % config.recipe(model).heads and NETWORKS[model].is_transformer:
                    raise ValueError(f"the width of {model} is no multiple of its heads")
        except ValueError as error:
            raise InputError(
                f"{path}: {error}. Correct the file; docs/models.md lists the keys.", Exit.USAGE
            ) from error
        return config

    @property
    def balanced_maps(self) -> bool:
        return self.sections.get("maps", {}).get("balance_families", False)

    def recipe(self, model: str) -> Recipe:
        if model not in NETWORKS:
            return Recipe()
        default = NETWORKS[model].recipe
        changes = self.sections.get("networks", {}) | self.sections.get(model, {})
        if changes.pop("recipe", "published" if self.published else "default") == "published":
            # The paper gives a size and a schedule for SV-ViT alone; the others take only its PLS.
            plain = replace(default, share_weights=False, pool_weights=False, balance_families=False)
            default = NETWORKS[model].published or plain
        if not NETWORKS[model].reads_supervertices:
            changes |= {"tokens": default.tokens, "tokens_per_step": 0}  # the rivals always read every vertex
        return replace(default, **changes)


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
