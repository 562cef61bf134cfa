import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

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
    folder = Path(__file__).parents[2] / "shared" / "data"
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
