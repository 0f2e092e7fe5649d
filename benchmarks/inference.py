"""A compiled forward pass against PyTorch's, and against ONNX Runtime on singe's export."""

import statistics
import tempfile
from pathlib import Path

import numpy as np
import predictors
import report
import turns
from report import Target, duration

import singe
from singe import export

PYTORCH = ("PyTorch", "PyTorch, channels last")
SPEEDUP = Target(1, at_least=True)


def write_model(name, folder):
    singe.seed(0)
    model, inputs = predictors.singe_model(name), predictors.example_inputs(name)
    singe.save(model, folder / predictors.WEIGHTS)
    export.onnx(model, folder / predictors.GRAPH, *inputs)
    reference = model.to("numpy")(*(singe.tensor(x, device="numpy") for x in inputs))
    np.save(folder / predictors.EXPECTED, reference.numpy())


def race(name, pace):
    with tempfile.TemporaryDirectory() as folder:
        write_model(name, Path(folder))
        return turns.race(tuple(predictors.ENTRANTS), name, pace, {predictors.FOLDER: folder})[0]


def row(name, times):
    columns = "singe", turns.fastest(times, PYTORCH), "ONNX Runtime"
    over_pytorch, over_runtime = (turns.ratio(times[peer], times["singe"]) for peer in columns[1:])
    medians = (duration(statistics.median(times[entrant])) for entrant in columns)
    return name, *medians, over_pytorch, SPEEDUP.judge(*over_pytorch), over_runtime


def compare(names, pace):
    report.heading(
        "Inference",
        "From NumPy inputs to a NumPy output: ResNet-18 on one 224x224 image, and MiniLM on 16 "
        "padded texts of 64 tokens. PyTorch's better layout counts, and all outputs must agree.",
    )
    races = report.each(names, lambda name: race(name, pace))
    ratios = "Against PyTorch", "Target", "Against ONNX Runtime"
    header = "Workload", "singe", "PyTorch", "ONNX Runtime", *ratios
    report.table(header, [row(name, times) for name, times in races.items()])
