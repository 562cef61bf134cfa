"""A simulated cohort's tables, and its maps written straight as feature files for work on the group level alone."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from mssmplus_app.demo.simulation import Simulation
from mssmplus_app.features import FAMILIES, NAMED_SETS
from mssmplus_app.io.files import write_json, write_table
from mssmplus_app.io.scans import Scan, parse_id
from mssmplus_app.io.surface_maps import write_cortex_maps
from mssmplus_app.io.template import Template

OF_A_PERSON = ("sex", "site", "APOE4")  # the other columns can change between visits


def write_cohort(
    simulation: Simulation,
    bids_dir: Path,
    output_dir: Path,
    families: Iterable[str] = NAMED_SETS["mssmplus"],
    *,
    volumes: bool = False,
) -> None:
    """Write a dataset with tables and a link to the template but no images, and its scans' feature files.

    With ``volumes``, the tables also hold what the participant level would read from ``aseg.stats``.
    """
    template, table, families = simulation.template, simulation.scans, tuple(families)
    if volumes:
        table = table.join(simulation.truth.filter(like="_mm3"))
        table["hippocampus"] = table["hippocampus_mm3"] / table["etiv_mm3"]
    write_json(bids_dir / "dataset_description.json", {"Name": "Synthetic cohort", "BIDSVersion": "1.10.0"})
    write_tables(table, bids_dir)
    link = bids_dir / "derivatives/freesurfer" / template.space
    if template.folder and not link.exists():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(template.folder)
    for row, scan in enumerate(scans_of(simulation)):
        write_scan(scan, simulation.maps(row, families), template, output_dir)


def write_scan(scan: Scan, maps: Mapping[str, np.ndarray], template: Template, output_dir: Path) -> None:
    """Write each family's (n_cortex, n_maps) values, without sidecars."""
    for family, values in maps.items():
        named, ending = dict(zip(FAMILIES[family].maps, values.T, strict=True)), f"{FAMILIES[family].file_ending}.shape"
        write_cortex_maps(scan.anat_dir(output_dir), template, ending, named, f"{scan.name}_")


def write_tables(scans: pd.DataFrame, bids_dir: Path) -> None:
    """Write ``participants.tsv`` and, if there are visits, each person's ``sessions.tsv``."""
    if "session_id" not in scans:
        write_table(bids_dir / "participants.tsv", scans)
        return
    lasting = scans.filter(["participant_id", *OF_A_PERSON])
    write_table(bids_dir / "participants.tsv", lasting.drop_duplicates("participant_id"))
    for label, visits in scans.groupby("participant_id"):
        write_table(bids_dir / f"{label}/{label}_sessions.tsv", visits.drop(columns=lasting.columns))


def scans_of(simulation: Simulation) -> list[Scan]:
    return [parse_id(*labels) for labels in simulation.scans.filter(["participant_id", "session_id"]).to_numpy()]
