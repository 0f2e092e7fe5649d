"""Most operands here are whole numbers times `NUDGE`, which rounding to bfloat16 takes off again.

So a rounded product is exactly that of the whole numbers, and any other is not.
"""

import threading
import warnings

import numpy as np
import pytest
from support import passes
from support.training import learner, numbers

import singe
from singe import export, nn, optim, train
from singe.backends import devices
from singe.compiler.cpu import target
from singe.core.ops import Op, rounding_in
from singe.tensor import autocast

NUDGE = 1 + 2**-10
ROUNDED = singe.autocast(singe.bfloat16)


@pytest.fixture(autouse=True)
def _always(monkeypatch):
    monkeypatch.setenv("SINGE_BFLOAT16", "always")
    monkeypatch.setattr(autocast, "_is_fast", {})


def whole(*shapes, factor=1.0):
    rng = np.random.default_rng(0)
    return [singe.tensor(rng.integers(1, 4, shape) * factor, singe.float32) for shape in shapes]


def is_rounded():
    x = singe.full((1, 1), NUDGE)
    return (x @ x).item() == 1


def with_gradients(function, block):
    def run(*inputs):
        inputs = [x.require_grad() for x in inputs]
        y = block(function)(*inputs)
        grads = y.backward(singe.full(y.shape, NUDGE if block is ROUNDED else 1.0))
        return [y, *(grads[x] for x in inputs)]

    return run


def assert_rounded(function, shapes, wrap=lambda function: function):
    found = wrap(with_gradients(function, ROUNDED))(*whole(*shapes, factor=NUDGE))
    expected = with_gradients(function, singe.autocast(singe.float32))(*whole(*shapes))
    for result, reference in zip(found, expected, strict=True):
        np.testing.assert_array_equal(result.numpy(), reference.numpy(), strict=True)


def convolve(x, w):
    return nn.conv2d(x, w, padding=1)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (singe.matmul, [(9, 7), (7, 19)]),
        (singe.matmul, [(2, 3, 5), (5,)]),
        (convolve, [(2, 3, 5, 4), (5, 3, 3, 3)]),
    ],
    ids=["matrices", "vector", "convolution"],
)
def test_products_and_their_gradients_are_rounded(mode, function, shapes):
    assert_rounded(function, shapes, mode.wrap)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda xs, w: singe.scan(lambda c, x: (c, x @ w), None, xs)[1], [(3, 2, 7), (7, 9)]),
        (singe.vmap(singe.matmul), [(3, 2, 7), (3, 7, 9)]),
        (singe.vmap(convolve), [(2, 1, 3, 4, 4), (2, 5, 3, 3, 3)]),
        (singe.checkpoint(singe.matmul), [(2, 7), (7, 9)]),
        (singe.jit(singe.matmul), [(2, 7), (7, 9)]),
        (
            singe.custom_gradient(lambda a, b: (a @ b, lambda g: (g @ b.T, a.T @ g))),
            [(2, 7), (7, 9)],
        ),
    ],
    ids=["scan", "vmap", "vmap-convolution", "checkpoint", "jit", "custom"],
)
def test_transforms_keep_the_rounding(function, shapes):
    assert_rounded(function, shapes)


def test_second_derivatives_are_rounded():
    def second(x, w):
        x, w = x.require_grad(), w.require_grad()
        y = ROUNDED(lambda: (x @ w).tanh().sum())()
        return singe.grad((singe.grad(y, x, create_graph=True) ** 2).sum(), w)

    products = [x for x in passes.traced(second, (2, 3), (3, 4)).nodes() if x.op is Op.MATMUL]
    assert len(products) == 5 and all(rounding_in(x.attrs) for x in products)


def test_gradients_follow_their_op_and_not_the_call_of_backward():
    x = singe.full((1, 1), NUDGE).require_grad()
    y = x @ x.detach()
    with ROUNDED:
        assert y.backward()[x].item() == NUDGE
        assert is_rounded()


