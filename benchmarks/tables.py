"""Time the way from a table like ADNIMERGE to a cohort: 2,000 people, 16,000 rows and 115 columns, all made up."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from timing import duration, markdown

import mssmplus_app as mp
from mssmplus_app.demo.template import write_template
from mssmplus_app.io.derivatives import feature_name
from mssmplus_app.io.scans import Scan

PEOPLE, MONTHS, COLUMNS = 2000, (0, 6, 12, 18, 24, 36, 48, 60), 115


def made_up_table(rng: np.random.Generator) -> pd.DataFrame:
    person, months = np.repeat(np.arange(PEOPLE), len(MONTHS)), np.tile(MONTHS, PEOPLE)
    days = rng.integers(4000, size=PEOPLE)[person] + np.round(months * 30.44)
    table = pd.DataFrame(
        {
            "PTID": [f"{each % 59:03}_S_{each + 1000}" for each in person],
            "VISCODE": [f"m{month:02}" if month else "bl" for month in months],
            "SITE": person % 59,
            "EXAMDATE": pd.Timestamp("2006-01-01") + pd.to_timedelta(days, "D"),
            "DX_bl": np.array(["CN", "LMCI", "AD"])[person % 3],
            "AGE": rng.uniform(55, 90, PEOPLE).round(1)[person],
            "PTGENDER": np.array(["Female", "Male"])[person % 2],
            "DX": np.array(["CN", "MCI", "Dementia"])[person % 3],
            "Years_bl": months / 12,
        }
    )
    scores = pd.DataFrame(rng.normal(10, 3, (len(table), COLUMNS - table.shape[1])).round(3)).add_prefix("score")
    return table.join(scores.mask(rng.random(scores.shape) < 0.4))


def cpu_time(work: Callable[[], object]) -> str:
    started = time.process_time()
    work()
    return duration(time.process_time() - started)


def main(root: Path) -> None:
    table, path = made_up_table(np.random.default_rng(100)), root / "ADNIMERGE.csv"
    table.to_csv(path, index=False)
    write_template(root / "bids/derivatives/freesurfer")
    for identifier in table["PTID"].unique():  # no map is read, so the feature files can be empty
        scan = Scan(f"ADNI{identifier.replace('_', '')}", "M000")
        scan.anat_dir(root / "out").mkdir(parents=True)
        for hemi in "LR":
            (scan.anat_dir(root / "out") / feature_name(scan, hemi, "fsaverage5", "thickness")).touch()
    cohort, ask = mp.load_cohort(root / "bids", root / "out", "thickness", phenotype=path), mp.ask
    steps = {
        "pandas reads the file, and joins nothing": lambda: pd.read_csv(path),
        "Read the table, match its rows and time every visit": lambda: cohort.excluded,
        "The first question": lambda: ask(cohort, groups=("AD", "CN")),
        "Another question": lambda: ask(cohort, outcome="score0"),
        "Cohort.scans, with every column": lambda: cohort.scans,
    }
    rows = [(name, cpu_time(work)) for name, work in steps.items()]
    print(markdown(pd.DataFrame(rows, columns=["Work", "Processor time"])))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
