"""One native program for all the sizes of free axes."""

import functools

import pytest
from support.free_axes import programs_needed, with_gradients

import singe
from singe import nn
from singe.compiler import pipeline
from singe.compiler.ir.strided import Strided
from singe.graph.sizes import variable

TEXTS = [{"b": 3, "l": 20}, {"b": 1, "l": 1}, {"b": 17, "l": 5}, {"b": 2, "l": 300}]
IMAGES = [{"b": 3, "h": 12, "w": 14}, {"b": 1, "h": 9, "w": 9}, {"b": 2, "h": 31, "w": 18}]


def strided_convolutions():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.AvgPool2d(2), nn.Conv2d(8, 6, 3, 2, 1)
    return nn.Sequential(*layers, nn.ConvTranspose2d(6, 4, 3, 2))


def along_the_length(x):
    parts = singe.cumulative_sum(x[:, ::2], axis=1), singe.sort(x, axis=1), singe.roll(x, 1, axis=1)
    return singe.concat([*parts, singe.flip(x, axis=1)], axis=1) / x.shape[1]


CASES = {
    "attention": (lambda: nn.TransformerEncoderLayer(16, 2, 24), ("b", "l", 16), TEXTS),
    "recurrent": (lambda: nn.GRU(5, 8, bidirectional=True), ("b", "l", 5), TEXTS),
    "convolutions": (strided_convolutions, ("b", 3, "h", "w"), IMAGES),
    "scans and gathers": (lambda: along_the_length, ("b", "l", 3), TEXTS),
}


@pytest.mark.parametrize("name", CASES)
def test_every_size_runs_from_one_plan(name, monkeypatch):
    make, shape, points = CASES[name]
    singe.set_default_dtype(singe.float64)
    plans = []

    def observe(step, result):
        plans.extend([result] if step == "plan memory" else [])

    monkeypatch.setattr(pipeline, "observers", [*pipeline.observers, observe])
    monkeypatch.setattr("singe.backends.cpu._kernels", functools.cache(lambda: None))
    compiled = programs_needed(with_gradients(make()), [shape], points)
    assert (compiled.compilations, len(plans)) == (1, 1)
    # No kernel divides to find a position.
    assert "floor_divide" not in compiled.explain(singe.ones([points[0].get(n, n) for n in shape]))


def test_maps_are_composed_only_where_that_is_right_at_every_size():
    rows, columns = variable("rows"), variable("columns")
    transposed = Strided.of([columns, rows + 1], [1, columns])
    shorter = Strided.of([columns, rows], [rows + 1, 1], 1)
    assert transposed.after(shorter) == Strided.of([columns, rows], [1, columns], columns)
    assert transposed.after(Strided.of([columns, 2], [rows + 1, 1])) is not None
    assert transposed.after(Strided.of([3], [1])) is None  # it may run into the next row


def test_an_empty_result_may_have_a_free_axis():
    compiled = programs_needed(lambda x: (x[:0] * 2, x + 1), [("b", "l")], TEXTS)
    assert compiled.compilations == 1


@pytest.mark.parametrize("count", [lambda a, b: a - b, lambda a, b: 40 - b], ids=["a-b", "40-b"])
def test_an_axis_may_shrink_as_a_free_size_grows(count):
    def attend(x, y):
        z = singe.sin(singe.arange(count(len(x), len(y)))[:, None] + y.sum(0))
        return nn.softmax(z @ z.T, -1) @ z

    singe.set_default_dtype(singe.float64)
    points = [{"a": 9, "b": 2}, {"a": 40, "b": 39}, {"a": 70, "b": 1}]
    compiled = programs_needed(with_gradients(attend), [("a", 3), ("b", 3)], points)
    assert compiled.compilations == 1
    assert "floor_divide" not in compiled.explain(singe.ones((9, 3)), singe.ones((2, 3)))
