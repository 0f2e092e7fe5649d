import math

import numpy as np
import pytest
import safetensors.torch
import torch
from models.helpers import assert_close, state_of, torch_resnet, write
from support.hub import folder_or_skip

import singe
from singe import models, nn

NAME = "timm/resnet18.a1_in1k"


def images(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def outline(build):
    """A model's shapes, without the time that its random weights would take."""
    found = {}

    def trace(x):
        found.update({path: tensor.shape for path, tensor in build().parameters().items()})
        raise LookupError

    with pytest.raises(LookupError):
        singe.jit(trace)(singe.ones(1))
    return found


def test_the_published_sizes():
    small, large = outline(models.resnet18), outline(models.resnet50)
    assert sum(map(math.prod, small.values())) == 11_689_512
    assert sum(map(math.prod, large.values())) == 25_557_032
    assert large["layer1.0.downsample.0.weight"] == (256, 64, 1, 1)
    assert outline(lambda: models.resnet18(num_classes=3))["fc.weight"] == (3, 512)


def test_published_resnet18():
    folder = folder_or_skip(NAME)
    model, x = models.pretrained(folder), images(1, 3, 224, 224)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    actual = singe.jit(lambda model, x: model(x))(model, x)
    assert_close(actual, torch_resnet(weights, torch.tensor(x)), atol=1e-3)


def test_bottlenecks_match_pytorchs_functions_and_start_as_kaiming_chose():
    singe.set_default_device("torch")
    model = models.ResNet((2, 1, 1, 1), bottleneck=True, num_classes=5).valid()
    assert model.layer4[0].conv1.weight.std().item() == pytest.approx((2 / 512) ** 0.5, rel=0.01)
    x = images(2, 3, 37, 45)
    features = model.features(singe.tensor(x))
    assert features.shape == (2, 2048)
    assert_close(model.fc(features), torch_resnet(state_of(model), torch.tensor(x)))

    with pytest.raises(ValueError, match=r"\[batch, 3, height, width\], got shape \(1, 8, 8, 3\)"):
        model(singe.ones((1, 8, 8, 3)))
    with pytest.raises(TypeError, match="uint8"):
        model(singe.ones((1, 3, 8, 8), dtype=singe.uint8))


def test_a_file_without_a_head_or_counters(tmp_path):
    shapes = outline(models.resnet18)
    weights = {path: torch.ones(shape) for path, shape in shapes.items() if path[:2] != "fc"}
    for path in [path for path in weights if path.endswith(".bias")]:
        for name in ("running_mean", "running_var"):
            weights[path.replace("bias", name)] = weights[path] * 2
    model = models.pretrained(
        write(tmp_path, {"architecture": "resnet18", "num_classes": 0}, weights)
    )
    assert isinstance(model.fc, nn.Identity)
    assert (model.bn1.running_var[0].item(), model.bn1.num_batches_tracked.item()) == (2, 0)


def test_bad_sizes():
    with pytest.raises(ValueError, match="each of 4 stages"):
        models.ResNet((2, 2))
    with pytest.raises(ValueError, match="num_classes"):
        models.resnet18(0)
