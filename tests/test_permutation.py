import mne
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import tfce as tfce_package
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, sparse, stats
from sklearn.cross_decomposition import PLSRegression
from sklearn.feature_extraction.image import grid_to_graph

from mssmplus_app.stats.clusters import find_clusters, largest_clusters
from mssmplus_app.stats.enhancement import Enhancer, tfce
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


def run(values, labels, covariates=None, maps=(0,), **options):
    options.setdefault("permutations", 99)
    return PermutationTest(labels, covariates, **options).run([Surface(values, GRID, AREAS)], {"x": maps})["x"]


@pytest.mark.parametrize("kind", ["groups", "few cases", "score", "tiny unit", "trend", "interaction", "weighted"])
def test_t_and_d_are_the_linear_models(cohort, rng, kind):
    values, labels, covariates = cohort
    weights = rng.uniform(0.1, 3, 40) if kind == "weighted" else np.ones(40)
    tested = {
        "few cases": np.arange(40) < 4,
        "score": np.minimum(31 - rng.exponential(4, 40).round(), 30),
        "tiny unit": 1e-9 * rng.normal(size=40),
        "trend": np.arange(40) % 3,
        "interaction": labels * covariates[:, 0],
    }.get(kind, labels)
    covariates = np.column_stack([covariates, labels]) if kind == "interaction" else covariates
    result = run(values, tested, covariates, [1], weights=weights if kind == "weighted" else None)
    design = sm.add_constant(np.column_stack([tested, covariates]))
    for vertex in (0, 100, 255):
        fit = sm.WLS(values[vertex, 1].astype(float), design, weights / weights.mean()).fit()
        assert result.t[vertex, 0] == pytest.approx(fit.tvalues[1], abs=1e-4)
        assert result.effect_size[vertex, 0] == pytest.approx(fit.params[1] / fit.scale**0.5, rel=1e-3)
        assert result.r2[vertex] == pytest.approx(fit.tvalues[1] ** 2 / (fit.tvalues[1] ** 2 + fit.df_resid), abs=1e-5)


def test_with_equal_spread_the_uncorrected_p_is_near_the_linear_models(rng):
    labels, values = np.arange(200) % 2, sheet(rng, 1, 200)
    values[:64] += 0.7 * labels
    expected = -np.log10(stats.ttest_ind(*(values[:, 0, labels == each] for each in (0, 1)), axis=1).pvalue)
    logp = run(values, labels, permutations=4999).logp

    assert np.abs(logp - expected)[expected < 2].mean() < 0.1
    assert (expected > 6).sum() > 10
    assert (logp / expected)[expected > 6].mean() == pytest.approx(1, abs=0.1)
    assert_allclose(run(values, labels, randomization="permute").logp, expected, atol=1e-3)


