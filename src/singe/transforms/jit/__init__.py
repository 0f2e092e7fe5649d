"""`jit`: tracing a function once for each kind of call, and running the compiled program."""
