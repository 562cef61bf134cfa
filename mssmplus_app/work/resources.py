"""The processors, memory and disk that a run may use, and what its jobs need of them."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import joblib
import psutil

from mssmplus_app.messages import Exit, InputError, count

GB = 10**9
START_S = 3.0  # to import torch and pandas
PROCESS_GB = 0.5  # Python with torch loaded
PARENT_GB = 0.8  # and the template and tables, while it waits for workers
RESERVED_GB = 0.3  # for the process that waits for the workers


@dataclass(frozen=True)
class Resources:
    cpus: int
    memory_gb: float

    @classmethod
    def of(cls, nprocs: int | None, mem_gb: float | None) -> "Resources":
        """What the user asked for, or else what the job was allocated."""
        return cls(nprocs or _allocated_cpus(), mem_gb or 0.9 * _allocated_bytes() / GB)

    def require(self, needed_gb: float, purpose: str) -> None:
        if needed_gb > self.memory_gb:
            raise InputError(
                f"{purpose} needs about {needed_gb:.1f} GB of memory, and this run may use {self.memory_gb:.1f} GB. "
                "Raise --mem-gb or the job's allocation.",
                Exit.USAGE,
            )


def _allocated_cpus() -> int:
    cpus = joblib.cpu_count()  # respects affinity and cgroups, which not every Slurm cluster enforces
    return min(cpus, int(os.environ.get("SLURM_CPUS_PER_TASK", cpus)))


def _allocated_bytes() -> int:
    limits = [psutil.virtual_memory().total, *_cgroup_limits()]
    for variable, shares in (("SLURM_MEM_PER_NODE", 1), ("SLURM_MEM_PER_CPU", _allocated_cpus())):
        if megabytes := int(os.environ.get(variable, 0)):
            limits.append(megabytes * shares * 2**20)
    return min(limits)


def _cgroup_limits() -> list[int]:
    """Memory limits of this process's control groups and their ancestors, in either version of the interface."""
    membership = Path("/proc/self/cgroup")
    lines = membership.read_text().splitlines() if membership.exists() else []
    groups = [Path(line.split(":", 2)[2].lstrip("/")) for line in lines]
    files = [
        Path(root, folder, name)
        for root, name in (("/sys/fs/cgroup", "memory.max"), ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"))
        for group in groups
        for folder in (group, *group.parents)
    ]
    texts = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
    return [int(text) for text in texts if text.isdigit()]


@dataclass(frozen=True)
class Cost:
    """Of one job, on its share of the processors."""

    seconds: float
    memory_gb: float
    disk_gb: float

    def repeated(self, times: float) -> "Cost":
        return Cost(times * self.seconds, self.memory_gb, times * self.disk_gb)


def describe(
    stages: Sequence[Sequence[Cost]],
    resources: Resources,
    output_dir: Path,
    reserved_gb: float = RESERVED_GB,
    start_s: float = START_S,
) -> str:
    """The needs of stages that run one after the other. ``reserved_gb`` is for the process that waits for workers."""
    seconds, memory_gb = start_s, reserved_gb
    for jobs in filter(None, stages):
        each_gb = max(job.memory_gb for job in jobs)
        workers = count_workers(resources, len(jobs), each_gb, reserved_gb)
        seconds += sum(job.seconds for job in jobs) / workers
        memory_gb = max(memory_gb, reserved_gb + workers * each_gb if workers > 1 else each_gb)
    disk_gb = sum(job.disk_gb for jobs in stages for job in jobs)
    length, unit = (3600, "hour") if seconds > 7200 else (60, "minute") if seconds > 120 else (1, "second")
    return (
        f"Needs about {count(max(round(seconds / length), 1), unit)} on {count(resources.cpus, 'processor')}, "
        f"{memory_gb:.1f} GB of memory ({resources.memory_gb:.1f} allowed) "
        f"and {disk_gb:.2f} GB of disk ({free_disk_gb(output_dir):.0f} free)."
    )


def count_workers(resources: Resources, n_jobs: int, memory_gb: float, reserved_gb: float = RESERVED_GB) -> int:
    return max(1, min(resources.cpus, n_jobs, int((resources.memory_gb - reserved_gb) / memory_gb)))


def free_disk_gb(folder: Path) -> float:
    return shutil.disk_usage(next(filter(Path.exists, (folder, *folder.parents)))).free / GB
