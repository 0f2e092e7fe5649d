"""`pretrained`: a published model, with its weights."""

import json
from pathlib import Path
from typing import Any

from singe import nn, record
from singe.backends import devices
from singe.config import formats
from singe.core.errors import ArgumentError, FormatError, SingeError
from singe.core.files import PathLike, naming
from singe.graph import tracing
from singe.models import advice, families, fitting, sources
from singe.models import labels as label_names
from singe.models.base import Task
from singe.models.weights import FileWeights
from singe.record import restore
from singe.record.base import Contents
from singe.record.renaming import Renaming
from singe.tensor.ops import creation

_NEW_HEAD_STD = 0.02


def pretrained(
    name_or_folder: PathLike,
    *,
    revision: str | None = None,
    device: str | None = None,
    task: Task | None = None,
    labels: label_names.Labels | None = None,
) -> Any:
    """Load a published model, as `valid()` and in the default float type.

    Give the name of a model on the Hugging Face Hub, which needs the `hub` extra, or a folder with
    its `config.json` and weights. `revision` is a branch, tag or commit on the Hub.

    With `task`, the model gives logits for each text or image ("classify") or each token ("tag"),
    and `model.labels` names them. The file's head is kept unless `labels`, a count or a list of
    names, differs from the file's. Without `task`, a text model's head is left out, with a warning.
    """
    if task not in (None, "classify", "tag"):
        raise ArgumentError(f"pretrained: task must be 'classify' or 'tag', got {task!r}.")
    if task is None and labels is not None:
        raise ArgumentError("pretrained: labels need a task, 'classify' or 'tag'.")
    wanted = None if labels is None else label_names.checked(labels)
    backend = devices.backend_of(device)
    folder = sources.locate(name_or_folder, revision)
    settings = formats.read(folder.config_file)
    # Build the model in a trace, which allocates no weights and uses no random numbers.
    trace = tracing.Trace(backend)
    try:
        with trace.recording():
            family = families.family_of(settings)
            outline = family.build(settings)
    except SingeError as error:
        way_out = advice.from_torch_line(folder, revision, settings, task)
        raise FormatError(f"{folder.name}: config.json: {error}{way_out}") from error
    if task is not None and task not in family.heads:
        raise ArgumentError(f"pretrained: {folder.name} takes images, so it has no task={task!r}.")
    weights = _read(folder.weight_files())
    with trace.recording():
        outline, untrained = fitting.fit(family, outline, settings, weights, task, wanted)
    for path in untrained:
        values = creation.zeros(outline.tensors()[path].shape, device=device)
        if path.endswith(".weight"):
            values = nn.init.normal(values, std=settings.get("initializer_range", _NEW_HEAD_STD))
        weights[path] = values.numpy()
    contents = Contents(weights, foreign=True)
    model = restore.restore(contents, folder.name, outline, True, Renaming(None))
    provenance = sources.Provenance(folder, json.dumps(settings))
    return model._with_attributes({"_provenance": provenance}).valid()


def _read(files: list[Path]) -> FileWeights:
    """The arrays of all files. Nothing else holds them, so each is freed once it is converted."""
    weights = FileWeights(str(files[0].parent if files[1:] else files[0]))
    for path in files:
        with naming(path, "read"), path.open("rb") as file:
            if file.peek(16).startswith(b"version https://"):
                raise FormatError(f"{path} is a Git LFS pointer, not weights. Run `git lfs pull`.")
        arrays = record.load(path)._contents.arrays
        if twice := weights.keys() & arrays.keys():
            raise FormatError(f"{path} holds {min(twice)!r}, and so does another shard.")
        weights.update(arrays)
    return weights
