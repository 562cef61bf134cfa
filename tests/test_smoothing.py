import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

from mssmplus_app.io.formats import read_vertex_values
from mssmplus_app.surface.smoothing import Smoother, smoothing_steps


@pytest.mark.parametrize("fwhm", [5, 10, 20])
def test_smoothing_equals_freesurfers(real_data, fsaverage, fwhm):
    side, folder = fsaverage.hemispheres[0], real_data / "oracles/smoothing"
    smoother = Smoother(side.white.adjacency, side.cortex, smoothing_steps(fwhm, side.areas_mm2.mean()))

    smooth = smoother(read_vertex_values(folder / "lh.thickness.fsaverage.mgh"))

    assert_allclose(smooth, read_vertex_values(folder / f"lh.thickness.fwhm{fwhm}.fsaverage.mgh"), atol=1e-5, rtol=0)


def test_steps_follow_freesurfers_rule():
    assert [smoothing_steps(fwhm, 82219.96 / 163842) for fwhm in (0, 5, 10, 15, 20)] == [0, 18, 74, 165, 294]
    assert smoothing_steps(10, 84969.3 / 10242) == 4


@given(st.integers(0, 10**6), st.integers(0, 90), st.integers(1, 40), st.floats(0.02, 0.4))
def test_any_graph_gives_repeated_neighbour_means(seed, steps, n_maps, density):
    rng = np.random.default_rng(seed)
    upper = np.triu(rng.random((60, 60)) < density, 1)
    mask, maps = rng.random(60) < 0.8, rng.normal(3, 1, (60, n_maps))
    ring = ((upper | upper.T) + np.eye(60))[mask][:, mask]
    expected = np.zeros_like(maps)
    expected[mask] = np.linalg.matrix_power(ring / ring.sum(1, keepdims=True), steps) @ maps[mask]
    maps[~mask] = np.nan

    assert_allclose(Smoother(sparse.csr_array(upper | upper.T), mask, steps)(maps), expected, atol=2e-5)


@pytest.mark.parametrize("kind", [bool, int, float])
def test_a_mask_of_zeros_and_ones_is_a_mask(kind):
    line = sparse.eye_array(4, k=1) + sparse.eye_array(4, k=-1)
    assert_allclose(Smoother(line, np.array([1, 1, 1, 0], kind), 1)([0, 6, 0, 9]), [3, 2, 3, 0], atol=1e-5)


@pytest.mark.parametrize(("mask", "steps"), [([0, 1, 2, 3], 1), ([1, 1, 1], 1), ([1] * 4, -1), ([1] * 4, 1.5)])
def test_indices_a_short_mask_and_odd_steps_are_refused(mask, steps):
    with pytest.raises(ValueError, match="must"):
        Smoother(sparse.eye_array(4, k=1), mask, steps)
