"""The command line as a Boutiques descriptor, with the names of the BIDS execution specification."""

import argparse
from typing import Any

from mssmplus_app import __version__
from mssmplus_app.app.arguments import existing_file, existing_folder, number
from mssmplus_app.messages import Exit

RESERVED_IDS = {
    "bids_dir": "InputDataset",
    "output_dir": "OutputLocation",
    "level": "AnalysisLevel",
    "participant_label": "SubjectLabel",
    "version": "ToolVersion",
}
STATUSES = {
    Exit.SOME_FAILED: "Some scans or fits failed; the log names them, and the others are done",
    Exit.INVALID_DATASET: "BIDS_DIR is not a usable BIDS dataset",
    Exit.UNKNOWN_LEVEL: "The analysis level is unknown",
    Exit.EMPTY_SELECTION: "The labels or filters select no scan",
    Exit.USAGE: "An option is wrong, or two do not go together",
    Exit.BAD_DATA: "A file or the cohort cannot be used",
    Exit.MISSING_INPUT: "A file or folder is missing",
    Exit.CANNOT_WRITE: "A file could not be read or written",
}


def descriptor(parser: argparse.ArgumentParser) -> dict[str, Any]:
    # Positionals go first, where no option's list of values can swallow them.
    inputs = [_input(action) for action in sorted(parser._actions, key=lambda action: bool(action.option_strings))]
    return {
        "name": parser.prog,
        "description": parser.description,
        "tool-version": __version__,
        "schema-version": "0.5",
        "custom": {"BIDSAppSpecVersion": "draft"},
        "command-line": " ".join([parser.prog, *(each["value-key"] for each in inputs)]),
        "inputs": inputs,
        "output-files": [
            {"id": "Derivatives", "name": "BIDS derivatives", "path-template": "[OutputLocation]", "optional": True}
        ],
        "error-codes": [{"code": int(status), "description": text} for status, text in STATUSES.items()],
        "tags": {"domain": ["neuroinformatics", "mri"], "application-type": "bids"},
    }


def _input(action: argparse.Action) -> dict[str, Any]:
    name = RESERVED_IDS.get(action.dest, action.dest.title().replace("_", ""))
    entry: dict[str, Any] = {"id": name, "name": name, "description": action.help, "value-key": f"[{name}]"}
    if flags := [flag for flag in action.option_strings if flag.startswith("--")]:
        entry |= {"command-line-flag": flags[0], "optional": True}
    if action.nargs == 0:
        entry["type"] = "Flag"
    elif isinstance(kind := action.type, number):
        entry |= {"type": "Number", "integer": kind.kind is int, "minimum": kind.low, "maximum": kind.high}
    else:
        entry["type"] = "File" if kind in (existing_file, existing_folder) else "String"
    if action.nargs == "+":
        entry |= {"list": True, "min-list-entries": 1}
    elif action.nargs:
        entry |= {"list": True, "min-list-entries": action.nargs, "max-list-entries": action.nargs}
    if action.choices:
        entry["value-choices"] = list(action.choices)
    return entry
