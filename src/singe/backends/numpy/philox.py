"""Random bits in NumPy. Its own Philox is the 64-bit variant, which vectorises badly."""

import math

import numpy as np

from singe.core.backend import Array
from singe.core.ops import Shape
from singe.core.philox import KEY_STEPS, MULTIPLIERS, ROUNDS

_WORD = 0xFFFFFFFF


def random_bits(seed: Array, draw: Array, shape: Shape) -> Array:
    count = math.prod(shape[seed.ndim :])
    blocks = np.arange(-(-count // 4), dtype=np.uint64)
    seed, draw = (x.astype(np.uint64)[..., None] for x in (seed, draw))
    counters = [blocks & _WORD, blocks >> 32, draw & _WORD, draw >> 32]
    words = np.stack(philox(counters, [seed & _WORD, seed >> 32]), axis=-1, dtype=np.uint32)
    rows = words.view(np.int32).reshape(*seed.shape[:-1], 4 * len(blocks))
    return rows[..., :count].reshape(shape)


def philox(words: list[Array], key: list[Array]) -> list[Array]:
    """Encrypt counters, given as four uint64 arrays of 32-bit words."""
    for _ in range(ROUNDS):
        first, second = words[0] * MULTIPLIERS[0], words[2] * MULTIPLIERS[1]
        words = [
            (second >> 32) ^ words[1] ^ key[0],
            second & _WORD,
            (first >> 32) ^ words[3] ^ key[1],
            first & _WORD,
        ]
        key = [(word + step) & _WORD for word, step in zip(key, KEY_STEPS, strict=True)]
    return words
