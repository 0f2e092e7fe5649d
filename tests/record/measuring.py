"""The time and peak memory of each format, on Linux: `python -m record.measuring` in tests/."""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import singe

COUNT, SIZE = 32, 2**20
TOTAL = COUNT * SIZE * 4


def resident(kind):
    return 1024 * int(re.search(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def arrays():
    return (np.random.default_rng(n).standard_normal(SIZE, np.float32) for n in range(COUNT))


def measure(action, path):
    value = [singe.tensor(array) for array in arrays()]
    calls = {
        "save": lambda: singe.save(value, path),
        "load": lambda: singe.load(path),
        "like": lambda: singe.load(path, like=value),
    }
    before, start = resident("VmRSS"), time.process_time()
    calls[action]()
    print(f"{time.process_time() - start:.2f} s, {(resident('VmHWM') - before) / TOTAL:.2f}")


def in_new_process(action, path):
    return subprocess.check_output([sys.executable, __file__, action, path], text=True).strip()


def main(folder):
    import torch

    for name in ("r.safetensors", "r.json", "r.json.gz", "zip.pt", "legacy.pt"):
        path, saving = folder / name, ""
        if path.suffix == ".pt":
            tensors = list(map(torch.from_numpy, arrays()))
            torch.save(tensors, path, _use_new_zipfile_serialization=name == "zip.pt")
        else:
            saving = in_new_process("save", path)
        loading = (in_new_process(action, path) for action in ("load", "like"))
        print(name, f"{path.stat().st_size / TOTAL:.2f}", saving, *loading, sep=" | ")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
