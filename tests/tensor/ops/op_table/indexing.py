import numpy as np
import torch
from support.cases import Case, like_torch

import singe

MASK = np.array([[True, False, True, True], [False, False, True, False], [True] * 4])
ROWS = np.array([[2, -3], [0, 2]])

# Arrays become tensors for singe, but for masks, which have no shape under jit.
INDICES = {
    "ints": np.s_[-1, 2, 0],
    "slices": np.s_[1:, None, ::-2],
    "row": np.s_[:, 1:3],
    "nothing": np.s_[2:1],
    "everything": np.s_[...],
    "array": ROWS,
    "scalar-array": np.s_[:, np.array(-1)],
    "list": np.s_[::2, [3, -4, 3]],
    "empty-list": np.s_[:, []],
    "adjacent": np.s_[:, ROWS, np.array([1, 0])],
    "apart": np.s_[ROWS, 1:, [0, 1]],
    "int-apart": np.s_[None, 1, :, [0, 1, 1]],
    "ellipsis-apart": np.s_[:, [0, 1], ..., [1, 0]],
    "mask": MASK,
    "mask-and-array": np.s_[:, MASK[0], np.array([1, 0, 1])],
    "bool": np.s_[:, True],
}


def on_device(index):
    items = index if isinstance(index, tuple) else (index,)
    return tuple(
        singe.tensor(item) if isinstance(item, np.ndarray) and item.dtype != bool else item
        for item in items
    )


def assigned(x, index, values):
    x = x.copy()
    x[index] = values
    return x


def added(x, index, values):
    x = x.copy()
    np.add.at(x, index, values)
    return x


def rows(name, index):
    shape = (3, 4, 2)
    places = np.empty(shape)[index].shape
    return [
        Case(f"getitem-{name}", lambda x: x[on_device(index)], lambda x: x[index], [shape]),
        Case(
            f"at-{name}",
            lambda x, v: [x.at[on_device(index)].set(v), x.at[on_device(index)].add(v)],
            lambda x, v: [assigned(x, index, v), added(x, index, v)],
            [shape, places],
            one_op=False,
        ),
    ]


PICKS = np.array([[2, 0, 2, 2], [1, 3, 0, 1]])

CASES = [
    *(case for name, index in INDICES.items() for case in rows(name, index)),
    Case(
        "at-traced-mask",
        lambda x, v: [x.at[x[..., 0] > 0].set(v), x.at[1:, x[0] > 0].add(v[0])],
        lambda x, v: [assigned(x, x[..., 0] > 0, v), added(x, np.s_[1:, x[0] > 0], v[0])],
        [(3, 4, 2), (2,)],
    ),
    Case(
        "at-broadcast",
        lambda x, v: x.at[[2, 0], ::2].set(v),
        lambda x, v: assigned(x, np.s_[[2, 0], ::2], v),
        [(3, 4), (1, 2, 1)],
        kinds="fib",
    ),
    Case(
        "take",
        lambda x: singe.take(x, singe.tensor(ROWS), axis=1),
        lambda x: x.take(ROWS, 1),
        [(2, 3, 2)],
        kinds="fib",
        edges=([(0, 3, 2)],),
    ),
    Case(
        "take_along_axis",
        lambda x: singe.take_along_axis(x, singe.tensor(PICKS - 2, singe.int8)),
        lambda x: np.take_along_axis(x, PICKS - 2, -1),
        [(2, 5)],
        kinds="fib",
        edges=([(1, 2)],),
    ),
    like_torch(
        "gather",
        lambda x: singe.gather(x, 1, singe.tensor(PICKS)),
        lambda x: x.gather(1, torch.tensor(PICKS)),
        (3, 5),
        kinds="fib",
    ),
    like_torch(
        "scatter_add",
        lambda x, src: singe.scatter_add(x, 1, singe.tensor(PICKS), src),
        lambda x, src: x.scatter_add(1, torch.tensor(PICKS), src),
        (3, 5),
        (2, 6),
        edges=([(2, 4), (2, 4)],),
    ),
    like_torch(
        "one_hot",
        lambda x: singe.one_hot(x, 7),
        lambda x: torch.nn.functional.one_hot(x.long(), 7),
        (2, 3),
        low=1,
        kinds="i",
        smooth=False,
        edges=([()], [(0,)]),
    ),
]
