"""Where the cortex depends on an outcome: the maps, their clusters, and the files that hold them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd

from mssmplus_app.cohort.cohort import Cohort
from mssmplus_app.cohort.question import Question, as_question
from mssmplus_app.features import FAMILIES, FeatureSet, union
from mssmplus_app.io.files import write_json, write_table, write_text
from mssmplus_app.io.formats import STRUCTURES, write_labels
from mssmplus_app.io.surface_maps import statistic_ending, surface_paths, to_surface_image, write_cortex_maps
from mssmplus_app.io.template import Template
from mssmplus_app.maps.regions import area_means
from mssmplus_app.maps.testing import EffectTest, MapLoad, smoother_of
from mssmplus_app.messages import InputError, listing
from mssmplus_app.options import MapOptions, QuestionOptions, split_options
from mssmplus_app.stats.permutation import GroupMap
from mssmplus_app.stats.streaming import reads
from mssmplus_app.surface.mesh import Mesh
from mssmplus_app.work.resources import Cost

if TYPE_CHECKING:
    from nilearn.surface import SurfaceImage

CLUSTER_COLUMNS = ["features", "hemi", "p_corrected", "area_mm2", "n_vertices", "peak_vertex", "peak_region"]
CLUSTER_COLUMNS += ["peak_r2", "peak_x", "peak_y", "peak_z", "cluster", "direction", "regions"]
SUMMARY_COLUMNS = ["features", "n_clusters", "significant_share", "fdr_share", "n_masked_vertices"]
CLEAR_T = 1.0  # a family has a direction in a cluster if its mean t is at least so far from 0
CIRCULAR = (
    "The clusters were chosen on these same people. So the means overstate the effect, and a test of them against the "
    "same question, or against anything related to it, is not valid."
)


def map_effect(source: Cohort | Question, **options: Any) -> "Effect":
    """Map where the cortex depends on an outcome, with a permutation test that is corrected over all vertices.

    Parameters
    ----------
    source : Cohort or Question
    fwhm : float, default 10
        The smoothing, in mm.
    permutations : int, default 10000
    correction : {"cluster", "tfce"}
    cluster_p : float, default 0.01
        The uncorrected p at which a vertex joins a cluster.
    alpha : float, default 0.05
        The corrected p at which a result counts as significant.
    config : path, optional
        A TOML file, of which the section ``[maps]`` is read.
    **options
        With a cohort, those of `ask`, such as ``groups=("AD", "CN")`` or ``outcome="MMSE"``.

    Returns
    -------
    Effect

    Examples
    --------
    >>> effect = mp.map_effect(cohort, features="thickness", permutations=99)
    >>> effect.clusters["direction"][0]
    'thickness lower'
    >>> effect.get_map("t").shape
    (20484,)
    >>> effect.to_surface_image("logpcorr", surface="inflated").shape
    (20484,)
    """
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
    """What `map_effect` returns: the maps of each feature set, with their tables.

    Attributes
    ----------
    clusters, cluster_means, summary : pandas.DataFrame
        As the files of the same names in ``maps/``.
    results : dict of str to GroupMap
        Each feature set's arrays, over the vertices of the cortex.
    facts : dict
        How the test was made, as in ``analysis.json``.
    """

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
        rows = [
            _describe_cluster(name, self.results[name], members, self.template) | {"features": name, "cluster": number}
            for name, number, members in self._members
        ]
        return pd.DataFrame(rows, columns=CLUSTER_COLUMNS)

    @cached_property
    def cluster_means(self) -> pd.DataFrame:
        scans, options, maps = self.question.scans, self.question.options, union(self.question.feature_sets).maps
        table = scans[["participant_id", "session_id", "label", *["years"] * options.change]]
        if options.interaction:  # a person's value is that of their first visit, as in the test
            table = table.assign(moderator=scans.groupby("participant_id")[options.interaction].transform("first"))
        means = area_means(self.question, scans, [members for _, _, members in self._members])
        columns = {
            f"{name}_cluster{number}_{each}": means[:, maps.index(each), index]
            for index, (name, number, _) in enumerate(self._members)
            for each in FeatureSet.parse(name).maps
        }
        return pd.concat([table.assign(chose_clusters=True), pd.DataFrame(columns, table.index)], axis=1)

    @cached_property
    def summary(self) -> pd.DataFrame:
        """As ``summary.tsv``."""
        areas, rows = self.template.to_cortex(side.areas_mm2 for side in self.template), []
        for name, result in self.results.items():
            tested_mm2 = max(areas[result.tested].sum(), 1e-9)
            shares = [areas[p <= self.options.alpha].sum() / tested_mm2 for p in (result.p_corrected, result.p_fdr)]
            rows.append([name, int((self.clusters["features"] == name).sum()), *shares, int((~result.tested).sum())])
        return pd.DataFrame(rows, columns=SUMMARY_COLUMNS)

    def get_map(self, statistic: str, features: str | None = None, feature: str | None = None) -> np.ndarray:
        """One of the maps that `save` writes. `map_effect` has an example.

        Parameters
        ----------
        statistic : str
            The name after ``stat-`` in the file's name, such as ``"logpcorr"``, ``"t"`` or ``"d"``; or ``"cluster"``
            for the clusters' numbers.
        features : str, optional
            The feature set. By default, the first.
        feature : str, optional
            For a statistic that each map of the set has, such as ``"d"``: which map.

        Returns
        -------
        ndarray, shape (n_vertices,)
            Both whole meshes, left and then right, with 0 outside the cortex.
        """
        name = FeatureSet.parse(features).name if features else next(iter(self.results))
        if name not in self.results:
            raise ValueError(f"features must be one of {listing(self.results)}, not {features!r}.")
        every = [*self._statistics(name), ("cluster", "", self._numbers(name))]
        if not (maps := {own: values for each, own, values in every if each == statistic}):
            known = listing(dict.fromkeys(each for each, _, _ in every), 20)
            raise ValueError(f"For {name}, statistic must be one of {known}, not {statistic!r}.")
        if feature not in maps and (feature or len(maps) > 1):
            raise ValueError(f"For {statistic} of {name}, feature must be {listing(filter(None, maps), 30)}.")
        values = maps[feature] if feature in maps else next(iter(maps.values()))
        return np.concatenate(list(self.template.to_meshes(values).values()))

    def to_surface_image(
        self, statistic: str, features: str | None = None, feature: str | None = None, *, surface: str = "pial"
    ) -> "SurfaceImage":
        """`get_map` as nilearn's ``SurfaceImage``, on the ``"pial"``, ``"inflated"`` or ``"white"`` surface."""
        return to_surface_image(self.get_map(statistic, features, feature), self.template, surface)

    def save(self, folder: str | PathLike, subfolder: str = "maps") -> None:
        """Write ``maps/`` into a folder, as the command does. Another ``subfolder`` gets no surfaces and no means."""
        folder = Path(folder, subfolder)
        for name in self.results:
            for statistic, feature, values in self._statistics(name):
                ending = statistic_ending(name, statistic, feature=feature)
                title = ending.removeprefix(f"desc-{name}_").removesuffix("_statmap.shape")
                write_cortex_maps(folder, self.template, ending, {f"{name} {title}": values})
            numbers = self._numbers(name)
            sides, names = self.template.to_meshes(numbers), [f"cluster {at + 1}" for at in range(numbers.max())]
            for hemi, path in surface_paths(folder, self.template, f"desc-{name}_dseg.label").items():
                write_labels(path, hemi, sides[hemi], names, title=f"{name} clusters")
        write_table(folder / "clusters.tsv", self.clusters)
        write_table(folder / "summary.tsv", self.summary)
        if subfolder == "maps":
            write_table(folder / "cluster_means.tsv", self.cluster_means)
            write_json(folder / "cluster_means.json", {"chose_clusters": {"Description": CIRCULAR}})
            _write_for_workbench(folder, self.template)

    @cached_property
    def _members(self) -> list[tuple[str, int, np.ndarray]]:
        """Each significant cluster's feature set, its number in that set, and its cortex vertices."""
        found = []
        for name, result in self.results.items():
            by_size = np.argsort(-result.cluster_areas, kind="stable")
            kept = by_size[result.cluster_p[by_size] <= self.options.alpha]
            found += [(name, number, np.flatnonzero(result.clusters == each)) for number, each in enumerate(kept, 1)]
        return found

    def _numbers(self, features: str) -> np.ndarray:
        numbers = np.zeros(self.template.n_cortex, np.int32)
        for name, number, members in self._members:
            if name == features:
                numbers[members] = number
        return numbers

    def _statistics(self, name: str) -> Iterator[tuple[str, str, np.ndarray]]:
        """Each statistic's name, the one map of the set that it is about, if any, and its values."""
        result, maps = self.results[name], FeatureSet.parse(name).maps
        yield "logp", "", result.logp
        yield "logpcorr", "", np.abs(np.log10(result.p_corrected)) * (result.p_corrected <= self.options.alpha)
        yield "logq", "", np.abs(np.log10(result.p_fdr))
        yield "r2", "", result.r2
        if result.tfce is not None:
            yield "tfce", "", result.tfce
        if result.t.shape[1] == 1:
            yield "t", "", result.t[:, 0]
        if result.t.shape[1] == len(maps):  # the published order keeps only the fused score
            for index, each in enumerate(maps):
                yield "d", each, result.effect_size[:, index]
                if len(maps) > 1:
                    yield "weight", each, result.weights[:, index]
                for statistic, means in self._mean_changes.items():
                    yield statistic, each, means[:, union(self.question.feature_sets).maps.index(each)]

    @cached_property
    def _mean_changes(self) -> dict[str, np.ndarray]:
        """Each group's weighted mean slope, smoothed as for the test: (n_cortex, n_maps)."""
        question, template = self.question, self.template
        if (weights := question.weights) is None:
            return {}
        labels = question.people["label"].to_numpy()
        groups = {"casechange": labels == 1, "controlchange": labels == 0}
        groups = groups if question.outcome.groups else {"meanchange": np.ones(len(labels))}
        members = np.column_stack([own * weights for own in groups.values()]).astype(np.float32)
        slopes = question.features(union(question.feature_sets))
        means = np.concatenate([np.tensordot(values, members / members.sum(0), 1) for _, values in reads(slopes)])
        smooth = np.concatenate(
            [smoother_of(side, self.options.fwhm)(means[template.spans[side.hemi]]) for side in template]
        )
        return dict(zip(groups, np.moveaxis(smooth, 2, 0), strict=True))


