"""Lowering primitives to flat nodes, and the rules that simplify those."""

from support.passes import printed, text

import singe
from singe import nn


def test_a_reshape_is_nothing():
    after = printed(lambda x: x.reshape(3, 2).exp(), (2, 3))
    assert after["lower"] == text("""
        in0: float32[2, 3]
        v0: float32[6] = exp(in0)
        return v0
    """)


def test_a_broadcast_is_a_view_with_a_stride_of_zero():
    after = printed(lambda x, y: x + y, (2, 3), (3,))
    assert after["lower"] == text("""
        in0: float32[2, 3]
        in1: float32[3]
        v0: float32[6] = view(in1, [2:0 3:1])
        v1: float32[6] = add(in0, v0)
        return v1
    """)


def test_a_slice_of_a_transpose_is_one_view():
    after = printed(lambda x: x.T[1:, ::-1].exp(), (2, 3))
    assert after["lower"] == text("""
        in0: float32[2, 3]
        v0: float32[4] = view(in0, [2:1 2:-3]+4)
        v1: float32[4] = exp(v0)
        return v1
    """)


def test_two_transposes_cancel():
    after = printed(lambda x: x.T.T.exp(), (2, 3))
    assert after["lower"] == text("""
        in0: float32[2, 3]
        v0: float32[6] = exp(in0)
        return v0
    """)


def test_equal_nodes_are_merged_and_unused_ones_dropped():
    after = printed(lambda x: [x.log(), x.exp() + x.exp()][1], (4,))
    assert after["lower"] == text("""
        in0: float32[4]
        v0: float32[4] = exp(in0)
        v1: float32[4] = add(v0, v0)
        return v1
    """)


def test_constants_are_folded():
    after = printed(lambda x: x + singe.ones(4) * 2 / 8, (4,))
    assert after["lower"] == text("""
        in0: float32[4]
        v0: float32[4] = full(0.25)
        v1: float32[4] = add(in0, v0)
        return v1
    """)


def test_a_factor_of_one_goes_but_zero_stays_for_nan():
    after = printed(lambda x: x * 1 * 0, (4,))
    assert after["lower"] == text("""
        in0: float32[4]
        v0: float32[4] = full(0)
        v1: float32[4] = multiply(in0, v0)
        return v1
    """)


def test_work_is_done_before_a_broadcast():
    after = printed(lambda x: singe.broadcast_to(x, (5, 3)).exp(), (3,))
    assert after["lower"] == text("""
        in0: float32[3]
        v0: float32[3] = exp(in0)
        v1: float32[15] = view(v0, [5:0 3:1])
        return v1
    """)


def test_a_sum_of_nothing_is_a_constant():
    after = printed(lambda x: x.sum(0), (0, 3))
    assert after["lower"] == text("""
        in0: float32[0, 3]
        v0: float32[3] = full(0)
        return v0
    """)


def test_a_reduction_maps_positions_to_results():
    after = printed(lambda x: x.max(1), (2, 3, 4))
    assert after["lower"] == text("""
        in0: float32[2, 3, 4]
        v0: float32[8] = reduce(in0, join=maximum, kept=[2:4 3:0 4:1])
        return v0
    """)


def test_a_matmul_is_a_contraction():
    after = printed(lambda a, b: a @ b, (2, 3), (3, 4))
    assert after["lower"] == text("""
        in0: float32[2, 3]
        in1: float32[3, 4]
        v0: float32[8] = contract(in0, in1, 2x4x[3], [2:3 4:0 3:1], [2:0 4:1 3:4])
        return v0
    """)


def test_a_product_that_is_only_read_transposed_is_computed_so():
    after = printed(lambda a, b: (a @ b).T.exp(), (2, 3), (3, 4))
    assert after["lower"] == text("""
        in0: float32[2, 3]
        in1: float32[3, 4]
        v0: float32[8] = contract(in1, in0, 4x2x[3], [4:1 2:0 3:4], [4:0 6:1])
        v1: float32[8] = exp(v0)
        return v1
    """)


def test_a_matrix_times_a_vector_is_a_reduction():
    after = printed(lambda a, b: a @ b, (2, 3), (3, 1))
    assert after["lower"] == text("""
        in0: float32[2, 3]
        in1: float32[3, 1]
        v0: float32[6] = view(in1, [2:0 3:1])
        v1: float32[6] = multiply(in0, v0)
        v2: float32[2] = reduce(v1, join=add, kept=[2:1 3:0])
        return v2
    """)


def test_half_types_are_multiplied_in_float32():
    after = printed(lambda a: a @ a, ((2, 2), singe.float16))
    assert after["lower"] == text("""
        in0: float16[2, 2]
        v0: float32[4] = cast(in0)
        v1: float32[4] = contract(v0, v0, 2x2x[2], [2:2 2:0 2:1], [2:0 2:1 2:2])
        v2: float16[4] = cast(v1)
        return v2
    """)


def test_a_convolution_is_a_contraction_with_its_channels_last():
    after = printed(nn.conv1d, (1, 2, 9), (4, 2, 3))
    assert after["lower"] == text("""
        in0: float32[1, 2, 9]
        in1: float32[4, 2, 3]
        v0: float32[28] = contract(in0, in1, 7x4x[3]x[2], [7:1 4:0 3:1 2:9], [7:0 4:6 3:1 2:3])
        v1: float32[28] = view(v0, [4:1 7:4])
        return v1
    """)


def test_a_concatenation_is_assembled():
    after = printed(lambda a, b: singe.concat([a, b], axis=1), (2, 1), (2, 2))
    assert after["lower"] == text("""
        in0: float32[2, 1]
        in1: float32[2, 2]
        v0: float32[6] = assemble(in0, in1, places=([2:3], [2:3 2:1]+1), shape=(2, 3))
        return v0
    """)
