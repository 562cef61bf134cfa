"""How often maps show an effect where there is none, and how often they find one that is there.

The noise is real: 138 people's left caudate surface, and ABIDE's regional contrast and thickness on fsaverage5.
The second has real variation between regions, people and sites, but not within a region.
"""

import argparse
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product

import numpy as np
import pandas as pd
import statsmodels.api as sm
from real_cohorts import DATA, abide, real_template
from scipy import sparse, stats
from statsmodels.regression.mixed_linear_model import MixedLMParams
from timing import markdown

from mssmplus_app.cohort.change import likeliest_ratio, slope_weights
from mssmplus_app.features import FeatureSet
from mssmplus_app.stats.normative import z_scores
from mssmplus_app.stats.permutation import GroupMap, PermutationTest, Surface
from mssmplus_app.stats.pls import PublishedScores
from mssmplus_app.surface.mesh import Mesh
from mssmplus_app.surface.smoothing import Smoother, smoothing_steps

MSSMPLUS, MSSM = FeatureSet.parse("mssmplus"), FeatureSet.parse("mssm")
VERTICES = 600  # at most so many are kept of each surface, so that thousands of cohorts take minutes
Random = np.random.Generator


@dataclass(frozen=True)
class Noise:
    """Real people's maps: ``surface`` holds what site, age and sex leave of them, and ``shifts`` what those explain."""

    surface: Surface
    shifts: np.ndarray
    people: pd.DataFrame
    sets: dict[str, list[int]]
    scales: np.ndarray
    patch: np.ndarray  # a third of the surface


@cache
def caudate() -> Noise:
    data = np.load(DATA / "cohorts/caudate/caudate.npz")
    people = pd.read_csv(DATA / "cohorts/caudate/participants.tsv", sep="\t").set_index("participant_id")
    people, mesh = people.loc[data["participant_id"]].reset_index(), Mesh(data["lh_coords"], data["lh_faces"])
    values = np.stack([data["thickness"].T, data["curvature"].T], axis=1)[: mesh.n_vertices]
    people = people.assign(age=people["age"].fillna(people["age"].mean()), site="one")
    along = mesh.coordinates[:, np.ptp(mesh.coordinates, axis=0).argmax()]
    kept = np.random.default_rng(0).choice(mesh.n_vertices, VERTICES, replace=False)
    surface, along = _coarse(values[kept], mesh.adjacency, mesh.vertex_areas, kept), along[kept]
    return _noise(surface, people, {"one map": [0], "several": [0, 1]}, np.ones(2), along)


@cache
def cortex() -> Noise:
    """All 11 maps of MSSM+ for everyone in ABIDE. Sulcal depth and curvature are only noise."""
    painted, template = abide(0, people=len(_abide_people()), disease="none"), real_template()
    kept = template.to_cortex(np.arange(side.n_vertices) < 162 for side in template)  # an icosphere
    rows = [np.hstack(list(painted.maps(row, MSSMPLUS).values()))[kept] for row in range(len(painted.people))]
    surface = _coarse(np.stack(rows, axis=2), *_whole_cortex(), np.flatnonzero(kept))
    along = template.to_cortex(side.white.coordinates[:, 1] for side in template)[kept]
    sets = {"one map": [MSSMPLUS.maps.index("thickness")], "several": list(range(len(MSSMPLUS.maps)))}
    return _noise(surface, painted.people, sets, np.array(MSSMPLUS.balancing_scales), along)


def _coarse(values: np.ndarray, adjacency: sparse.csr_array, areas: np.ndarray, kept: np.ndarray) -> Surface:
    """Each kept vertex stands for those that are nearest to it."""
    nearest = sparse.csgraph.dijkstra(adjacency, indices=kept, min_only=True, return_predecessors=True)[2]
    members = sparse.csr_array(nearest[:, None] == kept)
    return Surface(values, members.T @ adjacency @ members, areas @ members)


@cache
def _whole_cortex() -> tuple[sparse.csr_array, np.ndarray]:
    adjacency = sparse.block_diag([side.cortex_adjacency for side in real_template()], "csr")
    return adjacency, real_template().to_cortex(side.areas_mm2 for side in real_template())


def _abide_people() -> pd.DataFrame:
    return pd.read_csv(DATA / "cohorts/abide-contrast/participants.tsv", sep="\t").dropna(subset=["age", "sex"])


