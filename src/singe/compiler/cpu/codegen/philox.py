"""Random bits in a kernel, the same as the `numpy` device's."""

from __future__ import annotations

from singe.compiler.cpu.codegen.builder import Builder, like, vector, width_of
from singe.compiler.cpu.codegen.scalars import I32, Value
from singe.core.philox import KEY_STEPS, MULTIPLIERS, ROUNDS

_WORD = 0xFFFFFFFF


def random_bits(b: Builder, seed: Value, draw: Value, positions: Value, in_fours: bool) -> Value:
    """The words at these positions. `in_fours`: each four lanes are one whole block, in order."""
    ir, width = b.ir, width_of(positions)
    firsts = b.shuffle(positions, range(0, width, 4)) if in_fours else positions
    count = width_of(firsts)
    blocks = _encrypt(b, seed, draw, ir.lshr(firsts, like(firsts, 2)))
    words = [ir.trunc(word, vector(I32, count)) for word in blocks]
    if in_fours:
        low, high = (b.shuffle(words[n], range(2 * count), words[n + 1]) for n in (0, 2))
        return b.shuffle(low, (lane % 4 * count + lane // 4 for lane in range(width)), high)
    wanted, result = ir.and_(positions, like(positions, 3)), words[0]
    for number in range(1, 4):
        result = ir.select(
            ir.icmp_signed("==", wanted, like(wanted, number)), words[number], result
        )
    return result


def _encrypt(b: Builder, seed: Value, draw: Value, blocks: Value) -> list[Value]:
    """Words are the low halves of 64-bit lanes, where one instruction gives a whole product."""
    ir, width = b.ir, width_of(blocks)

    def high(value: Value) -> Value:
        return ir.lshr(value, like(value, 32))

    words = [blocks, high(blocks), b.splat(draw, width), b.splat(high(draw), width)]
    for round_ in range(ROUNDS):
        keys = [
            b.splat(ir.add(key, like(key, round_ * step)), width)
            for key, step in zip((seed, high(seed)), KEY_STEPS, strict=True)
        ]
        first, second = (
            ir.mul(ir.and_(word, like(word, _WORD)), like(word, multiplier))
            for word, multiplier in zip(words[::2], MULTIPLIERS, strict=True)
        )
        words = [
            ir.xor(high(second), ir.xor(words[1], keys[0])),
            second,
            ir.xor(high(first), ir.xor(words[3], keys[1])),
            first,
        ]
    return words
