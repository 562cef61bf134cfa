"""Where the groups differ, and the supervertices."""

import numpy as np
import pandas as pd

from mssmplus_app.features import FAMILIES, FeatureSet
from mssmplus_app.io.surface_maps import statistic_ending
from mssmplus_app.messages import count
from mssmplus_app.reports.elements import Elements, Finding, Headline, Table
from mssmplus_app.reports.figures import HEAT, Panel, Scale, draw_sheet
from mssmplus_app.reports.results import Results
from mssmplus_app.reports.wording import SIDES, VIEW_ORDER, numbers, prose, series, set_title


def differences(results: Results) -> Elements:
    summary, clusters = results.table("maps/summary.tsv"), results.table("maps/clusters.tsv")
    yield from _findings(results, summary.set_index("features"), clusters)
    panels = cluster_panels(results, summary.assign(folder="maps", title=summary["features"].map(set_title)))
    yield results.figure(
        "clusters",
        draw_sheet(results.template, panels),
        f"Where {results.case} and {results.control} differ",
        f"Clusters with a corrected p of at most {results.settings['alpha']:g}, coloured by r², the squared "
        "correlation of diagnosis with a vertex's score. A score of several features is fitted to these people, so "
        f"its r² is higher by chance alone: compare feature sets by their significant area. {VIEW_ORDER}",
    )
    cells = {
        "Features": summary["features"].map(set_title),
        "Clusters": numbers(summary["n_clusters"], ","),
        "Cortex in clusters": numbers(summary["significant_share"], ".1%"),
        f"Cortex at FDR {results.settings['alpha']:g}": numbers(summary["fdr_share"], ".1%"),
        "Masked vertices": numbers(summary["n_masked_vertices"], ","),
    }
    caption = "Shares are of the tested area. Masked vertices could not be tested, as where someone has no value."
    yield Table("Extent of the differences", caption, pd.DataFrame(cells), ["maps/summary.tsv"])
    if len(clusters):
        yield _cluster_table(clusters)
    sets = {name: set(FeatureSet.parse(name).families) for name in summary["features"]}
    for name, families in sets.items():
        if not any(families < others for others in sets.values()):  # a larger set shows the same effect sizes
            yield from _effects(results, name)


def cluster_panels(results: Results, summary: pd.DataFrame) -> list[Panel]:
    """r² inside significant clusters, on one scale, for each row of a summary with a ``folder`` and a ``title``."""
    maps = {}
    for row in summary.itertuples():
        r2, corrected = (
            results.surface_map(row.folder, statistic_ending(row.features, name)) for name in ("r2", "logpcorr")
        )
        if r2 and corrected:
            extent = f"{row.significant_share:.1%} of cortex" if row.n_clusters else "no cluster"
            maps[f"{row.title}: {extent}"] = {hemi: np.where(corrected[hemi] > 0, r2[hemi], np.nan) for hemi in r2}
    scale = Scale.covering("r²", maps.values(), HEAT)
    return [Panel(title, values, scale) for title, values in maps.items()]


def _findings(results: Results, summary: pd.DataFrame, clusters: pd.DataFrame) -> Elements:
    name, groups = results.main_set, f"{results.case} and {results.control}"
    own, share = clusters[clusters["features"] == name], summary.loc[name, "significant_share"]
    others = [
        f"{f'{row.significant_share:.1%}' if row.n_clusters else 'zero'} with {prose(set_title(row.Index))}"
        for row in summary.drop(name).itertuples()
    ]
    rest = f" The share is {series(others)}." * bool(others)
    yield Headline(f"{share:.1%}", f"of cortex in significant clusters, with {prose(set_title(name))}")
    if own.empty:
        text = f"With {prose(set_title(name))}, no cluster of differences between {groups} survived correction.{rest}"
        yield Finding(f"{text} That does not show that the groups are alike.", doubtful=True)
    else:
        largest = own.loc[own["area_mm2"].idxmax()]
        yield Finding(
            f"With {prose(set_title(name))}, {groups} differ in {count(len(own), 'cluster')}, {share:.1%} of the "
            f"cortex; the largest peaks in the {SIDES[largest['hemi']]} {largest['peak_region']} region.{rest}"
        )


def _cluster_table(clusters: pd.DataFrame) -> Table:
    x, y, z = (numbers(clusters[f"peak_{axis}"], ".0f") for axis in "xyz")
    cells = {
        "Features": clusters["features"].map(set_title),
        "Region of the peak": clusters["hemi"] + " " + clusters["peak_region"],
        "Corrected p": numbers(clusters["p_corrected"], ".2g"),
        "Area, mm²": numbers(clusters["area_mm2"], ",.0f"),
        "Vertices": numbers(clusters["n_vertices"], ","),
        "Peak r²": numbers(clusters["peak_r2"]),
        "Peak x, y, z": x + ", " + y + ", " + z,
    }
    caption = "Coordinates are in mm, on the template's white surface. No p can be below 1 / (1 + permutations)."
    return Table("Significant clusters", caption, pd.DataFrame(cells), ["maps/clusters.tsv"], labels=2)


def _effects(results: Results, name: str) -> Elements:
    features = FeatureSet.parse(name).maps
    kinds = {"d": f"Cohen's d, {results.case} less {results.control}", "weight": "PLS weight"}
    columns = []
    for statistic, label in kinds.items():
        endings = [statistic_ending(name, statistic, feature=each) for each in features]
        if maps := [values for ending in endings if (values := results.surface_map("maps", ending))]:
            scale = Scale.covering(label, maps, "RdBu_r", ("lower", "higher"))
            titles = [f"{FAMILIES[each].title if each in FAMILIES else each}: {statistic}" for each in features]
            columns.append([Panel(title, values, scale) for title, values in zip(titles, maps, strict=True)])
    if columns:
        yield results.figure(
            f"effects_{name}",
            draw_sheet(results.template, [panel for row in zip(*columns, strict=True) for panel in row], len(columns)),
            f"Effect sizes{' and PLS weights' * (len(columns) > 1)} of {prose(set_title(name))}",
            f"Not thresholded, and adjusted for the covariates. Red is higher in {results.case}."
            + " Weights mean something only where the groups differ." * (len(columns) > 1)
            + " gwc_g20_w500 is gray matter at 20% of the thickness over white matter 500 µm deep."
            * features[0].startswith("gwc"),
            folded=len(features) > 2,
        )


def supervertices(results: Results) -> Elements:
    facts = results.facts["supervertices"]
    if labels := results.surface_map(".", "seg-supervertex_dseg.label"):
        faces = [
            f"{facts[key]:g} faces on the {side}"
            for hemi, side in SIDES.items()
            if (key := f"faces_per_patch_{hemi}") in facts
        ]
        yield results.figure(
            "supervertices",
            draw_sheet(results.template, [Panel(f"{facts['per_hemisphere']:,} a hemisphere", labels)]),
            "The patches that the models read",
            f"Made by the {facts['method']} method, they cover {facts['covered_share']:.1%} of the cortex's vertices."
            + f" A patch has {series(faces)}." * bool(faces)
            + " Colours are arbitrary.",
        )
