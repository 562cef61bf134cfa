"""Permutations, TFCE, smoothing and PLS on one fsaverage hemisphere, beside MNE, tfce, SciPy and scikit-learn.

The part ``mixed_model`` runs only if it is named. BrainStat needs NumPy 1, so install it in another environment,
and set ``BRAINSTAT_PYTHON`` to that one's Python.
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

import mne
import numpy as np
import tfce
import torch
from scipy import sparse
from sklearn.cross_decomposition import PLSRegression
from timing import comparison, seconds

from mssmplus_app.cohort.change import likeliest_ratio, slope_weights
from mssmplus_app.features import FeatureSet
from mssmplus_app.io.template import Hemisphere, load_template
from mssmplus_app.stats.permutation import PermutationTest, Surface
from mssmplus_app.stats.pls import pls_scores
from mssmplus_app.stats.streaming import spans
from mssmplus_app.stats.tensors import own_threads, product
from mssmplus_app.surface.smoothing import Smoother, smoothing_steps
from mssmplus_app.surface.tiles import compress, smooth_tiles

RNG = np.random.default_rng(0)
MSSMPLUS = FeatureSet.parse("mssmplus")
FOUR_SETS = {name: FeatureSet.parse(name).positions_in(MSSMPLUS) for name in ("thickness", "gwc", "mssm", "mssmplus")}
Row = tuple[str, str, float, float]
BRAINSTAT = """
import sys, time, numpy, pandas
from brainstat.stats.SLM import SLM
from brainstat.stats.terms import FixedEffect, MixedEffect

scans, person, years, case = numpy.load(sys.argv[1]).values()
fixed, started = pandas.DataFrame({"years": years, "case": case, "change": years * case}), time.perf_counter()
model = FixedEffect(fixed) + MixedEffect(pandas.Series(person.astype(str)), name_ran="person")
SLM(model, fixed["change"].to_numpy()).fit(scans.T)
print(time.perf_counter() - started)
"""


def smoothing(side: Hemisphere, smoother: Smoother, steps: int) -> Row:
    graph = (side.cortex_adjacency + sparse.eye_array(side.cortex.sum())).astype(np.float32)
    mean = sparse.csr_array(graph / graph.sum(axis=1)[:, None])
    maps, results = RNG.standard_normal((side.cortex.sum(), 32), np.float32), {}

    def iterate() -> None:
        results["scipy"] = maps
        for _ in range(steps):
            results["scipy"] = mean @ results["scipy"]

    times = seconds(iterate, 2), seconds(lambda: results.update(ours=smoother(maps)), 3, warm_up=True)
    np.testing.assert_allclose(results["ours"], results["scipy"], atol=1e-5)
    return "10 mm smoothing, a map of 32", "SciPy's sparse iteration", times[0] / 32, times[1] / 32


def compressed(side: Hemisphere, smoother: Smoother, smooth: np.ndarray) -> Surface:
    with own_threads():
        tiles = smooth_tiles([smoother], side.sphere.coordinates[side.cortex], smooth.shape[2])
    return Surface(compress(smooth, tiles), side.cortex_adjacency, side.areas_mm2[side.cortex], tiles)


def noise(side: Hemisphere, smoother: Smoother, *shape: int) -> np.ndarray:
    return smoother(RNG.standard_normal((side.cortex.sum(), *shape), np.float32))


def permutations(side: Hemisphere, smoother: Smoother, people: int, count: int) -> list[Row]:
    """The peer's time for a permutation is the difference between two runs, so its set-up is not held against it."""
    values, labels = noise(side, smoother, people), np.arange(people) % 2
    surface = Surface(values[:, None], side.cortex_adjacency, side.areas_mm2[side.cortex])
    groups, graph = (
        [np.ascontiguousarray(values[:, labels == each].T) for each in (0, 1)],
        sparse.coo_array(surface.adjacency),
    )

    def peer(n: int) -> float:
        options = {"threshold": 6.7, "adjacency": graph, "t_power": 0, "out_type": "indices", "verbose": "error"}
        return seconds(lambda: mne.stats.permutation_cluster_test(groups, n_permutations=n, **options))

    def ours(n: int) -> float:
        return seconds(lambda: PermutationTest(labels, permutations=n).run([surface], {"one": [0]}))

    def on_coefficients() -> None:
        PermutationTest(labels, permutations=count).run([compressed(side, smoother, values[:, None])], {"one": [0]})

    few = 20_000 // people
    _ = peer(2), ours(100)
    theirs, mine = (peer(few + 2) - peer(2)) / few, ours(count) / count
    rows, labellings = torch.from_numpy(values), torch.randn(count, people)
    bare = seconds(lambda: [product(rows[span], labellings).shape for span in spans(len(rows), 1600)]) / count
    work = f"A permutation with clusters, one feature, {people:,} scans"
    return [
        (work, "MNE's permutation_cluster_test", theirs, mine),
        ("The same", "the bare matrix product", bare, mine),
        ("The same on coefficients", "MNE's", theirs, seconds(on_coefficients) / count),
    ]


