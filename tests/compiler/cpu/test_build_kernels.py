"""From groups to kernels, and packing a matrix once for several products."""

from support.passes import printed, text

from singe import nn


def test_values_that_stay_in_a_kernel_lose_their_buffers():
    after = printed(nn.softmax, (20, 100))
    assert after["build kernels"] == text("""
        out0 <- in0 | reduce 20x[100]: 2 load, 2 reduce, 1 subtract, 1 exp, 2 store, 1 divide
    """)


def test_a_product_has_its_epilogue():
    after = printed(lambda a, b, c: (a @ b + c).tanh(), (24, 3), (3, 16), (16,))
    assert after["build kernels"] == text("""
        out0 <- in0, in1, in2 | product 24x16x[3] in tiles of 6x16: 1 load, 1 add, 1 tanh, 1 store
    """)


def test_a_left_operand_that_is_packed_gets_tall_tiles():
    """More than eight strips side by side would evict each other while they are filled."""
    in_place = printed(lambda a, b: a @ b, (256, 256), (256, 384))
    packed = printed(lambda a, b: a.T @ b, (256, 256), (256, 384))
    assert "tiles of 4x24" in in_place["build kernels"]
    assert "tiles of 6x16" in packed["build kernels"]


def test_a_long_sum_is_split_and_then_finished():
    after = printed(lambda x: x.sum(), (100_000,))
    assert after["build kernels"] == text("""
        b1 <- in0 | reduce [100000]: 1 load, 1 reduce, 1 store
        out0 <- b1 | reduce [12]: 1 load, 1 reduce, 1 store
    """)


def test_a_matrix_of_three_products_is_packed_once():
    after = printed(lambda x, w: x @ w.T @ w.T @ w.T, (24, 32), (32, 32))
    assert after["prepack"] == text("""
        b3 <- in1 | pack 32x32
        b0 <- in0, b3 | product 24x32x[32] in tiles of 6x16: 1 store
        b1 <- b0, b3 | product 24x32x[32] in tiles of 6x16: 1 store
        out0 <- b1, b3 | product 24x32x[32] in tiles of 6x16: 1 store
    """)


def test_a_matrix_of_two_products_is_not():
    after = printed(lambda x, w: x @ w.T @ w.T, (24, 32), (32, 32))
    assert after["prepack"] == text("""
        b0 <- in0, in1 | product 24x32x[32] in tiles of 6x16: 1 store
        out0 <- b0, in1 | product 24x32x[32] in tiles of 6x16: 1 store
    """)
