"""Cluster-corrected maps of a group difference, with PLS refitted in every permutation (see ``refitting``)."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy import linalg, sparse, stats

from mssmplus_app.lanes import aligned_zeros
from mssmplus_app.stats.blocks import Features, as_float32, inverse_spread, own_threads, product, spans
from mssmplus_app.stats.clusters import find_clusters, largest_clusters
from mssmplus_app.stats.refitting import LANES, refitted_r2
from mssmplus_app.surface.tiles import TILE_SIZE, Tile, plain_tiles
from mssmplus_app.threads import in_threads

TIE = 1 - 1e-5  # statistics closer than this differ by rounding
VERTICES_AT_ONCE = 16  # whose maps, or whose statistics, stay in the cache
Columns = dict[str, np.ndarray]  # what is kept of one set, vertex after vertex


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
        n, labels = len(labels), np.asarray(labels, float)
        nuisance = linalg.orth(np.column_stack([np.ones(n), np.empty((n, 0)) if covariates is None else covariates]))
        residual = labels - nuisance @ (nuisance.T @ labels)
        self.degrees_of_freedom = n - nuisance.shape[1] - 1
        self._label_length = float(np.linalg.norm(residual))
        if self.degrees_of_freedom < 1 or not self._label_length > 1e-6:
            raise ValueError("the covariates leave no difference between the groups to test")
        self.cluster_p, self.device = cluster_p, torch.device(device)
        t = stats.t.isf(cluster_p / 2, self.degrees_of_freedom)
        self._one_map_threshold = np.array(t**2 / (t**2 + self.degrees_of_freedom), np.float32)
        self._nuisance = as_float32(nuisance, device)
        shuffled = _shuffles(residual, strata, permutations, np.random.default_rng(seed))
        self._padded = torch.zeros(-(-len(shuffled) // LANES) * LANES, n, device=device)
        self.labellings = self._padded[: len(shuffled)]  # the observed one first
        for rows in spans(len(shuffled), 1024):
            residuals, levels = self._residualize(as_float32(shuffled[rows], device))
            self.labellings[rows] = residuals * inverse_spread(residuals.norm(dim=1), levels)[:, None]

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
            n_maps, kept = surface.features.shape[1], threading.local()
            positions = [np.arange(n_maps)[list(maps)].tolist() for maps in sets.values()]
            tiles = surface.tiles or plain_tiles(surface.features.shape[0], block_size or TILE_SIZE)
            scales = np.ones(n_maps, np.float32) if map_scales is None else np.asarray(map_scales, np.float32)
            with own_threads() as threads:
                by_tile = []
                for own in in_threads(partial(self._test_tile, surface, positions, scales, kept), tiles, threads):
                    by_tile.append(own)
                    advance(len(own[0]["tested"]))
                order = np.concatenate([tile.vertices for tile in tiles])
                cluster = partial(self._cluster, surface, order)
                results.append(list(in_threads(cluster, zip(*by_tile, strict=True), threads)))
            del surface, by_tile  # before the next one is made
        return {name: self._conclude(own) for name, own in zip(sets, zip(*results, strict=True), strict=True)}

    def _residualize(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """What the covariates leave along the last axis, and the length of the mean, which sets its rounding."""
        mean = values.mean(-1, keepdim=True)
        rows = (values - mean).flatten(0, -2)
        residuals = rows.addmm_(rows @ self._nuisance, self._nuisance.T, alpha=-1).view(values.shape)
        return residuals, mean[..., 0] * values.shape[-1] ** 0.5

    def _test_tile(
        self, surface: Surface, sets: list[list[int]], map_scales: np.ndarray, kept: threading.local, tile: Tile
    ) -> list[Columns]:
        values = torch.from_numpy(np.require(surface.features[tile.rows], np.float32, ["C", "W"])).to(self.device)
        residuals, levels = self._residualize(values)
        basis = None if tile.basis is None else torch.from_numpy(tile.basis).to(self.device)
        grams, observed = self._moments(residuals, basis)
        lengths = grams.diagonal(dim1=1, dim2=2).clamp(min=0).sqrt()
        unit = inverse_spread(lengths, levels if basis is None else basis @ levels).cpu().numpy()
        if surface.usable is not None:
            unit *= surface.usable[tile.vertices]
        scales, correlations = unit * map_scales, observed.cpu().numpy() * unit
        # Each thread keeps its table of statistics, since fresh memory would cost as much as filling it.
        if getattr(kept, "r2", np.empty((0, 0))).shape[1] < len(unit):
            kept.r2 = aligned_zeros((len(sets), len(unit), len(self._padded)))
        scaled = grams.cpu().numpy() * scales[:, :, None] * scales[:, None, :]
        refitted_r2(residuals, basis, self._padded, scales, scaled, sets, kept.r2)
        columns = []
        for maps, r2 in zip(sets, kept.r2[:, : len(unit), : len(self.labellings)], strict=True):
            tested = unit[:, maps].min(1) > 0
            r2[~tested] = 0
            own = {"tested": tested, "r2": r2[:, 0].copy(), "correlations": correlations[:, maps] * tested[:, None]}
            own["weights"] = own["correlations"] * map_scales[maps]
            ranks = [self._rank(r2[span], len(maps)) for span in spans(len(r2), VERTICES_AT_ONCE)]
            columns.append(own | _joined(ranks))
        return columns

    def _moments(self, residuals: torch.Tensor, basis: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        """At each vertex, the products of its maps with each other and with the observed labelling."""
        observed = residuals @ self.labellings[0]
        if basis is None:
            return residuals @ residuals.mT, observed
        (n_rows, n_maps, _), rows = residuals.shape, residuals.flatten(0, 1)
        pairs = product(rows, rows).view(n_rows, n_maps, n_rows, n_maps).permute(1, 3, 0, 2).flatten(0, 2)
        grams = product(basis, pairs).view(len(basis), -1, n_rows).mul_(basis[:, None]).sum(2)
        return grams.view(-1, n_maps, n_maps), basis @ observed

    def _rank(self, r2: np.ndarray, n_maps: int) -> Columns:
        """For (n_vertices, n_labellings): how many reach the observed value, and in which ones p <= cluster_p."""
        if n_maps == 1:
            threshold = self._one_map_threshold
        else:
            place = r2.shape[1] - 1 - int(self.cluster_p * r2.shape[1] + 1e-9)
            threshold = np.partition(r2, place, axis=1)[:, place, None]
        passed = r2 > threshold
        vertices, passes = np.divmod(np.flatnonzero(passed).astype(np.int32), r2.shape[1])
        return {
            "as_large": (r2 >= r2[:, :1] * TIE).view(np.uint8).sum(1, dtype=np.int32),
            "observed_passes": passed[:, 0].copy(),
            "pass_counts": np.bincount(vertices, minlength=len(r2)),
            "passes": passes,
        }

    def _cluster(self, surface: Surface, order: np.ndarray, by_tile: Sequence[Columns]) -> Columns:
        """From the tiles, whose vertices follow ``order``, to the surface's own order, with the clusters."""
        columns, adjacency = _joined(by_tile), sparse.csr_array(surface.adjacency)
        passes = columns.pop("pass_counts"), columns.pop("passes"), len(self.labellings)
        largest = largest_clusters(*passes, adjacency[order][:, order], surface.areas[order])
        columns = {name: values[np.argsort(order)] for name, values in columns.items()}
        clusters, areas = find_clusters(columns.pop("observed_passes"), adjacency, surface.areas)
        return columns | {"clusters": clusters, "cluster_areas": areas, "null_areas": largest[None, 1:]}

    def _conclude(self, surfaces: Sequence[Columns]) -> GroupMap:
        earlier = 0
        for each in surfaces:
            each["clusters"][each["clusters"] >= 0] += earlier
            earlier += len(each["cluster_areas"])
        columns, df = _joined(surfaces), self.degrees_of_freedom
        r, weights = columns["correlations"].astype(np.float64), columns["weights"]
        t = r * np.sqrt(df / np.maximum(1 - r**2, 1e-12))
        p_permutation = columns["as_large"] / len(self.labellings)
        p = 2 * stats.t.sf(np.abs(t[:, 0]), df) if t.shape[1] == 1 else p_permutation
        return GroupMap(
            logp=np.abs(np.log10(np.maximum(p, 1e-300))),
            p_permutation=p_permutation,
            t=t,
            effect_size=t / self._label_length,
            weights=weights / np.maximum(np.linalg.norm(weights, axis=1, keepdims=True), 1e-12),
            null_areas=columns["null_areas"].max(0),
            **{name: columns[name] for name in ("tested", "r2", "clusters", "cluster_areas")},
        )


def _joined(parts: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _shuffles(values: np.ndarray, strata: np.ndarray | None, count: int, rng: np.random.Generator) -> np.ndarray:
    """``values`` and then ``count`` permutations of them within each stratum."""
    rows = np.tile(values.astype(np.float32), (count + 1, 1))
    strata = np.zeros(len(values)) if strata is None else np.asarray(strata)
    for stratum in np.unique(strata):
        rows[1:, strata == stratum] = rng.permuted(rows[1:, strata == stratum], axis=1)
    return rows
