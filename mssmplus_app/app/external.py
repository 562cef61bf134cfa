"""``group --model``: score a cohort with a saved model and evaluate it, or adapt the model to a new site."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mssmplus_app.app.results import publish
from mssmplus_app.app.settings import Settings
from mssmplus_app.features import FeatureSet
from mssmplus_app.io.selection import TRAINING_ROLES
from mssmplus_app.messages import Exit, InputError, listing
from mssmplus_app.models.card import SEEN, cohort_digest, describe_model
from mssmplus_app.models.devices import choose_device
from mssmplus_app.models.ensemble import Ensemble
from mssmplus_app.models.evaluation import evaluate, prediction_table, score_in_batches, write_evaluation
from mssmplus_app.models.saving import load_model, save_model
from mssmplus_app.models.trained import UNCHECKED, cautions, columns_needed, match_model, mismatch
from mssmplus_app.workflows.enrolment import Enrolled, Enrolment

log = logging.getLogger(__name__)
MIN_LOCAL_CONTROLS = 10


def apply_model(settings: Settings) -> Exit:
    assert settings.model
    folder, saved, settings = settings.model, describe_model(settings.model), match_model(settings)
    if folder.resolve().is_relative_to(settings.group_dir.resolve()):
        raise InputError(
            f"The model lies in {settings.group_dir}, where the results would go. Give them a --name.", Exit.USAGE
        )
    enrolment = Enrolment(settings, FeatureSet.of(saved["Features"]), need_labels=False, **columns_needed(saved))
    planned = enrolment.plan()
    log.info("%s", planned.cohort.summary())
    for each in planned.files:
        if fault := mismatch(saved["Card"], each):
            raise InputError(
                f"{each.scan.name} does not suit {folder}: {fault}. Make its features again, or --exclude it."
            )
    model = load_model(folder, enrolment.template, choose_device(settings.device))
    if settings.dry_run:
        log.info("Needs %.1f GB of disk. Nothing was written.", enrolment.store.pending_gb(planned.files))
        return Exit.OK
    enrolled, act = enrolment.load(), _score
    if settings.adapt:
        enrolled, act = _local_controls(model, enrolled), _adapt
    named = {"name": folder.name, "model": saved["Model"], "features": model.method.feature_set.name}

    def write(results: Path) -> dict[str, Any]:
        return {"model": named | {"card": model.card}} | act(model, enrolment, enrolled, results)

    publish(enrolment, enrolled, sorted(folder.iterdir()), write)
    return Exit.OK


def _score(model: Ensemble, enrolment: Enrolment, enrolled: Enrolled, folder: Path) -> dict[str, Any]:
    people, probabilities, notes = enrolled.cohort.people.assign(fold="external"), [], []
    for batch, scores in score_in_batches(model, enrolment.store.features(enrolled.files), people):
        probabilities += scores.probabilities.tolist()
        notes += cautions(model, batch, scores.deviations)
    seen = _trained_on(model, enrolment.settings, people)
    texts = ["; ".join([SEEN] * was_seen + own) or None for was_seen, own in zip(seen.tolist(), notes, strict=True)]
    predictions = prediction_table(model.method, people, np.array(probabilities)).assign(warnings=texts)
    judged = people["label"].notna() & ~seen
    protocol = replace(
        model.protocol, covariates=enrolled.cohort.covariates, categories=tuple(enrolled.cohort.categories)
    )
    evaluation = (
        evaluate(predictions[judged], people[judged], protocol) if people["label"][judged].nunique() == 2 else None
    )
    write_evaluation(folder / "classification", _with_unscored(predictions, enrolled), evaluation, people[judged])
    return {"warnings": list(_warnings(model, enrolment.settings, people, seen, notes, evaluation is not None))}


def _warnings(
    model: Ensemble, settings: Settings, people: pd.DataFrame, seen: pd.Series, notes: list[list[str]], evaluated: bool
) -> Iterator[str]:
    if seen.any():
        yield f"{seen.sum():,} of these people trained the model. They are scored, but not evaluated."
    if not evaluated and people["diagnosis"].notna().any() and len(people) > 1:
        groups, trained = (" and ".join(each) for each in (settings.groups, model.card["Population"]["Groups"]))
        yield f"No metrics: they need new people of both --groups, {groups}. The model tells {trained} apart."
    if unusual := sum(any(note != UNCHECKED for note in own) for own in notes):
        yield f"{unusual:,} of {len(people):,} people lie outside the training population; predictions.tsv says how."


def _with_unscored(predictions: pd.DataFrame, enrolled: Enrolled) -> pd.DataFrame:
    """A person whose only scans failed quality control keeps a row, without a probability."""
    table = enrolled.cohort.table
    failed = table[
        table["reason"].str.startswith("failed quality", na=False)
        & ~table["participant_id"].isin(predictions["participant_id"])
    ]
    rows = failed.drop_duplicates("participant_id").rename(columns={"reason": "warnings"})
    shared = predictions.iloc[0][["features", "model", "fold"]].to_dict()
    rows = rows[["participant_id", "session_id", "label", "warnings"]].astype({"label": "Int64"}).assign(**shared)
    return pd.concat([predictions, rows], ignore_index=True)


def _trained_on(model: Ensemble, settings: Settings, people: pd.DataFrame) -> pd.Series:
    """A model holds nothing about any person, but the runs that trained or adapted it do, in their ``cohort.tsv``."""
    assert settings.model
    own_run, output = settings.model.resolve().parent.parent, settings.output_dir.resolve()
    runs = {own_run, *output.glob("group/*"), *(own_run.parent.glob("*") if own_run.parent.name == "group" else ())}
    seen = pd.Series(False, people.index)
    for run in runs:
        training = _training_people(run / "cohort.tsv")
        if run == own_run or cohort_digest(training) in model.card["TrainedOn"]:
            known = set(training["checksum"].str.split("-").explode())
            seen |= people["checksum"].str.split("-").map(known.issuperset)
            if run.is_relative_to(output):  # there, one label is one person
                seen |= people["participant_id"].isin(training["participant_id"])
    return seen


def _training_people(path: Path) -> pd.DataFrame:
    columns = ["participant_id", "role", "checksum"]
    try:
        table = pd.read_csv(path, sep="\t", dtype=str, usecols=columns)
    except (OSError, ValueError):  # not the folder of a run
        return pd.DataFrame(columns=columns, dtype=str)
    return table[table["role"].isin(TRAINING_ROLES)]


def _local_controls(model: Ensemble, enrolled: Enrolled) -> Enrolled:
    """Only the controls of sites that the model does not know keep their role."""
    batch, people = model.protocol.batch, enrolled.cohort.people
    if not batch:
        raise InputError("--adapt needs a model that was trained with --harmonize.", Exit.USAGE)
    is_usable = (people["label"] == 0) & (people["age"].notna() | (model.card["Population"]["AgeRange"] is None))
    candidates = people[is_usable & ~people[batch].isin(model.harmonized_sites)]
    counts = candidates[batch].value_counts()
    chosen = candidates[candidates[batch].map(counts) >= MIN_LOCAL_CONTROLS]
    if chosen.empty:
        raise InputError(
            f"--adapt needs at least {MIN_LOCAL_CONTROLS} controls (20 are better) with an age, from a {batch} "
            f"that is new to the model. Found: {listing(f'{site} ({count})' for site, count in counts.items())}. "
            f"It knows {listing(sorted(model.harmonized_sites))}; give a new scanner a {batch} of its own."
        )
    table = enrolled.cohort.table.copy()
    unused = (table["role"] != "excluded") & ~table["scan"].isin(chosen["scan"])
    table.loc[unused, ["role", "reason"]] = "excluded", f"not one of enough controls of a new {batch}"
    files = [enrolled.files[row] for row in chosen.index]
    return replace(enrolled, cohort=replace(enrolled.cohort, table=table), files=files)


def _adapt(model: Ensemble, enrolment: Enrolment, enrolled: Enrolled, folder: Path) -> dict[str, Any]:
    controls, name = enrolled.cohort.people, f"{model.method.feature_set.name}_{model.method.model}"
    added = controls[model.protocol.batch].value_counts().to_dict()
    population = model.card["Population"]
    counts = {column: controls[column].value_counts().to_dict() | own for column, own in population["Counts"].items()}
    card = model.card | {
        "TrainedOn": [*model.card["TrainedOn"], cohort_digest(controls)],
        "AdaptedTo": model.card.get("AdaptedTo", {}) | added,
        "Population": population | {"Counts": counts},
    }
    save_model(
        replace(model.adapted(enrolment.store.features(enrolled.files), controls), card=card), folder / "models" / name
    )
    log.info("The adapted model will be %s", enrolment.settings.group_dir / "models" / name)
    return {"warnings": [], "adapted_to": added}
