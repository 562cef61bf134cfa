"""Which features matter, and whether the findings hold on other scanners and at other sites."""

import pandas as pd

from mssmplus_app.features import FAMILIES
from mssmplus_app.messages import count
from mssmplus_app.recipes import model_title
from mssmplus_app.reports import plots
from mssmplus_app.reports.figures import draw_sheet
from mssmplus_app.reports.results import Blocks, Finding, Headline, Results, Table, Text, rows_of
from mssmplus_app.reports.sections.maps import cluster_panels
from mssmplus_app.reports.sections.prediction import CLASSES, distinct, scoring_of
from mssmplus_app.reports.wording import (
    NOTHING,
    column_title,
    estimates,
    headline_score,
    method_prose,
    method_title,
    method_titles,
    number,
    numbers,
    prose,
    series,
    set_title,
)


def _stands_alone(results: Results) -> bool:
    """Whether the first screen has room for an experiment's finding."""
    return not (results.has("maps") or results.has("classification"))


def sweep(results: Results) -> Blocks:
    every = results.table(file := "sweep/metrics.tsv")
    scoring = scoring_of(every)
    yield Text(
        "It was chosen as the best of many on these same people. Confirm it on others before you report its score.",
        lead="The winner's score is optimistic.",
        style="warning",
    )
    for model, table in every.groupby("model", sort=False):
        best, title = table.loc[table["rank"].idxmin()], model_title(model)
        rival = prose(set_title(best["baseline_features"]))
        yield Finding(
            f"Of {count(len(table), 'combination')} of features, {method_prose(best)} ranked first, with an optimistic "
            f"{scoring.title} of {best[scoring.main]:.2f}. "
            + f"Against {rival} alone, {scoring.gap(best)}. " * (best["features"] != best["baseline_features"])
            + f"The number of others that are not clearly worse is {(table['gap_to_best_high'] >= 0).sum() - 1}.",
            first=_stands_alone(results),
        )
        single = table[table["features"].isin(FAMILIES)]
        picture = plots.forest(
            single, single["features"].map(set_title).tolist(), {scoring.main: scoring.title}, [scoring.chance]
        )
        caption = "Means over folds, with 95% intervals. The dotted line is chance."
        yield results.figure(f"sweep_{model}", picture, f"Each feature alone: {title}", caption)
        cells = {"Rank": numbers(table["rank"], "d"), "Features": table["features"].map(set_title)}
        cells |= {label: estimates(table, name) for name, label in scoring.titles.items() if name != scoring.balanced}
        gains, gaps = (estimates(table, name, "+.3f") for name in (f"delta_{scoring.main}", "gap_to_best"))
        cells[f"Δ {scoring.title} from {rival}"] = gains.mask(table["features"] == table["baseline_features"], NOTHING)
        cells[f"Δ {scoring.title} from the best"] = gaps.mask(table["rank"] == 1, NOTHING)
        yield Table(f"Ranking: {title}", "The differences are paired, and all have 95% intervals.", cells, [file], 2)


def ablation(results: Results) -> Blocks:
    table = results.table(file := "ablation/metrics.tsv").copy()
    scoring = scoring_of(table)
    deltas = {f"delta_{name}": f"Δ {title}" for name, title in scoring.titles.items()}
    table.loc[table.index[0], list(deltas)] = None  # the first family has nothing to differ from
    added, removed = (table[table["kind"] == kind] for kind in ("add", "remove"))
    method = prose(method_title(removed["baseline_features"].iloc[0], removed["model"].iloc[0]))
    missed = removed.loc[(removed[f"delta_{scoring.main}_high"] < 0) & removed["warning"].isna(), "change"]
    text = (
        f"{method} did clearly worse {series(missed)}"
        if len(missed)
        else f"no single part of {method} was clearly missed"
    )
    yield Finding(f"In the ablation, {text}.", doubtful=missed.empty, first=_stands_alone(results))
    for row in table.dropna(subset="warning").itertuples():
        yield Finding(f"Do not rely on the step “{row.change}”. {row.warning}", doubtful=True)
    yield results.figure(
        "ablation",
        plots.forest(removed, removed["change"].tolist(), deltas, [0] * len(deltas)),
        f"What {method} loses without each part",
        "Paired differences from the whole model, with 95% intervals. Without supervertices, patches ignore anatomy.",
    )
    for rows, title, baseline in ((added, "Adding", "the row above"), (removed, "Removing", "the whole model")):
        cells = {"Step": rows["change"]}
        for name in (scoring.main, list(scoring.titles)[-1]):
            cells[scoring.titles[name]] = estimates(rows, name)
            cells[deltas[f"delta_{name}"]] = estimates(rows, f"delta_{name}", "+.3f")
        yield Table(
            f"{title} one part at a time", f"Differences are from {baseline}, with 95% intervals.", cells, [file]
        )


