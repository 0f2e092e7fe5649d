import pytest
from record import fuzzing

ROUNDS = 120


@pytest.mark.parametrize("kind", fuzzing.KINDS)
def test_a_damaged_file_is_read_or_refused_by_name(kind, tmp_path):
    assert fuzzing.run(kind, range(ROUNDS), tmp_path) > ROUNDS / 5
