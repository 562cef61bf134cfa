"""The cortical maps of simulated people: noise fitted to real cohorts, and a disease of known place and strength.

``regions.tsv`` gives each region's mean, SD and change with age. They and the traits of contrast and thickness come
from ABIDE, IXI and OpenNeuro's ds004604. Its ``adni_d`` is ADNI's published effect on thickness. ``docs/demo.md`` gives
the credits, and ``benchmarks/realism.py`` compares simulated cohorts with the real ones.
"""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from mssmplus_app.demo.people import DISEASES, VENDORS, Scenario, draw_people, draw_scans
from mssmplus_app.demo.template import region_table
from mssmplus_app.features import FAMILIES, GRAY_FRACTIONS, WHITE_DEPTHS_MM, FeatureSet
from mssmplus_app.io.template import Hemisphere, Template

__all__ = ["DISEASES", "VENDORS", "Scenario", "Simulation", "draw_people"]

COARSE_NODES, PATCH_NODES = 162, 2562  # vertices of the icospheres on which smooth noise is drawn
NEIGHBOUR_MM = 45  # regions vary together over about this distance
# Where disease strikes, in the right hemisphere's coordinates: medial temporal, lateral temporal, parietal, frontal.
FOCI_MM = np.array([[27, -18, -28], [58, -32, -12], [42, -62, 38], [28, 36, 34]])
FOCUS_RADIUS_MM = 22
# The mixed disease at each focus, as multiples of each family's usual change. Contrast even changes its direction.
MIXES = {"thickness": (1.4, 0, 1, 0), "gwc": (0, 1.4, -1, 0), "sulc": (0, 0, 0, 3), "curv": (0, 0, 0, 3)}
VISIT_NOISE, SLOPE_NOISE = 0.35, 0.05  # between a person's visits, and in a year, in SDs between people
# SDs of the logarithm of the amount of noise. People who move have more of it, and so do some scanners.
PERSON_NOISE_SPREAD, SCANNER_NOISE_SPREAD = 0.17, 0.15
Draw = Callable[[int], np.ndarray]


@dataclass(frozen=True)
class Trait:
    """How one family varies, in its own unit. ``regions.tsv`` replaces the first three where it has the family."""

    mean: float
    sd: float  # of a region's mean, between the people of one site, age and sex
    per_decade: float
    grain: float  # the SD within a region
    disease: float = 0.0
    correlation: float = 0.2  # between any two regions
    mirror_correlation: float = 0.4  # between a region and the same one on the other side
    shared: float = 0.0  # its loading on what the families have in common: thin cortex tends to have poor contrast
    tails: float = 0.0  # how much the whole cortex's SD differs between people, as the SD of its logarithm
    site_level: float = 0.0  # the SD between sites of the whole cortex's mean
    site_pattern: float = 0.0  # the SD between sites of a region's mean, beyond that
    low_field: float = 0.0  # the change at 1.5 T
    per_depth: float = 0.0  # of a contrast, from the white to the pial surface


_contrast = partial(Trait, correlation=0.71, mirror_correlation=0.85, tails=0.35, site_level=0.058, site_pattern=0.01)
KNOWN_TRAITS = {
    "gwc": _contrast(0.73, 0.023, 0.0074, 0.023, disease=0.02, shared=0.65, low_field=0.03, per_depth=-0.2),
    "thickness": Trait(
        2.5, 0.19, -0.055, 0.28, -0.2, 0.26, 0.62, shared=-0.65, site_level=0.085, site_pattern=0.1, low_field=-0.08
    ),
    # No real cohort of the other families was at hand, so their figures are assumptions.
    "sulc": Trait(0.0, 0.08, 0.008, 0.13, disease=0.045, shared=0.12),
    "curv": Trait(0.0, 0.02, 0.002, 0.035, disease=0.008, shared=0.08, site_level=0.003, site_pattern=0.002),
    "jacobian": Trait(1.0, 0.07, 0.0, 0.1, disease=0.024, shared=0.08),
    "lgi": Trait(3.0, 0.17, -0.025, 0.19, correlation=0.3, mirror_correlation=0.5),
    "gwct2": _contrast(1.4, 0.04, -0.012, 0.04, disease=-0.03, shared=-0.65, low_field=-0.04, per_depth=0.25),
    "gwcflair": _contrast(1.3, 0.035, -0.012, 0.035, disease=-0.025, shared=-0.65, low_field=-0.03, per_depth=0.1),
}
UNAFFECTED = Trait(1.0, 0.05, 0.0, 0.08)
TRAITS = {family: KNOWN_TRAITS.get(family, UNAFFECTED) for family in FAMILIES}


