"""Every scan and person of a study, so that no one vanishes in silence."""

from collections.abc import Mapping, Sequence

from mssmplus_app.io.bids import list_scans
from mssmplus_app.io.scans import Scan, in_order, parse_id
from mssmplus_app.io.selection import read_exclusions, requested_sessions, requested_subjects
from mssmplus_app.options import Sources


def account_for(
    scans: Sequence[Scan], listed: set[str], sources: Sources, problems: Mapping[str, str]
) -> tuple[dict[Scan, str | None], list[str]]:
    """In order of visits, everyone with the reason that excludes them whatever their values, or None; and notes.

    ``scans`` have feature files, and ``listed`` are the subjects of the tables. Each later reason replaces an earlier.
    """
    visits = list_scans(sources.bids_dir)
    reasons: dict[Scan, str | None] = {
        visit: "no features; run the participant level" for visit in visits if visit.images
    }
    reasons |= dict.fromkeys(scans)
    reasons |= {parse_id(name): problem for name, problem in problems.items()}
    unscanned = (listed | {visit.subject for visit in visits}) - {scan.subject for scan in reasons}
    reasons |= {Scan(subject): "no T1w image and no features" for subject in unscanned}
    excluded, notes = read_exclusions(sources.exclude, reasons) if sources.exclude else (set(), [])
    reasons |= dict.fromkeys(excluded, "listed in --exclude")
    subjects, sessions = requested_subjects(sources), requested_sessions(sources)
    for scan in reasons:
        if subjects and scan.subject not in subjects:
            reasons[scan] = "not in --participant-label"
        elif sessions and scan.session not in sessions and scan.subject not in unscanned:
            reasons[scan] = "not in --session-label"
    # Without `images`, which here are all of a visit's and not the chosen ones.
    return {Scan(scan.subject, scan.session): reasons[scan] for scan in in_order(reasons)}, notes
