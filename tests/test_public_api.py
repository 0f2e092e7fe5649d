from support import public_api


def test_public_names_and_signatures_are_the_listed_ones():
    """A line may be added or gain optional arguments. Any other change breaks users' programs."""
    assert public_api.lines() == public_api.LISTING.read_text().splitlines()
