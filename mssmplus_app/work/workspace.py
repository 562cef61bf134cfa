"""Where a study's jobs keep their files, and the pool of processes that runs them."""

import os
import pickle
import signal
import tempfile
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, as_completed
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from joblib.externals.loky import ProcessPoolExecutor
from threadpoolctl import threadpool_limits

from mssmplus_app.messages import Exit, InputError, progress
from mssmplus_app.work.environment import end_quickly
from mssmplus_app.work.jobs import Task
from mssmplus_app.work.resources import RESERVED_GB, Resources, count_workers

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")
KILLED = "its process was killed, most often for lack of memory or time. Raise the allocation and run it again."
NOT_STARTED = "it did not start. Was it cancelled? If not, check the free space of the work folder."
CHANGED = "its files were changed as soon as they were written. Is another run using other settings on this output?"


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

    def run(
        self, jobs: Sequence[Task], title: str, *, memory_gb: float, reserved_gb: float = RESERVED_GB, workers: int = 0
    ) -> dict[str, str]:
        """Run the jobs that are not done, and return the cause of each failure by the job's name.

        ``memory_gb`` is one worker's peak and ``reserved_gb`` this process's own. With the processors they set how
        many jobs run at once, ``workers`` at most if it is given. A job finds its threads in ``$OMP_NUM_THREADS``.
        """
        pending = [job for job in jobs if not job.is_done()]
        if not pending:
            return {}
        if self.is_local:
            self.resources.require(memory_gb, title)
        workers = count_workers(self.resources, min(len(pending), workers or len(pending)), memory_gb, reserved_gb)
        self.folder.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(prefix="dispatch-", dir=self.folder, ignore_cleanup_errors=True) as scratch,
            progress(None, title, len(pending)) as bar,
        ):
            tickets = [Path(scratch, f"job{number}.pickle") for number in range(len(pending))]
            for ticket, job in zip(tickets, pending, strict=True):
                ticket.write_bytes(pickle.dumps(job))
            self.dispatch(tickets, workers, memory_gb, bar.update)
            return {job.name: _cause(ticket) for job, ticket in zip(pending, tickets, strict=True) if not job.is_done()}

    def run_all(self, jobs: Sequence[Task], title: str, **resources: Any) -> None:
        """``run``, for work that is of no use unless all of it succeeds."""
        for name, cause in self.run(jobs, title, **resources).items():
            raise InputError(f"{title} failed at {name}: {cause}", Exit.SOME_FAILED)

    def dispatch(self, tickets: Sequence[Path], workers: int, memory_gb: float, advance: Callable[[], Any]) -> None:
        """Have ``run_ticket`` called on each pickled job, and ``advance`` after each."""
        LocalPool(workers, self.resources.cpus // workers, advance).run(tickets)


def run_ticket(ticket: Path) -> None:
    """Run one job, and leave the cause of a failure beside it so that the other jobs go on."""
    # Written first, the note is right if this process is killed, and has its room if the disk fills.
    with suppress(OSError), ticket.with_suffix(".txt").open("wb", buffering=0) as note:
        note.write(KILLED.encode())
        cause = _attempt(ticket)
        note.seek(0)
        note.truncate(note.write(cause.encode(errors="replace")))


def _attempt(ticket: Path) -> str:
    try:
        pickle.loads(ticket.read_bytes()).run()
    except InputError as error:
        return str(error)
    except OSError as error:
        return f"{error}. Check the free space and the permissions, then run the command again."
    except MemoryError:
        return "it ran out of memory. Raise the allocation and run it again."
    except Exception:
        return f"a fault in MSSM+; please report it.\n{traceback.format_exc()}"
    return CHANGED  # read only if the job turns out not to be done


def _cause(ticket: Path) -> str:
    note = ticket.with_suffix(".txt")
    return (note.exists() and note.read_text("utf-8", "replace")) or NOT_STARTED


class LocalPool:
    """Runs ``workers`` jobs at a time, each with ``threads``, and calls ``advance`` after each."""

    def __init__(self, workers: int, threads: int, advance: Callable[[], Any]) -> None:
        self.workers, self.threads, self.advance = workers, threads, advance

    def run(self, tickets: Sequence[Path]) -> None:
        waiting = deque(tickets)
        if self.workers == 1:
            self._run_here(waiting)
        while waiting:
            # One dead worker takes the pool with it. The jobs that were running go alone: only the culprit fails.
            for suspect in self._run_in_pool(waiting, self.workers):
                if self._run_in_pool(deque([suspect]), 1):
                    self.advance()

    def _run_here(self, waiting: deque) -> None:
        with limited_to(self.threads):
            while waiting:
                run_ticket(waiting.popleft())
                self.advance()

    def _run_in_pool(self, waiting: deque, workers: int) -> list[Any]:
        """Empty the queue; or stop when a worker dies, and return the jobs that were running."""
        warnings.filterwarnings("ignore", "A worker stopped while")  # loky renews one that has grown; nothing is lost
        threads = dict.fromkeys(THREAD_VARIABLES, str(self.threads))
        pool = ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(os.getpid(),), env=threads)
        running: dict[Future, Any] = {}
        try:
            with suppress(BrokenExecutor):
                while waiting or running:
                    while waiting and len(running) < workers:
                        future = pool.submit(run_ticket, waiting[0])
                        running[future] = waiting.popleft()
                    future = next(as_completed(running))
                    future.result()
                    del running[future]
                    self.advance()
        finally:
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


def _start_worker(parent: int) -> None:
    """A worker leaves Ctrl-C to its parent, and ends with it even if the parent is killed outright."""

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    end_quickly()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
