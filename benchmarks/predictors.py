"""The inference workloads, and how each entrant runs them from the files in a folder.

The architectures are the published ones. The weights are random, so nothing is downloaded.
"""

import itertools
import os
from pathlib import Path

import numpy as np
import workloads

FOLDER = "BENCHMARK_MODEL"
"""The environment variable that names the folder."""
WEIGHTS, GRAPH, EXPECTED = "model.safetensors", "model.onnx", "expected.npy"
RESNET18, RESNET50, BERT, POLICY, GPT2 = "resnet18-224", "resnet50-224", "minilm", "policy", "gpt2"
RESNETS = (RESNET18, RESNET50)
WORKLOADS = (*RESNETS, BERT, POLICY, GPT2)
DIGITS = "digits"
"""The convnet of `singe train`, which only the standalone exports run."""
POLICY_WIDTHS = (8, 64, 64, 4)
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
    if name != BERT:
        shape = {POLICY: POLICY_WIDTHS[:1], DIGITS: (1, 28, 28)}.get(name, (3, 224, 224))
        return [rng.standard_normal((1, *shape), np.float32)]
    is_token = np.arange(64) < rng.integers(32, 65, (16, 1))
    return [rng.integers(1000, 30000, (16, 64)) * is_token, is_token.astype(np.int64)]


def policy(nn):
    pairs = itertools.pairwise(POLICY_WIDTHS)
    layers = [layer for pair in pairs for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def digit_convnet():
    """With random vectors too: a new batch norm does nothing, and a compiler could drop it."""
    from singe import random
    from singe.models import digits

    model = digits.convnet()
    vectors = {path: x for path, x in model.tensors().items() if x.ndim == 1}
    return model.replace({path: x + random.uniform(x.shape) / 4 for path, x in vectors.items()})


def singe_model(name):
    from singe import models, nn

    builders = {
        RESNET18: models.resnet18,
        RESNET50: models.resnet50,
        BERT: models.BertConfig(**MINILM).init,
        POLICY: lambda: policy(nn),
        DIGITS: digit_convnet,
        GPT2: models.Gpt2Config().init,
    }
    return builders[name]().valid()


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
    if name != BERT:
        basic = workloads.ResNet(224, (64, 128, 256, 512), 2, classes=1000)
        builders = {
            RESNET18: lambda: with_pytorch.resnet(basic),
            RESNET50: with_pytorch.resnet50,
            POLICY: lambda: policy(torch.nn),
        }
        model = builders[name]()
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
        return (output.last_hidden_state if name == BERT else output).numpy()

    return predict


def onnx_runtime_session(threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(file(GRAPH), options, ["CPUExecutionProvider"])


def with_onnx_runtime(_):
    import machine

    session = onnx_runtime_session(machine.cores())  # by itself it ignores the process's affinity
    names = [value.name for value in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]


def with_bound_onnx_runtime(name):
    """Its fastest call from Python, on one thread: the input and the output are bound once."""
    from onnxruntime import OrtValue

    session, (x,) = onnx_runtime_session(1), example_inputs(name)
    binding, output = session.io_binding(), np.zeros_like(np.load(file(EXPECTED)))
    binding.bind_cpu_input("input", x)
    binding.bind_ortvalue_output("output", OrtValue.ortvalue_from_numpy(output))

    def predict(_):
        session.run_with_iobinding(binding)
        return output

    return predict


ENTRANTS = {
    "singe": with_singe,
    "PyTorch": with_pytorch,
    "PyTorch, channels last": lambda name: with_pytorch(name, channels_last=True),
    "ONNX Runtime": with_onnx_runtime,
    "ONNX Runtime, bound": with_bound_onnx_runtime,
}
