import pytest
from support import random_graphs


@pytest.mark.parametrize("seed", range(40))
def test_compiled_equals_uncompiled(seed, lanes):
    random_graphs.check(1000 * lanes + seed)
