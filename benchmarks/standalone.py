"""Standalone exports: against ONNX Runtime from C and in Node, and their sizes.

The programs that call and time them are in `callers`.
"""

import contextlib
import functools
import importlib.util
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

import agreement
import machine
import numpy as np
import platformdirs
import predictors
import report
import turns
from entrants import Child, Process
from inference import write_model
from report import Failure, Target, kilobytes, microseconds

from singe import export

WORKLOADS = (predictors.POLICY, predictors.DIGITS)
FROM_C = {predictors.POLICY: Target(5, at_least=True), predictors.DIGITS: Target(1, at_least=True)}
IN_NODE = Target(1, at_least=True)
BEYOND_WEIGHTS = Target(100, unit=" kB")
CALLERS = Path(__file__).with_name("callers")
RUNTIME, IN_PYTHON = "ONNX Runtime", "ONNX Runtime, bound"
WEB, WEB_VERSION = "onnxruntime-web", "1.31.1"
WEB_FOLDER = platformdirs.user_cache_path("singe-bench") / WEB


class Exports:
    """A workload's files in a folder: its graph, its input and output, and singe's exports."""

    def __init__(self, name, folder):
        folder.mkdir()
        self.name, self.folder, self.graph = name, folder, folder / predictors.GRAPH
        self.model, (self.input,) = write_model(name, folder), predictors.example_inputs(name)
        self.expected = np.load(folder / predictors.EXPECTED)
        self.input.tofile(folder / "input")
        self.input_arguments = folder / "input", shape_of(self.input)
        self.libraries = {}
        for target in (None, "avx512") if machine.instruction_set() == "AVX-512" else (None,):
            home = folder / (target or "default")
            export.c(self.model, home, self.input, target=target)
            self.libraries[home.name] = home / "libmodel.a"
        if has_wasm_linker():
            export.wasm(self.model, folder, self.input)


def shape_of(array):
    return ",".join(map(str, array.shape))


def has_wasm_linker():
    return importlib.util.find_spec("ziglang") is not None


def runtime_library():
    """ONNX Runtime's shared library, if its wheel has one."""
    package = Path(importlib.util.find_spec("onnxruntime").origin).parent
    return next(package.glob("capi/libonnxruntime.*"), None)


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise Failure(f"{Path(command[0]).name} failed: {done.stderr.strip()}")


def c_command(exports, program, source, *flags):
    """Build the timer around an entrant's source, and give the command that starts it."""
    sources = CALLERS / "timer.c", CALLERS / source
    run(machine.c_compiler(), "-O2", "-o", program, *sources, *flags)
    return [program, *exports.input_arguments, shape_of(exports.expected)]


def race(exports, starts, pace):
    """Each entrant's median call in every round. `starts` gives each one's process."""
    with contextlib.ExitStack() as stack:
        children = {name: stack.enter_context(start(name)) for name, start in starts.items()}
        for child in children.values():  # until the last has started and warmed up
            turns.median_step(child, 0)
        times = turns.median_steps(children, pace)
        for name, child in children.items():
            output = np.frombuffer(bytes(child.ask("output_bytes")), np.float32)
            what = f"the outputs of {name} and NumPy"
            agreement.require(what, [output], [exports.expected.ravel()], within=1e-4)
    return times


def race_from_c(exports, pace):
    commands = {}
    for target, library in exports.libraries.items():
        flags = "-I", library.parent, library, "-lm"
        commands[target] = c_command(exports, library.with_name("timer"), "with_singe.c", *flags)
    timer = c_command(exports, exports.folder / "timer", "with_onnx_runtime.c", "-ldl")
    commands[RUNTIME] = [*timer, runtime_library(), exports.graph]
    starts = {name: functools.partial(Child, command=x) for name, x in commands.items()}
    environment = {predictors.FOLDER: str(exports.folder)}
    starts[IN_PYTHON] = functools.partial(Process, workload=exports.name, environment=environment)
    return race(exports, starts, pace)


