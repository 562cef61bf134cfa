"""What the speed benchmarks share."""

import time
from collections.abc import Callable

import pandas as pd


def seconds(work: Callable[[], object], repeats: int = 1, warm_up: bool = False) -> float:
    """The best wall-clock time."""
    times = []
    for _ in range(repeats + warm_up):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times[warm_up:])


def markdown(table: pd.DataFrame) -> str:
    rows = [table.columns, ["---"] * table.shape[1], *table.to_numpy()]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def comparison(rows: list[tuple[str, str, float, float]]) -> str:
    """Each row is the work, the peer, the peer's seconds and ours."""
    cells = [
        (work, peer, duration(theirs), duration(ours), f"{theirs / ours:.3g}") for work, peer, theirs, ours in rows
    ]
    return markdown(pd.DataFrame(cells, columns=["Work", "Compared with", "Its time", "MSSM+", "Ratio"]))


def duration(time_s: float) -> str:
    return f"{time_s:.3g} s" if time_s >= 1 else f"{1000 * time_s:.3g} ms"
