"""What docs/architecture.md says about the compiler and the source is true."""

import ast
import collections
import re
from pathlib import Path

import pytest
from support.passes import printed

import singe

PAGE = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text(encoding="utf-8")
PACKAGES = sorted(path.parent for path in Path(singe.__file__).parent.glob("*/__init__.py"))


def test_the_listings_are_what_the_passes_give():
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    after = printed(names["step"], (12, 16), (24, 12), (24, 16))
    listings = dict(re.findall(r"```text ([a-z ]+)\n(.*?)\n```", PAGE, re.DOTALL))
    assert after.pop("prepack") == after["build kernels"]
    assert listings.pop("inline").removesuffix("...") in after.pop("inline")
    assert listings == after


@pytest.mark.parametrize("package", PACKAGES, ids=lambda path: path.name)
def test_a_package_is_listed_and_has_no_two_classes_of_one_name(package):
    assert re.search(rf"^\| [^|]*`{package.name}`", PAGE, re.MULTILINE)
    modules = (ast.parse(path.read_bytes()) for path in package.rglob("*.py"))
    classes = (node for module in modules for node in module.body if isinstance(node, ast.ClassDef))
    counts = collections.Counter(node.name for node in classes)
    assert [name for name, count in counts.items() if count > 1] == []
