"""A simulated cohort written straight as feature files, for work on the group level alone."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from mssmplus_app.demo.simulation import Simulation
from mssmplus_app.features import FAMILIES, NAMED_SETS
from mssmplus_app.io.files import write_json, write_table
from mssmplus_app.io.scans import Scan
from mssmplus_app.io.surface_maps import write_cortex_maps
from mssmplus_app.io.template import Template


def write_cohort(
    simulation: Simulation, bids_dir: Path, output_dir: Path, families: Iterable[str] = NAMED_SETS["mssmplus"]
) -> None:
    """A dataset with a table and a link to the template but no images, and its people's features."""
    template = simulation.template
    write_json(bids_dir / "dataset_description.json", {"Name": "Synthetic cohort", "BIDSVersion": "1.10.0"})
    write_table(bids_dir / "participants.tsv", simulation.people)
    link = bids_dir / "derivatives/freesurfer" / template.space
    if template.folder and not link.exists():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(template.folder)
    for person, label in enumerate(simulation.people.participant_id):
        maps = simulation.maps(person)
        write_scan(Scan(label.removeprefix("sub-")), {name: maps[name] for name in families}, template, output_dir)


def write_scan(scan: Scan, maps: Mapping[str, np.ndarray], template: Template, output_dir: Path) -> None:
    """Write each family's (n_cortex, n_maps) values, without sidecars."""
    for family, values in maps.items():
        named, ending = dict(zip(FAMILIES[family].maps, values.T, strict=True)), f"{FAMILIES[family].file_ending}.shape"
        write_cortex_maps(scan.anat_dir(output_dir), template, ending, named, f"{scan.name}_")
