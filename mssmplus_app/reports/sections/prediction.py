"""How well the outcome was predicted, in cross-validation or by a saved model, and each person's result."""

from dataclasses import dataclass

import pandas as pd

from mssmplus_app.messages import count
from mssmplus_app.recipes import WITH_BASELINE, reads_scans
from mssmplus_app.reports import plots
from mssmplus_app.reports.results import Blocks, Finding, Headline, Results, Table, Text, rows_of
from mssmplus_app.reports.wording import (
    NOTHING,
    Phrases,
    capital,
    column_series,
    column_title,
    estimate,
    estimates,
    headline_score,
    method_prose,
    method_title,
    method_titles,
    number,
    numbers,
    prose,
    scan_names,
    series,
    set_title,
    with_spread,
)


@dataclass(frozen=True)
class Scoring:
    """How one kind of outcome is shown. ``titles`` are those of the scores that are compared, the main one first."""

    column: str
    chance: float
    titles: dict[str, str]
    explanation: str

    @property
    def main(self) -> str:
        return next(iter(self.titles))

    @property
    def title(self) -> str:
        return self.titles[self.main]

    @property
    def balanced(self) -> str:
        return f"{self.main}_balanced"

    def cells(self, table: pd.DataFrame) -> dict[str, pd.Series]:
        return {title: estimates(table, name) for name, title in self.titles.items()}

    def gap(self, row: pd.Series) -> str:
        """A row of differences in words."""
        return f"the difference in {self.title} is {estimate(row, f'delta_{self.main}', '+.3f')}"


CLASSES = Scoring(
    "probability",
    0.5,
    {"auroc": "AUROC", "auroc_balanced": "Balanced AUROC", "auprc": "AUPRC"},
    "The AUROC is the chance that a case scores above a control: 0.5 is guessing and 1 is perfect. The balanced AUROC "
    "weights people so that the groups match in the covariates. The AUPRC is the mean precision; guessing gives the "
    "share of cases.",
)
NUMBER = Scoring(
    "prediction",
    0,
    {"r": "r", "r_balanced": "Partial r", "r2": "R²", "mae": "Mean absolute error"},
    "r is the correlation of predicted and true values, and the partial r holds the covariates equal. R² is the share "
    "of variance that is predicted; guessing the mean gives 0. The mean absolute error is in the outcome's units.",
)
DECISIONS = {
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "Positive predictive value",
    "npv": "Negative predictive value",
    "brier": "Brier score",
}
SUBGROUP_MEANS = {
    "mean_probability_cases": "Mean probability, cases",
    "mean_probability_controls": "Mean probability, controls",
    "mean_label": "Mean true value",
    "mean_prediction": "Mean prediction",
}


def scoring_of(table: pd.DataFrame | pd.Series) -> Scoring:
    """Of metrics or predictions, or of one row of them."""
    return CLASSES if CLASSES.main in table or CLASSES.column in table else NUMBER


def distinct(table: pd.DataFrame, *keys: str) -> pd.DataFrame:
    """Models that read no scans are the same for every feature set, so they are shown once, and last."""
    reads = table["model"].map(reads_scans).astype(bool)
    return pd.concat([table[reads], table[~reads].drop_duplicates(["model", *keys])])


def scores(results: Results) -> Blocks:
    metrics, external = results.table("classification/metrics.tsv"), "model" in results.facts
    main, scoring = results.main_row(metrics), scoring_of(metrics)
    kind = f"on {main['n']:,} new people with a known outcome" if external else "in cross-validation"
    what = "correlation of true values with those" if scoring is NUMBER else scoring.title
    yield Headline(headline_score(main[scoring.main]), f"{what} of {method_prose(main)}, {kind}")
    if results.facts["covariates"] and pd.notna(main[scoring.balanced]):
        held = column_series(results.facts["covariates"])
        yield Headline(headline_score(main[scoring.balanced]), f"the same with {held} held equal")
    yield _verdict(results, main, capital(kind))
    yield from _comparisons(results, main, metrics)
    yield from _evaluation(results, "classification")
    if results.has("classification/training.tsv") and len(history := results.table("classification/training.tsv")):
        yield results.figure(
            "training",
            plots.losses(dict(list(history.groupby(method_titles(history), sort=False)))),
            "Training curves",
            "There is one pair of lines for each fold. Validation people are few, so their loss differs between folds.",
            folded=True,
        )


