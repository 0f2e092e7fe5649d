"""Kill a run with SIGKILL again and again, and compare its end with the unbroken run's.

PYTHONPATH=tests python -m support.killing [KILLS [SEED]]
"""

import collections
import itertools
import os
import random
import subprocess
import sys
import tempfile
import threading
import warnings
from pathlib import Path
from unittest import mock

import numpy as np

import singe
from singe import data, nn, optim, train
from singe.train.run import checkpoint
from support import training

BATCHES = 211  # so that each epoch ends with a short window, and with a short batch
_VALID_BATCHES = 25
_PER_EPOCH = BATCHES + _VALID_BATCHES
_SHORTEST_RUN = 2
_KILLS_PER_EPOCH = 4
KILL_STATUS = 9 if sys.platform == "win32" else -9
"""After `os.kill(pid, 9)`, which is SIGKILL, or on Windows TerminateProcess."""
# So that a few epochs start the log of the earlier ones, and add to it.
_with_log = mock.patch.multiple(checkpoint, _LEAST_ENTRIES=1, _MODEL_BYTES_PER_ENTRY=2**40)


class Augmented(data.ArrayDataset):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        image = image[..., ::-1] if data.rng().random() < 0.5 else image
        return image + data.rng().normal(0, 0.1, image.shape), label


@_with_log
def fit(folder, epochs, callbacks=()):
    """Large enough for its kernels to be split among threads."""
    images = np.random.default_rng(0).standard_normal((BATCHES * 8 - 3, 1, 12, 12))
    labels = images[:, 0, :4].mean(-1).argmax(-1)
    singe.seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(1600, 64),
        nn.ReLU(),
        nn.Linear(64, 4),
    )
    learner = train.Learner(
        model,
        optim.AdamW(lr=optim.WarmupCosine(peak=1e-3, warmup=20, total=2000), clip_norm=1.0),
        step=train.classify,
        metrics=[train.Accuracy(), train.AUROC(), train.ConfusionMatrix()],
        epochs=epochs,
        directory=folder,
        accumulate=3,
        checkpoint_every=5,
        ema=0.99,
        plateau=train.Plateau(0.5, 0, threshold=0.9),
        callbacks=[training.Diary(), *callbacks],
        display="none",
    )
    learner.fit(
        data.DataLoader(Augmented(images, labels), 8, shuffle=True, workers=2),
        data.DataLoader(data.ArrayDataset(images[:200], labels[:200]), 200 // _VALID_BATCHES),
    )


def die():
    os.kill(os.getpid(), 9)


def victim(folder, epochs, target, delay):
    """Dies `delay` seconds after the run's batch number `target`, and never during start-up."""
    late = itertools.count()

    def watch(split, offset):
        def hook(event):
            os.write(1, f"{split} {event.epoch}\n".encode())
            number = (event.epoch - 1) * _PER_EPOCH + offset + event.iteration
            since = next(late) if number >= target else None
            if since == 0:
                threading.Timer(delay, die).start()
            # On a busy machine, the timer must not let the run get far ahead, or finish.
            if since == 20 or number == epochs * _PER_EPOCH:
                die()

        return hook

    warnings.simplefilter("error")
    hooks = {"on_train_item": watch("training", 0), "on_valid_item": watch("validation", BATCHES)}
    fit(folder, epochs, [training.callback(**hooks)])


def start(code, threads=1):
    tests = str(Path(__file__).parents[1])
    return subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path.insert(0, {tests!r})\n{code}"],
        env=os.environ | {"SINGE_THREADS": str(threads)},
        capture_output=True,
        text=True,
        timeout=600,
    )


def compare(root, kills, seed):
    """Returns what was going on at each kill."""
    chance, moments = random.Random(seed), collections.Counter()
    epochs = max(_SHORTEST_RUN, -(-kills // _KILLS_PER_EPOCH))
    unbroken, broken = str(Path(root, "unbroken")), str(Path(root, "broken"))
    fit(unbroken, epochs)
    for target in sorted(chance.sample(range(1, epochs * _PER_EPOCH), kills)):
        call = f"killing.victim({broken!r}, {epochs}, {target}, {chance.uniform(0, 0.02)})"
        ended = start(f"from support import killing; {call}", chance.choice([1, 2, 3, 4]))
        assert ended.returncode == KILL_STATUS, ended.stderr
        split, epoch = ended.stdout.split()[-2:]
        moments.update([split, f"epoch {epoch}"])
        moments["while a file was half written"] += any(Path(broken).rglob("*.partial"))
    ended = start(f"from support import killing; killing.fit({broken!r}, {epochs})", threads=3)
    assert ended.returncode == 0, ended.stderr
    assert training.contents(broken) == training.contents(unbroken)
    return moments


@_with_log
def at_each_write():
    """Kill a small run before each sync, rename and deletion in turn. Prints how many there are."""

    def small(folder):
        rule = optim.SGD(lr=1, momentum=0.5)
        trainer = training.counter(rule, epochs=3, checkpoint_every=5, keep=1, directory=folder)
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # no checkpoint may ever be found damaged
            warnings.filterwarnings("ignore", ".* has already finished")
            trainer.fit(training.numbers([0, 0]))

    def mortal(function, calls, fatal):
        def call(*args, **kwargs):
            if next(calls) == fatal:
                die()
            return function(*args, **kwargs)

        return call

    small("unbroken")
    for fatal in itertools.count():
        if (child := os.fork()) == 0:
            calls = itertools.count()
            for name in ("fsync", "replace", "unlink"):
                setattr(os, name, mortal(getattr(os, name), calls, fatal))
            small(f"run-{fatal}")
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, KILL_STATUS)
        small(f"run-{fatal}")
        assert training.contents(f"run-{fatal}") == training.contents("unbroken"), fatal
        newest = singe.load(training.checkpoints(f"run-{fatal}")[-1])
        assert len(newest.metadata["history"]) == 3
        if status == 0:
            print(fatal)
            return


if __name__ == "__main__":
    kills, seed = [*map(int, sys.argv[1:]), *(50, 0)[len(sys.argv) - 1 :]]
    with tempfile.TemporaryDirectory() as root:
        print(f"Equal bit for bit after {kills} kills: {dict(compare(root, kills, seed))}")
