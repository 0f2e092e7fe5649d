"""Choosing the run folder for `singe train`, and checking that it holds no other run."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from singe.cli import descriptions
from singe.cli.classifier import Classifier
from singe.cli.descriptions import Description
from singe.cli.messages import shortened
from singe.cli.tables.description import TableRun
from singe.core.errors import FileError
from singe.train.errors import RunConflict
from singe.train.run import fingerprint, locks, store
from singe.train.run.checkpoints import Checkpoints

_ELSEWHERE = "Give --out another folder."
_RUNS = Path("runs")


def default_for(data: str, title: str, identity: dict[str, Any]) -> Path:
    """A name with a hash of the settings and data, so only the same command finds it again."""
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    words = ("-".join(re.findall(r"\w+", text))[:40] or "data" for text in (data, title))
    return _RUNS / "-".join([*words, digest[:8]])


def has_checkpoint(folder: Path) -> bool:
    return bool(Checkpoints(folder / store.CHECKPOINTS).paths())


def may_hold_fine_tuning(out: str | None) -> bool:
    """Whether a fine-tuning run may exist. Its exact folder depends on images not yet read."""
    folders = _RUNS.glob("*-pretrained-*") if out is None else [Path(out)]
    return any(map(has_checkpoint, folders))


def begun_in(folder: Path) -> Description | None:
    """The description of the run in a folder, if that has learned anything."""
    stored = descriptions.read(folder)
    return stored if stored and (has_checkpoint(folder) or (folder / store.LAST).exists()) else None


@contextlib.contextmanager
def claimed(folder: Path, wanted: Description) -> Iterator[None]:
    """Lock the folder, check that it holds no other run, and write its description.

    The learner takes its own lock too late for this, and it checks neither data nor class names.
    """
    with locks.take(folder, ".command.lock", "`singe train`"):
        _refuse_other_run(folder, wanted)
        descriptions.write(wanted, folder)
        try:
            yield
        except RunConflict as conflict:
            raise FileError(f"{conflict.args[0]} {_ELSEWHERE}") from conflict


def _refuse_other_run(folder: Path, wanted: Description) -> None:
    if descriptions.path_in(folder) is None:
        for name in (store.CONFIG, store.CHECKPOINTS, store.LAST):
            if (folder / name).exists():
                raise FileError(f"{folder} holds {name}, but no run of `singe train`. {_ELSEWHERE}")
    elif (stored := begun_in(folder)) and (changes := _changes(stored, wanted)):
        raise FileError(f"{folder} holds another run: {shortened(changes, 300)}. {_ELSEWHERE}")


def _changes(stored: Description, wanted: Description) -> str:
    """Describe how two runs differ, or return "". Epochs, device and data path may change."""
    if isinstance(stored, Classifier) and isinstance(wanted, Classifier):
        return _image_changes(stored, wanted)
    if isinstance(stored, TableRun) and isinstance(wanted, TableRun):
        return stored.changes_in(wanted)
    return f"it was trained on {'images' if isinstance(stored, Classifier) else 'a table'}"


def _image_changes(stored: Classifier, wanted: Classifier) -> str:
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
    return fingerprint.compare(old, new)
