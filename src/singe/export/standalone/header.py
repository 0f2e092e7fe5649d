"""The C header of an exported model. Users' text reaches it only as identifiers and literals."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from singe._version import __version__
from singe.compiler.cpu.abi import Refusal
from singe.core import dtypes
from singe.core.dtypes import DType
from singe.export.labels import Labels, is_nested
from singe.export.standalone.interface import Interface

_FLOATS_AND_BOOL = {dtypes.float32: "float", dtypes.float64: "double", dtypes.bool_: "bool"}


def header(name: str, interface: Interface, labels: Labels, workspace: int, target: str) -> str:
    macro, ports = name.upper(), list(zip(interface.identifiers(), interface.ports, strict=True))
    sizes = "\n".join(f"#define {macro}_{own.upper()}_SIZE {port.size}" for own, port in ports)
    summary = "\n".join(f" *   {line}" for line in interface.summary())
    parameters = ", ".join(
        f"{'const ' * (n < len(interface.inputs))}{_c_type(port.dtype)} *{own}"
        for n, (own, port) in enumerate(ports)
    )
    errors = {
        0: "No error.",
        Refusal.CPU: f"This CPU lacks instructions of the target {target}.",
        Refusal.POINTER: "A pointer is null, or an output or the workspace overlaps another array.",
        **dict(enumerate(interface.failures, 1)),
    }
    lists = "".join(_list(f"{name}_{key}", texts) for key, texts in labels.items())
    return f"""\
/* A model exported by singe {__version__} for {target}. Link with lib{name}.a and libm. */
#ifndef SINGE_{name}_H
#define SINGE_{name}_H

#include <stdbool.h>
#include <stdint.h>

/* The elements of each array. */
{sizes}

#define {macro}_WORKSPACE_BYTES {workspace}

#define {macro}_ERROR_CPU ({Refusal.CPU})
#define {macro}_ERROR_POINTER ({Refusal.POINTER})

#ifdef __cplusplus
extern "C" {{
#endif

/* Runs the model on the calling thread, and allocates nothing.
 *
{summary}
 *
 * Arrays are row-major, and need only the alignment of their element type.
 * The workspace is {macro}_WORKSPACE_BYTES bytes at any alignment, with any contents.
 * Threads may call this at the same time if each has its own workspace and outputs.
 * Outputs and the workspace must not overlap each other or an input.
 *
 * Returns 0 or one of the error codes below. A positive code is a failed check
 * of the inputs' values. After an error the outputs mean nothing.
 */
int {name}_run({parameters}, void *workspace);

#ifdef __cplusplus
}}
#endif

{_lookup(f"{name}_error_text", errors, _literal("Unknown error code."))}

{lists}#endif
"""


def _list(function: str, texts: Sequence[Any]) -> str:
    comment = "/* In UTF-8, or a null pointer past the end. */"
    if not is_nested(texts):
        count = f"#define {function.upper()}_COUNT {len(texts)}"
        return f"{count}\n\n{comment}\n{_lookup(function, dict(enumerate(texts)), '0')}\n\n"
    columns = [_lookup(f"{function}_{n}", dict(enumerate(x)), "0") for n, x in enumerate(texts)]
    cases = "".join(f"    case {n}: return {function}_{n}(number);\n" for n in range(len(texts)))
    choice = (
        f"{comment}\nstatic inline const char *{function}(int column, int number) {{\n"
        f"    switch (column) {{\n{cases}    default: return 0;\n    }}\n}}"
    )
    return "".join(f"{part}\n\n" for part in (*columns, choice))


def _lookup(function: str, texts: Mapping[int, str], default: str) -> str:
    """A function and not an array, since compilers warn of an array that is unused."""
    cases = "".join(f"    case {n}: return {_literal(text)};\n" for n, text in texts.items())
    return (
        f"static inline const char *{function}(int number) {{\n"
        f"    switch (number) {{\n{cases}    default: return {default};\n    }}\n}}"
    )


def _c_type(dtype: DType) -> str:
    return _FLOATS_AND_BOOL.get(dtype) or f"{dtype.name}_t"


def _literal(text: str) -> str:
    """An octal escape ends after three digits, unlike a hex one. A ? could start a trigraph."""
    encoded = text.encode(errors="backslashreplace")
    escaped = re.sub(rb'[^ -~]|["\\?]', lambda match: b"\\%03o" % match[0][0], encoded)
    return f'"{escaped.decode()}"'
