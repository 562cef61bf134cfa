import mne
import numpy as np
import pytest
import statsmodels.api as sm
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, sparse, stats
from sklearn.cross_decomposition import PLSRegression
from sklearn.feature_extraction.image import grid_to_graph

from mssmplus_app.stats.clusters import find_clusters, largest_clusters
from mssmplus_app.stats.permutation import PermutationTest, Surface
from mssmplus_app.stats.pls import PublishedScores, pls_scores

SIDE = 16
GRID = sparse.csr_array(grid_to_graph(SIDE, SIDE).astype(bool))
AREAS = np.ones(SIDE**2)


def sheet(rng, n_maps=3, people=40):
    """Smooth noise on a square grid."""
    noise = ndimage.gaussian_filter(rng.normal(size=(SIDE, SIDE, n_maps, people)), (1.2, 1.2, 0, 0))
    return (noise / noise.std()).reshape(SIDE**2, n_maps, people).astype(np.float32)


@pytest.fixture
def cohort(rng):
    labels, values = (np.arange(40) < 15) * 1.0, sheet(rng)
    values[:40] += 1.2 * labels
    return values + 5, labels, np.column_stack([rng.normal(size=40) + labels, rng.integers(0, 2, 40)])


def test_pls_scores_equal_scikit_learns(cohort):
    values, labels, _ = cohort
    scores = pls_scores(values, labels)
    for vertex in (0, 100, 255):
        expected = PLSRegression(1).fit(values[vertex].T.astype(float), labels).x_scores_[:, 0]
        assert_allclose(scores[vertex], expected * np.sign(np.cov(expected, labels)[0, 1]), atol=2e-5)


def test_one_feature_is_the_linear_model(cohort):
    values, labels, covariates = cohort
    result = PermutationTest(labels, covariates, permutations=99).run([Surface(values, GRID, AREAS)], {"one": [1]})[
        "one"
    ]
    for vertex in (0, 100, 255):
        fit = sm.OLS(values[vertex, 1].astype(float), sm.add_constant(np.column_stack([labels, covariates]))).fit()
        assert result.t[vertex, 0] == pytest.approx(fit.tvalues[1], abs=1e-4)
        assert result.logp[vertex] == pytest.approx(-np.log10(fit.pvalues[1]), abs=1e-4)
        assert result.effect_size[vertex, 0] == pytest.approx(fit.params[1] / fit.scale**0.5, abs=1e-4)


def test_clusters_equal_mnes(cohort):
    values, labels, _ = cohort
    result = PermutationTest(labels, permutations=1999, cluster_p=0.05).run(
        [Surface(values, GRID, AREAS)], {"one": [0]}
    )["one"]
    _, clusters, p, _ = mne.stats.permutation_cluster_test(
        [values[:, 0, labels == group].T.astype(float) for group in (0, 1)],
        stats.f.isf(0.05, 1, 38),
        2000,
        adjacency=sparse.coo_array(GRID),
        t_power=0,
        rng=0,
        verbose="error",
    )
    assert len(clusters) == len(result.cluster_areas) > 1
    for (members,), expected in zip(clusters, p, strict=True):
        assert_array_equal(np.flatnonzero(result.clusters == result.clusters[members[0]]), np.sort(members))
        assert result.p_corrected[members[0]] == pytest.approx(expected, abs=0.05)


def test_the_closed_form_equals_a_pls_refitted_on_each_labelling(cohort):
    values, labels, covariates = cohort
    test = PermutationTest(labels, covariates, permutations=39, cluster_p=0.05)
    result = test.run([Surface(values[30:50], GRID[30:50, 30:50], AREAS[:20])], {"all": [0, 1, 2]})["all"]
    r2 = np.empty((20, 40))
    for vertex, maps in enumerate(values[30:50].astype(float)):
        residuals = sm.OLS(maps.T, sm.add_constant(covariates)).fit().resid
        for index, labelling in enumerate(test.labellings.numpy()):
            r2[vertex, index] = (
                np.corrcoef(PLSRegression(1).fit(residuals, labelling).x_scores_[:, 0], labelling)[0, 1] ** 2
            )
    p = stats.rankdata(-r2, axis=1) / 40
    largest = [find_clusters(each <= 0.05, GRID[30:50, 30:50], AREAS[:20])[1].max(initial=0) for each in p.T]

    assert_allclose(result.r2, r2[:, 0], atol=1e-5)
    assert_allclose(result.p_permutation, p[:, 0])
    assert_array_equal(result.null_areas, largest[1:])
    assert_allclose(result.p_fdr, sm.stats.multipletests(p[:, 0], method="fdr_bh")[1])


