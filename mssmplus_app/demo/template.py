"""A FreeSurfer-format fsaverage5 that needs no download: nilearn's surfaces with a synthetic parcellation."""

from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel import freesurfer
from nilearn.datasets import fetch_surf_fsaverage
from scipy.sparse.csgraph import dijkstra

from mssmplus_app.io import formats
from mssmplus_app.io.template import Template, load_template
from mssmplus_app.surface.mesh import Mesh

N_REGIONS = 34


def write_template(subjects_dir: Path) -> Template:
    folder = subjects_dir / "fsaverage5"
    for part in ("surf", "label"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for hemi, side in (("lh", "left"), ("rh", "right")):
        for name, file in (("white", "white"), ("pial", "pial"), ("sphere", "sphere.reg")):
            mesh = _bundled(name, side)
            freesurfer.write_geometry(folder / f"surf/{hemi}.{file}", mesh[0], mesh[1], create_stamp="MSSM+ demo")
        for name, file in (("sulc", "sulc"), ("curv", "curv"), ("thick", "thickness")):
            freesurfer.write_morph_data(folder / f"surf/{hemi}.{file}", _bundled(name, side))
        white = formats.read_surface(folder / f"surf/{hemi}.white")
        cortex = _cortex(white, _bundled("thick", side))
        write_label(folder / f"label/{hemi}.cortex.label", white, cortex)
        _write_parcellation(folder / f"label/{hemi}.aparc.annot", white, cortex)
    return load_template("fsaverage5", folder)


def _bundled(name: str, side: str) -> Any:
    return nib.GiftiImage.from_filename(fetch_surf_fsaverage("fsaverage5")[f"{name}_{side}"]).agg_data()


def write_label(path: Path, mesh: Mesh, mask: np.ndarray) -> None:
    rows = np.column_stack([np.flatnonzero(mask), mesh.coordinates[mask], np.zeros(mask.sum())])
    np.savetxt(path, rows, "%d %.3f %.3f %.3f %.1f", header=f"#!ascii label\n{len(rows)}", comments="")


def _cortex(white: Mesh, thickness: np.ndarray) -> np.ndarray:
    """All but the medial wall, which is the largest piece of surface with next to no thickness."""
    return white.largest_piece(~white.largest_piece(thickness < 1))


def _write_parcellation(path: Path, white: Mesh, cortex: np.ndarray) -> None:
    """Regions around centres that are each as far as possible from the earlier ones."""
    graph, centres = white.adjacency[cortex][:, cortex], [0]
    while len(centres) < N_REGIONS:
        centres.append(int(dijkstra(graph, indices=centres, min_only=True, unweighted=True).argmax()))
    regions = np.zeros(white.n_vertices, int)
    regions[cortex] = 1 + dijkstra(graph, indices=centres, unweighted=True).argmin(axis=0)
    colours = np.column_stack([np.random.default_rng(0).integers(1, 256, (N_REGIONS + 1, 3)), [0] * (N_REGIONS + 1)])
    names = ["unknown", *(f"synthetic{number:02}" for number in range(1, N_REGIONS + 1))]
    freesurfer.write_annot(path, regions, colours, names)
