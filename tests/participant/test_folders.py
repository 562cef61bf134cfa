"""The FreeSurfer folders that users bring."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from nibabel import freesurfer

from mssmplus_app.cli import main
from mssmplus_app.io.bids import find_scans
from mssmplus_app.io.freesurfer import Reconstruction
from mssmplus_app.io.scans import parse_id
from mssmplus_app.messages import InputError
from mssmplus_app.options import Sources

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
        ("freesurfer-x86_64-redhat-linux-gnu-stable5-20130513", "5"),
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
    assert all(words in log for words in ("Not usable: 1", "second", "GB of memory", "GB of disk"))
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


def test_a_copied_dataset_is_still_the_same_peoples(study):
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


def test_one_work_folder_serves_two_datasets_with_the_same_labels(study, new_study, tmp_path):
    second = new_study("second")
    second.output = tmp_path / "other"
    study.add("sub-01")
    second.add("sub-01", 1)
    assert study.run("-w", tmp_path / "work") == second.run("-w", tmp_path / "work") == 0
    assert study.feature("sub-01").read_bytes() != second.feature("sub-01").read_bytes()


def test_fastsurfer_is_told_from_the_freesurfer_that_it_calls(study):
    scripts = study.add("sub-fast") / "scripts"
    (scripts / "build-stamp.txt").write_text("freesurfer-linux-ubuntu22_x86_64-7.4.1-20230614-7eb8460\n")
    assert Reconstruction(scripts.parent).software == "FreeSurfer 7.4.1"
    (scripts / "recon-surf.log").write_text(f"Log file for recon-surf.sh\n{(scripts / 'build-stamp.txt').read_text()}")
    assert Reconstruction(scripts.parent).software == "FastSurfer"
    (scripts / "deep-seg.log").write_text("Version: 2.3.0+0000000\n")
    assert study.run() == 0 and study.sidecar("sub-fast")["Software"] == "FastSurfer 2.3.0"


def lay_out(root, scans, folders):
    """Empty images and reconstructions, and what finds them."""
    for name in scans:
        (anat := parse_id(name).anat_dir(root)).mkdir(parents=True)
        (anat / f"{name}_T1w.nii").touch()
    subjects = root / "derivatives/freesurfer" if scans else root
    for name in folders:
        (subjects / name / "surf").mkdir(parents=True)
    return find_scans(Sources(bids_dir=root, output_dir=root / "out")), subjects


def test_folders_under_other_names_are_found(tmp_path):
    folders = {
        "sub-01": "01",
        "sub-04_ses-1": "sub-04/ses-1",
        "sub-04_ses-2": "04_2",
        "sub-07": "subjects/sub-07",
        "sub-ADNI002S9001_ses-M000": "002_S_9001",
        "sub-OAS39001_ses-d0129": "OAS39001_MR_d0129",
    }
    found, subjects = lay_out(tmp_path, folders, [*folders.values(), "1", "01.superseded1"])
    assert {scan.name: found.reconstructions.find(scan).folder for scan in found.scans} == {
        name: subjects / folder for name, folder in folders.items()
    }


@pytest.mark.parametrize(("scans", "folders"), [(["sub-01b", "sub-01"], ["01_b"]), (["sub-A1"], ["A_1", "A-1"])])
def test_a_folder_that_could_be_anothers_is_never_taken(tmp_path, scans, folders):
    found, _ = lay_out(tmp_path, scans, folders)
    with pytest.raises(InputError, match="Link or rename"):
        found.reconstructions.find(parse_id(scans[0]))


def test_another_persons_visit_is_not_mistaken_for_a_longer_label(tmp_path):
    found, _ = lay_out(tmp_path, ["sub-11", "sub-1A"], ["sub-1_ses-1", "1_1", "sub-1/ses-A", "1_MR_A"])
    assert [found.reconstructions.find(scan) for scan in found.scans] == [None, None]


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        (["002_S_9001", "002-S-9001"], "would both be sub-002S9001"),
        (["a1", "a2", "a", "a1.long.a", "a2.long.a"], "they are one person"),
        *(
            ([f"p{person}{ending}" for person in range(3) for ending in endings], "look like visits of one person")
            for endings in (("_1", "_2"), ("", "b"), ("_v1", "_v2"), ("_m00", "_m24"), ("_2011-03-01", "_2013-04-02"))
        ),
    ],
)
def test_names_that_would_merge_or_split_people_are_refused(tmp_path, folders, cause):
    with pytest.raises(InputError, match=cause):
        lay_out(tmp_path, [], folders)


@pytest.mark.parametrize(
    ("folders", "scans"),
    [
        ("OAS39001_MR_d0129 OAS39001_MR_d0757", "OAS39001_ses-d0129 OAS39001_ses-d0757"),
        ("OAS2_9001_MR1 OAS2_9001_MR2", "OAS29001_ses-MR1 OAS29001_ses-MR2"),
        ("002_S_9001_bl 002_S_9001_m24 002_S_9002", "002S9001_ses-bl 002S9001_ses-m24 002S9002"),
        ("ADNI_002_S_9001_I77 ADNI_002_S_9001_I78", "ADNI002S9001_ses-I77 ADNI002S9001_ses-I78"),
        ("p1.tp1 p1.tp2 p2-baseline p2-follow_up", "p1_ses-tp1 p1_ses-tp2 p2_ses-baseline p2_ses-followup"),
        ("study1_scan1 study1_scan2", "study1scan1 study1scan2"),
        ("site1_1 site1_2 site1_3 site2_1 site2_2", "site11 site12 site13 site21 site22"),
        (
            "scan_1 scan_2 002_S_2001 002_S_2002 003_S_2003 003_S_2004",
            "002S2001 002S2002 003S2003 003S2004 scan1 scan2",
        ),
    ],
)
def test_a_persons_visits_are_one_person_and_a_sites_people_are_not(tmp_path, folders, scans):
    found, _ = lay_out(tmp_path, [], folders.split())
    assert sorted(scan.name.removeprefix("sub-") for scan in found.scans) == scans.split()


def test_a_folder_of_reconstructions_and_a_table_serve_at_both_levels(study, tmp_path):
    for like, name in enumerate(["002_S_9001", "sub-02_ses-A", "bert.v2"]):
        study.add_reconstruction(study.subjects / name, like)
    study.bids, before = study.subjects, study.contents(study.subjects)
    (tmp_path / "people.csv").write_text("PTID,age,sex\n002_S_9001,71,F\n02,72,M\nbert.v2,73,F\n")

    assert study.run("--participant-label", "002_S_9001") == 0 and study.measured() == ["sub-002S9001"]
    assert study.run() == 0
    group = study.bids, study.output, "group", "--analyses", "regions", "--phenotype", tmp_path / "people.csv"
    assert main([*map(str, group), "--name", "all"]) == 0

    assert study.measured() == ["sub-002S9001", "sub-02_ses-A", "sub-bertv2"] and study.contents(study.bids) == before
    table = pd.read_csv(study.output / "group/all/cohort.tsv", sep="\t", index_col="participant_id")
    assert table["age"].to_dict() == {"sub-002S9001": 71, "sub-02": 72, "sub-bertv2": 73}


@pytest.mark.parametrize("in_clinica", [False, True])
def test_longitudinal_folders_are_measured_apart(study, in_clinica):
    cross = study.add("sub-01_ses-A", folder=study.subjects / (CLINICA if in_clinica else "sub-01_ses-A"))
    place = cross.parents[1] / "long-AB/freesurfer_longitudinal" if in_clinica else study.subjects
    stats = study.add_reconstruction(place / "sub-01_ses-A.long.sub-01", 1) / "stats/aseg.stats"
    stats.write_text(stats.read_text().replace("SurfaceHoles", "Other"))
    study.add("sub-02", 1)

    assert study.run() == 0

    long = replace(study, output=study.output / "longitudinal")
    assert long.measured() == ["sub-01_ses-A"] and "longitudinal" in (study.output / ".bidsignore").read_text()
    values = [each.feature(name).read_bytes() for each, name in ((long, "sub-01_ses-A"), (study, "sub-02"))]
    assert values[0] == values[1] != study.feature("sub-01_ses-A").read_bytes()
    assert long.sidecar("sub-01_ses-A")["LongitudinalBase"] == "sub-01"
    assert long.sidecar("sub-01_ses-A")["Quality"]["Figures"]["SurfaceHoles"] == Reconstruction(cross).surface_holes
