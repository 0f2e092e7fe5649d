"""When a CUDA graph is recorded and dropped, what a call costs, and falling back without one."""

import gc
import itertools
import math

import pytest
import torch
from backends import pretend_cuda
from torch.utils._python_dispatch import TorchDispatchMode

import singe
from singe import nn
from singe.backends.torch import elementwise, graphs, hardware
from singe.backends.torch.agreement import agrees
from singe.backends.torch.backend import TorchBackend
from singe.core.errors import SingeWarning
from singe.core.ops import Op


class Dispatched(TorchDispatchMode):
    def __enter__(self):
        self.names = []
        return super().__enter__()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


def negation(size=4):
    """A new program, as a function of a number."""
    compiled = singe.jit(lambda x: -x)
    return lambda value: compiled(singe.full(size, float(value)))[0].item()


def called(program, times):
    assert [program(n) for n in range(times)] == [-n for n in range(times)]
    return program


def test_a_program_is_recorded_at_its_second_call(pretend):
    program = called(negation(), 1)
    assert pretend.captures == 0
    called(program, 4)
    assert (pretend.captures, pretend.launches) == (1, 4)


def test_a_call_costs_a_few_calls_of_pytorch_however_many_tensors_and_checks(pretend, monkeypatch):
    losses = singe.jit(lambda xs, labels: [nn.cross_entropy(x * 2, labels) for x in xs])
    arguments = [singe.ones((2, 3)) + n for n in range(20)], singe.tensor([0, 2])
    losses(*arguments), losses(*arguments)
    reads, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: reads.append(x.shape) or tolist(x))
    with Dispatched() as dispatched:
        losses(*arguments)
    assert dispatched.names == ["_foreach_copy_"] * 2 + ["_foreach_clone"] * 2
    assert reads == [(40,)]
    (graph,) = pretend.graphs
    assert torch.ops.aten.full.default not in {call.function for call in graph.calls}


def test_a_callers_own_stream_runs_op_by_op(pretend):
    program = called(negation(), 2)
    with pretend.stream(pretend.Stream()):
        called(program, 3), called(negation(), 3)
    assert (pretend.captures, pretend.launches) == (1, 1)


def test_a_program_without_kernels_is_not_recorded(pretend):
    function = singe.jit(lambda x: (x, x[:0] + 1))
    assert [function(singe.ones(2))[1].shape for _ in range(3)] == [(0,)] * 3
    assert pretend.captures == 0


def test_graphs_share_a_pool_and_go_with_their_functions(pretend):
    programs = [called(negation(), 2) for _ in range(3)]
    assert (len(pretend.graphs), len({graph.pool() for graph in pretend.graphs})) == (3, 1)
    programs.clear()
    gc.collect()
    assert not pretend.graphs
    called(negation(), 3)


def test_no_graph_is_destroyed_during_a_capture(pretend, monkeypatch):
    doomed = [called(negation(), 2)]

    def negative(x):
        if pretend.is_capturing:
            doomed.clear()
            gc.collect()
        return -x

    monkeypatch.setitem(elementwise.FUNCTIONS, Op.NEGATIVE, negative)
    program = called(negation(), 2)
    assert (len(pretend.graphs), pretend.destroyed_during_a_capture, program(5)) == (1, 0, -5)


@pytest.mark.parametrize("limit", ["memory", "count"])
def test_the_graph_used_longest_ago_makes_room(limit, pretend, monkeypatch):
    if limit == "memory":
        pretend.total_memory = 2 * 8000 / graphs.SHARE_OF_MEMORY
    else:
        monkeypatch.setattr(graphs, "RECORDINGS_KEPT", 2)
    first, second = (called(negation(1000), 2) for _ in range(2))
    called(first, 1)
    third = called(negation(1000), 2)
    for program, launches in ((first, 1), (second, 0), (third, 1)):
        before = pretend.launches
        called(program, 1)
        assert pretend.launches - before == launches
    assert len(pretend.graphs) == 2


def test_programs_that_do_not_all_fit_are_recorded_ever_more_rarely(pretend, monkeypatch):
    monkeypatch.setattr(graphs, "RECORDINGS_KEPT", 2)
    programs = [negation() for _ in range(3)]
    for number in range(128):
        assert [program(number) for program in programs] == [-number] * 3
    assert 3 < pretend.captures <= 3 * math.log2(128)


def test_explain_says_whether_a_graph_is_used(pretend):
    function, x = singe.jit(lambda x: -x), singe.ones(256)
    assert "will, after its next calls, be replayed as one CUDA graph" in function.explain(x)
    function(x), function(x)
    assert "is replayed as one CUDA graph, with 2.0 KiB of buffers" in function.explain(x)
    pretend.total_memory, large = 2**14, singe.ones(1024)
    function(large), function(large)
    assert "No CUDA graph is used, because its buffers would take 8.0" in function.explain(large)
    assert pretend.captures == 1


def assert_falls_back(pretend, cause):
    function = singe.jit(lambda x: -x, donate="x")
    assert function(singe.ones(4)).tolist() == [-1] * 4
    with pytest.warns(SingeWarning, match=f"op by op from now on.*{cause}") as warned:
        assert function(singe.full(4, 2.0)).tolist() == [-2] * 4
    assert [warning.filename for warning in warned] == [__file__]
    before = pretend.captures, pretend.launches
    assert function(singe.full(4, 3.0)).tolist() == [-3] * 4
    called(negation(), 3)
    assert (pretend.captures, pretend.launches) == before
    assert cause in function.explain(singe.ones(4))


