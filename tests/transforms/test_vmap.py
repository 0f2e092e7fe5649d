import numpy as np
import pytest
from support.loops import assert_as_in_python, assert_same, gradients

import singe
from singe import nn, optim
from singe.core.errors import GradientError
from singe.random import normal


def convnet():
    layers = [nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(
        *layers, nn.Conv2d(4, 6, 2, stride=2, groups=2), nn.Flatten(), nn.Linear(24, 3)
    )


def test_values_and_two_derivatives_are_those_of_the_python_loop(mode):
    def run(xp, model, xs):
        xs = xs.require_grad()
        ys = xp.vmap(lambda x: {"y": model(x).tanh(), "rows": xp.vmap(singe.sum)(x * x)})(xs)
        first = gradients((ys["y"] ** 2).sum() + ys["rows"].sum(), model, xs, create_graph=True)
        return ys, first, gradients(sum((g * g).sum() for g in first), model, xs)

    assert_as_in_python(mode, run, nn.Linear(3, 2), normal((5, 4, 3)), tolerance=1e-4)


def test_each_example_gets_its_own_gradient(mode):
    def run(xp, model, images, labels):
        def one(image, label):
            return nn.cross_entropy(model(image[None]), label[None]).backward()

        grads = xp.vmap(one)(images, labels)
        return [grads[p] for p in model.parameters().values()]

    assert_as_in_python(mode, run, convnet(), normal((3, 2, 8, 8)), singe.tensor([0, 2, 1]))


@pytest.mark.parametrize("inside", [False, True])
def test_an_ensemble_trains_as_its_members_do(mode, inside):
    members = [nn.Sequential(nn.BatchNorm2d(2), convnet()) for _ in range(3)]
    x, rule = normal((4, 2, 8, 8)), optim.SGD(lr=0.1)

    def loss(model, x):
        return (model(x) ** 2).sum()

    def step(stack, x):
        if inside:
            grads = singe.vmap(lambda model: loss(model, x).backward())(stack)
        else:
            grads = singe.vmap(loss, (0, None))(stack, x).sum().backward()
        return rule.init(stack).step(stack, grads)[0]

    expected = [rule.init(m).step(m, loss(m, x).backward())[0] for m in members]
    assert_same(nn.unstack_modules(mode.run(step, nn.stack_modules(members), x)), expected)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_shared_state_gets_the_updates_of_the_items_in_turn(mode, momentum):
    def run(xp, model, xs):
        loss = (xp.vmap(model)(xs) ** 3).mean()
        return optim.SGD(lr=0.1).init(model).step(model, loss.backward())[0]

    assert_as_in_python(mode, run, nn.BatchNorm1d(3, momentum=momentum), normal((4, 5, 3)))


def test_loops_and_branches_under_vmap(mode):
    def run(xp, model, xs):
        def one(x):
            def step(h, _):
                h = xp.cond(h.sum() > 0, lambda: model(h).tanh(), lambda: h * -0.9)
                return xp.while_loop(
                    lambda h: (h * h).sum() < 1, lambda h: h * 1.5, h, max_steps=30
                ), h

            return xp.scan(step, x, length=3)

        xs = xs.require_grad()
        end, ys = xp.vmap(one)(xs)
        return end, ys, gradients((end * xs).sum() + ys.sum(), model, xs)

    assert_as_in_python(mode, run, nn.Linear(3, 3), normal((6, 3)), tolerance=1e-4)


def test_each_item_has_its_own_draws_which_are_the_same_on_every_device(mode):
    def run(xs):
        def one(x):
            return singe.scan(
                lambda c, _: (c, singe.vmap(lambda y: y + normal(5))(x)), 0, length=2
            )[1]

        return singe.vmap(one)(xs), normal(3)

    singe.seed(1)
    found = mode.run(run, singe.zeros((40, 6)))
    values = found[0].numpy()
    assert len(np.unique(values)) > 0.99 * values.size
    assert abs(values.mean()) < 0.1
    assert abs(values.std() - 1) < 0.1
    singe.seed(1)
    singe.set_default_device("numpy")
    assert_same(found, run(singe.zeros((40, 6))))


def test_the_gradient_uses_the_same_draws(mode):
    def run(xs):
        xs = xs.require_grad()
        ys = singe.vmap(lambda x: nn.dropout(x, 0.5, training=True))(xs)
        return ys, singe.grad(ys.sum(), xs)

    assert_same(*mode.run(run, singe.ones((3, 70))))


def test_axes_may_be_nested_negative_or_none(mode):
    def f(pair, scale, *, shift):
        return pair["a"] * pair["b"] * scale + shift, pair["b"]

    a, b, shift = normal((2, 3)), normal(2), normal(3)
    mapped = singe.vmap(f, ({"a": -1, "b": None}, 0), (1, None))
    found = mode.run(lambda: mapped({"a": a, "b": b}, 2.0, shift=shift.numpy()))
    assert_same(found, (a * b[:, None] * 2 + shift, b))


def test_no_items_give_empty_results(mode):
    assert mode.run(singe.vmap(nn.Linear(3, 2).forward), singe.ones((0, 3))).shape == (0, 2)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, r"y\.b has 3 items along axis 0, but x has 2 along axis 0"),
        ({"in_axes": (0,)}, "1 entries, but the call has 2"),
        ({"in_axes": (1, None)}, r"x has shape \(2,\), and so no axis 1"),
        ({"in_axes": None}, "no argument is a tensor with an axis"),
        ({"in_axes": (None, {"c": 0})}, r"entries \('c',\) for y"),
        ({"in_axes": "x"}, "holds ints and None"),
        ({"in_axes": (0, None), "out_axes": None}, "result differs between the items"),
        ({"in_axes": (0, None), "out_axes": 2}, "no axis 2"),
    ],
)
def test_bad_axes_are_named(mode, options, text):
    with pytest.raises(singe.SingeError, match=text):
        mode.run(singe.vmap(lambda x, y: x, **options), singe.ones(2), {"b": singe.ones(3)})


