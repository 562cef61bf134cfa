"""The group level once its people are known: check the plan, read the features, run each analysis, publish."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from scipy.stats import chi2_contingency

from mssmplus_app.analyses import asked_for
from mssmplus_app.app.results import publish
from mssmplus_app.models.cross_validation import write_supervertices
from mssmplus_app.models.recipes import Config
from mssmplus_app.study.plan import Plan
from mssmplus_app.study.study import Study
from mssmplus_app.workflows.enrolment import Enrolment
from mssmplus_app.workflows.planning import check_plan

log = logging.getLogger(__name__)
OPTIMISTIC = "Optimistic: --protocol published fits PLS on everyone, so it finds differences even in pure noise."


def analyse(enrolment: Enrolment, config: Config) -> None:
    settings, template, store, planned = enrolment.settings, enrolment.template, enrolment.store, enrolment.plan()
    check_plan(Plan(settings, config, template, planned.cohort, store.feature_set), store.pending_gb(planned.files))
    if settings.dry_run:
        log.info("Nothing was written.")
        return
    enrolled = enrolment.load()
    features, missing = store.features(enrolled.files), store.missing(enrolled.files)
    study = Study(
        settings, config, template, enrolled.cohort, store.feature_set, features, missing, enrolled.feature_settings
    )
    publish(enrolment, enrolled, config, partial(_run_analyses, study))


def _run_analyses(study: Study, folder: Path) -> dict[str, Any]:
    write_supervertices(study, folder)
    for analysis in asked_for(study.settings):
        analysis.run(study, folder)
    if study.settings.published:
        _mark_optimistic(folder)
    return {"warnings": [*_design_warnings(study), *study.warnings], **study.facts}


def _mark_optimistic(folder: Path) -> None:
    """On top of each table of results. As a column's name, it travels with the table and breaks no reader."""
    for path in folder.glob("*/**/*.tsv"):
        header, *rows = path.read_text("utf-8").splitlines()
        lines = [f"{header}\toptimistic", *(f"{row}\t{OPTIMISTIC}" for row in rows)]
        path.write_text("\n".join(lines) + "\n", "utf-8")


def _design_warnings(study: Study) -> Iterator[str]:
    if study.settings.published:
        yield OPTIMISTIC
    groups = study.people["label"].map({1: "cases", 0: "controls"})
    versions = pd.crosstab(study.people["freesurfer_version"].fillna("unknown"), groups)
    if len(versions) > 1 and chi2_contingency(versions).pvalue < 0.05:
        counts = "; ".join(f"{name}: {row.cases} cases, {row.controls} controls" for name, row in versions.iterrows())
        yield f"The FreeSurfer version differs by diagnosis, and may pass as disease ({counts})."
