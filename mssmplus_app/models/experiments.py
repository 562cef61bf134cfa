"""Cross-validation in other forms: of every combination of features, without one part, and without one site."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mssmplus_app.cohort.cohort import Cohort
from mssmplus_app.cohort.question import Question
from mssmplus_app.features import FAMILIES, FeatureSet
from mssmplus_app.io.files import write_table
from mssmplus_app.io.selection import TRAINING_ROLES
from mssmplus_app.messages import InputError, listing
from mssmplus_app.models.chain import ModelSpec
from mssmplus_app.models.evaluation import JUDGES, UNKNOWN, Evaluation, Key, columns_of, rows_by_value
from mssmplus_app.models.fitting import Experiment, FitResult, Setup, recipes_of
from mssmplus_app.models.folds import Split
from mssmplus_app.models.patches import Patches

BLIND = "without supervertices"
OPTIMISTIC = "optimistic: chosen as the best of many on these same people"
LEAST_TRAINING = 16


@dataclass(frozen=True, eq=False, repr=False)
class Findings:
    """An experiment's ``tables``, by the name of their file without ``.tsv``."""

    name: str
    tables: dict[str, pd.DataFrame]
    facts: dict[str, Any]
    warnings: Sequence[str] = ()

    def __repr__(self) -> str:
        return f"<Findings of the {self.name}, with the tables {', '.join(self.tables)}>"

    def save(self, folder: str | PathLike) -> None:
        """Write the experiment's subfolder into a folder, as the command does."""
        for name, table in self.tables.items():
            write_table(Path(folder, self.name, f"{name}.tsv"), table)


def network_fits(experiment: Experiment, methods: Sequence[ModelSpec]) -> Iterator[tuple[dict[str, str], FitResult]]:
    """Each network's fit in each fold, with the columns that name it."""
    for method in (each for each in methods if each.is_network and each == each.alone):
        for split in experiment.splits:
            names = {"features": method.feature_set.name, "model": method.model, "fold": split.name}
            yield names, experiment.result(method, split)


def failed_fits(experiment: Experiment, methods: Sequence[ModelSpec]) -> set[Key]:
    return {(names["features"], names["model"]) for names, fit in network_fits(experiment, methods) if fit.failed}


def sweep_methods(setup: Setup) -> list[ModelSpec]:
    families = setup.question.available.families
    sets = [FeatureSet(chosen) for size in range(len(families)) for chosen in combinations(families, size + 1)]
    return setup.methods(sets, setup.named_models or ["linear"])


def sweep(source: Cohort | Question, **options: Any) -> Findings:
    """Cross-validate every combination of the families that all scans in use have.

    Parameters
    ----------
    source : Cohort or Question
    **options
        As for `cross_validate`. The model is ``linear`` unless ``models`` names others.

    Returns
    -------
    Findings
        ``tables["metrics"]`` ranks the combinations, and ``tables["predictions"]`` has each person's predictions.
        The best score is optimistic, because it was chosen on these same people.

    Examples
    --------
    >>> ranking = mp.sweep(cohort).tables["metrics"]
    >>> ranking["rank"].head(3).tolist()
    [1, 2, 3]
    """
    setup = Setup.of(source, options)
    candidates = sweep_methods(setup)
    experiment = Experiment.of(setup.read(setup.question.available))
    experiment.run(candidates, "Sweeping")
    predictions = experiment.predictions(candidates)
    evaluation = Evaluation(predictions, experiment.tested, setup.rules, failed=failed_fits(experiment, candidates))
    table = evaluation.table(evaluation.judge.compared)
    table = pd.concat([_ranked(rows, evaluation) for _, rows in table.groupby("model")], ignore_index=True)
    return Findings("sweep", {"metrics": table, "predictions": predictions}, {"recipes": recipes_of(candidates)})


def _ranked(table: pd.DataFrame, evaluation: Evaluation) -> pd.DataFrame:
    """One model's combinations, best first, each compared with thickness alone and with the best."""
    score, _, tie_breaker, *_ = evaluation.judge.compared
    table = table.sort_values([score, tie_breaker], ascending=False, kind="stable", ignore_index=True)
    keys = list(zip(table["features"], table["model"], strict=True))
    single = min((key for key in keys if key[0] in FAMILIES), key=lambda key: key[0] != "thickness")
    gaps = pd.DataFrame(columns_of("gap_to_best", evaluation.difference(key, keys[0], score)) for key in keys)
    table = table.assign(rank=table.index + 1, note=[OPTIMISTIC] + [None] * (len(table) - 1))
    return table.merge(evaluation.differences((key, single) for key in keys)).join(gaps)


def ablation_methods(setup: Setup) -> list[ModelSpec]:
    """On the largest set, with SV-ViT unless ``models`` names only others. The linear model shows a failed fit."""
    full = max(setup.question.feature_sets, key=lambda each: len(each.families))
    model = min(setup.named_models or ["sv-vit"], key=lambda name: not name.startswith("sv-vit"))
    sets = dict.fromkeys(feature_set for _, _, feature_set, _ in _steps(full))
    return setup.methods(sets, list(dict.fromkeys([model, "linear"])))


