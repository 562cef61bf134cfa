"""A question: which scans are used, the outcome, what is held equal, who is the same person, and each one's weight.

Groups, a score, a trend, an interaction, change and conversion are ways to build one. Maps and models read only
``people``, ``features`` and the design, so they do not know which was asked.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mssmplus_app.cohort import change
from mssmplus_app.cohort.cohort import Cohort
from mssmplus_app.cohort.outcomes import Outcome
from mssmplus_app.cohort.requirements import require_answerable
from mssmplus_app.cohort.roles import SCANNER_COLUMNS, Roles, as_levels, assign_roles
from mssmplus_app.cohort.store import StoredFeatures
from mssmplus_app.features import FAMILIES, FeatureSet, union
from mssmplus_app.io.feature_files import common_settings
from mssmplus_app.io.selection import TRAINING_ROLES
from mssmplus_app.messages import Exit, InputError, count, listing
from mssmplus_app.options import QuestionOptions, split_options
from mssmplus_app.stats.design import Design
from mssmplus_app.work.jobs import fingerprint

log = logging.getLogger(__name__)


def ask(cohort: Cohort, *, need_labels: bool = True, categories: tuple[str, ...] = (), **options: Any) -> "Question":
    """Say what is asked of a cohort, and find out who can answer it. No feature file is read yet.

    Every analysis takes the result in place of a cohort, or takes these keywords itself and calls this function.

    Parameters
    ----------
    cohort : Cohort
    groups : (str, str), default ("AD", "CN")
        The cases and the controls. Each is a diagnosis, a comma list of diagnoses, or a condition such as
        ``"AV45>1.11"``.
    outcome : str, optional
        A column of numbers, in place of ``groups``.
    trend : sequence of str, optional
        Three or more diagnoses, which count as 0, 1, 2 and so on, in place of ``groups``.
    converts : (str, str), optional
        Compare the people with the first diagnosis who get the second with those who do not.
    within : float, default 3
        The time limit of ``converts``, in years.
    interaction : str, optional
        Map how the effect depends on this column, which holds a number or two categories.
    change : bool, default False
        Ask the question of each person's yearly change.
    where : str or sequence of str, optional
        Conditions that every scan must meet.
    covariates : sequence of str, optional
        The columns that are held equal. By default these are age, sex, vendor, site, field strength and software,
        where they are known and vary.
    features : str or sequence of str, optional
        The feature sets. By default they are those that the cohort was loaded with.
    need_labels : bool, default True
        If false, people without an outcome or a covariate take part too, as they do when a model scores them.
    categories : tuple of str, optional
        Columns whose values are categories even if they are digits.
    **options
        ``min_age``, ``max_age``, ``holdout``, ``age_degree``, ``harmonize``, ``baseline``, ``subgroups``,
        ``leave_out``, ``describe``, ``protocol`` and ``seed``, as the command's options of those names.

    Returns
    -------
    Question

    Examples
    --------
    >>> mp.ask(cohort, groups=("AD", "CN"))
    <Question about AD and CN: 60 people>
    >>> mp.ask(cohort, outcome="MMSE", where="sex=F").people["sex"].unique().tolist()
    ['F']
    """
    if not isinstance(cohort, Cohort):
        raise TypeError(f"A question is asked of a Cohort, from load_cohort, and not of a {type(cohort).__name__}.")
    asked = QuestionOptions(**split_options(options, QuestionOptions)[0])
    asked = replace(asked, features=asked.features or cohort.feature_sets)
    cohort.require(needed := union(asked.features or ()))
    cohort, notes = _stream_for_change(cohort) if asked.change else (cohort, ())
    return Question(cohort, asked, needed, need_labels, categories, notes)


def as_question(source: "Cohort | Question", options: Mapping[str, Any]) -> "Question":
    """For the functions that take either a question, or a cohort and a question's options."""
    if not isinstance(source, Question):
        return ask(source, **options)
    if options:
        raise InputError(f"The question is already asked, so {listing(options)} cannot change it.", Exit.USAGE)
    return source


def _stream_for_change(cohort: Cohort) -> tuple[Cohort, tuple[str, ...]]:
    """The longitudinal features, if most people with several visits have them. The two kinds are never pooled."""
    if not cohort.longitudinal:
        return cohort, ()
    crosswise, along = (
        int((pd.Series([files.scan.subject for files in each.files_of(each.selected)]).value_counts() > 1).sum())
        for each in (cohort, cohort.longitudinal)
    )
    people = count(along, "person", "people")
    if 2 * along < crosswise:
        return cohort, (f"Only {people} of {crosswise:,} have longitudinal reconstructions, so none is used.",)
    return cohort.longitudinal, (f"Change is measured on FreeSurfer's longitudinal reconstructions, of {people}.",)