def leave_out(results: Results) -> Blocks:
    table = results.table(file := "leave_out/metrics.tsv")
    what = column_title(table["variable"].iloc[0])
    if results.has("leave_out/overall.tsv") and len(overall := results.table("leave_out/overall.tsv")):
        main, scoring = results.main_row(overall), scoring_of(overall)
        yield Headline(headline_score(main[scoring.main]), f"mean {scoring.title} on a {what} that was left out")
    yield from _left_out(results, table, what, file, first=_stands_alone(results))


def _left_out(results: Results, table: pd.DataFrame, what: str, file: str, *, first: bool) -> Blocks:
    """``table`` has metrics for each ``value`` that was left out, and a ``note`` where it was too small."""
    scoring, small = scoring_of(table), table.dropna(subset="note").drop_duplicates("value")
    if (table := table[table["note"].isna()]).empty:
        return
    own = rows_of(table, main := results.main_row(table))
    worst, at_chance = own.sort_values(scoring.main).iloc[0], not (own[f"{scoring.main}_low"] > scoring.chance).all()
    yield Finding(
        f"On a {what} that was left out of training, {method_prose(main)} reached {scoring.title} "
        f"{number(worst[scoring.main], '.2f')} ({worst['value']}) to {number(own[scoring.main].max(), '.2f')}."
        + " Not every interval excludes chance."
        * at_chance,
        doubtful=at_chance,
        first=first,
    )
    table = distinct(table, "value").sort_values("value", kind="stable")
    cells = {"Left out": table["value"], "Model": method_titles(table), "People": numbers(table["n"], ",")}
    cells |= scoring.cells(table) | ({"Brier score": estimates(table, "brier")} if scoring is CLASSES else {})
    caption = (
        f"Everyone of that {what} was scored by a model that was trained on all the others. A scanner that shifts "
        f"every score alike leaves the {scoring.title} as it is, but shows in the last column, where lower is better."
        + f" Too small to score: {series(f'{row.value} ({row.n:,})' for row in small.itertuples())}."
        * bool(len(small))
    )
    yield Table(f"Leaving one {what} out", caption, cells, [file], labels=2)


def vendors(results: Results) -> Blocks:
    yield from _matched_subsets(results)
    yield Text("The results below use all of a vendor's people, and not only the subsets.", lead="Whole cohort.")
    table = results.table(file := "vendors/left_out_metrics.tsv").rename(columns={"vendor": "value"})
    yield from _left_out(results, table.assign(note=None), "vendor", file, first=_stands_alone(results))
    yield from _mean_scores(results)
    yield from _predictability(results)


