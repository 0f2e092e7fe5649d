"""A compiled training step against the fastest peer's, and against the machine's peak."""

import os
import statistics
from typing import NamedTuple

import flops
import machine
import peak
import platformdirs
import report
import turns
import workloads
from report import Target, duration

PYTORCH = ("PyTorch", "PyTorch, channels last", "torch.compile", "torch.compile, channels last")
PEERS = (*PYTORCH, "JAX")
AIM, AIMED_SHARE = 3, 0.7


class Goal(NamedTuple):
    """How many times as fast as the fastest of its rivals a step must be."""

    least: float
    rivals: tuple[str, ...] = PEERS


GOALS = {
    "mlp-small": Goal(2.5),
    "mlp-wide": Goal(1.3),
    "convnet": Goal(2.5),
    "transformer": Goal(1.8),
    "mlp-odd": Goal(1.8),
    "convnet-odd": Goal(2),
    "transformer-odd": Goal(1.8),
    "resnet18": Goal(1, rivals=PYTORCH),
    "lstm": Goal(1, rivals=PYTORCH),
}
FAMILY_GOALS = {
    "sine": Goal(2),
    "gpt-long": Goal(2.5 if machine.is_zen_4_or_5() else 1.7, rivals=PYTORCH),
    "gpt-wide": Goal(2 if machine.is_zen_4_or_5() else 1.4, rivals=PYTORCH),
    "pinn": Goal(3 if machine.is_zen_4_or_5() else 2.5),
    "lstm-narrow": Goal(3 if machine.is_zen_4_or_5() else 2, rivals=PYTORCH),
    "recommender": Goal(2, rivals=PYTORCH),
    "unet": Goal(2, rivals=PYTORCH),
    "mobilenet": Goal(3 if machine.is_zen_4_or_5() else 2.5, rivals=PYTORCH),
    "actor-critic": Goal(6),
}
ONLY_AVX2 = {
    "SINGE_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2".strip(),
    # Inductor would find its code for AVX-512 in the usual cache, and compute wrong numbers.
    "TORCHINDUCTOR_CACHE_DIR": str(platformdirs.user_cache_path("singe-bench") / "inductor-avx2"),
}


def native(names, pace):
    report.heading(
        "A training step",
        "The median of whole steps, in float32 but for `pinn`, called from Python with the loss "
        "read back. Each "
        f"entrant has its own process, and they take turns for {pace.rounds} rounds of "
        f"{pace.seconds:g} s. A ratio's brackets hold its range over the rounds.",
    )
    compare(names, pace, machine.instruction_set())


def avx2(names, pace):
    found = machine.instruction_set()
    if found == "AVX-512":
        report.heading("With AVX2 only", "The same, with every entrant limited to AVX2.")
        compare(names, pace, "AVX2", ONLY_AVX2)
    elif found == "AVX2":
        report.heading("With AVX2 only", "This CPU has no AVX-512: the main tables already are so.")
    else:
        report.heading("With AVX2 only", "Skipped: this CPU has no AVX2.")


def compare(names, pace, instruction_set, environment=None):
    if not machine.cxx_compiler():
        print("\ntorch.compile is skipped: it needs a C++ compiler. Install one, or set CXX.")
    limit, entrants = peak.flops_per_second(instruction_set), ("singe", *PEERS)
    races = turns.races(entrants, names, pace, environment)
    ran = [entrant for entrant in entrants if any(entrant in times for times, _ in races.values())]
    report.table(
        ("Workload", *ran),
        [
            (name, *(duration(statistics.median(times[e])) if e in times else "" for e in ran))
            for name, (times, _) in races.items()
        ],
    )
    report.table(
        (
            "Workload",
            "Fastest peer",
            "singe's speedup",
            "Target",
            f"{AIM}x or {AIMED_SHARE:.0%} of the peak",
        ),
        [speedup_row(name, times, limit) for name, (times, _) in races.items()],
    )
    print(
        "\nThe arithmetic is that of the matrix products and direct convolutions, and the peak "
        f"with {instruction_set} is {limit / 1e9:.0f} GFLOP/s."
    )
    report.table(
        ("Workload", "Parameters", "GFLOP", "At the peak", "singe's share", "Fastest peer's share"),
        [share_row(name, *race, limit) for name, race in races.items()],
    )


def speedup_row(name, times, limit):
    goal = (GOALS | FAMILY_GOALS)[name]
    peer, rival = turns.fastest(times, PEERS), turns.fastest(times, goal.rivals)
    speedup, judged = (turns.ratio(times[other], times["singe"]) for other in (peer, rival))
    verdict = Target(goal.least, at_least=True).judge(*judged)
    if rival != peer:
        verdict += f", with {judged.value:.2f}x against {rival}"
    is_reached = speedup.value >= AIM or share_of_peak(name, times["singe"], limit) >= AIMED_SHARE
    return name, peer, speedup, verdict, "reached" if is_reached else ""


def share_of_peak(name, times, limit):
    limit *= getattr(workloads.WORKLOADS[name].model, "peak_share", 1)
    return flops.of_step(name) / limit / statistics.median(times)


def share_row(name, times, params, limit):
    entrants = "singe", turns.fastest(times, PEERS)
    shares = [share_of_peak(name, times[entrant], limit) for entrant in entrants]
    at_peak = duration(shares[0] * statistics.median(times["singe"]))
    work = f"{flops.of_step(name) / 1e9:.3g}"
    return name, f"{params:,}", work, at_peak, *(f"{share:.0%}" for share in shares)
