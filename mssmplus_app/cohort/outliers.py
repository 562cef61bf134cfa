"""Scans whose quality figures stand out among scans that were made alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from mssmplus_app.surface.quality import CHECKS, MAD_TO_SD

if TYPE_CHECKING:
    import pandas as pd

OUTLIER_SPREADS = 3.5
LEAST_SCANS = 10
EVERY_SCAN = "all scans"
# Feature files that were made elsewhere have no quality figures, and are judged by the last two.
FIGURE_TITLES = {name: check.title for name, check in CHECKS.items()} | {
    "mean_gwc": "Mean gray/white ratio",
    "mean_thickness": "Mean thickness in mm",
}


@dataclass(frozen=True)
class Standings:
    """``peers`` names each scan's group, or is empty. ``spreads`` (n_scans, n_figures) are robust z-scores, or NaN."""

    figures: Sequence[str]
    peers: list[str]
    spreads: np.ndarray

    @property
    def largest(self) -> np.ndarray:
        return np.nan_to_num(np.abs(self.spreads)).max(axis=1, initial=0)

    @property
    def reasons(self) -> list[str]:
        """Why each scan is an outlier; empty where it is none."""
        reasons: list[list[str]] = [[] for _ in self.peers]
        for scan, figure in np.argwhere(np.abs(self.spreads) > OUTLIER_SPREADS):
            spread, title = self.spreads[scan, figure], FIGURE_TITLES[self.figures[figure]]
            reasons[scan].append(f"{title} is {abs(spread):.1f} SD too {'high' if spread > 0 else 'low'}")
        return ["; ".join(each) for each in reasons]


def compare_scans(figures: Mapping[str, Any], groupings: Sequence[Sequence[str]]) -> Standings:
    """Compare each scan with its narrowest group that has enough scans, on both sides of the median.

    ``groupings`` run from wide to narrow, as vendor and then site, and give each scan a group's name or "".
    """
    n_scans = len(groupings[0])
    values = np.array(list(figures.values()), float).reshape(len(figures), n_scans).T
    peers = np.full(n_scans, "", object)
    gaps, sizes = np.full((2, *values.shape), np.nan)
    measured = np.isfinite(values).any(axis=1)
    for names in map(np.array, ([EVERY_SCAN] * n_scans, *groupings)):
        groups, counts = np.unique(names[measured & (names != "")], return_counts=True)
        for group in groups[counts >= LEAST_SCANS]:
            rows = measured & (names == group)
            gaps[rows] = values[rows] - _medians(values[rows])
            peers[rows], sizes[rows] = str(group), _medians(np.abs(gaps[rows]))
    # A small group's own spread is often too small by chance, so that of all scans is a floor.
    spreads = MAD_TO_SD * np.maximum(sizes, _medians(np.abs(gaps)))
    trifles = [_trifle(name, usual) for name, usual in zip(figures, _medians(values), strict=True)]
    return Standings(list(figures), peers.tolist(), gaps / np.maximum(spreads, trifles))


def find_outliers(quality: "pd.DataFrame") -> "pd.DataFrame":
    """The table of scans with two more columns: ``compared_with``, and ``outlier``, which is a reason or missing."""
    known = [name for name in FIGURE_TITLES if name in quality and quality[name].notna().any()]
    all_checked = "MedianContrast" in known and quality["MedianContrast"].notna().all()
    figures = {name: quality[name].astype(float) for name in known if name in CHECKS or not all_checked}
    places = quality.reindex(columns=["vendor", "site"]).astype(object).fillna("").replace("unknown", "")
    groupings = [[f"{kind} {name}" if name != "" else "" for name in places[kind]] for kind in places]
    standings = compare_scans(figures, groupings)
    return quality.assign(
        compared_with=[each or None for each in standings.peers], outlier=[each or None for each in standings.reasons]
    )


def list_outliers(quality: "pd.DataFrame") -> "pd.DataFrame":
    """The outliers of ``find_outliers``, as a table that ``--exclude`` reads."""
    outliers = quality.dropna(subset="outlier").rename(columns={"outlier": "reason"})
    return outliers[["participant_id", "session_id", "reason"]]


def _medians(values: np.ndarray) -> np.ndarray:
    """Of each column that has enough values."""
    if len(values) < LEAST_SCANS:
        return np.full(values.shape[1], np.nan)
    counts = (~np.isnan(values)).sum(axis=0)  # NaN is sorted last; np.nanmedian is slow for many small groups
    middles = np.take_along_axis(np.sort(values, axis=0), np.array([(counts - 1) // 2, counts // 2]), axis=0)
    return np.where(counts >= LEAST_SCANS, middles.mean(axis=0), np.nan)


def _trifle(name: str, usual: float) -> float:
    """The least spread. Where nearly all scans share a value, such as no invalid samples, a trifle is no outlier."""
    return 0.005 if name.endswith("Share") else 1 if name == "SurfaceHoles" else max(0.001 * abs(usual), 1e-9)
