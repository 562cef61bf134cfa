"""Every scan and person of a study, with what their files record, so that no one vanishes in silence."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import pandas as pd

from mssmplus_app.cohort.phenotype import MEANS, Phenotypes, Study
from mssmplus_app.cohort.records import ELSEWHERE, RANK, SCANS, SESSIONS, Source, StudyTables
from mssmplus_app.cohort.values import nominal_tesla, vendor_of
from mssmplus_app.features import FeatureSet
from mssmplus_app.io.bids import list_scans, t1w_metadata
from mssmplus_app.io.feature_files import ScanFiles
from mssmplus_app.io.freesurfer import Reconstructions, holds_reconstructions, name_reconstructions, subjects_dirs
from mssmplus_app.io.origin import image_digests
from mssmplus_app.io.scans import Scan, Subjects, natural
from mssmplus_app.io.selection import (
    read_exclusions,
    requested_sessions,
    requested_subjects,
    require_same_spelling,
    scan_of,
)
from mssmplus_app.io.volumes import VOLUMES, read_volumes
from mssmplus_app.messages import InputError, listing
from mssmplus_app.options import Sources

SCANNER_KEYS = ("Manufacturer", "ManufacturersModelName", "MagneticFieldStrength", "DeviceSerialNumber")
MOST_COPIES = 4  # an image under more labels than this is a placeholder for images that were left behind


class Census:
    """Lists the dataset and reads its tables, once. ``files`` are the scans' feature files, by the scan's name."""

    def __init__(self, sources: Sources, files: Mapping[str, ScanFiles]) -> None:
        self.sources, self.files = sources, files
        self._subjects, measured = requested_subjects(sources), [each.scan for each in files.values()]
        self._listed = list_scans(sources.bids_dir, sorted(self._subjects) or None)
        folders = {scan: bool(scan.images) for scan in self._listed if scan.images or scan.session}
        folders |= dict.fromkeys(measured, True)
        known = {scan.subject for scan in folders}
        folders |= {Scan(scan.subject): False for scan in self._listed if scan.subject not in known}
        tables = StudyTables(sources, folders, is_whole=not self._subjects)
        for source in tables.given:
            _require_match(tables, source)
        scans = {visit: Scan(scan.subject, scan.session) for scan, visit in tables.visits.items()}
        self.scans: list[Scan] = []
        for subject in sorted(tables.people, key=lambda subject: (natural(subject), subject)):
            visits = tables.people[subject].visits
            scanned = [scans[visit] for visit in visits if visit.is_scanned]
            self.scans += scanned or [next(scans[visit] for visit in visits if visit in scans)]
        self.names = [scan.name for scan in self.scans]
        self._faulty_sidecars: dict[Scan, InputError] = {}
        self.study = Study(tables, self.scans, self._facts)

    def describe(self, needed: FeatureSet, columns: Sequence[str], faults: Mapping[str, str], **how: Any) -> Phenotypes:
        """``Study.describe`` for everyone, with each one's ``reason``."""
        reasons, notes = self.reasons(needed, faults)
        used, tables = [scan for scan, reason in reasons.items() if not reason], self.study.tables
        described = self.study.describe(columns, [not reason for reason in reasons.values()], **how)
        unreadable = (tables.unreadable.get(scan.subject) or self._faulty_sidecars.get(scan) for scan in used)
        if error := next(filter(None, unreadable), None):
            raise error
        _require_spelling(tables, {scan.subject for scan in used})
        notes = [*notes, *described.notes, *_notes_on_gaps(tables, used)]
        known = [self.files.get(name) for name in self.names]
        own = {
            "reason": pd.Series(list(reasons.values()), dtype=object),
            "scan": self.names,
            "quality": [each and each.quality for each in known],
            "freesurfer_version": [each and each.freesurfer_version for each in known],
        }
        users = set(described.table) - described.absent  # a user's column of the same name wins
        table = described.table.assign(**{name: column for name, column in own.items() if name not in users})
        return replace(described, table=table, notes=tuple(notes))

    def reasons(
        self, needed: FeatureSet, faults: Mapping[str, str] | None = None
    ) -> tuple[dict[Scan, str | None], list[str]]:
        """For everyone in order, why they are excluded whatever their values are, or None; and notes."""
        excluded, notes = self._exclusions
        sessions, reasons = requested_sessions(self.sources), dict[Scan, str | None]()
        for scan, name in zip(self.scans, self.names, strict=True):
            is_scanned = self.study.tables.visits[scan].is_scanned
            if self._subjects and scan.subject not in self._subjects:
                reasons[scan] = "not in --participant-label"
            elif sessions and is_scanned and scan.session not in sessions:
                reasons[scan] = "not in --session-label"
            elif scan in excluded:
                reasons[scan] = "listed in --exclude"
            elif name in self.files:
                reasons[scan] = self.files[name].problem(needed.families)
            else:
                reasons[scan] = (
                    "no features; run the participant level" if is_scanned else "no T1w image and no features"
                )
        groups = ([scan for scan in scans if not reasons[scan]] for scans in self._same_images)
        faults = self.copies([scans for scans in groups if scans[1:]], "their T1w image is the same") | dict(
            faults or {}
        )
        for scan, name in zip(self.scans, self.names, strict=True):
            reasons[scan] = reasons[scan] or faults.get(name)
        return reasons, notes

    def copies(self, groups: Sequence[Sequence[Scan]], evidence: str) -> dict[str, str]:
        """Reasons by the scan's name, for groups that each hold one scan under several labels.

        The first label stands for the person. If the copies differ in diagnosis, no label can be trusted.
        """
        if not groups:
            return {}
        diagnoses, own_scans = dict(zip(self.scans, self.study.diagnoses, strict=True)), defaultdict(list)
        for scan in self.scans:
            own_scans[scan.subject].append(scan)
        reasons: dict[str, str] = {}
        for original, *others in groups:
            scans = [original, *others]
            namesakes = [scan.subject for scan in others if scan.subject != original.subject]
            if len({diagnoses[scan] for scan in scans} - {None}) > 1:
                named = listing(f"{scan.name} ({diagnoses[scan] or 'no diagnosis'})" for scan in scans)
                reason = f"conflict: duplicates with different diagnoses, {named}; {evidence}"
                people = [original.subject, *namesakes] if namesakes else []
                reasons |= {
                    scan.name: reason for scan in (*scans, *(each for one in people for each in own_scans[one]))
                }
                continue
            reasons = {scan.name: f"duplicate of {original.name}: {evidence}" for scan in others} | reasons
            reason = f"the same person as {original.participant_id}, since another scan is a duplicate"
            reasons = {scan.name: reason for subject in namesakes for scan in own_scans[subject]} | reasons
        return reasons

    @cached_property
    def _exclusions(self) -> tuple[set[Scan], list[str]]:
        return read_exclusions(self.sources, self.scans)

    @cached_property
    def _same_images(self) -> list[list[Scan]]:
        sharing = defaultdict(list)
        for scan, name in zip(self.scans, self.names, strict=True):
            for digest in set(image_digests(self.sources.output_dir, scan)) if name in self.files else ():
                sharing[digest].append(scan)
        most = MOST_COPIES if len(sharing) > 1 else 2
        return [scans for scans in sharing.values() if 1 < len(scans) <= most]

    def _facts(self, scan: Scan) -> dict[str, Any]:
        """From the image's sidecar, and from the features', which a scan of another dataset brings along."""
        if not self.study.tables.visits[scan].is_scanned:
            return {}
        if (files := self.files.get(scan.name)) and "Volumes" not in files.record:
            files.recovered.update(self._from_reconstruction(scan, files.freesurfer_version))
        record = files.record if files else {}
        try:
            image = t1w_metadata(self.sources.bids_dir, scan)
            record = record | {key: image[key] for key in SCANNER_KEYS if _text(image.get(key))}
        except InputError as error:
            self._faulty_sidecars[scan] = error
        maker, version = _text(record.get("Manufacturer")), record.get("FreeSurferVersion")
        software = _text(record.get("Software")) or (version and f"FreeSurfer {version}")
        return {
            "vendor": maker and (vendor_of(maker) or maker),
            "field_strength": nominal_tesla(str(record.get("MagneticFieldStrength"))),
            "scanner": _text(record.get("ManufacturersModelName")),
            "serial": _text(record.get("DeviceSerialNumber")),
            "software": software and re.sub(r"( \d+)\..*", r"\1", software),
            "voxel_mm": record.get("VoxelSize"),
            "surface_holes": record.get("Quality", {})
            .get("Figures", {})
            .get("SurfaceHoles", record.get("SurfaceHoles")),
            **{name: (record.get("Volumes") or {}).get(name) for name in VOLUMES},
            **{name: (record.get("Means") or {}).get(family) for name, family in MEANS.items()},
        }

    def _from_reconstruction(self, scan: Scan, version: str | None) -> dict[str, Any]:
        """What the sidecars of version 0.2.0, and files made elsewhere, do not record."""
        with suppress(InputError, KeyError):  # a folder that cannot be told from another gives no facts
            if found := self._reconstructions.find(scan):
                made_by = {"Software": found.software, "FreeSurferVersion": version or found.version}
                return made_by | {"Volumes": read_volumes(found.folder), "SurfaceHoles": found.surface_holes}
        return {}

    @cached_property
    def _reconstructions(self) -> Reconstructions:
        root, imaged = self.sources.bids_dir, {scan: scan for scan in self._listed if scan.images}
        # Features show that a visit had an image, also where only the derivatives were copied.
        visits = [imaged.get(scan) or replace(scan, images=(root,)) for scan in self.scans]
        named = name_reconstructions(root) if holds_reconstructions(root) else {}
        return Reconstructions(subjects_dirs(self.sources), set(self.study.tables.people), visits, named)


