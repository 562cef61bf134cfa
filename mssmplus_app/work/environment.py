"""The process's settings: the libraries stay off the network, and out of a home folder that may not exist."""

import atexit
import gc
import os
import tempfile
from pathlib import Path


def isolate() -> None:
    """Call before importing torch, nipype, numba, matplotlib or templateflow. Workers inherit the result."""
    os.environ.update(NO_ET="1", NIPYPE_NO_ET="1", MPLBACKEND="agg")
    os.environ.setdefault("LOGNAME", str(os.getuid()))  # torch and nipype ask for a user name
    # By default an OpenMP thread spins for milliseconds, which makes all ten times slower once a core is shared.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    cache = _private_cache()
    for variable in ("NUMBA_CACHE_DIR", "MPLCONFIGDIR", "NIPYPE_CONFIG_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ.setdefault(variable, str(cache / variable.lower()))
    if not os.access(os.environ.get("HOME", ""), os.R_OK | os.X_OK):
        os.environ["HOME"] = str(cache)  # pybids cannot even be imported without one
    if not os.access(Path.home(), os.W_OK) and not (Path.home() / ".cache/templateflow").is_dir():
        os.environ.setdefault("TEMPLATEFLOW_HOME", str(cache / "templateflow"))


def end_quickly() -> None:
    """For a process of our own. At its end, Python would spend half a second looking for cycles in the libraries."""
    atexit.register(gc.freeze)


def _private_cache() -> Path:
    try:
        temporary = tempfile.gettempdir()
    except FileNotFoundError:  # docker run --read-only leaves only this folder writable
        temporary = os.environ["TMPDIR"] = "/dev/shm"
    folder = Path(temporary, f"mssmplus-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    # numba runs what it finds in its cache, so a folder that someone else made is never used.
    return folder if folder.lstat().st_uid == os.getuid() else Path(tempfile.mkdtemp(prefix="mssmplus-"))
