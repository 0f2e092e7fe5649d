import gc
import weakref

import pytest

import singe
from singe import nn


def test_a_long_chain_needs_no_recursion():
    x = y = singe.tensor(1.0).require_grad()
    for _ in range(100_000):
        y = -y
    assert y.backward()[x].item() == 1
    del y


def test_the_tape_dies_with_its_outputs_without_the_collector():
    gc.disable()
    try:
        hidden = singe.ones(3).require_grad().exp()
        saved = weakref.ref(hidden._data)
        y = (hidden * hidden).sum()
        del hidden
        assert saved() is not None
        del y
        assert saved() is None
    finally:
        gc.enable()


def test_backward_can_be_repeated_and_reports_marked_intermediates():
    x = singe.tensor([1.0, 2.0]).require_grad()
    hidden = (x * 3).require_grad()
    y = (hidden * hidden).sum()
    for grads in (y.backward(), y.backward()):
        assert (grads[hidden].tolist(), grads[x].tolist()) == ([6, 12], [18, 36])
    assert singe.grad(y, hidden).tolist() == [6, 12]


def test_gradients_add_scale_select_and_clip(mode):
    first, second = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)

    def function(first, second):
        grads = (3 * first.weight).sum().backward() + (8 * second.weight).sum().backward() * 0.5
        return grads.norm(), grads.clip_norm(1.0), grads.clip_value(3.5), grads.only(first)

    norm, by_norm, by_value, selected = mode.run(function, first, second)
    assert norm.item() == 5
    assert by_norm[second.weight].item() == pytest.approx(0.8)
    assert (by_value[first.weight.id].item(), by_value[second.weight].item()) == (3, 3.5)
    assert first.weight in selected
    assert selected.get(second.weight) is None


def test_gradients_cross_devices_and_types():
    x = singe.tensor([2.0], singe.float16, "numpy").require_grad()
    grad = (x.to("cpu").astype(singe.float64) ** 3).backward()[x]
    assert (grad.item(), grad.dtype, grad.device) == (12, singe.float16, "numpy")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x.detach().sum().backward(), "nothing .* is tracked"),
        (lambda x: x.backward(), r"shape \(2,\), not one element"),
        (lambda x: x.backward(singe.ones(3)), r"grad has shape \(3,\)"),
        (lambda x: x.sum().backward()[singe.ones(2)], "no gradient"),
        (lambda x: singe.grad(x.sum(), singe.ones(2).require_grad()), "not computed from x"),
        (lambda x: singe.arange(2).require_grad(), "only floats"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(singe.SingeError, match=message):
        mistake(singe.ones(2).require_grad())


def test_derivatives_of_a_constant_gradient_are_zero(mode):
    def derivatives(x, other):
        slope = singe.grad(3 * x + 2 * other, x, create_graph=True)
        second = singe.grad(slope, x, create_graph=True)
        by_backward = (3 * x + 2 * other).backward(create_graph=True)[x].backward()
        independent = singe.grad(x * other, x, create_graph=True)
        inner = x * x
        return (
            second,
            singe.grad(second, x),
            singe.grad(slope, other),
            by_backward[x],
            by_backward[other],
            singe.grad(independent, x),
            independent.backward()[x],
            singe.grad(singe.grad(3 * inner, inner, create_graph=True), inner),
        )

    x, other = (singe.tensor(value).require_grad() for value in (2.0, 5.0))
    assert [y.item() for y in mode.run(derivatives, x, other)] == [0] * 8


def test_a_constant_gradient_is_differentiated_across_a_compiled_call(mode):
    x = singe.tensor([2.0, 5.0]).require_grad()
    through = singe.grad(mode.run(lambda x: (3 * x).sum(), x), x, create_graph=True)
    returned = mode.run(lambda x: singe.grad((3 * x).sum(), x, create_graph=True), x)
    for slope in (through, returned):
        assert slope.tolist() == [3, 3]
        assert singe.grad(slope.sum(), x).tolist() == slope.sum().backward()[x].tolist() == [0, 0]


def test_a_gradient_penalty_gives_no_gradient_to_what_it_does_not_reach():
    model, x = singe.nn.Linear(2, 1), singe.ones(2).require_grad()
    grads = (singe.grad(model(x).sum(), x, create_graph=True) ** 2).sum().backward()
    assert model.weight in grads
    assert model.bias not in grads
    with pytest.raises(singe.SingeError, match=r"not \.valid\(\)"):
        model.valid()(x.detach()).sum().backward(create_graph=True)
