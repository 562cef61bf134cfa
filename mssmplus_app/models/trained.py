"""Applying a saved model to a cohort: who is scored, who trained it, and who counts in its metrics."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mssmplus_app.cohort.cohort import Cohort
from mssmplus_app.cohort.conditions import counted
from mssmplus_app.cohort.question import Question, as_question, ask
from mssmplus_app.cohort.roles import SCANNER_COLUMNS, as_levels
from mssmplus_app.cohort.store import StoredFeatures
from mssmplus_app.features import FeatureSet
from mssmplus_app.io.tables import column_key
from mssmplus_app.messages import Exit, InputError, count, listing, progress
from mssmplus_app.models.card import ASKING, SEEN, common_values, describe_model, mismatch
from mssmplus_app.models.trainers import Trainers, cohort_digest, keep_cohort_table
from mssmplus_app.options import ModelOptions, QuestionOptions
from mssmplus_app.work.jobs import fingerprint

if TYPE_CHECKING:  # reading a model's description needs no torch
    from mssmplus_app.models.ensemble import Ensemble
    from mssmplus_app.models.evaluation import Evaluation

MIN_LOCAL_CONTROLS = 10
SCANS_AT_ONCE = 256


def load_model(folder: str | PathLike) -> "TrainedModel":
    """Open a saved model.

    Parameters
    ----------
    folder : path
        A folder of ``group/NAME/models``, or a copy of one. Every released format opens.

    Returns
    -------
    TrainedModel

    Examples
    --------
    >>> model = mp.load_model(model_dir)
    >>> model.card["Question"]["name"]
    'AD and CN'
    """
    return TrainedModel(Path(folder).absolute(), describe_model(Path(folder)))


@dataclass(frozen=True, eq=False, repr=False)
class TrainedModel:
    """A saved model, from ``load_model``. Its weights are read when it meets a cohort, whose template it needs.

    Attributes
    ----------
    folder : Path
    card : dict
        The question that it answers, the people who trained it, and its cross-validated scores.
    feature_set : FeatureSet
    """

    folder: Path
    saved: Mapping[str, Any]

    def __repr__(self) -> str:
        return f"<TrainedModel {self.saved['Model']} of {self.feature_set.name}, about {self.card['Question']['name']}>"

    @property
    def card(self) -> dict[str, Any]:
        return self.saved["Card"]

    @property
    def feature_set(self) -> FeatureSet:
        return FeatureSet.of(self.saved["Features"])

    @property
    def column(self) -> str:
        """What the tables call its score."""
        return "probability" if self.card["Population"]["Groups"] else "prediction"

    def predict(self, source: Cohort | Question, **options: Any) -> pd.DataFrame:
        """Score every scan of a cohort.

        Parameters
        ----------
        source : Cohort or Question
        **options
            Those of ``ask``, such as ``where``. The labels are those of the model's own question, unless ``groups``,
            ``outcome``, ``trend`` or ``converts`` asks another.

        Returns
        -------
        pandas.DataFrame
            As ``predictions.tsv``: a row for each scan, or for each person if the model reads yearly change.

        Examples
        --------
        >>> table = mp.load_model(model_dir).predict(cohort)
        >>> bool((table.probability_low <= table.probability).all())
        True
        """
        return self.score(source, **options).predictions

    def score(self, source: Cohort | Question, *, prevalence: float | None = None, **options: Any) -> "Scoring":
        """Score every scan, and evaluate the model on the people who have a label and did not train it.

        Parameters
        ----------
        source : Cohort or Question
        prevalence : float, optional
            A share of cases, at which the metrics also give predictive values.
        **options
            As for ``predict``.

        Returns
        -------
        Scoring
            With ``predictions``, ``metrics`` and ``warnings``, and ``save(folder)`` to write them.

        Examples
        --------
        >>> scoring = mp.load_model(model_dir).score(cohort, where="age>70")
        >>> list(scoring.predictions.columns[:4])
        ['features', 'model', 'participant_id', 'session_id']
        """
        from mssmplus_app.models.assessment import assess

        prevalence = ModelOptions(prevalence=prevalence).prevalence
        question = _read_every_visit(self.ask(source, **options))
        cohort, is_change = question.cohort, question.options.change
        visits = self.prepare(cohort, question.scans if is_change else question.eligible, self.trainers(cohort))
        scans = _by_person(visits) if is_change else visits
        features = question.features(self.feature_set) if is_change else self.features(cohort, scans)
        parts = []
        with self.opened(cohort) as model:
            for rows in progress(np.array_split(np.arange(len(scans)), -(-len(scans) // SCANS_AT_ONCE)), "Scoring"):
                batch = scans.iloc[rows]
                parts.append(assess(model, batch, model.score(features.of_people(rows), batch, explain=False)))
        return Scoring(self, model, question, scans, pd.concat(parts), prevalence)

    def adapt(self, source: Cohort | Question, **options: Any) -> "Adaptation":
        """Make a copy whose harmonisation also knows new sites, from the controls of those sites.

        Parameters
        ----------
        source : Cohort or Question
            It needs at least 10 controls of a site that the model does not know.
        **options
            As for ``predict``.

        Returns
        -------
        Adaptation
            Its ``save(folder)`` writes the copy into ``folder/models``.

        Examples
        --------
        >>> mp.load_model(model_dir).adapt(cohort)
        Traceback (most recent call last):
        mssmplus_app.messages.InputError: --adapt needs a model of two groups that was trained with --harmonize.
        """
        batch, population = self.saved["Protocol"]["batch"], self.card["Population"]
        if not (batch and population["Groups"]):
            raise InputError("--adapt needs a model of two groups that was trained with --harmonize.", Exit.USAGE)
        question = self.ask(source, **options)
        model = self.ensemble(question.cohort)
        question = _local_controls(model, question.read())
        controls = question.people
        added = common_values(controls[batch])
        counts = {column: common_values(controls[column]) | own for column, own in population["Counts"].items()}
        card = self.card | {
            "TrainedOn": [*self.card["TrainedOn"], cohort_digest(question.scans)],
            "AdaptedTo": self.card.get("AdaptedTo", {}) | added,
            "Population": population | {"Counts": counts},
        }
        adapted = replace(model.adapted(question.features(self.feature_set), controls), card=card)
        return Adaptation(question, adapted, {"model": self.record, "adapted_to": added})

    @cached_property
    def digest(self) -> str:
        """Of all that it holds. From format 3 on, its description has the other files' checksums."""
        return fingerprint(self.saved, self.saved.get("Checksums") or sorted(self.folder.glob("*.safetensors")))

    @property
    def record(self) -> dict[str, Any]:
        """For ``analysis.json``."""
        method = {"model": self.saved["Model"], "features": self.feature_set.name}
        return {"name": self.folder.name, **method, "card": self.card}

    def with_own_question(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options with the model's features and, unless they ask for another, the question it was trained on."""
        own = {"change": self.card["Options"]["change"]}
        if options.get("change") and not own["change"]:
            self._refuse("reads one scan at a time, not yearly change. Leave out --change: every visit is scored.")
        if not any(options.get(name) for name in ASKING):
            own = {name: self.card["Options"].get(name) for name in (*ASKING, "within", "change")}
        return {**options, **own, "features": self.feature_set}

    def require_single_scans(self) -> None:
        """Stop if the model cannot score one scan alone."""
        if self.card["Options"]["change"]:
            self._refuse("reads yearly change, which one scan does not show. Apply it at the group level.")

    def _refuse(self, reason: str) -> None:
        raise InputError(f"The model in {self.folder} {reason}", Exit.USAGE)

    @property
    def columns(self) -> tuple[str, ...]:
        """Those of the people's tables that it reads."""
        return tuple(dict.fromkeys(filter(None, [*self.saved["Columns"], self.saved["Protocol"]["batch"]])))

    @property
    def text_columns(self) -> tuple[str, ...]:
        """Those of ``columns`` that must be read as text, even if they hold digits."""
        rules = self.saved["Protocol"]
        texts = {*rules["categories"]} - {*SCANNER_COLUMNS} | {rules["batch"]}
        return tuple(name for name in self.columns if name in texts)

    def ask(self, source: Cohort | Question, **options: Any) -> Question:
        """The question of who is scored and evaluated. It stops at features or labels of another kind."""
        if isinstance(source, Question):
            asked = as_question(source, options).asked
            if not source.need_labels and self._has_asked(asked):
                return source
            source, options = source.cohort, asked.keywords(QuestionOptions)
        described = options.get("describe") or ()
        described = (*([described] if isinstance(described, str) else described), *self.columns)
        options = self.with_own_question(options) | {"describe": described}
        question = ask(source, need_labels=False, categories=self.text_columns, **options)
        if bool(question.outcome.groups) != bool(self.card["Population"]["Groups"]):
            kind, others = (
                ("groups", "--groups or --converts") if question.outcome.groups else ("a number", "--outcome")
            )
            self._refuse(f"is about {self.card['Question']['name']}, so it cannot be tested on {kind}. Omit {others}.")
        if question.scans.empty:
            raise InputError(f"No one can be scored.\n{question.summary()}", Exit.EMPTY_SELECTION)
        for each in question.cohort.files_of(question.eligible["scan"]):
            if fault := mismatch(self.card, each):
                raise InputError(
                    f"{each.scan.name} does not suit {self.folder}: {fault}. Make its features again, or --exclude it."
                )
        if len(question.eligible) == len(question.scans) or question.options.change:
            return question
        note = "Every visit is scored. A person's other scans are excluded from the metrics only."
        return replace(question, first_notes=(*question.first_notes, note))

    def _has_asked(self, asked: QuestionOptions) -> bool:
        own = QuestionOptions(**self.with_own_question(asked.keywords(QuestionOptions)))
        return own == asked and set(self.columns) <= set(asked.describe)

    def ensemble(self, cohort: Cohort, device: Any = "cpu") -> "Ensemble":
        """The weights."""
        from mssmplus_app.models.saving import load_ensemble

        return load_ensemble(self.folder, cohort.template, device)

    @contextmanager
    def opened(self, cohort: Cohort) -> Iterator["Ensemble"]:
        """The weights on the cohort's device."""
        from mssmplus_app.models.devices import on_device

        with on_device(cohort.workspace.device) as device:
            yield self.ensemble(cohort, device)

    def features(self, cohort: Cohort, scans: pd.DataFrame) -> StoredFeatures:
        return cohort.store.features(cohort.files_of(scans["scan"]), self.feature_set)

    def trainers(self, cohort: Cohort) -> Trainers:
        return Trainers.find(self.folder, self.card["TrainedOn"], cohort.sources.output_dir)

    def prepare(self, cohort: Cohort, scans: pd.DataFrame, trainers: Trainers) -> pd.DataFrame:
        """Rows of a cohort's table, whose features are in the store, as the model and ``assess`` read them."""
        spelt = {column_key(name): name for name in scans}
        scans = scans.assign(**{name: scans[spelt[column_key(name)]] for name in self.columns})
        for name in set(self.columns) - {*self.text_columns, *SCANNER_COLUMNS}:
            if (texts := scans[name][pd.to_numeric(scans[name], errors="coerce").isna()].dropna()).size:
                raise InputError(f"The model reads {name} as a number, but the tables hold text: {counted(texts)}.")
        files = cohort.files_of(scans["scan"])
        masks = (cohort.store.missing([each], self.feature_set).values() for each in files)
        return scans.assign(
            **{name: as_levels(scans[name]) for name in SCANNER_COLUMNS},
            filled_share=[max(map(np.mean, own)) for own in masks],
            trained=scans["participant_id"].isin(trainers.among(cohort, scans["scan"], self.feature_set)),
        )


def _read_every_visit(question: Question) -> Question:
    """With every scan that is scored in the store, and its checksum in the table."""
    cohort, needed = question.cohort, question.feature_set
    if not question.options.change:
        faults = cohort.read(question.eligible["scan"].tolist(), needed)
        question = replace(question, faults=faults) if faults else question
    question = question.read()
    if question.scans.empty:
        raise InputError(f"No one can be scored.\n{question.summary()}", Exit.EMPTY_SELECTION)
    if question.options.change:
        return question
    table, scored = question.table.copy(), question.roles.eligible
    table.loc[scored, "checksum"] = [
        cohort.store.checksum(each, needed) for each in cohort.files_of(table["scan"][scored])
    ]
    return replace(question, settled=replace(question.roles, table=table))


def _by_person(visits: pd.DataFrame) -> pd.DataFrame:
    """Each person's first visit, which stands for their yearly change, with the worst of their visits' gaps."""
    worst = visits.groupby("participant_id")["filled_share"].transform("max")
    return visits.assign(filled_share=worst).drop_duplicates("participant_id")


@dataclass(frozen=True, eq=False, repr=False)
class Scoring:
    """What a saved model made of a cohort. ``assessed`` has a row for each of ``scans``."""

    source: TrainedModel
    model: "Ensemble"
    question: Question
    scans: pd.DataFrame
    assessed: pd.DataFrame
    prevalence: float | None

    @cached_property
    def _counted(self) -> pd.Series:
        """One scan of each person who has a label and did not train the model."""
        return (self.scans["role"] != "excluded") & self.scans["label"].notna() & ~self.scans["trained"]

    def _table(self, scans: pd.DataFrame, values: Any) -> pd.DataFrame:
        from mssmplus_app.models.evaluation import prediction_table

        return prediction_table(self.model.method, scans.assign(fold="external"), values, self.model.rules.outcome)

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """As ``predictions.tsv``. A scan that cannot be scored keeps its row, with the reason."""
        scans, assessed, column = self.scans, self.assessed, self.source.column
        table = self._table(scans, assessed[column]).assign(
            warnings=assessed["cautions"].map(lambda own: "; ".join(own) or None),
            years=scans["years"].astype(float),
            **assessed[[f"{column}_low", f"{column}_high", "conclusion"]],
            trained=scans["trained"],
            evaluated=self._counted & (self.evaluation is not None),
        )
        if (failed := self._unscored).size:
            trained = failed["participant_id"].isin(scans["participant_id"][scans["trained"]])
            own = {"warnings": failed["reason"], "years": failed["years"].astype(float), "trained": trained}
            table = pd.concat([table, self._table(failed, np.nan).assign(**own, evaluated=False)]).sort_index()
        return table.reset_index(drop=True)

    @property
    def _unscored(self) -> pd.DataFrame:
        question, table = self.question, self.question.table
        if question.options.change:
            return table[:0]
        files = question.cohort.files_of(question.cohort.selected)
        faults = {each.scan.name: each.problem(question.feature_set.families) for each in files}
        faults |= question.faults
        return table[table["reason"].notna() & (table["reason"] == table["scan"].map(faults))]

    @cached_property
    def evaluation(self) -> "Evaluation | None":
        from mssmplus_app.models.evaluation import Evaluation, can_evaluate

        question, rules, scans = self.question, self.model.rules, self.scans[self._counted]
        if not can_evaluate(scans["label"], rules.outcome):
            return None
        table = self._table(scans, self.assessed[self.source.column][self._counted])
        rules = replace(rules, covariates=question.covariates, categories=tuple(question.categories))
        prevalence = self.prevalence if question.outcome.groups else None
        return Evaluation(table, question.rows_for_fitting(scans), rules, question.options.subgroups or (), prevalence)

    @property
    def metrics(self) -> pd.DataFrame:
        """As ``metrics.tsv``. It is empty unless enough people have a label and did not train the model."""
        return self.evaluation.table() if self.evaluation else pd.DataFrame()

    @property
    def facts(self) -> dict[str, Any]:
        from mssmplus_app.models.devices import choose_device, describe_device

        people = self.scans.drop_duplicates("participant_id")
        counts = {"scans": len(self.scans), "people": len(people), "trained": int(people["trained"].sum())}
        own = self.source.record | counts | {"evaluated": int(self.predictions["evaluated"].sum())}
        return {"model": own, "devices": [describe_device(choose_device(self.question.cohort.workspace.device))]}

    @property
    def warnings(self) -> list[str]:
        return [*self._about_trainers(), *self._about_scans()]

    def _about_trainers(self) -> Iterator[str]:
        people, outcome = self.scans[self.scans["role"] != "excluded"], self.question.outcome
        if trained := int(people["trained"].sum()):
            yield f"{trained:,} of these people trained the model. They are scored, but not evaluated."
        converters = people[people["label"] == 1]
        if outcome.option == "converts" != self.source.card["Question"]["option"] and converters["trained"].any():
            yield (
                f"{converters['trained'].sum():,} of the {len(converters):,} converters trained the model with a later "
                "scan, so they are missing from this test. Train it again on first visits only, with --where years=0."
            )
        if not self.evaluation and len(people) > 1 and people[list(outcome.columns)].notna().any(axis=None):
            need = " and ".join(outcome.groups) + ", both" if outcome.groups else f"several values of {outcome.name}"
            yield (
                f"There are no metrics. They need people who did not train the model, with {need}. The model itself is "
                f"about {self.source.card['Question']['name']}."
            )

    def _about_scans(self) -> Iterator[str]:
        from mssmplus_app.models.assessment import UNCHECKED

        total, assessed = count(len(self.scans), "score"), self.assessed
        if absent := [name for name in self.source.columns if self.scans[name].isna().all()]:
            yield (
                f"The model reads {listing(absent)}, which no one here has, so the training average was assumed. Give "
                "a table with --phenotype, or name the column with --column NAME=COLUMN."
            )
        if unreliable := int((assessed["conclusion"] == "unreliable").sum()):
            yield (
                f"{unreliable:,} of {total} are unreliable, because the scan has invalid values or lies far outside "
                "the training population. predictions.tsv says which."
            )
        if unusual := sum(bool(set(own) - {UNCHECKED, SEEN}) for own in assessed["cautions"]):
            yield f"{unusual:,} of {total} come with a caution, which the column warnings of predictions.tsv gives."

    def save(self, folder: str | PathLike) -> None:
        """Write ``classification/`` into a folder."""
        from mssmplus_app.models.evaluation import write_evaluation

        write_evaluation(Path(folder, "classification"), self.predictions, self.evaluation)


@dataclass(frozen=True, eq=False, repr=False)
class Adaptation:
    """A model that also knows the sites of the ``question``'s controls."""

    question: Question
    model: "Ensemble"
    facts: dict[str, Any]
    warnings: Sequence[str] = ()

    def save(self, folder: str | PathLike) -> None:
        """Write ``models/SET_MODEL`` into a folder, and the ``cohort.tsv`` that says who adapted it."""
        from mssmplus_app.models.saving import save_model

        method = self.model.method
        if (place := Path(folder, "models", f"{method.feature_set.name}_{method.model}")).exists():
            raise InputError(f"{place} exists, and may be the model that was adapted. Choose a new folder.", Exit.USAGE)
        save_model(self.model, place)
        keep_cohort_table(self.question, Path(folder))


def _local_controls(model: "Ensemble", question: Question) -> Question:
    """Only the controls of sites that the model does not know keep their role."""
    batch, people = model.rules.batch, question.people
    is_usable = (people["label"] == 0) & (people["age"].notna() | (model.card["Population"]["AgeRange"] is None))
    candidates = people[is_usable & ~people[batch].isin(model.harmonized_sites)]
    counts = candidates[batch].value_counts()
    chosen = candidates[candidates[batch].map(counts) >= MIN_LOCAL_CONTROLS]
    if chosen.empty:
        raise InputError(
            f"--adapt needs at least {MIN_LOCAL_CONTROLS} controls (20 are better) with an age, from a {batch} "
            f"that is new to the model. Found: {listing(f'{site} ({n})' for site, n in counts.items())}. "
            f"It knows {listing(sorted(model.harmonized_sites))}; give a new scanner a {batch} of its own."
        )
    return question.of_people(chosen.index.to_numpy(), f"not one of enough controls of a new {batch}")
