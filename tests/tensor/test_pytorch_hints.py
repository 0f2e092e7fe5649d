"""Errors that name the cause, and that suggest singe's equivalent of a PyTorch name."""

import collections
import types
import warnings

import numpy as np
import pytest
import torch

import singe
from singe import nn, optim

HABITS = [
    ("x.grad", AttributeError, r"grads = loss.backward\(\), and then grads\[x\]"),
    ("x.requires_grad = True", AttributeError, r"x = x.require_grad\(\)"),
    ("x.requires_grad_()", AttributeError, r"x = x.require_grad\(\)"),
    ("x.view(6)", AttributeError, "x.reshape"),
    ("x.permute(1, 0)", AttributeError, "singe.permute_dims"),
    ("x.transpose(0, 1)", AttributeError, "singe.swapaxes"),
    ("x.unsqueeze(0)", AttributeError, "singe.expand_dims"),
    ("x.cuda()", AttributeError, r'x.to\("cuda"\)'),
    ("x.float()", AttributeError, r"x.astype\(singe.float32\)"),
    ("x.topk(1)", AttributeError, "the function singe.topk"),
    ("x.add_(1)", AttributeError, "cannot be changed in place"),
    ("x.size()", TypeError, "x.shape"),
    ("x.size(0)", TypeError, r"x.shape\[axis\]"),
    ("x[0] = 1", TypeError, r"x = x.at\[index\].set"),
    ("x.at[0] = 1", TypeError, r"x = x.at\[index\].set"),
    ("x.to(singe.float16)", TypeError, r"x.astype\(singe.float16\)"),
    ("x.sum(dim=0)", TypeError, "sum has no argument dim=. Use axis="),
    ("singe.max(x, axis=0, keepdim=True)", TypeError, "Use keepdims="),
    ("singe.concat([x], dim=0)", TypeError, "Use axis="),
    ("x.flatten(start_dim=1)", TypeError, "start_axis"),
    ("singe.zeros(2, requires_grad=True)", TypeError, r"require_grad\(\)"),
    ("singe.zeros(2, 3)", TypeError, r"zeros\(\(2, 3\)\)"),
    ("singe.grad(x.sum(), [x])", TypeError, r"y.backward\(\)\[x\]"),
    ("nn.Parameter", AttributeError, "Use nn.Param"),
    ("nn.functional", AttributeError, r"nn.relu\(x\)"),
    ("nn.init.zeros_", AttributeError, "Use zeros, which returns new values"),
    ("nn.ReLU().children()", AttributeError, r"model.modules\(\)"),
    ("nn.Sequential().append(abs)", AttributeError, r"nn.Sequential\(\*layers\)"),
    ("nn.ReLU().to(singe.float16)", TypeError, r"model.astype\(singe.float16\)"),
    ("optim.Adam(nn.ReLU().parameters())", TypeError, r"Adam\(lr=...\).init\(model\)"),
    ("optim.SGD().init(nn.Linear(1, 1)).step()", TypeError, r"step\(model, loss.backward"),
    ("singe.cat([x])", AttributeError, "singe.concat"),
    ("singe.no_grad()", AttributeError, r"model.valid\(\)"),
    ("singe.split(x, [2, 1], axis=1)", ValueError, "not how long the pieces are"),
    ("singe.pad(x, (1, 1, 0, 0))", ValueError, r"a \(before, after\) pair for each axis"),
]
BAD_ARGUMENTS = [
    ("singe.stack([x, x.T])", ValueError, r"stack: shapes \(2, 3\) and \(3, 2\)"),
    ("singe.stack([])", ValueError, "stack: there are no tensors"),
    ("singe.concat(x)", TypeError, "concat: expected a list of tensors"),
    ("singe.split(x, 2, axis=1)", ValueError, "split: .* 2 equal pieces"),
    ("x.squeeze(0)", ValueError, "squeeze: axis 0 of shape"),
    ("x.flatten(1, 0)", ValueError, "flatten: start_axis 1 comes after"),
    ("singe.moveaxis(x, (0, 1), 0)", ValueError, "moveaxis: .* counts differ"),
    ("singe.roll(x, (1, 2), axis=0)", ValueError, "roll: shift"),
    ("singe.repeat(x, [1, 2], axis=1)", ValueError, "repeat: 2 counts"),
    ("singe.repeat(x, -1)", ValueError, "repeat: each count must be at least 0"),
    ("singe.tril(x[0])", ValueError, "tril: .* fewer than two axes"),
    ("singe.pad(x, -1)", ValueError, "pad: each width must be at least 0"),
    ("singe.pad(x, 1, 'circular')", ValueError, "pad: mode must be one of"),
    ("singe.pad(x, 1, 'edge', constant_values=1)", ValueError, "needs mode='constant'"),
    ("singe.pad(x[:0], 1, 'edge')", ValueError, "pad: axis 0 is empty"),
    ("singe.pad(i, 1, constant_values=0.5)", ValueError, "pad: 0.5 does not fit int64"),
    ("singe.take(x, i)", ValueError, "take: .* give axis="),
    ("singe.take(x, x, axis=0)", TypeError, "take: indices must be ints"),
    ("singe.gather(x, 0, i)", ValueError, "gather: .* as many axes"),
    ("singe.gather(x.T, 0, i[None])", ValueError, "gather: .* exceeds shape"),
    ("singe.one_hot(i, 2)", IndexError, "one_hot: label 2 .* 2 classes"),
    ("singe.one_hot(i - 1, 3)", IndexError, "one_hot: label -1 .* 3 classes"),
    ("singe.topk(x, 4)", ValueError, "topk: k is 4"),
    ("singe.searchsorted(x, x)", ValueError, "searchsorted: expected a sorted vector"),
    ("singe.cumulative_sum(x)", ValueError, "cumulative_sum: .* give axis="),
    ("x.var(correction=-1)", ValueError, "var: correction"),
    ("singe.einsum('ij,jk', x, x)", ValueError, "einsum: 'j' .* sizes 3 and 2"),
    ("singe.einsum('i', x)", ValueError, r"einsum: 'i' .* shape \(2, 3\)"),
    ("singe.einsum('ij,j', x)", ValueError, "einsum: .* 2 operands, but got 1"),
    ("singe.einsum('ij->k', x)", ValueError, "einsum: each letter after"),
    ("singe.einsum('ii', x)", ValueError, "einsum: 'i' names axes of sizes 2 and 3"),
    ("singe.einsum('i1', x)", ValueError, "einsum: 'i1' .* must be letters"),
    ("singe.tensordot(x, x, axes=1)", ValueError, "tensordot: axes"),
    ("singe.vecdot(x, x[:, :1])", ValueError, "vecdot: .* differ along axis -1"),
    ("x << 1", TypeError, "bitwise_left_shift: expected ints"),
    ("singe.finfo(i)", TypeError, "finfo: int64 is not a float type"),
    ("singe.isdtype(x.dtype, 'float')", ValueError, "isdtype: unknown kind"),
    ("singe.asarray([1], copy=False)", ValueError, "asarray: .* copy=False"),
    ("singe.linspace(0, 1, 3, dtype=singe.int64)", TypeError, "linspace: dtype must be a float"),
    ("singe.meshgrid(x)", ValueError, "meshgrid: expected vectors"),
    ("x[x]", TypeError, "not a float32 tensor"),
    ("x[[0.5]]", TypeError, "not float64 values"),
    ("x[[0, 2]]", IndexError, "index 2 is out of range for axis 0"),
    ("x[np.array([2**63], np.uint64)]", IndexError, "out of range for axis 0"),
    ("x[[True]]", IndexError, r"a mask of shape \(1,\)"),
    ("x[[0, 1], i]", IndexError, "don't broadcast"),
    ("x.at[0].set(x)", ValueError, r"set: values of shape \(2, 3\) don't fit"),
    ("i.at[0].set(x[0, 0])", TypeError, "float32 values don't fit a tensor of int64"),
    ("range(x[0, 0])", TypeError, "only a zero-dimensional int tensor"),
    ("list(x[0, 0])", TypeError, "zero-dimensional"),
    ("singe.random.randint(2, 3, 3)", ValueError, "randint: high - low"),
    ("singe.random.randint(3, i, 2)", ValueError, "randint: high - low"),
    ("singe.random.randint(2, 0, 300, dtype=singe.uint8)", ValueError, "299 does not fit uint8"),
    ("singe.random.randint(2, 0, 1.5)", TypeError, "randint: high must be an int"),
    ("singe.random.permutation(-1)", ValueError, "permutation: n must be at least 0"),
    ("singe.random.categorical(logits=-x / 0)", ValueError, "categorical: row 1 .* -inf"),
]


