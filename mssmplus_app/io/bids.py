"""Finding the T1w images of a BIDS dataset, and their sidecars."""

import itertools
import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from mssmplus_app.io.files import read_json
from mssmplus_app.io.scans import LEGAL_LABEL, Scan, in_order, natural
from mssmplus_app.io.selection import requested_subjects, require_labels, select
from mssmplus_app.messages import Exit, InputError, listing
from mssmplus_app.options import Sources

log = logging.getLogger(__name__)
T1W_IMAGE = ("_T1w.nii", "_T1w.nii.gz")
USUAL_ACQUISITIONS = ("", "standard", "mprage")
MAX_JSON_BYTES = 20 * 2**20


def find_scans(sources: Sources) -> tuple[list[Scan], list[str]]:
    """The selected scans with their chosen T1w images, and a line for each one that is skipped."""
    root = sources.bids_dir
    subjects = _subjects(sources)
    candidates = _index(root, subjects, sources.bids_filter_file)
    visits, skipped = select(list_scans(root, subjects), sources, str(root))
    scans = []
    for visit in visits:
        if images := candidates.get(visit.anat_dir(root)):
            scans.append(Scan(visit.subject, visit.session, choose_images(images)))
        else:
            cause = f"matches {sources.bids_filter_file}" if visit.images else f"named {visit.name}[_...]_T1w.nii[.gz]"
            skipped.append(f"{visit.name}: no readable T1w image {cause}")
    if not scans:
        raise InputError(f"There is no T1w image to process in {root}. {listing(skipped, 3)}.", Exit.EMPTY_SELECTION)
    _log_choices(scans, candidates)
    return scans, skipped


def list_scans(bids_dir: Path, subjects: Collection[str] | None = None) -> list[Scan]:
    """Every visit that has a folder, with all of its T1w images, which may be none. Quick: it only lists folders."""
    visits = []
    for subject in _folder_labels(bids_dir, "sub-") if subjects is None else subjects:
        whole = Scan(subject)
        sessions = _folder_labels(bids_dir / whole.participant_id, "ses-")
        visits += [Scan(subject, session) for session in sessions]
        if not sessions or _images(bids_dir, whole):
            visits.append(whole)
    return in_order(Scan(visit.subject, visit.session, _images(bids_dir, visit)) for visit in visits)


def choose_images(images: Sequence[Path]) -> tuple[Path, ...]:
    """All runs of the plainest acquisition; ``docs/inputs.md`` states the rule."""
    ordered = sorted(images, key=lambda image: (_rank(image), natural(image.name)))
    return tuple(image for image in ordered if _series(image) == _series(ordered[0]))


def t1w_stem(bids_dir: Path, scan: Scan) -> str:
    """The name of the scan's first image, without its extension."""
    # Sidecars stand in for images that were left behind, as when only derivatives and tables are copied.
    known = scan.images or choose_images(_images(bids_dir, scan) or _images(bids_dir, scan, "_T1w.json"))
    return known[0].name.rpartition("_")[0] + "_T1w" if known else f"{scan.name}_T1w"


def t1w_metadata(bids_dir: Path, scan: Scan) -> dict[str, Any]:
    """The sidecar values of the scan's first image, with those that it inherits; empty if there are none."""
    metadata: dict[str, Any] = {}
    for sidecar in _inherited(bids_dir, scan.anat_dir(bids_dir), _entities(t1w_stem(bids_dir, scan))):
        metadata |= read_object(sidecar)
    return metadata


