"""``participant --model``: each scan's probability, with its explanation and its page."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mssmplus_app.app.settings import Settings
from mssmplus_app.cohort.phenotype import describe
from mssmplus_app.features import FAMILIES
from mssmplus_app.io.feature_files import ScanFiles, read_family
from mssmplus_app.io.files import write_table
from mssmplus_app.io.scans import Scan
from mssmplus_app.io.surface_maps import write_cortex_maps
from mssmplus_app.io.template import Template
from mssmplus_app.messages import Exit, InputError, progress
from mssmplus_app.models.card import describe_model
from mssmplus_app.models.ensemble import Ensemble, Scores
from mssmplus_app.models.patches import by_region
from mssmplus_app.models.saving import load_model
from mssmplus_app.models.trained import cautions, columns_needed, mismatch
from mssmplus_app.reports.participant import write_report
from mssmplus_app.reports.patient import write_patient_section
from mssmplus_app.work.jobs import Job, fingerprint

log = logging.getLogger(__name__)


def score_scans(scans: Sequence[Scan], settings: Settings, template: Template) -> Exit:
    assert settings.model
    model, name = load_model(settings.model, template), settings.model.name
    table = describe(scans, settings, **columns_needed(describe_model(settings.model))).table
    model_digest, status = fingerprint(sorted(settings.model.iterdir())), Exit.OK
    for row, scan in enumerate(progress(scans, "Scoring")):
        files = ScanFiles.of(scan, settings.output_dir, template.space)
        person = table.iloc[[row]].assign(quality=files.quality, freesurfer_version=files.freesurfer_version)
        digest = fingerprint(model_digest, files.paths, person.to_json())
        folder = scan.anat_dir(settings.output_dir)
        Job(scan.name, folder, digest, partial(_write, model, name, files, person), ".done-prediction.json").run()
        write_report(settings.output_dir, scan)
        result = pd.read_csv(folder / f"{scan.name}_prediction.tsv", sep="\t").iloc[0]
        if pd.isna(result["probability"]):
            log.error("%s has no probability: %s.", scan.name, result["warnings"])
            status = status if files.quality == "failed" else Exit.SOME_FAILED
        elif len(scans) <= 20:
            log.info(
                "%s: probability %.2f; cautions: %s.",
                scan.name,
                result["probability"],
                result.fillna("none")["warnings"],
            )
    return status


def _write(model: Ensemble, model_name: str, files: ScanFiles, person: pd.DataFrame, folder: Path) -> None:
    scan, scores, regions = files.scan, None, None
    try:
        scores = _score(model, files, person)
        notes = cautions(model, person, scores.deviations)[0]
        regions = _write_explanation(model, scores, folder, f"{scan.name}_")
    except InputError as error:
        notes = [str(error)]
    result: dict[str, Any] = {
        "participant_id": scan.participant_id,
        "session_id": scan.session_id,
        "probability": scores.probabilities[0] if scores else None,
        "warnings": "; ".join(notes) or None,
        "assumed_case_share": model.card["Population"]["CaseShare"],
        "model": model_name,
    }
    write_table(folder / f"{scan.name}_prediction.tsv", pd.DataFrame([result]))
    write_patient_section(folder, scan, model, model_name, person.iloc[0].to_dict(), scores, regions, notes)


def _score(model: Ensemble, files: ScanFiles, person: pd.DataFrame) -> Scores:
    families = model.method.feature_set.families
    if fault := files.problem(families) or mismatch(model.card, files):
        raise InputError(fault)
    template = model.patches.template
    maps = {family: np.empty((len(FAMILIES[family].maps), template.n_cortex), np.float32) for family in families}
    for family, values in maps.items():
        read_family(files.paths[family], family, template, values)
    return model.score(np.vstack(list(maps.values())).T[..., None], person)


def _write_explanation(model: Ensemble, scores: Scores, folder: Path, prefix: str) -> pd.DataFrame:
    """Write the deviations, attribution and attention of one person, and return the table of regions."""
    patches, maps = model.patches, {name: values[0] for name, values in scores.reading.explanations.items()}
    deviations = dict(zip(model.method.feature_set.maps, scores.deviations[0].T, strict=True))
    for kind, arrays in ({"deviation": deviations} | {name: {name: values} for name, values in maps.items()}).items():
        spread = {name: patches.spread(values) for name, values in arrays.items()}
        write_cortex_maps(folder, patches.template, f"desc-{kind}_prediction.shape", spread, prefix)
    table = patches.explained(maps).assign(**{f"z_{name}": z for name, z in deviations.items()})
    write_table(folder / f"{prefix}desc-supervertices_prediction.tsv", table)
    write_table(folder / f"{prefix}desc-regions_prediction.tsv", regions := by_region(table))
    return regions
