"""Real people's regional values, painted on FreeSurfer's fsaverage5.

They have real noise between regions, people and sites, but not within a region. The tables are not shipped:
``MSSMPLUS_DATA`` names the folder that holds them. OASIS-1 is by Marcus et al. (2007, doi:10.1162/jocn.2007.19.9.1498),
and ABIDE by Di Martino et al. (2014, 2017).
"""

import os
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from mssmplus_app.demo.feature_files import write_scan
from mssmplus_app.features import FAMILIES, FeatureSet
from mssmplus_app.io.files import write_json, write_table
from mssmplus_app.io.scans import Scan
from mssmplus_app.io.template import Template, load_template

DATA = Path(os.environ.get("MSSMPLUS_DATA", Path(__file__).parents[2] / "shared/data"))
DISEASES = ("both", "thickness", "contrast", "patchy", "none")
THICKNESS_EFFECT, CONTRAST_EFFECT = 0.5, 0.6  # times ADNI's published effect on thickness


@cache
def real_template() -> Template:
    return load_template("fsaverage5", DATA / "real/derivatives/freesurfer/fsaverage5")


@dataclass(frozen=True)
class Painted:
    """``people`` has ``participant_id``, ``label``, ``weight``, ``age`` and ``sex``, and a row for each row of a table.

    ``tables`` hold a family's values, with columns such as ``lh_precuneus``. Each map of each vertex also gets noise of
    its own, with ``grain`` times the family's spread. A region or a family without values is only that noise.
    """

    people: pd.DataFrame
    tables: dict[str, pd.DataFrame]
    seed: int = 0
    grain: float = 0.3

    def maps(self, person: int, feature_set: FeatureSet) -> dict[str, np.ndarray]:
        """Each family's (n_cortex, n_maps) values, for one row of ``people``."""
        maps = {}
        for family in feature_set.families:
            rng = np.random.default_rng([self.seed, person, list(FAMILIES).index(family)])
            values, columns, spread = self._painting[family] if family in self.tables else _BLANK
            noise = rng.standard_normal((real_template().n_cortex, len(FAMILIES[family].maps)), np.float32)
            maps[family] = values[person % len(values), columns, None] + np.float32(self.grain * spread) * noise
        return maps

    def features(self, feature_set: FeatureSet) -> np.ndarray:
        """Everyone's maps of a set: (n_cortex, n_maps, n_people)."""
        rows = [np.hstack(list(self.maps(person, feature_set).values())) for person in range(len(self.people))]
        return np.ascontiguousarray(np.stack(rows).transpose(1, 2, 0))

    def of_rows(self, rows: np.ndarray) -> "Painted":
        """These people alone. Their seed is their own, so that two parts of a cohort do not share their noise."""
        tables = {family: table.iloc[rows].reset_index(drop=True) for family, table in self.tables.items()}
        people = self.people.iloc[rows].reset_index(drop=True)
        return replace(self, people=people, tables=tables, seed=self.seed * len(self.people) + int(rows[0]))

    def write(self, bids_dir: Path, output_dir: Path, features: str = "mssm") -> None:
        """Write a dataset without images, and its people's feature files."""
        template = real_template()
        write_json(bids_dir / "dataset_description.json", {"Name": "Painted cohort", "BIDSVersion": "1.10.0"})
        write_table(bids_dir / "participants.tsv", self.people.drop(columns=["label", "weight"]))
        link = bids_dir / "derivatives/freesurfer" / template.space
        link.parent.mkdir(parents=True)
        link.symlink_to(template.folder)
        for person, name in enumerate(self.people["participant_id"]):
            maps = self.maps(person, FeatureSet.parse(features))
            write_scan(Scan(name.removeprefix("sub-")), maps, template, output_dir)

    @cached_property
    def _painting(self) -> dict[str, tuple[np.ndarray, np.ndarray, float]]:
        """For each family: its values with a constant column at the end, each vertex's column, and their spread."""
        template = real_template()
        names = template.to_cortex(
            np.array([f"{side.hemi.lower()}h_{name}" for name in (*side.region_names, "")])[side.regions]
            for side in template
        )
        return {
            family: (
                table.assign(blank=table.mean().mean()).to_numpy(np.float32),
                table.columns.get_indexer(names),
                float(table.std().median()),
            )
            for family, table in self.tables.items()
        }


_BLANK = np.ones((1, 1), np.float32), np.zeros(1, int), 0.1


