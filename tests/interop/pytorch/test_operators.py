"""A few of PyTorch's own samples for each of its operators. The script can run them all."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import operator_exceptions as exceptions

SCRIPT = Path(exceptions.__file__).with_name("operator_samples.py")
PLAN = [
    "float64:function:1",
    "float64:free:0.3",
    "float64:strided:0.3",
    "float64:inplace:0.5",
    "float64:out:0.3",
    "float32:function:0.3",
    "float32:errors:2",
    "int64:function:0.3",
    "bool:function:0.2",
    "bfloat16:function:0.1",
]


def test_each_operator_matches_pytorch_or_is_listed_as_unsupported(tmp_path):
    pytest.importorskip("expecttest")
    report = tmp_path / "report.json"
    command = [sys.executable, SCRIPT, "--interpret", "--report", report, "--plan", *PLAN]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = json.loads(report.read_text())
    assert sum("matched" in found for found in counts.values()) > 540
    unchecked = [name for name, found in counts.items() if set(found) == {"skipped"}]
    assert all(name.startswith(("jiterator", "sparse.")) for name in unchecked), unchecked
