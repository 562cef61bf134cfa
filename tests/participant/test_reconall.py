"""Running recon-all, which a stand-in plays."""

import os
import re
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import nibabel as nib
import numpy as np
import psutil
import pytest


def install(version):
    stamp = f"freesurfer-linux-ubuntu22_x86_64-{version}-20230614-7eb8460\n"
    Path(os.environ["FREESURFER_HOME"], "build-stamp.txt").write_text(stamp)


@pytest.fixture
def calls(study, tmp_path, monkeypatch):
    """Put the stand-in on the PATH, and return a function that lists its command lines."""
    programs, log = tmp_path / "freesurfer/bin", tmp_path / "calls"
    programs.mkdir(parents=True)
    for program in (programs / name for name in ("recon-all", "bbregister", "mri_convert")):
        program.write_text(f"#!{sys.executable}\n{Path(__file__).with_name('stand_in_recon_all.py').read_text()}")
        program.chmod(0o755)
    log.touch()
    monkeypatch.setenv("FREESURFER_HOME", str(programs.parent))
    install("7.4.1")
    monkeypatch.setenv("PATH", str(programs), prepend=os.pathsep)
    monkeypatch.setenv("FS_LICENSE", str(log))  # the stand-in asks only that the file exists
    monkeypatch.setenv("STAND_IN_CALLS", str(log))
    monkeypatch.setenv("STAND_IN_SOURCE", str(study.reconstruction_of(0)))
    study.add("sub-raw", folder=False)
    study.add("sub-ready")
    return lambda: log.read_text().splitlines()


def stages(calls):
    return [int(stage) for stage in re.findall(r" -autorecon(\d)", str(calls()))]


def write_image(study, name, shape=(9, 9, 9), voxel_mm=1):
    image = nib.Nifti1Image(np.ones(shape, np.uint8), np.diag([1, voxel_mm, 1, 1]))
    image.to_filename(study.bids / f"sub-raw/anat/sub-raw_{name}.nii.gz")


def assert_as_if_ready(study):
    for ending in ("desc-gwc_morph", "sulc", "desc-jacobian_morph"):
        made, ready = (study.feature(name, f"{ending}.shape.gii").read_bytes() for name in ("sub-raw", "sub-ready"))
        assert made == ready


def test_the_runs_that_match_are_reconstructed_once_with_threads_and_licence(study, calls, monkeypatch, capsys):
    licence = os.environ["FS_LICENSE"]
    (study.bids / "sub-raw/anat/sub-raw_T1w.nii.gz").unlink()
    for run, (shape, voxel_mm) in enumerate([((9, 9, 8), 30), ((9, 9, 9), 30), ((9, 9, 9, 1), 30), ((9, 9, 9), 1)], 1):
        write_image(study, f"run-{run}_T1w", shape, voxel_mm)
    write_image(study, "run-5_T1w", (9, 9, 9, 2), 30)
    monkeypatch.delenv("FS_LICENSE")

    assert study.run("--fs-license-file", licence, "--nprocs", 3) == 0
    assert study.run() == 0  # no licence is needed now

    assert stages(calls) == [1, 2, 3] and re.findall(r"-openmp (\d)", str(calls())) == ["3", "1", "3"]
    assert re.findall(r"-i \S+(run-\d)", calls()[0]) == ["run-2", "run-3"] and "-cw256" in calls()[0]
    assert re.findall(r"(run-\d)_T1w.nii.gz is left out", capsys.readouterr().err) == ["run-1", "run-4", "run-5"]
    assert (study.output / "sourcedata/freesurfer/sub-raw/surf/lh.orig").read_text() == "repaired"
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
    (study.output / "sourcedata/freesurfer/sub-raw/control.dat").write_text("the user's")
    assert study.run() == 0
    assert stages(calls) == expected and len(list(study.output.rglob("control.dat"))) == 1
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


def test_a_changed_image_ends_its_results_and_is_reconstructed_again(study, calls, monkeypatch):
    assert study.run() == 0
    study.add("sub-raw", 1, folder=False)
    with monkeypatch.context() as patch:
        patch.setenv("STAND_IN_FAULT", "fill autorecon1")
        assert study.run() == 74
    assert study.measured() == ["sub-ready"] and not (study.output / "sub-raw.html").exists()
    assert study.run() == 0
    assert stages(calls) == [1, 2, 3, 1, 1, 2, 3]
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