def run(statement):
    modules = {"singe": singe, "nn": nn, "optim": optim, "np": np}
    exec(statement, {**modules, "x": singe.ones((2, 3)), "i": singe.arange(3)})


@pytest.mark.parametrize("compiled", [False, True], ids=["uncompiled", "compiled"])
@pytest.mark.parametrize("row", HABITS + BAD_ARGUMENTS, ids=lambda row: row[0])
def test_the_error_says_what_is_wrong(row, compiled):
    statement, builtin, message = row
    with pytest.raises(builtin, match=message) as caught:
        (singe.jit(run) if compiled else run)(statement)
    assert isinstance(caught.value, singe.SingeError)


def test_a_tensor_does_not_pass_for_pytorchs():
    x = singe.ones((2, 3))
    assert not any(hasattr(x, name) for name in ["grad", "requires_grad", "cuda", "add_"])
    assert type(x.size) is int


@pytest.mark.parametrize(
    "call",
    [
        "x.to('numpy')",
        "x.astype(singe.int8)",
        "x.require_grad()",
        "nn.init.xavier_uniform(x)",
        "x.at[0].set(2)",
        "x.at[0].add(2)",
        "x.require_grad().sum().backward().clip_norm(1)",
    ],
)
def test_throwing_a_result_away_warns(call):
    with pytest.warns(singe.SingeWarning, match="changes nothing in place. Keep its result"):
        run(call)
    with warnings.catch_warnings(action="error"):
        run(f"y = {call}")


