"""Files from `torch.save`."""

import argparse
import ast
import collections
import datetime
import enum
import functools
import pickle
import re
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from record.samples import Net, members_of, torch_bytes, values, zip_of

import singe
from singe import nn
from singe.core.dtypes import DTYPES
from singe.record import limits
from singe.record.formats.pytorch import objects


@pytest.fixture(
    params=[(True, 2), (True, 5), (False, 2), (False, 4)],
    ids=["zip", "zip-5", "legacy", "legacy-4"],
)
def saved(request, tmp_path):
    """Writes a value in one of PyTorch's formats, and gives the path."""

    def save(value):
        zipped, protocol = request.param
        (tmp_path / "w.pt").write_bytes(torch_bytes(value, zipped=zipped, protocol=protocol))
        return tmp_path / "w.pt"

    return save


def assert_holds(record, tensors):
    assert list(record) == list(tensors)
    for name, tensor in tensors.items():
        x = record[name]
        assert (f"torch.{x.dtype}", x.shape) == (str(tensor.dtype), tensor.shape)
        assert x.tolist() == (x * True).tolist() == tensor.tolist()


def test_every_type_and_view_is_read(saved):
    tensors = {}
    for name in DTYPES:
        base = (torch.arange(24) % 7 * 1.5).to(getattr(torch, name)).reshape(2, 3, 4)
        views = [base, base.permute(2, 0, 1), base[1], base[:, 1:, ::2], base[1, 2, 3], base[:0]]
        views += [base[1, 1].expand(9, 4), base.flatten().unfold(0, 5, 1), base.new_empty(0, 3)]
        tensors |= {f"{name}.{number}": view for number, view in enumerate(views)}
    tensors["negated"] = torch._neg_view(torch.arange(3.0))
    assert_holds(singe.load(saved(tensors)), tensors)


def test_a_state_dict_loads_into_the_same_layers_and_computes_the_same(saved):
    theirs = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3))
    theirs = theirs.to(memory_format=torch.channels_last)
    x = torch.linspace(-1, 1, 36).reshape(2, 2, 3, 3)
    theirs(x)
    like = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)).valid()
    ours = singe.load(saved(theirs.state_dict()), like=like)
    assert ours.param_ids() == like.param_ids()
    expected = theirs.eval()(x).detach().numpy()
    np.testing.assert_allclose(ours(singe.tensor(x)).numpy(), expected, atol=1e-6)


def test_parameters_ties_attributes_and_a_bare_tensor_are_read(saved):
    weight, marked = torch.nn.Parameter(torch.ones(3, 2)), torch.arange(2.0)
    bias = torch.nn.Parameter(torch.zeros(3))
    marked.note = bias.note = "an attribute"
    tensors = {"first.weight": weight, "first.bias": bias, "again": weight.detach()}
    tensors |= {"seen": torch.tensor(4), "table": marked}
    loaded = singe.load(saved(collections.OrderedDict(tensors)), like=Net())
    assert_holds(singe.to_record(loaded), tensors)
    assert loaded.again is loaded.first.weight
    assert singe.load(saved(marked), like=singe.zeros(2)).tolist() == [0, 1]


def test_a_checkpoint_gives_its_model_and_its_numbers(saved):
    layer = torch.nn.Linear(2, 1)
    path = saved({"model": layer.state_dict(), "epoch": 3})
    loaded = singe.load(path, like={"model": nn.Linear(2, 1), "epoch": 0})
    assert (loaded["epoch"], loaded["model"].weight.tolist()) == (3, layer.weight.tolist())
    alone = singe.load(path, like=nn.Linear(2, 1), rename={r"^model\.": ""})
    assert values(alone) == values(loaded["model"])
    with pytest.raises(singe.SingeError, match="missing: step\n  extra: epoch"):
        singe.load(path, like={"model": nn.Linear(2, 1), "step": 0})


