"""Running recon-all, which a stand-in plays."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import psutil
import pytest


@pytest.fixture
def calls(study, tmp_path, monkeypatch):
    """Put the stand-in on the PATH, and return a function that lists its command lines."""
    program, log = tmp_path / "bin/recon-all", tmp_path / "calls"
    program.parent.mkdir()
    program.write_text(f"#!{sys.executable}\n{Path(__file__).with_name('stand_in_recon_all.py').read_text()}")
    program.chmod(0o755)
    log.touch()
    monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)
    monkeypatch.setenv("FS_LICENSE", str(log))  # the stand-in asks only that the file exists
    monkeypatch.setenv("STAND_IN_CALLS", str(log))
    monkeypatch.setenv("STAND_IN_SOURCE", str(study.reconstruction_of(0)))
    study.add("sub-raw", folder=False)
    study.add("sub-ready")
    return lambda: log.read_text().splitlines()


def stages(calls):
    return [int(re.search(r"-autorecon(\d)", line)[1]) for line in calls()]


def assert_as_if_ready(study):
    for ending in ("desc-gwc_morph", "sulc", "desc-jacobian_morph"):
        made, ready = (study.feature(name, f"{ending}.shape.gii").read_bytes() for name in ("sub-raw", "sub-ready"))
        assert made == ready


def test_all_runs_of_a_scan_are_reconstructed_once_with_threads_and_licence(study, calls, monkeypatch):
    anat, licence = study.bids / "sub-raw/anat", os.environ["FS_LICENSE"]
    (anat / "sub-raw_T1w.nii.gz").unlink()
    wide = nib.Nifti1Image(np.ones((9, 9, 9), np.uint8), np.diag([1, 30, 1, 1]))
    for run in (1, 2):
        wide.to_filename(anat / f"sub-raw_run-{run}_T1w.nii.gz")
    monkeypatch.delenv("FS_LICENSE")

    assert study.run("--fs-license-file", licence, "--nprocs", 3) == 0
    assert study.run() == 0  # no licence is needed now

    assert stages(calls) == [1, 2, 3] and re.findall(r"-openmp (\d)", str(calls())) == ["3", "1", "3"]
    assert re.findall(r"-i \S+(run-\d)", calls()[0]) == ["run-1", "run-2"] and "-cw256" in calls()[0]
    assert (study.output / "sourcedata/freesurfer/sub-raw/surf/lh.white").exists()
    assert_as_if_ready(study)


@pytest.mark.parametrize("lacking", ["licence", "image"])
def test_what_recon_all_lacks_is_said_first_and_the_others_finish(study, calls, monkeypatch, capsys, lacking):
    if lacking == "licence":
        monkeypatch.delenv("FS_LICENSE")
    else:
        os.truncate(study.bids / "sub-raw/anat/sub-raw_T1w.nii.gz", 0)
    assert study.run() == 1
    assert {"licence": "--fs-license-file", "image": "T1w.nii.gz is empty"}[lacking] in capsys.readouterr().err.split(
        "\n"
    )[0]
    assert study.measured() == ["sub-ready"] and not calls()


@pytest.mark.parametrize(("stage", "expected"), [(1, [1, 1, 2, 3]), (2, [1, 2, 2, 3]), (3, [1, 2, 3, 3])])
def test_a_failure_halfway_is_reported_and_resumed(study, calls, monkeypatch, capsys, stage, expected):
    monkeypatch.setenv("STAND_IN_FAULT", f"fail autorecon{stage}")
    assert study.run() == 1
    assert "ERROR: the stand-in failed halfway" in capsys.readouterr().err and study.measured() == ["sub-ready"]

    monkeypatch.delenv("STAND_IN_FAULT")
    assert study.run() == 0
    assert stages(calls) == expected
    assert_as_if_ready(study)


def test_recon_all_ends_with_a_killed_run_and_is_resumed(study, calls, wait_until, have_ended):
    with subprocess.Popen(study.command(), env=os.environ | {"STAND_IN_FAULT": "hang autorecon2"}) as process:
        wait_until(lambda: list(study.output.glob("sourcedata/freesurfer/sub-raw/surf/*")))
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    wait_until(lambda: have_ended(descendants))
    assert descendants and list(study.output.rglob("IsRunning*"))

    assert study.run() == 0
    assert stages(calls) == [1, 2, 2, 3]
    assert_as_if_ready(study)


def test_two_runs_at_once_reconstruct_a_scan_once(study, calls):
    processes = [subprocess.Popen(study.command("--participant-label", "raw")) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert stages(calls) == [1, 2, 3]


def test_a_changed_image_is_reconstructed_again_and_the_old_folder_kept(study, calls):
    assert study.run() == 0
    study.add("sub-raw", 1, folder=False)
    assert study.run() == 0
    assert stages(calls) == [1, 2, 3, 1, 2, 3]
    assert (study.output / "sourcedata/freesurfer/sub-raw.superseded1/surf/lh.white").exists()


def test_another_dataset_neither_uses_nor_replaces_our_reconstruction(study, new_study, calls, capsys):
    assert study.run() == 0
    before, second = study.results(), new_study("second")
    second.add("sub-raw", 1, folder=False)
    assert second.run() == 1
    assert "another sub-raw" in capsys.readouterr().err and second.results() == before


def test_a_folder_that_someone_else_began_is_never_touched(study, calls, capsys):
    folder = study.add_reconstruction(study.output / "sourcedata/freesurfer/sub-raw")
    shutil.rmtree(folder / "label")
    before = study.contents(folder)
    assert study.run() == 1
    assert "lh.cortex.label is missing" in capsys.readouterr().err
    assert study.contents(folder) == before and not calls()
