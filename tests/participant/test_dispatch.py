import os
import signal
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from mssmplus_app.app.plugins import ClusterWorkspace
from mssmplus_app.io.formats import read_maps
from mssmplus_app.messages import InputError
from mssmplus_app.work import jobs
from mssmplus_app.work.jobs import Digests, Job
from mssmplus_app.work.workspace import KILLED, Workspace


def writer(name, text):
    return lambda draft: (draft / name).write_text(text)


def test_jobs_that_share_a_folder_replace_only_their_own_files(tmp_path):
    folder = tmp_path / "shared"
    other = Job("other", folder, "1", writer("other.txt", "kept"), ".other.json")
    for job in (
        other,
        Job("mine", folder, "1", writer("old.txt", "")),
        Job("mine", folder, "2", writer("new.txt", "")),
    ):
        job.run()
    assert sorted(path.name for path in folder.glob("*.txt")) == ["new.txt", "other.txt"] and other.is_done()


def test_a_run_killed_between_its_renames_loses_nothing(tmp_path):
    job = Job("job", tmp_path / "result", "1", writer("a.txt", "first"))
    job.run()
    job.folder.rename(tmp_path / ".result.former")
    replace(job, write=writer("a.txt", "second")).run()
    assert (job.folder / "a.txt").read_text() == "first"


def test_a_job_keeps_the_links_and_folders_of_others(tmp_path):
    folder = tmp_path / "link"
    (tmp_path / "real/empty").mkdir(parents=True)
    folder.symlink_to(tmp_path / "real")
    (folder / "unfetched").symlink_to("../annex/key")
    for version in "12":
        Job("job", folder, version, writer("a.txt", version)).run()
    assert folder.is_symlink() and (folder / "unfetched").is_symlink() and (folder / "empty").is_dir()
    assert (folder / "a.txt").read_text() == "2"


def test_a_file_is_read_once_and_no_change_is_missed(tmp_path, monkeypatch):
    def digest():
        with Digests(tmp_path / "memory.json") as digests:
            return digests.of(path)

    path, reads = tmp_path / "input", []
    monkeypatch.setattr(jobs, "file_digest", lambda path: reads.append(path) or path.read_text())
    for text in "abcabc":  # same size, same modification time, and within one tick of the clock
        path.write_text(text)
        os.utime(path, (0, 0))
        assert digest() == text
    time.sleep(0.05 if path.stat().st_ctime_ns % 10**9 else 2)
    reads.clear()
    assert digest() == digest() == "c" and len(reads) == 1


def fill_disk(_):
    raise RuntimeError("Error while serializing: I/O error: No space left on device (os error 28)")


def test_a_full_disk_that_a_library_hides_has_its_own_status(tmp_path):
    with pytest.raises(InputError, match="Free some space") as error:
        Workspace(tmp_path).run_all([Job("job", tmp_path / "job", "1", fill_disk)], "Test", memory_gb=0.1)
    assert error.value.status == 74


def die(_):
    os.kill(os.getpid(), signal.SIGKILL)


def test_each_failure_has_its_own_cause_and_stops_no_other_job(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    writes = {
        "before": os.listdir,
        "killed": die,
        "bad input": read_maps,
        "bug": partial(divmod, 1),
        "after": os.listdir,
    }
    tasks = [Job(name, tmp_path / name, "1", write) for name, write in writes.items()]

    causes = Workspace(tmp_path / "work", nprocs=2).run(tasks, "Test", memory_gb=0.1)

    assert set(causes) == {"killed", "bad input", "bug"} and str(causes["killed"]) == KILLED
    assert "is missing" in str(causes["bad input"]) and "TypeError" in str(causes["bug"])


def test_a_plugin_file_chooses_how_jobs_run(tmp_path):
    workspace = ClusterWorkspace(tmp_path / "work", plugin_file=tmp_path / "plugin.yml")
    tasks = [Job("job", tmp_path / "job", "1", os.listdir)]
    workspace.plugin_file.write_text("plugin: Nonsense")
    with pytest.raises(InputError, match="does not name a nipype plugin"):
        workspace.run(tasks, "Test", memory_gb=0.1)
    workspace.plugin_file.write_text("plugin: Linear")
    assert workspace.run(tasks, "Test", memory_gb=0.1) == {} and tasks[0].is_done()
