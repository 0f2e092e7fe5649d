"""Timing in turns: on a noisy machine, only what alternates can be compared."""

import contextlib
import functools
import statistics
from typing import NamedTuple

import report
from entrants import Process, takes_part
from report import Failure, Ratio, duration

FEWEST_STEPS = 3  # so that the median leaves out the step that wakes the threads and fills caches
AT_ONCE = 2


class Pace(NamedTuple):
    rounds: int
    seconds: float


def alternate(measures, rounds):
    """Each measure's result in every round. Every other round goes backwards, to cancel drift."""
    results = {name: [] for name in measures}
    for index in range(rounds):
        for name in reversed(measures) if index % 2 else measures:
            results[name].append(measures[name]())
    return results


def ratio(above, below):
    """Of the medians of two lists of rounds."""
    rounds = [a / b for a, b in zip(above, below, strict=True)]
    return Ratio(statistics.median(above) / statistics.median(below), rounds)


def side_by_side(above, below):
    """The cells of a table for two lists of rounds: both times, and their ratio."""
    return *(duration(statistics.median(times)) for times in (above, below)), ratio(above, below)


def compared(above, below, target):
    """The same cells, and the verdict."""
    return *side_by_side(above, below), target.judge(*ratio(above, below))


def fastest(times, names):
    return min((name for name in names if name in times), key=lambda n: statistics.median(times[n]))


def median_step(process, seconds, steps=FEWEST_STEPS):
    return process.ask("time_steps", steps=steps, seconds=seconds)["median"]


def median_steps(processes, pace):
    """Each process's median step in every round, under the key that it has in `processes`."""
    measures = {k: functools.partial(median_step, p, pace.seconds) for k, p in processes.items()}
    return alternate(measures, pace.rounds)


def race(entrants, workload, pace, environment=None):
    """Each entrant's median step in every round, and the number of parameters."""
    with contextlib.ExitStack() as stack:
        return _timed(_ready(_started(stack, entrants, workload, environment)), pace)


def races(entrants, workloads, pace, environment=None):
    """The race of each workload. Inductor compiles mostly on one core, so a few start at once."""
    results = {}
    for first in range(0, len(workloads), AT_ONCE):
        results |= _together(entrants, workloads[first : first + AT_ONCE], pace, environment)
    return results


def _together(entrants, workloads, pace, environment):
    with contextlib.ExitStack() as stack:
        started = {name: _started(stack, entrants, name, environment) for name in workloads}
        ready = report.each(started, lambda name: _ready(started[name]))
        return report.each(ready, lambda name: _timed(ready[name], pace))


def _started(stack, entrants, workload, environment):
    processes = [
        stack.enter_context(Process(entrant, workload, environment))
        for entrant in entrants
        if takes_part(entrant, workload)
    ]
    for process in processes:  # nothing is timed yet, so they may all compile at once
        process.send("timed_step")
    return processes


def _ready(processes):
    for process in processes:
        process.receive()
    return processes


def _timed(processes, pace):
    sizes = {process.entrant: process.ask("size") for process in processes}
    if len(set(sizes.values())) > 1:
        raise Failure(f"the models differ in size: {sizes}")
    times = median_steps({process.entrant: process for process in processes}, pace)
    for process in processes:
        process.ask("check")
    return times, sizes[processes[0].entrant]
