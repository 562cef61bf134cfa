"""A cohort: a table of scans, and their features, which are read when they are first needed."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mssmplus_app.cohort.census import account_for
from mssmplus_app.cohort.phenotype import Phenotypes, describe_from, open_records
from mssmplus_app.cohort.store import Store
from mssmplus_app.features import FAMILIES, FeatureSet, union
from mssmplus_app.io.feature_files import ScanFiles, find_features
from mssmplus_app.io.freesurfer import subjects_dirs
from mssmplus_app.io.selection import requested_subjects, select
from mssmplus_app.io.template import Template, find_template
from mssmplus_app.messages import Exit, InputError
from mssmplus_app.options import Machine, QuestionOptions, Sources, split_options
from mssmplus_app.work.workspace import Workspace

log = logging.getLogger(__name__)

LONGITUDINAL = "longitudinal"  # the folder of OUTPUT_DIR with the features of FreeSurfer's longitudinal stream
FACTS = ("site", "field_strength", "scanner", "software", "years", "hippocampus")


def load_cohort(
    bids_dir: str | PathLike,
    output_dir: str | PathLike,
    features: str | FeatureSet | Sequence[str | FeatureSet] = "mssmplus",
    *,
    workspace: Workspace | None = None,
    **options: Any,
) -> "Cohort":
    """Find the scans that the participant level has measured, and join the study's tables to them."""
    where, machine = split_options(options | {"bids_dir": bids_dir, "output_dir": output_dir}, Sources, Machine)
    sources, means = Sources(**where), Machine(**machine)
    workspace = workspace or Workspace(
        means.work_dir or sources.output_dir / "work", means.nprocs, means.mem_gb, means.device
    )
    cohort = Cohort.of(sources, workspace, QuestionOptions(features=features).features or (), sources.output_dir)  # type: ignore[arg-type]
    cohort.require(cohort.feature_set)
    return cohort


@dataclass(frozen=True, eq=False, repr=False)
class Cohort:
    """The scans of a study that have feature files. ``load_cohort`` makes one."""

    sources: Sources
    workspace: Workspace
    feature_sets: tuple[FeatureSet, ...]
    template: Template
    files: Mapping[str, ScanFiles]  # by the scan's name, also of those that the label options pass over
    selected: Sequence[str]

    @classmethod
    def of(cls, sources: Sources, workspace: Workspace, sets: tuple[FeatureSet, ...], folder: Path) -> "Cohort":
        space, found = find_features(folder, sources.space)
        scans, skipped = select([each.scan for each in found], sources)
        for line in skipped:
            log.info("Skipped %s", line)
        template, files = find_template(space, subjects_dirs(sources)), {each.scan.name: each for each in found}
        return cls(sources, workspace, sets, template, files, [scan.name for scan in scans])

    @property
    def feature_set(self) -> FeatureSet:
        return union(self.feature_sets)

    @cached_property
    def store(self) -> Store:
        return Store(self.workspace, self.template)

    @cached_property
    def longitudinal(self) -> "Cohort | None":
        """The same study as FreeSurfer's longitudinal stream gives it, if that was measured."""
        folder = self.sources.output_dir / LONGITUDINAL
        if not any(folder.glob(f"sub-*/ses-*/anat/*_space-{self.template.space}_*")):
            return None
        return Cohort.of(replace(self.sources, space=self.template.space), self.workspace, self.feature_sets, folder)

    @cached_property
    def scans(self) -> pd.DataFrame:
        """One row for each usable scan."""
        table = self.census(self.feature_set).table
        return table[table["reason"].isna()].drop(columns="reason").reset_index(drop=True)

    def get_map(self, name: str) -> np.ndarray:
        """One map of every scan, as (n_scans, n_vertices): the whole left mesh and then the right."""
        family = FeatureSet.of(family for family, each in FAMILIES.items() if name in each.maps)
        files = self.files_of(self.scans["scan"])
        self.store.load(files, family)
        values = self.store.features(files, family)[:][:, family.maps.index(name)]
        return np.concatenate(list(self.template.to_meshes(values).values())).T

    def files_of(self, names: Collection[str]) -> list[ScanFiles]:
        return [self.files[name] for name in names]

    def require(self, needed: FeatureSet) -> None:
        """Stop if a family is in no scan at all."""
        present = FeatureSet.of(family for each in self.files.values() for family in each.paths)
        if absent := [family for family in needed.families if family not in present.families]:
            remedy = "Run the participant level" + " with --compute-lgi" * ("lgi" in absent)
            choice = f", or choose --features from {present.name}" if present.families else ""
            raise InputError(
                f"No scan in {self.sources.output_dir} has {', '.join(absent)}. {remedy}{choice}.", Exit.MISSING_INPUT
            )

    def census(
        self,
        needed: FeatureSet,
        columns: Sequence[str] = (),
        *,
        categories: Collection[str] = (),
        diagnoses: Sequence[str] = (),
        faults: Mapping[str, str] | None = None,
    ) -> Phenotypes:
        """Every scan and listed person in the order of visits, with the standard values, the facts and ``columns``.

        The table's ``reason`` says why a row cannot be used whatever is asked; ``faults`` add such reasons by the
        scan's name. ``categories`` stay text even if they are digits, and ``diagnoses`` are the values asked about.
        """
        problems = {name: problem for name, each in self.files.items() if (problem := each.problem(needed.families))}
        records = open_records(self.sources, [*columns, *FACTS, "acq_time"], diagnoses)
        scans = [each.scan for each in self.files_of(self.selected)]
        reasons, notes = account_for(scans, records.subjects, self.sources, problems | dict(faults or {}))
        if subjects := requested_subjects(self.sources):
            records.ignored = {scan.subject for scan in reasons} - subjects
        described = describe_from(records, list(reasons), categories, {scan for scan in reasons if reasons[scan]})
        known = [self.files.get(scan.name) for scan in reasons]
        table = described.table.assign(
            reason=pd.Series(list(reasons.values()), dtype=object),
            scan=[scan.name for scan in reasons],
            quality=[each and each.quality for each in known],
            freesurfer_version=[each and each.freesurfer_version for each in known],
        )
        dates = pd.to_datetime(table.pop("acq_time").astype(object), format="ISO8601", errors="coerce")
        since = (dates - dates.groupby(table["participant_id"]).transform("min")).dt.days / 365.25
        months = table["session_id"].str.extract(r"^ses-M(\d+)$")[0].astype(float)
        table = table.drop(columns="acq_time_source").assign(years=table["years"].fillna(since).fillna(months / 12))
        unasked = {f"No table has a column {name}." for name in (*FACTS, "acq_time")}
        return replace(described, table=table, notes=tuple(n for n in (*notes, *described.notes) if n not in unasked))

    def visits(self, diagnoses: Sequence[str] = ()) -> pd.DataFrame:
        """Every visit that a table or a folder knows, with or without a scan: who, ``years`` and ``diagnosis``."""
        table = self.census(self.feature_set, diagnoses=diagnoses).table
        return table[["participant_id", "session_id", "years", "diagnosis"]]

    def read(self, names: Collection[str], needed: FeatureSet) -> dict[str, str]:
        """Bring these scans' features into the store, and say which of them prove damaged or a copy of another."""
        files = self.files_of(names)
        self.store.load(files, needed)
        faults, first_with = {}, dict[str, str]()
        for name, each in zip(names, files, strict=True):
            if fault := self.store.fault(each, needed):
                faults[name] = fault
            elif (original := first_with.setdefault(self.store.checksum(each, needed), name)) != name:
                faults[name] = f"duplicate of {original}: their features are identical"
        return faults
