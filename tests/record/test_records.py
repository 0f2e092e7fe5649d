import errno
import math
import os

import numpy as np
import pytest
from record.samples import ENDINGS, Net, Options, values
from support.optional import safetensors_numpy, torch

import singe
from singe import nn, optim
from singe.core.errors import DTypeError, FormatError


@pytest.fixture(params=ENDINGS)
def path(request, tmp_path):
    return tmp_path / f"value{request.param}"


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


def test_loading_keeps_device_types_mode_and_frozen_parts(path):
    singe.save(Net(), path)
    like = Net().to("numpy").astype(singe.float64).freeze("first.bias").valid()
    loaded = singe.load(path, like=like)
    assert (loaded.devices(), loaded.table.dtype) == (["numpy"], singe.float64)
    assert not loaded.training and not loaded.again.tracked
    assert loaded.train().again.tracked and not loaded.train().first.bias.tracked


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_model_and_its_optimizer_go_on_alike_from_separate_files(tmp_path, ending):
    model = Net()
    model, optimizer = stepped(model, optim.Adam(lr=0.1).init(model))
    singe.save(model, tmp_path / f"m{ending}")
    singe.save(optimizer, tmp_path / f"o{ending}")
    loaded = (
        singe.load(tmp_path / f"m{ending}", like=Net()),
        singe.load(tmp_path / f"o{ending}", like=optim.Adam().init(Net())),
    )
    assert loaded[1].rule == optimizer.rule
    assert values(stepped(*loaded)) == values(stepped(model, optimizer))
    with pytest.raises(singe.SingeError, match="'Adam' is no kind of SGD"):
        singe.load(tmp_path / f"o{ending}", like=optim.SGD(lr=1).init(Net()))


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


def test_a_foreign_file_keeps_the_ids_of_like(tmp_path):
    path = tmp_path / "other.safetensors"
    source, like = Net(), Net()
    arrays = {name: x.numpy() for name, x in singe.to_record(source).items() if name != "again"}
    safetensors_numpy.save_file(arrays, path, metadata={"by": "other"})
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
        "  f: its float32 value 0.5 does not fit int64",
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


def test_bytes_serve_as_a_file_does(path):
    saved = Net()
    data = singe.dumps(saved, float_dtype=singe.float64, metadata={"n": 1})
    assert (singe.loads(data)["table"].dtype, singe.loads(data).metadata) == (
        singe.float64,
        {"n": 1},
    )
    singe.save(saved, path)
    for source in (data, bytearray(data), memoryview(path.read_bytes())):
        loaded = singe.loads(source, like=Net())
        assert (values(loaded), loaded.param_ids()) == (values(saved), saved.param_ids())
    with pytest.warns(singe.SingeWarning, match=r"model = singe\.loads"):
        singe.loads(data, like=Net())
    with pytest.raises(singe.SingeError, match="the data is damaged"):
        singe.loads(data[:-1])


def test_a_record_can_be_saved_again_and_used_twice(path):
    saved = Net()
    record = singe.loads(singe.dumps(saved, metadata={"n": 1}))
    singe.save(record, path)
    assert singe.load(path).metadata == {"n": 1}
    for source in (record, record, singe.load(path)):
        loaded = singe.from_record(source, like=Net())
        assert (values(loaded), loaded.param_ids()) == (values(saved), saved.param_ids())


def test_gradients_come_back_under_their_ids(path):
    model, other = Net(), Net()
    grads = model(singe.ones((1, 2))).sum().backward()
    singe.save(grads, path)
    loaded = singe.load(path, like=other(singe.ones((1, 2))).sum().backward())
    assert loaded[model.again].tolist() == grads[model.again].tolist()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_from_record_takes_pytorch_tensors_and_parameters(dtype):
    layer = torch.nn.Linear(3, 2).to(getattr(torch, dtype))
    like = nn.Linear(3, 2).astype(singe.float64)
    for mapping in (layer.state_dict(), dict(layer.named_parameters())):
        assert singe.from_record(mapping, like).weight.tolist() == layer.weight.tolist()


def test_from_record_takes_a_nested_checkpoint():
    checkpoint = {"model": {"w": np.ones(1)}, "epoch": 3, "name": "a", "groups": [{"lr": 0.5}]}
    like = {"model": {"w": singe.zeros(1)}, "epoch": 0, "name": "", "groups": [{"lr": 0.0}]}
    loaded = singe.from_record(checkpoint, like)
    assert values(loaded.pop("model")) == {"w": [1]}
    assert loaded == {"epoch": 3, "name": "a", "groups": [{"lr": 0.5}]}


