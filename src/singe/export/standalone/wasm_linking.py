"""From an object file to a WebAssembly module, through the linker that Zig bundles."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

from singe.core import extras, files
from singe.export.errors import ExportError

_STACK_BYTES = 2**20


def require_linker() -> None:
    extras.require("ziglang", package="ziglang", extra="wasm", needed_for="export.wasm")


def linked(object_code: bytes, entry: str, digest: str) -> bytes:
    """The module has `digest` in a custom section of that name."""
    with files.naming("a temporary file", "write"), tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.o").write_bytes(object_code)
        # With the stack first in memory, an overflow traps and overwrites no weight.
        flags = ["--no-entry", "--strip-all", "--stack-first", "-z", f"stack-size={_STACK_BYTES}"]
        flags += [f"--export={entry}", "--export=__heap_base", "--compress-relocations"]
        command = [
            sys.executable,
            "-m",
            "ziglang",
            "wasm-ld",
            *flags,
            "model.o",
            "-o",
            "model.wasm",
        ]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise ExportError(f"export.wasm: the linker failed: {done.stderr.strip()}")
        module = Path(folder, "model.wasm").read_bytes()
    section = b"\6digest" + digest.encode()
    return module + bytes([0, len(section)]) + section
