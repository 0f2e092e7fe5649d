"""How memory is laid out between Python and native code."""

import enum

ALIGNMENT = 64

# The driver's shared state, in 64-bit words. Each contended word has its own cache line.
LINE = 16
EPOCH, ACTIVE = 0, 1
DONE = LINE
CALL, SLOTS, SCRATCH, SCRATCH_STEP, THREADS, YIELD, ROW_NUMBER = range(2 * LINE, 2 * LINE + 7)
RANGES = 3 * LINE

ROW = 3
"""Words in a row of the table: a kernel's address or an `Action`, a count, and its own words."""


class Action(enum.IntEnum):
    """What the driver does itself. A place is two words: a slot, and an offset in bytes."""

    GUARD = 0
    """(flag's place, witness's place): stop if the flag is set."""
    JUMP = 1
    """(taken, otherwise, counter's slot, flag's place, work, *moves): make the moves, each
    slots[a] = slots[b] + c, and jump. The jump is taken unless the counter or the flag is zero."""
    COUNT = 2
    """(counter's slot, place, *steps): lower the counter to the int at that place, and for each
    step add the counter times b to slots[a]."""
    COPY = 3
    """(target's place, source's place, bytes)."""


TAKEN, OTHERWISE = 0, 1
NO_SLOT = -1
