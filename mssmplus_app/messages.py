"""How the package speaks to its users: errors and their exit statuses, lists inside a sentence, and progress bars."""

import sys
import time
from collections.abc import Iterable
from enum import IntEnum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm


class Exit(IntEnum):
    OK = 0
    SOME_FAILED = 1
    INVALID_DATASET = 16
    UNKNOWN_LEVEL = 17
    EMPTY_SELECTION = 18
    USAGE = 64
    BAD_DATA = 65
    MISSING_INPUT = 66
    CANNOT_WRITE = 74


class InputError(Exception):
    """A fault that the user can mend. Its message names the file, the cause and the remedy."""

    def __init__(self, message: str, status: Exit = Exit.BAD_DATA) -> None:
        super().__init__(message)
        self.status = status


def listing(names: Iterable[object], limit: int = 8) -> str:
    """For messages, which stay short however many names there are."""
    names = list(names)
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return (", ".join(str(name)[:200] for name in names[:limit]) or "none") + more


def count(n: int, noun: str, plural: str = "") -> str:
    return f"{n:,} {noun if n == 1 else plural or noun + 's'}"


def progress(items: Iterable[Any] | None, title: str, total: int | None = None) -> "tqdm":
    """A bar that stays hidden for quick work, and is redrawn rarely when it goes to a log file."""
    from tqdm import tqdm  # --help waits for no library

    class Bar(tqdm):
        monitor_interval = 0  # or each such class would start a thread

        def close(self) -> None:
            """Leave the time taken in a log, even if the bar was never due to be drawn."""
            self.last_print_t = time.time()
            super().close()

    interval_s = 0.3 if sys.stderr.isatty() else 30
    layout = "{desc}: {percentage:3.0f}% |{bar:24}| {n_fmt}/{total_fmt}, {elapsed} so far, {remaining} left"
    return Bar(
        items,
        title,
        total,
        disable=total == 1,
        delay=2,
        mininterval=interval_s,
        miniters=1,
        smoothing=0,
        bar_format=layout,
    )
