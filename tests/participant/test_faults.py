"""Concurrent, killed and starved runs end in the files of an undisturbed one."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import time

import psutil
import pytest

from mssmplus_app.io import formats

PARTIAL = {"sub-1.html", "index.html", "index.js"}  # these may rightly show only some of the scans


@pytest.fixture
def expected(study):
    """Six scans in ``study``, and the files of a serial run."""
    for like, name in enumerate(["sub-1_ses-A", "sub-1_ses-B", "sub-2", "sub-3", "sub-4", "sub-5"]):
        study.add(name, like % 4)
    assert study.run() == 0
    results = study.results()
    shutil.rmtree(study.output)
    return results


def assert_nothing_false(study, expected):
    visible = {name: content for name, content in study.results().items() if "/." not in f"/{name}"}
    for name in visible.keys() - PARTIAL:
        assert visible[name] == expected[name], name
    for anat in study.output.glob("sub-*/**/anat"):
        assert len(list(anat.iterdir())) == sum(name.startswith("sub-2/anat/") for name in expected)


def test_eight_array_jobs_give_the_files_of_a_serial_run(study, expected):
    selections = ["1 --session-label A", "1 --session-label B", "1", "2", "2", "3", "4", "5"]
    processes = [subprocess.Popen(study.command("--participant-label", *each.split())) for each in selections]
    assert [process.wait() for process in processes] == [0] * 8
    assert study.results() == expected


def test_kills_at_random_moments_leave_nothing_false_and_no_orphan(study, expected, rng, wait_until, have_ended):
    for nprocs in (2, 1, 1, 2):
        for path in study.output.glob("sub-*/**/*_curv.shape.gii"):
            path.unlink()  # so that each run has all the work to do, and folders to replace
        for draft in list(study.output.rglob(".anat.draft")):
            shutil.rmtree(draft)
        with subprocess.Popen(study.command("--nprocs", nprocs), stderr=subprocess.DEVNULL) as process:
            wait_until(lambda: (study.output / "sub-1/ses-A/.anat.draft").exists())
            descendants = psutil.Process(process.pid).children(recursive=True)
            time.sleep(rng.uniform(0, 0.5))
            process.kill()
        assert len(descendants) >= 2 or nprocs == 1
        wait_until(lambda descendants=descendants: have_ended(descendants))
        for name, content in study.results().items():
            assert "/." in f"/{name}" or name in PARTIAL or content == expected[name]
    assert study.run() == 0
    assert expected.items() <= study.results().items()
    assert not list(study.output.rglob(".anat.[df]*"))


def test_a_killed_worker_costs_no_scan(study, expected, wait_until):
    with subprocess.Popen(study.command("--nprocs", 2)) as process:
        wait_until(lambda: (study.output / "sub-1/ses-A/.anat.draft").exists())
        next(child for child in psutil.Process(process.pid).children() if "LokyProcess" in str(child.cmdline())).kill()
    assert process.returncode == 0 and study.results() == expected


@pytest.mark.parametrize("nprocs", [1, 2])
def test_ctrl_c_ends_with_one_message(study, expected, wait_until, nprocs):
    def listen():  # a shell's background jobs inherit deafness
        signal.signal(signal.SIGINT, signal.default_int_handler)

    with subprocess.Popen(
        study.command("--nprocs", nprocs), stderr=subprocess.PIPE, text=True, preexec_fn=listen
    ) as run:
        wait_until(lambda: (study.output / "sub-1/ses-A/anat").exists())
        run.send_signal(signal.SIGINT)
        log = run.stderr.read()
    assert run.returncode == 130 and "Interrupted" in log and "Traceback" not in log
    assert_nothing_false(study, expected)


def test_a_full_disk_is_named_and_a_rerun_finishes(study, expected, monkeypatch, capsys):
    def fill_up(path, *arguments):
        write_maps(path, *arguments)
        if path.name.startswith(("sub-3_hemi-R", "sub-4")):
            os.truncate(path, 100)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_maps = formats.write_maps
    with monkeypatch.context() as patch:
        patch.setattr(formats, "write_maps", fill_up)
        assert study.run() == 74
    assert "sub-3, sub-4: [Errno 28] No space left" in capsys.readouterr().err
    assert_nothing_false(study, expected)
    assert study.run() == 0 and study.results() == expected


def test_a_quota_on_every_file_gives_no_traceback(study, expected):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    run = subprocess.run(study.command(), preexec_fn=limit, capture_output=True, text=True)
    assert run.returncode == 74 and "free space" in run.stderr and "Traceback" not in run.stderr
    assert not study.measured()


@pytest.mark.parametrize(
    "pattern", ["sub-2/anat/*R*sulc.shape.gii", "sub-2/anat/.done*", "sub-2/.origin.json", "*.html"]
)
def test_an_output_cut_to_nothing_is_made_again(study, pattern):
    study.add("sub-2")
    assert study.run() == 0
    whole = study.results()
    os.truncate(next(study.output.glob(pattern)), 0)
    assert study.run() == 0 and study.results() == whole


def test_no_home_no_user_name_and_read_only_inputs(study, tmp_path):
    study.add("sub-01")
    before = study.contents(study.bids)
    subprocess.run(["chmod", "-R", "a-w", study.bids], check=True)
    environment = {name: os.environ[name] for name in ("PATH", "NUMBA_CACHE_DIR")} | {"HOME": str(tmp_path / "none")}
    run = subprocess.run(study.command(), cwd=study.bids, env=environment, capture_output=True, text=True)
    subprocess.run(["chmod", "-R", "u+w", study.bids], check=True)
    assert run.returncode == 0 and len(run.stderr.splitlines()) == 2, run.stderr
    assert study.measured() == ["sub-01"] and study.contents(study.bids) == before
    assert not (tmp_path / "none").exists()


def test_one_person_of_many_is_done_without_opening_the_others_folders(study, monkeypatch):
    study.add("sub-0007")
    for number in range(10, 2000):
        (study.bids / f"sub-{number:04}").mkdir()
        (study.subjects / f"sub-{number:04}").mkdir()
    opened = []
    for name, original in (("scandir", os.scandir), ("listdir", os.listdir)):
        monkeypatch.setattr(os, name, lambda path, original=original: opened.append(str(path)) or original(path))
    assert study.run("--participant-label", "0007") == 0
    assert {label for path in opened for label in path.split("/") if label.startswith("sub-")} == {"sub-0007"}
