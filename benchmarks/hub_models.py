"""Three of transformers' models, each trained in every way that a user of PyTorch could choose."""

import tempfile

import workloads

CONFIGS = {
    "bert": {"vocab_size": 8000, "hidden_size": 256, "intermediate_size": 1024},
    "vit": {"image_size": 64, "patch_size": 8, "hidden_size": 192, "intermediate_size": 768},
    "resnet": {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]},
}
CONFIGS["bert"] |= {"num_hidden_layers": 4, "num_attention_heads": 4}
CONFIGS["vit"] |= {"num_hidden_layers": 6, "num_attention_heads": 3}
WORKLOADS = tuple(f"hub-{kind}" for kind in CONFIGS)
PADDING = 0.1
"""The share of the ids, from 0 up, that the mask hides."""


def build(name):
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    kind, classes = name.removeprefix("hub-"), workloads.WORKLOADS[name].model.classes
    config = transformers.AutoConfig.for_model(kind, num_labels=classes, **CONFIGS[kind])
    task = "Sequence" if kind == "bert" else "Image"
    return getattr(transformers, f"AutoModelFor{task}Classification").from_config(config)


def inputs(x):
    return (x, x >= PADDING * CONFIGS["bert"]["vocab_size"]) if x.ndim == 2 else (x,)


def in_singe(name, imported):
    import with_singe

    import singe
    from singe import models, nn

    if imported:
        model = singe.from_torch(build(name))
    else:
        with tempfile.TemporaryDirectory() as folder:
            build(name).save_pretrained(folder)
            model = models.pretrained(folder, task="classify").train()
    optimizer = with_singe.rule(name).init(model)

    @singe.jit(donate=("model", "optimizer"))
    def update(model, optimizer, x, y):
        out = model(*inputs(x))
        loss = nn.cross_entropy(out.logits if imported else out, y)
        return *optimizer.step(model, loss.backward()), loss

    def step(x, y):
        nonlocal model, optimizer
        model, optimizer, loss = update(model, optimizer, x, y)
        return loss.item()

    return step, singe.tensor, model.num_params()


def in_pytorch(name, **options):
    import with_pytorch

    return with_pytorch.training(name, build, lambda model, x: model(*inputs(x)).logits, **options)


def prepare(name, imported=None, **options):
    return in_pytorch(name, **options) if imported is None else in_singe(name, imported)