def pls(people: int = 1840, vertices: int = 8000, sampled: int = 300) -> Row:
    values, labels = RNG.standard_normal((vertices, 11, people), np.float32), np.arange(people) % 2
    theirs = seconds(
        lambda: [PLSRegression(1).fit(each.T, labels).x_scores_ for each in values[:sampled]], warm_up=True
    )
    ours = seconds(lambda: pls_scores(values, labels), 2, warm_up=True)
    return (
        f"PLS fit and scores, 1,000 vertices, {people:,} scans",
        "scikit-learn",
        theirs / sampled * 1000,
        ours / vertices * 1000,
    )


def four_sets(side: Hemisphere, count: int, people: int = 2000, vertices: int = 3000) -> Row:
    values, labels = RNG.standard_normal((vertices, 11, people), np.float32), np.arange(people) % 2
    surface = Surface(values, side.cortex_adjacency[:vertices, :vertices], np.ones(vertices))
    test = PermutationTest(labels, permutations=count)
    alone, together = (
        seconds(lambda s=s: test.run([surface], s), 2) for s in ({"mssmplus": FOUR_SETS["mssmplus"]}, FOUR_SETS)
    )
    return f"Four feature sets, {people:,} scans, {vertices:,} vertices", "MSSM+ alone", alone, together


def enhancement(side: Hemisphere, smoother: Smoother, people: int = 300, count: int = 2000) -> list[Row]:
    """Our time is of a whole test, set-up included. The tfce package gets finished t maps, and as many threads."""
    values, labels, threads = noise(side, smoother, 11, people), np.arange(people) % 2, torch.get_num_threads()
    fused, graph = compressed(side, smoother, values), side.cortex_adjacency
    single, maps = compressed(side, smoother, values[:, :1]), values[:, 0, :32] / values[:, 0].std()
    groups = [np.ascontiguousarray(values[:, 0, labels == each].T) for each in (0, 1)]

    def ours(surface: Surface, n: int) -> float:
        test = PermutationTest(labels, permutations=n, correction="tfce")
        return seconds(lambda: test.run([surface], {"all": range(surface.features.shape[1])})) / n

    def by_mne(n: int) -> float:
        options = {
            "threshold": {"start": 0, "step": 0.1, "e_power": 1, "h_power": 2},
            "adjacency": sparse.coo_array(graph),
        }
        options |= {"stat_fun": mne.stats.ttest_ind_no_p, "n_jobs": threads, "out_type": "indices", "verbose": "error"}
        return seconds(lambda: mne.stats.permutation_cluster_test(groups, n_permutations=n, **options))

    _ = ours(single, 19), by_mne(1 + threads)
    transform = seconds(lambda: tfce.tfce(maps, adjacency=graph, E=1, H=2, n_jobs=threads), 2) / maps.shape[1]
    stepped, one = (by_mne(1 + 7 * threads) - by_mne(1 + threads)) / (6 * threads), ours(single, count)
    return [
        (f"A whole TFCE permutation, one map, {people} scans", "the tfce package's transform alone", transform, one),
        ("The same", "MNE's TFCE, in steps of 0.1", stepped, one),
        ("The same for the 11 maps of MSSM+", "the tfce package's transform alone", transform, ours(fused, count)),
    ]