def _describe_cluster(name: str, result: GroupMap, members: np.ndarray, template: Template) -> dict[str, Any]:
    side = next(side for side in template if members[0] < template.spans[side.hemi].stop)
    vertices = np.flatnonzero(side.cortex)[members - template.spans[side.hemi].start]
    areas, peak = side.areas_mm2[vertices], result.r2[members].argmax()
    regions = np.array([*side.region_names, "unknown"], object)[side.regions[vertices]]
    shares = pd.Series(areas / areas.sum()).groupby(regions).sum().sort_values(ascending=False)
    return {
        "hemi": side.hemi,
        "p_corrected": result.p_corrected[members].min(),
        "area_mm2": areas.sum(),
        "n_vertices": len(members),
        "peak_vertex": vertices[peak],
        "peak_region": regions[peak],
        "peak_r2": result.r2[members[peak]],
        **dict(zip(("peak_x", "peak_y", "peak_z"), side.white.coordinates[vertices[peak]], strict=True)),
        "direction": _direction(FeatureSet.parse(name), np.average(result.t[members], axis=0, weights=areas)),
        "regions": ", ".join(f"{region} {share:.0%}" for region, share in shares.items() if share > 0.005),
    }


def _direction(feature_set: FeatureSet, mean_t: np.ndarray) -> str:
    owners = [family for family in feature_set.families for _ in FAMILIES[family].maps]
    by_family = (
        pd.Series(mean_t).groupby(np.array(owners if len(owners) == len(mean_t) else ["score"]), sort=False).mean()
    )
    return ", ".join(
        f"{family} {'higher' if t >= CLEAR_T else 'lower' if t <= -CLEAR_T else 'mixed'}"
        for family, t in by_family.items()
    )


