import collections
import os
import signal
import zlib

import pytest
from support import optional
from support.modes import MODES

import singe
from singe.backends import devices
from singe.compiler import pipeline
from singe.compiler.cpu import target
from singe.compiler.verify import verify_pass

if optional.HAS_TORCH:
    # Tests run side by side, and PyTorch's idle threads would spin on the other workers' cores.
    optional.torch.set_num_threads(1)
pipeline.observers.append(verify_pass)
# A shell's background jobs ignore Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--cases", type=int, metavar="N", help="run at most N cases of each parametrized test"
    )


def pytest_collection_modifyitems(config, items):
    """The cases are picked by a hash of their names, so every run picks the same."""
    if most := config.getoption("cases"):
        by_test = collections.defaultdict(list)
        for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
            by_test[item.nodeid.partition("[")[0]].append(item)
        dropped = {item for cases in by_test.values() for item in cases[most:]}
        config.hook.pytest_deselected(items=list(dropped))
        items[:] = [item for item in items if item not in dropped]


def _skipped_if_a_package_is_missing(report):
    for name in optional.MISSING:
        if report.failed and f"No module named '{name}'" in report.longreprtext:
            report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"needs {name}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skipped_if_a_package_is_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skipped_if_a_package_is_missing((yield))


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """One for all of pytest's workers."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session", autouse=True)
def _private_cache(shared_folder):
    """Tests compile from nothing, and leave the user's cache and default device alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SINGE_CACHE", str(shared_folder / "cache"))
        patch.delenv("SINGE_DEVICE", raising=False)
        patch.delenv("SINGE_BFLOAT16", raising=False)
        yield


@pytest.fixture(autouse=True)
def _fresh_state(monkeypatch):
    monkeypatch.setattr(devices, "_default", None)
    singe.set_default_dtype(singe.float32)
    singe.seed(0)


@pytest.fixture(params=MODES, ids=str)
def mode(request):
    """Each device, compiled and not, as the default device."""
    singe.set_default_device(request.param.device)
    return request.param


@pytest.fixture(params=[4, 8, 16], ids="{}-lanes".format)
def lanes(request, monkeypatch):
    """Code for NEON's, AVX2's and AVX-512's vectors. LLVM splits those that this CPU lacks."""
    registers = 16 if request.param == 8 else 32
    chosen = target.host()._replace(lanes=request.param, registers=registers)
    monkeypatch.setattr(devices.backend_of("cpu"), "target", chosen)
    return request.param
