"""Finding a dataset's scans, their T1w images and their sidecars."""

import itertools
import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mssmplus_app.io.files import read_json
from mssmplus_app.io.freesurfer import (
    Reconstruction,
    Reconstructions,
    holds_reconstructions,
    name_reconstructions,
    names_in,
    subjects_dirs,
)
from mssmplus_app.io.scans import LEGAL_LABEL, Scan, in_order, legal, natural
from mssmplus_app.io.selection import requested_subjects, require_labels, select
from mssmplus_app.messages import Exit, InputError, count, listing
from mssmplus_app.options import Sources

log = logging.getLogger(__name__)
USUAL_ACQUISITIONS = ("", "standard", "mprage")
MP2RAGE = (
    "MP2RAGE images have a noisy background on which recon-all fails, and their gray/white contrast cannot be compared "
    "with that of other T1w images"
)
# Patterns in an image's entities, the least suitable kind first. The first three are no picture of the anatomy.
UNSUITABLE = {
    "a phase, real or imaginary image": r"_part-(?!mag_)",
    "a localizer": r"_acq-[^_]*(locali[sz]er|scout|survey)|_acq-loc\d*_",
    "one inversion of an MP2RAGE scan": r"_inv-|_(acq|rec)-[^_]*inv\d",
}
SECOND_BEST = (r"_ce-", r"_(acq|rec)-([^_]*mp2rage|uni(?!form))", r"_echo-")
MAX_JSON_BYTES = 20 * 2**20


class Selection(NamedTuple):
    """The scans with their chosen T1w images, a line for each one that is skipped, and where their surfaces are."""

    scans: list[Scan]
    skipped: list[str]
    reconstructions: Reconstructions


def find_scans(sources: Sources) -> Selection:
    """The scans that the options select. Only the folders of the selected people are listed."""
    root = sources.bids_dir
    if holds_reconstructions(root):
        return _find_reconstructed(sources)
    people = _folder_labels(root, "sub-")
    visits = list_scans(root, _subjects(sources, people))
    for visit in visits:
        _require_legal_names(root, visit)
    selected, skipped = select(visits, sources, str(root))
    passing = _filter(root, selected, sources.bids_filter_file) if sources.bids_filter_file else None
    candidates = {visit: [each for each in visit.images if passing is None or each in passing] for visit in selected}
    skipped += [f"{visit.name}: {_why_no_image(visit, sources)}" for visit, images in candidates.items() if not images]
    scans = [replace(visit, images=choose_images(images)) for visit, images in candidates.items() if images]
    if not scans:
        raise InputError(f"There is no T1w image to process in {root}. {listing(skipped, 3)}.", Exit.EMPTY_SELECTION)
    _log_choices(scans, candidates)
    return Selection(scans, skipped, Reconstructions(subjects_dirs(sources), set(people), visits))


def _find_reconstructed(sources: Sources) -> Selection:
    """The scans of a folder of reconstructions. They have no images, so none is ever sent to recon-all."""
    if not (named := name_reconstructions(sources.bids_dir)):
        raise InputError(f"{sources.bids_dir} holds no cross-sectional reconstruction.", Exit.INVALID_DATASET)
    scans, skipped = select(list(named), sources, str(sources.bids_dir))
    return Selection(scans, skipped, Reconstructions(subjects_dirs(sources), (), (), named))


def list_scans(bids_dir: Path, subjects: Collection[str] | None = None) -> list[Scan]:
    """Every visit that has a folder, with all of its T1w images, which may be none. Quick: it only lists folders."""
    if subjects is None and holds_reconstructions(bids_dir):
        named = name_reconstructions(bids_dir).items()
        return in_order(replace(scan, images=(Reconstruction(folder).volume,)) for scan, folder in named)
    visits = []
    for subject in _folder_labels(bids_dir, "sub-") if subjects is None else subjects:
        whole = Scan(subject)
        sessions = _folder_labels(bids_dir / whole.participant_id, "ses-")
        visits += [Scan(subject, session) for session in sessions]
        if not sessions or _images(bids_dir, whole):
            visits.append(whole)
    return in_order(Scan(visit.subject, visit.session, _images(bids_dir, visit)) for visit in visits)


def choose_images(images: Sequence[Path]) -> tuple[Path, ...]:
    """All runs of the plainest acquisition; ``docs/participant.md`` states the rule."""
    ordered = sorted(images, key=lambda image: (_rank(image), natural(image.name)))
    return tuple(image for image in ordered if _series(image) == _series(ordered[0]))


def other_image(bids_dir: Path, scan: Scan, suffix: str) -> Path | None:
    """The session's T2w or FLAIR image, by the same rule; of several runs, the first."""
    return next(iter(choose_images(_images(bids_dir, scan, suffix))), None)


def unsuitability(image: Path) -> str | None:
    """What the image is, if its name says that it is no picture of the anatomy."""
    return next((kind for kind, pattern in UNSUITABLE.items() if re.search(pattern, image.name.lower())), None)


def t1w_stem(bids_dir: Path, scan: Scan) -> str:
    """The name of the scan's first image, without its extension."""
    # Sidecars stand in for images that were left behind, as when only derivatives and tables are copied.
    known = scan.images or choose_images(_images(bids_dir, scan) or _images(bids_dir, scan, extensions=(".json",)))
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
        names = [name for name in names_in(folder) if name.split("_")[-1] == "T1w.json" and not name.startswith(".")]
        found += [folder / name for name in sorted(names, key=len) if _entities(name).items() <= entities.items()]
    return found


