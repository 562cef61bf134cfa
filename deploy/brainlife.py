"""Run the participant level on the inputs of brainlife's ``config.json``, and report in ``product.json``."""

import logging
import os
import sys
import tempfile
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import nibabel as nib
import pandas as pd

from mssmplus_app import cli
from mssmplus_app.app.arguments import existing_file, existing_folder, parse
from mssmplus_app.io.bids import read_object
from mssmplus_app.io.files import write_json, write_table
from mssmplus_app.io.formats import reading
from mssmplus_app.io.scans import LEGAL_LABEL, Scan
from mssmplus_app.messages import Exit, InputError

OUTPUT = "output"
MESSAGE_TYPES = {logging.INFO: "info", logging.WARNING: "warning", logging.ERROR: "error"}


def run() -> Exit:
    config = read_object(existing_file("config.json"))
    options = [f"--{key}={config[key]}" for key in ("space", "sampling", "model") if config.get(key)]
    options += ["--compute-lgi"] * (config.get("compute_lgi") is True)
    write_dataset(Path("bids"), config)
    with tempfile.NamedTemporaryFile("w") as licence:  # outside the task's folder, which others may see
        if key := os.environ.get("FREESURFER_LICENSE"):
            print(key, file=licence, flush=True)
            options.append(f"--fs-license-file={licence.name}")
        return cli.run(parse(["bids", OUTPUT, "participant", "--work-dir=work", *options]))


def write_dataset(folder: Path, config: dict[str, Any]) -> None:
    """A BIDS dataset of one scan, made of links to the inputs."""
    if not (config.get("t1") or config.get("freesurfer")):
        raise InputError("config.json names neither a t1 image nor a freesurfer folder.", Exit.MISSING_INPUT)
    meta = {key: value for each in config.get("_inputs", []) for key, value in (each.get("meta") or {}).items()}
    scan = Scan(label(meta.get("subject"), "sub-") or "01", label(meta.get("session"), "ses-") or None)
    stem = scan.anat_dir(folder) / f"{scan.name}_T1w"
    write_json(folder / "dataset_description.json", {"Name": "brainlife", "BIDSVersion": "1.10.0"})
    write_json(stem.with_suffix(".json"), meta)
    person = {"participant_id": scan.participant_id, "age": config.get("age"), "sex": config.get("sex")}
    write_table(folder / "participants.tsv", pd.DataFrame([person]))
    if config.get("freesurfer"):
        reconstruction = existing_folder(config["freesurfer"])
        link(folder / "derivatives/freesurfer" / scan.name, reconstruction)
    if config.get("t1"):
        link(stem.with_suffix(".nii.gz" if config["t1"].endswith(".gz") else ".nii"), existing_file(config["t1"]))
    else:
        with reading(volume := reconstruction / "mri/orig.mgz"):
            nib.save(nib.load(volume), stem.with_suffix(".nii.gz"))


def label(value: object, prefix: str) -> str:
    """brainlife's names are free text."""
    return "".join(LEGAL_LABEL.findall(str("" if value is None else value).removeprefix(prefix)))


def link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(target)


def main() -> int:
    logging.getLogger("mssmplus_app").addHandler(log := BufferingHandler(capacity=sys.maxsize))
    status = cli.as_command(run)
    # brainlife keeps product.json in its database, so it has to be small.
    messages = [{"type": MESSAGE_TYPES[each.levelno], "msg": each.getMessage()[:1000]} for each in log.buffer[-8:]]
    messages += [{"type": "success", "msg": "MSSM+ measured the scan."}] * (status == Exit.OK)
    write_json(Path("product.json"), {"brainlife": messages})
    return status


if __name__ == "__main__":
    sys.exit(main())
