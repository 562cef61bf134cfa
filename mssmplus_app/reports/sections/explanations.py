"""What the models used."""

import pandas as pd

from mssmplus_app.io.surface_maps import statistic_ending
from mssmplus_app.reports.elements import Elements, Table, Text
from mssmplus_app.reports.figures import Panel, Scale, draw_sheet
from mssmplus_app.reports.results import Results, rows_of
from mssmplus_app.reports.wording import VIEW_ORDER, method_title, numbers

REGIONS = "explanations/regions.tsv"
REGIONS_SHOWN = 10
PRIMED = (
    " SV-ViT's attention starts from the differences between the training groups, so its agreement with the group maps "
    "is no independent confirmation."
)


def explanations(results: Results) -> Elements:
    if results.main_row(results.table("classification/metrics.tsv"))["auroc_low"] <= 0.5:
        yield Text("The model did no better than chance, so these maps may show only noise.", style="warning")
    if panels := explanation_panels(results, "attribution"):
        yield results.figure(
            "attribution",
            draw_sheet(results.template, panels),
            "Attribution",
            f"How much each supervertex raised the score of {results.case} above that of {results.control}, in test "
            f"people. It shows what a model used, which need not be all that differs. {VIEW_ORDER}",
        )
    if panels := explanation_panels(results, "attention"):
        primed = any(recipe.get("attention_prior") for recipe in results.facts["recipes"].values())
        yield results.figure(
            "attention",
            draw_sheet(results.template, panels),
            "Attention",
            "The share of the network's attention on each supervertex, averaged over both groups." + PRIMED * primed,
        )
    yield _regions(results)


def explanation_panels(results: Results, statistic: str) -> list[Panel]:
    """The main feature set's maps, for each model that has them."""
    table, name, maps = results.table(REGIONS), results.main_set, {}
    for model in table["model"].unique():
        if values := results.surface_map("explanations", statistic_ending(name, statistic, model=model)):
            maps[method_title(name, model)] = values
    if not maps:
        return []
    if statistic == "attribution":
        scale = Scale.covering("Log odds", maps.values(), "RdBu_r", ("lower", "higher"))
    else:
        scale = Scale.covering("Share of attention", maps.values(), "Purples")
    return [Panel(title, values, scale) for title, values in maps.items()]


def _regions(results: Results) -> Table:
    table = results.table(REGIONS)
    main = results.main_row(table)
    own = rows_of(table, main)
    top = own.nlargest(REGIONS_SHOWN, "attribution")
    cells = {"Region": top["hemi"] + " " + top["region"], "Attribution, log odds": numbers(top["attribution"], "+.3f")}
    if top["attention"].notna().any():
        cells["Attention"] = numbers(top["attention"], ".1%")
    caption = f"{method_title(main['features'], main['model'])}. These are sums, so large regions gather more."
    return Table(
        "Regions that drove the scores", caption, pd.DataFrame(cells), [REGIONS, "explanations/supervertices.tsv"]
    )
