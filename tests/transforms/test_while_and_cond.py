import signal
import threading

import numpy as np
import pytest
from support.loops import assert_as_in_python, assert_same, gradients

import singe
from singe import nn, optim
from singe.core.errors import GradientError, OutOfRangeError
from singe.random import normal, uniform


@pytest.mark.parametrize("start", [0.01, 0.7, 50.0])
def test_a_while_loop_is_the_python_loop_with_its_derivatives(mode, start):
    def run(xp, x, rate):
        x, rate = x.require_grad(), rate.require_grad()

        def grow(carry):
            return carry[0] * rate + 0.1 * uniform(2) * carry[0].sin(), carry[1] + 1

        y, n = xp.while_loop(lambda c: c[0].sum() < 3, grow, (x, singe.tensor(0)), max_steps=20)
        first = gradients((y * y).sum(), x, rate, create_graph=True)
        plain = gradients(y.sum(), x, rate)
        return y, n, normal(2), plain, gradients(sum((g * g).sum() for g in first), x, rate)

    x, rate = singe.full(2, start, dtype=singe.float64), singe.tensor(1.7, singe.float64)
    assert_as_in_python(mode, run, x, rate)


def test_a_loop_without_a_limit_runs_as_long_as_it_must(mode):
    def collatz(n):
        def step(carry):
            return singe.cond(
                carry[0] % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, carry[0]
            ), carry[1] + 1

        return singe.while_loop(lambda carry: carry[0] != 1, step, (n, 0))[1]

    assert mode.run(collatz, singe.tensor(27)).item() == 111
    assert mode.run(singe.vmap(collatz), singe.tensor([1, 6, 27])).tolist() == [0, 8, 111]


def test_max_steps_raises_only_if_the_condition_still_holds(mode):
    count = mode.wrap(lambda n: singe.while_loop(lambda i: i < n, lambda i: i + 1, 0, max_steps=4))
    assert count(singe.tensor(4)).item() == 4
    with pytest.raises(ValueError, match="still holds after max_steps=4"):
        count(singe.tensor(5))


def test_a_compiled_gradient_needs_max_steps():
    @singe.jit
    def run(x):
        x = x.require_grad()
        return singe.grad(singe.while_loop(lambda y: y < 9, lambda y: y * 2, x), x)

    with pytest.raises(GradientError, match="max_steps"):
        run(singe.ones(()))


@pytest.mark.parametrize("inside", [False, True])
def test_a_bad_index_ends_a_loop_that_would_otherwise_never_end(mode, inside):
    def run(table, i):
        if inside:
            return singe.while_loop(lambda i: table[i] > 0, lambda i: i + 1, i * 0)
        step = table[i] - 1
        return singe.while_loop(lambda n: n < 1, lambda n: n + step, step)

    with pytest.raises(OutOfRangeError):
        mode.run(run, singe.ones(3), singe.tensor(3))


def test_a_long_loop_goes_on_after_each_pause():
    count = singe.jit(lambda n: singe.while_loop(lambda i: i < n, lambda i: i + 1, 0))
    assert count(singe.tensor(3_000_001)).item() == 3_000_001


def test_ctrl_c_ends_a_compiled_loop_and_leaves_donated_arguments_intact():
    @singe.jit(donate="model")
    def spin(model, limit):
        steps = singe.while_loop(lambda i: i != limit, lambda i: i + 1, 0)
        return model.map(lambda _, p: p + 1), steps

    model, _ = spin(nn.Linear(2, 2), singe.tensor(1))
    before = model.weight.tolist()
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        spin(model, singe.tensor(-1))
    assert model.weight.tolist() == before


@pytest.mark.parametrize("chosen", [True, False])
def test_cond_is_the_python_branch_with_its_draws_state_and_derivatives(mode, chosen):
    def run(xp, pred, model, x):
        x = x.require_grad()
        y = xp.cond(
            pred, lambda x: model(x * normal(3) + normal(3)), lambda x: x.sin() * normal(()), x
        )
        slope = singe.grad((y**3).sum(), x, create_graph=True)
        loss = (slope**2).mean() + y.mean() + model.weight.sum() + model.bias.sum()
        return y, normal(2), optim.SGD(lr=0.01).init(model).step(model, loss.backward())[0]

    model = nn.BatchNorm1d(3, momentum=None)
    assert_as_in_python(mode, run, singe.tensor(chosen), model, normal((4, 3)), tolerance=1e-4)


def test_the_other_branch_does_no_harm_even_under_vmap(mode):
    def f(table, x, i):
        return singe.cond(x > 0, lambda: x.sqrt() * table[i], lambda: -x)

    def run(table, xs, ids):
        table, xs = table.require_grad(), xs.require_grad()
        ys = singe.vmap(f, (None, 0, 0))(table, xs, ids)
        return ys, f(table, xs[1], ids[1]), gradients(ys.sum(), table, xs)

    table, xs, run = singe.tensor([2.0, 3.0]), singe.tensor([4.0, -1.0, 0.0]), mode.wrap(run)
    wanted = [[6.0, 1.0, 0.0], 1.0, [0.0, 2.0], [0.75, -1.0, -1.0]]
    ys, y, *grads = map(singe.tensor, wanted)
    assert_same(run(table, xs, singe.tensor([1, 99, -99])), (ys, y, grads))
    with pytest.raises(OutOfRangeError, match="5"):
        run(table, xs, singe.tensor([5, 99, 0]))


