"""The participant level: every selected scan becomes a chain of steps. One bad scan stops no other."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from mssmplus_app.app.reconall import FINISHED, Coregistration, ReconAll
from mssmplus_app.app.scan import Measurement, Page, has_computed_lgi, input_digests, withdraw_outdated
from mssmplus_app.app.settings import Settings
from mssmplus_app.io.bids import find_scans, t1w_metadata
from mssmplus_app.io.derivatives import (
    LONGITUDINAL,
    describe_output,
    feature_name,
    read_record,
    require_output_dir,
    sidecar_of,
)
from mssmplus_app.io.freesurfer import REQUIRED, Reconstruction, Reconstructions
from mssmplus_app.io.origin import Origin
from mssmplus_app.io.scans import Scan
from mssmplus_app.io.template import Template, find_template
from mssmplus_app.messages import Exit, InputError, count, listing, progress
from mssmplus_app.reports.index import write_index
from mssmplus_app.work import resources as costs
from mssmplus_app.work.jobs import Digests
from mssmplus_app.work.workspace import Step, steps_left

log = logging.getLogger(__name__)
SCANNER_KEYS = ("Manufacturer", "ManufacturersModelName", "MagneticFieldStrength", "InstitutionName")


def run_participant_level(settings: Settings) -> Exit:
    require_output_dir(settings, for_scans=True)
    if settings.model:
        settings = settings.for_model()
    scans, skipped, reconstructions = find_scans(settings)
    for line in skipped:
        log.info("Skipped %s", line)
    run = ParticipantRun(settings, reconstructions)
    run.plan(scans)
    if settings.dry_run:
        run.describe()
        return Exit.OK
    run.execute()
    run.summarise()
    statuses = [plan.failure.status for plan in run.plans if plan.failure]
    if settings.model and run.finished:
        statuses.append(run.score())
    return Exit.CANNOT_WRITE if Exit.CANNOT_WRITE in statuses else Exit.SOME_FAILED if any(statuses) else Exit.OK


@dataclass
class Plan:
    """What becomes of one scan, or of its longitudinal reconstruction. Its files go under ``root``."""

    name: str
    scan: Scan
    root: Path
    digests: Digests
    reconstruction: Reconstruction | None = None  # the one that exists already
    recon_all: ReconAll | None = None  # or else what makes one
    measurement: Measurement | None = None
    steps: list[Step] = field(default_factory=list)  # those that are left to do
    failure: InputError | None = None
    is_claimed: bool = False  # the results under this label are known to be this person's
    is_foreign: bool = False  # somebody else made the reconstruction

    @property
    def is_measured(self) -> bool:
        return all(step.task is not self.measurement for step in self.steps)


class ParticipantRun:
    def __init__(self, settings: Settings, reconstructions: Reconstructions) -> None:
        self.settings, self.reconstructions, self.workspace = settings, reconstructions, settings.workspace
        self.origin = Origin.of(settings.bids_dir)
        self.plans: list[Plan] = []

    @cached_property
    def template(self) -> Template:
        template = find_template(self.settings.space or "fsaverage", self.reconstructions.places)
        for side in template:  # read now, so that a damaged file is one error and not one for each scan
            _ = side.sphere, side.pial, side.sulc, side.cortex
        return template

    @property
    def sound(self) -> list[Plan]:
        return [plan for plan in self.plans if not plan.failure]

    @property
    def finished(self) -> list[Scan]:
        return [plan.scan for plan in self.sound if plan.root == self.settings.output_dir]

    def plan(self, scans: Sequence[Scan]) -> None:
        """Name every scan that cannot be done, before any long work."""
        output = self.settings.output_dir
        if not self.settings.dry_run:
            describe_output(output)
        for scan in progress(scans, "Finding reconstructions"):
            plan = self._new_plan(scan.name, scan, output)
            try:
                self._place(plan)
            except InputError as error:
                plan.failure = error
            except OSError as error:
                status = Exit.CANNOT_WRITE if Path(error.filename or output).is_relative_to(output) else Exit.BAD_DATA
                plan.failure = InputError(f"{error}. Check the free space and the permissions.", status)
            self._place_longitudinal(plan)
        _log_failures(self.plans)
        if foreign := [plan.name for plan in self.sound if plan.is_foreign and self.settings.coregister]:
            log.warning(
                "--coregister passes over %s: MSSM+ writes only into its own reconstructions.", listing(foreign)
            )
        for plan in progress(self.sound, "Checking earlier results"):
            plan.steps = steps_left([*plan.steps, *self._later_steps(plan)])
            # Scans that are ready within seconds are scored together afterwards, which loads the model once.
            is_awaited = not plan.is_measured and (plan.recon_all or not self.workspace.is_local)
            if self.settings.model and is_awaited and plan.root == output:
                plan.steps.insert(-1, self._scoring([plan.scan]))

    def _new_plan(self, name: str, scan: Scan, root: Path) -> Plan:
        digests = self.workspace.digests(scan.anat_dir(root), keep=not self.settings.dry_run)
        self.plans.append(Plan(name, scan, root, digests))
        return self.plans[-1]

    def _place(self, plan: Plan) -> None:
        """Give the plan a usable reconstruction or the steps that make one, or raise ``InputError``."""
        scan, found = plan.scan, self.reconstructions.find(plan.scan)
        recon_all = ReconAll.of(scan, self.settings, plan.digests)
        is_ours = found == recon_all.reconstruction and recon_all.record_path.exists()
        evidence = None if is_ours else found  # ours is found by the label alone, so it says nothing about the person
        self.origin.check(self.settings.output_dir, scan, evidence)
        plan.is_claimed, plan.is_foreign = True, bool(evidence)
        if found and not (is_ours and recon_all.finished() < FINISHED):
            plan.reconstruction = found
            self._require_whole(found)
        else:
            plan.recon_all = self._checked(recon_all, begun=is_ours)
            plan.steps = plan.recon_all.steps()
        for task in Coregistration.wanted(recon_all, self.settings) if not plan.is_foreign else ():
            if plan.recon_all or not task.is_done():
                task.require_means()
                plan.steps.append(task.step)
        if not self.settings.dry_run:
            self.origin.claim(self.settings.output_dir, scan, evidence)

    def _place_longitudinal(self, cross: Plan) -> None:
        found = cross.reconstruction if cross.scan.session else None
        if not (reconstruction := found and self.reconstructions.longitudinal(found)):
            return
        plan = self._new_plan(f"{cross.name} (longitudinal)", cross.scan, cross.root / LONGITUDINAL)
        plan.reconstruction, plan.is_claimed = reconstruction, True
        try:
            self._require_whole(reconstruction)
        except InputError as error:
            plan.failure = error

    def _require_whole(self, reconstruction: Reconstruction) -> None:
        if fault := reconstruction.fault((*REQUIRED, "pial") if self.settings.compute_lgi else REQUIRED):
            raise InputError(fault)

    def _checked(self, recon_all: ReconAll, begun: bool) -> ReconAll:
        try:
            recon_all, remarks = recon_all.checked()
            if self.workspace.is_local:
                self.workspace.resources.require(recon_all.cost.memory_gb, f"FreeSurfer {recon_all.version or 7}")
        except InputError as error:
            unfinished = f"{recon_all.reconstruction.folder} is unfinished, or its T1w images have changed."
            cause = unfinished if begun else self.reconstructions.explain_absence(recon_all.scan)
            raise InputError(f"{cause} {error}") from error
        for remark in remarks:
            log.warning("%s", remark)
        return recon_all

    def _later_steps(self, plan: Plan) -> list[Step]:
        """The features, and then the page."""
        plan.measurement = measurement = self._measurement(plan)
        cost = measurement.cost
        steps = [Step(measurement, "Measuring", cost.memory_gb, cost.seconds)]
        return [*steps, Step(self._page(plan), "Writing the page", memory_gb=0, threads=1)]

    def _measurement(self, plan: Plan) -> Measurement:
        scan, settings = plan.scan, self.settings
        try:
            metadata = t1w_metadata(settings.bids_dir, scan) if scan.images else {}
        except InputError as error:
            log.warning("%s: the scanner is not recorded. %s", scan.name, error)
            metadata = {}
        provenance = {"Dataset": self.origin.name, **{key: metadata[key] for key in SCANNER_KEYS if key in metadata}}
        recon = plan.recon_all.reconstruction if plan.recon_all else plan.reconstruction
        assert recon
        # Gyrification that was asked for once is kept, and follows the surfaces.
        had_lgi = has_computed_lgi(scan, plan.root, self.template.space) and bool(plan.recon_all or recon.has("pial"))
        options = self.template, settings.sampling, settings.compute_lgi or had_lgi
        return Measurement(plan.name, scan, plan.root, recon, *options, provenance, plan.digests)

    def _scoring(self, scans: Sequence[Scan]) -> Step:
        from mssmplus_app.app.patient import ScoreTask  # only scoring needs pandas

        task = ScoreTask(tuple(scans), self.settings, self.template)
        return Step(task, "Scoring", task.memory_gb, seconds=10 + len(scans))

    def _page(self, plan: Plan) -> Page:
        return Page(plan.name, plan.scan, plan.root, self.workspace.folder)

    def execute(self) -> None:
        self._withdraw(plan for plan in self.plans if plan.failure or plan.recon_all)
        sound = self.sound
        if begun := [plan.recon_all for plan in sound if plan.recon_all]:
            logs = begun[0].subjects_dir
            log.info("Running recon-all on %s. Each takes hours; the logs are in %s.", count(len(begun), "scan"), logs)
        if sound:
            done = sum(plan.is_measured for plan in sound)
            log.info("Measuring %s; %d done before.", count(len(sound) - done, "scan"), done)
        quickest_first = sorted(sound, key=lambda plan: bool(plan.recon_all))
        failures = self.workspace.run_chains([plan.steps for plan in quickest_first], "Scans")
        for plan in sound:
            plan.failure = next((failures[step.task.name] for step in plan.steps if step.task.name in failures), None)
        _log_failures(sound)
        self._withdraw(plan for plan in sound if plan.failure)

    def score(self) -> Exit:
        """Score the finished scans that have no score yet, and report all."""
        from mssmplus_app.app.patient import report_scores, score_scans

        if self.workspace.is_local:
            return score_scans(self.finished, self.settings, self.template)
        for failure in self.workspace.run_chains([[self._scoring(self.finished)]], "Scoring").values():
            raise failure
        return report_scores(self.finished, self.settings)

    def _withdraw(self, plans: Iterable[Plan]) -> None:
        """No result outlives its inputs, even if no new one can be made yet."""
        withdrawn, archive = [], self.workspace.folder / "outdated"
        for plan in (plan for plan in plans if plan.is_claimed):
            for root in (plan.root, plan.root / LONGITUDINAL):  # the second rests on the same T1w image
                if not (folder := plan.scan.anat_dir(root)).exists():
                    continue
                inputs = input_digests(plan.scan, plan.reconstruction if root == plan.root else None, plan.digests)
                copy = archive / root.relative_to(self.settings.output_dir) / f"{plan.scan.name}.zip"
                withdrawn += [plan.name] * withdraw_outdated(folder, inputs, copy)
                Page(plan.name, plan.scan, root, self.workspace.folder).run()
        if withdrawn:
            names = listing(dict.fromkeys(withdrawn), 20)
            log.warning("The inputs of %s have changed, so the earlier results were moved to %s.", names, archive)

    def describe(self) -> None:
        """What a run would do."""
        pending = [plan for plan in self.sound if not plan.is_measured]
        later = [plan.recon_all for plan in pending if plan.recon_all]
        for plan in pending:
            if plan.recon_all:
                log.info("Would run recon-all for %s on %s", plan.name, listing(r.name for r in plan.recon_all.runs))
            elif plan.reconstruction:
                log.info("Would measure %s from %s", plan.name, plan.reconstruction.folder)
            for task in (step.task for step in plan.steps if isinstance(step.task, Coregistration)):
                log.info("Would coregister %s", task.image.name)
        tools = Counter(plan.reconstruction.software or "unknown" for plan in self.sound if plan.reconstruction)
        log.info("Reconstructed with: %s.", listing(f"{tool} ({n})" for tool, n in tools.items()))
        sound = len(self.sound)
        counts = len(pending) - len(later), len(later), sound - len(pending), len(self.plans) - sound
        log.info("To measure: %d. To reconstruct first: %d. Done before: %d. Not usable: %d.", *counts)
        stages = [[each.cost for each in later], [plan.measurement.cost for plan in pending if plan.measurement]]
        start_s = 0.7 + costs.START_S * bool(self.settings.model) + 0.003 * len(self.plans)
        needs = costs.describe(stages, self.workspace.resources, self.settings.output_dir, start_s=start_s)
        log.info("%s Nothing was written.", needs)

    def summarise(self) -> None:
        output, noted = self.settings.output_dir, defaultdict(list)
        for plan in self.sound:
            features = plan.scan.anat_dir(plan.root) / feature_name(plan.scan, "L", self.template.space, "gwc")
            quality = read_record(sidecar_of(features)).get("Quality", {})
            if reasons := quality.get("Reasons"):
                log.warning("%s failed quality control, and will be left out: %s.", plan.name, "; ".join(reasons))
            for note in quality.get("Notes", ()):
                noted[note].append(plan.name)
        for note, names in noted.items():
            log.warning("%s: %s.", listing(names), note)
        for root in dict.fromkeys(plan.root for plan in self.plans if plan.root.exists()):
            write_index(root, [plan.scan for plan in self.plans if plan.root == root])
        if finished := self.finished:
            page = "index.html" if finished[1:] else f"{finished[0].participant_id}.html"
            log.info("Finished %s. Check the surfaces in %s", count(len(finished), "scan"), output / page)
        if failed := [plan for plan in self.plans if plan.failure]:
            log.error("Not done, for the causes above: %s.", listing((plan.name for plan in failed), 20))
        own = (plan for plan in failed if plan.is_claimed)
        if kept := [plan.name for plan in own if any(plan.scan.anat_dir(plan.root).glob("*.gii"))]:
            log.warning("Earlier results remain for %s, since no input is known to have changed.", listing(kept, 20))


def _log_failures(plans: Iterable[Plan]) -> None:
    """A cause that many scans share is given once."""
    alike = defaultdict(list)
    for plan in (plan for plan in plans if plan.failure):
        alike[str(plan.failure)].append(plan.name)
    for cause, names in alike.items():
        log.error("Cannot process %s: %s", listing(names, 20), cause)
