"""What a model's score says about one person: its range, how far to trust it, and how it came about."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit, ndtri

from mssmplus_app.features import FAMILIES
from mssmplus_app.models.card import AGE_STEP, SEEN, beats_chance, novelties
from mssmplus_app.models.ensemble import Ensemble, Scores, family_distances
from mssmplus_app.models.patches import by_region
from mssmplus_app.stats.metrics import Z_95
from mssmplus_app.surface.quality import MAD_TO_SD

UNCHECKED = "quality is unchecked"
CLEAR_ODDS = 2.0  # a conclusion needs a probability of 2/3 or 1/3
FAULTY_SD = 8.0  # a supervertex so far from the controls, and from the rest of its own scan, is no brain tissue
MOST_INVALID_SHARE = 0.02
FAR_YEARS = 10  # beyond the training ages
REGIONS_NAMED = 6
BEST_AUROC, LEAST_BRIER = 0.999, 0.02  # a cohort without one error still leaves some doubt
LOGISTIC_VARIANCE = np.pi**2 / 3  # of the log odds of the people who inform a calibration


def assess(model: Ensemble, scans: pd.DataFrame, scores: Scores) -> pd.DataFrame:
    """For each scan the score, the ends of its range, the ``conclusion`` and a list of ``cautions``.

    ``scans`` have the columns that the model reads, and ``quality``, ``filled_share`` and ``trained``.
    """
    column, is_number = model.rules.kind.column, scores.interval is not None
    faults = _faults(model, scans["filled_share"].to_numpy(), scores.deviations)
    youngest, oldest = model.card["Population"]["AgeRange"] or (-np.inf, np.inf)
    ages = scans["age"].to_numpy(float)  # their caution is among the others
    unreliable = np.array([bool(own) for own in faults]) | (ages < youngest - FAR_YEARS) | (ages > oldest + FAR_YEARS)
    if scores.interval is None:
        ends = probability_range(model.card, scores)
        conclusions = _conclusions(model.card, scores.probabilities, ends)
    else:
        ends, conclusions = scores.interval, np.full(len(scans), "estimate")
    ends = np.where(unreliable[:, None], np.nan if is_number else [0, 1], ends)
    cautions = [[*own, *_cautions(model, scan)] for own, scan in zip(faults, scans.to_dict("records"), strict=True)]
    values = {column: scores.probabilities, f"{column}_low": ends[:, 0], f"{column}_high": ends[:, 1]}
    words = {"conclusion": np.where(unreliable, "unreliable", conclusions), "cautions": cautions}
    return pd.DataFrame(values | words, scans.index)


def probability_range(card: Mapping[str, Any], scores: Scores) -> np.ndarray:
    """(n, 2): a 95% range for the share of cases among people with each score.

    The calibration rests on a limited cohort, so its level and its slope are uncertain. The mean of the folds has an
    error too.
    """
    population, tested, logits = card["Population"], card["CrossValidation"], scores.reading.logits
    folds = logit(scores.by_fold.clip(1e-15, 1 - 1e-15))
    # The logistic model's own variance, doubled as in every cross-validation.
    level_variance = 2 / (population["People"] * max(tested.get("brier", 0.25), LEAST_BRIER))
    level_margin = Z_95 * np.sqrt(level_variance + folds.var(0, ddof=1) / len(folds))
    # Calibrated log odds grow in proportion to the groups' distance, whose interval follows from the AUROC's. Where the
    # groups hardly overlap, the slope rests on the few people near the border, as the level does.
    least, distance = ndtri(np.clip([tested.get("auroc_low", 0), tested.get("auroc", 0.5)], 0.5, BEST_AUROC))
    slope_margin = max(1 - least / distance if distance else 1, Z_95 * np.sqrt(level_variance / LOGISTIC_VARIANCE))
    # The calibration judged single folds, each trained without a part of the cohort. Their mean may know more.
    slopes = np.exp([-slope_margin, slope_margin]) * [1, len(folds) / (len(folds) - 1)]
    shifts = np.sort(np.outer(logits - logit(population["CaseShare"]), slopes - 1))
    return expit(logits[:, None] + np.hypot(shifts, level_margin[:, None]) * [-1, 1])


def _conclusions(card: Mapping[str, Any], probabilities: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """A scan must also move the probability: the training share of cases is what a model says when it knows nothing."""
    if not beats_chance(card):
        return np.full(len(probabilities), "inconclusive")
    lower, upper = sorted((0.5, card["Population"]["CaseShare"]))
    is_case = (probabilities >= CLEAR_ODDS / (1 + CLEAR_ODDS)) & (ends[:, 0] > upper)
    is_control = (probabilities <= 1 / (1 + CLEAR_ODDS)) & (ends[:, 1] < lower)
    return np.select([is_case, is_control], ["case", "control"], "inconclusive")


def _faults(model: Ensemble, filled_shares: np.ndarray, deviations: np.ndarray) -> list[list[str]]:
    """For each scan, the reasons why its score cannot be trusted at all."""
    if not model.method.reads_scans:
        return [[] for _ in deviations]
    apart = np.abs(deviations - np.median(deviations, 1, keepdims=True))
    spread = np.maximum(MAD_TO_SD * np.median(apart, 1, keepdims=True), 1)
    invalid = filled_shares + (np.minimum(apart, np.abs(deviations)) > FAULTY_SD * spread).mean(1).max(1)
    distances, found = family_distances(deviations, model.method.feature_set), []
    for row, share in enumerate(invalid):
        far = [family for family, usual in model.usual_distances.items() if distances[family][row] > usual]
        reasons = {
            f"{share:.0%} of the cortex has invalid or implausible values": share > MOST_INVALID_SHARE,
            f"the features lie outside the training population ({', '.join(far)})": far,
        }
        found.append([reason for reason, holds in reasons.items() if holds])
    return found


def _cautions(model: Ensemble, scan: Mapping[Any, Any]) -> Iterator[str]:
    population, batch = model.card["Population"], model.rules.batch
    if scan["trained"]:
        yield SEEN
    yield from novelties(population, scan)
    if batch and scan[batch] not in model.harmonized_sites:
        yield f"not harmonised: the model does not know this {batch} (see --adapt)"
    levels, counted = model.known_levels, {"age", *population["Counts"]} - {"sex"}
    for column in (name for name in model.columns if name not in counted):
        if pd.isna(scan[column]):
            yield f"{column} is unknown, so the training average was assumed"
        elif column in levels and str(scan[column]) not in levels[column]:
            yield f"{column} {scan[column]} is new or was rare in training, so the training average was assumed"
    if scan["quality"] == "unchecked":
        yield UNCHECKED


@dataclass(frozen=True, eq=False)
class Explanation:
    """How the ``scores`` of one scan came about. Its steps are in log odds, or in the units of a number."""

    model: Ensemble
    scores: Scores
    at_other_ages: dict[float, float]

    @classmethod
    def of(cls, model: Ensemble, features: np.ndarray, scan: pd.DataFrame) -> "Explanation":
        """``features`` are (n_cortex, n_maps, 1), and ``scan`` is one row."""
        age, span, others = scan["age"].item(), model.card["Population"]["AgeRange"], {}
        if span and "age" in model.columns:
            ages = span if pd.isna(age) else [age - AGE_STEP, age + AGE_STEP]
            aged = model.score(features.repeat(2, axis=2), scan.iloc[[0, 0]].assign(age=ages), explain=False)
            others = dict(zip(ages, aged.probabilities.tolist(), strict=True))
        return cls(model, model.score(features, scan), others)

    @property
    def patch_maps(self) -> dict[str, dict[str, np.ndarray]]:
        """One value for each supervertex, by the kind of map and by its name."""
        deviations = dict(zip(self.model.method.feature_set.maps, self.scores.deviations[0].T, strict=True))
        own = {name: {name: values[0]} for name, values in self.scores.reading.explanations.items()}
        return {"deviation": deviations} | own

    @cached_property
    def supervertices(self) -> pd.DataFrame:
        """As ``desc-supervertices_prediction.tsv``."""
        maps = {name: values[0] for name, values in self.scores.reading.explanations.items()}
        deviations = {f"z_{name}": z for name, z in self.patch_maps["deviation"].items()}
        return self.model.patches.explained(maps).assign(**deviations)

    @cached_property
    def regions(self) -> pd.DataFrame:
        """As ``desc-regions_prediction.tsv``.

        Formats 1 and 2 lack the spread of a region's mean. The mean spread of its supervertices is at least as large,
        so with that a z-score is a lower bound.
        """
        model, patches = self.model, self.model.patches
        shares, spreads = patches.region_shares, _inverse(model.control_scale.numpy())
        scale = _inverse(shares @ spreads) if model.region_scale is None else model.region_scale.numpy()
        z = (shares @ (self.scores.deviations[0] * spreads) * scale)[pd.unique(patches.regions)]
        columns = {f"z_{name}": own for name, own in zip(model.method.feature_set.maps, z.T, strict=True)}
        return by_region(self.supervertices).assign(**columns, z_is_lower_bound=model.region_scale is None)

    def deviating(self, family: str) -> pd.DataFrame:
        """The regions beyond the controls' usual range in the family's middle map, furthest first."""
        regions = self.regions.rename(columns={f"z_{FAMILIES[family].middle_map}": "z"})
        return regions[regions["z"].abs() > Z_95].sort_values("z", key=abs, ascending=False)

    @property
    def steps(self) -> pd.DataFrame:
        """The way from the typical person to this one: each step's ``kind``, ``name``, ``start`` and ``end``.

        The regions with the largest parts are named. What the attributions of a network miss goes with the others.
        """
        reading, typical, rows = self.scores.reading, self.model.typical, []
        from_columns = 0.0 if reading.from_columns is None else float(reading.from_columns[0])
        if reading.attributions is not None and reading.attributions.any():
            regions = self.regions.sort_values("attribution", key=abs, ascending=False)
            named = regions.head(REGIONS_NAMED).sort_values("attribution", ascending=False)
            rows += [("region", f"{each.hemi} {each.region}", each.attribution) for each in named.itertuples()]
            rest = reading.logits[0] - typical - from_columns - named["attribution"].sum()
            rows += [("others", str(len(regions) - len(named)), rest)]
        if reading.from_columns is not None:
            table = self.model.chains[0].table
            rows += [("columns", ", ".join(table.effects.design.columns) if table else "", from_columns)]
        steps = pd.DataFrame(rows, columns=["kind", "name", "step"])
        ends = typical + steps["step"].cumsum()
        return steps.assign(start=ends - steps["step"], end=ends)


def _inverse(values: np.ndarray) -> np.ndarray:
    """0 stands for a map that does not vary."""
    return np.divide(1, values, out=np.zeros(values.shape), where=values > 0)
