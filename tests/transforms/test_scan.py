import numpy as np
import pytest
from support.loops import assert_as_in_python, assert_same, gradients

import singe
from singe import nn, optim
from singe.core.errors import GradientError, OutOfRangeError
from singe.random import normal


def mlp(width=4):
    return nn.Sequential(nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, width))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [1, 4, 5])
def test_values_and_gradients_are_those_of_the_python_loop(mode, length, reverse):
    def run(xp, model, h, xs):
        h, xs = h.require_grad(), xs.require_grad()

        def step(carry, x):
            new = model(carry["h"] + x["x"]) * carry["old"].cos()
            return {"old": carry["h"], "h": new}, (new.sum(-1), x["n"] + 1)

        sequences = {"x": xs, "n": singe.arange(length)}
        carry, ys = xp.scan(step, {"h": h, "old": h * 2}, sequences, reverse=reverse)
        return carry, ys, gradients((ys[0] ** 2).sum() + carry["h"].sum(), model, h, xs)

    assert_as_in_python(mode, run, mlp(), normal((3, 4)), normal((length, 3, 4)))


def test_second_derivatives(mode):
    def run(xp, model, h, xs):
        h = h.require_grad()
        end, ys = xp.scan(lambda h, x: (model(h * x), h.sin()), h, xs)
        first = gradients(end.sum() + (ys * ys).sum(), model, h, create_graph=True)
        return first, gradients(sum((g * g).sum() for g in first), model, h)

    assert_as_in_python(mode, run, mlp(), normal((3, 4)), normal((3, 3, 4)))


def test_nested_loops_draw_as_the_python_loop_does(mode):
    def run(xp, model, h):
        def inner(h, _):
            return nn.dropout(model(h), 0.3, training=True) + normal(h.shape), None

        def outer(h, _):
            h, _ = xp.scan(inner, h * normal(()), length=2)
            return h, h

        before = normal(2)
        _, ys = xp.scan(outer, h, length=3)
        return before, ys, normal(2), gradients((ys * ys).mean(), model)

    assert_as_in_python(mode, run, mlp(), normal((3, 4)))


def test_the_gradient_of_a_compiled_loop_is_taken_outside(mode):
    def run(model, h):
        return singe.scan(lambda h, _: (model(h), None), h, length=3)[0]

    model, h = mlp(), normal((2, 4))
    expected = gradients(model(model(model(h))).sum(), model)
    assert_same(gradients(mode.run(run, model, h).sum(), model), expected)


def test_the_carry_may_be_a_model_that_trains(mode):
    def run(xp, model, optimizer, xs):
        def step(carry, x):
            model, optimizer = carry
            loss = ((model(x) - x) ** 2).mean()
            return optimizer.step(model, loss.backward()), loss

        return xp.scan(step, (model, optimizer), xs)

    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 4))
    optimizer = optim.Adam(lr=0.01).init(model)
    (trained, _), _ = assert_as_in_python(mode, run, model, optimizer, normal((5, 6, 4)))
    assert trained.param_ids() == model.param_ids()
    assert len(trained(normal((3, 4))).sum().backward()) == len(model.parameters())


@pytest.mark.parametrize("momentum", [0.1, None])
def test_running_state_is_updated_by_each_step_in_turn(mode, momentum):
    def run(xp, model, xs):
        _, ys = xp.scan(lambda h, x: (model(model(h + x) * 2 + x), h), xs[0], xs, reverse=True)
        loss = (ys**3).mean() + model(xs[1]).mean()
        return optim.SGD(lr=0.01).init(model).step(model, loss.backward())[0]

    assert_as_in_python(mode, run, nn.BatchNorm1d(4, momentum=momentum), normal((3, 6, 4)))


def test_a_stack_of_layers_trains_as_the_layers_do(mode):
    layers = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()) for _ in range(3)]
    x, rule = normal((5, 4)), optim.SGD(lr=0.1)

    def step(stack, x):
        y, _ = singe.scan(lambda h, layer: (layer(h), None), x, stack)
        return rule.init(stack).step(stack, (y**3).sum().backward())[0]

    deep = nn.Sequential(*layers)
    deep = rule.init(deep).step(deep, (deep(x) ** 3).sum().backward())[0]
    found = nn.unstack_modules(mode.run(step, nn.stack_modules(layers), x))
    assert_same(nn.Sequential(*found), deep)


def test_an_inner_loop_of_computed_parameters_is_differentiable(mode):
    def run(xp, model, xs):
        def adapt(fast, x):
            grads = (fast(x) ** 2).mean().backward(create_graph=True)
            return fast.with_params(
                {k: p - 0.1 * grads[p] for k, p in fast.parameters().items()}
            ), None

        fast, _ = xp.scan(adapt, model, xs)
        return gradients(fast(xs[0]).sum(), model)

    assert_as_in_python(mode, run, mlp(), normal((3, 2, 4)))


def test_a_model_that_is_passed_on_gets_its_gradient(mode):
    def run(xp, model, h):
        (same, h), _ = xp.scan(
            lambda c, _: ((c[0], c[0].train()(c[1])), None), (model, h), length=3
        )
        return gradients(same(h).sum(), model)

    assert_as_in_python(mode, run, mlp(), normal((2, 4)))


