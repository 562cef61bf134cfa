"""Scores and their intervals, against scikit-learn, SciPy, statsmodels and known truths."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit
from scipy.stats import binomtest, norm
from sklearn import metrics as reference
from statsmodels.api import OLS
from statsmodels.stats import multitest, oneway

from mssmplus_app.models.assessment import probability_range
from mssmplus_app.models.chain import Reading
from mssmplus_app.models.ensemble import Scores
from mssmplus_app.models.evaluation import Evaluation, can_evaluate, group_means, rows_by_value
from mssmplus_app.models.folds import FitRules
from mssmplus_app.models.outcomes import CLASSES
from mssmplus_app.stats import metrics
from mssmplus_app.stats.design import Design, Overlap
from mssmplus_app.stats.metrics import Sample
from mssmplus_app.stats.vendors import holm, matched_subsets, welch_tests

seeds = st.integers(0, 10**6)
NUMBER = FitRules(outcome="number")


def cohort(labels, folds=4, **columns):
    names = [f"sub-{row}" for row in range(len(labels))]
    fold = np.argsort(np.argsort(labels, kind="stable")) % folds
    return pd.DataFrame({"participant_id": names, "label": labels, "fold": fold, **columns})


def evaluated(people, models, rules=FitRules(), **options):  # noqa: B008
    column = "probability" if rules.outcome == "classes" else "prediction"
    tables = [people.assign(features="x", model=name, **{column: values}) for name, values in models.items()]
    return Evaluation(pd.concat(tables), people, rules, **options)


def test_weighted_scores_equal_scikit_learns_with_ties(rng):
    labels, scores, weights = np.arange(30) % 2, rng.random(30).round(1), rng.uniform(0.1, 2, (3, 30))
    for ours, theirs in ((metrics.auroc, reference.roc_auc_score), (metrics.auprc, reference.average_precision_score)):
        assert_allclose(ours(labels, scores, weights), [theirs(labels, scores, sample_weight=row) for row in weights])
    with pytest.raises(ValueError, match="0 or 1"):
        metrics.auroc(labels + 1, scores, weights)


@settings(max_examples=10)
@given(seeds)
def test_the_table_for_two_classes_equals_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    people = cohort(np.arange(60) % 3 // 2).assign(p=rng.uniform(0.1, 0.9, 60).round(1))
    row = evaluated(people, {"linear": people.p}).table().iloc[0]
    areas, precisions = (
        [score(own.label, own.p) for _, own in people.groupby("fold")]
        for score in (reference.roc_auc_score, reference.average_precision_score)
    )

    assert (row.auroc, row.auroc_balanced, row.auprc) == pytest.approx(np.mean([areas, areas, precisions], 1))
    assert row.auroc_sd == pytest.approx(np.std(areas, ddof=1))
    assert row.brier == pytest.approx(reference.brier_score_loss(people.label, people.p))
    assert_allclose(
        [row.specificity, row.sensitivity], reference.recall_score(people.label, people.p >= 0.5, average=None)
    )


def test_the_table_for_a_number_equals_scikit_learns_and_statsmodels(rng):
    age = rng.normal(70, 8, 80)
    people = cohort(rng.normal(0.1 * age), age=age)
    people["guess"] = rng.normal(people.label / 2 + 0.05 * age)
    row = evaluated(people, {"linear": people.guess}, FitRules(("age",), outcome="number")).table().iloc[0]
    folds = [own for _, own in people.assign(one=1).groupby("fold")]
    fits = [OLS(own.label, own[["guess", "age", "one"]]).fit() for own in folds]
    partial = [fit.tvalues["guess"] / np.hypot(fit.tvalues["guess"], fit.df_resid**0.5) for fit in fits]

    assert row.r == pytest.approx(np.mean([own.label.corr(own.guess) for own in folds]))
    assert row.r_balanced == pytest.approx(np.mean(partial))
    assert row.r2 == pytest.approx(reference.r2_score(people.label, people.guess))
    assert row.mae == pytest.approx(reference.mean_absolute_error(people.label, people.guess))


@pytest.mark.parametrize(
    "score",
    [metrics.plain_auroc, metrics.average_precision, metrics.correlation, metrics.r_squared],
    ids=lambda score: score.__name__,
)
def test_influences_give_the_jackknifes_variance(score, rng):
    labels = np.arange(200) % 2.0
    values = rng.normal(labels).round(1)

    def estimate(rows):
        return score(Sample.pooled(labels[rows], cross_validated=False), values[rows])

    left_out = pd.Series([estimate(np.arange(200) != row).value for row in range(200)])
    centred = left_out - (left_out.mean() if score is metrics.r_squared else left_out.groupby(labels).transform("mean"))
    influence = estimate(slice(None)).influence
    assert np.corrcoef(influence, -centred)[0, 1] > 0.97
    assert np.linalg.norm(influence) == pytest.approx(np.linalg.norm(centred), rel=0.05)


@given(st.integers(1, 300), st.floats(0, 1))
def test_the_interval_of_a_share_in_an_external_test_is_wilsons(n, share):
    hits = round(share * n)
    found = metrics.sensitivity(Sample.pooled(np.ones(n), cross_validated=False), 1.0 * (np.arange(n) < hits))
    assert_allclose([found.low, found.high], binomtest(hits, n).proportion_ci(method="wilson"), atol=1e-4)


def cross_validated_noise(values, labels, folds):
    predictions = np.empty(len(labels))
    for test in folds:
        known, target = np.delete(values, test, 0), np.delete(labels, test)
        predictions[test] = (values[test] - known.mean(0)) @ (known.T @ (target - target.mean())) / len(target)
    return predictions


@pytest.mark.parametrize("score", [metrics.plain_auroc, metrics.correlation], ids=["auroc", "r"])
def test_cross_validated_intervals_hold_chance_on_noise_where_those_of_one_test_do_not(score, rng):
    labels, folds, covered = np.arange(80) // 40 * 1.0, [np.arange(fold, 80, 4) for fold in range(4)], []
    chance = 0.5 * (score is metrics.plain_auroc)
    for _ in range(400):
        predictions = cross_validated_noise(rng.normal(size=(80, 50)), labels, folds)
        both = [score(Sample(labels, folds, crossed), predictions) for crossed in (True, False)]
        covered.append([each.low <= chance <= each.high for each in both])
    ours, naive = np.mean(covered, 0)
    assert naive < 0.9 < 0.92 <= ours <= 0.99


def test_intervals_hold_where_few_people_are_separated_almost_perfectly(rng):
    labels, shift, covered = np.repeat([1.0, 0], [10, 15]), 2**0.5 * norm.ppf(0.97), []
    sample, recall = Sample.pooled(labels, cross_validated=False), norm.cdf(shift / 2)
    for _ in range(200):
        first, second = expit(rng.normal(size=(2, 25)) + shift * (labels - 0.5))
        area, positive = metrics.plain_auroc(sample, first), metrics.predictive_values(sample, first, 0.1)[0]
        found = area, area - metrics.plain_auroc(sample, second), metrics.sensitivity(sample, first), positive
        truths = 0.97, 0, recall, 0.1 * recall / (0.1 * recall + 0.9 * (1 - recall))
        covered.append([each.low <= truth <= each.high for each, truth in zip(found, truths, strict=True)])
    assert np.mean(covered, axis=0).min() >= 0.92


def test_overlap_weights_balance_the_covariates_and_keep_the_share_of_cases(rng):
    labels = (np.arange(300) < 100) * 1.0
    people = pd.DataFrame(
        {"label": labels, "age": rng.normal(70 + 6 * labels, 7), "site": rng.choice(["2", "11", "941"], 300)}
    )
    design = Design.fit(people, ["age", "site"], {"site"})
    weights, columns = Overlap.fit(people, design).weights(people), design.matrix(people)

    assert_allclose(*(np.average(columns[labels == group], 0, weights[labels == group]) for group in (0, 1)), atol=2e-3)
    assert weights[labels == 1].sum() == pytest.approx(100)


def test_sites_that_differ_in_their_cases_leave_the_balanced_auroc_at_chance(rng):
    found = []
    for _ in range(60):
        site = rng.integers(20, size=120)
        people = cohort(1.0 * (rng.random(120) < 0.2 + 0.6 * (site % 2)), site=site)
        folds = list(people.groupby("fold").indices.values())
        guess = expit(cross_validated_noise(np.eye(20)[site], people.label.to_numpy(), folds))
        evaluation = evaluated(people, {"linear": guess}, FitRules(("site",), ("site",)))
        found.append([evaluation.estimate(("x", "linear"), name).value for name in ("auroc", "auroc_balanced")])
    plain, balanced = np.transpose(found)
    assert plain.mean() > 0.68
    assert_allclose(balanced, 0.5, atol=0.01)  # the score is the site and nothing else


def test_groups_that_share_no_scanner_have_no_balanced_auroc():
    people = cohort(np.arange(40) % 2.0).assign(field=lambda table: table.label.map({0: "3", 1: "1.5"}))
    rules = FitRules(("field",), ("field",))
    row = evaluated(people, {"linear": 0.2 + people.label / 2}, rules).table().iloc[0]

    assert_allclose([row.auroc, row.auroc_balanced, row.auroc_balanced_low, row.auroc_balanced_high], [1, np.nan, 0, 1])
    assert_allclose(group_means(people, rules) @ people.label, [0, 1])


def test_a_person_counts_once_and_one_fold_is_an_external_test(rng):
    people = cohort(np.arange(400) % 2.0)
    people["p"] = expit(rng.normal(people.label))
    twice, external = pd.concat([people, people[:50].assign(p=0.5)]), people.assign(fold="external")
    tables = [evaluated(each, {"linear": each.p}).table() for each in (people, twice, external)]
    crossed, _, once = ((table.auroc_high - table.auroc_low)[0] for table in tables)

    pd.testing.assert_frame_equal(tables[0], tables[1])
    assert crossed / once == pytest.approx(2**0.5, rel=0.05)


def test_predictive_values_follow_bayes_rule():
    people = cohort(np.repeat([1.0, 0], 100))
    called = np.repeat([0.9, 0.1, 0.9, 0.1], [80, 20, 10, 90])
    row = evaluated(people, {"linear": called}, prevalence=0.2).table().iloc[0]

    assert (row.ppv, row.npv) == pytest.approx((0.16 / (0.16 + 0.08), 0.72 / (0.72 + 0.04)))
    assert 0 < row.ppv_low < row.ppv < row.ppv_high < row.npv_low < row.npv < row.npv_high < 1


def test_differences_are_paired_and_a_combination_is_compared_with_the_baseline(rng):
    people = cohort(np.arange(80) % 2.0)
    same = expit(rng.normal(people.label))
    models = dict.fromkeys(["linear", "linear+baseline", "baseline", "covariates"], same)
    table = evaluated(people, models).tables["differences"]

    assert {("linear+baseline", "baseline"), ("linear", "covariates")} < set(
        zip(table.model, table.baseline_model, strict=True)
    )
    assert not table.filter(like="delta").any(axis=None)


def test_fits_that_failed_are_flagged_and_noise_is_not(rng):
    people = cohort(np.arange(80) % 2.0)
    good, noise = expit(rng.normal(2 * people.label)), rng.random((2, 80))
    models = {"linear": good, "sv-vit": good**2, "sit": noise[0], "hgnn": np.nan, "covariates": noise[1]}

    assert evaluated(people, models).table().dropna(subset="warning").model.tolist() == ["sit", "hgnn"]
    assert evaluated(people, {"linear": noise[0], "sit": 0.5}).table().warning.isna().all()
    assert "in training" in evaluated(people, {"sit": good}, failed={("x", "sit")}).table().warning[0]


@pytest.mark.parametrize("rules", [FitRules(), NUMBER], ids=["classes", "number"])
def test_subgroups_of_any_column_name_the_values_that_are_too_small(rules, rng):
    people = cohort(np.arange(90) % 2.0, clinic=["A"] * 84 + ["B"] * 4 + [None] * 2, school=np.arange(90) / 7)
    people["p"] = expit(rng.normal(people.label))
    table = (
        evaluated(people, {"linear": people.p}, rules, subgroups=["clinic", "school"]).subgroups().set_index("value")
    )
    own = people[people.school < 4.1]
    name, expected = (
        ("r", own.label.corr(own.p)) if rules is NUMBER else ("auroc", reference.roc_auc_score(own.label, own.p))
    )

    assert table.n.to_dict() == {
        "A": 84,
        "B": 4,
        "unknown": 2,
        "under 4.1": 29,
        "4.1 to under 8.4": 30,
        "8.4 and over": 31,
    }
    assert table.loc["under 4.1", name] == pytest.approx(expected)
    assert table.index[table[name].isna()].tolist() == table.note.dropna().index.tolist() == ["B", "unknown"]


@given(st.lists(st.one_of(st.none(), st.integers(-3, 9), st.floats(-1e6, 1e6, width=32)), min_size=1, max_size=40))
def test_bands_hold_everyone_once(values):
    people = pd.DataFrame({"x": values}, dtype=float)
    assert sorted(np.concatenate(list(rows_by_value(people, "x", FitRules()).values()))) == list(range(len(values)))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(seeds, st.integers(2, 24), st.integers(1, 4), st.sampled_from(["classes", "number"]), st.integers(1, 4))
def test_tiny_cohorts_with_ties_and_gaps_give_intervals_around_their_scores(seed, n, folds, outcome, levels):
    rng = np.random.default_rng(seed)
    labels = np.r_[0.0, 1, rng.integers(2 if outcome == "classes" else 4, size=n - 2)]
    people = cohort(labels, folds, age=rng.choice([60, 70, 80, np.nan], n), site=rng.choice(["a", "b", None], n))
    models = {"linear": rng.choice([0.5, 0, 1, 0.2][:levels], n), "sv-vit": labels.clip(0, 1)}
    rules = FitRules(("age", "site"), ("site",), outcome=outcome)
    for table in evaluated(people, models, rules, subgroups=["site"], prevalence=0.1).tables.values():
        for name in (column.removesuffix("_low") for column in table.filter(like="_low")):
            known = table.dropna(subset=name)
            assert known[name].between(known[f"{name}_low"] - 1e-9, known[f"{name}_high"] + 1e-9).all(), name


def test_an_external_test_needs_outcomes_that_differ():
    assert [can_evaluate(pd.Series(each)) for each in ([0, 1], [1, 1, None])] == [True, False]
    assert [can_evaluate(pd.Series(each), "number") for each in (range(8), [30] * 8, [1, 2])] == [True, False, False]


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


@pytest.mark.parametrize("distance", [2.5, 4.5])
def test_a_probabilitys_range_holds_the_true_share(distance):
    """Each fold has a noisy direction between two normal clouds, so the true log odds of their mean are known."""
    rng, people, holds = np.random.default_rng(0), cohort(np.arange(160) % 2), []
    labels, effect = people.label.to_numpy(), np.full(100, distance / 10)
    for _ in range(40):
        values = rng.normal(size=(160, 100)) + np.outer(labels - 0.5, effect)
        directions = np.array([((labels - 0.5) * (people.fold != fold)) @ values for fold in range(4)])
        held_out = np.vecdot(values, directions[people.fold])
        slope, intercept = CLASSES.calibrate(held_out, labels, np.ones(160), penalty=0.1)
        table = people.assign(features="thickness", model="linear", probability=expit(slope * held_out + intercept))
        tested = Evaluation(table, people, FitRules()).table().iloc[0].to_dict()
        card = {"Population": {"People": 160, "CaseShare": 0.5}, "CrossValidation": tested}
        new, mean = rng.normal(size=(50, 100)) + np.outer(np.arange(50) % 2 - 0.5, effect), directions.mean(0)
        by_fold = slope * directions @ new.T + intercept
        scores = Scores(expit(by_fold.mean(0)), Reading(by_fold.mean(0)), None, expit(by_fold), None)

        (low, high), truth = probability_range(card, scores).T, expit(new @ mean * (mean @ effect) / (mean @ mean))
        holds.append((low <= truth) & (truth <= high))
        assert (high - low)[scores.probabilities > 0.99].max(initial=0) < 0.3
    assert np.mean(holds) > 0.95
