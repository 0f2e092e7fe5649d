"""How memory is laid out between Python and native code."""

import enum

ALIGNMENT = 64

LINE = 16
"""Words between two that threads contend for, so that each has its own cache line."""
MOST_JOBS = 16


class Board(enum.IntEnum):
    """The 64-bit words that all threads share. The jobs follow, at `FIRST_JOB`."""

    THREADS = 0
    JOBS = 1
    FIRST_JOB = 2
    JOB_WORDS = 3
    YIELD = 4
    NAP = 5
    NAP_LENGTH = 6
    CALLERS = LINE
    """How many threads are running a table that has tasks to share."""
    CROWDED = 2 * LINE
    """A word for each worker, which a caller sets when it needs that worker's core."""


class Job(enum.IntEnum):
    """The words through which one caller shares its tasks."""

    IS_TAKEN = 0
    EPOCH = 1
    DONE = LINE
    ROW = 2 * LINE
    TABLE = ROW + 1
    SLOTS = ROW + 2
    SCRATCH = ROW + 3
    SCRATCH_STEP = ROW + 4
    TALLIES = ROW + 5
    RANGES = 3 * LINE
    """A line for each thread."""


class Header(enum.IntEnum):
    """The words that describe a table to the entry. Offsets are bytes into the call's workspace."""

    TABLE = 0
    ROWS = 1
    SHARES_TASKS = 2
    KEEPS_GIL = 3
    SLOTS_OFFSET = 4
    SCRATCH_OFFSET = 5
    SCRATCH_STEP = 6
    ARRAYS = 7
    """Two words for each array: the NumPy flags that it must have, and the bytes from its slot's
    address to its first element."""


DENSE = 0x0101
"""NumPy's flags for an aligned array in row-major order."""

PYTHON_API = (
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyList_GetItem",
    "PyList_SetItem",
    "PyList_Size",
    "PyLong_AsSsize_t",
    "PyLong_FromSsize_t",
    "PyObject_CallOneArg",
    "Py_DecRef",
    "Py_IncRef",
    "board",
    "getrefcount",
    "ndarray",
)
"""The words through which the entry finds Python's functions, and three objects."""


class Claim(enum.IntFlag):
    """What the entry's `claim` leaves for Python to do."""

    MISSING = 1
    WATCHED = 2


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
    HOST = 4
    """Stop at this row, whose words are for Python: see `compiler/host_rows.py`."""
    FORK = 5
    """(*bounds): a task for each strand, which runs the kernels from one bound's row to the next
    bound's on one thread. Then go on from the last bound."""


class Refusal(enum.IntEnum):
    """Why a standalone program runs nothing. A failed check gives its number instead, from 1."""

    CPU = -1
    POINTER = -2


TAKEN, OTHERWISE = 0, 1
NO_SLOT = -1


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT
