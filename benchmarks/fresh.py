"""What a new process measures: the time of its first step, and its peak memory."""

import functools
import tempfile
from typing import NamedTuple

from entrants import Process

LATER_STEPS = 7


class Start(NamedTuple):
    first_step: float
    later_step: float
    peak_memory: int

    @property
    def compiling(self):
        return self.first_step - self.later_step


def start(entrant, workload, environment=None):
    with Process(entrant, workload, environment) as process:
        first_step = process.ask("timed_step")
        later_step = process.ask("time_steps", steps=LATER_STEPS)["median"]
        peak_memory = process.ask("peak_memory")
        process.ask("check")
    return Start(first_step, later_step, peak_memory)


def with_empty_cache(workload, entrant="singe"):
    with tempfile.TemporaryDirectory() as cache:
        return start(entrant, workload, {"SINGE_CACHE": cache})


@functools.cache
def of_singe(workload):
    """With an empty cache of compiled code, and then with the cache which that process left."""
    with tempfile.TemporaryDirectory() as cache:
        return [start("singe", workload, {"SINGE_CACHE": cache}) for _ in range(2)]


def first_step_of_jax(workload):
    with Process("JAX", workload, {"JAX_ENABLE_COMPILATION_CACHE": "false"}) as process:
        return process.ask("timed_step")
