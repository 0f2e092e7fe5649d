"""Damaged records of every format. For a long run: `python -m record.fuzzing ROUNDS` in tests/.

Half of the damage is done inside a valid container or under a fresh checksum, where changing a
file's bytes alone would hardly ever reach.
"""

import collections
import contextlib
import copy
import gzip
import json
import pickletools
import random
import sys
import tempfile
import tracemalloc
import warnings
import zipfile
from pathlib import Path

import numpy as np
from record.samples import Net, Options, members_of, safetensors_of, torch_bytes, zip_of
from support.optional import torch

import singe
from singe import optim
from singe.record.formats import envelope

MOST_MEMORY = 300 << 20  # what the limits let a small file ask for
NUMBERS = [0, 1, -1, 2, 3, 7, 255, 2**16, 2**31 - 1, 2**32, 2**59, 2**63, -(2**63), 10**30]
JSON_VALUES = [*NUMBERS, None, True, 0.5, 1e308, float("nan"), "", "NaN", "NaN:7fc1", "\udc80"]
JSON_VALUES += ["BF16", "BOOL", "bool", "float64", "model.again", "model.seen", "optimizer.rule"]
JSON_VALUES += [[], {}, [0], [[]], [1] * 70, [0, 2**62], {"__type__": "Adam"}, {"__type__": []}]


def damage_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        start = rng.randrange(len(data) + 1)
        end, other = start + rng.choice([1, 2, 4, 8, 40]), rng.randrange(len(data) + 1)
        number = (rng.choice(NUMBERS) % 256 ** (end - start)).to_bytes(end - start, "little")
        flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in data[start : start + 1])
        data[start:end] = rng.choice(
            [
                b"",
                number,
                number,
                flipped + data[start + 1 : end],
                data[other : other + end - start],
            ]
        )
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.1 else data)


def damage_json(value, rng):
    def places(container):
        for key in container if isinstance(container, dict) else range(len(container)):
            yield container, key
            if isinstance(container[key], dict | list):
                yield from places(container[key])

    root = [copy.deepcopy(value)]
    for _ in range(rng.choice([1, 1, 2, 4])):
        found = list(places(root))
        (container, key), (other, other_key) = rng.choice(found), rng.choice(found)
        new = copy.deepcopy(other[other_key] if rng.random() < 0.3 else rng.choice(JSON_VALUES))
        action = rng.random() if container is not root else 1
        if action < 0.15:
            del container[key]
        elif action < 0.3 and isinstance(container, dict):
            container[str(new)] = container.pop(key)
        else:
            container[key] = new
    return root[0]


def instructions(data, count):
    """The first `count` pickles of a file, cut into instructions, and the rest."""
    parts, start = [], 0
    for _ in range(count):
        cuts = [start + place for _, _, place in pickletools.genops(data[start:])]
        start = cuts[-1] + 1
        parts += [data[a:b] for a, b in zip(cuts, [*cuts[1:], start], strict=True)]
    return parts, data[start:]


def damage_pickle(parts, rng):
    parts = list(parts)
    for _ in range(rng.choice([1, 1, 2, 4])):
        place, other = rng.randrange(len(parts)), rng.choice(parts)
        number = b"\x8a\x10" + rng.choice(NUMBERS).to_bytes(16, "little", signed=True)
        alike = [part for part in parts if part[0] == parts[place][0]]
        single = bytes([rng.choice(b"N()]}taesubRQ\x85\x86\x87\x88\x81\x8f\x90\x91\x93\x94")])
        remembered = bytes([ord("h"), rng.randrange(120)])
        if rng.random() < 0.3:
            parts[rng.choice([n for n, p in enumerate(parts) if p[:1] in b"KM"] or [0])] = number
        else:
            choices = [[], [other], [single], [remembered], [parts[place], other]]
            parts[place : place + 1] = rng.choice([*choices, *[[rng.choice(alike)]] * 4])
    return b"".join(parts)


