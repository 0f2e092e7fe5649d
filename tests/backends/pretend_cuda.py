"""A stand-in for `torch.cuda` on the CPU, which is as unforgiving as a capture.

Its graphs keep the ATen calls that were dispatched, and repeat them on the same tensors. No Python
of singe's runs again, so a value that was baked in gives a wrong result.
"""

import contextlib
import inspect
import math
import threading
import types
import weakref
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

_NEEDING_THE_HOST = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.nondeterministic_seeded,
}


def needs_the_host(function):
    """Whether an ATen op reads values back, takes some from Python, or draws from a generator."""
    return bool(_NEEDING_THE_HOST.intersection(function.tags)) or "lift_fresh" in str(function)


def tensors_in(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


class Operand:
    """The number of an earlier result, or a weak reference: a graph keeps no tensor alive."""

    def __init__(self, source):
        self.source = source

    def tensor(self, results):
        x = results[self.source] if isinstance(self.source, int) else self.source()
        assert x is not None, "the graph uses a tensor that has been freed"
        return x


class Call(NamedTuple):
    function: object
    arguments: tuple


class Capture(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self._numbers, self._count = WeakIdKeyDictionary(), 0
        self._overwritten = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if needs_the_host(function):
            raise RuntimeError(f"{function} is not permitted when stream is capturing")
        arguments = args, kwargs or {}
        self.calls.append(Call(function, tree_map_only(torch.Tensor, self._operand, arguments)))
        if function._schema.is_mutable:
            outside = [x for x in tensors_in(args[0]) if x not in self._numbers]
            self._overwritten += [(x, x.clone()) for x in outside]
        result = function(*args, **arguments[1])
        for x in tensors_in(result):
            self._numbers[x], self._count = self._count, self._count + 1
        return result

    def _operand(self, x):
        return Operand(self._numbers[x] if x in self._numbers else weakref.ref(x))

    def undo(self):
        """A capture computes nothing."""
        for x, before in reversed(self._overwritten):
            x.copy_(before)
        for x in self._numbers:
            if x._base is None:
                x.fill_(math.nan if x.is_floating_point() else 99)


class Stream:
    def __init__(self):
        self.waited_for, self.is_idle = None, True

    def wait_stream(self, other):
        self.waited_for = other

    def synchronize(self):
        self.is_idle = True


class Graph:
    def __init__(self, cuda):
        self.cuda, self.calls, self._capture = cuda, None, None

    def capture_begin(self, **options):
        inspect.signature(torch.cuda.CUDAGraph.capture_begin).bind(self, **options)
        cuda, stream = self.cuda, self.cuda.current_stream()
        assert stream is not cuda.default_stream() and not cuda.is_capturing
        assert options["capture_error_mode"] == "thread_local"
        (warmed,) = cuda.thread.streams_used - {stream}
        assert warmed.is_idle and warmed.waited_for is cuda.default_stream()
        self._pool = options["pool"] or object()
        assert options["pool"] in (None, *(graph.pool() for graph in cuda.graphs))
        cuda.is_capturing, self._capture = True, Capture().__enter__()

    def capture_end(self):
        if self._capture is None:
            raise RuntimeError("the stream is not capturing")
        capture, self._capture = self._capture, None
        capture.__exit__(None, None, None)
        capture.undo()
        self.cuda.is_capturing, self.calls = False, capture.calls
        self.cuda.captures += 1
        self.cuda.graphs.add(self)

    def pool(self):
        return self._pool

    def replay(self):
        self.cuda.launches += 1
        results = []
        # A launch dispatches nothing, so no mode of the caller's reaches it.
        with torch._C._DisableTorchDispatch(), torch.autocast("cpu", enabled=False):
            for function, arguments in self.calls:
                args, kwargs = tree_map_only(Operand, lambda x: x.tensor(results), arguments)
                results.extend(tensors_in(function(*args, **kwargs)))

    def __del__(self):
        self.cuda.destroyed_during_a_capture += self.cuda.is_capturing


class _Thread(threading.local):
    def __init__(self):
        self.stream, self.streams_used = None, set()


class PretendCuda:
    Stream = Stream

    def __init__(self):
        self.total_memory = 2**30
        self.captures = self.launches = self.destroyed_during_a_capture = 0
        self.is_capturing = False
        self.graphs = weakref.WeakSet()
        self.thread, self._default = _Thread(), Stream()

    def CUDAGraph(self):
        return Graph(self)

    def get_device_properties(self, place):
        return types.SimpleNamespace(total_memory=self.total_memory)

    def device(self, place):
        return contextlib.nullcontext()

    def default_stream(self, place=None):
        return self._default

    def current_stream(self, place=None):
        return self.thread.stream or self._default

    @contextlib.contextmanager
    def stream(self, stream):
        outer, self.thread.stream, stream.is_idle = self.thread.stream, stream, False
        self.thread.streams_used.add(stream)
        try:
            yield
        finally:
            self.thread.stream = outer

    def empty_cache(self):
        assert not self.is_capturing
