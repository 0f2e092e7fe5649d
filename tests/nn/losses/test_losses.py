import math

import numpy as np
import pytest
import torch
from support.gradients import assert_gradients, derivative_of
from support.modes import Mode
from support.twins import assert_close, assert_same_function
from torch.nn import functional

import singe
from singe import nn

rng = np.random.default_rng(0)
X, Y = rng.normal(0, 2, (2, 7, 19)).astype(np.float32)
SHARES = rng.dirichlet(np.ones(19), 7).astype(np.float32)
LABELS = np.array([18, 0, 4, 4, -100, 11, 2])
PIXELS = rng.normal(0, 2, (2, 19, 3, 5)).astype(np.float32)
PIXEL_LABELS = rng.integers(0, 19, (2, 3, 5))
WEIGHT = rng.uniform(0.1, 2, 19).astype(np.float32)
BCE = "binary_cross_entropy_with_logits"
CLASSES = {
    "cross_entropy": "CrossEntropyLoss",
    "nll_loss": "NLLLoss",
    BCE: "BCEWithLogitsLoss",
    "mse_loss": "MSELoss",
    "l1_loss": "L1Loss",
    "huber_loss": "HuberLoss",
    "smooth_l1_loss": "SmoothL1Loss",
    "kl_div": "KLDivLoss",
}
LOSSES = {
    "labels": ("cross_entropy", X, LABELS, {}),
    "labels-smoothed": ("cross_entropy", X, LABELS, {"label_smoothing": 0.2}),
    "labels-weighted": ("cross_entropy", X, LABELS, {"weight": WEIGHT}),
    "labels-unbatched": ("cross_entropy", X[0], np.array(3), {"weight": WEIGHT}),
    "pixels": (
        "cross_entropy",
        PIXELS,
        PIXEL_LABELS,
        {
            "weight": WEIGHT,
            "label_smoothing": 0.1,
            "ignore_index": int(PIXEL_LABELS.max()),
            "axis": 1,
        },
    ),
    "soft": ("cross_entropy", X, SHARES, {}),
    "soft-pixels": (
        "cross_entropy",
        PIXELS,
        np.abs(PIXELS[::-1]) / 30,
        {"weight": WEIGHT, "label_smoothing": 0.3, "axis": 1},
    ),
    "nll": ("nll_loss", X, LABELS, {}),
    "nll-pixels": (
        "nll_loss",
        PIXELS,
        PIXEL_LABELS,
        {"weight": WEIGHT, "ignore_index": 4, "axis": 1},
    ),
    "binary": (BCE, X, (Y > 0).astype(np.float32), {}),
    "binary-weighted": (BCE, X, SHARES, {"weight": SHARES[:, :1] * 9, "pos_weight": WEIGHT}),
    "mse": ("mse_loss", X, Y, {}),
    "l1": ("l1_loss", X, np.where(X > 1, X, Y), {}),
    "huber": ("huber_loss", X, Y, {"delta": 1.7}),
    "smooth-l1": ("smooth_l1_loss", X, Y, {"beta": 1.7}),
    "smooth-l1-sharp": ("smooth_l1_loss", X, np.where(X > 1, X, Y), {"beta": 0.0}),
    "kl": ("kl_div", X, SHARES, {}),
    "kl-log": ("kl_div", X, np.log(SHARES), {"log_target": True}),
}
pytestmark = pytest.mark.filterwarnings("ignore:reduction. 'mean' divides the total loss")


