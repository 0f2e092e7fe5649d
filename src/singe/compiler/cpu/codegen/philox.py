"""Random bits in a kernel, the same as the `numpy` device's."""

from __future__ import annotations

from singe.compiler.cpu.codegen.builder import Builder, like, vector, width_of
from singe.compiler.cpu.codegen.scalars import I32, POINTER, Value
from singe.core.philox import KEY_STEPS, MULTIPLIERS, ROUNDS

_WORD = 0xFFFFFFFF


def random_bits(b: Builder, seed: Value, draw: Value, positions: Value) -> Value:
    """The words at these positions. Each lane computes a block of four, and takes one."""
    ir, words = b.ir, _words(b, seed, draw, positions)
    wanted, result = ir.and_(positions, like(positions, 3)), words[0]
    for number in range(1, 4):
        result = ir.select(
            ir.icmp_signed("==", wanted, like(wanted, number)), words[number], result
        )
    return result


def run_of_bits(b: Builder, seed: Value, draw: Value, positions: Value, is_aligned: bool) -> Value:
    """The words at consecutive positions, of one stream. `is_aligned`: the first begins a block."""
    width = width_of(positions)
    bits = _whole_blocks(b, seed, draw, b.shuffle(positions, range(0, width, 4)))
    if is_aligned:
        return bits
    last = _whole_blocks(b, seed, draw, b.shuffle(positions, [width - 1]))
    memory = b.entry.alloca(I32, width + 4)
    memory.type = POINTER
    b.store(memory, bits, width)
    b.store(b.at(memory, I32, width), last, 4)
    skipped = b.ir.and_(b.lane(positions, 0), b.value(3))
    return b.load(b.at(memory, I32, skipped), I32, width, width)


def _whole_blocks(b: Builder, seed: Value, draw: Value, positions: Value) -> Value:
    """All four words of the block that each position lies in."""
    count, words = width_of(positions), _words(b, seed, draw, positions)
    low, high = (b.shuffle(words[n], range(2 * count), words[n + 1]) for n in (0, 2))
    return b.shuffle(low, (lane % 4 * count + lane // 4 for lane in range(4 * count)), high)


def _words(b: Builder, seed: Value, draw: Value, positions: Value) -> list[Value]:
    blocks = _encrypt(b, seed, draw, b.ir.lshr(positions, like(positions, 2)))
    return [b.ir.trunc(word, vector(I32, width_of(positions))) for word in blocks]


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
