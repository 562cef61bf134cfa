"""What a saved model says about itself and the people it was trained on. Reading it needs no torch."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from mssmplus_app.io.derivatives import read_record
from mssmplus_app.messages import Exit, InputError, listing

MODEL_FORMAT_VERSION = 2
SEEN = "the model was trained on this person, who is therefore not evaluated"
KEYS = {"FormatVersion", "Model", "Features", "Template", "Card", "Protocol", "Recipe", "Folds"}


def describe_model(folder: Path) -> dict[str, Any]:
    """The content of a model's ``model.json``, in the present format."""
    saved = read_record(folder / "model.json")
    if saved.get("FormatVersion", 0) > MODEL_FORMAT_VERSION:
        raise InputError(f"{folder} was written by a later MSSM+ (model format {saved['FormatVersion']}). Upgrade.")
    if not saved.keys() >= KEYS:
        inside = sorted(str(path.parent) for depth in ("*", "models/*") for path in folder.glob(f"{depth}/model.json"))
        remedy = f"Choose one of {listing(inside)}." if inside else "A model is a folder in group/NAME/models."
        raise InputError(f"{folder} has no whole model.json. {remedy}", Exit.MISSING_INPUT)
    if saved["FormatVersion"] == 1:  # it trained on all tokens, and does not name its cohort
        saved["Recipe"]["tokens_per_step"], saved["Card"]["TrainedOn"] = 0, []
    return saved


def describe_population(people: pd.DataFrame, groups: tuple[str, str] | None, columns: Iterable[str]) -> dict[str, Any]:
    """Counts and rounded percentiles only, so that no one's own values are saved."""
    ages = people["age"].dropna()
    counted = {"sex", "vendor", "freesurfer_version", *columns}
    return {
        "Groups": groups,
        "Cases": int(people["label"].sum()),
        "Controls": int((people["label"] == 0).sum()),
        "CaseShare": float(people["label"].mean()),
        "AgeMean": round(float(ages.mean()), 1) if len(ages) else None,
        "AgeRange": [math.floor(ages.quantile(0.005)), math.ceil(ages.quantile(0.995))] if len(ages) else None,
        "Counts": {column: people[column].value_counts().sort_index().to_dict() for column in sorted(counted)},
    }


def novelties(population: Mapping[str, Any], person: Mapping[str, Any]) -> list[str]:
    """How a person lies outside a training population."""
    found = []
    if ages := population["AgeRange"]:
        if pd.isna(person["age"]):
            found.append(f"age is unknown, so the training average of about {population['AgeMean']:.0f} was assumed")
        elif not ages[0] <= person["age"] <= ages[1]:
            found.append(f"age {person['age']:g} is outside the training range of {ages[0]} to {ages[1]}")
    for column, counts in population["Counts"].items():
        title, value = column.replace("freesurfer_version", "FreeSurfer version"), person[column]
        if counts and value not in counts and column != "sex":
            state = "is unknown" if pd.isna(value) or value == "unknown" else f"{value} is new"
            found.append(f"{title} {state}: the model was trained on {listing(counts, 5)}")
    return found


def cohort_digest(people: pd.DataFrame) -> str:
    """One value for all their features together. It tells which ``cohort.tsv`` is theirs, and nothing about anyone."""
    return hashlib.sha256(" ".join(sorted(people["checksum"].dropna())).encode()).hexdigest()[:24]
