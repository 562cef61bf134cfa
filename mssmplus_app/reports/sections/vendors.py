"""Whether the findings hold on each vendor's scanners."""

import pandas as pd

from mssmplus_app.reports import plots
from mssmplus_app.reports.elements import Elements, Finding, Table, Text
from mssmplus_app.reports.figures import draw_sheet
from mssmplus_app.reports.results import Results, rows_of
from mssmplus_app.reports.sections.classification import RANKING, distinct
from mssmplus_app.reports.sections.maps import cluster_panels
from mssmplus_app.reports.wording import estimates, method_title, method_titles, numbers, prose, set_title, with_spread


def vendors(results: Results) -> Elements:
    facts = results.facts["vendors"]
    yield Text(
        f"Each vendor's subset has {facts['subset_cases']:,} {results.case} and {facts['subset_controls']:,} "
        f"{results.control}, so that sample size favours none of them."
    )
    for part in (_maps, _within, _means, _left_out, _predictability):
        yield from part(results)


def _maps(results: Results) -> Elements:
    shares = results.table("vendors/shares.tsv").sort_values("vendor", kind="stable")
    shares = shares.assign(set=shares["features"].map(set_title), folder="vendors/" + shares["folder"])
    percents = 100 * shares.pivot_table("significant_share", "set", "vendor", sort=False)
    by_set = pd.concat(rows for _, rows in shares.groupby("set", sort=False))
    panels = cluster_panels(results, by_set.assign(title=by_set["vendor"] + ", " + by_set["set"]))
    yield results.figure(
        "vendors_clusters",
        draw_sheet(results.template, panels, 3 if percents.shape[1] % 3 == 0 else 2),
        "Significant clusters on each vendor's scanners",
        "Coloured by r², on one scale.",
    )
    picture = plots.bars(percents, "Cortex in significant clusters, %")
    yield results.figure("vendors_shares", picture, "Extent by vendor", "The numbers are in vendors/shares.tsv.")


def _within(results: Results) -> Elements:
    table = distinct(results.table(file := "vendors/metrics.tsv"), "vendor").sort_values("vendor", kind="stable")
    cells = {"Vendor": table["vendor"], "Model": method_titles(table)}
    cells |= {RANKING[name]: with_spread(table[name], table[f"{name}_sd"]) for name in ("auroc", "auprc")}
    cells[RANKING["auroc_balanced"]] = estimates(table, "auroc_balanced")
    caption = "Trained and tested inside each subset: mean ± standard deviation over folds, or a 95% interval."
    yield Table("Classification within each vendor", caption, pd.DataFrame(cells), [file], labels=2)


def _means(results: Results) -> Elements:
    means, tests = results.table("vendors/means.tsv"), results.table("vendors/welch.tsv")
    overall = tests[tests["comparison"] == "all"].set_index("features")["p"]
    panels = {
        f"{set_title(name)}\nWelch's ANOVA: p = {overall[name]:.2g}": dict(list(rows.groupby("vendor")["mean_score"]))
        for name, rows in means.groupby("features", sort=False)
    }
    yield results.figure(
        "vendors_means",
        plots.boxes(panels, "Mean score over the cortex"),
        "Each person's mean score, by vendor",
        "Scores come from the fold in which the person was tested. Both groups are included, so a vendor with more "
        "cases differs for that reason too.",
    )
    cells = {
        "Features": tests["features"].map(set_title),
        "Comparison": tests["comparison"],
        "F or t": numbers(tests["statistic"], ".2f"),
        "p": numbers(tests["p"], ".2g"),
        "Holm's p": numbers(tests["p_holm"], ".2g"),
    }
    caption = "Pairs are tested only where the ANOVA of all vendors is significant."
    yield Table("Welch's tests", caption, pd.DataFrame(cells), ["vendors/welch.tsv"], labels=2, folded=True)


def _left_out(results: Results) -> Elements:
    table = results.table(file := "vendors/left_out_metrics.tsv")
    main = results.main_row(table)
    own = rows_of(table, main)
    worst = own.loc[own["auroc"].idxmin()]
    at_chance = (own["auroc_low"] <= 0.5).any()
    yield Finding(
        f"On a vendor left out of training, {prose(method_title(main['features'], main['model']))} reached an "
        f"AUROC from {worst['auroc']:.2f} ({worst['vendor']}) to {own['auroc'].max():.2f}."
        + " Not every interval excludes chance."
        * bool(at_chance),
        doubtful=at_chance,
    )
    table = distinct(table, "vendor").sort_values("vendor", kind="stable")
    cells = {"Left out": table["vendor"], "Model": method_titles(table)}
    cells |= {
        title: estimates(table, name)
        for name, title in {"auroc": "AUROC", "auprc": "AUPRC", "brier": "Brier score"}.items()
    }
    caption = "Trained on the other vendors. A scanner's shift spares the AUROC, but shows in the Brier score."
    yield Table("Leaving one vendor out", caption, pd.DataFrame(cells), [file], labels=2)


def _predictability(results: Results) -> Elements:
    table = results.table("vendors/predictability.tsv")
    if table.empty:
        return
    states = {"no": "Before harmonisation", "yes": "After harmonisation"}
    table = table.assign(set=table["features"].map(set_title), state=table["harmonized"].map(states))
    areas = table.pivot_table("auroc", "set", "state", sort=False)
    before, after = areas.loc[set_title(results.main_set)]
    yield Finding(
        f"A control's vendor is predicted from {prose(set_title(results.main_set))} with an AUROC of {before:.2f} "
        f"before harmonisation and {after:.2f} after it; chance is 0.5."
        + " The other results are not harmonised (see --harmonize)."
        * (not results.facts["harmonized_column"])
    )
    yield results.figure(
        "vendors_predictability",
        plots.bars(areas, "AUROC for the vendor"),
        "How well the features predict the vendor",
        "A linear model tells one vendor's controls from the others', before and after ComBat over "
        f"{results.facts['vendors']['harmonized_column']}. Means over vendors; vendors/predictability.tsv has each. "
        "Chance is 0.5.",
    )
