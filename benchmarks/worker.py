"""An entrant's process: it runs one workload as `entrants.Process` asks it to."""

import importlib
import itertools
import json
import math
import os
import resource
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hub_models
import numpy as np
import predictors
import texts
import transform_workloads
import workloads
from entrants import ENTRANTS, HUB_ENTRANTS, TRANSFORM_ENTRANTS

REQUIRED_FALL = 0.05
PATIENCE = 100
AGREEMENT = 1e-3
"""The largest error of a prediction, as a share of the largest output."""


class Timed:
    def time_steps(self, steps, seconds=0.0):
        """The median and mean time of at least this many steps, lasting at least this long."""
        times, deadline = [], time.perf_counter() + seconds
        while len(times) < steps or time.perf_counter() < deadline:
            times.append(self.timed_step())
        return {"median": statistics.median(times), "mean": statistics.fmean(times)}


class Predictor(Timed):
    def __init__(self, entrant, workload):
        self.predict = predictors.ENTRANTS[entrant](workload)
        self.entrant, self.inputs = entrant, predictors.example_inputs(workload)

    def size(self):
        return self.output.size

    def timed_step(self):
        start = time.perf_counter()
        self.output = self.predict(*self.inputs)
        return time.perf_counter() - start

    def output_bytes(self):
        return list(self.predict(*self.inputs).tobytes())

    def calls_per_second(self, callers, seconds):
        """In all, when this many threads call at once."""
        start = time.perf_counter()

        def keep_calling(_):
            calls = 0
            while not calls or time.perf_counter() < start + seconds:
                self.output = self.predict(*self.inputs)
                calls += 1
            return calls

        with ThreadPoolExecutor(callers) as threads:
            calls = sum(threads.map(keep_calling, range(callers)))
        return calls / (time.perf_counter() - start)

    def check(self):
        expected = np.load(predictors.file(predictors.EXPECTED))
        if not np.abs(self.output - expected).max() <= AGREEMENT * np.abs(expected).max():
            sys.exit(f"{self.entrant} predicts something else: its figures mean nothing.")


class Transformed(Timed):
    def __init__(self, entrant, workload):
        module, arguments = TRANSFORM_ENTRANTS[entrant]
        self.entrant, self.spec = entrant, transform_workloads.WORKLOADS[workload]
        self.call = importlib.import_module(module).prepare(self.spec, **arguments)

    def arrays(self):
        return [np.asarray(x) for x in self.spec.compared(self.results)]

    def size(self):
        return sum(array.size for array in self.arrays())

    def timed_step(self):
        self.results, start = None, time.perf_counter()
        self.results = self.call()
        return time.perf_counter() - start

    def check(self):
        """Leave the results for the section to compare."""
        np.savez(Path(os.environ[transform_workloads.RESULTS], self.entrant), *self.arrays())


class TextTrainer(Timed):
    def __init__(self, entrant, _):
        self.step, self.programs = texts.ENTRANTS[entrant]()
        self.batches = texts.batches()
        self.untrained = iter(range(len(self.batches)))

    def choose(self, index):
        self.batch = self.batches[index]

    def timed_step(self):
        start = time.perf_counter()
        self.loss = self.step(*self.batch)
        return time.perf_counter() - start

    def train(self, steps):
        """The time and the loss of a step on each of the next batches."""
        results = []
        for index in itertools.islice(self.untrained, steps):
            self.choose(index)
            results.append((self.timed_step(), self.loss))
        return results


class Trainer(Timed):
    def __init__(self, entrant, workload):
        module, arguments = (HUB_ENTRANTS if workload in hub_models.WORKLOADS else ENTRANTS)[
            entrant
        ]
        prepare = importlib.import_module(module).prepare
        self.step, self.to_tensor, self.params = prepare(workload, **arguments)
        self.entrant, self.workload, self.losses = entrant, workload, []
        self.feed(workloads.batches(workload))

    def feed(self, batches):
        self.batches = itertools.cycle([tuple(map(self.to_tensor, batch)) for batch in batches])

    def use_digits(self):
        """Real digits have blank pixels, so some of Adam's moments decay into denormals."""
        from singe.data.sources import digits

        images, labels = digits.load()
        workload = workloads.WORKLOADS[self.workload]
        images = (images / np.float32(255)).reshape(-1, *workload.model.item_shape)
        order = np.random.default_rng(0).permutation(len(labels))
        rows = order[: len(order) - len(order) % workload.batch].reshape(-1, workload.batch)
        self.feed((images[row], labels[row].astype(np.int64)) for row in rows)

    def size(self):
        return self.params

    def timed_step(self):
        batch, start = next(self.batches), time.perf_counter()
        loss = self.step(*batch)
        seconds = time.perf_counter() - start
        self.losses.append(loss)
        return seconds

    def check(self):
        """Stop, unless the loss has fallen, or does within a few more steps."""
        count = workloads.BATCHES
        for _ in range(PATIENCE):
            if not all(map(math.isfinite, self.losses)):
                break
            first, last = self.losses[:count], self.losses[count:][-count:]
            if len(last) == count and sum(last) < (1 - REQUIRED_FALL) * sum(first):
                return
            self.timed_step()
        sys.exit(f"{self.entrant} does not train {self.workload}: its figures mean nothing.")

    def peak_memory(self):
        """The most bytes that were resident at once."""
        status = Path("/proc/self/status")
        if not status.exists():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        # On Linux, ru_maxrss starts from the parent's peak.
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])

    def cpu_after_step(self):
        """CPU seconds used in the first idle second after a step, and in the next."""
        self.timed_step()
        return [cpu_while_asleep(1), cpu_while_asleep(1)]


def cpu_while_asleep(seconds):
    start = time.process_time()
    time.sleep(seconds)
    return time.process_time() - start


def wait_until_quiet():
    """Thread pools spin after a step, which would slow whoever is timed next."""
    for _ in range(250):
        if cpu_while_asleep(0.02) < 0.001:
            return
    sys.exit("Threads are still spinning after 5 s. Is OMP_WAIT_POLICY set to ACTIVE?")


def runner(workload):
    if workload == texts.WORKLOAD:
        return TextTrainer
    if workload in transform_workloads.WORKLOADS:
        return Transformed
    return Predictor if workload in (*predictors.WORKLOADS, predictors.DIGITS) else Trainer


def serve(entrant, workload):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a library prints must not pass for a reply
    timed = runner(workload)(entrant, workload)
    wait_until_quiet()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        reply = getattr(timed, method)(**arguments)
        wait_until_quiet()
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
