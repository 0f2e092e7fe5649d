"""Programs outside Python that some tests need, such as a C compiler."""

import os
import shutil

import pytest


def require(name):
    """The program's path. Without it the test is skipped, or fails where all tests must run."""
    path = shutil.which(name)
    if path is None:
        stop = pytest.fail if os.environ.get("SINGE_TESTS_NEED_PROGRAMS") else pytest.skip
        stop(f"{name} is not installed")
    return path
