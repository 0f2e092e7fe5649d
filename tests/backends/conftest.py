import pytest

import singe
from singe.backends import devices


@pytest.fixture(params=["torch", "torch:cuda:0", "torch:mps"])
def backend(request):
    """Each PyTorch device that this machine has."""
    if request.param not in singe.devices():
        pytest.skip(f"there is no {request.param}")
    return devices.backend_of(request.param)
