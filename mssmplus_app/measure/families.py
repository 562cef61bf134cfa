"""How each family of ``features.py`` is measured on a person's own hemisphere."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from mssmplus_app.features import Family
from mssmplus_app.io import formats
from mssmplus_app.io.freesurfer import Reconstruction
from mssmplus_app.messages import InputError
from mssmplus_app.surface import quality, resampling
from mssmplus_app.surface.mesh import Mesh
from mssmplus_app.surface.sampling import Profiles


@dataclass(frozen=True, eq=False)
class NativeHemisphere:
    """Each file is read when it is first needed."""

    reconstruction: Reconstruction
    hemi: str

    @cached_property
    def white(self) -> Mesh:
        return formats.read_surface(self.reconstruction.file(self.hemi, "white"))

    @cached_property
    def thickness(self) -> np.ndarray:
        return self.values("thickness")

    @cached_property
    def cortex(self) -> np.ndarray:
        path = self.reconstruction.file(self.hemi, "cortex.label")
        if not (mask := formats.read_label(path, self.white.n_vertices)).any():
            raise InputError(f"{path} lists no vertex. Run recon-all again.")
        return mask

    @cached_property
    def sphere(self) -> Mesh:
        mesh = self.surface("sphere.reg")
        sample = mesh.coordinates[:: 1 + mesh.n_vertices // 5000]
        radii = np.linalg.norm(sample, axis=1)
        if not (np.ptp(radii) < 0.1 * radii.mean() and np.linalg.norm(sample.mean(axis=0)) < 0.8 * radii.mean()):
            path = self.reconstruction.file(self.hemi, "sphere.reg")
            raise InputError(f"{path} is not a whole sphere around the origin. Run recon-all again.")
        return mesh

    def surface(self, name: str) -> Mesh:
        mesh = self.white if name == "white" else formats.read_surface(self.reconstruction.file(self.hemi, name))
        self._require_match(name, mesh.n_vertices)
        return mesh

    def values(self, name: str) -> np.ndarray:
        values = formats.read_vertex_values(self.reconstruction.file(self.hemi, name))
        self._require_match(name, len(values))
        return values

    def _require_match(self, name: str, n_vertices: int) -> None:
        if n_vertices != self.white.n_vertices:
            path, white = (self.reconstruction.file(self.hemi, each) for each in (name, "white"))
            raise InputError(
                f"{path} has {n_vertices:,} vertices, but {white.name} has {self.white.n_vertices:,}. They come from "
                "different recon-all runs; run it again, or copy the folder again."
            )


@dataclass(frozen=True)
class Material:
    """What there is to measure, and the options. ``profiles`` are by the name of their image's file."""

    native: NativeHemisphere
    profiles: Mapping[str, Profiles]
    sampling: str
    compute_lgi: bool


@dataclass(frozen=True)
class Measure:
    """(n_vertices, n_maps) values, the reconstruction's files that gave them, and what a cohort must have alike."""

    values: np.ndarray
    files: tuple[str, ...]
    settings: Mapping[str, str] = field(default_factory=dict)
    figures: Mapping[str, float] = field(default_factory=dict)  # of quality


def stored(family: Family, material: Material, **settings: str) -> Measure | None:
    """FreeSurfer's own file, if both hemispheres have it."""
    native, name = material.native, family.files[0]
    if family.is_required or native.reconstruction.has(name):
        return Measure(native.values(name), (name,), settings)
    return None


def contrast(family: Family, material: Material) -> Measure | None:
    """Gray over white matter, if the reconstruction has the family's image."""
    if not (profiles := material.profiles.get(family.files[0])):
        return None
    native, ratios = material.native, profiles.contrast
    if (blanks := profiles.blanks(native.white, native.cortex)).any():
        resampling.fill_holes(ratios, blanks, native.cortex, native.sphere)
    figures = quality.image_figures(profiles, native.cortex, inverted=not family.is_required)
    figures["BlankShare"] = np.count_nonzero(blanks) / np.count_nonzero(native.cortex)
    return Measure(ratios, family.files, {"Sampling": material.sampling}, figures)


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