class Samples:
    """Each method named in `KINDS` gives a damaged file's bytes."""

    def __init__(self, folder):
        singe.seed(0)
        model = Net()
        self.like = {"model": model, "optimizer": optim.Adam().init(model), "options": Options()}
        self.like |= {"epoch": 1, "flags": singe.tensor([True]), "empty": np.zeros((0, 2))}
        self.like["half"] = singe.tensor([0.5, singe.nan, -singe.inf], singe.bfloat16)
        singe.save(self.like, folder / "r.json", metadata={"note": "a", "list": [1]})
        self._json = (folder / "r.json").read_bytes()
        self._binary = singe.dumps(self.like)
        end = 8 + int.from_bytes(self._binary[:8], "little")
        self._header, self._data = json.loads(self._binary[8:end]), self._binary[end:]
        self._arrays = singe.loads(self._binary)._contents.untied()

    def add_pytorch_files(self):
        base = torch.arange(6.0).reshape(2, 3)
        state = {"first.weight": base.T, "first.bias": torch.nn.Parameter(base[1]), "again": base.T}
        state |= {"seen": torch.tensor(1), "table": torch._neg_view(base[0, :1].expand(2))}
        state["seen"].note = 1
        value = {"model": collections.OrderedDict(state), "flags": torch.tensor([True]), "epoch": 1}
        value |= {"half": torch.ones(3).bfloat16(), "empty": torch.ones(0, 2)}
        value["others"] = [np.float32(1), torch.device("cpu"), torch.int8, {1}, {(1, "a"): 0.5}]
        self._zips = [torch_bytes(value, protocol=protocol) for protocol in (2, 4)]
        self._members = [members_of(data) for data in self._zips]
        self._programs = [instructions(members["data.pkl"], 1)[0] for members in self._members]
        self._zips.append(zip_of(self._members[0], zipfile.ZIP_DEFLATED))
        self._legacy = torch_bytes(value, zipped=False)
        self._legacy_program, self._storages = instructions(self._legacy, 5)

    def safetensors_bytes(self, rng):
        return damage_bytes(self._binary, rng)

    def safetensors_header(self, rng):
        """As a file from another program, which no checksum guards."""
        header = self._header | {"__metadata__": {"format": "pt"}}
        return safetensors_of(damage_json(header, rng), self._data)

    def index(self, rng):
        texts = dict(self._header["__metadata__"])
        texts[envelope.INDEX] = json.dumps(damage_json(json.loads(texts[envelope.INDEX]), rng))
        del texts[envelope.CHECKSUM]
        checksum = envelope.Checksum(texts, self._arrays)
        for name in sorted(self._arrays):
            checksum.add(self._arrays[name])
        texts[envelope.CHECKSUM] = str(checksum)
        return safetensors_of(self._header | {"__metadata__": texts}, self._data)

    def json_bytes(self, rng):
        return damage_bytes(self._json.decode().encode(rng.choice(["utf-8", "utf-16"])), rng)

    def json_values(self, rng):
        return json.dumps(damage_json(json.loads(self._json), rng)).encode()

    def gzip_bytes(self, rng):
        return damage_bytes(gzip.compress(self._json, mtime=0), rng)

    def zip_bytes(self, rng):
        return damage_bytes(rng.choice(self._zips), rng)

    def zip_pickle(self, rng):
        which = rng.randrange(2)
        members = self._members[which]
        if rng.random() < 0.2:
            return zip_of(members | {"data.pkl": damage_bytes(members["data.pkl"], rng)})
        return zip_of(members | {"data.pkl": damage_pickle(self._programs[which], rng)})

    def legacy_bytes(self, rng):
        return damage_bytes(self._legacy, rng)

    def legacy_pickle(self, rng):
        return damage_pickle(self._legacy_program, rng) + self._storages


KINDS = {
    "safetensors_bytes": ".safetensors",
    "safetensors_header": ".safetensors",
    "index": ".safetensors",
    "json_bytes": ".json",
    "json_values": ".json",
    "gzip_bytes": ".json.gz",
    "zip_bytes": ".pt",
    "zip_pickle": ".pt",
    "legacy_bytes": ".pt",
    "legacy_pickle": ".pt",
}


def run(kind, seeds, folder):
    """How many files were refused. Any outcome but that or a usable record raises."""
    samples, path, refused = Samples(folder), folder / f"damaged{KINDS[kind]}", 0
    if path.suffix == ".pt":
        samples.add_pytorch_files()
    for seed in seeds:
        path.write_bytes(getattr(samples, kind)(random.Random(seed)))
        tracemalloc.start()
        try:
            refused += not _loads(path, samples.like)
            assert tracemalloc.get_traced_memory()[1] < MOST_MEMORY
        except Exception as error:
            error.add_note(f"{kind}, seed {seed}: {path.read_bytes()!r}")  # ids differ by run
            raise
        finally:
            tracemalloc.stop()
    return refused


def _loads(path, like):
    try:
        with warnings.catch_warnings():  # a changed name may be that of a class to leave out
            warnings.filterwarnings("ignore", ".* were read, but not ", singe.SingeWarning)
            record = singe.load(path)
    except singe.SingeError as error:
        assert str(path) in str(error)
        return False
    assert all(x.numpy().shape == x.shape for x in record.values() if x.size < 1000)
    assert isinstance(record.metadata, dict)
    with warnings.catch_warnings(), contextlib.suppress(singe.SingeError):
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", singe.SingeWarning)
        assert singe.from_record(record, like, strict=False).keys() == like.keys()
    return True


if __name__ == "__main__":
    warnings.simplefilter("error")
    rounds = int(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[2:] or KINDS:
            print(
                f"{name}: {run(name, range(rounds), Path(scratch))} of {rounds} refused", flush=True
            )
