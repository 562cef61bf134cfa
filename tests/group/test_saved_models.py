"""From a cohort to other people."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file
from sklearn.metrics import roc_auc_score

import mssmplus_app as mp
from mssmplus_app.cli import main
from mssmplus_app.demo.dataset import write_dataset
from mssmplus_app.demo.simulation import Scenario
from mssmplus_app.io.derivatives import sidecar, sidecar_of
from mssmplus_app.io.files import write_json
from mssmplus_app.io.formats import read_maps
from mssmplus_app.io.surface_maps import write_cortex_maps
from mssmplus_app.messages import Exit
from mssmplus_app.models.assessment import Explanation
from mssmplus_app.models.card import novelties

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def home(make_lab):
    return make_lab(people=160, effect=2, seed=21)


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
    return make_lab(people=200, effect=2, seed=22)


def test_a_model_holds_no_pickle_path_or_person(model, home, trained):
    text, n = (model / "model.json").read_text(), (trained.table("cohort").role == "analysis").sum()
    assert {path.suffix for path in model.iterdir()} == {".json", ".safetensors"}
    assert "sub-" not in text
    assert str(home.output.parent) not in text
    assert json.loads(text)["FormatVersion"] == 3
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


def test_an_adapted_model_never_replaces_the_one_that_it_came_from(abroad, trained):
    model = trained.folder / "models/mssm_linear"
    before = (model / "model.json").read_bytes()
    adaptation = mp.load_model(model).adapt(mp.load_cohort(abroad.bids, abroad.output, "mssm", nprocs=1))
    with pytest.raises(mp.InputError, match="Choose a new folder"):
        adaptation.save(trained.folder)
    assert (model / "model.json").read_bytes() == before


def test_scoring_needs_no_diagnosis_and_says_what_is_unusual(make_lab, model):
    lab = make_lab(people=4, seed=23)
    lab.write_people(
        pd.DataFrame({"participant_id": ["001", "002", "003", "004"], "age": [70, 25, "n/a", 70], "vendor": "GE"})
    )
    write_json(sidecar_of(lab.file("004")), sidecar(Quality={"Passed": False, "Reasons": ["blank"]}))
    table = lab.results("--model", model).table("classification/predictions")

    assert table.probability.notna().tolist() == [True, True, True, False]
    assert table.conclusion[1] == "unreliable"
    expected = "quality is unchecked", "age 25 is outside", "age is unknown", "failed quality control: blank"
    assert [text in own for text, own in zip(expected, table.warnings, strict=True)] == [True] * 4


def test_a_fold_of_another_model_is_refused(abroad, model, tmp_path, capsys):
    mixed = shutil.copytree(model, tmp_path / "model")
    tensors = load_file(mixed / "fold-1.safetensors")
    save_file(tensors | {"scale": tensors["scale"][:100].copy()}, mixed / "fold-1.safetensors")
    assert abroad.run("--model", mixed) == Exit.BAD_DATA
    assert "comes from another run" in capsys.readouterr().err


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


@pytest.mark.parametrize("key", ["Template.Space", "Card.Population.AgeRange", "Card.Options", "Columns", "Model"])
def test_a_missing_key_is_named(model, key, tmp_path):
    part = saved = json.loads((model / "model.json").read_text())
    *parents, last = key.split(".")
    for name in parents:
        part = part[name]
    del part[last]
    write_json(tmp_path / "model.json", saved)
    with pytest.raises(mp.InputError, match=f"lacks the key {key}"):
        mp.load_model(tmp_path)


def test_python_gives_the_commands_table(abroad, model):
    written = abroad.results("--model", model).table("classification/predictions")
    table = mp.load_model(model).predict(mp.load_cohort(abroad.bids, abroad.output))

    assert list(table) == list(written)
    assert table.warnings.tolist() == written.warnings.tolist()
    for column in ("probability", "probability_low", "probability_high"):
        assert_allclose(table[column], written[column], rtol=1e-5)
    decided = table[table.conclusion.isin(["case", "control"])]
    assert ((decided.conclusion == "case") == (decided.label == 1)).mean() > (
        (table.probability > 0.5) == table.label
    ).mean()
    assert not decided.probability.between(0.34, 0.66).any()


def test_a_regions_z_score_has_unit_spread_in_new_controls(abroad, home):
    """The mean of its supervertices' z-scores would vary less, and models of earlier formats say that theirs does."""
    options = "--analyses classify --features thickness --models linear"
    saved = mp.load_model(home.results(*options.split(), name="plain").folder / "models/thickness_linear")
    question = saved.ask(mp.load_cohort(abroad.bids, abroad.output), where="diagnosis=CN").read()
    model, features = saved.ensemble(question.cohort), question.features()[:]
    scores = model.score(features, question.people)

    def z_scores(model):
        rows = range(len(question.people))
        own = (replace(scores, deviations=scores.deviations[[row]]) for row in rows)
        return np.array([Explanation(model, each, {}).regions.z_thickness for each in own])

    exact, bound = z_scores(model), z_scores(replace(model, region_scale=None))
    assert exact.std(0).mean() == pytest.approx(1, abs=0.1)
    assert (np.abs(bound) <= np.abs(exact) + 1e-4).all() and bound.std() < exact.std()
    region, side = Explanation(model, scores, {}).regions.iloc[0], question.cohort.template.hemispheres[0]
    inside = np.flatnonzero(side.regions[side.cortex] == side.region_names.index(region.region))
    raw, age = features[inside, 0].mean(0), question.people.age.to_numpy(float)
    assert np.corrcoef(exact[:, 0], raw - np.polyval(np.polyfit(age, raw, 1), age))[0, 1] > 0.9


