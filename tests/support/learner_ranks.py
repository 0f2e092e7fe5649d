"""The script that the tests of training launch: `learner_ranks.py SCENE...`.

Each rank works in a folder of its own, as if on another machine, and builds other weights. What a
scene returns or raises is written to `<scene>.<rank>.json` beside those folders.
"""

import itertools
import json
import os
import signal
import sys
import types
import warnings
from pathlib import Path
from unittest import mock

import numpy as np

from singe import data, train
from singe.train.distributed import group, stopping
from support.drawn import WEIGHTS, batches_seen, drawn_loader, predicted_indices
from support.sharing import branching, branching_loaders, several_fits, with_everything
from support.training import (
    Jittered,
    at,
    callback,
    counter,
    learner,
    loaders,
    network,
    numbers,
    times_x,
    values,
)

RANK = group.current().rank


def on(rank, *callbacks):
    return callbacks if rank == RANK else ()


def outcome(trainer, model):
    return {"model": values(model), "history": trainer.history}


def whole():
    loaded = []

    class Watched(Jittered):
        def __getitem__(self, index):
            loaded.append(index)
            return super().__getitem__(index)

    trainer = branching(RANK, directory="whole", display="plain", monitor="valid/accuracy")
    training, valid = branching_loaders(Watched)
    before = trainer.evaluate(valid)
    result = outcome(trainer, trainer.fit(training, valid))
    asked = {"before": before, "after": trainer.evaluate(valid), "best": values(trainer.best())}
    return result | asked | {"loaded": loaded}


def halted():
    """Within a window of epoch 2, by a callback that only the last rank has."""
    trainer = branching(RANK, accumulate=2, callbacks=on(group.current().size - 1, at(2, 1)))
    return outcome(trainer, trainer.fit(*branching_loaders()))


def resumed():
    trainer = branching(RANK, accumulate=2)
    return outcome(trainer, trainer.fit(*branching_loaders())) | {"best": values(trainer.best())}


def noisy():
    """With dropout and batch norm: unbroken, and then stopped within a window and continued."""
    results = []
    for directory, callbacks in (("a", []), ("b", [at(2, 1)]), ("b", [])):
        options = {"directory": directory, "callbacks": callbacks, "accumulate": 2, "epochs": 2}
        trainer = learner(network(RANK), jit=True, **options)
        results.append(outcome(trainer, trainer.fit(*loaders())))
    return results


def watched():
    """Two devices in each process, another loader, and a callback that calls the learner."""
    seen = []

    def step(model, batch):
        return train.Output(times_x(model, batch).loss, batch[0])

    def look(event):
        loss = trainer.evaluate(numbers([1]))["valid/loss"]
        seen.append([event.output.count, event.output.predictions.tolist(), loss])

    options = {"directory": None, "devices": ["cpu", "numpy"], "epochs": 9, "patience": 1}
    trainer = counter(step=step, callbacks=[callback(on_train_item=look)], **options)
    trainer.fit([(np.arange(5.0),), (np.array([3.0]),)], numbers([-1]))
    return {"seen": seen[:2], "epochs": len(trainer.history), "directory": str(trainer.directory)}


def drawn():
    """Stopped within an epoch, and continued with workers."""
    seen = batches_seen(drawn_loader(), at(1, 2), directory="drawn")
    return seen + batches_seen(drawn_loader(workers=2), directory="drawn")


def by_length():
    return predicted_indices(drawn_loader(weights=None))


def reweighted():
    batches_seen(drawn_loader(weights=WEIGHTS + RANK), directory="reweighted")


def unlike():
    counter(directory="unlike").fit(numbers([1, 2, 3, 4], 2 + RANK))


def reshuffled():
    counter(directory="reshuffled").fit([(np.arange(4.0) + RANK,)])


def resplit():
    """As a script that splits its arrays without a seed."""
    counter(directory="resplit").fit(numbers([1, 2]), numbers([3, 4 + RANK]))


def resampled():
    counter(directory="resampled").fit(data.DataLoader(data.subset([1.0, 2.0], [RANK])))


def varied():
    return several_fits(RANK, is_last=group.current().size - 1 == RANK)


def everything():
    """Unbroken, stopped in memory, and stopped in a folder while only rank 0's clock runs fast."""
    stops = [at(2, 1)]
    results = [with_everything(RANK), with_everything(RANK, stops)]
    ticks = itertools.count(step=0 if RANK else 1)
    with mock.patch.object(stopping, "time", types.SimpleNamespace(monotonic=ticks.__next__)):
        return [*results, with_everything(RANK, stops, "everything", checkpoint_seconds=4, keep=99)]


def diverging():
    counter(directory="diverging", step=times_x).fit(numbers([1, 1, 1, np.nan], 2))


def _disturbed(action):
    trainer = branching(RANK, accumulate=2, callbacks=on(1, at(2, 2, action)))
    trainer.fit(*branching_loaders())


def terminated():
    _disturbed(lambda _: signal.raise_signal(signal.SIGTERM))


def cut_off():
    """The signal that rank 1 gets ends its loader too."""

    class Fragile(data.ArrayDataset):
        def __getitem__(self, index):
            if index == 3:
                signal.raise_signal(signal.SIGINT)
                raise OSError("the worker is gone")
            return super().__getitem__(index)

    counter(directory="cut_off").fit(data.DataLoader(Fragile(np.arange(6.0)), 2))


def raising():
    _disturbed(lambda _: {}["the cause"])


def killed():
    def die(_):
        while not list(Path("../0/run/checkpoints").glob("*.safetensors")):
            os.sched_yield()
        os.kill(os.getpid(), signal.SIGKILL)

    _disturbed(die)


def main():
    warnings.simplefilter("error")
    Path(str(RANK)).mkdir(exist_ok=True)
    os.chdir(str(RANK))
    for scene in sys.argv[1:]:
        try:
            result = globals()[scene]()
        except BaseException as error:
            if scene in ("raising", "killed"):
                raise
            result = f"{type(error).__name__}: {error}"
        Path(f"../{scene}.{RANK}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
