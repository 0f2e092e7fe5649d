import operator

from support.cases import both, same


def einsum(subscripts, *shapes, **options):
    # With infinities the result depends on the order of the sums and products.
    return both(
        f"einsum-{subscripts}",
        lambda xp, *xs: xp.einsum(subscripts, *xs),
        *shapes,
        special=False,
        **options,
    )


CASES = [
    same("matmul", operator.matmul, (5, 3), (3, 9), edges=([(2, 0), (0, 3)], [(0, 2), (2, 3)])),
    same("matmul-batches", operator.matmul, (2, 1, 3, 4), (3, 4, 2)),
    same("matmul-vectors", lambda v, m: [v @ m, m @ v, v @ v], (3,), (3, 3)),
    same("matmul-transposed", lambda a, b: (a.mT @ b.mT).mT, (3, 5), (4, 3)),
    both(
        "tensordot",
        lambda xp, a, b: xp.tensordot(a, b),
        (2, 3, 2),
        (3, 2, 4),
        edges=([(2, 0), (2, 0)],),
    ),
    both(
        "tensordot-outer",
        lambda xp, a, b: xp.tensordot(a, b, axes=0),
        (2,),
        (3,),
        edges=([(), ()],),
    ),
    both(
        "tensordot-pairs",
        lambda xp, a, b: xp.tensordot(a, b, axes=([2, 0], [0, -1])),
        (2, 3, 4),
        (4, 1, 2),
    ),
    both("vecdot", lambda xp, a, b: xp.vecdot(a, b), (2, 1, 5), (3, 5), edges=([(2, 0), (0,)],)),
    both("vecdot-axis", lambda xp, a, b: xp.vecdot(a, b, axis=-2), (3, 2), (3, 1)),
    einsum("bhqd,bhkd->bhqk", (2, 2, 3, 2), (2, 2, 4, 2), edges=([(0, 1, 2, 2), (1, 1, 2, 2)],)),
    einsum("ja,Bj", (3, 2), (4, 3), edges=([(0, 2), (3, 0)],)),
    einsum("...ij, ...j -> ...i", (2, 1, 3, 4), (3, 4)),
    einsum("i...,i", (3, 2, 2), (1,)),
    einsum("iji->ji", (3, 2, 3)),
    einsum("iii", (3, 3, 3), edges=([(0, 0, 0)],)),
    einsum("i,,j->ji", (2,), (), (3,)),
    einsum("ab,cd,bc,de->ea", (2, 3), (4, 2), (3, 4), (2, 3)),
    einsum("ij,ik,il->i", (2, 3), (2, 2), (2, 4)),
]
