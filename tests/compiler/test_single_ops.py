"""The kernels that the `cpu` device runs for large uncompiled ops."""

import concurrent.futures
import functools
import gc
import math
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from backends.test_primitives import ALL, CALLS, Call, assert_conforms, whole
from support import single_kernels

import singe
from singe import nn
from singe.backends import cpu, devices
from singe.compiler import single_ops
from singe.compiler.cpu.runtime import block_pool, linking
from singe.core.ops import Op

DEVICES = ("cpu", "numpy")
OPS = {*cpu.LEAST_ELEMENTS, *cpu.LEAST_MULTIPLY_ADDS} - cpu.ELEMENTARY
OPS |= {Op.EXP, Op.TANH, Op.ERF, Op.SIN}  # cpu/test_maths.py runs the kernels of the others
LARGE = (3, 301, 307)
STEP = """
import hashlib, sys, singe
from singe import nn

singe.seed(0)
model = nn.Sequential(
    nn.Conv2d(3, 5, 3), nn.Conv2d(5, 11, 3, padding=2), nn.BatchNorm2d(11), nn.GELU(),
    nn.MaxPool2d(3, 2), nn.Dropout(0.2), nn.Flatten(), nn.Linear(11 * 20 * 20, 101),
)
loss = (model(singe.random.normal((37, 3, 41, 41))) ** 2).mean()
grads = loss.backward()
bits = b"".join(grads[x].numpy().tobytes() for x in model.parameters().values())
"""


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.fixture
def kernels_run(monkeypatch):
    """The ops that kernels have computed."""
    ops, run = [], single_ops.run

    def recorded(target, evaluator, op, *rest):
        result = run(target, evaluator, op, *rest)
        ops.extend([] if result is None else [op])
        return result

    monkeypatch.setattr(single_ops, "run", recorded)
    return ops


@pytest.mark.parametrize("kind", single_kernels.KINDS, ids=lambda kind: kind.__name__)
def test_any_sizes_and_strides_give_what_numpy_gives(kind, lanes):
    for seed in range(100 * lanes, 100 * lanes + 25):
        single_kernels.check(kind, seed, devices.backend_of("cpu").target)


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
def test_no_kernel_strays_from_its_buffers():
    python(single_kernels.__file__, "0", "30", SINGE_THREADS="1")  # whose scratch ends at a fence


@pytest.mark.parametrize("op", sorted(OPS))
def test_awkward_values_and_shapes_of_every_type(op, monkeypatch, kernels_run):
    for sizes in (cpu.LEAST_ELEMENTS, cpu.LEAST_MULTIPLY_ADDS):
        if op in sizes:
            monkeypatch.setitem(sizes, op, 0)
    calls = list(CALLS[op]())
    if op is Op.MATMUL:  # those are too small for a tile
        calls += [Call([whole(t, (5, 7)), whole(t, (7, 4), 1)], (5, 4), t) for t in ALL]
    for call in calls:
        call = call._replace(ulps=7) if op in (Op.ERF, Op.TANH) else call
        assert_conforms(devices.backend_of("cpu"), op, call)
    assert op in kernels_run


@pytest.mark.parametrize("dtype", [singe.float32, singe.float64], ids=str)
def test_large_elementary_functions_get_kernels(dtype, kernels_run):
    x = np.linspace(-3, 3, math.prod(LARGE))
    found, expected = (singe.sin(singe.tensor(x, dtype, device)).numpy() for device in DEVICES)
    np.testing.assert_array_max_ulp(found, expected, 3)
    assert kernels_run == [Op.SIN]


def test_denormals_are_kept(kernels_run):
    tiny = np.float32(2.0**-140)
    x = singe.tensor(np.full(LARGE, tiny))
    assert np.all((x * 0.5).numpy() == tiny / 2)
    assert np.all(x.sum(0).numpy() == 3 * tiny)
    assert np.all((x @ singe.ones((307, 64))).numpy() == 307 * tiny)
    exponents = np.linspace(-110, -86, math.prod(LARGE), dtype=np.float32)
    found, exact = singe.tensor(exponents).exp().numpy(), np.exp(exponents.astype(np.float64))
    np.testing.assert_allclose(found, exact, 5 * 2.0**-23, 2.0**-149)
    assert kernels_run == [Op.MULTIPLY, Op.SUM, Op.MATMUL, Op.EXP]


