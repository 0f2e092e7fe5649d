"""Compare the cost of a one-weight model's 10,000th epoch with that of its 10th."""

import contextlib
import io
import itertools
import statistics
import tempfile
import time
import types
from pathlib import Path

import numpy as np
import report

from singe import data, nn, optim, train

FIRST, LAST = 10, 10_000
WINDOW = 100
"""One epoch is too short to time, so each figure is the median of this many."""


def bytes_written():
    """By this process, to any file. Only Linux says."""
    with contextlib.suppress(OSError):
        return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])
    return float("nan")


def costs(epochs):
    """The seconds and the bytes of epochs 2 and later, with their checkpoints, by epoch."""
    marks = []
    mark = types.SimpleNamespace(
        on_valid_epoch_end=lambda _: marks.append((time.perf_counter(), bytes_written()))
    )
    x = np.linspace(-1, 1, 8, dtype=np.float32)[:, None]
    loader = data.DataLoader(data.ArrayDataset(x, 3 * x), batch_size=4, shuffle=True)
    # So slow that every epoch is the best so far, and all write the same files.
    rule = optim.SGD(lr=1e-5)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        train.Learner(
            nn.Linear(1, 1, bias=False),
            rule,
            step=train.regress,
            epochs=epochs,
            patience=100,
            directory=folder,
            callbacks=[mark],
            display="plain",
        ).fit(loader, loader)
    return dict(enumerate((np.subtract(b, a) for a, b in itertools.pairwise(marks)), 2))


def main():
    report.heading(
        "A long run",
        f"An epoch of a one-weight model, with validation, logs and a checkpoint: the median of "
        f"{WINDOW} in a row. A new run follows the long one, to show how far the machine drifted.",
    )
    long, short = costs(LAST), costs(FIRST + WINDOW)

    def medians(run, first):
        window = [run[epoch] for epoch in range(first, first + WINDOW)]
        return [statistics.median(column) for column in zip(*window, strict=True)]

    found = {
        f"From the {FIRST}th": medians(long, FIRST),
        f"Up to the {LAST:,}th": medians(long, LAST - WINDOW + 1),
        f"From the {FIRST}th of the new run": medians(short, FIRST),
    }
    rows = [(name, report.duration(s), f"{size:,.0f}") for name, (s, size) in found.items()]
    report.table(("Epochs", "Time", "Bytes written"), rows)


if __name__ == "__main__":
    main()
