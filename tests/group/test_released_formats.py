"""Feature files and a model of each released format version, made from simulated people. They must never change."""

import json
import resource
import shutil
from pathlib import Path

import pandas as pd
import pytest

from mssmplus_app.demo.simulation import Scenario, Simulation
from mssmplus_app.io.derivatives import FORMAT_VERSION
from mssmplus_app.messages import InputError
from mssmplus_app.models.card import MODEL_FORMAT_VERSION
from mssmplus_app.models.saving import load_ensemble, save_model

SAMPLES = Path(__file__).parents[1] / "formats"
# By the versions of the features and of the model, as the release that wrote the later sample gave them.
PROBABILITIES = {(1, 1): 0.458457, (1, 2): 0.268182, (1, 3): 0.003471}


def test_the_present_formats_have_a_sample():
    assert (FORMAT_VERSION, MODEL_FORMAT_VERSION) in PROBABILITIES


@pytest.mark.parametrize(("versions", "probability"), PROBABILITIES.items())
def test_a_released_model_scores_released_features_as_it_did(make_lab, versions, probability):
    lab = make_lab(people=0)
    lab.write_people(pd.DataFrame({"participant_id": ["sub-001"], "age": 75, "site": "site02", "memory": -1}))
    shutil.copytree(SAMPLES / f"{versions[0]}/features", lab.output)
    results = lab.results("--model", SAMPLES / f"{versions[1]}/model")

    assert results.table("classification/predictions").probability.item() == pytest.approx(probability, abs=1e-5)
    assert results.table("cohort")[["quality", "vendor"]].to_numpy().tolist() == [["passed", "GE"]]


def test_a_model_of_format_1_is_saved_again_as_it_was_trained(template, tmp_path):
    save_model(load_ensemble(SAMPLES / "1/model", template), tmp_path / "model")
    again = load_ensemble(tmp_path / "model", template)
    assert (again.method.recipe.tokens_per_step, again.card["TrainedOn"]) == (0, [])


@pytest.fixture
def saved(template, tmp_path):
    """A model in the present format."""
    save_model(load_ensemble(SAMPLES / "2/model", template), tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("name", ["fold-2.safetensors", "shared.safetensors"])
def test_a_file_that_is_half_zeroed_is_refused(saved, template, name):
    content = (saved / name).read_bytes()
    (saved / name).write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with pytest.raises(InputError, match=f"{name} is not the file that was saved"):
        load_ensemble(saved, template)


def test_no_key_that_sets_a_score_can_be_lost_without_a_message(saved, template):
    whole = (saved / "model.json").read_text()
    keys = [(name,) for name in ("Checksums", "Calibration", "Regions", "UsualDistances")]
    keys += [
        (part, key) for part in ("Recipe", "Protocol", "Calibration", "Checksums") for key in json.loads(whole)[part]
    ]
    for *parts, key in [*keys, ("Folds", 1), ("Folds", 0, "HeldEqual"), ("Folds", 0, "Age", "numbers")]:
        own = description = json.loads(whole)
        for part in parts:
            own = own[part]
        del own[key]
        (saved / "model.json").write_text(json.dumps(description))
        with pytest.raises(InputError, match="again"):
            load_ensemble(saved, template)


def test_a_disk_that_fills_is_an_os_error_and_leaves_no_model(template, tmp_path):
    model, limits = load_ensemble(SAMPLES / "2/model", template), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, limits[1]))
    try:
        with pytest.raises(OSError, match=r"fold-1\.safetensors"):
            save_model(model, tmp_path / "model")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not (tmp_path / "model/model.json").exists()


@pytest.mark.parametrize("version", sorted({model for _, model in PROBABILITIES}))
def test_a_local_fault_hardly_moves_a_released_models_score(template, version):
    model = load_ensemble(SAMPLES / f"{version}/model", template)
    features = Simulation(template, Scenario(people=1)).features(model.method.feature_set).repeat(2, axis=2)
    front = template.to_cortex(
        side.white.coordinates[:, 1] > side.white.coordinates[:, 1].max() - 12 for side in template
    )
    features[front, :, 1] = 2027
    sound, faulty = model.score(features, pd.DataFrame({"age": [75, 75], "vendor": "GE"})).probabilities
    assert abs(faulty - sound) < 0.1
