"""The ``mssmplus-demo`` command."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mssmplus_app.app.arguments import Parser
from mssmplus_app.cli import as_command
from mssmplus_app.demo import DISEASES
from mssmplus_app.messages import Exit
from mssmplus_app.options import Number

# Each is the field of that name of a Scenario.
NUMBERS = (
    ("--people", "N", Number(int, 1, 10_000), 80, "how many people there are"),
    ("--effect", "SIZE", Number(float, 0, 10), 2.0, "the strength of the disease; 0 for none"),
    ("--sites", "N", Number(int, 1, 99), 3, "how many sites there are, each with one scanner"),
    ("--mci-share", "SHARE", Number(float, 0, 0.6), 0.0, "the share of people who have MCI; 0.4 have AD"),
    ("--visits", "N", Number(int, 1, 20), 1, "the most visits of one person, about a year apart"),
    ("--yearly-change", "SHARE", Number(float, 0, 2), 0.15, "how much AD grows in a year, as a share of --effect"),
    ("--converters", "SHARE", Number(float, 0, 1), 0.4, "the share of people with MCI who get AD within 3.5 years"),
    ("--scanner-change", "SHARE", Number(float, 0, 1), 0.0, "the share of people whose scanner changes between visits"),
    ("--apoe-effect", "SHARE", Number(float, 0, 10), 0.0, "how much stronger the disease is in carriers of APOE4"),
    ("--seed", "N", Number(int, 0, 2**32), 0, "which people are drawn"),
)


def main(arguments: Sequence[str] | None = None) -> int:
    return as_command(lambda: run(**vars(build_parser().parse_args(arguments))))


def build_parser() -> Parser:
    parser = Parser(
        prog="mssmplus-demo",
        description="Write a synthetic BIDS dataset with a disease of known place and strength. Needs no FreeSurfer.",
    )
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder, or an earlier demo's")
    for flag, metavar, kind, default, text in NUMBERS:
        parser.add_argument(flag, type=kind, default=default, metavar=metavar, help=f"{text} (default {default})")
    parser.add_argument("--disease", choices=DISEASES, default="focal", help="the disease's pattern (default focal)")
    parser.add_argument(
        "--images", nargs="+", choices=("T2w", "FLAIR"), default=[], help="further images of each scan, beside the T1w"
    )
    return parser


def run(folder: Path, images: Sequence[str], **scenario: Any) -> Exit:
    # Imported here so that --help waits for no library.
    from mssmplus_app.demo.dataset import write_dataset
    from mssmplus_app.demo.simulation import Scenario

    simulation = write_dataset(folder.absolute(), Scenario(**scenario), images)
    command = shlex.join(["mssmplus", str(folder), str(folder / "derivatives/mssmplus")])
    scans = f" with {len(simulation.scans):,} scans" if scenario["visits"] > 1 else ""
    print(f"Wrote {len(simulation.people):,} synthetic people{scans} to {folder}. Analyse them with:\n")
    print(f"  {command} participant --space fsaverage5\n  {command} group")
    return Exit.OK
