"""From an output folder to a cohort whose features are in the store."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from mssmplus_app.app.settings import Settings
from mssmplus_app.cohort.roles import Cohort, select_cohort
from mssmplus_app.cohort.store import Store
from mssmplus_app.features import FAMILIES, FeatureSet
from mssmplus_app.io.feature_files import ScanFiles, common_settings, find_features
from mssmplus_app.io.freesurfer import subjects_dirs
from mssmplus_app.io.selection import select
from mssmplus_app.io.template import find_template
from mssmplus_app.messages import Exit, InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Enrolled:
    """``files`` are those of the cohort's ``people``."""

    cohort: Cohort
    files: list[ScanFiles]
    feature_settings: dict[str, Any]


class Enrolment:
    """``options`` are those of ``select_cohort``. With ``widen``, families that every usable scan has are added."""

    def __init__(self, settings: Settings, needed: FeatureSet, *, widen: bool = False, **options: Any) -> None:
        space, found = find_features(settings.output_dir, settings.space)
        scans, skipped = select([each.scan for each in found], settings)
        for line in skipped:
            log.info("Skipped %s", line)
        self.settings, self._options, self._scans = settings, options, scans
        self.files = {each.scan.name: each for each in found}
        _require_families(found, needed, settings)
        self.problems = {each.scan.name: problem for each in found if (problem := each.problem(needed.families))}
        self._selected = self._select()
        used = self._selected.files
        common = (family for family in FAMILIES if all(family in each.paths for each in used))
        self.feature_set = FeatureSet.of(common) if widen else needed
        self.template = find_template(space, subjects_dirs(settings))
        self.store = Store(settings, self.template, self.feature_set)

    def plan(self) -> Enrolled:
        """Who will be used, as far as can be told without reading their maps."""
        enrolled = self._selected
        return replace(
            enrolled, feature_settings=common_settings(enrolled.files, self.feature_set.families, self.template)
        )

    def load(self) -> Enrolled:
        """Read the maps. A scan that proves damaged or a copy gives way, perhaps to another visit of that person."""
        while True:
            enrolled = self.plan()
            self.store.load(enrolled.files)
            faults = self._faults(enrolled.files)
            if not faults:
                break
            for name, fault in faults.items():
                log.warning("Leaving out %s: %s", name, fault)
            self.problems |= faults
            self._selected = self._select()
        checksums = {each.scan.name: self.store.checksum(each) for each in enrolled.files}
        table = enrolled.cohort.table.assign(checksum=enrolled.cohort.table["scan"].map(checksums))
        return replace(enrolled, cohort=replace(enrolled.cohort, table=table))

    def _select(self) -> Enrolled:
        cohort = select_cohort(self._scans, self.settings, self.problems, **self._options)
        known = cohort.table["scan"].map(self.files)
        table = cohort.table.assign(
            quality=known.map(lambda each: each.quality, na_action="ignore"),
            freesurfer_version=known.map(lambda each: each.freesurfer_version, na_action="ignore"),
        )
        cohort = replace(cohort, table=table)
        return Enrolled(cohort, [self.files[name] for name in cohort.people["scan"]], {})

    def _faults(self, files: Sequence[ScanFiles]) -> dict[str, str]:
        faults, first_with = {}, dict[str, str]()
        for each in files:
            name = each.scan.name
            if fault := self.store.fault(each):
                faults[name] = fault
            elif (original := first_with.setdefault(self.store.checksum(each), name)) != name:
                faults[name] = f"duplicate of {original}: their features are identical"
        return faults


def _require_families(found: Sequence[ScanFiles], needed: FeatureSet, settings: Settings) -> None:
    present = FeatureSet.of(family for each in found for family in each.paths)
    if absent := [family for family in needed.families if family not in present.families]:
        remedy = "Run the participant level" + " with --compute-lgi" * ("lgi" in absent)
        choice = "" if settings.model or not present.families else f", or choose --features from {present.name}"
        raise InputError(
            f"No scan in {settings.output_dir} has {', '.join(absent)}. {remedy}{choice}.", Exit.MISSING_INPUT
        )
