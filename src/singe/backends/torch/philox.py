"""Random bits, computed on the device. Each 32-bit word is held in an int64."""

import math

import torch

from singe.core.ops import Shape
from singe.core.philox import KEY_STEPS, MULTIPLIERS, ROUNDS

_WORD = 0xFFFFFFFF


def random_bits(seed: torch.Tensor, draw: torch.Tensor, shape: Shape) -> torch.Tensor:
    count, seed, draw = math.prod(shape[seed.ndim :]), seed[..., None], draw[..., None]
    blocks = torch.arange(-(-count // 4), device=seed.device)
    words, key = [*_halves(blocks), *_halves(draw)], _halves(seed)
    for _ in range(ROUNDS):
        # A product may wrap round to a negative number, but it has the right 64 bits.
        first_low, first_high = _halves(words[0] * MULTIPLIERS[0])
        second_low, second_high = _halves(words[2] * MULTIPLIERS[1])
        words = [
            second_high ^ words[1] ^ key[0],
            second_low,
            first_high ^ words[3] ^ key[1],
            first_low,
        ]
        key = [(word + step) & _WORD for word, step in zip(key, KEY_STEPS, strict=True)]
    return torch.stack(words, dim=-1).to(torch.int32).flatten(-2)[..., :count].reshape(shape)


def _halves(number: torch.Tensor) -> list[torch.Tensor]:
    """The low word and the high word."""
    return [number & _WORD, (number >> 32) & _WORD]
