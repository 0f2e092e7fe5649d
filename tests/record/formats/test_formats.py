"""What singe's own formats hold, who else can read them, and what they refuse."""

import gzip
import json
import math
from pathlib import Path

import numpy as np
import pytest
from record.samples import ENDINGS, Net, Options, bits, safetensors_of, torch_bytes, values
from support.optional import safetensors, safetensors_torch, torch

import singe
from singe import nn
from singe.core.dtypes import DTYPES
from singe.record import limits


def every_type(count):
    """Random bits, so with denormals and NaNs of any payload; all of them for the half types."""
    rng = np.random.default_rng(0)
    arrays = {}
    for name, dtype in DTYPES.items():
        raw = rng.integers(0, 2 if name == "bool" else 256, count * dtype.itemsize, np.uint8)
        arrays[name] = raw.view(dtype.numpy)
        if dtype.is_half and count >= 2**16:
            arrays[name] = np.arange(2**16, dtype=np.uint16).view(dtype.numpy)
        if dtype.is_float:
            special = [0.0, -0.0, math.inf, -math.inf, math.nan, -math.nan, 7.038531e-26]
            arrays[f"{name} special"] = np.array(special, dtype.numpy)
        elif dtype.is_int:
            arrays[f"{name} limits"] = np.array(dtype.limits, dtype.numpy)
    return singe.to_record(arrays)


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_bit_of_every_type_comes_back(tmp_path, ending):
    record = every_type(100_000)
    singe.save(record, tmp_path / f"r{ending}")
    assert bits(singe.load(tmp_path / f"r{ending}")) == bits(record)


@pytest.mark.parametrize("ending", ENDINGS)
def test_large_arrays_of_any_layout_and_byte_order_come_back(tmp_path, ending):
    grid = np.arange(120_000, dtype=np.int32).reshape(40_000, 3)
    saved = [grid.T, grid[::-1, 1:], grid.astype(">i4"), grid.T[None], np.zeros((0, 5))]
    singe.save(saved, tmp_path / f"r{ending}")
    for loaded, array in zip(singe.load(tmp_path / f"r{ending}").values(), saved, strict=True):
        np.testing.assert_array_equal(loaded.numpy(), array)


@pytest.mark.parametrize("ending", ENDINGS)
def test_any_text_serves_as_a_key_or_as_metadata(tmp_path, ending):
    text = 'é語 "]},\\\n\udc80' * 20_000
    singe.save({text: singe.ones(1)}, tmp_path / f"r{ending}", metadata={text: text})
    record = singe.load(tmp_path / f"r{ending}")
    assert (list(record), record.metadata) == ([text], {text: text})


def test_the_safetensors_package_and_singe_read_each_other(tmp_path):
    record = every_type(3)
    singe.save(record, tmp_path / "ours.safetensors", metadata={"format": "pt"})
    with safetensors.safe_open(tmp_path / "ours.safetensors", "pt") as file:
        assert file.metadata()["format"] == "pt"
    theirs = safetensors_torch.load_file(tmp_path / "ours.safetensors")
    assert all(str(x.dtype) == f"torch.{record[name].dtype}" for name, x in theirs.items())
    assert bits(singe.loads(safetensors_torch.save(theirs))) == bits(record)


def test_a_tie_is_stored_once():
    stored = safetensors_torch.load(singe.dumps(Net()))
    assert sorted(stored) == ["first.bias", "first.weight", "seen", "table"]


def test_a_json_record_is_strict_json_with_short_numbers(tmp_path):
    saved = {"x": singe.tensor([[0.1, 1e-7, -math.inf, math.nan]]), "best": math.inf}
    singe.save(saved, tmp_path / "r.json")
    singe.save(saved, tmp_path / "r.json.gz")
    text = (tmp_path / "r.json").read_bytes()
    assert gzip.decompress((tmp_path / "r.json.gz").read_bytes()) == text
    assert json.loads(text, parse_constant=pytest.fail)["tensors"] == {
        "x": {"dtype": "float32", "shape": [1, 4], "values": [0.1, 1e-7, "-Infinity", "NaN"]}
    }


def respelled(**options):
    return lambda text: json.dumps(json.loads(text), **options).encode()


