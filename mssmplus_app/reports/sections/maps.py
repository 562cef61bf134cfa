"""Where on the cortex the effect lies, and each region's values."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from mssmplus_app.features import FAMILIES, SIDES, Family, FeatureSet
from mssmplus_app.io.surface_maps import statistic_ending
from mssmplus_app.messages import count, listing
from mssmplus_app.reports import plots
from mssmplus_app.reports.brain import family_colours
from mssmplus_app.reports.figures import STRENGTH, Panel, Scale, draw_sheet, draw_square
from mssmplus_app.reports.results import Blocks, Finding, Headline, Results, Table, Text
from mssmplus_app.reports.wording import (
    FAMILY_OF,
    VIEW_ORDER,
    capital,
    column_series,
    map_title,
    numbers,
    prose,
    series,
    set_title,
)

Sides = Mapping[str, np.ndarray]
RED = "Red is the direction that a measure takes in Alzheimer's disease, and blue is the opposite."
MOST_CLUSTERS, MOST_REGIONS = 24, 40  # in a plot


def effects(results: Results) -> Blocks:
    summary, clusters = results.table("maps/summary.tsv"), results.table("maps/clusters.tsv")
    own = clusters[clusters["features"] == results.main_set]
    yield from _findings(results, summary.set_index("features"), own)
    if len(own):
        yield from _opening(results)
    yield from _significant(results, summary, clusters)
    if len(own):
        yield from _cluster_plots(results, own)
    sets = {name: set(FeatureSet.parse(name).families) for name in summary["features"]}
    for name, families in sets.items():
        if not any(families < others for others in sets.values()):  # a larger set shows the same effect sizes
            yield from _effect_sizes(results, name)
    if results.question.record["change"]:
        yield from _yearly_change(results)


def _findings(results: Results, summary: pd.DataFrame, clusters: pd.DataFrame) -> Blocks:
    name, effect = results.main_set, results.question.effect
    title, share = prose(set_title(name)), summary.loc[name, "significant_share"]
    others = [
        f"{row.significant_share:.1%} with {prose(set_title(row.Index))}" for row in summary.drop(name).itertuples()
    ]
    rest = f" ({series(others)})" * bool(others)
    yield Headline(f"{share:.1%}", f"of the cortex is significant with {title}{rest}")
    if clusters.empty:
        text = f"With {title}, no cluster was found in which {effect}. That does not show that there is no effect."
        yield Finding(text, doubtful=True, first=True)
    else:
        largest = clusters.loc[clusters["area_mm2"].idxmax()]
        place = f"the largest, which peaks in the {SIDES[largest['hemi']]} {largest['peak_region']}"
        changes = _changes(results, largest["direction"])
        yield Finding(
            f"{capital(effect)} in {count(len(clusters), 'cluster')}. "
            f"In {place if len(clusters) > 1 else place.replace('the largest', 'this cluster')}, "
            f"{results.question.direction(changes) if changes else 'the direction varies from place to place'}.",
            first=True,
        )
    if (effective := results.facts["maps"]["effective_people"]) < (people := results.facts["maps"]["people"]) * 0.7:
        yield Finding(
            f"The covariates go with the outcome, so the maps of these {people:,} people are only as precise as those "
            f"of {effective:,.0f} in whom they do not.",
            doubtful=True,
        )


def _changes(results: Results, direction: str) -> str:
    """From "gwc higher, thickness lower, sulc mixed" to "less contrast and thinner cortex"."""
    asked, words = results.question.record, []
    for name, way in (entry.split() for entry in direction.split(", ") if not entry.endswith("mixed")):
        if not (family := FAMILIES.get(name)):
            words.append(f"a {way} PLS {name}")
        elif asked["change"] and not asked["interaction"]:  # slower thinning must not read as growth
            usual = {1: "higher", -1: "lower", 0: way}[family.direction]
            words.append(f"{'more' if way == usual else 'less'} change towards {_named(family, usual)}")
        else:
            words.append(_named(family, way))
    return series(words) if words else ""


def _named(family: Family, way: str) -> str:
    """What "higher" or "lower" means. Three families are a contrast, so the words say which."""
    return getattr(family, way).replace("contrast", family.noun)


def _effect_map(results: Results, feature: str, statistic: str = "d", features: str = "") -> Sides | None:
    return results.surface_map("maps", statistic_ending(features or results.main_set, statistic, feature=feature))


def effect_panels(results: Results, name: str, features: list[str], statistic: str = "d") -> list[Panel]:
    """Signed maps of a feature set with one limit, and with each family's own colours and words."""
    maps = {each: values for each in features if (values := _effect_map(results, each, statistic, name))}
    label = results.question.effect_size if statistic == "d" else "PLS weight"
    scales = {
        family: Scale.covering(label, maps.values(), family_colours(family), (family.lower, family.higher))
        for family in dict.fromkeys(map(FAMILY_OF.__getitem__, maps))
    }
    return [Panel(map_title(each), values, scales[FAMILY_OF[each]]) for each, values in maps.items()]