@dataclass(frozen=True, eq=False, repr=False)
class Question:
    """What is asked of a cohort, and of whom. ``ask`` makes one.

    Attributes
    ----------
    table : DataFrame
        Every scan with its ``role`` and, if it is excluded, the ``reason``, as in ``cohort.tsv``.
    people : DataFrame
        One row for each person who takes part. ``label`` is the outcome: 1 for a case and 0 for a control, or a number.
    covariates : tuple of str
        The columns that are held equal.

    Examples
    --------
    >>> question = mp.ask(cohort)
    >>> question.people["label"].value_counts().to_dict()
    {0.0: 36, 1.0: 24}
    >>> print(question.summary())
    People used: 60, with one scan each. ...
    """

    cohort: Cohort
    asked: QuestionOptions
    feature_set: FeatureSet  # the families that are read
    need_labels: bool = True
    texts: tuple[str, ...] = ()
    first_notes: tuple[str, ...] = ()
    faults: Mapping[str, str] = field(default_factory=dict)
    settled: Roles | None = None  # once the features are read

    def __post_init__(self) -> None:
        _ = self.feature_settings  # a question that cannot be asked fails at once

    def __repr__(self) -> str:
        return f"<Question about {self.outcome.name}: {count(len(self.people), 'person', 'people')}>"

    @cached_property
    def roles(self) -> Roles:
        if self.settled:
            return self.settled
        how: dict[str, Any] = {"need_labels": self.need_labels, "categories": self.texts}
        roles = assign_roles(self.cohort, self.asked, union(self.feature_sets), self.faults, **how)
        return replace(roles, notes=(*self.first_notes, *roles.notes))

    @property
    def options(self) -> QuestionOptions:
        """As they were asked, with what the data decided filled in."""
        return self.roles.options

    @property
    def outcome(self) -> Outcome:
        return self.roles.outcome

    @property
    def feature_sets(self) -> tuple[FeatureSet, ...]:
        return self.asked.features or ()

    @property
    def covariates(self) -> tuple[str, ...]:
        return self.options.covariates or ()

    @property
    def categories(self) -> frozenset[str]:
        return self.roles.categories

    @property
    def table(self) -> pd.DataFrame:
        """Every scan and listed person with their role, as in ``cohort.tsv``."""
        return self.roles.table

    @cached_property
    def scans(self) -> pd.DataFrame:
        """The rows of ``table`` that have a role: one for each person, or all their visits for ``change``."""
        return self.table[self.table["role"] != "excluded"].reset_index(drop=True)

    @property
    def eligible(self) -> pd.DataFrame:
        """The rows of ``table`` that are sound and meet the conditions, whether or not they answer the question."""
        return self.table[self.roles.eligible]

    @cached_property
    def people(self) -> pd.DataFrame:
        """One row for each person with a role, as ``rows_for_fitting`` gives their first scan, and their ``weight``."""
        people = self.rows_for_fitting(self.scans.drop_duplicates("participant_id")).assign(weight=1.0)
        if self.options.change and len(people):
            # From the visits' times alone, so that no fit learns anything of its test people.
            people["weight"] = change.slope_weights(self._slopes.spreads, change.USUAL_RATIO)
            if self.settled:
                visits = self.scans.groupby("participant_id", sort=False)[["checksum", "years"]]
                people["checksum"] = [fingerprint(own.to_json(orient="values")) for _, own in visits]
        return people

    def rows_for_fitting(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Rows of ``table`` with the scanner's columns as categories, and with the outcome in ``label`` alone."""
        levels = {name: as_levels(rows[name]) for name in SCANNER_COLUMNS}
        hidden = {name: np.nan for name in ("age", "sex") if name in self.outcome.columns}
        return rows.assign(**levels | hidden).reset_index(drop=True)

    def rows(self, *roles: str) -> np.ndarray:
        """The positions in ``people`` of those who have one of these roles."""
        return np.flatnonzero(self.people["role"].isin(roles))

    @cached_property
    def feature_settings(self) -> dict[str, Any]:
        """How each family was measured. It is the same for all scans, or the question is refused."""
        return common_settings(
            self.cohort.files_of(self.scans["scan"]), self.feature_set.families, self.cohort.template
        )

    @property
    def available(self) -> FeatureSet:
        """The families that every scan in use has."""
        files = self.cohort.files_of(self.scans["scan"])
        return FeatureSet.of(family for family in FAMILIES if all(family in each.paths for each in files))

    @property
    def record(self) -> dict[str, Any]:
        """For ``analysis.json`` and a saved model."""
        interaction = self.options.interaction
        levels = self._moderator_levels if interaction in self.categories else None
        extras = {"interaction": interaction, "interaction_levels": levels, "change": self.options.change}
        return self.outcome.record | extras | {"baseline": self.options.baseline or ()}

    def summary(self) -> str:
        """The counts by group, the exclusions by reason and the notes, as the command prints them."""
        return self.roles.summary()

    def require(self, folds: int | None = None) -> None:
        """Stop, with the cause, if these people cannot give maps or, with ``folds``, be cross-validated."""
        require_answerable(self.roles, folds)

    def read(self, feature_set: FeatureSet | None = None) -> "Question":
        """The question with its features in the store. A scan that proves damaged or a copy gives way."""
        feature_set = union([self.feature_set, feature_set or self.feature_set])
        if self.settled and feature_set == self.feature_set:
            return self
        question = self
        while faults := self.cohort.read(question.scans["scan"].tolist(), feature_set):
            for name, fault in faults.items():
                log.warning("Leaving out %s: %s", name, fault)
            question = replace(question, faults={**question.faults, **faults}, settled=None)
        files = self.cohort.files_of(question.scans["scan"])
        checksums = {each.scan.name: self.cohort.store.checksum(each, feature_set) for each in files}
        table = question.table.assign(checksum=question.table["scan"].map(checksums))
        return replace(question, feature_set=feature_set, settled=replace(question.roles, table=table))

    def of_people(self, rows: np.ndarray, reason: str = "not in this subset") -> "Question":
        """The same question of these positions in ``people`` alone, once it is read."""
        table = self.table.copy()
        others = (table["role"] != "excluded") & ~table["participant_id"].isin(self.people["participant_id"].iloc[rows])
        table.loc[others, ["role", "reason"]] = "excluded", reason
        return replace(self, settled=replace(self.roles, table=table))

    def features(self, feature_set: FeatureSet | None = None) -> StoredFeatures:
        """(n_cortex, n_maps, n_people) on disk, in the order of ``people``: their maps, or their yearly change."""
        feature_set = feature_set or self.feature_set
        if self.options.change:
            return self._slopes.features(feature_set)
        return self.cohort.store.features(self.cohort.files_of(self.scans["scan"]), feature_set)

    def missing(self, feature_set: FeatureSet) -> dict[str, np.ndarray]:
        """By family, the cortex vertices at which some scan in use had no value of its own."""
        return self.cohort.store.missing(self.cohort.files_of(self.scans["scan"]), feature_set)

    @cached_property
    def _slopes(self) -> change.Slopes:
        return change.Slopes(self.cohort, self.scans)

    @property
    def for_maps(self) -> "Question":
        """Without the people who are held out."""
        return self.of_people(self.rows(*TRAINING_ROLES), "held out")

    @property
    def held_equal_names(self) -> tuple[str, ...]:
        """In maps. A covariate removes a batch's shift exactly, so maps need no ComBat."""
        names = (*self.covariates, self.options.harmonize, self.options.interaction)
        return () if self.options.published else tuple(dict.fromkeys(filter(None, names)))

    @property
    def held_equal(self) -> np.ndarray:
        """(n_people, k), without an intercept: the covariates and, with an interaction, both main effects."""
        design = Design.fit(self.people, self.held_equal_names, self.categories, max(self.options.age_degree, 1))
        main_effect = [self.people["label"]] if self.options.interaction else []
        return np.column_stack([design.matrix(self.people), *main_effect])

    @property
    def tested(self) -> np.ndarray:
        """(n_people,): the column of the linear model whose effect is mapped."""
        labels = self.people["label"].to_numpy(float)
        if not (name := self.options.interaction):
            return labels
        column = self.people[name]
        moderator = (column == self._moderator_levels[1] if name in self.categories else column).to_numpy(float)
        return (labels - labels.mean()) * (moderator - moderator.mean())

    @property
    def _moderator_levels(self) -> list[str]:
        """The interaction is the effect in the second less that in the first."""
        return sorted(self.people[self.options.interaction].dropna().unique())

    @property
    def weights(self) -> np.ndarray | None:
        """(n_people,): each person's weight in maps, where they differ."""
        return self._slopes.weights(union(self.feature_sets)) if self.options.change else None
