"""`jit(free_axes=...)`: few programs, and always the results of the exact shapes."""

import builtins
import collections
import math
import pickle
import threading
import types
from typing import NamedTuple

import numpy as np
import pytest
from support.free_axes import assert_same, interpreted, programs_needed, with_gradients

import singe
from singe import nn, optim
from singe.tensor import shims

ROWS = {"x": ("rows",)}


@pytest.fixture
def quick(monkeypatch):
    with interpreted(monkeypatch):
        yield


def rows(count, width=2):
    return singe.tensor(np.random.default_rng(count).standard_normal((count, width)))


def compilations(function, counts=(1, 3, 6, 2)):
    return programs_needed(function, [("n", 2)], [{"n": n} for n in counts]).compilations


def test_a_training_step_equals_that_of_the_exact_shapes(mode):
    layer = nn.TransformerEncoderLayer(4, 2, 8)
    start = nn.Sequential(nn.Embedding(5, 4), layer, nn.Linear(4, 5))

    def step(model, optimizer, batch):
        loss = nn.cross_entropy(model(batch["ids"]), batch["ids"], axis=-1)
        return *optimizer.step(model, loss.backward()), loss.detach()

    def run(step):
        singe.seed(0)
        state, losses = (start.clone(), None), []
        for shape in [(1, 1), (3, 7), (2, 2), (3, 7), (1, 20)]:
            ids = singe.arange(math.prod(shape)).reshape(shape) % 5
            optimizer = state[1] or optim.SGD(lr=0.1).init(state[0])
            *state, loss = step(state[0], optimizer, {"ids": ids})
            losses.append(loss)
        return losses, state[0].tensors()

    free_axes = {"batch.ids": ("batch", "length")}
    compiled = singe.jit(step, donate=("model", "optimizer"), free_axes=free_axes)
    assert_same(run(compiled if mode.compiled else step), run(step))
    assert compiled.compilations == mode.compiled


def test_explain_and_profile_take_any_size():
    total = singe.jit(lambda x: (x * x).sum(0), free_axes=ROWS)
    assert "kernel" in total.explain(rows(3)) and "kernel" in total.profile(rows(5)).lower()
    assert total.compilations == 1


