"""The functions of docs/python.md that have no peer in statistics_speed.py, on a small and a large input."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import matplotlib.figure
import numpy as np
import pandas as pd
from scipy.spatial.transform import Rotation
from simulated import demo_template
from timing import duration, markdown, seconds

import mssmplus_app as mp
from mssmplus_app.demo.feature_files import write_cohort
from mssmplus_app.demo.simulation import Scenario, Simulation, draw_people
from mssmplus_app.io.template import Hemisphere, load_template
from mssmplus_app.stats import metrics
from mssmplus_app.stats.design import Design, HeldEqual
from mssmplus_app.stats.harmonization import ComBat
from mssmplus_app.stats.vendors import welch_tests
from mssmplus_app.surface.face_patches import bfs
from mssmplus_app.surface.gyrification import local_gyrification
from mssmplus_app.surface.mesh import Mesh
from mssmplus_app.surface.resampling import jacobian, resample
from mssmplus_app.surface.sampling import Volume, sample_profiles, vertex_normals
from mssmplus_app.surface.smoothing import Smoother, smoothing_steps
from mssmplus_app.surface.supervertices import partition

RNG = np.random.default_rng(808)


def on_a_mesh(side: Hemisphere, patches: int) -> dict[str, Callable]:
    def fresh(mesh: Mesh = side.white) -> Mesh:
        return Mesh(mesh.coordinates, mesh.faces)  # without what it has cached

    volume = Volume(RNG.integers(1, 255, (256,) * 3, np.uint8), np.eye(4) - np.outer([128, 128, 128, 0], [0, 0, 0, 1]))
    maps, turned = (
        RNG.random((side.n_vertices, 13), np.float32),
        Rotation.random(rng=RNG).apply(side.sphere.coordinates),
    )
    steps = smoothing_steps(10, side.areas_mm2.mean())
    return {
        "`Mesh.adjacency`": lambda: fresh().adjacency,
        "`vertex_normals`": lambda: vertex_normals(side.white),
        "`sample_profiles`": lambda: sample_profiles(volume, side.white, 2 + maps[:, 0]),
        "`resample`, 13 maps": lambda: resample(maps, turned, side.sphere.coordinates),
        "`jacobian`": lambda: jacobian(fresh(), fresh(side.sphere)),
        "`Smoother`, made and called on 13 maps": lambda: Smoother(side.white.adjacency, side.cortex, steps)(maps),
        "`local_gyrification`": lambda: local_gyrification(fresh(side.pial)),
        "`partition`": lambda: partition(side.white, side.cortex, side.regions, patches),
        "`bfs`": lambda: bfs(side.white, side.cortex, side.regions, patches),
    }


def on_people(count: int) -> dict[str, Callable]:
    people = draw_people(Scenario(people=count, seed=808))
    people = people.assign(label=(people.diagnosis == "AD") * 1.0, site=RNG.integers(0, count // 30, count))
    labels, scores, rows = people.label.to_numpy(), RNG.random(count), np.arange(count)
    design, counts = Design.fit(people, ["age", "sex"], ["sex"]), RNG.poisson(1, (1000, count))
    features = RNG.standard_normal((10_000, 11, count), np.float32)
    return {
        "`HeldEqual.of`": lambda: HeldEqual.of(
            people, Design.fit(people, ["age", "site"], ["site"], one_hot=True), scores
        ),
        "`ComBat.fit`, 110,000 values a person, 30 people a site": lambda: ComBat.fit(
            features, people, rows, "site", design
        ),
        "`auroc` of 1,000 resamples": lambda: metrics.auroc(labels, scores, counts),
        "`welch_tests`": lambda: welch_tests(scores, people.vendor.to_numpy(str), 1),
    }


def on_a_study(folder: Path, people: int) -> dict[str, Callable]:
    """On fsaverage5. every_command.py times the analyses, which keep their results and so cannot be run twice here."""
    paths, template = (folder / "bids", folder / "output"), demo_template()
    write_cohort(Simulation(template, Scenario(people=people, sites=6, seed=808, world=808)), *paths, volumes=True)
    cohort = mp.load_cohort(*paths)
    mp.cross_validate(cohort, models="sv-vit").save(folder)
    scans, thickness = cohort.scans, cohort.get_map("thickness")
    X, y = pd.DataFrame(thickness).assign(age=scans.age, site=scans.site), scans.diagnosis
    both = np.hstack([thickness, cohort.get_map("sulc")])

    def plot() -> None:
        figure = matplotlib.figure.Figure()
        mp.plot_map(thickness[0], template, surface="inflated", axes=figure.add_subplot())
        figure.savefig(folder / "map.png")

    return {
        "`load_cohort`, and its `scans`": lambda: mp.load_cohort(*paths).scans,
        "`ask`": lambda: mp.ask(cohort, outcome="MMSE"),
        "`Cohort.get_map`": lambda: cohort.get_map("thickness"),
        "`tabulate_regions`": lambda: mp.tabulate_regions(cohort),
        "`load_model`, and `predict`": lambda: mp.load_model(folder / "models/mssmplus_sv-vit").predict(cohort),
        "`Harmonizer`, one map": lambda: mp.Harmonizer().fit_transform(X, y),
        "`AgeCorrector`, one map": lambda: mp.AgeCorrector().fit_transform(X.drop(columns="site"), y),
        "`VertexPLS`, two maps": lambda: mp.VertexPLS(2).fit_transform(both, y),
        "`SurfaceClassifier.fit`, `sv-vit`": lambda: mp.SurfaceClassifier("sv-vit", template=template).fit(X, y),
        "`SurfaceRegressor.fit`, `linear`": lambda: mp.SurfaceRegressor(template=template).fit(X, scans.MMSE),
        "`to_surface_image` of everyone": lambda: mp.to_surface_image(thickness, template),
        "`plot_map`, saved as a PNG file": plot,
    }


def table(columns: dict[str, dict[str, Callable]]) -> str:
    times = {
        size: {name: duration(seconds(work, warm_up=True)) for name, work in calls.items()}
        for size, calls in columns.items()
    }
    return markdown(pd.DataFrame(times).reset_index(names="Function"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fsaverage", type=Path, help="FreeSurfer's fsaverage folder")
    large = load_template("fsaverage", parser.parse_args().fsaverage).hemispheres[1]
    meshes = {"10,242 vertices": on_a_mesh(demo_template().hemispheres[1], 80), "163,842": on_a_mesh(large, 1280)}
    print(table(meshes), table({"90 people": on_people(90), "1,800": on_people(1800)}), sep="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        print("\n" + table({f"{n:,} people": on_a_study(Path(scratch, str(n)), n) for n in (90, 900)}))


if __name__ == "__main__":
    main()
