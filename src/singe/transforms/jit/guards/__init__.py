"""Closure guards: find the external state that traced code reads, and check it before each call.

An object is *external* if it existed before the trace. While a function is traced, `watcher`
follows the bytecode that Python runs. `frames` keeps a shadow of each frame's stack, so it knows
which object an instruction acts on, and `access` and `calls` work out what the instruction will
read. `reads` logs each read from an external object as a path from a global, a closure variable or
an argument. `check` compiles the log into one Python function.

A value that reaches an operation that is not modelled *escapes*. All the contents of an escaped
container count as read, and reading an attribute of an unknown value counts as reading it from
every escaped object. So a gap in the model can cause a needless compilation, but not a stale
result.
"""
