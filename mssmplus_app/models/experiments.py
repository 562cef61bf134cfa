"""Which features matter: the sweep over all their combinations, and the ablation of one part at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from mssmplus_app.cohort.cohort import Cohort
from mssmplus_app.cohort.question import Question
from mssmplus_app.features import FeatureSet
from mssmplus_app.io.files import write_table
from mssmplus_app.models.chain import ModelSpec
from mssmplus_app.models.evaluation import RANKING
from mssmplus_app.models.fitting import Experiment, Setup, recipes_of
from mssmplus_app.models.patches import Patches

BLIND = "without supervertices"


@dataclass(frozen=True, eq=False, repr=False)
class Findings:
    """An experiment's ``tables``, by the name of their file without ``.tsv``."""

    name: str
    tables: dict[str, pd.DataFrame]
    facts: dict[str, Any]
    warnings: Sequence[str] = ()

    def save(self, folder: str | PathLike) -> None:
        """Write the experiment's subfolder into a folder, as the command does."""
        for name, table in self.tables.items():
            write_table(Path(folder, self.name, f"{name}.tsv"), table)


def sweep_methods(setup: Setup) -> list[ModelSpec]:
    families = setup.question.available.families
    sets = [FeatureSet(chosen) for size in range(len(families)) for chosen in combinations(families, size + 1)]
    return setup.methods(sets, setup.named_models or ["linear"])


def sweep(source: Cohort | Question, **options: Any) -> Findings:
    """Cross-validate every combination of the families that all scans in use have."""
    setup = Setup.of(source, options)
    candidates = sweep_methods(setup)
    experiment = Experiment.of(setup.read(setup.question.available))
    experiment.run(candidates, "Sweeping")
    predictions = experiment.predictions(candidates)
    table = experiment.evaluate(predictions).table(RANKING)
    table = table.sort_values(["model", "auroc", "auprc"], ascending=[True, False, False], kind="stable")
    table["rank"] = table.groupby("model").cumcount() + 1
    table["note"] = (table["rank"] == 1).map({True: "optimistic: chosen as the best of many on these same people"})
    return Findings("sweep", {"metrics": table, "predictions": predictions}, {"recipes": recipes_of(candidates)})


def ablation_methods(setup: Setup) -> list[ModelSpec]:
    """On the largest set, with SV-ViT unless ``models`` names only others."""
    full = max(setup.question.feature_sets, key=lambda each: len(each.families))
    model = min(setup.named_models or ["sv-vit"], key=lambda name: not name.startswith("sv-vit"))
    return setup.methods(dict.fromkeys(feature_set for _, _, feature_set, _ in _steps(full)), [model])


def ablate(source: Cohort | Question, **options: Any) -> Findings:
    """What each family adds, what each is missed for, and what anatomical patches are worth."""
    setup = Setup.of(source, options).read()
    experiment, candidates = Experiment.of(setup), ablation_methods(setup)
    full = max(candidates, key=lambda method: len(method.feature_set.families))
    experiment.run(candidates, "Ablation")
    blind = replace(experiment, patches=Patches.make(setup.patches.template, "blind", setup.options.supervertices))
    blind.run([full], "Ablation of supervertices")
    predictions = pd.concat([experiment.predictions(candidates), blind.predictions([full]).assign(features=BLIND)])
    steps = [(kind, change, each.name, baseline.name) for kind, change, each, baseline in _steps(full.feature_set)]
    steps.append(("remove", BLIND, BLIND, full.feature_set.name))
    evaluation = experiment.evaluate(predictions)
    table = evaluation.differences(((name, full.model), (baseline, full.model)) for _, _, name, baseline in steps)
    table = evaluation.table(RANKING).merge(table, how="right")
    table.insert(0, "change", [change for _, change, _, _ in steps])
    table.insert(0, "kind", [kind for kind, _, _, _ in steps])
    tables = {"metrics": table.replace({"features": {BLIND: full.feature_set.name}}), "predictions": predictions}
    return Findings("ablation", tables, {"recipes": recipes_of(candidates)})


def _steps(full: FeatureSet) -> list[tuple[str, str, FeatureSet, FeatureSet]]:
    """Kind, change, feature set, and the set it is compared with.

    Families are added in the paper's order of importance: an order taken from these people would flatter the first.
    """
    growing = [FeatureSet(full.families[: size + 1]) for size in range(len(full.families))]
    steps = [("add", f"with {each.families[-1]}", each, growing[max(at - 1, 0)]) for at, each in enumerate(growing)]
    others = {family: FeatureSet.of(set(full.families) - {family}) for family in full.families}
    return steps + [("remove", f"without {family}", rest, full) for family, rest in others.items() if rest.families]
