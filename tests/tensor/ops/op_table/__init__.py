"""The one table of ops, by family."""

from . import elementwise, indexing, layers, products, reductions, shapes

CASES = [
    case
    for family in (elementwise, shapes, reductions, indexing, products, layers)
    for case in family.CASES
]
