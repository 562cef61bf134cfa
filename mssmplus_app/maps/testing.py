"""One permutation test of all feature sets, as a job."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from mssmplus_app.cohort.question import Question
from mssmplus_app.cohort.store import Page, StoredFeatures
from mssmplus_app.features import FAMILIES, FeatureSet, union
from mssmplus_app.io.template import Hemisphere, Template
from mssmplus_app.messages import progress
from mssmplus_app.options import MapOptions, QuestionOptions
from mssmplus_app.recipes import Config
from mssmplus_app.stats.design import age_design
from mssmplus_app.stats.labellings import LANES
from mssmplus_app.stats.permutation import TFCE_BYTES, GroupMap, PermutationTest, Surface
from mssmplus_app.stats.pls import PublishedScores
from mssmplus_app.stats.streaming import spans
from mssmplus_app.stats.tensors import own_threads
from mssmplus_app.surface.smoothing import Smoother, smoothing_steps
from mssmplus_app.surface.tiles import TILE_SIZE, compress, plain_tiles, smooth_tiles
from mssmplus_app.work.jobs import Job, fingerprint
from mssmplus_app.work.resources import GB, PROCESS_GB, Cost, Resources
from mssmplus_app.work.torch_jobs import load_result, save_result, use_given_threads
from mssmplus_app.work.workspace import Workspace, limited_to

HALF_PAGE_BYTES = 1.6e8  # one hemisphere of the store's largest page
MAPS_AT_ONCE = 32  # so few that the allocator reuses their memory


@dataclass(frozen=True)
class EffectTest:
    """All that a permutation test reads. ``missing`` marks, by family, the cortex vertices that some scan lacks.

    ``rows`` of ``people`` are tested, with the regressor ``tested``, the ``covariates`` and perhaps ``weights``.
    """

    options: MapOptions
    asked: QuestionOptions
    workspace: Workspace
    template: Template
    features: StoredFeatures
    missing: dict[str, np.ndarray]
    people: pd.DataFrame
    rows: np.ndarray
    tested: np.ndarray
    covariates: np.ndarray
    weights: np.ndarray | None
    balanced: bool

    @classmethod
    def of(cls, question: Question, options: MapOptions) -> "EffectTest":
        """Of a question that has been read."""
        asked, people, needed = question.options, question.people, union(question.feature_sets)
        rows = np.flatnonzero((people["role"] == "analysis") | (not asked.published))
        balanced = Config.read(options.config, published=asked.published).balances_maps
        where = question.cohort.workspace, question.cohort.template, question.features(needed), question.missing(needed)
        design = question.tested[rows], question.held_equal[rows], question.weights
        return cls(options, asked, *where, people, rows, *design, balanced)

    @property
    def sets(self) -> tuple[FeatureSet, ...]:
        return self.asked.features or ()

    def permutation_test(self, permutations: int) -> PermutationTest:
        return PermutationTest(
            self.tested,
            self.covariates,
            weights=self.weights,
            permutations=permutations,
            correction=self.options.correction,
            cluster_p=self.options.cluster_p,
            alpha=self.options.alpha,
            randomization="permute" if self.asked.published else "auto",
            seed=self.asked.seed,
        )

    def results(self) -> dict[str, GroupMap]:
        options, asked, table = self.options, self.asked, self.people[["checksum", "label", "age", "role"]].to_json()
        threshold = options.cluster_p if options.correction == "cluster" else options.alpha
        how = self.sets, options.fwhm, options.permutations, options.correction, threshold, asked.seed
        design = self.tested, self.covariates, self.weights, self.balanced, asked.published, asked.age_degree
        digest = fingerprint(table, how, design, [side.areas_mm2 for side in self.template])
        job = Job("maps", self.workspace.folder / "maps" / digest, digest, self._compute)
        self.workspace.run_all([job], "Mapping", memory_gb=self._load.cost(threads=1).memory_gb)
        return load_result(job.folder / "maps.pt")

    @property
    def _load(self) -> "MapLoad":
        return MapLoad(len(self.people), *self.features.shape[:2], len(self.sets), self.asked.published, self.options)

    def _compute(self, folder: Path) -> None:
        with limited_to(self._load.threads(self.workspace.resources)):
            use_given_threads()
            save_result(self._test(folder), folder / "maps.pt")

    def _test(self, scratch: Path) -> dict[str, GroupMap]:
        test, whole = self.permutation_test(self.options.permutations), self.features.feature_set
        sets = {each.name: each.positions_in(whole) for each in self.sets}
        maps = {name: [index] for index, name in enumerate(sets)} if self.asked.published else sets
        scales = np.array(whole.balancing_scales) if self.balanced else None
        with progress(None, "Permuting", self.features.n_vertices) as bar:
            return test.run(self._surfaces(list(sets.values()), scratch), maps, map_scales=scales, advance=bar.update)

    def _surfaces(self, sets: list[list[int]], scratch: Path) -> Iterator[Surface]:
        usable, published = usable_vertices(self.features, self.missing), self.asked.published
        for side in self.template:
            span = self.template.spans[side.hemi]
            features, masks = self.features.of_vertices(span), {family: own[span] for family, own in usable.items()}
            with TemporaryDirectory(dir=scratch) as place:
                # The published scores are not linear in the maps, so they need every vertex's own values.
                surface = smoothed(features, side, masks, self.options.fwhm, Path(place), compressed=not published)
                yield replace(surface, features=self._published(surface, sets), usable=None) if published else surface

    def _published(self, surface: Surface, sets: list[list[int]]) -> PublishedScores:
        labels, reference = self.people["label"].to_numpy(), np.flatnonzero(self.people["role"] == "age_reference")
        reference = reference if len(reference) else np.flatnonzero(labels == 0)
        basis = age_design(self.people.iloc[reference], self.asked.age_degree).matrix(self.people, intercept=True)
        return PublishedScores(surface.features, sets, labels, basis, reference, self.rows)


def usable_vertices(features: StoredFeatures, missing: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """For each family, the cortex vertices that have a value in every scan and are not the same in all."""
    return {family: ~_constant(features, family) & ~missing[family] for family in features.feature_set.families}


def _constant(features: StoredFeatures, family: str) -> np.ndarray:
    pages, constant = [page for page in features.pages if page.family == family], np.zeros(features.n_vertices, bool)
    for span in spans(features.n_vertices, 4096):
        first, same = pages[0].read(span)[..., :1], np.ones((1, 1), bool)
        for page in pages:
            same = same & (page.read(span) == first).all(2)
            if not same.any():  # as a rule the first page settles it
                break
        constant[span] = same.any(1)
    return constant


def smoother_of(side: Hemisphere, fwhm_mm: float, usable: np.ndarray | None = None) -> Smoother:
    """For maps of the hemisphere's cortex."""
    usable = side.cortex[side.cortex] if usable is None else usable
    return Smoother(side.cortex_adjacency, usable, smoothing_steps(fwhm_mm, side.areas_mm2.mean()))


