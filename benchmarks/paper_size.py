"""The group level from the command line, on simulated people with the vendors, sexes and ages of the paper's cohort.

Each stage is set beside its limit, which is measured in the same run. All 2,138 people take 75 GB in FOLDER.
"""

import argparse
import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from commands import Run, group_level
from timing import duration, markdown, seconds

from mssmplus_app.demo.feature_files import write_cohort
from mssmplus_app.demo.simulation import Scenario, Simulation
from mssmplus_app.io.files import write_table
from mssmplus_app.io.template import Template, load_template
from mssmplus_app.stats.tensors import product

# Vendor, diagnosis, mean and SD of age, women and men: Table 2 of the paper, and 50 more controls of each vendor.
STRATA = [
    ("Siemens", "AD", 76.3, 7.6, 274, 301),
    ("Siemens", "CN", 69.8, 9.0, 684 + 25, 439 + 25),
    ("GE", "AD", 75.3, 8.0, 25, 44),
    ("GE", "CN", 73.2, 7.3, 58 + 25, 45 + 25),
    ("Philips", "AD", 73.7, 7.7, 25, 27),
    ("Philips", "CN", 73.3, 8.2, 43 + 25, 23 + 25),
]
MAPS = "--analyses maps --features thickness gwc mssm mssmplus"
CLASSIFY = "--analyses classify --features mssmplus"
RUNS = {
    "Maps of four sets, from the GIFTI files": MAPS,
    "Then their TFCE": f"{MAPS} --correction tfce",
    "Then the default models on MSSM+, in four folds": CLASSIFY,
    "Then the regional tables": "--analyses regions --features mssmplus",
}
N_MAPS, N_LABELLINGS = 11, 10_001


