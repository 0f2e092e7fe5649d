"""The table of ops with every axis free: values and gradients at other sizes than those traced."""

import numpy as np
import pytest
from support.free_axes import interpreted, programs_needed, with_gradients
from tensor.ops.op_table import CASES

import singe

# Their slices or kernels depend on a size, or a size decides how many steps or results they have.
BRANCHING = (
    *("reshape", "squeeze-all", "broadcast_to", "unstack", "cumulative_prod", "diff", "conv2d"),
    *("getitem-slices", "getitem-row", "getitem-nothing", "at-"),
)
MORE = {
    "arange": lambda x: [singe.arange(1, 3 * len(x), 2), singe.arange(len(x) + 0.5, -1, -0.25)],
    "linspace": lambda x: [singe.linspace(-1, len(x), len(x)), singe.linspace(x[0, 0], 2, len(x))],
    "eye": lambda x: singe.eye(*x.shape, k=len(x) - 2),
    "from-the-shape": lambda x: [singe.tensor(x.shape), singe.tensor([0.5, 1 / len(x)])],
    "last-row": lambda x: x.at[-1].add(x[len(x) - 1]) + x[::-1, ::-1],
    "halves": lambda x: singe.split(singe.concat([x, 2 * x]), [len(x)]),
    "numpy-index": lambda x: x[np.array([0, -1])],
    "variance": lambda x: singe.concat([x, x * x]).var(0, correction=1),
    "as-operands": lambda x: [x.clip(max=1 / len(x)), abs(x) ** len(x), (x > 0).sum() % len(x)],
    "draws": lambda x: [
        singe.random.normal(x.shape),
        singe.random.randint(x.shape, 0, len(x)),
        singe.random.permutation(len(x)),
        singe.random.categorical(logits=x),
    ],
    **{
        f"pad-{mode}": lambda x, mode=mode: singe.pad(x, [(3, len(x)), (0, 2)], mode)
        for mode in ("constant", "reflect", "edge", "wrap")
    },
}


@pytest.fixture(autouse=True)
def _without_the_compiler(monkeypatch):
    with interpreted(monkeypatch):
        yield


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "case", [case for case in CASES if any(n > 1 for x in case.shapes for n in x)], ids=str
)
def test_the_table(case):
    shapes = [[f"n{n}" if n > 1 else n for n in shape] for shape in case.shapes]
    own = {f"n{n}": n for shape in case.shapes for n in shape if n > 1}
    others = dict.fromkeys(own, 1), dict.fromkeys(own, 4), {k: n + 2 for k, n in own.items()}

    def arrays(rng, sizes):
        return case.arrays(rng, shapes=sizes)

    def takes(point):
        sizes = [[point.get(n, n) for n in shape] for shape in shapes]
        try:
            case.op(*map(singe.tensor, arrays(np.random.default_rng(0), sizes)))
        except (singe.SingeError, ValueError, IndexError):
            return False
        return True

    function = with_gradients(case.op) if case.smooth else case.op
    compiled = programs_needed(function, shapes, [*filter(takes, others), own], arrays)
    assert compiled.compilations == 1 or case.name.startswith(BRANCHING)


@pytest.mark.parametrize("name", MORE)
def test_sizes_as_arguments(name):
    points = [{"a": 1, "b": 1}, {"a": 2, "b": 5}, {"a": 6, "b": 3}]
    assert programs_needed(with_gradients(MORE[name]), [("a", "b")], points).compilations == 1


@pytest.mark.parametrize("step", [None, 2, -1, -3])
def test_slices_are_pythons(step):
    bounds = [None, 0, 2, -1, -3, 9, -9]

    def slices(x):
        return [x[start:stop:step] for start in bounds for stop in [*bounds, len(x) // 2]]

    points = [{"n": n} for n in (5, 1, 2, 3, 7, 12, 13)]
    assert programs_needed(slices, [("n",)], points).compilations > 1
