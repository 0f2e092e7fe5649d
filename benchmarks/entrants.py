"""Who is timed, and the process that each of them runs in."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import machine
import predictors
import workloads
from families import Family
from report import Failure

# The module whose `prepare` makes each entrant's step, and its arguments.
ENTRANTS = {
    "singe": ("with_singe", {}),
    "singe, uncompiled": ("with_singe", {"compiled": False}),
    "singe, checkpointed": ("with_singe", {"checkpointed": True}),
    "PyTorch": ("with_pytorch", {}),
    "PyTorch, channels last": ("with_pytorch", {"channels_last": True}),
    "torch.compile": ("with_pytorch", {"backend": "inductor"}),
    "torch.compile, channels last": (
        "with_pytorch",
        {"backend": "inductor", "channels_last": True},
    ),
    "JAX": ("with_jax", {}),
}
IN_BFLOAT16 = {
    f"{name}, bfloat16": (home, arguments | {"bfloat16": True})
    for name, (home, arguments) in ENTRANTS.items()
    if name == "singe" or home == "with_pytorch"
}
# The same for the workloads with loops and maps.
TRANSFORM_ENTRANTS = {
    "singe": ("transforms_in_singe", {}),
    "PyTorch": ("transforms_in_pytorch", {}),
    "torch.compile": ("transforms_in_pytorch", {"compiled": True}),
    "JAX": ("transforms_in_jax", {}),
}
# And for transformers' models.
BACKEND = 'backend="singe"'
HUB_ENTRANTS = {
    "singe": ("hub_models", {"imported": False}),
    "from_torch": ("hub_models", {"imported": True}),
    BACKEND: ("hub_models", {"backend": "singe"}),
    **{name: ("hub_models", x) for name, (home, x) in ENTRANTS.items() if home == "with_pytorch"},
}
ENTRANTS |= IN_BFLOAT16
ON_CPU = {"SINGE_DEVICE": "cpu", "JAX_PLATFORMS": "cpu"}
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1"}  # ONNX Runtime uploads it by default, from a thread


def takes_part(entrant, workload):
    if entrant.startswith("torch.compile") and not machine.cxx_compiler():
        return False
    spec = getattr(workloads.WORKLOADS.get(workload), "model", None)
    if isinstance(spec, Family) and entrant.partition(",")[0] not in ("singe", *spec.peers):
        return False
    if entrant.startswith("torch.compile") and spec:
        # Inductor puts a CPU's convolutions channels last in any case, and takes long to compile.
        return ("channels last" in entrant) == takes_images(workload)
    return "channels last" not in entrant or takes_images(workload)


def takes_images(workload):
    if workload in predictors.WORKLOADS:
        return workload in predictors.RESNETS
    return len(workloads.WORKLOADS[workload].model.item_shape) == 3


class Child(contextlib.AbstractContextManager):
    """An entrant's own process, which answers lines of JSON and sleeps between them."""

    def __init__(self, entrant, command, environment=None):
        self.entrant = entrant
        self.child = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | ON_CPU | NO_TELEMETRY | (environment or {}),
            bufsize=0,
        )

    def ask(self, method, **arguments):
        self.send(method, **arguments)
        return self.receive()

    def send(self, method, **arguments):
        with contextlib.suppress(BrokenPipeError):  # `receive` reports it
            self.child.stdin.write(json.dumps([method, arguments]).encode() + b"\n")

    def receive(self):
        if line := self.child.stdout.readline():
            return json.loads(line)
        raise Failure(f"{self.entrant} stopped with status {self.child.wait()}")

    def __exit__(self, error, *_):
        if error:
            self.child.kill()
        self.child.communicate()


class Process(Child):
    """An entrant running one workload in Python. A request calls a method in `worker.py`."""

    def __init__(self, entrant, workload, environment=None):
        command = [sys.executable, Path(__file__).with_name("worker.py"), entrant, workload]
        super().__init__(entrant, command, environment)
