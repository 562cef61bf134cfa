"""How well the groups were told apart, in cross-validation or in an external test."""

import pandas as pd

from mssmplus_app.messages import count
from mssmplus_app.models.card import SEEN
from mssmplus_app.reports import plots
from mssmplus_app.reports.elements import Elements, Finding, Headline, Table, Text
from mssmplus_app.reports.results import Results, rows_of
from mssmplus_app.reports.sections.applied import probabilities
from mssmplus_app.reports.wording import (
    estimate,
    estimates,
    method_title,
    method_titles,
    numbers,
    prose,
    series,
    set_title,
    with_spread,
)

RANKING = {"auroc": "AUROC", "auroc_balanced": "Balanced AUROC", "auprc": "AUPRC"}
DELTAS = {f"delta_{name}": f"Δ {title}" for name, title in RANKING.items()}
DECISIONS = {"sensitivity": "Sensitivity", "specificity": "Specificity", "brier": "Brier score"}


def scores(results: Results) -> Elements:
    metrics = results.table("classification/metrics.tsv")
    main, external = results.main_row(metrics), "model" in results.facts
    kind = "external" if external else "cross-validated"
    yield Headline(f"{main['auroc']:.2f}", f"{kind} AUROC of {prose(method_title(main['features'], main['model']))}")
    if results.facts["covariates"]:
        yield Headline(f"{main['auroc_balanced']:.2f}", f"AUROC with {series(results.facts['covariates'])} balanced")
    yield _verdict(results, main, "On these people" if external else "In cross-validation")
    yield from _comparisons(results, main, metrics)
    yield from _evaluation(results, "classification")
    if results.has("classification/training.tsv") and len(history := results.table("classification/training.tsv")):
        yield results.figure(
            "training",
            plots.losses(dict(list(history.groupby(method_titles(history), sort=False)))),
            "Training curves",
            "One pair of lines for each fold. Validation people are few, so their loss differs between folds.",
            folded=True,
        )


def holdout(results: Results) -> Elements:
    who = "people with {} = {}".format(*results.settings["holdout"])
    yield Text(f"The {who} took no part in any fit. The saved models scored them once.")
    if results.has("holdout/metrics.tsv"):
        yield _verdict(results, results.main_row(results.table("holdout/metrics.tsv")), f"On the held-out {who}")
        yield from _evaluation(results, "holdout")
    else:
        yield Finding(f"The held-out {who} are all of one group, so they are scored but not evaluated.", doubtful=True)
        yield from probabilities(results, "holdout")


def _verdict(results: Results, row: pd.Series, where: str) -> Finding:
    who, groups = (
        f"{where}, {prose(method_title(row['features'], row['model']))}",
        f"{results.case} from {results.control}",
    )
    style = ".3f" if row["auroc_low"] > 0.98 else ".2f"  # lest rounding make it "1.00 to 1.00"
    area = f"AUROC {row['auroc']:{style}}, 95% interval {row['auroc_low']:{style}} to {row['auroc_high']:{style}}"
    if row["auroc_low"] <= 0.5:
        return Finding(f"{who} did not tell {groups} better than chance, which is 0.5 ({area}).", doubtful=True)
    if row["auroc_balanced_low"] <= 0.5:
        return Finding(
            f"{who} told {groups} ({area}), but not better than chance once the groups are balanced in "
            f"{series(results.facts['covariates'])}: {estimate(row, 'auroc_balanced', '.2f')}.",
            doubtful=True,
        )
    return Finding(f"{who} told {groups} better than chance ({area}).")


def _comparisons(results: Results, main: pd.Series, metrics: pd.DataFrame) -> Elements:
    differences = results.table("classification/differences.tsv")
    for _, row in rows_of(differences, main).iterrows():
        gap, better = f"AUROC difference {estimate(row, 'delta_auroc', '+.3f')}", row["delta_auroc_low"] > 0
        verdict = (
            "beat" if better else "did worse than" if row["delta_auroc_high"] < 0 else "did not clearly differ from"
        )
        if row["baseline_model"] == "covariates":
            alone = metrics[metrics["model"] == "covariates"].iloc[0]
            confounded = bool(alone["auroc_low"] > 0.5)
            if results.facts["covariates"] and (confounded or not better):
                yield Finding(
                    f"Covariates alone ({series(results.facts['covariates'])}) reach an AUROC of {alone['auroc']:.2f}"
                    + ", so the groups differ in more than diagnosis: go by the balanced AUROC" * confounded
                    + f". The scans {'add to' if better else 'did not clearly improve on'} that: {gap}.",
                    doubtful=True,
                )
        elif row["baseline_model"] != main["model"]:
            yield Finding(f"The network {verdict} a linear model of the same features: {gap}.", doubtful=not better)
        else:
            yield Finding(f"{set_title(main['features'])} {verdict} thickness alone: {gap}.", doubtful=not better)


