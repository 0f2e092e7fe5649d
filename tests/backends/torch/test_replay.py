"""Compiled functions on the PyTorch devices."""

import weakref

import numpy as np
import pytest
from support.random_graphs import Program

import singe
from singe import nn
from singe.core.ops import Op
from singe.tensor.ops import along_axis


@pytest.fixture
def ran(backend, monkeypatch):
    """Each primitive that runs, with how many earlier results were still alive then."""
    singe.set_default_device(backend.device)
    log, results, run = [], [], backend.run

    def spy(op, *arguments):
        log.append((op, sum(result() is not None for result in results)))
        result = run(op, *arguments)
        results.append(weakref.ref(result))
        return result

    monkeypatch.setattr(backend, "run", spy)
    return log


def assert_agrees_with_numpy(seed, device):
    program = Program(seed)
    singe.seed(seed)
    expected = [x.numpy() for x in program(program.inputs("numpy"))]
    for function in (program, singe.jit(program, donate="inputs")):
        singe.seed(seed)
        for result, reference in zip(function(program.inputs(device)), expected, strict=True):
            # Values are whole numbers, which float32 adds exactly until they grow large.
            largest = np.abs(reference.astype(np.float64)).max(initial=0)
            tolerance = 0 if largest < 2**17 else 1e-5 * largest
            np.testing.assert_allclose(result.numpy(), reference, 0, tolerance, strict=True)


def test_random_graphs_agree_with_numpy(backend):
    for seed in range(60):
        assert_agrees_with_numpy(seed, backend.device)


def test_dead_ops_are_dropped_and_intermediates_freed(ran):
    @singe.jit
    def chain(x):
        x.exp()
        for _ in range(20):
            x = x.tanh()
        return x

    chain(singe.tensor([1.0]))
    assert [op for op, _ in ran] == [Op.TANH] * 20
    assert max(alive for _, alive in ran) == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda x, index: along_axis.gather(x, index, 0),
        lambda x, index: along_axis.scatter(x, index, x[:1], 0),
        lambda x, index: along_axis.scatter_add(x, index, x[:1], 0),
    ],
)
def test_a_check_raises_before_its_index_is_used(use, ran):
    @singe.jit(donate="x")
    def function(x, index):
        along_axis.require_none(index >= 3, index, lambda n: singe.SingeError(f"bad index {n}"))
        return use(x, index)

    x = singe.ones(3)
    with pytest.raises(singe.SingeError, match="bad index 7"):
        function(x, singe.tensor([7]))
    assert not {Op.GATHER, Op.SCATTER, Op.SCATTER_ADD} & {op for op, _ in ran}
    assert x.tolist() == [1, 1, 1]


def test_a_check_raises_though_its_result_is_unused(backend):
    singe.set_default_device(backend.device)
    function = singe.jit(lambda x, y: (nn.cross_entropy(x, y), x + 1)[1])
    with pytest.raises(singe.SingeError, match="5"):
        function(singe.ones((1, 3)), singe.tensor([5]))


def test_explain_lists_ops_and_memory(backend):
    function = singe.jit(lambda x: singe.sin(x @ x).exp())
    lines = function.explain(singe.ones((16, 16), device=backend.device)).splitlines()
    assert lines[0] == f"3 ops, run one at a time on {backend.device!r}"
    assert "inputs 1.0 KiB, results 1.0 KiB, about 2.0 KiB at once" in lines[1]
    assert [line.split()[1] for line in lines[2:5]] == ["matmul:", "sin:", "exp:"]
