"""The command line's grammar: arguments become one frozen ``Settings``."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from mssmplus_app import __version__
from mssmplus_app.app.settings import ANALYSES, DEFAULT_COVARIATES, DEFAULT_MODELS, Settings
from mssmplus_app.features import FAMILIES, SPACES, FeatureSet
from mssmplus_app.messages import Exit, InputError
from mssmplus_app.models.recipes import MODELS

LEVELS = {"participant": "participant", "subject": "participant", "group": "group", "dataset": "group"}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        status = Exit.UNKNOWN_LEVEL if message.startswith("argument level") else Exit.USAGE
        raise InputError(f"{message}. See {self.prog} --help.", status)


class PrintDescriptor(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from mssmplus_app.app.descriptor import descriptor

        print(json.dumps(descriptor(parser), indent=2))
        parser.exit()


def parse(arguments: Sequence[str] | None = None) -> Settings:
    """Read a command line (by default the process's own); flags take hyphens or underscores."""
    words = sys.argv[1:] if arguments is None else arguments
    hyphenated = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), str(word)) for word in words]
    given = vars(build_parser().parse_args(hyphenated))
    given["level"] = LEVELS[given["level"]]
    if "column" in given:
        given["column"] = {name.lower(): column for name, column in given["column"]}
    if "groups" in given:
        given["groups"] = tuple(given["groups"])
    elif "model" in given:
        from mssmplus_app.models.card import describe_model  # with pandas, which --help need not wait for

        given["groups"] = tuple(describe_model(given["model"])["Card"]["Population"]["Groups"])
    if [name.lower() for name in given.get("covariates", [])] == ["none"]:
        given["covariates"] = ()
    given |= {name: tuple(dict.fromkeys(value)) for name, value in given.items() if isinstance(value, list)}
    settings = Settings(**given)
    _check_combinations(settings)
    return settings


def _check_combinations(settings: Settings) -> None:
    faults = {
        "--adapt needs the --model to adapt.": settings.adapt and not settings.model,
        "OUTPUT_DIR is BIDS_DIR itself. Choose another folder, such as BIDS_DIR/derivatives/mssmplus.": (
            settings.output_dir.resolve() == settings.bids_dir.resolve()
        ),
        "--protocol published fits on everyone, so it cannot keep a --holdout, and it does not --harmonize.": (
            settings.published and bool(settings.holdout or settings.harmonize)
        ),
        "--permutations is too small for any p-value to reach --alpha or --cluster-p.": (
            (settings.permutations + 1) * min(settings.alpha, settings.cluster_p) < 1
        ),
    }
    for message, holds in faults.items():
        if holds:
            raise InputError(message, Exit.USAGE)


