import hashlib
import io
import json
import pickle
import sys
import urllib.parse

import huggingface_hub.constants
import numpy as np
import pyarrow as pa
import pytest
from data.helpers import serving
from PIL import Image
from pyarrow import parquet

import singe
from singe import data

GREY = np.arange(6, dtype=np.uint8).reshape(2, 3)


def table(columns, features=None, **options):
    """A parquet file's bytes, with features noted as the `datasets` library notes them."""
    notes = features and {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(pa.table(columns, metadata=notes), file := io.BytesIO(), **options)
    return file.getvalue()


def picture(array=GREY):
    Image.fromarray(array).save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": None}


def self_naming(*names):
    return {name: table({"file": [name]}) for name in names}


def place(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def load(root, columns, features=None, /, **options):
    place(root, {"train.parquet": table(columns, features)})
    return data.HuggingFace(root, "train", **options)


@pytest.mark.parametrize(
    ("config", "wanted", "others"),
    [
        (None, ["mnist/train-00000-of-00001"], ["mnist/test-00000-of-00001"]),
        (None, ["data/train-0-of-2-ab12", "data/train-1-of-2-cd34"], ["data/train_2019-0-of-1"]),
        (None, ["default/train/0000", "default/train/0001"], ["default/test/0000", "x/train/0000"]),
        ("fr", ["fr/train-part0/0000", "fr/train-part1/0000"], ["en/train/0000"]),
        (None, ["data/train/train-0-of-1"], ["data/test/test-0-of-1"]),
        (None, ["train/part-00000-ab.c000.snappy"], ["test/part-00000-ab.c000.snappy"]),
        (None, ["train/data"], ["test/data"]),
        (None, ["train_2", "train_10"], ["test_1", "._train_2", ".cache/train_3"]),
        (None, ["data/0000", "data/0001"], []),
        (None, ["train", "train_extra"], ["test", "pretrain"]),
        (None, ["train", "more_train", "training"], ["dev"]),
        (None, ["data/train/0000", "data/train/extra"], ["data/test/extra", "train"]),
        (None, ["data/train-00000-of-00001"], ["data/train_x-00000-of-00001", "old/train"]),
        (None, ["en/train-0-of-1", "fr/train-0-of-2", "fr/train-1-of-2"], ["en/test-0-of-1"]),
        ("en", ["en/train", "en/train_extra"], ["fr/train"]),
        ("en", ["data/en/train-0-of-1"], ["data/fr/train-0-of-1"]),
        (None, ["a", "b/c"], ["_delta_log/0.checkpoint"]),
    ],
)
def test_layouts(tmp_path, config, wanted, others):
    root = place(tmp_path, self_naming(*(f"{name}.parquet" for name in others + wanted[::-1])))
    rows = data.HuggingFace(root, "train", config=config)
    assert [row["file"].removesuffix(".parquet") for row in rows] == wanted


@pytest.mark.parametrize(
    ("split", "wanted"),
    [("validation", ["valid", "dev"]), ("dev", ["dev"]), ("unsupervised", ["unsupervised"])],
)
def test_a_split_is_found_by_a_keyword_or_by_its_own_name(tmp_path, split, wanted):
    files = self_naming(*(f"{name}.parquet" for name in ("dev", "valid", "unsupervised")))
    rows = data.HuggingFace(place(tmp_path, files), split)
    assert [row["file"].removesuffix(".parquet") for row in rows] == wanted


def card(configs):
    return {"README.md": f"---\nlicense: mit\nconfigs: {configs}\n---\n# A set\n---\n".encode()}


CARD_FILES = ("train", "v2/a", "v2/b", "v2/.c", "v2/old/d", "en/train", "en/test")


@pytest.mark.parametrize(
    ("configs", "config", "wanted"),
    [
        ("[{config_name: x, data_files: [{split: train, path: v2/*}]}]", None, ["v2/a", "v2/b"]),
        ("[{config_name: x, data_files: ./v2/**}]", "x", ["v2/a", "v2/b", "v2/old/d"]),
        (
            "[{config_name: x, data_files: [v2/b.parquet, '**/[ad].*']}]",
            None,
            ["v2/b", "v2/a", "v2/old/d"],
        ),
        ("[{config_name: x, data_dir: v2, data_files: 'a*'}]", None, ["v2/a"]),
        ("[{config_name: x}, {config_name: 2020, data_dir: en}]", "2020", ["en/train"]),
        ("[{config_name: x}, {config_name: y, data_dir: en, default: true}]", None, ["en/train"]),
        ("[{config_name: default, data_files: en/tr*}]", "en", ["en/train"]),
        ("[en, fr]", "en", ["en/train"]),
    ],
)
def test_a_card_says_where_the_files_are(tmp_path, configs, config, wanted):
    files = self_naming(*(f"{name}.parquet" for name in CARD_FILES)) | card(configs)
    files["README.md"] = b"\xef\xbb\xbf" + files["README.md"].replace(b"\n", b"\r\n")
    rows = data.HuggingFace(place(tmp_path, files), "train", config=config)
    assert [row["file"].removesuffix(".parquet") for row in rows] == wanted


def test_rows_run_on_across_files_and_row_groups(tmp_path):
    shards = [range(5), [], range(5, 12)]
    files = {
        f"train-{number}-of-3.parquet": table({"n": pa.array(shard, pa.int64())}, row_group_size=2)
        for number, shard in enumerate(shards)
    }
    rows = pickle.loads(pickle.dumps(data.HuggingFace(place(tmp_path, files), "train")))
    assert (list(rows), rows[-1], rows.classes) == ([{"n": n} for n in range(12)], {"n": 11}, None)


@pytest.mark.parametrize("processes", [False, True])
def test_images_are_decoded_and_rows_are_batched(tmp_path, processes):
    columns = {"image": [picture()] * 2, "label": [1, 0], "text": ["a", "b"], "ids": [[1, 2]] * 2}
    features = {"image": {"_type": "Image"}, "label": {"names": ["x", "y"], "_type": "ClassLabel"}}
    rows = load(tmp_path, columns, features)
    (batch,) = data.DataLoader(rows, 2, workers=1, processes=processes)
    np.testing.assert_array_equal(batch["image"].numpy(), np.array([[GREY]] * 2), strict=True)
    assert (batch["label"].tolist(), batch["text"]) == ([1, 0], ["a", "b"])
    assert (batch["ids"].tolist(), rows.classes) == ([[1, 2]] * 2, ["x", "y"])


def test_image_columns_are_found_without_features_and_can_be_made_alike(tmp_path):
    columns = {"image": [picture(), picture(np.zeros((5, 5, 4), np.uint8))], "note": [None, "a"]}
    assert [row["image"].shape for row in load(tmp_path, columns)] == [(1, 2, 3), (3, 5, 5)]
    (batch,) = data.DataLoader(load(tmp_path, columns, columns=["image"], size=4, mode="RGB"), 2)
    assert {name: x.shape for name, x in batch.items()} == {"image": (2, 3, 4, 4)}


def test_lists_of_images_are_decoded_and_sound_is_not(tmp_path):
    sound = {"bytes": b"RIFF", "path": "a.wav"}
    features = {"pages": {"feature": {"_type": "Image"}}, "sound": {"_type": "Audio"}}
    (row,) = load(tmp_path, {"pages": [[picture(), None]], "sound": [sound]}, features)
    assert (row["pages"][0].tolist(), row["pages"][1]) == ([GREY.tolist()], None)
    assert row["sound"] == sound


@pytest.mark.parametrize(
    ("cell", "cause"),
    [({"bytes": b"junk"}, "is not an image"), ({"path": "a.png"}, "only the path 'a.png'")],
)
def test_a_broken_image_is_named(tmp_path, cell, cause):
    rows = load(tmp_path, {"image": [picture(), cell]})
    with pytest.raises(singe.SingeError, match=f"train.parquet, row 1, column image.*{cause}"):
        list(rows)


ONE = table({"a": [1]})


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"train.csv": b""}, {}, "has no parquet files"),
        ({"test.parquet": ONE}, {}, r"no split 'train', only \['test'\]"),
        ({"x/partial-train/0000.parquet": ONE}, {}, r"only \['partial-train'\]"),
        ({"train.csv": b"", "notes.parquet": ONE}, {}, "no split 'train'"),
        *(
            ({"train.parquet": ONE} | card(configs), {}, message)
            for configs, message in [
                ("[{config_name: a}, {config_name: b}]", r"config=, one of \['a', 'b'\]"),
                ("[{config_name: a, data_files: [{split: x, path: '*'}]}]", r"only \['x'\]"),
                ("[{config_name: a, data_files: ../train.parquet}]", "no file '../train"),
                ("[{config_name: a, filters: [[a, '>', 1]]}]", "has filters"),
                ("[{data_files: x}]", "README.md has configs.*config_name"),
                ("[{", "README.md has configs"),
            ]
        ),
        ({"a/train.parquet": ONE}, {"config": "b"}, r"no config 'b', only \['a'\]"),
        ({"train-0-of-2.parquet": ONE}, {}, "has 1 of the 2 files"),
        ({"train-0-of-2.parquet": ONE, "train-0-of-1.parquet": ONE}, {}, "mixes sets of 1 and 2"),
        ({"train.parquet": ONE[:-1]}, {}, "train.parquet is damaged"),
        ({"train.parquet": b""}, {}, "train.parquet is damaged"),
        ({"train.parquet": b"version https://git-lfs"}, {}, "git lfs pull"),
        ({"train_1.parquet": ONE, "train_2.parquet": table({"b": [1]})}, {}, "has the columns"),
        ({"train.parquet": ONE}, {"columns": ["b"]}, r"no column 'b', only \['a'\]"),
        ({"train.parquet": ONE}, {"columns": "a"}, "list of names"),
        ({"train.parquet": ONE}, {"size": 8}, "size and mode are for images"),
        ({"train.parquet": ONE}, {"revision": "v1"}, "no revision"),
    ],
)
def test_what_cannot_be_read_is_explained(tmp_path, files, options, message):
    with pytest.raises(singe.SingeError, match=message):
        data.HuggingFace(place(tmp_path, files), "train", **options)


