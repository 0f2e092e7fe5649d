"""What a checkpoint on each block of a deep transformer saves in memory, and costs in time."""

import agreement
import fresh
import report
import turns
import with_singe
import workloads
from report import Ratio, Target, mebibytes

import singe
from singe import nn

WORKLOAD = "transformer-deep"
ENTRANTS = ("singe, checkpointed", "singe")
MEMORY_SHARE = Target(0.5)
ROUNDING = 1e-4  # the two programs are fused differently


def compare(_, pace):
    report.heading(
        "Checkpoints",
        f"A training step of {workloads.WORKLOADS[WORKLOAD].model.layers} transformer blocks with "
        "dropout, with `singe.checkpoint` on each and without. Memory is the peak resident size of "
        "a whole process that starts with an empty cache. The gradients must agree.",
    )
    for rows, error in report.each(["checkpoint"], lambda _: measure(pace)).values():
        report.table(("", "With", "Without", "Ratio", "Target"), rows)
        print(f"\nThe gradients differ by at most {error:.1e} of a tensor's largest element.")


def measure(pace):
    error = agreement.require("the gradients", *both_gradients(), within=ROUNDING)
    peaks = [fresh.with_empty_cache(WORKLOAD, entrant).peak_memory for entrant in ENTRANTS]
    share = Ratio(peaks[0] / peaks[1])
    times, _ = turns.race(ENTRANTS, WORKLOAD, pace)
    memory = "Peak memory", *map(mebibytes, peaks), share, MEMORY_SHARE.judge(*share)
    return [memory, ("A step", *turns.side_by_side(*times.values()), "")], error


def both_gradients():
    @singe.jit
    def gradients(model, x, y):
        grads = nn.cross_entropy(model(x), y).backward()
        return [grads[param] for param in model.parameters().values()]

    def with_same_dropout(model):
        singe.seed(1)
        return [grad.numpy() for grad in gradients(model, *workloads.batches(WORKLOAD, 1)[0])]

    singe.seed(0)
    model = with_singe.build(WORKLOAD)
    return map(with_same_dropout, (with_singe.with_checkpoints(model), model))
