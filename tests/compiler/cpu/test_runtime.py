"""Threads, the disk cache and the pool of results."""

import gc
import os
import threading
import tracemalloc

import numpy as np
import pytest
from support.processes import python

import singe
from singe.compiler.cpu.runtime import cache, cores, linking

TRAINING = """
import hashlib, singe
from singe import nn, optim
from singe.models.digits import convnet

@singe.jit
def step(model, optimizer, x, y):
    return optimizer.step(model, nn.cross_entropy(model(x), y).backward())

def train():
    singe.seed(0)
    model = nn.Sequential(convnet(16), nn.Linear(10, 700), nn.Linear(700, 500), nn.Linear(500, 10))
    optimizer = optim.Adam().init(model)
    for _ in range(3):
        batch = singe.random.normal((40, 1, 16, 16)), singe.arange(40) % 10
        model, optimizer = step(model, optimizer, *batch)
    weights = b"".join(x.numpy().tobytes() for x in model.tensors().values())
    return hashlib.sha256(weights).hexdigest()
"""
SMALL = """
import sys, singe
y = singe.jit(lambda x: x * 3)(singe.tensor([2.0]))
print(y.item(), "singe.compiler.cpu.codegen.loops" in sys.modules)
"""


def test_results_are_the_same_bits_at_any_thread_count():
    assert len({python(f"{TRAINING}print(train())", SINGE_THREADS=n) for n in ("1", "2", "7")}) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_computes_with_workers_of_its_own():
    fork = """
import os, threading
expected = train()
if os.fork() == 0:
    os._exit(0 if train() == expected and threading.active_count() == 3 else 1)
print(os.wait()[1], train() == expected)
"""
    assert python(TRAINING + fork, SINGE_THREADS="3") == "0 True"


def test_callers_on_several_threads_get_their_own_results():
    function = singe.jit(lambda x: (x @ x).sum(0) - x[0])
    results = {}

    def work(number):
        x = singe.full((200, 200), float(number))
        results[number] = [function(x) for _ in range(50)]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for number in range(4):
        np.testing.assert_array_equal(
            [x.numpy() for x in results[number]], 40_000 * number**2 - number
        )


def test_a_bad_thread_count_is_named(monkeypatch):
    monkeypatch.setenv("SINGE_THREADS", "many")
    with pytest.raises(singe.SingeError, match=r"SINGE_THREADS.*'many'"):
        cores.thread_count()