def _noise(surface: Surface, people: pd.DataFrame, sets: dict, scales: np.ndarray, along: np.ndarray) -> Noise:
    """In standard deviations, and with the people first in memory, so that a cohort is quick to draw.

    The curved part of the change with age is left out. If cases are older, it is a true difference between the groups.
    """
    held = pd.get_dummies(people[["age", "sex", "site"]], columns=["sex", "site"]).to_numpy(float)
    curved = np.column_stack([held, np.vander(stats.rankdata(people["age"]) / len(people), 4)])
    shifts, smooth = (surface.features @ np.linalg.pinv(each).T @ each.T for each in (held, curved))
    own = surface.features - smooth
    own, shifts = (
        np.moveaxis(each / own.std(2, keepdims=True), 2, 0).astype(np.float32, "C") for each in (own, shifts)
    )
    surface = replace(surface, features=np.moveaxis(own, 0, 2))
    return Noise(surface, np.moveaxis(shifts, 0, 2), people, sets, scales, along < np.quantile(along, 1 / 3))


@dataclass
class Study:
    """One cohort. Version 0.2.0 held only ``known`` equal by default, and permuted within ``strata``."""

    noise: Noise
    values: np.ndarray
    tested: np.ndarray
    known: np.ndarray
    scanners: np.ndarray
    strata: np.ndarray | None = None
    weights: np.ndarray | None = None

    def maps(self, seed: int, correction: str) -> dict[str, GroupMap]:
        covariates, options = np.hstack([self.known, self.scanners]), {"permutations": 199, "seed": seed}
        if correction == "0.2.0":
            covariates = self.known if self.strata is None else covariates
            test = PermutationTest(self.tested, covariates, self.strata, randomization="permute", **options)
        else:
            options["permutations"] = 99 if correction == "tfce" else 199
            test = PermutationTest(self.tested, covariates, weights=self.weights, correction=correction, **options)
        surfaces, scales = [replace(self.noise.surface, features=self.values)], self.noise.scales
        return test.run(surfaces, self.noise.sets, map_scales=None if correction == "0.2.0" else scales)


def study(noise: Noise, rows: np.ndarray, tested: np.ndarray, spread: np.ndarray | float = 1.0) -> Study:
    people = noise.people.iloc[rows]
    values = noise.shifts[..., rows] + noise.surface.features[..., rows] * np.float32(spread)
    known = pd.get_dummies(people[["age", "sex"]], columns=["sex"]).to_numpy(float)
    return Study(noise, np.ascontiguousarray(values), tested, known, pd.get_dummies(people["site"]).to_numpy(float))


def groups(
    source: Callable[[], Noise], rng: Random, cases: int, spread: float = 1, *, local: bool = False, older: bool = False
) -> Study:
    noise = source()
    rows = rng.choice(len(noise.people), 138, replace=False)
    if older:
        rows = rows[np.argsort(-noise.people["age"].iloc[rows].rank().to_numpy() + rng.normal(0, 60, 138))]
    case = np.arange(138) < cases
    return study(noise, rows, case * 1.0, 1 + (spread - 1) * case * (noise.patch[:, None, None] if local else 1))


def _some(rng: Random, count: int = 138) -> np.ndarray:
    return rng.choice(len(cortex().people), count, replace=False)


def uneven_sites(rng: Random) -> Study:
    rows, sites = _some(rng), pd.factorize(cortex().people["site"])[0]
    return study(cortex(), rows, 1.0 * (rng.random(138) < rng.choice([0.25, 0.75], sites.max() + 1)[sites[rows]]))


def field_strength(rng: Random) -> Study:
    """At 1.5 T, where most cases are scanned, the maps are shifted by about one SD and are noisier."""
    case = np.arange(138) < 69
    low = rng.random(138) < np.where(case, 0.8, 0.2)
    each = study(cortex(), _some(rng), case * 1.0, 1 + 0.3 * low)
    each.values += np.float32(rng.normal(1, 0.3, (len(each.values), 1, 1)) * low)
    return replace(each, scanners=np.column_stack([each.scanners, low]))


def small_sites(rng: Random) -> Study:
    """80 people. ABIDE's larger sites are split at random, until there are 30."""
    rows = _some(rng, 80)
    sites = pd.factorize(cortex().people["site"].iloc[rows])[0]
    while sites.max() < 29:
        sites[np.flatnonzero(sites == np.bincount(sites).argmax())[::2]] = sites.max() + 1
    each = study(cortex(), rows, rng.permutation(80) % 2 * 1.0)
    return replace(each, scanners=np.eye(30)[sites], strata=sites)