def test_cond_can_skip_an_update(mode):
    def step(model, optimizer, x):
        grads = model(x).sum().backward()
        is_finite = singe.isfinite(grads.norm())
        return singe.cond(
            is_finite, lambda: optimizer.step(model, grads), lambda: (model, optimizer)
        )

    model, step = nn.Linear(2, 1), mode.wrap(step)
    optimizer = optim.SGD(lr=1.0).init(model)
    assert_same(step(model, optimizer, singe.full(2, singe.nan)), (model, optimizer))
    stepped, _ = step(model, optimizer, singe.ones(2))
    assert_same(stepped.weight, model.weight - 1)
    assert stepped.param_ids() == model.param_ids()


@pytest.mark.parametrize("chosen", [True, False])
def test_a_number_from_one_branch_takes_the_type_of_the_other(mode, chosen):
    def run(pred, x):
        return singe.cond(pred, lambda: (0.1, 1), lambda: (x, 2.5))

    a, b = mode.run(run, singe.tensor(chosen), singe.ones((), dtype=singe.float64))
    assert (a.dtype, b.dtype) == (singe.float64, singe.float32)
    assert (a.item(), b.item()) == ((0.1, 1) if chosen else (1, 2.5))


@pytest.mark.parametrize(
    ("other", "text"),
    [
        (lambda x: {"y": x[:1]}, r"result\.y has shape \(2,\) from if_true, but shape \(1,\)"),
        (lambda x: {"y": x > 0}, r"result\.y is float32 from if_true, but bool"),
        (lambda x: {"z": x}, r"result\.y is a tensor from if_true, but is missing"),
    ],
)
def test_branches_that_disagree_are_named(mode, other, text):
    with pytest.raises(singe.SingeError, match=text):
        mode.run(lambda x: singe.cond(x[0] > 0, lambda x: {"y": x}, other, x), singe.ones(2))


@pytest.mark.parametrize(
    ("pred", "text"),
    [(lambda x: x > 0, "one element"), (lambda x: x[0], "bool"), (lambda x: 1, "bool")],
)
def test_a_predicate_is_one_bool(mode, pred, text):
    with pytest.raises(singe.SingeError, match=text):
        mode.run(lambda x: singe.cond(pred(x), abs, abs, x), singe.ones(2))
    with pytest.raises(singe.SingeError, match=text):
        mode.run(lambda x: singe.while_loop(pred, abs, x), singe.ones(2))


def test_a_loop_that_takes_no_step_passes_on_the_gradient(mode):
    def slope(x):
        x = x.require_grad()
        y = singe.while_loop(lambda y: y < 0, singe.zeros_like, x, max_steps=2)
        return singe.grad(y * y + x, x)

    assert mode.run(slope, singe.tensor(3.0)).item() == 7
    assert mode.run(singe.vmap(slope), singe.tensor([3.0, -3.0])).tolist() == [7, 1]


@pytest.mark.parametrize("chosen", [True, False])
def test_each_branch_has_its_own_containers_and_gets_arrays_as_tensors(mode, chosen):
    def change(state, factors):
        state["x"] = state["x"] * factors[0]
        return state

    def run(pred, x):
        state = {"x": x}
        return singe.cond(pred, change, change, state, np.array([2.0])), state

    x = singe.ones(2)
    assert_same(mode.run(run, singe.tensor(chosen), x), ({"x": 2 * x}, {"x": x}))


def test_a_bad_index_in_an_earlier_step_ends_a_loop_that_would_otherwise_never_end(mode):
    def run(table, ids):
        def step(target, i):
            return table[i], singe.while_loop(lambda n: n != target, lambda n: n + 2, 0)

        return singe.scan(step, singe.tensor(2), ids)[1]

    run, table = mode.wrap(run), singe.tensor([3, 4, 3])
    assert run(table, singe.tensor([1, 1, 1])).tolist() == [2, 4, 4]
    with pytest.raises(OutOfRangeError, match="9"):
        run(table, singe.tensor([1, 9, 1]))


def test_what_only_the_other_branch_uses_gets_zeros_in_every_mode(mode):
    def run(pred, first, second, x):
        grads = singe.cond(pred, first, second, x).sum().backward()
        return grads[first.weight], grads[second.weight]

    found = mode.run(run, singe.tensor(False), nn.Linear(2, 1), nn.Linear(2, 1), singe.ones(2))
    assert_same(found, (singe.zeros((1, 2)), singe.ones((1, 2))))


def test_ctrl_c_ends_a_long_scan_of_a_donated_carry():
    run = singe.jit(
        lambda x: singe.scan(lambda x, _: (x.cos(), None), x, length=10**12)[0], donate="x"
    )
    x = singe.jit(lambda x: x + 1)(singe.zeros(100))
    run.explain(x)
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        run(x)
    assert x.tolist() == [1] * 100
