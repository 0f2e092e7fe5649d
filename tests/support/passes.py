"""Running the compiler's passes on a small function, without generating code."""

import textwrap
from unittest import mock

import singe
from singe.backends import devices
from singe.backends.numpy import NumpyBackend
from singe.compiler import pipeline
from singe.compiler.cpu.target import Target
from singe.compiler.printing import Printer
from singe.graph.tracing import Trace

AVX2 = Target("x86_64-unknown-linux-gnu", "haswell", "", 8, 16, True, threads=2)
"""Fixed, so that tiles are the same on every machine."""


def traced(function, *operands):
    """Each operand is a float32 tensor's shape, or a shape and a type."""
    trace = Trace(devices.backend_of("cpu"))
    types = [x if x and isinstance(x[0], tuple) else (x, singe.float32) for x in operands]
    inputs = [trace.input(*pair) for pair in types]
    with trace.recording():
        result = function(*(singe.Tensor._of(trace, x, x.shape, x.dtype) for x in inputs))
    outputs = [y._data for y in (result if isinstance(result, tuple) else [result])]
    return trace.graph(inputs, outputs)


def observed(graph, observer):
    with mock.patch.object(pipeline, "observers", [*pipeline.observers, observer]):
        pipeline.plan(graph, AVX2, NumpyBackend())


def results(function, *operands):
    """What each pass gives, by its name."""
    found = {}
    observed(traced(function, *operands), found.__setitem__)
    return found


def printed(function, *operands):
    """What each pass gives as text, by its name."""
    printer = Printer()
    observed(traced(function, *operands), printer)
    return printer.texts


def text(lines):
    return textwrap.dedent(lines).strip()
