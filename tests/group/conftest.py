from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest

from mssmplus_app.cli import main
from mssmplus_app.demo.feature_files import write_cohort
from mssmplus_app.demo.simulation import Scenario, Simulation
from mssmplus_app.features import NAMED_SETS
from mssmplus_app.io.formats import read_vertex_values


@dataclass
class Lab:
    """A simulated cohort's feature files, and the group level on them."""

    simulation: Simulation
    bids: Path
    output: Path

    def run(self, *options, epochs=2):
        config = self.bids.parent / "config.toml"
        config.write_text(f"[networks]\nepochs = {epochs}\n")
        quick = ["--nprocs", 1, "--permutations", 199, "--config", config]
        return main([str(word) for word in (self.bids, self.output, "group", *quick, *options)])

    def results(self, *options, name="ADvsCN", **how):
        assert self.run("--name", name, *options, **how) == 0
        return Results(self.output / "group" / name, self.simulation)

    def file(self, subject, ending="thickness", hemi="L"):
        return self.output / f"sub-{subject}/anat/sub-{subject}_hemi-{hemi}_space-fsaverage5_{ending}.shape.gii"

    def write_people(self, people):
        people.to_csv(self.bids / "participants.tsv", sep="\t", index=False)


@dataclass
class Results:
    folder: Path
    simulation: Simulation

    def table(self, name):
        return pd.read_csv(self.folder / f"{name}.tsv", sep="\t")

    def metrics(self, folder="classification"):
        return self.table(f"{folder}/metrics").set_index(["features", "model"])

    def map(self, features, statistic):
        names = (
            f"maps/hemi-{hemi}_space-fsaverage5_desc-{features}_stat-{statistic}_statmap.shape.gii" for hemi in "LR"
        )
        return self.simulation.template.to_cortex(read_vertex_values(self.folder / name) for name in names)


@pytest.fixture(scope="session")
def make_lab(template, tmp_path_factory):
    def make(families=NAMED_SETS["mssmplus"], table=None, **scenario):
        folder = tmp_path_factory.mktemp("lab")
        lab = Lab(Simulation(template, Scenario(**scenario), table), folder / "bids", folder / "output")
        write_cohort(lab.simulation, lab.bids, lab.output, families)
        return lab

    return make


@pytest.fixture
def no_report(monkeypatch):
    """For tests of numbers that run many times; the pages have tests of their own."""
    monkeypatch.setattr("mssmplus_app.reports.group.write_group_report", lambda *_: None)
