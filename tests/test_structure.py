"""What CONTRIBUTING.md and docs/architecture.md say of the code."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd

import mssmplus_app

PACKAGE = Path(mssmplus_app.__file__).parent
LAYERS = ["demo", "app", "reports", "models", "maps", "cohort", "measure", "work", "io", "stats", "surface"]
FAMILY = '    "area": Family("Surface area", ("area",), "area", ("area",)),\n'
MODEL = '    "tiny": Model("Tiny net", "tiny:tiny"),\n'
NETWORK = """from torch import nn


def tiny(patches, recipe, channels=1):
    return nn.Sequential(nn.Flatten(), nn.Linear(len(patches) * channels, 1), nn.Flatten(0))
"""
SECTION = '    ("Greeting", "cohort.tsv", lambda results: iter([Text("Hello")])),\n'


def test_imports_run_downward():
    for position, layer in enumerate(LAYERS):
        for path in (PACKAGE / layer).rglob("*.py"):
            imported = set(re.findall(r"from mssmplus_app\.(\w+)", path.read_text()))
            assert not imported & set(LAYERS[:position]), path


def add_line(path, line, before):
    text = path.read_text()
    assert text.count(before) == 1
    path.write_text(text.replace(before, line + before))


def test_a_family_a_network_and_a_section_each_take_one_line(tmp_path):
    package = shutil.copytree(PACKAGE, tmp_path / "mssmplus_app")
    add_line(package / "features.py", FAMILY, '    "lgi": ')
    add_line(package / "recipes.py", MODEL, '    "linear": ')
    add_line(package / "reports/group.py", SECTION, '    ("Methods", ')
    (package / "models/networks/tiny.py").write_text(NETWORK)
    script = """
from mssmplus_app import cli
from mssmplus_app.demo import cli as demo
assert demo.main("bids --people 20 --effect 3".split()) == 0
assert cli.main("bids out participant --space fsaverage5 --nprocs 1".split()) == 0
options = "--features thickness+area --models tiny --baseline none --permutations 99 --nprocs 1"
assert cli.main(f"bids out group {options}".split()) == 0
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)

    run = tmp_path / "out/group/ADvsCN"
    metrics, page = pd.read_csv(run / "classification/metrics.tsv", sep="\t"), (run / "report.html").read_text()
    assert metrics[["features", "model"]].to_numpy().tolist() == [["thickness+area", "tiny"]]
    assert (run / "maps/hemi-L_space-fsaverage5_desc-thickness+area_feature-area_stat-d_statmap.shape.gii").exists()
    assert [text in page for text in ("Tiny net", "surface area", "<h2>Greeting")] == [True] * 3
    assert "Surface area" in (tmp_path / "out/sub-001.html").read_text()