@pytest.mark.usefixtures("quick")
class TestSizes:
    @pytest.mark.parametrize(
        "function",
        [
            lambda x: x / len(x) + x.size // 3 - x.shape[0] ** -0.5,
            lambda x: x * math.sqrt(2 * len(x) + 1) * np.sqrt(len(x)),
            lambda x: (x.shape, {"n": len(x) + 1, "share": 1 / len(x)}),
            lambda x: x.astype(singe.float16) / (len(x) * 1e5),
            lambda x: x[np.arange(len(x)), np.arange(len(x))[:, None] * 0],
            lambda x: singe.tensor((np.arange(len(x)) / 3).astype(np.float32)),
            lambda x: singe.tensor(np.full((len(x), 2), 3)) + singe.tensor(np.ones(x.shape, bool)),
            lambda x: singe.jit(lambda y, n: y * n, free_axes={"y": ("other",)})(x, len(x)),
        ],
    )
    def test_arithmetic_needs_one_program(self, function):
        assert compilations(function) == 1

    def test_a_fraction_is_as_precise_as_pythons(self):
        scale = singe.jit(lambda x: x * (1 / len(x)) / math.sqrt(len(x)), free_axes=ROWS)
        for count in (3, 7):
            x = singe.ones((count,), dtype=singe.float64)
            assert scale(x).tolist() == [1 / count / math.sqrt(count)] * count

    def test_a_branch_picks_a_program(self):
        assert compilations(lambda x: x * 2 if len(x) > 2 else -x, (1, 3, 6, 2, 9)) == 2

    def test_an_empty_axis_has_a_program_of_its_own(self):
        assert compilations(with_gradients(lambda x: x[1:].sum(0)), (3, 1, 0, 5, 0)) == 3

    @pytest.mark.parametrize(
        "function",
        [
            lambda x: sum(x[n] for n in range(len(x))),
            lambda x: x * math.log(len(x)),
            lambda x: f"{x.shape}",
            lambda x: {len(x): x},
            lambda x: slice(len(x)),
            lambda x: x * np.arange(len(x)).sum(),
            lambda x: x * int.bit_length(len(x)),  # raises for anything but a real int
        ],
    )
    def test_a_plain_int_needs_a_program_for_each_size(self, function):
        assert compilations(function, (2, 3, 2)) == 2

    def test_an_array_of_a_free_size_can_be_written_to(self):
        def function(x):
            array = np.zeros(len(x))
            column, doubled = array[:, None], array + 2
            array[0] = 5
            array += 1
            return singe.tensor(column) + singe.tensor(doubled) + singe.tensor(array)

        assert compilations(function, (2, 3)) == 2

    def test_results_that_hold_sizes_have_those_of_the_call(self):
        class Memory(nn.Module):
            def __init__(self, x):
                self.rows, self.count = x * 2, len(x)

        def function(x):
            return Memory(x), [np.arange(len(x))] if len(x) > 4 else []

        compiled = singe.jit(function, free_axes=ROWS)
        opaque = singe.jit(lambda x: types.SimpleNamespace(count=len(x)), free_axes=ROWS)
        for count in (2, 3, 4, 5, 6):
            memory, arrays = compiled(rows(count))
            assert_same((memory.rows, memory.count), (rows(count) * 2, count))
            assert [type(x) for x in arrays] == [np.ndarray] * (count > 4)
            assert [x.tolist() for x in arrays] == [list(range(count))] * (count > 4)
            assert_same(opaque(rows(count)).count, count)
        assert compiled.compilations == 3

    def test_a_size_that_escapes_is_that_of_its_own_call(self):
        kept = {}

        def keep(x):
            kept["size"] = len(x)
            return x.sum(0)

        first = singe.jit(keep, free_axes=ROWS)
        second = singe.jit(lambda x: (x * kept["size"] + len(x), kept["size"] + 0), free_axes=ROWS)
        first(rows(3))
        assert list(range(kept["size"])) == [0, 1, 2]
        assert_same(first(rows(5)), rows(5).sum(0))
        assert first.compilations == 1
        for count in (2, 4):
            assert_same(second(rows(count)), (rows(count) * 3 + count, 3))
        singe.jit(keep, free_axes=ROWS)(rows(7))
        assert_same(second(rows(2)), (rows(2) * 7 + 2, 7))

    def test_axes_with_different_names_may_have_to_agree(self):
        points = [{"a": a, "b": b} for a, b in [(3, 3), (5, 5), (1, 4), (4, 1), (1, 6), (1, 1)]]
        function = with_gradients(lambda x, y: singe.vmap(singe.sin)(x * y))
        assert programs_needed(function, [("a", 2), ("b", 2)], points).compilations == 3

    def test_the_warning_names_the_line_that_pins(self):
        def function(x):
            return sum(x[n] for n in range(len(x)))

        compiled, line = singe.jit(function, free_axes=ROWS), function.__code__.co_firstlineno + 1
        with pytest.warns(singe.SingeWarning, match=f"free_axes.py:{line} needs the exact .*rows"):
            for count in range(1, 9):
                compiled(rows(count))

    def test_the_warning_suggests_free_axes(self):
        compiled = singe.jit(lambda x: x + 1)
        with pytest.warns(singe.SingeWarning, match="the shape of x.*in free_axes"):
            for count in range(1, 9):
                compiled(rows(count))