def test_ties_go_to_even_and_special_values_stay(mode):
    largest, nan = np.finfo(np.float32).max, np.array(0x7F800001, np.uint32).view(np.float32)
    column = np.array([1 + 2**-8, 1 + 3 * 2**-8, -np.inf, largest, nan], np.float32)[:, None]
    padded, ones = singe.tensor(np.pad(column, [(0, 0), (0, 2)])), singe.ones((3, 20))
    product = mode.wrap(ROUNDED(lambda a, b: (a @ b, b.T @ a.T)))
    left, right = (y.numpy() for y in product(padded, ones))
    for found in (left[:, 0], right[0]):
        np.testing.assert_array_equal(found, [1, 1 + 2**-6, -np.inf, np.inf, np.nan])


def test_other_types_and_ops_are_untouched(mode):
    x, wide = singe.full((1, 1), NUDGE), singe.full((1, 1), NUDGE, dtype=singe.float64)
    results = mode.run(ROUNDED(lambda x, wide: (x * x, wide @ wide)), x, wide)
    assert [y.item() for y in results] == [NUDGE**2] * 2


def test_blocks_nest_end_on_errors_and_belong_to_their_thread():
    seen = []
    with pytest.raises(KeyError), ROUNDED:
        with singe.autocast(singe.float32):
            seen.append(is_rounded())
            with ROUNDED:
                seen.append(is_rounded())
        thread = threading.Thread(target=lambda: seen.append(is_rounded()))
        thread.start()
        thread.join()
        seen.append(is_rounded())
        raise KeyError
    assert [*seen, is_rounded()] == [False, True, False, True, False]


def test_a_function_that_would_run_outside_the_block_is_refused():
    def generator():
        yield is_rounded()

    async def coroutine():
        return is_rounded()

    for function in (generator, coroutine):
        with pytest.raises(TypeError, match="runs after its call"):
            ROUNDED(function)


def test_each_setting_has_its_own_program():
    square, x = singe.jit(lambda x: x @ x), singe.full((1, 1), NUDGE)
    results = [f(x).item() for f in (square, square, ROUNDED(square), ROUNDED(square), square)]
    assert results == [NUDGE**2, NUDGE**2, 1, 1, NUDGE**2]
    assert square.compilations == 2


def test_attention_in_and_out_of_a_block_shares_no_trace():
    def both(q, v):
        attend = nn.scaled_dot_product_attention
        return attend(q, q, v), ROUNDED(attend)(q, q, v)

    plain, rounded = singe.jit(both)(singe.zeros((1, 1, 4, 8)), singe.full((1, 1, 4, 8), NUDGE))
    assert (plain.max().item(), rounded.max().item()) == (NUDGE, 1)


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_a_device_that_would_gain_nothing_uses_float32_and_says_so_once(device, monkeypatch):
    monkeypatch.delenv("SINGE_BFLOAT16")
    monkeypatch.setattr(target, "_FAST_AT_BFLOAT16", ())
    singe.set_default_device(device)
    with warnings.catch_warnings(record=True, action="always") as notices, ROUNDED:
        assert not is_rounded() and not is_rounded()
    assert [(x.filename, "float32 is used" in str(x.message)) for x in notices] == [
        (__file__, True)
    ]


def test_bad_settings_are_refused(monkeypatch):
    for bad in (singe.float16, "cpu", None, True):
        with pytest.raises(TypeError, match="autocast: the precision must be bfloat16 or float32"):
            singe.autocast(bad)
    with pytest.raises(TypeError, match=r"Learner: the precision must be .* got 'bf16'"):
        learner(precision="bf16")
    monkeypatch.setenv("SINGE_BFLOAT16", "1")
    with pytest.raises(ValueError, match="SINGE_BFLOAT16 must be 'always' or unset"), ROUNDED:
        pass