def ablate(source: Cohort | Question, **options: Any) -> Findings:
    """Find what each family of features adds, how much each is missed, and what anatomical patches are worth.

    Parameters
    ----------
    source : Cohort or Question
    **options
        As for `cross_validate`. The largest of ``features`` is taken apart, with SV-ViT unless ``models`` names only
        other models.

    Returns
    -------
    Findings
        ``tables["metrics"]`` has each step's scores and paired differences, and ``tables["predictions"]`` has each
        person's predictions.

    Examples
    --------
    >>> steps = mp.ablate(cohort, features="thickness", models="linear").tables["metrics"]
    >>> steps["change"].tolist()
    ['with thickness', 'without supervertices']
    """
    setup = Setup.of(source, options).read()
    experiment, candidates = Experiment.of(setup), ablation_methods(setup)
    model, full = candidates[0].model, max((each.feature_set for each in candidates), key=lambda each: len(each.maps))
    whole = [method for method in candidates if method.feature_set == full]
    experiment.run(candidates, "Ablation")
    blind = replace(experiment, patches=Patches.make(setup.patches.template, "blind", setup.options.supervertices))
    blind.run(whole, "Ablation of supervertices")
    predictions = pd.concat([experiment.predictions(candidates), blind.predictions(whole).assign(features=BLIND)])
    steps = [(kind, change, each.name, baseline.name) for kind, change, each, baseline in _steps(full)]
    failed = failed_fits(experiment, candidates) | {(BLIND, model) for _ in failed_fits(blind, whole)}
    evaluation = Evaluation(predictions, experiment.tested, setup.rules, failed=failed)
    table = _step_table([*steps, ("remove", BLIND, BLIND, full.name)], model, evaluation)
    tables = {
        "metrics": table.replace({"features": {BLIND: full.name}}),
        "predictions": predictions[predictions["model"] == model],
    }
    return Findings("ablation", tables, {"recipes": recipes_of(candidates)})


def _step_table(steps: Sequence[tuple[str, str, str, str]], model: str, evaluation: Evaluation) -> pd.DataFrame:
    kinds, changes, names, baselines = zip(*steps, strict=True)
    table = evaluation.differences(
        ((name, model), (other, model)) for name, other in zip(names, baselines, strict=True)
    )
    table = evaluation.table(evaluation.judge.compared).merge(table, how="right")
    table["warning"] = [
        evaluation.warning((name, model))
        or (evaluation.warning((other, model)) and f"The fit on {other} probably failed, so the difference misleads.")
        for name, other in zip(names, baselines, strict=True)
    ]
    return pd.DataFrame({"kind": kinds, "change": changes}).join(table)


def _steps(full: FeatureSet) -> list[tuple[str, str, FeatureSet, FeatureSet]]:
    """Kind, change, feature set, and the set it is compared with.

    Families are added in the paper's order of importance: an order taken from these people would flatter the first.
    """
    growing = [FeatureSet(full.families[: size + 1]) for size in range(len(full.families))]
    steps = [("add", f"with {each.families[-1]}", each, growing[max(at - 1, 0)]) for at, each in enumerate(growing)]
    others = {family: FeatureSet.of(set(full.families) - {family}) for family in full.families}
    return steps + [("remove", f"without {family}", rest, full) for family, rest in others.items() if rest.families]


def values_to_leave_out(setup: Setup, column: str) -> dict[str, tuple[np.ndarray, str | None]]:
    """Each value's rows among the people of an ``Experiment``, and the reason if they cannot be left out."""
    people, judge = setup.question.people.iloc[setup.question.rows(*TRAINING_ROLES)], JUDGES[setup.rules.outcome]
    labels, found = people["label"].to_numpy(float), {}
    for value, rows in rows_by_value(people, column, setup.rules).items():
        rest, note = np.delete(labels, rows), judge.too_few(labels[rows])
        if value == UNKNOWN:
            note = f"Not left out: the {column} of these people is not known."
        elif not note and (len(rest) < LEAST_TRAINING or judge.too_few(rest)):
            note = "Not left out: too few people would remain to train on."
        found[value] = rows, note
    if all(note for _, note in found.values()):
        reasons = "\n".join(f"{listing([value])}: {note}" for value, (_, note) in list(found.items())[:8])
        raise InputError(
            f"--leave-out {column}: none of its values can be left out and scored.\n{reasons}\n"
            "Choose a column with a few large values, or join small values into larger ones in your table."
        )
    return found


def leave_out(setup: Setup, column: str, methods: Sequence[ModelSpec]) -> Findings:
    """Test each value of a column on models that saw none of its people, not even as controls for the age model."""
    experiment, values = Experiment.of(setup), values_to_leave_out(setup, column)
    labels, everyone = experiment.people["label"].to_numpy(float), np.arange(len(experiment.people))
    splits = [Split.testing(value, rows, everyone, everyone[:0]) for value, (rows, note) in values.items() if not note]
    experiment = replace(experiment, splits=splits)
    experiment.run(methods, f"Leaving out each {column}")
    predictions, tested, tables = experiment.predictions(methods), experiment.tested, []
    evaluate = partial(Evaluation, rules=setup.rules, prevalence=setup.options.prevalence)
    overall = evaluate(predictions, tested, failed=failed_fits(experiment, methods)).table()
    for value, (rows, note) in values.items():
        scores = overall[["features", "model"]].assign(n=len(rows))
        if not note:
            scores = evaluate(predictions[predictions["fold"] == value], tested[tested["fold"] == value]).table()
        counts = JUDGES[setup.rules.outcome].counts(labels[rows])
        tables.append(scores.assign(variable=column, value=value, **counts, note=note))
    table = pd.concat(tables, ignore_index=True)
    table = table[list(dict.fromkeys(["variable", "value", *overall, *table]))]
    small = [value for value, (_, note) in values.items() if note]
    notes = [f"These values of {column} were not left out, and leave_out/metrics.tsv says why: {listing(small)}."]
    return Findings(
        "leave_out", {"metrics": table, "overall": overall, "predictions": predictions}, {}, notes * bool(small)
    )
