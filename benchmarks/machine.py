"""The hardware and the software that the figures come from."""

import functools
import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm

PACKAGES = ("singe", "numpy", "llvmlite", "torch", "jax", "onnxruntime", "transformers")
SETTINGS = (
    "SINGE_THREADS",
    "SINGE_ISA",
    "SINGE_BFLOAT16",
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "XLA_FLAGS",
)


def cores():
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()


@functools.cache
def instruction_set():
    if not llvm.get_process_triple().startswith("x86_64"):
        return "NEON"
    features = llvm.get_host_cpu_features()
    names = {"avx512f": "AVX-512", "avx2": "AVX2", "avx": "AVX"}
    return next((name for feature, name in names.items() if features.get(feature)), "SSE")


def is_zen_4_or_5():
    return llvm.get_host_cpu_name() in ("znver4", "znver5")


def c_compiler():
    return shutil.which(os.environ.get("CC", "cc"))


def cxx_compiler():
    """The one that torch.compile would call, if it is installed."""
    return shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++"))


def processor():
    if sys.platform == "darwin":
        command = ["sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.check_output(command, text=True).strip()
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def describe():
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES)
    facts = {
        "Processor": f"{processor()} ({llvm.get_host_cpu_name()}, {instruction_set()})",
        "Logical cores": cores(),
        "Memory": f"{memory / 2**30:.0f} GiB",
        "Load average at the start": f"{os.getloadavg()[0]:.2f}",
        "System": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "Packages": versions,
    }
    return facts | {name: os.environ[name] for name in SETTINGS if name in os.environ}
