"""The supervertices of a run, as label files and a table."""

from pathlib import Path

from mssmplus_app.dataset.files import write_table
from mssmplus_app.dataset.formats import write_labels
from mssmplus_app.dataset.surface_maps import surface_paths
from mssmplus_app.study.study import Study


def write_supervertices(study: Study, folder: Path) -> None:
    patches, table = study.patches, study.patches.table()
    paths = surface_paths(folder, study.template, "seg-supervertex_dseg.label")
    for hemi, labels in study.template.to_meshes(patches.spread(table["index"].to_numpy())).items():
        own = table[table["hemi"] == hemi]
        names = [f"{region}_{index}" for region, index in zip(own["region"], own["index"], strict=True)]
        write_labels(paths[hemi], hemi, labels, names)
    write_table(folder / "supervertices.tsv", table)
    study.facts["supervertices"] = {
        "method": study.supervertex_method,
        "per_hemisphere": len(patches) // 2,
        "covered_share": float((patches.labels >= 0).mean()),
        **patches.facts,
    }
