"""The ``--config`` file: changes to the networks' recipes and to the maps' PLS."""

import tomllib
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from mssmplus_app.errors import Exit, InputError
from mssmplus_app.models.catalogue import NETWORKS
from mssmplus_app.models.recipe import Recipe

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
