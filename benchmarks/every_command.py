"""Each command and analysis, whole, on a small and a large simulated cohort with up to four visits, on fsaverage5."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from commands import Run, command, group_level
from simulated import demo_template
from timing import markdown

from mssmplus_app.demo.feature_files import write_cohort
from mssmplus_app.demo.simulation import Scenario, Simulation

LINEAR = "--features mssmplus --models linear"
# In turn, on one work folder. The default run reads the features; {model} is the default run's SV-ViT.
GROUP = {
    "`group --dry-run`": "--dry-run",
    "`group`": "--name default",
    "The same again": "--name default",
    "`maps --correction tfce`": "--analyses maps --correction tfce",
    "`regions`": "--analyses regions",
    "`--outcome MMSE`": "--outcome MMSE",
    "`--interaction APOE4`": "--interaction APOE4",
    "`--change`": "--change",
    "`--converts MCI AD`": "--converts MCI AD --within 2",
    "`classify --leave-out site`, `linear`": f"--analyses classify {LINEAR} --leave-out site",
    "`classify --harmonize site`, `linear`": f"--analyses classify {LINEAR} --harmonize site",
    "`sweep`": "--analyses sweep --seed 1",
    "`ablation`, `linear`": f"--analyses ablation {LINEAR} --seed 2",
    "`vendors`, `linear`": f"--analyses vendors {LINEAR} --groups AD MCI,CN",
    "`group --model`, every visit": "--model {model}",
}

# The default run's analyses, with a work folder of their own.
FROM_PYTHON = """
import sys, mssmplus_app as mp
cohort = mp.load_cohort(*sys.argv[1:3], ["mssmplus", "thickness"], work_dir=sys.argv[3])
question = mp.ask(cohort)
for analysis in (mp.map_effect, mp.cross_validate, mp.tabulate_regions):
    analysis(question).save(sys.argv[3])
"""


def runs(folder: Path, people: int, seed: int) -> Iterator[tuple[str, Run]]:
    scenario = Scenario(people=people, mci_share=0.4, converters=0.6, visits=4, sites=6, seed=seed, world=seed)
    simulation = Simulation(demo_template(), scenario)
    write_cohort(simulation, folder / "bids", folder / "output", volumes=True)
    model, scans = folder / "output/group/default/models/mssmplus_sv-vit", people // 10
    for number, (work, options) in enumerate(GROUP.items()):
        yield work, group_level(folder, f"--name run{number} {options.format(model=model)}")
    paths = (folder / name for name in ("bids", "output", "python"))
    yield "The default analyses from Python, without a report", command("-c", FROM_PYTHON, *paths, program="python")
    participant = folder / "demo", folder / "scans", "participant", "--space", "fsaverage5"
    yield "`mssmplus-demo`, a tenth of the people", command(folder / "demo", "--people", scans, program="mssmplus-demo")
    yield "`participant` on those", command(*participant)
    yield "Then with `--model`", command(*participant, "--model", model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--people", type=int, nargs="+", default=[150, 600])
    parser.add_argument("--seed", type=int, default=808)
    arguments, columns = parser.parse_args(), {}
    for people in arguments.people:
        with tempfile.TemporaryDirectory() as scratch:
            own = runs(Path(scratch), people, arguments.seed)
            columns[f"{people:,} people"] = {work: f"{run.seconds:.1f} s, {run.peak_gb:.1f} GB" for work, run in own}
    print(markdown(pd.DataFrame(columns).reset_index(names="Command")))


if __name__ == "__main__":
    main()