def test_an_export_is_that_of_float32(tmp_path):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Flatten(), nn.Linear(12, 2)).valid()
    export.onnx(model, tmp_path / "plain.onnx", singe.ones((1, 2, 4, 4)))
    with ROUNDED:
        export.onnx(model, tmp_path / "rounded.onnx", singe.ones((1, 2, 4, 4)))
    assert (tmp_path / "plain.onnx").read_bytes() == (tmp_path / "rounded.onnx").read_bytes()


@pytest.mark.parametrize(
    "options", [{"jit": True}, {"jit": False, "devices": ["cpu", "numpy"]}], ids=str
)
def test_a_learner_rounds_its_steps_and_may_resume_in_another_precision(options, tmp_path):
    def fit(epochs, precision):
        model = nn.Linear(1, 1, bias=False).map(lambda _, w: singe.ones_like(w))
        trainer = learner(
            model,
            optim.SGD(lr=0),
            step=lambda model, batch: train.Output(model(batch[0]).mean()),
            epochs=epochs,
            precision=precision,
            directory=tmp_path / "run",
            **options,
        )
        trainer.fit(*[numbers([[NUDGE]] * 2, 2)] * 2)
        return trainer.history[-1]["train/loss"], trainer.history[-1]["valid/loss"]

    assert [fit(1, "bfloat16"), fit(2, None)] == [(1, 1), (NUDGE, NUDGE)]
    with ROUNDED:
        assert [fit(3, None), fit(4, "float32")] == [(1, 1), (NUDGE, NUDGE)]


def test_a_model_trains_as_well_rounded():
    x = singe.random.normal((64, 1, 6, 6))
    y = (x[:, 0, :3].sum((1, 2)) > x[:, 0, 3:].sum((1, 2))).astype(singe.int64)

    def last_loss():
        singe.seed(1)
        model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.GELU(), nn.Flatten(), nn.Linear(64, 2))
        optimizer = optim.Adam(lr=0.01).init(model)
        for _ in range(30):
            loss = nn.cross_entropy(model(x), y)
            model, optimizer = optimizer.step(model, loss.backward())
        return loss.item()

    plain, rounded = last_loss(), ROUNDED(last_loss)()
    assert plain != rounded == pytest.approx(plain, rel=0.02) and rounded < 0.2


def test_an_imported_model_is_rounded():
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(layer.weight, NUDGE)
    model, x = singe.from_torch(layer), singe.ones((1, 1))
    assert (model(x).item(), ROUNDED(lambda: model(x))().item()) == (NUDGE, 1)


def test_a_gpu_multiplies_in_bfloat16(monkeypatch):
    """On the CPU, where PyTorch has no products with a wider result."""
    torch, operands = pytest.importorskip("torch"), []

    def stand_in(a, b, out_dtype):
        operands.append((a.dtype, b.dtype))
        return torch.matmul(a.to(out_dtype), b.to(out_dtype))

    def convolution(x, w, *settings, real=torch.convolution):
        operands.append((x.dtype, w.dtype))
        return real(x, w, *settings)

    monkeypatch.delenv("SINGE_BFLOAT16")
    monkeypatch.setattr(devices.backend_of("torch"), "is_fast_at_bfloat16", lambda: True)
    for name, function in {"mm": stand_in, "bmm": stand_in, "convolution": convolution}.items():
        monkeypatch.setattr(torch, name, function)
    singe.set_default_device("torch")
    assert_rounded(singe.matmul, [(3, 301), (301, 4)])
    assert_rounded(singe.matmul, [(2, 1, 3, 301), (5, 301, 4)])
    assert_rounded(convolve, [(1, 2, 3, 3), (2, 2, 3, 3)])
    assert operands.count((torch.bfloat16, torch.bfloat16)) == 7


@pytest.mark.parametrize("product", [singe.matmul, convolve])
def test_float64_arrays_that_meet_float64_are_not_rounded(mode, product):
    x, one = np.full((1, 1, 1, 1), NUDGE), singe.ones((), dtype=singe.float64, device=mode.device)
    scaled = singe.jit(ROUNDED(lambda x, one: product(x, x).max() * one))
    assert scaled(x, one).item() == NUDGE**2
