"""No result outlives its inputs, nothing is redone without need, and no file of the user's is lost."""

import json
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import mssmplus_app as mp
from mssmplus_app.cli import main
from mssmplus_app.messages import InputError
from mssmplus_app.surface import gyrification


def times(study):
    files = (*study.output.glob("sub-*.html"), *study.output.glob("sub-*/anat/*"))
    return {path.relative_to(study.output): path.stat().st_mtime_ns for path in files}


def zero(path, start=5000):
    """Damage that leaves the size and the modification time as they were."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(4096))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def blur(study):
    path = study.subjects / "sub-01/mri/orig.mgz"
    image = nib.load(path)
    nib.MGHImage(np.full(image.shape, 100, np.uint8), image.affine).to_filename(path)


@pytest.mark.parametrize(
    ("change", "status"),
    [
        (blur, 0),
        (lambda study: study.add("sub-01", 1, folder=False), 0),
        (lambda study: os.truncate(study.subjects / "sub-01/surf/lh.white", 5000), 1),
        (lambda study: (study.subjects / "sub-01/surf/lh.white").unlink(), 1),
    ],
    ids=["fails quality control", "another image", "damaged", "gone"],
)
def test_a_score_ends_with_its_inputs(study, example_study, change, status):
    study.add("sub-01")
    page, anat = study.output / "sub-01.html", study.output / "sub-01/anat"
    assert study.run("--model", example_study["model_dir"]) == 0
    scored = times(study)
    assert study.run() == 0 and times(study) == scored and "probability" in page.read_text().lower()
    (anat / "notes.txt").write_text("the user's")

    change(study)

    assert study.run() == status
    assert not list(anat.glob("*prediction*")) and (anat / "notes.txt").exists()
    if status:
        assert not study.measured() and not page.exists() and "sub-01" not in (study.output / "index.js").read_text()
    else:
        assert "probability" not in page.read_text().lower()


def test_results_stay_while_their_inputs_are_only_out_of_reach(study, capsys):
    folder = study.add("sub-01")
    assert study.run() == 0
    before = times(study)
    os.truncate(study.bids / "sub-01/anat/sub-01_T1w.nii.gz", 0)
    assert study.run() == 0
    folder.rename(folder.with_name("elsewhere"))
    assert study.run() == 1 and "Earlier results remain for sub-01" in capsys.readouterr().err
    assert times(study) == before

    shutil.rmtree(folder.with_name("elsewhere").rename(folder) / "label")
    assert study.run() == 1 and not study.measured()
    assert (study.output / "work/outdated/sub-01.zip").stat().st_size > 10**6


def test_gyrification_is_kept_by_a_plain_run_and_follows_the_surface(study, monkeypatch):
    monkeypatch.setattr(gyrification, "local_gyrification", lambda pial: 2 + np.abs(pial.coordinates[:, 0]) / 100)
    study.add("sub-01")
    assert study.run("--compute-lgi") == 0
    before, lgi = times(study), study.feature("sub-01", "desc-lgi_morph.shape.gii")
    first = lgi.read_bytes()
    assert study.run() == 0 and times(study) == before
    study.add_reconstruction(study.subjects / "sub-01", 1)
    assert study.run() == 0 and lgi.read_bytes() != first
    (study.subjects / "sub-01/surf/lh.pial").unlink()
    assert study.run() == 0
    assert study.sidecar("sub-01", "desc-lgi_morph")["Settings"] == {"Method": "FreeSurfer"}  # from pial_lgi


def test_edits_to_the_description_are_kept(study):
    study.add("sub-01")
    assert study.run() == 0
    description, ignore = study.output / "dataset_description.json", study.output / ".bidsignore"
    edited = json.loads(description.read_text()) | {"Name": "Our study", "Authors": ["A lab"]}
    description.write_text(json.dumps(edited | {"GeneratedBy": [{"Name": "MSSM+", "Version": "0.1.0"}]}))
    ignore.write_text(lines := ignore.read_text() + "notes\n")
    assert study.run() == 0
    assert json.loads(description.read_text()) == edited and ignore.read_text() == lines
    description.write_text(mistyped := description.read_text().replace('"A lab"', '"A lab",'))
    assert study.run() == 0 and description.read_text() == mistyped


@pytest.mark.parametrize(
    "place",
    ["second", "bare", "first/sub-01", "first/sub-01/anat/new", "link", "second/sub-02", "first/README"]
    + [f"first/derivatives/freesurfer{inside}" for inside in ("", "/sub-01", "/sub-01/surf/new")],
)
def test_an_output_folder_that_holds_inputs_is_refused_untouched(study, new_study, tmp_path, place):
    study.add("sub-01")
    new_study("second").add("sub-02", folder=False)
    new_study("bare").add("sub-03", folder=False)
    (tmp_path / "bare/dataset_description.json").unlink()
    (tmp_path / "link").symlink_to(study.bids / "sub-01")
    (study.bids / "README").touch()
    before = {path: path.lstat().st_mtime_ns for path in tmp_path.rglob("*")}

    assert [main([str(study.bids), str(tmp_path / place), level]) for level in ("participant", "group")] == [64, 64]
    with pytest.raises(InputError, match="Choose a folder of its own"):
        mp.load_cohort(study.bids, tmp_path / place)

    assert {path: path.lstat().st_mtime_ns for path in tmp_path.rglob("*")} == before


@pytest.mark.parametrize(
    ("name", "content"),
    [("dataset_description.json", '{"GeneratedBy": [{"Name": "fMRIPrep"}]}'), ("index.html", "mine")],
)
def test_files_of_others_under_our_names_are_not_replaced(study, name, content):
    study.add("sub-01")
    study.output.mkdir()
    (study.output / name).write_text(content)
    assert study.run() == 64 and study.results() == {name: content.encode()}


def copy(study, folder):
    """To a new path, with new times and inodes."""
    target = Path(tempfile.mkdtemp(dir=folder))
    study.bids, study.output = (
        shutil.copytree(each, target / name, symlinks=True, copy_function=shutil.copyfile)
        for each, name in ((study.bids, "bids"), (study.output, "output"))
    )


def test_a_copied_study_redoes_nothing(study, tmp_path):
    study.add("sub-01")
    assert study.run() == 0
    copy(study, tmp_path)
    before = times(study)
    assert study.run() == 0 and times(study) == before


def swap_thickness(study, _):
    path = study.subjects / "sub-01/surf/lh.thickness"
    before, content = path.stat(), path.read_bytes()
    path.write_bytes(content[:15] + content[4015:8015] + content[15:4015] + content[8015:])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


ACTIONS = {
    "run": lambda study, _: study.run(),
    "run with another setting": lambda study, _: study.run("--sampling", "nearest"),
    "copy": copy,
    "lose the work folder": lambda study, _: shutil.rmtree(study.output / "work", ignore_errors=True),
    "redo the reconstruction": lambda study, _: study.add_reconstruction(study.subjects / "sub-01", 1),
    "restore the reconstruction": lambda study, _: study.add_reconstruction(study.subjects / "sub-01", 0),
    "edit an input by stealth": swap_thickness,
    "lose an input": lambda study, _: (study.subjects / "sub-01/surf/rh.curv").unlink(missing_ok=True),
    "edit the sidecar": lambda study, _: (study.bids / "sub-01/anat/sub-01_T1w.json").write_text("{}"),
    "zero a map": lambda study, _: [zero(path) for path in study.output.glob("sub-01/anat/*R*sulc.shape.gii")],
    "zero the page": lambda study, _: [zero(path) for path in study.output.glob("sub-01.html")],
}


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(actions=st.lists(st.sampled_from(sorted(ACTIONS)), min_size=3, max_size=6))
@example(actions=["zero a map"])
@example(actions=["edit an input by stealth"])
def test_after_any_history_a_rerun_equals_a_first_run(new_study, tmp_path, actions):
    folder = Path(tempfile.mkdtemp(dir=tmp_path))
    study = new_study(folder.name)
    study.output = folder.with_name(f"{folder.name}-output")
    study.add("sub-01")
    assert study.run() == 0
    for action in actions:
        ACTIONS[action](study, tmp_path)
    fresh = replace(study, output=folder.with_name(f"{folder.name}-fresh"))
    assert study.run() == fresh.run()
    visible = [{name: each for name, each in one.results().items() if "/." not in name} for one in (study, fresh)]
    assert visible[0] == visible[1]
