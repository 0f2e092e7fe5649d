"""How memory is laid out between Python and native code."""

ALIGNMENT = 64

# The driver's shared state, in 64-bit words. Each contended word has its own cache line.
LINE = 16
EPOCH, ACTIVE = 0, 1
DONE = LINE
CALL, SLOTS, SCRATCH, SCRATCH_STEP, THREADS, YIELD, OUTCOME = range(2 * LINE, 2 * LINE + 7)
RANGES = 3 * LINE

ROW = 3
"""Words in a row of the table: kernel, tasks, operands. A guard has no kernel."""
