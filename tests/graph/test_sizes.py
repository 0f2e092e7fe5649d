import itertools
import random

from singe.graph.sizes import greatest, is_at_most, is_static, least, value_at, variable

N, M = variable("n"), variable("m")


def test_arithmetic_gives_plain_numbers_where_variables_cancel():
    assert (N + 1) * (N - 1) - N * N == -1
    assert is_static(N - N, 0 // N) and not is_static(N // 2)


def test_floor_division_and_remainders_are_pythons():
    def formula(n, m):
        return -(-n // m) * m + (n - 7) % 4 + 100 // m

    for n, m in itertools.product(range(12), range(1, 5)):
        assert value_at({"n": n, "m": m}, formula(N, M)) == formula(n, m)


def random_formula(rng, depth, n, m):
    if not depth:
        return rng.choice([n, n, m, rng.randint(1, 9)])
    a, b = (random_formula(rng, rng.randrange(depth), n, m) for _ in range(2))
    k = rng.randint(2, 6)
    return rng.choice(
        [a + b, a - b, a * b, a // k, -(-a // k), a % k, a // m, least(a, b), greatest(a, b)]
    )


def test_what_is_proved_holds_at_every_point():
    def pair(seed, n, m):
        rng = random.Random(seed)
        return random_formula(rng, 4, n, m), random_formula(rng, 4, n, m)

    proved = [seed for seed in range(300) if is_at_most(*pair(seed, N, M))]
    assert len(proved) > 20
    for seed in proved:
        for n, m in itertools.product([1, 2, 3, 5, 12, 61], [1, 2, 7]):
            a, b = pair(seed, n, m)
            assert a <= b
            assert [value_at({"n": n, "m": m}, x) for x in pair(seed, N, M)] == [a, b]


def test_a_proof_through_nested_quotients_takes_one_step_for_each():
    size = N
    for _ in range(40):
        size = size * 9 // 10 + 1
    assert is_at_most(0, size) and is_at_most(size, N + 10)