def test_quotas_of_both_kinds_of_control_group(tmp_path):
    files = {
        "proc/self/cgroup": "0::/jobs/mine\n3:cpu,cpuacct:/old\n2:memory:/other\n",
        "sys/fs/cgroup/jobs/mine/cpu.max": "max 100000\n",
        "sys/fs/cgroup/jobs/cpu.max": "150000 100000\n",
        "sys/fs/cgroup/cpu,cpuacct/old/cpu.cfs_quota_us": "300000\n",
        "sys/fs/cgroup/cpu,cpuacct/old/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cores.quotas(tmp_path)) == [1.5, 3]


def test_a_second_process_generates_no_code_unless_the_cache_is_damaged(tmp_path):
    assert python(SMALL, SINGE_CACHE=str(tmp_path)) == "6.0 True"
    assert python(SMALL, SINGE_CACHE=str(tmp_path)) == "6.0 False"
    assert os.name != "posix" or (tmp_path / "kernels").stat().st_mode & 0o777 == 0o700
    for path in (tmp_path / "kernels").iterdir():
        contents = bytearray(path.read_bytes())
        contents[len(contents) // 2] ^= 1
        path.write_bytes(contents)
    assert python(SMALL, SINGE_CACHE=str(tmp_path)) == "6.0 True"


def test_a_second_process_makes_no_plan_unless_a_kernel_has_left_the_cache(tmp_path):
    source = SMALL.replace("cpu.codegen.loops", "pipeline")
    assert [python(source, SINGE_CACHE=str(tmp_path)) for _ in "ab"] == ["6.0 True", "6.0 False"]
    for path in (tmp_path / "kernels").iterdir():
        if b'[["' not in path.read_bytes():  # all but the blueprint
            path.unlink()
    assert python(source, SINGE_CACHE=str(tmp_path)) == "6.0 True"


def test_graphs_that_differ_a_little_share_no_blueprint():
    a, b = singe.tensor([1.0, 2]), singe.tensor([4.0, 8])
    functions = [
        lambda a, b: (a - b, 1 / (a * 0.0)),
        lambda a, b: (a - b, 1 / (a * -0.0)),
        lambda a, b: (b - a, 1 / (a * 0.0)),
        lambda a, b: (a - b, 1 / (a * 0.0))[::-1],
    ]
    for function in functions:
        assert repr(singe.jit(function)(a, b)) == repr(function(a, b))


def test_an_unusable_cache_means_compiling_in_memory(tmp_path):
    (tmp_path / "file").touch()
    assert python(SMALL, SINGE_CACHE=str(tmp_path / "file")) == "6.0 True"


@pytest.mark.skipif(os.name != "posix", reason="needs modes of files")
def test_a_cache_that_others_can_write_is_not_trusted(tmp_path):
    store = cache.Cache(tmp_path / "kernels")
    store.put("key", b"code")
    assert store.get("key") == b"code"
    (tmp_path / "kernels").chmod(0o777)
    assert store.get("key") is None


def test_the_cache_drops_what_was_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    for number, key in enumerate("abc"):
        cache.Cache(tmp_path / "kernels").put(key, bytes(1000))
        os.utime(tmp_path / "kernels" / f"{key}.kernel", (number, number))
    assert sorted(path.stem for path in (tmp_path / "kernels").iterdir()) == ["b", "c"]


def test_without_llvmlite_the_cpu_device_says_so_once_and_still_works():
    source = """
import sys, warnings
sys.modules["llvmlite"] = None
import singe
with warnings.catch_warnings(record=True, action="always") as caught:
    print([singe.jit(lambda x: x + 1)(singe.tensor(n)).item() for n in (1, 2)], len(caught))
"""
    assert python(source) == "[2, 3] 1"


def test_importing_loads_no_llvm():
    source = """
import sys, singe, singe.nn, singe.optim
print({"llvmlite", "ml_dtypes", "rich", "torch"} & set(sys.modules))
"""
    assert python(source) == "set()"


def test_a_view_keeps_its_result_out_of_the_pool():
    triple = singe.jit(lambda x: x * 3)
    views = [triple(singe.full((4, 4), float(n))).T[1:] for n in range(10)]
    assert [view.numpy()[0, 0] for view in views] == [3 * n for n in range(10)]


def test_freed_results_are_used_again():
    function, x = singe.jit(lambda x: x + 1), singe.zeros(250_000)
    x = function(function(x))
    tracemalloc.start()
    for _ in range(20):
        x = function(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x.numpy()[-1] == 22
    assert peak < 100_000


def large_intermediate(x):
    table = singe.exp(x[:, None] - x)
    return (table @ table[:, :2]).sum() + (table.T @ table[:, :2]).sum()


@pytest.mark.parametrize(
    ("function", "size"),
    [(large_intermediate, 3000), (lambda x: x[:, None] * x, 3000), (singe.argsort, 2_000_000)],
    ids=["arena", "results", "scratch"],
)
def test_deleting_a_function_returns_its_memory(function, size):
    """Without the cycle collector, and while a smaller function that shared the memory lives on."""
    x, small = singe.zeros(size), singe.jit(lambda x: (x @ x) @ x)
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        large = singe.jit(function)
        large(x)
        assert small(singe.ones((2, 2))).numpy().sum() == 16
        held = tracemalloc.get_traced_memory()[0]
        del large
        left = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held - left > 30_000_000
    assert left < 8_000_000
    assert small(singe.ones((2, 2))).numpy().sum() == 16


def test_functions_share_the_largest_arena():
    functions = [singe.jit(large_intermediate) for _ in range(3)]
    tracemalloc.start()
    for function, size in zip(functions, (2990, 3000, 2980), strict=True):
        assert function(singe.zeros(size)).item() == pytest.approx(4 * size**2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 3000**2 * 4 < peak < 3000**2 * 6


def test_code_is_unloaded_with_its_last_function():
    gc.collect()
    before = set(linking._kernels)
    function = singe.jit(lambda x: x * 0.2468)
    function(singe.ones(3))
    added = set(linking._kernels) - before
    del function
    gc.collect()
    assert len(added & set(linking._kernels)) < len(added)
