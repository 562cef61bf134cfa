from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cross_decomposition import PLSRegression
from sklearn.linear_model import RidgeCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict

from mssmplus_app.demo.simulation import Scenario, Simulation
from mssmplus_app.features import FeatureSet
from mssmplus_app.messages import InputError
from mssmplus_app.models.chain import ModelSpec, Preparation
from mssmplus_app.models.folds import FitRules, Split, cross_validation, gather_folds
from mssmplus_app.models.learning import fit_chain
from mssmplus_app.models.networks import build_network
from mssmplus_app.models.patches import Patches
from mssmplus_app.recipes import MODELS, PUBLISHED, Config, Recipe
from mssmplus_app.stats.design import logistic_fit

SET = FeatureSet.parse("thickness+sulc+curv")
RULES = FitRules(("age", "sex", "vendor"), ("sex", "vendor"))


@pytest.fixture(scope="module")
def patches(template):
    return Patches.make(template)


def cohort(template, feature_set=SET, **scenario):
    simulation = Simulation(template, Scenario(**scenario))
    people = simulation.people.assign(label=(simulation.people.diagnosis == "AD") * 1.0)
    rows = np.arange(len(people))
    return (
        simulation,
        simulation.features(feature_set),
        people,
        cross_validation(rows, people.label.to_numpy(), rows[:0], 4, 0),
    )


@pytest.fixture(scope="module")
def small(template):
    return cohort(template, people=60)[1:]


def fit(model, features, people, split, patches, rules=RULES, feature_set=SET, **changes):
    fold = gather_folds(features, feature_set, people, [split], rules, patches)[0]
    method = ModelSpec(model, feature_set, replace(Config().recipe(model), **changes))
    return fit_chain(method, fold, features, people, patches)


def auroc(fitted, people, split):
    return roc_auc_score(people.label[split.test], fitted.tested.logits)


@pytest.mark.parametrize(
    ("model", "changes"),
    [*((model, {}) for model in MODELS), ("sv-vit", {"share_weights": False}), ("sv-vit", vars(PUBLISHED))],
)
def test_nothing_fitted_has_seen_a_test_person(small, patches, model, changes):
    features, people, (split, *_) = small
    people = people.assign(hippocampus=np.cos(np.arange(60)) - people.label)
    rules = replace(RULES, batch="vendor", baseline=("hippocampus",))
    changes = changes | {"epochs": 1, "depth": 2}
    fitted = fit(model, features, people, split, patches, rules, **changes)

    other_features, other_people, changed = features.copy(), people.copy(), split.test[1:]
    other_people.loc[split.test, "label"] = 1 - people.label[split.test]
    other_people.loc[changed, ["age", "sex", "vendor", "hippocampus"]] = 30.0, "F", "Canon", 9.0
    other_features[..., changed] *= 3
    other = fit(model, other_features, other_people, split, patches, rules, **changes)

    assert other.tested.logits[0] == fitted.tested.logits[0]
    assert str(other.baseline) == str(fitted.baseline)
    # The way of a new patient, alone and without a diagnosis, gives the same score.
    alone, person = features[..., split.test[:1]], people.iloc[split.test[:1]].drop(columns=["label", "diagnosis"])
    assert_allclose(other.chain.read(alone, person).logits, fitted.tested.logits[:1], atol=1e-3)


def test_scores_are_scikit_learns_after_the_age_model_and_training_people_are_cross_fitted(small, patches):
    features, people, (split, *_) = small
    labels, age, vertex = people.label.to_numpy(), people.age.to_numpy(), 500
    fold = gather_folds(features, SET, people, [split], FitRules(age_degree=2), patches)[0]
    method = ModelSpec("sv-vit", SET, PUBLISHED)
    scores = Preparation.of(method, fold, patches).inputs(features, people, fold.patch_means, fold.parts)

    controls, maps = split.train[labels[split.train] == 0], features[vertex].T.astype(float)
    maps -= np.vander(age, 3) @ np.polyfit(age[controls], maps[controls], 2)
    maps = (maps - maps[split.train].mean(0)) / maps[split.train].std(0)
    for scored, fitted in ((split.test, split.train), (fold.parts == 2, split.train[fold.parts[split.train] != 2])):
        unexplained = labels - np.polyval(np.polyfit(age[fitted], labels[fitted], 2), age)
        pls = PLSRegression(1, scale=False).fit(maps[fitted], unexplained[fitted])
        expected = maps[scored] @ pls.x_weights_[:, 0] * np.sign(pls.y_loadings_[0, 0])
        assert_allclose(scores[scored, vertex, 0], expected, atol=1e-3)


def test_an_independent_reference_alone_sets_the_age_slope(small, patches):
    features, people, (split, *_) = small
    reference = split.train[people.label[split.train] == 0][:10]
    split = replace(split, train=np.setdiff1d(split.train, reference), reference=reference)
    normalizer = gather_folds(features, SET, people, [split], RULES, patches)[0].normalizer
    slope = np.polyfit(people.age[reference], features[9, 0, reference], 1)[0]
    assert normalizer.coefficients[9, 0, 1] / people.age[reference].std() == pytest.approx(slope, rel=1e-3)


