"""Time each reader on a file, and on one with ten times the rows or tensors."""

import json
import struct
import tempfile
import timeit
from pathlib import Path

import numpy as np
import report
import torch

import singe
from singe import data


def write_csv(path, count):
    rows = (f'{n};{n},5;"name {n}"\n' for n in range(count))
    path.write_text("id;price;name\n" + "".join(rows))


def write_json_lines(path, count):
    path.write_text("".join(f"{json.dumps({'id': n, 'name': str(n)})}\n" for n in range(count)))


def write_idx(path, count):
    path.write_bytes(struct.pack(">4I", 0x803, count, 28, 28) + bytes(count * 28 * 28))


def write_record(path, count):
    singe.save({f"layer{n}": singe.tensor(np.arange(16.0) + n) for n in range(count)}, path)


def write_state_dict(path, count):
    torch.save({f"layer{n}": torch.arange(16.0) + n for n in range(count)}, path)


def every_row(source):
    def read(path):
        rows = source(path)
        return [rows[index] for index in range(len(rows))]

    return read


READERS = {
    "table.csv": (write_csv, every_row(data.CSV), 10_000),
    "rows.jsonl": (write_json_lines, every_row(data.JSONLines), 10_000),
    "images.idx": (write_idx, data.read_idx, 50_000),
    "record.safetensors": (write_record, singe.load, 1000),
    "record.json": (write_record, singe.load, 1000),
    "record.json.gz": (write_record, singe.load, 1000),
    "weights.pt": (write_state_dict, singe.load, 1000),
}


def seconds(path, write, read, count):
    write(path, count)
    return min(timeit.repeat(lambda: read(path), "import gc; gc.enable()", number=1, repeat=3))


def row(path, write, read, count):
    small, large = (seconds(path, write, read, n) for n in (count, 10 * count))
    return path.name, f"{count:,}", report.duration(small), report.Ratio(large / small)


def main():
    report.heading("Reading files", "The best of three.")
    with tempfile.TemporaryDirectory() as folder:
        rows = [row(Path(folder, name), *reader) for name, reader in READERS.items()]
    report.table(("File", "Rows or tensors", "Time", "With ten times as many"), rows)


if __name__ == "__main__":
    main()
