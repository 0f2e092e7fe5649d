import contextlib
import copy
import dataclasses
import enum
import json
import math
import pickle
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pytest

import singe
from singe import Config, SingeError


class Decay(Config):
    pass


class Halving(Decay):
    every: int = 10


class Linear(Decay):
    end: float


class Padding(enum.Enum):
    SAME = "same"
    VALID = "valid"


class Net(Config):
    width: int = 64
    sizes: list[int] = [1, 2]  # noqa: RUF012
    activation: Literal["relu", "gelu"] = "relu"
    padding: Padding = Padding.SAME
    dtype: singe.DType = singe.float32


class Setup(Config):
    net: Net = Net()
    lr: float | Decay = 0.1
    betas: tuple[float, float] = (0.9, 0.99)
    clip: float | None = None
    limit: float | None = 1.0
    groups: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    names: dict[int, str] = dataclasses.field(default_factory=dict)
    folder: Path = Path("runs")

    def __post_init__(self):
        if self.clip is not None and self.clip <= 0:
            raise ValueError("clip must be positive")


RICH = Setup(
    net=Net(width=8, padding=Padding.VALID, dtype=singe.float16),
    lr=Linear(end=1e-7),
    limit=math.inf,
    groups={"z": {"lr": Halving(every=2)}, "*.bias": {"decay": 0, "on": True}},
    names={-1: 'é "x"\n\x7f'},
)


def test_numbers_are_converted_to_the_annotated_type():
    setup = Setup(lr=1, betas=[np.float32(0.5), 1], net=Net(width=np.int64(3)))
    assert (setup.lr, setup.betas, setup.net.width) == (1.0, (0.5, 1.0), 3)
    assert [type(x) for x in (setup.lr, *setup.betas, setup.net.width)] == [float] * 3 + [int]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Net(width="8"), "Net.width must be int, got '8'"),
        (lambda: Net(width=True), "Net.width must be int"),
        (lambda: Net(width=1.5), "Net.width must be int"),
        (lambda: Net(widht=8), "no field 'widht'. Did you mean 'width'"),
        (lambda: Net(8), "keywords only"),
        (lambda: Net(sizes=[1, "2"]), r"Net.sizes\[1\] must be int"),
        (lambda: Net(activation="tanh"), "must be 'relu' or 'gelu'"),
        (lambda: Linear(), "needs a value for 'end'"),
        (lambda: Setup(lr=Net()), "Setup.lr must be float or Decay"),
        (lambda: Setup(betas=(0.9,)), r"must be tuple\[float, float\]"),
        (lambda: Setup(groups={"a": {"b": np.ones(2)}}), "cannot hold a ndarray"),
        (lambda: Net().replace(depth=1), "no field 'depth'"),
    ],
)
def test_a_wrong_value_is_refused(build, message):
    with pytest.raises(SingeError, match=message) as caught:
        build()
    assert isinstance(caught.value, TypeError)


def test_own_checks_run_on_building_replacing_and_loading(tmp_path):
    (tmp_path / "c.json").write_text('{"clip": -1}')
    for build in (
        lambda: Setup(clip=-1),
        lambda: Setup().replace(clip=-1),
        lambda: Setup.load(tmp_path / "c.json"),
    ):
        with pytest.raises(ValueError, match="clip must be positive"):
            build()


def test_a_config_is_frozen_throughout():
    sizes = [1]
    net = Net(sizes=sizes)
    sizes.append(2)
    assert net.sizes == [1]
    with pytest.raises(SingeError, match=r"replace\(width="):
        net.width = 3
    with pytest.raises(SingeError):
        net.sizes.append(3)
    with pytest.raises(SingeError):
        RICH.groups["z"]["lr"] = 1


def test_configs_compare_by_value_and_by_the_order_of_dicts():
    same = [RICH.replace(), copy.deepcopy(RICH), pickle.loads(pickle.dumps(RICH))]
    assert {RICH, *same} == {RICH}
    assert RICH.replace(groups=dict(reversed(RICH.groups.items()))) != RICH


def test_an_inherited_default_is_not_overridden_silently():
    with pytest.raises(SingeError, match="needs an annotation"):

        class Wide(Net):
            width = 128


def test_a_string_annotation_may_name_a_local_config():
    class Inner(Config):
        size: int = 1

    class Outer(Config):
        inner: "Inner"

    assert Outer(inner=Inner(size=2)).inner.size == 2


@pytest.mark.parametrize("name", ["c.json", "c.toml"])
@pytest.mark.parametrize("config", [Setup(), RICH, Halving(every=3)], ids=["bare", "rich", "sub"])
def test_round_trip(tmp_path, name, config):
    config.save(tmp_path / name)
    assert type(config).__base__ is Config or Decay.load(tmp_path / name) == config
    assert type(config).load(tmp_path / name) == config


