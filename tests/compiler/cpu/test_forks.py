"""Independent small kernels run side by side."""

import itertools

import numpy as np
from support.passes import results

import singe
from singe.compiler.cpu import forks, plan

SQUARE = (64, 64)


def chain(x, w):
    return ((x @ w).tanh() @ w).tanh()


def strands(found):
    return [[end - start for start, end in itertools.pairwise(fork)] for fork in found.forks]


def test_two_chains_get_a_strand_each_and_their_join_waits():
    found = results(lambda x, v, w: chain(x, v) @ chain(x, w), *[SQUARE] * 3)["plan memory"]
    assert (strands(found), len(found.schedule)) == ([[2, 2]], 5)
    assert len(set(found.arena.offsets.values())) == 4


def test_one_chain_and_large_kernels_share_their_tasks_as_usual():
    assert not results(chain, SQUARE, SQUARE)["plan memory"].forks
    pair = results(lambda x, v, w: (chain(x, v), chain(x, w)), *[(512, 512)] * 3)
    assert not pair["plan memory"].forks


def test_an_update_in_place_stays_with_the_other_readers_of_its_input():
    def function(x, y, w):
        return chain(x, w), w - chain(y, y)

    found = results(function, *[SQUARE] * 3)["plan memory"]
    assert found.overwritable == {1: 2}
    assert all(fork[-1] < len(found.schedule) for fork in found.forks)
    assert plan.written_by(found.schedule[-1]) == [found.outputs[1]]


def test_a_brief_program_wakes_no_thread():
    found = results(lambda x, w: (x @ w, x.T @ w), (16, 16), (16, 16))["plan memory"]
    assert forks.is_brief(found.schedule)
    assert not found.forks


def test_strands_give_the_bits_of_separate_programs():
    x, *weights = singe.random.normal((5, *SQUARE)) / 8
    together = singe.jit(lambda x, weights: [chain(x, w) for w in weights])
    expected = [singe.jit(chain)(x, w).numpy() for w in weights]
    for _ in range(200):
        np.testing.assert_array_equal([y.numpy() for y in together(x, weights)], expected)
