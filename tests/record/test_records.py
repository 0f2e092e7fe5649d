import errno
import math
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import singe
from singe import nn, optim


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


@pytest.fixture
def path(tmp_path):
    return tmp_path / "value.safetensors"


def values(value):
    return {name: x.tolist() for name, x in singe.to_record(value).items()}


def stepped(model, optimizer):
    return optimizer.step(model, (model(singe.ones((1, 2))) - 1).sum().backward())


def test_a_model_comes_back_with_its_values_ids_and_ties(path):
    saved, like = Net(), Net()
    singe.save(saved, path)
    loaded = singe.load(path, like=like)
    assert values(loaded) == values(saved) != values(like)
    assert (loaded.param_ids(), loaded.seen.id) == (saved.param_ids(), saved.seen.id)
    assert loaded.again is loaded.first.weight
    assert loaded.mask.tolist() == like.mask.tolist()


def test_other_programs_find_the_tensors_under_their_paths(path):
    singe.save(Net(), path, metadata={"format": "pt"})
    with safetensors.safe_open(path, "np") as file:
        assert file.keys() == ["first.bias", "first.weight", "seen", "table"]
        assert file.metadata()["format"] == "pt"


def test_loading_keeps_device_types_mode_and_frozen_parts(path):
    singe.save(Net(), path)
    like = Net().to("numpy").astype(singe.float64).freeze("first.bias").valid()
    loaded = singe.load(path, like=like)
    assert (loaded.devices(), loaded.table.dtype) == (["numpy"], singe.float64)
    assert not loaded.training and not loaded.again.tracked
    assert loaded.train().again.tracked and not loaded.train().first.bias.tracked


def test_a_model_and_its_optimizer_go_on_alike_from_separate_files(tmp_path):
    model = Net()
    model, optimizer = stepped(model, optim.Adam(lr=0.1).init(model))
    singe.save(model, tmp_path / "m.safetensors")
    singe.save(optimizer, tmp_path / "o.safetensors")
    loaded = (
        singe.load(tmp_path / "m.safetensors", like=Net()),
        singe.load(tmp_path / "o.safetensors", like=optim.Adam().init(Net())),
    )
    assert loaded[1].rule == optimizer.rule
    assert values(stepped(*loaded)) == values(stepped(model, optimizer))
    with pytest.raises(singe.SingeError, match="'Adam' is no kind of SGD"):
        singe.load(tmp_path / "o.safetensors", like=optim.SGD(lr=1).init(Net()))


def test_plain_values_and_metadata_come_back(path):
    saved = {"n": 2**70, "x": (math.inf, "é", None, True), "c": Options(size=3), "a": np.arange(3)}
    singe.save(saved, path, metadata={"note": "hi", "epoch": np.int64(3)})
    like = {"n": 0, "x": (0.0, "", 1, False), "c": Options(), "a": np.zeros(3, np.int32)}
    loaded = singe.load(path, like=like)
    np.testing.assert_array_equal(loaded.pop("a"), np.arange(3, dtype=np.int32), strict=True)
    assert loaded == {key: saved[key] for key in "nxc"}
    assert singe.load(path).metadata == {"note": "hi", "epoch": 3}


@pytest.mark.parametrize(
    "dtype", [singe.bool, singe.uint8, singe.float16, singe.bfloat16, singe.float64], ids=str
)
def test_every_type_and_layout_is_stored_exactly(path, dtype):
    x = singe.tensor([[0, 1, 1], [1, 0, 1]], dtype)
    saved = [x.T, x[:, 1:], x[0, 1], x[:0], singe.broadcast_to(x[0], (2, 3))]
    singe.save(saved, path)
    for stored, original in zip(singe.load(path).values(), saved, strict=True):
        np.testing.assert_array_equal(stored.numpy(), original.numpy(), strict=True)


def test_a_bare_tensor_can_be_saved(path):
    singe.save(singe.tensor([1.0, 2.0]), path)
    assert singe.load(path, like=singe.zeros(2)).tolist() == [1, 2]


def test_a_foreign_file_keeps_the_ids_of_like(path):
    source, like = Net(), Net()
    arrays = {name: x.numpy() for name, x in singe.to_record(source).items() if name != "again"}
    safetensors.numpy.save_file(arrays, path, metadata={"by": "other"})
    loaded = singe.load(path, like=like)
    assert (values(loaded), loaded.param_ids()) == (values(source), like.param_ids())
    assert loaded.again is loaded.first.weight
    assert singe.load(path).metadata == {"by": "other"}


def test_records_share_no_memory_with_the_callers_arrays():
    array = np.zeros(2, np.float32)
    record = singe.to_record({"a": array})
    loaded = singe.from_record({"a": array}, like={"a": singe.ones(2)})
    singe.from_record(record, like={"a": array})["a"][:] = 2
    array[:] = 1
    assert record["a"].tolist() == loaded["a"].tolist() == [0, 0]


def test_ties_follow_like():
    untied = singe.from_record(singe.to_record(Net()), like=Net(tied=False))
    assert untied.again.tolist() == untied.first.weight.tolist()
    assert untied.again.id != untied.first.weight.id
    with pytest.raises(singe.SingeError, match=r"first\.weight and again: tied"):
        singe.from_record(singe.to_record(Net(tied=False)), like=Net())