def test_what_checkpoints_hold_besides_tensors_is_metadata(saved):
    layer = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.5)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [30])
    layer(torch.ones(2)).backward()
    optimizer.step()
    others = [np.float64(0.25), np.int32(-2), None, "é", -(2**70), torch.Size([7]), {9}, b"ab"]
    others += [torch.float16, torch.device("cuda", 1), torch.device("cpu"), {(1, 2): True}]
    record = singe.load(
        saved({"o": optimizer.state_dict(), "s": schedule.state_dict(), "x": others})
    )
    assert record["o.state.0.exp_avg"].tolist() == optimizer.state[layer.weight]["exp_avg"].tolist()
    assert (record.metadata["o.param_groups.0.lr"], record.metadata["s.milestones.30"]) == (0.5, 1)
    assert [value for path, value in record.metadata.items() if path.startswith("x.")] == [
        *(0.25, -2, None, "é", -(2**70), 7, 9, "ab", "float16", "cuda:1", "cpu", True)
    ]
    assert singe.loads(singe.dumps(record)).metadata == record.metadata


def test_tensors_that_were_on_a_gpu_are_read(saved, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
    path = saved({"w": torch.ones(2)})
    assert b"cuda:3" in path.read_bytes()
    assert values(singe.load(path)) == {"w": [1, 1]}


def test_an_archive_may_be_packed_big_endian_or_without_checksums():
    tensors = {"w": torch.arange(3.0), "b": torch.arange(2.0).bfloat16()}
    members = members_of(torch_bytes(tensors))
    assert_holds(singe.loads(zip_of(members, zipfile.ZIP_DEFLATED)), tensors)
    members["byteorder"] = b"big"
    for name, code in (("data/0", "u4"), ("data/1", "u2")):
        members[name] = np.frombuffer(members[name], code).byteswap().tobytes()
    assert_holds(singe.loads(zip_of(members)), tensors)
    torch.serialization.set_crc32_options(False)
    try:
        assert_holds(singe.loads(torch_bytes(tensors)), tensors)
    finally:
        torch.serialization.set_crc32_options(True)


def test_an_ordered_dict_as_python_2_pickled_it_is_read():
    program = b"\x80\x02ccollections\nOrderedDict\n]](U\x02\xc3\xa9K\x07ea\x85R."
    assert singe.loads(zip_of({"data.pkl": program})).metadata == {"é": 7}


def test_pytorch_is_not_imported(tmp_path):
    torch.save({"w": torch.ones(1)}, tmp_path / "w.pth")
    code = "import singe, sys; print(singe.load('w.pth')['w'].item(), 'torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert output.split() == ["1.0", "False"]


class Toucher:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_no_code_is_run(saved, tmp_path):
    with pytest.raises(singe.SingeError, match=r"w\.pt needs '_?io\.open'.*runs no code"):
        singe.load(saved(Toucher(tmp_path / "ran")))
    with pytest.warns(singe.SingeWarning, match=r"'_?io\.open' at 'x'"):
        singe.load(saved({"w": torch.ones(1), "x": Toucher(tmp_path / "ran")}))
    unread = torch.ones(1)
    unread.note = Toucher(tmp_path / "ran")
    assert values(singe.load(saved({"w": unread, Toucher(tmp_path / "ran"): unread}))) == {
        "w": [1],
        "#1": [1],
    }
    with pytest.warns(singe.SingeWarning, match="Holder' at 'x'"):
        singe.load(saved({"w": torch.ones(1), "x": Holder(Toucher(tmp_path / "ran"))}))
    assert not Path(tmp_path / "ran").exists()


class Holder:
    def __init__(self, value):
        self.value, self.itself, self.method = value, self, self.__init__


def test_objects_beside_the_weights_are_left_out_with_a_warning(saved):
    layer = torch.nn.Linear(2, 1)
    checkpoint = {
        "model": layer.state_dict(),
        "args": argparse.Namespace(data=Path("here"), start=re.IGNORECASE, mean=np.ones(3)),
        "losses": collections.defaultdict(list, train=[0.5], valid=[torch.tensor(2.0)]),
        "random": np.random.RandomState(0).get_state(),
        "config": Holder(collections.deque([1, 2])),
        "others": [Path("there"), datetime.date(2020, 1, 2), range(3), torch.optim.Adam],
    }
    path = saved(checkpoint)
    left_out = r"w\.pt.*'argparse.Namespace' at 'args', 'numpy.ndarray' at 'random.1'.* and 2 more"
    with pytest.warns(singe.SingeWarning, match=left_out):
        record = singe.load(path)
    assert list(record) == ["model.weight", "model.bias", "losses.valid.0"]
    assert record.metadata["losses.train.0"] == 0.5
    rename = {r"^losses\.": None, r"^model\.": ""}
    with pytest.warns(singe.SingeWarning, match=left_out):
        model = singe.load(path, like=nn.Linear(2, 1), rename=rename)
    assert model.weight.tolist() == layer.weight.tolist()


class Stage(enum.Enum):
    TRAIN = "train"


class Attributes(dict):
    pass


class Keywords:
    def __getnewargs_ex__(self):
        return (), {"size": 1}


class Setter:
    def __reduce__(self):
        return Setter, (), {"a": 1}, None, None, print


def tangle(kind, count=1):
    """Lists that all hold one another, and a `kind` that holds them."""
    lists = [[] for _ in range(count)]
    whole = kind(lists)
    for one in lists:
        one += [*lists, whole]
    return whole


def nested(depth, copies):
    return functools.reduce(lambda inner, _: [inner] * copies, range(depth), [0])


CLUTTER = {
    "keys": {Holder: {"best": 1}, Stage.TRAIN: 2, frozenset({1}): 3, (Holder, (1,)): 4, b"k": 5},
    "keys with one spelling": {1: "a", "1": "b", "x.y": 1, "x": {"y": 2}},
    "a tensor as a key": {torch.ones(1): {"step": 1}},
    "calls": [Stage.TRAIN, re.compile("a"), functools.partial(max, 1), Keywords(), Setter()],
    "sets": [{Holder, (1, 2)}, frozenset({Stage.TRAIN})],
    "cycles": [tangle(list), tangle(tuple), tangle(tuple, 4), tangle(list, 30)],
    "depth and repeats": [nested(70, 1), nested(50, 2)],
    "ints": [10**400, -(10**5000), {10**5000: 1}],
    "numpy": [
        np.str_("a"),
        np.complex64(1),
        np.datetime64("2020"),
        np.array([None]),
        np.dtype("f"),
    ],
    "generators": [np.random.default_rng(0), torch.Generator()],
    "tensors in objects": [Holder(torch.ones(3)), collections.deque([torch.ones(2).cfloat()])],
    "a module": torch.nn.CrossEntropyLoss(torch.ones(5)),
    "a storage": torch.ones(3).untyped_storage(),
}


@pytest.mark.parametrize("kind", CLUTTER)
def test_nothing_else_in_a_checkpoint_blocks_its_tensors(saved, kind, monkeypatch):
    monkeypatch.setattr(objects, "_FREE_ENTRIES", 1000)
    layer = torch.nn.Linear(2, 1)
    checkpoint = {"before": CLUTTER[kind], "state_dict": layer.state_dict(), "epoch": 3}
    path = saved(checkpoint | {"after": CLUTTER[kind]})
    with pytest.warns(singe.SingeWarning, match="but not .*'before"):
        record = singe.load(path)
    assert_holds(record, {f"state_dict.{name}": x for name, x in layer.state_dict().items()})
    assert record.metadata["epoch"] == 3
    assert singe.loads(singe.dumps(record)).metadata == record.metadata


def test_tensors_are_read_under_any_key_and_from_any_kind_of_dict(saved):
    one = torch.ones(1)
    checkpoint = Attributes(callbacks={Path: {"best": one, "mode": "min"}, Stage.TRAIN: [one]})
    record = singe.load(saved(checkpoint))
    path = f"callbacks.{Path.__module__}.Path"
    assert values(record) == {f"{path}.best": [1], "callbacks.#1.0": [1]}
    assert record.metadata == {f"{path}.mode": "min"}


def test_cycles_that_lead_back_to_the_checkpoint_do_not_block_it(saved, monkeypatch):
    monkeypatch.setattr(objects, "_FREE_ENTRIES", 1000)
    checkpoint = {"w": torch.ones(1), "graph": tangle(list, 30)}
    for node in checkpoint["graph"]:
        node.insert(0, checkpoint)
    with pytest.warns(singe.SingeWarning, match="too often at 'graph'"):
        assert values(singe.load(saved(checkpoint))) == {"w": [1]}


def test_arrays_beyond_the_limit_of_a_header_are_passed_over(saved, monkeypatch):
    monkeypatch.setattr(limits, "HEADER_BYTES", 1 << 16)
    path = saved({"buffer": [np.ones(5000) for _ in range(9)], "w": torch.ones(1)})
    with pytest.warns(singe.SingeWarning, match="ndarray' at 'buffer.0'"):
        assert values(singe.load(path)) == {"w": [1]}


@pytest.mark.filterwarnings("ignore:.*(quantize|TypedStorage):UserWarning")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.ones(3, dtype=torch.complex128), "ComplexDouble"),
        (lambda: torch.ones(3, dtype=torch.uint32), "uint32"),
        (lambda: torch.nn.Parameter(torch.ones(3).to(torch.float8_e4m3fn)), "float8"),
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint32), "quantized"),
        (lambda: torch.ones(3, device="meta"), "meta"),
    ],
)
def test_a_tensor_that_singe_cannot_hold_fails_only_when_it_is_wanted(saved, make, cause):
    tensors = {"a": torch.ones(1), "odd": make(), "z": torch.arange(2.0)}
    path, like = saved(tensors), {"a": singe.zeros(1), "z": singe.zeros(2)}
    rest, drop = {"a": [1], "z": [0, 1]}, {"^odd$": None}
    assert values(singe.load(path, like, rename=drop)) == rest
    with pytest.raises(singe.SingeError, match=f"odd: found 'odd'.*{cause}"):
        singe.load(path, like | {"odd": singe.zeros(3)}, strict=False)
    assert values(singe.from_record(tensors, like, rename=drop)) == rest


