"""Running the command line as users do, with its time and the peak memory of all its processes."""

import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

FINISHED_BAR = re.compile(r"([A-Z][\w ]+): 100% \|.*?, (?:(\d+):)?(\d+):(\d+) so far")


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_gb: float
    log: str

    @property
    def stages(self) -> Counter:
        """Seconds by the title of each progress bar, which is shown only for work of a few seconds or more."""
        bars = FINISHED_BAR.findall(self.log)
        return Counter({title: 3600 * int(hours or 0) + 60 * int(m) + int(s) for title, hours, m, s in bars})


def command(*words: object, program: str = "mssmplus", package: Path | None = None) -> Run:
    """``package`` is a folder whose ``mssmplus_app`` is run in place of the installed one."""
    start = [sys.executable, "-m", "mssmplus_app"] if package else [Path(sys.executable).with_name(program)]
    with tempfile.TemporaryFile("w+") as log:
        started, peak = time.perf_counter(), 0
        process = subprocess.Popen([*start, *map(str, words)], cwd=package, stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error):
                parent = psutil.Process(process.pid)
                peak = max(peak, sum(each.memory_info().rss for each in (parent, *parent.children(recursive=True))))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
        seconds = time.perf_counter() - started
        log.seek(0)
        if process.returncode:
            sys.exit(log.read())
        return Run(seconds, peak / 1e9, log.read())


def group_level(folder: Path, options: str, package: Path | None = None) -> Run:
    """On ``folder/bids`` and ``folder/output``."""
    return command(folder / "bids", folder / "output", "group", *options.split(), package=package)
