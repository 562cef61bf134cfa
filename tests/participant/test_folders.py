"""The FreeSurfer folders that users bring."""

import os
import shutil

import numpy as np
import pytest
from nibabel import freesurfer

from mssmplus_app.io.freesurfer import Reconstruction

CLINICA = "subjects/sub-01/ses-A/t1/freesurfer_cross_sectional/sub-01_ses-A"


@pytest.mark.parametrize(
    ("place", "folder", "named"),
    [
        ("derivatives/freesurfer", "sub-01", False),
        ("derivatives/fmriprep-23.2/sourcedata/freesurfer", "sub-01_ses-A", False),
        ("derivatives/fastsurfer", "sub-01", False),
        ("caps", CLINICA, True),
        ("prepared", "sourcedata/freesurfer/sub-01", True),
    ],
)
def test_layouts_are_found_without_renaming(study, place, folder, named):
    study.add("sub-01_ses-A", folder=study.bids / place / folder)
    (study.subjects / "fsaverage5").rename(study.bids / place / "fsaverage5")
    assert study.run(*(["--fs-subjects-dir", study.bids / place] if named else [])) == 0
    assert study.measured() == ["sub-01_ses-A"]


def test_bad_folders_are_named_and_left_unchanged_and_stop_no_other(study, capsys):
    study.add("sub-fine")
    (study.add("sub-locked") / "scripts/IsRunning.lh+rh").touch()
    (study.add("sub-lacking") / "surf/rh.sphere.reg").unlink()
    os.truncate(study.add("sub-cut") / "surf/rh.white", 5000)
    freesurfer.write_morph_data(study.add("sub-mixed") / "surf/lh.curv", np.ones(99))
    shutil.copyfile(study.add("sub-flat") / "surf/lh.white", study.subjects / "sub-flat/surf/lh.sphere.reg")
    unfetched = study.add("sub-annexed") / "mri/orig.mgz"
    unfetched.unlink()
    unfetched.symlink_to("../../.git/annex/objects/Xx/Yy/MD5E-s1--0.mgz")
    study.add("sub-raw", folder=False)
    before = study.contents(study.bids)

    assert study.run() == 1

    log = capsys.readouterr().err
    lines = {line.split(":")[0].split()[-1]: line for line in log.splitlines() if line.startswith("Cannot")}
    assert "IsRunning.lh+rh" in lines["sub-locked"] and "without -i" in lines["sub-locked"]
    assert "rh.sphere.reg is missing" in lines["sub-lacking"] and "recon-all" in lines["sub-lacking"]
    assert "rh.white is damaged" in lines["sub-cut"]
    assert "lh.curv has 99 vertices" in lines["sub-mixed"]
    assert "not a whole sphere" in lines["sub-flat"]
    assert "datalad get" in lines["sub-annexed"]
    assert "not on the PATH" in lines["sub-raw"] and "--fs-subjects-dir" in lines["sub-raw"]
    assert "Traceback" not in log
    assert study.measured() == ["sub-fine"] and study.contents(study.bids) == before


def test_the_cross_sectional_folder_is_taken_and_one_folder_never_serves_two_sessions(study, capsys):
    study.add("sub-01_ses-A")
    study.add_reconstruction(study.subjects / "sub-01_ses-A.long.sub-01", 1)
    study.add_reconstruction(study.subjects / "sub-01", 2)
    (study.add("sub-02_ses-A", folder=study.subjects / "sub-02") / "base-tps").touch()
    study.add("sub-03_ses-A", folder=study.subjects / "sub-03")
    study.add("sub-03_ses-B", folder=False)
    study.add("sub-04_ses-A", folder=study.subjects / "sub-04")
    (study.subjects / "sub-04_ses-A.long.sub-04").mkdir()

    assert study.run("--session-label", "A") == 1

    log = capsys.readouterr().err
    assert study.measured() == ["sub-01_ses-A"]
    assert study.sidecar("sub-01_ses-A")["Sources"][0] == "sub-01_ses-A/mri/orig.mgz"
    assert "sub-02 is a longitudinal base" in log and "sub-04 is a longitudinal base" in log
    assert "sub-03 could come from any of this person's sessions" in log


