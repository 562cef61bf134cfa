"""Repeat the side-by-side figures of docs/speed.md. The machine should be otherwise idle."""

import os
import subprocess
import sys
from pathlib import Path


def run(script: str, *arguments: object) -> None:
    print(f"\n## {script}\n", flush=True)
    subprocess.run([sys.executable, Path(__file__).with_name(script), *map(str, arguments)], check=True)


def main() -> None:
    fsaverage = Path(os.environ.get("FSAVERAGE") or Path(os.environ.get("FREESURFER_HOME", ""), "subjects/fsaverage"))
    if not fsaverage.is_dir():
        sys.exit("Set FSAVERAGE to FreeSurfer's fsaverage folder, or set FREESURFER_HOME.")
    run("statistics_speed.py", fsaverage)
    run("training_speed.py", fsaverage)
    run("every_function.py", fsaverage)
    run("tables.py")
    run("every_command.py")
    if data := os.environ.get("REAL_DATA"):
        run("participant.py", data)
    else:
        print("\nSet REAL_DATA to time the participant level too; benchmarks/participant.py says what it needs.")
    if scratch := os.environ.get("BENCH_DIR"):
        run("paper_size.py", fsaverage, Path(scratch, "mssmplus-bench"))
        if release := os.environ.get("RELEASE"):
            run("against_release.py", release, fsaverage, Path(scratch, "mssmplus-bench"))
    else:
        print("\nSet BENCH_DIR to a folder with 75 GB free to run the paper's size too.")


if __name__ == "__main__":
    main()
