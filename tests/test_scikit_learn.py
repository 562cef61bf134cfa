"""The scikit-learn estimators: their contract, independent answers, and the command's own numbers."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from neuroCombat import neuroCombat
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.cross_decomposition import PLSRegression
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import mssmplus_app as mp
from mssmplus_app.models.estimators import AgeCorrector, Harmonizer, SurfaceClassifier, SurfaceRegressor, VertexPLS

TINY = {"epochs": 1, "width": 6, "depth": 1, "mlp": 6}


@parametrize_with_checks(
    [
        Harmonizer(site=0),
        AgeCorrector(age=0),
        VertexPLS(n_maps=1),
        SurfaceClassifier(),
        SurfaceRegressor(),
        SurfaceClassifier("sv-vit", recipe=TINY),
    ]
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.fixture
def study(rng):
    """Two maps of 20 regions, in which the site, age and the disease all show."""
    people = pd.DataFrame({"site": np.repeat([11, 27, 941], 40), "age": rng.normal(70, 7, 120)})
    people["sex"], diagnosis = rng.choice(["F", "M"], 120), pd.Series(["AD", "CN"] * 60)
    values = rng.normal(size=(120, 40)) + 3 * rng.normal(size=(3, 40)).repeat(40, 0) - 0.2 * people[["age"]].to_numpy()
    values[diagnosis == "AD", :10] -= 1
    return pd.concat([pd.DataFrame(values), people], axis=1), diagnosis


@pytest.mark.parametrize("last", [LogisticRegression(), SurfaceClassifier()], ids=["theirs", "ours"])
@pytest.mark.parametrize("output", ["default", "pandas"])
def test_ages_and_sites_travel_through_a_pipeline_and_are_no_features(study, last, output):
    pipeline = make_pipeline(Harmonizer(n_maps=2), AgeCorrector(), VertexPLS(2), last).set_output(transform=output)

    assert (
        cross_val_score(
            pipeline,
            study[0].sample(frac=1, random_state=0),
            study[1].sample(frac=1, random_state=0),
            scoring="roc_auc",
        ).mean()
        > 0.85
    )
    assert clone(pipeline).fit(*study)[-1].n_features_in_ == 20


def test_harmonised_controls_equal_neurocombats(study):
    X, y = study
    expected = neuroCombat(X.iloc[:, :40].T, X.iloc[:, 40:].assign(y=y), "site", ["y", "sex"], ["age"])["data"].T
    assert_allclose(Harmonizer().fit(X, y).transform(X)[y.to_numpy() == "CN"], expected[y == "CN"], atol=5e-3)


def test_the_age_model_is_the_controls_regression_line(study):
    X, y = study[0].drop(columns=["site", "sex"]), study[1]
    values, age = X.iloc[:, :40].to_numpy(), X[["age"]].to_numpy()
    expected = values - LinearRegression().fit(age[y == "CN"], values[y == "CN"]).predict(age)

    assert_allclose(AgeCorrector().fit_transform(X, y), expected, atol=1e-9)
    assert_allclose(AgeCorrector(age=40).fit_transform(X.to_numpy(), y == "AD"), expected, atol=1e-9)


def test_each_vertexs_score_is_scikit_learns_pls(study):
    values, is_case = study[0].iloc[:, :40].to_numpy(), study[1] == "AD"
    scores = VertexPLS(2).fit(values[:80], study[1][:80]).transform(values[80:])
    for vertex in range(20):
        theirs = PLSRegression(1).fit(values[:80, vertex::20], is_case[:80])
        expected = theirs.transform(values[80:, vertex::20])[:, 0] * np.sign(theirs.y_loadings_[0, 0])
        assert_allclose(scores[:, vertex], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("estimator", "change", "cause"),
    [
        (Harmonizer(), lambda X, y: (X.drop(columns="site"), y), "needs the column 'site'"),
        (AgeCorrector(), lambda X, y: (X, y), "no numbers: sex"),
        (AgeCorrector(), lambda X, y: (X.drop(columns="sex"), y.str.lower()), "control="),
        (Harmonizer(n_maps=3), lambda X, y: (X, y), "cannot be 3 maps"),
        (SurfaceClassifier("sit"), lambda X, y: (X, y), "need a template"),
        (SurfaceClassifier("sv-vit", recipe={"epoch": 1}), lambda X, y: (X, y), "no key epoch"),
    ],
)
def test_wrong_input_is_refused_with_its_cause(study, estimator, change, cause):
    with pytest.raises(ValueError, match=cause):
        estimator.fit(*change(*study))


def test_the_classifier_gives_the_probabilities_of_the_commands_fold(example_study):
    cohort = example_study["cohort"]
    options = {"features": "thickness", "covariates": ["age", "sex"], "models": "linear", "baseline": "none"}
    expected = mp.cross_validate(cohort, **options).predictions.query("fold == '1'").set_index("participant_id")
    people = cohort.scans.set_index("participant_id")
    X = pd.DataFrame(cohort.get_map("thickness"), people.index).join(people[["age", "sex"]])
    model = SurfaceClassifier(template=cohort.template).fit(
        X.drop(expected.index), people.diagnosis.drop(expected.index)
    )

    assert_allclose(model.predict_proba(X.loc[expected.index])[:, 0], expected.probability, atol=1e-3)


def test_the_examples_in_the_manual(example_study):
    page = (Path(__file__).parents[1] / "docs/estimators.md").read_text()
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names := dict(example_study))

    assert names["scores"].mean() > 0.8
    assert names["probabilities"].shape == (20, 2)
