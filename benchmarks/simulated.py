"""Simulated cohorts in memory, for the benchmarks."""

import tempfile
from functools import cache
from pathlib import Path

import pandas as pd

from mssmplus_app.demo.simulation import Simulation
from mssmplus_app.demo.template import write_template
from mssmplus_app.features import FeatureSet
from mssmplus_app.io.template import Template
from mssmplus_app.models.patches import Patches

MSSMPLUS = FeatureSet.parse("mssmplus")
SCRATCH = tempfile.TemporaryDirectory()


@cache
def demo_template() -> Template:
    return write_template(Path(SCRATCH.name))


@cache
def demo_patches(count: int | None = None) -> Patches:
    return Patches.make(demo_template(), count=count)


def labelled(simulation: Simulation) -> pd.DataFrame:
    return simulation.people.assign(label=(simulation.people.diagnosis == "AD").astype(float))
