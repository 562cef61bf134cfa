"""The ``mssmplus-demo`` command."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from mssmplus_app.app.arguments import Parser, number
from mssmplus_app.cli import as_command
from mssmplus_app.messages import Exit


def main(arguments: Sequence[str] | None = None) -> int:
    return as_command(lambda: run(**vars(build_parser().parse_args(arguments))))


def build_parser() -> Parser:
    parser = Parser(
        prog="mssmplus-demo",
        description="Write a synthetic BIDS dataset with a disease of known place and strength. Needs no FreeSurfer.",
    )
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder, or an earlier demo's")
    for flag, kind, default, text in (
        ("--people", number(int, 1, 10_000), 80, "how many people"),
        ("--effect", number(float, 0, 10), 1.0, "strength of the disease; 0 for none"),
        ("--seed", number(int, 0, 2**32), 0, "which people are drawn"),
    ):
        parser.add_argument(flag, type=kind, default=default, metavar="N", help=f"{text} (default {default})")
    return parser


def run(folder: Path, people: int, effect: float, seed: int) -> Exit:
    # Imported here so that --help waits for no library.
    from mssmplus_app.demo.dataset import write_dataset
    from mssmplus_app.demo.simulation import Scenario

    write_dataset(folder.absolute(), Scenario(people=people, effect=effect, seed=seed))
    command = shlex.join(["mssmplus", str(folder), str(folder / "derivatives/mssmplus")])
    print(f"Wrote {people} synthetic people to {folder}. Analyse them with:\n")
    print(f"  {command} participant --space fsaverage5\n  {command} group")
    return Exit.OK
