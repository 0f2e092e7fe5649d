import functools

import numpy as np
import torch
from support.cases import Case, both, like_torch, same

import singe

# Reductions that have a value for no elements, and those that haven't.
TOTAL = {"edges": ([()], [(0, 2)])}
EXTREME = {"edges": ([()],)}
ROWS = {"edges": ([(0, 3)], [(2, 0)])}
INDICES = {"smooth": False, "kinds": "fib"}


def method(name, shape, variant="", edges=(), smooth=True, kinds="fib", **keywords):
    return same(
        f"{name}-{variant}".rstrip("-"),
        lambda x: getattr(x, name)(**keywords),
        shape,
        edges=edges,
        smooth=smooth,
        kinds=kinds,
    )


def norm(order, **options):
    return both(
        f"vector_norm-{order}",
        lambda xp, x: xp.linalg.vector_norm(x, axis=-1, ord=order),
        (3, 7),
        kinds="f",
        **options,
    )


def descending_order(x):
    return torch.tensor(x).argsort(dim=0, descending=True, stable=True).numpy()


def first_three(x, largest):
    values, indices = torch.sort(x, descending=largest, stable=True)
    return values[..., :3], indices[..., :3]


CASES = [
    *(method(name, (3, 4), **TOTAL) for name in ["sum", "prod", "mean", "var", "std"]),
    *(method(name, (3, 7), **EXTREME) for name in ["max", "min"]),
    *(method(name, (3, 7), smooth=False, **EXTREME) for name in ["argmax", "argmin"]),
    *(method(name, (9, 2), smooth=False, axis=1, **ROWS) for name in ["any", "all"]),
    *(method(name, (3, 2, 2), "axes", axis=(0, 2), keepdims=True) for name in ["sum", "prod"]),
    method("mean", (3, 19), "rows", axis=-1, **ROWS),
    method("max", (5, 9), "columns", axis=0, edges=([(2, 0)],)),
    method("min", (2, 21), "rows", axis=1, keepdims=True),
    method("argmax", (4, 11), "rows", smooth=False, axis=1),
    method("argmin", (4, 11), "columns", smooth=False, axis=0, keepdims=True),
    both("var-sample", lambda xp, x: xp.var(x, axis=0, correction=1), (5, 3)),
    both("std-sample", lambda xp, x: xp.std(x, axis=-1, correction=1, keepdims=True), (3, 5)),
    both("count_nonzero", lambda xp, x: xp.count_nonzero(x, axis=1), (3, 9), **INDICES, **ROWS),
    like_torch("logsumexp", lambda x: x.logsumexp(1), lambda x: x.logsumexp(1), (4, 7), **ROWS),
    both("vector_norm", lambda xp, x: xp.linalg.vector_norm(x), (3, 4), **TOTAL),
    *(norm(order) for order in [1, 3, 0.5, -2, np.inf, -np.inf]),
    norm(0, smooth=False),
    both("cumulative_sum", lambda xp, x: xp.cumulative_sum(x, axis=1), (3, 7), kinds="fib", **ROWS),
    both("cumulative_prod", lambda xp, x: xp.cumulative_prod(x, axis=1), (3, 5), **ROWS),
    both("cumulative_sum-initial", lambda xp, x: xp.cumulative_sum(x, include_initial=True), (5,)),
    both(
        "cumulative_prod-initial",
        lambda xp, x: xp.cumulative_prod(x, axis=0, include_initial=True),
        (3, 2),
    ),
    both("diff", lambda xp, x: xp.diff(x, n=2), (3, 6), kinds="fib", **ROWS),
    both("diff-ends", lambda xp, x, a: xp.diff(x, axis=0, prepend=a, append=a), (3, 2), (1, 2)),
    both("sort", lambda xp, x: xp.sort(x), (3, 9), kinds="fib", **ROWS),
    both("argsort", lambda xp, x: xp.argsort(x, stable=True), (3, 9), **INDICES, **ROWS),
    Case(
        "argsort-descending",
        lambda x: singe.argsort(x, axis=0, descending=True),
        descending_order,
        [(9, 3)],
        **INDICES,
    ),
    Case(
        "sort-descending",
        lambda x: singe.sort(x, descending=True),
        lambda x: np.sort(x)[::-1],
        [(9,)],
    ),
    *(
        like_torch(
            f"topk-largest={largest}",
            functools.partial(singe.topk, k=3, largest=largest),
            functools.partial(first_three, largest=largest),
            (2, 8),
            edges=([(0, 4)],),
        )
        for largest in (True, False)
    ),
    *(
        both(
            f"searchsorted-{side}",
            lambda xp, a, b, side=side: xp.searchsorted(a, b, side=side, sorter=xp.argsort(a)),
            (6,),
            (2, 5),
            smooth=False,
            edges=([(0,), ()],),
        )
        for side in ("left", "right")
    ),
    both(
        "isin",
        lambda xp, a, b: xp.isin(a, b),
        (2, 5),
        (3,),
        smooth=False,
        kinds="if",
        edges=([(2,), (0,)], [(), ()]),
    ),
]