def holdout(results: Results) -> Blocks:
    who = f"people with {results.settings['holdout']}"
    yield Text(f"The {who} took no part in any fit. The saved models scored them once.")
    if results.has("holdout/metrics.tsv"):
        yield _verdict(results, results.main_row(results.table("holdout/metrics.tsv")), f"On the held-out {who}")
        yield from _evaluation(results, "holdout")
    else:
        text = f"The held-out {who} are scored, but they are too few or too alike in outcome for a test."
        yield Finding(text, doubtful=True, first=True)
        yield from _each_person(results, "holdout")


def _verdict(results: Results, row: pd.Series, where: str) -> Finding:
    scoring, question, covariates = scoring_of(row), results.question, results.facts["covariates"]
    task = " from ".join(question.groups) or question.name
    did, did_not = ("told", "did not tell") if question.groups else ("predicted", "did not predict")
    value, low, high = (row[scoring.main + end] for end in ("", "_low", "_high"))
    style = ".3f" if low > 0.98 else ".2f"  # lest rounding make it "1.00 to 1.00"
    score = f"{scoring.title} {number(value, style)}, 95% interval {number(low, style)} to {number(high, style)}"
    score += f"; mean error {row['mae']:.3g}" if "mae" in row else ""
    who = f"{where}, {method_prose(row)}"
    if not low > scoring.chance:
        return Finding(f"{who} {did_not} {task} better than chance ({score}).", doubtful=True, first=True)
    if covariates and not row[f"{scoring.balanced}_low"] > scoring.chance:
        held = f"{column_series(covariates)} held equal"
        doubt = f"not clearly better than chance with {held}: {estimate(row, scoring.balanced, '.2f')}"
        if pd.isna(row[scoring.balanced]):
            doubt = f"this may come from the covariates alone: too few people can be compared with {held}"
        return Finding(f"{who} {did} {task} ({score}), but {doubt}.", doubtful=True, first=True)
    return Finding(f"{who} {did} {task} better than chance ({score}).", first=True)


def _comparisons(results: Results, main: pd.Series, metrics: pd.DataFrame) -> Blocks:
    differences, scoring = results.table("classification/differences.tsv"), scoring_of(metrics)
    delta, own = f"delta_{scoring.main}", metrics[metrics["features"] == main["features"]].set_index("model")
    both = main["model"] + WITH_BASELINE
    added = rows_of(differences, pd.Series({"features": main["features"], "model": both}))
    for _, row in added[added["baseline_model"] == "baseline"].iterrows():
        adds = bool(row[f"{delta}_low"] > 0)
        yield Finding(
            f"The scans {'add to' if adds else 'did not clearly add to'} a baseline of {_baseline(results)}: "
            f"{scoring.title} {own.loc['baseline', scoring.main]:.2f} without them and "
            f"{number(own.loc[both, scoring.main], '.2f')} with them, a difference of {estimate(row, delta, '+.3f')}.",
            doubtful=not adds,
            first=True,
        )
    if "covariates" in own.index and own.loc["covariates", f"{scoring.main}_low"] > scoring.chance:
        yield Finding(
            f"The covariates alone ({column_series(results.facts['covariates'])}) reach {scoring.title} "
            f"{own.loc['covariates', scoring.main]:.2f}, so judge the scans by the score that holds them equal.",
            doubtful=True,
            first=added.empty,
        )
    for _, row in rows_of(differences, main).iterrows():
        better, worse = row[f"{delta}_low"] > 0, row[f"{delta}_high"] < 0
        verdict = "did better than" if better else "did worse than" if worse else "did not clearly differ from"
        if row["baseline_model"] == main["model"]:
            text = f"{set_title(main['features'])} {verdict} {prose(set_title(row['baseline_features']))} alone"
            yield Finding(f"{text}: {scoring.gap(row)}.", doubtful=not better)
        elif row["baseline_model"] == "linear":
            text = f"The network {verdict} a linear model of the same features"
            yield Finding(f"{text}: {scoring.gap(row)}.", doubtful=not better)


def _baseline(results: Results) -> str:
    covariates = ["the covariates"] * bool(results.facts["covariates"])
    return column_series([*results.question.record["baseline"], *covariates])


def _evaluation(results: Results, folder: str) -> Blocks:
    every = results.table(file := f"{folder}/metrics.tsv")
    main, metrics, scoring = results.main_row(every), distinct(every), scoring_of(every)
    cells, spreads = {"Model": method_titles(metrics)} | scoring.cells(metrics), metrics[f"{scoring.main}_sd"]
    if spreads.notna().any():
        cells[f"{scoring.title} ± SD of folds"] = with_spread(metrics[scoring.main], spreads)
    caption = (
        f"{'Means over folds' if spreads.notna().any() else 'Scores'} with 95% intervals, for "
        f"{count(main['n'], 'person', 'people')}. {scoring.explanation} The covariates are "
        f"{column_series(results.facts['covariates'])}."
        + f" The baseline is {_baseline(results)}."
        * ("baseline" in set(metrics["model"]))
    )
    yield Table("Scores", caption, cells, [file])
    yield from _prediction_plots(results, folder, main)
    if scoring is CLASSES:
        yield _decisions(metrics)
    yield from _differences(results, folder, scoring)
    yield from _subgroups(results, folder, main, scoring)


