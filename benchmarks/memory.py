"""A training process's peak memory against PyTorch's."""

import fresh
import report
from report import Ratio, Target, mebibytes

SHARES = {"convnet": Target(0.6)}
OTHER_SHARE = Target(1)


def compare(names, _):
    report.heading(
        "Peak memory",
        f"The resident size of a whole process over its first {1 + fresh.LATER_STEPS} steps. "
        "The ratio takes the larger of singe's two.",
    )
    report.table(
        ("Workload", "singe, empty cache", "singe, warm cache", "PyTorch", "Ratio", "Target"),
        report.each(names, row).values(),
    )


def row(name):
    own = [start.peak_memory for start in fresh.of_singe(name)]
    peer = fresh.start("PyTorch", name).peak_memory
    share, target = Ratio(max(own) / peer), SHARES.get(name, OTHER_SHARE)
    return name, *map(mebibytes, (*own, peer)), share, target.judge(*share)
