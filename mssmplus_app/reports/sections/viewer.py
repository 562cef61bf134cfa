"""One brain to turn by hand, drawn by the copy of NiiVue that nilearn bundles."""

import base64
from dataclasses import replace
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np

from mssmplus_app.reports.brain import GRAY, colour_table, css_gradient
from mssmplus_app.reports.elements import Elements, Viewer
from mssmplus_app.reports.figures import Panel
from mssmplus_app.reports.results import Results
from mssmplus_app.reports.sections.explanations import REGIONS, explanation_panels
from mssmplus_app.reports.sections.maps import cluster_panels
from mssmplus_app.reports.wording import set_title
from mssmplus_app.surface.icosphere import Icosphere

MOST_VERTICES = 40962  # a hemisphere: the page stays small, and an index fits in 16 bits
STEPS_PER_MM = 100


def viewer(results: Results) -> Elements:
    library = Path(str(distribution("nilearn").locate_file("nilearn/_assets/js/niivue.umd.js")))
    panels = _panels(results)
    if not (panels and library.is_file()):
        return
    meshes, cortex = {}, {}
    for side in results.template:
        mesh = Icosphere(side.pial.coordinates, side.pial.faces)
        while mesh.n_vertices > MOST_VERTICES:
            mesh = mesh.coarser
        points = np.round(mesh.coordinates * STEPS_PER_MM)
        meshes[side.hemi] = {"points": _packed(points, "<i2"), "faces": _packed(mesh.faces, "<u2")}
        cortex[side.hemi] = side.cortex[: mesh.n_vertices]
    scene = {"meshes": meshes, "stepsPerMm": STEPS_PER_MM, "maps": [_layer(panel, cortex) for panel in panels]}
    yield Viewer(scene, library.read_text("utf-8").replace("</script", r"<\/script"))


def _panels(results: Results) -> list[Panel]:
    panels = []
    if results.has("maps/summary.tsv"):
        summary = results.table("maps/summary.tsv").sort_values("features", key=lambda names: names != results.main_set)
        titles = "Clusters, " + summary["features"].map(set_title)
        panels += cluster_panels(results, summary.assign(folder="maps", title=titles))
    for statistic in ("attribution", "attention") * results.has(REGIONS):
        own = explanation_panels(results, statistic)
        panels += [replace(panel, title=f"{statistic.title()}: {panel.title}") for panel in own]
    return panels


def _layer(panel: Panel, cortex: dict[str, np.ndarray]) -> dict[str, Any]:
    """A byte for each vertex, which points into the palette; its last colour is for no value."""
    scale = panel.scale
    assert scale
    levels = {}
    for hemi, inside in cortex.items():
        values = np.where(inside, panel.values[hemi][: len(inside)], np.nan)
        steps = np.round((values - scale.low) / (scale.high - scale.low) * 254).clip(0, 254)
        levels[hemi] = _packed(np.nan_to_num(steps, nan=255), "u1")
    return {
        "title": panel.title,
        "levels": levels,
        "palette": _packed(np.vstack([colour_table(scale.cmap)[:255], GRAY]), "u1"),
        "gradient": css_gradient(scale.cmap),
        "low": f"{scale.low:.2g}",
        "high": f"{scale.high:.2g} {scale.label}",
    }


def _packed(values: np.ndarray, kind: str) -> str:
    return base64.b64encode(values.astype(kind).tobytes()).decode()
