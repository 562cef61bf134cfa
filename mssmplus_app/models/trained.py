"""What applying a saved model takes at either level: matching settings, and the cautions beside a probability."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mssmplus_app.cohort.cohort import Cohort
from mssmplus_app.cohort.question import Question, as_question, ask
from mssmplus_app.features import FeatureSet
from mssmplus_app.io.feature_files import ScanFiles, freesurfer_era
from mssmplus_app.io.selection import TRAINING_ROLES
from mssmplus_app.messages import Exit, InputError, listing
from mssmplus_app.models.card import SEEN, cohort_digest, describe_model, novelties

if TYPE_CHECKING:
    from mssmplus_app.models.ensemble import Ensemble
    from mssmplus_app.models.evaluation import Evaluation

UNCHECKED = "quality is unchecked"


MIN_LOCAL_CONTROLS = 10


def load_model(folder: str | PathLike) -> "TrainedModel":
    """Open a saved model, which is a folder in ``group/NAME/models``."""
    return TrainedModel(Path(folder).absolute(), describe_model(Path(folder)))


@dataclass(frozen=True, eq=False, repr=False)
class TrainedModel:
    """A saved model. Its weights are read when it meets a cohort, whose template it needs."""

    folder: Path
    saved: Mapping[str, Any]

    @property
    def feature_set(self) -> FeatureSet:
        return FeatureSet.of(self.saved["Features"])

    def predict(self, source: Cohort | Question, **options: Any) -> pd.DataFrame:
        """As ``predictions.tsv``."""
        return self.score(source, **options).predictions

    def with_own_question(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options with the model's features and, unless they ask for another, the question it was trained on."""
        asks = any(options.get(name) for name in ("groups", "outcome", "trend", "converts"))
        own = {} if asks else {"groups": self.saved["Card"]["Population"]["Groups"]}
        return {**options, **own, "features": self.feature_set}

    def ask(self, source: Cohort | Question, **options: Any) -> Question:
        """Who is scored, with the columns that the model reads. It stops at features of another kind."""
        if isinstance(source, Question):
            return as_question(source, options)
        needed = columns_needed(self.saved)
        options = self.with_own_question(options) | {"describe": (*options.get("describe", ()), *needed["extra"])}
        texts = tuple(name for name in needed["categories"] if name in needed["extra"])
        question = ask(source, need_labels=False, categories=texts, **options)
        for each in source.files_of(question.scans["scan"]):
            if fault := mismatch(self.saved["Card"], each):
                raise InputError(
                    f"{each.scan.name} does not suit {self.folder}: {fault}. Make its features again, or --exclude it."
                )
        return question

    def ensemble(self, cohort: Cohort) -> "Ensemble":
        from mssmplus_app.models.devices import choose_device  # a model's description needs no torch
        from mssmplus_app.models.saving import load_model

        return load_model(self.folder, cohort.template, choose_device(cohort.workspace.device))

    @property
    def _facts(self) -> dict[str, Any]:
        named = {"name": self.folder.name, "model": self.saved["Model"], "features": self.feature_set.name}
        return {"model": named | {"card": self.saved["Card"]}}

    def score(self, source: Cohort | Question, **options: Any) -> "Scoring":
        """Score a cohort, and evaluate the model on those of its people who have a label and did not train it."""
        from mssmplus_app.models.evaluation import evaluate, prediction_table, score_in_batches

        question = self.ask(source, **options)
        model, question = self.ensemble(question.cohort), question.read()
        people, probabilities, notes = question.people.assign(fold="external"), [], []
        for batch, scores in score_in_batches(model, question.features(), people):
            probabilities += scores.probabilities.tolist()
            notes += cautions(model, batch, scores.deviations)
        seen = _trained_on(model, self.folder, question.cohort.sources.output_dir, people)
        texts = ["; ".join([SEEN] * was_seen + own) or None for was_seen, own in zip(seen.tolist(), notes, strict=True)]
        predictions = prediction_table(model.method, people, np.array(probabilities)).assign(warnings=texts)
        judged = people["label"].notna() & ~seen
        rules = replace(model.protocol, covariates=question.covariates, categories=tuple(question.categories))
        evaluation = (
            evaluate(predictions[judged], people[judged], rules) if people["label"][judged].nunique() == 2 else None
        )
        warnings = list(_warnings(model, question, seen, notes, evaluation is not None))
        return Scoring(
            question, _with_unscored(predictions, question.table), evaluation, people[judged], self._facts, warnings
        )

    def adapt(self, source: Cohort | Question, **options: Any) -> "Adaptation":
        """A copy whose harmonisation also knows a new site, from that site's controls."""
        question = self.ask(source, **options)
        model = self.ensemble(question.cohort)
        question = _local_controls(model, question.read())
        controls = question.people
        added, population = controls[model.protocol.batch].value_counts().to_dict(), model.card["Population"]
        counts = {
            column: controls[column].value_counts().to_dict() | own for column, own in population["Counts"].items()
        }
        card = model.card | {
            "TrainedOn": [*model.card["TrainedOn"], cohort_digest(controls)],
            "AdaptedTo": model.card.get("AdaptedTo", {}) | added,
            "Population": population | {"Counts": counts},
        }
        adapted = replace(model.adapted(question.features(), controls), card=card)
        return Adaptation(question, adapted, self._facts | {"adapted_to": added})


