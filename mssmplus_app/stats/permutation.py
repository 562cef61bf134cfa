"""Maps of an effect, corrected for testing a whole surface by clusters or by TFCE.

``labellings`` draws the null, ``vertexwise`` gives each labelling's statistic, and ``clusters`` and ``enhancement``
turn those into each labelling's largest value. This module leads the tiles of a surface through them.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import sparse, stats

from mssmplus_app.stats.clusters import find_clusters, largest_clusters, passing, tally
from mssmplus_app.stats.enhancement import GROUP, Enhancer
from mssmplus_app.stats.labellings import LANES, RANDOMIZATIONS, Labellings
from mssmplus_app.stats.streaming import Features, spans
from mssmplus_app.stats.tensors import as_tensor, own_threads
from mssmplus_app.stats.vertexwise import Moments, Sketch, Vertexwise
from mssmplus_app.surface.tiles import TILE_SIZE, Tile, plain_tiles
from mssmplus_app.surface.vectors import aligned_zeros

CORRECTIONS = ("cluster", "tfce")
TIE = 1 - 1e-5  # values of r² or TFCE that are closer than this differ by rounding
TFCE_BYTES = 2**30  # for the tiles' sketches and, since TFCE needs whole maps, as many labellings' maps as then fit
Columns = dict[str, np.ndarray]  # what is kept of one feature set, vertex after vertex


@dataclass(frozen=True)
class Surface:
    """Smoothed maps on one mesh. `PermutationTest` has an example.

    Parameters
    ----------
    features : shape (n_vertices, n_maps, n_people)
        Finite values. Any object will do that has a ``shape`` and returns an array when sliced by vertex.
    adjacency : sparse, shape (n_vertices, n_vertices)
        Which vertices touch.
    areas : shape (n_vertices,)
    tiles : sequence of Tile, optional
        If given, the features are the coefficients that ``surface.tiles.compress`` made with these tiles.
    usable : bool, shape (n_vertices, n_maps), optional
        What to test. By default, all that varies between people.
    """

    features: Features
    adjacency: sparse.csr_array
    areas: np.ndarray
    tiles: Sequence[Tile] | None = None
    usable: np.ndarray | None = None

    def __post_init__(self) -> None:
        shape = self.features.shape
        if len(shape) != 3 or (self.tiles and self.tiles[-1].rows.stop != shape[0]):
            rows = f"{self.tiles[-1].rows.stop:,} rows of the tiles" if self.tiles else "vertices"
            raise ValueError(f"features must have the shape ({rows}, maps, people), not {shape}")
        n = sum(len(tile.vertices) for tile in self.tiles) if self.tiles else shape[0]
        for name, expected in {"adjacency": (n, n), "areas": (n,), "usable": (n, shape[1])}.items():
            if (given := getattr(self, name)) is not None and np.shape(given) != expected:
                raise ValueError(f"{name} must have the shape {expected} to fit the features, not {np.shape(given)}")


@dataclass(frozen=True)
class GroupMap:
    """One feature set's result, over the vertices of all surfaces in turn.

    ``t``, ``effect_size`` and ``r2`` are the ordinary linear model's, or the weighted one's. The p-values and ``tfce``
    are of the maps as they are tested, with each person scaled to one size. Under TFCE a cluster is a connected piece
    of significant vertices, and its p is their smallest.
    """

    tested: np.ndarray  # False where one of the set's maps does not vary
    r2: np.ndarray
    logp: np.ndarray  # -log10 of the uncorrected p
    p_permutation: np.ndarray
    p_corrected: np.ndarray  # 1 outside clusters, unless the correction is TFCE
    t: np.ndarray  # (n_vertices, n_maps), each map on its own; positive where it rises with the label
    effect_size: np.ndarray  # (n_vertices, n_maps): the slope over the residual SD; for two groups, Cohen's d
    weights: np.ndarray  # (n_vertices, n_maps), of the PLS component
    clusters: np.ndarray  # counted from 0; -1 outside
    cluster_areas: np.ndarray
    cluster_p: np.ndarray
    null_areas: np.ndarray  # each random labelling's largest cluster, or TFCE value, over all surfaces
    tfce: np.ndarray | None = None

    @property
    def p_fdr(self) -> np.ndarray:
        adjusted = np.ones(len(self.tested))
        adjusted[self.tested] = stats.false_discovery_control(self.p_permutation[self.tested])
        return adjusted


class PermutationTest:
    """Tests at every vertex whether maps follow a variable, with covariates held equal.

    Parameters
    ----------
    labels : shape (n_people,)
        1 for cases and 0 for controls, or any number: a score, a stage, the product of an interaction.
    covariates : shape (n_people, k), optional
        They need no intercept.
    strata : shape (n_people,), optional
        People are swapped only within these. They are not needed for sites that are among the covariates.
    weights : shape (n_people,), optional
        Each person's precision, as in weighted least squares.
    permutations : int
    correction : {"cluster", "tfce"}
    cluster_p : float
        The uncorrected p at which a vertex joins a cluster. TFCE does not use it.
    alpha : float
        The corrected p at which a vertex joins a cluster under TFCE.
    randomization : {"auto", "flip", "mix", "permute"}
        ``auto`` flips signs, or mixes flips with permutations if the comparison rests on few people. Both scale each
        person's maps to one size, and allow groups to differ in spread. ``permute`` is the plain test, which does
        neither, and takes one map's uncorrected p from t.
    seed : int

    Attributes
    ----------
    randomization : str
        The one that is used.
    effective_people : float
        How many people would give the same precision if the covariates were unrelated to the labels.

    Examples
    --------
    >>> from scipy import sparse
    >>> line = sparse.csr_array(sparse.eye_array(50, k=1) + sparse.eye_array(50, k=-1))
    >>> labels, values = np.arange(40) % 2, np.random.default_rng(0).normal(size=(50, 1, 40))
    >>> values[10:15] += 2 * labels
    >>> test = PermutationTest(labels, permutations=999)
    >>> result = test.run([Surface(values, line, np.ones(50))], {"one": [0]})["one"]
    >>> np.flatnonzero(result.p_corrected <= 0.05).tolist()
    [10, 11, 12, 13, 14]
    """

    def __init__(
        self,
        labels: ArrayLike,
        covariates: ArrayLike | None = None,
        strata: ArrayLike | None = None,
        *,
        weights: ArrayLike | None = None,
        permutations: int = 10_000,
        correction: str = "cluster",
        cluster_p: float = 0.01,
        alpha: float = 0.05,
        randomization: str = "auto",
        seed: int = 0,
    ) -> None:
        for name, given, known in (
            ("correction", correction, CORRECTIONS),
            ("randomization", randomization, RANDOMIZATIONS),
        ):
            if given not in known:
                raise ValueError(f"{name} must be one of {', '.join(known)}, not {given!r}")
        if permutations < 1 or not 0 < cluster_p < 1 or not 0 < alpha < 1:
            raise ValueError(
                "permutations must be 1 or more, and cluster_p and alpha between 0 and 1, "
                f"but they are {permutations}, {cluster_p} and {alpha}"
            )
        spare = int(np.clip(permutations // 8 // LANES, 2, 16)) * LANES * (correction == "tfce")
        rng = np.random.default_rng(seed)
        self._design = design = Labellings(
            labels, covariates, strata, weights, count=permutations, spare=spare, randomization=randomization, rng=rng
        )
        self.labellings, self.degrees_of_freedom = design.rows, design.degrees_of_freedom
        self.randomization, self.effective_people = design.randomization, design.effective_people
        self.correction, self.cluster_p, self.alpha = correction, cluster_p, alpha

    def run(
        self,
        surfaces: Iterable[Surface],
        sets: Mapping[str, Sequence[int]],
        *,
        map_scales: ArrayLike | None = None,
        block_size: int | None = None,
        advance: Callable[[int], object] = lambda vertices: None,
    ) -> dict[str, GroupMap]:
        """Test each set of maps. The correction spans all surfaces, and not the sets.

        Parameters
        ----------
        surfaces : iterable of Surface
        sets : mapping of str to sequence of int
            The positions of each set's maps. Several maps are fused by PLS, which is refitted for every labelling.
        map_scales : shape (n_maps,), optional
            Factors for the standardised maps, before PLS.
        block_size : int, optional
            Vertices at a time. It changes no result.
        advance : callable
            Told of the progress, in vertices.

        Returns
        -------
        dict of str to GroupMap
        """
        results, graphs = [], []
        for surface in surfaces:
            tiles = surface.tiles or plain_tiles(surface.features.shape[0], block_size or TILE_SIZE)
            with own_threads() as in_threads:
                work = _SurfaceTest(surface, tiles, self._statistics(surface, sets, map_scales), in_threads)
                by_tfce = self.correction == "tfce"
                results.append(work.enhanced(advance) if by_tfce else work.clustered(self.cluster_p, advance))
            graphs.append((sparse.csr_array(surface.adjacency), np.asarray(surface.areas, float)))
            del work  # its tables, before the next surface is made
        if not results:
            raise ValueError("there is no surface to test")
        adjacency = sparse.block_diag([each[0] for each in graphs], "csr")
        areas = np.concatenate([each[1] for each in graphs])
        by_set = zip(sets, zip(*results, strict=True), strict=True)
        return {name: self._conclude(_joined(own), adjacency, areas) for name, own in by_set}

    def _statistics(self, surface: Surface, sets: Mapping[str, Sequence[int]], scales: ArrayLike | None) -> Vertexwise:
        _, n_maps, n_people = surface.features.shape
        scales = np.ones(n_maps) if scales is None else np.asarray(scales, float)
        if n_people != self.labellings.shape[1]:
            raise ValueError(f"the features are of {n_people:,} people, and the labels of {self.labellings.shape[1]:,}")
        if scales.shape != (n_maps,) or not (scales > 0).all():
            raise ValueError(f"map_scales must be {n_maps} numbers above 0, one for each map, not {scales}")
        if not sets or not all(len(maps) and all(-n_maps <= at < n_maps for at in maps) for maps in sets.values()):
            raise ValueError(f"each set must list positions among the {n_maps} maps, but the sets are {dict(sets)}")
        return Vertexwise(self._design, [[int(at) % n_maps for at in maps] for maps in sets.values()], scales)

    def _conclude(self, columns: Columns, adjacency: sparse.csr_array, areas: np.ndarray) -> GroupMap:
        t, null = _t(columns["correlations"].astype(np.float64), self.degrees_of_freedom), columns["null"].max(0)
        if self.correction == "tfce":
            p_corrected = _share_as_large(null, np.abs(columns["tfce"]) * TIE)
            clusters, cluster_areas = find_clusters(
                np.sign(columns["tfce"]) * (p_corrected <= self.alpha), adjacency, areas
            )
            cluster_p = np.ones(len(cluster_areas))
            np.minimum.at(cluster_p, clusters[clusters >= 0], p_corrected[clusters >= 0])
        else:
            clusters, cluster_areas = find_clusters(columns["passed"], adjacency, areas)
            cluster_p = _share_as_large(null, cluster_areas * (1 - 1e-9))
            p_corrected = np.append(cluster_p, 1.0)[clusters]
        weights, p = columns["weights"], columns["tally"][:, 0] / len(self.labellings)
        return GroupMap(
            tested=columns["tested"],
            r2=columns["r2"],
            logp=np.abs(np.log10(np.maximum(self._one_maps_p(columns, t[:, 0]) if t.shape[1] == 1 else p, 1e-300))),
            p_permutation=p,
            p_corrected=p_corrected,
            t=t,
            effect_size=t / self._design.length,
            weights=weights / np.maximum(np.linalg.norm(weights, axis=1, keepdims=True), 1e-12),
            clusters=clusters,
            cluster_areas=cluster_areas,
            cluster_p=cluster_p,
            null_areas=null,
            tfce=columns.get("tfce"),
        )

    def _one_maps_p(self, columns: Columns, t: np.ndarray) -> np.ndarray:
        """Beyond the last random labelling, p goes on as the t distribution would with the labellings' variance."""
        df, n = self.degrees_of_freedom, len(self.labellings)
        if self.randomization == "permute":
            return 2 * stats.t.sf(np.abs(t), df)
        as_large, squares = columns["tally"].T
        p, beyond = as_large / n, as_large == 1
        r = columns["statistic"][beyond].astype(np.float64)
        r /= np.sqrt(np.maximum((squares[beyond] - r**2) / (n - 1) * (df + 1), 1))
        p[beyond] = np.minimum(p[beyond], 2 * stats.t.sf(np.abs(_t(r, df)), df))
        return p


