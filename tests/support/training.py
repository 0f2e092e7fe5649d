"""Small models, data and learners for the tests of training."""

import json
import pathlib
import types

import numpy as np

import singe
from singe import data, nn, optim, train

POINTS = np.random.default_rng(0).standard_normal((24, 1, 2, 2)).astype(np.float32)
LABELS = (POINTS.sum((1, 2, 3)) > 0).astype(np.int64)


class Jittered(data.ArrayDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + data.rng().normal(0, 0.05, x.shape), y


def network(seed=0, dropout=0.2):
    singe.seed(seed)
    return nn.Sequential(nn.BatchNorm2d(1), nn.Flatten(), nn.Dropout(dropout), nn.Linear(4, 2))


def loaders(batch_size=8, workers=0):
    return (
        data.DataLoader(Jittered(POINTS, LABELS), batch_size, shuffle=True, workers=workers),
        data.DataLoader(data.ArrayDataset(POINTS, LABELS), 12),
    )


def learner(model=None, rule=None, **options):
    defaults = {"step": train.classify, "directory": "run", "display": "none", "jit": False}
    return train.Learner(model or network(), rule or optim.Adam(lr=0.1), **(defaults | options))


class Scalar(nn.Module):
    def __init__(self):
        self.w = nn.Param(singe.zeros(()))


def count_steps(model, batch):
    return train.Output(-model.w)


def times_x(model, batch):
    return train.Output((model.w * batch[0]).mean())


def counter(rule=None, **options):
    """Unless told otherwise, its w is the number of updates so far."""
    return learner(Scalar(), rule or optim.SGD(lr=1), **({"step": count_steps} | options))


def numbers(items, batch_size=1):
    return data.DataLoader(data.ArrayDataset(np.array(items, np.float32)), batch_size)


def callback(**hooks):
    return types.SimpleNamespace(**hooks)


def at(epoch, iteration, action=lambda event: event.stop(), hook="on_train_item"):
    """A callback that acts once."""

    def act(event):
        if (event.epoch, event.iteration) == (epoch, iteration):
            action(event)

    return callback(**{hook: act})


class Diary:
    """A callback with state, which notes every hook that it is given."""

    def __init__(self):
        self.notes = []

    def _note(self, event):
        self.notes.append((event.epoch, event.iteration, event.output.loss.item()))

    on_train_item = on_train_epoch_end = on_valid_item = on_valid_epoch_end = _note

    def state(self):
        return self.notes

    def load_state(self, state):
        self.notes = state


def values(model):
    return {path: x.tolist() for path, x in model.tensors().items()}


def checkpoints(folder="run"):
    return sorted(pathlib.Path(folder, "checkpoints").glob("*.safetensors"))


def checkpoint_epochs(folder="run"):
    return [int(path.name.split("-")[1]) for path in checkpoints(folder)]


def rows(folder="run"):
    """Those of `metrics.jsonl`, without what depends on the machine."""
    lines = pathlib.Path(folder, "metrics.jsonl").read_text().splitlines()
    varying = ("items_per_second", "cpu_percent", "memory_bytes")
    return [{k: x for k, x in json.loads(line).items() if k not in varying} for line in lines]


def contents(folder="run"):
    """All that a run must arrive at, however often it was broken off."""
    path = pathlib.Path(folder)
    models = [*sorted(path.glob("*.safetensors")), *checkpoints(folder)]
    return {
        "files": sorted(str(p.relative_to(path)) for p in path.rglob("*") if p.name != ".lock"),
        "tensors": [{k: x.numpy().tobytes() for k, x in singe.load(p).items()} for p in models],
        "history": json.loads((path / "history.json").read_text()),
        "rows": rows(folder),
    }
