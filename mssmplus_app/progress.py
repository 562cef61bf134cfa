"""Progress bars with the time left."""

import sys
import time
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


class Bar(tqdm):
    def close(self) -> None:
        """Leave the time taken in a log, even if the bar was never due to be drawn."""
        self.last_print_t = time.time()
        super().close()


def progress(items: Iterable[Any] | None, title: str, total: int | None = None) -> tqdm:
    """A bar that stays hidden for quick work, and is redrawn rarely when it goes to a log file."""
    interval_s = 0.3 if sys.stderr.isatty() else 30
    layout = "{desc}: {percentage:3.0f}% |{bar:24}| {n_fmt}/{total_fmt}, {elapsed} so far, {remaining} left"
    return Bar(
        items,
        title,
        total,
        disable=total == 1,
        delay=2,
        mininterval=interval_s,
        maxinterval=60,
        smoothing=0,
        bar_format=layout,
    )