def test_no_damaged_byte_gives_an_error_that_does_not_name_the_file(tmp_path):
    content = table({"text": ["one", "two"], "n": [1, 2]}, store_schema=False)
    refused = 0
    for at in range(len(content)):
        damaged = content[:at] + bytes([content[at] ^ 0x81]) + content[at + 1 :]
        try:
            list(data.HuggingFace(place(tmp_path, {"train.parquet": damaged}), "train"))
        except singe.SingeError as error:
            assert "train.parquet" in str(error)
            refused += 1
    assert refused


def test_a_path_that_is_no_folder_is_not_sent_to_the_hub(tmp_path, hub):
    place(tmp_path, {"train.parquet": ONE})
    for repo in (tmp_path / "nothing", "./nothing", str(tmp_path / "train.parquet")):
        with pytest.raises(OSError, match="folder"):
            data.HuggingFace(repo, "train")
    assert hub.requests == []


def test_without_pyarrow_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match="hub extra"):
        data.HuggingFace(tmp_path, "train")


class Hub:
    """As much of the Hub's protocol as its client needs for the one dataset `me/set`."""

    PAGE = 1000

    def __init__(self):
        self.revisions, self.requests, self.downloads, self.refusal = {}, [], [], None

    def answer(self, path):
        route, _, query = path.partition("?")
        self.requests.append(path := urllib.parse.unquote(route))
        if self.refusal:
            return self.refusal, {}, b""
        commits = {hashlib.sha1(name.encode()).hexdigest(): name for name in self.revisions}
        if path.startswith("/datasets/me/set/resolve/"):
            commit, name = path.split("/", 5)[5].split("/", 1)
            content = self.revisions[commits[commit]][name]
            self.downloads.append(name)
            return (
                200,
                {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()},
                content,
            )
        if not path.startswith("/api/datasets/me/set"):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if commit := path.partition("/tree/")[2]:
            return self._page(self.revisions[commits[commit]], route, urllib.parse.parse_qs(query))
        revision = path.partition("/revision/")[2] or "main"
        if revision not in self.revisions:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit = next(commit for commit, name in commits.items() if name == revision)
        files = [{"rfilename": name} for name in self.revisions[revision]][: self.PAGE]
        return 200, {}, json.dumps({"id": "me/set", "sha": commit, "siblings": files}).encode()

    def _page(self, files, route, query):
        entries = [{"type": "directory", "path": "train-folder.parquet", "oid": "0"}]
        entries += [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
        start = int(query.get("cursor", [0])[0])
        end = start + self.PAGE
        link = f'<{huggingface_hub.constants.ENDPOINT}{route}?cursor={end}>; rel="next"'
        return 200, {"Link": link} if entries[end:] else {}, json.dumps(entries[start:end]).encode()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub()
    monkeypatch.setenv("SINGE_CACHE", str(tmp_path / "cache"))
    with serving(hub.answer) as address:
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        yield hub


def files_of(split, **options):
    return [row["file"] for row in data.HuggingFace("me/set", split, **options)]


def test_only_the_split_is_downloaded_and_only_once(hub):
    hub.revisions["main"] = self_naming("set/train-0-of-1.parquet", "set/test-0-of-1.parquet")
    assert files_of("test") == ["set/test-0-of-1.parquet"]
    assert set(hub.downloads) == {"set/test-0-of-1.parquet"}
    hub.downloads.clear()
    assert (files_of("test"), hub.downloads) == (["set/test-0-of-1.parquet"], [])


def test_converted_files_stand_in_for_the_newest_revision_alone(hub):
    hub.revisions = {"main": {"train.csv": b""}, "v1": self_naming("test.parquet")}
    with pytest.raises(singe.SingeError, match="me/set has no parquet files"):
        files_of("train")
    hub.revisions["refs/convert/parquet"] = self_naming("default/train/0000.parquet")
    assert files_of("train") == ["default/train/0000.parquet"]
    assert files_of("test", revision="v1") == ["test.parquet"]
    with pytest.raises(singe.SingeError, match="no split 'train'"):
        files_of("train", revision="v1")


def test_files_beyond_the_first_page_are_found(hub):
    others = dict.fromkeys((f"test_{number}.parquet" for number in range(2100)), b"")
    hub.revisions["main"] = self_naming("train_a.parquet") | others | self_naming("train_b.parquet")
    assert files_of("train") == ["train_a.parquet", "train_b.parquet"]


def test_the_card_on_the_hub_picks_the_files_and_the_converted_config(hub):
    configs = (
        "[{config_name: a, data_files: v2/*}, {config_name: b, data_files: b.csv, default: true}]"
    )
    hub.revisions["main"] = self_naming("train.parquet", "v2/x.parquet", "b.csv") | card(configs)
    hub.revisions["refs/convert/parquet"] = self_naming(
        "a/train/0000.parquet", "b/train/0000.parquet"
    )
    assert files_of("train", config="a") == ["v2/x.parquet"]
    assert files_of("train") == ["b/train/0000.parquet"]


def test_a_partial_conversion_is_explained_and_can_be_asked_for(hub):
    converted = self_naming("en/partial-train/0000.parquet", "en/test/0000.parquet")
    hub.revisions = {"main": {"train.csv": b""}, "refs/convert/parquet": converted}
    with pytest.raises(singe.SingeError, match=r"just the start of a large.*'partial-train'"):
        files_of("train")
    assert files_of("partial-train") == ["en/partial-train/0000.parquet"]


def test_the_last_download_serves_when_the_hub_does_not(hub, monkeypatch):
    hub.revisions["main"] = self_naming("train.parquet", "test.parquet")
    files_of("train")
    hub.refusal = 503
    with pytest.warns(singe.SingeWarning, match="last download of me/set"):
        assert files_of("train") == ["train.parquet"]
    with pytest.raises(OSError, match=r"(?s)cannot download the dataset me/set.*503"):
        files_of("test")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert (files_of("train"), hub.requests) == (["train.parquet"], [])


def test_an_unknown_dataset_is_named(hub):
    with pytest.raises(singe.SingeError, match=r"(?s)dataset me/other.*Check the name"):
        data.HuggingFace("me/other", "train")