def questions(side: Hemisphere, smoother: Smoother, people: int = 500) -> list[Row]:
    """Each kind of question beside two groups, all with age and sex held equal."""
    surface = compressed(side, smoother, noise(side, smoother, 1, people))
    case, gene, sex = RNG.integers(0, 2, (3, people))
    held = np.column_stack([RNG.normal(70, 8, people), sex])

    def timed(tested: np.ndarray, covariates: np.ndarray = held, weights: np.ndarray | None = None) -> float:
        return seconds(lambda: PermutationTest(tested, covariates, weights=weights).run([surface], {"one": [0]})) / 1e4

    _, two_groups = timed(case), timed(case)
    times = {
        "a score": timed(30 - RNG.poisson(2, people)),
        "a trend": timed(RNG.integers(0, 3, people)),
        "an interaction": timed(case * gene, np.column_stack([held, case, gene])),
        "change": timed(case, weights=RNG.uniform(0.3, 2, people)),
    }
    return [
        (f"A permutation for {name}, {people} people", "two groups", two_groups, own) for name, own in times.items()
    ]


def mixed_model(side: Hemisphere, smoother: Smoother, people: int = 500, visits: int = 4) -> list[Row]:
    """BrainStat fits a random intercept for each person, once. Both start from the same smoothed maps in memory."""
    person, years = np.divmod(np.arange(people * visits), visits)
    scans, case = noise(side, smoother, len(person)) + noise(side, smoother, people)[:, person], person % 2

    def theirs() -> float:
        with tempfile.NamedTemporaryFile(suffix=".npz") as file:
            np.savez(file.name, scans, person, years, case)
            said = subprocess.check_output([os.environ["BRAINSTAT_PYTHON"], "-c", BRAINSTAT, file.name])
        return float(said.split()[-1])

    def ours() -> None:
        times = years - years.mean()
        spreads = np.bincount(person, times**2)
        slopes = (scans.reshape(-1, visits) @ np.float32(times[:visits] / spreads[0])).reshape(-1, 1, people)
        weights = slope_weights(spreads, likeliest_ratio(scans[::600], person, times))
        PermutationTest(case[::visits], weights=weights).run([compressed(side, smoother, slopes)], {"one": [0]})

    work = f"Change in one map with 10,000 permutations, {people} people with {visits} visits"
    return [(work, "one fit of BrainStat's mixed model", theirs(), seconds(ours))]


PARTS = {
    "clusters": lambda *mesh: [row for people in (200, 2000) for row in permutations(*mesh, people, 10_000)],
    "tfce": enhancement,
    "questions": questions,
    "smoothing": lambda side, smoother: [smoothing(side, smoother, smoothing_steps(10, side.areas_mm2.mean()))],
    "pls": lambda side, _: [pls(), four_sets(side, 10_000)],
    "mixed_model": mixed_model,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fsaverage", type=Path, help="FreeSurfer's fsaverage folder")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS)[:-1])
    arguments = parser.parse_args()
    side = load_template("fsaverage", arguments.fsaverage).hemispheres[0]
    smoother = Smoother(side.cortex_adjacency, side.cortex[side.cortex], smoothing_steps(10, side.areas_mm2.mean()))
    print(comparison([row for name in arguments.parts for row in PARTS[name](side, smoother)]))


if __name__ == "__main__":
    main()
