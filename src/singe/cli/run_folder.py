"""Choosing the run folder for `singe train`, and checking that it holds no other run."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from singe.cli import classifier
from singe.cli.classifier import Classifier
from singe.cli.messages import shortened
from singe.core.errors import FileError
from singe.train.run import fingerprint, locks, store
from singe.train.run.checkpoints import Checkpoints

ELSEWHERE = "Give --out another folder."
_RUNS = Path("runs")


def default_for(wanted: Classifier) -> Path:
    """A name with a hash of the settings and data, so only the same command finds it again."""
    table = wanted.table()
    words = re.findall(r"\w+", Path(table["training"].pop("data")).name)
    digest = hashlib.sha256(json.dumps(table, sort_keys=True).encode()).hexdigest()
    model = wanted.title.replace(" ", "-")
    return _RUNS / "-".join(["-".join(words)[:40] or "data", model, digest[:8]])


def has_checkpoint(folder: Path) -> bool:
    return bool(Checkpoints(folder / store.CHECKPOINTS).paths())


def may_hold_fine_tuning(out: str | None) -> bool:
    """Whether a fine-tuning run may exist. Its exact folder depends on images not yet read."""
    folders = _RUNS.glob("*-pretrained-*") if out is None else [Path(out)]
    return any(map(has_checkpoint, folders))


@contextlib.contextmanager
def claimed(folder: Path, wanted: Classifier) -> Iterator[None]:
    """Lock the folder, check that it holds no other run, and write `classifier.json`.

    The learner takes its own lock too late for this, and it checks neither pixels nor class names.
    """
    with locks.take(folder, ".command.lock", "`singe train`"):
        _refuse_other_run(folder, wanted)
        classifier.write(wanted, folder)
        yield


def _refuse_other_run(folder: Path, wanted: Classifier) -> None:
    if not (folder / classifier.FILE).exists():
        for name in (store.CONFIG, store.CHECKPOINTS, store.LAST):
            if (folder / name).exists():
                raise FileError(f"{folder} holds {name}, but no run of `singe train`. {ELSEWHERE}")
        return
    stored = classifier.read(folder)
    if not (has_checkpoint(folder) or (folder / store.LAST).exists()):
        return  # nothing was learned, so nothing is lost
    if changes := _changes(stored, wanted):
        raise FileError(f"{folder} holds another run: {changes}. {ELSEWHERE}")


def _changes(stored: Classifier, wanted: Classifier) -> str:
    """Describe how two runs differ, or return "". Epochs, device and data path may change."""
    if stored.title != wanted.title:
        return f"its model was {stored.title} and is now {wanted.title}"
    if stored.training.pretrained != wanted.training.pretrained:
        return f"it started from other weights, {stored.training.pretrained}"
    if stored.images != wanted.images:
        return f"its images were {stored.images} and are now {wanted.images}"
    if stored.training.fingerprint != wanted.training.fingerprint:
        return f"its images or labels, from {stored.training.data}, were not the same"
    old, new = (
        {"classes": list(one.classes)}
        | {name: getattr(one.training, name) for name in ("batch_size", "lr", "seed")}
        for one in (stored, wanted)
    )
    return shortened(fingerprint.compare(old, new), 300)
