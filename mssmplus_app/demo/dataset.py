"""A simulated cohort as a BIDS dataset: rendered images, their FreeSurfer reconstructions, and the planted disease."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from nibabel import freesurfer
from scipy import ndimage

from mssmplus_app import __version__
from mssmplus_app.demo.feature_files import scans_of, write_tables
from mssmplus_app.demo.simulation import Scenario, Simulation
from mssmplus_app.demo.template import write_template
from mssmplus_app.features import CONTRAST_MAPS, FAMILIES, GRAY_FRACTIONS
from mssmplus_app.io.derivatives import DEMO_NAME
from mssmplus_app.io.files import read_json, write_json, write_text
from mssmplus_app.io.freesurfer import HEMISPHERES
from mssmplus_app.io.scans import Scan
from mssmplus_app.io.surface_maps import write_cortex_maps
from mssmplus_app.io.template import Hemisphere
from mssmplus_app.messages import Exit, InputError, progress
from mssmplus_app.surface.mesh import Mesh
from mssmplus_app.surface.sampling import vertex_normals

GENERATOR = "mssmplus-demo"
SUBJECTS_DIR = "derivatives/freesurfer"
MANUFACTURERS = {"Siemens": "SIEMENS", "GE": "GE MEDICAL SYSTEMS", "Philips": "Philips Medical Systems"}
MORPH_FILES = {name: family.files[0] for name, family in FAMILIES.items() if len(family.maps) == 1}
# Each kind of image by its BIDS suffix: its family of contrast, and how bright the fluid is.
IMAGES = {"T1w": ("gwc", 30), "T2w": ("gwct2", 260), "FLAIR": ("gwcflair", 20)}
COLUMNS = {
    "diagnosis": {
        "Description": "Simulated group",
        "Levels": {"AD": "Alzheimer's disease", "MCI": "Mild cognitive impairment", "CN": "Control"},
    },
    "age": {"Description": "Age at the scan", "Units": "year"},
    "sex": {"Description": "Simulated sex", "Levels": {"F": "Female", "M": "Male"}},
    "site": {"Description": "Simulated site"},
    "APOE4": {"Description": "Simulated APOE4 allele", "Levels": {"0": "No carrier", "1": "Carrier"}},
    "MMSE": {"Description": "Simulated Mini-Mental State Examination, from 0 to 30. Higher is better."},
}
# The rows of aseg.stats: SegId, name, and the share of a volume of both sides.
STRUCTURES = (
    (4, "Left-Lateral-Ventricle", "ventricles_mm3", 0.5),
    (5, "Left-Inf-Lat-Vent", "ventricles_mm3", 0.02),
    (17, "Left-Hippocampus", "hippocampus_mm3", 0.49),
    (18, "Left-Amygdala", "amygdala_mm3", 0.48),
    (43, "Right-Lateral-Ventricle", "ventricles_mm3", 0.46),
    (44, "Right-Inf-Lat-Vent", "ventricles_mm3", 0.02),
    (53, "Right-Hippocampus", "hippocampus_mm3", 0.51),
    (54, "Right-Amygdala", "amygdala_mm3", 0.52),
)
README = f"""A synthetic dataset written by {GENERATOR}. No real person is in it.