def _decisions(metrics: pd.DataFrame) -> Table:
    cells = {title: estimates(metrics, name) for name, title in DECISIONS.items() if name in metrics}
    cells = {
        "Model": method_titles(metrics),
        **cells,
        "Calibration slope": numbers(metrics["calibration_slope"], ".2f"),
    }
    caption = (
        "A person counts as a case at a probability of 0.5 or more. A lower Brier score is better. A slope under 1 "
        "means that the probabilities are too confident."
    )
    if "ppv" in metrics:
        caption += f" The predictive values assume that {100 * metrics['assumed_prevalence'].max():g}% are cases."
    return Table("Decisions and calibration", caption, cells)


def _prediction_plots(results: Results, folder: str, main: pd.Series) -> Blocks:
    table, question = results.table(f"{folder}/predictions.tsv"), results.question
    scoring = scoring_of(table)
    table = table.dropna(subset=["label", scoring.column])
    table = table[table["evaluated"]] if "evaluated" in table else table
    if (own := rows_of(table, main)).empty:
        return
    if scoring is NUMBER:
        picture = plots.predicted_against_true(own["label"], own["prediction"], question.name)
        caption = f"Each point is a person whom {method_prose(main)} had not seen. The dotted line is a perfect result."
        yield results.figure(f"{folder}_predicted", picture, "Predicted against true", caption, opening=True)
        return
    if not results.has("maps") or results.table("maps/clusters.tsv").query("features == @main.features").empty:
        yield from _histogram(results, folder, own)
    table = table[(table["features"] == main["features"]) | (table["model"] == main["model"])]
    yield results.figure(
        f"{folder}_curves",
        plots.curves(dict(list(table.groupby(method_titles(table), sort=False)))),
        "ROC, precision-recall and calibration curves",
        "All tested people together. Dotted lines are chance, and perfect calibration. Each point of the calibration "
        "curve stands for an equal share of the people.",
    )


def _differences(results: Results, folder: str, scoring: Scoring) -> Blocks:
    table = distinct(results.table(file := f"{folder}/differences.tsv"), "baseline_model")
    if len(table):
        cells = {"Model": method_titles(table), "Compared with": method_titles(table, "baseline_")}
        cells |= {f"Δ {title}": estimates(table, f"delta_{name}", "+.3f") for name, title in scoring.titles.items()}
        caption = (
            "The first model's score less the second one's, on the same people. An interval that spans 0 leaves it "
            "open which is better."
        )
        yield Table("Paired differences", caption, cells, [file], labels=2)


def _subgroups(results: Results, folder: str, main: pd.Series, scoring: Scoring) -> Blocks:
    table = rows_of(results.table(file := f"{folder}/subgroups.tsv"), main)
    table = table[table["variable"].duplicated(keep=False)]  # one value alone repeats the whole cohort
    if table.empty:
        return
    cells = {"By": table["variable"].map(column_title), "Subgroup": table["value"]}
    sizes = {"n_cases": "Cases", "n_controls": "Controls"} if scoring is CLASSES else {"n": "People"}
    cells |= {title: numbers(table[name], ",") for name, title in sizes.items()}
    for name in filter(table.__contains__, scoring.titles):
        cells[scoring.titles[name]] = estimates(table, name).mask(table["note"].notna(), "too few to score")
    for name, title in SUBGROUP_MEANS.items():
        cells |= {title: numbers(table[name], ".2f")} if name in table else {}
    caption = f"{method_title(main['features'], main['model'])}; the file has every model."
    caption += " Controls should get a similar probability in every subgroup." * (scoring is CLASSES)
    yield Table(f"Results by {column_series(table['variable'].unique())}", caption, cells, [file], labels=2)


def saved_model(results: Results) -> Blocks:
    if not (model := results.facts.get("model")):
        return
    yield Text(_describe(model))
    if sites := results.facts.get("adapted_to"):
        added = series(f"{site} ({count(controls, 'control')})" for site, controls in sites.items())
        yield Finding(
            f"The model was adapted to {added}. The copy is in models/{model['features']}_{model['model']}. "
            "No one was scored: test it on other people than these controls.",
            first=True,
        )
    if results.has("classification/predictions.tsv"):
        yield from _scored(results, model["card"]["Population"])
        yield from _each_person(results, "classification")


