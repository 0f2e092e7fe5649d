"""Time a training step in singe and its peers: each in a process of its own, taking turns."""

import argparse
import importlib
import importlib.metadata
import itertools
import json
import math
import statistics
import subprocess
import sys
import time

import workloads

ENTRANTS = {
    "singe": ("with_singe", "prepare"),
    "PyTorch": ("with_pytorch", "prepare"),
    "PyTorch, channels last": ("with_pytorch", "prepare_channels_last"),
    "JAX": ("with_jax", "prepare"),
}
WARM_UP_STEPS = 20


def measure(entrant, workload, seconds):
    """The median of whole steps, called from Python with the loss read back."""
    module, function = ENTRANTS[entrant]
    step, to_tensor, params = getattr(importlib.import_module(module), function)(workload)
    batches = itertools.cycle(
        [tuple(map(to_tensor, batch)) for batch in workloads.batches(workload)]
    )
    first_loss = step(*next(batches))
    for _ in range(WARM_UP_STEPS):
        step(*next(batches))
    times, losses, deadline = [], [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline:
        losses.append(step(*next(batches)))
        times.append(time.perf_counter() - start)
    if not all(map(math.isfinite, losses)) or min(losses) >= first_loss:
        sys.exit(f"{entrant} does not train {workload}: its time means nothing.")
    return {"seconds": statistics.median(times), "params": params}


def compare(workload, rounds, seconds):
    entrants = [name for name in ENTRANTS if workload == "convnet" or "channels" not in name]
    times, sizes = {name: [] for name in entrants}, set()
    for _, name in itertools.product(range(rounds), entrants):
        command = [sys.executable, __file__, workload, "--only", name, "--seconds", str(seconds)]
        result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        times[name].append(result["seconds"] * 1e3)
        sizes.add(result["params"])
    if len(sizes) > 1:
        sys.exit(f"the {workload} models differ in size: {sizes}")
    print(f"\n{workload} ({sizes.pop():,} parameters, batch {workloads.BATCH})")
    medians = {name: statistics.median(values) for name, values in times.items()}
    for name, values in times.items():
        print(
            f"  {name:24}{medians[name]:9.3f} ms  (rounds: {min(values):.3f} to {max(values):.3f})"
        )
    peer = min(entrants[1:], key=medians.get)
    ratio = medians[peer] / medians["singe"]
    print(f"  singe is {ratio:.2f} times as fast as the fastest peer: {peer}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(workloads.INPUT_SHAPES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.0, help="of timed steps in each round")
    parser.add_argument("--only", choices=ENTRANTS, help="time one entrant here, and print JSON")
    options = parser.parse_args()
    if unknown := set(options.workloads) - workloads.INPUT_SHAPES.keys():
        parser.error(f"unknown workloads: {', '.join(unknown)}")
    if options.only:
        print(json.dumps(measure(options.only, options.workloads[0], options.seconds)))
        return
    print(
        ", ".join(
            f"{name} {importlib.metadata.version(name)}" for name in ("singe", "torch", "jax")
        )
    )
    for workload in options.workloads:
        compare(workload, options.rounds, options.seconds)


if __name__ == "__main__":
    main()
