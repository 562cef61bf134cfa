"""What a saved model says about its question and the people who trained it. Reading it needs no torch."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mssmplus_app.cohort.question import Question
from mssmplus_app.cohort.roles import SCANNER_COLUMNS
from mssmplus_app.cohort.values import UNKNOWN_VENDOR as UNKNOWN
from mssmplus_app.features import FAMILIES, SPACES, FeatureSet
from mssmplus_app.io.derivatives import read_record
from mssmplus_app.io.feature_files import ScanFiles, freesurfer_era
from mssmplus_app.messages import Exit, InputError, listing
from mssmplus_app.models.trainers import cohort_digest

MODEL_FORMAT_VERSION = 3
SEEN = "the model was trained on this person, so the score is too sure, and no metric counts it"
ASKING = ("groups", "outcome", "trend", "converts")  # the options that say what is predicted
LEAST_PEOPLE = 5  # a value that fewer people share could tell who they are
AGE_STEP = 5  # years; the ends of the training ages are rounded outwards to it, so that they are no one's own
ENOUGH_CONTROLS = 10  # within AGE_STEP years of a person's age
TITLES = {"freesurfer_version": "FreeSurfer version", "field_strength": "field strength"}

NUMBER = int | float
KEYS: dict[str, Any] = {
    **{"FormatVersion": int, "Model": str, "Features": list, "Folds": list, "Recipe": dict},
    **{"Template.Space": str, "Template.Source": str, "Template.Identity": str},
    **{"Protocol.covariates": list, "Protocol.categories": list, "Protocol.batch": str | None},
    **{"Card.FeatureSettings": dict, "Card.CrossValidation": dict, "Card.Population.Groups": list | None},
    **{"Card.Population.AgeRange": list | None, "Card.Population.AgeMean": NUMBER | None},
    "Card.Population.Counts.freesurfer_version": dict,
}
LATER_KEYS: dict[str, Any] = {  # those that an earlier format lacks, and gains when it is read
    **{"Columns": list, "Card.TrainedOn": list, "Card.Question.name": str, "Card.Options.change": bool},
    **{"Card.Population.People": int, "Card.Population.UsualAges": list | None},
}
CLASS_KEYS = dict.fromkeys(("Cases", "Controls", "CaseShare"), NUMBER)
NUMBER_KEYS = dict.fromkeys(("OutcomeMean", "OutcomeSD"), NUMBER)


def describe_model(folder: Path) -> dict[str, Any]:
    """The content of a model's ``model.json``, with its card in the present format."""
    if not (saved := read_record(folder / "model.json")):
        inside = sorted(str(path.parent) for depth in ("*", "models/*") for path in folder.glob(f"{depth}/model.json"))
        remedy = f"Choose one of {listing(inside)}." if inside else "A model is a folder in group/NAME/models."
        raise InputError(f"{folder} has no whole model.json. {remedy}", Exit.MISSING_INPUT)
    if isinstance(version := saved.get("FormatVersion"), int) and version > MODEL_FORMAT_VERSION:
        raise InputError(f"{folder} was written by a later MSSM+ (model format {version}). Upgrade MSSM+ to use it.")
    _require_keys(folder, saved, KEYS)
    own = CLASS_KEYS if saved["Card"]["Population"]["Groups"] else NUMBER_KEYS
    _require_keys(folder, saved, {f"Card.Population.{key}": kind for key, kind in own.items()})
    if saved["FormatVersion"] < 3:
        _upgrade(saved)
    _require_keys(folder, saved, LATER_KEYS)
    if saved["Template"]["Space"] not in SPACES or not all(str(name) in FAMILIES for name in saved["Features"]):
        raise InputError(f"{folder / 'model.json'} names a space or features that this MSSM+ lacks. Upgrade MSSM+.")
    return saved


def _require_keys(folder: Path, saved: Mapping[str, Any], keys: Mapping[str, Any]) -> None:
    for key, kind in keys.items():
        value: Any = saved
        for name in key.split("."):
            value = value.get(name, ...) if isinstance(value, dict) else ...
        if not isinstance(value, kind):
            fault = "lacks" if value is ... else "has a damaged value for"
            raise InputError(f"{folder / 'model.json'} {fault} the key {key}. Copy the whole model folder again.")


def _upgrade(saved: dict[str, Any]) -> None:
    """Formats 1 and 2 always compared two groups at one visit."""
    card, rules = saved["Card"], saved["Protocol"]
    population, groups = card["Population"], card["Population"]["Groups"] or ()
    if saved["FormatVersion"] == 1:  # it trained on all tokens, and does not name its cohort
        saved["Recipe"]["tokens_per_step"], card["TrainedOn"] = 0, []
    plain: dict[str, Any] = {"interaction": None, "interaction_levels": None, "change": False, "baseline": []}
    card["Question"] = {"option": "groups", "kind": "classes", "name": " and ".join(groups), "groups": groups} | plain
    card["Options"] = {"groups": groups, "change": False}
    population |= {"People": population.get("Cases", 0) + population.get("Controls", 0), "UsualAges": None}
    saved["Columns"] = rules["covariates"] if saved["Model"] == "covariates" else []


