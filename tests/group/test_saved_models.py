"""From a cohort to other people."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

from mssmplus_app.cli import main
from mssmplus_app.demo.dataset import write_dataset
from mssmplus_app.demo.simulation import Scenario
from mssmplus_app.io.derivatives import sidecar, sidecar_of
from mssmplus_app.io.files import write_json
from mssmplus_app.messages import Exit

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def home(make_lab):
    return make_lab(people=160, effect=1.3, seed=21)


@pytest.fixture(scope="module")
def trained(home):
    options = "--analyses classify --features mssm --harmonize vendor --holdout vendor=Philips"
    return home.results(*options.split())


@pytest.fixture(scope="module")
def model(trained, tmp_path_factory):
    """Moved away from the run that made it."""
    return shutil.copytree(trained.folder / "models/mssm_sv-vit", tmp_path_factory.mktemp("elsewhere") / "model")


@pytest.fixture(scope="module")
def abroad(make_lab):
    return make_lab(people=200, effect=1.3, seed=22)


def test_a_model_holds_no_pickle_path_or_person(model, home, trained):
    text, n = (model / "model.json").read_text(), (trained.table("cohort").role == "analysis").sum()
    assert {path.suffix for path in model.iterdir()} == {".json", ".safetensors"}
    assert "sub-" not in text
    assert str(home.output.parent) not in text
    assert json.loads(text)["FormatVersion"] == 2
    assert not any(n in each.shape for path in model.glob("*.safetensors") for each in load_file(path).values())
    assert all(path.stat().st_mode & 0o044 for path in model.iterdir())


def test_the_holdout_is_scored_by_the_saved_model_and_trains_nothing(home, trained, model):
    held = trained.table("holdout/predictions").query("model == 'sv-vit'").set_index("participant_id").probability
    scored = home.results("--model", model, name="all").table("classification/predictions").set_index("participant_id")

    assert set(held.index) == set(home.simulation.people.query("vendor == 'Philips'").participant_id)
    assert not set(held.index) & set(trained.table("classification/predictions").participant_id)
    assert_allclose(scored.probability[held.index], held, atol=1e-5)


def test_people_who_trained_a_model_are_not_evaluated_with_it(home, trained):
    inside, held = trained.folder / "models/mssm_linear", (trained.table("cohort").role == "holdout").sum()
    assert home.results("--model", inside, name="again").metrics().n.item() == held
    excluded = home.results("--model", inside, "--exclude", trained.folder / "cohort.tsv", name="others")
    assert len(excluded.table("classification/predictions")) == held
    assert home.run("--model", inside) == Exit.USAGE  # the results would replace the model's own folder


def test_a_moved_model_still_leaves_them_out(home, trained, model):
    held = (trained.table("cohort").role == "holdout").sum()
    assert home.results("--model", model, name="moved").metrics().n.item() == held


def test_a_model_is_evaluated_on_its_own_groups(home, abroad):
    options = "--analyses classify --features thickness --models linear --groups CN AD"
    reverse = home.results(*options.split(), name="reverse").folder / "models/thickness_linear"
    assert abroad.results("--model", reverse, name="reverse").metrics().auroc.item() > 0.8
    assert abroad.results("--model", reverse, "--groups", "AD", "CN", name="asked").metrics().auroc.item() < 0.2


def test_another_cohort_scores_as_the_first_and_one_person_as_in_a_batch(abroad, model, trained):
    results = abroad.results("--model", model)
    batch = results.table("classification/predictions").set_index("participant_id")
    alone = abroad.results("--model", model, "--participant-label", "007", name="one").table(
        "classification/predictions"
    )

    assert results.metrics().auroc.item() == pytest.approx(trained.metrics().auroc["mssm", "sv-vit"], abs=0.05)
    assert alone.probability.item() == pytest.approx(batch.probability["sub-007"], abs=1e-5)
    is_new = abroad.simulation.people.vendor.to_numpy() == "Philips"
    assert (batch.warnings.str.contains("vendor Philips is new").to_numpy() == is_new).all()


def test_adapting_makes_a_new_sites_controls_score_like_the_others(abroad, model, tmp_path):
    people = abroad.simulation.people.set_index("participant_id")
    local = people.query("vendor == 'Philips' and diagnosis == 'CN'").index[:15]
    adaptation = abroad.results("--model", model, "--adapt", "--participant-label", *local, name="adapt")
    options = "--model", adaptation.folder / "models/mssm_sv-vit", "--exclude", adaptation.folder / "cohort.tsv"
    scored = (
        abroad.results(*options, name="adapted").table("classification/predictions").join(people, on="participant_id")
    )
    logits = np.log(scored.probability / (1 - scored.probability))[scored.label == 0]

    assert len(scored) == 185
    copy = shutil.copytree(options[1], tmp_path / "copy")
    assert abroad.results("--model", copy, name="copied").metrics().n.item() == 185, "without --exclude too"
    assert not scored.warnings.str.contains("Philips|harmonised").any()
    assert abs(logits[scored.vendor == "Philips"].mean() - logits[scored.vendor != "Philips"].mean()) < logits.std()


def test_scoring_needs_no_diagnosis_and_says_what_is_unusual(make_lab, model):
    lab = make_lab(people=4, seed=23)
    lab.write_people(
        pd.DataFrame({"participant_id": ["001", "002", "003", "004"], "age": [70, 25, "n/a", 70], "vendor": "GE"})
    )
    write_json(sidecar_of(lab.file("004")), sidecar(Quality={"Passed": False, "Reasons": ["blank"]}))
    table = lab.results("--model", model).table("classification/predictions")

    assert table.probability.notna().tolist() == [True, True, True, False]
    expected = "quality is unchecked", "age 25 is outside", "age is unknown", "failed quality control: blank"
    assert [text in own for text, own in zip(expected, table.warnings, strict=True)] == [True] * 4


def test_a_fold_of_another_model_is_refused(abroad, model, tmp_path, capsys):
    mixed = shutil.copytree(model, tmp_path / "model")
    tensors = load_file(mixed / "fold-1.safetensors")
    save_file(tensors | {"scale": tensors["scale"][:100].copy()}, mixed / "fold-1.safetensors")
    assert abroad.run("--model", mixed) == Exit.BAD_DATA
    assert "a fold is of other features" in capsys.readouterr().err


def test_a_mismatch_or_a_damaged_model_is_refused(abroad, model, tmp_path, capsys):
    assert abroad.run("--model", model, "--space", "fsaverage") == Exit.USAGE
    assert abroad.run("--model", model.parent) == Exit.MISSING_INPUT
    copy = shutil.copytree(model, tmp_path / "model")
    (copy / "fold-2.safetensors").write_bytes(b"cut")
    assert abroad.run("--model", copy) == Exit.BAD_DATA
    write_json(copy / "model.json", {"FormatVersion": 99})
    assert abroad.run("--model", copy) == Exit.BAD_DATA
    error = capsys.readouterr().err
    assert all(text in error for text in ("works on fsaverage5", f"Choose one of {model}", "damaged", "later MSSM+"))


def test_a_patient_is_scored_from_a_reconstruction(tmp_path, model, capsys):
    write_dataset(tmp_path / "bids", Scenario(people=2, case_share=0.5))
    command = [str(tmp_path / "bids"), str(tmp_path / "out")]
    assert main([*command, "participant", "--model", str(model), "--nprocs", "1"]) == 0
    assert main([*command, "group", "--model", str(model), "--nprocs", "1"]) == 0
    own = pd.read_csv(tmp_path / "out/sub-001/anat/sub-001_prediction.tsv", sep="\t")
    batch = pd.read_csv(tmp_path / "out/group/ADvsCN/classification/predictions.tsv", sep="\t")

    assert own.probability.item() == pytest.approx(batch.probability[0], abs=1e-5)
    assert "research use only" in (tmp_path / "out/sub-001.html").read_text().lower()
    # A model that knows how its features were sampled refuses others.
    saved = json.loads((model / "model.json").read_text())
    saved["Card"]["FeatureSettings"]["gwc"] = {"Sampling": "nearest"}
    write_json((copy := shutil.copytree(model, tmp_path / "model")) / "model.json", saved)
    assert main([*command, "participant", "--model", str(copy)]) == Exit.USAGE
    assert main([*command, "group", "--model", str(copy)]) == Exit.BAD_DATA
    assert capsys.readouterr().err.count("nearest") == 2
