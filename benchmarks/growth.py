"""What must not grow: attention's memory with the length squared, a sparse step with its table."""

import contextlib

import fresh
import report
import turns
import workloads
from entrants import Process
from report import Target, mebibytes

LAYERS, MORE_MEMORY = ("attention-short", "attention-long"), Target(100, unit=" MB")
TABLES = ("sparse-large", "sparse-small")


def attention(*_):
    specs = [workloads.WORKLOADS[name].model for name in LAYERS]
    report.heading(
        "Attention's memory",
        f"A training step of one transformer layer of width {specs[0].width}, with "
        f"{specs[0].heads} heads and dropout. The peak resident size of a whole process.",
    )
    peaks = report.each(LAYERS, lambda name: fresh.with_empty_cache(name).peak_memory)
    if len(peaks) == len(LAYERS):
        short, long = peaks.values()
        row = mebibytes(short), mebibytes(long), MORE_MEMORY.judge((long - short) / 1e6)
        lengths = (f"Length {spec.length:,}" for spec in specs)
        report.table((*lengths, "Target for the difference"), [row])


def embeddings(_, pace):
    report.heading("Sparse embeddings", "The step of `recommender` with `sparse=True`, in turns.")
    rows = (f"{sum(workloads.WORKLOADS[name].model.tables):,} rows" for name in TABLES)
    report.table((*rows, "Ratio"), report.each(["sparse"], lambda _: sparse_row(pace)).values())


def sparse_row(pace):
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(Process("singe", name)) for name in TABLES}
        times = turns.median_steps(processes, pace)
        for process in processes.values():
            process.ask("check")
    return turns.side_by_side(*times.values())
