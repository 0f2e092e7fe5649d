"""Time `Learner.fit` on the convnet with two one-thread ranks, against one."""

import functools
import itertools
import json
import math
import statistics
import sys
import tempfile
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import report
import turns
import with_singe
import workloads
from report import Failure, Target, duration

import singe
from singe import data, train
from singe.train.distributed import group

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import launching

WORKLOAD = "convnet"
SPEC = workloads.WORKLOADS[WORKLOAD]
STEPS = 50
EPOCHS = 4
"""The first, which compiles, is not timed."""
SPEEDUP = Target(1.6, at_least=True)
ENTRANTS = {"1 rank": ("mpiexec", 1), "2, mpiexec": ("mpiexec", 2), "2, torchrun": ("torchrun", 2)}
UNCONNECTED = "2, unconnected"
ONE_THREAD = {"SINGE_THREADS": "1"}
MACHINES = (8, 64)
# Assumed, not measured: bytes a second each way, and the seconds that a message takes.
NETWORKS = {
    "1 Gbit/s": (1.25e8, 100e-6),
    "10 Gbit/s": (1.25e9, 50e-6),
    "100 Gbit/s": (1.25e10, 5e-6),
}


def metered(function, totals, size):
    def call(argument):
        start = time.perf_counter()
        result = function(argument)
        totals["waiting"] += time.perf_counter() - start
        totals["bytes"] += size(result)
        totals["collectives"] += 1
        return result

    return call


def train_as_rank(folder, batch):
    """Rank 0 writes what the mean step costs, with loading, metrics, logs and checkpoints."""
    team, totals, marks = group.current(), dict.fromkeys(("waiting", "bytes", "collectives"), 0), []
    team.all_reduce = metered(
        team.all_reduce, totals, lambda total: total.size * total.dtype.itemsize
    )
    team.broadcast = metered(team.broadcast, totals, len)
    images, labels = zip(*workloads.batches(WORKLOAD, STEPS), strict=True)
    dataset = data.ArrayDataset(*(np.concatenate(x)[: STEPS * batch] for x in (images, labels)))
    clock = types.SimpleNamespace(
        on_train_epoch_end=lambda _: marks.append(totals | {"step": time.perf_counter()})
    )
    singe.seed(0)
    learner = train.Learner(
        with_singe.build(WORKLOAD),
        with_singe.rule(WORKLOAD),
        step=train.classify,
        metrics=[train.Accuracy()],
        epochs=EPOCHS,
        directory=Path(folder, "run"),
        callbacks=[clock],
        display="none",
    )
    learner.fit(data.DataLoader(dataset, batch_size=batch, shuffle=True))
    if not learner.history[-1]["train/loss"] < learner.history[0]["train/loss"]:
        sys.exit("the loss did not fall")
    if team.rank == 0:
        steps = (EPOCHS - 1) * STEPS
        costs = {name: (marks[-1][name] - marks[0][name]) / steps for name in marks[0]}
        Path(folder, "costs.json").write_text(json.dumps(costs))


def measure(launcher, ranks, batch=SPEC.batch):
    with tempfile.TemporaryDirectory() as folder:
        ended = launching.launch(launcher, ranks, __file__, folder, batch, env=ONE_THREAD)
        if ended.returncode:
            raise Failure(f"{launcher} failed:\n{ended.stderr}")
        return json.loads(Path(folder, "costs.json").read_text())


def unconnected():
    """The slower of two lone processes with half a batch each: about what the machine allows."""
    with ThreadPoolExecutor(2) as threads:
        both = [threads.submit(measure, "mpiexec", 1, SPEC.batch // 2) for _ in range(2)]
        return max((one.result() for one in both), key=lambda costs: costs["step"])


def race(rounds):
    if why := launching.why_no_namespace():
        raise Failure(f"launchers listen on every interface, and cannot be isolated here: {why}")
    measures = {name: functools.partial(measure, *how) for name, how in ENTRANTS.items()}
    return turns.alternate(measures | {UNCONNECTED: unconnected}, rounds)


def median(rounds, name):
    return statistics.median(costs[name] for costs in rounds)


def compare(_, pace):
    report.heading(
        "Two ranks",
        f"The mean step of `Learner.fit` on {WORKLOAD}, over {EPOCHS - 1} epochs of {STEPS} "
        f"batches of {SPEC.batch}, which the ranks divide. Each has one thread. Collectives "
        "include the wait for the other rank. Two unconnected processes, with half a batch each, "
        "show what the machine allows.",
    )
    if not (results := report.each([WORKLOAD], lambda _: race(pace.rounds)).get(WORKLOAD)):
        return
    alone, with_mpi, *_ = results.values()

    def row(name, rounds):
        step, waiting = median(rounds, "step"), median(rounds, "waiting")
        if rounds is alone:
            return name, duration(step), duration(step), "", "", "", ""
        speedup = turns.ratio(*([costs["step"] for costs in each] for each in (alone, rounds)))
        if name == UNCONNECTED:
            return name, duration(step), duration(step), "", "", speedup, ""
        times = map(duration, (step, step - waiting, waiting))
        return name, *times, f"{median(rounds, 'bytes'):,.0f}", speedup, SPEEDUP.judge(*speedup)

    header = ("Ranks", "Step", "Compute", "Collectives", "Bytes", "Speed-up", "Target")
    report.table(header, itertools.starmap(row, results.items()))
    estimate(median(alone, "step"), median(with_mpi, "bytes"), median(with_mpi, "collectives"))


def estimate(compute, size, collectives):
    print(
        f"\nAn estimate, not a measurement: one such rank on each machine, with {SPEC.batch} items "
        f"each and {collectives:.1f} collectives a step. The speed-up is in items a second."
    )

    def cell(machines, bandwidth, latency):
        # A roll call for each collective, and two more rounds for the gradients.
        messages = (collectives + 2) * math.log2(machines)
        step = compute + 2 * (machines - 1) / machines * size / bandwidth + messages * latency
        return f"{duration(step)}, {machines * compute / step:.1f}x"

    rows = [(name, *(cell(n, *link) for n in MACHINES)) for name, link in NETWORKS.items()]
    report.table(("Network", *(f"{n} machines" for n in MACHINES)), rows)


if __name__ == "__main__":
    train_as_rank(sys.argv[1], int(sys.argv[2]))
