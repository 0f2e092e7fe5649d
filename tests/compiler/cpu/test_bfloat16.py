"""Which CPUs and shapes round their products, and the code for CPUs that aren't here."""

import re
from functools import partial

import pytest
from support import passes, random_products

import singe
from singe import nn
from singe.backends import devices
from singe.backends.numpy import NumpyBackend
from singe.compiler import pipeline
from singe.compiler.cpu.kernels import ProductKernel, WinogradKernel
from singe.compiler.cpu.runtime import emitting, linking
from singe.compiler.cpu.target import Target
from singe.tensor import autocast

ZEN = Target("x86_64-unknown-linux-gnu", "znver5", "+avx512bf16", 16, 32, True, threads=2)
GRAVITON = Target("aarch64-unknown-linux-gnu", "neoverse-v1", "", 4, 32, True, threads=2)


@pytest.fixture
def products(monkeypatch):
    def planned(target, function, *shapes):
        monkeypatch.setattr(devices.backend_of("cpu"), "target", target)
        monkeypatch.setattr(autocast, "_is_fast", {})
        graph = passes.traced(singe.autocast(singe.bfloat16)(function), *shapes)
        kernels = (call.kernel for call in pipeline.plan(graph, target, NumpyBackend()).calls)
        return [kernel for kernel in kernels if isinstance(kernel, ProductKernel | WinogradKernel)]

    return planned


def test_the_model_decides_and_not_the_flags():
    assert ZEN.is_fast_at_bfloat16 and GRAVITON.is_fast_at_bfloat16
    for slow in (
        ZEN._replace(cpu="sapphirerapids"),
        GRAVITON._replace(cpu="apple-m2", features="+bf16"),
    ):
        assert slow.has_bfloat16 and not slow.is_fast_at_bfloat16
    assert not ZEN._replace(features="-avx512bf16").is_fast_at_bfloat16


@pytest.mark.parametrize(
    ("function", "shapes", "is_rounded"),
    [
        (singe.matmul, [(16, 32), (32, 16)], True),
        (singe.matmul, [(8, 512), (512, 512)], False),
        (singe.matmul, [(512, 512), (512, 10)], False),
        (singe.matmul, [(512, 16), (16, 512)], False),
        (nn.conv2d, [(8, 3, 32, 32), (16, 3, 1, 2)], False),
        (nn.conv2d, [(8, 16, 1, 32), (16, 16, 1, 2)], False),  # its channels lie far apart
        (lambda x, w: nn.conv2d(x, w, padding=1), [(8, 64, 32, 32), (64, 64, 3, 3)], True),
        (
            lambda x, w: nn.conv2d(x, w, padding=1, stride=2),
            [(8, 16, 32, 32), (16, 16, 3, 3)],
            True,
        ),
        (lambda x, w: nn.conv2d(x, w, padding=3), [(8, 3, 32, 32), (16, 3, 7, 7)], False),
    ],
)
def test_a_product_is_rounded_where_that_pays(products, function, shapes, is_rounded):
    assert [x.tiling.bfloat16 for x in products(ZEN, function, *shapes)] == [is_rounded]


@pytest.mark.parametrize("setting", ["", "always"])
def test_few_channels_keep_to_winograd_unless_rounding_is_forced(products, monkeypatch, setting):
    monkeypatch.setenv("SINGE_BFLOAT16", setting)
    (kernel,) = products(ZEN, partial(nn.conv2d, padding=1), (8, 32, 32, 32), (64, 32, 3, 3))
    assert isinstance(kernel, WinogradKernel) == (not setting)


@pytest.mark.parametrize(
    ("target", "multiply", "convert"),
    [(ZEN, "vdpbf16ps", "vcvtne2ps2bf16"), (GRAVITON, "bfdot", "bfcvtn")],
    ids=["zen", "graviton"],
)
def test_tiles_use_the_instruction_and_stay_in_registers(products, target, multiply, convert):
    (kernel,) = products(target, lambda x, w: x @ w.T, (96, 128), (192, 128))
    module = emitting.optimized(linking.kernel_module(kernel, target), target)
    assembly = emitting.target_machine(target).emit_assembly(module)
    loops = [part for part in re.split(r"\n\.LBB", assembly) if multiply in part]
    assert convert in assembly and "vfmadd" not in assembly and "fmla" not in assembly
    assert max(loop.count(multiply) for loop in loops) >= 48
    assert not any(re.search(r"zmm.*%rsp|%rsp.*zmm|q\d+, \[sp", loop) for loop in loops)


@pytest.mark.parametrize("kind", [0, 1, 3, 7, 10])
def test_every_kind_of_packing_rounds(kind, lanes):
    random_products.check(len(random_products.KINDS) * lanes + kind, rounds=True)
