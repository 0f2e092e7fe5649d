import math

import numpy as np
import torch
from support.cases import Case, both, like_torch, same

import singe

ONE = {"edges": ([()], [(0, 2)])}
TWO = {"edges": ([(), ()], [(0, 1), (2,)])}


def unary(names, **options):
    return [
        Case(name, getattr(singe, name), getattr(np, name), [(3, 7)], **ONE, **options)
        for name in names.split()
    ]


def binary(names, **options):
    return [
        Case(name, getattr(singe, name), getattr(np, name), [(3, 7), (7,)], **TWO, **options)
        for name in names.split()
    ]


CASES = [
    *unary("abs negative positive real conj square sign floor ceil trunc round"),
    *unary("exp expm1 sin cos atan sinh cosh tanh asinh"),
    *unary("tan asin acos atanh log1p", low=-0.9, high=0.9, kinds="f"),
    *unary("log log2 log10 sqrt", low=0.1),
    *unary("acosh", low=1.1),
    *unary("isnan isinf isfinite signbit logical_not", smooth=False, kinds="fib"),
    *unary("bitwise_invert", smooth=False, kinds="ib"),
    Case("reciprocal", singe.reciprocal, lambda x: 1 / x, [(3, 7)], low=0.3, **ONE),
    Case("rsqrt", singe.rsqrt, lambda x: 1 / np.sqrt(x), [(3, 7)], low=0.3, **ONE),
    Case("erf", singe.erf, np.vectorize(math.erf, otypes="d"), [(3, 7)], **ONE),
    like_torch("sigmoid", singe.sigmoid, torch.sigmoid, (3, 7), **ONE),
    like_torch("lgamma", singe.lgamma, torch.lgamma, (3, 7), low=0.3, high=12, **ONE),
    like_torch("digamma", singe.digamma, torch.digamma, (3, 7), low=0.3, high=12, **ONE),
    *binary("add subtract atan2 hypot copysign logaddexp"),
    *binary("multiply maximum minimum", kinds="fib"),
    # Finite differences need divisors away from 0, so signs and zeros have rows of their own.
    *binary("divide remainder floor_divide pow", low=0.3),
    *(
        case._replace(name=f"{case.name}-signed")
        for case in binary("divide remainder floor_divide", smooth=False)
    ),
    *binary("equal not_equal less less_equal greater greater_equal", smooth=False, kinds="fib"),
    *binary("logical_and logical_or logical_xor", smooth=False, kinds="bfi"),
    *binary("bitwise_and bitwise_or bitwise_xor", smooth=False, kinds="ib"),
    *binary("bitwise_left_shift bitwise_right_shift", smooth=False, kinds="i"),
    both("add-outer", lambda xp, a, b: xp.add(a, b), (4, 1), (3,)),
    same("pow-whole", lambda x: x**3, (9,)),
    same("pow-reflected", lambda x: 2**x, (9,), low=0.1),
    same("multiply-number", lambda x: 0.1 * x, (9,)),
    same(
        "operators",
        lambda x: 1 - 2 / (x**2 + 3) * +x + 7 // x - 7 % x,
        (6,),
        low=0.3,
        kinds="f",
        one_op=False,
    ),
    same(
        "operators-bits",
        lambda x: (1 << x) ^ (99 >> x) | 8 & ~x << 1,
        (9,),
        low=1,
        kinds="i",
        smooth=False,
    ),
    both("clip", lambda xp, x: xp.clip(x, -1, 0.5), (20,), **ONE),
    both("clip-tensors", lambda xp, *xs: xp.clip(*xs), (3, 7), (7,), (3, 1)),
    both("where", lambda xp, a, b: xp.where(a > 0, a, b), (3, 4), (4,), kinds="fib", **TWO),
    both("astype", lambda xp, x: xp.astype(x, xp.bool), (9,), smooth=False, kinds="fib", **ONE),
]
