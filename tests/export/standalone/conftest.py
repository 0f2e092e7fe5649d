import pytest
from support.standalone import InC, InNode

import singe


@pytest.fixture(autouse=True)
def _uncompiled(_fresh_state):
    """The expected values come from the reference device, which has nothing to compile."""
    singe.set_default_device("numpy")


@pytest.fixture(params=[InC, InNode], ids=["c", "node"])
def exported(request, tmp_path):
    return lambda model, *examples: request.param(model, tmp_path, *examples)