class Simulation:
    """A simulated cohort, whose maps are made when they are asked for.

    Parameters
    ----------
    template : Template
    scenario : Scenario
    people : DataFrame, optional
        Takes the place of the people that the scenario would draw. It needs ``diagnosis``, ``age``, ``sex`` and
        ``vendor``.

    Attributes
    ----------
    people : DataFrame
        One row a person, at their first visit.
    scans, truth : DataFrame
        One row a scan: what a study would record, and what lies behind it. With one visit, ``scans`` is ``people``.
    planted : shape (n_cortex,)
        Where the disease is, from 0 to 1.
    """

    def __init__(self, template: Template, scenario: Scenario, people: pd.DataFrame | None = None) -> None:
        self.template, self.scenario = template, scenario
        self.scans, self.truth = draw_scans(draw_people(scenario) if people is None else people, scenario)
        self.people = self.scans[self.truth["visit"] == 0].reset_index(drop=True)
        self._cortex = _painter(template)
        self.planted, self._changes = _plant_disease(self._cortex, scenario)
        self._scanners: dict[tuple[str, str], tuple[np.ndarray, float]] = {}

    def maps(self, scan: int, families: Iterable[str] = FAMILIES) -> dict[str, np.ndarray]:
        """Each family's maps for that row of ``scans``, as float32 (n_cortex, n_maps)."""
        row, truth, scenario = self.scans.iloc[scan], self.truth.iloc[scan], self.scenario
        rng = np.random.default_rng([scenario.seed, 2, int(truth.person)])
        noise = _log_normal(rng, PERSON_NOISE_SPREAD) * (scenario.vendor_noise if row.vendor == VENDORS[1] else 1)
        noise *= 1 + (scenario.case_spread - 1) * (self.people.diagnosis.iloc[int(truth.person)] == "AD")
        disease: np.ndarray | float = float(truth.disease)
        if scenario.disease == "one-sided":  # it hides among people whose whole cortex differs as much
            disease = disease * (self._cortex.is_left == (rng.random() < 0.5)).astype(np.float32) + float(rng.normal())
        shared = self._source(truth, "shared")(self._cortex.n_draws)
        return {family: self._family(family, row, truth, shared, noise, disease) for family in families}

    def features(self, feature_set: FeatureSet) -> np.ndarray:
        """Every scan's maps of a set, in memory: (n_cortex, n_maps, n_scans)."""
        values = np.empty((self.template.n_cortex, len(feature_set.maps), len(self.scans)), np.float32)
        for first in range(0, len(self.scans), 16):
            batch = (self.maps(scan, feature_set.families) for scan in range(first, min(first + 16, len(self.scans))))
            values[..., first : first + 16] = np.stack([np.hstack(list(maps.values())) for maps in batch], axis=-1)
        return values

    def _family(
        self, family: str, row: pd.Series, truth: pd.Series, shared: np.ndarray, noise: float, disease: ArrayLike
    ) -> np.ndarray:
        trait, cortex, draw = TRAITS[family], self._cortex, self._source(truth, family)
        offsets, scanner_noise = self._scanner(f"{row.get('site', '')} {row.vendor}", family)
        draws = trait.shared * shared + (1 - trait.shared**2) ** 0.5 * draw(cortex.n_draws)
        draws[0] *= _log_normal(_generator(self.scenario.seed, int(truth.person), family, "tails"), trait.tails)
        draws *= (noise := noise * scanner_noise)
        mean, sd, per_decade = cortex.norms[family]
        regional = mean + per_decade * (row.age - 70) / 10 + sd * cortex.regional_noise(draws, trait)
        regional += offsets + trait.low_field * (row.get("field_strength") == 1.5)
        detail = trait.grain * cortex.grain(draws[-cortex.n_grain :]) + cortex.folding.get(family, 0)
        values = cortex.paint(regional, detail) + disease * self._changes[family]
        if trait.per_depth:
            return self._contrast_by_depth(values, trait, 0.008 * noise, draw)
        values += cortex.sulc if family == "sulc" else 0.15 * cortex.sulc if family == "curv" else 0
        return (values.clip(0.5, 5) if family == "thickness" else values)[:, None]

    def _contrast_by_depth(self, contrast: np.ndarray, trait: Trait, noise: float, draw: Draw) -> np.ndarray:
        """Eight ratios of four gray and two white samples, each sample with noise of its own."""

        def sample(level: np.ndarray | float) -> np.ndarray:
            return level + noise * self._cortex.grain(draw(self._cortex.n_grain))

        # The real tables have gray matter at 30% of the thickness, and white matter at 1 mm.
        gray = [sample(contrast + trait.per_depth * (fraction - 0.3)) for fraction in GRAY_FRACTIONS]
        white = [sample(1 + 0.2 * trait.per_depth * (1 - depth)) for depth in WHITE_DEPTHS_MM]
        return np.stack([above / below for above in gray for below in white]).T

    def _source(self, truth: pd.Series, name: str) -> Draw:
        """Standard normal numbers. Most of each stays with the person from one visit to the next."""
        weights = {"person": 1.0}
        if self.scenario.visits > 1:
            lasting, drift = (1 - VISIT_NOISE**2) ** 0.5, SLOPE_NOISE * float(truth.years)
            weights = {"person": lasting, "slope": drift, f"visit {truth.visit}": VISIT_NOISE}
        parts = [
            (weight, _generator(self.scenario.seed, int(truth.person), name, part)) for part, weight in weights.items()
        ]
        return lambda count: np.add.reduce([weight * rng.standard_normal(count, np.float32) for weight, rng in parts])

    def _scanner(self, name: str, family: str) -> tuple[np.ndarray, float]:
        """What a scanner adds to each region, and the factor by which it multiplies the noise."""
        if (name, family) not in self._scanners:
            rng, trait, size = (
                _generator(self.scenario.world, 1, name, family),
                TRAITS[family],
                self.scenario.site_effect,
            )
            pattern = self._cortex.regional_noise(rng.standard_normal(self._cortex.n_regional), TRAITS["thickness"])
            offsets = trait.site_level * np.clip(rng.normal(), -2, 2) + trait.site_pattern * _standardized(pattern)
            self._scanners[name, family] = size * offsets, _log_normal(rng, size * SCANNER_NOISE_SPREAD)
        return self._scanners[name, family]


