"""Which features matter: the sweep and the ablation."""

import pandas as pd

from mssmplus_app.features import FAMILIES
from mssmplus_app.messages import count
from mssmplus_app.models.recipes import MODELS
from mssmplus_app.reports import plots
from mssmplus_app.reports.elements import Elements, Finding, Table, Text
from mssmplus_app.reports.results import Results
from mssmplus_app.reports.sections.classification import DELTAS, RANKING
from mssmplus_app.reports.wording import estimates, method_title, numbers, prose, series, set_title


def sweep(results: Results) -> Elements:
    yield Text(
        "It was chosen as the best of many on these same people. Confirm it on others before you report its score.",
        lead="The winner's score is optimistic.",
        style="warning",
    )
    for model, table in results.table("sweep/metrics.tsv").groupby("model", sort=False):
        best, title = table.loc[table["rank"].idxmin()], MODELS[model].title
        close = (table["auroc"] >= best["auroc_low"]).sum() - 1
        yield Finding(
            f"Of {count(len(table), 'combination')} of features, {prose(method_title(best['features'], model))} ranked "
            f"first (AUROC {best['auroc']:.2f}, which is optimistic), with {count(close, 'other')} inside its interval."
        )
        single = table[table["features"].isin(FAMILIES)]
        single = single.set_index(single["features"].map(set_title))
        names = {name: RANKING[name] for name in ("auroc", "auprc")}
        spreads = pd.DataFrame({label: single[f"{name}_sd"] for name, label in names.items()})
        yield results.figure(
            f"sweep_{model}",
            plots.bars(single[list(names)].rename(columns=names), "Mean over folds", spreads),
            f"Each feature alone: {title}",
            f"Lines are the SD over folds. Chance is 0.5 for AUROC and {best['prevalence']:.2f} for AUPRC.",
        )
        cells = {"Rank": numbers(table["rank"], "d"), "Features": table["features"].map(set_title)}
        cells |= {label: estimates(table, name) for name, label in RANKING.items()}
        yield Table(f"Ranking: {title}", "With 95% intervals.", pd.DataFrame(cells), ["sweep/metrics.tsv"], labels=2)


def ablation(results: Results) -> Elements:
    table = results.table(file := "ablation/metrics.tsv").copy()
    table.loc[table.index[0], list(DELTAS)] = None  # the first family has nothing to differ from
    added, removed = (table[table["kind"] == kind] for kind in ("add", "remove"))
    method = prose(method_title(removed["baseline_features"].iloc[0], removed["model"].iloc[0]))
    missed = removed.loc[removed["delta_auroc_high"] < 0, "change"]
    if len(missed):
        yield Finding(f"In the ablation, {method} did clearly worse {series(missed)}.")
    else:
        yield Finding(f"In the ablation, no single part of {method} was clearly missed.", doubtful=True)
    yield results.figure(
        "ablation",
        plots.forest(removed, removed["change"].tolist(), DELTAS, (0, 0, 0)),
        f"What {method} loses without each part",
        "Paired differences from the whole, with 95% intervals. Without supervertices, patches ignore anatomy.",
    )
    for rows, title, baseline in ((added, "Adding", "the row above"), (removed, "Removing", "the whole")):
        cells = {"Step": rows["change"]}
        for name in ("auroc", "auprc"):
            cells[RANKING[name]] = estimates(rows, name)
            cells[DELTAS[f"delta_{name}"]] = estimates(rows, f"delta_{name}", "+.3f")
        caption = f"Differences are from {baseline}, with 95% intervals."
        yield Table(f"{title} one part at a time", caption, pd.DataFrame(cells), [file])
