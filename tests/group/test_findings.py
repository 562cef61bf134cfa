"""Does the group level find what is there, and only that?"""

import importlib
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import RidgeCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mssmplus_app as mp
from mssmplus_app.io.formats import read_vertex_values


@pytest.fixture(scope="module")
def planted(make_lab):
    return make_lab(people=160, effect=2, seed=11).results("--permutations", 999, epochs=8)


def test_the_contracts_files_and_columns_are_there(planted):
    assert list(planted.table("cohort"))[:8] == "participant_id session_id diagnosis age sex vendor role reason".split()  # noqa: SIM905
    columns = {
        "maps/clusters": "features hemi p_corrected area_mm2 n_vertices peak_vertex peak_region",
        "classification/predictions": "features model participant_id session_id fold label probability",
        "classification/metrics": "features model auroc auroc_low auroc_high auroc_sd auroc_balanced auprc auprc_sd",
    }
    for name, expected in columns.items():
        assert " ".join(planted.table(name)).startswith(expected)
    assert len(planted.metrics()) == 6
    assert (planted.folder / "report.html").stat().st_size > 10_000
    labels = read_vertex_values(planted.folder / "hemi-L_space-fsaverage5_seg-supervertex_dseg.label.gii")
    assert np.unique(labels).tolist() == list(range(81))


def test_the_network_is_level_with_the_linear_model(planted):
    scores = planted.metrics().auroc["mssmplus"]
    assert scores["linear"] > 0.9
    assert scores["sv-vit"] > scores["linear"] - 0.03


def test_metrics_are_means_over_the_folds_of_the_predictions(planted):
    for key, rows in planted.table("classification/predictions").groupby(["features", "model"]):
        assert rows.participant_id.is_unique and len(rows) == 160
        by_fold = [roc_auc_score(own.label, own.probability) for _, own in rows.groupby("fold")]
        assert planted.metrics().auroc[key] == pytest.approx(np.mean(by_fold), abs=1e-3)


@pytest.mark.parametrize("features", ["mssmplus", "thickness"])
def test_maps_find_the_planted_regions_and_little_else(planted, features):
    found, truth = planted.map(features, "logpcorr") > 0, planted.simulation.planted
    clusters = planted.table("maps/clusters").query("features == @features")

    assert found[truth > 0.5].mean() > 0.9
    assert found[truth == 0].mean() < 0.02
    assert clusters.n_vertices.sum() == found.sum()
    on_mesh = planted.simulation.template.to_meshes(truth)
    assert all(on_mesh[row.hemi][row.peak_vertex] > 0.5 for row in clusters.itertuples())


def test_an_age_gap_alone_is_no_disease(make_lab, no_report):
    results = make_lab(people=240, effect=0, age_gap=7, seed=12).results("--features", "mssmplus", epochs=8)
    metrics = results.metrics()

    assert metrics.auroc["mssmplus", "covariates"] > 0.68
    assert metrics.auroc_balanced.between(0.4, 0.6).all()
    assert results.table("maps/clusters").empty


def test_the_published_protocol_is_marked_and_saves_no_model(make_lab):
    lab = make_lab(people=48, effect=0, age_gap=0, seed=13)
    results = lab.results("--protocol", "published", "--features", "mssmplus", "--models", "sv-vit", epochs=1)

    assert (results.map("mssmplus", "logp") > -np.log10(0.05)).mean() > 0.1, "twice the stated rate, in pure noise"
    for table in ("maps/clusters", "classification/metrics"):
        assert results.table(table).optimistic.str.startswith("Optimistic").all()
    assert "ptimistic" in (results.folder / "report.html").read_text()
    assert not (results.folder / "models").exists()
    assert json.loads((results.folder / "analysis.json").read_text())["supervertices"]["method"] == "bfs"


def test_sweep_and_ablation_share_the_folds_of_classification(make_lab, no_report):
    lab = make_lab(people=48, effect=2)
    results = lab.results("--analyses", "classify", "sweep", "ablation", "--models", "linear")
    sweep, ablation = results.metrics("sweep"), results.table("ablation/metrics").set_index("change")
    full = results.metrics().auroc["mssmplus", "linear"]

    assert sweep["rank"].tolist() == list(range(1, 16))
    assert sweep.auroc.is_monotonic_decreasing
    assert sweep.auroc["mssmplus", "linear"] == full == ablation.auroc["with curv"]
    assert ablation.auroc["without curv"] == sweep.auroc["gwc+thickness+sulc", "linear"]
    for change in ("without gwc", "without supervertices"):
        assert ablation.delta_auroc[change] == pytest.approx(ablation.auroc[change] - full, abs=1e-6)


def test_vendors_are_matched_and_harmonisation_hides_them(make_lab, no_report):
    lab = make_lab(["gwc"], people=200, seed=14)
    results = lab.results("--analyses", "vendors", "--features", "gwc", "--models", "linear")
    sizes = results.table("vendors/predictions").groupby(["vendor", "label"]).size().unstack()
    hidden = results.table("vendors/predictability").groupby("harmonized").auroc.mean()

    assert (
        sizes == pd.crosstab(lab.simulation.people.vendor, lab.simulation.people.diagnosis).min().to_numpy()[::-1]
    ).all(axis=None)
    assert hidden["no"] > 0.95
    assert 0.35 < hidden["yes"] < 0.65
    assert results.table("vendors/welch").p[0] < 1e-3
    left_out = results.table("vendors/left_out_predictions").merge(lab.simulation.people)
    assert (left_out.fold == left_out.vendor).all()


@pytest.fixture
def real_cohorts(real_data, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("real_cohorts")


def cross_validated(painted, folder, **options):
    painted.write(folder / "bids", folder / "output", "thickness")
    cohort = mp.load_cohort(folder / "bids", folder / "output", features="thickness", nprocs=1)
    return mp.cross_validate(cohort, **options).metrics.set_index("model")


def test_real_patients_are_found_with_honest_probabilities_and_add_to_the_hippocampus(real_cohorts, tmp_path):
    metrics = cross_validated(real_cohorts.oasis1(), tmp_path, models="sv-vit", baseline="hippocampus")

    assert metrics.auroc["sv-vit"] >= 0.7
    assert 0.7 <= metrics.calibration_slope["sv-vit"] <= 1.4
    assert metrics.auroc["sv-vit+baseline"] >= metrics.auroc["baseline"]


def test_real_brain_age_is_as_close_as_scikit_learns(real_cohorts, tmp_path):
    ixi = real_cohorts.ixi()
    peer = make_pipeline(StandardScaler(), RidgeCV(np.logspace(0, 5, 16)))
    theirs = cross_val_predict(peer, ixi.tables["thickness"], ixi.people.age, cv=KFold(4, shuffle=True, random_state=0))
    ours = cross_validated(ixi, tmp_path, models="linear", outcome="age").mae["linear"]
    assert ours < np.abs(theirs - ixi.people.age).mean() + 0.3
