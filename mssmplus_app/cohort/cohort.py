"""A cohort: a table of scans, and their features, which are read when they are first needed."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mssmplus_app.cohort.census import Census
from mssmplus_app.cohort.phenotype import FACTS, MEANS, RESERVED, STANDARD, Phenotypes
from mssmplus_app.cohort.store import Store
from mssmplus_app.features import FAMILIES, FeatureSet, union
from mssmplus_app.io.derivatives import LONGITUDINAL, require_output_dir
from mssmplus_app.io.feature_files import ScanFiles, find_features, read_family
from mssmplus_app.io.freesurfer import subjects_dirs
from mssmplus_app.io.selection import IDENTIFYING, select
from mssmplus_app.io.tables import column_key
from mssmplus_app.io.template import Template, find_template
from mssmplus_app.messages import Exit, InputError, count, listing
from mssmplus_app.options import Machine, QuestionOptions, Sources, split_options
from mssmplus_app.work.workspace import Workspace

log = logging.getLogger(__name__)


def load_cohort(
    bids_dir: str | PathLike,
    output_dir: str | PathLike,
    features: str | FeatureSet | Sequence[str | FeatureSet] = "mssmplus",
    fs_subjects_dir: str | PathLike | None = None,
    phenotype: str | PathLike | Sequence[str | PathLike] | None = None,
    *,
    workspace: Workspace | None = None,
    **options: Any,
) -> "Cohort":
    """Find the scans that the participant level has measured, and join the study's tables to them.

    Parameters
    ----------
    bids_dir : path
        The BIDS dataset, or a folder of reconstructions.
    output_dir : path
        Where the participant level wrote the feature files.
    features : str or list of str
        The feature sets that questions are asked of, such as ``"mssmplus"`` or ``"gwc+thickness"``. A scan that
        lacks one of their families is excluded.
    fs_subjects_dir : path, optional
        The folder with the reconstructions and the template, if it is in none of the usual places.
    phenotype : path or list of paths, optional
        Tables whose values come before those of the dataset's own tables.
    workspace : Workspace, optional
        Where and how jobs run. The command passes its own.
    **options
        As the command's options of the same names: ``column`` (a dict), ``exclude``, ``participant_label``,
        ``session_label``, ``space``, ``work_dir``, ``nprocs``, ``mem_gb`` and ``device``.

    Returns
    -------
    Cohort
        Its tables and its maps are read when they are first needed.

    Examples
    --------
    >>> study = mp.load_cohort(bids_dir, output_dir, features="thickness")
    >>> sorted(study.scans["diagnosis"].unique())
    ['AD', 'CN']
    """
    given = {"bids_dir": bids_dir, "output_dir": output_dir, "fs_subjects_dir": fs_subjects_dir, "phenotype": phenotype}
    if bids_dir is None or output_dir is None:
        raise TypeError("load_cohort needs both bids_dir and output_dir.")
    given = {name: value for name, value in (given | options).items() if value is not None}
    where, machine = split_options(given, Sources, Machine)
    sources, means = Sources(**where), Machine(**machine)
    if not (sets := QuestionOptions(features=features).features):  # type: ignore[arg-type]
        raise InputError("features names no feature set. Give one, such as 'mssmplus'.", Exit.USAGE)
    require_output_dir(sources)
    workspace = workspace or Workspace(
        means.work_dir or sources.output_dir / "work", means.nprocs, means.mem_gb, means.device
    )
    cohort = Cohort.of(sources, workspace, sets, sources.output_dir)
    cohort.require(cohort.feature_set)
    return cohort


@dataclass(eq=False, repr=False)
class Cohort:
    """The scans of a study that have feature files. ``load_cohort`` makes one.

    Attributes
    ----------
    scans : DataFrame
        One row for each usable scan.
    excluded : DataFrame
        The other scans and listed people, each with the reason.
    template : Template
        The surfaces on which the maps lie.

    Examples
    --------
    >>> cohort.get_map("thickness").shape == (len(cohort.scans), 2 * 10242)
    True
    """

    sources: Sources
    workspace: Workspace
    feature_sets: tuple[FeatureSet, ...]
    template: Template
    files: Mapping[str, ScanFiles]  # by the scan's name, also of those that the label options pass over
    selected: Sequence[str]
    parent: "Cohort | None" = None  # of the longitudinal stream, which shares the columns that a user adds

    @classmethod
    def of(cls, sources: Sources, workspace: Workspace, sets: tuple[FeatureSet, ...], folder: Path) -> "Cohort":
        space, found = find_features(folder, sources.space)
        scans, skipped = select([each.scan for each in found], sources)
        for line in skipped:
            log.info("Skipped %s", line)
        template, files = find_template(space, subjects_dirs(sources)), {each.scan.name: each for each in found}
        return cls(sources, workspace, sets, template, files, [scan.name for scan in scans])

    def __repr__(self) -> str:
        usable = [each.scan for each in self.files_of(self.selected) if not each.problem(self.feature_set.families)]
        people = count(len({scan.subject for scan in usable}), "person", "people")
        return (
            f"<Cohort: {count(len(usable), 'scan')} of {people} with sound {self.feature_set.name} features on "
            f"{self.template.space}; see .scans and .excluded>"
        )

    @cached_property
    def scans(self) -> pd.DataFrame:
        """One row for each usable scan, ordered by person and visit.

        It has ``diagnosis``, ``age``, ``sex``, ``vendor``, the facts of the scan, and every column of the study's
        tables. A cell that cannot be read is empty, and a warning names it. Questions use the columns that you add or
        change here, and leave out the rows that you drop.

        Examples
        --------
        >>> study = mp.load_cohort(bids_dir, output_dir)
        >>> study.scans["impairment"] = 30 - study.scans["MMSE"]
        >>> mp.ask(study, outcome="impairment").outcome.name
        'impairment'
        """
        return self._as_read.copy()

    @cached_property
    def excluded(self) -> pd.DataFrame:
        """The scans and listed people that no question can use: ``participant_id``, ``session_id`` and ``reason``.

        Examples
        --------
        >>> len(cohort.excluded)
        0
        """
        reasons = self._census.reasons(self.feature_set)[0]
        rows = [(scan.participant_id, scan.session_id, reason) for scan, reason in reasons.items() if reason]
        return pd.DataFrame(rows, columns=["participant_id", "session_id", "reason"])

    def get_map(self, name: str) -> np.ndarray:
        """Read one map of every scan.

        Parameters
        ----------
        name : str
            Such as ``"thickness"``, ``"sulc"`` or ``"gwc_g40_w1000"``.

        Returns
        -------
        ndarray of shape (n_scans, n_vertices)
            A row for each row of ``scans``: the whole left mesh and then the right, unsmoothed, with 0 outside the
            cortex. The row of a scan whose file is missing or damaged is NaN, and a warning names it.

        Examples
        --------
        >>> thickness = cohort.get_map("thickness")
        >>> bool(2 < thickness[thickness > 0].mean() < 3)
        True
        """
        family = next((family for family, each in FAMILIES.items() if name in each.maps), None)
        if family is None:
            known = (each for family in self._present.families for each in FAMILIES[family].maps)
            raise InputError(f"There is no map {name!r}. This cohort has: {listing(known, 40)}.", Exit.USAGE)
        self.require(FeatureSet.of([family]))
        files, cortex = self.files_of(_names(self.scans)), np.concatenate([side.cortex for side in self.template])
        result = np.zeros((len(files), len(cortex)), np.float32)
        maps = np.empty((len(FAMILIES[family].maps), self.template.n_cortex), np.float32)
        for row, each in zip(result, files, strict=True):
            try:
                if family not in each.paths:
                    raise InputError(f"there are no {family} files")
                read_family(each.paths[family], family, self.template, maps)
                row[cortex] = maps[FAMILIES[family].maps.index(name)]
            except InputError as error:
                log.warning("The row of %s is NaN: %s", each.scan.name, error)
                row[:] = np.nan
        return result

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
        sources = replace(self.sources, space=self.template.space)
        return replace(Cohort.of(sources, self.workspace, self.feature_sets, folder), parent=self)

    def files_of(self, names: Iterable[str]) -> list[ScanFiles]:
        return [self.files[name] for name in names]

    def require(self, needed: FeatureSet) -> None:
        """Stop if a family is in no scan at all."""
        if absent := [family for family in needed.families if family not in self._present.families]:
            remedy = "Run the participant level" + " with --compute-lgi" * ("lgi" in absent)
            if {"gwct2", "gwcflair"}.intersection(absent):
                remedy += " on reconstructions that hold that image (see --coregister)"
            choice = f", or choose --features from {self._present.name}" if self._present.families else ""
            raise InputError(
                f"No scan in {self.sources.output_dir} has {', '.join(absent)}. {remedy}{choice}.", Exit.MISSING_INPUT
            )

    def spelt(self, name: str) -> str:
        """A standard value's or a fact's name, whatever its case. ADNIMERGE's ``Hippocampus`` is a column apart."""
        if name == "Hippocampus" and self._census.study.tables.has_adnimerge:
            return name
        return next((each for each in (*STANDARD, *FACTS) if column_key(each) == column_key(name)), name)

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
        own, dropped = self._edits((*STANDARD, *FACTS, *columns))
        faults = dict.fromkeys(dropped, "dropped from Cohort.scans") | dict(faults or {})
        how: dict[str, Any] = {"categories": categories, "diagnoses": diagnoses, "own": own}
        described = self._census.describe(needed, columns, faults, **how)
        table, usable = described.table, described.table["reason"].isna()
        for name in (name for name in columns if name in MEANS and f"{name}_source" not in table):
            lacking = self.files_of(table["scan"][usable & table[name].isna()])
            table[name] = table[name].fillna(table["scan"].map(self.store.means(lacking, MEANS[name])))
        return replace(described, absent=described.absent - {name for name in MEANS if table[name].notna().any()})

    def visits(self, diagnoses: Sequence[str] = ()) -> pd.DataFrame:
        """Every visit that a table or a folder knows, with or without a scan: who, ``years`` and ``diagnosis``."""
        visits = self._census.study.visits(diagnoses)
        for name, column in self._edits(("diagnosis", "years"))[0].items():
            changed = _names(visits).map(dict(zip(self._census.names, column, strict=True)))
            visits[name] = changed.where(changed.notna(), visits[name])
        return visits

    def read(self, names: Collection[str], needed: FeatureSet) -> dict[str, str]:
        """Bring these scans' features into the store, and say which of them prove damaged or a copy of another."""
        files = self.files_of(names)
        self.store.load(files, needed)
        faults, alike = {}, defaultdict(list)
        for each in files:
            if fault := self.store.fault(each, needed):
                faults[each.scan.name] = fault
            else:
                alike[self.store.checksum(each, needed)].append(each.scan)
        copies = [scans for scans in alike.values() if len(scans) > 1]
        return faults | (self._census.copies(copies, "their features are identical") if copies else {})

    @cached_property
    def _present(self) -> FeatureSet:
        return FeatureSet.of(family for each in self.files.values() for family in each.paths)

    @cached_property
    def _census(self) -> Census:
        return Census(self.sources, self.files)

    @cached_property
    def _as_read(self) -> pd.DataFrame:
        names = [
            *self._census.study.tables.column_names,
            *sorted(self.sources.column.keys() - {*IDENTIFYING[0], *IDENTIFYING[1]}),
        ]
        names = [name for name in names if self.spelt(name) == name and name not in RESERVED]
        names = [name for name in names if not (name.endswith("_source") and name[:-7] in (*names, *STANDARD, *FACTS))]
        described = self._census.describe(self.feature_set, names, {}, forgiving=True)
        for note in described.notes:
            log.warning("%s", note)
        shown = dict.fromkeys(["participant_id", "session_id", *STANDARD, *FACTS, *names, "quality"])
        return described.table.loc[described.table["reason"].isna(), list(shown)].reset_index(drop=True)

    def _edits(self, names: Iterable[str]) -> tuple[dict[str, pd.Series], set[str]]:
        """Of these columns, those that a user has added to ``scans`` or changed; and the scans that they dropped."""
        owner = self.parent or self
        if "scans" not in vars(owner):
            return {}, set()
        now, before = (table.set_index(_names(table)) for table in (owner.scans, owner._as_read))
        if not now.index.is_unique:
            twice = listing(now.index[now.index.duplicated()].unique(), 3)
            raise InputError(f"Cohort.scans has several rows for {twice}. Keep one row for each scan.", Exit.USAGE)
        spellings = {column_key(str(column)): column for column in now}
        found = {name: name if name in now else spellings.get(column_key(name)) for name in names}
        changed = {
            name: now[column].reindex(self._census.names).reset_index(drop=True)
            for name, column in found.items()
            if column and not (column in before and now[column].equals(before[column].reindex(now.index)))
        }
        return changed, set(before.index.difference(now.index))


def _names(table: pd.DataFrame) -> pd.Series:
    """Each row's scan, as ``sub-01_ses-A``."""
    return (table["participant_id"] + "_" + table["session_id"]).str.removesuffix("_n/a")
