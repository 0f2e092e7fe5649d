"""How long a program waits for its imports, and for its first step."""

import compileall
import functools
import importlib.util
import statistics
import subprocess
import sys
from pathlib import Path

import fresh
import report
import turns
import workloads
from report import Ratio, Target, duration

IMPORTS = {"singe": "import singe, singe.nn, singe.optim", "PyTorch": "import torch"}
IMPORT_SHARE = Target(0.2)
EMPTY_CACHE_SHARE, WARM_CACHE_SHARE = Target(1), Target(0.25)
LSTMS, LONG_LOOP_SHARE = ("lstm-short", "lstm-long"), Target(1.25)


def import_time(statement):
    script = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", script]))


def imports(_, pace):
    # pip does this when it installs a package, as it has for PyTorch, but not for a checkout.
    compileall.compile_dir(Path(importlib.util.find_spec("singe").origin).parent, quiet=1)
    report.heading("Importing", "`singe`, `nn` and `optim` against `torch`, in new processes.")
    measures = {name: functools.partial(import_time, line) for name, line in IMPORTS.items()}
    turns.alternate(measures, 1)  # writes bytecode, and brings the files into memory
    times = turns.alternate(measures, pace.rounds)
    report.table((*times, "Ratio", "Target"), [turns.compared(*times.values(), IMPORT_SHARE)])


def first_steps(names, _):
    report.heading(
        "The first step",
        "One call in a new process, tracing and compiling included, once the model is built.",
    )
    against = ("Against JAX", "Target")
    report.table(
        ("Workload", "JAX", "singe, empty cache", *against, "singe, warm cache", *against),
        report.each(names, first_step_row).values(),
    )


def first_step_row(name):
    peer = fresh.first_step_of_jax(name)
    row = [name, duration(peer)]
    targets = EMPTY_CACHE_SHARE, WARM_CACHE_SHARE
    for start, target in zip(fresh.of_singe(name), targets, strict=True):
        share = Ratio(start.first_step / peer)
        row += duration(start.first_step), share, target.judge(*share)
    return row


def long_lstm(_, pace):
    report.heading(
        "Compiling a long loop",
        "An LSTM's first training step, in a new process with an empty cache. Compiling is that "
        "time less a later step's, so it includes tracing and the first use of the step's memory.",
    )
    starts = report.each(["long-lstm"], lambda _: lstm_starts(pace.rounds))
    for results in starts.values():
        report.table(
            ("Length", "First step", "A later step", "Compiling"),
            [lstm_row(name, rounds) for name, rounds in results.items()],
        )
        short, long = ([start.compiling for start in rounds] for rounds in results.values())
        share = turns.ratio(long, short)
        report.table(("Long against short", "Target"), [(share, LONG_LOOP_SHARE.judge(*share))])


def lstm_starts(rounds):
    measures = {name: functools.partial(fresh.with_empty_cache, name) for name in LSTMS}
    return turns.alternate(measures, rounds)


def lstm_row(name, starts):
    columns = zip(*((s.first_step, s.later_step, s.compiling) for s in starts), strict=True)
    length = workloads.WORKLOADS[name].model.length
    return f"{length:,}", *(duration(statistics.median(column)) for column in columns)