def test_a_scan_with_a_large_fault_gets_no_confident_score(make_lab, model):
    lab = make_lab(people=3, seed=23)
    template = lab.simulation.template
    front = template.to_cortex(
        side.white.coordinates[:, 1] > np.quantile(side.white.coordinates[:, 1], 0.965) for side in template
    )
    for subject, value in (("001", np.nan), ("002", 300)):
        left, right = (read_maps(lab.file(subject, "desc-gwc_morph", hemi)) for hemi in "LR")
        maps = {name: np.where(front, value, template.to_cortex([left[name], right[name]])) for name in left}
        write_cortex_maps(lab.file(subject).parent, template, "desc-gwc_morph.shape", maps, f"sub-{subject}_")
    table = mp.load_model(model).predict(mp.load_cohort(lab.bids, lab.output))

    assert table.warnings.str.contains("invalid or implausible").tolist() == [True, True, False]
    assert (
        table[["conclusion", "probability_low", "probability_high"]][:2].to_numpy().tolist()
        == [["unreliable", 0, 1]] * 2
    )


@pytest.mark.parametrize(
    ("change", "caution"),
    [
        ({}, None),
        ({"field_strength": "1.5"}, "field strength 1.5 T is new: the model was trained on 3 T"),
        ({"field_strength": "unknown"}, "field strength is unknown"),
        ({"software": "FastSurfer 2", "freesurfer_version": "7.3"}, "software FastSurfer 2 is new"),
        ({"site": "b"}, "site b is new or was rare"),
        ({"age": 84.0}, "few training controls were of this age"),
        ({"age": np.nan}, "age is unknown"),
    ],
)
def test_each_novelty_is_one_caution(change, caution):
    usual = {"field_strength": "3", "software": "FreeSurfer 7", "freesurfer_version": "7.4.1", "site": "a"}
    counts = {column: {value: 97 if column == "site" else 100} for column, value in usual.items()}
    ages = {"AgeRange": [55, 90], "AgeMean": 70, "UsualAges": [[60, 80]]}
    found = list(
        novelties({"Groups": ["AD", "CN"], "People": 100, "Counts": counts} | ages, usual | {"age": 70.0} | change)
    )
    assert [caution in each for each in found] == [True] * bool(caution)


@pytest.fixture(scope="module")
def followed(make_lab):
    """People with up to five visits, a third of whom start with MCI."""
    return make_lab(
        ["thickness"], people=90, effect=2, visits=5, mci_share=0.35, case_share=0.3, converters=0.5, seed=24
    )


def train(lab, name, *options):
    quick = "--analyses classify --features thickness --models linear --folds 2"
    return lab.results(*quick.split(), *options, name=name).folder / "models/thickness_linear"


def test_every_visit_is_scored_and_a_person_counts_once(followed, home):
    results = followed.results("--model", train(home, "plain"), name="visits")
    table, scans = results.table("classification/predictions"), followed.simulation.scans

    assert table[["participant_id", "session_id"]].equals(scans[["participant_id", "session_id"]].astype("str"))
    assert_allclose(table.years, followed.simulation.truth.years, atol=0.02)
    assert table.query("evaluated").participant_id.is_unique
    assert results.metrics().n.item() == table.evaluated.sum() == table.dropna(subset="label").participant_id.nunique()


