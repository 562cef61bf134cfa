"""``participant --model``: each scan's score, with its explanation and its part of the person's page."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from mssmplus_app.app.scan import prediction_job
from mssmplus_app.app.settings import Settings
from mssmplus_app.cohort.cohort import Cohort
from mssmplus_app.io.bids import list_scans
from mssmplus_app.io.derivatives import read_record
from mssmplus_app.io.feature_files import ScanFiles
from mssmplus_app.io.files import write_table
from mssmplus_app.io.scans import Scan
from mssmplus_app.io.surface_maps import write_cortex_maps
from mssmplus_app.io.template import Template
from mssmplus_app.messages import Exit, progress
from mssmplus_app.models.card import mismatch
from mssmplus_app.models.trained import TrainedModel, load_model
from mssmplus_app.models.trainers import Trainers
from mssmplus_app.options import Sources
from mssmplus_app.reports.participant import PREDICTION_RECORD, write_report
from mssmplus_app.reports.patient import write_patient_section
from mssmplus_app.work.jobs import Job, fingerprint
from mssmplus_app.work.workspace import Workspace

if TYPE_CHECKING:  # a run with nothing left to score needs no torch
    from mssmplus_app.models.assessment import Explanation
    from mssmplus_app.models.ensemble import Ensemble

log = logging.getLogger(__name__)
MOST_LOGGED = 20


@dataclass(frozen=True)
class ScoreTask:
    """A ``Task``: score these measured scans. The tables and the model are read once for all of them."""

    scans: tuple[Scan, ...]
    settings: Settings
    template: Template
    memory_gb: ClassVar[float] = 1.0

    @property
    def name(self) -> str:
        return f"score of {self.scans[0].name}" if len(self.scans) == 1 else "scores"

    def is_done(self) -> bool:
        has_scores = all(_record(scan, self.settings) for scan in self.scans)  # without which no table need be read
        return has_scores and all(job.is_done() for job in self._jobs(ExitStack()))

    def run(self) -> None:
        with ExitStack() as stack:
            for scan, job in zip(self.scans, progress(self._jobs(stack), "Scoring"), strict=True):
                job.run()
                write_report(self.settings.output_dir, scan)

    def _jobs(self, stack: ExitStack) -> list[Job]:
        """The weights are read when a job first needs them, and last as long as ``stack``."""
        assert self.settings.model
        model = load_model(self.settings.model)
        model.require_single_scans()
        cohort = self._cohort(model)
        table = cohort.census(model.feature_set, model.columns, categories=model.text_columns).table
        table = table.set_index(table["scan"].to_numpy())
        weights = cache(lambda: stack.enter_context(model.opened(cohort)))
        trainers = model.trainers(cohort)
        shared, jobs = fingerprint(model.digest, model.folder.name, trainers), []
        for scan in self.scans:
            row = table.loc[[scan.name]]
            digest = fingerprint(shared, row.to_json(orient="records"))
            write = partial(_write, model, weights, trainers, cohort, row)
            jobs.append(prediction_job(scan, self.settings, self.template.space, digest, write))
        return jobs

    def _cohort(self, model: TrainedModel) -> Cohort:
        """These people with all their visits. The other people's files are not looked at."""
        settings, subjects = self.settings, sorted({scan.subject for scan in self.scans})
        visits = list_scans(settings.output_dir, subjects)
        found = (ScanFiles.of(scan, settings.output_dir, self.template.space) for scan in visits)
        files = {each.scan.name: each for each in found if each.paths}
        chosen: dict[str, Any] = {"participant_label": subjects, "session_label": (), "exclude": None}
        sources, workspace = Sources(**settings.keywords(Sources) | chosen), settings.workspace
        return Cohort(sources, workspace, (model.feature_set,), self.template, files, list(files))


def _write(
    model: TrainedModel,
    weights: Callable[[], "Ensemble"],
    trainers: Trainers,
    cohort: Cohort,
    row: pd.DataFrame,
    folder: Path,
) -> None:
    files = cohort.files[row["scan"].item()]
    scan, explanation, column = files.scan, None, model.column
    result: dict[str, Any] = dict.fromkeys((column, f"{column}_low", f"{column}_high", "conclusion", "trained"))
    # The scan goes through a store, as at the group level, but leaves no second copy of its features behind.
    with tempfile.TemporaryDirectory() as scratch:
        cohort = replace(cohort, workspace=Workspace(Path(scratch), nprocs=1))
        fault = files.problem(model.feature_set.families) or mismatch(model.card, files)
        if fault := fault or cohort.read([scan.name], model.feature_set).get(scan.name):
            result["cautions"] = [fault]
        else:
            from mssmplus_app.models.assessment import Explanation, assess

            row = model.prepare(cohort, row, trainers)
            explanation = Explanation.of(weights(), model.features(cohort, row)[:], row)
            result |= assess(weights(), row, explanation.scores).assign(trained=row["trained"]).to_dict("records")[0]
            _write_explanation(explanation, folder, f"{scan.name}_")
    _write_result(folder / f"{scan.name}_prediction.tsv", model, row, result)
    write_patient_section(folder, scan, model, row.to_dict("records")[0], result, explanation)


def _write_result(path: Path, model: TrainedModel, row: pd.DataFrame, result: dict[str, Any]) -> None:
    first = {model.column: result[model.column], "warnings": "; ".join(result["cautions"]) or None}
    about = {"assumed_case_share": model.card["Population"].get("CaseShare"), "model": model.folder.name}
    table = row[["participant_id", "session_id"]].assign(**first, **about, years=row["years"])
    write_table(path, table.assign(**{name: value for name, value in result.items() if name != "cautions"}))


def _write_explanation(explanation: "Explanation", folder: Path, prefix: str) -> None:
    patches = explanation.model.patches
    for kind, arrays in explanation.patch_maps.items():
        spread = {name: patches.spread(values) for name, values in arrays.items()}
        write_cortex_maps(folder, patches.template, f"desc-{kind}_prediction.shape", spread, prefix)
    write_table(folder / f"{prefix}desc-supervertices_prediction.tsv", explanation.supervertices)
    write_table(folder / f"{prefix}desc-regions_prediction.tsv", explanation.regions)


def _record(scan: Scan, settings: Settings) -> dict[str, Any]:
    return read_record(scan.anat_dir(settings.output_dir) / PREDICTION_RECORD)


def report_scores(scans: Sequence[Scan], settings: Settings) -> Exit:
    """Log the results. A scan that failed quality control has no score, and that is no failure of the run."""
    status = Exit.OK
    for scan in scans:
        record = _record(scan, settings)
        cautions = "; ".join(record.get("cautions", ["it was not scored"]))
        if record.get("value") is None:
            log.error("%s has no score: %s.", scan.name, cautions)
            status = status if record.get("quality") == "failed" else Exit.SOME_FAILED
        elif len(scans) <= MOST_LOGGED:
            log.info("%s: %s; cautions: %s.", scan.name, record["summary"], cautions or "none")
    return status


def score_scans(scans: Sequence[Scan], settings: Settings, template: Template) -> Exit:
    ScoreTask(tuple(scans), settings, template).run()
    return report_scores(scans, settings)
