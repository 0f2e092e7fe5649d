"""Sharing the machine: a step beside busy processes, and the CPU used between steps."""

import contextlib
import functools
import subprocess
import sys

import machine
import report
import turns
from entrants import Process
from report import Target, duration

SLOWDOWN = Target(3)
IDLE_MILLISECONDS = Target(1, unit=" ms")  # sleeping and reading the clock take a little
# It says when it has started, and stops by itself should the benchmark be killed.
BUSY_LOOP = """
import os
parent = os.getppid()
print(flush=True)
while os.getppid() == parent:
    sum(range(1_000_000))
"""


@contextlib.contextmanager
def every_core_busy():
    with contextlib.ExitStack() as stack:
        for _ in range(machine.cores()):
            loop = subprocess.Popen([sys.executable, "-c", BUSY_LOOP], stdout=subprocess.PIPE)
            stack.enter_context(loop)
            stack.callback(loop.kill)
            loop.stdout.readline()
        yield


def busy(names, pace):
    report.heading(
        "On a busy machine",
        "With another process spinning for every core, and without, in turns. A short step often "
        "runs between two interruptions, which only the mean then shows.",
    )
    rows = report.each(names, lambda name: busy_rows(name, pace))
    report.table(
        ("Workload", "Step", "Busy", "Alone", "Ratio", "Target"),
        [row for pair in rows.values() for row in pair],
    )


def busy_rows(name, pace):
    with Process("singe", name) as process:
        process.ask("timed_step")
        alone = functools.partial(
            process.ask, "time_steps", steps=turns.FEWEST_STEPS, seconds=pace.seconds
        )
        crowded = every_core_busy()(alone)
        results = turns.alternate({"busy": crowded, "alone": alone}, pace.rounds)
        process.ask("check")
    rows = []
    for average in ("median", "mean"):
        times = ([result[average] for result in rounds] for rounds in results.values())
        rows.append((name, average, *turns.compared(*times, SLOWDOWN)))
    return rows


def idle(names, _):
    report.heading(
        "An idle program",
        "The CPU time of all its threads in the second after a step, in which they spin briefly, "
        "and in the next.",
    )

    def row(name):
        with Process("singe", name) as process:
            process.ask("timed_step")
            first, second = process.ask("cpu_after_step")
        return name, duration(first), duration(second), IDLE_MILLISECONDS.judge(second * 1e3)

    header = ("Workload", "First second", "Next second", "Target")
    report.table(header, report.each(names, row).values())
