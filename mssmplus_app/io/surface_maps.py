"""Results on the template, as a pair of GIFTI files: ``[PREFIX]hemi-L_space-SPACE_ENDING.gii`` and the right one."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from mssmplus_app.io.formats import read_vertex_values, write_maps
from mssmplus_app.io.template import Template


def surface_paths(folder: Path, template: Template, ending: str, prefix: str = "") -> dict[str, Path]:
    return {side.hemi: folder / f"{prefix}hemi-{side.hemi}_space-{template.space}_{ending}.gii" for side in template}


def write_cortex_maps(
    folder: Path, template: Template, ending: str, maps: Mapping[str, np.ndarray], prefix: str = ""
) -> None:
    """``maps`` are cortex vectors, by the name of their array."""
    folder.mkdir(parents=True, exist_ok=True)
    meshes = {name: template.to_meshes(values) for name, values in maps.items()}
    for hemi, path in surface_paths(folder, template, ending, prefix).items():
        write_maps(path, hemi, {name: sides[hemi] for name, sides in meshes.items()})


def read_surface_map(folder: Path, template: Template, ending: str) -> dict[str, np.ndarray] | None:
    """The first array of each hemisphere's file, if there are such files."""
    paths = surface_paths(folder, template, ending)
    return {hemi: read_vertex_values(path) for hemi, path in paths.items()} if paths["L"].exists() else None


def statistic_ending(features: str, statistic: str, *, feature: str = "", model: str = "") -> str:
    """Of a group run's map, perhaps for one of the set's maps or for one model."""
    named = {"feature": feature.replace("_", ""), "model": model.replace("-", "")}
    entities = "".join(f"{entity}-{label}_" for entity, label in named.items() if label)
    return f"desc-{features}_{entities}stat-{statistic}_statmap.shape"
