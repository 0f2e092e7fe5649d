"""Layers, losses and rules are as precise as PyTorch's in float64, whatever the default type."""

import functools

import numpy as np
import pytest
import torch
from support.twins import assert_close

import singe
from singe import nn, optim

f32, f64 = singe.float32, singe.float64
ROWS, SEQUENCES, IMAGES = (3, 4), (3, 4, 4), (2, 4, 5, 6)
ACTIVATIONS = (
    "CELU ELU GELU GLU SELU Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid Mish PReLU ReLU6 "
    "SiLU Sigmoid Softplus Tanh"
)


def layer(name, shape, *arguments, **options):
    return pytest.param(name, shape, arguments, options, id=name)


LAYERS = [
    *(layer(name, ROWS) for name in ACTIVATIONS.split()),
    *(layer(name, SEQUENCES, 4, 3, 2, batch_first=True) for name in ("RNN", "GRU", "LSTM")),
    *(layer(name, ROWS, 4, 3) for name in ("Linear", "RNNCell", "GRUCell", "LSTMCell")),
    *(layer(name, IMAGES, 4, 2, 3, 2) for name in ("Conv2d", "ConvTranspose2d")),
    *(layer(name, IMAGES, 3) for name in ("AdaptiveAvgPool2d", "AdaptiveMaxPool2d", "MaxPool2d")),
    *(layer(name, IMAGES, 4) for name in ("BatchNorm2d", "InstanceNorm2d")),
    *(layer(name, ROWS, 4) for name in ("LayerNorm", "RMSNorm")),
    *(layer(name, ROWS, 1) for name in ("Softmax", "LogSoftmax")),
    layer("GELU", ROWS, approximate="tanh"),
    layer("BatchNorm1d", ROWS, 4, momentum=None),
    layer("GroupNorm", IMAGES, 2, 4),
    layer("AvgPool2d", IMAGES, 3, 2, 1, count_include_pad=False),
    layer("Upsample", IMAGES, scale_factor=1.7, mode="bilinear"),
    layer("Upsample", SEQUENCES, size=7, mode="linear", align_corners=True),
    layer("TransformerEncoderLayer", SEQUENCES, 4, 2, 6, 0.0, batch_first=True),
]


def first(y):
    return y[0] if isinstance(y, tuple) else y


def wide(x):
    return singe.tensor(x.detach(), f64 if x.is_floating_point() else None)


def twins(name, *arguments, **options):
    """Both layers in float64, with the same weights, which float32 could not hold."""
    twin = getattr(torch.nn, name)(*arguments, **options).double()
    with torch.no_grad():
        for param in twin.parameters():
            param.uniform_(-0.5, 0.7)
    values = {path: x.numpy() for path, x in twin.state_dict().items()}
    return singe.from_record(
        values, like=getattr(nn, name)(*arguments, **options).astype(f64)
    ), twin


@pytest.mark.parametrize(("name", "shape", "arguments", "options"), LAYERS)
def test_layers(name, shape, arguments, options):
    torch.manual_seed(0)
    model, twin = twins(name, *arguments, **options)
    theirs = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    x, expected = wide(theirs).require_grad(), first(twin(theirs))
    y = first(model(x))
    grads = y.sin().sum().backward()
    expected.sin().sum().backward()
    assert_close(y, expected, 1e-12)
    if name != "Hardsigmoid":  # whose slope PyTorch takes from the float32 nearest to 1 / 6
        assert_close(grads[x], theirs.grad, 1e-12)
    for path, param in twin.named_parameters():
        assert_close(grads[model.parameters()[path]], param.grad, 1e-12)
    for path, values in twin.state_dict().items():
        assert_close(model.update_statistics(x).tensors()[path], values, 1e-12)

    singe.set_default_dtype(f64)
    fresh = getattr(nn, name)(*arguments, **options)
    assert {x.dtype for x in fresh.tensors().values()} <= {f64, singe.int64}
    assert first(fresh.astype(f32)(x.astype(f32))).dtype is f32


@pytest.mark.parametrize(
    ("name", "second", "options"),
    [
        ("cross_entropy", "labels", {"label_smoothing": 0.1}),
        ("cross_entropy", "shares", {"label_smoothing": 0.1}),
        ("nll_loss", "labels", {}),
        ("binary_cross_entropy_with_logits", "shares", {}),
        ("kl_div", "shares", {"reduction": "batchmean"}),
        ("huber_loss", "shares", {"delta": 0.3}),
        ("smooth_l1_loss", "shares", {"beta": 0.3}),
        ("l1_loss", "shares", {}),
        ("mse_loss", "shares", {}),
        ("cosine_similarity", "shares", {"eps": 1e-8}),
    ],
)
def test_losses(name, second, options):
    torch.manual_seed(0)
    x = torch.randn(3, 7, dtype=torch.float64)
    target = torch.tensor([0, 6, 2]) if second == "labels" else torch.rand_like(x).softmax(1)
    expected = getattr(torch.nn.functional, name)(x, target, **options)
    loss = getattr(nn, name)
    for function in (loss, singe.jit(loss)):  # for which the settings are run-time floats
        assert_close(function(wide(x), wide(target), **options), expected, 1e-12)
    singe.set_default_dtype(f64)
    assert (
        loss(
            singe.tensor(x.float()),
            singe.tensor(target.float()) if second == "shares" else wide(target),
            **options,
        ).dtype
        is f32
    )


def test_the_scale_of_dropout():
    dropout = functools.partial(nn.dropout, training=True)
    for function in (dropout, singe.jit(dropout)):
        assert function(singe.ones(50, dtype=f64), 0.1).max().item() == 1 / (1 - 0.1)


@pytest.mark.parametrize(
    "name", ["uniform", "normal", "trunc_normal", "xavier_normal", "kaiming_uniform", "orthogonal"]
)
def test_initialisers_fill_all_the_bits(name):
    values = getattr(nn.init, name)(singe.zeros((4, 4), dtype=f64)).numpy()
    assert (values != values.astype(np.float32)).all()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adam", {"amsgrad": True}),
        ("AdamW", {}),
        ("RMSprop", {"momentum": 0.3, "centered": True}),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.1}),
    ],
)
@pytest.mark.parametrize("wrap", [singe.jit, lambda step: step], ids=["jit", "uncompiled"])
def test_rules(name, options, wrap):
    torch.manual_seed(0)
    model, twin = twins("Linear", 4, 3)
    options = {"lr": 0.01, "weight_decay": 0.1, **options}
    optimizer = getattr(optim, name)(clip_norm=0.3, **options).init(model)
    reference = getattr(torch.optim, name)(twin.parameters(), **options)
    step = wrap(lambda m, o, x: o.step(m, (m(x) ** 2).mean().backward()))
    for x in torch.randn(5, *ROWS, dtype=torch.float64):
        model, optimizer = step(model, optimizer, wide(x))
        twin.zero_grad()
        (twin(x) ** 2).mean().backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.3)
        reference.step()
    assert_close(model.weight, twin.weight, 1e-12)
