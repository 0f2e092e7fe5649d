"""What it costs a compiled call to check the values that its function read from outside."""

import functools
import statistics
import time

import report
import with_singe
import workloads
from report import Target

import singe
from singe.transforms.jit.guards.check import Guards

WORKLOAD = "mlp-small"
CALLS = 5000
COST = Target(5, unit=" µs")


def timed(function, times, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    times.append(time.perf_counter() - start)
    return result


def main():
    report.heading(
        "Guards",
        f"The checks before `{WORKLOAD}`'s compiled step, timed inside {CALLS:,} real steps, "
        "which leave the caches as cold as in training.",
    )
    build, checks, steps = Guards.__init__, [], []

    def build_timed(self, *arguments):
        build(self, *arguments)
        self.check = functools.partial(timed, self.check, checks)

    Guards.__init__ = build_timed
    step, _, _ = with_singe.prepare(WORKLOAD)
    batch = [singe.tensor(array) for array in workloads.batches(WORKLOAD)[0]]
    step(*batch)
    checks.clear()
    for _ in range(CALLS):
        timed(step, steps, *batch)
    if len(checks) != CALLS:
        raise SystemExit(f"The guards ran {len(checks)} times in {CALLS} steps.")
    cost = statistics.median(checks) * 1e6
    row = f"{cost:.1f} µs", report.duration(statistics.median(steps)), COST.judge(cost)
    report.table(("Checks", "Whole step", "Target"), [row])


if __name__ == "__main__":
    main()
