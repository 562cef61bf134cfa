"""A model as a folder of JSON and safetensors: no pickle, no path, and nothing about any one person."""

import errno
import hashlib
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from mssmplus_app.features import FeatureSet
from mssmplus_app.io.derivatives import GENERATED_BY
from mssmplus_app.io.files import write_json
from mssmplus_app.io.template import Template
from mssmplus_app.messages import InputError
from mssmplus_app.models.card import MODEL_FORMAT_VERSION, describe_model
from mssmplus_app.models.chain import Chain, Effects, ModelSpec, TableModel
from mssmplus_app.models.ensemble import Ensemble
from mssmplus_app.models.folds import FitRules, Normalizer
from mssmplus_app.models.patches import Patches
from mssmplus_app.recipes import PLAIN, Recipe
from mssmplus_app.stats.design import Design
from mssmplus_app.stats.harmonization import ComBat

T = TypeVar("T")
COMBAT_TENSORS = ("coefficients", "spread", "shifts", "gains")
PATCH_ARRAYS = ("labels", "members", "regions")
# The keys that a recipe of format 1 or 2 lacks. Those models had no limit, so theirs is beyond any sound scan.
EARLIER_RECIPE = replace(PLAIN, limit=20.0)


def save_model(model: Ensemble, folder: Path) -> None:
    """Replace any model there. ``model.json`` is deleted first and written last, so half a folder is no model."""
    folder.mkdir(parents=True, exist_ok=True)
    for earlier in [folder / "model.json", *folder.glob("fold-*.safetensors"), folder / "shared.safetensors"]:
        earlier.unlink(missing_ok=True)
    template, folds, checksums = model.patches.template, [], dict[str, str]()
    for number, chain in enumerate(model.chains, 1):
        description, tensors = _take_apart(chain)
        checksums |= _save(tensors, folder / f"fold-{number}.safetensors")
        folds.append(description)
    shared = {name: torch.tensor(getattr(model.patches, name), dtype=torch.int32) for name in PATCH_ARRAYS}
    shared |= {f"cortex_{side.hemi}": torch.tensor(side.cortex) for side in template}
    shared |= {"control_mean": model.control_mean, "control_scale": model.control_scale}
    shared |= {} if model.region_scale is None else {"region_scale": model.region_scale}
    checksums |= _save(shared, folder / "shared.safetensors")
    description = {
        "FormatVersion": MODEL_FORMAT_VERSION,
        "GeneratedBy": [GENERATED_BY],
        "Model": model.method.model,
        "Features": model.method.feature_set.families,
        "Columns": model.columns,
        "Template": template.record,
        "Card": model.card,
        "Calibration": {"slope": model.slope, "intercept": model.intercept, "margins": model.margins},
        "UsualDistances": model.usual_distances,
        "Recipe": asdict(model.method.recipe),
        "Protocol": asdict(model.rules),
        "Regions": model.patches.region_names,
        "Folds": folds,
        "Checksums": checksums,
    }
    write_json(folder / "model.json", description)


def load_ensemble(folder: Path, template: Template, device: torch.device | str = "cpu") -> Ensemble:
    """Read a model of any released format."""
    saved = describe_model(folder)
    try:
        _require_template(folder, saved["Template"], template)
        return _assemble(folder, saved, template, device)
    except KeyError as error:
        raise InputError(f"The model in {folder} is incomplete: it lacks {error}. Copy it again.") from error
    except (OSError, SafetensorError, AttributeError, IndexError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The model in {folder} is damaged or incomplete ({error}). Copy it again.") from error


def _require_template(folder: Path, trained: dict[str, str], template: Template) -> None:
    if trained["Identity"] != template.identity:
        raise InputError(
            f"{folder} was trained on {trained['Source']}'s {trained['Space']}, whose cortex differs from that of "
            f"{template.folder or 'TemplateFlow'}. Name a folder that holds the same template with --fs-subjects-dir."
        )


def _assemble(folder: Path, saved: dict[str, Any], template: Template, device: torch.device | str) -> Ensemble:
    is_early = saved["FormatVersion"] < 3
    folds = [f"fold-{number}.safetensors" for number in range(1, len(saved["Folds"]) + 1)]
    if not is_early:
        _require_checksums(folder, saved["Checksums"], [*folds, "shared.safetensors"])
    shared = load_file(folder / "shared.safetensors")
    labels, members, regions = (shared[name].long().numpy() for name in PATCH_ARRAYS)
    patches = Patches(template, labels, members, regions, saved["Regions"])
    recipe = replace(EARLIER_RECIPE, **saved["Recipe"]) if is_early else _whole(Recipe, saved["Recipe"])
    method, chains = ModelSpec(saved["Model"], FeatureSet.of(saved["Features"]), recipe), []
    for description, name in zip(saved["Folds"], folds, strict=True):
        tensors = load_file(folder / name)
        own, tensors = _upgraded(method, description, tensors) if is_early else (description, tensors)
        chains.append(_put_together(method, patches, own, tensors, device))
    calibration = {"margins": None} | saved["Calibration"] if is_early else saved["Calibration"]
    return Ensemble(
        chains,
        FitRules(**saved["Protocol"]) if is_early else _whole(FitRules, saved["Protocol"]),
        calibration["slope"],
        calibration["intercept"],
        shared["control_mean"],
        shared["control_scale"],
        saved["UsualDistances"],
        saved["Card"],
        shared.get("region_scale"),
        calibration["margins"],
    )


def _require_checksums(folder: Path, checksums: dict[str, str], names: list[str]) -> None:
    for name in sorted({*names, *checksums}):
        if name not in names or _checksum(folder / name) != checksums[name]:
            raise InputError(
                f"{folder / name} is not the file that was saved with this model.json: it is damaged, or comes from "
                "another run. Copy the whole model folder again."
            )


def _whole(kind: type[T], saved: dict[str, Any]) -> T:
    """A dataclass from all its fields. A default in place of a lost one would change the scores without a word."""
    return kind(**{each.name: saved[each.name] for each in fields(cast(Any, kind))})


def _take_apart(chain: Chain) -> tuple[dict[str, Any], dict[str, Tensor]]:
    normalizer = chain.normalizer.of_set(chain.method.feature_set)
    description: dict[str, Any] = {"Age": asdict(normalizer.age), "ComBat": None, "HeldEqual": None, "Table": None}
    tensors = {"coefficients": normalizer.coefficients, "scale": normalizer.scale, "pls": chain.pls}
    if combat := normalizer.combat:
        description["ComBat"] = {"Column": combat.column, "Sites": combat.sites, "Design": asdict(combat.design)}
        tensors |= {f"combat.{name}": getattr(combat, name) for name in COMBAT_TENSORS}
    if chain.classifier:
        tensors |= chain.classifier.state_dict(prefix="classifier.")
    if chain.covariates:
        description["HeldEqual"], tensors["held_equal"] = asdict(chain.covariates.design), chain.covariates.coefficients
    if table := chain.table:
        description["Table"] = vars(table) | {"effects": asdict(table.effects.design)}
        tensors["table"] = table.effects.coefficients
    return description, tensors


def _put_together(
    method: ModelSpec,
    patches: Patches,
    description: dict[str, Any],
    tensors: dict[str, Tensor],
    device: torch.device | str,
) -> Chain:
    combat = classifier = covariates = table = None
    if saved := description["ComBat"]:
        parts = (tensors[f"combat.{name}"] for name in COMBAT_TENSORS)
        combat = ComBat(saved["Column"], saved["Sites"], Design(**saved["Design"]), *parts)
    age = Design(**description["Age"])
    normalizer = Normalizer(method.feature_set, combat, age, tensors["coefficients"], tensors["scale"])
    if normalizer.scale.shape != (patches.template.n_cortex, len(method.feature_set.maps)):
        raise ValueError("a fold is of other features")
    if method.reads_scans:
        state = {key.removeprefix("classifier."): each for key, each in tensors.items() if "classifier." in key}
        classifier = method.classifier(state["centre"].shape, patches)
        classifier.load_state_dict(state)
        classifier.to(device)
    if saved := description["HeldEqual"]:
        covariates = Effects(_whole(Design, saved), tensors["held_equal"])
    if saved := description["Table"]:
        table = _whole(TableModel, saved | {"effects": Effects(_whole(Design, saved["effects"]), tensors["table"])})
    return Chain(method, patches, normalizer, tensors["pls"], classifier, covariates, table)


def _upgraded(
    method: ModelSpec, description: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A fold of format 1 or 2, in which the covariates' model was a classifier of an intercept and their columns."""
    description = {"ComBat": None, "HeldEqual": None, "Table": None} | description
    if method.reads_scans:
        return description, tensors | {"classifier.network_weight": torch.ones(())}
    centre, scale, slopes = (tensors[f"classifier.{name}"][1:, 0] for name in ("centre", "scale", "coefficients"))
    table = {
        "effects": description["Covariates"] | {"one_hot": False},
        "intercept": float(tensors["classifier.intercept"] - centre @ (scale * slopes)),
        "scan_weight": 0.0,
        "typical": float(tensors["classifier.control"][1:, 0] @ (scale * slopes)),
    }
    return description | {"Table": table}, tensors | {"table": scale * slopes}


def _save(tensors: dict[str, Tensor], path: Path) -> dict[str, str]:
    """Returns the file's checksum, by its name."""
    try:
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, path)
    except SafetensorError as error:  # it hides a full disk behind an error of its own
        raise OSError(errno.EIO, str(error), str(path)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors would leave it readable by its owner alone
    return {path.name: _checksum(path)}


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