def build_parser() -> Parser:
    parser = Parser(
        prog="mssmplus",
        usage="%(prog)s BIDS_DIR OUTPUT_DIR {participant,group} [options]",
        description="Measure cortical contrast, thickness and folding; map and detect Alzheimer's disease.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("bids_dir", type=existing_folder, metavar="BIDS_DIR", help="the BIDS dataset; never written to")
    parser.add_argument("output_dir", type=absolute_path, metavar="OUTPUT_DIR", help="where the derivatives go")
    parser.add_argument(
        "level", choices=LEVELS, metavar="level", help="participant (or subject): features; group (or dataset): results"
    )
    parser.add_argument("--version", action="version", version=f"mssmplus {__version__}", help="show the version")
    parser.add_argument("--bids-exec-spec", action=PrintDescriptor, nargs=0, help="print the Boutiques descriptor")
    for title, add_options in {
        "both levels": _shared_options,
        "resources": _resource_options,
        "participant level": _participant_options,
        "group level: who": _cohort_options,
        "group level: what": _analysis_options,
        "group level: maps": _map_options,
        "group level: classification": _classification_options,
    }.items():
        add_options(_adder(parser.add_argument_group(title)))
    return parser


Add = Callable[..., None]


def _adder(group: Any) -> Add:
    def add(flags: str, help: str, **options: Any) -> None:
        action = group.add_argument(*flags.split(), help=help, **options)
        default = getattr(Settings, action.dest, None)
        if default and action.nargs != 0:
            values = default if isinstance(default, tuple) else (default,)
            action.help += f" (default: {' '.join(str(getattr(value, 'name', value)) for value in values)})"

    return add


# fmt: off
def _shared_options(add: Add) -> None:
    add("--participant-label", "labels, with or without sub-, or a file of them", nargs="+", action="extend",
        metavar="LABEL")
    add("--session-label", "labels, with or without ses-", nargs="+", action="extend", metavar="LABEL")
    add("--fs-subjects-dir", "existing reconstructions, never written to (default: BIDS_DIR/derivatives/freesurfer, "
        "then fMRIPrep's places)", type=existing_folder, metavar="DIR")
    add("--space", "template mesh (default: fsaverage; the group level takes the one it finds)", choices=SPACES)
    add("--phenotype", "a table that overrides the dataset's own", type=existing_file, metavar="FILE")
    add("--column", "where age, sex, vendor or diagnosis is, when its name is unusual; repeatable", type=assignment,
        nargs="+", action="extend", metavar="NAME=COLUMN")
    add("--model", "apply this saved model; nothing is trained", type=existing_folder, metavar="DIR")
    add("--dry-run", "say who would be used, who not and why, and the time, memory and disk needed",
        action="store_true")


def _resource_options(add: Add) -> None:
    add("--nprocs --n-cpus", "processors (default: those allocated)", type=number(int, 1, 4096), metavar="N")
    add("--mem-gb", "peak memory of all processes together (default: nine tenths of what is allocated)",
        type=number(float, 1, 100_000), metavar="GB")
    add("--work-dir -w", "resumable intermediate files (default: OUTPUT_DIR/work)", type=absolute_path, metavar="DIR")
    add("--device", "auto, cpu, cuda or cuda:N", type=device)
    add("--use-plugin", "YAML file with a nipype plugin and plugin_args, to send scans and fits to a cluster",
        type=existing_file, metavar="FILE")


def _participant_options(add: Add) -> None:
    add("--fs-license-file", "FreeSurfer licence, needed only for recon-all", type=existing_file, metavar="FILE")
    add("--bids-filter-file", "JSON file that says which T1w images to use", type=existing_file, metavar="FILE")
    add("--sampling", "how intensities are read between voxel centres", choices=("trilinear", "nearest"))
    add("--compute-lgi", "compute local gyrification, without MATLAB", action="store_true")


def _cohort_options(add: Add) -> None:
    add("--groups", "values of diagnosis, each one or a comma list; with --model, those that it was trained on unless "
        "others are given", nargs=2, metavar=("CASE", "CONTROL"))
    add("--exclude", "people or scans to leave out: a list, or an earlier cohort.tsv", type=existing_file,
        metavar="FILE")
    add("--min-age", "youngest age analysed", type=number(float, 0, 130), metavar="YEARS")
    add("--max-age", "oldest age analysed", type=number(float, 0, 130), metavar="YEARS")
    add("--holdout", "keep these people for one external test", type=assignment, metavar="COLUMN=VALUE")


def _analysis_options(add: Add) -> None:
    add("--name", "folder of this analysis (default: <case>vs<control>)", type=folder_name)
    add("--analyses", f"any of {', '.join(ANALYSES)}", nargs="+", choices=ANALYSES, metavar="ANALYSIS")
    add("--features", f"mssmplus, mssm, or families joined by + from {', '.join(FAMILIES)}", nargs="+",
        type=FeatureSet.parse, metavar="SET")
    add("--covariates", f"columns held equal between the groups, or none (default: {' '.join(DEFAULT_COVARIATES)}, "
        "those that are present)", nargs="+", metavar="COLUMN")
    add("--age-degree", "polynomial degree of the age model and the age covariate; 0 uses no age model and a linear "
        "covariate", type=number(int, 0, 4), metavar="N")
    add("--harmonize", "remove differences between the values of this column with ComBat", metavar="COLUMN")
    add("--adapt", "with --model: write a copy that knows this site, from its controls", action="store_true")
    add("--protocol", "published repeats the paper's order, whose figures are optimistic",
        choices=("nested", "published"))
    add("--seed", "for folds, permutations and networks (default: 0)", type=number(int, 0, 2**31 - 1), metavar="N")


def _map_options(add: Add) -> None:
    add("--fwhm", "width of the smoothing kernel", type=number(float, 0, 50), metavar="MM")
    add("--permutations", "random relabellings that the p-values come from", type=number(int, 19, 200_000), metavar="N")
    add("--cluster-p", "cluster-forming threshold", type=number(float, 1e-5, 0.1), metavar="P")
    add("--alpha", "error rate of the cluster and FDR corrections", type=number(float, 1e-5, 0.5), metavar="P")


def _classification_options(add: Add) -> None:
    add("--models", f"any of {', '.join(MODELS)} (default: {' '.join(DEFAULT_MODELS)})", nargs="+", choices=MODELS,
        metavar="MODEL")
    add("--supervertices", "patches in a hemisphere (default: 1280; 320 on fsaverage6, 80 on fsaverage5)",
        type=number(int, 2, 5120), metavar="N")
    add("--supervertex-method", "how patches are cut (default: partition; bfs with --protocol published)",
        choices=("partition", "bfs"))
    add("--folds", "cross-validation folds", type=number(int, 2, 20), metavar="N")
    add("--config", "TOML file with PLS, network and training settings", type=existing_file, metavar="FILE")
# fmt: on


def absolute_path(text: str) -> Path:
    return Path(text).absolute()


def existing_folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise InputError(f"There is no folder {text}. In a container, give the mounted path.", Exit.MISSING_INPUT)
    return absolute_path(text)


def existing_file(text: str) -> Path:
    if not Path(text).is_file():
        raise InputError(f"There is no file {text}. In a container, give the mounted path.", Exit.MISSING_INPUT)
    return absolute_path(text)


@dataclass(frozen=True)
class number:
    """An argument type, like ``int``, with bounds."""

    kind: type
    low: float
    high: float

    def __call__(self, text: str) -> float:
        with suppress(ValueError):
            if self.low <= (value := self.kind(text)) <= self.high:
                return value
        raise argparse.ArgumentTypeError(f"{text} is not {self}")

    def __str__(self) -> str:
        return f"a {'whole ' * (self.kind is int)}number between {self.low} and {self.high}"


def assignment(text: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in text.partition("="))
    if not name or not value:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, value


def folder_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]{0,99}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is no folder name: use letters, digits and . _ + -")
    return text


def device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is none of auto, cpu, cuda, cuda:N")
    return text