def _cluster_numbers(results: Results) -> Sides:
    return results.surface_map("maps", f"desc-{results.main_set}_dseg.label") or {}


def _clearest_map(results: Results, inside: Sides) -> str:
    """Of the main set's families, the map with the largest effect in these vertices."""

    def size(feature: str) -> float:
        values = _effect_map(results, feature) or {}
        return abs(sum(side[inside[hemi]].sum() for hemi, side in values.items()))

    return max((FAMILIES[name].middle_map for name in FeatureSet.parse(results.main_set).families), key=size)


def _opening(results: Results) -> Blocks:
    inside = {hemi: numbers > 0 for hemi, numbers in _cluster_numbers(results).items()}
    feature = _clearest_map(results, inside)
    for panel in effect_panels(results, results.main_set, [feature]):
        masked = {hemi: np.where(inside[hemi], values, np.nan) for hemi, values in panel.values.items()}
        picture = draw_square(results.template, Panel("", masked, panel.scale))
        red = " Red is as in Alzheimer's disease." * bool(FAMILY_OF[feature].direction)
        caption = f"The effect on {FAMILY_OF[feature].noun} inside the significant clusters.{red}"
        yield results.figure("overview", picture, "The effect and its direction", caption, opening=True)


def cluster_panels(results: Results, summary: pd.DataFrame) -> list[Panel]:
    """r² inside significant clusters, on one scale, for each row of a summary with a ``folder`` and a ``title``."""
    maps = {}
    for row in summary.itertuples():
        r2, corrected = (
            results.surface_map(row.folder, statistic_ending(row.features, name)) for name in ("r2", "logpcorr")
        )
        if r2 and corrected:
            extent = f"{row.significant_share:.1%} of the cortex" if row.n_clusters else "no cluster"
            maps[f"{row.title}: {extent}"] = {hemi: np.where(corrected[hemi] > 0, r2[hemi], np.nan) for hemi in r2}
    scale = Scale.covering("r²", maps.values(), STRENGTH)
    return [Panel(title, values, scale) for title, values in maps.items()]


def _significant(results: Results, summary: pd.DataFrame, clusters: pd.DataFrame) -> Blocks:
    alpha, is_tfce = results.settings["alpha"], results.facts["maps"]["correction"] == "tfce"
    panels = cluster_panels(results, summary.assign(folder="maps", title=summary["features"].map(set_title)))
    what = "Vertices whose threshold-free cluster enhancement (TFCE) has" if is_tfce else "Clusters with"
    yield results.figure(
        "clusters",
        draw_sheet(results.template, panels),
        f"Where {results.question.effect}",
        f"{what} a corrected p of at most {alpha:g}. The colour is r², which shows the effect's strength but not its "
        "direction. "
        + "Several maps are fitted together on these people, which raises r² by chance alone, so compare feature sets "
        "by their significant area. " * (len(FeatureSet.parse(results.main_set).maps) > 1) + VIEW_ORDER,
    )
    cells = {
        "Features": summary["features"].map(set_title),
        "Clusters": numbers(summary["n_clusters"], ","),
        "Cortex in clusters": numbers(summary["significant_share"], ".1%"),
        f"Cortex at a false discovery rate of {alpha:g}": numbers(summary["fdr_share"], ".1%"),
        "Masked vertices": numbers(summary["n_masked_vertices"], ","),
    }
    caption = "Shares are of the tested area. Masked vertices could not be tested, as where someone has no value."
    yield Table("Extent of the effect", caption, cells, ["maps/summary.tsv"])
    if len(clusters):
        yield _cluster_table(results, clusters, is_tfce)