def regional(rng, patches, n, *, effect=0.0, n_sites=12, site_sd=1.5):
    """Thickness that is constant in each patch, at sites that differ in their maps and in their share of cases."""
    site = rng.integers(n_sites, size=n)
    label = (rng.random(n) < np.where(site % 2, 0.8, 0.2)) * 1.0
    people = pd.DataFrame({"site": site.astype(str), "age": rng.normal(70 + 4 * label, 7), "label": label})
    values = rng.normal(size=(len(patches), n)) + site_sd * rng.normal(size=(len(patches), n_sites))[:, site]
    values[:20] += effect * label
    return (values + 0.05 * people.age.to_numpy())[:, None].astype(np.float32), people


TINY, THICKNESS = Patches.of_labels(np.arange(60)), FeatureSet.parse("thickness")
SITES = FitRules(("age", "site"), ("site",))


def cross_validated(model, features, people, rules=SITES, **changes):
    """The held-out scores, and the fits."""
    rows, scores = np.arange(len(people)), np.empty(len(people))
    splits = cross_validation(rows, people.label.to_numpy(), rows[:0], 4, 0, rules.sites(people))
    fits = [fit(model, features, people, split, TINY, rules, THICKNESS, **changes) for split in splits]
    scores[np.concatenate([split.test for split in splits])] = np.concatenate([each.tested.logits for each in fits])
    return scores, fits


def test_sites_that_differ_in_their_share_of_cases_are_no_disease(rng):
    cohorts = [regional(rng, TINY, 200) for _ in range(6)]
    held, ignored = (
        np.mean([roc_auc_score(people.label, cross_validated("linear", x, people, rules)[0]) for x, people in cohorts])
        for rules in (SITES, FitRules())
    )
    assert held < 0.55 and ignored > 0.68


def test_a_disease_is_found_and_calibrated_at_such_sites_and_not_taken_out_with_them(rng):
    features, people = regional(rng, TINY, 600, effect=0.4)
    scores, _ = cross_validated("linear", features, people)
    gaps = pd.Series(scores).groupby([people.label, people.site.astype(int) % 2]).mean().unstack()

    knowing = features[:20, 0].mean(0) - 0.05 * people.age - 0.4 * people.label  # told the place, slope and effect
    knowing += 0.4 * people.label - knowing.groupby(people.site).transform("mean")

    assert roc_auc_score(people.label, scores) > roc_auc_score(people.label, knowing) - 0.06
    assert 0.8 < logistic_fit(scores[:, None], people.label)[0][0] < 1.25
    assert (gaps[1] - gaps[0]).abs().max() < 0.3 * (gaps.loc[1] - gaps.loc[0]).mean()


@pytest.mark.parametrize("model", ["linear", "sv-vit"])
def test_a_number_is_predicted_as_well_as_by_scikit_learn_and_in_its_own_units(rng, model):
    features, people = regional(rng, TINY, 200, site_sd=0)
    people["label"] = 1000 + 50 * (features[:20, 0].mean(0) + 0.1 * rng.normal(size=200))
    scores, _ = cross_validated(model, features, people, FitRules(age_degree=0, outcome="number"), epochs=4)
    theirs = cross_val_predict(RidgeCV(np.logspace(-1, 4, 11)), features[:, 0].T, people.label, cv=4)
    assert np.abs(scores - people.label).mean() < 1.1 * np.abs(theirs - people.label).mean()


def test_people_of_little_weight_teach_little(rng):
    features, people = regional(rng, TINY, 300, effect=0.8, site_sd=0)
    is_wrong, truth = np.arange(300) % 3 > 0, people.label.copy()
    people = people.assign(label=np.abs(truth - is_wrong), weight=np.where(is_wrong, 0.01, 1))
    assert roc_auc_score(truth, cross_validated("linear", features, people, FitRules())[0]) > 0.9


def test_the_baseline_and_the_scans_together_beat_either(rng):
    features, people = regional(rng, TINY, 400, effect=0.35)
    people["hippocampus"], rules = rng.normal(-1.3 * people.label), replace(SITES, baseline=("hippocampus",))
    rows = np.arange(400)
    split = Split.testing("1", test := rows[200:], rows, rows[:0])
    baseline, scans = (fit(model, features, people, split, TINY, rules, THICKNESS) for model in ("baseline", "linear"))
    both = scans.chain.plus(scans.baseline)
    reading = both.read(features[..., test], people.iloc[test])
    areas = [roc_auc_score(people.label[test], each.logits) for each in (baseline.tested, scans.tested, reading)]

    assert_allclose(both.typical + reading.attributions.sum(1) + reading.from_columns, reading.logits, atol=1e-4)
    assert areas[2] > max(areas[:2]) + 0.01


def test_a_loss_that_is_not_finite_is_an_error(rng):
    with pytest.raises(InputError, match="the loss is nan"):
        cross_validated("sv-vit", *regional(rng, TINY, 80), learning_rate=1e30)