def test_a_table_gets_the_gradient_of_the_rows_that_were_read(mode):
    def run(xp, table, ids):
        h, _ = xp.scan(lambda h, i: ((h + table(i)).tanh(), None), singe.zeros((2, 3)), ids)
        return gradients(h.sum(), table)

    assert_as_in_python(mode, run, nn.Embedding(6, 3), singe.tensor([[1, 1], [5, 1], [0, 2]]))


def test_numbers_in_a_carry_take_the_type_that_they_meet(mode):
    def run(xs):
        return singe.scan(
            lambda c, x: ((c[0] + x, c[1] + 1, c[2] + 0.1, 0), c[1]), (0, 0, 0.0, xs[0]), xs
        )

    (total, count, time, reset), counts = mode.run(run, singe.full(3, 0.1, dtype=singe.float64))
    assert (total.dtype, total.item()) == (singe.float64, 0.1 + 0.1 + 0.1)
    assert (count.dtype, count.item(), counts.tolist()) == (singe.int64, 3, [0, 1, 2])
    assert (time.dtype, time.item()) == (singe.float32, np.float32(0.1 + 0.1 + 0.1))
    assert (reset.dtype, reset.item()) == (singe.float64, 0)


def test_no_steps_give_the_first_carry_and_empty_stacks(mode):
    def run(h, xs):
        h = h.require_grad()
        end, ys = singe.scan(lambda h, x: (h * x, h), h, xs)
        return end, ys, singe.grad(end.sum(), h)

    end, ys, grad = mode.run(run, singe.full(2, 3.0), singe.ones((0, 2)))
    assert (end.tolist(), ys.shape, grad.tolist()) == ([3, 3], (0, 2), [1, 1])


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        (lambda h: {"a": (h, h[:1])}, ValueError, r"carry\.a\.1 has shape \(2,\) before.*\(1,\)"),
        (
            lambda h: {"a": (h.astype(singe.float64), h)},
            TypeError,
            r"carry\.a\.0 is float32 before",
        ),
        (
            lambda h: {"a": (h, None)},
            TypeError,
            r"carry\.a\.1 is a tensor before a step, but is None",
        ),
        (lambda h: {"a": (h, h), "b": h}, TypeError, r"carry\.b is missing before"),
        (lambda h: h, TypeError, "carry is a dict before a step, but is a tensor"),
    ],
)
def test_a_carry_that_changes_is_named(mode, change, error, text):
    def run(h):
        return singe.scan(lambda c, _: (change(c["a"][0]), None), {"a": (h, h)}, length=2)

    with pytest.raises(error, match=text):
        mode.run(run, singe.ones(2))


@pytest.mark.parametrize(
    ("xs", "options", "text"),
    [
        (lambda: {"a": singe.ones(2), "b": singe.ones(3)}, {}, r"xs\.b has 3 items.*xs\.a has 2"),
        (lambda: singe.ones(2), {"length": 3}, "xs has 2 items along axis 0, but length is 3"),
        (lambda: singe.ones(()), {}, r"xs has shape \(\)"),
        (lambda: [1, 2], {}, r"xs\.0 is a number"),
        (lambda: None, {}, "give the number of steps"),
        (lambda: None, {"length": -1}, "length"),
    ],
)
def test_bad_sequences_are_refused(mode, xs, options, text):
    with pytest.raises(singe.SingeError, match=text):
        mode.run(lambda h: singe.scan(lambda h, _: (h, None), h, xs(), **options), singe.ones(1))


def test_a_step_must_return_a_pair(mode):
    with pytest.raises(TypeError, match=r"return \(carry, None\)"):
        mode.run(lambda h: singe.scan(lambda h, _: h, h, length=2), singe.ones(2))


def test_a_bad_index_raises_and_leaves_donated_arguments_intact(mode):
    def train(model, optimizer, ids):
        def step(carry, i):
            return carry[1].step(carry[0], carry[0](i).sum().backward()), None

        return singe.scan(step, (model, optimizer), ids)[0]

    model, train = nn.Embedding(4, 2), mode.wrap(train, donate=("model", "optimizer"))
    model, optimizer = train(model, optim.Adam().init(model), singe.tensor([[0], [1], [2]]))
    before = model.weight.numpy()
    with pytest.raises(OutOfRangeError, match="7"):
        train(model, optimizer, singe.tensor([[0], [7], [9]]))
    np.testing.assert_array_equal(model.weight.numpy(), before)
    assert optimizer.updates.item() == 3


def test_gradients_that_a_compiled_loop_cannot_give_are_refused():
    model = mlp()

    @singe.jit
    def through_earlier_steps(h):
        return singe.scan(lambda h, _: (model(h), model(h).sum().backward()), h, length=2)

    @singe.jit
    def of_replaced_parameters(model, optimizer, x):
        def step(carry, _):
            loss = carry[0](x).sum()
            return carry[1].step(carry[0], loss.backward()), loss

        return singe.scan(step, (model, optimizer), length=2)[1].sum().backward()

    with pytest.raises(GradientError, match="cannot go back through carry"):
        through_earlier_steps(singe.ones(4))
    with pytest.raises(GradientError, match="gets new values inside scan"):
        of_replaced_parameters(model, optim.SGD(lr=0.1).init(model), singe.ones(4))


