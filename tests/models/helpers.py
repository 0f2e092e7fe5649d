"""Tiny models, folders that hold them, and ResNet in PyTorch's functions."""

import json

import numpy as np
import safetensors.torch
import torch
from torch.nn import functional as F

import singe
from singe import models

BERT = {
    "vocab_size": 40,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "max_position_embeddings": 12,
}
GPT2 = {
    "vocab_size": 40,
    "n_embd": 16,
    "n_layer": 2,
    "n_head": 2,
    "n_positions": 150,
    "eos_token_id": None,
}
ROBERTA = BERT | {"max_position_embeddings": 14}
DISTILBERT = {
    "vocab_size": 40,
    "dim": 16,
    "n_layers": 2,
    "n_heads": 2,
    "hidden_dim": 24,
    "max_position_embeddings": 12,
}
LLAMA = BERT | {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": None}
LLAMA |= {"max_position_embeddings": 150}
VIT = {key: BERT[key] for key in BERT.keys() - {"vocab_size", "max_position_embeddings"}}
VIT |= {"image_size": (8, 12), "patch_size": 4}
RESNET = {"embedding_size": 6, "hidden_sizes": (8, 14), "depths": (2, 1)}
IMAGES = np.random.default_rng(0).standard_normal((3, 3, 8, 12), np.float32)
IDS = np.random.default_rng(0).integers(1, 40, (3, 7))
RIGHT = (np.arange(7) < np.array([[7], [4], [1]])).astype(np.int64)
LEFT = RIGHT[:, ::-1].copy()


def scrambled(model):
    """As `valid()`, with large weights, and no bias or gain that a fault could leave out unseen."""
    rng = np.random.default_rng(1)
    return model.map(lambda _, x: x.detach() + singe.tensor(rng.normal(0, 0.4, x.shape))).valid()


def bert(**changes):
    return scrambled(models.BertConfig(**BERT | changes).init())


def gpt2(**changes):
    return scrambled(models.Gpt2Config(**GPT2 | changes).init())


def llama(**changes):
    return scrambled(models.LlamaConfig(**LLAMA | changes).init())


def saved(cls, settings, folder, **options):
    """A model of this class of transformers, with large weights, which is also saved."""
    torch.manual_seed(0)
    model = cls(cls.config_class(**settings)).eval()
    with torch.no_grad():
        for name, x in [*model.named_parameters(), *model.named_buffers()]:
            if isinstance(x, torch.nn.Parameter) or "running" in name:
                x += 0.4 * (torch.rand_like(x) if "running" in name else torch.randn_like(x))
    model.save_pretrained(folder, **options)
    return model


def loaded_whole(folder):
    """The folder in transformers, as the class that its config names."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    cls = getattr(transformers, config.architectures[0])
    model, report = cls.from_pretrained(folder, output_loading_info=True)
    assert isinstance(config, cls.config_class) and not any(report.values()), report
    return model.eval()


def state_of(model):
    return {path: torch.from_numpy(x.numpy()) for path, x in model.tensors().items()}


def write(folder, settings, weights=None):
    (folder / "config.json").write_text(json.dumps(settings))
    if weights is not None:
        safetensors.torch.save_file(weights, folder / "model.safetensors")
    return folder


def assert_same_weights(model, expected):
    assert model.tensors().keys() == expected.tensors().keys()
    for path, x in expected.tensors().items():
        np.testing.assert_array_equal(model.tensors()[path].numpy(), x.numpy(), path, strict=True)


def assert_close(actual, expected, where=..., atol=1e-4):
    np.testing.assert_allclose(actual.numpy()[where], expected.numpy()[where], rtol=0, atol=atol)


def torch_resnet(weights, x):
    """The logits. The network's shape is read from the paths of its weights."""

    def convolve(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        x = F.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2)
        names = "running_mean", "running_var", "weight", "bias"
        return F.batch_norm(x, *(weights[f"{norm}.{name}"] for name in names))

    x = F.max_pool2d(convolve(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in sorted({path[:8] for path in weights if path.startswith("layer")}):
        stride = 2 if block in ("layer2.0", "layer3.0", "layer4.0") else 1
        strides = (1, stride, 1) if f"{block}.conv3.weight" in weights else (stride, 1)
        y = x
        for n, step in enumerate(strides, 1):
            y = convolve(y.relu() if n > 1 else y, f"{block}.conv{n}", f"{block}.bn{n}", step)
        if f"{block}.downsample.0.weight" in weights:
            x = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()
    return F.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])
