"""Who was used and who was not, and the quality of their scans."""

import pandas as pd

from mssmplus_app.cohort.description import ROLE_TITLES
from mssmplus_app.cohort.outliers import FIGURE_TITLES, LEAST_SCANS, OUTLIER_SPREADS
from mssmplus_app.messages import count
from mssmplus_app.reports import plots
from mssmplus_app.reports.results import LONG, Blocks, Finding, Headline, Results, Table, Text
from mssmplus_app.reports.wording import NOTHING, capital, column_title, numbers, scan_names, series, with_spread


def cohort(results: Results) -> Blocks:
    analysed, excluded = (
        results.people.query("role == 'analysis'"),
        results.table("cohort.tsv").query("role == 'excluded'"),
    )
    sizes = analysed["group"].value_counts().sort_index().drop("everyone", errors="ignore")
    groups = f": {series(f'{size:,} {group}' for group, size in sizes.items())}" * bool(len(sizes))
    n_scans = int((results.scans["role"] == "analysis").sum())
    visits = f", with {n_scans:,} scans" * (n_scans > len(analysed))
    yield Headline(f"{len(analysed):,}", f"{'person' if len(analysed) == 1 else 'people'} analysed{groups}{visits}")
    yield from (Text(note, "Note.") for note in results.facts["notes"])
    flow = results.table("flow.tsv")
    cells = {"Step": flow["step"], "Who, or why": flow["detail"], "n": numbers(flow["n"], ",")}
    yield Table(
        "From the dataset to the analysis", "An exclusion counts under its first reason.", cells, ["flow.tsv"], 2
    )
    if len(excluded):
        yield _excluded(excluded)
    yield _characteristics(results)
    if results.people["role"].nunique() > 1 or results.people["vendor"].nunique() > 1:
        yield _demographics(results)
    if len(aged := analysed.dropna(subset="age")):
        picture = plots.histograms(aged["age"], aged["group"], "Age, years", results.colours)
        caption = "The ages of those analysed." + " Age can be held equal only where the groups overlap." * bool(groups)
        yield results.figure("ages", picture, "Ages", caption, opening=True)


def _excluded(rows: pd.DataFrame) -> Table:
    rows = rows.sort_values("reason", key=lambda reasons: reasons.map(reasons.value_counts()), kind="stable")
    cells = {"Scan": scan_names(rows), "Reason": rows["reason"]}
    return Table(
        "Who was left out, and why", "The rarest reasons come first.", cells, labels=2, folded=len(rows) > LONG
    )


def _characteristics(results: Results) -> Table:
    """The table with which a paper describes its people."""
    table = results.table(file := "characteristics.tsv")
    is_number = table["level"].isna()
    digits = table["sd"].groupby(table["variable"]).transform("max") >= 1
    spread = with_spread(table["mean"], table["sd"], ",.1f").where(
        digits, with_spread(table["mean"], table["sd"], ".3g")
    )
    counted = numbers(table["n"], ",") + " (" + numbers(table["share"], ".0%") + ")"
    texts = table.assign(text=spread.where(is_number, counted), level=table["level"].fillna("mean ± SD"))
    wide = texts.pivot_table("text", ["variable", "level"], "group", "first", sort=False).fillna(NOTHING)
    cells = {"Column": [capital(column_title(name)) for name, _ in wide.index], "Value": wide.index.get_level_values(1)}
    cells |= {"Everyone" if group == "all" else f"Group {group}": wide[group].to_numpy() for group in wide}
    caption = (
        "A difference between the groups in site, scanner or software can pass as disease unless it is held equal."
    )
    return Table("The people analysed", caption * (wide.shape[1] > 1), cells, [file], labels=2)


def _demographics(results: Results) -> Table:
    table = results.table(file := "demographics.tsv")
    span = numbers(table["age_min"], ".0f") + " to " + numbers(table["age_max"], ".0f")
    cells = {
        "Role": table["role"].map(ROLE_TITLES),
        "Vendor": table["vendor"],
        "Group": table["group"],
        "n": numbers(table["n"], ","),
        "Age, mean ± SD": with_spread(table["age_mean"], table["age_sd"], ".1f"),
        "Age range": span.where(table["age_min"].notna(), NOTHING),
        "Female": numbers(table["n_female"], ","),
        "Male": numbers(table["n_male"], ","),
    }
    return Table("Demographics by role and vendor", "Age and sex count where known.", cells, [file], 3, folded=True)


def quality(results: Results) -> Blocks:
    keys = ["participant_id", "session_id"]
    table = results.table("quality.tsv").merge(results.table("cohort.tsv")[[*keys, "reason"]], "left", keys)
    states, judged, outliers = (
        table["quality"].value_counts(),
        table["compared_with"].count(),
        table.dropna(subset="outlier"),
    )
    if unchecked := states.get("unchecked", 0):
        text = (
            f"The surfaces of {count(unchecked, 'scan')} were not checked, because their features were made elsewhere."
        )
        yield Finding(text, doubtful=True)
    if failed := states.get("failed", 0):
        yield Finding(f"Quality control left out {count(failed, 'scan')}.")
    if kept := int((outliers["role"] != "excluded").sum()):
        text = f"The results include {count(kept, 'scan')} with unusual quality figures. Look at the surfaces."
        yield Finding(text, doubtful=True, first=True)
    if not judged:
        yield Text(f"No scan could be compared with the others: that needs {LEAST_SCANS} scans with quality figures.")
    elif outliers.empty:
        yield Text(f"There is no outlier among the {judged:,} scans that could be compared with others.")
    else:
        yield _outliers(outliers, judged)
    if figures := [name for name in FIGURE_TITLES if name in table and table[name].notna().any()]:
        cells = {"Scan": scan_names(table), "Used": (table["role"] != "excluded").map({True: "yes", False: "no"})}
        cells |= {"Quality control": table["quality"]}
        cells |= {FIGURE_TITLES[name]: numbers(table[name], ".4g") for name in figures}
        yield Table("Quality figures of every scan", "These are also in quality.tsv.", cells, labels=3, folded=True)


def _outliers(rows: pd.DataFrame, judged: int) -> Table:
    cells = {
        "Scan": scan_names(rows),
        "What is unusual": rows["outlier"],
        "Compared with": rows["compared_with"],
        "Used": ("no: " + rows["reason"]).fillna("yes"),
    }
    caption = (
        f"{len(rows):,} of {judged:,} scans lie more than {OUTLIER_SPREADS} robust standard deviations (SD) from the "
        f"median of their site, or of their vendor or the cohort where that has fewer than {LEAST_SCANS} scans. "
        "Disease can make an outlier too. Look at them in index.html in the output folder, and leave real faults "
        "out with --exclude."
    )
    return Table("Outliers", caption, cells, ["outliers.tsv"], labels=4)
