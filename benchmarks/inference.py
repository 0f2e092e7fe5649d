"""Compiled inference: against PyTorch and ONNX Runtime, from two threads, and generating text."""

import functools
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import bandwidth
import machine
import numpy as np
import predictors
import report
import turns
from entrants import Process
from report import Target, duration

import singe
from singe import export

PYTORCH = ("PyTorch", "PyTorch, channels last")
ENTRANTS = ("singe", *PYTORCH, "ONNX Runtime")
SPEEDUP = Target(1, at_least=True)
OVER_RUNTIME = {
    predictors.RESNET18: 1.1,
    predictors.RESNET50: 1.1,
    predictors.BERT: 1.5,
    predictors.POLICY: 0.7,
}
CALLED_TWICE = (predictors.RESNET18, predictors.POLICY)
NO_CLIFF, SIDE_BY_SIDE = Target(0.9, at_least=True), Target(1.6, at_least=True)
SHARE_OF_BANDWIDTH = Target(70, at_least=True, unit="%")
PROMPT, NEW_TOKENS = 32, 64


def write_model(name, folder):
    singe.seed(0)
    model, inputs = predictors.singe_model(name), predictors.example_inputs(name)
    singe.save(model, folder / predictors.WEIGHTS)
    export.onnx(model, folder / predictors.GRAPH, *inputs)
    reference = model.to("numpy")(*(singe.tensor(x, device="numpy") for x in inputs))
    np.save(folder / predictors.EXPECTED, reference.numpy())
    return model


def race(name, pace):
    """The entrants' times, and singe's calls per second by its threads and by its callers."""
    with tempfile.TemporaryDirectory() as folder:
        write_model(name, Path(folder))
        environment = {predictors.FOLDER: folder}
        times = turns.race(ENTRANTS, name, pace, environment)[0]
        counts = dict.fromkeys([machine.cores(), 1]) if name in CALLED_TWICE else ()
        return times, {n: throughput(name, pace, n, environment) for n in counts}


def throughput(name, pace, threads, environment):
    with Process("singe", name, environment | {"SINGE_THREADS": str(threads)}) as process:
        ask = functools.partial(process.ask, "calls_per_second", seconds=2 * pace.seconds)
        measures = {callers: functools.partial(ask, callers=callers) for callers in (1, 2)}
        measures[2]()  # it compiles, and each caller's memory is faulted in
        rates = turns.alternate(measures, pace.rounds)
        process.ask("check")
    return rates


def row(name, times):
    columns = "singe", turns.fastest(times, PYTORCH), "ONNX Runtime"
    over_pytorch, over_runtime = (turns.ratio(times[peer], times["singe"]) for peer in columns[1:])
    medians = (duration(statistics.median(times[entrant])) for entrant in columns)
    verdict = Target(OVER_RUNTIME[name], at_least=True).judge(*over_runtime)
    return name, *medians, over_pytorch, SPEEDUP.judge(*over_pytorch), over_runtime, verdict


def throughput_row(name, threads, rates):
    gain = turns.ratio(rates[2], rates[1])
    target = SIDE_BY_SIDE if threads < machine.cores() else NO_CLIFF
    medians = (f"{statistics.median(rates[callers]):,.1f}" for callers in (1, 2))
    verdict = "none: mostly Python" if name == predictors.POLICY else target.judge(*gain)
    return name, threads, *medians, gain, verdict


def compare_calls(names, pace):
    report.heading(
        "Inference",
        "From NumPy inputs to a NumPy output: the ResNets on one 224x224 image, MiniLM on 16 "
        "padded texts of 64 tokens, and a policy of 8-64-64-4 on one observation. PyTorch's "
        "better layout counts, and all outputs must agree.",
    )
    races = report.each(names, lambda name: race(name, pace))
    ratios = "Against PyTorch", "Target", "Against ONNX Runtime", "Target"
    header = "Workload", "singe", "PyTorch", "ONNX Runtime", *ratios
    report.table(header, [row(name, times) for name, (times, _) in races.items()])
    header = "Workload", "SINGE_THREADS", "Calls a second", "From two threads", "Gain", "Target"
    rows = [(name, *pair) for name, (_, rates) in races.items() for pair in rates.items()]
    report.table(header, list(itertools.starmap(throughput_row, rows)))


def compare_generation(pace):
    report.heading(
        "Generation",
        f"GPT-2 (124M) adds {NEW_TOKENS} tokens to {PROMPT}, greedily. Each token must read every "
        "weight but the table of positions, so the measured read bandwidth sets a limit.",
    )
    model, reader = predictors.singe_model(predictors.GPT2), bandwidth.Reader()
    weights = 4 * (model.num_params() - model.wpe.weight.size)

    def tokens_per_second():
        tokens = model.stream(np.arange(PROMPT)[None], 1 + NEW_TOKENS, eos_token_id=None)
        next(tokens)  # reads the prompt
        start = time.perf_counter()
        return len(list(tokens)) / (time.perf_counter() - start)

    tokens_per_second()
    measures = {"rate": tokens_per_second, "limit": lambda: reader.bytes_per_second() / weights}
    rates = turns.alternate(measures, pace.rounds)
    rate, limit = (statistics.median(rates[name]) for name in measures)
    shares = [100 * a / b for a, b in zip(*rates.values(), strict=True)]
    share = 100 * rate / limit
    cells = f"{rate:.1f}", f"{limit * weights / 1e9:.1f} GB/s", f"{limit:.1f}", f"{share:.0f}%"
    header = "Workload", "Tokens a second", "Bandwidth", "Limit", "Share", "Target"
    report.table(header, [(predictors.GPT2, *cells, SHARE_OF_BANDWIDTH.judge(share, shares))])


def compare(names, pace):
    if raced := [name for name in names if name in OVER_RUNTIME]:
        compare_calls(raced, pace)
    if predictors.GPT2 in names:
        compare_generation(pace)