class Painter:
    """Turns values for the Desikan regions of both hemispheres into smooth cortex vectors, and draws noise on them."""

    def __init__(self, template: Template) -> None:
        table = region_table()
        self.template, self.table = template, pd.concat([table, table])
        self.is_left = np.arange(template.n_cortex) < template.spans["L"].stop
        self.sulc = template.to_cortex(side.sulc for side in template)
        self.folding = {"thickness": -0.25 * self.sulc}  # sulci are thinner than gyri
        self.mirrored_mm = template.to_cortex(side.white.coordinates for side in template)
        self.mirrored_mm[:, 0] = np.abs(self.mirrored_mm[:, 0])
        self.norms = {family: self._norms(family) for family in TRAITS}
        self._patches = self.blur(PATCH_NODES)
        regions = [_regions(side) + len(table) * number for number, side in enumerate(template)]
        members = _one_hot(template.to_cortex(regions), len(self.table)).T.tocsr()
        self._means = _rows_to_one(members)
        nodes = np.concatenate([side[:PATCH_NODES] for side in regions])
        self._blend = _rows_to_one(self._patches**2 @ _one_hot(nodes, len(self.table)))
        self._unblend = np.linalg.inv((self._means @ self._blend).toarray())
        centres = (self._means @ self.mirrored_mm)[: len(table)]
        closeness = np.exp(-cdist(centres, centres) / NEIGHBOUR_MM)
        self._neighbours = np.tile(np.linalg.cholesky(closeness), (2, 1))
        self._mean_closeness = (4 * closeness.sum() - len(self.table)) / (len(self.table) * (len(self.table) - 1))
        self.n_regional, self.n_grain = 1 + 3 * len(table), 2 * PATCH_NODES + template.n_cortex
        self.n_draws = self.n_regional + self.n_grain

    def paint(self, regional: np.ndarray, detail: np.ndarray | None = None) -> np.ndarray:
        """A map whose mean in each region is exactly ``regional``, whatever ``detail`` it has within the regions."""
        detail = np.zeros(self.template.n_cortex, np.float32) if detail is None else detail
        return detail + self._blend @ (self._unblend @ (regional - self._means @ detail)).astype(np.float32)

    def regional_noise(self, draws: np.ndarray, trait: Trait) -> np.ndarray:
        """Of unit variance: a level for the whole cortex, a part that both sides share, and a part for each region."""
        level, mirrored, own = np.split(draws[: self.n_regional], [1, 1 + len(self.table) // 2])
        mirrored_share = (trait.mirror_correlation - trait.correlation) / (1 - self._mean_closeness)
        return (
            (trait.mirror_correlation - mirrored_share) ** 0.5 * level
            + mirrored_share**0.5 * (self._neighbours @ mirrored)
            + (1 - trait.mirror_correlation) ** 0.5 * own
        )

    def grain(self, draws: np.ndarray) -> np.ndarray:
        """Of unit variance: patches about a centimetre wide, and noise at each vertex."""
        return 0.8 * (self._patches @ draws[: 2 * PATCH_NODES]) + 0.6 * draws[2 * PATCH_NODES :]

    def blur(self, n_nodes: int) -> sparse.csr_array:
        """Gaussian weights that carry noise from each sphere's first ``n_nodes`` vertices to the cortex."""
        blocks = []
        for side in self.template:
            distances, nodes = KDTree(side.sphere.coordinates[:n_nodes]).query(side.sphere.coordinates[side.cortex], 7)
            weights = np.exp(-((distances / distances[:, 1].mean()) ** 2) / 2).astype(np.float32)
            weights /= np.linalg.norm(weights, axis=1, keepdims=True)
            starts = np.arange(0, nodes.size + 1, 7)
            blocks.append(sparse.csr_array((weights.ravel(), nodes.ravel(), starts), (len(nodes), n_nodes)))
        return sparse.block_diag(blocks, "csr")

    def _norms(self, family: str) -> list[np.ndarray]:
        names = ("mean", "sd", "per_decade")
        return [np.asarray(self.table.get(f"{family}_{name}", getattr(TRAITS[family], name))) for name in names]


_painter = cache(Painter)


def _plant_disease(cortex: Painter, scenario: Scenario) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Where the disease is, from 0 to 1, and what it adds to each family at the strength 1."""
    foci = (3 * (1 - cdist(cortex.mirrored_mm, FOCI_MM) / FOCUS_RADIUS_MM)).clip(0, 1).astype(np.float32)
    if scenario.disease == "mixed":
        mixes = {family: np.array(MIXES.get(family, (0, 1, 0, 0)), np.float32) for family in TRAITS}
        return foci.max(axis=1), {family: trait.disease * (foci @ mixes[family]) for family, trait in TRAITS.items()}
    if scenario.disease == "adni":
        published = cortex.table["adni_d"].fillna(cortex.table["adni_d"].mean()).to_numpy()
        # Each family changes by so many of its SDs, and contrast by a fifth more than thickness.
        sizes = {family: trait.disease / trait.sd for family, trait in TRAITS.items()} | {"thickness": -1, "gwc": 1.2}
        changes = {family: cortex.paint(-published * size * cortex.norms[family][1]) for family, size in sizes.items()}
        return cortex.paint(published / published.min()).clip(0, 1), changes
    planted = np.ones(len(foci), np.float32) if scenario.disease == "one-sided" else foci[:, :3].max(axis=1)
    if scenario.disease == "diffuse":
        field = cortex.blur(COARSE_NODES) @ np.random.default_rng([scenario.world, 1]).standard_normal(2 * COARSE_NODES)
        planted = np.float32(0.6) * (field > 0.43)
    return planted, {family: trait.disease * planted for family, trait in TRAITS.items()}


def _regions(side: Hemisphere) -> np.ndarray:
    """Each vertex's row in the table of regions. A vertex outside them takes that of the nearest vertex inside."""
    rows = np.append(region_table().index.get_indexer(side.region_names), -1)[side.regions]
    if len(np.unique(rows[side.cortex & (rows >= 0)])) < len(region_table()):
        raise ValueError(f"{side.files['parcellation']} lacks some of the Desikan regions, which the simulator needs.")
    known, sphere = np.flatnonzero(rows >= 0), side.sphere.coordinates
    rows[rows < 0] = rows[known[KDTree(sphere[known]).query(sphere[rows < 0])[1]]]
    return rows


def _one_hot(columns: np.ndarray, n_columns: int) -> sparse.csr_array:
    return sparse.eye_array(n_columns, dtype=np.float32, format="csr")[columns]


def _rows_to_one(weights: sparse.csr_array) -> sparse.csr_array:
    return sparse.csr_array(sparse.diags_array(1 / weights.sum(axis=1)) @ weights)


def _standardized(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / values.std()


def _log_normal(rng: np.random.Generator, spread: float) -> float:
    """A factor whose mean square is 1, so that it leaves the variance of what it multiplies as it is."""
    return float(np.exp(spread * rng.normal() - spread**2))


def _generator(seed: int, number: int, *names: str) -> np.random.Generator:
    """A stream of its own for each purpose, so that a map does not depend on which others are asked for."""
    return np.random.default_rng([seed, number, *(zlib.crc32(name.encode()) for name in names)])
