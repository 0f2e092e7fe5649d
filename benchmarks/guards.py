"""What it costs a compiled call to check the values that its function read from outside."""

import statistics
import time

import report
import with_singe
import workloads
from report import Target

import singe
from singe.transforms.jit.specialization import Specialization

WORKLOAD = "mlp-small"
CALLS = 5000
COST = Target(5, unit=" µs")


def main():
    report.heading(
        "Guards",
        f"The checks before `{WORKLOAD}`'s compiled step, timed inside {CALLS:,} real steps, "
        "which leave the caches as cold as in training.",
    )
    step, _, _ = with_singe.prepare(WORKLOAD)
    batch = [singe.tensor(array) for array in workloads.batches(WORKLOAD)[0]]
    step(*batch)
    accept, checks, steps = Specialization.accept, [], []

    def timed_accept(self, arguments):
        start = time.perf_counter()
        result = accept(self, arguments)
        checks.append(time.perf_counter() - start)
        return result

    Specialization.accept = timed_accept
    for _ in range(CALLS):
        start = time.perf_counter()
        step(*batch)
        steps.append(time.perf_counter() - start)
    cost = statistics.median(checks) * 1e6
    row = f"{cost:.1f} µs", report.duration(statistics.median(steps)), COST.judge(cost)
    report.table(("Checks", "Whole step", "Target"), [row])


if __name__ == "__main__":
    main()