def _subjects(sources: Sources, people: Sequence[str]) -> Sequence[str]:
    if not people:
        raise InputError(
            f"{sources.bids_dir} has no sub-* folder and no reconstruction. BIDS_DIR is the folder that holds sub-01, "
            "sub-02 and so on, or a FreeSurfer subjects folder.",
            Exit.INVALID_DATASET,
        )
    wanted = requested_subjects(sources)
    require_labels("--participant-label", wanted, set(people), str(sources.bids_dir))
    return sorted(wanted) or people


def _require_legal_names(root: Path, visit: Scan) -> None:
    for folder in (root / visit.participant_id, visit.anat_dir(root).parent):
        prefix, label = folder.name[:4], folder.name[4:]
        if not LEGAL_LABEL.fullmatch(label):
            raise InputError(
                f"{folder}: underscores, hyphens and other signs are illegal in a BIDS label. Rename the folder and "
                f"its files to {prefix}{legal(label)}.",
                Exit.INVALID_DATASET,
            )


def _why_no_image(visit: Scan, sources: Sources) -> str:
    if visit.images:
        return f"no readable T1w image matches {sources.bids_filter_file}"
    if any(_images(sources.bids_dir, visit, suffix) for suffix in ("UNIT1", "MP2RAGE")):
        return f"it has no T1w image, and {MP2RAGE}"
    return f"no readable T1w image named {visit.name}[_...]_T1w.nii[.gz]"


def _filter(root: Path, visits: Sequence[Scan], filter_file: Path) -> set[Path]:
    """The T1w images that pass the filter, whose language is pybids'. Importing it takes longer than a scan."""
    from bids import BIDSLayout, BIDSLayoutIndexer

    query = _read_query(filter_file)
    # Everything is ignored but the folders on the way to these people's T1w images, and the images themselves.
    people = "|".join(map(re.escape, {visit.subject for visit in visits}))
    others = re.compile(rf"^/(?!\.?$|sub-({people})(/ses-[^/]+)?(/anat(/sub-[^/]+_T1w\.nii(\.gz)?)?)?$)")
    layout = BIDSLayout(root, validate=False, indexer=BIDSLayoutIndexer(False, [others], index_metadata=False))
    try:
        names = layout.get(return_type="filename", **query)
    except (ValueError, TypeError) as error:
        raise InputError(f"{filter_file}: {str(error).split(' If you')[0]}", Exit.USAGE) from error
    return {root / Path(name).relative_to(layout.root) for name in names}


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


def _log_choices(scans: Sequence[Scan], candidates: dict[Scan, list[Path]]) -> None:
    """One line for each kind of choice that was made, however many scans it concerns."""
    choices = defaultdict(list)
    for scan in scans:
        first, others = scan.images[0], [image for image in candidates[scan] if image not in scan.images]
        if rivals := [image.name for image in others if _rank(image) == _rank(first)]:
            remark = "Only the alphabet chose the T1w image of {}: {}. Choose with --bids-filter-file."
            choices[remark].append(f"{first.name} before {rivals[0]}")
        elif others:
            remark = "There are several kinds of T1w image for {}; using {}. --bids-filter-file chooses others."
            choices[remark].append(first.name)
        if _is_mp2rage(first):
            choices[f"Only MP2RAGE was found for {{}}: {{}}. Unless they were cleaned, {MP2RAGE}."].append(first.name)
        elif passed_over := [image.name for image in others if _is_mp2rage(image)]:
            choices[f"MP2RAGE is not used for {{}}: {{}}. {MP2RAGE}."].append(passed_over[0])
    for remark, examples in choices.items():
        log.warning("%s", remark.format(count(len(examples), "scan"), listing(examples, 2)))


def _is_mp2rage(image: Path) -> bool:
    return bool(re.search(f"{SECOND_BEST[1]}|{UNSUITABLE['one inversion of an MP2RAGE scan']}", image.name.lower()))


def _rank(image: Path) -> tuple[Any, ...]:
    entities = _entities(image.name)
    drawbacks = [bool(re.search(pattern, image.name.lower())) for pattern in (*UNSUITABLE.values(), *SECOND_BEST)]
    acquisition = entities.get("acq", "").lower()
    usual = (*USUAL_ACQUISITIONS, acquisition).index(acquisition)
    return *drawbacks, usual, "mprage" not in acquisition, len(entities.keys() - {"run"})


def _series(image: Path) -> str:
    return re.sub(r"_run-[^_]+", "", image.name)


def _entities(name: str) -> dict[str, str]:
    return dict(re.findall(r"([a-z]+)-([^_]+)_", name))


def _images(
    bids_dir: Path, scan: Scan, suffix: str = "T1w", extensions: Sequence[str] = (".nii", ".nii.gz")
) -> tuple[Path, ...]:
    anat, endings = scan.anat_dir(bids_dir), tuple(f"_{suffix}{extension}" for extension in extensions)
    return tuple(anat / name for name in names_in(anat) if name.startswith(f"{scan.name}_") and name.endswith(endings))


def _folder_labels(folder: Path, prefix: str) -> list[str]:
    return [name[4:] for name in names_in(folder) if name.startswith(prefix) and (folder / name).is_dir()]
