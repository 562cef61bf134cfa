"""The manual's examples, run as they are written."""

import re
import runpy
import shlex
from pathlib import Path

import pandas as pd

from mssmplus_app import cli
from mssmplus_app.demo import cli as demo

DOCS = Path(__file__).parents[2] / "docs"


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def run_commands(text, *options):
    for line in "".join(blocks(text, "sh")).replace("\\\n", "").splitlines():
        program, *words = shlex.split(line)
        assert (demo.main(words) if program == "mssmplus-demo" else cli.main([*words, "--nprocs", "1", *options])) == 0


def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_commands((DOCS / "tutorial.md").read_text())
    named = re.findall(r"`((?:out|scored)/[^`]+)`", (DOCS / "tutorial.md").read_text())
    assert len(named) >= 5
    assert "These people are simulated" in Path("out/group/ADvsCN/report.html").read_text()
    assert [name for name in named if not Path(name).exists()] == []


def test_the_other_questions(make_lab, tmp_path, monkeypatch, no_report):
    lab = make_lab(["thickness"], people=150, mci_share=0.4, converters=0.6, visits=5, effect=3, yearly_change=0.4)
    monkeypatch.chdir(tmp_path)
    Path("study").symlink_to(lab.bids)
    Path("out").symlink_to(lab.output)
    Path("quick.toml").write_text("[networks]\nepochs = 1\n")
    page = (DOCS / "questions.md").read_text().replace("mssmplus_sv-vit", "thickness_sv-vit")

    run_commands(
        page, *["--features", "thickness", "--models", "sv-vit", "--config", "quick.toml", "--permutations", "99"]
    )

    runs = {path.name: path for path in Path("out/group").iterdir() if path.is_dir()}
    assert set(re.findall(r"(?m)\| `([^` ]+)` \|$", page)) - {"ADvsCN"} <= set(runs)
    metrics = {
        name: pd.read_csv(table, sep="\t").iloc[0]
        for name, run in runs.items()
        if (table := run / "classification/metrics.tsv").exists()
    }
    assert min(metrics[name].r for name in ("MMSE", "CN-MCI-AD")) > 0.5
    assert metrics["foreseen"].n == metrics["MCItoAD3y"].n  # no converter trained the model of AD
    assert "ADvsCN_by-APOE4" not in metrics


def test_a_whole_study_in_python_equals_the_command(make_lab, tmp_path, monkeypatch, no_report):
    lab = make_lab(people=40, effect=3)
    monkeypatch.setattr("sys.argv", ["", str(lab.bids), str(lab.output), str(tmp_path)])
    runpy.run_path(DOCS.parent / "examples/whole_study.py")
    assert cli.main([str(lab.bids), str(lab.output), "group", "--permutations", "999", "-w", str(tmp_path / "w")]) == 0

    ours = sorted(
        path.relative_to(tmp_path) for path in tmp_path.glob("[!w]*/**/*.*") if path.suffix in (".tsv", ".gii")
    )
    assert len(ours) > 50 and (tmp_path / "study.png").stat().st_size > 50_000
    run = lab.output / "group/ADvsCN"
    assert [name for name in ours if (tmp_path / name).read_bytes() != (run / name).read_bytes()] == []


def test_the_python_example():
    (example,) = blocks((DOCS / "python.md").read_text(), "python")
    exec(example, names := {})
    assert names["found"].mean() < 0.25
