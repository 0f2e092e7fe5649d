import itertools

from singe.graph.sizes import is_static, value_at, variable

N, M = variable("n"), variable("m")


def test_arithmetic_gives_plain_numbers_where_variables_cancel():
    assert (N + 1) * (N - 1) - N * N == -1
    assert is_static(N - N, 0 // N) and not is_static(N // 2)


def test_floor_division_and_remainders_are_pythons():
    def formula(n, m):
        return -(-n // m) * m + (n - 7) % 4 + 100 // m

    for n, m in itertools.product(range(12), range(1, 5)):
        assert value_at({"n": n, "m": m}, formula(N, M)) == formula(n, m)
