"""``--change``: which visits give a person's slope, the slopes themselves, and how much each one is worth.

A slope's variance is that of the true slopes plus the scans' noise variance over the person's *spread*, the sum of
their squared centred times. Its weight is the inverse, as in a mixed model with random slopes.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial import KDTree

from mssmplus_app.cohort.cohort import Cohort
from mssmplus_app.cohort.store import PAGE_WIDTHS, Page, StoredFeatures
from mssmplus_app.features import FeatureSet
from mssmplus_app.io.template import Template
from mssmplus_app.messages import InputError, listing
from mssmplus_app.work.jobs import Job, fingerprint

GIVE_TIMES = "Give a date (acq_time or EXAMDATE) or an age for each visit, in the sessions tables or with --phenotype."
SCANNER = ["site", "vendor", "scanner", "field_strength", "software", "longitudinal_base"]
LEAST_YEARS = 1 / 12  # over less time, a yearly change would be the noise of a rescan, many times enlarged
RATIOS = np.logspace(-3, 3, 61)  # of the variance of true slopes to the noise variance, per year squared
USUAL_RATIO = 0.3  # that of hippocampal volume in OASIS-2
SAMPLES, SAMPLE_MM2 = 128, 150  # places in a hemisphere at which the ratio is estimated, each as large as a kernel
VERTICES_AT_ONCE = 2048


def unusable_visits(scans: pd.DataFrame, cohort: Cohort) -> pd.Series:
    """Why each of these scans gives no slope, or None. Of a person's scanners, that with the most spread is kept."""
    scans = scans.assign(
        longitudinal_base=[each.record.get("LongitudinalBase") for each in cohort.files_of(scans["scan"])]
    )
    person, untimed = scans["participant_id"], scans["years"].isna()
    if untimed[repeated := person.duplicated(keep=False)].mean() > 0.5:
        raise InputError(
            f"--change needs each visit's time, which is unknown for {listing(scans['scan'][repeated & untimed], 4)}. "
            + GIVE_TIMES
        )
    reasons, timed = pd.Series("the visit has no time", scans.index, object).where(untimed, None), scans[~untimed]
    setup = timed.groupby(["participant_id", *SCANNER], dropna=False, sort=False).ngroup()
    spread = (timed["years"] - timed["years"].groupby(setup).transform("mean")).pow(2).groupby(setup).transform("sum")
    kept = setup.isin(setup[spread.groupby(timed["participant_id"]).idxmax()])
    span = timed["years"].groupby(setup).transform("max") - timed["years"].groupby(setup).transform("min")
    reasons[timed.index[span < LEAST_YEARS]] = "no second visit a month or more apart on the same scanner"
    reasons[timed.index[~kept]] = "the scanner or software differs from that of this person's other visits"
    return reasons


