"""Images with a free height and width."""

import pytest
from export.onnx.exported import normal

import singe
from singe import export, models, nn

AXES = ("batch", None, "height", "width")
SIZES = [(1, 1), (1, 4), (2, 3), (3, 3), (4, 5), (7, 6), (8, 8), (13, 22), (90, 35)]


def halved(x):
    return nn.conv2d(x, normal(2, 2, 3, 3), stride=2, padding=1)


def doubled(x):
    return nn.conv_transpose2d(x, normal(2, 2, 2, 2), stride=2)


def gradient(x):
    return singe.grad((nn.avg_pool2d(halved(y := x.require_grad()), 2) ** 2).sum(), y)


# Each with the least height and width that it takes.
MODELS = {
    "strides": (1, halved),
    "no-padding": (3, lambda x: nn.conv2d(x, normal(3, 2, 3, 3), stride=(2, 3))),
    "transposed": (1, doubled),
    "reflected": (2, lambda x: halved(nn.pad(x, (1, 1, 1, 1), "reflect"))),
    "max-pool": (2, lambda x: nn.max_pool2d(x, 2)),
    "max-pool-ceil": (1, lambda x: nn.max_pool2d(x, 2, ceil_mode=True)),
    "average-ceil": (1, lambda x: nn.avg_pool2d(x, 3, 2, 1, ceil_mode=True)),
    "average-inside": (1, lambda x: nn.avg_pool2d(x, 3, 2, 1, count_include_pad=False)),
    "adaptive-average": (1, lambda x: nn.adaptive_avg_pool2d(x, (3, 2))),
    "adaptive-max": (1, lambda x: nn.adaptive_max_pool2d(x, 3)),
    "nearest": (1, lambda x: nn.interpolate(x, scale_factor=(2, 1.5))),
    "decimal-factors": (2, lambda x: nn.interpolate(x, scale_factor=(1.3, 0.6))),
    "bilinear": (2, lambda x: nn.interpolate(x, scale_factor=(2, 0.5), mode="bilinear")),
    "to-a-size": (1, lambda x: nn.interpolate(x, (5, 6), mode="bilinear", align_corners=True)),
    "resized-back": (1, lambda x: x + nn.interpolate(halved(x), x.shape[2:], mode="bilinear")),
    "cropped-back": (1, lambda x: x + doubled(halved(x))[..., : x.shape[2], : x.shape[3]]),
    "strided-slice": (1, lambda x: x[..., ::2, 1::3]),
    "tokens": (1, lambda x: halved(x).reshape(len(x), 2, -1).mT),
    "gradient": (3, gradient),
}


@pytest.mark.parametrize("name", MODELS)
def test_right_at_every_size(exported, name):
    least, model = MODELS[name]
    graph = exported(model, normal(2, 2, 8, 12), free_axes={"x": AXES})
    for n, sizes in enumerate(SIZES):
        if min(sizes) >= least:
            graph.assert_matches(normal(1 + n % 2, 2, *sizes))


def test_resnet_has_the_same_ops_as_for_one_size(exported):
    model, x = models.resnet18(3), normal(1, 3, 64, 64)
    fixed, graph = exported(model, x), exported(model, x, free_axes={"images": AXES})
    assert graph.ops == fixed.ops
    for shape in ((1, 3, 1, 1), (2, 3, 37, 50)):
        graph.assert_matches(normal(*shape))


EVEN_ONLY = {
    "concatenated": lambda x: singe.concat([x, doubled(nn.max_pool2d(x, 2))], axis=1),
    "added": lambda x: x + doubled(halved(x)),
    "patches": lambda x: x.reshape(len(x), 2, x.shape[2] // 2, 2, x.shape[3] // 2, 2).sum((3, 5)),
}


@pytest.mark.parametrize("name", EVEN_ONLY)
def test_sizes_that_must_be_even(exported, name):
    graph = exported(EVEN_ONLY[name], normal(2, 2, 8, 12), free_axes={"x": AXES})
    for shape in ((1, 2, 2, 2), (3, 2, 10, 4)):
        graph.assert_matches(normal(*shape))
    for shape in ((1, 2, 5, 4), (1, 2, 4, 1)):
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            graph(normal(*shape))


def test_a_head_that_fits_one_size_is_refused(exported):
    model = nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(48, 2))
    with pytest.raises(export.ExportError, match=r"height=10.*raises ShapeError: linear"):
        exported(model, normal(2, 2, 8, 12), free_axes={"input": AXES})
