"""One permutation test of all feature sets, as a job."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from mssmplus_app.app.plugins import run_all
from mssmplus_app.app.settings import Settings
from mssmplus_app.features import FAMILIES, union
from mssmplus_app.io.store import Page, StoredFeatures
from mssmplus_app.io.template import Hemisphere, Template
from mssmplus_app.messages import InputError, progress
from mssmplus_app.models import costs
from mssmplus_app.models.devices import choose_device
from mssmplus_app.stats.design import age_design
from mssmplus_app.stats.permutation import GroupMap, PermutationTest, Surface
from mssmplus_app.stats.pls import PublishedScores
from mssmplus_app.stats.streaming import spans
from mssmplus_app.stats.tensors import own_threads
from mssmplus_app.study.study import Study
from mssmplus_app.surface.smoothing import Smoother, smoothing_steps
from mssmplus_app.surface.tiles import compress, plain_tiles, smooth_tiles
from mssmplus_app.work.jobs import Job, fingerprint
from mssmplus_app.work.resources import Resources
from mssmplus_app.work.torch_jobs import load_result, save_result, use_given_threads
from mssmplus_app.work.workspace import limited_to


@dataclass(frozen=True)
class EffectTest:
    """``missing`` marks, by family, the cortex vertices that some scan lacks. ``tested`` are rows of ``people``."""

    settings: Settings
    template: Template
    features: StoredFeatures
    missing: dict[str, np.ndarray]
    people: pd.DataFrame
    tested: np.ndarray
    covariate_names: tuple[str, ...]
    covariates: np.ndarray
    strata_names: list[str]
    balanced: bool

    @classmethod
    def of(cls, study: Study, rows: np.ndarray) -> "EffectTest":
        settings, cohort, people = study.settings, study.cohort, study.people.iloc[rows].reset_index(drop=True)
        features, missing = study.features.of_set(union(settings.features)).of_people(rows), {}
        for family in features.feature_set.families:
            missing[family] = np.zeros(features.n_vertices, bool)
            missing[family][[vertex for row in rows for vertex in study.missing[family][row]]] = True
        # A covariate removes a site's shift exactly, and permuting within the site allows for its own variance.
        names = () if settings.published else tuple(dict.fromkeys(filter(None, (*cohort.covariates, cohort.batch))))
        strata = [name for name in names if name.lower() in ("vendor", "site") or name == cohort.batch]
        tested = np.flatnonzero((people["role"] == "analysis") | (not settings.published))
        covariates = study.protocol.design(people, names).matrix(people.iloc[tested])
        balanced = study.config.balanced_maps and not settings.published
        return cls(settings, study.template, features, missing, people, tested, names, covariates, strata, balanced)

    def results(self) -> dict[str, GroupMap]:
        settings, table = self.settings, self.people[["checksum", "label", "age", "role"]].to_json()
        options = settings.features, settings.fwhm, settings.permutations, settings.cluster_p, settings.seed
        design = self.covariates, self._strata, self.balanced, settings.published, settings.age_degree
        digest = fingerprint(table, options, design, [side.areas_mm2 for side in self.template])
        job = Job("maps", settings.work / "maps" / digest, digest, self._compute)
        run_all([job], settings, "Mapping", memory_gb=costs.of_maps(self._size, settings, threads=1).memory_gb)
        return load_result(job.folder / "maps.pt")

    @property
    def _size(self) -> costs.Size:
        return costs.Size(len(self.people), *self.features.shape[:2], patches=0)

    @property
    def _strata(self) -> np.ndarray | None:
        return (
            self.people.iloc[self.tested].groupby(self.strata_names).ngroup().to_numpy() if self.strata_names else None
        )

    def _compute(self, folder: Path) -> None:
        with limited_to(costs.mapping_threads(self._size, self.settings, Resources.of(self.settings))):
            use_given_threads()
            save_result(self._test(folder), folder / "maps.pt")

    def _test(self, scratch: Path) -> dict[str, GroupMap]:
        settings, whole = self.settings, self.features.feature_set
        try:
            test = PermutationTest(
                self.people["label"].to_numpy()[self.tested],
                self.covariates,
                self._strata,
                permutations=settings.permutations,
                cluster_p=settings.cluster_p,
                seed=settings.seed,
                device=choose_device(settings.device),
            )
        except ValueError as error:
            raise InputError(f"{error}. Use fewer --covariates than {', '.join(self.covariate_names)}.") from error
        sets = {each.name: each.positions_in(whole) for each in settings.features}
        maps = {name: [index] for index, name in enumerate(sets)} if settings.published else sets
        scales = np.array(whole.balancing_scales) if self.balanced else None
        with progress(None, "Permuting", self.features.n_vertices) as bar:
            return test.run(self._surfaces(list(sets.values()), scratch), maps, map_scales=scales, advance=bar.update)

    def _surfaces(self, sets: list[list[int]], scratch: Path) -> Iterator[Surface]:
        usable, published = usable_vertices(self.features, self.missing), self.settings.published
        for side in self.template:
            span = self.template.spans[side.hemi]
            features, masks = self.features.of_vertices(span), {family: own[span] for family, own in usable.items()}
            with TemporaryDirectory(dir=scratch) as place:
                # The published scores are not linear in the maps, so they need every vertex's own values.
                surface = smoothed(features, side, masks, self.settings.fwhm, Path(place), compressed=not published)
                yield replace(surface, features=self._published(surface, sets), usable=None) if published else surface

    def _published(self, surface: Surface, sets: list[list[int]]) -> PublishedScores:
        labels, reference = self.people["label"].to_numpy(), np.flatnonzero(self.people["role"] == "age_reference")
        reference = reference if len(reference) else np.flatnonzero(labels == 0)
        basis = age_design(self.people.iloc[reference], self.settings.age_degree).matrix(self.people, intercept=True)
        return PublishedScores(surface.features, sets, labels, basis, reference, self.tested)


MAPS_AT_ONCE = 32  # so few that the allocator reuses their memory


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
    steps, masks = smoothing_steps(fwhm_mm, side.areas_mm2.mean()), {mask.tobytes(): mask for mask in usable.values()}
    smoothers = {key: Smoother(side.cortex_adjacency, mask, steps) for key, mask in masks.items()}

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
