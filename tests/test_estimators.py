import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from neuroCombat import neuroCombat
from numpy.testing import assert_allclose
from scipy import optimize, stats
from sklearn import linear_model

from mssmplus_app.models.classifier import without_faults
from mssmplus_app.models.folds import cross_validation
from mssmplus_app.models.outcomes import NUMBER
from mssmplus_app.models.ridge import block_factors, fit_ridge
from mssmplus_app.stats.design import Design, HeldEqual, logistic_fit
from mssmplus_app.stats.harmonization import ComBat
from mssmplus_app.stats.tensors import as_float32

seeds = st.integers(0, 10**6)


@pytest.mark.parametrize("columns", [10, 200])
def test_ridge_and_its_left_out_scores_equal_scikit_learns(rng, columns):
    labels, weights = np.arange(40) % 2.0, rng.uniform(0.3, 2, 40)
    inputs = rng.normal(size=(40, columns)) + 0.4 * labels[:, None]
    ridge = fit_ridge(torch.tensor(inputs, dtype=torch.float32), labels, weights)

    def fitted(rows):
        return linear_model.Ridge(ridge.penalty).fit(inputs[rows], labels[rows], weights[rows])

    others = [np.arange(40) != row for row in range(40)]
    left_out = [
        fitted(rest).predict(inputs[~rest])[0] - np.average(labels[rest], weights=weights[rest]) for rest in others
    ]
    assert np.corrcoef(ridge.coefficients, fitted(slice(None)).coef_)[0, 1] > 0.99999
    assert np.corrcoef(ridge.left_out, left_out)[0, 1] > 0.99999


@pytest.mark.parametrize("people", [150, 1000])
def test_block_factors_come_close_to_the_likeliest_variances(rng, people):
    blocks = [rng.normal(size=(people, width)) / width**0.5 for width in (20, 60, 60)]
    labels = blocks[0] @ rng.normal(0, 1.5, 20) + blocks[1] @ rng.normal(0, 0.5, 60) + rng.normal(size=people)
    factors = block_factors(map(as_float32, blocks), labels, HeldEqual.nothing(np.ones(people))).double().numpy()
    grams = np.array([block[:150] @ block[:150].T for block in blocks])

    def misfit(variances, noise):
        covariance = np.tensordot(variances, grams, 1) + noise * np.eye(150)
        return -stats.multivariate_normal(cov=stats.Covariance.from_cholesky(np.linalg.cholesky(covariance))).logpdf(
            labels[:150] - labels.mean()
        )

    def least_misfit(shares):
        return optimize.minimize(lambda logs: misfit(np.exp(logs[0]) * shares, np.exp(logs[1])), [0, 0]).fun

    best = optimize.minimize(lambda logs: misfit(np.exp(logs[:3]), np.exp(logs[3])), np.zeros(4)).fun
    assert factors[0] > factors[1] > factors[2]
    assert least_misfit(factors**2) - best < 0.25 * (least_misfit(np.ones(3)) - best)


def test_blocks_that_do_not_vary_get_finite_factors(rng):
    labels, held = np.arange(30) % 2.0, HeldEqual.nothing(np.ones(30))
    blank, telling = torch.zeros(30, 4), as_float32(labels[:, None])
    for blocks in ([blank, blank], [blank, telling], [telling, as_float32(rng.normal(size=(30, 50)))]):
        assert block_factors(blocks, labels, held).log().isfinite().all()


@pytest.mark.parametrize("columns", [10, 200])
def test_left_out_scores_with_covariates_are_those_of_fits_without_that_person(rng, columns):
    people = pd.DataFrame({"age": rng.normal(size=40), "site": np.repeat(list("abcd"), [20, 16, 3, 1])})
    labels, weights = rng.normal(size=40) + people.age.to_numpy(), rng.uniform(0.3, 2, 40)
    inputs = rng.normal(size=(40, columns)) + 0.4 * labels[:, None] + 2 * (people[["site"]] == "a").to_numpy()
    design = Design.fit(people, ["age", "site"], ["site"], one_hot=True)
    held = HeldEqual.of(people, design, weights)
    ridge = fit_ridge(torch.tensor(inputs, dtype=torch.float32), labels, weights, NUMBER, held=held)

    # scikit-learn has one penalty, so the columns are scaled: none for age, 1 for a site, and ours for the inputs.
    covariates = design.matrix(people) * [1e4, 1, 1, 1, 1]
    both = np.hstack([covariates, inputs / ridge.penalty**0.5])

    def left_out(columns):
        rests = (np.arange(40) != row for row in range(40))
        fits = ((linear_model.Ridge(1, solver="svd").fit(columns[r], labels[r], weights[r]), r) for r in rests)
        return np.array([fit.predict(columns[~rest])[0] for fit, rest in fits])

    whole = linear_model.Ridge(1, solver="svd").fit(both, labels, weights)
    assert np.corrcoef(ridge.coefficients, whole.coef_[5:])[0, 1] > 0.99999
    of_covariates = left_out(covariates)
    parts = sm.add_constant(np.column_stack([left_out(both) - of_covariates, of_covariates - left_out(both * 0)]))
    assert sm.OLS(ridge.left_out, parts).fit().rsquared > 0.9999


def test_logistic_fit_equals_statsmodels(rng):
    inputs, weights = rng.normal(size=(80, 3)), rng.uniform(0.5, 2, 80)
    labels = (inputs[:, 0] + rng.normal(size=80) > 0.5) * 1.0
    expected = sm.GLM(labels, sm.add_constant(inputs, prepend=False), sm.families.Binomial(), var_weights=weights).fit()
    assert_allclose(np.append(*logistic_fit(inputs, labels, weights, 1e-6)), expected.params, atol=1e-4)