@pytest.mark.parametrize(
    "rewrite",
    [
        respelled(indent=8, sort_keys=True),
        respelled(separators=(",", ":"), ensure_ascii=False),
        lambda text: json.dumps(
            json.loads(text, object_pairs_hook=lambda p: dict(p[::-1]))
        ).encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig") + b"\r\n",
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("-0.0,", "-0,").replace("[0.0,", "[0,").encode(),
        lambda text: gzip.compress(text.encode()),
    ],
    ids=["indented", "compact", "reversed", "notepad", "utf-16", "jq", "gzipped"],
)
def test_a_reformatted_json_record_is_the_same_record(tmp_path, rewrite):
    record, path = every_type(3000), tmp_path / "r.json"
    singe.save(record, path, metadata={"note": "é"})
    path.write_bytes(rewrite(path.read_text()))
    assert (bits(singe.load(path)), singe.load(path).metadata) == (bits(record), {"note": "é"})


def test_a_json_record_may_have_its_first_accent_after_many_numbers(tmp_path):
    path = tmp_path / "r.json"
    singe.save({"a": singe.ones(50_000), "é": singe.ones(1)}, path)
    document = json.loads(path.read_text())
    path.write_bytes(json.dumps(document, ensure_ascii=False).encode())
    assert list(singe.load(path)) == ["a", "é"]


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_file_of_format_1_stays_readable(ending):
    """Never write these files again: they stand for those that users have."""
    fixture = Path(__file__).with_name(f"format-1{ending}")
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


def test_the_spellings_of_json_format_1_stay_readable():
    record = singe.load(Path(__file__).with_name("format-1-elements.json"))
    assert {
        name: x.numpy().view(f"u{x.dtype.itemsize}").tolist() for name, x in record.items()
    } == {
        "bool": [1, 0],
        "int64": [2**63 - 1],
        "bfloat16": [0x3DCD, 0x7FC0, 0xFFC1],
        "float32": [0x3DCCCCCD, 0x80000000, 0x7F800000, 0xFF800000, 0x7FC00000, 0xFFC00001],
    }


@pytest.mark.parametrize(
    "data",
    [
        safetensors_of({"__metadata__": {"singe.format": "2"}, "w": {"dtype": "NEW"}}),
        b'{"metadata": {"singe.format": "2", "new": [1]}, "blocks": []}',
    ],
    ids=["safetensors", "json"],
)
def test_a_newer_format_asks_for_an_upgrade(data):
    with pytest.raises(singe.SingeError, match=r"record format 2.*Upgrade singe"):
        singe.loads(data)


@pytest.mark.parametrize("ending", ENDINGS)
def test_no_flipped_bit_and_no_truncation_goes_unnoticed(tmp_path, ending):
    path = tmp_path / f"value{ending}"
    singe.save({"w": nn.Param(singe.ones(2)), "n": 1}, path, metadata={"k": "v"})
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place])
        with pytest.raises(singe.SingeError, match=path.name):
            singe.load(path)
        flipped = whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :]
        if ending == ".json.gz" and unpacks_alike(flipped, whole):
            continue
        path.write_bytes(flipped)
        with pytest.raises(singe.SingeError, match=path.name):
            singe.load(path)


def unpacks_alike(first, second):
    """Some bits of a gzip file, such as those of its date, are no part of its contents."""
    try:
        return gzip.decompress(first) == gzip.decompress(second)
    except Exception:
        return False


@pytest.mark.parametrize("ending", [*ENDINGS, ".pt", ".ckpt"])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"\x89PNG\r\n\x1a\n" + bytes(50), "not"),
        (b'{"width": 64}', "not a singe record|misnamed"),
        (b"{}", "not a singe record|misnamed"),
    ],
)
def test_a_foreign_file_is_named_for_what_it_is(tmp_path, ending, data, cause):
    (tmp_path / f"r{ending}").write_bytes(data)
    with pytest.raises(singe.SingeError, match=rf"r{ending} .*({cause})"):
        singe.load(tmp_path / f"r{ending}")


def test_an_unknown_ending_is_read_by_content_and_a_wrong_one_is_refused(tmp_path):
    for name in ("last.ckpt", "last.safetensors"):
        (tmp_path / name).write_bytes(torch_bytes({"w": torch.ones(1)}))
    assert values(singe.load(tmp_path / "last.ckpt")) == {"w": [1]}
    with pytest.raises(singe.SingeError, match=r"misnamed.*\.pt"):
        singe.load(tmp_path / "last.safetensors")


