"""A FreeSurfer-format fsaverage5 that needs no download: nilearn's surfaces with approximate Desikan regions."""

from functools import cache
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd
from nibabel import freesurfer

from mssmplus_app.io import formats
from mssmplus_app.io.template import Template, load_template
from mssmplus_app.surface.mesh import Mesh


@cache
def region_table() -> pd.DataFrame:
    """A row for each Desikan region, with its figures from real cohorts and a few vertices that lie inside it."""
    return pd.read_csv(Path(__file__).with_name("regions.tsv"), sep="\t", index_col="region")


def write_template(subjects_dir: Path) -> Template:
    """Write ``subjects_dir/fsaverage5``, and load it."""
    folder = subjects_dir / "fsaverage5"
    for part in ("surf", "label"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for hemi, side in (("lh", "left"), ("rh", "right")):
        for name, file in (("white", "white"), ("pial", "pial"), ("infl", "inflated"), ("sphere", "sphere.reg")):
            mesh = _bundled(name, side)
            freesurfer.write_geometry(folder / f"surf/{hemi}.{file}", mesh[0], mesh[1], create_stamp="MSSM+ demo")
        for name, file in (("sulc", "sulc"), ("curv", "curv"), ("thick", "thickness")):
            freesurfer.write_morph_data(folder / f"surf/{hemi}.{file}", _bundled(name, side))
        white = formats.read_surface(folder / f"surf/{hemi}.white")
        cortex = _cortex(white, _bundled("thick", side))
        write_label(folder / f"label/{hemi}.cortex.label", white, cortex)
        _write_parcellation(folder / f"label/{hemi}.aparc.annot", side, cortex)
    return load_template("fsaverage5", folder)


def _bundled(name: str, side: str) -> Any:
    from nilearn.datasets import fetch_surf_fsaverage  # it takes seconds to load, and the simulator does not need it

    return nib.GiftiImage.from_filename(fetch_surf_fsaverage("fsaverage5")[f"{name}_{side}"]).agg_data()


def write_label(path: Path, mesh: Mesh, mask: np.ndarray) -> None:
    rows = np.column_stack([np.flatnonzero(mask), mesh.coordinates[mask], np.zeros(mask.sum())])
    np.savetxt(path, rows, "%d %.3f %.3f %.3f %.1f", header=f"#!ascii label\n{len(rows)}", comments="")


def _cortex(white: Mesh, thickness: np.ndarray) -> np.ndarray:
    """All but the medial wall, which is the largest piece of surface with next to no thickness."""
    return white.largest_piece(~white.largest_piece(thickness < 1))


def _write_parcellation(path: Path, side: str, cortex: np.ndarray) -> None:
    """Each vertex joins the region of its nearest landmark, which is its Desikan region at 96% of the vertices."""
    table, sphere = region_table(), _bundled("sphere", side)[0]
    landmarks = table[f"landmarks_{side[0].upper()}"].str.split().explode().astype(int)
    nearest = (sphere @ sphere[landmarks].T).argmax(axis=1)
    regions = np.where(cortex, 1 + table.index.get_indexer(landmarks.index)[nearest], 0)
    colours = np.column_stack([np.random.default_rng(0).integers(1, 256, (len(table) + 1, 3)), [0] * (len(table) + 1)])
    freesurfer.write_annot(path, regions, colours, ["unknown", *table.index])
