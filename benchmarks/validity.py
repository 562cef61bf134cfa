"""How often maps show a cluster when there is nothing to find, and how often they find what is there."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from simulated import MSSMPLUS, PROTOCOL, demo_template, labelled
from timing import markdown

from mssmplus_app.demo.simulation import Scenario, Simulation
from mssmplus_app.features import FeatureSet
from mssmplus_app.stats.design import age_design
from mssmplus_app.stats.permutation import GroupMap, PermutationTest, Surface
from mssmplus_app.stats.pls import PublishedScores
from mssmplus_app.surface.mesh import Mesh
from mssmplus_app.surface.smoothing import Smoother, smoothing_steps

PERMUTATIONS = 499
# Age and vendor are tied to the labels, the groups are unequal, and the vendor with most cases is the noisiest.
HARD = {"people": 90, "case_share": 0.33, "age_gap": 6, "vendor_bias": 0.3, "vendor_noise": 1.5}


def simulated(scenario: Scenario) -> tuple[Simulation, list[Surface]]:
    template = demo_template()
    simulation = Simulation(template, scenario)
    features, surfaces = simulation.features(MSSMPLUS), []
    for side in template:
        smoother = Smoother(side.cortex_adjacency, side.cortex[side.cortex], smoothing_steps(10, side.areas_mm2.mean()))
        surfaces.append(
            Surface(smoother(features[template.spans[side.hemi]]), side.cortex_adjacency, side.areas_mm2[side.cortex])
        )
    return simulation, surfaces


def nested(people: pd.DataFrame, surfaces: Sequence[Surface], sets: dict, seed: int, **options) -> dict[str, GroupMap]:
    covariates = PROTOCOL.design(people).matrix(people)
    test = PermutationTest(
        people.label.to_numpy(), covariates, people.vendor.to_numpy(str), permutations=PERMUTATIONS, seed=seed
    )
    return test.run(surfaces, sets, **options)


def published(people: pd.DataFrame, surfaces: Sequence[Surface], sets: dict, seed: int) -> dict[str, GroupMap]:
    labels, everyone = people.label.to_numpy(), np.arange(len(people))
    how = (
        list(sets.values()),
        labels,
        age_design(people, 1).matrix(people, intercept=True),
        everyone[labels == 0],
        everyone,
    )
    scores = [Surface(PublishedScores(each.features, *how), each.adjacency, each.areas) for each in surfaces]
    return PermutationTest(labels, permutations=PERMUTATIONS, seed=seed).run(
        scores, {name: [at] for at, name in enumerate(sets)}
    )


def false_clusters(
    cohort: str, people: pd.DataFrame, surfaces: Sequence[Surface], sets: dict, seed: int
) -> list[tuple]:
    return [
        (cohort, name, order.__name__, (result.cluster_p <= 0.05).any())
        for order in (nested, published)
        for name, result in order(people, surfaces, sets, seed).items()
    ]


def null_cohorts(count: int) -> list[tuple]:
    sets, rows = {"thickness": [8], "mssmplus": list(range(11))}, []
    for seed in range(count):
        simulation, surfaces = simulated(Scenario(effect=0, seed=seed, world=seed, **HARD))
        rows += false_clusters("simulated", labelled(simulation), surfaces, sets, seed)
    return rows


def relabellings(folder: Path, count: int) -> list[tuple]:
    """Real spatial noise: thickness and curvature of the caudate, with labels drawn at random but tied to age."""
    data, people = (
        np.load(folder / "caudate.npz"),
        pd.read_csv(folder / "participants.tsv", sep="\t").assign(vendor="one"),
    )
    meshes = [Mesh(data[f"{hemi}_coords"], data[f"{hemi}_faces"]) for hemi in ("lh", "rh")]
    values = np.split(np.stack([data["thickness"].T, data["curvature"].T], axis=1), [meshes[0].n_vertices])
    surfaces = [Surface(own, mesh.adjacency, mesh.vertex_areas) for own, mesh in zip(values, meshes, strict=True)]
    people = people.set_index("participant_id").loc[data["participant_id"]].reset_index()
    rows, age = [], people.age.fillna(people.age.mean())
    for seed in range(count):
        risk = (age - age.mean()) / age.std() + 2 * np.random.default_rng(seed).normal(size=len(people))
        drawn = people.assign(age=age, sex=people.sex.astype(str), label=(risk > risk.quantile(0.65)) * 1.0)
        rows += false_clusters(
            "caudate, relabelled", drawn, surfaces, {"thickness": [0], "thickness+curv": [0, 1]}, seed
        )
    return rows


def power(count: int, effect: float) -> pd.DataFrame:
    sets = {name: FeatureSet.parse(name).positions_in(MSSMPLUS) for name in ("thickness", "gwc", "mssm", "mssmplus")}
    rows = []
    for seed in range(1000, 1000 + count):
        simulation, surfaces = simulated(Scenario(effect=effect, seed=seed, world=seed, **HARD))
        for weighting, scales in (("plain", None), ("balanced", np.array(MSSMPLUS.balancing_scales))):
            for name, result in nested(labelled(simulation), surfaces, sets, seed, map_scales=scales).items():
                found, planted = result.p_corrected <= 0.05, simulation.planted
                rows.append(
                    (name, weighting, found[planted > 0].any(), found[planted > 0.5].mean(), found[planted == 0].mean())
                )
    columns = ["Features", "PLS", "Cohorts with a true cluster", "Planted cortex found", "Other cortex marked"]
    return (
        pd.DataFrame(rows, columns=columns).groupby(columns[:2], sort=False).mean().map("{:.1%}".format).reset_index()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohorts", type=int, default=400)
    parser.add_argument("--caudate", type=Path, help="folder with caudate.npz and participants.tsv")
    arguments = parser.parse_args()
    rows = relabellings(arguments.caudate, arguments.cohorts) if arguments.caudate else []
    table = pd.DataFrame(rows + null_cohorts(arguments.cohorts), columns=["Cohorts", "Features", "order", "found"])
    print(
        markdown(
            table.pivot_table("found", ["Cohorts", "Features"], "order", sort=False).map("{:.1%}".format).reset_index()
        ),
        flush=True,
    )
    print(f"\n{markdown(power(arguments.cohorts // 10, effect=0.8))}")


if __name__ == "__main__":
    main()
