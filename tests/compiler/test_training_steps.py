"""Whole steps: the same losses as the reference device, in few kernels, compiled once."""

import numpy as np
import pytest

import singe
from singe import nn, optim
from singe.models.digits import convnet


def odd_convnet():
    return nn.Sequential(
        nn.Conv2d(3, 5, (3, 2), padding=(1, 0)),
        nn.BatchNorm2d(5),
        nn.GELU(),
        nn.Dropout(0.2),
        nn.Conv2d(5, 19, 3, stride=2, bias=False),
        nn.BatchNorm2d(19),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(19 * 6 * 7, 37),
        nn.GELU(),
        nn.Dropout(0.3),
        nn.Linear(37, 10),
    )


def mlp(*widths):
    first, hidden = widths
    return nn.Sequential(
        nn.Linear(first, hidden), nn.ReLU(), nn.Dropout(0.1), nn.Linear(hidden, 10)
    )


SETUPS = {
    "convnet": (convnet, (16, 1, 28, 28), optim.Adam()),
    "odd-convnet": (
        odd_convnet,
        (7, 3, 13, 17),
        optim.SGD(lr=0.02, momentum=0.9, weight_decay=0.01),
    ),
    "odd-mlp": (lambda: mlp(1031, 67), (33, 1031), optim.Adam(lr=0.01)),
}


def step(model, optimizer, x, y):
    loss = nn.cross_entropy(model(x), y)
    model, optimizer = optimizer.step(model, loss.backward())
    return model, optimizer, loss


def start(name):
    build, shape, rule = SETUPS[name]
    singe.seed(7)
    model = build()
    rng = np.random.default_rng(0)
    batches = [(rng.normal(size=shape), rng.integers(10, size=shape[0])) for _ in range(5)]
    return model, rule.init(model), [tuple(map(singe.tensor, batch)) for batch in batches]


def five_steps(name, function):
    model, optimizer, batches = start(name)
    losses = []
    for batch in batches:
        model, optimizer, loss = function(model, optimizer, *batch)
        losses.append(loss)
    return [loss.item() for loss in losses], model


@pytest.mark.parametrize("name", SETUPS)
def test_five_compiled_steps_give_the_reference_losses(name, lanes):
    compiled = singe.jit(step, donate=("model", "optimizer"))
    losses, model = five_steps(name, compiled)
    singe.set_default_device("numpy")
    expected, reference = five_steps(name, step)
    assert compiled.compilations == 1
    np.testing.assert_allclose(losses, expected, rtol=2e-5)
    for path, x in reference.tensors().items():
        if path.endswith(("running_var", "num_batches_tracked")):
            np.testing.assert_allclose(model.tensors()[path].numpy(), x.numpy(), rtol=1e-4)


def kernels(function, *args):
    return singe.jit(function).explain(*args).splitlines()[2:]


def test_elementwise_work_joins_the_product_before_it():
    layer, x = nn.Linear(70, 50), singe.ones((30, 70))
    (kernel,) = kernels(lambda layer, x: nn.gelu(layer(x)) * 2, layer.valid(), x)
    assert "product" in kernel


def test_a_row_of_softmax_is_one_kernel():
    assert len(kernels(lambda x: nn.softmax(x * 3) + 1, singe.ones((300, 70)))) == 1


def test_adam_runs_inside_the_weight_gradients():
    model, optimizer, batches = start("odd-mlp")
    products = [k for k in kernels(step, model, optimizer, *batches[0]) if "product" in k]
    assert len(products) == 5
    assert sum("sqrt" in kernel for kernel in products) == 2


def test_dropout_joins_the_product_before_it():
    model, optimizer, batches = start("odd-mlp")
    found = kernels(step, model, optimizer, *batches[0])
    first = next(number for number, kernel in enumerate(found) if "product" in kernel)
    mask, product = found[first - 1 : first + 1]
    assert "random_bits" in mask
    assert all(word in product for word in ("maximum", "where"))


def test_a_recurrent_weight_is_packed_once():
    found = kernels(lambda lstm, x: lstm(x), nn.LSTM(8, 40).valid(), singe.ones((20, 9, 8)))
    assert sum(" pack 40x160" in kernel for kernel in found) == 1


def test_the_update_of_a_deep_convolution_runs_inside_its_gradient():
    def convolution_step(model, optimizer, x):
        return optimizer.step(model, (model(x) ** 2).sum().backward())

    model = nn.Conv2d(30, 70, 3, padding=1, bias=False)
    found = kernels(convolution_step, model, optim.Adam().init(model), singe.ones((4, 30, 3, 3)))
    assert any("product 70x270x[36]" in kernel and "sqrt" in kernel for kernel in found)


def test_all_of_a_donated_model_and_optimizer_is_updated_in_place():
    model, optimizer, batches = start("odd-mlp")
    text = singe.jit(step).explain(model, optimizer, *batches[0])
    assert "(17 of 18 in place if donated)" in text  # all but the loss


def test_an_unrolled_loop_compiles_its_body_once():
    def unrolled(xs, state, weight):
        for x in xs:
            state = (state @ weight + x).tanh()
        return state

    text = singe.jit(unrolled).explain(
        singe.ones((50, 8, 32)), singe.ones((8, 32)), singe.ones((32, 32))
    )
    assert text.startswith("50 kernel calls (1 distinct)")
    assert "arena 2.0 KiB" in text  # two states take turns
