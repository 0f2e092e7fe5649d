"""Time `Learner.fit` on the small MLP, with the dashboard on, against the bare compiled loop."""

import itertools
import json
import os
import pty
import statistics
import subprocess
import sys
import tempfile
import termios
import time
from pathlib import Path

import numpy as np
import report
import turns
import with_singe
import workloads

import singe
from singe import data, train

WORKLOAD = "mlp-small"
SPEC = workloads.WORKLOADS[WORKLOAD]
ITEMS = 60_000
EPOCHS = 5
ROUNDS = 5
STEPS = EPOCHS * -(-ITEMS // SPEC.batch)


def bare_loop():
    """Its batches are made beforehand, so loading them counts against the learner."""
    step, _, _ = with_singe.prepare(WORKLOAD)
    batches = [tuple(map(singe.tensor, batch)) for batch in workloads.batches(WORKLOAD, 16)]
    start = time.perf_counter()
    for batch in itertools.islice(itertools.cycle(batches), STEPS):
        step(*batch)
    return time.perf_counter() - start


def loop_over_loader(dataset):
    step, _, _ = with_singe.prepare(WORKLOAD)
    loader = data.DataLoader(dataset, batch_size=SPEC.batch, shuffle=True)
    start = time.perf_counter()
    for _ in range(EPOCHS):
        for batch in loader:
            step(*batch)
    return time.perf_counter() - start


def fit(dataset):
    """All of it: tracing, shuffling, metrics, logs, drawing, and a checkpoint for each epoch."""
    loader = data.DataLoader(dataset, batch_size=SPEC.batch, shuffle=True)
    with tempfile.TemporaryDirectory() as folder:
        learner = train.Learner(
            with_singe.build(WORKLOAD),
            with_singe.rule(WORKLOAD),
            step=train.classify,
            metrics=[train.Accuracy()],
            epochs=EPOCHS,
            directory=folder,
            display="dashboard",
        )
        start = time.perf_counter()
        learner.fit(loader)
        return time.perf_counter() - start


def measure(path):
    rng = np.random.default_rng(0)
    images = rng.random((ITEMS, *SPEC.model.item_shape), np.float32)
    dataset = data.ArrayDataset(images, rng.integers(SPEC.model.classes, size=ITEMS))
    rounds = [(bare_loop(), fit(dataset), loop_over_loader(dataset)) for _ in range(ROUNDS)]
    Path(path).write_text(json.dumps(rounds))


def main():
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with tempfile.NamedTemporaryFile() as results:
        command, environment = [sys.executable, __file__, results.name], {"TERM": "xterm-256color"}
        child = subprocess.Popen(command, stdout=terminal, env=os.environ | environment)
        os.close(terminal)
        try:
            while os.read(screen, 2**16):
                pass
        except OSError:  # how Linux says that the child has closed its terminal
            pass
        if child.wait():
            sys.exit("the learner's benchmark failed")
        rounds = json.loads(results.read())
    report.heading(
        "The learner",
        f"A step of `Learner.fit` on {WORKLOAD} ({ITEMS:,} items, {EPOCHS} epochs, dashboard at "
        "80x24) against one of the bare compiled loop.",
    )
    bare, learner, loading = zip(*rounds, strict=True)

    def row(batches, loop):
        medians = (report.duration(statistics.median(times) / STEPS) for times in (learner, loop))
        return batches, *medians, turns.ratio(learner, loop)

    rows = [row("From the same loader", loading), row("Made beforehand", bare)]
    report.table(("The loop's batches", "Learner.fit", "Bare loop", "Ratio"), rows)


if __name__ == "__main__":
    measure(sys.argv[1]) if len(sys.argv) > 1 else main()
