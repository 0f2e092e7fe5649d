"""Functions of `nn` that have primitives or gradient rules of their own."""

import functools

import torch
from support import cases

import singe
from singe import nn

like_torch = functools.partial(cases.like_torch, kinds="f", special=False, one_op=False)


def conv(name, *shapes, **options):
    return like_torch(
        f"conv2d-{name}",
        lambda *xs: nn.conv2d(*xs, **options),
        lambda *xs: torch.nn.functional.conv2d(*xs, **options),
        *shapes,
    )


CASES = [
    like_torch("relu", nn.relu, torch.relu, (23,)),
    like_torch("gelu", nn.gelu, torch.nn.functional.gelu, (23,)),
    like_torch("gelu-tanh", nn.GELU("tanh"), torch.nn.GELU("tanh"), (23,)),
    like_torch("softmax", lambda x: nn.softmax(x, 0), lambda x: x.softmax(0), (5, 3)),
    like_torch("log_softmax", nn.log_softmax, lambda x: x.log_softmax(-1), (3, 19)),
    like_torch("mse_loss", nn.mse_loss, torch.nn.functional.mse_loss, (3, 2), (3, 2)),
    like_torch(
        "cross_entropy",
        lambda x: nn.cross_entropy(x, singe.tensor([2, -100, 0, 4])),
        lambda x: torch.nn.functional.cross_entropy(x, torch.tensor([2, -100, 0, 4])),
        (4, 5),
    ),
    like_torch(
        "batch_norm",
        lambda x: nn.BatchNorm2d(3, affine=False, track_running_stats=False)(x),
        torch.nn.BatchNorm2d(3, affine=False, track_running_stats=False),
        (2, 3, 2, 3),
    ),
    conv("plain", (2, 2, 4, 5), (3, 2, 3, 2), (3,)),
    conv("strided", (1, 2, 7, 6), (2, 2, 3, 2), stride=(2, 3), padding=(1, 2)),
    conv("dilated", (1, 1, 8, 5), (2, 1, 2, 3), stride=(2, 1), padding=(0, 3), dilation=(2, 3)),
    conv("grouped", (2, 4, 3, 3), (6, 2, 2, 2), groups=2),
    conv("depthwise", (1, 3, 4, 4), (3, 1, 3, 3), groups=3, padding="same"),
]
