"""The values behind the files in `tests/release`, and the program that writes such files.

Run `python tests/support/released.py FOLDER` on a release to add its files. Never write a folder
again with later code: the point is that the files are old.
"""

import json
import pathlib
import pickle
import shutil
import sys
import types

import numpy as np

import singe
from singe import data, nn, optim, train

RECORDS = ["record.safetensors", "record.json", "record.json.gz"]
CONFIGS = ["config.json", "config.toml"]
POINTS = np.sin(np.arange(96, dtype=np.float32)).reshape(24, 4)
LABELS = (POINTS.sum(1) > 0).astype(np.int64)


class Settings(singe.Config):
    name: str = "default"
    dtype: singe.DType = singe.float32
    widths: tuple[int, ...] = ()
    rule: optim.Rule = optim.SGD()


def rule():
    schedule = optim.WarmupCosine(peak=0.05, warmup=2, total=20)
    return optim.AdamW(lr=schedule, weight_decay=0.1, groups={"*.bias": {"weight_decay": 0.0}})


def settings():
    return Settings(name="größe", dtype=singe.bfloat16, widths=(3, 5), rule=rule())


def network():
    """With a tie, a frozen layer, running state and dropout."""
    tied = nn.Linear(4, 4)
    layers = [tied, nn.BatchNorm1d(4), nn.GELU(), tied, nn.Dropout(0.2), nn.LayerNorm(4)]
    return nn.Sequential(*layers, nn.Linear(4, 2)).freeze("5.*")


def layers():
    """One of each family of layer, with the shape of an input."""
    return {
        "conv": (nn.Conv2d(2, 2, 3, padding=1), (1, 2, 3, 3)),
        "transposed": (nn.ConvTranspose1d(2, 1, 2, stride=2), (1, 2, 3)),
        "pool": (nn.MaxPool2d(2), (1, 1, 4, 4)),
        "upsample": (nn.Upsample(scale_factor=2), (1, 1, 2, 2)),
        "group norm": (nn.GroupNorm(2, 4), (2, 4, 3)),
        "lstm": (nn.LSTM(2, 2), (1, 3, 2)),
        "encoder": (nn.TransformerEncoderLayer(4, 2, 4), (1, 3, 4)),
        "lora": (nn.add_lora(nn.Sequential(nn.Linear(3, 3)), "0", rank=1), (2, 3)),
    }


def answer(layer, shape):
    x = singe.sin(singe.arange(float(np.prod(shape)))).reshape(shape)
    y = layer.valid()(x)
    return (y[0] if isinstance(y, tuple) else y).tolist()


def tensors():
    names = ["bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
    return {name: singe.tensor([[0, 1, 1], [1, 0, 1]], getattr(singe, name)) for name in names}


def stepped(model, optimizer):
    singe.seed(1)
    loss = nn.cross_entropy(model(singe.tensor(POINTS)), singe.tensor(LABELS))
    return optimizer.step(model, loss.backward())


def fit(directory, stop_at=None):
    def on_train_item(event):
        if (event.epoch, event.iteration) == stop_at:
            event.stop()

    singe.seed(0)
    learner = train.Learner(
        network(),
        rule(),
        step=train.classify,
        metrics=[train.Accuracy()],
        epochs=4,
        accumulate=2,
        directory=directory,
        display="none",
        callbacks=[types.SimpleNamespace(on_train_item=on_train_item)],
    )
    dataset = data.ArrayDataset(POINTS, LABELS)
    model = learner.fit(data.DataLoader(dataset, 6, shuffle=True), data.DataLoader(dataset, 12))
    return model, learner


def values(value):
    return {path: x.tolist() for path, x in singe.to_record(value).items()}


def write(folder):
    folder.mkdir(parents=True)
    singe.seed(0)
    model = network()
    model, optimizer = stepped(model, rule().init(model))
    state = {"model": model, "optimizer": optimizer, "tensors": tensors(), "epoch": 3}
    for name in RECORDS:
        singe.save(state | {"settings": settings()}, folder / name, metadata={"note": [1, "a"]})
    for name in CONFIGS:
        settings().save(folder / name)
    built = layers()
    pickled = {"tensor": tensors(), "model": model, "optimizer": optimizer, "layers": built}
    for name, value in pickled.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
    expected = {
        "ids": model.param_ids(),
        "state": values([model, optimizer]),
        "next state": values(stepped(model, optimizer)),
        "answers": {name: answer(*case) for name, case in built.items()},
    }
    last, unbroken = fit(folder / "unbroken")
    expected |= {"last": values(last), "best": values(unbroken.best()), "history": unbroken.history}
    shutil.rmtree(folder / "unbroken")
    fit(folder / "run", stop_at=(3, 3))  # within an epoch, and between two updates
    (folder / "run" / ".lock").unlink(missing_ok=True)
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write(pathlib.Path(sys.argv[1]))
