"""What a saved model made of one scan: the section on top of a person's report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mssmplus_app.features import FAMILIES, FeatureSet
from mssmplus_app.io.files import write_text
from mssmplus_app.io.scans import Scan
from mssmplus_app.reports.brain import brain_views, css_gradient
from mssmplus_app.reports.page import render
from mssmplus_app.reports.participant import MAP_WIDTH, PREDICTION, section_name

if TYPE_CHECKING:
    from mssmplus_app.models.ensemble import Ensemble, Scores

DEVIATION_LIMIT = 4.0  # the same for everyone, so that a usual brain looks pale
REGIONS_SHOWN = 10


def write_patient_section(
    folder: Path,
    scan: Scan,
    model: "Ensemble",
    model_name: str,
    person: Mapping[str, Any],
    scores: "Scores | None",
    regions: pd.DataFrame | None,
    notes: Sequence[str],
) -> None:
    """Without ``scores`` no probability is given, and ``notes`` say why; otherwise they are cautions."""
    section = render(
        "patient.html",
        scan=scan,
        model_name=model_name,
        card=model.card,
        age_corrected=model.protocol.age_degree > 0 and model.card["Population"]["AgeRange"] is not None,
        person={name: value for name, value in person.items() if not pd.isna(value)},
        probability=float(scores.probabilities[0]) if scores else None,
        notes=notes,
        deviations=_deviation_figures(model, scores) if scores else [],
        attribution=_attribution_figure(model, scores) if scores else None,
        drivers=_drivers(regions) if regions is not None else [],
    )
    write_text(folder / section_name(PREDICTION), section)


def _deviation_figures(model: "Ensemble", scores: "Scores") -> list[dict[str, Any]]:
    figures = []
    for name in model.method.feature_set.families:
        own = scores.deviations[0][:, FeatureSet((name,)).positions_in(model.method.feature_set)]
        title = FAMILIES[name].title + f" (mean of {own.shape[1]} maps)" * (own.shape[1] > 1)
        figures.append(_figure(model, title, own.mean(axis=1), DEVIATION_LIMIT, "SD"))
    return figures


def _attribution_figure(model: "Ensemble", scores: "Scores") -> dict[str, Any] | None:
    shares = scores.reading.attributions
    if shares is None or not shares.any():
        return None
    return _figure(model, "Contribution of each supervertex", shares[0], float(np.abs(shares).max()), "log odds")


def _figure(model: "Ensemble", title: str, values: np.ndarray, limit: float, unit: str) -> dict[str, Any]:
    template = model.patches.template
    meshes = template.to_meshes(model.patches.spread(values))
    image = brain_views(template, MAP_WIDTH).draw(meshes, "RdBu_r", -limit, limit)
    return {"title": title, "image": image, "scale": (css_gradient("RdBu_r"), -limit, limit, unit)}


def _drivers(regions: pd.DataFrame) -> list[dict[Any, Any]]:
    sizes = regions["attribution"].abs()
    strongest = regions.assign(share=sizes / sizes.max())[sizes > 0]
    return strongest.nlargest(REGIONS_SHOWN, "share").to_dict("records")
