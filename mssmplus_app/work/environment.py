"""The process's settings: the libraries stay off the network, and out of a home folder that may not exist."""

import atexit
import gc
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

PRECOMPILED = Path(sys.prefix, "share/mssmplus/numba")  # only an image has it, from deploy/precompile.py
# The levels of x86-64 for which it holds loops, best first, with the flags that a processor needs for each.
PROCESSORS = {
    "x86-64-v4": {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
    "x86-64-v3": {"avx2", "bmi1", "bmi2", "f16c", "fma", "movbe"},
}


def isolate() -> None:
    """Call before importing torch, nipype, numba, matplotlib or templateflow. Workers inherit the result."""
    os.environ.update(NO_ET="1", NIPYPE_NO_ET="1", MPLBACKEND="agg")
    os.environ.setdefault("LOGNAME", str(os.getuid()))  # torch and nipype ask for a user name
    # By default an OpenMP thread spins for milliseconds, which makes all ten times slower once a core is shared.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    cache = _private_cache()
    if PRECOMPILED.is_dir() and not {"NUMBA_CACHE_DIR", "NUMBA_CPU_NAME"} & os.environ.keys():
        os.environ.update(_use_precompiled(cache))
    for variable in ("NUMBA_CACHE_DIR", "MPLCONFIGDIR", "NIPYPE_CONFIG_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ.setdefault(variable, str(cache / variable.lower()))
    if not os.access(os.environ.get("HOME", ""), os.R_OK | os.X_OK):
        os.environ["HOME"] = str(cache)  # pybids cannot even be imported without one
    if not os.access(Path.home(), os.W_OK) and not (Path.home() / ".cache/templateflow").is_dir():
        os.environ.setdefault("TEMPLATEFLOW_HOME", str(cache / "templateflow"))


def end_quickly() -> None:
    """For a process of our own. At its end, Python would spend half a second looking for cycles in the libraries."""
    atexit.register(gc.freeze)
    gc.set_threshold(20_000)  # importing them would start hundreds of such searches


@contextmanager
def without_compiler() -> Iterator[None]:
    """Let numba fetch loops from its cache without first importing its compiler, which takes longer than a scan.

    Plain loops over arrays need only numba's runtime. A loop that is not in the cache is compiled as always.
    """
    from numba.core.caching import Cache
    from numba.core.runtime import rtsys

    def load_overload(cache: Any, signature: Any, context: Any) -> Any:
        context.refresh = lambda: rtsys.initialize(context)
        try:
            return original(cache, signature, context)
        finally:
            del context.refresh

    original, Cache.load_overload = Cache.load_overload, load_overload  # type: ignore[method-assign]
    try:
        yield
    finally:
        Cache.load_overload = original  # type: ignore[method-assign]


def compile_for(processor: str, cache: Path) -> dict[str, str]:
    """numba's variables. By default its cache suits only the very model of processor that filled it."""
    return {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(cache)}


def _use_precompiled(cache: Path) -> dict[str, str]:
    """The loops are copied, because numba reads no cache that it cannot write to."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    if not (processor := next((name for name, needed in PROCESSORS.items() if needed <= flags), None)):
        return {}
    own = cache / f"{processor}-{PRECOMPILED.stat().st_mtime_ns}"  # another image may share this machine
    if not own.exists():
        with tempfile.TemporaryDirectory(dir=cache) as draft, suppress(OSError):  # another job may be first
            Path(shutil.copytree(PRECOMPILED / processor, Path(draft, processor))).rename(own)
    return compile_for(processor, own)


def _private_cache() -> Path:
    try:
        temporary = tempfile.gettempdir()
    except FileNotFoundError:  # docker run --read-only leaves only this folder writable
        temporary = os.environ["TMPDIR"] = "/dev/shm"
    folder = Path(temporary, f"mssmplus-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    # numba runs what it finds in its cache, so a folder that someone else made is never used.
    return folder if folder.lstat().st_uid == os.getuid() else Path(tempfile.mkdtemp(prefix="mssmplus-"))