def mmse(rng: Random) -> Study:
    """OASIS-1's real scores, with their ceiling. People vary more, the lower they score."""
    scores = rng.choice(_table("oasis1/participants.tsv")["mmse"].dropna(), 138, replace=False)
    return study(cortex(), _some(rng), scores, 1 + 0.04 * (30 - scores))


def trend(rng: Random) -> Study:
    stage = rng.choice(3, 138, p=[0.55, 0.3, 0.15])
    return study(cortex(), _some(rng), stage * 1.0, 1 + 0.2 * stage)


def interaction(rng: Random) -> Study:
    """Cases, who vary more, carry the gene more often. The disease and the gene each shift the maps by 1.5 SD."""
    case = np.arange(138) < 45
    gene = rng.random(138) < np.where(case, 0.6, 0.25)
    each = study(cortex(), _some(rng), (case - case.mean()) * (gene - gene.mean()), 1 + 0.4 * case)
    each.values += np.float32(1.5 * case + 1.5 * gene)
    return replace(each, known=np.column_stack([each.known, case, gene]))


@cache
def _table(name: str) -> pd.DataFrame:
    return pd.read_csv(DATA / "cohorts" / name, sep="\t")


def visits() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of OASIS-2: each scan's person and years since their first, and who has dementia."""
    table = _table("oasis2/visits.tsv").query("group != 'Converted'")
    case = table.drop_duplicates("participant_id")["group"] == "Demented"
    return pd.factorize(table["participant_id"])[0], table["days"].to_numpy() / 365.25, case.to_numpy(float)


