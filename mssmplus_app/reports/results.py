"""A group run's folder, as the sections of the report read it and add to it."""

from functools import cache, cached_property
from pathlib import Path
from typing import Any

import matplotlib.figure
import numpy as np
import pandas as pd
from PIL import Image

from mssmplus_app.features import FeatureSet
from mssmplus_app.io.files import read_json
from mssmplus_app.io.surface_maps import read_surface_map
from mssmplus_app.io.template import Template
from mssmplus_app.reports.elements import Figure
from mssmplus_app.reports.page import data_uri

# A vendor may be called 3, and a diagnosis NA.
TEXT_COLUMNS = ("session_id", "diagnosis", "sex", "vendor", "reason", "value", "warnings", "freesurfer_version", "fold")
PRINT_DPI = 300
PAGE_SHRINK = 2  # of brains, from print to page


class Results:
    def __init__(self, folder: Path, template: Template) -> None:
        self.folder, self.template = folder, template
        self.facts: dict[str, Any] = read_json(folder / "analysis.json")
        self.settings: dict[str, Any] = self.facts["settings"]
        self.case, self.control = self.settings["groups"]
        self.table = cache(self._read_table)

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def _read_table(self, name: str) -> pd.DataFrame:
        kinds = dict.fromkeys(TEXT_COLUMNS, object)
        return pd.read_csv(self.folder / name, sep="\t", dtype=kinds, na_values="n/a", keep_default_na=False)

    def surface_map(self, subfolder: str, ending: str) -> dict[str, np.ndarray] | None:
        return read_surface_map(self.folder / subfolder, self.template, ending)

    @cached_property
    def people(self) -> pd.DataFrame:
        """Everyone who was used, with the name of their ``group``."""
        used = self.table("cohort.tsv").query("role != 'excluded'")
        return used.assign(group=self.group_names(used["label"]))

    def group_names(self, labels: pd.Series) -> pd.Series:
        return labels.map({1: self.case, 0: self.control}).astype(object).fillna("unlabelled")

    @cached_property
    def main_set(self) -> str:
        """The largest. What the report leads with never depends on the results."""
        if "model" in self.facts:
            return self.facts["model"]["features"]
        return max(self.settings["features"], key=lambda name: len(FeatureSet.parse(name).families))

    def main_row(self, table: pd.DataFrame) -> pd.Series:
        """The main set's first row with SV-ViT, or else with another network, or else with a baseline."""
        rows = table[table["features"] == self.main_set]
        return rows.loc[rows["model"].map({"sv-vit": 0, "linear": 2, "covariates": 3}).fillna(1).idxmin()]

    def figure(
        self, name: str, picture: matplotlib.figure.Figure | Image.Image, title: str, caption: str, folded: bool = False
    ) -> Figure:
        """Save a picture for print, and return its block for the page."""
        file = f"figures/{name}.{'png' if isinstance(picture, Image.Image) else 'svg'}"
        path = self.folder / file
        path.parent.mkdir(exist_ok=True)
        if isinstance(picture, Image.Image):
            picture.save(path, dpi=(PRINT_DPI, PRINT_DPI), compress_level=2)
            return Figure(title, caption, data_uri(picture.reduce(PAGE_SHRINK)), file, folded)
        picture.savefig(path, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return Figure(title, caption, data_uri(path.read_bytes(), "image/svg+xml"), file, folded)


def rows_of(table: pd.DataFrame, method: pd.Series) -> pd.DataFrame:
    return table[(table["features"] == method["features"]) & (table["model"] == method["model"])]
