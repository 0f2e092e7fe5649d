"""Build a page to draw a digit on: one HTML file that holds the model, as WebAssembly."""

import argparse
import base64
import json
import string
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCES = Path(__file__).parent


def singe(*arguments: str | Path, stdout: int | None = None) -> None:
    """Run the `singe` command, which prints its own errors."""
    command = [sys.executable, "-m", "singe", *map(str, arguments)]
    if status := subprocess.run(command, stdout=stdout).returncode:
        sys.exit(status)


def reads_mnist_images(run: Path) -> bool:
    path = run / "classifier.json"
    if not path.is_file():
        return False
    described = json.loads(path.read_bytes())
    return described["size"] == [28, 28] and len(described["mean"]) == 1


def is_finished(run: Path) -> bool:
    epochs = json.loads((run / "classifier.json").read_bytes())["training"]["epochs"]
    return bool(len(json.loads((run / "history.json").read_bytes())) >= epochs)


def digits_runs() -> list[Path]:
    """The finished runs of `singe train` on the bundled digits, oldest first."""
    histories = Path("runs").glob("digits-*/history.json")
    runs = [path.parent for path in sorted(histories, key=lambda path: path.stat().st_mtime)]
    return [run for run in runs if reads_mnist_images(run) and is_finished(run)]


def in_base64(path: Path) -> str:
    return base64.b64encode(path.read_bytes()).decode()


def page_for(exported: Path) -> str:
    """A page opened from a file cannot import the modules beside it, so they become data URLs."""
    modules = [exported / "model.mjs", SOURCES / "pixels.mjs", SOURCES / "page.mjs"]
    urls = {path.stem: f"data:text/javascript;base64,{in_base64(path)}" for path in modules}
    return string.Template((SOURCES / "page.html").read_text("utf-8")).substitute(
        style=(SOURCES / "page.css").read_text("utf-8"),
        import_map=json.dumps({"imports": urls}),
        wasm=in_base64(exported / "model.wasm"),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "run",
        nargs="?",
        type=Path,
        help="a run's folder (default: the newest on the bundled digits, trained if there is none)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("build/draw-digit.html"),
        help="the file to write (default: %(default)s)",
    )
    options = parser.parse_args()

    if options.run is None and not digits_runs():
        singe("train")
    run = options.run or digits_runs()[-1]
    if not reads_mnist_images(run):
        parser.error(f"{run} is not the folder of a run of `singe train` on 28x28 grey images")
    with tempfile.TemporaryDirectory() as folder:
        singe("export", run, "--format", "wasm", "--out", folder, stdout=subprocess.DEVNULL)
        page = page_for(Path(folder))
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(page, "utf-8")
    print(f"The page holds the model of {run}. Open it in a browser:")
    print(options.out.resolve().as_uri())


if __name__ == "__main__":
    main()
