"""Run Python with this checkout as on Arm Linux (QEMU) or on Windows (Wine), from x86-64 Linux.

    python tools/emulate.py arm|windows PYTHON-ARGUMENTS...

The first call installs the emulator from Debian's packages if it is missing, Python from
conda-forge with micromamba, and the wheels that the tests need, but for PyTorch and safetensors.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "singe-emulation")
PYTHON = "3.12"
# pip reads environment markers for this machine, so Windows's colorama has to be named.
TEST_PACKAGES = ["colorama", "ipython", "nvidia-ml-py", "pillow", "pytest", "tensorboardX"]
# Wine looks online for its add-ons, so it gets no network.
WINE = ["unshare", "--map-root-user", "--net", "wine"]


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, stdout=sys.stderr)


def require(program: str, *debian_packages: str) -> None:
    if shutil.which(program):
        return
    if os.geteuid() or not shutil.which("apt-get"):
        sys.exit(f"{program} is missing. On Debian: apt-get install {' '.join(debian_packages)}")
    run("apt-get", "update", "-qq")
    run("apt-get", "install", "-qq", "--yes", "--no-install-recommends", *debian_packages)


def install_python(home: Path, platform: str, *libraries: str) -> None:
    if not shutil.which("micromamba"):
        sys.exit("micromamba is missing. It installs the other platform's Python.")
    shutil.rmtree(home, ignore_errors=True)  # what an interrupted attempt left
    run(
        *("micromamba", "create", "--yes", "--quiet", "--prefix", home / "python"),
        *("--platform", platform, "--channel", "conda-forge", f"python={PYTHON}", *libraries),
    )


def install_wheels(folder: Path, *tags: str) -> None:
    """Unless the folder has them for today's requirements."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = [line.partition(";")[0] for line in project["dependencies"]] + TEST_PACKAGES
    stamp = folder / "requirements.txt"
    if not stamp.exists() or stamp.read_text() != "\n".join(requirements):
        shutil.rmtree(folder, ignore_errors=True)
        run(
            *(sys.executable, "-m", "pip", "install", "--quiet", "--target", folder),
            *("--python-version", PYTHON, "--only-binary=:all:", "--no-compile"),
            *(f"--platform={tag}" for tag in tags),
            *requirements,
        )
        stamp.write_text("\n".join(requirements))


def arm(home: Path, arguments: list[str]) -> int:
    require("qemu-aarch64", "qemu-user")
    require("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross")
    launcher = home / "python/bin/emulated-python"
    if not (home / "installed").exists():
        install_python(home, "linux-aarch64", "sysroot_linux-aarch64", "libstdcxx")
        # This script becomes sys.executable, so that child processes are emulated too. QEMU's
        # default CPU has pointer authentication, which is very slow to emulate.
        system = home / "python/aarch64-conda-linux-gnu/sysroot"
        qemu = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", system, "-0", launcher]
        command = shlex.join(map(str, [*qemu, launcher.with_name(f"python{PYTHON}")]))
        launcher.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        launcher.chmod(0o755)
        (home / "installed").touch()
    tags = [f"manylinux_2_{minor}_aarch64" for minor in range(17, 29)]
    install_wheels(home / "wheels", *tags, "manylinux2014_aarch64")
    os.environ["PYTHONPATH"] = f"{ROOT / 'src'}:{home / 'wheels'}"
    os.environ["PYTHONPYCACHEPREFIX"] = str(home / "bytecode")
    return subprocess.call([launcher, *arguments])


def windows(home: Path, arguments: list[str]) -> int:
    require("wine", "wine", "wine64")
    os.environ |= {"WINEPREFIX": str(home / "wine"), "WINEDEBUG": "-all"}
    if not (home / "installed").exists():
        install_python(home, "win-64")
        # Wine 8 lacks what these two call, and Python can do without either.
        (home / "python/DLLs/_wmi.pyd").unlink()
        (home / "python/Lib/sitecustomize.py").write_text("import _winapi\ndel _winapi.CopyFile2\n")
        run(*WINE, "winecfg", "-v", "win10")
        run("wineserver", "--wait")
        (home / "installed").touch()
    install_wheels(home / "wheels", "win_amd64")
    os.environ |= {
        # Microsoft's own C runtime, which comes with Python, and no debugger after a crash.
        "WINEDLLOVERRIDES": "ucrtbase=n;winedbg.exe=d",
        "WINEPATH": f"Z:{home / 'python/Library/bin'}",
        "PYTHONPATH": f"Z:{ROOT / 'src'};Z:{home / 'wheels'}",
        "PYTHONPYCACHEPREFIX": f"Z:{home / 'bytecode'}",
    }
    # Python under Wine cannot use a terminal or a file of Linux's as its output, but can a pipe.
    command = [*WINE, home / "python/python.exe", *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, **pipes) as python:
        python.stdin.close()
        while chunk := python.stdout.read1():
            sys.stdout.buffer.write(chunk)
            sys.stdout.flush()
    return python.returncode


def main() -> int:
    platforms = {"arm": arm, "windows": windows}
    if len(sys.argv) < 2 or sys.argv[1] not in platforms:
        sys.exit(__doc__)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # without bytecode, a start takes far longer
    return platforms[sys.argv[1]](CACHE / sys.argv[1], sys.argv[2:])


if __name__ == "__main__":
    sys.exit(main())
