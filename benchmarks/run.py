"""Measure singe against PyTorch and JAX, and print each figure beside its target.

The first run takes several minutes longer than later ones, which find torch.compile's code cached.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import aging
import bfloat16
import checkpoints
import free_axes
import growth
import hub_models
import importing
import inference
import machine
import memory
import peak
import predictors
import report
import scaling
import sharing
import standalone
import startup
import steps
import tables
import transforms
import uncompiled
from turns import Pace

RACED = tuple(steps.GOALS)
STEPS = (*RACED, *steps.FAMILY_GOALS)
NAMES = (*STEPS, *predictors.WORKLOADS, predictors.DIGITS, *transforms.GOALS, *hub_models.WORKLOADS)
MAIN = ("mlp-small", "mlp-wide", "convnet", "transformer")
ON_DIGITS = ("mlp-small", "convnet")


class Section(NamedTuple):
    run: Callable
    usual: Sequence[str] = ()
    """Its workloads, unless some are named."""
    possible: Sequence[str] = ()


def script(name):
    def run(*_):
        if subprocess.run([sys.executable, Path(__file__).with_name(name)]).returncode:
            report.failures.append(f"{name} stopped with an error")

    return run


SECTIONS = {
    "steps": Section(steps.native, STEPS, STEPS),
    "avx2": Section(steps.avx2, MAIN, STEPS),
    "bfloat16": Section(bfloat16.compare, bfloat16.WORKLOADS, STEPS),
    "inference": Section(inference.compare, predictors.WORKLOADS, predictors.WORKLOADS),
    "standalone": Section(standalone.compare, standalone.WORKLOADS, standalone.WORKLOADS),
    "transforms": Section(transforms.compare, tuple(transforms.GOALS), tuple(transforms.GOALS)),
    "imported": Section(importing.compare, hub_models.WORKLOADS, hub_models.WORKLOADS),
    "free-axes": Section(free_axes.compare),
    "import": Section(startup.imports),
    "first-step": Section(startup.first_steps, RACED, RACED),
    "long-lstm": Section(startup.long_lstm),
    "memory": Section(memory.compare, RACED, RACED),
    "attention": Section(growth.attention),
    "sparse": Section(growth.embeddings),
    "checkpoint": Section(checkpoints.compare),
    "uncompiled": Section(uncompiled.compare, MAIN, RACED),
    "aging": Section(aging.compare, ON_DIGITS, (*ON_DIGITS, "mlp-wide")),
    "busy": Section(sharing.busy, MAIN, RACED),
    "idle": Section(sharing.idle, ON_DIGITS, RACED),
    "guards": Section(script("guards.py")),
    "learner": Section(script("learner.py")),
    "epochs": Section(script("epochs.py")),
    "tables": Section(tables.compare),
    "scaling": Section(scaling.compare),
    "reading": Section(script("reading.py")),
}


def parse():
    """The workloads of each section to run, and the pace."""
    choices = f"Sections: {', '.join(SECTIONS)}. Workloads: {', '.join(NAMES)}."
    parser = argparse.ArgumentParser(description=__doc__, epilog=choices)
    parser.add_argument("names", nargs="*", help="sections and workloads; by default, all")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each entrant takes")
    parser.add_argument("--seconds", type=float, default=0.3, help="of timed steps in each turn")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.names if name not in (*SECTIONS, *NAMES)]:
        parser.error(f"no section or workload is called {', '.join(unknown)}. {choices}")
    if options.rounds < 1 or not 0 <= options.seconds < float("inf"):
        parser.error("--rounds must be 1 or more, and --seconds finite and not negative.")

    titles = [name for name in SECTIONS if name in options.names]
    picked = [name for name in NAMES if name in options.names]
    plan = {}
    for title in titles or SECTIONS:
        section = SECTIONS[title]
        names = [name for name in picked if name in section.possible] if picked else section.usual
        if names or not picked or (titles and not section.possible):
            plan[title] = names
        elif titles:
            parser.error(f"{title} runs only on {', '.join(section.possible)}.")
    if unused := [name for name in picked if not any(name in names for names in plan.values())]:
        parser.error(f"none of these sections runs {', '.join(unused)}.")
    return plan, Pace(options.rounds, options.seconds)


def main():
    plan, pace = parse()
    start, facts = time.perf_counter(), machine.describe()
    limit = peak.flops_per_second(machine.instruction_set())
    facts["Measured float32 peak"] = f"{limit / 1e9:.0f} GFLOP/s of multiply-adds, on all cores"
    print("## The machine")
    report.table(("Part", "Found"), facts.items())
    for title, names in plan.items():
        begun = time.perf_counter()
        SECTIONS[title].run(names, pace)
        print(f"\nThis section took {time.perf_counter() - begun:.0f} s.")
    print(f"\nMeasured in {(time.perf_counter() - start) / 60:.1f} minutes.")
    if report.failures:
        sys.exit("\n".join(["Some measurements failed:", *report.failures]))


if __name__ == "__main__":
    main()
