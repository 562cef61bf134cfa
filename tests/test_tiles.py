"""Smoothed maps as coefficients must give what the maps themselves give."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from mssmplus_app.stats.permutation import PermutationTest, Surface
from mssmplus_app.surface.smoothing import Smoother
from mssmplus_app.surface.tiles import compress, smooth_tiles

STEPS, PEOPLE = 74, 150  # as many steps as 10 mm take on fsaverage


@pytest.fixture(scope="module")
def side(template):
    return template.hemispheres[0]


@pytest.fixture(scope="module")
def masks(side):
    """Of two families, one of which lacks a spot."""
    whole = np.ones(side.cortex.sum(), bool)
    return np.column_stack([whole, np.linalg.norm(points(side) - points(side)[77], axis=1) > 12])


@pytest.fixture(scope="module")
def smoothers(side, masks):
    return [Smoother(side.cortex_adjacency, mask, STEPS) for mask in masks.T]


@pytest.fixture(scope="module")
def tiles(side, smoothers):
    return smooth_tiles(smoothers, points(side), PEOPLE)


def points(side):
    return side.sphere.coordinates[side.cortex]


def test_tiles_hold_each_vertex_once_in_a_fraction_of_the_rows(side, tiles):
    assert_array_equal(np.sort(np.concatenate([tile.vertices for tile in tiles])), np.arange(side.cortex.sum()))
    assert tiles[-1].rows.stop < 0.25 * side.cortex.sum()


@pytest.mark.parametrize(("steps", "people"), [(0, 2000), (4, 2000), (STEPS, 60)])
def test_little_smoothing_or_few_people_keep_the_values_themselves(side, masks, steps, people):
    own = smooth_tiles([Smoother(side.cortex_adjacency, masks[:, 0], steps)], points(side), people)
    assert all(tile.basis is None for tile in own)


@settings(max_examples=6)
@given(st.integers(0, 10**6), st.integers(0, 1), st.sampled_from([0.0, 0.1, 10.0]))
def test_any_smoothed_map_comes_back_from_its_coefficients(smoothers, masks, tiles, seed, family, slope):
    rng = np.random.default_rng(seed)
    maps = rng.standard_t(3, (len(masks), 4)) + slope * rng.normal(size=4) * np.linspace(-1, 1, len(masks))[:, None]
    smooth = smoothers[family](maps)
    rows = compress(smooth, tiles)
    for tile in tiles:
        back = rows[tile.rows] if tile.basis is None else tile.basis @ rows[tile.rows]
        assert_allclose(back, smooth[tile.vertices], atol=5e-4 * smooth.std())


@pytest.mark.parametrize("threads", [1, 3])
def test_coefficients_give_the_maps_own_statistics_and_clusters(side, masks, smoothers, tiles, rng, threads):
    labels, sets = np.arange(PEOPLE) % 2, {"first": [0], "both": [0, 1]}
    noise = rng.normal(2.5, 0.3, (2, len(masks), PEOPLE)) + 0.03 * labels * (points(side)[:, 2:] > 60)
    smooth = np.stack([smoother(maps) for smoother, maps in zip(smoothers, noise, strict=True)], axis=1)
    test, mesh = PermutationTest(labels, permutations=199), (side.cortex_adjacency, side.areas_mm2[side.cortex])
    expected, before = test.run([Surface(smooth, *mesh)], sets), torch.get_num_threads()
    torch.set_num_threads(threads)
    results = test.run([Surface(compress(smooth, tiles), *mesh, tiles, masks)], sets)
    assert torch.get_num_threads() == threads
    torch.set_num_threads(before)

    by_scipy = stats.ttest_ind(*(smooth[:, 0, labels == group].astype(float) for group in (1, 0)), axis=1)
    assert_allclose(results["first"].t[:, 0], by_scipy.statistic, atol=1e-3)
    assert_array_equal(results["both"].tested, masks[:, 1])
    for name, result in results.items():
        assert_allclose(result.r2, expected[name].r2, atol=1e-4)
        # The random labellings are tested on a sketch, which leaves out 1% of the maps' spread.
        assert np.median(np.abs(result.null_areas - expected[name].null_areas)) < 0.01 * result.null_areas.mean()
        assert np.mean(np.abs(result.p_permutation - expected[name].p_permutation)) < 0.005
        assert np.mean((result.p_corrected <= 0.05) == (expected[name].p_corrected <= 0.05)) > 0.999
        assert (result.p_corrected <= 0.05).any()
