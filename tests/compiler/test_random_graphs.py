import os
import subprocess
import sys

import pytest
from support import optional, random_graphs, random_loops, random_products


@pytest.mark.parametrize("seed", range(40))
def test_compiled_equals_uncompiled(seed, lanes):
    random_graphs.check(1000 * lanes + seed)


@pytest.mark.parametrize("seed", range(14))
def test_large_products_are_exact(seed, lanes):
    random_products.check(1000 * lanes + seed)


@pytest.mark.parametrize("seed", range(20))
def test_loops_branches_and_maps_equal_python_loops(seed, lanes):
    random_loops.check(1000 * lanes + seed)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.skipif(not optional.HAS_TORCH, reason="needs torch")
def test_loops_branches_and_maps_equal_python_loops_on_torch(seed):
    random_loops.check(seed, "torch")


def search(script, arguments, threads):
    done = subprocess.run(
        [sys.executable, random_graphs.__file__.replace("random_graphs.py", script), *arguments],
        env=os.environ | {"SINGE_THREADS": threads},
        capture_output=True,
        text=True,
        timeout=600,
    )
    return done.returncode, done.stdout, done.stderr


def test_run_once_parts_and_forks_change_no_result():
    assert search("split_plans.py", ["0", "12"], threads="3") == (0, "", "")


@pytest.mark.parametrize("arguments", ["0 90", "0 21 products", "0 25 loops", "6 10 attention"])
@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
def test_no_kernel_touches_memory_beyond_its_buffers(arguments):
    assert search("fenced.py", arguments.split(), threads="1") == (0, "", "")
