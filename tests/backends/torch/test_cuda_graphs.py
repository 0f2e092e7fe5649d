"""What a program computes once it is a CUDA graph, on a GPU and on a stand-in for one.

Falling back to op by op warns, which fails a test.
"""

import concurrent.futures

import numpy as np
import pytest
import torch
from support import training
from support.modes import Mode
from support.random_graphs import Program
from tensor.ops import test_ops as table
from tensor.ops.op_table import CASES

import singe
from singe import nn, optim
from singe.tensor.ops import along_axis

CALLS_UNTIL_A_GRAPH = 2


def recorded(function, *args, **options):
    compiled = singe.jit(function, **options)
    for _ in range(CALLS_UNTIL_A_GRAPH):
        compiled(*args)
    return compiled


class Graphed(Mode):
    def wrap(self, function):
        return lambda *args: recorded(function, *args)(*args)


@pytest.mark.parametrize("mode", [Mode("cuda", False), Graphed("cuda", True)], ids=str)
def test_the_whole_table_of_ops_on_a_gpu(mode, gpu, subtests):
    for case in CASES:
        with subtests.test(case.name):
            table.test_values(case, mode)
            table.test_empty_and_zero_dimensional_operands(case, mode)
            if case.shapes:
                table.test_element_types(case, mode)
    for row, case in enumerate(table.SMOOTH):
        with subtests.test(f"derivatives of {case.name}"):
            table.test_derivatives(row, 1, mode)
            table.test_derivatives(row, 2, mode)


def with_gradients(case):
    def function(*inputs):
        inputs = [x.require_grad() for x in inputs] if case.smooth else inputs
        results = case.op(*inputs)
        if not case.smooth:
            return results, []
        grads = (table.joined(lambda: results)() ** 2).sum().backward()
        return results, [grads[x] for x in inputs if x in grads]

    return function


def assert_follows_new_operands(case, rng):
    function = with_gradients(case)
    compiled = recorded(function, *table.tensors(case.arrays(rng)))
    arrays = case.arrays(rng)
    results, grads = compiled(*map(table.as_view, arrays))
    table.assert_matches(case, results, arrays)
    for found, expected in zip(grads, function(*table.tensors(arrays))[1], strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), 1e-4, 1e-5, strict=True)


def test_every_op_and_its_gradient_follow_operands_that_the_capture_never_saw(launches):
    rng, without_a_graph = np.random.default_rng(0), []
    for case in CASES:
        launches.clear()
        try:
            assert_follows_new_operands(case, rng)
        except Exception as error:
            error.add_note(f"in the row {case}")
            raise
        without_a_graph += [] if len(launches) == 2 else [case.name]
    assert without_a_graph == ["from_dlpack", "tensor"]  # which return their operand


def test_random_graphs_follow_the_random_stream(launches):
    for seed in range(20):
        program, device = Program(seed), singe.zeros(()).device
        compiled = recorded(program, program.inputs(device))
        singe.seed(seed)
        expected = program(program.inputs(device))
        singe.seed(seed)
        for x, y in zip(compiled(program.inputs(device)), expected, strict=True):
            np.testing.assert_allclose(x.numpy(), y.numpy(), 1e-5, strict=True)
    assert len(launches) >= 30


class Tagger(nn.Module):
    def __init__(self):
        self.embedding = nn.Embedding(11, 4)
        self.layers = nn.Sequential(
            nn.Conv1d(5, 3, 2, bias=False),
            nn.BatchNorm1d(3),
            nn.GELU(),
            nn.Flatten(),
            nn.Dropout(0.3),
            nn.Linear(9, 3),
        )

    def forward(self, ids):
        return self.layers(self.embedding(ids))


def update(model, optimizer, ids, labels, lr):
    loss = nn.cross_entropy(model(ids), labels)
    return *optimizer.step(model, loss.backward(), lr), loss.detach()


def trained(step, steps):
    singe.seed(1)
    model, rng, losses = Tagger(), np.random.default_rng(0), []
    optimizer = optim.Adam().init(model)
    for number in range(steps):
        ids, labels = (singe.tensor(rng.integers(n, size=s)) for n, s in ((11, (8, 5)), (3, 8)))
        model, optimizer, loss = step(model, optimizer, ids, labels, 0.01 / (number + 1))
        losses.append(loss)
    return model, optimizer, losses


def assert_same_weights(model, expected):
    for path, x in expected.tensors().items():
        np.testing.assert_allclose(model.tensors()[path].numpy(), x.numpy(), 1e-4, 1e-5)


def test_training_with_dropout_and_adam_agrees_with_numpy(launches):
    model, _, losses = trained(singe.jit(update, donate=("model", "optimizer")), 8)
    assert len(launches) == 7
    singe.set_default_device("numpy")
    expected, _, expected_losses = trained(update, 8)
    # The losses are read only now, so a later launch must not have changed an earlier one.
    np.testing.assert_allclose(*([x.item() for x in xs] for xs in (losses, expected_losses)), 1e-5)
    assert_same_weights(model, expected)


