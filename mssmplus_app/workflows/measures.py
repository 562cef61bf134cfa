"""How each family of ``features.py`` is measured on a person's own hemisphere."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from mssmplus_app.dataset.native import NativeHemisphere
from mssmplus_app.errors import InputError
from mssmplus_app.features import Family
from mssmplus_app.surface import resampling
from mssmplus_app.surface.sampling import Profiles


@dataclass(frozen=True)
class Material:
    """What there is to measure, and the options."""

    native: NativeHemisphere
    profiles: Profiles
    sampling: str
    compute_lgi: bool


@dataclass(frozen=True)
class Measure:
    """(n_vertices, n_maps) values, the reconstruction's files that gave them, and what a cohort must have alike."""

    values: np.ndarray
    files: tuple[str, ...]
    settings: Mapping[str, str] = field(default_factory=dict)


def stored(family: Family, material: Material, **settings: str) -> Measure | None:
    """FreeSurfer's own file, if both hemispheres have it."""
    native, name = material.native, family.files[0]
    if family.is_required or native.reconstruction.has(name):
        return Measure(native.values(name), (name,), settings)
    return None


def contrast(family: Family, material: Material) -> Measure:
    return Measure(material.profiles.contrast, family.files, {"Sampling": material.sampling})


def jacobian(family: Family, material: Material) -> Measure:
    native = material.native
    if own := stored(family, material):
        return own
    name = "white.preaparc" if native.reconstruction.has("white.preaparc") else "white"
    return Measure(resampling.jacobian(native.surface(name), native.sphere), (name,))


def gyrification(family: Family, material: Material) -> Measure | None:
    if not material.compute_lgi:
        return stored(family, material, Method="FreeSurfer")
    from mssmplus_app.surface.gyrification import local_gyrification  # few runs need its libraries

    try:
        return Measure(local_gyrification(material.native.surface("pial")), ("pial",), {"Method": "MSSM+"})
    except ValueError as error:
        path = material.native.reconstruction.file(material.native.hemi, "pial")
        raise InputError(f"{path} gives no local gyrification. {error}. Run recon-all again.") from error
