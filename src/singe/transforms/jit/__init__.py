"""`jit`: traces a function once per call signature, and runs the compiled program."""
