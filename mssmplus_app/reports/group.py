"""The group report: one offline page, made from nothing but the files of a run's folder."""

from collections.abc import Callable
from pathlib import Path

from mssmplus_app.io.files import write_text
from mssmplus_app.io.template import Template
from mssmplus_app.reports.elements import Elements
from mssmplus_app.reports.page import render
from mssmplus_app.reports.plots import plot_style
from mssmplus_app.reports.results import Results
from mssmplus_app.reports.sections import (
    applied,
    classification,
    cohort,
    experiments,
    explanations,
    maps,
    methods,
    quality,
    vendors,
    viewer,
)

# A section's title, the file or folder without which it is left out, and what writes it.
SECTIONS: tuple[tuple[str, str, Callable[[Results], Elements]], ...] = (
    ("Saved model", "analysis.json", applied.saved_model),
    ("Group differences", "maps/summary.tsv", maps.differences),
    ("Classification", "classification/metrics.tsv", classification.scores),
    ("Held-out test", "holdout/predictions.tsv", classification.holdout),
    ("Explanations", "explanations/regions.tsv", explanations.explanations),
    ("Interactive brain", "analysis.json", viewer.viewer),
    ("Sweep", "sweep/metrics.tsv", experiments.sweep),
    ("Ablation", "ablation/metrics.tsv", experiments.ablation),
    ("Vendors", "vendors/metrics.tsv", vendors.vendors),
    ("Cohort", "cohort.tsv", cohort.cohort),
    ("Quality", "quality.tsv", quality.quality),
    ("Supervertices", "supervertices.tsv", maps.supervertices),
    ("Methods", "analysis.json", methods.methods),
)


def write_group_report(folder: Path, template: Template) -> None:
    """Make ``report.html``, ``figures`` and the tables that only the report needs."""
    results = Results(folder, template)
    with plot_style():
        sections = {title: list(write(results)) for title, needed, write in SECTIONS if results.has(needed)}
    page = render("group.html", results=results, sections={title: each for title, each in sections.items() if each})
    write_text(folder / "report.html", page)
