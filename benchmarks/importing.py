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
    results = report.each(names, lambda name: measure(name, pace))
    races = {name: times for name, (times, _) in results.items()}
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
    if any(entrant in ran for entrant in INDUCTOR):
        print("\nThe first call is in a new process, with both compilers' caches empty.")
        first = ("Its first call", "Inductor's", "Ratio", "Target")
        report.table(
            ("Workload", "The backend's speedup over Inductor", "Target", *first),
            [backend_row(name, *result) for name, result in results.items()],
        )


def measure(name, pace):
    """The steps' times, and the first calls', whose compiled code the race then finds cached."""
    compilers = [x for x in (BACKEND, *INDUCTOR) if takes_part(x, name)]
    with tempfile.TemporaryDirectory() as cache:
        environment = {"SINGE_CACHE": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
        first_calls = {entrant: first_call(entrant, name, environment) for entrant in compilers}
        return turns.race(tuple(HUB_ENTRANTS), name, pace, environment)[0], first_calls


def first_call(entrant, workload, environment):
    with Process(entrant, workload, environment) as process:
        return process.ask("timed_step")


def imported_row(name, times):
    cost = turns.ratio(times["from_torch"], times["singe"])
    speedup = turns.ratio(times[turns.fastest(times, PYTORCH)], times["from_torch"])
    return name, cost, AGAINST_NATIVE.judge(*cost), speedup, AGAINST_PYTORCH.judge(*speedup)


def backend_row(name, times, first_calls):
    rival = turns.fastest(times, INDUCTOR)
    speedup = turns.ratio(times[rival], times[BACKEND])
    own, theirs = first_calls[BACKEND], first_calls[rival]
    share = Ratio(own / theirs)
    cells = duration(own), duration(theirs), share, FIRST_CALL.judge(*share)
    return name, speedup, AGAINST_INDUCTOR.judge(*speedup), *cells