def _write_for_workbench(folder: Path, template: Template) -> None:
    """The template's surfaces, and a list of all files that ``wb_view`` opens at once."""
    spec = ElementTree.Element("CaretSpecFile", Version="1.0")
    for side in template:
        for kind, mesh in {"inflated": side.inflated, "pial": side.pial}.items():
            _write_surface(surface_paths(folder, template, f"{kind}.surf")[side.hemi], side.hemi, mesh, kind)
        for ending, kind in {"surf": "SURFACE", "shape": "METRIC", "label": "LABEL"}.items():
            for path in sorted(folder.glob(f"hemi-{side.hemi}_space-{template.space}_*.{ending}.gii")):
                stated = {"Structure": STRUCTURES[side.hemi], "DataFileType": kind, "Selected": "true"}
                ElementTree.SubElement(spec, "DataFile", stated).text = path.name
    ElementTree.indent(spec)
    write_text(folder / "maps.spec", ElementTree.tostring(spec, "unicode", xml_declaration=True) + "\n")


def _write_surface(path: Path, hemi: str, mesh: Mesh, kind: str) -> None:
    from nibabel import gifti

    stated = {
        "AnatomicalStructurePrimary": STRUCTURES[hemi],
        "GeometricType": "Inflated" if kind == "inflated" else "Anatomical",
    }
    points = gifti.GiftiDataArray(mesh.coordinates.astype(np.float32), "pointset", encoding="B64BIN", meta=stated)
    faces = gifti.GiftiDataArray(mesh.faces.astype(np.int32), "triangle", encoding="B64BIN")
    gifti.GiftiImage(darrays=[points, faces]).to_filename(path)
