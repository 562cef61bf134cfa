"""What the tests and the docstrings' examples share."""

import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

import mssmplus_app as mp
from mssmplus_app.work.environment import isolate

isolate()
# Test files run side by side, and threads that wait for each other on busy cores are many times slower than one.
os.environ.update(OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="1")
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def real_data():
    """Real reconstructions and FreeSurfer's own results, which the repository may not hold."""
    folder = Path(__file__).parents[1] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real test data is not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def fsaverage(real_data):
    from mssmplus_app.io.template import load_template

    return load_template("fsaverage", real_data / "real/derivatives/freesurfer/fsaverage")


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    """The demo's fsaverage5."""
    from mssmplus_app.demo.template import write_template

    return write_template(tmp_path_factory.mktemp("subjects"))


@pytest.fixture(scope="session")
def example_study(template, tmp_path_factory):
    """The names that docs/python.md says the examples may use."""
    from mssmplus_app.demo.feature_files import write_cohort
    from mssmplus_app.demo.simulation import Scenario, Simulation

    folder = tmp_path_factory.mktemp("examples")
    bids_dir, output_dir = folder / "bids", folder / "output"
    write_cohort(Simulation(template, Scenario(people=60, effect=3)), bids_dir, output_dir, volumes=True)
    cohort = mp.load_cohort(bids_dir, output_dir, nprocs=1)
    mp.cross_validate(cohort, models="linear").save(folder)
    model_dir = folder / "models/mssmplus_linear"
    return {"bids_dir": bids_dir, "output_dir": output_dir, "cohort": cohort, "model_dir": model_dir}


@pytest.fixture(scope="session")
def example_reconstructions(tmp_path_factory):
    from mssmplus_app.demo.cli import main

    folder = tmp_path_factory.mktemp("demo")
    assert main([str(folder), "--people", "1"]) == 0
    return folder / "derivatives/freesurfer"


@pytest.fixture(autouse=True)
def _names_for_examples(request):
    if isinstance(request.node, pytest.DoctestItem):
        names = {"mp": mp, "np": np, "tmp": request.getfixturevalue("tmp_path")}
        source = "".join(example.source for example in request.node.dtest.examples)
        if "subjects_dir" in source:
            names["subjects_dir"] = request.getfixturevalue("example_reconstructions")
        if any(name in source for name in ("cohort", "bids_dir", "output_dir", "model_dir")):
            names |= request.getfixturevalue("example_study")
        request.node.dtest.globs.update(names)