def ours(options):
    return {k: singe.tensor(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}


def theirs(options):
    options = {k: v for k, v in options.items() if k != "axis"}
    return {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}


def with_gradient(loss):
    def both(x, *others):
        x = x.require_grad()
        value = loss(x, *others)
        return value, value.backward()[x]

    return both


@pytest.mark.parametrize("case", LOSSES)
def test_loss_matches_pytorch_under_every_reduction(case, mode):
    name, x, target, options = LOSSES[case]
    reductions = ["none", "sum", "mean", *["batchmean"] * (name == "kl_div")]

    def joined(loss, concat, options):
        return lambda *inputs: concat(
            [loss(*inputs, reduction=reduction, **options).reshape(-1) for reduction in reductions]
        )

    function = joined(getattr(nn, name), singe.concat, ours(options))
    reference = joined(getattr(functional, name), torch.cat, theirs(options))
    assert_same_function(function, reference, [x, target], mode)


@pytest.mark.parametrize("reduction", [{}, {"reduction": "none"}], ids=["default", "none"])
@pytest.mark.parametrize("case", LOSSES)
def test_loss_class_matches_its_twin(case, reduction):
    name, x, target, options = LOSSES[case]
    loss = getattr(nn, CLASSES[name])(**ours(options), **reduction)
    twin = getattr(torch.nn, CLASSES[name])(**theirs(options), **reduction)
    assert set(loss.tensors()) == set(twin.state_dict())
    expected = twin(torch.tensor(x), torch.tensor(target))
    assert_close(loss(singe.tensor(x), singe.tensor(target)), expected, 1e-6)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("name", ["mse_loss", "l1_loss", "huber_loss"])
def test_elements_can_be_weighted(name, reduction):
    def call(library):
        return lambda x, y, w: getattr(library, name)(x, y, weight=w, reduction=reduction)

    assert_same_function(call(nn), call(functional), [X, Y, SHARES], Mode("cpu", False))


@pytest.mark.parametrize("case", ["labels-smoothed", "soft", "binary-weighted", "huber", "kl"])
def test_second_derivatives(case):
    name, x, target, options = LOSSES[case]

    def loss(x):
        return getattr(nn, name)(x, singe.tensor(target), **ours(options))

    rng = np.random.default_rng(0)
    assert_gradients(derivative_of(loss, rng), [x], rng)


@pytest.mark.parametrize("case", LOSSES)
def test_half_precision_rounds_once(case):
    name, *arrays, options = LOSSES[case]
    half = [singe.tensor(a, singe.float16 if a.dtype.kind == "f" else None) for a in arrays]
    wide = [x.astype(singe.float32) if x.dtype.is_float else x for x in half]
    found, expected = (getattr(nn, name)(*inputs, **ours(options)) for inputs in (half, wide))
    assert found.dtype is singe.float16
    assert found.item() == expected.astype(singe.float16).item()


@pytest.mark.parametrize(
    ("name", "setting", "target"),
    [
        ("cross_entropy", "label_smoothing", LABELS),
        ("cross_entropy", "label_smoothing", SHARES),
        ("huber_loss", "delta", Y),
        ("smooth_l1_loss", "beta", Y),
    ],
)
def test_a_setting_may_change_without_compiling_again(name, setting, target):
    run = with_gradient(lambda x, y, value: getattr(nn, name)(x, y, **{setting: value}))
    compiled, inputs = singe.jit(run), (singe.tensor(X), singe.tensor(target))
    for value in (0.3, 1.0) if name == "huber_loss" else (0.0, 0.3, 1.0):
        for found, expected in zip(compiled(*inputs, value), run(*inputs, value), strict=True):
            assert_close(found, torch.tensor(expected.numpy()), 1e-6)
    assert compiled.compilations == 1


INF = math.inf
SMOOTHED = {"label_smoothing": 0.1, "weight": np.float32([0, 2])}


@pytest.mark.parametrize(
    ("name", "x", "target", "options", "loss", "gradient"),
    [
        ("cross_entropy", [3e8] * 4, 2, {}, 1.3862944, [0.25, 0.25, -0.75, 0.25]),
        ("cross_entropy", [0, 0, -INF], 0, {}, math.log(2), [-0.5, 0.5, 0]),
        ("cross_entropy", [0, math.log(3), -INF], [0.5, 0.5, 0], {}, 0.8369882, [-0.25, 0.25, 0]),
        ("cross_entropy", [1, 2], -100, {}, 0, [0, 0]),
        ("cross_entropy", [1, -INF], -100, SMOOTHED, 0, [0, 0]),
        ("cross_entropy", [1, 2], 0, SMOOTHED, 0, [0, 0]),
        ("nll_loss", [0, -INF], 0, {}, 0, [-1, 0]),
        (
            BCE,
            [0, 200, -200, 200],
            [1, 1, 0, 0],
            {},
            (math.log(2) + 200) / 4,
            [-1 / 8, 0, 0, 1 / 4],
        ),
        (BCE, [INF, -INF], [True, False], {}, 0, [0, 0]),
        ("kl_div", [0, -INF], [1.0, 0], {"reduction": "sum"}, 0, [-1, 0]),
        ("kl_div", [0, -INF], [0, -INF], {"reduction": "sum", "log_target": True}, 0, [-1, 0]),
        ("huber_loss", [1e30, -INF], [0, 0], {}, INF, [0.5, -0.5]),
    ],
)
def test_losses_at_the_extremes(name, x, target, options, loss, gradient, mode):
    run = with_gradient(lambda x, y: getattr(nn, name)(x, y, **ours(options)))
    value, grad = mode.run(run, singe.tensor([x], singe.float32), singe.tensor([target]))
    assert value.item() == pytest.approx(loss, rel=1e-6, abs=1e-6)
    assert grad.tolist()[0] == pytest.approx(gradient, abs=1e-6)


@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss"])
@pytest.mark.parametrize("label", [3, -1])
def test_a_label_out_of_range_is_named(name, label, mode):
    with pytest.raises(singe.SingeError, match=f"{name}: label {label} is out of range for 3 "):
        mode.run(getattr(nn, name), singe.zeros((2, 3)), singe.tensor([0, label]))


@pytest.mark.parametrize("name", sorted(set(CLASSES) - {"nll_loss"}))
def test_no_loss_broadcasts_its_target(name, mode):
    with pytest.raises(singe.SingeError, match=rf"{name}: .*\(3, 1\).*\(3,\)"):
        mode.run(getattr(nn, name), singe.zeros((3, 1)), singe.zeros(3))


def test_an_empty_batch(mode):
    def run(x, labels):
        classes = nn.cross_entropy(x, labels), nn.cross_entropy(x, x), nn.nll_loss(x, labels)
        return *classes, nn.mse_loss(x, x, reduction="sum"), nn.mse_loss(x, x)

    results = mode.run(run, singe.zeros((0, 3)), singe.zeros(0, dtype=singe.int64))
    np.testing.assert_array_equal([loss.item() for loss in results], [0, 0, 0, 0, math.nan])


def test_classes_may_come_last_in_sequences():
    x, labels = np.moveaxis(PIXELS, 1, -1), PIXEL_LABELS
    expected = functional.cross_entropy(
        torch.tensor(PIXELS), torch.tensor(labels), torch.tensor(WEIGHT)
    )
    found = nn.cross_entropy(*map(singe.tensor, (x, labels, WEIGHT)), axis=-1)
    assert_close(found, expected, 1e-6)