The images are rendered from the surfaces in {SUBJECTS_DIR}, which FreeSurfer did not make. They are fsaverage5's,
and its Desikan regions here are approximate. derivatives/planted shows where the disease was put, and how strongly.
"""
VOXEL_MM = 1.25
FLUID_MM = 6.0  # an image is masked this far outside the white surface
WHITE_LEVEL, NOISE_SD = 110, 1.5
AXES = VOXEL_MM * np.array([[-1, 0, 0], [0, 0, 1], [0, -1, 0]])  # FreeSurfer's order: left, inferior, anterior


def write_dataset(folder: Path, scenario: Scenario, images: Sequence[str] = ()) -> Simulation:
    """Fill a new or empty folder, or replace the dataset that an earlier call left in it.

    Every scan has a T1w image. ``images`` can add ``T2w`` and ``FLAIR``.
    """
    _clear(folder)
    generator = {"Name": GENERATOR, "Version": __version__, "Scenario": asdict(scenario)}
    description = {"Name": DEMO_NAME, "BIDSVersion": "1.10.0", "DatasetType": "raw"}
    write_json(folder / "dataset_description.json", {**description, "GeneratedBy": [generator]})
    write_text(folder / "README", README)
    simulation = Simulation(write_template(folder / SUBJECTS_DIR), scenario)
    # As in most real datasets, only the images' sidecars name the vendor and the field strength.
    write_tables(simulation.scans.drop(columns=["vendor", "field_strength"]), folder)
    write_json(folder / "participants.json", COLUMNS)
    planted = {"planted": scenario.effect * simulation.planted}
    write_cortex_maps(folder / "derivatives/planted", simulation.template, "desc-planted_morph.shape", planted)
    left, right = (side.white for side in simulation.template)
    faces = np.vstack([left.faces, right.faces + left.n_vertices])
    phantom = Phantom(Mesh(np.vstack([left.coordinates, right.coordinates]), faces))
    for number, scan in enumerate(progress(scans_of(simulation), "Simulating scans")):
        _write_scan(folder, simulation, number, scan, phantom, ["T1w", *images])
    return simulation


def _clear(folder: Path) -> None:
    """Remove the people of an earlier demo, who may outnumber the new ones, and nothing else."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not _is_demo(folder):
        raise InputError(f"{folder} exists, and {GENERATOR} did not make it. Name a new or empty folder.", Exit.USAGE)
    for stamp in folder.glob(f"{SUBJECTS_DIR}/sub-*/scripts/build-stamp.txt"):
        if GENERATOR in stamp.read_text():
            shutil.rmtree(folder / stamp.parents[1].name.partition("_")[0], ignore_errors=True)
            shutil.rmtree(stamp.parents[1])


def _is_demo(folder: Path) -> bool:
    try:
        return read_json(folder / "dataset_description.json")["GeneratedBy"][0]["Name"] == GENERATOR
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _write_scan(
    folder: Path, simulation: Simulation, number: int, scan: Scan, phantom: "Phantom", images: Sequence[str]
) -> None:
    row, rng = simulation.scans.iloc[number], np.random.default_rng([simulation.scenario.seed, 3, number])
    recon, anat = folder / SUBJECTS_DIR / scan.name, scan.anat_dir(folder)
    write_text(recon / "scripts/build-stamp.txt", f"freesurfer-synthetic-7.4.1-{GENERATOR}\n")
    write_text(recon / "stats/aseg.stats", _aseg_stats(simulation.truth.iloc[number], *rng.poisson(row.age / 4, 2)))
    for part in ("mri", "surf", "label"):
        (recon / part).mkdir(exist_ok=True)
    simulated = simulation.maps(number, [*MORPH_FILES, *(IMAGES[suffix][0] for suffix in images)])
    maps = {family: simulation.template.to_meshes(values) for family, values in simulated.items()}
    for side in simulation.template:
        _write_hemisphere(recon, side, {family: maps[family][side.hemi][:, 0] for family in MORPH_FILES}, phantom)

    sidecar = {"Manufacturer": MANUFACTURERS[row.vendor], "MagneticFieldStrength": row.field_strength}
    for suffix in images:
        family, fluid = IMAGES[suffix]
        thickness, contrast = (np.concatenate(list(maps[name].values())) for name in ("thickness", family))
        gray_to_white = contrast[:, [name.endswith("w1000") for name in CONTRAST_MAPS]]
        voxels = phantom.render(thickness[:, 0], gray_to_white, fluid, rng)
        voxels = voxels.clip(max=255).astype(np.uint8) if suffix == "T1w" else voxels
        nib.MGHImage(voxels, phantom.affine).to_filename(recon / "mri" / FAMILIES[family].files[0])
        write_json(anat / f"{scan.name}_{suffix}.json", sidecar)
        image = nib.Nifti1Image(voxels, phantom.affine)
        image.header.set_xyzt_units("mm", "sec")
        image.to_filename(anat / f"{scan.name}_{suffix}.nii.gz")


def _write_hemisphere(recon: Path, side: Hemisphere, maps: dict[str, np.ndarray], phantom: "Phantom") -> None:
    hemi, white = HEMISPHERES[side.hemi], side.white.coordinates - phantom.centre_mm
    pial = white + maps["thickness"][:, None] * vertex_normals(side.white)
    for name, coordinates in (("white", white), ("pial", pial)):
        freesurfer.write_geometry(recon / f"surf/{hemi}.{name}", coordinates, side.white.faces, GENERATOR)
    for family, name in MORPH_FILES.items():
        freesurfer.write_morph_data(recon / f"surf/{hemi}.{name}", maps[family])
    # Copies, not links: damaging one person's file, to see what the app does, must leave the others whole.
    shutil.copyfile(side.files["sphere"], recon / f"surf/{hemi}.sphere.reg")
    shutil.copyfile(side.files["cortex"], recon / f"label/{hemi}.cortex.label")


