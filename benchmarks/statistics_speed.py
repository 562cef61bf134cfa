"""Permutations, smoothing and PLS on one fsaverage hemisphere, beside MNE, SciPy and scikit-learn."""

import argparse
from dataclasses import replace
from pathlib import Path

import mne
import numpy as np
import torch
from scipy import sparse
from sklearn.cross_decomposition import PLSRegression
from timing import comparison, seconds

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


def permutations(side: Hemisphere, smoother: Smoother, people: int, count: int) -> list[Row]:
    """The peer's time for a permutation is the difference between two runs, so its set-up is not held against it."""
    values, labels = smoother(RNG.standard_normal((side.cortex.sum(), people), np.float32)), np.arange(people) % 2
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
        with own_threads():
            tiles = smooth_tiles([smoother], side.sphere.coordinates[side.cortex], people)
        compressed = replace(surface, features=compress(surface.features, tiles), tiles=tiles)
        PermutationTest(labels, permutations=count).run([compressed], {"one": [0]})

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


def on_gpu(side: Hemisphere, people: int = 1840) -> str:
    values = RNG.standard_normal((side.cortex.sum(), 11, people), np.float32)
    surfaces = [Surface(values, side.cortex_adjacency, side.areas_mm2[side.cortex])] * 2
    test = PermutationTest(np.arange(people) % 2, device="cuda")
    time_s = seconds(lambda: test.run(surfaces, {"mssmplus": range(11)}))
    return f"{torch.cuda.get_device_name()}: 10,000 permutations of {people:,} scans and 11 features in {time_s:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fsaverage", type=Path, help="FreeSurfer's fsaverage folder")
    side = load_template("fsaverage", parser.parse_args().fsaverage).hemispheres[0]
    steps = smoothing_steps(10, side.areas_mm2.mean())
    smoother = Smoother(side.cortex_adjacency, np.ones(side.cortex.sum(), bool), steps)
    rows = [row for people in (200, 2000) for row in permutations(side, smoother, people, 10_000)]
    print(comparison([*rows, smoothing(side, smoother, steps), pls(), four_sets(side, 10_000)]))
    print(f"\n{on_gpu(side) if torch.cuda.is_available() else 'No GPU.'}")


if __name__ == "__main__":
    main()
