"""The page from which all scans of an output folder are checked, worst first.

``index.js`` holds every scan's quality figures. It spares one job of a thousand from reading the others' files, and a
person's page reads it when it is opened, so that no page is rewritten as the cohort grows.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from mssmplus_app.cohort.outliers import LEAST_SCANS, OUTLIER_SPREADS, compare_scans
from mssmplus_app.io.derivatives import read_record
from mssmplus_app.io.scans import Scan
from mssmplus_app.reports.page import render, write_changed
from mssmplus_app.reports.participant import PICTURE_ENDINGS
from mssmplus_app.surface.quality import CHECKS

DATA_START = "const COHORT = "  # a page that is opened from disk may load a script, but no JSON file
Entry = dict[str, Any]


def write_index(output_dir: Path, scans: Iterable[Scan]) -> Path:
    """Bring ``index.html`` up to date with these scans, and with people whose pages have come or gone."""
    with FileLock(output_dir / ".index.lock"):
        names, entries = {path.name for path in output_dir.iterdir()}, _read_entries(output_dir / "index.js")
        with_page = {name for name in names if f"{name}.html" in names}
        renewed = {scan.participant_id for scan in scans} | (with_page - {entry["person"] for entry in entries})
        entries = [entry for entry in entries if entry["person"] in names and entry["person"] not in renewed]
        entries = _ranked([*entries, *(entry for person in renewed for entry in _entries_of(output_dir, person))])
        cohort = {"figures": list(CHECKS), "limit": OUTLIER_SPREADS, "least": LEAST_SCANS, "scans": entries}
        write_changed(output_dir / "index.js", DATA_START + json.dumps(cohort, separators=(",", ":")))
        page = render("index.html", cohort=cohort, checks=CHECKS, endings=PICTURE_ENDINGS)
        write_changed(output_dir / "index.html", page)
    return output_dir / "index.html"


def _read_entries(path: Path) -> list[Entry]:
    """None if the file is missing, damaged or about other figures; the sidecars then supply them again."""
    try:
        cohort = json.loads(path.read_text("utf-8").removeprefix(DATA_START))
    except (OSError, ValueError):
        return []
    return cohort["scans"] if cohort["figures"] == list(CHECKS) else []


def _entries_of(output_dir: Path, person: str) -> Iterator[Entry]:
    sidecars = sorted((output_dir / person).glob("**/anat/*_hemi-L_*_thickness.json"))
    for name, sidecar in {path.name.partition("_hemi-")[0]: path for path in sidecars}.items():
        record = read_record(sidecar)
        if quality := record.get("Quality"):
            yield {
                "name": name,
                "person": person,
                "groups": _groups(record),
                "failure": "; ".join(quality["Reasons"]),
                "notes": quality.get("Notes", []),
                "values": [quality["Figures"].get(figure) for figure in CHECKS],
            }


def _groups(record: dict[str, Any]) -> list[str]:
    """The vendor, then the scanner's model and field strength, then the site: all that a T1w's sidecar tells."""
    vendor, model, tesla, site = (
        record.get(key)
        for key in ("Manufacturer", "ManufacturersModelName", "MagneticFieldStrength", "InstitutionName")
    )
    parts = vendor, model, tesla and f"{tesla} T", site and f"at {site}"
    return [" ".join(str(part) for part in parts[:length] if part) for length in (1, 3, 4)]


def _ranked(entries: list[Entry]) -> list[Entry]:
    """Failed scans, then the most unusual. Among too few to compare, those that needed the most repair."""
    figures = {name: [entry["values"][column] for entry in entries] for column, name in enumerate(CHECKS)}
    standings = compare_scans(figures, [[entry["groups"][level] for entry in entries] for level in range(3)])
    spreads = standings.spreads.round(1).tolist()
    for entry, peers, reason, own in zip(entries, standings.peers, standings.reasons, spreads, strict=True):
        entry.update(peers=peers, outlier=reason, spreads=[None if each != each else each for each in own])
    ranks = {
        entry["name"]: (not entry["failure"], -largest, -(holes or 0), entry["name"])
        for entry, largest, holes in zip(entries, standings.largest.tolist(), figures["SurfaceHoles"], strict=True)
    }
    return sorted(entries, key=lambda entry: ranks[entry["name"]])
