"""Whether a step slows down as training goes on."""

import functools

import report
import turns
from entrants import Process
from report import Target

UPDATES = 5000
STEPS_IN_A_ROUND = 30  # few, so that the young model stays young
SLOWDOWN = Target(1)


def compare(names, pace):
    report.heading(
        f"After {UPDATES:,} updates",
        "On the bundled digits. A process that has made those updates takes turns with a new one, "
        f"{STEPS_IN_A_ROUND} steps at a time.",
    )
    rows = report.each(names, lambda name: (name, *measure(name, pace.rounds)))
    report.table(("Workload", "After", "Before", "Ratio", "Target"), rows.values())


def measure(name, rounds):
    with Process("singe", name) as old, Process("singe", name) as young:
        measures = {}
        for process, updates in ((old, UPDATES), (young, 1)):
            process.ask("use_digits")
            process.ask("time_steps", steps=updates)
            measures[updates] = functools.partial(turns.median_step, process, 0, STEPS_IN_A_ROUND)
        times = turns.alternate(measures, rounds)
        old.ask("check")
    return turns.compared(*times.values(), SLOWDOWN)