def race_in_node(exports, pace):
    timer = "node", CALLERS / "timer.mjs", *exports.input_arguments
    arguments = {"singe": [exports.folder / "model.mjs"], WEB: [WEB_FOLDER, exports.graph]}
    starts = {n: functools.partial(Child, command=[*timer, n, *x]) for n, x in arguments.items()}
    return race(exports, starts, pace)


def medians(times, *entrants):
    return [microseconds(statistics.median(times[entrant])) for entrant in entrants]


def row_from_c(name, target, times):
    over_c, over_python = (turns.ratio(times[peer], times[target]) for peer in (RUNTIME, IN_PYTHON))
    cells = medians(times, target, RUNTIME, IN_PYTHON)
    return name, target, *cells, over_c, FROM_C[name].judge(*over_c), over_python


def row_in_node(name, times):
    speedup = turns.ratio(times[WEB], times["singe"])
    return name, *medians(times, "singe", WEB), speedup, IN_NODE.judge(*speedup)


def compare_from_c(exported, pace):
    title = "Standalone, from C"
    if not machine.c_compiler():
        return report.heading(title, "Skipped: it needs a C compiler. Install one, or set CC.")
    if not runtime_library():
        return report.heading(title, "Skipped: this wheel of ONNX Runtime has no C library.")
    report.heading(
        title,
        "One call on one thread: a policy of 8-64-64-4 on one observation, and the convnet of "
        "`singe train` on one image. ONNX Runtime has its input and output bound beforehand, and "
        "uses the CPU's best instructions in every row. All outputs must agree.",
    )
    races = report.each(exported, lambda name: race_from_c(exported[name], pace))
    header = "Workload", "Built for", "singe", "ONNX Runtime from C", "From Python"
    rows = [row_from_c(n, target, races[n]) for n in races for target in exported[n].libraries]
    return report.table((*header, "Against C", "Target", "Against Python"), rows)


def install_web():
    """Raise a `Failure` that says why, unless Node can run both entrants."""
    if missing := [name for name in ("node", "npm") if not shutil.which(name)]:
        raise Failure(f"it needs {' and '.join(missing)}.")
    if not has_wasm_linker():
        raise Failure("it needs the linker of singe[wasm].")
    flags = "--save-exact", "--prefer-offline", "--ignore-scripts", "--no-audit", "--no-fund"
    run("npm", "install", "--prefix", WEB_FOLDER, *flags, f"{WEB}@{WEB_VERSION}")


def compare_in_node(exported, pace):
    title = "Standalone, in Node"
    try:
        install_web()
    except Failure as reason:
        return report.heading(title, f"Skipped: {reason}")
    version = subprocess.check_output(["node", "--version"], text=True).strip()
    report.heading(
        title,
        f"One call on one thread, from a typed array to a typed array, in Node {version}. The peer "
        f"is {WEB} {WEB_VERSION}, with WebAssembly and SIMD. All outputs must agree.",
    )
    races = report.each(exported, lambda name: race_in_node(exported[name], pace))
    rows = [row_in_node(name, times) for name, times in races.items()]
    return report.table(("Workload", "singe", WEB, "Speedup", "Target"), rows)


def size_rows(exports):
    weights = sum(x.numpy().nbytes for x in exports.model.tensors().values())
    kinds = {f"C, {target}": [library] for target, library in exports.libraries.items()}
    if has_wasm_linker():
        kinds["WebAssembly"] = [exports.folder / "model.wasm", exports.folder / "model.mjs"]
    for kind, files in kinds.items():
        size = sum(file.stat().st_size for file in files)
        cells = map(kilobytes, (size, weights, size - weights))
        yield exports.name, kind, *cells, BEYOND_WEIGHTS.judge((size - weights) / 1e3)


def compare_sizes(exported):
    report.heading("Standalone sizes", "Of the static library, or the .wasm and .mjs files.")
    rows = [row for exports in exported.values() for row in size_rows(exports)]
    report.table(("Workload", "Export", "Size", "Weights", "Beyond the weights", "Target"), rows)


def compare(names, pace):
    with tempfile.TemporaryDirectory() as folder:
        exported = report.each(names, lambda name: Exports(name, Path(folder, name)))
        compare_from_c(exported, pace)
        compare_in_node(exported, pace)
        compare_sizes(exported)
