"""The gauges, with a clock and an NVIDIA driver of the tests' own."""

import logging
import mmap
import sys
from types import SimpleNamespace

import numpy as np
import pynvml
import pytest

import singe
from singe import data, nn, optim, train
from singe.train.metrics import gauges


def failing(code):
    def call(*_arguments):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture
def driver(monkeypatch):
    """Two GPUs. Only calls that pynvml has can be replaced, so the names are checked too."""

    def replace(**calls):
        for name, call in calls.items():
            monkeypatch.setattr(pynvml, name, call)

    def handle(index):
        return f"gpu{index}" if index < 2 else failing(pynvml.NVML_ERROR_INVALID_ARGUMENT)()

    replace(
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByIndex=handle,
        nvmlDeviceGetUtilizationRates=lambda h: pynvml.c_nvmlUtilization_t(gpu=10 + int(h[-1])),
        nvmlDeviceGetMemoryInfo=lambda _: pynvml.c_nvmlMemory_t(total=800, used=300),
    )
    return replace


def test_cpu_usage_is_cpu_time_over_time(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now, process_time=lambda: used)
    monkeypatch.setattr(gauges, "time", clock)
    now, used = 10.0, 1.0
    gauge = gauges.CpuUsage()
    assert gauge.read() == {}
    now, used = 12.0, 4.0
    assert gauge.read() == {"cpu_percent": 150}
    now, used = 12.001, 4.016  # too soon to tell
    assert gauge.read() == {"cpu_percent": 150}


@pytest.mark.skipif(sys.platform == "darwin", reason="there it is the peak")
def test_memory_usage_follows_an_allocation():
    gauge = gauges.MemoryUsage()
    before = gauge.read()["memory_bytes"]
    # New pages: malloc may hand out memory that earlier tests left resident.
    held = np.frombuffer(mmap.mmap(-1, 2**26), np.uint8)
    held.fill(1)
    assert gauge.read()["memory_bytes"] - before == pytest.approx(held.nbytes, rel=0.25)


def test_a_gpu_is_read(driver):
    gauge = gauges.GpuUsage(1)
    expected = {"gpu_percent": 11, "gpu_memory_bytes": 300, "gpu_memory_total_bytes": 800}
    assert (gauge.read(), gauge.notice) == (expected, None)


def test_a_gpu_that_reports_no_use_still_reports_memory(driver):
    driver(nvmlDeviceGetUtilizationRates=failing(pynvml.NVML_ERROR_NOT_SUPPORTED))
    assert list(gauges.GpuUsage().read()) == ["gpu_memory_bytes", "gpu_memory_total_bytes"]


@pytest.mark.parametrize("lack", ["package", "driver", "index", "answer"])
def test_no_gpu_is_said_once_and_quietly(lack, driver, monkeypatch, caplog, capsys):
    lost = failing(pynvml.NVML_ERROR_GPU_IS_LOST)
    if lack == "package":
        monkeypatch.setitem(sys.modules, "pynvml", None)
    elif lack == "driver":
        driver(nvmlInit=failing(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    elif lack == "answer":
        driver(nvmlDeviceGetUtilizationRates=lost, nvmlDeviceGetMemoryInfo=lost)
    gauge = gauges.GpuUsage(2 if lack == "index" else 0)
    with caplog.at_level(logging.INFO, "singe"):
        assert [gauge.read(), gauge.read()] == [{}, {}]
    assert [(r.levelname, r.message) for r in caplog.records] == [("INFO", gauge.notice)]
    reason = {"package": "nvidia extra", "answer": "does not answer"}.get(lack, "was not found")
    assert reason in gauge.notice
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("index", [0, 2])
def test_a_learner_takes_the_gauge_among_its_metrics(index, driver, tmp_path, capsys):
    loader = data.DataLoader(data.ArrayDataset(np.ones((2, 1)), np.ones((2, 1))))
    options = {"metrics": [train.GpuUsage(index)], "directory": tmp_path, "jit": False}
    learner = train.Learner(nn.Linear(1, 1), optim.SGD(lr=0.1), step=train.regress, **options)
    learner.fit(loader)
    assert list(learner.history[0]) == ["epoch", "train/loss"]
    assert ("gpu_percent" in (tmp_path / "metrics.jsonl").read_text()) == (index == 0)
    assert capsys.readouterr().out.count("No GPU readings") == (index == 2)


def test_a_wrong_index_is_refused():
    with pytest.raises(singe.SingeError, match="index must be at least 0"):
        gauges.GpuUsage(-1)