@pytest.mark.parametrize(("version", "directives"), [("8.0.0", ["all"]), ("8.1.0", [f"autorecon{n}" for n in "123"])])
def test_version_8_gets_its_own_commands_and_memory(study, calls, capsys, version, directives):
    install(version)
    assert study.run("--mem-gb", 16) == 1
    assert f"FreeSurfer {version} needs about 24.0 GB" in capsys.readouterr().err and not calls()
    assert study.run("--mem-gb", 32) == 0
    assert [line.split()[1] for line in calls()] == [f"-{directive}" for directive in directives]
    assert_as_if_ready(study)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("me@lab", "'@'"),
        ("my-version", "'-version'"),
        ("self-help", "'-help'"),
        ("from.nii", "'.nii'"),
        ("T1w", "one 3D image"),
        ("acq-inv1_T1w", "one inversion of an MP2RAGE"),
    ],
)
def test_what_would_fail_in_recon_all_is_refused_by_a_dry_run(study, calls, capsys, fault, cause):
    install("8.1.0")
    if fault.endswith("T1w"):
        (study.bids / "sub-raw/anat/sub-raw_T1w.nii.gz").unlink()
        write_image(study, fault, (9, 9, 9, 2))
    else:
        study.output /= fault
    assert study.run("--dry-run", "--mem-gb", 32) == 0
    log = capsys.readouterr().err
    assert cause in log and "To reconstruct first: 0" in log and "Not usable: 1" in log


def test_a_dangling_link_to_fsaverage_is_mended(study, calls):
    template, link = Path(os.environ["FREESURFER_HOME"], "subjects/fsaverage"), study.output / "sourcedata/freesurfer"
    template.mkdir(parents=True)
    link.mkdir(parents=True)
    (link / "fsaverage").symlink_to("/in/a/container/fsaverage")
    assert study.run() == 0 and (link / "fsaverage").readlink() == template


def test_a_t2w_image_is_coregistered_on_request_and_moves_no_surface(study, calls):
    def write_t2w(offset):
        orig = nib.load(study.reconstruction_of(0) / "mri/orig.mgz")
        image = nib.Nifti1Image(offset - orig.get_fdata(dtype="float32"), orig.affine)
        image.to_filename(study.bids / "sub-raw/anat/sub-raw_T2w.nii")

    write_t2w(260)
    contrast = study.feature("sub-raw", "desc-gwct2_morph.shape.gii")
    assert study.run() == 0 and not contrast.exists()
    assert study.run("--coregister", "T2w", "FLAIR") == study.run("--coregister", "T2w") == 0
    assert [line.split()[0] for line in calls()[3:]] == ["bbregister", "mri_convert"] and "pial" not in str(calls())
    assert_as_if_ready(study)
    first = contrast.read_bytes()
    write_t2w(280)
    assert study.run() == 0 and contrast.read_bytes() != first


def test_a_scan_is_measured_as_soon_as_its_reconstruction_ends(study, calls):
    study.add("sub-second", folder=False)
    assert study.run() == 0
    paths = study.feature("sub-ready"), study.output / "sub-raw.html", *study.output.rglob("sub-second/mri/orig/*")
    assert len(paths) == 3 and sorted(paths, key=lambda path: path.stat().st_mtime_ns) == list(paths)


def test_a_cluster_gets_a_graph_with_each_steps_own_needs(study, calls, example_study, tmp_path, monkeypatch):
    from nipype.pipeline.plugins import LinearPlugin, SLURMPlugin

    def run_here(plugin, graph, *arguments, **options):
        graphs.append(graph.copy())
        LinearPlugin(plugin.plugin_args).run(graph, *arguments, **options)

    graphs = []
    monkeypatch.setattr(SLURMPlugin, "run", run_here)
    (tmp_path / "plugin.yml").write_text("plugin: SLURM\nplugin_args: {sbatch_args: --time=9:00:00}")
    options = "--use-plugin", tmp_path / "plugin.yml", "--nprocs", 4, "--participant-label", "raw"
    options += "--model", example_study["model_dir"]
    with monkeypatch.context() as patch:
        patch.setenv("STAND_IN_FAULT", "fail autorecon2")
        assert study.run(*options) == 1 and stages(calls) == [1, 2]
    assert study.run(*options) == 0 and study.measured() == ["sub-raw"]
    assert (study.output / "sub-raw/anat/sub-raw_prediction.tsv").exists() and len(graphs) == 2

    nodes = sorted(graphs[0], key=lambda node: node.name)
    assert set(graphs[0].edges) == set(pairwise(nodes)) and len(graphs[1]) == len(nodes) - 1
    requests = [f"--cpus-per-task={cpus} --mem={gb}G" for cpus, gb in ((4, 6), (1, 6), (4, 6), (4, 1), (4, 2))]
    assert [node.plugin_args["sbatch_args"] for node in nodes[:-1]] == requests and nodes[-1].run_without_submitting
