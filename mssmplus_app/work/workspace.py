"""Where a study's jobs keep their files, and the pool of processes that runs them."""

import errno
import os
import pickle
import signal
import threading
import time
import traceback
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, as_completed
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import dropwhile
from pathlib import Path
from typing import Any, ClassVar

from threadpoolctl import threadpool_limits

from mssmplus_app.messages import Exit, InputError, progress
from mssmplus_app.work.environment import end_quickly
from mssmplus_app.work.jobs import Digests, Task, fingerprint
from mssmplus_app.work.resources import RESERVED_GB, Resources, count_workers

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")
KILLED = "its process was killed, most often for lack of memory or time. Raise the allocation and run it again."
DISK_FULL = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT)))


@dataclass(frozen=True)
class Step:
    """A task and what it needs. Steps of one ``kind`` share the processors evenly, with ``threads`` at most."""

    task: Task
    kind: str
    memory_gb: float  # 0 for a step that is too slight to be sent to a cluster
    seconds: float | None = None
    threads: int | None = None


Chain = Sequence[Step]  # each step waits for the one before it, and a failure ends the chain
Ended = Callable[[Step, InputError | None], Any]  # is called with the last step that a chain reached


@dataclass(frozen=True)
class Workspace:
    """The work folder, and the processors, memory and device that jobs may use. ``None`` takes what is allocated."""

    folder: Path
    nprocs: int | None = None
    mem_gb: float | None = None
    device: str = "auto"
    is_local: ClassVar[bool] = True  # otherwise each job gets an allocation of its own

    @property
    def resources(self) -> Resources:
        """Of the machine that asks, which for a cluster's job is not the one that sent it."""
        return Resources.of(self.nprocs, self.mem_gb)

    def digests(self, folder: Path, keep: bool = True) -> Digests:
        """The remembered digests of the files in one scan's folder, and of those that they were made from."""
        return Digests(self.folder / "digests" / f"{fingerprint(str(folder))}.json", keep)

    def run(self, jobs: Sequence[Task], title: str, *, memory_gb: float, **limits: Any) -> dict[str, InputError]:
        """``run_chains``, for jobs that do not depend on each other. ``memory_gb`` is one job's peak."""
        return self.run_chains([[Step(job, title, memory_gb)] for job in jobs], title, **limits)

    def run_all(self, jobs: Sequence[Task], title: str, **resources: Any) -> None:
        """``run``, for work that is of no use unless all of it succeeds."""
        for name, error in self.run(jobs, title, **resources).items():
            raise InputError(f"{title} failed at {name}: {error}", error.status)

    def run_chains(
        self, chains: Sequence[Chain], title: str, *, reserved_gb: float = RESERVED_GB, workers: int = 0
    ) -> dict[str, InputError]:
        """Run each chain from its first step that is not done, and return the failures by the name of their task.

        ``reserved_gb`` is this process's own memory. With the processors it sets how many steps run at once,
        ``workers`` at most if it is given. A task finds its threads in ``$OMP_NUM_THREADS``.
        """
        pending = [rest for chain in chains if (rest := steps_left(chain))]
        failures: dict[str, InputError] = {}
        if pending:
            with progress(None, title, len(pending)) as bar:

                def ended(step: Step, failure: InputError | None) -> None:
                    failures.update({step.task.name: failure} if failure else {})
                    bar.update()

                self.dispatch(pending, ended, reserved_gb, workers or len(pending))
        return failures

    def dispatch(self, chains: Sequence[Chain], ended: Ended, reserved_gb: float, workers: int) -> None:
        resources, kinds = self.resources, defaultdict(list)
        for chain in chains:  # a chain runs one step at a time, so it counts once in each kind
            for kind in {step.kind for step in chain if step.memory_gb}:
                kinds[kind].append(max(step.memory_gb for step in chain if step.kind == kind))
        at_once = {}
        for kind, needs in kinds.items():
            resources.require(max(needs), kind)
            at_once[kind] = count_workers(resources, min(len(needs), workers), max(needs), reserved_gb)

        def with_threads(step: Step) -> Step:
            share = resources.cpus // at_once.get(step.kind, resources.cpus)
            return replace(step, threads=min(share, step.threads or share))

        room = Resources(resources.cpus, resources.memory_gb - reserved_gb)
        waiting = deque[Chain]([with_threads(step) for step in chain] for chain in chains)
        LocalPool(room, ended).run(waiting, max(at_once.values(), default=1))


def steps_left(chain: Chain) -> list[Step]:
    return list(dropwhile(lambda step: step.task.is_done(), chain))


