import os
import subprocess
import sys

import pytest
from support import random_graphs, random_products


@pytest.mark.parametrize("seed", range(40))
def test_compiled_equals_uncompiled(seed, lanes):
    random_graphs.check(1000 * lanes + seed)


@pytest.mark.parametrize("seed", range(14))
def test_large_products_are_exact(seed, lanes):
    random_products.check(1000 * lanes + seed)


@pytest.mark.parametrize("arguments", ["0 90", "0 21 products"])
@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
def test_no_kernel_touches_memory_beyond_its_buffers(arguments):
    script = random_graphs.__file__.replace("random_graphs.py", "fenced.py")
    done = subprocess.run(
        [sys.executable, script, *arguments.split()],
        env=os.environ | {"SINGE_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
