"""What a saved model made of one scan: the section on top of a person's page, and its point in their trajectory."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from mssmplus_app.features import FAMILIES, SIDES
from mssmplus_app.io.files import write_json, write_text
from mssmplus_app.io.scans import Scan
from mssmplus_app.models.card import beats_chance
from mssmplus_app.models.trained import TrainedModel
from mssmplus_app.reports.brain import brain_views, css_gradient, family_colours
from mssmplus_app.reports.page import render
from mssmplus_app.reports.participant import MAP_WIDTH, PREDICTION, PREDICTION_RECORD, section_name

if TYPE_CHECKING:
    from mssmplus_app.models.assessment import Explanation

DEVIATION_LIMIT = 4.0  # the same for everyone, so that a usual brain looks pale
REGIONS_LISTED = 6


@dataclass(frozen=True)
class Axis:
    """A scale that depends on the model alone, so that all its patients' pages can be compared."""

    low: float
    high: float
    marks: list[float]
    words: Callable[[float], str]  # for a position on it

    @classmethod
    def of_values(cls, population: Mapping[str, Any]) -> "Axis":
        """Probabilities, or the usual values of a number."""
        if population["Groups"]:
            return cls(0, 1, [0, 0.25, 0.5, 0.75, 1], _probability)
        mean, sd = population["OutcomeMean"], population["OutcomeSD"] or 1
        digits = max(1 - math.floor(math.log10(sd)), 0)
        step = float(f"{1.5 * sd:.0e}")
        marks = step * np.arange(math.ceil((mean - 3 * sd) / step), (mean + 3 * sd) / step)
        return cls(mean - 3.3 * sd, mean + 3.3 * sd, marks.round(digits).tolist(), lambda value: f"{value:.{digits}f}")

    @classmethod
    def of_log_odds(cls, typical: float) -> "Axis":
        """Wide enough for a case who lies twice as far out as the typical control."""
        digits = int(np.clip(math.ceil(2 * abs(typical) / math.log(10)), 2, 8))
        outer, inner = (float(logit(1 - 10.0**-each)) for each in (digits, digits // 2))
        marks = [-inner, 0, inner] if digits > 4 else [-outer, -inner, 0, inner, outer]
        return cls(-1.15 * outer, 1.15 * outer, marks, lambda odds: _probability(expit(odds)))

    def place(self, position: float) -> float:
        """In percent of the axis, at whose ends all that lies beyond it stops."""
        return round(100 * float(np.clip((position - self.low) / (self.high - self.low), 0, 1)), 2)


def _probability(value: float) -> str:
    return "< 0.01" if value < 0.005 else "> 0.99" if value > 0.995 else f"{value:.2f}"


def write_patient_section(
    folder: Path,
    scan: Scan,
    model: TrainedModel,
    person: Mapping[Any, Any],
    result: Mapping[str, Any],
    explanation: "Explanation | None",
) -> None:
    """``result`` is the scan's row of ``assess``. Without an ``explanation``, its cautions say why it has no score."""
    axis, known = Axis.of_values(model.card["Population"]), _without_gaps(person)
    record = _record(model, result, axis) | {"model_digest": model.digest, "model": model.folder.name}
    record |= {"scan": scan.name, "session": scan.session_id, "years": known.get("years"), "quality": known["quality"]}
    write_json(folder / PREDICTION_RECORD, record)
    details = _details(explanation) if explanation else {}
    facts = {"card": model.card, "beats_chance": beats_chance(model.card), "today": date.today()}
    section = render("patient.html", score=record, axis=axis, person=known, **facts, **details)
    write_text(folder / section_name(PREDICTION), section)


def _without_gaps(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not pd.isna(value)}


def _record(model: TrainedModel, result: Mapping[str, Any], axis: Axis) -> dict[str, Any]:
    """A score in words and as places on its axis. The trajectory and the log are written from these."""
    column, groups = model.column, model.card["Population"]["Groups"]
    numbers = _without_gaps(
        {name: result[column + end] for name, end in (("value", ""), ("low", "_low"), ("high", "_high"))}
    )
    words = {name: axis.words(value) for name, value in numbers.items()}
    title = (
        f"probability of {groups[0]} rather than {groups[1]}"
        if groups
        else f"predicted {model.card['Question']['name']}"
    )
    verdicts = {"case": f"more like {groups[0]}", "control": f"more like {groups[1]}"} if groups else {}
    verdict = verdicts.get(result["conclusion"], result["conclusion"] or "no score")
    is_ranged = "low" in words and verdict != "unreliable"
    ends = f"{words['low']} to {words['high']}" if is_ranged else None
    reading = f"range {ends}; {verdict}" if is_ranged else verdict
    return {
        **{"value": numbers.get("value"), "text": words.get("value"), "range": ends, "title": title},
        **{"conclusion": result["conclusion"], "verdict": verdict, "cautions": result["cautions"]},
        "summary": f"{'probability' if groups else title} {words.get('value')} ({reading})",
        "places": {name: axis.place(value) for name, value in numbers.items()},
        "marks": [[axis.place(mark), f"{mark:g}"] for mark in axis.marks],
    }


def _details(explanation: "Explanation") -> dict[str, Any]:
    model, population = explanation.model, explanation.model.card["Population"]
    way = Axis.of_log_odds(model.typical) if population["Groups"] else Axis.of_values(population)
    marks = [expit(mark) if population["Groups"] else mark for mark in way.marks]
    steps = explanation.steps
    steps["name"] = steps["name"].where(steps["kind"] != "region", steps["name"].map(_region_name))
    return {
        "way": way,
        "way_marks": [(way.place(mark), f"{text:.6g}") for mark, text in zip(way.marks, marks, strict=True)],
        "typical": model.typical,
        "steps": steps.to_dict("records"),
        "at_other_ages": explanation.at_other_ages,
        "reads_scans": model.method.reads_scans,
        "age_corrected": model.rules.age_degree > 0 and population["AgeRange"] is not None,
        "z_is_lower_bound": model.region_scale is None,
        "n_regions": len(model.patches.region_names),
        "attribution": _attribution_figure(explanation, way),
        "deviations": [_deviation_figure(explanation, family) for family in model.method.feature_set.families],
    }


def _region_name(name: str) -> str:
    side, _, region = name.partition(" ")
    return f"{SIDES.get(side, side).capitalize()} {region}"


def _attribution_figure(explanation: "Explanation", way: Axis) -> dict[str, Any] | None:
    parts = explanation.scores.reading.attributions
    if parts is None or not parts.any():
        return None
    is_number = explanation.scores.interval is not None
    # One eighth of the cortex in the strongest colour leads across half of the axis.
    limit = float(f"{4 * (way.high - way.low) / parts.shape[1]:.1g}")
    figure = _figure(explanation, parts[0], "PRGn" if is_number else "RdBu_r", limit, "" if is_number else "log odds")
    return figure | {"title": "What each part of the cortex adds"}


def _deviation_figure(explanation: "Explanation", name: str) -> dict[str, Any]:
    family, regions = FAMILIES[name], explanation.deviating(name)
    shown = family.middle_map
    figure = _figure(
        explanation, explanation.patch_maps["deviation"][shown], family_colours(family), DEVIATION_LIMIT, "SD"
    )
    listed = [(_region_name(f"{row.hemi} {row.region}"), row.z) for row in regions.head(REGIONS_LISTED).itertuples()]
    title = family.title + f" ({shown})" * (len(family.maps) > 1)
    return figure | {"title": title, "family": family, "regions": listed, "n_deviating": len(regions)}


def _figure(explanation: "Explanation", values: np.ndarray, colours: str, limit: float, unit: str) -> dict[str, Any]:
    patches = explanation.model.patches
    meshes = patches.template.to_meshes(patches.spread(values))
    image = brain_views(patches.template, MAP_WIDTH).draw(meshes, colours, -limit, limit)
    return {"image": image, "scale": (css_gradient(colours), -limit, limit, unit)}
