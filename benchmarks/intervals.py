"""How often the 95% intervals of cross-validated scores hold the true score, and how wide they are.

Ridge models are cross-validated on regional values: simulated ones, and ABIDE's with a planted disease. The true score
is what a cohort's own fitted models reach on people outside the cohort.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from real_cohorts import DATA, abide
from scipy.special import expit
from timing import markdown

from mssmplus_app.models.estimators import SurfaceClassifier
from mssmplus_app.models.evaluation import JUDGES, Evaluation
from mssmplus_app.models.folds import FitRules, cross_validation
from mssmplus_app.stats import metrics
from mssmplus_app.stats.metrics import Estimate, Sample

FOLDS, REGIONS, POPULATION, OUTSIDERS = 4, 136, 850, 600
MODELS = {"all regions": slice(None), "half of them": slice(REGIONS // 2, None), "one region": slice(0, 1)}
EFFECTS = {"classes": (0, 1.2, 2.0, 2.8), "number": (0, 0.6, 1.5)}
SIZES = {"classes": ((40, 0.5), (100, 0.25), (240, 0.5)), "number": ((60, 0), (240, 0))}  # people, share of cases


@dataclass(frozen=True)
class Population:
    """Standardised regional values without disease, a pattern of disease, and each person's site."""

    values: np.ndarray
    pattern: np.ndarray
    sites: np.ndarray

    @classmethod
    def of(cls, noise: str, rng: np.random.Generator) -> "Population":
        if noise == "ABIDE":
            cohort = abide(0, people=POPULATION, disease="none")
            values, sites = np.hstack(list(cohort.tables.values())), pd.factorize(cohort.people["site"])[0]
        else:
            values, sites = rng.normal(size=(10 * POPULATION, REGIONS)), np.zeros(10 * POPULATION, int)
            values += 0.3 * rng.normal(size=(len(values), 1))
        pattern = rng.choice([-1, 1], REGIONS) / REGIONS**0.5 * (0.7 if noise == "ABIDE" else 1)
        return cls((values - values.mean(0)) / values.std(0), pattern, sites)


def labels_at(kind: str, share: float, quantiles: np.ndarray) -> np.ndarray:
    """The number is skewed and has a ceiling, as the MMSE has."""
    return 1.0 * (quantiles < share) if kind == "classes" else -np.floor(-3 * np.log(quantiles)).clip(max=10) / 3


