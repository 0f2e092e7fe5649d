"""Every layer against its PyTorch twin. Each row builds both, from either library's `nn`."""

import copy

import numpy as np
import pytest
import torch
from support.twins import assert_close, assert_twins, loaded

import singe
from singe import nn

IMAGES = (2, 3, 9, 7)
SEQUENCES = (2, 3, 11)
VOLUMES = (2, 3, 4, 6, 5)

LAYERS = {
    "linear": (lambda nn: nn.Linear(19, 7), (3, 5, 19)),
    "linear-without-bias": (lambda nn: nn.Linear(5, 33, bias=False), (5,)),
    "conv1d": (lambda nn: nn.Conv1d(3, 5, 4, 2, 3, 2), SEQUENCES),
    "conv1d-circular-same": (
        lambda nn: nn.Conv1d(3, 6, 4, 1, "same", 1, 3, False, "circular"),
        (3, 11),
    ),
    "conv2d": (lambda nn: nn.Conv2d(3, 11, (3, 2), (2, 1), (1, 2), (1, 2)), IMAGES),
    "conv2d-grouped": (lambda nn: nn.Conv2d(6, 9, 3, groups=3, padding="same"), (6, 5, 4)),
    "conv2d-reflect": (lambda nn: nn.Conv2d(3, 2, 3, 2, (2, 1), padding_mode="reflect"), IMAGES),
    "conv2d-replicate": (
        lambda nn: nn.Conv2d(3, 2, 2, 1, (0, 3), padding_mode="replicate"),
        IMAGES,
    ),
    "conv3d": (lambda nn: nn.Conv3d(3, 5, (2, 3, 2), (1, 2, 3), (1, 0, 2), (2, 1, 1)), VOLUMES),
    "conv3d-reflect": (
        lambda nn: nn.Conv3d(4, 6, 3, 1, "same", groups=2, padding_mode="reflect"),
        (4, 3, 2, 4),
    ),
    "transposed1d": (lambda nn: nn.ConvTranspose1d(3, 5, 4, 3, 2, 2), SEQUENCES),
    "transposed1d-dilated": (lambda nn: nn.ConvTranspose1d(3, 2, 2, 1, 1, 2, dilation=3), (3, 5)),
    "transposed2d": (
        lambda nn: nn.ConvTranspose2d(6, 9, (3, 2), (2, 3), (1, 0), (1, 2), 3, True, (1, 2)),
        (2, 6, 3, 5),
    ),
    "transposed3d": (
        lambda nn: nn.ConvTranspose3d(3, 2, (3, 1, 2), (2, 1, 2), (1, 0, 0), (1, 0, 1)),
        VOLUMES,
    ),
    "max1d": (lambda nn: nn.MaxPool1d(3, 2, 1, 2), SEQUENCES),
    "max2d": (lambda nn: nn.MaxPool2d(2), IMAGES),
    "max2d-ceil": (
        lambda nn: nn.MaxPool2d((3, 2), (3, 2), (1, 0), (1, 3), ceil_mode=True),
        (3, 9, 7),
    ),
    "max3d": (lambda nn: nn.MaxPool3d((3, 2, 2), 2, (1, 0, 1), (1, 2, 1), False, True), VOLUMES),
    "avg1d": (lambda nn: nn.AvgPool1d(4, 3, 1, ceil_mode=True), SEQUENCES),
    "avg2d": (lambda nn: nn.AvgPool2d((3, 2), (2, 3), 1, True, False), IMAGES),
    "avg2d-divisor": (lambda nn: nn.AvgPool2d((2, 3), divisor_override=5), (3, 9, 7)),
    "avg3d": (lambda nn: nn.AvgPool3d((2, 3, 2), (1, 2, 3), 1, True, False), VOLUMES),
    "adaptive-avg1d": (lambda nn: nn.AdaptiveAvgPool1d(4), SEQUENCES),
    "adaptive-avg2d": (lambda nn: nn.AdaptiveAvgPool2d((5, 10)), IMAGES),
    "adaptive-avg2d-global": (lambda nn: nn.AdaptiveAvgPool2d(1), (3, 9, 7)),
    "adaptive-avg3d": (lambda nn: nn.AdaptiveAvgPool3d((3, 2, None)), VOLUMES),
    "adaptive-max1d": (lambda nn: nn.AdaptiveMaxPool1d(4), (3, 11)),
    "adaptive-max2d": (lambda nn: nn.AdaptiveMaxPool2d((4, None)), IMAGES),
    "adaptive-max3d": (lambda nn: nn.AdaptiveMaxPool3d((2, 4, 3)), (3, 4, 6, 5)),
    "nearest": (lambda nn: nn.Upsample(scale_factor=(2, 3)), IMAGES),
    "nearest-uneven": (lambda nn: nn.Upsample((4, 12)), IMAGES),
    "nearest-exact": (lambda nn: nn.Upsample(scale_factor=1.7, mode="nearest-exact"), SEQUENCES),
    "linear-resize": (lambda nn: nn.Upsample(scale_factor=2.3, mode="linear"), SEQUENCES),
    "bilinear": (lambda nn: nn.Upsample((5, 13), mode="bilinear"), IMAGES),
    "bilinear-corners": (lambda nn: nn.Upsample(None, (1.5, 0.6), "bilinear", True), IMAGES),
    "bicubic": (lambda nn: nn.Upsample(None, (1.5, 0.6), "bicubic"), IMAGES),
    "trilinear": (lambda nn: nn.Upsample((7, 3, 6), mode="trilinear"), VOLUMES),
    "area": (lambda nn: nn.Upsample(scale_factor=0.6, mode="area"), IMAGES),
    "batch1d-features": (lambda nn: nn.BatchNorm1d(19), (5, 19)),
    "batch1d-plain": (lambda nn: nn.BatchNorm1d(3, affine=False), SEQUENCES),
    "batch2d": (lambda nn: nn.BatchNorm2d(5, eps=1e-3, momentum=0.3), (3, 5, 4, 7)),
    "batch2d-averaging": (lambda nn: nn.BatchNorm2d(3, momentum=None, bias=False), (2, 3, 1, 5)),
    "batch2d-untracked": (lambda nn: nn.BatchNorm2d(3, track_running_stats=False), (2, 3, 2, 5)),
    "batch2d-empty": (lambda nn: nn.BatchNorm2d(3), (0, 3, 2, 2)),
    "batch3d": (lambda nn: nn.BatchNorm3d(3), VOLUMES),
    "instance1d": (lambda nn: nn.InstanceNorm1d(3), (3, 11)),
    "instance2d": (lambda nn: nn.InstanceNorm2d(3, 1e-2, 0.3, True, True), IMAGES),
    "instance3d": (lambda nn: nn.InstanceNorm3d(3, affine=True), (3, 4, 2, 5)),
    "layer-norm": (lambda nn: nn.LayerNorm(19), (3, 5, 19)),
    "layer-norm-two-axes": (lambda nn: nn.LayerNorm((3, 11), 1e-2, bias=False), SEQUENCES),
    "rms-norm": (lambda nn: nn.RMSNorm(19), (3, 5, 19)),
    "rms-norm-plain": (lambda nn: nn.RMSNorm((3, 11), 0.5, False), (3, 11)),
    "group-norm": (lambda nn: nn.GroupNorm(3, 6), (2, 6, 5, 3)),
    "group-norm-features": (lambda nn: nn.GroupNorm(2, 10, 1e-2, affine=False), (3, 10)),
    "prelu": (lambda nn: nn.PReLU(), (19,)),
    "prelu-channels": (lambda nn: nn.PReLU(3), IMAGES),
    "glu": (lambda nn: nn.GLU(1), (3, 10, 7)),
    "softmax": (lambda nn: nn.Softmax(1), SEQUENCES),
    "log-softmax": (lambda nn: nn.LogSoftmax(-1), SEQUENCES),
    "unflatten": (lambda nn: nn.Sequential(nn.Unflatten(-2, (-1, 3)), nn.Identity()), IMAGES),
    "sequential": (
        lambda nn: nn.Sequential(
            nn.Conv2d(1, 3, 2), nn.GELU(), nn.Flatten(), nn.Linear(18, 4), nn.ReLU()
        ),
        (5, 1, 3, 4),
    ),
}
BATCHED = [name for name, (_, shape) in LAYERS.items() if shape in (IMAGES, SEQUENCES, VOLUMES)]