def test_long_sums_are_accurate_along_any_axis(kernels_run):
    x = singe.tensor(np.full((1_000_000, 3), 0.1, np.float32))
    exact = 1_000_000 * float(np.float32(0.1))
    assert {*x.sum(0).tolist(), *x.T.sum(1).tolist()} == {np.float32(exact)}
    assert x.sum().item() == np.float32(3 * exact)
    assert kernels_run == [Op.SUM] * 3


def test_a_long_product_is_accurate(kernels_run):
    x = singe.tensor(np.full((5, 1_000_000), 0.1, np.float32))
    np.testing.assert_allclose((x @ x.T).numpy(), 1e6 * float(np.float32(0.1)) ** 2, 1e-5)
    assert kernels_run == [Op.MATMUL]


def test_infinities_and_nan_reach_only_their_own_products(kernels_run):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(np.float32) for shape in [(211, 301), (301, 203)])
    a[-1, -1], a[5, 0], b[7, -1] = np.inf, np.nan, -np.inf
    found, expected = (singe.tensor(a, device=d) @ singe.tensor(b, device=d) for d in DEVICES)
    np.testing.assert_array_equal(found.numpy(), expected.numpy())
    assert kernels_run == [Op.MATMUL]


@pytest.mark.parametrize(
    "shapes",
    [
        [(33, 129), (129, 511)],
        [(511, 129), (129, 33)],
        [(2, 1, 90, 70), (3, 70, 91)],
        [(2, 600_000), (600_000, 1)],
    ],
    ids=str,
)
def test_a_middling_product_is_right_without_a_kernel(shapes, kernels_run):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(np.float32) for shape in shapes)
    a[..., 0, 0] = np.inf  # whose products with zero must not warn
    found, expected = (singe.tensor(a, device=d) @ singe.tensor(b, device=d) for d in DEVICES)
    np.testing.assert_array_equal(found.numpy(), expected.numpy(), strict=True)
    assert not kernels_run


@pytest.mark.parametrize("size", [5, 301])
def test_a_linear_layer_s_gradient_lies_in_memory_as_its_weight_does(size):
    layer, x = nn.Linear(size, size + 2), singe.random.randint((60, size), -3, 4) * 1.0
    grad = layer(x).sum().backward()[layer.weight]
    squares = (layer(x) ** 2).sum().backward()[layer.weight]
    np.testing.assert_array_equal(grad.numpy(), np.tile(x.numpy().sum(0), (size + 2, 1)))
    assert squares._read().flags.c_contiguous


def test_compiling_empties_the_pool():
    tracemalloc.start()
    block_pool.results.clear()
    assert (singe.ones(10_000_000) * 2).sum().item() == 2e7
    before = tracemalloc.get_traced_memory()[0]
    singe.jit(lambda x: x * 5)(singe.ones(3))
    after = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert before - after > 25_000_000


def test_a_training_step_matches_the_numpy_device(kernels_run):
    results = []
    for device in DEVICES:
        singe.set_default_device(device)
        exec(STEP, names := {})
        results.append(np.frombuffer(names["bits"], np.float32))
    np.testing.assert_allclose(*results, rtol=1e-4, atol=1e-6)
    assert {*cpu.LEAST_MULTIPLY_ADDS, Op.ERF, Op.RANDOM_BITS, Op.UNFOLD, Op.FOLD} <= {*kernels_run}


def test_results_are_the_same_bits_at_any_thread_count():
    source = f"{STEP}print(hashlib.sha256(bits).hexdigest())"
    assert len({python("-c", source, SINGE_THREADS=n) for n in ("1", "2", "7")}) == 1


