"""Finding what traced code reads from outside, and checking it before a program is reused.

While a function is traced, `watcher` follows the instructions that Python runs for it. `frames`
keeps a shadow of each frame's stack, so it knows which object an instruction looks into, and
`access` and `calls` work out what Python is about to read there. `reads` logs every read from an
object that existed before the trace, as a path from a global, a closure variable or an argument.
`check` turns the log into one Python function.

Whatever is not modelled is *lost*: all of a container's contents count as read, and an attribute
of an unknown value counts as read from every lost object. So a gap in the model can cost a
needless compilation, but cannot give an old answer.
"""