def test_two_tensors_with_one_path_are_not_mistaken_for_each_other(saved):
    path = saved({"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}, "w": torch.ones(1)})
    assert values(singe.load(path, {"w": singe.zeros(1)}, rename={"^a": None})) == {"w": [1]}
    with pytest.raises(singe.SingeError, match=r"two tensors with the path 'a\.b'"):
        singe.load(path, {"w": singe.zeros(1), "a.b": singe.zeros(1)})


def test_the_renaming_that_an_error_suggests_loads_the_model_from_a_checkpoint(saved):
    layer = torch.nn.Linear(2, 1)
    nets = {"online": layer.state_dict(), "critic": torch.nn.Linear(2, 1).state_dict()}
    path = saved({"nets": nets, "optimizer": {"state": [torch.ones(1)]}, "rng": torch.ones(1)})
    with pytest.raises(singe.SingeError) as caught:
        singe.load(path, like=nn.Linear(2, 1))
    rename = ast.literal_eval(re.search(r"Try rename=(.*)\.$", str(caught.value))[1])
    model = singe.load(path, like=nn.Linear(2, 1), rename=rename)
    assert model.weight.tolist() == layer.weight.tolist()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (torch.nn.Linear(1, 1), r"torch\.nn\.modules\.linear\.Linear.*state_dict\(\)"),
        (argparse.Namespace(lr=1), r"needs 'argparse\.Namespace'"),
        ({"args": argparse.Namespace(), "n": 1}, r"no tensor.*argparse\.Namespace"),
        ({"n": 1, "m": Holder([{"w": torch.ones(1)}])}, r"needs '.*Holder'"),
        ({"n": 1, "m": torch.nn.Linear(1, 1)}, r"Linear.*state_dict\(\)"),
        ({"w": torch.eye(2).to_sparse()}, "sparse"),
        ({"w": torch.ones(1, dtype=torch.complex64)}, "'w' with the element type 'ComplexFloat'"),
        ({"w": torch.ones(1, dtype=torch.uint16)}, "'w' with the element type 'torch.uint16'"),
        ({"w": torch.ones(1).expand(2**20, 2**20)}, "unpacks to more than"),
        ({"a.b": 1, "a": {"b": 2}}, "two entries with the path 'a.b'"),
        (functools.reduce(lambda inner, _: [inner, inner], range(50), [0]), "repeats its parts"),
        (functools.reduce(lambda inner, _: [inner], range(70), 0), "deeper than 64"),
    ],
    ids=lambda item: item[:20] if isinstance(item, str) else "",
)
def test_what_cannot_be_read_is_named(saved, value, message):
    with pytest.raises(singe.SingeError, match=rf"w\.pt .*{message}"):
        singe.load(saved(value))


