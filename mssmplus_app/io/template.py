"""The fsaverage meshes, from a FreeSurfer folder or from TemplateFlow."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mssmplus_app.features import SPACES
from mssmplus_app.io import formats
from mssmplus_app.io.freesurfer import HEMISPHERES
from mssmplus_app.messages import Exit, InputError
from mssmplus_app.surface.mesh import Mesh

if TYPE_CHECKING:
    from scipy import sparse

NOT_CORTEX = {"unknown", "corpuscallosum", "???", "medial_wall"}
FREESURFER_FILES = {
    "white": "surf/{}.white",
    "pial": "surf/{}.pial",
    "inflated": "surf/{}.inflated",
    "sphere": "surf/{}.sphere.reg",
    "sulc": "surf/{}.sulc",
    "areas": "surf/{}.white.avg.area.mgh",
    "cortex": "label/{}.cortex.label",
    "parcellation": "label/{}.aparc.annot",
}
# The mean white surface of fsaverage's 40 people, which sets the amount of smoothing; the averaged mesh is smaller.
AVERAGE_AREA_MM2 = {
    "fsaverage": {"L": 82219.96, "R": 82167.58},
    "fsaverage6": {"L": 84969.30, "R": 85131.23},
    "fsaverage5": {"L": 84969.30, "R": 85131.23},
}


@dataclass(frozen=True, eq=False)
class Hemisphere:
    """One side of a template. Each file is read when it is first needed."""

    space: str
    hemi: str
    files: dict[str, Path]

    @property
    def n_vertices(self) -> int:
        return SPACES[self.space]

    @cached_property
    def white(self) -> Mesh:
        return self._surface("white")

    @cached_property
    def pial(self) -> Mesh:
        return self._surface("pial")

    @cached_property
    def sphere(self) -> Mesh:
        return self._surface("sphere")

    @cached_property
    def inflated(self) -> Mesh:
        """FreeSurfer's or, where the template lacks it as TemplateFlow's does, the white surface without its folds."""
        if "inflated" in self.files and self.files["inflated"].exists():
            return self._surface("inflated")
        x, y, z = self.sphere.coordinates.T / np.abs(self.sphere.coordinates).max()
        # These products span the spherical harmonics up to degree 4, which are too smooth to hold a sulcus.
        basis = np.column_stack(
            [x**i * y**j * z**k for i, j, k in product(range(5), range(5), (0, 1)) if i + j + k < 5]
        )
        return Mesh(basis @ np.linalg.lstsq(basis, self.white.coordinates)[0], self.white.faces)

    @cached_property
    def sulc(self) -> np.ndarray:
        return formats.read_vertex_values(self.files["sulc"])

    @cached_property
    def cortex(self) -> np.ndarray:
        if "cortex" in self.files:
            return formats.read_label(self.files["cortex"], self.n_vertices)
        return self.regions >= 0

    @cached_property
    def cortex_adjacency(self) -> "sparse.csr_array":
        return self.white.adjacency[self.cortex][:, self.cortex]

    @cached_property
    def areas_mm2(self) -> np.ndarray:
        """Each vertex's share of an average white surface."""
        if "areas" in self.files and self.files["areas"].exists():
            return formats.read_vertex_values(self.files["areas"]).astype(np.float64)
        return self.white.vertex_areas * AVERAGE_AREA_MM2[self.space][self.hemi] / self.white.vertex_areas.sum()

    @cached_property
    def regions(self) -> np.ndarray:
        """Each vertex's index into ``region_names``; -1 where the atlas gives no cortical region."""
        regions, names = self._parcellation
        return np.where(
            np.isin(regions, [i for i, name in enumerate(names) if name.lower() in NOT_CORTEX]), -1, regions
        )

    @property
    def region_names(self) -> list[str]:
        return self._parcellation[1]

    @cached_property
    def _parcellation(self) -> tuple[np.ndarray, list[str]]:
        return formats.read_parcellation(self.files["parcellation"])

    def _surface(self, name: str) -> Mesh:
        mesh = formats.read_surface(self.files[name])
        if mesh.n_vertices != self.n_vertices:
            raise InputError(
                f"{self.files[name]} has {mesh.n_vertices:,} vertices, but {self.space} has {self.n_vertices:,}. "
                f"Replace that folder with FreeSurfer's own {self.space}."
            )
        return mesh