def test_toml_keeps_the_order_of_a_dict_with_a_table_before_a_number(tmp_path):
    setup = Setup(groups={"head": {"lr": Halving(), "decay": 0}})
    setup.save(tmp_path / "c.toml")
    assert Setup.load(tmp_path / "c.toml") == setup


def test_a_simple_config_is_saved_as_its_fields_alone(tmp_path):
    Net().save(tmp_path / "c.json")
    assert list(json.loads((tmp_path / "c.json").read_text())) == list(vars(Net()))


def test_a_file_may_write_a_whole_number_as_a_float(tmp_path):
    (tmp_path / "c.json").write_text('{"width": 1e2}')
    assert repr(Net.load(tmp_path / "c.json").width) == "100"


def test_toml_refuses_a_none_that_would_come_back_as_the_default(tmp_path):
    with pytest.raises(SingeError, match=r"limit.*JSON"):
        Setup(limit=None).save(tmp_path / "c.toml")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text"), [("c.json", '{"folder":\r\n"é"}'), ("C.TOML", 'folder = "é"\r\n')]
)
def test_files_are_read_as_editors_save_them(tmp_path, encoding, name, text):
    (tmp_path / name).write_bytes(text.encode(encoding))
    warns = pytest.warns(singe.SingeWarning, match="Windows-1252.*save it as UTF-8")
    with warns if encoding == "cp1252" else contextlib.nullcontext():
        assert Setup.load(tmp_path / name) == Setup(folder="é")


def test_json_may_have_comments_and_trailing_commas(tmp_path):
    (tmp_path / "c.json").write_text(
        """// it's a "trial
        {
          "lr": 1e-3, # "lr": 1
          /* "clip": 1,
             "limit": 2 */
          "betas": [0, 1, /* both */ ],
          "names": {"1": "a//b /* c */ #d ,] \\" {", "2": "\\\\",},
        }"""
    )
    names = {1: 'a//b /* c */ #d ,] " {', 2: "\\"}
    assert Setup.load(tmp_path / "c.json") == Setup(lr=0.001, betas=(0.0, 1.0), names=names)


