"""Regional tables: each scan's mean in each region of an atlas, and its z-score against controls."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mssmplus_app.cohort.cohort import Cohort
from mssmplus_app.cohort.conditions import is_one_of
from mssmplus_app.cohort.phenotype import MEANS
from mssmplus_app.cohort.question import Question, as_question, ask
from mssmplus_app.cohort.roles import SCANNER_COLUMNS, as_levels
from mssmplus_app.cohort.store import Page
from mssmplus_app.features import FAMILIES, SPACES, union
from mssmplus_app.io.files import write_table
from mssmplus_app.io.formats import read_parcellation
from mssmplus_app.io.freesurfer import HEMISPHERES
from mssmplus_app.io.selection import TRAINING_ROLES
from mssmplus_app.io.template import NOT_CORTEX, Hemisphere, Template
from mssmplus_app.messages import Exit, InputError, count, listing
from mssmplus_app.options import DEFAULT_GROUPS, QuestionOptions, RegionOptions, split_options
from mssmplus_app.stats.design import Design
from mssmplus_app.stats.normative import z_scores
from mssmplus_app.threads import in_threads

FEWEST_CONTROLS = 10
VERTICES_AT_ONCE = 2048
BOOKKEEPING = ["role", "reason", "scan", "label", "checksum", "quality", "freesurfer_version", "acq_time"]
SIDE_NAMES = [("lh", "rh"), ("L", "R"), ("left", "right"), ("Left", "Right"), ("LH", "RH")]


def tabulate_regions(source: Cohort | Question, **options: Any) -> "Regions":
    """Give every usable scan's mean in each region, and its z-score against controls of that age, sex and site.

    It needs no diagnosis and no least number of scans. A control's z-scores come from a model that has not seen them.

    Parameters
    ----------
    source : Cohort or Question
    atlas : str, path or sequence of these, default "aparc"
        The name of one of the template's atlases, or your own ``.annot`` or ``.label.gii`` files on the template.
    **options
        With a cohort, those of `ask`. ``groups`` says who the controls are, and ``where`` which scans are listed.

    Returns
    -------
    Regions

    Examples
    --------
    >>> regions = mp.tabulate_regions(cohort)
    >>> regions.means[["participant_id", "thickness_L_precuneus"]].shape
    (60, 2)
    >>> bool(regions.deviations.query("diagnosis == 'AD'")["thickness_L_entorhinal"].mean() < -1)
    True
    """
    own, asked = split_options(options, RegionOptions, QuestionOptions)
    question = ask(source, need_labels=False, **asked) if isinstance(source, Cohort) else as_question(source, asked)
    cohort, needed = question.cohort, union(question.feature_sets)
    atlas = Atlas.read(cohort.template, RegionOptions(**own).atlas)
    question = question.read()
    faults = cohort.read(question.eligible["scan"].tolist(), needed)
    scans = question.eligible[~question.eligible["scan"].isin(faults)].reset_index(drop=True)
    for name, family in MEANS.items():  # feature files without a sidecar
        if family in needed.families and f"{name}_source" not in scans:
            known = cohort.store.means(cohort.files_of(scans["scan"]), family)
            scans[name] = scans[name].fillna(scans["scan"].map(known))
    values = area_means(question, scans, atlas.members)
    described = scans.drop(columns=[name for name in scans if name in BOOKKEEPING or name.endswith("_source")])
    columns = [f"{name}_{region}" for name in needed.maps for region in atlas.regions]

    def table(numbers: np.ndarray) -> pd.DataFrame:
        return pd.concat([described, pd.DataFrame(numbers.reshape(len(scans), -1), columns=columns)], axis=1)

    norms = _Norms.of(question, scans)
    scores = norms.z_scores(values) if len(norms.reference) >= FEWEST_CONTROLS else None
    facts = {"atlas": atlas.names, "n_regions": len(atlas.regions), "n_scans": len(scans)} | norms.facts
    warnings = [f"The regional tables leave out {name}: {fault}" for name, fault in faults.items()]
    deviations = None if scores is None else table(scores)
    return Regions(table(values), deviations, {"regions": facts | {"notes": list(norms.notes(scores))}}, warnings)


@dataclass(frozen=True, eq=False, repr=False)
class Regions:
    """What `tabulate_regions` returns.

    Attributes
    ----------
    means : pandas.DataFrame
        As ``regions/means.tsv``: a row for each scan, with its facts and then columns like ``thickness_L_precuneus``.
    deviations : pandas.DataFrame or None
        The same layout, as z-scores. It is None if there are fewer than 10 controls.
    facts : dict
        The atlas, who the controls are and what is held equal, as in ``analysis.json``.
    warnings : sequence of str
    """

    means: pd.DataFrame
    deviations: pd.DataFrame | None
    facts: dict[str, Any]
    warnings: Sequence[str] = ()

    def save(self, folder: str | PathLike) -> None:
        """Write ``regions/`` into a folder, as the command does."""
        write_table(Path(folder, "regions/means.tsv"), self.means)
        if self.deviations is not None:
            write_table(Path(folder, "regions/deviations.tsv"), self.deviations)


def area_means(question: Question, scans: pd.DataFrame, members: Sequence[np.ndarray]) -> np.ndarray:
    """(n_scans, n_maps, n_parts): area-weighted means of the unsmoothed maps over each list of cortex vertices."""
    cohort, template = question.cohort, question.cohort.template
    features = cohort.store.features(cohort.files_of(scans["scan"]), union(question.feature_sets))
    areas, means = (
        template.to_cortex(side.areas_mm2 for side in template),
        np.zeros((len(scans), features.shape[1], len(members))),
    )
    if not members:
        return means
    shares = np.concatenate([areas[vertices] / areas[vertices].sum() for vertices in members], dtype=np.float32)
    starts = np.cumsum([0, *map(len, members)])
    weights = sparse.csr_array((shares, np.concatenate(members), starts), (len(members), len(areas))).tocsc()
    spans = (
        slice(first, min(first + VERTICES_AT_ONCE, len(areas))) for first in range(0, len(areas), VERTICES_AT_ONCE)
    )
    blocks = [(span, block) for span in spans if (block := weights[:, span]).nnz]

    def average(page: Page) -> None:
        maps = FAMILIES[page.family].maps
        sums, first = np.zeros((len(members), len(maps) * len(page.rows))), features.feature_set.maps.index(maps[0])
        for span, block in blocks:
            sums += block @ page.read(span).reshape(block.shape[1], -1)
        means[page.rows, first : first + len(maps)] = sums.reshape(len(members), len(maps), -1).T

    list(in_threads(average, features.pages, cohort.workspace.resources.cpus))
    return means


@dataclass(frozen=True)
class Atlas:
    """``regions`` are named like ``L_precuneus``, and ``members`` list each one's cortex vertices."""

    names: list[str]
    regions: list[str]
    members: list[np.ndarray]

    @classmethod
    def read(cls, template: Template, given: Iterable[str]) -> "Atlas":
        """If an atlas repeats a name of an earlier one, all of its regions are named like ``L_ATLAS_precuneus``."""
        names, regions = [], dict[str, np.ndarray]()
        for name, paths in dict.fromkeys(_find_atlas(template, each) for each in given):
            own = {
                (side.hemi, region): vertices + template.spans[side.hemi].start
                for side, path in zip(template, paths, strict=True)
                if path
                for region, vertices in _regions_in(path, side).items()
            }
            prefix = f"{name}_" * any(f"{hemi}_{region}" in regions for hemi, region in own)
            if name in names and prefix:
                raise InputError(f"--atlas: two atlases are called {name}. Rename the files of one.", Exit.USAGE)
            regions |= {f"{hemi}_{prefix}{region}": vertices for (hemi, region), vertices in own.items()}
            names.append(name)
        if not regions:
            raise InputError("--atlas needs a name or a file.", Exit.USAGE)
        return cls(list(dict.fromkeys(names)), list(regions), list(regions.values()))