@dataclass(frozen=True, eq=False)
class Slopes:
    """Each person's least-squares slope at every vertex. ``scans`` are grouped by person, and in the store."""

    cohort: Cohort
    scans: pd.DataFrame

    @cached_property
    def _person(self) -> np.ndarray:
        return pd.factorize(self.scans["participant_id"])[0]

    @cached_property
    def _times(self) -> np.ndarray:
        years = self.scans["years"].astype(float)
        return (years - years.groupby(self._person).transform("mean")).to_numpy()

    @cached_property
    def spreads(self) -> np.ndarray:
        return np.bincount(self._person, self._times**2)

    def features(self, feature_set: FeatureSet) -> StoredFeatures:
        pages = (
            Page(job.folder / "values.f32", family, len(rows), np.arange(len(rows)), rows)
            for job, family, rows in self._pages(feature_set)
        )
        return StoredFeatures(tuple(pages), feature_set, self.cohort.template.n_cortex, len(self.spreads))

    def weights(self, feature_set: FeatureSet) -> np.ndarray:
        """With the ratio of variances that these scans make likeliest. The labels play no part."""
        pages = self._pages(feature_set)
        samples = [
            np.hstack([np.load(job.folder / "samples.npy") for job, own, _ in pages if own == family])
            for family in feature_set.families
        ]
        return slope_weights(self.spreads, likeliest_ratio(np.vstack(samples), self._person, self._times))

    def _pages(self, feature_set: FeatureSet) -> list[tuple[Job, str, np.ndarray]]:
        """Each finished page with its family and its people."""
        cohort, width, pages = self.cohort, PAGE_WIDTHS[self.cohort.template.space], []
        for family in feature_set.families:
            for rows in np.split(np.arange(len(self.spreads)), range(width, len(self.spreads), width)):
                own, single = np.isin(self._person, rows), FeatureSet((family,))
                files = cohort.files_of(self.scans["scan"][own])
                shares = (self._times / self.spreads[self._person])[own, None] * (self._person[own, None] == rows)
                digest = fingerprint([cohort.store.checksum(each, single) for each in files], shares)
                write = partial(_write_slopes, cohort.store.features(files, single), shares, cohort.template)
                pages.append(
                    (Job(f"{family} slopes", cohort.workspace.folder / "slopes" / digest, digest, write), family, rows)
                )
        is_small = len(self.scans) * cohort.template.n_cortex * len(feature_set.maps) < 5e8
        cohort.workspace.run_all([job for job, _, _ in pages], "Fitting slopes", memory_gb=0.4, workers=int(is_small))
        return pages


def slope_weights(spreads: np.ndarray, ratio: float) -> np.ndarray:
    """With mean 1."""
    weights = 1 / (ratio + 1 / spreads)
    return weights / weights.mean()


def likeliest_ratio(values: np.ndarray, person: np.ndarray, times: np.ndarray) -> float:
    """One of ``RATIOS`` for all rows of ``values`` (n_places, n_scans), by restricted maximum likelihood.

    ``person`` numbers each scan's person from 0, and ``times`` are centred within each person.
    """
    member = sparse.csr_array((np.ones(len(person)), (np.arange(len(person)), person)))
    spreads, centred = times**2 @ member, values - (values @ member / member.sum(axis=0))[:, person]
    centred = centred[centred.any(axis=1)]
    slopes = (centred * times) @ member / spreads
    within, freedom = ((centred - slopes[:, person] * times) ** 2).sum(1), len(person) - len(spreads) - 1

    def misfit(ratio: float) -> float:
        weights = 1 / (ratio + 1 / spreads)
        between = (slopes - (slopes @ weights / weights.sum())[:, None]) ** 2 @ weights
        return freedom * np.log(within + between + 1e-300).mean() - np.log(weights).sum() + np.log(weights.sum())

    return float(min(RATIOS, key=misfit)) if len(centred) else USUAL_RATIO


def _write_slopes(scans: StoredFeatures, shares: np.ndarray, template: Template, folder: Path) -> None:
    """A page of slopes, and each scan's means around some places."""
    places, samples = _sample_places(template), 0
    with (folder / "values.f32").open("wb") as file:
        for first in range(0, scans.n_vertices, VERTICES_AT_ONCE):
            values = scans[first : first + VERTICES_AT_ONCE]
            file.write((values.reshape(-1, scans.n_people) @ shares.astype(np.float32)).data)
            samples += places[:, first : first + VERTICES_AT_ONCE] @ values.reshape(len(values), -1)
    np.save(folder / "samples.npy", np.reshape(samples, (-1, scans.n_people)))


def _sample_places(template: Template) -> sparse.csc_array:
    """(n_places, n_cortex): means over small discs, which vary about as smoothed maps do."""
    blocks = []
    for side in template:
        points, size = side.sphere.coordinates[side.cortex], round(SAMPLE_MM2 / side.areas_mm2.mean())
        members = KDTree(points).query(points[:SAMPLES], size)[1]  # an icosphere's first vertices lie far apart
        starts = np.arange(0, members.size + 1, size)
        blocks.append(
            sparse.csr_array(
                (np.full(members.size, 1 / size, np.float32), members.ravel(), starts), (SAMPLES, len(points))
            )
        )
    return sparse.block_diag(blocks, "csc")
