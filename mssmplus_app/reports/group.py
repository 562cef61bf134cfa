"""The group report: one offline page with its methods text, made from nothing but the files of a run's folder."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from mssmplus_app.cohort.outliers import OUTLIER_SPREADS
from mssmplus_app.features import FAMILIES, FeatureSet, union
from mssmplus_app.io.files import write_text
from mssmplus_app.io.template import Template
from mssmplus_app.messages import count
from mssmplus_app.recipes import MODELS
from mssmplus_app.reports import wording
from mssmplus_app.reports.page import render
from mssmplus_app.reports.plots import plot_style
from mssmplus_app.reports.results import Blocks, References, Results, Text
from mssmplus_app.reports.sections import experiments, explanations, maps, people, prediction, viewer
from mssmplus_app.surface.quality import CHECKS

# The methods text cites one as [@key]; they are numbered as they first appear.
SOURCES = {
    "paper": "Baek G, Salat DH, Jang I, Alzheimer's Disease Neuroimaging Initiative (2026). Improved multiscale "
    "structural mapping with supervertex vision transformer for the detection of Alzheimer's disease "
    "neurodegeneration. Human Brain Mapping 47(8), e70548. doi:10.1002/hbm.70548.",
    "freesurfer": "Dale AM, Fischl B, Sereno MI (1999). Cortical surface-based analysis. I. Segmentation and surface "
    "reconstruction. NeuroImage 9, 179-194.",
    "fastsurfer": "Henschel L, Conjeti S, Estrada S, Diers K, Fischl B, Reuter M (2020). FastSurfer - a fast and "
    "accurate deep learning based neuroimaging pipeline. NeuroImage 219, 117012.",
    "desikan": "Desikan RS, Ségonne F, Fischl B, et al. (2006). An automated labeling system for subdividing the human "
    "cerebral cortex on MRI scans into gyral based regions of interest. NeuroImage 31, 968-980.",
    "permutation": "Winkler AM, Ridgway GR, Webster MA, Smith SM, Nichols TE (2014). Permutation inference for the "
    "general linear model. NeuroImage 92, 381-397.",
    "tfce": "Smith SM, Nichols TE (2009). Threshold-free cluster enhancement: addressing problems of smoothing, "
    "threshold dependence and localisation in cluster inference. NeuroImage 44, 83-98.",
    "fdr": "Benjamini Y, Hochberg Y (1995). Controlling the false discovery rate: a practical and powerful approach to "
    "multiple testing. Journal of the Royal Statistical Society B 57, 289-300.",
    "combat": "Johnson WE, Li C, Rabinovic A (2007). Adjusting batch effects in microarray expression data using "
    "empirical Bayes methods. Biostatistics 8, 118-127.",
    "overlap": "Li F, Morgan KL, Zaslavsky AM (2018). Balancing covariates via propensity score weighting. Journal of "
    "the American Statistical Association 113, 390-400.",
    "delong": "DeLong ER, DeLong DM, Clarke-Pearson DL (1988). Comparing the areas under two or more correlated "
    "receiver operating characteristic curves: a nonparametric approach. Biometrics 44, 837-845.",
    "bates": "Bates S, Hastie T, Tibshirani R (2024). Cross-validation: what does it estimate and how well does it do "
    "it? Journal of the American Statistical Association 119, 1434-1445.",
}
CITATION = re.compile(rf"\[@({'|'.join(SOURCES)})\]")
SCORED = ("classification", "sweep", "ablation", "vendors", "leave_out")


def methods(results: Results) -> Blocks:
    """The methods of this very run, as text to adapt for a paper."""
    text = render("methods.txt", **_methods_context(results))
    cited = list(dict.fromkeys(CITATION.findall(text)))
    text = CITATION.sub(lambda match: f"[{cited.index(match[1]) + 1}]", text)
    paragraphs = [" ".join(each.split()).replace(" .", ".") for each in text.split("\n\n") if each.strip()]
    references = [f"[{number}] {SOURCES[key]}" for number, key in enumerate(cited, 1)]
    write_text(results.folder / "methods.txt", "\n\n".join([*paragraphs, *references]) + "\n")
    yield Text(
        "This text is written from the run's settings. Check it before you use it.", "", "faint", ["methods.txt"]
    )
    for paragraph in paragraphs:
        lead, _, rest = paragraph.partition(". ")
        yield Text(rest, lead=f"{lead}.")
    yield References([SOURCES[key] for key in cited])


def _methods_context(results: Results) -> dict[str, Any]:
    names = [results.main_set] if "model" in results.facts else results.settings["features"]
    sets = [FeatureSet.parse(name) for name in names]
    tables = [results.table(name) for folder in SCORED if results.has(name := f"{folder}/metrics.tsv")]
    return {
        "results": results,
        "sets": sets,
        "families": {name: FAMILIES[name] for name in union(sets).families},
        "models": {model for table in tables for model in table["model"]},
        "catalogue": MODELS,
        "checks": [check for check in CHECKS.values() if check.limits],
        "outlier_spreads": OUTLIER_SPREADS,
        "count": count,
        "words": wording,
    }


# A section's title, the file or folder without which it is left out, and what writes it.
SECTIONS: tuple[tuple[str, str, Callable[[Results], Blocks]], ...] = (
    ("Saved model", "analysis.json", prediction.saved_model),
    ("Maps", "maps/summary.tsv", maps.effects),
    ("Prediction", "classification/metrics.tsv", prediction.scores),
    ("Held-out test", "holdout/predictions.tsv", prediction.holdout),
    ("Left out in turn", "leave_out/metrics.tsv", experiments.leave_out),
    ("Explanations", "explanations/regions.tsv", explanations.explanations),
    ("Interactive brain", "analysis.json", viewer.viewer),
    ("Regions", "regions/means.tsv", maps.regions),
    ("Sweep", "sweep/metrics.tsv", experiments.sweep),
    ("Ablation", "ablation/metrics.tsv", experiments.ablation),
    ("Vendors", "vendors/metrics.tsv", experiments.vendors),
    ("Cohort", "cohort.tsv", people.cohort),
    ("Quality", "quality.tsv", people.quality),
    ("Supervertices", "supervertices.tsv", explanations.supervertices),
    ("Methods", "analysis.json", methods),
)


def write_group_report(folder: Path, template: Template) -> None:
    """Make ``report.html``, ``figures`` and ``methods.txt``."""
    with plot_style(), ThreadPoolExecutor(1) as saver:
        results = Results(folder, template, saver)
        sections = {title: list(write(results)) for title, needed, write in SECTIONS if results.has(needed)}
    for each in results.saved:
        each.result()
    page = render("group.html", results=results, sections={title: each for title, each in sections.items() if each})
    write_text(folder / "report.html", page)
