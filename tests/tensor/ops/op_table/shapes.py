import numpy as np
from support.cases import Case, both, same

import singe


def moved(name, expression, *shapes, **options):
    """An op that takes every type. Its first axis is also tried empty."""
    options.setdefault("edges", ([(0, *shape[1:]) for shape in shapes],))
    return both(name, expression, *shapes, kinds="fib", **options)


def padded(mode, width):
    return moved(f"pad-{mode}", lambda xp, x: xp.pad(x, ((0, 0), *width), mode), (2, 3, 4))


ANY_RANK = {"edges": ([()], [(0, 2)])}
CONSTANT = {"smooth": False, **ANY_RANK}

CASES = [
    moved("reshape", lambda xp, x: xp.reshape(x.T, (4, -1)), (4, 6)),
    moved("permute_dims", lambda xp, x: xp.permute_dims(x, (2, 0, 1)), (2, 3, 4)),
    moved("matrix_transpose", lambda xp, x: xp.matrix_transpose(x), (2, 3, 4)),
    moved("moveaxis", lambda xp, x: xp.moveaxis(x, (0, -1), (2, 0)), (2, 3, 1, 4)),
    moved("swapaxes", lambda xp, x: xp.swapaxes(x, 0, -1), (2, 3, 4)),
    moved("expand_dims", lambda xp, x: xp.expand_dims(x, axis=(0, -1)), (2, 3), **ANY_RANK),
    moved("squeeze", lambda xp, x: xp.squeeze(x, axis=(1, -1)), (2, 1, 3, 1)),
    same("squeeze-all", lambda x: x.squeeze(), (1, 2, 1), **ANY_RANK),
    same("flatten", lambda x: x.flatten(), (2, 3), kinds="fib", **ANY_RANK),
    Case("flatten-some", lambda x: x.flatten(1, 2), lambda x: x.reshape(2, 6, 2), [(2, 3, 2, 2)]),
    moved("broadcast_to", lambda xp, x: xp.broadcast_to(x, (2, 3, 4)), (3, 1), edges=([()],)),
    moved(
        "broadcast_arrays",
        lambda xp, *xs: xp.broadcast_arrays(*xs),
        (3, 1),
        (1, 1, 2),
        edges=([(), (0,)],),
    ),
    moved("concat", lambda xp, *xs: xp.concat(xs, axis=1), (2, 3), (2, 0), (2, 5)),
    moved("concat-flat", lambda xp, *xs: xp.concat(xs, axis=None), (2, 3), (), edges=()),
    moved(
        "stack",
        lambda xp, *xs: xp.stack(xs, axis=-1),
        (2, 3),
        (2, 3),
        edges=([(), ()], [(0,), (0,)]),
    ),
    moved("unstack", lambda xp, x: xp.unstack(x, axis=1), (2, 3, 2)),
    moved("unstack-some", lambda xp, x: xp.unstack(x)[1::3], (6, 2)),
    moved("unstack-iterating", lambda xp, x: list(x), (3,)),
    moved("split", lambda xp, x: xp.split(x, 2, axis=1), (2, 6)),
    moved("split-at", lambda xp, x: xp.split(x, [1, 1, -2], axis=-1), (2, 7)),
    moved("flip", lambda xp, x: xp.flip(x), (3, 5), **ANY_RANK),
    moved("flip-axis", lambda xp, x: xp.flip(x, axis=-1), (3, 5)),
    moved("roll", lambda xp, x: xp.roll(x, 17), (3, 5), **ANY_RANK),
    moved("roll-axes", lambda xp, x: xp.roll(x, (1, -2), axis=(0, 1)), (3, 5)),
    moved("tile", lambda xp, x: xp.tile(x, (2, 1, 3)), (2, 3), **ANY_RANK),
    moved("repeat", lambda xp, x: xp.repeat(x, 2), (2, 3), **ANY_RANK),
    moved("repeat-each", lambda xp, x: xp.repeat(x, np.array([2, 0, 3]), axis=1), (2, 3)),
    moved("tril", lambda xp, x: xp.tril(x, k=-1), (2, 3, 4)),
    moved("triu", lambda xp, x: xp.triu(x, k=1), (4, 3)),
    moved("pad", lambda xp, x: xp.pad(x, ((1, 0), (2, 3))), (2, 3)),
    moved("pad-value", lambda xp, x: xp.pad(x, 2, constant_values=1), (2, 3), **ANY_RANK),
    padded("reflect", ((1, 2), (9, 1))),
    padded("edge", ((2, 0), (1, 5))),
    padded("wrap", ((0, 4), (2, 1))),
    moved("meshgrid", lambda xp, *xs: xp.meshgrid(*xs), (2,), (3,), (2,)),
    moved("meshgrid-ij", lambda xp, *xs: xp.meshgrid(*xs, indexing="ij"), (2,), (3,)),
    moved("asarray", lambda xp, x: xp.asarray(x), (2, 3), **ANY_RANK),
    moved("from_dlpack", lambda xp, x: xp.from_dlpack(x), (2, 3), **CONSTANT),
    Case("tensor", singe.tensor, np.array, [(2, 3)], **CONSTANT),
    moved("zeros_like", lambda xp, x: xp.zeros_like(x), (2, 3), **CONSTANT),
    moved("ones_like", lambda xp, x: xp.ones_like(x), (2, 3), **CONSTANT),
    moved("full_like", lambda xp, x: xp.full_like(x, 3), (2, 3), **CONSTANT),
    Case("empty_like", singe.empty_like, np.zeros_like, [(2, 3)], **CONSTANT),
    both("zeros", lambda xp: [xp.zeros((2, 0)), xp.zeros(3, dtype=xp.int8)], smooth=False),
    both("ones", lambda xp: [xp.ones(()), xp.ones(3, dtype=xp.bool)], smooth=False),
    both("full", lambda xp: [xp.full(2, -xp.inf), xp.full((2, 1), 7)], smooth=False),
    Case("empty", lambda: singe.empty((2, 3)), lambda: np.zeros((2, 3)), [], smooth=False),
    both(
        "eye", lambda xp: [xp.eye(3), xp.eye(2, 5, k=2), xp.eye(3, k=-1), xp.eye(0)], smooth=False
    ),
    both(
        "arange",
        lambda xp: [xp.arange(9, 1, -3), xp.arange(0.5, 2, 0.1), xp.arange(3, 1)],
        smooth=False,
    ),
    both(
        "linspace",
        lambda xp: [xp.linspace(-1, xp.pi, n, endpoint=n != 4) for n in (0, 1, 4, 7)],
        smooth=False,
    ),
    both(
        "linspace-tensors", lambda xp, a, b: xp.linspace(a, b, 5), (), (), kinds="f", special=False
    ),
]
