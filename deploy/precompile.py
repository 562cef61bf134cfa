"""Compile numba's loops while an image is built, so that a new container does not compile them again.

A small study shows which loops are called with which types. Each is then compiled for every kind of processor that
``work/environment.py`` knows, which the building machine need not be.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from mssmplus_app import cli
from mssmplus_app.work.environment import PRECOMPILED, PROCESSORS, compile_for, isolate

STUDY = (
    "participant --space fsaverage5",
    "participant --space fsaverage5 --participant-label 001 --compute-lgi",
    "group --models linear --permutations 199",
    "group --analyses maps --permutations 199 --correction tfce --name tfce",
    "participant --participant-label 001 --model out/group/ADvsCN/models/mssmplus_linear",
)


def run_study() -> None:
    from mssmplus_app.demo.dataset import write_dataset
    from mssmplus_app.demo.simulation import Scenario

    write_dataset(Path("bids"), Scenario(people=24))
    for command in STUDY:
        if status := cli.main(["bids", "out", *command.split(), "--nprocs", "1"]):  # one process sees all the loops
            sys.exit(status)


def called_loops() -> dict[tuple[str, str], list]:
    """The types of their arguments, by each loop's module and name."""
    from numba.extending import is_jitted

    ours = {name: module for name, module in sys.modules.items() if name.startswith("mssmplus_app.")}
    loops = ((home, name, each) for home, module in ours.items() for name, each in vars(module).items())
    return {(home, name): each.signatures for home, name, each in loops if is_jitted(each)}


def compile_loops(listed: Path) -> None:
    for (home, name), signatures in pickle.loads(listed.read_bytes()).items():
        for signature in signatures:
            getattr(import_module(home), name).compile(signature)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["TMPDIR"] = tempfile.tempdir = scratch  # the study's own caches stay out of the image
        isolate()
        run_study()
        Path("loops.pickle").write_bytes(pickle.dumps(called_loops()))
        for processor in PROCESSORS:
            variables = compile_for(processor, PRECOMPILED / processor)
            subprocess.run([sys.executable, __file__, "loops.pickle"], env=os.environ | variables, check=True)


if __name__ == "__main__":
    compile_loops(Path(sys.argv[1])) if sys.argv[1:] else main()