def smoothed(
    features: StoredFeatures,
    side: Hemisphere,
    usable: Mapping[str, np.ndarray],
    fwhm_mm: float,
    scratch: Path,
    *,
    compressed: bool,
) -> Surface:
    """``features`` and ``usable`` are this hemisphere's. Unusable vertices take no part in a mean."""
    masks = {mask.tobytes(): mask for mask in usable.values()}
    smoothers = {key: smoother_of(side, fwhm_mm, mask) for key, mask in masks.items()}

    def smooth_page(numbered: tuple[int, Page]) -> Page:
        number, page = numbered
        path, smoother, width = scratch / f"{number}.f32", smoothers[usable[page.family].tobytes()], len(page.rows)
        maps = page.read(slice(0, features.n_vertices)).reshape(features.n_vertices, -1)
        rows = np.empty((tiles[-1].rows.stop, maps.shape[1]), np.float32)
        for some in spans(maps.shape[1], MAPS_AT_ONCE):
            rows[:, some] = compress(smoother(maps[:, some], threads=1), tiles)
        path.write_bytes(rows.data)
        return Page(path, page.family, width, np.arange(width), page.rows)

    with own_threads() as in_threads:
        points, tiles = side.sphere.coordinates[side.cortex], plain_tiles(features.n_vertices)
        if compressed:
            tiles = smooth_tiles(list(smoothers.values()), points, features.n_people)
        written = in_threads(smooth_page, enumerate(features.pages))
        pages = tuple(progress(written, f"Smoothing hemisphere {side.hemi}", len(features.pages)))
    by_map = [usable[family] for family in features.feature_set.families for _ in FAMILIES[family].maps]
    stored = replace(features, pages=pages, n_vertices=tiles[-1].rows.stop)
    return Surface(stored, side.cortex_adjacency, side.areas_mm2[side.cortex], tiles, np.column_stack(by_map))


@dataclass(frozen=True)
class MapLoad:
    """The size of a permutation test, which gives its rough time, memory and disk."""

    people: int
    vertices: int
    maps: int
    sets: int
    published: bool
    options: MapOptions

    def cost(self, threads: int) -> Cost:
        """The constants are seconds and bytes, as measured on fsaverage."""
        permutations, share = self.options.permutations, self._compressed_share
        by_tfce = self.options.correction == "tfce"
        values, statistics = self.people * self.vertices * self.maps, self.vertices * permutations
        each_map = 2.5e-11 * self.people * (0.3 * share if share < 1 else 1) + 8e-10
        seconds = values * 2.5e-8 + statistics * (self.maps * each_map + self.sets * (3.5e-8 if by_tfce else 1.3e-9))

        labellings = 12 * permutations * self.people
        results = self.vertices * (self.maps * self.sets * 50 + 1500)
        page = min(HALF_PAGE_BYTES, 2 * values) * (1 + share)
        tile = 4 * TILE_SIZE * (self.sets * permutations + 4 * self.maps * self.people)
        correction: float
        if by_tfce:  # of one hemisphere: a run of whole maps, each vertex's moments, and the tiles' sketches
            sketches, labelling = 2 * values * share / 3 * (share < 1), 2 * self.vertices * self.sets
            run = min(max(TFCE_BYTES - sketches, LANES * labelling), permutations * labelling)
            correction = run + sketches + 4 * self.vertices * (self.maps + 3) ** 2
        else:
            correction = statistics / 2 * self.options.cluster_p * (4 * self.sets + 16 * min(threads, self.sets))
        memory = labellings + results + correction + threads * (1e8 + max(page, tile))
        return Cost(seconds / threads, PROCESS_GB + memory / GB, 2 * values * share / GB)

    @property
    def _compressed_share(self) -> float:
        """What ``surface/tiles.py`` will leave of the smoothed maps: a fit to fsaverage's tiles, on the safe side."""
        patterns = 30 + 1.4e9 / max(self.options.fwhm**2, 1) / self.vertices
        return patterns / TILE_SIZE if patterns < 100 and self.people > 130 and not self.published else 1

    def threads(self, resources: Resources) -> int:
        """As many as the processors and the memory allow."""
        return max(
            (n for n in range(1, resources.cpus + 1) if self.cost(n).memory_gb <= resources.memory_gb), default=1
        )
