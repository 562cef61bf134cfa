"""``--analyses sweep``: every combination of the families that the cohort has."""

from itertools import combinations
from pathlib import Path

from mssmplus_app.features import FeatureSet
from mssmplus_app.io.files import write_table
from mssmplus_app.models.evaluation import RANKING
from mssmplus_app.models.fitting import Experiment
from mssmplus_app.study.plan import Needs, Plan
from mssmplus_app.study.study import Study


def needs(plan: Plan) -> Needs:
    families = plan.available.families
    sets = [FeatureSet(chosen) for size in range(len(families)) for chosen in combinations(families, size + 1)]
    return Needs(plan.methods(sets, plan.named_models or ["linear"]))


def run(study: Study, folder: Path) -> None:
    experiment, candidates = Experiment.of(study), needs(study).methods
    experiment.run(candidates, "Sweeping")
    predictions = experiment.predictions(candidates)
    table = experiment.evaluate(predictions).table(RANKING)
    table = table.sort_values(["model", "auroc", "auprc"], ascending=[True, False, False], kind="stable")
    table["rank"] = table.groupby("model").cumcount() + 1
    table["note"] = (table["rank"] == 1).map({True: "optimistic: chosen as the best of many on these same people"})
    write_table(folder / "sweep/metrics.tsv", table)
    write_table(folder / "sweep/predictions.tsv", predictions)
