"""Measuring one reconstruction: its maps on the template, their quality, and the facts that go with them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mssmplus_app.features import FAMILIES, SIDES, SPACES
from mssmplus_app.io import formats
from mssmplus_app.io.freesurfer import FOR_RESAMPLING, Reconstruction
from mssmplus_app.io.surface_maps import to_surface_image
from mssmplus_app.io.template import Hemisphere, Template, find_template
from mssmplus_app.io.volumes import read_volumes
from mssmplus_app.measure import families
from mssmplus_app.measure.families import Material, Measure, NativeHemisphere
from mssmplus_app.messages import Exit, InputError
from mssmplus_app.surface import quality
from mssmplus_app.surface.resampling import resample
from mssmplus_app.surface.sampling import METHODS, Volume, sample_profiles
from mssmplus_app.threads import given_threads, in_threads

if TYPE_CHECKING:
    from nilearn.surface import SurfaceImage

Measures = dict[str, dict[str, Measure]]  # by family and hemisphere


@dataclass(frozen=True, eq=False, repr=False)
class ScanMaps:
    """One scan's maps on the template, as ``measure_reconstruction`` returns them.

    Attributes
    ----------
    maps : dict
        By family and then by hemisphere ("L" or "R"), a float32 array of shape (n_vertices, n_maps). It is 0 outside
        the cortex, and has no gaps inside it.
    quality : dict
        ``Passed``, the ``Reasons`` if it did not, the ``Figures`` that were judged, and any ``Notes``.
    volumes : dict
        ``etiv_mm3``, ``hippocampus_mm3``, ``amygdala_mm3`` and ``ventricles_mm3``; None where they are not known.
    facts : dict
        All that the sidecars of the feature files share, including the two above.
    template : Template
    """

    reconstruction: Reconstruction
    template: Template
    quality: dict[str, Any]
    volumes: dict[str, float | None]
    measures: Measures
    image: Volume  # orig.mgz
    natives: tuple[NativeHemisphere, ...]

    def __repr__(self) -> str:
        name, verdict = self.reconstruction.folder.name, "passed" if self.quality["Passed"] else "failed"
        return f"<ScanMaps of {name} on {self.template.space}: {', '.join(self.maps)}; {verdict} quality control>"

    @property
    def maps(self) -> dict[str, dict[str, np.ndarray]]:
        return {family: {hemi: each.values for hemi, each in sides.items()} for family, sides in self.measures.items()}

    @cached_property
    def facts(self) -> dict[str, Any]:
        areas = {side.hemi: side.areas_mm2 * side.cortex for side in self.template}
        total = sum(each.sum() for each in areas.values())
        means = {
            family: round(sum(float(np.mean(areas[hemi] @ sides[hemi])) for hemi in sides) / float(total), 6)
            for family, sides in self.maps.items()
        }
        return {
            "Template": self.template.record,
            "Software": self.reconstruction.software,
            "FreeSurferVersion": self.reconstruction.version,
            "VoxelSize": round(float(self.image.voxel_mm.max()), 4),
            "Volumes": self.volumes,
            "Means": means,
            "Quality": self.quality,
            **({"LongitudinalBase": base} if (base := self.reconstruction.base) else {}),
        }

    def get_map(self, name: str) -> np.ndarray:
        """One map, such as ``"thickness"`` or ``"gwc_g40_w1000"``.

        Parameters
        ----------
        name : str

        Returns
        -------
        array of shape (n_vertices,)
            Both whole meshes, left and then right, like a row of ``Cohort.get_map``.
        """
        for family, sides in self.maps.items():
            if name in FAMILIES[family].maps:
                return np.concatenate([values[:, FAMILIES[family].maps.index(name)] for values in sides.values()])
        names = (each for family in self.maps for each in FAMILIES[family].maps)
        raise ValueError(f"This scan has no map {name!r}. Its maps are {', '.join(names)}.")

    def to_surface_image(self, name: str, surface: str = "pial") -> "SurfaceImage":
        """One map as nilearn's ``SurfaceImage``.

        Parameters
        ----------
        name : str
        surface : {"pial", "inflated", "white"}

        Returns
        -------
        nilearn.surface.SurfaceImage
        """
        return to_surface_image(self.get_map(name), self.template, surface)

    def describe(self, family: str, hemi: str) -> dict[str, Any]:
        """What the sidecar of one feature file says beside the ``facts``."""
        measure, reconstruction = self.measures[family][hemi], self.reconstruction
        files = (reconstruction.file(hemi, name) for name in (*measure.files, *FOR_RESAMPLING))
        sources = [str(file.relative_to(reconstruction.folder.parent)) for file in files]
        return {"Description": FAMILIES[family].title, "Sources": sources, "Settings": dict(measure.settings)}


def measure_reconstruction(
    folder: Path | str, space: str | Template = "fsaverage", *, sampling: str = "trilinear", compute_lgi: bool = False
) -> ScanMaps:
    """Measure contrast, thickness and folding in one FreeSurfer reconstruction. Nothing is written.

    The participant level calls this function, so the values are those of its feature files.

    Parameters
    ----------
    folder : path
        One person's folder, which holds ``mri``, ``surf`` and ``label``.
    space : {"fsaverage", "fsaverage6", "fsaverage5"} or Template
        A named template is looked for beside ``folder``, then in ``$FREESURFER_HOME``, and then in TemplateFlow.
    sampling : {"trilinear", "nearest"}
        How an image is read between its voxels.
    compute_lgi : bool
        Whether to compute the local gyrification. Otherwise FreeSurfer's is taken, if the folder has it.

    Returns
    -------
    ScanMaps
        A scan that fails quality control has its maps too, so look at ``quality["Passed"]``.

    Raises
    ------
    InputError
        If a file is missing or damaged. The message names the file and the remedy.

    Examples
    --------
    >>> scan = measure_reconstruction(subjects_dir / "sub-001", space="fsaverage5")
    >>> scan.quality["Passed"], scan.get_map("gwc_g40_w1000").shape
    (True, (20484,))
    >>> image = scan.to_surface_image("thickness")
    """
    if not isinstance(space, Template) and space not in tuple(SPACES):
        raise ValueError(f"space must be one of {', '.join(map(repr, SPACES))}, not {space!r}.")
    if sampling not in METHODS:
        raise ValueError(f"sampling must be 'trilinear' or 'nearest', not {sampling!r}.")
    reconstruction = Reconstruction(Path(folder).expanduser().absolute())
    if not reconstruction.folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name one person's FreeSurfer folder.", Exit.MISSING_INPUT)
    if fault := reconstruction.fault():
        raise InputError(fault, Exit.MISSING_INPUT)
    template = space if isinstance(space, Template) else find_template(space, [reconstruction.folder.parent])
    images, notes = _read_images(reconstruction)
    natives = tuple(NativeHemisphere(reconstruction, side.hemi) for side in template)

    def measure_side(number: int) -> dict[str, Measure]:
        native = natives[number]
        profiles = {
            name: sample_profiles(image, native.white, native.thickness, method=sampling)
            for name, image in images.items()
        }
        return _measure_side(Material(native, profiles, sampling, compute_lgi), template.hemispheres[number])

    # The gyrification has threads of its own.
    left, right = in_threads(measure_side, (0, 1), 1 if compute_lgi else given_threads())
    measures = {name: {"L": left[name], "R": right[name]} for name in left}
    measures, verdict = _judge(measures, reconstruction.surface_holes, notes)
    volumes = read_volumes(reconstruction.folder)
    return ScanMaps(reconstruction, template, verdict, volumes, measures, images["orig.mgz"], natives)


def _read_images(reconstruction: Reconstruction) -> tuple[dict[str, Volume], list[str]]:
    """Each image by its file's name, and a note on any T2w or FLAIR image that cannot be used."""
    images, notes = {}, []
    for family in (each for each in FAMILIES.values() if each.measure == "contrast"):
        path = reconstruction.file("L", family.files[0])
        if family.is_required:
            images[path.name] = Volume(*formats.read_volume(path))
        elif path.exists() or path.is_symlink():
            try:
                images[path.name] = Volume(*formats.read_volume(path))
            except InputError:
                notes.append(f"{family.title} was left out, because mri/{path.name} is missing or damaged")
    return images, notes