def entry(dtype="U8", shape=(1,), offsets=(0, 1)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def json_tensor(shape, items=b""):
    return b'{"tensors": {"w": {"dtype": "int8", "shape": %b, "values": [%b]}}}' % (shape, items)


def bomb(start, filler):
    return gzip.compress(start) + gzip.compress(filler * 2**20) * 2000


REFUSED = {
    "ends inside its header": lambda: (2**31).to_bytes(8, "little") + b"{}",
    "limit of 64 MiB": lambda: safetensors_of(b"{" + b" " * 2**26 + b"}"),
    "limit of 4,000,000 items": lambda: safetensors_of(b'{"a":[' + b"[]," * 2**21 + b"0]}"),
    "deeper than 64": lambda: safetensors_of(b'{"a":' + b"[" * 100_000),
    "'b' starts at byte 0, not 1": lambda: safetensors_of({"a": entry(), "b": entry()}, b"x"),
    "header describes": lambda: safetensors_of({"a": entry("U8", [2**40], [0, 2**40])}),
    "no tensor can have": lambda: safetensors_of({"a": entry("U8", [0, 2**40, 2**40], [0, 0])}),
    "'F8_E4M3', which singe lacks": lambda: safetensors_of({"a": entry("F8_E4M3")}, b"x"),
    "neither true nor false": lambda: safetensors_of({"a": entry("BOOL")}, b"\2"),
    "header above the limit": lambda: bomb(b"{", b" "),
    "has a header above": lambda: bomb(b'{"metadata": {"a": "', b"a"),
    "list is too long": lambda: bomb(json_tensor(b"[9]")[:-4], b"0,"),
    "item of a list is too long": lambda: bomb(json_tensor(b"[9000000]")[:-4], b"0"),
    "unpacks to more than": lambda: json_tensor(b"[100000000000]"),
    "line 1 .* 'w': there are 1, and": lambda: json_tensor(b"[2]", b"1"),
    "does not fit int8": lambda: json_tensor(b"[1]", b"128"),
    "line 2 column 5: the key 'a' is given twice": lambda: b'{"metadata": {"a": "",\n "a": ""}}',
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_malformed_or_oversized_file_is_refused(message):
    with pytest.raises(singe.SingeError, match=message):
        singe.loads(REFUSED[message]())


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_header_that_could_not_be_read_is_not_written(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(limits, "HEADER_ITEMS", 300)
    path, saved = tmp_path / f"r{ending}", 0
    with pytest.raises(singe.SingeError, match="could not be loaded again"):
        for count in range(100):
            singe.save([singe.ones((1, 1))] * count, path)
            saved = count
            assert len(singe.load(path)) == count
    assert len(singe.load(path)) == saved > 10


def test_a_file_that_would_unpack_beyond_the_limit_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 0)
    with pytest.raises(singe.SingeError, match=r"could not be loaded again.*\.safetensors"):
        singe.save(singe.zeros(10**6), tmp_path / "r.json.gz")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("code", "size"), [("U32", 8), ("C64", 16), ("F8_E5M2", 2), ("F4", 1)])
def test_an_entry_of_a_type_that_singe_lacks_fails_only_when_it_is_wanted(code, size):
    header = {
        "a": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]},
        "odd": {"dtype": code, "shape": [2], "data_offsets": [1, 1 + size]},
        "z": {"dtype": "U8", "shape": [1], "data_offsets": [1 + size, 2 + size]},
    }
    file = safetensors_of(header, b"\7" + bytes(size) + b"\5")
    like, rest = {"a": singe.zeros(1), "z": singe.zeros(1)}, {"a": [7], "z": [5]}
    cause = f"'odd' with the element type '{code}'"
    assert values(singe.loads(file, like, rename={"odd": None})) == rest
    with pytest.warns(singe.SingeWarning, match="extra: odd"):
        assert values(singe.loads(file, like, strict=False)) == rest
    with pytest.raises(singe.SingeError, match=f"wanted: found {cause}"):
        singe.loads(file, like | {"wanted": singe.zeros(2)}, rename={"odd": "wanted"})

    with pytest.warns(singe.SingeWarning, match=cause):
        record = singe.loads(file)
    assert values(singe.loads(singe.dumps(dict(record)))) == rest
    assert values(singe.from_record(record, like, rename={"odd": None})) == rest
    for use in (lambda: record["odd"], lambda: singe.dumps(record)):
        with pytest.raises(singe.SingeError, match=cause):
            use()
