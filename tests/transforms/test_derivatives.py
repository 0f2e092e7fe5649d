import numpy as np
import pytest
from support.loops import assert_same, gradients

import singe
from singe import nn
from singe.random import normal


def wide(*shape):
    return normal(shape, dtype=singe.float64)


def dynamics(x):
    def step(h, _):
        h = singe.cond(h[0] > 0, lambda: (h * h[::-1]).sin(), lambda: h.tanh() + 1)
        return singe.checkpoint(singe.vmap(singe.cos))(h) * x, None

    y = singe.scan(step, x, length=3)[0]
    return singe.while_loop(lambda y: (y * y).sum() < 4, lambda y: y * 1.5 + x, y, max_steps=40)


def slopes(function, x, step=1e-6):
    columns = [
        (function(x + e) - function(x - e)) / (2 * step)
        for e in step * singe.eye(len(x), dtype=x.dtype)
    ]
    return singe.stack(columns, axis=-1)


def test_derivatives_through_every_transform_match_finite_differences(mode):
    def energy(x):
        return (dynamics(x) ** 2).sum()

    def run(x, v):
        return (
            singe.jvp(dynamics, (x,), (v,)),
            singe.jacobian(dynamics)(x),
            singe.hessian(energy)(x),
        )

    x, v = singe.tensor([0.6, -0.4, 0.9], singe.float64), wide(3)
    matrix = slopes(dynamics, x)
    expected = (dynamics(x), matrix @ v), matrix, slopes(singe.jacobian(energy), x)
    found = mode.run(run, x, v)
    assert_same(found, expected)
    assert not any(y.tracked for y in (*found[0], *found[1:]))


def test_a_compiled_function_and_its_own_gradients_are_differentiated(mode):
    @mode.wrap
    def slope(x):
        x = x.require_grad()
        return singe.grad((x**4).sum(), x)

    x, v, cube = wide(3), wide(3), mode.wrap(lambda x: x**3)
    slope(x)
    assert_same(singe.jvp(slope, (x,), (v,))[1], 12 * x * x * v)
    assert_same(singe.jacobian(cube)(x), singe.eye(3, dtype=x.dtype) * 3 * x * x)


def test_a_loss_on_derivatives_trains_the_model(mode):
    def run(model, xs):
        def curvature(x):
            return singe.hessian(lambda x: model(x)[0])(x)[0, 0]

        tangent = singe.jvp(model, (xs,), (singe.ones_like(xs),))[1]
        return gradients((singe.vmap(curvature)(xs) ** 2).sum() + (tangent**2).sum(), model)

    model = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)).astype(singe.float64)
    xs = wide(5, 1).require_grad()
    first = singe.grad(model(xs).sum(), xs, create_graph=True)
    second = singe.grad(first.sum(), xs, create_graph=True)
    assert_same(mode.run(run, model, xs.detach()), gradients((second**2 + first**2).sum(), model))


@pytest.mark.parametrize("training", [True, False])
def test_derivatives_by_a_module_are_nested_like_it(mode, training):
    def run(model, other, x):
        return singe.jacobian(lambda m: m(x))(model), singe.jvp(lambda m: m(x), (model,), (other,))[
            1
        ]

    other, x = nn.Linear(3, 2), normal(3)
    matrix, tangent = mode.run(run, nn.Linear(3, 2).train(training), other, x)
    assert_same((matrix.weight, matrix.bias), (singe.eye(2)[:, :, None] * x, singe.eye(2)))
    assert_same(tangent, other(x))


def test_the_tangent_of_a_module_may_be_gradients():
    model, x = nn.Linear(3, 1), normal(3)
    grads = model(x).sum().backward()
    assert_same(singe.jvp(lambda m: m(x), (model,), (grads,))[1], (x @ x + 1).reshape(1))


def test_several_arguments_nested_results_and_aux(mode):
    def f(a, n, b):
        return {"y": a * b["k"] * n, "index": a.argmax(), "fixed": a.detach()}, a + 1

    a, k = normal(2), normal(())
    found, aux = mode.run(singe.jacobian(f, (0, 2), has_aux=True), a, 3, {"k": k})
    zeros = singe.zeros((2, 2)), {"k": singe.zeros(2)}
    assert_same(found, {"y": (singe.eye(2) * 3 * k, {"k": a * 3}), "index": None, "fixed": zeros})
    assert_same(aux, a + 1)


def test_python_floats_and_arrays_are_primals(mode):
    y, slope = mode.run(
        lambda x: singe.jvp(lambda x, v: x * x * v, (x, np.ones(2)), (1.0, np.zeros(2))), 3.0
    )
    assert (y.tolist(), slope.tolist()) == ([9, 9], [6, 6])


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda x: singe.jvp(abs, x, x), "are tuples"),
        (lambda x: singe.jvp(abs, (x,), (x, x)), "1 primals but 2 tangents"),
        (lambda x: singe.jvp(abs, (x,), (x[:1],)), r"primals\.0 has shape \(2,\) in primals"),
        (lambda x: singe.jvp(len, ({"a": x},), ({"b": x},)), r"primals\.0\.a is a tensor in"),
        (lambda x: singe.jacobian(abs)(x > 0), "only floats"),
        (lambda x: singe.hessian(abs, 1)(x), "argnums 1"),
        (lambda x: singe.jacobian(abs, has_aux=True)(x), "pair"),
    ],
)
def test_bad_arguments_are_named(call, text):
    with pytest.raises(singe.SingeError, match=text):
        call(singe.ones(2))


def test_another_copy_of_a_module_is_no_variable(mode):
    forward = mode.wrap(lambda model, x: model.train()(x).sum())

    def slope(model):
        return singe.jacobian(lambda m: forward(m, x) * forward(model, x))(model).weight

    model, x = nn.Linear(2, 1, bias=False), normal(2)
    for _ in range(2):
        assert_same(slope(model), model(x) * x[None])
    assert_same(gradients(slope(model).sum(), model), [x.sum() * x[None]])


@pytest.mark.parametrize(
    "derivative",
    [
        lambda model, x: singe.jvp(model, (x,), (x,))[1],
        lambda model, x: singe.vmap(singe.hessian(model))(x),
        lambda model, x: singe.jacobian(lambda m: m(x))(model)[0].weight,
    ],
)
def test_a_loss_on_derivatives_has_gradients_only_for_parameters(mode, derivative):
    """Any other would count in their norm."""
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    grads = mode.run(lambda m, x: derivative(m, x).sum().backward(), model, normal((3, 2)))
    assert set(grads) == {p.id for p in model.parameters().values()}


def test_a_module_steps_along_its_jacobian_without_a_warning(recwarn):
    model, x = nn.Linear(2, 1), normal(2)
    slopes = singe.jacobian(lambda m: (m(x) ** 2).sum())(model).tensors()
    stepped = model.map(lambda path, p: p - slopes[path])
    assert_same(stepped.bias, model.bias - 2 * model(x))
    assert not recwarn


def test_a_jacobian_where_a_branch_or_a_step_leaves_a_value_unused(mode):
    def f(x):
        square = x * x
        y = singe.cond(x[0] > 0, lambda: 3 * x, lambda: square)
        return singe.scan(lambda c, _: ((c[1], 2 * c[1]), None), (square, y), length=2)[0][0]

    assert_same(mode.run(singe.jacobian(f), singe.ones(2)), 6 * singe.eye(2))