def test_reading_an_items_values_is_refused(mode):
    with pytest.raises(TypeError, match=r"vmap: .* reads a tensor's values"):
        mode.run(singe.vmap(lambda x: x if x > 0 else -x), singe.ones(2))


def test_a_gradient_inside_does_not_silently_stop_at_the_items(mode):
    def run(model, xs):
        return singe.vmap(lambda h: model(h).sum().backward())(model(xs))

    with pytest.raises(GradientError, match="cannot reach what h was computed from"):
        mode.run(run, nn.Linear(2, 2), singe.ones((3, 2)))


def test_no_items_leave_a_shared_result_and_its_gradient(mode):
    def run(xs, w):
        def one(x):
            return singe.while_loop(lambda y: y < 9, lambda y: y * w, x, max_steps=3), w * w

        w = w.require_grad()
        ys, shared = singe.vmap(one, out_axes=(0, None))(xs)
        return ys, shared, singe.grad(ys.sum() + shared, w)

    ys, shared, grad = mode.run(run, singe.ones(0), singe.tensor(3.0))
    assert (ys.shape, shared.item(), grad.item()) == ((0,), 9, 6)


def test_a_new_copy_of_the_whole_stack_is_not_taken_for_an_item(mode):
    def run(stack):
        ys = singe.vmap(lambda member: member(x) * stack.train().bias[0])(stack)
        return gradients(ys.sum(), stack)

    stack, x = nn.stack_modules([nn.Linear(2, 2), nn.Linear(2, 2)]), normal(2)
    expected = ((stack.weight @ x + stack.bias) * stack.bias[0]).sum()
    assert_same(mode.run(run, stack), gradients(expected, stack))


def test_the_axes_of_one_nested_argument_need_a_tuple():
    with pytest.raises(TypeError, match=r"in_axes=\(axes,\)"):
        singe.vmap(len, {"a": 0})


@pytest.mark.parametrize("call", [lambda x: x.to("numpy"), lambda _: singe.seed(1), singe.nonzero])
def test_what_a_trace_cannot_do_names_the_transform(call):
    with pytest.raises(TypeError, match=r"^vmap: .*test_vmap\.py"):
        singe.vmap(call)(singe.ones((2, 2)))


def test_a_free_size_that_is_passed_through_stays_free():
    f = singe.jit(
        lambda xs: singe.vmap(lambda x, n: x * n)(xs, xs.shape[0]), free_axes={"xs": ("items",)}
    )
    assert [f(singe.ones(n)).tolist() for n in (2, 3)] == [[2, 2], [3, 3, 3]]
    assert f.compilations == 1


@pytest.mark.parametrize(
    ("change", "mode_text"),
    [
        (lambda m: m.valid(), "valid()"),
        (lambda m: m.freeze(), "train(), freeze()"),
        (lambda m: m.with_mode(training=False), "train(), with_mode(training=False)"),
        (singe.checkpoint, "train(), checkpoint"),
    ],
)
def test_modules_in_different_modes_are_told_apart_by_the_calls_that_set_them(change, mode_text):
    with pytest.raises(singe.SingeError) as raised:
        nn.stack_modules([nn.Linear(2, 2), change(nn.Linear(2, 2))])
    expected = f"mode [train()] in module 0, but is a Linear with mode [{mode_text}] in module 1"
    assert expected in str(raised.value)
