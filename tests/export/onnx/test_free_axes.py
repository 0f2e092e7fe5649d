"""A free size is right at every size, or refused with the user's line."""

import math

import numpy as np
import pytest
from export.onnx.exported import normal

import singe
from singe import export, nn

FREE = {
    "mean": lambda x: x - x.mean(0),
    "mean-of-all": lambda x: x.mean(),
    "merged-with-time": lambda x: x.reshape(-1, 4).tanh().reshape(len(x), 2, 8),
    "merged-with-heads": lambda x: x.reshape(len(x) * 2, 2, 4).sum(1),
    "time-major": lambda x: singe.stack([step * 2 for step in singe.swapaxes(x, 0, 1)]),
    "flat-argmax": lambda x: x.argmax(),
    "arange": lambda x: x[singe.arange(len(x)), singe.arange(len(x)) % 4],
    "float-arange": lambda x: x[:, 0, 0] * singe.arange(0.5, len(x)),
    "numpy-arange": lambda x: x[np.arange(len(x)), 1],
    "numpy-zeros": lambda x: singe.concat([x, singe.tensor(np.zeros((len(x), 1, 4)))], axis=1),
    "numpy-tile": lambda x: x * singe.tensor(np.tile([1.0, 2, 3, 4], (len(x), 4, 1))),
    "reciprocal": lambda x: x * (1 / len(x)),
    "root": lambda x: x / math.sqrt(2 * len(x) + 1),
    "fraction": lambda x: x + 0.1 * len(x),
    "epsilon": lambda x: nn.layer_norm(x, 4, eps=1 / len(x)),
    "scale": lambda x: nn.scaled_dot_product_attention(x, x, x, scale=len(x) ** -0.5),
    "slope": lambda x: nn.leaky_relu(x, len(x) - 3),
    "numpy-prod": lambda x: x.reshape(np.prod(x.shape[:2]), 4),
    "padded-to-a-multiple": lambda x: nn.pad(x, (0, 0, 0, 0, 0, -len(x) % 4)),
    "int": lambda x: x.reshape(int(x.shape[0]), int("16")) * isinstance(len(x), int),
    "int-of-a-fraction": lambda x: x[: int(len(x) * 0.75)],
    "float": lambda x: x / float(len(x)) + singe.tensor(np.ones(4, float)).astype(x.dtype),
    "range": lambda x: x[range(len(x)), 1] * sum(range(3)),
    "printed": lambda x: print("shape:", x.shape) or x,
    "count": lambda x: singe.full((len(x),), len(x) - 1),
    "pairs": lambda x: (x[:, None] - x[None]).reshape(-1, 16),
    "eye": lambda x: singe.eye(len(x)) @ x[:, 0],
    "last": lambda x: x[-1] + x[0],
    "differences": lambda x: x[1:] - x[:-1],
    "mean-of-none": lambda x: x[1:].mean(0),
    "int-sum-of-none": lambda x: (x[1:] * 9).astype(singe.int64).sum(0),
    "extreme-of-none": lambda x: singe.linalg.vector_norm(x[1:], ord=math.inf),
    "deviation-of-none": lambda x: singe.diff(x, axis=0).std(0),
    "reversed": lambda x: x[::-1, ::-2],
    "reversed-but-the-last": lambda x: x[-2::-1],
    "rolled": lambda x: singe.roll(x, 1, axis=0),
    "doubled": lambda x: singe.concat([x, -x])[len(x) :] + singe.repeat(x, 2, axis=0)[::2],
    "padded": lambda x: singe.pad(x, [(1, 2), (0, 0), (0, 1)]),
    "sorted": lambda x: singe.cumulative_sum(singe.sort(x, axis=0), axis=0),
    "gradient": lambda x: singe.grad(((y := x.require_grad()) ** 3).mean(), y),
    "half": lambda x: x[: len(x) // 2],
    "parity": lambda x: x * (len(x) % 2),
    "negative-quotient": lambda x: x + (3 - len(x)) // 2,
    "every-other": lambda x: singe.concat([x[::2], x[1::2]]),
    "branches-that-agree": lambda x: x * 2 if len(x) > 3 else x * 2.0,
    "shortcut-at-one": lambda x: x.mean(0) if len(x) > 1 else x[0],
    "shortcut-at-the-example": lambda x: x.reshape(16, 4) if len(x) == 4 else x.reshape(-1, 4),
    "own-sizes": lambda x: singe.ones((len(x), 11)).reshape(11, len(x)) * x[:, 0, 0] * 13 / 4,
}
REFUSED = {
    "loop": lambda x: singe.stack([row * 2 for row in x]),
    "first-five": lambda x: x[:5],
    "first-thousands": lambda x: x[:5000],
    "branch-at-one": lambda x: x + 1 if len(x) == 1 else x - 1,
    "branch-when-large": lambda x: x * (2 if len(x) > 300 else 3),
    "branch-at-the-example": lambda x: x * (2 if len(x) == 4 else 3),
    "branch-at-one-size-between": lambda x: x * (2 if len(x) == 12345 else 3),
    "branch-on-parity": lambda x: x * (2 if len(x) % 2 else 3),
    "branch-within-a-branch": lambda x: x * (2 if len(x) > 9 and len(x) % 50 == 0 else 3),
    "branch-in-a-body": lambda x: singe.scan(lambda c, _: (c * (len(x) > 9), 0), x, length=2)[0],
    "type-of-an-int": lambda x: x * int(x.shape[0]) * (type(x.ndim) is int),
    "range-in-a-loop": lambda x: singe.stack([x[n] for n in range(len(x))]),
    "text": lambda x: x * len(str(len(x))),
    "logarithm": lambda x: x * math.log(len(x)),
    "written-out": lambda x: x.reshape(4, 16),
    "squeezed": lambda x: x.reshape([n for n in x.shape if n != 1]) + 1,
    "array": lambda x: x[:, 0, 0] * singe.tensor(np.arange(len(x)) ** 2),
    "cumulative_prod": lambda x: singe.cumulative_prod(x, axis=0),
}


@pytest.mark.parametrize("example", [1, 4])
@pytest.mark.parametrize("name", FREE)
def test_right_at_every_batch_size(exported, name, example):
    graph = exported(FREE[name], normal(example, 4, 4))
    for batch in (1, 2, 7):
        graph.assert_matches(normal(batch, 4, 4))
    assert not {"int", "float", "range", "print"} & globals().keys()


@pytest.mark.parametrize("name", REFUSED)
def test_refused_with_the_line(exported, tmp_path, name):
    model, x = REFUSED[name], normal(4, 4, 4)
    line = rf"test_free_axes\.py:{model.__code__.co_firstlineno}\b"
    with pytest.raises(export.ExportError, match=f"{line}.*free_axes"):
        exported(model, x)
    assert not list(tmp_path.iterdir())
    exported(model, x, free_axes={"x": ()}).assert_matches(x)


def test_an_input_that_free_axes_forgot_is_named(exported):
    examples, axes = (normal(2, 5), normal(2, 5)), {"ids": ("batch", "length")}
    with pytest.raises(export.ExportError, match="If mask shares a free axis, list it"):
        exported(lambda ids, mask: ids * mask, *examples, free_axes=axes)


def test_inputs_without_a_batch_keep_their_shapes(exported):
    def model(x, mask, scale):
        return nn.scaled_dot_product_attention(x, x, x, mask) * scale

    shared = singe.tril(singe.ones((4, 4))) > 0, singe.tensor(0.5)
    for example in (2, 4):
        graph = exported(model, normal(example, 4, 3), *shared)
        assert graph.inputs == {"x": ["batch", 4, 3], "mask": [4, 4], "scale": []}
        graph.assert_matches(normal(3, 4, 3), *shared)


def test_an_input_that_only_happens_to_be_as_long_gets_its_own_axis(exported):
    graph = exported(lambda x, table: (x @ table.T).mean(1), normal(4, 3), normal(4, 3))
    assert graph.inputs == {"x": ["batch", 3], "table": ["table_batch", 3]}
    graph.assert_matches(normal(2, 3), normal(5, 3))


def test_stated_axes(exported):
    def model(steps, keys):
        return steps.mean(0) @ keys.reshape(-1, 3).T

    free_axes = {"steps": ("time", "batch"), "keys": (None, "count")}
    graph = exported(model, normal(5, 2, 3), normal(2, 2, 3), free_axes=free_axes)
    assert graph.outputs == {"output": ["batch", "2*count"]}
    graph.assert_matches(normal(3, 4, 3), normal(2, 5, 3))


def test_a_free_length_through_convolution_and_pooling(exported):
    model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.MaxPool1d(3, 1, 1), nn.ConvTranspose1d(3, 2, 4, 2))
    graph = exported(model, normal(1, 2, 8), free_axes={"input": ("batch", None, "length")})
    assert graph.outputs == {"output": ["batch", 2, "2*length-2"]}
    for length in (3, 10):
        graph.assert_matches(normal(2, 2, length))


