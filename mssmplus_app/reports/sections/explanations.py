"""What the models used, and the patches that they read."""

from mssmplus_app.features import SIDES
from mssmplus_app.io.surface_maps import statistic_ending
from mssmplus_app.reports.figures import Panel, Scale, draw_sheet
from mssmplus_app.reports.results import Blocks, Results, Table, Text, rows_of
from mssmplus_app.reports.sections.prediction import scoring_of
from mssmplus_app.reports.wording import VIEW_ORDER, method_title, numbers, series

REGIONS = "explanations/regions.tsv"
REGIONS_SHOWN = 10
PRIMED = (
    " SV-ViT's attention starts from the effect among the training people, so its agreement with the maps is no "
    "independent confirmation."
)


def explanations(results: Results) -> Blocks:
    metrics, question = results.table("classification/metrics.tsv"), results.question
    scoring = scoring_of(metrics)
    if not results.main_row(metrics)[f"{scoring.main}_low"] > scoring.chance:
        yield Text("The model did no better than chance, so these maps may show only noise.", style="warning")
    if panels := explanation_panels(results, "attribution"):
        higher, lower = question.groups or (f"people with {question.more}", "the others")
        caption = (
            f"How much each supervertex raised the score of {higher} above that of {lower}, among test people. This "
            f"shows what a model used, which need not be all that differs. {VIEW_ORDER}"
        )
        yield results.figure("attribution", draw_sheet(results.template, panels), "Attribution", caption)
    if panels := explanation_panels(results, "attention"):
        primed = any(recipe.get("attention_prior") for recipe in results.facts["recipes"].values())
        caption = "The share of the network's attention on each supervertex, averaged over people." + PRIMED * primed
        yield results.figure("attention", draw_sheet(results.template, panels), "Attention", caption)
    yield _leading_regions(results)


def explanation_panels(results: Results, statistic: str) -> list[Panel]:
    """The main feature set's maps, for each model that has them."""
    table, name, maps = results.table(REGIONS), results.main_set, {}
    for model in table["model"].unique():
        if values := results.surface_map("explanations", statistic_ending(name, statistic, model=model)):
            maps[method_title(name, model)] = values
    if statistic == "attention":
        scale = Scale.covering("Share of attention", maps.values(), "Purples")
    else:
        colours = "RdBu_r" if results.question.groups else "PRGn"  # a higher number need not mean more disease
        scale = Scale.covering(_unit(results), maps.values(), colours, ("misleads", "helps"))
    return [Panel(title, values, scale) for title, values in maps.items()]


def _unit(results: Results) -> str:
    return "Log odds" if results.question.groups else f"Units of {results.question.name}"


def _leading_regions(results: Results) -> Table:
    table = results.table(REGIONS)
    main = results.main_row(table)
    top = rows_of(table, main).nlargest(REGIONS_SHOWN, "attribution")
    cells = {
        "Region": top["hemi"] + " " + top["region"].astype(str),
        _unit(results): numbers(top["attribution"], "+.3f"),
    }
    if top["attention"].notna().any():
        cells["Attention"] = numbers(top["attention"], ".1%")
    caption = f"{method_title(main['features'], main['model'])}. These are sums, so large regions gather more."
    return Table("Regions that drove the scores", caption, cells, [REGIONS])


def supervertices(results: Results) -> Blocks:
    facts = results.facts["supervertices"]
    if labels := results.surface_map(".", "seg-supervertex_dseg.label"):
        faces = [
            f"{facts[key]:g} faces on the {side}"
            for hemi, side in SIDES.items()
            if (key := f"faces_per_patch_{hemi}") in facts
        ]
        yield results.figure(
            "supervertices",
            draw_sheet(results.template, [Panel(f"{facts['per_hemisphere']:,} in each hemisphere", labels)]),
            "The patches that the models read",
            f"A supervertex is a patch of cortex. These were made by the {facts['method']} method, and cover "
            f"{facts['covered_share']:.1%} of the cortex's vertices."
            + f" A patch has {series(faces)}." * bool(faces)
            + " The colours mean nothing.",
        )
