"""The feature families and the named sets of them: the one list of each."""

from collections.abc import Iterable
from dataclasses import dataclass

from mssmplus_app.messages import Exit, InputError

SPACES = {"fsaverage": 163842, "fsaverage6": 40962, "fsaverage5": 10242}  # vertices in a hemisphere
GRAY_FRACTIONS = (0.2, 0.4, 0.6, 0.8)
WHITE_DEPTHS_MM = (0.5, 1.0)
CONTRAST_MAPS = tuple(
    f"gwc_g{round(100 * fraction)}_w{round(1000 * depth)}" for fraction in GRAY_FRACTIONS for depth in WHITE_DEPTHS_MM
)


@dataclass(frozen=True)
class Family:
    """Maps that are measured, stored and selected together.

    ``measure`` names a function of ``workflows/measures.py``, and ``files`` are all that it may read of a
    reconstruction, without ``lh.`` or ``rh.``. By default the first is taken as it is, where a scan has it.
    """

    title: str
    maps: tuple[str, ...]
    file_ending: str
    files: tuple[str, ...]
    measure: str = "stored"
    unit: str = ""
    is_signed: bool = False  # otherwise 0 and less count as missing
    is_required: bool = False  # a reconstruction without its files is not usable


# fmt: off
FAMILIES = {
    "gwc": Family("Gray/white contrast", CONTRAST_MAPS, "desc-gwc_morph", ("orig.mgz", "white", "thickness"),
                  "contrast", is_required=True),
    "thickness": Family("Thickness", ("thickness",), "thickness", ("thickness",), unit="mm", is_required=True),
    "sulc": Family("Sulcal depth", ("sulc",), "sulc", ("sulc",), is_signed=True, is_required=True),
    "curv": Family("Curvature", ("curv",), "curv", ("curv",), unit="1/mm", is_signed=True, is_required=True),
    "jacobian": Family("Jacobian", ("jacobian",), "desc-jacobian_morph", ("jacobian_white", "white.preaparc"),
                       "jacobian"),
    "lgi": Family("Local gyrification", ("lgi",), "desc-lgi_morph", ("pial_lgi", "pial"), "gyrification"),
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
