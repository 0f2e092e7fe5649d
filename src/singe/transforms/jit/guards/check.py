"""Compiles the log of a trace's reads into one Python function that runs before each call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from singe.tensor import shims
from singe.transforms.jit.guards.kinds import Kind, kind_of
from singe.transforms.jit.guards.operands import MISSING, Read
from singe.transforms.jit.guards.reads import ReadLog
from singe.transforms.jit.static import Static

_FIRST_LINE = 3
_SHORT_TUPLE = 8


class Guards:
    """The compiled guards. They keep no input tensor alive, so a replaced model can be freed."""

    def __init__(self, reads: ReadLog, arguments: Read) -> None:
        """`arguments` is the root read whose value is passed to `check`."""
        variables = {arguments: "arguments"}
        constants: dict[str, Any] = {"same": _same}
        lines: list[str] = []
        self._names: list[str] = []

        def constant(value: Any) -> str:
            """Name a constant, so that the user's keys and values never appear in the source."""
            name = f"c{len(constants)}"
            constants[name] = value
            return name

        for read in reads.guarded:
            if read.owner is None:
                variables.setdefault(read, "" if read is arguments else constant(read.value))
                continue
            name = variables[read] = f"v{len(variables)}"
            operands = ", ".join([variables[read.owner], *map(constant, read.args)])
            first, kind = reads.sources.get(id(read.value), read), kind_of(read.value)
            if read.value is MISSING or read.is_pinned or kind in (Kind.VALUE, Kind.CONSTANT):
                expected = constant(read.value)
                quick = f"{name} is not {expected}"
                if type(read.value) is tuple and len(read.value) <= _SHORT_TUPLE:
                    # A snapshot of a container is a new tuple each time, of the same items.
                    items = (f"{name}[{n}] is not {constant(x)}" for n, x in enumerate(read.value))
                    form = f"type({name}) is not tuple or len({name}) != {len(read.value)}"
                    quick += f" and ({' or '.join([form, *items])})"
                differs = f"{quick} and not same({name}, {expected})"
            elif first is not read and kind is not Kind.INPUT:
                differs = f"{name} is not {variables[first]}"
            elif first.is_pinned:
                differs = f"{name} is not {constant(read.value)}"
            else:
                differs = f"type({name}) is not {constant(type(read.value))}"
            lines.append(f"{name} = {constant(read.fetch)}({operands})")
            lines.append(f"if {differs}: return {len(self._names)}")
            self._names.append(read.name)
        lines.append(f"return [{', '.join(variables[read] for read in reads.inputs)}]")
        body = "".join(f"        {line}\n" for line in lines)
        source = (
            f"def check(arguments):\n    try:\n{body}    except Exception as error:\n"
            f"        return (error.__traceback__.tb_lineno - {_FIRST_LINE}) // 2\n"
        )
        exec(compile(source, "<guards of singe.jit>", "exec"), constants)
        self.check: Callable[[Sequence[Any]], list[Any] | int] = constants.pop("check")
        """Returns the current inputs if all guards hold, or else the index of the failed one."""
        self.input_names = [read.name for read in reads.inputs]

    def name(self, failed: int) -> str:
        return self._names[failed]


def _same(new: Any, old: Any) -> bool:
    if shims.original(new) is old:  # another thread is tracing free axes
        return True
    if type(new) is not type(old):
        return False
    if type(old) in (bytes, str, int):
        return bool(new == old)
    if type(old) is tuple:
        if len(new) != len(old):
            return False
        return all(map(operator.is_, new, old)) or all(map(_same, new, old))
    return Static(new) == Static(old)
