"""Values and files that the tests of records share."""

import io
import json
import zipfile

from support.optional import torch

import singe
from singe import nn

ENDINGS = [".safetensors", ".json", ".json.gz"]


class Net(nn.Module):
    def __init__(self, width=3, tied=True):
        self.first = nn.Linear(2, width)
        self.again = self.first.weight if tied else nn.Param(singe.zeros((width, 2)))
        self.seen = nn.State(singe.random.uniform((), 0, 1000).astype(singe.int64))
        self.table = singe.random.normal((2,))
        self.mask = nn.Constant(singe.random.normal((2,)))
        self.label = f"width {width}"
        self.activation = nn.relu

    def forward(self, x):
        return self.activation(self.first(x)) @ self.again


class Options(singe.Config):
    size: int = 1


def values(value):
    return {name: x.tolist() for name, x in singe.to_record(value).items()}


def bits(record):
    return {name: (x.dtype, x.shape, x.numpy().tobytes()) for name, x in record.items()}


def torch_bytes(value, *, zipped=True, protocol=2):
    file = io.BytesIO()
    torch.save(value, file, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    return file.getvalue()


def members_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def zip_of(members, method=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(f"archive/{name}", data)
    return file.getvalue()


def safetensors_of(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data