def test_a_learner_trains_as_it_does_uncompiled(launches, tmp_path):
    models = [
        training.learner(directory=tmp_path / str(jit), jit=jit, epochs=3).fit(*training.loaders())
        for jit in (True, False)
    ]
    assert len(launches) >= 8
    assert_same_weights(*models)


def test_bad_data_raises_the_same_errors_and_spares_donated_arguments(launches):
    step = singe.jit(update, donate=("model", "optimizer"))
    model, optimizer, _ = trained(step, 3)
    before, good = training.values(model), (singe.full((8, 5), 1), singe.full(8, 1))
    for ids, label, lr in [(11, 1, 0.1), (1, -7, 0.1), (2**62, 3, 0.1), (1, 1, -0.1)]:
        batch = singe.full((8, 5), ids), singe.full(8, label)
        with pytest.raises(singe.SingeError) as expected:
            singe.jit(update)(model, optimizer, *batch, lr)
        with pytest.raises(expected.type) as found:
            step(model, optimizer, *batch, lr)
        assert str(found.value) == str(expected.value)
        assert training.values(model) == before
    assert len(launches) == 2 + 4
    assert training.values(step(model, optimizer, *good, 0.1)[0]) != before


@pytest.mark.parametrize("bad", [-1, 3, 2**40])
@pytest.mark.parametrize(
    "use",
    [
        lambda x, index: along_axis.gather(x, index, 0),
        lambda x, index: along_axis.scatter(x, index, x[:1], 0),
        lambda x, index: along_axis.scatter_add(x, index, x[:1], 0),
    ],
)
def test_no_kernel_sees_a_bad_index(use, bad, launches):
    """On the CPU it would raise an error of PyTorch's, and on a GPU trip an assert."""

    def function(x, index):
        wrong = (index < 0) | (index >= 3)
        along_axis.require_none(wrong, index, lambda n: singe.SingeError(f"bad index {n}"))
        return use(x, index)

    x, last = singe.arange(3.0), singe.tensor([2])
    compiled = recorded(function, x, last)
    with pytest.raises(singe.SingeError, match=f"bad index {bad}"):
        compiled(x, singe.tensor([bad]))
    assert compiled(x, last).tolist() == use(x, last).tolist()
    assert len(launches) == 3


def test_a_call_that_fails_its_check_is_not_held_against_graphs(launches):
    loss, x = singe.jit(nn.cross_entropy), singe.zeros((1, 2))
    for _ in range(3):
        with pytest.raises(singe.SingeError, match="5"):
            loss(x, singe.tensor([5]))
        assert loss(x, singe.tensor([1])).item() == pytest.approx(np.log(2))
    assert len(launches) == 3


def test_results_belong_to_the_caller_and_hold_only_their_own_memory(launches):
    def function(x, unused):
        return x.sum(), x.reshape(2, -1), x[:0] + 1, singe.full(3, 7), x > 0

    compiled = recorded(function, singe.zeros(1000), singe.ones(5))
    first = compiled(singe.ones(1000), singe.ones(5))
    compiled(-singe.ones(1000), singe.ones(5))
    assert [y.tolist() for y in first] == [1000, [[1] * 500] * 2, [], [7] * 3, [True] * 1000]
    assert first[0]._data.untyped_storage().nbytes() == 4
    assert len(launches) == 3


def test_gradients_flow_through_a_graph_and_its_random_numbers(launches):
    layer = singe.jit(lambda x: nn.Dropout(0.5)(x * x))
    for value in (1.0, 2.0, 3.0, 4.0):
        x = singe.full(64, value).require_grad()
        y = layer(x)
        np.testing.assert_allclose(y.sum().backward()[x].numpy(), 2 * y.numpy() / value)
    assert len(launches) == 2 * 3


def test_threads_share_a_graph_and_capture_their_own(launches):
    shared = recorded(lambda x: x @ x, singe.zeros((2, 2)))

    def work(number):
        own, x = singe.jit(lambda x: x + number), singe.full((2, 2), float(number))
        return {own(shared(x)).sum().item() for _ in range(30)}

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{8 * n * n + 4 * n} for n in range(4)]
    assert len(launches) == 1 + 4 * (30 + 29)


def test_a_graph_outlives_the_pytorch_modes_of_its_capture(launches):
    x = singe.full((2, 2), 1.001)
    with torch.autocast(x._data.device.type), torch.inference_mode(), torch.device("meta"):
        compiled = recorded(lambda x: (x @ x).astype(singe.float64), x)
    np.testing.assert_allclose(compiled(x * 2).numpy(), 8 * 1.001**2, 1e-6)
    assert len(launches) == 2


def test_a_graph_outlives_another_of_its_pool(launches):
    x = singe.ones((256, 256))
    kept, dropped = recorded(lambda x: x @ x, x), recorded(lambda x: x @ x + 1, x)
    del dropped
    torch.cuda.empty_cache()
    others = [singe.ones((256, 256)) + n for n in range(8)]
    assert kept(x).mean().item() == 256
    assert [y.mean().item() for y in others] == list(range(1, 9))
    assert len(launches) == 3
