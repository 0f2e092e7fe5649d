"""A step without `jit`, as one runs it to debug, against PyTorch's."""

import report
import turns
from report import Target

ENTRANTS = ("singe, uncompiled", "PyTorch")
SLOWDOWN = Target(3)


def compare(names, pace):
    report.heading("An uncompiled step", "On the `cpu` device without `jit`, in turns.")

    def row(name):
        times, _ = turns.race(ENTRANTS, name, pace)
        return name, *turns.compared(*times.values(), SLOWDOWN)

    report.table(("Workload", *ENTRANTS, "Ratio", "Target"), report.each(names, row).values())