@pytest.mark.parametrize(
    ("stored", "dtype"),
    [
        (np.int8(-1), singe.uint8),
        (np.int64(2), singe.bool),
        (np.int64(2**24 + 1), singe.float32),
        (np.float32("nan"), singe.int32),
        (np.float64(2.0**63), singe.int64),
        (np.float64(1e39), singe.bfloat16),
    ],
    ids=str,
)
def test_a_value_that_the_type_of_like_cannot_hold_is_refused(stored, dtype):
    with pytest.raises(singe.SingeError, match=f"x: its {stored.dtype} value .* not fit {dtype}"):
        singe.from_record({"x": stored}, like={"x": singe.zeros((), dtype=dtype)})


def test_a_prefix_in_the_record_gets_the_rename_that_removes_it():
    with pytest.raises(singe.SingeError) as caught:
        singe.from_record({"module.w": np.ones(1), "\x1b[2J": np.ones(1)}, {"w": singe.ones(1)})
    assert 'rename={r"^module\\.": ""}' in str(caught.value)
    assert "\x1b" not in str(caught.value)


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def full_disk(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    singe.save({"n": 1}, path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=f"{path.name}: No space"):
        singe.save({"n": 2}, path)
    assert singe.load(path, like={"n": 0}) == {"n": 1}
    assert list(path.parent.iterdir()) == [path]


def test_a_file_has_the_usual_permissions(path):
    singe.save({"n": 1}, path)
    path.with_name("other").touch()
    assert path.stat().st_mode == path.with_name("other").stat().st_mode


@pytest.mark.skipif(os.name != "posix", reason="Windows has no such modes")
def test_a_private_file_stays_private(path):
    path.touch(0o600)
    singe.save({"n": 1}, path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_the_longest_name_can_be_saved(tmp_path):
    path = tmp_path / f"{'語' * 83}.json"
    singe.save(1, path)
    assert singe.load(path, like=0) == 1


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def containing_itself():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda path: singe.save({"f": len}, path), "'f', which is a builtin"),
        (lambda path: singe.save({"a.b": 1, "a": {"b": 2}}, path), "two entries"),
        (lambda path: singe.save({"a": np.array(["x"])}, path), "array at 'a'"),
        (lambda path: singe.save(1, path, metadata={"k": len}), "JSON"),
        (lambda path: singe.save(1, path, metadata={"singe.format": "9"}), "reserved"),
        (lambda path: singe.save(path, Net()), "path must be"),
        (lambda path: singe.save(containing_itself(), path), "contains itself"),
        (lambda path: singe.save(1, path, metadata={"k": nested(70)}), "deeper than 64"),
        (lambda path: singe.save(np.ma.masked_less([1, 2], 2), path), "masked"),
        (lambda path: singe.save(1, path, float_dtype=singe.int8), "float_dtype must be one of"),
        (lambda path: singe.save(1, path, int_dtype=singe.bool), "int_dtype must be one of"),
        (lambda path: singe.save(1, path.with_name("a.pt")), r"end in \.safetensors"),
        (lambda path: singe.save(1, path, metadata={"k": {1: 2, "1": 3}}), "'1' is given twice"),
        (lambda path: singe.loads(singe.dumps(Net()), like=Net), "not the class Net"),
        (lambda path: singe.load("a\0.json"), "no file's name"),
        (lambda path: singe.loads(str(path)), "expected bytes"),
        (lambda path: singe.load(path), "No such file"),
        (lambda path: singe.load(path, strict=False), "like="),
    ],
)
def test_a_wrong_argument_is_refused_and_nothing_is_written(path, call, message):
    with pytest.raises(singe.SingeError, match=message):
        call(path)
    assert not list(path.parent.iterdir())


def test_a_missing_file_is_the_builtin_error_too(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.safetensors") as caught:
        singe.load(tmp_path / "absent.safetensors")
    assert isinstance(caught.value, singe.SingeError)


@pytest.mark.parametrize("path", ["w", "extra"])
def test_an_entry_of_a_type_that_singe_lacks_is_a_type_error_as_in_the_release(path):
    entries = {"w": np.ones(1), path: np.ones(1, np.complex64)}
    with pytest.raises(DTypeError, match=path) as caught:
        _ = singe.from_record(entries, like={"w": singe.ones(1)})
    assert isinstance(caught.value, TypeError) and isinstance(caught.value, FormatError)