def _describe(model: dict) -> str:
    population, tested = model["card"]["Population"], pd.Series(model["card"].get("CrossValidation"))
    if groups := population.get("Groups"):
        who = f"{population['Cases']:,} {groups[0]} and {population['Controls']:,} {groups[1]}"
    else:
        who = count(population["People"], "person", "people")
    text = f"{model['name']} ({method_title(model['features'], model['model'])}) was trained on {who}"
    text += ", aged {} to {}.".format(*ages) if (ages := population["AgeRange"]) else "."
    if vendors := population["Counts"].get("vendor"):
        text += f" Their scanners were from {series(vendors)}."
    if len(tested):
        scoring = scoring_of(tested)
        text += f" Its cross-validated {scoring.title} there was {estimate(tested, scoring.main, '.2f')}."
    return text


def _scored(results: Results, population: dict) -> Blocks:
    table = results.table("classification/predictions.tsv")
    values = table[scoring_of(table).column]
    people = table.loc[values.notna(), "participant_id"].nunique()
    text = f"The saved model scored {count(values.count(), 'scan')} of {count(people, 'person', 'people')}"
    if groups := population.get("Groups"):
        like, open_ = (int((table["conclusion"] == each).sum()) for each in ("case", "inconclusive"))
        yield Headline(f"{like:,} of {values.count():,}", f"scans resemble {groups[0]}; {open_:,} are inconclusive")
        text += f". Its probabilities assume that {population['CaseShare']:.0%} of people are {groups[0]}"
    yield Finding(f"{text}. A score is no diagnosis.", first=True)
    if unscored := int(values.isna().sum()):
        text = f"There is no score for {count(unscored, 'scan')}. The table of results gives the reasons."
        yield Finding(text, doubtful=True, first=True)
    if not results.has("classification/metrics.tsv"):
        text = "Accuracy was not measured: that needs enough people with a known outcome whom the model has not seen."
        yield Finding(text, doubtful=True, first=True)


def _score_title(results: Results, scoring: Scoring) -> str:
    question = Phrases(results.facts["model"]["card"]["Question"]) if "model" in results.facts else results.question
    return f"Probability of {question.groups[0]}" if scoring is CLASSES else f"Predicted {question.name}"


def _histogram(results: Results, folder: str, rows: pd.DataFrame) -> Blocks:
    scoring, first = scoring_of(rows), rows.drop_duplicates("participant_id")
    title, span = _score_title(results, scoring), (0, 1) if scoring is CLASSES else None
    picture = plots.histograms(first[scoring.column], results.group_names(first["label"]), title, results.colours, span)
    caption = f"The scores of {method_prose(first.iloc[0])}. Each person counts once."
    yield results.figure(f"{folder}_scores", picture, title, caption, opening=True)


def _each_person(results: Results, folder: str) -> Blocks:
    table = results.table(file := f"{folder}/predictions.tsv")
    table, scoring = rows_of(table, results.main_row(table)), scoring_of(table)
    table, title = table.assign(group=results.group_names(table["label"])), _score_title(results, scoring)
    scored = table.dropna(subset=scoring.column)
    if len(scored) and not results.has(f"{folder}/metrics.tsv"):
        yield from _histogram(results, folder, scored)
    timed = scored.dropna(subset="years") if "years" in scored else scored[:0]
    if len(followed := timed[timed["participant_id"].duplicated(keep=False)]):
        groups = followed["group"].groupby(followed["participant_id"]).transform("first")
        panel = followed.assign(y=followed[scoring.column], y_label=title, group=groups)
        picture = plots.trajectories({"": panel}, results.colours, with_trend=False)
        caption = "A line joins one person's visits, counted from their first. Its colour is their group at that visit."
        yield results.figure(f"{folder}_trajectories", picture, "Each person's trajectory", caption)
    cells = {"Scan": scan_names(table)}
    cells |= {"Group": table["group"]} if scoring is CLASSES else {"True value": numbers(table["label"], ".4g")}
    cells["Cautions"] = table["warnings"].fillna("") if "warnings" in table else ""
    cells |= {"Years": numbers(table["years"], ".1f")} if len(followed) else {}
    if "conclusion" in table and scoring is CLASSES:
        groups = results.facts["model"]["card"]["Question"]["groups"]
        cells["Resembles"] = table["conclusion"].fillna(NOTHING).replace(["case", "control"], groups)
    has_range = f"{scoring.column}_low" in table
    cells[title] = estimates(table, scoring.column) if has_range else numbers(table[scoring.column])
    yield Table("Each person's result", "The range is in brackets." * has_range, cells, [file], labels=3)
