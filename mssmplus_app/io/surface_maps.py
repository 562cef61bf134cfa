"""Maps on the template as nilearn's images, and as GIFTI files such as ``[PREFIX]hemi-L_space-SPACE_ENDING.gii``."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from mssmplus_app.io.formats import read_vertex_values, write_maps
from mssmplus_app.io.template import Template

if TYPE_CHECKING:
    from nilearn.surface import SurfaceImage

SURFACES = ("pial", "inflated", "white")


def to_surface_image(values: ArrayLike, template: Template, surface: str = "pial") -> "SurfaceImage":
    """Convert maps to nilearn's ``SurfaceImage``.

    Parameters
    ----------
    values : array of shape (n_vertices,) or (n_maps, n_vertices)
        Both whole meshes, left and then right, as ``Cohort.get_map`` gives them. The vertices of the cortex alone will
        do too, and the others then get 0.
    template : Template
        The ``template`` of the cohort or result that the maps come from.
    surface : {"pial", "inflated", "white"}
        The image's mesh.

    Returns
    -------
    nilearn.surface.SurfaceImage
        Its vertices come first, as nilearn has them: (n_vertices,) or (n_vertices, n_maps).

    Examples
    --------
    >>> to_surface_image(cohort.get_map("thickness")[:3], cohort.template).shape
    (20484, 3)
    """
    from nilearn.surface import InMemoryMesh, SurfaceImage

    if not isinstance(template, Template):
        raise TypeError(f"template must be a Template, such as cohort.template, not {type(template).__name__}.")
    if surface not in SURFACES:
        raise ValueError(f"surface must be one of {', '.join(map(repr, SURFACES))}, not {surface!r}.")
    maps, whole = np.asarray(values), sum(side.n_vertices for side in template)
    if maps.ndim not in (1, 2) or maps.shape[-1] not in (whole, template.n_cortex):
        raise ValueError(
            f"values has the shape {maps.shape}, but {template.space} has {whole:,} vertices, of which "
            f"{template.n_cortex:,} are cortex. Give either number of values for each map, with a map in each row."
        )
    parts = np.split(maps.T.copy(), 2) if maps.shape[-1] == whole else template.to_meshes(maps.T).values()
    meshes = (getattr(side, surface) for side in template)
    return SurfaceImage(
        dict(zip(("left", "right"), (InMemoryMesh(m.coordinates.copy(), m.faces.copy()) for m in meshes), strict=True)),
        dict(zip(("left", "right"), parts, strict=True)),
    )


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
