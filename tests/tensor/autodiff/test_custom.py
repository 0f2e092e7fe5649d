import numpy as np
import pytest

import singe


@singe.custom_gradient
def straight_through(x):
    return singe.round(x), lambda grad: grad


@singe.custom_gradient
def several(a, scale, b, *, shift=0):
    def pullback(grads):
        product, rest = grads
        assert rest["order"] is None
        return scale * product * b, product * a + 10 * rest["sum"]

    return (a * b + shift, {"sum": a + b, "order": singe.argsort(a)}), pullback


def test_the_pullback_replaces_the_true_gradient(mode):
    def function(x):
        x = x.require_grad()
        y = straight_through(2 * x)
        return y, singe.grad((y * y).sum(), x)

    y, grad = mode.run(function, singe.tensor([0.6, 1.4]))
    assert (y.tolist(), grad.tolist()) == ([1, 3], [4, 12])


def test_several_inputs_and_outputs_through_a_compiled_function(mode):
    a, b = (singe.tensor(values).require_grad() for values in ([2.0, 1.0], [3.0, 5.0]))
    product, rest = mode.run(lambda a, k, b: several(a, k, b, shift=1), a, 2.0, b)
    assert (product.tolist(), rest["order"].tolist()) == ([7, 6], [1, 0])
    both = (product + rest["sum"]).sum().backward()
    assert (both[a].tolist(), both[b].tolist()) == ([6, 10], [12, 11])
    assert product.sum().backward()[b].tolist() == [2, 1]


def test_the_function_may_leave_singe_and_give_no_gradient_to_some_arguments():
    @singe.custom_gradient
    def power(x, n, unused):
        array = x.numpy()
        slope = singe.tensor(n * array ** (n - 1))
        return singe.tensor(np.power(array, n)), lambda grad: (grad * slope, None, None)

    x, unused = (singe.tensor(2.0).require_grad() for _ in range(2))
    grads = power(x, 3, unused).backward()
    assert (grads[x].item(), unused in grads) == (12, False)


def test_a_second_derivative_raises_but_only_through_the_function(mode):
    def function(x, other):
        x, other = x.require_grad(), other.require_grad()
        grads = (straight_through(x) * x + other**3).backward(create_graph=True)
        with pytest.raises(singe.SingeError, match=r"straight_through .* differentiated again"):
            singe.grad(grads[x], x)
        return singe.grad(grads[other], other)

    assert mode.run(function, singe.tensor(1.0), singe.tensor(2.0)).item() == 12


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x, r"must return \(output, pullback\)"),
        (lambda x: (x, lambda grad: (grad, grad)), "2 gradients for 1 tensors"),
        (lambda x: (x, lambda grad: grad.sum()), r"shape \(\) for an argument of shape \(2,\)"),
        (lambda x: (x, lambda grad: 1.0), "tensors or None, got float"),
        (lambda x: (x * singe.ones(2).require_grad(), lambda grad: grad), "would get no gradient"),
    ],
)
def test_mistakes(function, message):
    with pytest.raises(singe.SingeError, match=message):
        singe.custom_gradient(function)(singe.ones(2).require_grad()).sum().backward()
