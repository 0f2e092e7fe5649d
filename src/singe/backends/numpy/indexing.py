"""Reading and writing at indices along one axis."""

import numpy as np

from singe.core.backend import Array
from singe.core.ops import Shape


def gather(x: Array, index: Array, shape: Shape, axis: int) -> Array:
    if index.size == index.shape[axis] == shape[axis]:  # whole slices, which is much faster
        return x.take(index.reshape(-1), axis)
    return np.take_along_axis(x, index, axis)


def scatter(*operands: Array, axis: int, add: bool) -> Array:
    base, index, values = operands
    if not values.size:
        return base
    result = np.array(base, order="C")
    grid = np.indices(values.shape, sparse=True)
    places = np.ravel_multi_index(
        (*grid[:axis], np.broadcast_to(index, values.shape), *grid[axis + 1 :]), base.shape
    )
    if add:
        np.add.at(result.reshape(-1), places.reshape(-1), values.reshape(-1))
    else:
        result.put(places, values)  # which writes in order
    return result