def test_a_network_that_cannot_learn_is_flagged_or_leaves_the_linear_path_alone(rng):
    features, people = regional(rng, TINY, 300, effect=0.8)
    stuck = {"learning_rate": 0, "epochs": 1, "min_validation": 1}
    linear, _ = cross_validated("linear", features, people)
    with_path, fits = cross_validated("sv-vit", features, people, **stuck)

    assert np.corrcoef(linear, with_path)[0, 1] > 0.999 and not any(each.failed for each in fits)
    assert all(each.failed for each in cross_validated("sv-vit", features, people, linear_path=False, **stuck)[1])


def test_the_published_order_finds_a_disease_in_pure_noise_and_ours_does_not(patches, rng, small):
    _, people, splits = small
    noise, areas = rng.standard_normal((len(patches.labels), 3, 60), np.float32), {}
    for published in (False, True):
        how = {"share_weights": False, "pool_weights": False, "channels": "pls", "epochs": 1}
        fits = [
            fit("sv-vit", noise, people, split, patches, FitRules(age_degree=0, published=published), **how)
            for split in splits
        ]
        areas[published] = np.mean([auroc(own, people, split) for split, own in zip(splits, fits, strict=True)])
    assert areas[True] > 0.95
    assert areas[False] < 0.7


@pytest.mark.parametrize("model", ["sv-vit", "sv-vit-regional"])
def test_the_transformer_learns_what_a_linear_model_cannot(template, patches, model):
    thickness = FeatureSet.parse("thickness")
    _, features, people, (split, *_) = cohort(template, thickness, people=500, disease="one-sided", effect=1.5, seed=7)
    fits = (fit(name, features, people, split, patches, feature_set=thickness) for name in (model, "linear"))
    network, linear = (auroc(own, people, split) for own in fits)
    assert network > linear + 0.1


@pytest.mark.parametrize("model", ["sv-vit", "sv-vit-regional"])
def test_fused_attention_equals_the_matrix_that_is_shown(patches, model):
    network = build_network(model, patches, Recipe()).eval()
    block, tokens, mask = network.encoder.last, torch.randn(2, 9, 24), torch.randn(1, 9)
    query, key, _ = block._project(tokens[:, :1], tokens)
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, torch.eye(9).expand(2, 3, 9, 9), mask)

    assert_allclose(block.attention(tokens[:, :1], tokens, mask).detach(), expected.mean(1).detach(), atol=1e-6)
    assert network.attention(torch.randn(2, len(patches), 1)).sum(1).tolist() == pytest.approx([1, 1], abs=0.05)


def test_patch_means_are_means(patches, rng):
    values = rng.normal(size=len(patches.labels))
    expected = [values[members[members >= 0]].mean() for members in patches.members]
    assert_allclose(patches.means(torch.tensor(values, dtype=torch.float32)), expected, atol=1e-6)
    assert_array_equal(patches.table().groupby("hemi").size(), [80, 80])


def test_config_changes_recipes(tmp_path):
    (path := tmp_path / "c.toml").write_text('[networks]\nepochs = 3\n[sv-vit]\nrecipe = "published"\ndropout = 0\n')
    config = Config.read(path)
    assert config.recipe("sv-vit") == replace(PUBLISHED, epochs=3, dropout=0)
    assert config.recipe("hgnn") == replace(Config().recipe("hgnn"), epochs=3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("epochs = 3", "none of the sections"),
        ("[sv-vit]\nepoch = 3", "has no key epoch"),
        ("[networks]\nepochs = 0", "from 1 to"),
        ("[networks]\ngain = 1", "true or false"),
        ("[sv-vit]\nheads = 5", "no multiple"),
        ("[sv-vit", "c.toml"),
    ],
)
def test_a_wrong_config_names_its_fault(tmp_path, text, cause):
    (path := tmp_path / "c.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        Config.read(path)


def test_folds_that_share_a_pass_equal_those_gathered_alone(small, patches, monkeypatch):
    features, people, splits = small
    alone = gather_folds(features, SET, people, splits[2:3], RULES, patches)[0]
    monkeypatch.setattr("mssmplus_app.stats.streaming.READ_VALUES", 10**6)
    stored = type("Stored", (), {"shape": features.shape, "__getitem__": lambda _, span: features[span]})()
    shared = gather_folds(stored, SET, people, splits, RULES, patches)[2]
    assert_allclose(shared.patch_means, alone.patch_means, atol=1e-5)
    assert_allclose(shared.covariances, alone.covariances, atol=1e-6)


@pytest.mark.parametrize("model", ["sv-vit", "sv-vit-regional"])
def test_tokens_are_drawn_in_training_only(patches, model):
    drawing, whole = (build_network(model, patches, Recipe(tokens_per_step=n, dropout=0)) for n in (8, 0))
    whole.load_state_dict(drawing.state_dict())
    scores = torch.randn(3, len(patches), 1)

    assert drawing.train()(scores).isfinite().all()
    assert not drawing.train()(scores).equal(whole.train()(scores))
    assert drawing.eval()(scores).equal(whole.eval()(scores))