HOSTILE = {
    "a huge length": (pickle.BINBYTES8 + struct.pack("<Q", 2**60), "limit of 64 MiB"),
    "a length beyond the end": (pickle.BINUNICODE + struct.pack("<I", 2**20), "ends inside"),
    "a list inside itself": (b"]q\0h\0a", "deeper than 64"),
    "deep tuples": (b")" + pickle.TUPLE1 * 100_000, "deeper than 64"),
    "a deep key": (b"})" + pickle.TUPLE1 * 100_000 + b"Ns", "cannot be in a path"),
    "a key that takes for ever to hash": (
        b"})" + b"q\0h\0\x86" * 99 + b"Ns",
        "cannot be in a path",
    ),
    "a registered extension": (pickle.EXT1 + b"\1", "instruction"),
    "an instance": (b"(ios\ngetcwd\n", "instruction"),
    "a name in two strings": (b"\x8c\2os\x8c\6getcwd\x93)R", "needs 'os.getcwd'"),
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_a_pickle_that_would_harm_an_unpickler_is_refused(kind):
    program, message = HOSTILE[kind]
    with pytest.raises(singe.SingeError, match=message):
        singe.loads(zip_of({"data.pkl": b"\x80\2" + program + b"."}))


def test_a_huge_memo_index_costs_nothing():
    program = b"\x80\2K\7" + pickle.LONG_BINPUT + b"\xff\xff\xff\xff."
    assert singe.loads(zip_of({"data.pkl": program}), like=0) == 7


def test_a_view_beyond_its_storage_is_refused():
    members = members_of(torch_bytes({"w": torch.ones(9)[6:]}))
    members["data.pkl"] = members["data.pkl"].replace(b"QK\6", b"QK\7")
    with pytest.raises(singe.SingeError, match="'w' reaches beyond its storage"):
        singe.loads(zip_of(members))


def test_archives_of_other_kinds_are_refused():
    members = members_of(torch_bytes({"w": torch.ones(1)}))
    for data, message in [
        (zip_of(members | {"constants.pkl": b""}), "TorchScript"),
        (zip_of({"w.npy": b""}), "not written by torch.save"),
        (zip_of(members, zipfile.ZIP_BZIP2), "packed in a way"),
        (zip_of({"data.pkl": b"]" * 2**22}, zipfile.ZIP_DEFLATED), "pickle above the limit"),
    ]:
        with pytest.raises(singe.SingeError, match=message):
            singe.loads(data)


def test_every_truncation_is_noticed(saved):
    path = saved({"w": torch.ones(2)})
    whole = path.read_bytes()
    for size in range(len(whole)):
        with pytest.raises(singe.SingeError, match="the data"):
            singe.loads(whole[:size])


def test_no_flipped_bit_in_an_archive_changes_what_is_read():
    whole, noticed = torch_bytes({"w": torch.arange(4.0), "n": 1}), 0
    for place in range(len(whole)):
        flipped = whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :]
        try:
            record = singe.loads(flipped)
        except singe.SingeError:
            noticed += 1
        else:  # much of an archive is padding, dates and members that say nothing of the tensors
            assert (values(record), record.metadata) == ({"w": [0, 1, 2, 3]}, {"n": 1})
    assert noticed > len(members_of(whole)["data.pkl"])