class _SurfaceTest:
    """One surface's share of a test. Its results are in the order of the surface's vertices."""

    def __init__(self, surface: Surface, tiles: Sequence[Tile], statistics: Vertexwise, in_threads: Callable) -> None:
        self.surface, self.tiles, self.statistics, self.in_threads = surface, tiles, statistics, in_threads
        self.design, self.order = statistics.labellings, np.concatenate([tile.vertices for tile in tiles])
        self.moments: dict[int, tuple[Moments, Moments]] = {}  # as they are and as tested, by a tile's first row
        self.equalize: Callable[[torch.Tensor], torch.Tensor] | None = None
        if self.design.randomization != "permute":
            self.equalize = self.design.equalizer(*np.sum(list(in_threads(self._sums, tiles)), axis=0, dtype=float))

    def clustered(self, p: float, advance: Callable[[int], object]) -> list[Columns]:
        by_tile = []
        for tile, by_set in zip(self.tiles, self.in_threads(partial(self._threshold, p), self.tiles), strict=True):
            by_tile.append(by_set)
            advance(len(tile.vertices))
        adjacency = sparse.csr_array(self.surface.adjacency)[self.order][:, self.order]
        areas = np.asarray(self.surface.areas, float)[self.order]

        def cluster(parts: Sequence[Columns]) -> Columns:
            columns = _joined(parts)
            passes = columns.pop("pass_counts"), columns.pop("passes"), len(self.design.rows)
            return self._reordered(columns) | {"null": largest_clusters(*passes, adjacency, areas)[None, 1:]}

        return list(self.in_threads(cluster, zip(*by_tile, strict=True)))

    def enhanced(self, advance: Callable[[int], object]) -> list[Columns]:
        enhancer = Enhancer(sparse.csr_array(self.surface.adjacency), np.asarray(self.surface.areas, float))
        by_set = [
            self._reordered(_joined(own)) for own in zip(*self.in_threads(self._calibrate, self.tiles), strict=True)
        ]
        n_vertices, n, largest, told = len(self.order), len(self.design.rows), [], 0
        room = TFCE_BYTES - sum(each.sketch.rows.nbytes for _, each in self.moments.values() if each.sketch)
        step = min(max(room // (4 * len(by_set) * n_vertices * LANES), 1) * LANES, len(self.design.padded))
        heights = aligned_zeros((len(by_set), step // GROUP, n_vertices, GROUP))
        for run in spans(len(self.design.padded), step):
            list(self.in_threads(partial(self._fill_heights, by_set, run, enhancer, heights), self.tiles))
            groups = heights[:, : -(-(min(run.stop, n) - run.start) // GROUP)]
            tops = list(self.in_threads(enhancer.largest, [group for own in groups for group in own]))
            largest.append(np.reshape(tops, (len(by_set), -1)))
            advance((done := n_vertices * min(run.stop, n) // n) - told)
            told = done
        for columns, maps, null in zip(by_set, self.statistics.sets, np.hstack(largest)[:, None, 1:n], strict=True):
            observed = self._heights(columns["statistic"][:, None].copy(), columns, slice(None), len(maps))[:, 0]
            columns.update(null=null, tfce=enhancer.enhance(observed[enhancer.order])[enhancer.places])
        return by_set

    def _residuals(self, tile: Tile) -> tuple[torch.Tensor, torch.Tensor, np.ndarray]:
        """A tile's residuals and levels, and which of its maps are usable at each vertex."""
        residuals, levels = self.design.residualize(as_tensor(self.surface.features[tile.rows]))
        if not levels.isfinite().all():
            raise ValueError("features must be finite; set what is missing to 0, and mark it as not usable")
        usable = self.surface.usable
        return residuals, levels, np.asarray(True if usable is None else usable[tile.vertices], bool)

    def _sums(self, tile: Tile) -> np.ndarray:
        """(3, n_maps, n_people): the count, the sum and the sum of squares of the residuals at usable vertices."""
        residuals, _, usable = self._residuals(tile)
        counted = as_tensor(np.broadcast_to(usable, (len(tile.vertices), residuals.shape[1])))
        # A basis is orthonormal, so its rows have the sum of squares of the vertices.
        rows = counted if tile.basis is None else as_tensor(tile.basis).T @ counted
        sums = (weighted := residuals * rows[..., None]).sum(0)
        squares = (weighted if tile.basis is None else residuals).square_().sum(0)
        return torch.stack([counted.sum(0)[:, None].expand_as(sums), sums, squares]).numpy()

    def _read(self, tile: Tile) -> tuple[torch.Tensor, Moments]:
        """A tile's residuals and moments, as they are tested. TFCE asks often, so a sketched tile is read only once."""
        tested = self.moments[tile.rows.start][1] if tile.rows.start in self.moments else None
        if tested and tested.sketch:
            return as_tensor(tested.sketch.rows), tested
        residuals, levels, usable = self._residuals(tile)
        scaled = self.equalize(residuals) if self.equalize else residuals
        if not tested:
            tested = ordinary = self.statistics.moments(residuals, levels, tile, usable)
            if self.equalize:
                tested = self.statistics.moments(scaled, 0 * levels, tile, ordinary.scales > 0)
            if tile.basis is not None:
                tested = replace(tested, sketch=Sketch.of(scaled, tile.basis, tested.scales))
            self.moments[tile.rows.start] = ordinary, tested
        return as_tensor(tested.sketch.rows) if tested.sketch else scaled, tested

    def _describe(self, tile: Tile) -> Iterator[Columns]:
        """Each set's observed ``statistic``, and what the ordinary model says."""
        (ordinary, moments), test = self.moments[tile.rows.start], self.statistics
        every = test.sets, test.tested(ordinary), test.observed(ordinary), test.observed(moments)
        for maps, tested, fit, statistic in zip(*every, strict=True):
            r, r2 = ordinary.correlations[:, maps] * tested[:, None], fit**2 if len(maps) == 1 else fit
            model = {"tested": tested, "r2": r2, "correlations": r, "weights": r * test.map_scales[maps]}
            yield model | {"statistic": statistic, "reached": np.abs(statistic) * (TIE**0.5 if len(maps) == 1 else TIE)}

    def _threshold(self, p: float, tile: Tile) -> list[Columns]:
        residuals, moments = self._read(tile)
        table = self.statistics.table(residuals, moments, self.design.padded)
        by_set, n, df = list(self._describe(tile)), len(self.design.rows), self.design.degrees_of_freedom
        t, share = stats.t.isf(p / 2, df), int(p * n + 1e-9)
        # One map passes by t. Where cases vary more, t is too lenient, and far more labellings than p would pass.
        one_map = t / np.sqrt(t**2 + df), n if self.design.randomization == "permute" else 2 * share + 10
        for columns, maps, own in zip(by_set, self.statistics.sets, table, strict=True):
            own[:, 0] = columns["statistic"]
            columns.update(passing(own, n, columns["reached"], *(one_map if len(maps) == 1 else (0.0, share))))
        del self.moments[tile.rows.start]
        return by_set

    def _calibrate(self, tile: Tile) -> list[Columns]:
        """The null of a fused r differs between vertices. Spare labellings give its mean and SD, for TFCE."""
        residuals, moments = self._read(tile)
        by_set = list(self._describe(tile))
        fused = any(len(maps) > 1 for maps in self.statistics.sets)
        table = self.statistics.table(residuals, moments, self.design.spare[: None if fused else LANES])
        for columns, r in zip(by_set, np.sqrt(np.abs(table)), strict=True):
            columns.update(centre=r.mean(1), gain=1 / np.maximum(r.std(1), 1e-12), tally=np.zeros((len(r), 2)))
        return by_set

    def _fill_heights(
        self, by_set: list[Columns], run: slice, enhancer: Enhancer, heights: np.ndarray, tile: Tile
    ) -> None:
        table, at = self.statistics.table(*self._read(tile), self.design.padded[run]), tile.vertices
        for columns, maps, own, groups in zip(by_set, self.statistics.sets, table, heights, strict=True):
            if run.start == 0:
                own[:, 0] = columns["statistic"][at]
            tallies = columns["tally"][at]
            tally(own, min(run.stop, len(self.design.rows)) - run.start, columns["reached"][at], tallies)
            columns["tally"][at] = tallies
            enhancer.lay_out(self._heights(own, columns, at, len(maps)), at, groups)

    def _heights(self, values: np.ndarray, columns: Columns, at: np.ndarray | slice, n_maps: int) -> np.ndarray:
        """What TFCE enhances: t for one map, and for several the part of their r's z-score that is above 0."""
        if n_maps == 1:
            return _t(values, self.design.degrees_of_freedom)
        np.sqrt(np.abs(values, out=values), out=values)
        values -= columns["centre"][at, None]
        values *= columns["gain"][at, None]
        return np.maximum(values, 0, out=values)

    def _reordered(self, columns: Columns) -> Columns:
        back = np.argsort(self.order)
        return {name: values[back] for name, values in columns.items()}


def _t(r: np.ndarray, degrees_of_freedom: int) -> np.ndarray:
    return r * np.sqrt(degrees_of_freedom / np.maximum(1 - r * r, 1e-12))


def _share_as_large(null: np.ndarray, values: np.ndarray) -> np.ndarray:
    return (1 + len(null) - np.searchsorted(np.sort(null), values)) / (1 + len(null))


def _joined(parts: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