def deal(labels: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    order = np.lexsort((rng.random(len(labels)), labels))
    return [order[fold::FOLDS] for fold in range(FOLDS)]


def cross_validate(values: np.ndarray, labels: np.ndarray, folds: list[np.ndarray]) -> tuple[np.ndarray, list]:
    """Everyone's linear prediction of their label, and each fold's slopes and intercept."""
    predictions, fitted = np.empty(len(labels)), []
    for test in folds:
        known, target = np.delete(values, test, 0), np.delete(labels, test)
        centred = known - known.mean(0)
        slopes = np.linalg.solve(centred.T @ centred + 100 * np.eye(values.shape[1]), centred.T @ target)
        fitted.append((slopes, target.mean() - known.mean(0) @ slopes))
        predictions[test] = values[test] @ slopes + fitted[-1][1]
    return predictions, fitted


def linked(kind: str, share: float, linear: np.ndarray) -> np.ndarray:
    return (
        expit((linear - share) / (share * (1 - share)) + np.log(share / (1 - share))) if kind == "classes" else linear
    )


def true_scores(kind: str, labels: np.ndarray, predictions: np.ndarray) -> list[float]:
    """In the order of the outcome's scores."""
    errors, everyone = labels - predictions, np.ones((1, len(labels)))
    if kind == "number":
        r = np.corrcoef(labels, predictions)[0, 1]
        return [r, r, 1 - np.mean(errors**2) / labels.var(), np.abs(errors).mean()]
    area, precision = (each(labels, predictions, everyone)[0] for each in (metrics.auroc, metrics.auprc))
    right = (predictions >= 0.5) == labels
    return [area, area, precision, right[labels == 1].mean(), right[labels == 0].mean(), np.mean(errors**2)]


def trial(people: Population, kind: str, n: int, share: float, effect: float, rng: np.random.Generator) -> Iterator:
    """One cohort's scores and differences: the model, the score's name, its estimate and its true value."""
    order, judge = rng.permutation(len(people.values)), JUDGES[kind]
    labels = labels_at(kind, share, (rng.permutation(n) + 0.5) / n if kind == "classes" else rng.random(n))
    values, folds = people.values[order[:n]] + effect * np.outer(labels, people.pattern), deal(labels, rng)
    sample = Sample(labels, folds, True, pd.DataFrame(rng.normal(size=(n, 2))))
    # Each outsider appears with every label, so that chance in their labels does not blur the truth.
    steps, outside = 4 if kind == "classes" else 30, people.values[order[n : n + OUTSIDERS]]
    levels, found = labels_at(kind, share, (np.arange(steps) + 0.5) / steps), {}
    for model, columns in MODELS.items():
        linear, fitted = cross_validate(values[:, columns], labels, folds)
        elsewhere = [
            np.add.outer(effect * levels * (people.pattern[columns] @ slopes), outside[:, columns] @ slopes + intercept)
            for slopes, intercept in fitted
        ]
        truths = [true_scores(kind, levels.repeat(OUTSIDERS), linked(kind, share, each.ravel())) for each in elsewhere]
        for (name, score), truth in zip(judge.scores.items(), np.mean(truths, 0), strict=True):
            found[model, name] = score(sample, linked(kind, share, linear)), truth
            yield model, name, *found[model, name]
    for model in list(MODELS)[1:]:
        for name in judge.compared:
            (first, true_first), (second, true_second) = found["all regions", name], found[model, name]
            yield model, f"delta_{name}", first - second, true_first - true_second


def judged(estimate: Estimate, truth: float) -> dict[str, float]:
    covered, width = estimate.low <= truth <= estimate.high, estimate.high - estimate.low
    return {"truth": truth, "value": estimate.value, "covered": covered, "above": estimate.low > truth, "width": width}


def coverage(kind: str, populations: dict[str, Population], cohorts: int, rng: np.random.Generator) -> pd.DataFrame:
    rows = [
        {"Noise": noise, "People": n, "Effect": effect, "model": model, "score": name} | judged(estimate, truth)
        for noise, people in populations.items()
        for n, share in SIZES[kind]
        for effect in EFFECTS[kind]
        for _ in range(cohorts)
        for model, name, estimate, truth in trial(people, kind, n, share, effect, rng)
    ]
    return pd.DataFrame(rows).groupby(["Noise", "People", "Effect", "model", "score"], sort=False).mean()


def summary(kind: str, table: pd.DataFrame) -> pd.DataFrame:
    """Each cell is the mean coverage over the models, sizes and kinds of noise, and the lowest of them."""
    first = JUDGES[kind].compared[0]
    truths = table.xs(("all regions", first), level=("model", "score"))["truth"].groupby("Effect").agg(["min", "max"])
    titles = {effect: f"{low:.2f} to {high:.2f}" if effect else "Noise" for effect, (low, high) in truths.iterrows()}
    groups = table["covered"].groupby(["score", "Effect"], sort=False)
    cells = groups.agg(lambda shares: f"{shares.mean():.1%} ({shares.min():.1%})").unstack(sort=False)
    return cells.rename(columns=titles).reset_index(names=f"True `{first}`")


def resampled_widths(sample: Sample, first: np.ndarray, second: np.ndarray, rng: np.random.Generator) -> list[float]:
    """Of the AUROC and of a difference, from resampling the tested people within fold and group."""
    areas = np.zeros((2, 1000))
    for rows in sample.folds:
        labels, counts = sample.labels[rows], np.zeros((1000, len(rows)))
        for group in (labels == 0, labels == 1):
            counts[:, group] = rng.multinomial(group.sum(), np.full(group.sum(), 1 / group.sum()), 1000)
        areas += [metrics.auroc(labels, each[rows], counts) / FOLDS for each in (first, second)]
    return [np.ptp(np.percentile(each, [2.5, 97.5])) for each in (areas[0], areas[0] - areas[1])]


def widths(populations: dict[str, Population], cohorts: int, rng: np.random.Generator) -> pd.DataFrame:
    """On noise, beside the usual bootstrap, which holds the truth too seldom."""
    rows = []
    for noise, people in populations.items():
        for n, share in SIZES["classes"] * cohorts:
            values, labels = rng.permutation(people.values[:POPULATION])[:n], 1.0 * (np.arange(n) < share * n)
            sample = Sample(labels, folds := deal(labels, rng), cross_validated=True)
            both = [cross_validate(values[:, columns], labels, folds)[0] for columns in list(MODELS.values())[:2]]
            first, second = (metrics.plain_auroc(sample, each) for each in both)
            ours = [each.high - each.low for each in (first, first - second)]
            rows.append([noise, n, *ours, *resampled_widths(sample, *both, rng)])
    means = pd.DataFrame(rows).groupby([0, 1], sort=False).mean().rename_axis(["Noise", "People"])
    return pd.DataFrame({"AUROC": means[2] / means[4], "Difference": means[3] / means[5]}).round(2).reset_index()


def confounded(people: Population, case: str, kind: str, rng: np.random.Generator) -> tuple[Estimate, Estimate]:
    """The plain and the balanced score without disease, of a model that is free to learn the site."""
    n, n_sites = CONFOUNDS[case]
    chosen = rng.permutation(len(people.values))[:n]
    values, sites = people.values[chosen], rng.integers(n_sites, size=n) if n_sites else people.sites[chosen]
    if n_sites:
        values = values + rng.normal(size=(n_sites, REGIONS))[sites]
    leans = rng.permutation(sites.max() + 1)[sites] % 2 * 2 - 1
    labels = 1.0 * (rng.random(n) < 0.5 + 0.3 * leans) if kind == "classes" else rng.normal(0.7 * leans)
    folds = deal(labels, rng)
    sample = Sample(labels, folds, True, pd.DataFrame({"site": sites}), ["site"])
    plain, balanced = list(JUDGES[kind].scores.values())[:2]
    predictions = cross_validate(values, labels, folds)[0]
    return plain(sample, predictions), balanced(sample, predictions)


CONFOUNDS = {  # people, and simulated sites
    "240 people at two field strengths": (240, 2),
    "80 people at 30 sites": (80, 30),
    "400 people at 60 sites": (400, 60),
    "240 people at ABIDE's 21 sites": (240, 0),
}


def at_chance(estimates: Sequence[Estimate], chance: float) -> list[str]:
    means = pd.DataFrame(judged(each, chance) for each in estimates).mean()
    return [f"{means['value']:.3f}", f"{means['covered']:.1%}", f"{means['above']:.1%}"]


def confounding(people: Population, cohorts: int, rng: np.random.Generator) -> pd.DataFrame:
    rows = []
    for kind, judge in JUDGES.items():
        for case in (case for case, (_, simulated) in CONFOUNDS.items() if simulated or people.sites.any()):
            plain, balanced = zip(*(confounded(people, case, kind, rng) for _ in range(cohorts)), strict=True)
            rows.append([case, judge.title, at_chance(plain, judge.chance)[0], *at_chance(balanced, judge.chance)])
    return pd.DataFrame(rows, columns=["Cohort", "Score", "Plain", "Balanced", "Covers chance", "Better than chance"])


OWN_CASES = {
    "240 people": {},
    "240 people; sites differ in their share of cases": {"confound": "site"},
    "240 people; most cases at 1.5 T": {"confound": "field"},
    "80 people at 21 sites, which differ in their share": {"confound": "site", "people": 80},
}


def own_scores(seed: int, **case: object) -> list[Estimate]:
    """The plain and the balanced AUROC without disease, from the command's folds and its ``linear`` model."""
    cohort = abide(seed, disease="none", **case)
    people = cohort.people.astype(dict.fromkeys(cohort.people.columns.intersection(["field_strength"]), str))
    covariates = tuple(people.columns.intersection(["age", "sex", "site", "field_strength"]))
    rules, labels = FitRules(covariates, tuple(set(covariates) - {"age"})), people["label"].to_numpy()
    X, everyone = pd.DataFrame(np.hstack(list(cohort.tables.values()))).join(people[list(covariates)]), people.index
    for split in cross_validation(everyone.to_numpy(), labels, np.empty(0, int), FOLDS, seed, rules.sites(people)):
        model = SurfaceClassifier(covariates=covariates).fit(X.iloc[split.train], labels[split.train])
        people.loc[split.test, "probability"] = model.predict_proba(X.iloc[split.test])[:, 1]
        people.loc[split.test, "fold"] = split.name
    evaluation = Evaluation(people.assign(features="mssm", model="linear"), people, rules)
    return [evaluation.estimate(("mssm", "linear"), name) for name in ("auroc", "auroc_balanced")]


def own_model(seeds: range) -> pd.DataFrame:
    rows = []
    for title, case in OWN_CASES.items():
        plain, balanced = zip(*(own_scores(seed, **case) for seed in seeds), strict=True)
        rows += [[title, name, *at_chance(found, 0.5)] for name, found in (("Plain", plain), ("Balanced", balanced))]
    return pd.DataFrame(rows, columns=["Cohort", "AUROC", "Mean", "Covers chance", "Better than chance"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohorts", type=int, default=200, help="in each setting")
    parser.add_argument("--seed", type=int, default=0, help="the intervals were tuned on seeds from 100 up")
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    populations = {noise: Population.of(noise, rng) for noise in ["simulated", "ABIDE"][: 1 + DATA.exists()]}
    for kind, judge in JUDGES.items():
        table = coverage(kind, populations, options.cohorts, rng)
        print(f"### Coverage: {kind}\n\n{markdown(summary(kind, table))}\n")
        alarms = table.xs(0, level="Effect")["above"].groupby("score").agg(["mean", "max"])
        for name, (mean, most) in alarms.loc[list(judge.compared[:2])].iterrows():
            print(f"On noise, `{name}` is better than chance in {mean:.1%} of cohorts (at most {most:.1%}).\n")
    ratios = widths(populations, options.cohorts // 4, rng)
    print(f"### Width on noise, as a multiple of the bootstrap's\n\n{markdown(ratios)}\n")
    table = confounding(list(populations.values())[-1], options.cohorts, rng)
    print(f"### No disease, and sites that differ in their outcomes\n\n{markdown(table)}")
    if DATA.exists():
        table = own_model(range(1000 * (1 + options.seed), 1000 * (1 + options.seed) + options.cohorts))
        print(f"\n### No disease, and the command's own model\n\n{markdown(table)}")


if __name__ == "__main__":
    main()
