"""A nipype plugin for independent nodes on this machine. MultiProc polls between jobs, and hangs if one is killed."""

import logging
import os
import signal
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, as_completed
from contextlib import contextmanager, suppress
from typing import Any

from joblib.externals.loky import ProcessPoolExecutor
from threadpoolctl import threadpool_limits

from mssmplus_app.work.environment import end_quickly

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")


class LocalPool:
    """Runs ``workers`` nodes at a time, each with ``threads``, and calls ``advance`` after each."""

    def __init__(self, workers: int, threads: int, advance: Callable[[], Any]) -> None:
        self.workers, self.threads, self.advance = workers, threads, advance
        self.plugin_args: dict[str, Any] = {}

    def run(self, graph: Any, **_: Any) -> None:
        waiting = deque(graph)
        if self.workers == 1:
            self._run_here(waiting)
        while waiting:
            # One dead worker takes the pool with it. The nodes that were running go alone: only the culprit fails.
            for suspect in self._run_in_pool(waiting, self.workers):
                if self._run_in_pool(deque([suspect]), 1):
                    self.advance()

    def _run_here(self, waiting: deque) -> None:
        with limited_to(self.threads):
            while waiting:
                _run_node(waiting.popleft())
                self.advance()

    def _run_in_pool(self, waiting: deque, workers: int) -> list[Any]:
        """Empty the queue; or stop when a worker dies, and return the nodes that were running."""
        warnings.filterwarnings("ignore", "A worker stopped while")  # loky renews one that has grown; nothing is lost
        threads = dict.fromkeys(THREAD_VARIABLES, str(self.threads))
        pool = ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(os.getpid(),), env=threads)
        running: dict[Future, Any] = {}
        try:
            with suppress(BrokenExecutor):
                while waiting or running:
                    while waiting and len(running) < workers:
                        future = pool.submit(_run_node, waiting[0])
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


def silence_nipype() -> None:
    for name in ("workflow", "interface", "utils"):
        logging.getLogger(f"nipype.{name}").setLevel(logging.CRITICAL)


def _run_node(node: Any) -> None:
    silence_nipype()
    try:
        node.run()
    except RuntimeError as error:  # nipype catches even Ctrl-C, and keeps only its text
        if "KeyboardInterrupt" in str(error):
            raise KeyboardInterrupt from None
        raise


def _start_worker(parent: int) -> None:
    """A worker leaves Ctrl-C to its parent, and ends with it even if the parent is killed outright."""

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    end_quickly()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
