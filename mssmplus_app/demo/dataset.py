"""A simulated cohort as a BIDS dataset: T1w images, their FreeSurfer reconstructions, and the planted disease."""

import shutil
from dataclasses import asdict
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel import freesurfer

from mssmplus_app import __version__
from mssmplus_app.demo.phantom import Phantom
from mssmplus_app.demo.simulation import Scenario, Simulation
from mssmplus_app.demo.template import write_template
from mssmplus_app.features import CONTRAST_MAPS, FAMILIES
from mssmplus_app.io.derivatives import DEMO_NAME
from mssmplus_app.io.files import read_json, write_json, write_table, write_text
from mssmplus_app.io.freesurfer import HEMISPHERES
from mssmplus_app.io.surface_maps import write_cortex_maps
from mssmplus_app.io.template import Hemisphere
from mssmplus_app.messages import Exit, InputError, progress
from mssmplus_app.surface.mesh import Mesh
from mssmplus_app.surface.sampling import vertex_normals

GENERATOR = "mssmplus-demo"
SUBJECTS_DIR = "derivatives/freesurfer"
MANUFACTURERS = {"Siemens": "SIEMENS", "GE": "GE MEDICAL SYSTEMS", "Philips": "Philips Medical Systems"}
MORPH_FILES = {name: family.files[0] for name, family in FAMILIES.items() if len(family.maps) == 1}
COLUMNS = {
    "diagnosis": {"Description": "Simulated group", "Levels": {"AD": "Alzheimer's disease", "CN": "Control"}},
    "age": {"Description": "Age at the scan", "Units": "year"},
    "sex": {"Description": "Simulated sex", "Levels": {"F": "Female", "M": "Male"}},
}
README = f"""A synthetic dataset written by {GENERATOR}. No real person is in it.

The images are rendered from the surfaces in {SUBJECTS_DIR}, which FreeSurfer did not make. They are fsaverage5's,
and its parcellation here is synthetic. derivatives/planted shows where the disease was put, and how strongly.
"""


def write_dataset(folder: Path, scenario: Scenario) -> Simulation:
    """Fill a new or empty folder, or replace the dataset that an earlier call left in it."""
    _clear(folder)
    generator = {"Name": GENERATOR, "Version": __version__, "Scenario": asdict(scenario)}
    description = {"Name": DEMO_NAME, "BIDSVersion": "1.10.0", "DatasetType": "raw"}
    write_json(folder / "dataset_description.json", {**description, "GeneratedBy": [generator]})
    write_text(folder / "README", README)
    simulation = Simulation(write_template(folder / SUBJECTS_DIR), scenario)
    # As in most real datasets, only the images' sidecars name the vendor.
    write_table(folder / "participants.tsv", simulation.people[["participant_id", *COLUMNS]])
    write_json(folder / "participants.json", COLUMNS)
    planted = {"planted": scenario.effect * simulation.planted}
    write_cortex_maps(folder / "derivatives/planted", simulation.template, "desc-planted_morph.shape", planted)
    left, right = (side.white for side in simulation.template)
    faces = np.vstack([left.faces, right.faces + left.n_vertices])
    phantom = Phantom(Mesh(np.vstack([left.coordinates, right.coordinates]), faces))
    for person in progress(range(scenario.people), "Simulating people"):
        _write_person(folder, simulation, person, phantom)
    return simulation


def _clear(folder: Path) -> None:
    """Remove the people of an earlier demo, who may outnumber the new ones, and nothing else."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not _is_demo(folder):
        raise InputError(f"{folder} exists, and {GENERATOR} did not make it. Name a new or empty folder.", Exit.USAGE)
    for stamp in folder.glob(f"{SUBJECTS_DIR}/sub-*/scripts/build-stamp.txt"):
        if GENERATOR in stamp.read_text():
            shutil.rmtree(folder / stamp.parents[1].name, ignore_errors=True)
            shutil.rmtree(stamp.parents[1])


def _is_demo(folder: Path) -> bool:
    try:
        return read_json(folder / "dataset_description.json")["GeneratedBy"][0]["Name"] == GENERATOR
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _write_person(folder: Path, simulation: Simulation, person: int, phantom: Phantom) -> None:
    row, rng = simulation.people.iloc[person], np.random.default_rng([simulation.scenario.seed, 3, person])
    recon, anat = folder / SUBJECTS_DIR / row.participant_id, folder / row.participant_id / "anat"
    write_text(recon / "scripts/build-stamp.txt", f"freesurfer-synthetic-7.4.1-{GENERATOR}\n")
    write_text(recon / "stats/aseg.stats", _surface_holes(*rng.poisson(row.age / 4, 2)))
    sidecar = {"Manufacturer": MANUFACTURERS[row.vendor], "MagneticFieldStrength": 3}
    write_json(anat / f"{row.participant_id}_T1w.json", sidecar)
    for part in ("mri", "surf", "label"):
        (recon / part).mkdir(exist_ok=True)

    maps = {family: simulation.template.to_meshes(values) for family, values in simulation.maps(person).items()}
    for side in simulation.template:
        _write_hemisphere(recon, side, {family: maps[family][side.hemi][:, 0] for family in MORPH_FILES}, phantom)
    thickness, contrast = (np.concatenate(list(maps[family].values())) for family in ("thickness", "gwc"))
    image = phantom.render(thickness[:, 0], contrast[:, [name.endswith("w1000") for name in CONTRAST_MAPS]], rng)
    nib.MGHImage(image, phantom.affine).to_filename(recon / "mri/orig.mgz")
    t1w = nib.Nifti1Image(image, phantom.affine)
    t1w.header.set_xyzt_units("mm", "sec")
    t1w.to_filename(anat / f"{row.participant_id}_T1w.nii.gz")


def _write_hemisphere(recon: Path, side: Hemisphere, maps: dict[str, np.ndarray], phantom: Phantom) -> None:
    hemi, white = HEMISPHERES[side.hemi], side.white.coordinates - phantom.centre_mm
    pial = white + maps["thickness"][:, None] * vertex_normals(side.white)
    for name, coordinates in (("white", white), ("pial", pial)):
        freesurfer.write_geometry(recon / f"surf/{hemi}.{name}", coordinates, side.white.faces, GENERATOR)
    for family, name in MORPH_FILES.items():
        freesurfer.write_morph_data(recon / f"surf/{hemi}.{name}", maps[family])
    # Copies, not links: damaging one person's file, to see what the app does, must leave the others whole.
    shutil.copyfile(side.files["sphere"], recon / f"surf/{hemi}.sphere.reg")
    shutil.copyfile(side.files["cortex"], recon / f"label/{hemi}.cortex.label")


def _surface_holes(left: int, right: int) -> str:
    return "".join(
        f"# Measure {hemi}SurfaceHoles, {hemi}SurfaceHoles, Number of defect holes prior to fixing, {holes}, unitless\n"
        for hemi, holes in (("lh", left), ("rh", right), ("", left + right))
    )