def _find_atlas(template: Template, given: str) -> tuple[str, tuple[Path | None, ...]]:
    """Its name, and its left and right file."""
    if given.endswith((".annot", ".gii")) or "/" in given:
        return _pair_of(Path(given).absolute())
    if given == "aparc":
        return given, tuple(side.files["parcellation"] for side in template)
    # The smaller templates are the first vertices of fsaverage, which comes with more atlases.
    folders = [template.folder / "label", template.folder.parent / "fsaverage/label"] if template.folder else []
    for folder in folders:
        paths = tuple(folder / f"{hemi}.{given}.annot" for hemi in HEMISPHERES.values())
        if all(path.is_file() for path in paths):
            return given, paths
    known = {"aparc", *(path.stem.removeprefix("lh.") for folder in folders for path in folder.glob("lh.*.annot"))}
    raise InputError(
        f"--atlas {given}: the template has no such atlas. It has {listing(sorted(known), 20)}. For another one, give "
        "the path of its .annot or .label.gii file.",
        Exit.USAGE,
    )


def _pair_of(path: Path) -> tuple[str, tuple[Path | None, ...]]:
    """The file of the other hemisphere is taken too, if it lies beside this one."""
    if not path.is_file():
        raise InputError(
            f"--atlas: there is no file {path}. In a container, give the mounted path.", Exit.MISSING_INPUT
        )
    for pair in SIDE_NAMES:
        if side := re.search(rf"(?:hemi-)?(?<![^\W_])({'|'.join(pair)})(?![^\W_])", path.name):
            paths = [path.with_name(path.name[: side.start(1)] + each + path.name[side.end(1) :]) for each in pair]
            rest = (path.name[: side.start()] + path.name[side.end() + 1 :]).removesuffix(path.suffix[1:])
            name = rest.rstrip(".").removesuffix("label").strip("._-") or "atlas"
            return name, tuple(each if each.is_file() else None for each in paths)
    raise InputError(
        f"--atlas: the name of {path} does not say which hemisphere it is. Name the two files like lh.NAME.annot and "
        "rh.NAME.annot, or hemi-L_NAME.label.gii and hemi-R_NAME.label.gii.",
        Exit.USAGE,
    )


