"""Subgroups, leaving values out, the sweep, the ablation and the vendors, through the library."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import mssmplus_app as mp
from mssmplus_app.models.fitting import Experiment

LINEAR = {"features": "thickness", "models": "linear", "baseline": "none"}


@pytest.fixture(scope="module")
def cohort(make_lab):
    lab = make_lab(["thickness", "sulc"], people=80, effect=3, sites=2, seed=5)
    clinic = np.repeat(["north", "south", "tiny", None], [38, 36, 4, 2])
    lab.write_people(lab.simulation.people.assign(clinic=clinic, country="Peru"))
    return mp.load_cohort(lab.bids, lab.output, features="thickness", nprocs=1)


def test_each_value_is_tested_on_models_that_saw_none_of_it(cohort, tmp_path, monkeypatch):
    ran, run = [], Experiment.run
    monkeypatch.setattr(Experiment, "run", lambda self, *arguments: (ran.append(self), run(self, *arguments)))
    result = mp.cross_validate(cohort, leave_out="clinic", subgroups="clinic", prevalence=0.1, **LINEAR)
    result.save(tmp_path)
    table, predictions = (
        pd.read_csv(tmp_path / f"leave_out/{name}.tsv", sep="\t") for name in ("metrics", "predictions")
    )
    table = table.set_index("value")

    for split in ran[-1].splits:
        clinic = ran[-1].people.clinic
        assert set(clinic[split.test]) == {split.name} and split.name not in set(
            clinic[[*split.train, *split.reference]]
        )
        own = predictions[predictions.fold == split.name]
        assert table.auroc[split.name] == pytest.approx(roc_auc_score(own.label, own.probability))
    assert table.n.to_dict() == {"north": 38, "south": 36, "tiny": 4, "unknown": 2}
    assert table.note.dropna().index.tolist() == table.index[table.auroc.isna()].tolist() == ["tiny", "unknown"]
    assert sum("tiny, unknown" in warning for warning in result.warnings) == 2
    assert not mp.load_model(tmp_path / "models/thickness_linear").predict(cohort).evaluated.any(), "they trained it"
    assert result.metrics.ppv_low[0] < result.metrics.ppv[0] <= result.metrics.ppv_high[0]


@pytest.mark.parametrize(
    ("call", "options", "cause"),
    [
        ("cross_validate", {"leave_out": "country"}, "too few people would remain"),
        ("cross_validate", {"outcome": "MMSE", "prevalence": 0.1}, "MMSE is a number"),
        ("compare_vendors", {"outcome": "MMSE"}, "--leave-out vendor"),
    ],
)
def test_what_cannot_be_done_stops_before_anything_is_read(cohort, call, options, cause, monkeypatch):
    monkeypatch.delattr(mp.Question, "read")
    with pytest.raises(mp.InputError, match=cause):
        getattr(mp, call)(cohort, **options)


@pytest.mark.parametrize(("question", "score"), [({}, "auroc"), ({"outcome": "MMSE"}, "r")], ids=["groups", "number"])
def test_the_sweep_compares_each_row_with_thickness_and_with_the_best(cohort, question, score):
    table = mp.sweep(cohort, **question).tables["metrics"].set_index("features")

    assert table["rank"].tolist() == [1, 2, 3] and table[score].is_monotonic_decreasing
    assert table[f"delta_{score}"].tolist() == pytest.approx((table[score] - table[score]["thickness"]).tolist())
    assert table.gap_to_best.tolist() == pytest.approx((table[score] - table[score].max()).tolist())


def test_the_ablation_flags_a_failed_fit_and_the_differences_that_rest_on_it(cohort, monkeypatch):
    predictions = Experiment.predictions

    def with_a_broken_network(self, methods):
        linear = predictions(self, [each for each in methods if each.model == "linear"])
        broken = linear.probability.mask(linear.features == "thickness", 0.5)
        return pd.concat([linear.assign(model="sv-vit", probability=broken), linear])

    run = Experiment.run
    monkeypatch.setattr("mssmplus_app.models.experiments.failed_fits", lambda *_: set())
    monkeypatch.setattr(Experiment, "predictions", with_a_broken_network)
    monkeypatch.setattr(
        Experiment,
        "run",
        lambda self, methods, title: run(self, [each for each in methods if not each.is_network], title),
    )
    table = mp.ablate(cohort, features="thickness+sulc").tables["metrics"].set_index("change")

    assert set(table.model) == {"sv-vit"}
    assert table.warning.dropna().index.tolist() == ["with thickness", "with sulc", "without sulc"]
    assert "The fit on thickness probably failed" in table.warning["with sulc"]


def test_the_vendors_tables_say_whom_they_are_about(cohort):
    tables = mp.compare_vendors(cohort, permutations=99, **LINEAR).tables
    people = cohort.scans

    assert all(table.people.nunique() == 1 for table in tables.values())
    assert (
        set(tables["metrics"].n)
        == set(tables["shares"].n)
        == {pd.crosstab(people.vendor, people.diagnosis).min().sum()}
    )
    assert tables["left_out_metrics"].set_index("vendor").n.to_dict() == people.vendor.value_counts().to_dict()
    assert set(tables["predictability"].n) == {(people.diagnosis == "CN").sum()}


def test_a_number_is_predicted_beside_a_baseline_and_in_a_holdout(cohort, tmp_path):
    (tmp_path / "quick.toml").write_text("[networks]\nepochs = 2\n")
    options = {"outcome": "MMSE", "baseline": "APOE4", "holdout": "clinic=south", "config": tmp_path / "quick.toml"}
    mp.cross_validate(cohort, **options).save(tmp_path)
    metrics, differences, fits, held_out, regions = (
        pd.read_csv(tmp_path / f"{name}.tsv", sep="\t")
        for name in (
            "classification/metrics",
            "classification/differences",
            "classification/fits",
            "holdout/predictions",
            "explanations/regions",
        )
    )
    r, added = metrics.set_index("model").r, differences.set_index(["model", "baseline_model"]).delta_r

    assert set(r.index) == {"sv-vit", "linear", "covariates", "baseline", "sv-vit+baseline", "linear+baseline"}
    assert added["linear+baseline", "baseline"] == pytest.approx(r["linear+baseline"] - r["baseline"], abs=1e-5)
    assert fits[["model", "epochs"]].to_numpy().tolist() == [["sv-vit", 2]] * 4
    assert held_out.label.between(held_out.prediction_low, held_out.prediction_high).mean() > 0.8
    assert regions.groupby("model").attribution.sum().min() > 0


def test_brain_age_is_scored_within_age_bands(cohort):
    table = mp.cross_validate(cohort, outcome="age", **LINEAR).subgroups.set_index(["variable", "value"]).loc["age"]
    assert table.n.sum() == 80
    assert 65 <= table.mean_label["65 to 74"] < 75 <= table.mean_label["75 and over"]
