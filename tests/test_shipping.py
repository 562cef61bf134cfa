"""What is generated, locked or launched around the command."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from mssmplus_app import __version__
from mssmplus_app.app.arguments import parse
from mssmplus_app.app.plugins import ClusterWorkspace
from mssmplus_app.app.settings import Settings
from mssmplus_app.messages import Exit, InputError
from mssmplus_app.work.environment import isolate
from mssmplus_app.work.jobs import Job

ROOT = Path(__file__).parents[1]
DESCRIPTOR = ROOT / "deploy/mssmplus.json"


def python(*arguments, **variables):
    return subprocess.check_output([sys.executable, *arguments], text=True, env=os.environ | variables)


def test_generated_files_are_current():
    assert python(ROOT / "deploy/reference.py") == (ROOT / "docs/reference.md").read_text(), "run make generate"
    assert python("-m", "mssmplus_app", "--bids-exec-spec") == DESCRIPTOR.read_text(), "run make generate"
    assert f"\nversion: {__version__}\n" in (ROOT / "CITATION.cff").read_text()
    assert f"\n## {__version__}" in (ROOT / "CHANGELOG.md").read_text()


def test_the_lock_satisfies_the_project():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    locked = dict(line.split("==") for line in (ROOT / "deploy/requirements.txt").read_text().splitlines()[1:])
    unmet = [each for each in map(Requirement, project["dependencies"]) if locked[each.name] not in each.specifier]
    assert unmet == [], "run make lock"


def test_help_waits_for_no_library():
    code = "import atexit, sys; before = set(sys.modules); atexit.register(lambda: print(*set(sys.modules) - before))"
    text = python("-c", f"{code}; from mssmplus_app.cli import main; main(['--help'])")
    assert {name.split(".")[0] for name in text.splitlines()[-1].split()} - sys.stdlib_module_names == {
        "mssmplus_app",
        "lazy_loader",
    }


def test_boutiques_makes_a_command_that_means_the_same(tmp_path):
    boutiques = pytest.importorskip("boutiques")
    folder = tmp_path / "my data"
    folder.mkdir()
    invocation = {"InputDataset": str(folder), "OutputLocation": str(tmp_path / "out"), "AnalysisLevel": "dataset"}
    invocation |= {"SubjectLabel": ["01", "02"], "Groups": ["mild AD", "CN"], "Fwhm": 7.5, "DryRun": True}

    boutiques.validate(str(DESCRIPTOR))
    command = boutiques.execute("simulate", str(DESCRIPTOR), "-i", json.dumps(invocation)).shell_command

    options = {"participant_label": ("01", "02"), "groups": ("mild AD", "CN"), "fwhm": 7.5, "dry_run": True}
    assert parse(shlex.split(command)[1:]) == Settings(
        bids_dir=folder, output_dir=tmp_path / "out", level="group", **options
    )
    described = json.loads(DESCRIPTOR.read_text())
    assert {"Help", "ToolVersion", "SessionLabel"} <= {each["id"] for each in described["inputs"]}
    assert {each["code"] for each in described["error-codes"]} == set(Exit) - {Exit.OK}


def test_without_a_home_or_a_temporary_folder_shared_memory_serves(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", list)
    isolate()
    assert all(os.environ[name].startswith("/dev/shm") for name in ("TMPDIR", "HOME", "NUMBA_CACHE_DIR"))


def note_threads(folder):
    (folder / "threads").write_text(os.environ["OMP_NUM_THREADS"])


def run_with_plugin(plugin, folder):
    workspace = ClusterWorkspace(folder / "work", plugin_file=folder / "plugin.yml")
    workspace.plugin_file.write_text(f"plugin: {plugin}")
    return workspace.run([Job("job", folder / "job", "1", note_threads)], "Test", memory_gb=1e6)


def test_a_plugins_job_keeps_to_its_own_allocation(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    assert run_with_plugin("Linear", tmp_path) == {} and (tmp_path / "job/threads").read_text() == "1"


@pytest.mark.parametrize(("plugin", "folder", "cause"), [("SLURMGraph", "a", "do not wait"), ("SLURM", "a b", "-w")])
def test_what_nipype_would_break_is_refused(plugin, folder, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")  # so that nothing could be submitted
    (tmp_path / folder).mkdir()
    with pytest.raises(InputError, match=cause):
        run_with_plugin(plugin, tmp_path / folder)


def test_the_slurm_script_gives_each_task_its_people_and_keeps_options_whole(tmp_path):
    programs = {
        "sbatch": 'while [[ $1 == -* ]]; do echo "$1" >>flags; shift; done; SLURM_ARRAY_TASK_ID=1 "$@"; echo "7;name"',
        "apptainer": 'printf "%s\\n" "$@" "$APPTAINERENV_SLURM_CPUS_PER_TASK" >>calls',
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    for label in "abc":
        (tmp_path / f"my data/sub-{label}").mkdir(parents=True)
    variables = {"PATH": f"{tmp_path}:{os.defpath}", "IMAGE": "app.sif", "PER_TASK": "2", "SLURM_CPUS_PER_TASK": "3"}
    command = [ROOT / "deploy/slurm-submit.sh", "my data", "out", "--compute-lgi", "--", "--groups", "it's $AD", "CN"]

    subprocess.run(command, cwd=tmp_path, env=variables, check=True)

    assert {"--array=0-1", "--dependency=afterok:7"} <= set((tmp_path / "flags").read_text().splitlines())
    calls, (labels,) = (tmp_path / "calls").read_text(), tmp_path.glob("out/work/*/labels-*1")
    start = ["app.sif", tmp_path / "my data", tmp_path / "out"]
    for words in (["participant", "--compute-lgi", "--participant-label", labels], ["group", *command[-3:]]):
        assert "\n".join(map(str, [*start, *words, 3])) in calls
    assert labels.read_text() == "sub-c\n"