def test_a_lost_link_to_the_pial_surface_does_no_harm(study):
    for pial in list(study.add("sub-01").glob("surf/?h.pial")):
        pial.rename(f"{pial}.T1")
        pial.symlink_to(f"/moved/{pial.name}.T1")
    (study.add("sub-02") / "surf/rh.pial").unlink()
    for pial in list(study.add("sub-03").glob("surf/?h.pial")):
        pial.rename(f"{pial}.T1")
        pial.write_text(f"XSym\n0010\n{'0' * 32}\n{pial.name}.T1\n".ljust(1067))
    assert study.run() == 0
    assert ["estimated from" in (study.output / f"sub-0{n}.html").read_text() for n in (1, 2, 3)] == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("stamp", "version"),
    [
        ("freesurfer-Linux-centos4_x86_64-stable-pub-v5.3.0", "5.3.0"),
        ("freesurfer-Linux-centos6_x86_64-stable-pub-v6.0.1-f53a55a", "6.0.1"),
        ("freesurfer-linux-ubuntu22.04_x86_64-7.4.1-20230614-7eb8460", "7.4.1"),
        ("freesurfer-local-build", None),
    ],
)
def test_the_version_comes_from_the_build_stamp(tmp_path, stamp, version):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/build-stamp.txt").write_text(stamp + "\n")
    assert Reconstruction(tmp_path).version == version


def test_a_dry_run_says_who_and_how_much_and_writes_nothing(study, capsys):
    study.add("sub-01")
    (study.add("sub-02") / "surf/lh.sulc").write_bytes(b"")
    assert study.run("--dry-run") == 0
    log = capsys.readouterr().err
    assert "Would measure sub-01" in log and "lh.sulc is empty" in log
    assert all(words in log for words in ("Not usable: 1", "seconds", "GB of memory", "GB of disk"))
    assert not study.output.exists()


@pytest.mark.parametrize(
    ("scan", "dataset"),
    [("sub-01_ses-A", "second"), ("sub-01_ses-A", "first"), ("sub-01_ses-B", "second"), ("sub-01", "")],
)
def test_a_second_person_with_the_same_label_is_refused(study, new_study, capsys, scan, dataset):
    study.add("sub-01_ses-A")
    assert study.run() == 0
    before, second = study.results(), new_study("second")
    second.add(scan, 1)
    second.add("sub-02", 2)
    second.rename(dataset)

    assert second.run() == 1

    assert "holds the results of another sub-01" in capsys.readouterr().err
    before = {name: content for name, content in before.items() if not name.startswith("index")}
    assert before.items() <= second.results().items() and second.measured() == ["sub-01_ses-A", "sub-02"]


def test_a_copied_dataset_a_redone_reconstruction_or_a_new_setting_is_redone_and_nothing_else(study):
    def run(*options):
        assert study.run(*options) == 0
        return study.feature("sub-01").read_bytes(), study.feature("sub-01").stat().st_mtime_ns

    study.add("sub-01")
    first = run()
    assert run() == first
    study.bids = shutil.copytree(study.bids, study.bids.with_name("elsewhere"), symlinks=True)
    assert run()[0] == first[0]
    study.add_reconstruction(study.subjects / "sub-01", 1)
    assert (redone := run()[0]) != first[0]
    assert run("--sampling", "nearest")[0] != redone
    assert study.sidecar("sub-01")["Settings"] == {"Sampling": "nearest"}
    study.add("sub-01", 2)  # a corrected image, in the same folder
    assert run()[0] not in (first[0], redone)


def test_another_tools_output_folder_is_refused(study, capsys):
    study.add("sub-01")
    study.output.mkdir()
    (study.output / "dataset_description.json").write_text('{"GeneratedBy": [{"Name": "fMRIPrep"}]}')
    assert study.run() == 64
    assert "results of fMRIPrep" in capsys.readouterr().err and len(study.results()) == 1


def test_one_work_folder_serves_two_datasets_with_the_same_labels(study, new_study, tmp_path):
    second = new_study("second")
    second.output = tmp_path / "other"
    study.add("sub-01")
    second.add("sub-01", 1)
    assert study.run("-w", tmp_path / "work") == second.run("-w", tmp_path / "work") == 0
    assert study.feature("sub-01").read_bytes() != second.feature("sub-01").read_bytes()