def test_clusters_equal_mnes(cohort):
    values, labels, _ = cohort
    result = PermutationTest(labels, permutations=1999, cluster_p=0.05, randomization="permute").run(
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
    test = PermutationTest(labels, covariates, permutations=39, cluster_p=0.05, randomization="permute")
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


@pytest.mark.parametrize("correction", ["cluster", "tfce"])
@pytest.mark.parametrize("randomization", ["flip", "mix"])
def test_block_size_threads_and_other_sets_change_nothing(cohort, monkeypatch, correction, randomization):
    values, labels, covariates = cohort
    test = PermutationTest(labels, covariates, permutations=199, correction=correction, randomization=randomization)
    surfaces = [Surface(values, GRID, AREAS)]
    alone, threads = test.run(surfaces, {"pair": [0, 2]})["pair"], torch.get_num_threads()
    torch.set_num_threads(2)
    monkeypatch.setattr("mssmplus_app.stats.permutation.TFCE_BYTES", 1)
    together = test.run(surfaces, {"all": [0, 2, 1], "one": [0], "pair": [0, 2]}, block_size=37)
    torch.set_num_threads(threads)
    assert_allclose(together["all"].r2, run(values, labels, covariates, [0, 1, 2]).r2, atol=1e-6)
    together = together["pair"]

    assert_allclose(together.r2, alone.r2, atol=1e-6)
    assert_array_equal(together.p_corrected, alone.p_corrected)
    assert_array_equal(together.p_permutation, alone.p_permutation)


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
    for seed in range(100):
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


@pytest.mark.parametrize(("cases", "where", "expected"), [(8, slice(None), "mix"), (20, slice(0, 96), "flip")])
def test_noisier_cases_give_no_more_clusters_than_stated(rng, cases, where, expected):
    labels, found = np.arange(100) < cases, []
    assert PermutationTest(labels, permutations=1).randomization == expected
    for seed in range(60):
        values = sheet(rng, 2, 100)
        values[where, :, labels] *= 1.6
        results = (run(values, labels, maps=[0, 1], seed=seed, randomization=how) for how in ("auto", "permute"))
        found.append([[result.p_corrected.min() <= 0.05, (result.logp >= 1.3).mean()] for result in results])
    (clusters, vertices), (unguarded, _) = np.mean(found, axis=0)
    assert clusters <= 0.12
    assert vertices == pytest.approx(0.05, abs=0.015)
    assert unguarded > 0.15


def test_one_wild_scan_does_not_hide_an_effect(cohort, rng):
    values, labels, _ = cohort
    clean = run(values, labels).logp[:40].mean()
    values[..., -1] += 30 * sheet(rng)[..., 0]
    assert run(values, labels).logp[:40].mean() > 0.75 * clean
    assert run(values, labels, randomization="permute").logp[:40].mean() < 0.4 * clean


def test_a_widespread_effect_keeps_its_power_when_noise_is_one_factor_a_person(rng):
    labels = np.arange(200) % 2
    values = 0.3 * sheet(rng, 1, 200) + rng.normal(size=200) + 0.8 * labels
    ours, by_t = (run(values, labels, permutations=999, randomization=how).logp.mean() for how in ("auto", "permute"))
    assert ours == pytest.approx(by_t, rel=0.15)


def test_tiny_sites_cost_only_the_people_who_have_no_one_to_be_compared_with(rng):
    labels, sites = np.arange(80) % 2, np.append(np.arange(60) // 2, 30 + np.arange(20))
    values, members = sheet(rng, 1, 80) + rng.normal(0, 3, 50)[sites], np.eye(50)[sites]
    values[:48] += 1.2 * labels

    assert PermutationTest(labels, members).effective_people == pytest.approx(60)
    assert (run(values, labels, members).p_corrected[:48] <= 0.05).mean() > 0.8


def without_diagonal(adjacency):
    return sparse.csr_array(sparse.triu(adjacency, 1) + sparse.tril(adjacency, -1))


@given(st.integers(0, 10**6), st.sampled_from([0, 1, 6]), st.booleans())
def test_tfce_equals_the_tfce_packages(seed, decimals, smooth):
    rng = np.random.default_rng(seed)
    maps = (2 * (sheet(rng, 1, 4)[:, 0] if smooth else rng.normal(size=(SIDE**2, 4)))).round(decimals)
    expected, enhancer = tfce_package.tfce(maps, adjacency=without_diagonal(GRID), E=1, H=2), Enhancer(GRID, AREAS)

    assert_allclose(tfce(maps[:, 0], GRID), expected[:, 0], rtol=1e-5)
    assert_allclose(enhancer.largest(maps[enhancer.order].astype(np.float32)), np.abs(expected).max(0), rtol=1e-5)


def test_tfce_with_areas_is_the_integral(rng):
    values, areas, step = np.abs(sheet(rng, 1, 1)[:, 0, 0]), rng.uniform(0.2, 3, SIDE**2), 0.005
    expected = np.zeros(SIDE**2)
    for height in np.arange(step / 2, values.max(), step):
        clusters, sizes = find_clusters(values > height, GRID, areas)
        expected += np.append(sizes, 0)[clusters] * height**2 * step
    assert_allclose(tfce(values, GRID, areas), expected, rtol=0.03, atol=0.2)


def test_tfce_p_comes_from_each_labellings_largest_value(cohort):
    values, labels, covariates = cohort
    test = PermutationTest(labels, covariates, permutations=99, correction="tfce", randomization="permute")
    results = test.run([Surface(values, GRID, AREAS)], {"one": [0], "all": [0, 1, 2]})
    residuals = sm.OLS(values[:, 0].T.astype(float), sm.add_constant(covariates)).fit().resid
    r = (test.labellings.numpy() @ residuals / np.linalg.norm(residuals, axis=0)).T
    enhanced = tfce_package.tfce(r * np.sqrt(36 / (1 - r**2)), adjacency=without_diagonal(GRID), E=1, H=2)
    largest = np.abs(enhanced).max(0)

    assert_allclose(results["one"].tfce, enhanced[:, 0], rtol=1e-3, atol=1e-3)
    assert_allclose(results["one"].null_areas, largest[1:], rtol=1e-4)
    assert_allclose(results["one"].p_corrected, (largest >= np.abs(enhanced[:, :1])).mean(1))
    for result in results.values():
        assert_array_equal(result.clusters >= 0, result.p_corrected <= 0.05)
        assert result.cluster_p.min() == result.p_corrected.min()
    assert (results["all"].p_corrected[:40] <= 0.05).mean() > 0.7
    assert (results["all"].p_corrected[80:] <= 0.05).mean() < 0.02


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": np.ones(40)}, "same for everyone"),
        ({"labels": np.arange(39)}, "of 40 people"),
        ({"labels": np.append(np.arange(39), np.nan)}, "labels must be finite"),
        ({"covariates": np.ones((2, 40))}, "covariates have the shape"),
        ({"covariates": np.arange(40)}, "leave nothing"),
        ({"weights": np.arange(40)}, "above 0"),
        ({"maps": [3]}, "positions among the 3 maps"),
        ({"correction": "fdr"}, "one of cluster, tfce"),
        ({"cluster_p": 5}, "between 0 and 1"),
        ({"values": np.ones((SIDE**2, 40))}, "features must have the shape"),
        ({"values": np.ones((9, 1, 40))}, "adjacency must have the shape"),
        ({"values": np.full((SIDE**2, 1, 40), np.nan)}, "features must be finite"),
    ],
)
def test_bad_arguments_are_named(cohort, change, message):
    with pytest.raises(ValueError, match=message):
        run(**{"values": cohort[0], "labels": np.arange(40)} | change)


def test_t_for_oasis_real_mmse_is_statsmodels(real_data):
    people, regions = (
        pd.read_csv(real_data / f"cohorts/oasis1/{name}.tsv", sep="\t") for name in ("participants", "thickness")
    )
    table = people.merge(regions, on="scan").dropna(subset=["mmse", *regions.columns])
    values, covariates = table[regions.columns[1:]].to_numpy().T, np.column_stack([table["age"], table["sex"] == "M"])
    surface = Surface(values[:, None], sparse.csr_array((62, 62)), np.ones(62))
    result = PermutationTest(table["mmse"], covariates, permutations=19).run([surface], {"x": [0]})["x"]
    design = sm.add_constant(np.column_stack([table["mmse"], covariates]))

    assert_allclose(result.t[:, 0], [sm.OLS(own, design).fit().tvalues[1] for own in values], atol=1e-4)