def test_nan_and_an_undecodable_name_come_back_in_a_new_folder(tmp_path):
    setup, path = Setup(limit=float("nan"), folder="caf\udce9"), tmp_path / "new" / "c.json"
    setup.save(path)
    assert {Setup.load(path), setup} == {setup}
    with pytest.raises(SingeError, match="as JSON"):
        setup.save(tmp_path / "c.toml")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.json", '{"net": {"with": 3}}', "Setup.net has no field 'with'. Did you mean 'width'"),
        ("c.json", '{"lr": {"__type__": "os.system"}}', "no kind of Decay"),
        ("c.json", '{"lr": {"__type__": "Net"}}', "no kind of Decay"),
        ("c.json", '{"lr": {"__type__": "Linear", "end": "x"}}', "Setup.lr.end must be float"),
        ("c.json", '{"lr": 1, "lr": 2}', "'lr' is given twice"),
        ("c.json", '{"lr": }', "line 1 column 8"),
        ("c.toml", "clip = 1\nlr =\xa01", r"line 2.*near 'lr =\\xa01'"),
        ("c.toml", "", "is empty"),
        ("c.json", '{"net": {"width": 1.5}}', "must be int"),
        ("c.json", "[]", "one JSON object"),
        pytest.param("c.json", "[" * 100_000, "deeper than 64", id="deep"),
        pytest.param("c.toml", "a" + ".a" * 70 + " = 1", "deeper than 64", id="deep-toml"),
        pytest.param("c.toml", "\na" + ".a" * 50_000 + " = 1", "64 levels.*line 2", id="key"),
        pytest.param("c.toml", "[a" + " . 'a'" * 50_000 + "]", "64 levels", id="header"),
        pytest.param("c.toml", "a = {a" + '."a"' * 50_000 + " = 1}", "64 levels", id="inline"),
        pytest.param("c.toml", "a = " + "[{a = " * 50_000, "64 levels", id="brackets"),
        pytest.param(
            "c.toml",
            "".join(f"k{n}{'.a' * 60} = 1\n" for n in range(1700)),
            "limit of 100,000 dots",
            id="dots",
        ),
        pytest.param("c.toml", "lr = 0x" + "f" * 50_000, "limit of 4,300", id="hex"),
        pytest.param("c.toml", "lr = -0." + "1" * 50_000, "limit of 4,300", id="fraction"),
        pytest.param("c.json", '{"lr": ' + "1" * 50_000 + "}", r"4300.*digits\.$", id="digits"),
        pytest.param(
            "c.toml", f"['{'line 9 column 9 ' * 50_000}']\n" * 2, "at line 2, col", id="long-key"
        ),
        pytest.param("c.json", "{}" + " " * 2**24, "limit of 16 MiB", id="large"),
        pytest.param("c.json", '"\\' * 200_000, "not valid JSON", id="quotes"),
        (
            "c.json",
            '{"net": {"width": 1,\n "width": 2}}',
            "'width' is given twice: line 2 column 2",
        ),
        ("c.toml", "lr = 1\nlr = 2\n", "line 2.*near 'lr = 2'"),
        ("c.json", '/* a\nb */ {"lr": 1,, }', "line 2 column 15"),
        ("c.json", '{"betas": [,]}', "column 12"),
        ("c.json", '{"lr": 1} /* ', "comment has no end"),
        ("c.json", "{'lr': 1}", "plain double quotes"),
        ("c.toml", "folder = \u201ca\u201d", "plain double quotes"),
        ("c.json", r'{"folder": "C:\data"}', "two backslashes"),
        ("c.toml", r'folder = "C:\new"', "Setup.folder.*two backslashes"),
        ("c.json", '{"lr": "1e-3"}', "Setup.lr must be float.*without quotes"),
        ("c.toml", "learning-rate = 1", "Did you mean 'lr'"),
        ("c.toml", "Folder = 'a'", "Did you mean 'folder'"),
        ("c.toml", "width = 1", "put it under 'net'"),
        ("c.toml", "lr.every = 1", "field of Halving.*__type__"),
        ("c.toml", "lr.__type__ = 'halving'", "Did you mean 'Halving'"),
        ("c.toml", "net.activation = 'GELU'", "Did you mean 'gelu'"),
        ("c.toml", "net.padding = 'full'", "Use one of: same, valid"),
        ("c.toml", "net.dtype = 'flaot32'", "Did you mean 'float32'"),
        ("c.toml", "lr = ", "not valid TOML"),
        ("c.yaml", "lr: 1", ".json or .toml"),
        ("c.json", None, "No such file"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, text, message):
    if text is not None:
        (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(SingeError, match=message) as caught:
        Setup.load(tmp_path / name)
    assert name in str(caught.value)


def test_a_config_travels_in_the_metadata_of_a_record():
    record = singe.loads(singe.dumps({"x": singe.ones(1)}, metadata=RICH.to_dict()))
    assert Setup.from_dict(record.metadata) == RICH


def test_the_dict_is_plain_and_belongs_to_the_caller():
    table = RICH.to_dict()
    assert type(table) is type(table["net"]) is dict
    assert table["lr"] == {"__type__": "Linear", "end": 1e-7}
    table["net"]["sizes"].append(3)
    assert (RICH.net.sizes, Setup.from_dict(table).net.sizes) == ([1, 2], [1, 2, 3])
    assert Decay.from_dict(Halving(every=3).to_dict()) == Halving(every=3)


@pytest.mark.parametrize(
    ("table", "message"),
    [({"widht": 8}, "Did you mean 'width'"), ({"width": "8"}, "must be int"), ([], "takes a dict")],
)
def test_a_dict_is_checked(table, message):
    with pytest.raises(SingeError, match=message):
        Net.from_dict(table)


def test_dots_and_digits_in_strings_and_comments_count_for_no_limit(tmp_path):
    class Notes(Config):
        notes: dict[str, list[str]]

    long = "1." * 3000
    strings = [f'"\\"{long}"', f"'{long}'", f'"""a""\n{long}""""', f"'''a''\n{long}''''"]
    (tmp_path / "c.toml").write_text(f'# {long}\nnotes."{long}" = [{", ".join(strings)}]')
    expected = [f'"{long}', long, f'a""\n{long}"', f"a''\n{long}'"]
    assert Notes.load(tmp_path / "c.toml").notes == {long: expected}


def test_nested_unions_try_each_class_once_for_each_table():
    built = []

    class Left(Config):
        child: "Left | Right | None" = None
        side: Literal["left"]

    class Right(Config):
        child: "Left | Right | None" = None
        side: Literal["right"]

        def __post_init__(self):
            built.append(self)

    table = None
    for _ in range(12):
        table = {"child": table, "side": "right"}
    assert Right.from_dict(table).child.child.side == "right"
    assert len(built) == 12


def test_a_long_key_is_cut_short_in_the_places_beneath_it():
    class Groups(Config):
        groups: dict[str, list[int]]

    with pytest.raises(SingeError, match=r"^Groups.groups\['k{100}'\.\.\.\]\[1\] must be int"):
        Groups.from_dict({"groups": {"k" * 10_000: [1, "x"]}})
