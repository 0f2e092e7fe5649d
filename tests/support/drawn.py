"""A loader with weights, lengths and augmentation, and a run that records what it is given."""

import numpy as np

from singe import data, train
from singe.data import augment
from support.training import callback, counter

IMAGES = np.random.default_rng(0).integers(0, 256, (14, 3, 8, 8), np.uint8)
WEIGHTS, LENGTHS = np.arange(14) % 4, np.arange(14) * 5 % 14
AUGMENT = augment.Compose(
    [
        augment.RandomCrop(8, 2),
        augment.RandomResizedCrop(6),
        augment.RandomHorizontalFlip(),
        augment.RandomRotation(20, "bilinear"),
        augment.ColorJitter(0.3, 0.3, 0.3, 0.1),
        augment.RandomErasing(value="random"),
    ]
)


def drawn_loader(**options):
    dataset = data.map(data.ArrayDataset(IMAGES, np.arange(14)), AUGMENT)
    return data.DataLoader(dataset, 4, **({"weights": WEIGHTS, "lengths": LENGTHS} | options))


def batches_seen(loader, *callbacks, **options):
    """The index and the sum of each item that this process trains on in two epochs, by batch."""

    def step(model, batch):
        sums = (batch[0] * 1.0).sum((1, 2, 3))
        return train.Output((model.w * sums).mean(), sums, batch[1])

    def look(event):
        rows = zip(event.output.targets.tolist(), event.output.predictions.tolist(), strict=True)
        seen.append(list(map(list, rows)))

    seen = []
    hooks = [callback(on_train_item=look), *callbacks]
    counter(step=step, epochs=2, callbacks=hooks, **options).fit(loader)
    return seen


def predicted_indices(loader):
    trainer = counter(step=lambda model, batch: train.Output(model.w, batch[1]))
    return trainer.predict(loader).tolist()
