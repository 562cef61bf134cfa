"""Simulated people and their cortical maps, with a disease of known place and strength."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial import KDTree

from mssmplus_app.features import FAMILIES, GRAY_FRACTIONS, WHITE_DEPTHS_MM, FeatureSet
from mssmplus_app.io.template import Hemisphere, Template

VENDORS = ("Siemens", "GE", "Philips")
DISEASES = ("focal", "diffuse", "one-sided")
FIELD_NODES = (162, 2562)  # icosahedral levels at which people differ: regionally and locally
# Where disease strikes, in the right hemisphere's coordinates: medial temporal, lateral temporal, parietal.
FOCI_MM = np.array([[27, -18, -28], [58, -32, -12], [42, -62, 38]])
FOCUS_RADIUS_MM = 22


@dataclass(frozen=True)
class Trait:
    """How one family varies. All but ``mean`` and ``sd`` are in units of ``sd``."""

    mean: float
    sd: float
    per_decade: float
    disease: float
    vendor: float


TRAITS = {
    "gwc": Trait(0.75, 0.025, per_decade=0.3, disease=0.8, vendor=1.0),
    "thickness": Trait(2.5, 0.25, per_decade=-0.3, disease=-0.8, vendor=0.3),
    "sulc": Trait(0.0, 0.15, per_decade=0.05, disease=0.3, vendor=0.0),
    "curv": Trait(0.0, 0.04, per_decade=0.05, disease=0.2, vendor=0.1),
    "jacobian": Trait(1.0, 0.12, per_decade=0.0, disease=0.2, vendor=0.0),
    "lgi": Trait(3.0, 0.25, per_decade=-0.1, disease=0.0, vendor=0.0),
}
UNAFFECTED = Trait(1.0, 0.1, per_decade=0.0, disease=0.0, vendor=0.0)  # any other family


@dataclass(frozen=True)
class Scenario:
    """A cohort. Those with one ``world`` share their scanners and their disease; ``seed`` draws the people.

    ``focal`` disease strikes three places on each side. ``diffuse`` disease is weaker and covers a third of the
    cortex. ``one-sided`` disease strikes either hemisphere whole, among people whose whole cortex varies a lot.
    """

    people: int = 120
    effect: float = 1.0
    disease: str = "focal"
    case_share: float = 0.4
    age_gap: float = 6.0
    vendor_effect: float = 1.0
    vendor_bias: float = 0.1  # how much likelier a case is to be scanned by the second vendor
    vendor_noise: float = 1.2  # of the second vendor, against the others
    seed: int = 0
    world: int = 0


def draw_people(scenario: Scenario) -> pd.DataFrame:
    rng, n = np.random.default_rng([scenario.seed, 0]), scenario.people
    case = rng.permutation(n) < round(scenario.case_share * n)
    draw = rng.random(n)
    vendor = np.select([draw < 0.25 + scenario.vendor_bias * case, draw > 0.75], [1, 2], 0)
    return pd.DataFrame(
        {
            "participant_id": [f"sub-{number:0{max(3, len(str(n)))}}" for number in range(1, n + 1)],
            "diagnosis": np.where(case, "AD", "CN"),
            "age": rng.normal(70 + scenario.age_gap * case, 7.5).clip(45, 99).round(1),
            "sex": np.where(rng.random(n) < np.where(case, 0.47, 0.6), "F", "M"),
            "vendor": np.array(VENDORS)[vendor],
        }
    )


class Simulation:
    """``people`` is the cohort's table and ``planted`` the strength of disease, 0 to 1, as a cortex vector."""

    def __init__(self, template: Template, scenario: Scenario, people: pd.DataFrame | None = None) -> None:
        self.template, self.scenario = template, scenario
        self.people = draw_people(scenario) if people is None else people
        self._blurs = [sparse.block_diag([_blur(side, n) for side in template], "csr") for n in FIELD_NODES]
        self._sulc = template.to_cortex(side.sulc for side in template)
        self._left = np.arange(template.n_cortex) < template.spans["L"].stop
        rng = np.random.default_rng([scenario.world, 1])
        self._ageing = 1 + 0.5 * self._field(rng)
        self._scanner = {
            vendor: offset + 0.4 * self._field(rng) for vendor, offset in zip(VENDORS, (0, 0.8, -0.6), strict=True)
        }
        self.planted = self._disease_pattern(rng)

    def maps(self, person: int) -> dict[str, np.ndarray]:
        """Each family's maps for the person in that row of ``people``, as float32 (n_cortex, n_maps)."""
        row, scenario = self.people.iloc[person], self.scenario
        rng = np.random.default_rng([scenario.seed, 2, person])
        disease = self.planted * np.float32((row.diagnosis == "AD") * scenario.effect * rng.gamma(9, 1 / 9))
        nuisance = 0.0
        if scenario.disease == "one-sided":
            disease, nuisance = disease * (self._left == (rng.random() < 0.5)), float(rng.normal())
        noise = scenario.vendor_noise if row.vendor == VENDORS[1] else 1.0
        shared = self._individual(rng)  # thin cortex tends to have poor contrast
        maps = {}
        for family in FAMILIES:
            trait = TRAITS.get(family, UNAFFECTED)
            deviation = noise * (0.4 * trait.disease * shared + 0.9 * self._individual(rng))
            deviation += (
                trait.disease * (disease + nuisance) + trait.per_decade * float(row.age - 70) / 10 * self._ageing
            )
            deviation += trait.vendor * scenario.vendor_effect * self._scanner[row.vendor]
            maps[family] = (trait.mean + trait.sd * deviation)[:, None]
        maps["thickness"] = (maps["thickness"] - 0.25 * self._sulc[:, None]).clip(0.5, 5)
        maps["sulc"] += self._sulc[:, None]
        maps["curv"] += 0.15 * self._sulc[:, None]
        maps["gwc"] = self._contrast_by_depth(maps["gwc"][:, 0], noise, rng)
        return {family: maps[family].astype(np.float32) for family in FAMILIES}

    def features(self, feature_set: FeatureSet) -> np.ndarray:
        """Everyone's maps of a set, in memory: (n_cortex, n_maps, n_people)."""
        values = np.empty((self.template.n_cortex, len(feature_set.maps), len(self.people)), np.float32)
        for first in range(0, len(self.people), 16):
            batch = [self.maps(person) for person in range(first, min(first + 16, len(self.people)))]
            rows = [np.hstack([maps[family] for family in feature_set.families]) for maps in batch]
            values[..., first : first + 16] = np.stack(rows, axis=-1)
        return values

    def _contrast_by_depth(self, contrast: np.ndarray, noise: float, rng: np.random.Generator) -> np.ndarray:
        """Eight ratios of four gray and two white samples, each sample with noise of its own."""
        gray = [contrast + 0.2 * (0.5 - fraction) + 0.008 * noise * self._grain(rng) for fraction in GRAY_FRACTIONS]
        white = [0.96 + 0.04 * depth + 0.008 * noise * self._grain(rng) for depth in WHITE_DEPTHS_MM]
        return np.stack([above / below for above in gray for below in white], axis=1)

    def _disease_pattern(self, rng: np.random.Generator) -> np.ndarray:
        if self.scenario.disease == "one-sided":
            return np.ones(self.template.n_cortex, np.float32)
        if self.scenario.disease == "diffuse":
            return np.float32(0.6) * (self._field(rng) > 0.43)
        mirrored = self.template.to_cortex(side.white.coordinates for side in self.template)
        mirrored[:, 0] = np.abs(mirrored[:, 0])
        distance = KDTree(FOCI_MM).query(mirrored)[0]
        return (3 * (1 - distance / FOCUS_RADIUS_MM)).clip(0, 1).astype(np.float32)

    def _field(self, rng: np.random.Generator, level: int = 0) -> np.ndarray:
        """Smooth noise of unit variance."""
        return self._blurs[level] @ rng.standard_normal(self._blurs[level].shape[1], np.float32)

    def _grain(self, rng: np.random.Generator) -> np.ndarray:
        return 0.8 * self._field(rng, 1) + 0.6 * rng.standard_normal(self.template.n_cortex, np.float32)

    def _individual(self, rng: np.random.Generator) -> np.ndarray:
        """What sets one brain apart: a global level, regional variation and fine grain."""
        return 0.35 * float(rng.normal()) + 0.55 * self._field(rng) + 0.75 * self._grain(rng)


def _blur(side: Hemisphere, n_nodes: int) -> sparse.csr_array:
    """Unit-variance Gaussian weights from the first ``n_nodes`` vertices, an icosphere, to the cortex."""
    sphere = side.sphere.coordinates
    distances, nodes = KDTree(sphere[:n_nodes]).query(sphere[side.cortex], 7)
    weights = np.exp(-((distances / distances[:, 1].mean()) ** 2) / 2).astype(np.float32)
    weights /= np.linalg.norm(weights, axis=1, keepdims=True)
    return sparse.csr_array((weights.ravel(), nodes.ravel(), np.arange(0, nodes.size + 1, 7)), (len(nodes), n_nodes))