def attempt(pickled: bytes, threads: int | None) -> InputError | None:
    """Run a copy of a task, which takes its caches with it when it ends. Return the cause if it fails."""
    try:
        with limited_to(threads or 1):
            pickle.loads(pickled).run()
        return None
    except InputError as error:
        cause, status = str(error), Exit.CANNOT_WRITE if error.status == Exit.CANNOT_WRITE else Exit.SOME_FAILED
    except OSError as error:
        cause = f"{error}. Check the free space and the permissions, then run the command again."
        status = Exit.CANNOT_WRITE
    except MemoryError:
        cause, status = "it ran out of memory. Raise the allocation and run it again.", Exit.SOME_FAILED
    except Exception as error:
        cause, status = f"a fault in MSSM+; please report it.\n{traceback.format_exc()}", Exit.SOME_FAILED
        if any(words in str(error) for words in DISK_FULL):  # libraries hide this behind errors of their own
            cause, status = f"{error}. Free some space, then run the command again.", Exit.CANNOT_WRITE
    return InputError(cause, status)


class LocalPool:
    """Runs steps side by side while their threads and memory fit in ``room``. A chain that has begun goes first."""

    def __init__(self, room: Resources, ended: Ended) -> None:
        self.room, self.ended = room, ended

    def run(self, waiting: deque[Chain], workers: int) -> None:
        while waiting and workers == 1:
            chain = waiting.popleft()
            self._go_on(chain, attempt(pickle.dumps(chain[0].task), chain[0].threads), waiting)
        while waiting:
            # One dead worker takes the pool with it. The steps that were running go alone: only the culprit fails.
            for suspect in self._run_in_pool(waiting, workers):
                for culprit in self._run_in_pool(deque([suspect]), 1):
                    self.ended(culprit[0], InputError(KILLED, Exit.SOME_FAILED))

    def _go_on(self, chain: Chain, failure: InputError | None, waiting: deque[Chain]) -> None:
        if failure or not chain[1:]:
            self.ended(chain[0], failure)
        else:
            waiting.appendleft(chain[1:])

    def _fits(self, chains: Sequence[Chain]) -> bool:
        threads, memory_gb = sum(each[0].threads or 1 for each in chains), sum(each[0].memory_gb for each in chains)
        return len(chains) == 1 or (threads <= self.room.cpus and memory_gb <= self.room.memory_gb)

    def _run_in_pool(self, waiting: deque[Chain], workers: int) -> list[Chain]:
        """Empty the queue; or stop when a worker dies, and return the chains whose first step was running."""
        from joblib.externals.loky import ProcessPoolExecutor

        warnings.filterwarnings("ignore", "A worker stopped while")  # loky renews one that has grown; nothing is lost
        most = max(step.threads or 1 for chain in waiting for step in chain)
        threads = dict.fromkeys(THREAD_VARIABLES, str(most))
        pool = ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(os.getpid(),), env=threads)
        running: dict[Future, Chain] = {}
        try:
            with suppress(BrokenExecutor):
                while waiting or running:
                    while waiting and len(running) < workers and self._fits([*running.values(), waiting[0]]):
                        future = pool.submit(attempt, pickle.dumps(waiting[0][0].task), waiting[0][0].threads)
                        running[future] = waiting.popleft()
                    future = next(as_completed(running))
                    failure = future.result()
                    self._go_on(running.pop(future), failure, waiting)
        finally:
            _await_handover(running)
            pool.shutdown(kill_workers=bool(running))
        return list(running.values())


@contextmanager
def limited_to(threads: int) -> Iterator[None]:
    """Bound the threads of the libraries that are loaded, and of those that will be."""
    inherited = os.environ.get("OMP_NUM_THREADS")
    os.environ["OMP_NUM_THREADS"] = str(threads)
    try:
        with threadpool_limits(threads):
            yield
    finally:
        del os.environ["OMP_NUM_THREADS"]
        os.environ.update({"OMP_NUM_THREADS": inherited} if inherited else {})


def _await_handover(futures: Collection[Future]) -> None:
    """loky's own thread fails with a traceback if the pool is killed while a step is still on its way to a worker."""
    deadline = time.monotonic() + 2
    while not all(each.running() or each.done() for each in futures) and time.monotonic() < deadline:
        time.sleep(0.01)


def _start_worker(parent: int) -> None:
    """A worker leaves Ctrl-C to its parent, and ends with it even if the parent is killed outright."""

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    end_quickly()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