def slopes(scans: np.ndarray, sampled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each person's yearly change in ``scans`` (..., n_scans), and their weight as ``sampled`` rows give it."""
    person, years, _ = visits()
    times = years - pd.Series(years).groupby(person).transform("mean").to_numpy()
    spreads = np.bincount(person, times**2)
    shares = np.float32(np.eye(len(spreads))[person] * (times / spreads[person])[:, None])
    change = (scans.reshape(-1, len(person)) @ shares).reshape(*scans.shape[:-1], -1)
    return change, slope_weights(spreads, likeliest_ratio(sampled, person, times))


def change(rng: Random) -> Study:
    """Cases are followed for less time. True slopes vary by 0.3 of the scans' noise, and by 0.42 in cases."""
    (person, years, case), maps = visits(), cortex().surface.features
    rows = _some(rng, len(case) + len(person))
    each = study(cortex(), rows[: len(case)], case)
    scans = maps[..., rows[len(case) :]] + maps[..., rows[person]] * np.float32((0.3 + 0.12 * case[person]) * years)
    each.values, each.weights = slopes(scans, scans[::60].reshape(-1, len(person)))
    return each


def _of_both(name: str, *how: float, **options: bool) -> dict[str, Callable[[Random], Study]]:
    sources = {"Caudate": caudate, "ABIDE": cortex}.items()
    return {f"{title}: {name}": lambda rng, own=own: groups(own, rng, *how, **options) for title, own in sources}


NULLS = {
    **_of_both("30 cases vary 1.2 times as much", 30, 1.2),
    **_of_both("30 older cases vary 1.4 times as much", 30, 1.4, older=True),
    **_of_both("8 cases vary 1.4 times as much", 8, 1.4),
    **_of_both("30 cases vary 1.4 times as much in a third of the surface", 30, 1.4, local=True),
    **_of_both("8 cases vary 1.4 times as much in a third of the surface", 8, 1.4, local=True),
    "ABIDE: sites differ in their share of cases": uneven_sites,
    "ABIDE: most cases are scanned at 1.5 T": field_strength,
    "ABIDE: 80 people at 30 sites": small_sites,
    "ABIDE: MMSE as the outcome": mmse,
    "ABIDE: a trend over three stages": trend,
    "ABIDE: an interaction, with both main effects strong": interaction,
    "ABIDE: change, at OASIS-2's visit times": change,
}
PLANTED = {  # with the size of the effect, in standard deviations
    "Caudate: 30 cases": (partial(groups, caudate, cases=30), 0.3),
    "Caudate: 8 cases": (partial(groups, caudate, cases=8), 0.5),
    "ABIDE: 30 cases": (partial(groups, cortex, cases=30), 0.45),
    "ABIDE: 8 cases": (partial(groups, cortex, cases=8), 0.8),
    "ABIDE: 80 people at 30 sites": (small_sites, 0.6),
}


def _outcomes(each: Study, seed: int, where: np.ndarray) -> Iterator[tuple[str, str, float]]:
    for correction, title in {"0.2.0": "Version 0.2.0", "cluster": "Clusters", "tfce": "TFCE"}.items():
        if correction == "0.2.0" and where.all() and seed % 4:  # its false findings need no fine measure
            continue
        for name, result in each.maps(seed, correction).items():
            yield name, title, (result.p_corrected[where] <= 0.05).any()
            if correction == "cluster" and where.all():
                yield name, "FDR", (result.p_fdr <= 0.05).any()
                yield name, "Vertices with p < 0.05", (result.logp > 1.301).mean()
                yield name, "Vertices with p < 0.01", (result.logp > 1.999).mean()


def _rates(rows: list[tuple], total: bool) -> str:
    table = pd.DataFrame(rows, columns=["Cohorts", "maps", "measure", "value"])
    table = pd.concat([table, table.assign(Cohorts="All")]) if total else table
    means = table.groupby(["Cohorts", "measure", "maps"], sort=False)["value"].mean().map("{:.1%}".format)
    cells = means.groupby(["Cohorts", "measure"], sort=False).agg(", ".join)
    return markdown(cells.unstack(sort=False).reset_index())


def false_findings(seeds: range) -> str:
    """Each cell gives one map, and then several."""
    rows = []
    for number, (name, make) in enumerate(NULLS.items()):
        for seed in seeds:
            each = make(np.random.default_rng([seed, number]))
            rows += [(name, *row) for row in _outcomes(each, seed, np.ones(len(each.values), bool))]
    return _rates(rows, total=True)


def power(seeds: range) -> str:
    """Groups have equal spread. Version 0.2.0 is told of the sites, but does not balance the families."""
    rows = []
    for number, (name, (make, size)) in enumerate(PLANTED.items()):
        for seed in seeds[: len(seeds) // 2]:
            each = make(np.random.default_rng([seed, len(NULLS) + number]))
            each.values[each.noise.patch, :9] += np.float32(size * each.tested)  # not sulcal depth and curvature
            each.strata = each.scanners.argmax(1)
            rows += [(name, *row) for row in _outcomes(each, seed, each.noise.patch)]
    return _rates(rows, total=False)


def published_order(seeds: range) -> str:
    rows, everyone = [], np.arange(138)
    for seed in seeds:
        each = groups(caudate, np.random.default_rng(seed), 30, older=True)
        basis, sets = sm.add_constant(each.known[:, 0]), each.noise.sets
        scores = PublishedScores(each.values, list(sets.values()), each.tested, basis, everyone[30:], everyone)
        test = PermutationTest(each.tested, permutations=99, randomization="permute", seed=seed)
        results = test.run([replace(each.noise.surface, features=scores)], {name: [at] for at, name in enumerate(sets)})
        title = "Caudate: 30 older cases with equal spread"
        rows += [(title, name, "The published order", own.p_corrected.min() <= 0.05) for name, own in results.items()]
    return _rates(rows, total=False)


def fusion(seeds: range) -> str:
    """240 people on fsaverage5, with ADNI's pattern in thickness and in contrast."""
    (adjacency, areas), rows = _whole_cortex(), []
    smoother = Smoother(adjacency, np.ones(len(areas), bool), smoothing_steps(10, areas.mean()))
    sets = {name: FeatureSet.parse(name).positions_in(MSSM) for name in ("mssm", "thickness")}
    for seed in seeds[:10]:
        painted = abide(seed)
        people, surfaces = painted.people, [Surface(smoother(painted.features(MSSM)), adjacency, areas)]
        for title, columns, options, scales in (
            ("Version 0.2.0's defaults", ["age", "sex"], {"randomization": "permute"}, None),
            (
                "Its test, with today's defaults",
                ["age", "sex", "site"],
                {"randomization": "permute"},
                MSSM.balancing_scales,
            ),
            ("Clusters", ["age", "sex", "site"], {}, MSSM.balancing_scales),
            ("TFCE", ["age", "sex", "site"], {"correction": "tfce"}, MSSM.balancing_scales),
        ):
            test = PermutationTest(people["label"], pd.get_dummies(people[columns]), permutations=499, **options)
            for name, result in test.run(surfaces, sets, map_scales=scales).items():
                rows.append((f"`{name}`", name, title, np.average(result.p_corrected <= 0.05, weights=areas)))
    return _rates(rows, total=False).replace("Cohorts", "Cortex found by")


def mixed_model(seeds: range) -> str:
    """A planted change in one measure. It moves the mixed model's estimate and not its error, so one fit will do."""
    (person, years, case), rng, count = visits(), np.random.default_rng(seeds.start), len(seeds) // 2
    start, slope = rng.normal(size=(2, count, len(case)))[..., person]
    scans, sizes = 3 * start + 0.3 * slope * years + rng.normal(size=start.shape), np.array([0, -0.25, 0.25])
    fixed, ours = sm.add_constant(np.column_stack([years, case[person], years * case[person]])), []
    for size in sizes:
        planted = scans + size * fixed[:, 3]
        values, weights = slopes(planted[:, None], planted)
        surface = Surface(values, sparse.csr_array((count, count)), np.ones(count))
        ours.append(PermutationTest(case, weights=weights).run([surface], {"one": [0]})["one"].logp)
    truth = MixedLMParams.from_components(cov_re=np.diag([9, 0.09]), fe_params=np.zeros(4))
    with warnings.catch_warnings(action="ignore"):  # statsmodels warns when a variance is estimated near 0
        fits = [sm.MixedLM(own, fixed, person, fixed[:, :2]).fit(truth, method="lbfgs") for own in scans]
        z = np.array([(fit.params[3] + sizes) / fit.bse[3] for fit in fits]).T
    sound = np.isfinite(z[0])  # the few fits that give no standard error are not held against the mixed model
    evidence = np.array([ours, -np.log10(2 * stats.norm.sf(np.abs(z)))])[..., sound]
    null, planted = evidence[:, 0], evidence[:, 1:].reshape(2, -1)
    rates = {
        "False findings at p < 0.05": (null > 1.301).mean(1),
        "Power at p < 0.05": (planted > 1.301).mean(1),
        "Power at 5% of false findings": (planted > np.quantile(null, 0.95, axis=1)[:, None]).mean(1),
    }
    table = pd.DataFrame(rates, pd.Index(["Weighted slopes", "statsmodels' mixed model"], name="Method"))
    return markdown(table.map("{:.1%}".format).reset_index())


def deviations(seeds: range) -> str:
    """The share of z-scores beyond 1.96 among ABIDE's controls, whom the model has not seen."""
    people = _abide_people().query("group != 'autism'").reset_index(drop=True)
    fixed, everyone = (
        np.column_stack([np.ones(len(people)), people["age"], people["sex"] == "M"]),
        people.index.to_numpy(),
    )
    sites, rows = pd.factorize(people["site"])[0], []
    for name, seed in product(("thickness", "contrast"), seeds[:10]):
        table = _table(f"abide-contrast/{name}.tsv").set_index("participant_id").loc[people["participant_id"]]
        values, rng = table.fillna(table.mean()).to_numpy()[:, None], np.random.default_rng(seed)
        order, site_order = rng.permutation(len(people)), rng.permutation(sites.max() + 1)
        for title, seen in {
            f"All {len(people)} controls, each from the other nine parts": everyone >= 0,
            "Half of the controls, from the other half": order % 2 == 0,
            "The others, from 60 controls": order < 60,
            "A third of the sites, from the other sites": site_order[sites] % 3 > 0,
        }.items():
            z = z_scores(values, fixed, sites[:, None], everyone, everyone[seen])
            rows.append((title, name, name.capitalize(), (np.abs(z if seen.all() else z[~seen]) > 1.96).mean()))
    return _rates(rows, total=False).replace("Cohorts", "Scored")


PARTS = {each.__name__: each for each in (false_findings, power, published_order, fusion, mixed_model, deviations)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--cohorts", type=int, default=400)
    parser.add_argument("--first-seed", type=int, default=0, help="the defaults were chosen on seeds from 1000")
    arguments = parser.parse_args()
    for name in arguments.parts:
        print(f"{PARTS[name](range(arguments.first_seed, arguments.first_seed + arguments.cohorts))}\n", flush=True)


if __name__ == "__main__":
    main()
