"""docs/reference.md is what tools/reference.py writes, and that covers every public name."""

import dataclasses
import importlib.util
import re
import typing
from pathlib import Path

import pytest
from support import public_api

from singe import nn

_spec = importlib.util.spec_from_file_location(
    "reference", Path(__file__).parents[1] / "tools" / "reference.py"
)
reference = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(reference)


@pytest.fixture(scope="module")
def sections():
    return reference.sections()


def test_the_page_is_current(sections):
    written = reference.PAGE.read_text(encoding="utf-8")
    assert reference.page(sections).splitlines() == written.splitlines(), "run: make docs"


def test_members_keep_their_order_when_one_is_patched_and_restored():
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(nn.LoRA, "weight")
    names = [member.name for member in reference.members(nn.LoRA, {nn.Module: "nn.Module"})]
    assert names == ["weight", "bias"]


def test_every_public_name_has_a_docstring(sections):
    missing = [section.name for section in sections if not section.doc]
    for entry in (e for section in sections for e in section.classes + section.functions):
        missing += [] if entry.doc else [entry.name]
        missing += [f"{entry.name}.{member.name}" for member in entry.members if not member.doc]
    assert missing == []


def test_every_public_module_has_a_section():
    submodules = {
        value.__name__
        for module in map(importlib.import_module, public_api.MODULES)
        for value in (getattr(module, name) for name in module.__all__)
        if isinstance(value, type(module))
    }
    assert set(reference.MODULES) == {*public_api.MODULES, *submodules}


def test_no_signature_shows_an_address_or_a_private_name(sections):
    signatures = [e.signature for s in sections for e in s.classes + s.functions]
    assert [text for text in signatures if re.search(r"<|0x|\b_", text)] == []


def test_only_a_docstring_of_its_own_counts():
    @dataclasses.dataclass
    class Automatic:
        x: int

    class Tuple(typing.NamedTuple):
        x: int

    class Own:
        """Says something."""

    class Heir(Own):
        pass

    found = [reference.docstring(cls) for cls in (Automatic, Tuple, Heir, Own)]
    assert found == ["", "", "", "Says something."]


def test_a_signature_has_names_and_defaults_alone():
    def function(x: int, /, *sizes: int, mode: str = "same", fn=abs, **rest: int) -> None: ...

    assert reference.signature(function) == '(x, *sizes, mode="same", fn=abs, **rest)'
    assert reference.signature(lambda x, *, axis=None: x) == "(x, *, axis=None)"


def test_shapes_and_formulas_are_not_taken_for_markup():
    text = "[a, *b] -> [*c], x * y ** 2, `*<i>_`, train/<name>, f[0](x), _a and W_ih."
    escaped = r"[a, \*b] -> [\*c], x * y ** 2, `*<i>_`, train/\<name>, f[0]\(x), \_a and W_ih."
    assert reference.prose(text) == escaped