def _measure_side(material: Material, side: Hemisphere) -> dict[str, Measure]:
    """Resample all families in one pass, without the values that are invalid or outside the cortex."""
    native = material.native
    found = {name: getattr(families, family.measure)(family, material) for name, family in FAMILIES.items()}
    measured = {name: measure for name, measure in found.items() if measure}
    maps = np.column_stack([measure.values for measure in measured.values()])
    columns = [FAMILIES[family] for family in measured for _ in FAMILIES[family].maps]
    lowest, highest = np.array([(-np.inf if each.is_signed else 0, each.highest) for each in columns], np.float32).T
    maps[(maps <= lowest) | (maps >= highest)] = np.nan
    maps[~native.cortex] = np.nan
    resampled = resample(maps, native.sphere.coordinates, side.sphere.coordinates, side.cortex)
    ends = np.cumsum([len(FAMILIES[family].maps) for family in measured])[:-1]
    for family, own, values in zip(list(measured), np.hsplit(maps, ends), np.hsplit(resampled, ends), strict=True):
        # One valid value would have filled every vertex.
        if FAMILIES[family].is_required and np.isnan(values[side.cortex.argmax()]).any():
            raise InputError(
                f"{native.reconstruction.file(side.hemi, measured[family].files[0])} gives no valid "
                f"{FAMILIES[family].noun} anywhere in the cortex: it is blank, or does not belong to the surfaces. "
                "Run recon-all again."
            )
        figures = quality.map_figures(own[:, own.shape[1] // 2][native.cortex], measured[family].figures)
        if family == "sulc":
            sulcs = values[side.cortex, 0], side.sulc[side.cortex]
            figures |= quality.surface_figures(native.thickness[native.cortex], *sulcs)
        measured[family] = replace(measured[family], values=values, figures=figures)
    return measured


def _judge(measures: Measures, surface_holes: int | None, notes: list[str]) -> tuple[Measures, dict[str, Any]]:
    """The families that are kept, and the scan's quality. A fault in a family that few scans have costs only that."""
    required = {name: sides for name, sides in measures.items() if FAMILIES[name].is_required}
    hemispheres = [quality.worst([sides[hemi].figures for sides in required.values()]) for hemi in SIDES]
    verdict = quality.judge(hemispheres, surface_holes)
    kept, notes = {}, notes.copy()
    for name, sides in measures.items():
        family, figures = FAMILIES[name], [each.figures for each in sides.values()]
        if not family.is_required and (reasons := quality.judge(figures, checks=quality.INVERTED_CHECKS)["Reasons"]):
            notes.append(f"{family.title} was left out. {'. '.join(reasons)}")
            continue
        kept[name] = sides
        notes += _notes_on_blanks(family.noun, sides)
        if any(each["Range"] == 0 for each in figures):
            fault = f"The {family.noun} has the same value everywhere in a hemisphere"
            (verdict["Reasons"] if family.is_required else notes).append(fault)
    return kept, verdict | {"Passed": not verdict["Reasons"], "Notes": notes}


def _notes_on_blanks(noun: str, sides: Mapping[str, Measure]) -> list[str]:
    shares = {SIDES[hemi]: measure.figures.get("BlankShare") for hemi, measure in sides.items()}
    where = " and ".join(f"{share:.1%} of the {side}" for side, share in shares.items() if share)
    return [f"The image is blank at {where} cortex, so the {noun} there was filled in from around it"] * bool(where)