def _cluster_table(results: Results, clusters: pd.DataFrame, is_tfce: bool) -> Table:
    x, y, z = (numbers(clusters[f"peak_{axis}"], ".0f") for axis in "xyz")
    cells = {
        "Features": clusters["features"].map(set_title),
        "Cluster": numbers(clusters["cluster"], "d"),
        "Peak": clusters["hemi"] + " " + clusters["peak_region"],
        "Regions covered": clusters["regions"].fillna("").map(lambda each: listing(each.split(", "), 4)),
        "Direction": clusters["direction"].map(lambda each: _changes(results, each) or "mixed"),
        "Corrected p": numbers(clusters["p_corrected"], ".2g"),
        "Area, mm²": numbers(clusters["area_mm2"], ",.0f"),
        "Peak r²": numbers(clusters["peak_r2"]),
        "Peak x, y, z": x + ", " + y + ", " + z,
    }
    caption = (
        f"Read a direction as: {results.question.direction('…')}. "
        + "A cluster is a connected piece of significant vertices, and its p is the smallest in it. " * is_tfce
        + "Coordinates are in mm, on the template's white surface. The smallest possible p is "
        f"{1 / (1 + results.settings['permutations']):.2g}."
    )
    return Table("Significant clusters", caption, cells, ["maps/clusters.tsv"], labels=5)


def _cluster_plots(results: Results, clusters: pd.DataFrame) -> Blocks:
    asked, means, labels = results.question.record, results.table("maps/cluster_means.tsv"), _cluster_numbers(results)
    shown = clusters[: MOST_CLUSTERS if asked["change"] or asked["interaction"] else 4]
    (people, x_label), panels = _plotted_people(results, means), {}
    for row in shown.itertuples():
        feature = _clearest_map(results, {hemi: side == row.cluster for hemi, side in labels.items()})
        y, family = means[f"{row.features}_cluster{row.cluster}_{feature}"], FAMILY_OF[feature]
        if asked["change"]:
            y = y - y.groupby(means["participant_id"]).transform("first")
        y_label = f"{'Change in ' + family.noun if asked['change'] else family.title}{_unit(family)}"
        panels[f"{row.cluster}: {row.hemi} {row.peak_region}"] = people.assign(y=y, y_label=y_label)
    if asked["change"]:
        picture, title = plots.trajectories(panels, results.colours, with_trend=True), "Trajectories in the clusters"
        marks = "A thin line is one person's change since their first scan, and a thick line is the average course."
    else:
        picture, title = plots.scatters(panels, x_label, results.colours), "Each person's mean in the clusters"
        marks = "A point is a person, a diamond is a mean, and a straight line is a least-squares fit."
    caption = (
        f"{marks} Each panel shows the measure with the largest effect there, without any adjustment for covariates. "
        "The clusters were chosen on these same people, so the plots overstate the effect. Every cluster's values are "
        "in maps/cluster_means.tsv."
    )
    yield results.figure("cluster_means", picture, title, caption)


def _unit(family: Family) -> str:
    """For an axis, after the family's name. A ratio is easily read the wrong way round."""
    return f", {family.unit}" if family.unit else f" (higher: {family.higher})"