def papers_people(count: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    rows = [
        (vendor, diagnosis, round(rng.normal(age, sd), 1), sex)
        for vendor, diagnosis, age, sd, women, men in STRATA
        for sex in "F" * women + "M" * men
    ]
    people = pd.DataFrame(rows, columns=["vendor", "diagnosis", "age", "sex"]).sample(count, random_state=0)
    return people.assign(participant_id=[f"sub-{number:04}" for number in range(count)]).reset_index(drop=True)


def papers_cohort(scratch: Path, template: Template, count: int, seed: int = 0) -> Path:
    """A folder with ``bids`` and ``output``, which is written once."""
    folder = scratch.absolute() / f"{count}-people-{seed}"
    if not (folder / "written.txt").exists():
        write_cohort(
            Simulation(template, Scenario(seed=seed), papers_people(count)), folder / "bids", folder / "output"
        )
        (folder / "written.txt").touch()
    return folder


def as_visits(folder: Path, visits: int = 4, most_people: int = 500) -> Path:
    """Links to the same feature files, as yearly visits of fewer people. Only their time is of interest."""
    linked, scans = folder.with_name("visits"), pd.read_csv(folder / "bids/participants.tsv", sep="\t")
    shutil.rmtree(linked, ignore_errors=True)
    person, visit = np.divmod(np.arange(min(len(scans) // visits, most_people) * visits), visits)
    table = scans.iloc[person].assign(session_id=[f"ses-M{12 * each:03}" for each in visit])
    for old, new in zip(scans["participant_id"], table.itertuples(), strict=False):
        (anat := linked / f"output/{new.participant_id}/{new.session_id}/anat").mkdir(parents=True)
        for path in folder.glob(f"output/{old}/anat/*.gii"):
            (anat / path.name.replace(old, f"{new.participant_id}_{new.session_id}")).symlink_to(path)
    write_table(linked / "bids/participants.tsv", table.assign(age=table["age"] + visit))
    (linked / "bids/derivatives").symlink_to(folder / "bids/derivatives")
    return linked


def forget(paths: Sequence[Path]) -> None:
    """Out of the system's cache, so that they must come from the disk."""
    os.sync()
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def reading_s(paths: Sequence[Path]) -> float:
    """To read the files from the disk and do nothing with them, a thread on each core."""

    def read(some: Sequence[Path]) -> None:
        buffer = bytearray(2**22)
        for path in some:
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    forget(paths)
    with ThreadPoolExecutor(threads := torch.get_num_threads()) as pool:
        return seconds(lambda: list(pool.map(read, [paths[first::threads] for first in range(threads)])))


def writing_s(folder: Path, size: int) -> float:
    """Scaled from 4 GB, or less."""
    block, path = np.random.default_rng(0).bytes(2**24), folder / "written"
    count = min(size, 4 * 10**9) // len(block) + 1
    with path.open("wb", buffering=0) as file:
        time_s = seconds(lambda: ([file.write(block) for _ in range(count)], os.fsync(file.fileno())))
    path.unlink()
    return time_s * size / (count * len(block))


def multiplications_a_second() -> float:
    rows, others = torch.randn(2048, 2048), torch.randn(2048, 2048)
    return 2048**3 / seconds(lambda: product(rows, others), 5, warm_up=True)


def limits(folder: Path, template: Template, people: int, maps: Run, models: Run) -> pd.DataFrame:
    files, store = sorted(folder.glob("output/sub-*/anat/*.gii")), sorted(folder.glob("work/store/*/values.f32"))
    store_s, rate = reading_s(store), multiplications_a_second()
    copy_s = reading_s(files) + writing_s(folder, sum(path.stat().st_size for path in store))
    smoothing = maps.stages["Smoothing hemisphere L"] + maps.stages["Smoothing hemisphere R"]
    testing, product_s = maps.stages["Permuting"] - smoothing, N_MAPS * N_LABELLINGS / rate
    rows = [
        ("GIFTI files into the store", maps.stages["Reading features"], "Reading and writing as much", copy_s),
        ("Smoothing", smoothing, "Reading the store", store_s),
        ("Permutations and clusters", testing, "The product at every vertex", template.n_cortex * people * product_s),
        ("The sums of four folds", models.stages["Summing the folds"], "Reading the store", store_s),
    ]
    cells = [(stage, f"{own} s", limit, duration(least), f"{own / least:.2g}") for stage, own, limit, least in rows]
    return pd.DataFrame(cells, columns=["Stage", "Time", "Its limit", "Time at the limit", "Ratio"])


def whole_cohort(folder: Path, template: Template, people: int) -> None:
    common = f"-w {folder}/work --mem-gb 4"
    runs = [group_level(folder, f"{each} {common} --name run{n}") for n, each in enumerate(RUNS.values())]
    rows = [(work, f"{run.seconds:.0f} s", f"{run.peak_gb:.1f} GB") for work, run in zip(RUNS, runs, strict=True)]
    print(markdown(pd.DataFrame(rows, columns=[f"{people:,} people", "Time", "Peak memory"])), end="\n\n", flush=True)
    print(markdown(limits(folder, template, people, runs[0], runs[2])), end="\n\n", flush=True)


def yearly_change(folder: Path) -> None:
    start_afresh(folder)
    linked = as_visits(folder)
    run = group_level(linked, f"--change --analyses maps -w {folder}/work --mem-gb 4")
    print(
        f"Change maps from the GIFTI files: {run.seconds:.0f} s, {run.peak_gb:.1f} GB, {dict(run.stages)}", flush=True
    )


def start_afresh(folder: Path) -> None:
    for part in ("work", "output/group"):
        shutil.rmtree(folder / part, ignore_errors=True)
    forget(list(folder.glob("output/sub-*/anat/*.gii")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fsaverage", type=Path, help="FreeSurfer's fsaverage folder")
    parser.add_argument("folder", type=Path, help="a folder for this alone; its cohort is kept for the next run")
    parser.add_argument("--people", type=int, default=2138)
    parser.add_argument("--parts", nargs="*", choices=("whole", "change"), default=("whole", "change"))
    arguments = parser.parse_args()
    template = load_template("fsaverage", arguments.fsaverage.absolute())
    folder = papers_cohort(arguments.folder, template, arguments.people)
    if "whole" in arguments.parts:
        start_afresh(folder)
        whole_cohort(folder, template, arguments.people)
    if "change" in arguments.parts:
        yearly_change(folder)


if __name__ == "__main__":
    main()
