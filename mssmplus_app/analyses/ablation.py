"""``--analyses ablation``: what each family adds, what each is missed for, and what anatomical patches are worth."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from mssmplus_app.features import FeatureSet
from mssmplus_app.io.files import write_table
from mssmplus_app.models.evaluation import RANKING
from mssmplus_app.models.fitting import Experiment
from mssmplus_app.models.patches import Patches
from mssmplus_app.study.plan import Needs, Plan
from mssmplus_app.study.study import Study

BLIND = "without supervertices"


def needs(plan: Plan) -> Needs:
    """On the largest set, with SV-ViT unless ``--models`` names only others."""
    full = max(plan.settings.features, key=lambda each: len(each.families))
    model = min(plan.named_models or ["sv-vit"], key=lambda name: not name.startswith("sv-vit"))
    return Needs(plan.methods(dict.fromkeys(feature_set for _, _, feature_set, _ in _steps(full)), [model]))


def run(study: Study, folder: Path) -> None:
    experiment, candidates = Experiment.of(study), needs(study).methods
    full = max(candidates, key=lambda method: len(method.feature_set.families))
    experiment.run(candidates, "Ablation")
    blind = replace(experiment, patches=Patches.make(study.template, "blind", study.settings.supervertices))
    blind.run([full], "Ablation of supervertices")
    predictions = pd.concat([experiment.predictions(candidates), blind.predictions([full]).assign(features=BLIND)])
    steps = [(kind, change, each.name, baseline.name) for kind, change, each, baseline in _steps(full.feature_set)]
    steps.append(("remove", BLIND, BLIND, full.feature_set.name))
    evaluation = experiment.evaluate(predictions)
    table = evaluation.differences(((name, full.model), (baseline, full.model)) for _, _, name, baseline in steps)
    table = evaluation.table(RANKING).merge(table, how="right")
    table.insert(0, "change", [change for _, change, _, _ in steps])
    table.insert(0, "kind", [kind for kind, _, _, _ in steps])
    write_table(folder / "ablation/metrics.tsv", table.replace({"features": {BLIND: full.feature_set.name}}))
    write_table(folder / "ablation/predictions.tsv", predictions)


def _steps(full: FeatureSet) -> list[tuple[str, str, FeatureSet, FeatureSet]]:
    """Kind, change, feature set, and the set it is compared with.

    Families are added in the paper's order of importance: an order taken from these people would flatter the first.
    """
    growing = [FeatureSet(full.families[: size + 1]) for size in range(len(full.families))]
    steps = [("add", f"with {each.families[-1]}", each, growing[max(at - 1, 0)]) for at, each in enumerate(growing)]
    others = {family: FeatureSet.of(set(full.families) - {family}) for family in full.families}
    return steps + [("remove", f"without {family}", rest, full) for family, rest in others.items() if rest.families]