def test_one_model_may_stand_in_for_two():
    saved, like = [Net(), Net()], Net()
    loaded = singe.from_record(singe.to_record(saved), like=[like, like])
    assert values(loaded) == values(saved)
    assert [model.param_ids() for model in loaded] == [model.param_ids() for model in saved]


def test_equal_ids_alone_do_not_merge():
    model = Net()
    saved = [model, model.map(lambda _, param: param + 1)]
    assert values(singe.from_record(singe.to_record(saved), like=[Net(), Net()])) == values(saved)


def test_everything_that_does_not_fit_is_listed_at_once(path):
    singe.save({"a": singe.ones(2), "b": singe.ones(2), "n": 1, "f": singe.tensor(0.5)}, path)
    like = {"a": singe.ones(3), "c": singe.ones(2), "n": singe.ones(1), "f": singe.tensor(1)}
    with pytest.raises(singe.SingeError) as caught:
        singe.load(path, like=like)
    assert str(caught.value).splitlines() == [
        f"{path} does not fit this dict:",
        "  a: expected shape (3,), found (2,)",
        "  n: expected an array, found a number, a string or None",
        "  f: its float32 values do not fit int64",
        "  missing: c",
        "  extra: b",
    ]


def test_not_strict_warns_unless_nothing_matched_or_a_shape_is_wrong():
    record = {"a": np.ones(1), "b": np.ones(1)}
    with pytest.warns(singe.SingeWarning, match="missing: c; extra: b"):
        loaded = singe.from_record(record, {"a": singe.zeros(1), "c": singe.zeros(1)}, strict=False)
    assert values(loaded) == {"a": [1], "c": [0]}
    with pytest.raises(singe.SingeError, match="No path matches"):
        singe.from_record(record, {"z": singe.zeros(1)}, strict=False)
    with pytest.raises(singe.SingeError, match="shape"):
        singe.from_record(record, {"a": singe.zeros(2)}, strict=False)


def test_rename_moves_and_drops_entries():
    record = {"net.body": np.ones(1), "net.head": np.ones(9)}
    like = {"body": singe.zeros(1), "head": singe.zeros(2)}
    loaded = singe.from_record(record, like, rename={r"^net\.": "", "^head": None})
    assert values(loaded) == {"body": [1], "head": [0, 0]}
    with pytest.raises(singe.SingeError, match="both become"):
        singe.from_record(record, like, rename={"^.*$": "body"})
    with pytest.raises(singe.SingeError, match="rename"):
        singe.from_record(record, like, rename={"(": ""})


def test_throwing_the_result_away_warns(path):
    singe.save(Net(), path)
    singe.load(path)
    with pytest.warns(singe.SingeWarning, match="Keep its result"):
        singe.load(path, like=Net())


def test_no_flipped_bit_and_no_truncation_goes_unnoticed(path):
    singe.save({"w": nn.Param(singe.ones(2)), "n": 1}, path, metadata={"k": "v"})
    whole = path.read_bytes()
    for place in range(len(whole)):
        flipped = whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :]
        for damaged in (flipped, whole[:place]):
            path.write_bytes(damaged)
            with pytest.raises(singe.SingeError, match=r"value\.safetensors"):
                singe.load(path)


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def full_disk(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    singe.save({"n": 1}, path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"value\.safetensors: No space"):
        singe.save({"n": 2}, path)
    assert singe.load(path, like={"n": 0}) == {"n": 1}
    assert list(path.parent.iterdir()) == [path]


def test_a_file_has_the_usual_permissions(path):
    singe.save({"n": 1}, path)
    path.with_name("other").touch()
    assert path.stat().st_mode == path.with_name("other").stat().st_mode


def test_a_file_of_format_1_stays_readable():
    fixture = Path(__file__).with_name("format-1.safetensors")
    like = {"model": Net(width=1), "options": Options(), "epoch": 0}
    loaded = singe.load(fixture, like=like)
    assert values(loaded["model"]) == {
        "first.weight": [[1, 2]],
        "first.bias": [3],
        "again": [[1, 2]],
        "seen": 4,
        "table": [5, 6],
    }
    assert (loaded["options"], loaded["epoch"]) == (Options(size=7), 8)
    assert loaded["model"].again.id == "53c081a8497f5283fcd1"
    assert singe.load(fixture).metadata == {"note": "format 1", "count": 9}


def test_a_newer_format_asks_for_an_upgrade(path):
    safetensors.numpy.save_file({}, path, metadata={"singe.format": "2"})
    with pytest.raises(singe.SingeError, match="Upgrade"):
        singe.load(path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda path: singe.save({"f": len}, path), "'f', which is a builtin"),
        (lambda path: singe.save({"a.b": 1, "a": {"b": 2}}, path), "two entries"),
        (lambda path: singe.save({"a": np.array(["x"])}, path), "array at 'a'"),
        (lambda path: singe.save(1, path, metadata={"k": len}), "JSON"),
        (lambda path: singe.save(1, path, metadata={"singe.format": "9"}), "reserved"),
        (lambda path: singe.save(1, path.with_suffix(".pkl")), r"end in \.safetensors"),
        (lambda path: singe.save(path, Net()), "path must be"),
        (lambda path: singe.load(path), "No such file"),
        (lambda path: singe.load(path, strict=False), "like="),
    ],
)
def test_a_wrong_argument_is_refused_and_nothing_is_written(path, call, message):
    with pytest.raises(singe.SingeError, match=message):
        call(path)
    assert not list(path.parent.iterdir())
