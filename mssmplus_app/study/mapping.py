"""One permutation test of all feature sets, as a job."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from mssmplus_app.dataset.store import StoredFeatures
from mssmplus_app.dataset.template import Template
from mssmplus_app.errors import InputError
from mssmplus_app.features import union
from mssmplus_app.jobs.dispatch import run_all
from mssmplus_app.jobs.job import Job, fingerprint
from mssmplus_app.jobs.pool import limited_to
from mssmplus_app.models.devices import choose_device
from mssmplus_app.progress import progress
from mssmplus_app.resources import Resources
from mssmplus_app.settings import Settings
from mssmplus_app.stats.age import age_design
from mssmplus_app.stats.permutation import GroupMap, PermutationTest, Surface
from mssmplus_app.stats.published import PublishedScores
from mssmplus_app.study import costs
from mssmplus_app.study.smoothed import smoothed, usable_vertices
from mssmplus_app.study.study import Study
from mssmplus_app.study.torch_jobs import load_result, save_result, use_given_threads


@dataclass(frozen=True)
class Mapping:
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
    def of(cls, study: Study, rows: np.ndarray) -> "Mapping":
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