@pytest.mark.usefixtures("quick")
class TestErrors:
    def test_a_shape_error_is_the_ordinary_one(self):
        compiled = singe.jit(lambda x: x @ singe.ones((3, 2)), free_axes={"x": (None, "n")})
        compiled(rows(2, 3))
        with pytest.raises(ValueError, match=r"\(2, 4\) @ \(3, 2\)") as caught:
            compiled(rows(2, 4))
        assert caught.value.__context__ is None

    def test_a_division_by_a_size_of_zero_raises(self):
        compiled = singe.jit(lambda x: x * (1 / (len(x) - 2)), free_axes=ROWS)
        compiled(rows(3))
        with pytest.raises(ZeroDivisionError):
            compiled(rows(2))

    def test_a_failed_check_has_the_calls_size_and_spares_donated_arguments(self):
        compiled = singe.jit(lambda x, index: x + x[index], donate="x", free_axes=ROWS)
        compiled(rows(6), singe.tensor(4))
        x = rows(3)
        with pytest.raises(IndexError, match="index 4 is out of range for axis 0 of size 3"):
            compiled(x, singe.tensor(4))
        assert x.tolist() == rows(3).tolist() and compiled.compilations == 1

    @pytest.mark.parametrize("device", ["cpu", "numpy"])
    @pytest.mark.parametrize(
        ("free_axes", "message"),
        [
            ({"z": ("n",)}, r"arguments \(x, y\), not 'z'"),
            ({"y.mask": ("n",)}, "names 'y.mask', but the inputs are x, y.ids"),
            ({"x": "batch"}, "a name or None for each axis"),
            ({"x": (0,)}, "a name or None for each axis"),
            (["x"], "a name or None for each axis"),
            ({"x": ("a", "b", "c")}, r"gives x 3 axes, but its shape is \(3, 2\)"),
            ({"x": ("n",), "y": ("n",)}, "'n' has size 4 in y.ids, but 3 in x"),
        ],
    )
    def test_bad_specs(self, free_axes, message, device):
        singe.set_default_device(device)
        with pytest.raises(singe.SingeError, match=message):
            singe.jit(lambda x, y: x, free_axes=free_axes)(rows(3), {"ids": rows(4)})


@pytest.mark.usefixtures("quick")
class TestArguments:
    def test_nested_keyword_optional_and_numpy_arguments(self):
        class Pair(NamedTuple):
            first: singe.Tensor
            second: singe.Tensor

        def function(pair, mask=None, **others):
            return pair.first + pair.second + others["extra"][0] + (0 if mask is None else mask)

        spec = dict.fromkeys(["pair.first", "pair.1", "mask", "extra"], ("n",))
        compiled = singe.jit(function, free_axes=spec)
        for x in map(rows, (1, 4, 2)):
            pair = Pair(x, x.numpy().astype(np.float64))
            assert_same(compiled(pair, extra=[x.numpy()]), 3 * x)
            assert_same(compiled(pair, None, extra=[x]), 3 * x)
            assert_same(compiled(mask=x, pair=pair, extra=[x]), 4 * x)
        assert compiled.compilations == 3

    def test_a_modules_arguments_are_those_of_forward(self):
        model = nn.Linear(2, 3)
        compiled = singe.jit(model, free_axes={"input": ("batch",)})
        for count in (1, 1, 4, 4, 1):
            assert_same(compiled(rows(count)), model(rows(count)))
        assert compiled.compilations == 1

    def test_what_the_function_reads_is_still_guarded(self):
        outside = types.SimpleNamespace(items=[1], queue=collections.UserList(), table=rows(9))

        def function(x):
            return x * len(outside.items) + len(outside.queue) + outside.table[: len(x)]

        compiled = singe.jit(function, free_axes=ROWS)
        changes = [
            lambda: None,
            lambda: vars(outside).update(table=-rows(9)),
            lambda: outside.items.__setitem__(0, 7),
            lambda: outside.items.append(2),
            lambda: outside.queue.append(2),
        ]
        for count, change, programs in zip((2, 3, 4, 2, 2), changes, (1, 1, 1, 2, 3), strict=True):
            change()
            assert_same(compiled(rows(count)), function(rows(count)))
            assert compiled.compilations == programs

    def test_other_threads_notice_nothing_of_a_trace(self):
        other, found = singe.jit(lambda x: x * len(x) * math.sqrt(4)), []
        other(rows(2))

        def elsewhere():
            found.extend([other(rows(2)), np.zeros(len(rows(3)))])

        def function(x):
            thread = threading.Thread(target=elsewhere)
            thread.start()
            thread.join()
            return x

        singe.jit(function, free_axes=ROWS)(rows(4))
        assert other.compilations == 1 and type(found[1]) is np.ndarray
        assert all(shims.original(f) is f for f in (builtins.len, math.sqrt, np.zeros))


