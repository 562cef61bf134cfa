"""Figures that tell a plainly broken reconstruction from a usable one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mssmplus_app.surface.sampling import GRAY, WHITE, Profiles, median

MAD_TO_SD = 1.4826  # from a median absolute deviation to the standard deviation of normal values


@dataclass(frozen=True)
class Check:
    """A figure passes from ``low`` to ``high``. The limits are wide: disease and age must never fail a scan."""

    title: str
    meaning: str = ""
    low: float = -np.inf
    high: float = np.inf

    def passes(self, value: float) -> bool:
        return self.low <= value <= self.high

    @property
    def limits(self) -> str:
        sides = {"at least": self.low, "at most": self.high}
        return " and ".join(f"{words} {limit:g}" for words, limit in sides.items() if np.isfinite(limit))


CHECKS = {
    "InvalidShare": Check(
        "Share of invalid samples", "The surfaces leave the image, or parts of it are blank", high=0.1
    ),
    "MissingShare": Check(
        "Share of the cortex without a value", "Large parts of the image or of a map are blank", high=0.05
    ),
    "MedianContrast": Check("Median gray/white ratio", "The contrast is inverted or absent, unlike a T1w's", high=0.99),
    "ContrastToNoise": Check("Contrast-to-noise", "The white surface misses the gray/white boundary", low=0.75),
    "SulcAgreement": Check("Correlation of sulc with the template", "Registration to the template failed", low=0.5),
    "MedianThickness": Check("Median thickness in mm", "The thickness is not that of a human cortex", low=1, high=4.5),
    "SurfaceHoles": Check("Surface holes before repair"),
}
# For T2w and FLAIR images. They often have thicker slices than the T1w image, which blur the boundary.
INVERTED_CHECKS = CHECKS | {
    "MedianContrast": Check("Median gray/white ratio", "Gray matter is not the brighter tissue", low=1.01, high=3),
    "ContrastToNoise": Check("Contrast-to-noise", "The image is not aligned with the surfaces", low=0.5),
}


def image_figures(profiles: Profiles, cortex: np.ndarray, *, inverted: bool = False) -> dict[str, float]:
    """How well an image shows the gray/white boundary of one hemisphere. A figure is NaN if there is no data."""
    gray, white = profiles.gray[:, GRAY][cortex], profiles.white[:, WHITE][cortex]
    depths = (*profiles.gray.T, *profiles.white.T)
    n_invalid = sum(np.count_nonzero(np.isnan(samples) & cortex) for samples in depths)
    # Differences at one vertex, so that the bias field, which orig.mgz still has, does not count as noise.
    step = median(white - gray)
    noise = MAD_TO_SD * median(np.abs(white - gray - step))
    return {
        "InvalidShare": n_invalid / (len(depths) * len(gray)),
        "MedianContrast": median(gray / white),
        "ContrastToNoise": (-step if inverted else step) / max(noise, 1e-3 * median(white)),
    }


def surface_figures(thickness_mm: np.ndarray, sulc: np.ndarray, template_sulc: np.ndarray) -> dict[str, float]:
    """From one hemisphere's cortex. Both sulcal depths are on the template."""
    with np.errstate(invalid="ignore", divide="ignore"):
        agreement = float(np.corrcoef(sulc, template_sulc)[0, 1])
    return {"SulcAgreement": agreement, "MedianThickness": median(thickness_mm)}


def map_figures(values: np.ndarray, figures: Mapping[str, float]) -> dict[str, float]:
    """Add to a family's figures what one of its maps shows in the cortex. No real value is exactly 0."""
    missing = np.count_nonzero(~(np.abs(values) > 0)) / len(values) + figures.get("BlankShare", 0)
    spread = float(np.fmax.reduce(values) - np.fmin.reduce(values))
    return {**figures, "MissingShare": min(missing, 1.0), "Range": spread}


def worst(families: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """The figures of several families in one hemisphere, as one set."""
    joined = {name: value for figures in families for name, value in figures.items()}
    return joined | {"MissingShare": max(figures["MissingShare"] for figures in families)}


def judge(
    hemispheres: Sequence[Mapping[str, float]],
    surface_holes: int | None = None,
    *,
    checks: Mapping[str, Check] = CHECKS,
) -> dict[str, Any]:
    """The ``Quality`` of a sidecar. A figure is the mean of the hemispheres, or that of the one that fails."""
    figures: dict[str, float | None] = {}
    reasons = []
    for name in filter(hemispheres[0].__contains__, checks):
        check, values = checks[name], [side[name] for side in hemispheres]
        failing = [value for value in values if not check.passes(value)]
        value = float(np.mean(failing[:1] or values))
        figures[name] = round(value, 5) if np.isfinite(value) else None
        if failing:
            reasons.append(f"{check.meaning} ({check.title.lower()} {value:.3f}; {check.limits} passes)")
    return {"Passed": not reasons, "Reasons": reasons, "Figures": {**figures, "SurfaceHoles": surface_holes}}
