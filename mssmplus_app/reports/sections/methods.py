"""The methods of this very run, as text to adapt for a paper."""

import re
from collections.abc import Iterator
from typing import Any

from mssmplus_app.features import FAMILIES, FeatureSet
from mssmplus_app.io.files import write_text
from mssmplus_app.models.evaluation import RESAMPLES
from mssmplus_app.models.recipes import MODELS
from mssmplus_app.reports.elements import Elements, References, Text
from mssmplus_app.reports.page import render
from mssmplus_app.reports.results import Results
from mssmplus_app.reports.wording import prose, series, set_title

# The text cites one as [@key]; they are numbered as they first appear.
SOURCES = {
    "paper": "Improved Multiscale Structural Mapping with Supervertex Vision Transformer for the Detection of "
    "Alzheimer's Disease Neurodegeneration.",
    "freesurfer": "Dale AM, Fischl B, Sereno MI (1999). Cortical surface-based analysis. I. Segmentation and surface "
    "reconstruction. NeuroImage 9, 179-194.",
    "desikan": "Desikan RS, Ségonne F, Fischl B, et al. (2006). An automated labeling system for subdividing the human "
    "cerebral cortex on MRI scans into gyral based regions of interest. NeuroImage 31, 968-980.",
    "permutation": "Winkler AM, Ridgway GR, Webster MA, Smith SM, Nichols TE (2014). Permutation inference for the "
    "general linear model. NeuroImage 92, 381-397.",
    "fdr": "Benjamini Y, Hochberg Y (1995). Controlling the false discovery rate: a practical and powerful approach to "
    "multiple testing. Journal of the Royal Statistical Society B 57, 289-300.",
    "combat": "Johnson WE, Li C, Rabinovic A (2007). Adjusting batch effects in microarray expression data using "
    "empirical Bayes methods. Biostatistics 8, 118-127.",
    "overlap": "Li F, Morgan KL, Zaslavsky AM (2018). Balancing covariates via propensity score weighting. Journal of "
    "the American Statistical Association 113, 390-400.",
}
CITATION = re.compile(rf"\[@({'|'.join(SOURCES)})\]")


def methods(results: Results) -> Elements:
    text = render("methods.txt", results=results, **dict(_context(results)))
    cited = list(dict.fromkeys(CITATION.findall(text)))
    text = CITATION.sub(lambda match: f"[{cited.index(match[1]) + 1}]", text)
    paragraphs = [" ".join(each.split()) for each in text.split("\n\n") if each.strip()]
    references = [f"[{number}] {SOURCES[key]}" for number, key in enumerate(cited, 1)]
    write_text(results.folder / "methods.txt", "\n\n".join([*paragraphs, *references]) + "\n")
    yield Text("Written from this run's settings, and saved as methods.txt. Check it before you use it.", style="faint")
    for paragraph in paragraphs:
        lead, _, rest = paragraph.partition(". ")
        yield Text(rest, lead=f"{lead}.")
    yield References([SOURCES[key] for key in cited])


def _context(results: Results) -> Iterator[tuple[str, Any]]:
    names = [results.main_set] if "model" in results.facts else results.settings["features"]
    sets = {name: [FAMILIES[each].title.lower() for each in FeatureSet.parse(name).families] for name in names}
    yield "sets", [prose(set_title(name)) + f" ({series(parts)})" * (len(parts) > 1) for name, parts in sets.items()]
    tables = [f"{folder}/metrics.tsv" for folder in ("classification", "sweep", "ablation", "vendors")]
    yield "models", {model for name in tables if results.has(name) for model in results.table(name)["model"]}
    yield from {"series": series, "catalogue": MODELS, "resamples": RESAMPLES}.items()
