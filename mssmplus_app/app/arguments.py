"""The command line's grammar, which turns arguments into ``Settings`` and describes itself for Boutiques."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, NoReturn

from mssmplus_app import __version__
from mssmplus_app.app.settings import ANALYSES, DEFAULT_ANALYSES, Settings
from mssmplus_app.features import FAMILIES
from mssmplus_app.messages import Exit, InputError
from mssmplus_app.options import DEFAULT_MODELS, Choice, Number, existing_file, existing_folder
from mssmplus_app.recipes import MODELS

LEVELS = {"participant": "participant", "subject": "participant", "group": "group", "dataset": "group"}
FIELDS = {each.name: each for each in fields(Settings)}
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
Add = Callable[..., None]


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        status = Exit.UNKNOWN_LEVEL if message.startswith("argument level") else Exit.USAGE
        raise InputError(f"{message}. See {self.prog} --help.", status)


class PrintDescriptor(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        print(json.dumps(descriptor(parser), indent=2))
        parser.exit()


def parse(arguments: Sequence[str] | None = None) -> Settings:
    """Read a command line (by default the process's own); flags take hyphens or underscores."""
    words = sys.argv[1:] if arguments is None else arguments
    hyphenated = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), str(word)) for word in words]
    given = vars(build_parser().parse_args(hyphenated))
    given["level"] = LEVELS[given["level"]]
    return Settings(**given)


def build_parser() -> Parser:
    parser = Parser(
        prog="mssmplus",
        usage="%(prog)s BIDS_DIR OUTPUT_DIR {participant,group} [options]",
        description="Measure cortical contrast, thickness and folding; map and detect Alzheimer's disease.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument(
        "bids_dir", metavar="BIDS_DIR", help="the BIDS dataset, or a folder of reconstructions; it is never written to"
    )
    parser.add_argument("output_dir", metavar="OUTPUT_DIR", help="where the derivatives go")
    parser.add_argument(
        "level", choices=LEVELS, metavar="level", help="participant (or subject): features; group (or dataset): results"
    )
    parser.add_argument("--version", action="version", version=f"mssmplus {__version__}", help="show the version")
    parser.add_argument("--bids-exec-spec", action=PrintDescriptor, nargs=0, help="print the Boutiques descriptor")
    for title, add_options in {
        "both levels": _shared_options,
        "resources": _resource_options,
        "participant level": _participant_options,
        "group level: the question": _question_options,
        "group level: who takes part": _cohort_options,
        "group level: what is computed": _analysis_options,
        "group level: maps": _map_options,
        "group level: prediction": _model_options,
    }.items():
        add_options(_adder(parser.add_argument_group(title)))
    return parser


def reader_of(action: argparse.Action) -> Any:
    """What checks and converts an option's values."""
    return FIELDS[action.dest].metadata.get("read") if action.dest in FIELDS else action.type


def _adder(group: Any) -> Add:
    def add(flags: str, help: str, metavar: str | tuple[str, ...] | None = None, **options: Any) -> None:
        """The option's field of ``Settings`` gives its default, its choices and how many values it takes."""
        field = FIELDS[flags.split()[0][2:].replace("-", "_")]
        if field.default is False:
            group.add_argument(flags, help=help, action="store_true")
            return
        if isinstance(read := field.metadata["read"], Choice):
            options["choices"] = read.values
        if field.metadata["many"]:
            options.setdefault("nargs", len(metavar) if isinstance(metavar, tuple) else "+")
        if field.default:
            help += f" (default: {' '.join(field.default) if isinstance(field.default, tuple) else field.default})"
        group.add_argument(*flags.split(), help=help, metavar=metavar, **options)

    return add


# fmt: off
def _shared_options(add: Add) -> None:
    add("--participant-label", "labels, with or without sub-, or a file of them", "LABEL", action="extend")
    add("--session-label", "labels, with or without ses-", "LABEL", action="extend")
    add("--fs-subjects-dir", "existing reconstructions (FreeSurfer's SUBJECTS_DIR), which are never written to "
        "(default: BIDS_DIR/derivatives/freesurfer, then fMRIPrep's places)", "DIR")
    add("--space", "template mesh (default: fsaverage; the group level takes the one it finds)")
    add("--phenotype", "tables (TSV, CSV or .xlsx) whose values override the dataset's own", "FILE", action="extend")
    add("--column", "the column that holds age, sex, diagnosis, vendor, site, the person or the visit, when its name "
        "is unusual", "NAME=COLUMN", nargs="+", action="extend")
    add("--model", "apply this saved model; nothing is trained", "DIR")
    add("--dry-run", "say who would be used, who not and why, and the time, memory and disk needed")


def _resource_options(add: Add) -> None:
    add("--nprocs --n-cpus", "processors (default: those allocated)", "N")
    add("--mem-gb", "peak memory of all processes together (default: nine tenths of what is allocated)", "GB")
    add("--work-dir -w", "resumable intermediate files (default: OUTPUT_DIR/work)", "DIR")
    add("--device", "where networks run: auto, cpu, cuda or cuda:N")
    add("--use-plugin", "YAML file with a nipype plugin and plugin_args, to send scans and fits to a cluster", "FILE")


