"""Acts as recon-all is documented to, and copies its results from the reconstruction in $STAND_IN_SOURCE.

$STAND_IN_FAULT, such as ``fail autorecon3`` or ``hang autorecon1``, stops it halfway through a file of that stage.
Under the names bbregister and mri_convert it brings an image that needs no moving into a reconstruction.
"""

import argparse
import gzip
import os
import struct
import subprocess
import sys
from pathlib import Path

VERSION = Path(os.environ["FREESURFER_HOME"], "build-stamp.txt").read_text().split("-")[-3]
STAGES = {
    "autorecon1": ["mri/orig.mgz", "scripts/build-stamp.txt"],
    "autorecon2": ["surf/?h.sulc", "surf/?h.curv", "label/*"],
    "autorecon3": ["surf/*", "stats/*"],
}


def require(condition, message):
    if not condition:
        sys.exit(f"ERROR: {message}")


def grid(image):
    """Sizes and voxel sizes, from the NIfTI header."""
    header = gzip.decompress(Path(image).read_bytes())
    dimensions, *sizes = struct.unpack_from("<5h", header, 40)
    require(dimensions == 3 or sizes[3] == 1, "input(s) cannot have multiple frames!")
    return *sizes[:3], *struct.unpack_from("<3f", header, 80)


def begin(options, subject):
    require(len({grid(image) for image in options.i}) <= 1, "inputs have mismatched dimensions!")
    require(not any("@" in path for path in (options.sd, *options.i)), "unknown file type")
    require(VERSION < "8" or ".nii" not in options.sd, "mri_synthseg cannot write its output")
    require(Path(os.environ.get("FS_LICENSE", "")).is_file(), "FreeSurfer license file not found")
    require(not (options.i and subject.exists()), "You are trying to re-run an existing subject with new input data")
    require(options.i or (subject / "mri/orig/001.mgz").exists(), "no run data found")
    require(not list(subject.glob("scripts/IsRunning*")), "it appears that recon-all is already running")
    for part in ("mri/orig", "mri/transforms", "scripts", "surf", "label", "stats"):
        (subject / part).mkdir(parents=True, exist_ok=True)
    for marker in ("done", "error"):
        (subject / f"scripts/recon-all.{marker}").unlink(missing_ok=True)
    (subject / "scripts/IsRunning.lh+rh").write_text(f"PROCESSID {os.getpid()}\n")
    for number, image in enumerate(options.i, 1):
        (subject / f"mri/orig/{number:03}.mgz").write_bytes(Path(image).read_bytes())


def work(stage, subject, options):
    require(VERSION != "8.0.0" or options.stage != "autorecon1", f"cannot find {subject}/mri/norm.mgz")
    template = subject.with_name("fsaverage")
    require(stage != "autorecon3" or template.exists() or not template.is_symlink(), "cannot link fsaverage")
    if stage == "autorecon2":  # the repair of the topology is repeatable with one thread, as later versions see to
        (subject / "surf/lh.orig").write_bytes(os.urandom(8) if options.openmp > 1 and VERSION < "8.1" else b"repaired")
    source = Path(os.environ["STAND_IN_SOURCE"])
    if earlier := list(STAGES)[: list(STAGES).index(stage)]:
        require(list(subject.glob(STAGES[earlier[-1]][0])), f"{earlier[-1]} has not been run")
    fault, _, faulty_stage = os.environ.get("STAND_IN_FAULT", "").partition(" ")
    for original in (path for pattern in STAGES[stage] for path in sorted(source.glob(pattern))):
        target = subject / original.relative_to(source)
        if target.exists():  # it looks up to date
            continue
        target.write_bytes(original.read_bytes()[: 1000 if stage == faulty_stage else None])
        if stage == faulty_stage:
            if fault == "fill":
                print("mri_convert: No space left on device")
            if fault == "hang":
                subprocess.run(["sleep", "120"])
            return False
    return True


def coregister(program, words):
    if program == "bbregister":
        subject = Path(os.environ["SUBJECTS_DIR"], words[words.index("--s") + 1])
        require((subject / "surf/lh.white").exists() and "--T2" in words, "cannot register")
        Path(words[words.index("--lta") + 1]).touch()
        return
    import nibabel as nib

    require(Path(words[words.index("-at") + 1]).exists(), "cannot read the transform")
    like = nib.load(words[words.index("-rl") + 1])
    nib.MGHImage(nib.load(words[-2]).get_fdata(dtype="float32"), like.affine).to_filename(words[-1])


def main():
    program, line = Path(sys.argv[0]).name, " ".join(sys.argv[1:])
    with Path(os.environ["STAND_IN_CALLS"]).open("a") as calls:
        print(program, line, file=calls)
    if program != "recon-all":
        return coregister(program, sys.argv[1:])
    if "-version" in line or "-help" in line:  # anywhere, even inside a path
        sys.exit("-version" not in line)
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("-subjid", required=True)
    parser.add_argument("-sd", default=os.environ["SUBJECTS_DIR"])
    parser.add_argument("-i", action="append", default=[])
    parser.add_argument("-openmp", type=int)
    parser.add_argument("-cw256", action="store_true")
    for stage in (*STAGES, "all"):
        parser.add_argument(f"-{stage}", action="store_const", const=stage, dest="stage")
    options = parser.parse_args()
    subject = Path(options.sd, options.subjid)
    begin(options, subject)
    succeeded = all(work(stage, subject, options) for stage in STAGES if options.stage in (stage, "all"))
    (subject / "scripts/IsRunning.lh+rh").unlink()
    (subject / "scripts/recon-all.done").write_text(f"SUBJECT {options.subjid}\n" if succeeded else "1\n")
    if not succeeded:
        (subject / "scripts/recon-all.error").touch()
    return require(succeeded, "the stand-in failed halfway")


if __name__ == "__main__":
    main()
