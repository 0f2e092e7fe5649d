import numpy as np
from support.gradients import assert_gradients, derivative_of

import singe


def test_slices_that_overlap_repeat_and_leave_gaps(mode):
    def function(x):
        parts = [x[:, 4], x[:, 1], x[:, 1], x[:, 0:2], x[1], x[::-1, 3], x[:, 2:2], x[0, 5], x]
        return singe.concat([part * (n + 1) for n, part in enumerate(parts)], axis=None)

    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(2, 7))]
    assert_gradients(function, arrays, rng, mode.wrap)
    assert_gradients(derivative_of(function, rng), arrays, rng)


def test_a_loop_over_an_axis_pads_nothing():
    def gradient(x):
        x = x.require_grad()
        state = singe.zeros((4, 32))
        for time in range(100):
            state = (state + x[:, time]).tanh()
        return singe.grad(state.sum(), x)

    arena = singe.jit(gradient).explain(singe.ones((4, 100, 32))).split("arena ")[1].split()
    assert arena[1] == "KiB"
    assert float(arena[0]) <= 2 * 50  # the states, each kept once; x itself is 50 KiB
