"""A graph as text, a node a line, with each sub-graph indented beneath its call."""

from __future__ import annotations

import textwrap
from typing import Any

from singe.graph.control_flow import bodies_of, has_value
from singe.graph.node import Graph, Nested


def text_of(graph: Graph) -> str:
    names = {node: f"in{index}" for index, node in enumerate(graph.inputs)}
    lines = [f"{name}: {node.dtype}{list(node.shape)}" for node, name in names.items()]
    for node in graph.nodes():
        if node in names:
            continue
        name = names[node] = f"v{len(names) - len(graph.inputs)}"
        op, words = node.op, [names[operand] for operand in node.inputs]
        body = "".join(textwrap.indent(f"\n{text_of(own)}", "    ") for own in bodies_of(node))
        if op is Nested.CALL:
            op = node.attrs.name
            words += [_spelled(setting) for setting in node.attrs.settings if setting is not ...]
        elif node.attrs is not None:
            words += filter(None, [_spelled(node.attrs)])
        kind = f": {node.dtype}{list(node.shape)}" if has_value(node) else ""
        lines.append(f"{name}{kind} = {op}({', '.join(words)}){body}")
    lines += [f"check {names[check.failed]}" for check in graph.checks]
    lines.append(f"return {', '.join(names[node] for node in graph.outputs)}")
    return "\n".join(lines)


def _spelled(attrs: Any) -> str:
    if not isinstance(attrs, tuple) or type(attrs).__str__ is not tuple.__str__:
        return str(attrs)
    if names := getattr(attrs, "_fields", None):
        defaults = getattr(attrs, "_field_defaults", {})
        pairs = (pair for pair in zip(names, attrs, strict=True) if pair not in defaults.items())
        return ", ".join(f"{name}={_spelled(value)}" for name, value in pairs)
    return f"({', '.join(map(_spelled, attrs))})"
