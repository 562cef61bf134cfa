"""A cohort's features smoothed for maps, one hemisphere at a time in a scratch folder."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from mssmplus_app.dataset.store import Page, StoredFeatures
from mssmplus_app.dataset.template import Hemisphere
from mssmplus_app.features import FAMILIES
from mssmplus_app.progress import progress
from mssmplus_app.stats.blocks import spans
from mssmplus_app.stats.permutation import Surface
from mssmplus_app.stats.tensors import own_threads
from mssmplus_app.surface.smoothing import Smoother, smoothing_steps
from mssmplus_app.surface.tiles import compress, plain_tiles, smooth_tiles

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