@dataclass(frozen=True, eq=False)
class Template:
    """Both hemispheres. A *cortex vector* holds the left cortex vertices and then the right ones."""

    space: str
    folder: Path | None  # None for TemplateFlow's
    hemispheres: tuple[Hemisphere, ...]

    def __iter__(self) -> Iterator[Hemisphere]:
        return iter(self.hemispheres)

    def __reduce__(self) -> tuple:
        # Jobs carry the place, not the arrays, and a worker reads each template once.
        return load_template, (self.space, self.folder)

    @cached_property
    def identity(self) -> str:
        """Equal for templates with the same cortex."""
        return hashlib.sha256(b"".join(side.cortex.tobytes() for side in self)).hexdigest()[:16]

    @property
    def record(self) -> dict[str, str]:
        source = "FreeSurfer" if self.folder else "TemplateFlow"
        return {"Space": self.space, "Source": source, "Identity": self.identity}

    @cached_property
    def spans(self) -> dict[str, slice]:
        """Where each hemisphere lies in a cortex vector."""
        left, right = (int(side.cortex.sum()) for side in self)
        return {"L": slice(0, left), "R": slice(left, left + right)}

    @property
    def n_cortex(self) -> int:
        return self.spans["R"].stop

    def to_cortex(self, per_hemisphere: Iterable[np.ndarray]) -> np.ndarray:
        """Join two full-length arrays, vertices first, into a cortex vector."""
        return np.concatenate([values[side.cortex] for side, values in zip(self, per_hemisphere, strict=True)])

    def to_meshes(self, vector: np.ndarray, outside: float = 0) -> dict[str, np.ndarray]:
        """Spread a cortex vector, vertices first, over the two full meshes."""
        meshes = {side.hemi: np.full((side.n_vertices, *vector.shape[1:]), outside, vector.dtype) for side in self}
        for side in self:
            meshes[side.hemi][side.cortex] = vector[self.spans[side.hemi]]
        return meshes


def find_template(space: str, subjects_dirs: Iterable[Path]) -> Template:
    """The first of the subjects folders' templates, FreeSurfer's own, and TemplateFlow's."""
    folders = [folder / space for folder in subjects_dirs]
    if home := os.environ.get("FREESURFER_HOME"):
        folders.append(Path(home, "subjects", space))
    return load_template(space, next((each for each in folders if (each / "surf/lh.sphere.reg").exists()), None))


@cache
def load_template(space: str, folder: Path | None) -> Template:
    def files(hemi: str) -> dict[str, Path]:
        if folder is None:
            return _templateflow_files(space, hemi)
        return {name: folder / file.format(HEMISPHERES[hemi]) for name, file in FREESURFER_FILES.items()}

    return Template(space, folder, tuple(Hemisphere(space, hemi, files(hemi)) for hemi in HEMISPHERES))


def _templateflow_files(space: str, hemi: str) -> dict[str, Path]:
    density = {"fsaverage": "164k", "fsaverage6": "41k", "fsaverage5": "10k"}[space]
    queries = {name: {"suffix": name, "desc": None} for name in ("white", "pial", "sphere", "sulc")}
    queries["parcellation"] = {
        "suffix": "dseg",
        "atlas": "Desikan2006",
        "desc": "curated" if density == "164k" else None,
    }
    try:
        from templateflow import api

        return {
            name: Path(api.get("fsaverage", hemi=hemi, density=density, raise_empty=True, **query))
            for name, query in queries.items()
        }
    except Exception as error:  # offline, it raises errors of its own, of requests and of the system
        raise InputError(
            f"The {space} template is neither in the FreeSurfer subjects folder nor in $FREESURFER_HOME/subjects, and "
            f"TemplateFlow could not supply it ({type(error).__name__}). Copy FreeSurfer's {space} folder beside the "
            "reconstructions, or name a folder that holds it with --fs-subjects-dir.",
            Exit.MISSING_INPUT,
        ) from error
