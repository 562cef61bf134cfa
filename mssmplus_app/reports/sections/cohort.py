"""Who was used, and who was not."""

import pandas as pd

from mssmplus_app.io.files import write_table
from mssmplus_app.reports import plots
from mssmplus_app.reports.elements import Elements, Headline, Table
from mssmplus_app.reports.results import Results
from mssmplus_app.reports.wording import NOTHING, numbers, with_spread

ROLES = {"analysis": "Analysed", "age_reference": "Age reference", "holdout": "Held out"}


def cohort(results: Results) -> Elements:
    analysed = results.people[results.people["role"] == "analysis"]
    groups = ", ".join(f"{size:,} {group}" for group, size in analysed.groupby("group").size().items())
    yield Headline(f"{len(analysed):,}", f"people analysed: {groups}")
    yield _flow(results)
    yield _demographics(results)
    if len(aged := analysed.dropna(subset="age")):
        picture = plots.histograms(aged["age"], aged["group"], "Age, years")
        yield results.figure(
            "ages", picture, "Age of those analysed", "Groups can be balanced only where they overlap."
        )


def _flow(results: Results) -> Table:
    table = results.table("cohort.tsv")
    # Each failure has its own figures, which cohort.tsv keeps.
    reasons = table["reason"].dropna().str.replace(r"(?s)^(failed quality control):.*", r"\1", regex=True)
    steps = [("Found", "scans, and listed people without one", len(table))]
    steps += [("Excluded", reason, size) for reason, size in reasons.value_counts().items()]
    for role, title in ROLES.items():
        groups = results.people.loc[results.people["role"] == role, "group"]
        steps += [(title, group, size) for group, size in groups.value_counts().sort_index().items()]
    flow = pd.DataFrame(steps, columns=["step", "detail", "n"])
    write_table(results.folder / "flow.tsv", flow)
    cells = pd.DataFrame({"Step": flow["step"], "Who, or why": flow["detail"], "n": numbers(flow["n"], ",")})
    caption = "One scan of each person is used. An exclusion counts under its first reason."
    return Table("From the dataset to the analysis", caption, cells, ["flow.tsv", "cohort.tsv"], labels=2)


def _demographics(results: Results) -> Table:
    people = results.people.assign(
        female=results.people["sex"] == "F",
        male=results.people["sex"] == "M",
        vendor=results.people["vendor"].fillna("unknown"),
    )
    parts = [people.assign(vendor="all")] + [people] * (people["vendor"].nunique() > 1)
    ages = {
        f"age_{name}": ("age", how) for name, how in (("mean", "mean"), ("sd", "std"), ("min", "min"), ("max", "max"))
    }
    table = pd.concat(
        part.groupby(["role", "vendor", "group"], as_index=False).agg(
            n=("group", "size"), **ages, n_female=("female", "sum"), n_male=("male", "sum")
        )
        for part in parts
    ).sort_values("role", key=lambda roles: roles.map(list(ROLES).index), kind="stable", ignore_index=True)
    write_table(results.folder / "demographics.tsv", table)
    span = numbers(table["age_min"], ".0f") + " to " + numbers(table["age_max"], ".0f")
    cells = {
        "Role": table["role"].map(ROLES),
        "Vendor": table["vendor"],
        "Group": table["group"],
        "n": numbers(table["n"], ","),
        "Age, mean ± SD": with_spread(table["age_mean"], table["age_sd"], ".1f"),
        "Age range": span.where(table["age_min"].notna(), NOTHING),
        "Female": numbers(table["n_female"], ","),
        "Male": numbers(table["n_male"], ","),
    }
    return Table("Demographics", "Age and sex count where known.", pd.DataFrame(cells), ["demographics.tsv"], labels=3)
