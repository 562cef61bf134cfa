"""What drove the scores: attribution and attention, by supervertex and by region."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from mssmplus_app.dataset.files import write_table
from mssmplus_app.dataset.surface_maps import statistic_ending, write_cortex_maps
from mssmplus_app.models.method import Method
from mssmplus_app.models.patches import by_region
from mssmplus_app.study.experiment import Experiment


def write_explanations(folder: Path, experiment: Experiment, methods: Sequence[Method]) -> None:
    """From test people only: the cases' attribution less the controls', and the attention of both."""
    tables, patches = [], experiment.patches
    for method in methods:
        outcomes = [experiment.outcome(method, split) for split in experiment.splits]
        means = {name: np.mean([each.maps[name] for each in outcomes], axis=0) for name in outcomes[0].maps}
        maps = {
            name: (case - control if name == "attribution" else (case + control) / 2)
            for name, (control, case) in means.items()
        }
        if not maps:
            continue
        for name, values in maps.items():
            ending = statistic_ending(method.feature_set.name, name, model=method.model)
            write_cortex_maps(folder, patches.template, ending, {name: patches.spread(values)})
        tables.append(patches.explained(maps).assign(features=method.feature_set.name, model=method.model))
    if tables:
        table = pd.concat(tables).set_index(["features", "model"]).reset_index()
        write_table(folder / "supervertices.tsv", table)
        write_table(folder / "regions.tsv", by_region(table, "features", "model"))