def _aseg_stats(volumes: pd.Series, left_holes: int, right_holes: int) -> str:
    lines = [
        f"# Measure {hemi}SurfaceHoles, {hemi}SurfaceHoles, Number of defect holes prior to fixing, {holes}, unitless"
        for hemi, holes in (("lh", left_holes), ("rh", right_holes), ("", left_holes + right_holes))
    ]
    lines += [
        f"# Measure EstimatedTotalIntraCranialVol, eTIV, Estimated Total Intracranial Volume, {volumes.etiv_mm3}, mm^3",
        "# ColHeaders  Index SegId NVoxels Volume_mm3 StructName",
    ]
    for index, (seg_id, name, whole, share) in enumerate(STRUCTURES, 1):
        lines.append(f"{index:3} {seg_id:3} {share * volumes[whole]:9.0f} {share * volumes[whole]:10.1f}  {name}")
    return "\n".join(lines) + "\n"


class Phantom:
    """A grid cropped to the ``white`` surface (both hemispheres), which knows each voxel's vertex and depth.

    ``centre_mm`` is the middle of the grid, and so the origin of FreeSurfer's surface coordinates.
    """

    def __init__(self, white: Mesh) -> None:
        low, high = white.coordinates.min(axis=0), white.coordinates.max(axis=0)
        self.centre_mm = ((low + high) / 2).round()
        self.shape = np.ceil(np.abs(np.linalg.solve(AXES, high - low + 2 * FLUID_MM + 4))).astype(int)
        self.affine = np.eye(4)
        self.affine[:3] = np.column_stack([AXES, self.centre_mm - AXES @ self.shape / 2])
        self._voxels, self._vertex, self._depth_mm = self._locate(white)

    def render(
        self, thickness_mm: np.ndarray, gray_to_white: np.ndarray, fluid: float, rng: np.random.Generator
    ) -> np.ndarray:
        """A float32 image, from each vertex's thickness and its (n_vertices, 4) ratios at ``GRAY_FRACTIONS``."""
        slope, level = np.polyfit(GRAY_FRACTIONS, WHITE_LEVEL * gray_to_white.T, 1).astype(np.float32)
        depth, thickness = self._depth_mm, thickness_mm[self._vertex]
        gray = level[self._vertex] + slope[self._vertex] * (depth / thickness.clip(0.1)).clip(0, 1)
        intensity = WHITE_LEVEL + _past(depth) * (gray - WHITE_LEVEL) + _past(depth - thickness) * (fluid - gray)
        intensity += NOISE_SD * rng.standard_normal(len(depth), np.float32)
        image = np.zeros(self.shape, np.float32)
        image.ravel()[self._voxels] = (intensity * rng.uniform(0.9, 1.1)).round().clip(1)
        return image

    def _locate(self, white: Mesh) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The head's voxels, with the nearest vertex of each and its depth: negative in white matter."""
        weights = np.array([(a, b, 4 - a - b) for a in range(5) for b in range(5 - a)], np.float32) / 4
        points, normals = (
            (weights @ values[white.faces]).reshape(-1, 3) for values in (white.coordinates, vertex_normals(white))
        )
        points_ijk = (points - self.affine[:3, 3]) @ np.linalg.inv(AXES).T
        point_at = np.full(self.shape, -1, np.int32)
        point_at[tuple(points_ijk.round().astype(int).T)] = np.arange(len(points))
        distance, nearest_ijk = ndimage.distance_transform_edt(point_at < 0, VOXEL_MM, return_indices=True)
        voxels = np.flatnonzero(ndimage.binary_fill_holes(distance < FLUID_MM))
        nearest = point_at[tuple(nearest_ijk.reshape(3, -1)[:, voxels])]
        offsets = (np.column_stack(np.unravel_index(voxels, self.shape)) - points_ijk[nearest]) @ AXES.T
        # The tangent plane is exact near the surface; further away, only its side can be trusted.
        height = np.einsum("ij,ij->i", offsets, normals[nearest]) / np.linalg.norm(normals, axis=1)[nearest]
        depth_mm = np.sign(height) * np.maximum(np.abs(height), distance.ravel()[voxels] - VOXEL_MM)
        return voxels, white.faces[:, weights.argmax(axis=1)].ravel()[nearest], depth_mm.astype(np.float32)


def _past(distance_mm: np.ndarray) -> np.ndarray:
    """The share of a voxel that lies beyond a boundary, which is half a voxel wide."""
    return (0.5 + 2 * distance_mm / VOXEL_MM).clip(0, 1)
