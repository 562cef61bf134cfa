"""Saved models of simulated cohorts, used on another: accuracy, calibration, scanners, ranges and explanations.

``--cohorts`` models are each trained on ``--people`` people, and all score the same ``--scored`` other people. Where
the real tables are at hand (see real_cohorts.py), the ranges are also checked on ABIDE, within one population.
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import real_cohorts
import torch
from accuracy import CATEGORIES, MSSM, Trial
from scipy.special import logit
from simulated import demo_patches, demo_template
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from timing import markdown

import mssmplus_app as mp
from mssmplus_app.demo.feature_files import write_cohort
from mssmplus_app.demo.simulation import Scenario, Simulation
from mssmplus_app.models.assessment import probability_range
from mssmplus_app.models.ensemble import Ensemble
from mssmplus_app.models.folds import FitRules

FEATURES = "mssm"
ABIDE_PEOPLE = 859


def simulate(folder: Path, people: int, seed: int) -> tuple[Simulation, mp.Cohort]:
    simulation = Simulation(demo_template(), Scenario(people=people, seed=seed))
    write_cohort(simulation, folder / "bids", folder / "output", ("gwc", "thickness"))
    return simulation, mp.load_cohort(folder / "bids", folder / "output", FEATURES)


def train(cohort: mp.Cohort, name: str, **options: str) -> mp.TrainedModel:
    mp.cross_validate(cohort, models="sv-vit", **options).save(folder := cohort.sources.output_dir / name)
    return mp.load_model(folder / f"models/{FEATURES}_sv-vit")


def transfer(name: str, model: mp.TrainedModel, abroad: mp.Cohort) -> dict[str, str]:
    scoring = model.score(abroad)
    controls = scoring.predictions.assign(vendor=abroad.scans["vendor"]).query("label == 0")
    scores, outside = logit(controls["probability"]), scoring.metrics.iloc[0]
    gap = np.ptp(scores.groupby(controls["vendor"]).mean()) / scores.std()
    return {
        "Model": name,
        "Cross-validated AUROC": f"{model.card['CrossValidation']['auroc']:.3f}",
        "AUROC on the others": f"{outside['auroc']:.3f}",
        "Calibration slope": f"{outside['calibration_slope']:.2f}",
        "Largest gap between vendors' controls": f"{gap:.2f} SD",
    }


def true_shares(table: pd.DataFrame) -> np.ndarray:
    """From a calibration on the many people who were scored."""
    scores = logit(table[["probability"]].clip(1e-12, 1 - 1e-12))
    return LogisticRegression(C=1e6).fit(scores, table["label"]).predict_proba(scores)[:, 1]


def ranges(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """How often a range holds the true share of cases at that score, and how the conclusions fare."""
    table = pd.concat(each.assign(truth=true_shares(each)) for each in tables)
    table["holds"] = table["truth"].between(table["probability_low"], table["probability_high"])
    table["wrong"] = (table["probability"] >= 0.5) != (table["label"] == 1)
    rows = [
        {"Conclusion": name, "Share of scores": len(own) / len(table), "Wrong side of 0.5": own["wrong"].mean()}
        | {"Range holds the true share": own["holds"].mean()}
        for name, own in (*table.groupby("conclusion"), ("all", table))
    ]
    return pd.DataFrame(rows).round(2)


def range_on_abide(people: int, effect: float, seed: int) -> dict[str, float]:
    """The first so many people in a random order train a linear model, which scores the rest."""
    cohort = real_cohorts.abide(seed, people=ABIDE_PEOPLE, effect=effect, case_share=(0.5, 0.3)[seed % 2])
    home, others = (
        cohort.of_rows(rows) for rows in np.split(np.random.default_rng(seed).permutation(ABIDE_PEOPLE), [people])
    )
    trial = Trial.painted(home, MSSM, FitRules(("age", "sex", "site"), CATEGORIES, seed=seed))
    fits, labels = trial.run("linear"), trial.tested["label"].to_numpy()
    tested = trial.scores("auroc", "auroc_low", "brier").iloc[0].to_dict()
    card = {"Population": {"People": people, "CaseShare": labels.mean()}, "CrossValidation": tested}
    means = torch.cat([each.means_of(MSSM, each.split.test) for each in trial.folds], 2)
    logits = np.concatenate([fit.tested.logits for fit in fits])
    model = Ensemble.of([fit.chain for fit in fits], trial.rules, means, logits, labels, card)
    scores = model.score(others.features(MSSM), others.people, explain=False)
    truth = true_shares(others.people.assign(probability=scores.probabilities))
    (low, high), is_high = probability_range(card, scores).T, scores.probabilities > 0.5
    shares = {
        "Holds the true share": (low <= truth) & (truth <= high),
        "Too sure": np.where(is_high, truth < low, truth > high),
    }
    return {"People": people, "Effect": effect, "AUROC": tested["auroc"]} | {
        name: own.mean() for name, own in shares.items()
    }


def explanations(model: mp.TrainedModel, planted: np.ndarray) -> pd.DataFrame:
    """The AUROC of each map, between supervertices mostly inside the disease and those wholly outside."""
    share = demo_patches().means(torch.tensor(planted)).numpy()
    judged = (share > 0.5) | (share == 0)
    table = pd.read_csv(model.folder.parents[1] / "explanations/supervertices.tsv", sep="\t")
    names = ("attribution", "attention")
    return pd.DataFrame([{name: roc_auc_score(share[judged] > 0, table[name][judged]) for name in names}]).round(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--people", type=int, default=200)
    parser.add_argument("--scored", type=int, default=600)
    parser.add_argument("--cohorts", type=int, default=4)
    parser.add_argument("--seed", type=int, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        _, abroad = simulate(Path(scratch, "abroad"), options.scored, options.seed)
        tables = []
        for number in range(1, options.cohorts + 1):
            simulation, home = simulate(Path(scratch, str(number)), options.people, options.seed + number)
            tables.append((model := train(home, "plain")).predict(abroad))
        models = {"Plain": model, "`--harmonize vendor`": train(home, "harmonised", harmonize="vendor")}
        moved = pd.DataFrame(transfer(name, each, abroad) for name, each in models.items())
        print(*map(markdown, (moved, ranges(tables), explanations(model, simulation.planted))), sep="\n\n")
    if real_cohorts.DATA.is_dir():  # the range's formula was chosen on seeds from 100 up
        rows = pd.DataFrame(range_on_abide(*each) for each in product((80, 200), (1, 1.6), range(1, 21)))
        print(f"\n{markdown(rows.groupby(['People', 'Effect']).mean().round(3).reset_index().astype(str))}")


if __name__ == "__main__":
    main()
