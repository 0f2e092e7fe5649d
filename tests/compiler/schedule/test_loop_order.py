"""Which nodes get a buffer, and the order of each one's loops."""

from support.passes import printed, text

import singe


def test_a_chain_is_one_stage():
    after = printed(lambda x: (x.exp() + 1).tanh(), (100,))
    assert after["stage"] == "s0: out0[100:1] = tanh(add(exp(in0[100:1]), 1))"


def test_a_cheap_value_is_recomputed_for_each_reader():
    after = printed(lambda x: ((x + 1).sum(), (x + 1).max()), (100,))
    assert after["stage"] == text("""
        s0: b0[100:0] add= add(in0[100:1], 1)
        s1: out0[] = b0[]
        s2: b1[100:0] maximum= add(in0[100:1], 1)
        s3: out1[] = b1[]
    """)


def test_a_costly_value_is_stored_for_its_readers():
    after = printed(lambda x: (x.exp().sum(), x.exp().max()), (100,))
    assert after["stage"] == text("""
        s0: b0[100:1] = exp(in0[100:1])
        s1: b1[100:0] add= b0[100:1]
        s2: out0[] = b1[]
        s3: b2[100:0] maximum= b0[100:1]
        s4: out1[] = b2[]
    """)


def test_a_costly_value_is_stored_before_a_broadcast():
    after = printed(lambda x, y: x * y.exp(), (20, 10), (10,))
    assert after["stage"] == text("""
        s0: b0[10:1] = exp(in1[10:1])
        s1: out0[200:1] = multiply(in0[200:1], b0[20:0 10:1])
    """)


def test_loops_follow_the_operand_in_memory():
    after = printed(lambda x: x.T.sum(1), (20, 10))
    assert after["stage"] == text("""
        s0: b0[20:0 10:1] add= in0[200:1]
        s1: out0[10:1] = b0[10:1]
    """)


def test_an_output_is_row_major():
    after = printed(lambda x: x.T.exp(), (20, 10))
    assert after["stage"] == "s0: out0[200:1] = exp(in0[10:1 20:10])"


def test_a_product_reads_a_transposed_operand_in_place():
    after = printed(lambda a, b: a @ b.T, (2, 3), (4, 3))
    assert after["stage"] == text("""
        s0: b0[8:1] = product(in0[2:3 4:0], in1[2:0 4:3], sum 3:1:1)
        s1: out0[8:1] = b0[8:1]
    """)


def test_a_long_sum_with_few_results_is_cut_into_parts():
    after = printed(lambda a, b: a @ b, (2, 2048), (2048, 4))
    assert after["stage"] == text("""
        s0: b0[32:1] = product(in0[4:512 2:2048 4:0], in1[4:2048 2:0 4:1], sum 512:1:4)
        s1: b1[4:0 8:1] add= b0[32:1]
        s2: out0[8:1] = b1[8:1]
    """)


def test_a_running_sum_gets_its_operand_row_major():
    after = printed(lambda x: singe.cumulative_sum(x.T, axis=1), (2, 3))
    assert after["stage"] == text("""
        s0: b0[6:1] = in0[3:1 2:3]
        s1: out0 = cumulative_sum(b0)
    """)
