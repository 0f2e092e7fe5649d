"""The graph of a traced computation, which the compiler, the interpreter and export all read."""
