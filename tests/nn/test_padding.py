import numpy as np
import pytest
from support.twins import assert_same_function
from torch.nn import functional

import singe
from singe import nn


@pytest.mark.parametrize(
    "arguments",
    [
        ((1, 2),),
        ((1, -2, -1, 3), "constant", 0.5),
        ((2, 1, 0, 2), "reflect"),
        ((2, 1, 0, 2), "replicate"),
        ((2, 1), "circular"),
    ],
    ids=str,
)
def test_pad_is_pytorchs(arguments, mode):
    x = np.random.default_rng(0).standard_normal((2, 3, 5), np.float32)
    assert_same_function(
        lambda x: nn.pad(x, *arguments), lambda x: functional.pad(x, *arguments), [x], mode
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((1,),), "two widths an axis"),
        (((1, 1, 1, 1),), "two widths an axis"),
        (((-2, -2),), "cuts more"),
        (((1, 1), "edge"), "mode must be"),
        (((1, 1), "reflect", 2), "needs mode='constant'"),
    ],
)
def test_pad_refuses(arguments, message):
    with pytest.raises(singe.SingeError, match=message):
        nn.pad(singe.ones(3), *arguments)
