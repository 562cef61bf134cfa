import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from neuroCombat import neuroCombat
from numpy.testing import assert_allclose
from scipy.special import expit
from scipy.stats import binomtest, norm
from sklearn import linear_model
from sklearn import metrics as reference
from statsmodels.stats import multitest, oneway

from mssmplus_app.models.evaluation import Evaluation
from mssmplus_app.models.folds import cross_validation
from mssmplus_app.models.ridge import fit_ridge
from mssmplus_app.stats import metrics
from mssmplus_app.stats.design import Design, Overlap, effective_size, logistic_fit
from mssmplus_app.stats.harmonization import ComBat
from mssmplus_app.stats.vendors import holm, matched_subsets, welch_tests

seeds = st.integers(0, 10**6)


@given(seeds)
def test_weighted_scores_equal_scikit_learns_with_ties(seed):
    rng = np.random.default_rng(seed)
    labels, scores, weights = np.arange(30) % 2, rng.random(30).round(1), rng.uniform(0.1, 2, (1, 30))
    for ours, theirs in (
        (metrics.auroc, reference.roc_auc_score),
        (metrics.auprc, reference.average_precision_score),
        (metrics.brier, reference.brier_score_loss),
    ):
        assert ours(labels, scores, weights)[0] == pytest.approx(theirs(labels, scores, sample_weight=weights[0]))
    recalls = reference.recall_score(labels, scores >= 0.5, average=None, sample_weight=weights[0])
    assert_allclose([each(labels, scores, weights)[0] for each in (metrics.specificity, metrics.sensitivity)], recalls)


def test_intervals_cover_the_true_auroc_and_differences_are_paired(rng):
    labels, covered = np.arange(120) % 2, []
    for _ in range(60):
        scores = 1 / (1 + np.exp(-rng.normal(size=120) - labels))
        table = pd.DataFrame({"features": "x", "fold": np.arange(120) // 30, "label": labels, "probability": scores})
        evaluation = Evaluation(pd.concat([table.assign(model="a"), table.assign(model="b")]), np.ones(120), 0)
        row = evaluation.table(("auroc", "auroc_balanced", "auprc")).iloc[0]
        covered.append(row.auroc_low <= 0.7602 <= row.auroc_high)  # the normal distribution at 1 / sqrt(2)
    by_fold = [reference.roc_auc_score(own.label, own.probability) for _, own in table.groupby("fold")]

    assert np.mean(covered) >= 0.85
    assert (row.auroc, row.auroc_sd) == pytest.approx((np.mean(by_fold), np.std(by_fold, ddof=1)))
    assert not evaluation.differences([(("x", "a"), ("x", "b"))]).filter(like="delta").any(axis=None)


def test_intervals_hold_where_few_people_are_separated_almost_perfectly(rng):
    labels, shift, covered = np.repeat([1, 0], [10, 15]), 2**0.5 * norm.ppf(0.97), []
    for _ in range(60):
        scores = expit(rng.normal(size=25) + shift * (labels - 0.5))
        table = pd.DataFrame({"fold": np.arange(25) % 4, "label": labels, "probability": scores})
        row = Evaluation(table.assign(features="x", model="a"), np.ones(25), 0).table().iloc[0]
        truths = {"auroc": 0.97, "auroc_balanced": 0.97, "sensitivity": norm.cdf(shift / 2)}
        covered.append([row[f"{name}_low"] <= truth <= row[f"{name}_high"] for name, truth in truths.items()])
    assert np.mean(covered, axis=0).min() >= 0.9


@given(st.integers(1, 300), st.floats(0, 1))
def test_the_interval_of_a_share_is_wilsons(n, share):
    hits = round(share * n)
    expected = binomtest(hits, n).proportion_ci(method="wilson")
    assert_allclose(metrics.score_interval(hits / n, metrics.share_variance(n)), expected, atol=1e-4)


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


def test_logistic_fit_equals_scikit_learns(rng):
    inputs, weights = rng.normal(size=(80, 3)), rng.uniform(0.5, 2, 80)
    labels = (inputs[:, 0] + rng.normal(size=80) > 0.5) * 1.0
    expected = linear_model.LogisticRegression(C=2, tol=1e-8).fit(inputs, labels, weights)
    assert_allclose(
        np.append(*logistic_fit(inputs, labels, weights, 0.5)),
        np.append(expected.coef_, expected.intercept_),
        atol=1e-4,
    )


def test_overlap_weights_balance_the_covariates_and_keep_the_share_of_cases(rng):
    labels = (np.arange(300) < 100) * 1.0
    people = pd.DataFrame(
        {"label": labels, "age": rng.normal(70 + 6 * labels, 7), "site": rng.choice(["2", "11", "941"], 300)}
    )
    design = Design.fit(people, ["age", "site"], {"site"})
    weights, columns = Overlap.fit(people, design).weights(people), design.matrix(people)

    assert_allclose(*(np.average(columns[labels == group], 0, weights[labels == group]) for group in (0, 1)), atol=2e-3)
    assert weights[labels == 1].sum() == pytest.approx(100)
    assert 200 < effective_size(weights, labels) < 300


@given(seeds, st.integers(8, 60), st.integers(8, 200), st.integers(2, 4))
def test_splits_are_disjoint_stratified_and_test_everyone_once(seed, cases, controls, folds):
    labels = np.repeat([1.0, 0.0], [cases, controls])
    rows = np.arange(len(labels))
    splits = cross_validation(rows, labels, rows[:0], folds, seed)

    assert sorted(np.concatenate([split.test for split in splits])) == rows.tolist()
    for split in splits:
        assert sorted([*split.train, *split.validation, *split.test]) == rows.tolist()
        assert abs(labels[split.test].sum() - cases / folds) < 1
        assert set(labels[split.validation]) == {0, 1}


def test_vendor_tests_equal_statsmodels(rng):
    vendors = np.repeat(["a", "b", "c"], [30, 12, 50])
    values = rng.normal(size=92) * np.repeat([1, 2, 0.5], [30, 12, 50]) + (vendors == "a")
    table, expected = welch_tests(values, vendors, 0.05), oneway.anova_oneway(values, vendors, use_var="unequal")

    assert (table.statistic[0], table.p[0]) == pytest.approx((expected.statistic, expected.pvalue))
    assert_allclose(table.p_holm[1:], multitest.multipletests(table.p[1:], method="holm")[1])
    assert len(welch_tests(values, vendors, 1e-30)) == 1


@settings(max_examples=6)
@given(st.lists(st.floats(0, 1), min_size=3, max_size=8))
def test_holm_equals_statsmodels(p):
    assert_allclose(holm(np.array(p)), multitest.multipletests(p, method="holm")[1])


def test_vendor_subsets_match_the_smallest(rng):
    vendors, labels = np.repeat(["a", "a", "b", "b"], [50, 90, 12, 20]), np.repeat([1, 0, 1, 0], [50, 90, 12, 20])
    for vendor, rows in matched_subsets(vendors, labels, rng).items():
        assert (set(vendors[rows]), len(set(rows)), labels[rows].sum()) == ({vendor}, 32, 12)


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
