"""Time a training step on an NVIDIA GPU: singe's beside eager PyTorch's and torch.compile's."""

import argparse
import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
import statistics
import sys
import warnings

import report
import steps
import turns
import worker
import workloads

# What each entrant is in `entrants.ENTRANTS`, and its environment.
ENTRANTS = {
    "singe": ("singe", {"SINGE_CUDA_GRAPHS": "1"}),
    "singe, op by op": ("singe", {"SINGE_CUDA_GRAPHS": "0"}),
    "PyTorch": ("PyTorch", {}),
    "torch.compile": ("torch.compile", {"TORCHINDUCTOR_CUDAGRAPHS": "0"}),
    "torch.compile, CUDA graphs": ("torch.compile", {"TORCHINDUCTOR_CUDAGRAPHS": "1"}),
}
PEERS = [name for name in ENTRANTS if not name.startswith("singe")]
WARM_UP_STEPS = 5  # enough for every entrant to compile and capture

trainer = None
"""In an entrant's process, its `worker.Trainer`."""


def start(entrant, workload, place):
    global trainer
    name, environment = ENTRANTS[entrant]
    os.environ.update(environment, SINGE_DEVICE=f"torch:{place}")
    # Falling back to op by op must not pass for a graph's time.
    warnings.filterwarnings("error", "jit: .* op by op")
    import torch

    with torch.device(place):
        trainer = worker.Trainer(name, workload)
    if name != "singe":
        on_host = trainer.to_tensor
        trainer.to_tensor = lambda array: on_host(array).to(place)
        trainer.feed(workloads.batches(workload))
    trainer.time_steps(WARM_UP_STEPS)
    return trainer.size()


def median_step(seconds):
    return trainer.time_steps(turns.FEWEST_STEPS, seconds)["median"]


def check():
    trainer.check()


def ask(entrant, process, function, *arguments):
    try:
        return process.submit(function, *arguments).result()
    except (Exception, SystemExit) as error:
        raise report.Failure(f"{entrant}: {error}") from error


def race(workload, pace, place):
    """Each entrant's median step in every round."""
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        askers = {}
        for entrant in ENTRANTS:
            process = stack.enter_context(concurrent.futures.ProcessPoolExecutor(1, spawn))
            askers[entrant] = functools.partial(ask, entrant, process)
        sizes = {
            entrant: asker(start, entrant, workload, place) for entrant, asker in askers.items()
        }
        if len(set(sizes.values())) > 1:
            raise report.Failure(f"the models differ in size: {sizes}")
        measures = {e: functools.partial(a, median_step, pace.seconds) for e, a in askers.items()}
        times = turns.alternate(measures, pace.rounds)
        for asker in askers.values():
            asker(check)
    return times


def compare(names, pace, place):
    races = report.each(names, lambda name: race(name, pace, place))
    report.table(
        ("Workload", *ENTRANTS, "Fastest peer", "singe's speedup"),
        [row(name, times) for name, times in races.items()],
    )


def row(name, times):
    peer = turns.fastest(times, PEERS)
    medians = (report.duration(statistics.median(times[entrant])) for entrant in ENTRANTS)
    return name, *medians, peer, turns.ratio(times[peer], times["singe"])


def parse():
    choices = f"Workloads: {', '.join(steps.GOALS)}."
    parser = argparse.ArgumentParser(description=__doc__, epilog=choices)
    parser.add_argument("names", nargs="*", help="workloads; by default, all")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each entrant takes")
    parser.add_argument("--seconds", type=float, default=0.3, help="of timed steps in each turn")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.names if name not in steps.GOALS]:
        parser.error(f"no workload is called {', '.join(unknown)}. {choices}")
    if options.rounds < 1 or not 0 <= options.seconds < float("inf"):
        parser.error("--rounds must be 1 or more, and --seconds finite and not negative.")
    return options.names or list(steps.GOALS), turns.Pace(options.rounds, options.seconds)


def main():
    names, pace = parse()
    import singe

    try:
        singe.set_default_device("cuda")
    except singe.SingeError as error:
        report.heading("A training step on a GPU", f"Skipped: {error}")
        return
    import torch

    report.heading(
        "A training step on a GPU",
        f"On {torch.cuda.get_device_name(0)}, with PyTorch {torch.__version__} and its default "
        "settings. The median of whole float32 steps on batches that are already there, with the "
        f"loss read back. Each entrant has its own process, and they take turns for {pace.rounds} "
        f"rounds of {pace.seconds:g} s. A ratio's brackets hold its range over the rounds.",
    )
    compare(names, pace, "cuda")
    if report.failures:
        sys.exit("\n".join(["Some measurements failed:", *report.failures]))


if __name__ == "__main__":
    main()
