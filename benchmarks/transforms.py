"""Compiled loops, branches and maps against the faster of JAX and PyTorch."""

import statistics
import tempfile
from pathlib import Path

import agreement
import numpy as np
import report
import transform_workloads
import turns
from entrants import TRANSFORM_ENTRANTS
from report import Target, duration

GOALS = {"ode": (10, 30), "simulation": (3, 10), "sac": (2.5, 6), "per-example": (2, 4)}
"""How many times as fast as the fastest peer each must be, and what is aimed at."""
PEERS = [name for name in TRANSFORM_ENTRANTS if name != "singe"]


def compare(names, pace):
    report.heading(
        "Loops and maps",
        "One call from the same weights and inputs, whose results must agree. JAX has the whole "
        "call under `jit`. PyTorch loops in Python, and `torch.compile` compiles the loop's body.",
    )
    races = report.each(names, lambda name: race(name, pace))
    ran = [entrant for entrant in TRANSFORM_ENTRANTS if any(entrant in x for x in races.values())]
    report.table(
        ("Workload", *ran, "Fastest peer", "singe's speedup", "Target", "Aim"),
        [row(name, times) for name, times in races.items()],
    )


def race(name, pace):
    with tempfile.TemporaryDirectory() as folder:
        environment = {transform_workloads.RESULTS: folder}
        times, _ = turns.race(tuple(TRANSFORM_ENTRANTS), name, pace, environment)
        results = {entrant: read_arrays(Path(folder, f"{entrant}.npz")) for entrant in times}
    own = results.pop("singe")
    for peer, theirs in results.items():
        agreement.require(f"the results of singe and {peer}", own, theirs)
    return times


def read_arrays(path):
    with np.load(path) as file:
        return list(file.values())


def row(name, times):
    (least, aim), peer = GOALS[name], turns.fastest(times, PEERS)
    speedup = turns.ratio(times[peer], times["singe"])
    medians = (duration(statistics.median(rounds)) for rounds in times.values())
    verdict = Target(least, at_least=True).judge(*speedup)
    return name, *medians, peer, speedup, verdict, f"{aim:g}x"