def _require_spelling(tables: StudyTables, subjects: Collection[str]) -> None:
    for source, lines in tables.lines.items():
        if source.kind != ELSEWHERE:
            require_same_spelling(source.path, lines, subjects, tables.subjects.known)


def _require_match(tables: StudyTables, source: Source) -> None:
    """Stop at a --phenotype table that describes no scan, unless it lists later visits of the scanned people."""
    scans = [scan for scan, visit in tables.visits.items() if visit.is_scanned]
    subjects, examples = {scan.subject for scan in scans}, listing((scan.name for scan in scans), 3)
    require_same_spelling(source.path, tables.lines[source], subjects, tables.subjects.known)
    matched = subjects.intersection(tables.lines[source])
    if not (matched or tables.is_whole):  # it may describe the people who were not selected
        everyone = Subjects({scan.subject for scan in list_scans(tables.sources.bids_dir)})
        matched = {scan_of(row, "", everyone)[0] for row in source.rows}.intersection(everyone.known)
    if not matched:
        raise InputError(
            f"{source.path} matches no one. It names {listing((row.identifier for row in source.rows), 3)}, and the "
            f"scans are {examples}. Correct the identifiers, or name their column with --column participant_id=COLUMN."
        )
    people = [tables.people[subject] for subject in sorted(matched)] if tables.is_whole else []
    reached = [visit for each in people for visit in each.visits if source in each.sources_of(visit)]
    if reached and not any(visit.is_scanned or visit.years > 0 for visit in reached):
        labels = listing(dict.fromkeys(visit.session or "at other dates" for visit in reached))
        raise InputError(
            f"{source.path} matches no scan. Its visits are {labels}, and the scans are {examples}. Give the visits "
            "the folders' labels, or name their column with --column session_id=COLUMN."
        )


def _notes_on_gaps(tables: StudyTables, used: Iterable[Scan]) -> list[str]:
    """Which scans a table passes over. A misspelt session would otherwise take other values unnoticed."""
    gaps, assumed, given = defaultdict(list), [], tables.given
    for scan in used:
        person, visit = tables.people[scan.subject], tables.visits[scan]
        own = person.sources_of(visit)
        if not scan.session and visit.is_baseline and len(person.visits) > 1:
            assumed.append(scan.name)
        for source in sorted(person.visit_sources.union(given if own.isdisjoint(given) else ()) - own, key=RANK):
            if source.kind not in (SCANS, ELSEWHERE):
                gaps["The person's sessions.tsv" if source.kind == SESSIONS else source.path.name].append(scan.name)
    notes = [f"{table} has no row for {listing(names, 4)}." for table, names in gaps.items()]
    note = f"These scans have no session, so each is taken as its person's baseline visit: {listing(assumed, 4)}."
    return notes + [note] * bool(assumed)


def _text(value: Any) -> str | None:
    text = " ".join(str(value or "").split())
    return None if text.lower() in ("", "n/a") else text