def test_block_size_threads_and_other_sets_change_nothing(cohort):
    values, labels, covariates = cohort
    test, surfaces = PermutationTest(labels, covariates, permutations=199), [Surface(values, GRID, AREAS)]
    alone, threads = test.run(surfaces, {"pair": [0, 2]})["pair"], torch.get_num_threads()
    torch.set_num_threads(1)
    together = test.run(surfaces, {"one": [1], "pair": [0, 2], "all": [0, 1, 2]}, block_size=7)["pair"]
    torch.set_num_threads(threads)

    assert_allclose(together.r2, alone.r2, atol=1e-6)
    assert_array_equal(together.p_corrected, alone.p_corrected)


def test_the_null_is_the_largest_cluster_of_both_hemispheres(cohort, rng):
    values, labels, _ = cohort
    test, surfaces = (
        PermutationTest(labels, permutations=99),
        [Surface(values, GRID, AREAS), Surface(sheet(rng), GRID, 2 * AREAS)],
    )
    left, right, both = (test.run(each, {"one": [0]})["one"] for each in (surfaces[:1], surfaces[1:], surfaces))

    assert_array_equal(both.null_areas, np.maximum(left.null_areas, right.null_areas))
    assert_array_equal(both.cluster_areas, [*left.cluster_areas, *right.cluster_areas])
    assert both.cluster_p.tolist() == [(1 + sum(both.null_areas >= area)) / 100 for area in both.cluster_areas]


def test_people_swap_only_within_their_stratum():
    labels, strata = np.array([1, 1, 1, 0, 0, 0, 0, 1.0]), np.repeat(["a", "b"], 4)
    labellings = PermutationTest(labels, strata=strata, permutations=50).labellings.numpy()
    assert set((labellings[:, :4] > 0).sum(1)) == {3}
    assert len(np.unique(labellings, axis=0)) > 10


def test_a_constant_vertex_is_masked_and_changes_no_other(cohort):
    values, labels, covariates = cohort
    test, sets = PermutationTest(labels, covariates, permutations=99), {"one": [0], "all": [0, 1, 2]}
    before = test.run([Surface(values, GRID, AREAS)], sets)
    values[200, 1] = 2.7
    after = test.run([Surface(values, GRID, AREAS)], sets)

    assert np.flatnonzero(~after["all"].tested).tolist() == [200]
    assert (after["all"].logp[200], after["one"].tested.all()) == (0, True)
    assert_allclose(np.delete(after["all"].r2, 200), np.delete(before["all"].r2, 200), atol=1e-6)


def test_noise_gives_clusters_at_the_stated_rate_and_the_published_order_does_not(rng):
    labels, everyone, found = (np.arange(40) < 15) * 1.0, np.arange(40), []
    for seed in range(150):
        values, test = sheet(rng), PermutationTest(labels, permutations=99, cluster_p=0.05, seed=seed)
        scores = PublishedScores(values, [[0, 1, 2]], labels, np.ones((40, 1)), everyone, everyone)
        sources = (values, [0, 1, 2]), (scores, [0])
        found.append(
            [test.run([Surface(own, GRID, AREAS)], {"x": maps})["x"].p_corrected.min() <= 0.05 for own, maps in sources]
        )
    nested, published = np.mean(found, axis=0)
    assert 0.01 <= nested <= 0.1
    assert published > 0.5


@given(st.integers(0, 10**6), st.floats(0, 0.7))
def test_union_find_agrees_with_scipy(seed, share):
    rng = np.random.default_rng(seed)
    passed, areas = rng.random((SIDE**2, 5)) < share, rng.uniform(0.5, 2, SIDE**2)
    expected = [find_clusters(each, GRID, areas)[1].max(initial=0) for each in passed.T]
    assert_allclose(largest_clusters(passed.sum(1), passed.nonzero()[1].astype(np.int32), 5, GRID, areas), expected)
