"""Exported models, called from a C program and from Node as a user would call them.

For a long search with random programs: python tests/support/standalone.py FIRST_SEED LAST_SEED
"""

import functools
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import singe
from singe import export
from singe.compiler.cpu import target as cpu
from singe.core import tree
from singe.graph import tracing

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import loops, random_graphs, random_loops, random_products
from support.programs import require

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
VALGRIND = ["--quiet", "--error-exitcode=99"]
# Each array has a block of its own, so that valgrind sees a stray access. A block starts at a
# multiple of 16, and so an array that starts one element later is as badly aligned as is allowed.
_CALLER = """
#include <stdio.h>
#include <stdlib.h>
#include "model.h"
#define ARRAY(type, name, size) type *name = (type *)malloc((size + 1) * sizeof(type)) + 1
#define MOVE(how, name, size, file) if (how(name, sizeof *name, size, file) != size) return 2
int main(void) {
    ARRAY(char, workspace, MODEL_WORKSPACE_BYTES);
    %(arrays)s
    %(reads)s
    int code = model_run(%(names)s, workspace);
    if (code) return fprintf(stderr, "%%d %%s", code, model_error_text(code)), 1;
    %(writes)s
    return 0;
}
"""
_SCRIPT = """
import { readFileSync } from "node:fs";
import { load } from "./model.mjs";
const model = await load();
const names = { bool: "Uint8", int64: "BigInt64" };
let bytes = new Uint8Array(readFileSync(0)).buffer;
const inputs = model.inputs.map(({ dtype, shape }) => {
  const Type = globalThis[`${names[dtype] ?? dtype[0].toUpperCase() + dtype.slice(1)}Array`];
  const end = shape.reduce((a, b) => a * b, Type.BYTES_PER_ELEMENT);
  const array = new Type(bytes.slice(0, end));
  bytes = bytes.slice(end);
  return array;
});
try {
  model.run(...inputs);  // so that the second call finds a used workspace
  for (const y of [model.run(...inputs)].flat()) process.stdout.write(new Uint8Array(y.buffer));
} catch (error) {
  process.stderr.write(`${error.code} ${error.message}`);
  process.exitCode = 1;
}
"""


class Failed(Exception):
    """The exported model gave an error code. The text starts with it."""


def run(*command, cwd, input=b""):
    done = subprocess.run(command, cwd=cwd, input=input, capture_output=True, timeout=120)
    if done.returncode == 1 and re.match(rb"-?\d+ ", done.stderr):
        raise Failed(done.stderr.decode())
    assert not done.returncode, done.stderr.decode(errors="replace")
    return done.stdout


def run_in_node(folder, script, input=b""):
    Path(folder, "main.mjs").write_text(script, encoding="utf-8")
    return run(require("node"), "main.mjs", cwd=folder, input=input)


@functools.cache
def _compilers_machine():
    """Under emulation this is not the machine that Python reports."""
    return run(require("cc"), "-dumpmachine", cwd=".").decode().replace("arm64", "aarch64")


def toolchain(target=None):
    """The C compiler's command for a target, and the emulator's if it takes one."""
    is_arm = "aarch64" in target if target else not cpu.host().is_x86
    machine = "aarch64" if is_arm else "x86_64"
    if _compilers_machine().startswith(machine):
        return [require("cc")], []
    programs = f"{machine}-linux-gnu-gcc", f"qemu-{machine}"
    if not all(map(shutil.which, programs)):
        pytest.skip(f"needs {' and '.join(programs)}")
    return [programs[0], "-static"], [programs[1]]


def compiled(folder, source, *libraries, target=None):
    """The command that runs a C program."""
    compiler, emulator = toolchain(target)
    Path(folder, "main.c").write_text(source, encoding="utf-8")
    libraries = libraries or ["libmodel.a"]
    run(*compiler, "-std=c99", *STRICT, "main.c", *libraries, "-lm", "-o", "main", cwd=folder)
    return [*emulator, "./main"]


def tensors_of(value):
    return [x for _, x in tree.walk(value, singe.nn.Module) if isinstance(x, singe.Tensor)]


def _outside(x):
    return x.astype(singe.float32) if x.dtype.is_half else x


