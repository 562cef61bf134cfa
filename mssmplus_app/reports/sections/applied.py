"""The runs of ``group --model``: the model, and each person's probability."""

import pandas as pd

from mssmplus_app.messages import count
from mssmplus_app.reports import plots
from mssmplus_app.reports.elements import Elements, Finding, Headline, Table, Text
from mssmplus_app.reports.results import Results, rows_of
from mssmplus_app.reports.wording import NOTHING, estimate, method_title, numbers, series


def saved_model(results: Results) -> Elements:
    if not (model := results.facts.get("model")):
        return
    yield Text(_describe(model))
    if sites := results.facts.get("adapted_to"):
        added = series(f"{site} ({count(controls, 'control')})" for site, controls in sites.items())
        yield Finding(
            f"The model was adapted to {added}. The copy is in models/{model['features']}_{model['model']}. "
            "No one was scored: test it on other people than these controls."
        )
    if results.has("classification/predictions.tsv"):
        yield from _findings(results, model["card"]["Population"])
        yield from probabilities(results, "classification")


def _describe(model: dict) -> str:
    population = model["card"]["Population"]
    case, control = population["Groups"]
    text = (
        f"{model['name']} ({method_title(model['features'], model['model'])}) was trained on {population['Cases']:,} "
        f"{case} and {population['Controls']:,} {control}"
    )
    if ages := population["AgeRange"]:
        text += f", aged {ages[0]} to {ages[1]}"
    text += f". Vendors: {series(population['Counts']['vendor'])}."
    if tested := model["card"].get("CrossValidation"):
        text += f" Its cross-validated AUROC there was {estimate(pd.Series(tested), 'auroc', '.2f')}."
    return f"{text} Its probabilities assume that {population['CaseShare']:.0%} of people are {case}."


def _findings(results: Results, population: dict) -> Elements:
    everyone = results.table("classification/predictions.tsv")["probability"]
    high, (case, control) = int((everyone >= 0.5).sum()), population["Groups"]
    yield Headline(f"{high:,} of {everyone.count():,}", f"with a probability of {case} of 0.5 or more")
    yield Finding(
        f"The saved model scored {count(everyone.count(), 'person', 'people')}; for {high:,}, {case} is at least as "
        f"likely as {control}. That assumes a share of {population['CaseShare']:.0%} {case}, and is no diagnosis."
    )
    if unscored := int(everyone.isna().sum()):
        yield Finding(f"No probability is given for {count(unscored, 'person', 'people')}.", doubtful=True)
    if not results.has("classification/metrics.tsv"):
        yield Finding(
            f"Accuracy was not measured: that needs both {results.case} and {results.control} among people whom the "
            "model has not seen.",
            doubtful=True,
        )


def probabilities(results: Results, folder: str) -> Elements:
    table = results.table(file := f"{folder}/predictions.tsv")
    main = results.main_row(table)
    table = rows_of(table, main)
    table = table.assign(group=results.group_names(table["label"]))
    scored, title = table.dropna(subset="probability"), method_title(main["features"], main["model"])
    picture = plots.histograms(scored["probability"], scored["group"], "Probability", (0, 1))
    yield results.figure(f"{folder}_probabilities", picture, "Probabilities", f"{title}.")
    cells = {
        "Person": table["participant_id"],
        "Session": table["session_id"].fillna(NOTHING),
        "Group": table["group"],
        "Cautions": table["warnings"].fillna("") if "warnings" in table else "",
        "Probability": numbers(table["probability"]),
    }
    yield Table("Each person's probability", "", pd.DataFrame(cells), [file], labels=4)
