"""The participant level beside Connectome Workbench, on copies of one real reconstruction and on the same cores.

    python benchmarks/participant.py DATA_DIR [--scans 40]

DATA_DIR/real is a BIDS dataset with sub-ecog and fsaverage in derivatives/freesurfer. MSSM+ is timed as a whole
command, from start-up to the reports. Workbench is timed for 12 samplings and 2 resamplings a scan alone: its inputs
are converted beforehand and uncompressed, and it runs both with threads and with one scan on each core.
"""

import argparse
import compileall
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import nibabel as nib
import numpy as np
from commands import command
from nibabel import gifti
from timing import comparison, seconds

import mssmplus_app
from mssmplus_app.features import GRAY_FRACTIONS, WHITE_DEPTHS_MM
from mssmplus_app.io import formats
from mssmplus_app.io.freesurfer import HEMISPHERES, Reconstruction
from mssmplus_app.measure.families import NativeHemisphere
from mssmplus_app.surface.mesh import Mesh
from mssmplus_app.surface.sampling import Volume, sample_profiles, vertex_normals

SUBJECTS = "derivatives/freesurfer"
REPEATS = 3  # of Workbench and of one scan alone; the best time of each counts


def copy_dataset(source: Path, target: Path, scans: int) -> None:
    (target / SUBJECTS).mkdir(parents=True)
    (target / SUBJECTS / "fsaverage").symlink_to(source / SUBJECTS / "fsaverage")
    shutil.copyfile(source / "dataset_description.json", target / "dataset_description.json")
    for name in (f"sub-{number}" for number in range(scans)):
        (target / name / "anat").mkdir(parents=True)
        (target / name / f"anat/{name}_T1w.nii.gz").symlink_to(source / "sub-ecog/anat/sub-ecog_T1w.nii.gz")
        (target / SUBJECTS / name).symlink_to(source / SUBJECTS / "sub-ecog")


def write_surface(path: Path, mesh: Mesh) -> None:
    parts = {"pointset": mesh.coordinates.astype(np.float32), "triangle": mesh.faces}
    arrays = [gifti.GiftiDataArray(data, intent, encoding="B64BIN") for intent, data in parts.items()]
    gifti.GiftiImage(darrays=arrays).to_filename(path)


def prepare_workbench(subjects: Path, folder: Path) -> list[str]:
    """Write Workbench's inputs, and return the arguments of one scan's commands, with ``{}`` for a name of its own."""
    recon, commands = Reconstruction(subjects / "sub-ecog"), []
    volume = Volume(*formats.read_volume(recon.volume))
    nib.Nifti1Image(volume.voxels, volume.voxel_to_mm).to_filename(folder / "orig.nii")
    for hemi, prefix in HEMISPHERES.items():
        side = NativeHemisphere(recon, hemi)
        depths = [*np.outer(GRAY_FRACTIONS, side.thickness), *np.negative(WHITE_DEPTHS_MM)]
        for number, depth in enumerate(depths):
            points = side.white.coordinates + np.reshape(depth, (-1, 1)) * vertex_normals(side.white)
            write_surface(folder / f"{hemi}{number}.surf.gii", Mesh(points, side.white.faces))
            commands.append(f"-volume-to-surface-mapping orig.nii {hemi}{number}.surf.gii {{}}.func.gii -trilinear")
        contrast = sample_profiles(volume, side.white, side.thickness).contrast
        maps = [*contrast.T, *map(side.values, ("thickness", "sulc", "curv"))]
        formats.write_maps(folder / f"{hemi}.func.gii", hemi, {str(i): each for i, each in enumerate(maps)})
        write_surface(folder / f"{hemi}from.surf.gii", side.sphere)
        write_surface(
            folder / f"{hemi}to.surf.gii", formats.read_surface(subjects / f"fsaverage/surf/{prefix}.sphere.reg")
        )
        commands.append(
            f"-metric-resample {hemi}.func.gii {hemi}from.surf.gii {hemi}to.surf.gii BARYCENTRIC {{}}.func.gii"
        )
    return commands


def run_workbench(commands: list[str], folder: Path, at_once: int, threads: int) -> None:
    def one_scan(number: int) -> None:
        for arguments in commands:
            words = ["wb_command", *arguments.format(f"out{number}").split()]
            environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
            subprocess.run(words, cwd=folder, env=environment, check=True, capture_output=True)

    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(one_scan, range(at_once)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("--scans", type=int, default=40)
    options = parser.parse_args()
    if not shutil.which("wb_command"):
        sys.exit("wb_command is not on the PATH. Install Connectome Workbench.")
    source, scans, cores = options.data_dir.resolve() / "real", options.scans, joblib.cpu_count()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        copy_dataset(source, folder / "bids", scans)
        commands = prepare_workbench(source / SUBJECTS, folder)
        compileall.compile_dir(Path(mssmplus_app.__file__).parent, quiet=1)  # as pip does when it installs
        command(source, folder / "first", "participant")  # compiles the loops, which happens once after installing
        with_threads = seconds(lambda: run_workbench(commands, folder, 1, cores), REPEATS)
        best = min(with_threads, seconds(lambda: run_workbench(commands, folder, cores, 1), REPEATS) / cores)
        ours = {
            f"A scan of {scans}": command(folder / "bids", folder / "many", "participant").seconds / scans,
            "One scan alone": min(command(source, folder / f"one{n}", "participant").seconds for n in range(REPEATS)),
        }
    print(comparison([(work, "Workbench at its best", best, time_s) for work, time_s in ours.items()]))


if __name__ == "__main__":
    main()
