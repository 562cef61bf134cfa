"""Where the cortex depends on an outcome: the maps, their clusters, and the files that hold them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mssmplus_app.cohort.cohort import Cohort
from mssmplus_app.cohort.question import Question, as_question
from mssmplus_app.features import FeatureSet, union
from mssmplus_app.io.files import write_table
from mssmplus_app.io.surface_maps import statistic_ending, write_cortex_maps
from mssmplus_app.io.template import Template
from mssmplus_app.maps.testing import EffectTest, MapLoad
from mssmplus_app.messages import InputError, listing
from mssmplus_app.options import MapOptions, QuestionOptions, split_options
from mssmplus_app.stats.permutation import GroupMap
from mssmplus_app.work.resources import Cost

CLUSTER_COLUMNS = ["features", "hemi", "p_corrected", "area_mm2", "n_vertices", "peak_vertex", "peak_region"]
PEAK_COLUMNS = ["peak_r2", "peak_x", "peak_y", "peak_z"]
SUMMARY_COLUMNS = ["features", "n_clusters", "significant_share", "fdr_share", "n_masked_vertices"]


def map_effect(source: Cohort | Question, **options: Any) -> "Effect":
    """Map where the cortex depends on an outcome, with a permutation test that is corrected over all vertices."""
    own, asked = split_options(options, MapOptions, QuestionOptions)
    how, question = MapOptions(**own), as_question(source, asked)
    question.require()
    question = question.read().for_maps
    question.require()  # damaged scans may have left too few
    test = EffectTest.of(question, how)
    try:
        design = test.permutation_test(permutations=1)
    except ValueError as error:
        raise InputError(
            f"There is no map, because {error}. Use fewer --covariates than {listing(question.held_equal_names, 20)}."
        ) from error
    facts = {
        "people": len(test.rows),
        "effective_people": round(design.effective_people, 1),
        "covariates": question.held_equal_names,
        "permuted_within": [],
        "balanced_families": test.balanced,
        "correction": how.correction,
        "randomization": design.randomization,
    }
    return Effect(question, how, test.results(), {"maps": facts})


def mapping_costs(question: Question, options: MapOptions) -> list[Cost]:
    """What ``map_effect`` will take, before anything is read."""
    size = len(question.people), question.cohort.template.n_cortex, len(union(question.feature_sets).maps)
    load = MapLoad(*size, len(question.feature_sets), question.options.published, options)
    return [load.cost(load.threads(question.cohort.workspace.resources))]


@dataclass(frozen=True, eq=False, repr=False)
class Effect:
    """The maps of each feature set, with their tables."""

    question: Question
    options: MapOptions
    results: Mapping[str, GroupMap]
    facts: dict[str, Any]
    warnings: Sequence[str] = ()

    @property
    def template(self) -> Template:
        return self.question.cohort.template

    @cached_property
    def clusters(self) -> pd.DataFrame:
        """As ``clusters.tsv``."""
        found = (_clusters(name, result, self.template, self.options.alpha) for name, result in self.results.items())
        return pd.DataFrame([row for rows in found for row in rows], columns=CLUSTER_COLUMNS + PEAK_COLUMNS)

    @cached_property
    def summary(self) -> pd.DataFrame:
        """As ``summary.tsv``."""
        areas, rows = self.template.to_cortex(side.areas_mm2 for side in self.template), []
        for name, result in self.results.items():
            tested_mm2 = max(areas[result.tested].sum(), 1e-9)
            shares = [areas[p <= self.options.alpha].sum() / tested_mm2 for p in (result.p_corrected, result.p_fdr)]
            rows.append([name, int((self.clusters["features"] == name).sum()), *shares, int((~result.tested).sum())])
        return pd.DataFrame(rows, columns=SUMMARY_COLUMNS)

    def save(self, folder: str | PathLike, subfolder: str = "maps") -> None:
        """Write ``maps/`` into a folder, as the command does."""
        folder = Path(folder, subfolder)
        for name, result in self.results.items():
            for statistic, feature, values in _statistics(result, FeatureSet.parse(name), self.options.alpha):
                ending = statistic_ending(name, statistic, feature=feature)
                title = ending.removeprefix(f"desc-{name}_").removesuffix("_statmap.shape")
                write_cortex_maps(folder, self.template, ending, {f"{name} {title}": values})
        write_table(folder / "clusters.tsv", self.clusters)
        write_table(folder / "summary.tsv", self.summary)


def _statistics(result: GroupMap, feature_set: FeatureSet, alpha: float) -> Iterator[tuple[str, str, np.ndarray]]:
    """Each statistic's name, the one map of the set that it is about, if any, and its values."""
    yield "logp", "", result.logp
    yield "logpcorr", "", np.abs(np.log10(result.p_corrected)) * (result.p_corrected <= alpha)
    yield "logq", "", np.abs(np.log10(result.p_fdr))
    yield "r2", "", result.r2
    if result.t.shape[1] == 1:
        yield "t", "", result.t[:, 0]
    if result.t.shape[1] == len(feature_set.maps):  # the published order keeps only the fused score
        for index, name in enumerate(feature_set.maps):
            yield "d", name, result.effect_size[:, index]
            if len(feature_set.maps) > 1:
                yield "weight", name, result.weights[:, index]


def _clusters(name: str, result: GroupMap, template: Template, alpha: float) -> list[list[object]]:
    rows, p = [], result.cluster_p
    for cluster in sorted(np.flatnonzero(p <= alpha), key=lambda cluster: -result.cluster_areas[cluster]):
        members = np.flatnonzero(result.clusters == cluster)
        peak = members[result.r2[members].argmax()]
        side = next(side for side in template if peak < template.spans[side.hemi].stop)
        vertex = np.flatnonzero(side.cortex)[peak - template.spans[side.hemi].start]
        region = side.region_names[side.regions[vertex]] if side.regions[vertex] >= 0 else "unknown"
        size = [result.cluster_areas[cluster], len(members)]
        rows.append(
            [name, side.hemi, p[cluster], *size, vertex, region, result.r2[peak], *side.white.coordinates[vertex]]
        )
    return rows
