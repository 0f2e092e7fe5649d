"""The inference workloads, and how each entrant runs them from the files in a folder.

The architectures are the published ones. The weights are random, so nothing is downloaded.
"""

import os
from pathlib import Path

import numpy as np
import workloads

FOLDER = "BENCHMARK_MODEL"
"""The environment variable that names the folder."""
WEIGHTS, GRAPH, EXPECTED = "model.safetensors", "model.onnx", "expected.npy"
RESNET, BERT = "resnet18-224", "minilm"
WORKLOADS = (RESNET, BERT)
MINILM = {
    "hidden_size": 384,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
    "intermediate_size": 1536,
}


def file(name):
    return Path(os.environ[FOLDER], name)


def example_inputs(name):
    rng = np.random.default_rng(0)
    if name == RESNET:
        return [rng.standard_normal((1, 3, 224, 224), np.float32)]
    is_token = np.arange(64) < rng.integers(32, 65, (16, 1))
    return [rng.integers(1000, 30000, (16, 64)) * is_token, is_token.astype(np.int64)]


def singe_model(name):
    from singe import models

    return (models.resnet18() if name == RESNET else models.BertConfig(**MINILM).init()).valid()


def with_singe(name):
    import singe

    model = singe.load(file(WEIGHTS), like=singe_model(name))
    forward = singe.jit(lambda model, *inputs: model(*inputs))
    return lambda *inputs: forward(model, *inputs).numpy()


def with_pytorch(name, channels_last=False):
    import torch
    import with_pytorch

    import singe

    torch.set_flush_denormal(True)
    weights = {path: torch.tensor(x.numpy()) for path, x in singe.load(file(WEIGHTS)).items()}
    if name == RESNET:
        model = with_pytorch.resnet(workloads.ResNet(224, (64, 128, 256, 512), 2, classes=1000))
        in_order = [weights[path] for path in singe_model(name).tensors()]
        weights = dict(zip(model.state_dict(), in_order, strict=True))
    else:
        import transformers

        config = transformers.BertConfig(**MINILM)
        model = transformers.BertModel(config, add_pooling_layer=False)
        weights = {path: weights[path] for path in model.state_dict()}
    model.load_state_dict(weights)
    model = model.eval().to(memory_format=torch.channels_last) if channels_last else model.eval()

    @torch.inference_mode()
    def predict(*inputs):
        output = model(*map(torch.from_numpy, inputs))
        return (output if name == RESNET else output.last_hidden_state).numpy()

    return predict


def with_onnx_runtime(_):
    import machine
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = machine.cores()  # by itself it ignores the process's affinity
    session = onnxruntime.InferenceSession(file(GRAPH), options, ["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]


ENTRANTS = {
    "singe": with_singe,
    "PyTorch": with_pytorch,
    "PyTorch, channels last": lambda name: with_pytorch(name, channels_last=True),
    "ONNX Runtime": with_onnx_runtime,
}
