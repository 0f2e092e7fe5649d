"""The ES module that loads an exported model, and its type declarations."""

from __future__ import annotations

import json
from importlib import resources

from singe._version import __version__
from singe.core import dtypes
from singe.core.dtypes import DType
from singe.export.labels import Labels, is_nested
from singe.export.standalone.interface import Interface, NamedArray


def module(name: str, digest: str, interface: Interface, labels: Labels, workspace: int) -> str:
    """Users' text reaches it only as JSON."""
    model = {
        "file": f"{name}.wasm",
        "digest": digest,
        "inputs": list(map(_described, interface.inputs)),
        "outputs": list(map(_described, interface.outputs)),
        "workspace": workspace,
        "failures": interface.failures,
        "labels": {_camel_case(key): list(texts) for key, texts in labels.items()},
    }
    # Without <, the module can stand in a page's script element.
    fields = "".join(f"  {key}: {json.dumps(x)},\n" for key, x in model.items()).replace(
        "<", "\\u003c"
    )
    loader = resources.files(__package__).joinpath("loader.mjs").read_text(encoding="utf-8")
    return f"// A model exported by singe {__version__}.\nconst MODEL = {{\n{fields}}};\n{loader}"


def declarations(interface: Interface, labels: Labels) -> str:
    inputs = zip(interface.identifiers(), interface.inputs, strict=False)
    parameters = [f"{own}: {_array_type(x.dtype)}" for own, x in inputs]
    results = [_array_type(y.dtype) for y in interface.outputs]
    shapes = "".join(f"   * - {line}\n" for line in interface.summary())
    lists = "".join(
        f"  readonly {_camel_case(key)}: string[]{'[]' * is_nested(texts)};\n"
        for key, texts in labels.items()
    )
    return f"""export interface NamedArray {{
  readonly name: string;
  readonly dtype: string;
  readonly shape: readonly number[];
}}

export interface Model {{
  readonly inputs: readonly NamedArray[];
  readonly outputs: readonly NamedArray[];
{lists}  /**
   * Arrays are row-major. A wrong type, length or value throws an error.
{shapes}   */
  run({", ".join(parameters)}): {results[0] if len(results) == 1 else f"[{', '.join(results)}]"};
}}

/** By default it reads the .wasm file beside the module. */
export function load(source?: string | URL | BufferSource | WebAssembly.Module): Promise<Model>;
"""


def _described(port: NamedArray) -> dict[str, object]:
    return {"name": port.name, "dtype": port.dtype.name, "shape": port.shape}


def _camel_case(key: str) -> str:
    first, *rest = key.split("_")
    return first + "".join(map(str.capitalize, rest))


def _array_type(dtype: DType) -> str:
    if dtype is dtypes.bool_:
        return "Uint8Array"
    return f"{'Big' * (dtype.is_int and dtype.itemsize == 8)}{dtype.name.capitalize()}Array"
