"""A compiled step under `autocast`, against PyTorch's under its own."""

import os
import statistics

import report
import turns
from entrants import IN_BFLOAT16
from report import Target, duration

from singe.compiler.cpu import target

WORKLOADS = ("gpt-long", "gpt-wide", "unet")
SPEEDUP = Target(1.8, at_least=True)
OWN, *PYTORCH = IN_BFLOAT16


def row(name, times):
    peer = turns.fastest(times, PYTORCH)
    medians = (duration(statistics.median(times[entrant])) for entrant in (OWN, peer))
    speedup, gain = (turns.ratio(times[other], times[OWN]) for other in (peer, "singe"))
    verdict = SPEEDUP.judge(*speedup) if target.host().is_fast_at_bfloat16 else "unmeasured"
    return name, *medians, peer, speedup, verdict, gain


def compare(names, pace):
    method = "A whole training step under `singe.autocast`, and under `torch.autocast`."
    if not target.host().is_fast_at_bfloat16:
        if not os.environ.get("SINGE_BFLOAT16"):
            report.heading("bfloat16", "Unmeasured: this CPU is no faster in bfloat16.")
            return
        method += " This CPU is no faster in bfloat16, so these figures say nothing about speed."
    report.heading("bfloat16", method)
    races = turns.races((*IN_BFLOAT16, "singe"), names, pace)
    ratios = "singe's speedup", "Target", "Against singe's float32"
    header = "Workload", "singe", "PyTorch", "Fastest peer", *ratios
    report.table(header, [row(name, times) for name, (times, _) in races.items()])
