"""Each scan's quality figures, and the scans that stand out among their vendor's."""

from urllib.parse import quote

import numpy as np
import pandas as pd

from mssmplus_app.io.files import write_table
from mssmplus_app.messages import count
from mssmplus_app.reports.elements import Cell, Elements, Finding, Table, Text
from mssmplus_app.reports.results import Results
from mssmplus_app.reports.wording import NOTHING, numbers
from mssmplus_app.surface.quality import CHECKS

OUTLIER_SPREADS = 3.5
LEAST_SCANS = 10
LEAST_SPREAD = 0.005  # where nearly all scans share a value, as 0 invalid samples, a trifle is no outlier


def quality(results: Results) -> Elements:
    table = results.table("quality.tsv")
    marks = find_outliers(table)
    outlying, states = marks.any(axis=1), table["quality"].value_counts()
    reasons = [", ".join(marks.columns[row]) for row in marks[outlying].to_numpy(bool)]
    outliers = table.loc[outlying, ["participant_id", "session_id"]].assign(reason=reasons)
    write_table(results.folder / "outliers.tsv", outliers)
    if unchecked := states.get("unchecked", 0):
        yield Finding(f"Quality is unchecked for {count(unchecked, 'scan')}, made elsewhere.", doubtful=True)
    if failed := states.get("failed", 0):
        yield Finding(f"Quality control left out {count(failed, 'scan')}.")
    if kept := int((outlying & (table["role"] != "excluded")).sum()):
        yield Finding(f"The results include {count(kept, 'scan')} with outlying quality figures.", doubtful=True)
    if marks.columns.empty:
        yield Text("The feature files carry no quality figures, so no scan could be judged.")
    else:
        yield _table(table, marks)


def find_outliers(table: pd.DataFrame) -> pd.DataFrame:
    """For each scan and figure, whether it lies far to the bad side of its vendor's median."""
    marks, vendors = {}, table["vendor"].fillna("unknown")
    for name in filter(table.__contains__, CHECKS):
        gaps = table[name] - table[name].groupby(vendors).transform("median")
        sizes = gaps.abs().groupby(vendors)
        # Both estimate a normal standard deviation; the second serves where most values tie.
        spreads = (1.4826 * sizes.transform("median")).replace(0, np.nan).fillna(1.2533 * sizes.transform("mean"))
        has_low, has_high = np.isfinite([CHECKS[name].low, CHECKS[name].high])
        badness = gaps.abs() if has_low and has_high else -gaps if has_low else gaps
        far = badness > OUTLIER_SPREADS * spreads.clip(LEAST_SPREAD)
        marks[name] = far & (sizes.transform("count") >= LEAST_SCANS)
    return pd.DataFrame(marks, table.index)


def _table(table: pd.DataFrame, marks: pd.DataFrame) -> Table:
    outlying = marks.any(axis=1)
    names = table["participant_id"] + (" " + table["session_id"]).fillna("")
    # Only the participant level, which checks quality, writes a person's report.
    links = [
        None if state == "unchecked" else f"../../{quote(person, safe='')}.html"
        for person, state in zip(table["participant_id"], table["quality"], strict=True)
    ]
    cells = {"Scan": pd.Series(map(Cell, names, links, outlying), table.index)}
    cells |= {name.title(): table[name].fillna(NOTHING) for name in ("diagnosis", "vendor", "role", "quality")}
    for name in marks:
        texts = numbers(table[name], ".0f" if name == "SurfaceHoles" else ".3f")
        cells[CHECKS[name].title] = pd.Series(map(Cell, texts, [None] * len(table), marks[name]), table.index)
    caption = (
        f"{count(outlying.sum(), 'outlier')}, marked and listed first: more than {OUTLIER_SPREADS} robust standard "
        f"deviations to the bad side of the vendor's median, where a vendor has {LEAST_SCANS} scans or more. Disease "
        "can make an outlier too, so look at each report, and keep the real faults in a copy of outliers.tsv for "
        "--exclude."
    )
    ordered = pd.DataFrame(cells).loc[outlying.sort_values(ascending=False, kind="stable").index]
    return Table("Quality figures", caption, ordered, ["quality.tsv", "outliers.tsv"], labels=5)