def _participant_options(add: Add) -> None:
    add("--fs-license-file", "FreeSurfer licence, needed only for recon-all", "FILE")
    add("--bids-filter-file", "JSON file that says which T1w images to use", "FILE")
    add("--sampling", "how intensities are read between voxel centres")
    add("--compute-lgi", "compute local gyrification, without MATLAB")
    add("--coregister", "when recon-all runs here, also align the session's T2w or FLAIR image to the T1w, for the "
        "features gwct2 and gwcflair; the surfaces do not change", "IMAGE")


def _question_options(add: Add) -> None:
    add("--groups", "compare two groups, each a diagnosis, a comma list of diagnoses or a condition such as "
        "'AV45>1.11' (default: AD CN; with --model, the groups that it was trained on)", ("CASE", "CONTROL"))
    add("--outcome", "map and predict this number, such as MMSE or age, in people of any diagnosis", "COLUMN")
    add("--trend", "map and predict three or more ordered diagnoses, such as CN MCI AD, as 0, 1, 2", "DIAGNOSIS")
    add("--converts", "among people who start as FROM, compare those who become TO with those who do not",
        ("FROM", "TO"))
    add("--within", "the time limit of --converts (default: 3)", "YEARS")
    add("--interaction", "map how the effect depends on this column, a number or two categories", "COLUMN")
    add("--change", "ask the question of each person's yearly change over their visits")


def _cohort_options(add: Add) -> None:
    add("--where", "use only scans that meet every condition, such as site=2,11 or 'MMSE>=20'", "CONDITION",
        action="extend")
    add("--exclude", "people or scans to leave out: a list, or an earlier cohort.tsv", "FILE")
    add("--min-age", "youngest age analysed", "YEARS")
    add("--max-age", "oldest age analysed", "YEARS")
    add("--holdout", "keep the people who meet this condition for one external test", "CONDITION")


def _analysis_options(add: Add) -> None:
    add("--name", "folder of this analysis (default: made from the question, such as ADvsCN)")
    add("--analyses", f"any of {', '.join(ANALYSES)} (default: {' '.join(DEFAULT_ANALYSES)})", "ANALYSIS")
    add("--features", f"mssmplus, mssm, or families joined by + from {', '.join(FAMILIES)}", "SET")
    add("--covariates", "columns that are held equal, or none (default: age, sex, vendor, site, field strength and "
        "software, where they are known and vary)", "COLUMN")
    add("--age-degree", "polynomial degree of the age model and the age covariate; 0 uses no age model and a linear "
        "covariate", "N")
    add("--harmonize", "remove differences between the values of this column with ComBat", "COLUMN")
    add("--atlas", "regions of the tables: one of the template's atlases, such as aparc.a2009s, or your own .annot or "
        "GIFTI label files on the template", "NAME_OR_FILE")
    add("--describe", "further columns for the table of the cohort", "COLUMN")
    add("--adapt", "with --model: write a copy that knows this site, from its controls")
    add("--protocol", "published repeats the paper's order, whose figures are optimistic")
    add("--seed", "for folds, permutations and networks (default: 0)", "N")


def _map_options(add: Add) -> None:
    add("--fwhm", "width of the smoothing kernel", "MM")
    add("--permutations", "random relabellings that the p-values come from", "N")
    add("--correction", "correct for the many vertices by cluster size, or by threshold-free cluster enhancement")
    add("--cluster-p", "cluster-forming threshold", "P")
    add("--alpha", "error rate of the corrections", "P")


def _model_options(add: Add) -> None:
    add("--models", f"any of {', '.join(MODELS)} (default: {' '.join(DEFAULT_MODELS)})", "MODEL", choices=MODELS)
    add("--baseline", "what a clinic already knows beside the covariates, or none (default: hippocampus, when nearly "
        "all scans have it)", "COLUMN")
    add("--subgroups", "give scores within each value of these columns, beside sex, vendor and age", "COLUMN")
    add("--leave-out", "score each value of this column with a model that saw none of it", "COLUMN")
    add("--prevalence", "share of cases at which predictive values are given (default: the cohort's)", "SHARE")
    add("--supervertices", "patches in a hemisphere (default: 1280; 320 on fsaverage6, 80 on fsaverage5)", "N")
    add("--supervertex-method", "how patches are cut (default: partition; bfs with --protocol published)")
    add("--folds", "cross-validation folds", "N")
    add("--config", "TOML file with PLS, network and training settings", "FILE")
# fmt: on


def descriptor(parser: argparse.ArgumentParser) -> dict[str, Any]:
    """The command line for Boutiques, with the names of the BIDS execution specification."""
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
    elif isinstance(kind := reader_of(action), Number):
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