@dataclass(frozen=True, eq=False, repr=False)
class Scoring:
    question: Question
    predictions: pd.DataFrame
    evaluation: "Evaluation | None"
    judged: pd.DataFrame
    facts: dict[str, Any]
    warnings: Sequence[str]

    def save(self, folder: str | PathLike) -> None:
        from mssmplus_app.models.evaluation import write_evaluation

        write_evaluation(Path(folder, "classification"), self.predictions, self.evaluation, self.judged)


@dataclass(frozen=True, eq=False, repr=False)
class Adaptation:
    question: Question
    model: "Ensemble"
    facts: dict[str, Any]
    warnings: Sequence[str] = ()

    def save(self, folder: str | PathLike) -> None:
        from mssmplus_app.models.saving import save_model

        method = self.model.method
        save_model(self.model, Path(folder, "models", f"{method.feature_set.name}_{method.model}"))


def _warnings(
    model: "Ensemble", question: Question, seen: pd.Series, notes: list[list[str]], evaluated: bool
) -> Iterator[str]:
    people = question.people
    if seen.any():
        yield f"{seen.sum():,} of these people trained the model. They are scored, but not evaluated."
    if not evaluated and people["diagnosis"].notna().any() and len(people) > 1:
        groups, trained = (
            " and ".join(each) for each in (question.outcome.groups or (), model.card["Population"]["Groups"])
        )
        yield f"No metrics: they need new people of both --groups, {groups}. The model tells {trained} apart."
    if unusual := sum(any(note != UNCHECKED for note in own) for own in notes):
        yield f"{unusual:,} of {len(people):,} people lie outside the training population; predictions.tsv says how."


def _with_unscored(predictions: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """A person whose only scans failed quality control keeps a row, without a probability."""
    failed = table[
        table["reason"].str.startswith("failed quality", na=False)
        & ~table["participant_id"].isin(predictions["participant_id"])
    ]
    rows = failed.drop_duplicates("participant_id").rename(columns={"reason": "warnings"})
    shared = predictions.iloc[0][["features", "model", "fold"]].to_dict()
    rows = rows[["participant_id", "session_id", "label", "warnings"]].astype({"label": "Int64"}).assign(**shared)
    return pd.concat([predictions, rows], ignore_index=True)


def _trained_on(model: "Ensemble", folder: Path, output_dir: Path, people: pd.DataFrame) -> pd.Series:
    """A model holds nothing about any person, but the runs that trained or adapted it do, in their ``cohort.tsv``."""
    own_run, output = folder.resolve().parent.parent, output_dir.resolve()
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


def _local_controls(model: "Ensemble", question: Question) -> Question:
    """Only the controls of sites that the model does not know keep their role."""
    batch, people = model.protocol.batch, question.people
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
    return question.of_people(chosen.index.to_numpy(), f"not one of enough controls of a new {batch}")


def columns_needed(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The table columns that a model reads, as options for ``describe`` and ``select_cohort``."""
    protocol = saved["Protocol"]
    covariates = protocol["covariates"] if saved["Model"] == "covariates" else []
    return {"extra": [*covariates, *filter(None, [protocol["batch"]])], "categories": protocol["categories"]}


def mismatch(card: Mapping[str, Any], files: ScanFiles) -> str | None:
    """Why a scan's features are not of the kind that the model was trained on."""
    for family, trained in card["FeatureSettings"].items():
        if None not in (trained, files.settings(family)) and files.settings(family) != trained:
            return f"its {family} was made with {files.settings(family)}, and the model's with {trained}"
    eras = {freesurfer_era(version) for version in card["Population"]["Counts"]["freesurfer_version"]}
    if (
        "sulc" in card["FeatureSettings"]
        and eras
        and files.freesurfer_version
        and freesurfer_era(files.freesurfer_version) not in eras
    ):
        return f"FreeSurfer {files.freesurfer_version} scales sulcal depth unlike the model's ({eras.pop()})"
    return None


def cautions(model: "Ensemble", people: pd.DataFrame, deviations: np.ndarray) -> list[list[str]]:
    """For each person, how they lie outside what the model knows. ``people`` also have ``quality`` and a version."""
    from mssmplus_app.models.ensemble import family_distances

    distances, batch, found = family_distances(deviations, model.method.feature_set), model.protocol.batch, []
    for row, person in enumerate(people.to_dict("records")):
        own = novelties(model.card["Population"], person)
        if batch and person[batch] not in model.harmonized_sites:
            own.append(f"not harmonised: the model does not know this {batch} (see --adapt)")
        if unusual := [family for family, usual in model.usual_distances.items() if distances[family][row] > usual]:
            own.append(f"the features lie outside the training population ({', '.join(unusual)})")
        found.append(own + [UNCHECKED] * (person["quality"] == "unchecked"))
    return found