def make_card(question: Question, feature_set: FeatureSet, results: Mapping[str, Any]) -> dict[str, Any]:
    """The card of a model that this question trained. ``results`` is its row of ``metrics.tsv``."""
    people, options, outcome = question.people, question.options, question.outcome
    asked = {name: getattr(options, name) for name in (*ASKING, "within") if getattr(options, name)}
    population = _population(people[people["role"] == "analysis"], outcome.groups, [options.harmonize])
    fitted = people[people["role"] != "holdout"]
    controls = fitted[fitted["label"] == 0] if outcome.groups else fitted
    return {
        "Use": "Research use only. Not a medical device.",
        "Question": question.record,
        "Options": (asked or {"groups": outcome.groups}) | {"change": options.change},
        "Population": population | {"UsualAges": _usual_ages(controls["age"].dropna().to_numpy(float))},
        "FeatureSettings": {family: question.feature_settings[family] for family in feature_set.families},
        "TrainedOn": [cohort_digest(question.scans[question.scans["role"] != "holdout"])],
        "CrossValidation": {name: value for name, value in results.items() if pd.notna(value)},
    }


def _population(people: pd.DataFrame, groups: tuple[str, str] | None, columns: Iterable[str | None]) -> dict[str, Any]:
    """Counts and rounded figures only, so that no one's own values are saved."""
    labels, ages = people["label"].astype(float), people["age"].dropna()
    if groups:
        outcome = {"Cases": int(labels.sum()), "Controls": int((labels == 0).sum()), "CaseShare": float(labels.mean())}
    else:
        outcome = {"OutcomeMean": float(f"{labels.mean():.4g}"), "OutcomeSD": float(f"{labels.std():.3g}")}
    youngest, oldest = ages.astype(float).quantile([0.005, 0.995]) / AGE_STEP
    counted = {"sex", "freesurfer_version", *SCANNER_COLUMNS, *filter(None, columns)}
    return {
        "Groups": groups,
        "People": len(people),
        **outcome,
        "AgeMean": round(float(ages.mean()), 1) if len(ages) else None,
        "AgeRange": [AGE_STEP * math.floor(youngest), AGE_STEP * math.ceil(oldest)] if len(ages) else None,
        "Counts": {column: common_values(people[column]) for column in sorted(counted)},
    }


def common_values(column: pd.Series) -> dict[str, int]:
    """How many people have each value, without the rare values."""
    counts = column.value_counts().sort_index()
    return {str(value): int(people) for value, people in counts[counts >= LEAST_PEOPLE].items()}


def _usual_ages(ages: np.ndarray) -> list[list[int]] | None:
    """The spans of whole years at which there are enough controls nearby."""
    if not len(ages):
        return None
    years = np.arange(131)
    is_usual = (np.abs(ages - years[:, None]) <= AGE_STEP).sum(1) >= ENOUGH_CONTROLS
    edges = np.flatnonzero(np.diff(is_usual, prepend=False, append=False))
    return (edges.reshape(-1, 2) - [0, 1]).tolist()


def beats_chance(card: Mapping[str, Any]) -> bool:
    """Whether the model did so in its own cross-validation."""
    tested = card["CrossValidation"]
    return tested.get("auroc_low", 0) > 0.5 or tested.get("r_low", 0) > 0


def mismatch(card: Mapping[str, Any], files: ScanFiles) -> str | None:
    """Why a scan's features are not of the kind that the model was trained on."""
    for family, trained in card["FeatureSettings"].items():
        if None not in (trained, made := files.settings(family)) and made != trained:
            return f"its {family} was made with {_spelt(made)}, and the model's with {_spelt(trained)}"
    eras = {freesurfer_era(version) for version in card["Population"]["Counts"]["freesurfer_version"]}
    version = files.freesurfer_version
    if "sulc" in card["FeatureSettings"] and eras and version and freesurfer_era(version) not in eras:
        return f"FreeSurfer {version} scales sulcal depth differently from the model's FreeSurfer ({eras.pop()})"
    return None


def _spelt(settings: Any) -> str:
    return listing(f"{key} {value}" for key, value in settings.items())


def novelties(population: Mapping[str, Any], person: Mapping[str, Any]) -> Iterator[str]:
    """How a person's age and scanner lie outside a training population."""
    yield from _about_age(population, person["age"])
    strange = {
        column: counts
        for column, counts in population["Counts"].items()
        if column != "sex" and set(counts) - {UNKNOWN} and _level(person[column]) not in counts
    }
    if "software" in strange:  # other software has another version too
        strange.pop("freesurfer_version", None)
    for column, counts in strange.items():
        unit, value = " T" * (column == "field_strength"), _level(person[column])
        is_whole = sum(counts.values()) >= population["People"]
        state = "is unknown" if value == UNKNOWN else f"{value}{unit} is new" + " or was rare" * (not is_whole)
        known = listing((level + unit for level in counts if level != UNKNOWN), 5)
        yield f"{TITLES.get(column, column)} {state}: the model was trained on {known}"


def _level(value: Any) -> str:
    return UNKNOWN if pd.isna(value) else str(value)


def _about_age(population: Mapping[str, Any], age: float) -> Iterator[str]:
    if not (span := population["AgeRange"]):
        return
    usual, who = population["UsualAges"], "controls" if population["Groups"] else "people"
    if pd.isna(age):
        yield f"age is unknown for this scan, so the training average of about {population['AgeMean']:.0f} was assumed"
    elif not span[0] <= age <= span[1]:
        yield f"age {round(age, 1):g} is outside the training range of {span[0]} to {span[1]}"
    elif usual is not None and not any(first <= round(age) <= last for first, last in usual):
        yield f"few training {who} were of this age (fewer than {ENOUGH_CONTROLS} within {AGE_STEP} years of {age:.0f})"