def _evaluation(results: Results, folder: str) -> Elements:
    every = results.table(file := f"{folder}/metrics.tsv")
    main, metrics = results.main_row(every), distinct(every)
    names = method_titles(metrics)
    folds = "Means over folds, with" if metrics["auroc_sd"].notna().any() else "With"
    caption = (
        f"{folds} 95% intervals, on {count(main['n'], 'person', 'people')}. Chance is 0.5 for AUROC and the "
        f"prevalence, {main['prevalence']:.3f}, for AUPRC. The balanced AUROC weights people so that the groups match "
        f"in the covariates ({series(results.facts['covariates'])})."
    )
    cells = {"Model": names} | {title: estimates(metrics, name) for name, title in RANKING.items()}
    if metrics["auroc_sd"].notna().any():
        cells["AUROC ± SD of folds"] = with_spread(metrics["auroc"], metrics["auroc_sd"])
    yield Table("Discrimination", caption, pd.DataFrame(cells), [file])
    yield from _curves(results, folder, main)
    cells = {"Model": names} | {title: estimates(metrics, name) for name, title in DECISIONS.items()}
    cells["Calibration slope"] = numbers(metrics["calibration_slope"], ".2f")
    caption = (
        "Sensitivity and specificity are at a probability of 0.5. A lower Brier score is better. A slope under 1 means "
        "that the probabilities are too confident."
    )
    yield Table("Decisions and calibration", caption, pd.DataFrame(cells), [file])
    yield from _differences(results, folder)
    yield from _subgroups(results, folder, main)


def distinct(table: pd.DataFrame, *keys: str) -> pd.DataFrame:
    """The covariates' model reads no features, so it is shown once, and last."""
    blind = table["model"] == "covariates"
    return pd.concat([table[~blind], table[blind].drop_duplicates(["model", *keys])])


def _curves(results: Results, folder: str, main: pd.Series) -> Elements:
    table = results.table(f"{folder}/predictions.tsv").dropna(subset=["label", "probability"])
    if "warnings" in table:
        table = table[~table["warnings"].fillna("").str.startswith(SEEN)]
    same_model = (table["model"] == main["model"]) & (table["model"] != "covariates")
    table = table[(table["features"] == main["features"]) | same_model]
    yield results.figure(
        f"{folder}_curves",
        plots.curves(dict(list(table.groupby(method_titles(table), sort=False)))),
        "ROC, precision-recall and calibration curves",
        "All tested people together. Dotted lines are chance, and perfect calibration. Each point of the calibration "
        "curve stands for an equal share of the people.",
    )


def _differences(results: Results, folder: str) -> Elements:
    table = results.table(file := f"{folder}/differences.tsv")
    if len(table := table[table["features"] == results.main_set]):
        cells = {"Model": method_titles(table), "Baseline": method_titles(table, "baseline_")}
        cells |= {title: estimates(table, name, "+.3f") for name, title in DELTAS.items()}
        caption = (
            "The model less its baseline, on the same resampled people; an interval that spans 0 leaves it open which "
            "is better. The file has every feature set."
        )
        yield Table("Paired differences", caption, pd.DataFrame(cells), [file], labels=2)


def _subgroups(results: Results, folder: str, main: pd.Series) -> Elements:
    table = rows_of(results.table(file := f"{folder}/subgroups.tsv"), main)
    table = table[table["variable"].duplicated(keep=False)]  # one value alone repeats the whole cohort
    if len(table):
        cells = pd.DataFrame({"By": table["variable"], "Subgroup": table["value"]}).assign(
            **{
                "Cases": numbers(table["n_cases"], ","),
                "Controls": numbers(table["n_controls"], ","),
                "AUROC": estimates(table, "auroc"),
                "Mean probability, cases": numbers(table["mean_probability_cases"], ".2f"),
                "Mean probability, controls": numbers(table["mean_probability_controls"], ".2f"),
            }
        )
        caption = (
            f"{method_title(main['features'], main['model'])}; the file has every model. An AUROC needs three people "
            "of each group. Controls should score alike in every subgroup."
        )
        yield Table(f"Results by {series(table['variable'].unique())}", caption, cells, [file], labels=2)