@pytest.mark.parametrize(
    ("negative", "cause"),
    [
        (lambda x: torch.full_like(x, -x[0].item()), "_local_scalar_dense"),
        (lambda x: -x + 0 * x.nonzero().sum(), "nonzero"),
        (lambda x: x * torch.tensor([-1.0]), "lift_fresh"),
    ],
)
def test_an_op_that_cannot_be_captured_falls_back(negative, cause, pretend, monkeypatch):
    monkeypatch.setitem(elementwise.FUNCTIONS, Op.NEGATIVE, negative)
    assert_falls_back(pretend, cause)


@pytest.mark.parametrize("method", ["capture_begin", "replay"])
def test_an_error_of_cuda_falls_back(method, pretend, monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError("CUDA error: unknown\nAdvice that runs on.")

    monkeypatch.setattr(pretend_cuda.Graph, method, fail)
    assert_falls_back(pretend, "RuntimeError: CUDA error: unknown")


def test_a_launch_that_computes_nothing_falls_back_and_drops_every_graph(pretend, monkeypatch):
    earlier = called(negation(), 2)
    monkeypatch.setattr(pretend_cuda.Graph, "replay", lambda self: None)
    assert_falls_back(pretend, "first results differed")
    assert not pretend.graphs and earlier(3) == -3


def test_a_launch_that_misses_a_check_falls_back(pretend, monkeypatch):
    monkeypatch.setattr(pretend_cuda.Graph, "replay", lambda self: None)
    function = singe.jit(lambda x, labels: (nn.cross_entropy(x, labels), None)[1])
    function(singe.ones((1, 2)), singe.tensor([1]))
    with pytest.warns(SingeWarning, match="differed"):
        function(singe.ones((1, 2)), singe.tensor([1]))
    with pytest.raises(singe.SingeError, match="5"):
        function(singe.ones((1, 2)), singe.tensor([5]))


def test_an_interrupted_capture_is_ended_and_tried_again(pretend, monkeypatch):
    def negative(x):
        if pretend.is_capturing and not pretend.captures:
            raise KeyboardInterrupt
        return -x

    monkeypatch.setitem(elementwise.FUNCTIONS, Op.NEGATIVE, negative)
    function, x = singe.jit(lambda x: -x, donate="x"), singe.ones(2)
    function(singe.ones(2))
    with pytest.raises(KeyboardInterrupt):
        function(x)
    assert function(function(x)).tolist() == [1, 1]
    assert pretend.launches == 2


def test_graphs_give_their_memory_back_when_it_runs_out(pretend, monkeypatch):
    def negative(x):
        if pretend.graphs or x.numel() > 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return -x

    earlier = called(negation(), 2)
    monkeypatch.setitem(elementwise.FUNCTIONS, Op.NEGATIVE, negative)
    with pytest.warns(SingeWarning, match="memory ran out"):
        called(negation(), 3)
    called(earlier, 3)
    with pytest.raises(torch.OutOfMemoryError):
        negation(5)(1)


@pytest.mark.parametrize(
    ("found", "reruns", "verdict"),
    [
        ([1.0, 1e-9, math.nan, math.inf], [], True),
        ([1.000001, -1e-9, math.nan, math.inf], [], True),
        ([1.001, 1e-9, math.nan, math.inf], [], False),
        ([1.001, 1e-9, math.nan, math.inf], [1.0, 1.0, 0.999], True),
        ([1.1, 1e-9, math.nan, math.inf], [0.999], False),
        ([math.nan, 1e-9, math.nan, math.inf], [0.999], False),
        ([1.0, 1e-9, 0.0, math.inf], [], False),
        ([1.0, 1e-9, math.nan, -math.inf], [], False),
    ],
)
def test_floats_may_differ_by_rounding_or_as_much_as_reruns_do(found, reruns, verdict):
    def results(first):
        return [torch.tensor([first, 1e-9, math.nan, math.inf])]

    reruns = map(results, itertools.chain(reruns, itertools.repeat(1.0)))
    assert agrees([torch.tensor(found)], results(1.0), reruns.__next__) is verdict


def test_ints_must_be_equal():
    expected = [torch.tensor([2**60]), torch.tensor([True]), torch.zeros(0)]
    assert agrees(expected, expected, lambda: expected)
    assert not agrees([expected[0] + 1, *expected[1:]], expected, lambda: expected)


@pytest.mark.parametrize(
    ("device", "setting", "has_graphs"),
    [("torch:cuda:0", "", True), ("torch:cuda:0", "0", False), ("torch", "1", False)],
)
def test_only_cuda_records_and_can_be_told_not_to(device, setting, has_graphs, monkeypatch):
    monkeypatch.setattr(hardware, "_cuda_count", lambda: 1)
    monkeypatch.setenv("SINGE_CUDA_GRAPHS", setting)
    backend = hardware.open_device(device)
    assert isinstance(backend, TorchBackend) and (backend._graphs is not None) is has_graphs
    monkeypatch.setenv("SINGE_CUDA_GRAPHS", "off")
    with pytest.raises(singe.SingeError, match="SINGE_CUDA_GRAPHS must be 0, 1 or unset"):
        hardware.open_device("torch:cuda:0")