def _matched_subsets(results: Results) -> Blocks:
    facts, (case, control) = results.facts["vendors"], results.question.groups
    subset = f"{facts['subset_cases']:,} {case} and {facts['subset_controls']:,} {control}"
    yield Text(
        f"The vendors with enough cases and controls are {series(facts['vendors'])}. To compare them fairly, {subset} "
        "were drawn from each. So few people show less than the whole cohort does: compare the vendors with each other "
        "here, and not with the main results.",
        lead="Matched subsets.",
    )
    shares = results.table("vendors/shares.tsv").sort_values("vendor", kind="stable")
    shares = shares.assign(set=shares["features"].map(set_title), folder="vendors/" + shares["folder"])
    by_set = pd.concat(rows for _, rows in shares.groupby("set", sort=False))
    panels = cluster_panels(results, by_set.assign(title=by_set["vendor"] + ", " + by_set["set"]))
    if shares["n_clusters"].any():
        caption = (
            f"Where {case} and {control} differ when only the {subset} of one vendor are analysed. The colour is the "
            "strength of the effect, r². A finding that does not depend on the scanner lies in the same place for all."
        )
        picture = draw_sheet(results.template, panels, 3 if shares["vendor"].nunique() % 3 == 0 else 2)
        yield results.figure("vendors_clusters", picture, "Significant clusters in each vendor's subset", caption)
    else:
        yield Text(f"No vendor's subset of {subset} shows a significant cluster.")
    table = distinct(results.table("vendors/metrics.tsv"), "vendor").sort_values("vendor", kind="stable")
    cells = {"Vendor": table["vendor"], "Model": method_titles(table), "People": numbers(table["n"], ",")}
    caption = "Each model is cross-validated inside one vendor's subset. The scores have 95% intervals."
    files = ["vendors/metrics.tsv", "vendors/shares.tsv"]
    yield Table("Scores in each vendor's subset", caption, cells | CLASSES.cells(table), files, labels=2)


def _mean_scores(results: Results) -> Blocks:
    means, tests = results.table("vendors/means.tsv"), results.table("vendors/welch.tsv")
    overall = tests[tests["comparison"] == "all"].set_index("features")["p"]
    means = means.assign(x=means["vendor"], y=means["mean_score"], group=results.group_names(means["label"]))
    panels = {
        f"{set_title(name)} (p = {overall[name]:.2g})": rows.assign(y_label="Mean score over the cortex")
        for name, rows in means.groupby("features", sort=False)
    }
    yield results.figure(
        "vendors_means",
        plots.scatters(panels, "", results.colours),
        "Does a scanner shift the measurements?",
        f"Each point is one of {count(means['participant_id'].nunique(), 'person', 'people')}: their features, "
        "standardised, joined into one score and averaged over the cortex. Diamonds are means. If scanners did not "
        "matter, each group's line would be level. The p is from Welch's ANOVA of the vendors with both groups "
        "together, so a vendor with more cases differs for that reason too.",
    )
    cells = {
        "Features": tests["features"].map(set_title),
        "Vendors compared": tests["comparison"],
        "F or t": numbers(tests["statistic"], ".2f"),
        "p": numbers(tests["p"], ".2g"),
        "Holm's p": numbers(tests["p_holm"], ".2g"),
    }
    caption = "Pairs of vendors are tested only where the ANOVA of all vendors is significant."
    yield Table("Welch's tests of that shift", caption, cells, ["vendors/welch.tsv"], labels=2, folded=True)


def _predictability(results: Results) -> Blocks:
    table = results.table("vendors/predictability.tsv")
    if table.empty:
        return
    states = {"no": "Before harmonisation", "yes": "After harmonisation"}
    table = table.assign(set=table["features"].map(set_title), state=table["harmonized"].map(states))
    areas = table.pivot_table("auroc", "set", "state", sort=False)
    before, after = areas.loc[set_title(results.main_set)]
    yield Finding(
        f"A control's vendor can be told from {prose(set_title(results.main_set))} with an AUROC of {before:.2f} "
        f"before harmonisation and {after:.2f} after it; chance is 0.5."
        + " The other results are not harmonised (see --harmonize)."
        * (not results.facts["harmonized_column"])
    )
    yield results.figure(
        "vendors_predictability",
        plots.bars(areas, "AUROC for the vendor"),
        "Can the vendor be told from the features?",
        "A linear model tries to tell one vendor's controls from the other controls, and the bars are its mean AUROC "
        "over the vendors. At 0.5 the features hold no trace of the scanner, and at 1 they give it away. Harmonisation "
        f"is ComBat over {column_title(results.facts['vendors']['harmonized_column'])}.",
    )
