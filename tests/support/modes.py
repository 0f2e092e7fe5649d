"""The ways to run a function: on each device, compiled and not."""

from typing import NamedTuple

import singe
from support.optional import HAS_TORCH


class Mode(NamedTuple):
    device: str
    compiled: bool

    def __str__(self):
        return f"{self.device}-jit" if self.compiled else self.device

    def wrap(self, function, **options):
        return singe.jit(function, **options) if self.compiled else function

    def run(self, function, *args):
        return self.wrap(function)(*args)


MODES = [
    Mode("numpy", False),
    Mode("cpu", False),
    Mode("cpu", True),
]
if HAS_TORCH:
    MODES += [Mode("torch", False), Mode("torch", True)]
