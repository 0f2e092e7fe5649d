"""Training on changing shapes with `free_axes`, against PyTorch and against exact shapes."""

import contextlib
import functools
import tempfile

import agreement
import numpy as np
import report
import texts
import turns
from entrants import Process
from report import Ratio, Target, duration

PROGRAMS, STEP_SHARE, RUN_SHARE = Target(16, unit=""), Target(1.25), Target(1)
SAMPLE = 7
"""How many shapes are also compiled exactly. One more, and `jit` would warn."""
TURN = 10
"""The batches that an entrant trains on before it is the other's turn."""


def compare(_, pace):
    report.heading(
        "Free axes",
        f"A transformer trained on {texts.BATCHES} batches of 1 to {texts.MOST_TEXTS} texts, with "
        f"lengths from {texts.SHORTEST} to {texts.LONGEST}. singe starts with an empty cache, and "
        "the whole run includes its compiling. It takes turns with PyTorch, from the same weights, "
        "and their losses must agree. Then steps are timed against programs for the exact shapes.",
    )
    for run, steps in report.each(["free-axes"], lambda _: measure(pace)).values():
        report.table(("Programs", "Target", "singe's run", "PyTorch's", "Ratio", "Target"), [run])
        report.table(("Texts x length", "Free axes", "Exact shape", "Ratio", "Target"), steps)


def measure(pace):
    with contextlib.ExitStack() as stack:
        environment = {"SINGE_CACHE": stack.enter_context(tempfile.TemporaryDirectory())}
        free, exact, peer = (
            stack.enter_context(Process(entrant, texts.WORKLOAD, environment))
            for entrant in texts.ENTRANTS
        )
        for process in (free, exact, peer):
            process.ask("programs")  # nobody is timed while another is still starting
        return run_row(free, peer), step_rows(free, exact, pace)


def run_row(*processes):
    measures = {p.entrant: functools.partial(p.ask, "train", steps=TURN) for p in processes}
    own, peer = map(np.concatenate, turns.alternate(measures, texts.BATCHES // TURN).values())
    agreement.require("the losses of singe and PyTorch", [own[:, 1]], [peer[:, 1]])
    programs, seconds = processes[0].ask("programs"), (own[:, 0].sum(), peer[:, 0].sum())
    share = Ratio(seconds[0] / seconds[1])
    return (
        programs,
        PROGRAMS.judge(programs),
        *map(duration, seconds),
        share,
        RUN_SHARE.judge(*share),
    )


def step_rows(free, exact, pace):
    """For batches spread evenly from the smallest to the largest, and for all of those together."""
    shapes = [ids.shape for ids, _ in texts.batches()]
    by_size = np.argsort(np.prod(shapes, axis=1), kind="stable")
    times = {}
    for index in by_size[np.linspace(0, len(shapes) - 1, SAMPLE).astype(int)].tolist():
        for process in (free, exact):
            process.ask("choose", index=index)
            process.ask("timed_step")
        rounds = turns.median_steps({"free": free, "exact": exact}, pace)
        times["{} x {}".format(*shapes[index])] = list(rounds.values())
    times["Together"] = np.sum(list(times.values()), axis=0).tolist()
    return [(name, *turns.compared(*pair, STEP_SHARE)) for name, pair in times.items()]