def read_object(path: Path) -> dict[str, Any]:
    """A JSON file that holds one object."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is larger than {MAX_JSON_BYTES // 2**20} MB")
        content = read_json(path)
    except (OSError, ValueError, RecursionError) as error:
        remedy = "Fetch it with datalad get." if path.is_symlink() and not path.exists() else "Correct the file."
        raise InputError(f"{path} cannot be read as JSON ({error}). {remedy}") from error
    if not isinstance(content, dict):
        raise InputError(f'{path} does not hold a JSON object. Write it as {{"name": value}}.')
    return content


def _inherited(bids_dir: Path, anat: Path, entities: dict[str, str]) -> list[Path]:
    """The sidecars that apply, most general first."""
    # Listing the root for each scan would take time quadratic in the number of people, so its names are tried.
    pairs = [f"{key}-{value}_" for key, value in entities.items() if key != "sub"]
    subsets = (subset for size in range(len(pairs) + 1) for subset in itertools.combinations(pairs, size))
    found = [path for subset in subsets if os.path.lexists(path := bids_dir / f"{''.join(subset)}T1w.json")]
    for folder in [*reversed(anat.parents[: len(anat.parts) - len(bids_dir.parts) - 1]), anat]:
        names = [name for name in _names(folder) if name.split("_")[-1] == "T1w.json" and not name.startswith(".")]
        found += [folder / name for name in sorted(names, key=len) if _entities(name).items() <= entities.items()]
    return found


def _subjects(sources: Sources) -> list[str]:
    root = sources.bids_dir
    found = _folder_labels(root, "sub-")
    if not found:
        raise InputError(
            f"{root} has no sub-* folder. BIDS_DIR is the folder that holds sub-01, sub-02 and so on.",
            Exit.INVALID_DATASET,
        )
    wanted = requested_subjects(sources)
    require_labels("--participant-label", wanted, set(found), str(root))
    subjects = sorted(wanted) or found
    for subject in subjects:
        folder = root / f"sub-{subject}"
        for path in (folder, *(folder / f"ses-{session}" for session in _folder_labels(folder, "ses-"))):
            _require_legal_name(path)
    return subjects


def _require_legal_name(folder: Path) -> None:
    prefix, label = folder.name[:4], folder.name[4:]
    if not LEGAL_LABEL.fullmatch(label):
        raise InputError(
            f"{folder}: underscores, hyphens and other signs are illegal in a BIDS label. Rename the folder and its "
            f"files to {prefix}{''.join(LEGAL_LABEL.findall(label))}.",
            Exit.INVALID_DATASET,
        )


def _index(root: Path, subjects: Sequence[str], filter_file: Path | None) -> dict[Path, list[Path]]:
    """The T1w images that pass the filter, by folder."""
    from bids import BIDSLayout, BIDSLayoutIndexer

    query = _read_query(filter_file) if filter_file else {}
    # Everything is ignored but the folders on the way to these people's T1w images, and the images themselves.
    people = "|".join(map(re.escape, subjects))
    others = re.compile(rf"^/(?!\.?$|sub-({people})(/ses-[^/]+)?(/anat(/sub-[^/]+_T1w\.nii(\.gz)?)?)?$)")
    layout = BIDSLayout(root, validate=False, indexer=BIDSLayoutIndexer(False, [others], index_metadata=False))
    try:
        names = layout.get(return_type="filename", **query)
    except (ValueError, TypeError) as error:
        raise InputError(f"{filter_file}: {str(error).split(' If you')[0]}", Exit.USAGE) from error
    by_folder = defaultdict(list)
    for name in names:
        image = root / Path(name).relative_to(layout.root)
        by_folder[image.parent].append(image)
    return by_folder


def _read_query(path: Path) -> dict[str, list[Any]]:
    """The ``t1w`` entry of a filter file in fMRIPrep's format, where null is "absent" and "*" is "present"."""
    from bids.layout import Query

    entry = {key.lower(): value for key, value in read_object(path).items()}.get("t1w")
    filters = entry if isinstance(entry, dict) else {}
    lists = {entity: values if isinstance(values, list) else [values] for entity, values in filters.items()}
    if filters is not entry or any(isinstance(value, dict | list) for values in lists.values() for value in values):
        raise InputError(
            f'{path} has no "t1w" entry of entities and values. Write it as {{"t1w": {{"acquisition": "mprage"}}}}.',
            Exit.USAGE,
        )
    special = {None: Query.NONE, "*": Query.ANY}
    return {entity: [special.get(value, value) for value in values] for entity, values in lists.items()}


def _log_choices(scans: Sequence[Scan], candidates: dict[Path, list[Path]]) -> None:
    chosen = [scan.images[0].name for scan in scans if len(candidates[scan.images[0].parent]) > len(scan.images)]
    if chosen:
        log.info(
            "%d scans have several kinds of T1w image; using %s. --bids-filter-file chooses others.",
            len(chosen),
            listing(chosen, 2),
        )


def _rank(image: Path) -> tuple[Any, ...]:
    entities = _entities(image.name)
    acquisition = entities.get("acq", "").lower()
    usual = (*USUAL_ACQUISITIONS, acquisition).index(acquisition)
    return entities.get("part", "mag") != "mag", "ce" in entities, usual, len(entities.keys() - {"run"})


def _series(image: Path) -> str:
    return re.sub(r"_run-[^_]+", "", image.name)


def _entities(name: str) -> dict[str, str]:
    return dict(re.findall(r"([a-z]+)-([^_]+)_", name))


def _images(bids_dir: Path, scan: Scan, endings: str | tuple[str, ...] = T1W_IMAGE) -> tuple[Path, ...]:
    anat = scan.anat_dir(bids_dir)
    return tuple(anat / name for name in _names(anat) if name.startswith(f"{scan.name}_") and name.endswith(endings))


def _folder_labels(folder: Path, prefix: str) -> list[str]:
    return [name[4:] for name in _names(folder) if name.startswith(prefix) and (folder / name).is_dir()]


def _names(folder: Path) -> list[str]:
    """Links count whether or not their content was fetched."""
    try:
        return sorted(entry.name for entry in os.scandir(folder))
    except OSError:  # one absent or forbidden folder must not stop the others; its scan is listed as skipped
        return []
