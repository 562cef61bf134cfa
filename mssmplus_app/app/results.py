"""A group run's folder, which appears whole or not at all and never replaces other results in silence."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Any, Protocol

import pandas as pd

from mssmplus_app.app.settings import Settings
from mssmplus_app.cohort.description import describe_cohort
from mssmplus_app.cohort.question import Question
from mssmplus_app.features import FeatureSet
from mssmplus_app.io.derivatives import DEMO_NAME, GENERATED_BY, describe_output
from mssmplus_app.io.files import write_json, write_table
from mssmplus_app.options import Machine
from mssmplus_app.work.jobs import Job, fingerprint, is_finished

log = logging.getLogger(__name__)

SIMULATED = "These people are simulated. The numbers say nothing about accuracy on patients."
OPTIMISTIC = "Optimistic: --protocol published fits PLS on everyone, so it finds differences even in pure noise."
NO_INFLUENCE = {"bids_dir", "output_dir", "fs_subjects_dir", "use_plugin", *(each.name for each in fields(Machine))}


class Result(Protocol):
    """What an analysis returns. ``facts`` go into ``analysis.json``."""

    @property
    def facts(self) -> Mapping[str, Any]: ...

    @property
    def warnings(self) -> Sequence[str]: ...

    def save(self, folder: Path, /) -> None: ...


@dataclass(frozen=True)
class RunFolder:
    """``group/NAME``, for a question that has been read. The results also depend on ``depends_on``."""

    settings: Settings
    question: Question
    depends_on: Any

    def is_done(self) -> bool:
        return is_finished(self.settings.group_dir, self._digest)

    def publish(self, results: Sequence[Result]) -> None:
        describe_output(self.settings.output_dir)
        Job(self.settings.group_dir.name, self.settings.group_dir, self._digest, partial(self._write, results)).run()

    @cached_property
    def _tables(self) -> dict[str, pd.DataFrame]:
        return describe_cohort(self.question)

    @cached_property
    def _options(self) -> dict[str, Any]:
        """Those that shape the results, and no path of this machine. What the files hold is in the tables."""
        given = self.settings.keywords(Settings)
        return {name: _portable(value) for name, value in given.items() if name not in NO_INFLUENCE}

    @cached_property
    def _digest(self) -> str:
        tables = [table.to_json(orient="split") for table in self._tables.values()]
        return fingerprint(self._options, tables, self.question.cohort.template.record, self.depends_on)

    def _write(self, results: Sequence[Result], folder: Path) -> None:
        from mssmplus_app.reports.group import write_group_report

        for name, table in self._tables.items():
            write_table(folder / f"{name}.tsv", table)
        for result in results:
            result.save(folder)
        if self.settings.published:
            _mark_optimistic(folder)
        write_json(folder / "analysis.json", facts := self._facts(results))
        for warning in facts["warnings"]:
            log.warning("Warning: %s", warning)
        write_group_report(folder, self.question.cohort.template)
        if self.settings.group_dir.exists():
            _set_aside(self.settings.group_dir)

    def _facts(self, results: Sequence[Result]) -> dict[str, Any]:
        question, cohort = self.question, self.question.cohort
        is_simulated = any(each.record.get("Dataset") == DEMO_NAME for each in cohort.files_of(question.scans["scan"]))
        facts: dict[str, Any] = {
            "GeneratedBy": [GENERATED_BY],
            "name": self.settings.group_dir.name,
            "question": question.record,
            "settings": self._options | {"groups": question.outcome.groups, "age_degree": question.options.age_degree},
            "template": cohort.template.record,
            "feature_settings": question.feature_settings,
            "covariates": question.covariates,
            "harmonized_column": question.options.harmonize,
            "notes": [*[SIMULATED] * is_simulated, *question.roles.notes],
            "warnings": [*_design_warnings(question), *(text for result in results for text in result.warnings)],
            "recipes": {},
        }
        for result in results:
            facts |= {**result.facts, "recipes": facts["recipes"] | result.facts.get("recipes", {})}
        return facts


def _portable(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_portable(each) for each in value]
    if isinstance(value, str) and "/" in value and Path(value[:4000]).is_absolute():  # a file of labels
        return Path(value).name
    return value.name if isinstance(value, Path | FeatureSet) else value


def _design_warnings(question: Question) -> Iterator[str]:
    from scipy.stats import chi2_contingency

    if question.options.published:
        yield OPTIMISTIC
    if not (question.outcome.groups and question.need_labels):
        return
    groups = question.people["label"].map({1: "cases", 0: "controls"})
    versions = pd.crosstab(question.people["freesurfer_version"].fillna("unknown"), groups)
    if len(versions) > 1 and chi2_contingency(versions).pvalue < 0.05:
        counts = "; ".join(f"{name}: {row.cases} cases, {row.controls} controls" for name, row in versions.iterrows())
        yield f"The FreeSurfer version differs by diagnosis ({counts}). If not held equal, it may pass as disease."


def _mark_optimistic(folder: Path) -> None:
    """On top of each table of results. As a column's name, it travels with the table and breaks no reader."""
    for path in set(folder.glob("*/**/*.tsv")) - set(folder.glob("regions/*")):  # no PLS has touched those
        header, *rows = path.read_text("utf-8").splitlines()
        lines = [f"{header}\toptimistic", *(f"{row}\t{OPTIMISTIC}" for row in rows)]
        path.write_text("\n".join(lines) + "\n", "utf-8")


def _set_aside(folder: Path) -> None:
    names = (folder.with_name(f"{folder.name}_earlier-{number}") for number in count(1))
    kept = folder.rename(next(name for name in names if not name.exists()))
    log.warning(
        "%s held results from other settings or data, or files that were edited. They are now in %s.", folder, kept.name
    )
