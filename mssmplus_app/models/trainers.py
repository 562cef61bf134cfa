"""Who trained a saved model, so that it is never tested on them.

A model holds nothing about any person. The runs that trained or adapted it do, in their ``cohort.tsv``, and the model
holds one digest of each such table.
"""

import hashlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from mssmplus_app.cohort.cohort import Cohort
from mssmplus_app.cohort.question import Question
from mssmplus_app.features import FeatureSet
from mssmplus_app.io.files import read_result, write_table
from mssmplus_app.io.origin import image_digests
from mssmplus_app.io.scans import parse_id
from mssmplus_app.io.selection import TRAINING_ROLES

COLUMNS = ["participant_id", "session_id", "role", "checksum"]


def cohort_digest(scans: pd.DataFrame) -> str:
    """One value for all their features together. It tells which ``cohort.tsv`` is theirs, and nothing about anyone."""
    return hashlib.sha256(" ".join(sorted(scans["checksum"].dropna())).encode()).hexdigest()[:24]


def keep_cohort_table(question: Question, folder: Path) -> None:
    """Beside a ``models`` folder, unless it is there. The table of another question's models is kept too."""
    path, digest = folder / "cohort.tsv", cohort_digest(question.scans[question.scans["role"].isin(TRAINING_ROLES)])
    if cohort_digest(_training_rows(path)) != digest:
        write_table(folder / f"cohort-{digest}.tsv" if path.exists() else path, question.table[[*COLUMNS, "reason"]])


@dataclass(frozen=True)
class Trainers:
    """The marks by which they are known. A label is a person only within one output folder."""

    labels: list[str]  # of those who trained it in this output folder
    scans_elsewhere: list[str]
    checksums: list[str]  # of each family of each scan
    images: list[str]  # the digests of their T1w images, which another reconstruction does not change

    @classmethod
    def find(cls, model_folder: Path, digests: Collection[str], output_dir: Path) -> "Trainers":
        """From the run that holds the model, and from runs with these ``digests`` beside it or in the output."""
        own_run, output = model_folder.resolve().parent.parent, output_dir.resolve()
        beside = own_run.parent.glob("*") if own_run.parent.name == "group" else ()
        found = cls([], [], [], [])
        runs = {own_run, *output.glob("group/*"), *beside}
        tables = {path: _training_rows(path) for run in runs for path in run.glob("cohort*.tsv")}
        named = {path for path, rows in tables.items() if cohort_digest(rows) in digests}
        own = {path for path in tables if path.parent == own_run}
        for path in sorted(named if named & own else named | own):  # a model of format 1 names no table
            run, rows = path.parent, tables[path]
            scans = list(map(parse_id, rows["participant_id"], rows["session_id"].fillna("")))
            if run.is_relative_to(output):
                found.labels.extend(rows["participant_id"])
            else:
                found.scans_elsewhere.extend(scan.name for scan in scans)
            found.checksums.extend(rows["checksum"].dropna().str.split("-").explode())
            found.images.extend(image for scan in scans for image in image_digests(run.parent.parent, scan))
        return found

    def among(self, cohort: Cohort, names: Iterable[str], needed: FeatureSet) -> set[str]:
        """The people of these scans who trained the model, with one of them or at another visit."""
        if not self.checksums:
            return set(self.labels)
        files = cohort.files_of(names)
        people, checksums, images = {each.scan.subject for each in files}, set(self.checksums), set(self.images)
        namesakes = cohort.files_of(
            set(self.scans_elsewhere) & cohort.files.keys() - {each.scan.name for each in files}
        )
        files += [each for each in namesakes if each.scan.subject in people and each.paths.keys() >= {*needed.families}]
        cohort.store.load(files, needed)
        return set(self.labels) | {
            each.scan.participant_id
            for each in files
            if checksums.issuperset(cohort.store.checksum(each, needed).split("-"))
            or images.intersection(image_digests(cohort.sources.output_dir, each.scan))
        }


def _training_rows(path: Path) -> pd.DataFrame:
    try:
        table = read_result(path)[COLUMNS]
    except (OSError, ValueError, KeyError):  # no table of a run
        return pd.DataFrame(columns=COLUMNS, dtype=object)
    return table[table["role"].isin(TRAINING_ROLES)]
