"""Feature files and a model of each released format version, made from simulated people. They must never change."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from mssmplus_app.io.derivatives import FORMAT_VERSION
from mssmplus_app.models.card import MODEL_FORMAT_VERSION
from mssmplus_app.models.saving import load_model, save_model

SAMPLES = Path(__file__).parents[1] / "formats"
# By the versions of the features and of the model, as the release that wrote the later sample gave them.
PROBABILITIES = {(1, 1): 0.458457, (1, 2): 0.268182}


def test_the_present_formats_have_a_sample():
    assert (FORMAT_VERSION, MODEL_FORMAT_VERSION) in PROBABILITIES


@pytest.mark.parametrize(("versions", "probability"), PROBABILITIES.items())
def test_a_released_model_scores_released_features_as_it_did(make_lab, versions, probability):
    lab = make_lab(people=0)
    lab.write_people(pd.DataFrame({"participant_id": ["sub-001"], "age": 75}))
    shutil.copytree(SAMPLES / f"{versions[0]}/features", lab.output)
    results = lab.results("--model", SAMPLES / f"{versions[1]}/model")

    assert results.table("classification/predictions").probability.item() == pytest.approx(probability, abs=1e-5)
    assert results.table("cohort")[["quality", "vendor"]].to_numpy().tolist() == [["passed", "GE"]]


def test_a_model_of_format_1_is_saved_again_as_it_was_trained(template, tmp_path):
    save_model(load_model(SAMPLES / "1/model", template), tmp_path / "model")
    again = load_model(tmp_path / "model", template)
    assert (again.method.recipe.tokens_per_step, again.card["TrainedOn"]) == (0, [])
