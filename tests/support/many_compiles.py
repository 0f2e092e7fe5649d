"""Start processes in a row that each hold 3 GiB and compile 400 functions, and count the failures.

The array makes the system map later code gigabytes away from earlier code. Each process has an
empty cache and each function has its own constant, so every kernel is compiled, linked and run:

    python many_compiles.py [PROCESSES]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

FUNCTIONS = 400
PROGRAM = f"""
import numpy as np, singe

x = singe.tensor([1.0, 2.0])
singe.jit(lambda x: x + x)(x)
held = np.zeros(3 << 30, np.uint8)
functions = [singe.jit(lambda x, n=n: x * (n + 0.5)) for n in range({FUNCTIONS})]
for n, function in enumerate(functions):
    assert function(x).numpy().tolist() == [n + 0.5, 2 * n + 1]
"""


def finishes():
    with tempfile.TemporaryDirectory() as cache:
        done = subprocess.run(
            [sys.executable, "-c", PROGRAM], env=os.environ | {"SINGE_CACHE": cache}
        )
        entries = len(list(Path(cache).rglob("*.kernel")))  # a kernel and a program for each
    return done.returncode == 0 and entries >= 2 * FUNCTIONS


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 100
    finished = sum(finishes() for _ in range(count))
    print(f"{finished} of {count} processes finished")
    sys.exit(finished < count)
