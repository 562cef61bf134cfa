"""A model as a folder of JSON and safetensors: no pickle, no path, and nothing about any one person."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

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
from mssmplus_app.models.chain import Chain, ModelSpec
from mssmplus_app.models.ensemble import Ensemble
from mssmplus_app.models.folds import FitRules
from mssmplus_app.models.normalizer import Normalizer
from mssmplus_app.models.patches import Patches
from mssmplus_app.models.recipes import Recipe
from mssmplus_app.stats.design import Design
from mssmplus_app.stats.harmonization import ComBat

COMBAT_TENSORS = ("coefficients", "spread", "shifts", "gains")
PATCH_ARRAYS = ("labels", "members", "regions")


def save_model(model: Ensemble, folder: Path) -> None:
    folder.mkdir(parents=True)
    template, folds = model.patches.template, []
    for number, pipeline in enumerate(model.pipelines, 1):
        description, tensors = _take_apart(pipeline)
        _save(tensors, folder / f"fold-{number}.safetensors")
        folds.append(description)
    shared = {name: torch.tensor(getattr(model.patches, name), dtype=torch.int32) for name in PATCH_ARRAYS}
    shared |= {f"cortex_{side.hemi}": torch.tensor(side.cortex) for side in template}
    _save(
        shared | {"control_mean": model.control_mean, "control_scale": model.control_scale},
        folder / "shared.safetensors",
    )
    description = {
        "FormatVersion": MODEL_FORMAT_VERSION,
        "GeneratedBy": [GENERATED_BY],
        "Model": model.method.model,
        "Features": model.method.feature_set.families,
        "Template": template.record,
        "Card": model.card,
        "Calibration": {"slope": model.slope, "intercept": model.intercept},
        "UsualDistances": model.usual_distances,
        "Recipe": asdict(model.method.recipe),
        "Protocol": asdict(model.protocol),
        "Regions": model.patches.region_names,
        "Folds": folds,
    }
    write_json(folder / "model.json", description)


def load_model(folder: Path, template: Template, device: torch.device | str = "cpu") -> Ensemble:
    saved = describe_model(folder)
    if saved["Template"]["Identity"] != template.identity:
        raise InputError(
            f"{folder} was trained on {saved['Template']['Source']}'s {saved['Template']['Space']}, whose "
            f"cortex differs from that of {template.folder or 'TemplateFlow'}. Name a folder that holds the same "
            "template with --fs-subjects-dir."
        )
    try:
        shared = load_file(folder / "shared.safetensors")
        labels, members, regions = (shared[name].long().numpy() for name in PATCH_ARRAYS)
        patches = Patches(template, labels, members, regions, saved["Regions"])
        method = ModelSpec(saved["Model"], FeatureSet.of(saved["Features"]), Recipe(**saved["Recipe"]))
        pipelines = [
            _put_together(method, patches, description, load_file(folder / f"fold-{number}.safetensors"), device)
            for number, description in enumerate(saved["Folds"], 1)
        ]
        return Ensemble(
            pipelines,
            FitRules(**saved["Protocol"]),
            **saved["Calibration"],
            control_mean=shared["control_mean"],
            control_scale=shared["control_scale"],
            usual_distances=saved["UsualDistances"],
            card=saved["Card"],
        )
    except (OSError, SafetensorError, KeyError, TypeError, RuntimeError) as error:
        raise InputError(f"The model in {folder} is damaged or incomplete ({error}). Copy it again.") from error


def _take_apart(pipeline: Chain) -> tuple[dict[str, Any], dict[str, Tensor]]:
    normalizer = pipeline.normalizer.of_set(pipeline.method.feature_set)
    description = {"Age": asdict(normalizer.age), "Covariates": asdict(pipeline.design)}
    tensors = {"coefficients": normalizer.coefficients, "scale": normalizer.scale, "pls": pipeline.pls}
    tensors |= pipeline.classifier.state_dict(prefix="classifier.")
    if combat := normalizer.combat:
        description["ComBat"] = {"Column": combat.column, "Sites": combat.sites, "Design": asdict(combat.design)}
        tensors |= {f"combat.{name}": getattr(combat, name) for name in COMBAT_TENSORS}
    return description, tensors


def _put_together(
    method: ModelSpec,
    patches: Patches,
    description: dict[str, Any],
    tensors: dict[str, Tensor],
    device: torch.device | str,
) -> Chain:
    combat = None
    if saved := description.get("ComBat"):
        parts = (tensors[f"combat.{name}"] for name in COMBAT_TENSORS)
        combat = ComBat(saved["Column"], saved["Sites"], Design(**saved["Design"]), *parts)
    age, covariates = Design(**description["Age"]), Design(**description["Covariates"])
    normalizer = Normalizer(method.feature_set, combat, age, tensors["coefficients"], tensors["scale"])
    if normalizer.scale.shape != (patches.template.n_cortex, len(method.feature_set.maps)):
        raise RuntimeError("a fold is of other features")
    state = {name.removeprefix("classifier."): each for name, each in tensors.items() if name.startswith("classifier.")}
    classifier = method.classifier(state["centre"].shape, patches)
    classifier.load_state_dict(state)
    return Chain(method, patches, normalizer, tensors["pls"], covariates, classifier.to(device))


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, path)
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors would leave it readable by its owner alone