class _Exported:
    def bytes_for(self, *inputs):
        return self._run(b"".join(_outside(x).numpy().tobytes() for x in tensors_of(inputs)))

    def results(self, inputs, like):
        """In the shapes and types of the tensors in `like`."""
        data, found = self.bytes_for(*inputs), []
        for y in tensors_of(like):
            values = np.frombuffer(data, _outside(y).dtype.numpy, y.size).reshape(y.shape)
            found.append(singe.tensor(values, y.dtype, "numpy"))
            data = data[values.nbytes :]
        assert not data
        return found

    def assert_matches(self, model, *inputs, rtol=1e-4, atol=1e-5):
        expected = tensors_of(model(*inputs))
        for found, wanted in zip(self.results(inputs, expected), expected, strict=True):
            pair = (x.numpy().astype(np.float64) for x in (found, wanted))
            np.testing.assert_allclose(*pair, rtol, atol)

    def size(self):
        return sum(path.stat().st_size for path in self.folder.glob("*model.*"))


class InC(_Exported):
    def __init__(self, model, folder, *examples, target=None, valgrind=False):
        """With no model, the folder has the export already."""
        self.folder, (_, emulator) = Path(folder), toolchain(target)
        self._checker = [require("valgrind"), *VALGRIND] if valgrind and not emulator else []
        if model is not None:
            export.c(model, folder, *examples, target=target)
        header = (self.folder / "model.h").read_text()
        parameters = re.search(r"int model_run\((.*), void \*workspace\);", header)[1]
        ports = re.findall(r"(const )?(\w+) \*(\w+)", parameters)
        sized = [(const, kind, name, f"MODEL_{name.upper()}_SIZE") for const, kind, name in ports]
        parts = {
            "arrays": "".join(f"ARRAY({kind}, {x}, {n});" for _, kind, x, n in sized),
            "reads": "\n    ".join(f"MOVE(fread, {x}, {n}, stdin);" for c, _, x, n in sized if c),
            "writes": "\n    ".join(
                f"MOVE(fwrite, {x}, {n}, stdout);" for c, _, x, n in sized if not c
            ),
            "names": ", ".join(name for _, _, name in ports),
        }
        self._command = compiled(folder, _CALLER % parts, target=target)

    def _run(self, data):
        if self._checker:  # not for its results: in 3.19 an ordered != is true of a NaN
            run(*self._checker, *self._command, cwd=self.folder, input=data)
        return run(*self._command, cwd=self.folder, input=data)


class InNode(_Exported):
    def __init__(self, model, folder, *examples):
        self.folder = Path(folder)
        require("node")
        if model is not None:
            export.wasm(model, folder, *examples)

    def _run(self, data):
        return run_in_node(self.folder, _SCRIPT, data)


def targets_that_run_here():
    if not _compilers_machine().startswith("x86_64") or platform.machine() == "aarch64":
        return ["aarch64"]
    return ["avx2", "x86-64", *["avx512"] * (cpu.host().lanes == 16)]


def _graph(seed):
    steps = [step for step in random_graphs.STEPS if step is not random_graphs.random]
    program = random_graphs.Program(seed, finite=seed % 5 < 3, steps=steps)
    return lambda *inputs: program(list(inputs)), program, program.inputs("numpy")


def _loops(seed):
    program = random_loops.Program(seed, draws=False)
    inputs = program.inputs(program.shapes[0], "numpy")
    return functools.partial(program, singe), lambda inputs: program(loops, *inputs), inputs


def _product(seed):
    """With all operands but the first as weights, which the export packs."""
    rng = np.random.default_rng(seed)
    kind = random_products.KINDS[seed % len(random_products.KINDS)]
    function, shapes = kind(lambda low, high: int(rng.integers(low, high + 1)))
    dtype = random_products.DTYPES[seed % len(random_products.DTYPES)]
    x, *weights = (singe.tensor(rng.integers(-2, 3, shape), dtype) for shape in shapes)
    return lambda x: function(x, *weights), lambda inputs: function(*inputs, *weights), [x]


def check(seed, language, **options):
    """Run a random program in one language. The seeds take turns at three kinds of program."""
    singe.set_default_device("numpy")
    function, reference, inputs = (_graph, _loops, _product)[seed % 3](seed // 3)
    expected = reference(inputs)

    def model(*inputs):  # following its bytecode would double the time
        return tracing.unwatched(functools.partial(function, *inputs), ())

    with tempfile.TemporaryDirectory() as folder:
        exported = language(model, folder, *inputs, **options)
        random_graphs.assert_same(exported.results(inputs, expected), expected)


def check_both(seed):
    targets = targets_that_run_here()
    target = targets[seed // 3 % len(targets)]
    check(seed, InC, target=target, valgrind=target != "avx512")  # which valgrind can't run
    check(seed, InNode)


if __name__ == "__main__":
    sys.exit(random_graphs.search(*map(int, sys.argv[1:]), check_both) > 0)