def test_a_compiled_loop_sees_changes_in_what_its_body_reads():
    settings = {"rate": 2, "shift": singe.ones(())}

    def step(h, _):
        return h * settings["rate"] + settings["shift"], None

    run = singe.jit(lambda h: singe.scan(step, h, length=2)[0])
    assert run(singe.ones(())).item() == 7
    settings["shift"] = singe.zeros(())
    assert (run(singe.ones(())).item(), run.compilations) == (4, 1)
    settings["rate"] = 3
    assert run(singe.ones(())).item() == 9


def test_the_program_of_a_recurrent_layer_does_not_grow_with_its_length():
    step, model = singe.jit(lambda m, x: m(x)[0].sum().backward()), nn.LSTM(3, 8, 2)
    short, long = (step.explain(model, singe.ones((2, n, 3))).count("\n") for n in (20, 5000))
    assert long < 1.5 * short  # a long sum is split among kernels


def test_no_steps_draw_nothing_and_pass_on_the_gradient_of_a_carry_that_a_step_replaces(mode):
    def run(h):
        h = h.require_grad()
        end, _ = singe.scan(lambda h, _: (normal(2), None), h, length=0)
        return singe.grad((end * end).sum(), h), normal(2)

    first = normal(2)
    singe.seed(0)
    assert_same(mode.run(run, singe.ones(2)), (singe.full(2, 2.0), first))


@pytest.mark.parametrize("start", [0, 0.0])
@pytest.mark.parametrize("dtype", [singe.float16, singe.float64])
def test_numbers_take_their_type_through_other_carries_and_in_ys(mode, start, dtype):
    def run(xs):
        return singe.scan(lambda c, x: ((c[1], c[2], c[2] + x), c[1]), (start,) * 3, xs)

    xs = singe.tensor([1, 2, 3, 4], dtype)
    totals = singe.tensor([0, 0, 1, 3, 6, 10], dtype)
    assert_same(mode.run(run, xs), (tuple(totals[3:]), totals[:4]))


@pytest.mark.parametrize(
    ("second", "text"),
    [
        (lambda x: (x, x[None]), r"y\.1 has shape \(\) in one step, but shape \(1,\)"),
        (lambda x: (x, x > 0), r"y\.1 is float32 in one step, but bool"),
        (lambda x: (x,), r"y\.1 is a tensor in one step, but is missing"),
    ],
)
def test_a_y_that_changes_in_an_uncompiled_loop_is_named(second, text):
    with pytest.raises(singe.SingeError, match=text):
        singe.scan(lambda c, x: (c, second(x) if x > 1 else (x, x)), None, singe.arange(3.0))


def test_gradients_add_up_in_the_carry_with_their_running_state(mode):
    def run(xp, model, xs):
        def backward(x):
            return (model(x) ** 3).mean().backward()

        grads, _ = xp.scan(lambda total, x: (total + backward(x), None), backward(xs[0]), xs[1:])
        return optim.SGD(lr=0.1).init(model).step(model, grads)[0]

    model = nn.Sequential(nn.BatchNorm1d(3), nn.Tanh(), nn.BatchNorm1d(3, momentum=None))
    assert_as_in_python(mode, run, model, normal((4, 5, 3)))


def test_adapters_are_added_to_a_stack_and_merged_into_it():
    def run(stack):
        return singe.scan(lambda h, layer: (layer(h), None), x, stack)[0]

    stack, x = nn.stack_modules([mlp(), mlp()]), normal((3, 4))
    adapted = nn.add_lora(stack, "0", rank=2)
    assert_same(run(adapted), run(stack))
    adapted, _ = optim.SGD(lr=0.1).init(adapted).step(adapted, run(adapted).sum().backward())
    assert (adapted[0].lora_B != 0).any(axis=(1, 2)).tolist() == [True, True]
    assert_same(run(nn.merge_lora(adapted)), run(adapted))


@pytest.mark.parametrize("length", [2, 3])
def test_a_tracked_input_may_move_among_the_carries(mode, length):
    def run(xp, x):
        x = x.require_grad()
        ends, ys = xp.scan(
            lambda c, _: (c[1:] + c[:1], c[0] * c[1]), [x, x * x, x.detach()], length=length
        )
        return ends, gradients((ys * ends[0]).sum(), x)

    assert_as_in_python(mode, run, normal(2))


def test_models_that_change_places_are_refused_after_a_few_traces():
    steps = []

    def swap(models, _):
        steps.append(None)
        return models[::-1], None

    with pytest.raises(TypeError, match=r"carry\.0\.0\.weight is another parameter"):
        singe.jit(lambda models: singe.scan(swap, models, length=2))([mlp(), mlp()])
    assert len(steps) < 5