def sample(shape, dtype=singe.float32):
    return singe.tensor(np.random.default_rng(0).normal(0.5, 2, shape), dtype)


@pytest.mark.parametrize("name", LAYERS)
def test_layer_matches_its_twin(name, mode):
    build, shape = LAYERS[name]
    assert_twins(build(nn), build(torch.nn), shape, mode)


@pytest.mark.parametrize("name", LAYERS)
def test_second_derivatives_match_in_float64(name):
    build, shape = LAYERS[name]
    twin = build(torch.nn)
    layer = loaded(build(nn), twin).astype(singe.float64)
    x = sample(shape, singe.float64).require_grad()
    slope = singe.grad(singe.sin(layer(x)).sum(), x, create_graph=True)

    twin_x = torch.tensor(x.numpy(), requires_grad=True)
    twin_y = twin.double()(twin_x)
    (twin_slope,) = torch.autograd.grad(twin_y.sin().sum(), twin_x, create_graph=True)
    (expected,) = torch.autograd.grad((twin_slope**2).sum(), twin_x)
    assert_close(singe.grad((slope**2).sum(), x), expected, 1e-9)


@pytest.mark.parametrize("dtype", [singe.float16, singe.bfloat16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_half_precision_is_float32_rounded(name, dtype):
    build, shape = LAYERS[name]
    layer, x = build(nn).astype(dtype), sample(shape, dtype).require_grad()
    y = layer(x)
    expected = layer.astype(singe.float32)(x.astype(singe.float32)).numpy()
    assert y.dtype is singe.grad(y.sum(), x).dtype is dtype
    precision = 2**-10 if dtype is singe.float16 else 2**-7
    tolerance = precision * np.abs(expected).max(initial=1)
    np.testing.assert_allclose(y.astype(singe.float32).numpy(), expected, rtol=0, atol=tolerance)


def test_layers_take_an_empty_batch_and_keep_their_statistics(mode):
    layers = [LAYERS[name][0](nn) for name in BATCHED]
    shapes = [LAYERS[name][1] for name in BATCHED]

    def run(layer, x):
        x = x.require_grad()
        y = layer(x)
        return y, singe.grad(y.sum(), x), layer.update_statistics(x)

    empty = [singe.zeros((0, *shape[1:])) for shape in shapes]
    results = mode.run(lambda layers, empty: list(map(run, layers, empty)), layers, empty)
    for layer, shape, x, (y, grad, after) in zip(layers, shapes, empty, results, strict=True):
        assert y.shape == (0, *layer(singe.zeros(shape)).shape[1:])
        assert grad.shape == x.shape
        for path, values in layer.tensors().items():
            if values.dtype.is_float:
                assert after.tensors()[path].tolist() == values.tolist()


@pytest.mark.parametrize(
    "build",
    [
        lambda nn: nn.Linear(400, 900),
        lambda nn: nn.Conv1d(100, 900, 3, groups=2),
        lambda nn: nn.ConvTranspose2d(20, 900, (3, 2), groups=2),
        lambda nn: nn.Embedding(90, 70, padding_idx=0),
        lambda nn: nn.PReLU(3),
        lambda nn: nn.InstanceNorm1d(3, affine=True, track_running_stats=True),
        lambda nn: nn.LayerNorm(3),
        lambda nn: nn.GroupNorm(1, 3),
        lambda nn: nn.RMSNorm(3),
    ],
)
def test_default_values_are_distributed_as_the_twins(build):
    torch.manual_seed(0)
    ours, theirs = build(nn).tensors(), build(torch.nn).state_dict()
    assert list(ours) == list(theirs)
    for path, values in theirs.items():
        found, expected = (np.quantile(x.numpy(), [0.05, 0.95]) for x in (ours[path], values))
        np.testing.assert_allclose(found, expected, rtol=0.1)


def test_module_list_and_dict_have_their_twins_paths():
    def build(nn):
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.blocks = nn.ModuleList(nn.Linear(3, 3) for _ in range(2))
                self.blocks.append(nn.Linear(3, 5))
                self.heads = nn.ModuleDict({"a": nn.Linear(5, 2)})

            def forward(self, x):
                for block in self.blocks:
                    x = block(x)
                return self.heads["a"](x)

        return Net()

    twin = build(torch.nn)
    net = loaded(build(nn), twin)
    assert_close(copy.deepcopy(net)(singe.ones(3)), twin(torch.ones(3)))
    with pytest.raises(singe.SingeError, match="cannot be changed"):
        net.blocks.append(nn.ReLU())


@pytest.mark.parametrize(
    "layer",
    [nn.Identity(), nn.Sequential(), nn.Dropout(0), nn.Upsample(scale_factor=1, mode="linear")],
    ids=lambda layer: type(layer).__name__,
)
def test_an_unchanged_result_outlives_the_donation_of_its_input(layer):
    x = singe.ones((1, 1, 2))
    y = layer(x)
    singe.jit(lambda x: x + 1, donate="x")(x)
    assert y.tolist() == [[[1, 1]]]
