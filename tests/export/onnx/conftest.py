import pytest
from export.onnx.exported import Exported

import singe


@pytest.fixture(autouse=True)
def _uncompiled(_fresh_state):
    """The expected values come from the reference device, which has nothing to compile."""
    singe.set_default_device("numpy")


@pytest.fixture
def exported(tmp_path):
    return lambda model, *examples, **options: Exported(
        model, tmp_path / "model.onnx", *examples, **options
    )