@pytest.fixture
def templates(monkeypatch):
    """Those that the ops from now on use."""
    used, libraries = set(), linking.kernel_libraries

    def recorded(kernels, target):
        used.update(kernels)
        return libraries(kernels, target)

    single_ops._planned.cache_clear()
    monkeypatch.setattr(linking, "kernel_libraries", recorded)
    return used


def test_new_sizes_compile_nothing(kernels_run, templates):
    def work(x, weight):
        y = nn.gelu(nn.conv2d(x, weight) * x.mean((2, 3), keepdims=True))
        return y.max(1), y.reshape(-1, len(weight)) @ weight.reshape(len(weight), -1)

    work(singe.zeros((8, 72, 30, 30)) + 1, singe.zeros((72, 72, 3, 3)) + 0.0)
    first, known = set(kernels_run), set(templates)
    assert {Op.CONV, Op.MATMUL, Op.SUM, Op.MAX, Op.ERF} <= first
    for batch, channels, height, width, taps in [(7, 77, 23, 41, 2), (5, 131, 37, 19, 4)]:
        x = singe.zeros((batch, channels, height, width)) + 1
        work(x, singe.zeros((channels, channels, taps, 3)) + 0.0)
    assert templates == known


def test_new_ranks_strides_and_broadcasts_compile_nothing(templates):
    rng, add = np.random.default_rng(0), functools.partial(devices.backend_of("cpu").run, Op.ADD)
    for shape in [(70_001,), (301, 307), (41, 43, 47), (33, 35, 37, 39)]:
        for _ in range(5):
            own = tuple(1 if axis > 0 and rng.random() < 0.4 else n for axis, n in enumerate(shape))
            x, y = (single_kernels.whole_numbers(rng, sizes) for sizes in (shape, own))
            np.testing.assert_array_equal(add((x, y), shape, singe.float32, None), x + y)
    assert len(templates) == 1


def test_light_work_loads_no_llvm():
    source = """
import sys, singe
from singe import nn, optim
model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.GELU(), nn.Flatten(), nn.Linear(400, 30), nn.Dropout())
loss = model(singe.random.normal((16, 1, 12, 12))).sum()
model, _ = optim.Adam().init(model).step(model, loss.backward())
print("llvmlite" in sys.modules)
"""
    assert python("-c", source) == "False"


def test_without_llvmlite_numpy_computes_everything():
    report = "print(loss.item(), 'singe.compiler.single_ops' in sys.modules)"
    plain, fast = (
        python("-W", "error", "-c", f"import sys\n{setup}{STEP}{report}").split()
        for setup in ("sys.modules['llvmlite'] = None", "")
    )
    assert (plain[1], fast[1]) == ("False", "True")
    assert float(plain[0]) == pytest.approx(float(fast[0]), 1e-5)


def test_threads_compute_side_by_side():
    def total(n):
        return [((singe.full(LARGE, float(n)) + 1) * 2).mean().item() for _ in range(20)]

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert list(threads.map(total, range(4))) == [[2.0 * n + 2] * 20 for n in range(4)]


def test_a_view_keeps_its_memory_out_of_the_pool():
    views = [(singe.full(LARGE, float(n)) * 3).mT[1:, ::2] for n in range(10)]
    assert [np.unique(view.numpy()).tolist() for view in views] == [[3 * n] for n in range(10)]


def test_the_pool_hands_out_freed_memory_again():
    results, byte = block_pool.Pool(10_000), np.dtype(np.uint8)
    kept = results.take((1000,), byte)
    second = results.take((1000,), byte).ctypes.data
    assert second != kept.ctypes.data
    assert results.take((10, 99), byte).ctypes.data == second


@pytest.mark.parametrize("sizes", [[2**18] * 20, [2**23], range(2**16, 2**20, 2**15)], ids=str)
def test_the_pool_keeps_no_more_than_its_capacity(sizes):
    tracemalloc.start()
    results = block_pool.Pool(2**20)
    arrays = [results.take((size,), np.dtype(np.uint8)) for size in sizes]
    del arrays
    gc.collect()  # ctypes makes a class for each size
    kept = tracemalloc.get_traced_memory()[0]
    results.clear()
    cleared = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 2**20 + 50_000
    assert cleared < 50_000
