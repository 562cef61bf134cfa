"""The manual's figures of validity and accuracy, on the real tables and on the simulator that is fitted to them.

It needs the real test data, as real_cohorts.py describes. Nothing here is timed, so the machine may be busy.
"""

from real_cohorts import DATA
from run import run

if __name__ == "__main__":
    run("realism.py", DATA)
    for script in ("validity.py", "intervals.py", "accuracy.py", "transfer.py"):
        run(script)