@pytest.mark.usefixtures("quick")
class TestGradientsFromOutside:
    @staticmethod
    def derivatives(function, x):
        x = x.require_grad()
        first = singe.grad((function(x) ** 2).sum(), x, create_graph=True)
        return first, singe.grad((first**2).sum(), x)

    def test_calls_of_several_sizes_share_one_backward_pass(self):
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout())
        compiled, results = singe.jit(lambda model, x: model(x), free_axes=ROWS), []
        for function in (compiled, lambda model, x: model(x)):
            singe.seed(0)
            grads = sum((function(model, rows(n)) ** 3).sum() for n in (2, 5, 3)).backward()
            results.append(optim.SGD(lr=0.1).init(model).step(model, grads)[0].tensors())
        assert_same(*results, atol=1e-4)
        assert compiled.compilations == 1

    def test_second_derivatives_also_inside_another_compiled_function(self):
        def function(x):
            return singe.cumulative_prod(x.tanh(), axis=0) / len(x)

        compiled = singe.jit(function, free_axes=ROWS)
        for x in map(rows, (2, 5, 1, 4)):
            assert_same(self.derivatives(compiled, x), self.derivatives(function, x))
        x = rows(3).require_grad()
        loss = compiled(x).sum()
        inside = singe.jit(lambda scale: singe.grad(loss * scale, x))(singe.tensor(2.0))
        assert_same(inside, singe.grad(2 * function(x).sum(), x))
        assert compiled.compilations == 1

    def test_a_pullback_may_check_branch_or_pin(self):
        @singe.custom_gradient
        def function(x):
            def pullback(grad):
                checked = grad[singe.arange(len(x)) + (grad.sum() * 0).astype(singe.int64)]
                return checked * (len(x) if len(x) < 4 else math.log(len(x)))

            return x, pullback

        compiled = singe.jit(function, free_axes=ROWS)
        for count in (2, 5, 3, 6, 5):
            x, factor = rows(count).require_grad(), count if count < 4 else math.log(count)
            assert_same(singe.grad(compiled(x).sum(), x), singe.full(x.shape, float(factor)))
        assert compiled.compilations == 1


def _noisy_step(total, row):
    return total * row.tanh() + singe.random.uniform(row.shape), total


TRANSFORMS = {
    "scan": lambda x: (singe.scan(_noisy_step, x[0], x, reverse=True), singe.random.normal(2)),
    "scan-length": lambda x: singe.scan(lambda c, _: (c.sin(), c.mean()), x, length=len(x) + 1),
    "scan-maybe-empty": lambda x: singe.scan(_noisy_step, x[0], singe.concat([x, x])[1:]),
    "while_loop": lambda x: singe.while_loop(
        lambda c: c[0] < len(x), lambda c: (c[0] + 1, c[1].sin()), (0, x), max_steps=2 * len(x)
    ),
    "cond": lambda x: singe.cond(x.sum() > 0, lambda y: y / len(y), lambda y: y[::-1], x),
    "vmap": lambda x: singe.vmap(lambda row: nn.softmax(x @ row) * len(x))(x),
    "vmap-cond": lambda x: singe.vmap(lambda r: singe.cond(r[0] > 0, singe.sin, singe.exp, r))(x),
    "vmap-scan": lambda x: singe.vmap(
        lambda column: singe.scan(lambda c, y: (c * y + 1, c), column[0], column), 1
    )(x),
    "vmap-conv": lambda x: singe.vmap(lambda row: nn.conv1d(x.T[None], row.reshape(1, 2, 1)))(x),
    "jvp": lambda x: singe.jvp(lambda y: y.mean(0) * y, (x,), (x.cos(),)),
    "jacobian": lambda x: singe.jacobian(lambda y: y.mean(0) * y)(x),
    "hessian": lambda x: singe.hessian(lambda y: (y.mean(0) * y).sin().sum())(x),
    "checkpoint": singe.checkpoint(lambda x: nn.dropout(x, training=True).var(0)),
}


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_keep_the_axes_free(name):
    assert compilations(with_gradients(TRANSFORMS[name])) == 1


def test_a_function_that_has_not_run_can_be_pickled():
    stored = pickle.dumps(singe.jit(nn.relu, free_axes={"input": ("batch",)}))
    assert b"itertools" not in stored  # Python 3.14 refuses its objects
    copy = pickle.loads(stored)
    assert [copy(singe.ones(n)).shape for n in (2, 3)] == [(2,), (3,)]
    assert copy.compilations == 1