@given(seeds, st.integers(8, 60), st.integers(8, 200), st.integers(2, 4), st.integers(0, 40))
def test_splits_are_disjoint_stratified_and_test_everyone_once(seed, cases, controls, folds, n_sites):
    labels = np.repeat([1.0, 0.0], [cases, controls])
    rows = np.arange(len(labels))
    site_of = np.random.default_rng(seed).integers(n_sites, size=len(rows)) if n_sites else None
    splits = cross_validation(rows, labels, rows[:0], folds, seed, site_of)

    assert sorted(np.concatenate([split.test for split in splits])) == rows.tolist()
    for split in splits:
        assert sorted([*split.train, *split.test]) == rows.tolist()
        assert abs(labels[split.test].sum() - cases / folds) < 1
        assert abs(len(split.test) - len(rows) / folds) < 1


def test_folds_share_out_large_sites_and_a_numbers_range_but_keep_tiny_sites_whole(rng):
    site_of, labels = np.repeat(range(8), [80, 60, 40, 5, 4, 4, 3, 2]), rng.normal(size=198)
    rows = np.arange(198)
    splits = cross_validation(rows, labels, rows[:0], 4, 0, site_of)
    counts = np.array([np.bincount(site_of[split.test], minlength=8) for split in splits])

    assert np.abs(counts[:, :3] - [20, 15, 10]).max() <= 3
    assert ((counts[:, 3:] > 0).sum(0) == 1).all()
    assert np.ptp([labels[split.test].mean() for split in splits]) < 0.2


@settings(max_examples=20)
@given(seeds, st.floats(-30, 30), st.floats(0.1, 4), st.floats(-1e6, 1e6))
def test_a_fault_is_bounded_and_a_shifted_scan_is_left_as_it_is(seed, shift, stretch, fault):
    sound = shift + stretch * torch.tensor(np.random.default_rng(seed).uniform(-2, 2, (1, 160, 2)))
    faulty = sound.clone()
    faulty[0, :6] += fault

    assert without_faults(sound, 5).equal(sound)
    assert without_faults(faulty, 5)[0, 6:].equal(sound[0, 6:])
    assert (without_faults(faulty, 5) - shift).abs().max() <= abs(shift) + 10 * max(stretch, 1)
    assert abs(fault) < 200 or (without_faults(faulty, 5) - shift)[0, :6].abs().max() < stretch


def sites(rng, sizes):
    site = np.repeat(np.arange(len(sizes)), sizes)
    people = pd.DataFrame(
        {"site": site.astype(str), "age": rng.normal(70, 7, len(site)), "label": np.arange(len(site)) % 2.0}
    )
    shifts, gains = rng.normal(np.arange(len(sizes)), 0.5, (300, len(sizes))), rng.uniform(0.7, 1.5, (300, len(sizes)))
    values = shifts[:, site] + gains[:, site] * rng.normal(size=(300, len(site))) + 0.05 * people.age.to_numpy()
    return people, (values + people.label.to_numpy())[:, None].astype(np.float32)


def harmonize(combat, people, values):
    return combat.corrector(people)(slice(None), torch.tensor(values)).numpy()


def test_combat_equals_neurocombat_on_controls(rng):
    """A case differs by design: the reference needs their diagnosis, and we do not use it."""

    people, values = sites(rng, [30, 20, 12])
    combat = ComBat.fit(values, people, np.arange(62), "site", Design.fit(people, ["age"]))
    expected = neuroCombat(values[:, 0].astype(float), people, "site", ["label"], ["age"])["data"]

    controls = people.label == 0
    assert_allclose(
        harmonize(combat, people.drop(columns="label"), values)[:, 0, controls], expected[:, controls], atol=2e-3
    )


def test_values_of_other_people_or_vertices_are_refused(rng):
    people, values = sites(rng, [30, 20])
    combat = ComBat.fit(values, people, np.arange(50), "site", design := Design.fit(people, ["age"]))
    for wrong in (
        lambda: ComBat.fit(values[..., :40], people, np.arange(40), "site", design),
        lambda: harmonize(combat, people[:40], values),
        lambda: harmonize(combat, people, values[:100]),
        lambda: combat.adapted(values, people[:40]),
    ):
        with pytest.raises(ValueError, match="vertices, maps or people"):
            wrong()


def test_small_and_unknown_sites_are_left_as_they_are(rng):
    people, values = sites(rng, [40, 20, 3, 1, 30])
    values[7] = 2.5
    combat = ComBat.fit(values, people, np.arange(64), "site", Design.fit(people, ["age"]))
    result = harmonize(combat, people, values)

    assert combat.sites == ["0", "1"]
    assert_allclose(result[..., 60:], values[..., 60:])
    assert_allclose(result[7], 2.5)
    ageless = result - 0.05 * people.age.to_numpy()
    assert abs(ageless[..., :40].mean() - ageless[..., 40:60].mean()) < 0.03


def test_adapting_on_some_controls_harmonises_the_sites_other_people(rng):
    people, values = sites(rng, [60, 60, 120])
    combat = ComBat.fit(values, people, np.arange(120), "site", Design.fit(people, ["age"]))
    local = np.arange(120, 160, 2)
    result = harmonize(combat.adapted(values[..., local], people.iloc[local]), people, values)

    assert values[..., 160:].mean() - values[..., :120].mean() > 1
    assert abs(result[..., 160:].mean() - result[..., :120].mean()) < 0.1
    assert result[..., 161::2].mean() - result[..., 160::2].mean() == pytest.approx(1, abs=0.2)