def test_a_model_is_traced_once(exported):
    calls = []

    def model(ids, mask, table):
        calls.append(None)
        return nn.max_pool1d(ids * mask, 2).mean(-1) @ table.T

    axes = dict.fromkeys(["ids", "mask"], ("batch", None, "length"))
    graph = exported(model, normal(1, 3, 4), normal(1, 3, 4), normal(1, 3), free_axes=axes)
    assert len(calls) == 1
    graph.assert_matches(normal(2, 3, 7), normal(2, 3, 7), normal(5, 3))


def test_any_number_of_free_axes(exported):
    graph = exported(lambda x: x.mean((1, 3)), normal(*[2] * 6), free_axes={"x": tuple("abcdef")})
    graph.assert_matches(normal(1, 2, 3, 4, 1, 2))


def test_a_refusal_names_the_layer(exported):
    class Rows(nn.Module):
        def forward(self, x):
            return singe.stack(list(x))

    with pytest.raises(export.ExportError, match=r"\(in .*1\), .* whether batch == 2"):
        exported(nn.Sequential(nn.ReLU(), Rows()), normal(2, 3))


def test_the_graph_fails_beyond_a_limit_that_the_model_sets(exported):
    table = normal(6, 3)

    def model(x):
        assert len(x) != 3, f"got {len(x)} rows"
        return x + table[: len(x)]

    graph = exported(model, normal(2, 3))
    for batch in (1, 2, 4, 6):
        graph.assert_matches(normal(batch, 3))
    with pytest.raises(Exception, match="unsupported_size"):
        graph(normal(3, 3))
    with pytest.raises(AssertionError, match="got 3 rows"):
        exported(model, normal(3, 3))


def test_a_branch_beyond_a_size_that_raises_is_never_passed_over(exported):
    def model(x):
        if len(x) > 4:
            assert len(x) > 8
            return -x
        return x

    with pytest.raises(Exception, match="unsupported_size"):
        exported(model, normal(2))(normal(9))


@pytest.mark.parametrize(
    ("free_axes", "message"),
    [
        ({"z": ()}, "names 'z', but the inputs are x, y"),
        ({"x": "batch"}, "a name or None for each axis"),
        ({"x": {0: "batch"}}, "a name or None for each axis"),
        (["x"], "a name or None for each axis"),
        ({"x": ("a", "b", "c")}, r"gives x 3 axes, but its shape is \(2, 3\)"),
        ({"x": ("n", "n")}, "'n' has size 3 in x, but 2 elsewhere"),
    ],
)
def test_bad_free_axes(exported, free_axes, message):
    with pytest.raises(singe.SingeError, match=message):
        exported(lambda x, y: x + y, normal(2, 3), normal(2, 3), free_axes=free_axes)
