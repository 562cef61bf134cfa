"""The output folder: which folders may serve as one, its description, and the names of its files."""

import logging
from itertools import islice
from pathlib import Path
from typing import Any

from mssmplus_app import __version__
from mssmplus_app.features import FAMILIES
from mssmplus_app.io.files import read_json, write_json, write_text
from mssmplus_app.io.freesurfer import holds_reconstructions, is_reconstruction
from mssmplus_app.io.scans import Scan
from mssmplus_app.messages import Exit, InputError
from mssmplus_app.options import Sources

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
DEMO_NAME = "MSSM+ synthetic demo"
GENERATED_BY = {"Name": "MSSM+", "Version": __version__}
SUFFIXES = dict.fromkeys([*(family.file_ending.rpartition("_")[2] for family in FAMILIES.values()), "prediction"])
LONGITUDINAL = "longitudinal"  # the folder of OUTPUT_DIR with the features of FreeSurfer's longitudinal stream
UNKNOWN_TO_BIDS = ("*.html", "index.js", "group", "work", LONGITUDINAL, *(f"*_{each}.*" for each in (*SUFFIXES, "qc")))
DESCRIPTION = "dataset_description.json"


def feature_name(scan: Scan, hemi: str, space: str, family: str) -> str:
    return f"{scan.name}_hemi-{hemi}_space-{space}_{FAMILIES[family].file_ending}.shape.gii"


def sidecar_of(gifti: Path) -> Path:
    return gifti.with_name(gifti.name.removesuffix(".shape.gii") + ".json")


def sidecar(**content: Any) -> dict[str, Any]:
    """A feature file's sidecar. ``docs/outputs.md`` lists the keys that the group level reads."""
    return {"FormatVersion": FORMAT_VERSION, "GeneratedBy": [GENERATED_BY], **content}


def read_record(path: Path) -> dict[str, Any]:
    """A JSON object that MSSM+ wrote; empty if it is missing or damaged."""
    try:
        content = read_json(path)
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def require_output_dir(sources: Sources, *, for_scans: bool = False) -> None:
    """Refuse an OUTPUT_DIR in which our files would replace, or get mixed up with, somebody else's.

    The group level may add its folder to another tool's results. With ``for_scans`` those are refused too.
    """
    output = sources.output_dir
    if reason := _place_fault(output, sources.bids_dir) or _content_fault(output, for_scans):
        raise InputError(
            f"OUTPUT_DIR {output} {reason}. Choose a folder of its own, such as BIDS_DIR/derivatives/mssmplus.",
            Exit.USAGE,
        )


def _place_fault(output: Path, bids_dir: Path) -> str | None:
    if output.exists() and not output.is_dir():
        return "is a file"
    real = output.resolve()
    for folder in (real, *real.parents, *(() if ".." in output.parts else (output, *output.parents))):
        in_dataset = folder.parent.resolve() == bids_dir.resolve() or _is_raw(read_record(folder.parent / DESCRIPTION))
        if folder.name.startswith("sub-") and in_dataset:
            return f"is part of {folder.name} in the dataset {folder.parent}"
        if is_reconstruction(folder) and (folder / "mri").is_dir():
            return f"is part of the FreeSurfer reconstruction {folder}"
    return "is a folder of FreeSurfer reconstructions" if holds_reconstructions(output) else None


def _content_fault(output: Path, for_scans: bool) -> str | None:
    description = read_record(output / DESCRIPTION)
    if GENERATED_BY["Name"] in (tools := _generators(description)):
        return None
    if tools and for_scans:
        return f"holds the results of {tools[0]}, whose files have the same names as ours"
    has_images = any(any(person.rglob("*.nii*")) for person in islice(output.glob("sub-*"), 20))
    if not (has_images and _is_raw(description)) and any(output.glob("sub-*/**/*_space-*.shape.gii")):
        return None  # feature files that were made elsewhere, or copied by hand
    if has_images or _is_raw(description):
        return "is a raw BIDS dataset"
    if for_scans and (pages := [*output.glob("index.html"), *output.glob("sub-*.html")]):
        return f"holds a page {pages[0].name} that MSSM+ did not write, and would replace"
    return None


def _is_raw(description: dict[str, Any]) -> bool:
    return bool(description) and description.get("DatasetType", "raw" * (not _generators(description))) == "raw"


def _generators(description: dict[str, Any]) -> list[str]:
    entries = description.get("GeneratedBy")
    return [str(each.get("Name")) for each in entries if isinstance(each, dict)] if isinstance(entries, list) else []


def describe_output(output_dir: Path) -> None:
    """Make the output folder a BIDS derivative dataset, unless another tool has. What users have added is kept."""
    path = output_dir / DESCRIPTION
    old = read_record(path)
    if (tools := _generators(old)) and GENERATED_BY["Name"] not in tools:
        return
    entries = [each for each in old["GeneratedBy"] if isinstance(each, dict)] if tools else [GENERATED_BY]
    entries = [each | GENERATED_BY if each.get("Name") == GENERATED_BY["Name"] else each for each in entries]
    new = {"Name": "MSSM+", "BIDSVersion": "1.10.0", "DatasetType": "derivative"} | old | {"GeneratedBy": entries}
    if not old and path.exists() and path.read_bytes().strip(b"\0{} \n") and not read_record(path):
        log.warning("%s is not valid JSON, so it was left as it is. Correct it, or delete it.", path)
    elif new != old:
        write_json(path, new)
    ignore = output_dir / ".bidsignore"
    lines = ignore.read_text("utf-8", "replace").splitlines() if ignore.exists() else []
    if lacking := [pattern for pattern in UNKNOWN_TO_BIDS if pattern not in lines]:
        write_text(ignore, "\n".join([*lines, *lacking, ""]))
