"""Imported PyTorch models against the same ones in singe, and against PyTorch."""

import statistics
import tempfile

import report
import turns
from entrants import BACKEND, HUB_ENTRANTS, Process, takes_part
from report import Ratio, Target, duration
from steps import PYTORCH

INDUCTOR = [name for name in PYTORCH if name.startswith("torch.compile")]
AGAINST_NATIVE, AGAINST_PYTORCH = Target(1.1), Target(1.5, at_least=True)
AGAINST_INDUCTOR, FIRST_CALL = Target(1, at_least=True), Target(0.5)


def compare(names, pace):
    report.heading(
        "Imported models",
        "A training step of transformers' models. `singe` is the same model from "
        "`models.pretrained`, and the backend's step uses PyTorch's fused optimizer.",
    )
    races = report.each(names, lambda name: turns.race(tuple(HUB_ENTRANTS), name, pace)[0])
    ran = [entrant for entrant in HUB_ENTRANTS if any(entrant in x for x in races.values())]
    report.table(
        ("Workload", *ran),
        [
            (name, *(duration(statistics.median(times[e])) if e in times else "" for e in ran))
            for name, times in races.items()
        ],
    )
    report.table(
        ("Workload", "from_torch's time against singe's", "Target", "Its speedup", "Target"),
        [imported_row(name, times) for name, times in races.items()],
    )
    if INDUCTOR[0] in ran:
        print("\nThe first call is in a new process, with both compilers' caches empty.")
        first = ("Its first call", "Inductor's", "Ratio", "Target")
        report.table(
            ("Workload", "The backend's speedup over Inductor", "Target", *first),
            report.each(races, lambda name: backend_row(name, races[name])).values(),
        )


def imported_row(name, times):
    cost = turns.ratio(times["from_torch"], times["singe"])
    speedup = turns.ratio(times[turns.fastest(times, PYTORCH)], times["from_torch"])
    return name, cost, AGAINST_NATIVE.judge(*cost), speedup, AGAINST_PYTORCH.judge(*speedup)


def backend_row(name, times):
    rival = turns.fastest(times, [x for x in INDUCTOR if takes_part(x, name)])
    speedup = turns.ratio(times[rival], times[BACKEND])
    own, theirs = first_call(BACKEND, name), first_call(rival, name)
    share = Ratio(own / theirs)
    cells = duration(own), duration(theirs), share, FIRST_CALL.judge(*share)
    return name, speedup, AGAINST_INDUCTOR.judge(*speedup), *cells


def first_call(entrant, workload):
    with tempfile.TemporaryDirectory() as cache:
        environment = {"SINGE_CACHE": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
        with Process(entrant, workload, environment) as process:
            return process.ask("timed_step")