def test_converters_are_tested_only_by_a_model_of_first_visits(followed, tmp_path):
    conversion, cohort = (
        {"converts": ("MCI", "AD"), "within": 3},
        mp.load_cohort(followed.bids, followed.output, "thickness"),
    )
    leaky, sound = (
        mp.load_model(train(followed, name, *own)) for name, own in (("any", ()), ("first", ("--where", "years=0")))
    )
    expected = mp.ask(cohort, **conversion).people

    spoilt, scoring = leaky.score(cohort, **conversion), sound.score(cohort, **conversion)
    assert "--where years=0" in " ".join(spoilt.warnings) and spoilt.metrics.empty
    assert scoring.predictions.query("evaluated").participant_id.tolist() == expected.participant_id.tolist()
    first = scoring.predictions.drop_duplicates("participant_id").set_index("participant_id").probability
    assert scoring.metrics.auroc.item() == pytest.approx(roc_auc_score(expected.label, first[expected.participant_id]))

    # In another folder only the features tell who trained it, here at a visit that is not scored.
    elsewhere = mp.load_cohort(
        followed.bids,
        shutil.copytree(followed.output, tmp_path / "out", ignore=lambda *_: ["group", "work"]),
        "thickness",
    )
    trained = leaky.predict(elsewhere, where="years=0").set_index("participant_id").trained
    assert trained[expected.participant_id[expected.label == 1]].all() and not trained.all()


def test_models_saved_from_python_know_their_trainers_even_in_one_folder(home, tmp_path):
    cohort = mp.load_cohort(home.bids, home.output, "thickness", nprocs=1)
    for family, sex in (("thickness", "F"), ("sulc", "M")):
        mp.cross_validate(cohort, features=family, models="linear", folds=2, where=f"sex={sex}").save(tmp_path)
        trained = mp.load_model(tmp_path / f"models/{family}_linear").predict(cohort).trained
        assert trained.tolist() == (home.simulation.people.sex == sex).tolist()


def test_saving_again_replaces_the_model_together_with_its_scores(home, tmp_path):
    cohort = mp.load_cohort(home.bids, home.output, "thickness", nprocs=1)
    for folds, sex in ((3, "F"), (2, "M")):
        (result := mp.cross_validate(cohort, models="linear", folds=folds, where=f"sex={sex}")).save(tmp_path)
    model = mp.load_model(tmp_path / "models/thickness_linear")
    assert model.card["CrossValidation"]["auroc"] == result.metrics.auroc[0]
    assert len(list(model.folder.glob("fold-*"))) == 2
    assert model.predict(cohort).trained.tolist() == (home.simulation.people.sex == "M").tolist()


def test_a_model_of_a_number_gives_a_value_and_an_interval(home, abroad):
    model = mp.load_model(train(home, "MMSE", "--outcome", "MMSE"))
    table = abroad.results("--model", model.folder, name="MMSE").table("classification/predictions")

    assert_allclose(table.label, abroad.simulation.people.MMSE)
    assert 0.88 < table.label.between(table.prediction_low, table.prediction_high).mean() < 1
    with pytest.raises(mp.InputError, match="cannot be tested on groups"):
        model.predict(mp.load_cohort(abroad.bids, abroad.output), groups=("AD", "CN"))


def test_a_model_of_change_never_scores_single_scans(followed, abroad, home, capsys):
    model = train(followed, "change", "--change")
    table = mp.load_model(model).predict(mp.load_cohort(followed.bids, followed.output, "thickness"))

    assert table.participant_id.is_unique and len(table) > 40
    assert abroad.run("--model", model, "--name", "single") == Exit.EMPTY_SELECTION
    assert followed.run("--model", train(home, "plain"), "--change") == Exit.USAGE
    error = capsys.readouterr().err
    assert "no second visit" in error and "Leave out --change" in error


def test_a_missing_baseline_is_said_and_a_rare_site_is_not_saved(make_lab):
    lab = make_lab(["thickness"], people=40, effect=2, seed=25)
    people = lab.simulation.people
    lab.write_people(people.assign(site=["tiny"] * 4 + ["large"] * 36))
    model = mp.load_model(train(lab, "both", "--baseline", "MMSE").with_name("thickness_linear+baseline"))
    lab.write_people(people.drop(columns="MMSE"))
    scoring = model.score(mp.load_cohort(lab.bids, lab.output, "thickness"))

    assert "tiny" not in (model.folder / "model.json").read_text()
    assert scoring.predictions.warnings.str.contains("MMSE is unknown").all()
    assert "reads MMSE, which no one here has" in " ".join(scoring.warnings)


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
