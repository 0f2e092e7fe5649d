"""The ES module, as a JavaScript program meets it."""

import json
import sys

import pytest
from support.standalone import run_in_node

import singe
from singe import export, nn


def add(pixels, count):
    return pixels + count


def printed(folder, script):
    attempt = """
        async function attempt(action) {
          try { return [...await action()]; } catch (e) { return `${e.name}: ${e.message}`; }
        }
        import { load } from "./model.mjs";
    """
    return json.loads(run_in_node(folder, attempt + script))


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "a b#é%20"
    export.wasm(add, folder, singe.zeros((2, 2)), singe.tensor(0))
    return folder


def test_a_wrong_input_throws_an_error_that_names_it(folder):
    script = """
        const model = await load(), x = Float32Array.of(1, 2, 3, 4), n = BigInt64Array.of(2n);
        const calls = [[x], [[...x], n], [x, Int32Array.of(2)], [x, 2], [x.slice(1), n], [x, n]];
        const results = calls.map((inputs) => attempt(() => model.run(...inputs)));
        console.log(JSON.stringify(await Promise.all(results)));
    """
    assert printed(folder, script) == [
        "TypeError: run takes 2 arrays (pixels, count), got 1.",
        "TypeError: The input pixels must be of type Float32Array, got Array.",
        "TypeError: The input count must be of type BigInt64Array, got Int32Array.",
        "TypeError: The input count must be of type BigInt64Array, got number.",
        "RangeError: The input pixels must have 4 elements (shape [2, 2]), got 3.",
        [3, 4, 5, 6],
    ]


def test_it_loads_from_any_source_and_results_outlive_later_calls(folder):
    script = """
        import { readFileSync } from "node:fs";
        const bytes = readFileSync("model.wasm"), url = new URL("model.wasm", import.meta.url);
        const data = `data:application/wasm;base64,${bytes.toString("base64")}`, results = [];
        const module = new WebAssembly.Module(bytes);
        for (const source of [bytes, module, url, url.href, "model.wasm", data]) {
          const { run } = await load(source), x = new Float32Array(4);
          results.push([1n, 2n].map((n) => run(x, BigInt64Array.of(n))).map((y) => y[0]));
        }
        console.log(JSON.stringify(results));
    """
    assert printed(folder, script) == [[1, 2]] * 6


def test_the_files_of_two_exports_do_not_mix(folder):
    export.wasm(add, folder, singe.zeros((3, 2)), singe.tensor(0), name="other")
    script = 'console.log(JSON.stringify(await attempt(() => load("other.wasm"))));'
    assert "from another export" in printed(folder, script)


def test_the_declarations_give_each_type(folder):
    declarations = (folder / "model.d.mts").read_text()
    assert "run(in_pixels: Float32Array, in_count: BigInt64Array): Float32Array;" in declarations


def test_without_the_linker_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(ImportError, match="wasm extra"):
        export.wasm(nn.Linear(3, 2), tmp_path, singe.zeros((1, 3)))
