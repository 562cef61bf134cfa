from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cross_decomposition import PLSRegression
from sklearn.metrics import roc_auc_score

from mssmplus_app.demo.simulation import Scenario, Simulation
from mssmplus_app.features import FeatureSet
from mssmplus_app.messages import InputError
from mssmplus_app.models.chain import Chain, ModelSpec, Preparation
from mssmplus_app.models.folds import FitRules, cross_validation, gather_folds
from mssmplus_app.models.networks import build_network
from mssmplus_app.models.patches import Patches
from mssmplus_app.models.recipes import MODELS, PUBLISHED, Config, Recipe

SET = FeatureSet.parse("thickness+sulc+curv")
PROTOCOL = FitRules(("age", "sex", "vendor"), ("sex", "vendor"))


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


def fit(model, features, people, split, patches, protocol=PROTOCOL, feature_set=SET, **changes):
    fold = gather_folds(features, feature_set, people, [split], protocol, patches)[0]
    method = ModelSpec(model, feature_set, replace(Config().recipe(model), **changes))
    return Chain.fit(method, fold, features, people, patches)


@pytest.mark.parametrize(
    ("model", "changes"),
    [*((model, {}) for model in MODELS), ("sv-vit", {"share_weights": False}), ("sv-vit", vars(PUBLISHED))],
)
def test_nothing_fitted_has_seen_a_test_person(small, patches, model, changes):
    features, people, (split, *_) = small
    protocol, changes = replace(PROTOCOL, batch="vendor"), changes | {"epochs": 1, "depth": 2}
    pipeline, inputs, _ = fit(model, features, people, split, patches, protocol, **changes)

    other_features, other_people, changed = features.copy(), people.copy(), split.test[1:]
    other_people.loc[split.test, "label"] = 1 - people.label[split.test]
    other_people.loc[changed, ["age", "sex", "vendor"]] = 30.0, "F", "Canon"
    other_features[..., changed] *= 3
    other, other_inputs, _ = fit(model, other_features, other_people, split, patches, protocol, **changes)

    assert other.read(other_inputs).logits[0] == pipeline.read(inputs).logits[0]
    # The way of a new patient, alone and without a diagnosis, gives the same score.
    alone, person = features[..., split.test[:1]], people.iloc[split.test[:1]].drop(columns=["label", "diagnosis"])
    logit = other.read(other.inputs(alone, person, other.patch_means(alone, person))).logits
    assert_allclose(logit, pipeline.read(inputs).logits[:1], atol=1e-3)


def test_scores_are_scikit_learns_after_the_age_model_and_training_people_are_cross_fitted(small, patches):
    features, people, (split, *_) = small
    labels, age, vertex = people.label.to_numpy(), people.age.to_numpy(), 500
    fold = gather_folds(features, SET, people, [split], FitRules(age_degree=2), patches)[0]
    method = ModelSpec("sv-vit", SET, PUBLISHED)
    scores = Preparation.of(method, fold, people, patches).inputs(features, people, fold.patch_means, fold.parts)

    controls, maps = split.train[labels[split.train] == 0], features[vertex].T.astype(float)
    maps -= np.vander(age, 3) @ np.polyfit(age[controls], maps[controls], 2)
    maps = (maps - maps[split.train].mean(0)) / maps[split.train].std(0)
    for scored, fitted in ((split.test, split.train), (fold.parts == 2, split.train[fold.parts[split.train] != 2])):
        pls = PLSRegression(1, scale=False).fit(maps[fitted], labels[fitted])
        expected = maps[scored] @ pls.x_weights_[:, 0] * np.sign(pls.y_loadings_[0, 0])
        assert_allclose(scores[scored, vertex, 0], expected, atol=1e-3)


def test_an_independent_reference_alone_sets_the_age_slope(small, patches):
    features, people, (split, *_) = small
    reference = split.train[people.label[split.train] == 0][:10]
    split = replace(split, train=np.setdiff1d(split.train, reference), reference=reference)
    normalizer = gather_folds(features, SET, people, [split], PROTOCOL, patches)[0].normalizer
    slope = np.polyfit(people.age[reference], features[9, 0, reference], 1)[0]
    assert normalizer.coefficients[9, 0, 1] / people.age[reference].std() == pytest.approx(slope, rel=1e-3)


def test_training_is_unweighted_when_the_groups_barely_overlap(template, small, patches):
    for (features, people, (split, *_)), weighted in (
        (small, True),
        (cohort(template, people=60, age_gap=22)[1:], False),
    ):
        fold = gather_folds(features, SET, people, [split], PROTOCOL, patches)[0]
        assert (fold.weighted, bool(np.ptp(fold.weights))) == (weighted, weighted)


def test_the_published_order_finds_a_disease_in_pure_noise_and_ours_does_not(patches, rng, small):
    _, people, splits = small
    noise, areas = rng.standard_normal((len(patches.labels), 3, 60), np.float32), {}
    for published in (False, True):
        how = {"share_weights": False, "pool_weights": False, "epochs": 1}
        fits = [
            fit("sv-vit", noise, people, split, patches, FitRules(age_degree=0, published=published), **how)
            for split in splits
        ]
        areas[published] = np.mean(
            [
                roc_auc_score(people.label[split.test], own.read(inputs).logits)
                for split, (own, inputs, _) in zip(splits, fits, strict=True)
            ]
        )
    assert areas[True] > 0.95
    assert areas[False] < 0.7


@pytest.mark.parametrize("model", ["sv-vit", "sv-vit-regional"])
def test_the_transformer_learns_what_a_linear_model_cannot(template, patches, model):
    thickness = FeatureSet.parse("thickness")
    _, features, people, (split, *_) = cohort(template, thickness, people=500, disease="one-sided", effect=1.5, seed=7)
    fits = (fit(name, features, people, split, patches, feature_set=thickness, epochs=12) for name in (model, "linear"))
    network, linear = (roc_auc_score(people.label[split.test], own.read(inputs).logits) for own, inputs, _ in fits)
    assert network > linear + 0.1


def test_attributions_add_up_to_the_logit(small, patches):
    features, people, (split, *_) = small
    pipeline, inputs, _ = fit("linear", features, people, split, patches)
    reading, control = pipeline.read(inputs), pipeline.classifier.logits(pipeline.classifier.control[None])
    assert_allclose(reading.attributions.sum(1), reading.logits - control.numpy(), atol=1e-4)


@pytest.mark.parametrize("model", ["sv-vit", "sv-vit-regional"])
def test_fused_attention_equals_the_matrix_that_is_shown(patches, model):
    network = ModelSpec(model, SET, Recipe()).classifier((len(patches), 1), patches).network.eval()
    block, tokens, mask = network.encoder.last, torch.randn(2, 9, 48), torch.randn(1, 9)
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
    alone = gather_folds(features, SET, people, splits[2:3], PROTOCOL, patches)[0]
    monkeypatch.setattr("mssmplus_app.stats.streaming.READ_VALUES", 10**6)
    stored = type("Stored", (), {"shape": features.shape, "__getitem__": lambda _, span: features[span]})()
    shared = gather_folds(stored, SET, people, splits, PROTOCOL, patches)[2]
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
