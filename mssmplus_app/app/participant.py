"""The participant level: every selected scan becomes feature files and a report. One bad scan stops no other."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property

from mssmplus_app.app.reconall import RECON_ALL_COST, ReconAll
from mssmplus_app.app.scan import Measurement
from mssmplus_app.app.settings import Settings
from mssmplus_app.io.bids import find_scans, t1w_metadata
from mssmplus_app.io.derivatives import describe_output, feature_name, other_generator, read_record, sidecar_of
from mssmplus_app.io.freesurfer import REQUIRED, Reconstruction, Reconstructions, subjects_dirs
from mssmplus_app.io.origin import Origin
from mssmplus_app.io.scans import Scan, in_order
from mssmplus_app.io.template import Template, find_template
from mssmplus_app.messages import Exit, InputError, count, listing, progress
from mssmplus_app.reports.participant import write_report
from mssmplus_app.work import resources as costs

log = logging.getLogger(__name__)
SCANNER_KEYS = ("Manufacturer", "ManufacturersModelName", "MagneticFieldStrength")


def run_participant_level(settings: Settings) -> Exit:
    if tool := other_generator(settings.output_dir):
        raise InputError(
            f"{settings.output_dir} holds the results of {tool}, whose reports and maps have the same names as ours. "
            "Choose a folder of its own, such as BIDS_DIR/derivatives/mssmplus.",
            Exit.USAGE,
        )
    if settings.model:
        settings = settings.for_model()
    scans, skipped = find_scans(settings)
    for line in skipped:
        log.info("Skipped %s", line)
    run = ParticipantRun(settings)
    run.plan(scans)
    if settings.dry_run:
        run.describe()
        return Exit.OK
    run.measure()
    run.reconstruct()
    run.measure()
    run.summarise()
    status = Exit.OK
    if settings.model and run.finished:
        from mssmplus_app.app.patient import score_scans  # only scoring needs torch

        status = score_scans(run.finished, settings, run.template)
    return Exit.SOME_FAILED if run.failed else status


class ParticipantRun:
    """Each scan moves from ``to_reconstruct`` through ``to_measure`` to ``finished``, or drops out into ``failed``."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.origin, self.resources = (
            settings,
            Origin.of(settings.bids_dir),
            settings.workspace.resources,
        )
        self.to_reconstruct: list[ReconAll] = []
        self.to_measure: list[Measurement] = []
        self.finished: list[Scan] = []
        self.failed: list[Scan] = []

    @cached_property
    def template(self) -> Template:
        return find_template(self.settings.space or "fsaverage", subjects_dirs(self.settings))

    def plan(self, scans: Sequence[Scan]) -> None:
        """Name every scan that cannot be done, before any long work."""
        reconstructions, causes = Reconstructions(self.settings), {}
        usable: dict[Scan, Reconstruction] = {}
        for scan in progress(scans, "Checking scans"):
            try:
                if found := self._place(scan, reconstructions):
                    usable[scan] = found
            except InputError as error:
                causes[scan] = str(error)
            except OSError as error:
                causes[scan] = f"{error}. Check the free space and the permissions."
        self._fail(causes)
        if usable or self.to_reconstruct:
            for side in self.template:  # read now, so that a damaged file is one error and not one for each scan
                _ = side.sphere, side.pial, side.sulc, side.cortex
        self.to_measure = [self._measurement(scan, found) for scan, found in usable.items()]

    def _place(self, scan: Scan, reconstructions: Reconstructions) -> Reconstruction | None:
        """Return the scan's usable reconstruction, queue it for recon-all, or raise ``InputError``."""
        recon_all, found = ReconAll.of(scan, self.settings), reconstructions.find(scan)
        is_ours = found == recon_all.reconstruction and recon_all.record_path.exists()
        evidence = None if is_ours else found  # ours is found by the label alone, so it says nothing about the person
        self.origin.check(self.settings.output_dir, scan, evidence)
        if found and not (is_ours and not recon_all.is_done()):
            if fault := found.fault((*REQUIRED, "pial") if self.settings.compute_lgi else REQUIRED):
                raise InputError(fault)
        else:
            self._require_recon_all(recon_all, reconstructions, begun=is_ours)
            found = None
        if not self.settings.dry_run:
            self.origin.claim(self.settings.output_dir, scan, evidence)
        if not found:
            self.to_reconstruct.append(recon_all)
        return found

    def _require_recon_all(self, task: ReconAll, reconstructions: Reconstructions, begun: bool) -> None:
        try:
            task.require_means()
            self.resources.require(RECON_ALL_COST.memory_gb, "recon-all")
        except InputError as error:
            unfinished = f"{task.reconstruction.folder} is unfinished, or its T1w images have changed."
            raise InputError(
                f"{unfinished if begun else reconstructions.explain_absence(task.scan)} {error}"
            ) from error

    def _measurement(self, scan: Scan, reconstruction: Reconstruction) -> Measurement:
        try:
            metadata = t1w_metadata(self.settings.bids_dir, scan)
        except InputError as error:
            log.warning("%s: the scanner is not recorded. %s", scan.name, error)
            metadata = {}
        provenance = {"Dataset": self.origin.name, **{key: metadata[key] for key in SCANNER_KEYS if key in metadata}}
        options = self.settings.sampling, self.settings.compute_lgi
        return Measurement(scan, reconstruction, self.template, *options, provenance)

    def reconstruct(self) -> None:
        tasks, self.to_reconstruct = self.to_reconstruct, []
        if not tasks:
            return
        log.info(
            "Running recon-all on %s. Each takes hours; the logs are in %s.",
            count(len(tasks), "scan"),
            tasks[0].subjects_dir,
        )
        causes = self.settings.workspace.run(tasks, "recon-all", memory_gb=RECON_ALL_COST.memory_gb)
        self._fail({task.scan: causes[task.name] for task in tasks if task.name in causes})
        self.to_measure += [self._measurement(t.scan, t.reconstruction) for t in tasks if t.name not in causes]

    def measure(self) -> None:
        measurements, self.to_measure, output = self.to_measure, [], self.settings.output_dir
        if not measurements:
            return
        describe_output(output)
        jobs = {each.scan: each.job(output) for each in measurements}
        pending = [each for each in measurements if not jobs[each.scan].is_done()]
        log.info("Measuring %s; %d done before.", count(len(pending), "scan"), len(jobs) - len(pending))
        memory_gb = max((each.cost.memory_gb for each in pending), default=0)
        causes = self.settings.workspace.run([jobs[each.scan] for each in pending], "Measuring", memory_gb=memory_gb)
        self._fail({scan: causes[scan.name] for scan in jobs if scan.name in causes})
        finished = [scan for scan in jobs if scan.name not in causes]
        for subject in progress(list(dict.fromkeys(scan.subject for scan in finished)), "Writing reports"):
            write_report(output, Scan(subject))
        self.finished = in_order([*self.finished, *finished])

    def describe(self) -> None:
        """What a run would do."""
        pending = [each for each in self.to_measure if not each.job(self.settings.output_dir).is_done()]
        for each in pending:
            log.info("Would measure %s from %s", each.scan.name, each.reconstruction.folder)
        for task in self.to_reconstruct:
            log.info("Would run recon-all for %s on %s", task.name, listing(image.name for image in task.scan.images))
        versions = Counter(each.reconstruction.version or "unknown" for each in self.to_measure)
        log.info("FreeSurfer versions: %s.", listing(f"{version} ({n})" for version, n in versions.items()))
        counts = len(pending), len(self.to_reconstruct), len(self.to_measure) - len(pending), len(self.failed)
        log.info("To measure: %d. To reconstruct first: %d. Done before: %d. Not usable: %d.", *counts)
        later = [self._measurement(task.scan, task.reconstruction) for task in self.to_reconstruct]
        stages = [[RECON_ALL_COST] * len(later), [each.cost for each in (*pending, *later)]]
        log.info("%s Nothing was written.", costs.describe(stages, self.resources, self.settings.output_dir))

    def summarise(self) -> None:
        output = self.settings.output_dir
        for scan in self.finished:
            features = scan.anat_dir(output) / feature_name(scan, "L", self.template.space, "gwc")
            if reasons := read_record(sidecar_of(features)).get("Quality", {}).get("Reasons"):
                log.warning("%s failed quality control, and will be left out: %s.", scan.name, "; ".join(reasons))
        if self.finished:
            report = output / f"{self.finished[0].participant_id if not self.finished[1:] else 'sub-*'}.html"
            log.info("Finished %s. See %s", count(len(self.finished), "scan"), report)
        if self.failed:
            log.error("Not done, for the causes above: %s.", listing((scan.name for scan in self.failed), 20))
        if stale := [scan.name for scan in self.failed if any(scan.anat_dir(output).glob("*.gii"))]:
            log.warning("The results of an earlier run remain for %s.", listing(stale, 20))

    def _fail(self, causes: Mapping[Scan, str]) -> None:
        """A cause that many scans share is given once."""
        alike: dict[str, list[Scan]] = {}
        for scan, cause in causes.items():
            alike.setdefault(cause, []).append(scan)
        for cause, scans in alike.items():
            log.error("Cannot process %s: %s", listing((scan.name for scan in scans), 20), cause)
        self.failed += causes
