"""Whole commands beside those of an earlier release, on the same files and the same cores.

RELEASE is a folder with that release's ``mssmplus_app``, as ``git archive f0d9caa | tar -x -C RELEASE`` makes it. Each
side first runs once on a tiny cohort, so that neither is timed while numba compiles.
"""

import argparse
import re
import shutil
import tempfile
from pathlib import Path

import pandas as pd
from commands import Run, command, group_level
from paper_size import papers_cohort, start_afresh
from timing import markdown

from mssmplus_app.io.template import load_template

UNITS_S = {"seconds": 1, "minutes": 60, "hours": 3600}
SWEEP = "--analyses sweep --models sv-vit linear"


def estimate_s(run: Run) -> int:
    number, unit = re.search(r"Needs about (\d+) (\w+)", run.log).groups()
    return int(number) * UNITS_S[unit]


def side_by_side(work: str, folder: Path, options: str, release: Path, table: str) -> dict[str, str]:
    runs, scores = {}, {}
    for side, package in {"ours": None, "theirs": release}.items():
        start_afresh(folder)
        runs[side] = group_level(folder, f"{options} -w {folder}/work --name {side}", package)
        metrics = pd.read_csv(folder / f"output/group/{side}/{table}/metrics.tsv", sep="\t")
        scores[side] = metrics.query("features == 'mssmplus' and model == 'sv-vit'")["auroc"].item()
        print(f"{work}, {side}: {runs[side].seconds:.0f} s, AUROC {scores[side]:.3f}", runs[side].stages, flush=True)
    ours, theirs = runs.values()
    return {
        "Work": work,
        "The release": f"{theirs.seconds:.0f} s",
        "Now": f"{ours.seconds:.0f} s",
        "Times faster": f"{theirs.seconds / ours.seconds:.1f}",
        "Smoothing and permuting, then and now": f"{theirs.stages['Permuting']} s, {ours.stages['Permuting']} s",
        "Printed estimate": f"{estimate_s(ours)} s",
        "Peak memory": f"{ours.peak_gb:.1f} GB",
        "SV-ViT's AUROC, then and now": f"{scores['theirs']:.3f}, {scores['ours']:.3f}",
    }


def demo_features(folder: Path, people: int) -> Path:
    command(folder / "bids", "--people", people, program="mssmplus-demo")
    command(folder / "bids", folder / "output", "participant", "--space", "fsaverage5")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path)
    parser.add_argument("fsaverage", type=Path, help="FreeSurfer's fsaverage folder")
    parser.add_argument("folder", type=Path, help="as for paper_size.py, whose cohorts are shared")
    parser.add_argument("--people", type=int, nargs="*", default=[300, 2138])
    parser.add_argument("--seed", type=int, default=0, help="of those people")
    parser.add_argument("--sweep", action=argparse.BooleanOptionalAction, default=True)
    arguments, rows = parser.parse_args(), []
    release, template = arguments.release.absolute(), load_template("fsaverage", arguments.fsaverage.absolute())
    with tempfile.TemporaryDirectory() as scratch:
        demo = demo_features(Path(scratch), 80)
        for package in (release, None):
            group_level(demo, "--permutations 199 --models linear --fwhm 45", package)
            shutil.rmtree(demo / "output/work")
        if arguments.sweep:
            rows.append(side_by_side("A sweep with a network, on the demo", demo, SWEEP, release, "sweep"))
    for people in arguments.people:
        folder = papers_cohort(arguments.folder, template, people, arguments.seed)
        rows.append(side_by_side(f"`group`, {people:,} people on fsaverage", folder, "", release, "classification"))
    print(markdown(pd.DataFrame(rows)))


if __name__ == "__main__":
    main()
