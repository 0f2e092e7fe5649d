"""The arena, the order of guards, and the inputs that outputs may overwrite."""

from support.passes import printed, text

import singe


def test_a_dead_buffer_s_place_is_used_again():
    after = printed(lambda x, w: x @ w @ w @ w @ w, (4, 16), (16, 16))
    assert after["plan memory"] == text("""
        b0 <- in0, in1 in 1 tasks
        b1 <- b0, in1 in 1 tasks
        b2 <- b1, in1 in 1 tasks
        out0 <- b2, in1 in 1 tasks
        arena of 512 bytes: b0 at 0, b1 at 256, b2 at 0
    """)


def test_an_output_may_overwrite_what_its_own_turn_reads():
    after = printed(lambda p, g: p - 0.1 * g, (100,), (100,))
    assert after["plan memory"] == text("""
        out0 <- in0, in1 in 1 tasks
        arena of 0 bytes: empty
        out0 may overwrite in0
    """)


def test_an_output_may_not_overwrite_what_another_turn_reads():
    after = printed(lambda x: x[::-1] * 2, (100,))
    assert after["plan memory"] == text("""
        out0 <- in0 in 1 tasks
        arena of 0 bytes: empty
    """)


def test_a_product_may_not_overwrite_its_operand():
    after = printed(lambda x: x @ x, (16, 16))
    assert after["plan memory"] == text("""
        out0 <- in0 in 1 tasks
        arena of 0 bytes: empty
    """)


def test_a_guard_runs_before_anything_is_overwritten():
    after = printed(lambda x, i: (x * 2, singe.take(x, i)), (100,), ((3,), singe.int64))
    assert after["plan memory"] == text("""
        b1, b3, out1 <- in1, in0 in 1 tasks
        stop if b3
        out0 <- in0 in 1 tasks
        arena of 128 bytes: b1 at 0, b3 at 64
        out0 may overwrite in0
    """)


def test_large_work_is_cut_into_tasks():
    after = printed(lambda x: x.exp(), (1000, 100))
    assert after["plan memory"] == text("""
        out0 <- in0 in 37 tasks
        arena of 0 bytes: empty
        out0 may overwrite in0
    """)
