"""The feature families and the named sets of them: the one list of each."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mssmplus_app.messages import Exit, InputError

SPACES = {"fsaverage": 163842, "fsaverage6": 40962, "fsaverage5": 10242}  # vertices in a hemisphere
SIDES = {"L": "left", "R": "right"}
GRAY_FRACTIONS = (0.2, 0.4, 0.6, 0.8)
WHITE_DEPTHS_MM = (0.5, 1.0)
DEPTHS = tuple(
    f"g{round(100 * fraction)}_w{round(1000 * depth)}" for fraction in GRAY_FRACTIONS for depth in WHITE_DEPTHS_MM
)
CONTRAST_MAPS = tuple(f"gwc_{depths}" for depths in DEPTHS)


@dataclass(frozen=True)
class Family:
    """Maps that are measured, stored and selected together.

    ``measure`` names a function of ``measure/families.py``, and ``files`` are all that it may read of a
    reconstruction, without ``lh.`` or ``rh.``. By default the first is taken as it is, where a scan has it.
    """

    title: str
    maps: tuple[str, ...]
    file_ending: str
    files: tuple[str, ...]
    measure: str = "stored"
    unit: str = ""
    is_signed: bool = False  # otherwise 0 and less count as missing
    highest: float = math.inf  # a larger value is no measurement, and counts as missing
    is_required: bool = False  # a reconstruction without its files is not usable
    description: str = ""  # what the map is, for a reader of the pages
    higher: str = "higher values"  # what a higher value means, as in "AD shows ... than CN"
    lower: str = "lower values"
    direction: int = 0  # in Alzheimer's disease the values are higher (1) or lower (-1); 0 if that is not established

    @property
    def noun(self) -> str:
        """The title as it stands within a sentence."""
        first = self.title.split()[0]
        return self.title.lower() if first[1:].islower() and not first[1].isdigit() else self.title

    @property
    def middle_map(self) -> str:
        """The map that stands for the family on a page: for contrast, one from the middle of the cortex."""
        return self.maps[len(self.maps) // 2]

    def match_arrays(self, names: Sequence[str]) -> list[str] | None:
        """Which of a file's arrays holds each of the maps, or None if that cannot be told."""
        for wanted in (self.maps, CONTRAST_MAPS):
            if len(wanted) == len(self.maps) and set(wanted) <= set(names):
                return list(wanted)
        # Only the arrays of T1w contrast need names: the other families' files have a stated order.
        in_order = len(names) == len(self.maps) and not any(name.endswith(DEPTHS) for name in names)
        return list(names) if in_order and self.maps != CONTRAST_MAPS else None


def _inverted_contrast(name: str, image: str, file: str) -> Family:
    return Family(
        f"{image} contrast",
        tuple(f"{name}_{depths}" for depths in DEPTHS),
        f"desc-{name}_morph",
        (file, "white", "thickness"),
        "contrast",
        description=f"The brightness of gray matter in the {image} image, divided by that of the white matter beneath "
        "it. Gray matter is the brighter one here, so a lower ratio means less contrast.",
        higher="more contrast",
        lower="less contrast",
        direction=-1,
    )


# fmt: off
FAMILIES = {
    "gwc": Family(
        "Gray/white contrast", CONTRAST_MAPS, "desc-gwc_morph", ("orig.mgz", "white", "thickness"), "contrast",
        is_required=True, higher="less contrast", lower="more contrast", direction=1,
        description="The brightness of gray matter in the T1w image, divided by that of the white matter beneath it. "
        "Gray matter is the darker one, so a higher ratio means less contrast."),
    "thickness": Family(
        "Thickness", ("thickness",), "thickness", ("thickness",), unit="mm", highest=10,
        is_required=True, higher="thicker cortex", lower="thinner cortex", direction=-1,
        description="The distance between the inner (white) and the outer (pial) surface of the cortex."),
    "sulc": Family(
        "Sulcal depth", ("sulc",), "sulc", ("sulc",), is_signed=True,
        is_required=True, higher="deeper sulci", lower="shallower sulci",
        description="How deep a point lies in a fold. It is positive in the sulci and negative on the gyri."),
    "curv": Family(
        "Curvature", ("curv",), "curv", ("curv",), unit="1/mm", is_signed=True,
        is_required=True, higher="a more concave surface", lower="a more convex surface",
        description="How sharply the white surface bends. It is positive in the sulci and negative on the gyri."),
    "jacobian": Family(
        "Jacobian", ("jacobian",), "desc-jacobian_morph", ("jacobian_white", "white.preaparc"), "jacobian",
        higher="less surface area", lower="more surface area",
        description="How much the surface was stretched to fit the template. A higher value means that this part of "
        "the person's cortex has a smaller share of its area."),
    "lgi": Family(
        "Local gyrification", ("lgi",), "desc-lgi_morph", ("pial_lgi", "pial"), "gyrification", highest=20,
        higher="more folding", lower="less folding", direction=-1,
        description="The area of cortex that lies folded under a patch of the brain's outline, divided by the area of "
        "that patch."),
    "gwct2": _inverted_contrast("gwct2", "T2w", "T2.prenorm.mgz"),
    "gwcflair": _inverted_contrast("gwcflair", "FLAIR", "FLAIR.prenorm.mgz"),
}
# fmt: on
NAMED_SETS = {"mssmplus": ("gwc", "thickness", "sulc", "curv"), "mssm": ("gwc", "thickness")}


@dataclass(frozen=True)
class FeatureSet:
    """Families that are fused into one score, in the order of ``FAMILIES``."""

    families: tuple[str, ...]

    @classmethod
    def of(cls, families: Iterable[str]) -> "FeatureSet":
        wanted = set(families)
        return cls(tuple(family for family in FAMILIES if family in wanted))

    @classmethod
    def parse(cls, text: str) -> "FeatureSet":
        """Read a set as users type it: ``mssmplus``, ``gwc+sulc`` or ``mssm+lgi``."""
        parts = ["mssmplus"] if text.lower() == "mssm+" else text.lower().split("+")
        families = [family for part in parts for family in NAMED_SETS.get(part, (part,))]
        if not set(families) <= set(FAMILIES):
            raise InputError(
                f"--features {text!r} is not a feature set. Use {' or '.join(NAMED_SETS)}, "
                f"or join families with '+': {', '.join(FAMILIES)}.",
                Exit.USAGE,
            )
        return cls.of(families)

    @property
    def name(self) -> str:
        named = (name for name, families in NAMED_SETS.items() if families == self.families)
        return next(named, "+".join(self.families))

    @property
    def maps(self) -> tuple[str, ...]:
        return tuple(name for family in self.families for name in FAMILIES[family].maps)

    @property
    def balancing_scales(self) -> list[float]:
        """For each standardised map, the factor that gives every family the same total variance."""
        return [len(FAMILIES[family].maps) ** -0.5 for family in self.families for _ in FAMILIES[family].maps]

    def positions_in(self, whole: "FeatureSet") -> list[int]:
        """Where this set's maps stand among those of a larger set."""
        return [whole.maps.index(name) for name in self.maps]


def union(sets: Iterable[FeatureSet]) -> FeatureSet:
    return FeatureSet.of(family for each in sets for family in each.families)
