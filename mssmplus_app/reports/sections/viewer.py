"""The brain that a reader can turn by hand: the meshes and maps that ``templates/viewer.js`` draws."""

import base64
from dataclasses import replace
from typing import Any

import numpy as np

from mssmplus_app.features import FAMILIES, SIDES, FeatureSet
from mssmplus_app.io.surface_maps import statistic_ending
from mssmplus_app.io.template import Hemisphere
from mssmplus_app.reports.brain import GRAY, colour_table, css_gradient
from mssmplus_app.reports.figures import STRENGTH, Panel, Scale
from mssmplus_app.reports.results import Blocks, Results, Viewer
from mssmplus_app.reports.sections.explanations import REGIONS, explanation_panels
from mssmplus_app.reports.sections.maps import cluster_panels, effect_panels
from mssmplus_app.reports.wording import prose, set_title
from mssmplus_app.surface.icosphere import Icosphere

MOST_VERTICES = 40962  # of a hemisphere in the viewer: the page stays small, and an index fits in 16 bits
STEPS_PER_MM = 100
NO_VALUE = 255
SURFACES = ("pial", "inflated")


def viewer(results: Results) -> Blocks:
    if not (panels := _viewer_panels(results)):
        return
    surfaces = [{name: _points(side, name) for name in SURFACES} for side in results.template]
    sides = [_side(side, list(own.values())) for side, own in zip(results.template, surfaces, strict=True)]
    cortex = {side.hemi: side.cortex[:MOST_VERTICES] for side in results.template}
    length = int(np.ptp(surfaces[0]["pial"][:, 1]))
    yield Viewer(
        {"surfaces": SURFACES, "sides": sides, "length": length, "maps": [_layer(each, cortex) for each in panels]}
    )


def _viewer_panels(results: Results) -> list[Panel]:
    panels, name = [], results.main_set
    if results.has("maps/summary.tsv"):
        summary = results.table("maps/summary.tsv").sort_values("features", key=lambda names: names != name)
        titles = "Clusters, " + summary["features"].map(set_title)
        panels += cluster_panels(results, summary.assign(folder="maps", title=titles))
        if logp := results.surface_map("maps", statistic_ending(name, "logp")):
            scale = Scale.covering("-log10 p", [logp], STRENGTH)
            panels.append(Panel(f"Uncorrected p, {prose(set_title(name))}", logp, scale))
        features = [FAMILIES[family].middle_map for family in FeatureSet.parse(name).families]
        panels += [replace(each, title=f"Effect: {each.title}") for each in effect_panels(results, name, features)]
    for statistic in ("attribution", "attention") * results.has(REGIONS):
        own = explanation_panels(results, statistic)
        panels += [replace(panel, title=f"{statistic.title()}: {panel.title}") for panel in own]
    return panels


def _points(side: Hemisphere, surface: str) -> np.ndarray:
    """As long as the pial surface and beside the midline, in steps. The first vertices are those of a coarser mesh."""
    points, pial = (getattr(side, name).coordinates[:MOST_VERTICES] for name in (surface, "pial"))
    points = (points - (points.min(axis=0) + points.max(axis=0)) / 2) * np.ptp(pial[:, 1]) / np.ptp(points[:, 1])
    points[:, 0] += points[:, 0].max() * (1 if side.hemi == "R" else -1)
    return np.round(points * STEPS_PER_MM)


def _side(side: Hemisphere, surfaces: list[np.ndarray]) -> dict[str, Any]:
    mesh = Icosphere(side.pial.coordinates, side.pial.faces)
    while mesh.n_vertices > MOST_VERTICES:
        mesh = mesh.coarser
    return {
        "name": SIDES[side.hemi].title(),
        "faces": _packed(mesh.faces, "<u2"),
        "surfaces": [_packed(points, "<i2") for points in surfaces],
        "grays": _packed(GRAY[0] - 30 * np.tanh(4 * side.sulc[:MOST_VERTICES] / side.sulc.std()), "u1"),  # dark sulci
        "regions": _packed(side.regions[:MOST_VERTICES], "<i2"),
        "regionNames": side.region_names,
    }


def _layer(panel: Panel, cortex: dict[str, np.ndarray]) -> dict[str, Any]:
    """A byte for each vertex, which points into the palette and gives the value to two digits."""
    scale, levels = panel.scale, []
    assert scale
    for hemi, inside in cortex.items():
        values = np.where(inside, panel.values[hemi][: len(inside)], np.nan)
        steps = np.round((values - scale.low) / (scale.high - scale.low) * (NO_VALUE - 1)).clip(0, NO_VALUE - 1)
        levels.append(_packed(np.nan_to_num(steps, nan=NO_VALUE), "u1"))
    return {
        "title": panel.title,
        "label": scale.label,
        "low": scale.low,
        "high": scale.high,
        "ends": scale.end_texts,
        "levels": levels,
        "palette": _packed(colour_table(scale.cmap), "u1"),
        "gradient": css_gradient(scale.cmap),
    }


def _packed(values: np.ndarray, kind: str) -> str:
    return base64.b64encode(values.astype(kind).tobytes()).decode()
