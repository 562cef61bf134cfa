"""The results of a permutation test, as GIFTI files and a table of clusters."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from mssmplus_app.features import FeatureSet
from mssmplus_app.io.files import write_table
from mssmplus_app.io.surface_maps import statistic_ending, write_cortex_maps
from mssmplus_app.io.template import Template
from mssmplus_app.stats.permutation import GroupMap
from mssmplus_app.study.study import Study

CLUSTER_COLUMNS = ["features", "hemi", "p_corrected", "area_mm2", "n_vertices", "peak_vertex", "peak_region"]
PEAK_COLUMNS = ["peak_r2", "peak_x", "peak_y", "peak_z"]
SUMMARY_COLUMNS = ["features", "n_clusters", "significant_share", "fdr_share", "n_masked_vertices"]


def write_group_maps(folder: Path, results: Mapping[str, GroupMap], study: Study) -> pd.DataFrame:
    """Returns a summary of each feature set."""
    template, alpha, clusters, summary = study.template, study.settings.alpha, [], []
    areas = template.to_cortex(side.areas_mm2 for side in template)
    for name, result in results.items():
        for statistic, feature, values in _statistics(result, FeatureSet.parse(name), alpha):
            ending = statistic_ending(name, statistic, feature=feature)
            title = ending.removeprefix(f"desc-{name}_").removesuffix("_statmap.shape")
            write_cortex_maps(folder, template, ending, {f"{name} {title}": values})
        found, tested_mm2 = _clusters(name, result, template, alpha), max(areas[result.tested].sum(), 1e-9)
        shares = [areas[p <= alpha].sum() / tested_mm2 for p in (result.p_corrected, result.p_fdr)]
        summary.append([name, len(found), *shares, int((~result.tested).sum())])
        clusters += found
    write_table(folder / "clusters.tsv", pd.DataFrame(clusters, columns=CLUSTER_COLUMNS + PEAK_COLUMNS))
    return pd.DataFrame(summary, columns=SUMMARY_COLUMNS)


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