@pytest.mark.parametrize("use", [singe.arange, lambda k: singe.vector_norm(singe.ones(2), ord=k)])
def test_a_float_argument_that_picks_the_program_must_be_static(use):
    with pytest.raises(singe.SingeError, match=r"jit\(static=\.\.\.\)"):
        singe.jit(lambda k: use(k))(2.0)


@pytest.mark.parametrize("use", [lambda k: {0.5: 1}.get(k), lambda k: f"{k}"], ids=["key", "text"])
def test_a_float_argument_is_never_taken_for_a_fixed_value(use):
    with pytest.raises(singe.SingeError, match=r"jit\(static=\.\.\.\)"):
        singe.jit(lambda k: use(k))(0.5)


@pytest.mark.parametrize(
    ("hide", "find"),
    [
        (lambda x: collections.UserDict(x=x), lambda held: held["x"]),
        (lambda x: types.SimpleNamespace(x=[x]), lambda held: held.x[0]),
        (lambda x: collections.deque([x.numpy()]), lambda held: singe.tensor(held[0])),
    ],
)
def test_jit_takes_no_tensor_in_another_container_for_a_constant(hide, find):
    total = singe.jit(lambda held: find(held).sum())
    assert [total(hide(singe.ones(2) * n)).item() for n in (1, 2, 3)] == [2, 4, 6]


def test_numpy_functions_take_tensors_as_arrays():
    x = singe.tensor([[1.0, 2], [3, 4]])
    assert (np.sum(x), np.mean(x, axis=0).tolist(), np.argmax(x)) == (10, [2, 3], 3)
    assert np.concatenate([x, x]).shape == (4, 2)


def test_bfloat16_comes_from_pytorch_and_says_why_it_cannot_go_back():
    x = singe.tensor(torch.tensor([1.5, 3e38], dtype=torch.bfloat16))
    assert (x.dtype, x[0].item()) == (singe.bfloat16, 1.5)
    assert 2.9e38 < x[1].item() < 3.1e38
    with pytest.raises(singe.SingeError, match=r"astype\(singe.float32\)"):
        x.__dlpack__()


def test_a_list_of_float_arguments_becomes_a_tensor(mode):
    y = mode.run(lambda a, b: singe.tensor([[a, 1], [b, a]]), 0.5, 2.0)
    assert (y.tolist(), y.dtype) == ([[0.5, 1], [2, 0.5]], singe.float32)
