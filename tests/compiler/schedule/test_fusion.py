"""Which stages share a loop."""

from support.passes import printed, text

import singe
from singe import nn


def test_a_softmax_is_one_group():
    after = printed(nn.softmax, (20, 100))
    assert after["stage"] == text("""
        s0: b0[20:1 100:0] maximum= in0[2000:1]
        s1: b1[2000:1] = exp(subtract(in0[2000:1], b0[20:1 100:0]))
        s2: b2[20:1 100:0] add= b1[2000:1]
        s3: out0[2000:1] = divide(b1[2000:1], b2[20:1 100:0])
    """)
    assert after["fuse"] == "s0 + s1 + s2 + s3"


def test_elementwise_work_joins_the_product_before_it():
    after = printed(lambda a, b, c: (a @ b + c).tanh(), (20, 3), (3, 16), (16,))
    assert after["stage"] == text("""
        s0: b0[320:1] = product(in0[20:3 16:0], in1[20:0 16:1], sum 3:1:16)
        s1: out0[320:1] = tanh(add(b0[320:1], in2[20:0 16:1]))
    """)
    assert after["fuse"] == "s0 + s1"


def test_a_reduction_does_not_join_a_product():
    after = printed(lambda a, b: (a @ b).sum(1), (20, 3), (3, 16))
    assert after["stage"] == text("""
        s0: b0[320:1] = product(in0[20:3 16:0], in1[20:0 16:1], sum 3:1:16)
        s1: b1[20:1 16:0] add= b0[320:1]
        s2: out0[20:1] = b1[20:1]
    """)
    assert after["fuse"] == text("""
        s0
        s1 + s2
    """)


def test_sums_down_the_same_columns_share_a_pass():
    after = printed(lambda x: (x.sum(0), (x * x).sum(0)), (20, 100))
    assert after["stage"] == text("""
        s0: b0[20:0 100:1] add= in0[2000:1]
        s1: out0[100:1] = b0[100:1]
        s2: b1[20:0 100:1] add= multiply(in0[2000:1], in0[2000:1])
        s3: out1[100:1] = b1[100:1]
    """)
    assert after["fuse"] == "s0 + s1 + s2 + s3"


def test_sums_along_different_axes_stay_apart():
    after = printed(lambda x: (x.sum(0), x.sum(1)), (20, 100))
    assert after["stage"] == text("""
        s0: b0[20:0 100:1] add= in0[2000:1]
        s1: out0[100:1] = b0[100:1]
        s2: b1[20:1 100:0] add= in0[2000:1]
        s3: out1[20:1] = b1[20:1]
    """)
    assert after["fuse"] == text("""
        s0 + s1
        s2 + s3
    """)


def test_a_read_of_another_turn_s_element_stays_apart():
    after = printed(lambda x: (y := x.exp()) + y[::-1], (100,))
    assert after["stage"] == text("""
        s0: b0[100:1] = exp(in0[100:1])
        s1: out0[100:1] = add(b0[100:1], b0[100:-1]+99)
    """)
    assert after["fuse"] == text("""
        s0
        s1
    """)


def test_a_loss_and_its_gradient_share_the_loop_of_their_softmax():
    def loss_and_gradient(x, labels):
        x = x.require_grad()
        loss = nn.cross_entropy(x, labels)
        return loss, loss.backward()[x]

    kernels = printed(loss_and_gradient, (300, 1000), ((300,), singe.int64))["build kernels"]
    (line,) = (line for line in kernels.splitlines() if "1000" in line)
    assert "3 reduce" in line
