"""The time, memory and disk that jobs need."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mssmplus_app.jobs.dispatch import RESERVED_GB, count_workers
from mssmplus_app.phrases import count
from mssmplus_app.resources import GB, Resources

START_S = 3.0


@dataclass(frozen=True)
class Cost:
    """Of one job, on its share of the processors."""

    seconds: float
    memory_gb: float
    disk_gb: float

    def repeated(self, times: float) -> "Cost":
        return Cost(times * self.seconds, self.memory_gb, times * self.disk_gb)


def describe(
    stages: Sequence[Sequence[Cost]], resources: Resources, output_dir: Path, reserved_gb: float = RESERVED_GB
) -> str:
    """The needs of stages that run one after the other. ``reserved_gb`` is for the process that waits for workers."""
    seconds, memory_gb = START_S, reserved_gb
    for jobs in filter(None, stages):
        each_gb = max(job.memory_gb for job in jobs)
        workers = count_workers(resources, len(jobs), each_gb, reserved_gb)
        seconds += sum(job.seconds for job in jobs) / workers
        memory_gb = max(memory_gb, reserved_gb + workers * each_gb if workers > 1 else each_gb)
    disk_gb = sum(job.disk_gb for jobs in stages for job in jobs)
    length, unit = (3600, "hours") if seconds > 7200 else (60, "minutes") if seconds > 120 else (1, "seconds")
    return (
        f"Needs about {seconds / length:.0f} {unit} on {count(resources.cpus, 'processor')}, "
        f"{memory_gb:.1f} GB of memory ({resources.memory_gb:.1f} allowed) "
        f"and {disk_gb:.2f} GB of disk ({free_disk_gb(output_dir):.0f} free)."
    )


def free_disk_gb(folder: Path) -> float:
    return shutil.disk_usage(next(filter(Path.exists, (folder, *folder.parents)))).free / GB
