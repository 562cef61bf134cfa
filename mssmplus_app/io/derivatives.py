"""The names and sidecars of the participant level's files."""

from pathlib import Path
from typing import Any

from mssmplus_app import __version__
from mssmplus_app.features import FAMILIES
from mssmplus_app.io.files import read_json, write_json, write_text
from mssmplus_app.io.scans import Scan

FORMAT_VERSION = 1
DEMO_NAME = "MSSM+ synthetic demo"
GENERATED_BY = {"Name": "MSSM+", "Version": __version__}
SUFFIXES = dict.fromkeys([*(family.file_ending.rpartition("_")[2] for family in FAMILIES.values()), "prediction"])
UNKNOWN_TO_BIDS = ("*.html", "group", "work", *(f"*_{suffix}.*" for suffix in SUFFIXES))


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
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def other_generator(output_dir: Path) -> str | None:
    """The tool whose results the folder holds, if that is not MSSM+."""
    try:
        name = read_record(output_dir / "dataset_description.json")["GeneratedBy"][0]["Name"]
    except (LookupError, TypeError):
        return None
    return None if name == GENERATED_BY["Name"] else name


def describe_output(output_dir: Path) -> None:
    """Make the output folder a BIDS derivative dataset, unless another tool has."""
    if other_generator(output_dir):
        return
    description = {"Name": "MSSM+", "BIDSVersion": "1.10.0", "DatasetType": "derivative", "GeneratedBy": [GENERATED_BY]}
    write_json(output_dir / "dataset_description.json", description)
    write_text(output_dir / ".bidsignore", "\n".join(UNKNOWN_TO_BIDS) + "\n")