def abide(
    seed: int,
    *,
    people: int = 240,
    disease: str = "both",
    sites: str = "all",
    confound: str | None = None,
    case_share: float = 0.5,
    effect: float = 1.0,
    grain: float = 0.3,
) -> Painted:
    """ABIDE's contrast and thickness, with a random ``diagnosis`` and ADNI's pattern added to the cases.

    ``disease`` is one of ``DISEASES``; ``patchy`` strikes each region in thickness or in contrast. ``sites`` is
    ``all``, or ``tuning`` or ``reporting``, which share no site. With ``confound="site"`` a quarter or three quarters
    of a site are cases. With ``"field"`` most cases and few controls are scanned at 1.5 T, which lowers their contrast.
    """
    rng, (table, tables, spreads) = np.random.default_rng([seed, 1]), _abide_tables()
    names = np.unique(table["site"])
    chosen = {"all": names, "tuning": names[::2], "reporting": names[1::2]}[sites]
    rows = np.sort(rng.choice(np.flatnonzero(table["site"].isin(chosen)), people, replace=False))
    table = table.iloc[rows].reset_index(drop=True)
    case = rng.permutation(people) < round(case_share * people)
    if confound == "site":
        case = rng.random(people) < np.where(table["site"].isin(rng.permutation(chosen)[::2]), 0.75, 0.25)
    changes = {
        family: np.outer(case, effect * size) for family, size in _effects(disease, spreads["gwc"].index).items()
    }
    if confound == "field":
        table["field_strength"] = np.where(rng.random(people) < np.where(case, 0.8, 0.2), 1.5, 3.0)
        changes["gwc"] = changes["gwc"] + (table[["field_strength"]] == 1.5).to_numpy() * rng.normal(1, 0.3, 68)
    values = {
        family: each.iloc[rows].reset_index(drop=True) + changes[family] * spreads[family].to_numpy()
        for family, each in tables.items()
    }
    table = table.assign(diagnosis=np.where(case, "AD", "CN"), label=case.astype(float), weight=1.0)
    return Painted(table, values, seed, grain)


def oasis1(seed: int = 0, *, grain: float = 0.3) -> Painted:
    """OASIS-1's people of 60 and over: real thickness, ``diagnosis``, ``mmse``, and ``hippocampus`` over eTIV."""
    thickness = _read("oasis1/thickness.tsv").dropna()
    table = _read("oasis1/participants.tsv").merge(thickness, on="scan")
    table = table[table["scan"].str.endswith("MR1") & (table["age"] >= 60)]
    table = table.dropna(subset=["cdr", "hippocampus_left", "hippocampus_right"]).reset_index(drop=True)
    people = table[["age", "sex", "mmse", "cdr"]].assign(
        participant_id="sub-" + table["participant_id"].str.replace("_", ""),
        diagnosis=np.where(table["cdr"] > 0, "AD", "CN"),
        hippocampus=(table["hippocampus_left"] + table["hippocampus_right"]) / table["etiv_cm3"] / 1000,
        label=(table["cdr"] > 0).astype(float),
        weight=1.0,
    )
    return Painted(_id_first(people), {"thickness": table[thickness.columns[1:]]}, seed, grain)


def ixi(seed: int = 0, *, grain: float = 0.3) -> Painted:
    """IXI's real thickness, with age as the ``label``."""
    thickness = pd.read_csv(DATA / "cohorts/ixi/IXI_aparc_thickness.csv").dropna().drop_duplicates("participant_id")
    table = pd.read_csv(DATA / "cohorts/ixi/IXI_age_gender.csv").dropna().drop_duplicates("participant_id")
    table = table.merge(thickness.rename(columns=lambda name: name.removesuffix("_thickness")), on="participant_id")
    people = table[["participant_id", "age"]].assign(
        sex=table["sex"].map({1: "M", 2: "F"}), label=table["age"], weight=1.0
    )
    return Painted(people, {"thickness": table.filter(regex="^[lr]h_[a-z]+$")}, seed, grain)


@cache
def _abide_tables() -> tuple[pd.DataFrame, dict[str, pd.DataFrame], dict[str, pd.Series]]:
    """The people, each family's values, and each region's standard deviation within a site."""
    people = _read("abide-contrast/participants.tsv").dropna(subset=["age", "sex"]).reset_index(drop=True)
    percent, thickness = (
        _read(f"abide-contrast/{name}.tsv").set_index("participant_id").loc[people["participant_id"]]
        for name in ("contrast", "thickness")
    )
    tables = {"gwc": (200 - percent) / (200 + percent), "thickness": thickness}
    tables = {family: each.fillna(each.mean()).reset_index(drop=True) for family, each in tables.items()}
    spreads = {family: (each - each.groupby(people["site"]).transform("mean")).std() for family, each in tables.items()}
    return people[["participant_id", "site", "age", "sex"]], tables, spreads


def _effects(disease: str, columns: pd.Index) -> dict[str, np.ndarray]:
    """In standard deviations within a site. Disease thins the cortex, and raises the gray/white ratio."""
    published = _read("ad-effects/thickness_effects.tsv").set_index("region")["AD_ADNI"]
    pattern = published.reindex(columns.str[3:]).fillna(0).to_numpy()
    alternate = np.arange(len(columns)) % 2
    shares = {"both": (1, 1), "thickness": (1, 0), "contrast": (0, 1), "patchy": (alternate, 1 - alternate)}
    thickness, contrast = (0, 0) if disease == "none" else shares[disease]
    return {"gwc": -CONTRAST_EFFECT * contrast * pattern, "thickness": THICKNESS_EFFECT * thickness * pattern}


def _id_first(people: pd.DataFrame) -> pd.DataFrame:
    return people.set_index("participant_id").reset_index()


def _read(name: str) -> pd.DataFrame:
    return pd.read_csv(DATA / "cohorts" / name, sep="\t")
