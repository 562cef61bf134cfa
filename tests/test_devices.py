"""The GPU's path, without a GPU: on a stand-in device, and with torch's answers about cards replaced."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from mssmplus_app.demo.simulation import Scenario, Simulation
from mssmplus_app.features import FeatureSet
from mssmplus_app.io.template import load_template
from mssmplus_app.messages import InputError
from mssmplus_app.models import devices
from mssmplus_app.models.chain import ModelSpec
from mssmplus_app.models.folds import FitRules, cross_validation, gather_folds
from mssmplus_app.models.learning import fit_chain
from mssmplus_app.models.patches import Patches
from mssmplus_app.models.saving import load_ensemble
from mssmplus_app.recipes import NETWORKS, Config
from mssmplus_app.work.workspace import Workspace

CASES = {name: (name, False) for name in NETWORKS} | {"published sv-vit": ("sv-vit", True)}
SAMPLES = sorted(Path(__file__).parent.glob("formats/*/model"))


def gap(first, second):
    """The largest difference between two readings."""
    parts = ({"logits": each.logits} | each.explanations for each in (first, second))
    return max(float(np.abs(a - b).max()) for a, b in zip(*(each.values() for each in parts), strict=True))


def gaps_on_the_stand_in(template):
    """For each network, trained there, and each saved model: how far its reading is from the processor's."""
    from stand_in_device import DEVICE

    simulation, feature_set = Simulation(template, Scenario(people=16)), FeatureSet.parse("thickness+sulc")
    people = simulation.people.assign(label=(simulation.people.diagnosis == "AD").astype(int))
    features, patches, gaps = simulation.features(feature_set), Patches.make(template), {}
    splits = cross_validation(np.arange(16), people.label.to_numpy(), np.arange(0), 4, 0)[:1]
    for case, (name, published) in CASES.items():
        (fold,) = gather_folds(features, feature_set, people, splits, FitRules(published=published), patches)
        recipe = replace(Config.read(None, published=published).recipe(name), epochs=2, min_validation=1)
        fit = fit_chain(ModelSpec(name, feature_set, recipe), fold, features, people, patches, DEVICE)
        assert next(fit.chain.classifier.parameters()).device == DEVICE
        fit.chain.classifier.cpu()
        gaps[case] = gap(fit.tested, fit.chain.read(features[..., splits[0].test], people.iloc[splits[0].test]))
    for folder in SAMPLES:
        models = [load_ensemble(folder, template, device) for device in (DEVICE, "cpu")]
        values = np.random.default_rng(0).normal(
            1, 0.1, (template.n_cortex, len(models[0].method.feature_set.maps), 16)
        )
        gaps[folder.parent.name] = gap(*(each.score(values.astype("f4"), people).reading for each in models))
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=DEVICE) + torch.ones(2)
    with pytest.raises((RuntimeError, TypeError)):
        torch.ones(2, device=DEVICE).numpy()
    return gaps | {"trial": devices.trial_fault(DEVICE)}


@pytest.fixture(scope="module")
def gaps(template):
    return json.loads(subprocess.check_output([sys.executable, __file__, template.folder]))


@pytest.mark.parametrize("case", [*CASES, *(folder.parent.name for folder in SAMPLES)])
def test_a_network_or_a_saved_model_reads_the_same_on_another_device(gaps, case):
    assert gaps[case] < 1e-4


def test_a_sound_device_passes_the_trial(gaps):
    assert gaps["trial"] is None


@pytest.fixture
def one_card(monkeypatch):
    """torch counts a card, and starting CUDA fails."""

    def fail():
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_lazy_init", fail)
    devices._first_sound_card.cache_clear()
    yield
    devices._first_sound_card.cache_clear()


def test_auto_leaves_a_card_that_fails_or_disagrees(one_card, monkeypatch, caplog):
    assert devices.choose_device("auto").type == "cpu"
    assert "failed a trial step" in caplog.text
    monkeypatch.setattr(devices, "_trial_step", lambda device: torch.full((2,), float(device.type == "cpu")))
    assert "differ" in devices.trial_fault(torch.device("cuda"))


def test_planning_does_not_start_cuda_and_leaves_a_clusters_cards_to_its_jobs(one_card, tmp_path):
    class Cluster(Workspace):
        is_local = False

    assert [devices.expects_gpu(asked) for asked in ("auto", "cpu", "cuda:3")] == [True, False, True]
    devices.require_device(Workspace(tmp_path, device="cuda"))
    devices.require_device(Cluster(tmp_path, device="cuda:3"))
    with pytest.raises(InputError, match="finds 1 GPU"):
        devices.require_device(Workspace(tmp_path, device="cuda:3"))


def test_a_full_card_has_a_message_of_its_own(one_card):
    with pytest.raises(InputError, match="GPU cuda:0 ran out of memory"), devices.on_device("cuda"):
        raise torch.OutOfMemoryError


if __name__ == "__main__":
    print(json.dumps(gaps_on_the_stand_in(load_template("fsaverage5", Path(sys.argv[1])))))
