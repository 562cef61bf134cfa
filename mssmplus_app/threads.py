"""Independent pieces of array work, each on a thread of its own."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import joblib

Item = TypeVar("Item")
Result = TypeVar("Result")


def given_threads() -> int:
    """A job's share of the processors; outside a job, all of them."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(given), 1) if given.isdecimal() else joblib.cpu_count()


def in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int, start: Callable[[], object] | None = None
) -> Iterator[Result]:
    """``map``, in order. Whole pieces keep their data in one core's cache, and no thread waits for another."""
    if threads == 1:
        yield from map(function, items)
    else:
        with ThreadPoolExecutor(threads, initializer=start) as pool:
            yield from pool.map(function, items)
