"""What a new process measures: the time of its first step, and its peak memory."""

import functools
import tempfile
from typing import NamedTuple

from entrants import Process

LATER_STEPS = 7


class Start(NamedTuple):
    first_step: float
    peak_memory: int


def start(entrant, workload, environment=None):
    with Process(entrant, workload, environment) as process:
        first_step = process.ask("timed_step")
        process.ask("time_steps", steps=LATER_STEPS)
        peak_memory = process.ask("peak_memory")
        process.ask("check")
    return Start(first_step, peak_memory)


@functools.cache
def of_singe(workload):
    """With an empty cache of compiled code, and then with the cache which that process left."""
    with tempfile.TemporaryDirectory() as cache:
        return [start("singe", workload, {"SINGE_CACHE": cache}) for _ in range(2)]


def first_step_of_jax(workload):
    with Process("JAX", workload, {"JAX_ENABLE_COMPILATION_CACHE": "false"}) as process:
        return process.ask("timed_step")
