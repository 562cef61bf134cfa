"""A group run's folder, which appears whole or not at all and never replaces other results in silence."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd

from mssmplus_app.app.settings import Settings
from mssmplus_app.io.derivatives import DEMO_NAME, GENERATED_BY, describe_output
from mssmplus_app.io.files import write_json, write_table
from mssmplus_app.reports.group import write_group_report
from mssmplus_app.work.jobs import Job, fingerprint
from mssmplus_app.workflows.enrolment import Enrolled, Enrolment

log = logging.getLogger(__name__)
SIMULATED = "These people are simulated. The numbers say nothing about accuracy on patients."


def publish(
    enrolment: Enrolment, enrolled: Enrolled, depends_on: Any, analyse: Callable[[Path], Mapping[str, Any]]
) -> None:
    """Fill ``group/NAME``. ``analyse`` writes its results into a folder and returns its ``warnings`` and facts."""
    settings, cohort = enrolment.settings, enrolled.cohort
    options, quality = _options(settings), _quality_table(enrolment, cohort.table)
    digest = fingerprint(options, cohort.table.to_json(), quality.to_json(), enrolment.template.record, depends_on)

    def write(folder: Path) -> None:
        write_table(folder / "cohort.tsv", cohort.table.drop(columns="scan").astype({"label": "Int64"}))
        write_table(folder / "quality.tsv", quality)
        is_simulated = any(each.record.get("Dataset") == DEMO_NAME for each in enrolled.files)
        facts: dict[str, Any] = {
            "GeneratedBy": [GENERATED_BY],
            "settings": options,
            "template": enrolment.template.record,
            "feature_settings": enrolled.feature_settings,
            "covariates": cohort.covariates,
            "harmonized_column": cohort.batch,
            "notes": [SIMULATED, *cohort.notes] if is_simulated else cohort.notes,
            **analyse(folder),
        }
        for warning in facts["warnings"]:
            log.warning("Warning: %s", warning)
        write_json(folder / "analysis.json", facts)
        write_group_report(folder, enrolment.template)
        if job.folder.exists() and job.read_receipt().get("fingerprint") != digest:
            _set_aside(job.folder)

    describe_output(settings.output_dir)
    job = Job(settings.group_dir.name, settings.group_dir, digest, write)
    job.run()
    log.info("The report is %s", settings.group_dir / "report.html")


def _options(settings: Settings) -> dict[str, Any]:
    """Those that shape the results. What the files among them hold is in the cohort's table, or is given apart."""
    options = asdict(replace(settings, features=())) | {"features": [each.name for each in settings.features]}
    ignored = {"bids_dir", "output_dir", "work_dir", "nprocs", "mem_gb", "use_plugin", "fs_subjects_dir", "device"}
    return {name: getattr(value, "name", value) for name, value in options.items() if name not in ignored}


def _quality_table(enrolment: Enrolment, table: pd.DataFrame) -> pd.DataFrame:
    measured = table[table["scan"].isin(enrolment.files)].reset_index(drop=True)
    figures = [enrolment.files[name].record.get("Quality", {}).get("Figures", {}) for name in measured["scan"]]
    return measured[["participant_id", "session_id", "diagnosis", "vendor", "role", "quality"]].join(
        pd.DataFrame(figures)
    )


def _set_aside(folder: Path) -> None:
    names = (folder.with_name(f"{folder.name}_earlier-{number}") for number in count(1))
    kept = folder.rename(next(name for name in names if not name.exists()))
    log.warning("%s held results from other settings or data. They are now in %s.", folder, kept.name)
