"""A run that must not depend on how its batches are split."""

import numpy as np
import pytest

import singe
from singe import data, nn, optim, train
from support.training import LABELS, POINTS, Diary, Jittered, at, checkpoints, learner, values


class Branching(nn.Module):
    """With a tie, a frozen part, a part that is never used, and a constant that is random."""

    def __init__(self):
        self.mixer = nn.Constant(singe.random.normal((4, 4)))
        self.first, self.last, self.unused = nn.Linear(4, 4), nn.Linear(4, 2), nn.Linear(1, 1)
        self.again = self.first

    def forward(self, x):
        return self.last(self.again(self.first(x.reshape(-1, 4) @ self.mixer).tanh()))


def branching(built_with=0, **options):
    singe.seed(built_with)
    defaults = {"epochs": 3, "jit": True, "metrics": [train.Accuracy(), train.F1()]}
    rule = optim.AdamW(lr=0.05, weight_decay=0.1, clip_norm=0.5)
    return learner(Branching().freeze("first.bias"), rule, **(defaults | options))


def branching_loaders(dataset=Jittered):
    """The last batch of each has one item."""
    return (
        data.DataLoader(dataset(POINTS[:17], LABELS[:17]), 8, shuffle=True),
        data.DataLoader(data.ArrayDataset(POINTS[17:], LABELS[17:]), 6),
    )


def _weighted(model, batch):
    """The classes' weights are the count, which is 0 for some shares and batches."""
    weight, labels = singe.tensor([0.0, 3.0]), batch["label"]
    loss = nn.cross_entropy(model(batch["point"]), labels, weight=weight)
    return train.Output(loss, count=weight[labels].sum(), extras=batch["name"])


def _with_own_gradients(model, batch):
    output = _weighted(model, batch)
    return train.TrainOutput(output.loss.backward(), output)


def several_fits(built_with=0, is_last=True):
    """A run that is stopped in validation, begun again with other batches, and branched from."""
    rows = [{"point": x, "label": y, "name": str(x)} for x, y in zip(POINTS, LABELS, strict=True)]
    options = {"step": _with_own_gradients, "valid_step": _weighted, "metrics": [], "jit": False}
    stops = [at(2, 1, hook="on_valid_item")] if is_last else []
    first = branching(built_with, directory="first", accumulate=4, callbacks=stops, **options)
    second = branching(built_with, directory="second", **options)
    results = []
    for trainer, size, restart in ((first, 5, False), (first, 7, True), (second, 7, False)):
        # Only rank 0 has the folder.
        origin = None if trainer is first else [*checkpoints("first"), "elsewhere"][0]
        loader = data.DataLoader(rows, size, shuffle=True)
        model = trainer.fit(loader, loader, restart=restart, resume_from=origin)
        results += [(values(model), trainer.history), (values(trainer.best()), [])]
    return results


def with_everything(built_with=0, stops=(), directory=False, **options):
    """An average, a plateau, a callback's state and both metrics, in a run that may be stopped."""

    def named(model, batch):
        logits = model(batch[0])
        return train.Output(logits.sum(), {"logits": logits, "pair": (batch[1], batch[2])})

    diary = Diary()
    options |= {"ema": 0.7, "plateau": train.Plateau(0.5, 0, threshold=0.5), "accumulate": 2}
    options |= {"metrics": [train.AUROC(), train.ConfusionMatrix()], "directory": directory}
    trainer = branching(built_with, callbacks=[diary, *stops], jit=False, **options)
    for _ in range(1 + len(stops)):
        diary.notes = []
        model = trainer.fit(*branching_loaders())
    rows = [(x, y, f"item {n}") for n, (x, y) in enumerate(zip(POINTS[:9], LABELS, strict=False))]
    predicted = learner(trainer.ema(), valid_step=named, devices=options.get("devices")).predict(
        data.DataLoader(rows, 4)
    )
    matrices = [x for entry in trainer.history for k, x in entry.items() if "matrix" in k]
    history = [{k: x for k, x in entry.items() if "matrix" not in k} for entry in trainer.history]
    models = {"last": model, "best": trainer.best(), "ema": trainer.ema()}
    numbers = {f"{name}.{k}": x for name, one in models.items() for k, x in values(one).items()}
    numbers |= {"logits": predicted["logits"].tolist(), "diary": [list(x) for x in diary.notes]}
    return [numbers, history], [matrices, predicted["pair"][0].tolist(), predicted["pair"][1]]


def assert_same_training(found, expected):
    """Each is a model's values and a history."""
    assert found[0].keys() == expected[0].keys()
    for path, x in found[0].items():
        np.testing.assert_allclose(x, expected[0][path], rtol=0, atol=1e-4, err_msg=path)
    assert found[1] == [pytest.approx(entry, abs=1e-4, nan_ok=True) for entry in expected[1]]