def _plotted_people(results: Results, means: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """Each scan's ``x`` and ``group`` in the plots of clusters, and what ``x`` is."""
    question, moderator = results.question, results.question.record["interaction"]
    groups = results.group_names(means["label"])
    x, x_label = (groups, "") if question.groups else (means["label"], capital(question.name))
    if stages := question.record.get("stages"):
        x, x_label = pd.Series(pd.Categorical.from_codes(means["label"].astype(int), stages), means.index), ""
    if question.record["change"]:
        groups = groups if question.groups else x.astype(str) if stages else _halves(x, question.name)
        groups = groups + ", " + _halves(means["moderator"], moderator) if moderator else groups
        means = means.assign(years=means["years"] - means["years"].groupby(means["participant_id"]).transform("first"))
    elif moderator and question.groups:
        x, x_label = means["moderator"], moderator
        x = x.astype(str).str.removesuffix(".0") if x.nunique() <= 3 else x
    elif moderator:
        groups = _halves(means["moderator"], moderator)
    return means.filter(["participant_id", "years"]).assign(x=x, group=groups), x_label


def _halves(values: pd.Series, name: str) -> pd.Series:
    """Two names to colour people by."""
    if values.nunique() <= 2:
        return f"{name} " + values.astype(str).str.removesuffix(".0")
    middle = min(values.median(), values[values < values.max()].max())
    return (values > middle).map({True: f"{name} above {middle:.3g}", False: f"{name} up to {middle:.3g}"})


def _effect_sizes(results: Results, name: str) -> Blocks:
    feature_set, covariates = FeatureSet.parse(name), results.facts["maps"]["covariates"]
    families, title = [FAMILIES[family] for family in feature_set.families], prose(set_title(name))
    colours = RED + " Purple and green are used where that direction is unknown." * any(
        not family.direction for family in families
    )
    if panels := effect_panels(results, name, list(feature_set.maps)):
        caption = (
            "These maps show every vertex, whether or not it is significant"
            + f", with {column_series(covariates)} held equal" * bool(covariates)
            + f". {colours} {' '.join(f'{family.title}: {family.description}' for family in families)}"
            + " A contrast map's title gives its two depths: in the gray matter, as a share of the thickness, and in "
            "the white matter." * any(len(family.maps) > 1 for family in families)
        )
        picture = draw_sheet(results.template, panels, min(len(panels), 2))
        yield results.figure(f"effects_{name}", picture, f"Effect sizes of {title}", caption)
    if len(panels := effect_panels(results, name, list(feature_set.maps), "weight")) > 1:
        caption = (
            "Partial least squares (PLS) joins the maps at each vertex with these weights. They mean something only "
            f"inside the clusters. {colours}"
        )
        picture = draw_sheet(results.template, panels, 2)
        yield results.figure(f"weights_{name}", picture, f"PLS weights of {title}", caption, folded=True)


def _yearly_change(results: Results) -> Blocks:
    groups, panels = results.question.groups, []
    statistics = dict(zip(groups, ("casechange", "controlchange"), strict=True)) if groups else {"All": "meanchange"}
    for family in (FAMILIES[name] for name in FeatureSet.parse(results.main_set).families):
        feature = family.middle_map
        maps = {who: values for who, name in statistics.items() if (values := _effect_map(results, feature, name))}
        label = f"Change per year{f', {family.unit}' * bool(family.unit)}"
        scale = Scale.covering(label, maps.values(), family_colours(family), (family.lower, family.higher))
        panels += [Panel(f"{who}: {prose(map_title(feature))}", values, scale) for who, values in maps.items()]
    if panels:
        caption = f"People with longer follow-up count for more. Nothing is held equal or tested here. {RED}"
        picture = draw_sheet(results.template, panels, len(statistics))
        yield results.figure("yearly_change", picture, "Mean yearly change" + " in each group" * bool(groups), caption)


def regions(results: Results) -> Blocks:
    facts, has_scores = results.facts["regions"], results.has("regions/deviations.tsv")
    reference = count(facts["n_controls"], "control" if facts["reference"] == "controls" else "scan")
    yield Finding(
        f"The file regions/means.tsv holds the mean of each map in {count(facts['n_regions'], 'region')}, for "
        f"{count(facts['n_scans'], 'scan')}. "
        + (
            f"The file regions/deviations.tsv holds the same as z-scores against {reference}"
            + f", with {column_series(facts['covariates'])} held equal" * bool(facts["covariates"])
            if has_scores
            else "There are no z-scores"
        )
        + ".",
        first=not (results.has("maps") or results.has("classification")),
    )
    yield Text(
        f"The atlas is {series(facts['atlas'])}. The tables describe single people, so this page does not hold them."
    )
    yield from (Text(note, "Note.") for note in facts["notes"])
    yield from _region_plot(results, has_scores and results.people["group"].nunique() > 1)


def _region_plot(results: Results, as_scores: bool) -> Blocks:
    table = results.table(f"regions/{'deviations' if as_scores else 'means'}.tsv")
    people = results.people[["participant_id", "session_id", "group"]].merge(table, on=["participant_id", "session_id"])
    families = [FAMILIES[name] for name in FeatureSet.parse(results.main_set).families]
    panels = {}
    for family in [each for each in families if each.direction][:3] or families[:3]:
        columns = people.filter(regex=f"^{family.middle_map}_[LR]_")
        names = columns.columns.str[len(family.middle_map) + 3 :]
        title = f"{family.title}, z-score (higher: {family.higher})" if as_scores else family.title + _unit(family)
        panels[title] = columns.T.groupby(names, sort=False).mean().T.iloc[:, :MOST_REGIONS]
    if all(each.size for each in panels.values()):
        caption = (
            "The median and the middle half of the people, for the mean of a region's two sides. A person counts once, "
            f"and at most {MOST_REGIONS} regions are shown. No test is made here."
        )
        picture = plots.ranges(panels, people["group"], results.colours)
        yield results.figure("regions", picture, "Values in each region", caption)
