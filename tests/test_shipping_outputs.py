"""The demo's files as other tools see them, and the platforms that run the app."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from nilearn.datasets import load_fsaverage
from nilearn.surface import SurfaceImage, load_surf_data

from mssmplus_app.cli import main
from mssmplus_app.demo.dataset import write_dataset
from mssmplus_app.demo.simulation import Scenario
from mssmplus_app.io.derivatives import UNKNOWN_TO_BIDS
from mssmplus_app.io.formats import read_maps

ROOT = Path(__file__).parents[1]
PATH = f"{Path(sys.executable).parent}:/usr/bin:/bin"  # without FreeSurfer


def tool(name):
    return shutil.which(name, path=PATH) or shutil.which(name) or pytest.skip(f"{name} is not installed")


def mssmplus(*arguments):
    return main([*map(str, arguments), "--nprocs", "1"])


def copy_with_only(person, source, target):
    def others(_, names):
        return [name for name in names if name.startswith("sub-") and not name.startswith(person)]

    return shutil.copytree(source, target, ignore=others)


@pytest.fixture(scope="module")
def bids(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bids")
    write_dataset(folder, Scenario(people=24))
    return folder


@pytest.fixture(scope="module")
def person(bids):
    return min(bids.glob("sub-*")).name


@pytest.fixture(scope="module")
def output(bids, person, tmp_path_factory):
    """Both levels, and one person scored."""
    folder, config = tmp_path_factory.mktemp("output"), tmp_path_factory.mktemp("config") / "quick.toml"
    config.write_text("[networks]\nepochs = 1\n")
    quick = "--features", "mssmplus", "--models", "sv-vit", "--folds", 2, "--permutations", 99, "--config", config
    assert mssmplus(bids, folder, "subject", "--space", "fsaverage5") == 0
    assert mssmplus(bids, folder, "dataset", *quick) == 0
    model = folder / "group/ADvsCN/models/mssmplus_sv-vit"
    assert mssmplus(bids, folder, "participant", "--participant-label", person, "--model", model) == 0
    return folder


@pytest.fixture(scope="module")
def giftis(output, person):
    files = [*(output / person).rglob("*.gii"), *(output / "group").rglob("*.gii")]
    kinds = {"thickness", "sulc", "curv", "morph", "prediction", "dseg", "statmap"}
    assert {path.name.split(".")[0].split("_")[-1] for path in files} >= kinds
    return [path for path in files if not path.name.endswith(".surf.gii")]  # maps.spec has a test of its own


def validator_errors(folder):
    run = subprocess.run([tool("bids-validator-deno"), folder, "--format", "json"], capture_output=True, text=True)
    return [issue for issue in json.loads(run.stdout)["issues"]["issues"] if issue["severity"] == "error"]


def test_the_demo_and_its_output_are_valid_bids(bids, output):
    assert validator_errors(bids) == []
    assert validator_errors(output) == []


def test_bidsignore_names_only_what_the_validator_does_not_know(output, person, tmp_path):
    copy_with_only(person, output, tmp_path / "copy")
    (tmp_path / "copy/.bidsignore").unlink()
    for folder in ("work", "longitudinal"):
        (tmp_path / "copy" / folder).mkdir(exist_ok=True)
        (tmp_path / "copy" / folder / "file").touch()

    errors = validator_errors(tmp_path / "copy")

    unknown = [Path(issue["location"]) for issue in errors if issue["code"] == "NOT_INCLUDED"]
    unknown += [Path(path.parts[1]) for path in unknown]
    assert [pattern for pattern in UNKNOWN_TO_BIDS if not any(path.match(pattern) for path in unknown)] == []


def test_workbench_reads_each_gifti_with_its_structure_and_names(giftis):
    for path in giftis:
        text = subprocess.check_output([tool("wb_command"), "-file-information", path], text=True)
        facts = {key: value.strip() for key, _, value in (line.partition(":") for line in text.splitlines())}
        assert facts["Structure"] == ("CortexLeft" if "hemi-L" in path.name else "CortexRight"), path
        assert facts["Type"] == ("Label" if path.name.endswith(".label.gii") else "Metric"), path
        assert facts["Number of Vertices"] == "10242", path
        assert all(f" {array.meta['Name']} " in text for array in nib.load(path).darrays), path


def test_nilearn_loads_each_gifti_as_we_do(giftis):
    for path in giftis:
        ours = np.column_stack(list(read_maps(path).values()))
        np.testing.assert_array_equal(load_surf_data(path).reshape(10242, -1), ours)
    left, right = sorted(path for path in giftis if path.name.endswith("_thickness.shape.gii"))
    assert SurfaceImage(load_fsaverage()["pial"], {"left": left, "right": right}).shape[0] == 2 * 10242


def features(folder):
    paths = folder.rglob("*.gii")
    return {path.name.partition("hemi-")[2]: path.read_bytes() for path in paths if "prediction" not in path.name}


@pytest.fixture(scope="module")
def expected(output, person):
    return features(output / person)


def annex(folder):
    """Turn each file into a link to a read-only one with another name, as git-annex does."""
    objects = folder / ".git/annex/objects"
    files = [path for path in folder.rglob("*") if path.is_file()]
    objects.mkdir(parents=True)
    for number, path in enumerate(files):
        content = path.rename(objects / f"MD5E-{number}")
        content.chmod(0o444)
        path.symlink_to(os.path.relpath(content, path.parent))


def test_a_datalad_dataset_gives_the_same_features(bids, person, expected, tmp_path, caplog):
    clone = copy_with_only(person, bids, tmp_path / "clone")
    annex(clone)
    (clone / person / f"anat/{person}_T1w.nii.gz").resolve().unlink()  # never fetched, and not needed

    assert mssmplus(clone, tmp_path / "out", "participant", "--space", "fsaverage5") == 0
    assert features(tmp_path / "out") == expected

    (clone / "derivatives/freesurfer" / person / "surf/lh.white").resolve().unlink()
    assert mssmplus(clone, tmp_path / "other", "participant", "--space", "fsaverage5") == 1
    assert "datalad get" in caplog.text


@pytest.fixture
def brainlife(bids, tmp_path):
    """Runs ``main`` in a task folder, and returns its status and messages."""
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    (tmp_path / "home").mkdir()
    (tmp_path / "home/subjects").symlink_to(bids / "derivatives/freesurfer")
    environment = {"PATH": f"{tmp_path}/home:{PATH}", "FREESURFER_HOME": tmp_path / "home"}

    def run(config, **variables):
        (tmp_path / "config.json").write_text(json.dumps({"space": "fsaverage5", **config}, default=str))
        status = subprocess.run([ROOT / "main"], cwd=tmp_path, env=environment | variables).returncode
        return status, json.loads((tmp_path / "product.json").read_text())["brainlife"]

    return run


def test_brainlife_measures_a_freesurfer_input(brainlife, bids, person, expected, tmp_path):
    inputs = [{"id": "freesurfer", "meta": {"subject": "002_S 01", "session": 1}}]
    folder = os.path.relpath(bids / "derivatives/freesurfer" / person, tmp_path)

    status, messages = brainlife({"freesurfer": folder, "_inputs": inputs})

    assert (status, messages[-1]["type"]) == (0, "success")
    assert (tmp_path / "output/sub-002S01/ses-1").is_dir() and features(tmp_path / "output") == expected


def test_brainlife_reconstructs_a_t1w_input(brainlife, bids, person, expected, tmp_path):
    config = {"t1": bids / person / f"anat/{person}_T1w.nii.gz"}
    status, messages = brainlife(config)
    assert status == 1 and {each["type"] for each in messages} == {"error"} and "recon-all" in messages[0]["msg"]

    stand_in = tmp_path / "home/recon-all"
    stand_in.write_text(f"#!{sys.executable}\n{(ROOT / 'tests/participant/stand_in_recon_all.py').read_text()}")
    stand_in.chmod(0o755)
    stand_in.with_name("build-stamp.txt").write_text("freesurfer-linux-ubuntu22_x86_64-7.4.1-20230614-7eb8460")
    variables = {"STAND_IN_SOURCE": bids / "derivatives/freesurfer" / person, "STAND_IN_CALLS": os.devnull}
    status, _ = brainlife(config, FREESURFER_LICENSE="the stand-in asks only for a file", **variables)
    assert status == 0 and features(tmp_path / "output") == expected
