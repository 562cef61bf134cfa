import os
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from mssmplus_app.app.plugins import ClusterWorkspace
from mssmplus_app.io.formats import read_maps
from mssmplus_app.messages import InputError
from mssmplus_app.work.jobs import Job, fingerprint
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


def test_a_fingerprint_follows_a_files_changes(tmp_path):
    path = tmp_path / "input"
    prints = [fingerprint(path)]
    for text in ("a", "ab"):
        path.write_text(text)
        prints.append(fingerprint(path))
    assert len(set(prints)) == 3 and fingerprint(path) == prints[-1]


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
    jobs = [Job(name, tmp_path / name, "1", write) for name, write in writes.items()]

    causes = Workspace(tmp_path / "work", nprocs=2).run(jobs, "Test", memory_gb=0.1)

    assert set(causes) == {"killed", "bad input", "bug"} and str(causes["killed"]) == KILLED
    assert "is missing" in str(causes["bad input"]) and "TypeError" in str(causes["bug"])


def test_a_plugin_file_chooses_how_jobs_run(tmp_path):
    workspace = ClusterWorkspace(tmp_path / "work", plugin_file=tmp_path / "plugin.yml")
    jobs = [Job("job", tmp_path / "job", "1", os.listdir)]
    workspace.plugin_file.write_text("plugin: Nonsense")
    with pytest.raises(InputError, match="does not name a nipype plugin"):
        workspace.run(jobs, "Test", memory_gb=0.1)
    workspace.plugin_file.write_text("plugin: Linear")
    assert workspace.run(jobs, "Test", memory_gb=0.1) == {} and jobs[0].is_done()
