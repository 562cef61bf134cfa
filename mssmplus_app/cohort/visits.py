"""A person's visits in time: their order, the years between them, and which is the baseline.

Dates, ages, a column of elapsed time and labels such as ``m24`` are all *clocks*: each gives a time to some visits,
from an origin of its own. Clocks that share a visit are joined, and the better clock wins where both have a time.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from mssmplus_app.cohort.values import iso_years
from mssmplus_app.io.scans import Label, natural, read_label

A_MONTH = 1 / 12.5  # a visit nearer than this to the baseline is part of it
SAME_VISIT_YEARS = 0.25  # a scan belongs to a clinical visit within three months of it
MAX_COUNT = 50  # a larger number in a label is a year or a serial number, and does not count visits
FIRST_COUNTS = (("", 0), ("", 1))  # the meanings of labels such as 0, 01 and wave1
MEANINGLESS = Label("=")


@dataclass(eq=False, slots=True)
class Visit:
    """``session`` is the folder's label, or else the table's. ``arrange`` sets the times and what follows from them."""

    session: str | None
    is_scanned: bool = False
    years: float = math.nan  # since the first visit
    since_baseline: float = math.nan
    is_baseline: bool = False
    is_first: bool = False


Clock = Mapping[Visit, float]


def arrange(visits: list[Visit], dates: Sequence[Clock], elapsed: Clock, ages: Sequence[Clock]) -> bool:
    """Put one person's visits in order and give them their times. False if nothing tells the order of the scans.

    ``elapsed`` counts from the baseline. Clocks are in years, and the better ones come first.
    """
    dates = [{visit: date for visit in visits if (date := iso_years(visit.session or ""))}, *dates]
    dates += [{visit: date for clock in reversed(dates) for visit, date in clock.items()}]  # if no visit is shared
    labels = {visit: read_label(visit.session) for visit in visits}
    times = _joined([*dates, elapsed, *ages])
    if _contradicts(labels, times):
        labels = dict.fromkeys(visits, MEANINGLESS)
    for visit in visits:  # a scan without a session is the baseline, unless a time places it
        if visit.is_scanned and not visit.session and visit not in elapsed and not (visit in times and len(times) > 1):
            labels[visit] = read_label("baseline")
    named = {visit: label.years for visit, label in labels.items() if label.years is not None}
    if ages or len(times) < len(visits):
        exact = [clock for clock in ages if not _rounds(clock, named)]
        times = _joined([*dates, elapsed, *exact, named, *ages])
    counted = {**named, **elapsed}
    precise = counted.keys() | dates[-1]  # two visits at one age may still lie months apart
    is_ordered = _sort(visits, labels, times, precise)
    visits[0].is_first = is_ordered
    _count_years(visits, labels, times, counted)
    for visit in visits:
        is_near = abs(visit.since_baseline) < A_MONTH and (visit.is_first or visit in precise)
        visit.is_baseline = is_near or labels[visit].is_baseline
    return is_ordered


def _count_years(visits: Sequence[Visit], labels: Mapping[Visit, Label], times: Clock, counted: Clock) -> None:
    """From the baseline, and from the first visit. ``counted`` are the times whose origin is the baseline."""
    anchors, first, baseline = [visit for visit in visits if visit in counted and visit in times], visits[0], math.nan
    if anchors:
        anchor = next((visit for visit in anchors if visit.is_scanned and counted[visit] == 0), anchors[0])
        baseline = times[anchor] - counted[anchor]
    elif first.is_first and not _is_follow_up(first, labels):
        times = times if first in times else {first: 0}
        baseline = times[first]
    # A screening without a scan is part of the baseline, and so does not start the count.
    starts = [time for visit, time in times.items() if visit.is_scanned or not labels[visit].is_baseline]
    # A baseline that nothing lists starts the count only if the visits' times all point to it.
    is_agreed = all(abs(time - counted.get(visit, math.inf) - baseline) < 1 for visit, time in times.items())
    if not math.isnan(baseline) and (is_agreed or not anchors or counted[anchor] == 0):
        starts.append(baseline)
    elif len(starts) < 2:
        starts = [math.nan]
    origin = min(starts)
    for visit in visits:
        time = times.get(visit, math.nan)
        visit.years, visit.since_baseline = round(time - origin, 5), round(time - baseline, 5)


def _joined(clocks: Sequence[Clock]) -> dict[Visit, float]:
    """Times from one origin for as many scans and other visits as possible."""
    clocks = [clock for clock in clocks if clock]
    candidates, everyone = [], len({visit for clock in clocks for visit in clock})
    for start in clocks:
        times = dict(start)
        for clock in (*clocks, *clocks):  # twice, since a late clock can give an early one its shared visit
            if len(times) == everyone:
                return times
            if shared := [times[visit] - time for visit, time in clock.items() if visit in times]:
                offset = statistics.median(shared)
                times = {visit: time + offset for visit, time in clock.items()} | times
        candidates.append(times)
    return max(candidates, key=lambda times: (sum(visit.is_scanned for visit in times), len(times)), default={})


def _rounds(ages: Clock, named: Clock) -> bool:
    """Whether these are ages in whole years, which labels such as ``m06`` agree with and refine."""
    births = [age - named[visit] for visit, age in ages.items() if visit in named]
    return all(age % 1 == 0 for age in ages.values()) and len(births) > 1 and max(births) - min(births) <= 1


def _by_label(visits: Sequence[Visit], labels: Mapping[Visit, Label]) -> list[Visit] | None:
    """The visits in order, if their labels tell it: the baseline, and then the labels of one series."""
    later = [labels[visit] for visit in visits if not labels[visit].is_baseline]
    if len({label.series for label in later}) > 1 or len(set(later)) < len(later):
        return None
    return sorted(visits, key=lambda visit: (not labels[visit].is_baseline, labels[visit].rank, visit.session or ""))


def _contradicts(labels: Mapping[Visit, Label], times: Clock) -> bool:
    """Whether dates or ages show that the labels do not mean what they seem to."""
    ordered = _by_label(list(times), labels) or _by_label([v for v in times if labels[v].years is not None], labels)
    steps = pairwise(ordered or ())
    return any(times[later] < times[earlier] and not labels[later].is_baseline for earlier, later in steps)


def _sort(visits: list[Visit], labels: Mapping[Visit, Label], times: Clock, precise: Collection[Visit]) -> bool:
    """Visits that have neither a scan nor a time go last, and so do not hold up the others."""
    scanned = [visit for visit in visits if visit.is_scanned]
    by_label = _by_label(visits, labels)
    visits[:] = by_label or sorted(visits, key=lambda visit: (labels[visit].rank, natural(visit.session)))
    if by_label and len(times) < len(visits):
        return True
    if all(visit in times for visit in scanned):
        visits.sort(key=lambda visit: times.get(visit, math.inf))
        rough = [times[visit] for visit in scanned if visit not in precise]
        return len(set(rough)) == len(rough) or bool(_by_label(scanned, labels))
    ordered = _by_label(scanned, labels)
    visits[:] = [*(ordered or scanned), *(visit for visit in visits if not visit.is_scanned)]
    return ordered is not None


def _is_follow_up(visit: Visit, labels: Mapping[Visit, Label]) -> bool:
    """Whether an earlier visit must exist, although nothing lists it: ``followup``, or ``wave2`` before ``wave3``."""
    label = labels[visit]
    is_counted = all(other.series == label.series for other in labels.values()) and label.series != "letter"
    has_baseline = any(other.is_baseline for other in labels.values())
    return label.is_follow_up or (is_counted and 1 < label.rank < MAX_COUNT) or has_baseline


def match_visits(
    visits: Sequence[Visit], labels: Iterable[str], date_of: Callable[[Visit | str], float | None], is_diagnosed: bool
) -> dict[Visit, list[str]]:
    """Which of a person's visits one table means by its ``labels``. A label that means none gets a new visit.

    A label that begins with a space stands for a row that has only a time. ``is_diagnosed`` says that another table
    gives the person a diagnosis, without naming a visit.
    """
    matched: dict[Visit, list[str]] = defaultdict(list)
    free = dict.fromkeys(sorted(labels, key=lambda label: -read_label(label).rank))  # bl claims M000 before sc does
    for key in (natural, _meaning):
        by_key = defaultdict(list)
        for visit in (each for each in visits if each.session and each not in matched):
            by_key[key(visit.session)].append(visit)
        for label in [each for each in free if not each.startswith(" ")] if by_key else ():
            for visit in by_key[key(label)] if key is natural else by_key.pop(key(label), ()):
                matched[visit].append(label)
                free.pop(label, None)
    for visit in visits:
        is_open = visit not in matched and (visit.is_scanned or len(visits) == 1)
        if free and is_open and (own := _unnamed_match(visit, visits, list(free), date_of, is_diagnosed)):
            matched[visit], free = own, dict.fromkeys(sorted(free.keys() - own))
            visit.session = visit.session or (own[0] if len(own) == 1 and not own[0].startswith(" ") else None)
    return matched | {Visit(None if label.startswith(" ") else label): [label] for label in free}


def _meaning(session: str | None) -> tuple[str, float]:
    return read_label(session).meaning


def _unnamed_match(
    visit: Visit, visits: Sequence[Visit], labels: list[str], date_of: Callable, is_diagnosed: bool
) -> list[str]:
    """For a visit whose label the table lacks: the nearest date; else the table's first visit, if it is the first."""
    date = iso_years(visit.session or "") or date_of(visit)
    if read_label(visit.session).years is not None:  # m06 is not the table's m03, however near their dates are
        labels = [label for label in labels if label.startswith(" ") or read_label(label).years is None]
    if date and (gaps := {label: abs(other - date) for label in labels if (other := date_of(label))}):
        nearest = min(gaps, key=gaps.__getitem__)
        return [nearest] * (gaps[nearest] <= SAME_VISIT_YEARS)
    named = {label: MEANINGLESS if label.startswith(" ") else read_label(label) for label in labels}
    baseline = [label for label in labels if named[label].is_baseline][:1]
    if visit.session and read_label(visit.session).is_baseline:
        return [label for label in sorted(labels, key=_meaning) if _meaning(label) in FIRST_COUNTS][:1]
    if visit.session:
        counts = [meaning for other in visits if (meaning := _meaning(other.session))[0] == ""]
        return baseline * (_meaning(visit.session) in FIRST_COUNTS and _meaning(visit.session) == min(counts))
    # Without a baseline in the table, the scan may be any of its visits, which must then agree.
    are_later = all(label.is_follow_up or label.years for label in named.values())
    return baseline or ([] if are_later and is_diagnosed else labels)
