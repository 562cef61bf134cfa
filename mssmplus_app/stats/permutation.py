"""Cluster-corrected maps of a group difference, with PLS refitted in every permutation (see ``refitting``)."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy import sparse, stats

from mssmplus_app.stats.clusters import find_clusters, largest_clusters
from mssmplus_app.stats.labellings import Labellings
from mssmplus_app.stats.streaming import Features
from mssmplus_app.stats.tensors import own_threads
from mssmplus_app.stats.vertexwise import Columns, Vertexwise, joined
from mssmplus_app.surface.tiles import TILE_SIZE, Tile, plain_tiles


@dataclass(frozen=True)
class Surface:
    """Smoothed ``features`` (n_vertices, n_maps, n_people), which vertices touch, and each one's area.

    With ``tiles``, the features are their coefficients. Only what is ``usable`` (n_vertices, n_maps) is tested.
    """

    features: Features
    adjacency: sparse.csr_array
    areas: np.ndarray
    tiles: Sequence[Tile] | None = None
    usable: np.ndarray | None = None


@dataclass(frozen=True)
class GroupMap:
    """One feature set's result, over the vertices of all surfaces in turn."""

    tested: np.ndarray  # False where one of the set's maps does not vary
    r2: np.ndarray
    logp: np.ndarray  # -log10 p: from t for one map, from the permutations for several
    p_permutation: np.ndarray
    t: np.ndarray  # (n_vertices, n_maps), each map on its own; positive where cases are higher
    effect_size: np.ndarray  # (n_vertices, n_maps): Cohen's d, adjusted for the covariates
    weights: np.ndarray  # (n_vertices, n_maps), of the PLS component
    clusters: np.ndarray  # counted from 0; -1 outside
    cluster_areas: np.ndarray
    null_areas: np.ndarray  # each permutation's largest cluster over all surfaces

    @property
    def cluster_p(self) -> np.ndarray:
        smaller = np.searchsorted(np.sort(self.null_areas), self.cluster_areas * (1 - 1e-9))
        return (1 + len(self.null_areas) - smaller) / (1 + len(self.null_areas))

    @property
    def p_corrected(self) -> np.ndarray:
        """Each vertex's cluster's p; 1 outside clusters."""
        return np.append(self.cluster_p, 1.0)[self.clusters]

    @property
    def p_fdr(self) -> np.ndarray:
        adjusted = np.ones(len(self.tested))
        adjusted[self.tested] = stats.false_discovery_control(self.p_permutation[self.tested])
        return adjusted


class PermutationTest:
    """``labels`` are 1 for cases, ``covariates`` (n_people, k) need no intercept; people swap within ``strata``."""

    def __init__(
        self,
        labels: np.ndarray,
        covariates: np.ndarray | None = None,
        strata: np.ndarray | None = None,
        *,
        permutations: int = 10_000,
        cluster_p: float = 0.01,
        seed: int = 0,
        device: torch.device | str = "cpu",
    ) -> None:
        rng, labels = np.random.default_rng(seed), np.asarray(labels, float)
        self._design = Labellings(labels, covariates, strata, permutations, rng, torch.device(device))
        self.labellings, self.degrees_of_freedom = self._design.rows, self._design.degrees_of_freedom
        self.cluster_p = cluster_p

    def run(
        self,
        surfaces: Iterable[Surface],
        sets: Mapping[str, Sequence[int]],
        *,
        map_scales: np.ndarray | None = None,
        block_size: int | None = None,
        advance: Callable[[int], object] = lambda vertices: None,
    ) -> dict[str, GroupMap]:
        """Test each set of map positions. ``map_scales`` multiply the standardised maps before PLS."""
        results = []
        for surface in surfaces:
            n_rows, n_maps, _ = surface.features.shape
            scales = np.ones(n_maps) if map_scales is None else np.asarray(map_scales)
            test = Vertexwise(self._design, list(sets.values()), scales, self.cluster_p)
            tiles = surface.tiles or plain_tiles(n_rows, block_size or TILE_SIZE)
            results.append(self._run_surface(surface, tiles, test, advance))
            del test  # its tables, before the next surface is made
        return {name: self._conclude(own) for name, own in zip(sets, zip(*results, strict=True), strict=True)}

    def _run_surface(
        self, surface: Surface, tiles: Sequence[Tile], test: Vertexwise, advance: Callable[[int], object]
    ) -> list[Columns]:
        def test_tile(tile: Tile) -> list[Columns]:
            usable = True if surface.usable is None else surface.usable[tile.vertices]
            return test(surface.features[tile.rows], tile.basis, usable)

        with own_threads() as in_threads:
            by_tile = []
            for tile, by_set in zip(tiles, in_threads(test_tile, tiles), strict=True):
                by_tile.append(by_set)
                advance(len(tile.vertices))
            cluster = partial(self._cluster, surface, np.concatenate([tile.vertices for tile in tiles]))
            return list(in_threads(cluster, zip(*by_tile, strict=True)))

    def _cluster(self, surface: Surface, order: np.ndarray, by_tile: Sequence[Columns]) -> Columns:
        """From the tiles, whose vertices follow ``order``, to the surface's own order, with the clusters."""
        columns, adjacency = joined(by_tile), sparse.csr_array(surface.adjacency)
        passes = columns.pop("pass_counts"), columns.pop("passes"), len(self.labellings)
        largest = largest_clusters(*passes, adjacency[order][:, order], surface.areas[order])
        back = np.argsort(order)
        columns = {name: values[back] for name, values in columns.items()}
        clusters, areas = find_clusters(columns.pop("observed_passes"), adjacency, surface.areas)
        return columns | {"clusters": clusters, "cluster_areas": areas, "null_areas": largest[None, 1:]}

    def _conclude(self, surfaces: Sequence[Columns]) -> GroupMap:
        earlier = 0
        for each in surfaces:
            each["clusters"][each["clusters"] >= 0] += earlier
            earlier += len(each["cluster_areas"])
        columns, df = joined(surfaces), self.degrees_of_freedom
        r, weights = columns["correlations"].astype(np.float64), columns["weights"]
        t = r * np.sqrt(df / np.maximum(1 - r**2, 1e-12))
        p_permutation = columns["as_large"] / len(self.labellings)
        p = 2 * stats.t.sf(np.abs(t[:, 0]), df) if t.shape[1] == 1 else p_permutation
        return GroupMap(
            logp=np.abs(np.log10(np.maximum(p, 1e-300))),
            p_permutation=p_permutation,
            t=t,
            effect_size=t / self._design.length,
            weights=weights / np.maximum(np.linalg.norm(weights, axis=1, keepdims=True), 1e-12),
            null_areas=columns["null_areas"].max(0),
            **{name: columns[name] for name in ("tested", "r2", "clusters", "cluster_areas")},
        )
