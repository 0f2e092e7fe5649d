"""Random bits in NumPy. Its own Philox is the 64-bit variant, which vectorises badly."""

import numpy as np

from singe.core.backend import Array
from singe.core.philox import KEY_STEPS, MULTIPLIERS, ROUNDS

_WORD = 0xFFFFFFFF


def random_bits(seed: int, draw: int, count: int) -> Array:
    blocks = np.arange(-(-count // 4), dtype=np.uint64)
    words = [
        blocks & _WORD,
        blocks >> 32,
        np.full_like(blocks, draw & _WORD),
        np.full_like(blocks, (draw >> 32) & _WORD),
    ]
    words = philox(words, [seed & _WORD, (seed >> 32) & _WORD])
    return np.stack(words, axis=1).astype(np.uint32).view(np.int32).reshape(-1)[:count]


def philox(words: list[Array], key: list[int]) -> list[Array]:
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
