"""Saving and loading hold the tensors once, and loading does work in proportion to their number."""

import sys
import tracemalloc

import numpy as np
import pytest
from record.samples import ENDINGS
from support.optional import torch

import singe

COUNT, SIZE = 16, 2**17
TOTAL = COUNT * SIZE * 4


def peak_of(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def write(path, arrays):
    if path.suffix in (".pt", ".pth"):
        tensors = [torch.from_numpy(array) for array in arrays]
        torch.save(tensors, path, _use_new_zipfile_serialization=path.suffix == ".pt")
    else:
        singe.save(arrays, path)


@pytest.mark.parametrize("ending", [".safetensors", ".json.gz", ".pt", ".pth"])
def test_loading_takes_little_more_than_the_tensors(tmp_path, ending):
    path = tmp_path / f"r{ending}"
    write(path, [np.ones(1, np.float32)])
    singe.load(path)  # for its imports
    # Small ints are no new Python objects, which would be slow to trace.
    write(path, [np.full((SIZE // 2, 2), n, np.int32).T for n in range(COUNT)])
    tensors = [singe.zeros((2, SIZE // 2), dtype=singe.float32)] * COUNT
    arrays = [np.zeros((2, SIZE // 2), np.int32)] * COUNT
    assert TOTAL < peak_of(lambda: singe.load(path)) < 1.25 * TOTAL
    assert TOTAL < peak_of(lambda: singe.load(path, like=tensors)) < 1.25 * TOTAL
    assert TOTAL < peak_of(lambda: singe.load(path, like=arrays)) < 1.25 * TOTAL


@pytest.mark.parametrize("ending", ENDINGS)
def test_saving_copies_no_tensor(tmp_path, ending):
    singe.save(singe.ones(1), tmp_path / f"r{ending}")
    x = singe.tensor(np.ones((SIZE, COUNT), np.int32)).T
    assert (
        peak_of(lambda: singe.save(x, tmp_path / f"r{ending}", int_dtype=singe.int64)) < TOTAL / 4
    )


def test_a_slice_does_not_keep_its_storage(tmp_path):
    torch.save(torch.ones(TOTAL // 4)[:3], tmp_path / "w.pt")
    tracemalloc.start()
    try:
        record = singe.load(tmp_path / "w.pt")
        assert tracemalloc.get_traced_memory()[0] < TOTAL / 4
    finally:
        tracemalloc.stop()
    assert record[""].tolist() == [1, 1, 1]


@pytest.mark.parametrize("ending", [".safetensors", ".json", ".pt"])
def test_ten_times_the_tensors_take_ten_times_the_lines(tmp_path, ending):
    def lines_run(count):
        def trace(*_):
            nonlocal lines
            lines += 1
            return trace

        path, lines = tmp_path / f"r{ending}", 0
        write(path, [np.ones(1, np.float32) for _ in range(count)])
        like = {f"layer{n}": singe.zeros(1) for n in range(count)}
        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            loaded = singe.load(path, like=like, rename={"^": "layer"})
        finally:
            sys.settrace(previous)
        assert len(loaded) == count
        return lines

    lines_run(1)  # for its imports
    assert lines_run(300) < 11 * lines_run(30)