def _regions_in(path: Path, side: Hemisphere) -> dict[str, np.ndarray]:
    """Each named region's positions among the hemisphere's cortex vertices."""
    labels, names = read_parcellation(path)
    if labels.ndim != 1 or len(labels) not in SPACES.values() or len(labels) < side.n_vertices:
        raise InputError(
            f"{path} has {len(labels):,} vertices, but {side.space} has {side.n_vertices:,}. Resample the atlas to "
            f"{side.space} first, for example with FreeSurfer's mri_surf2surf."
        )
    named = np.array([*names, "unknown"], object)[labels[: side.n_vertices][side.cortex]]
    found = pd.Series(named).groupby(named).indices
    wanted = (name for name in names if name.lower() not in NOT_CORTEX and "medial_wall" not in name.lower())
    if not (regions := {name: found[name] for name in wanted if name in found}):
        raise InputError(f"{path} names no region of the cortex. A label file needs a table of its labels' names.")
    return regions


@dataclass(frozen=True)
class _Norms:
    """Who the z-scores compare with: the ``reference`` rows of ``scans``, at an equal ``design`` and ``categories``."""

    scans: pd.DataFrame
    reference: np.ndarray
    has_controls: bool
    design: Design
    categories: list[str]

    @classmethod
    def of(cls, question: Question, scans: pd.DataFrame) -> "_Norms":
        options = question.options
        is_control = is_one_of(scans["diagnosis"], DEFAULT_GROUPS[1])
        if options.groups or options.trend or not (is_control.any() or options.outcome):
            is_control = scans["label"] == 0
        held = dict.fromkeys(filter(None, ("age", "sex", *SCANNER_COLUMNS, *question.covariates, options.harmonize)))
        categories = [name for name in held if name in question.categories and name != "sex"]
        fixed = [name for name in held if name not in categories and scans[name].notna().any()]
        held_out = scans["participant_id"].isin(
            scans["participant_id"][~scans["role"].isin([*TRAINING_ROLES, "excluded"])]
        )
        usable = scans[(is_control | (not is_control.any())) & ~held_out]
        usable = usable.dropna(subset=[name for name in fixed if name != "sex"]).drop_duplicates("participant_id")
        design = Design.fit(usable, fixed, ["sex"], max(options.age_degree, 1))
        varying = [name for name in categories if as_levels(scans[name]).nunique() > 1]
        return cls(scans, usable.index.to_numpy(), bool(is_control.any()), design, varying)

    @property
    def facts(self) -> dict[str, Any]:
        return {
            "n_controls": len(self.reference),
            "reference": "controls" if self.has_controls else "everyone",
            "covariates": [*self.design.numbers, *self.design.levels, *self.categories],
        }

    def z_scores(self, values: np.ndarray) -> np.ndarray:
        codes = [pd.factorize(as_levels(self.scans[name]))[0] for name in self.categories]
        levels, person = np.array(codes, int).reshape(-1, len(values)).T, pd.factorize(self.scans["participant_id"])[0]
        scores = z_scores(values, self.design.matrix(self.scans, intercept=True), levels, person, self.reference)
        scores[self.scans[list(self.design.numbers)].isna().any(axis=1)] = np.nan
        return scores

    def notes(self, scores: np.ndarray | None) -> Iterator[str]:
        if scores is None:
            yield f"There are no z-scores, because they need {FEWEST_CONTROLS} or more controls."
            return
        if not self.has_controls:
            yield "No one is known to be a control, so the z-scores compare each person with all the others."
        if unknown := np.isnan(scores).all((1, 2)).sum():
            yield (
                f"There are no z-scores for {count(unknown, 'scan')}, because a covariate such as age is missing, or "
                "because no control was scanned at the same site."
            )
