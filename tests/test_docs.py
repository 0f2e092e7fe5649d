"""The Python in the README and the manual runs. The blocks of a page share their variables."""

import collections
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from support import hub

import singe

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, ROOT / "CONTRIBUTING.md", *MANUAL]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
FENCED = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)


def read(page):
    return page.read_text(encoding="utf-8")


def run_blocks(page):
    """From a block that starts with `# downloads` on, skip unless its models can be had."""
    text, variables = read(page), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        if block[1].startswith("# downloads\n"):
            names = [name for name in hub._FILES if f'"{name}"' in text[: block.end()]]
            assert names, "a block that downloads must name a model of support/hub.py"
            for name in names:
                hub.folder_or_skip(name)
        lines_above = "\n" * text.count("\n", 0, block.start(1))  # for tracebacks
        exec(compile(lines_above + block[1], str(page), "exec"), variables)


def anchors(page):
    """As GitHub makes them from headings, with a number after one that repeats."""
    seen = collections.Counter()
    for heading in re.findall(r"^#+ (.*)", FENCED.sub("", read(page)), re.MULTILINE):
        words = re.sub(r"\[([^\]]*)\]\([^)]*\)", r"\1", heading.strip().lower())
        slug = re.sub(r"[^\w -]", "", words).replace(" ", "-")
        yield f"{slug}-{seen[slug]}" if seen[slug] else slug
        seen[slug] += 1


def links(text):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", text))
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose)


def broken_links(page):
    for link in links(read(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(read(p))], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_blocks(page)


def test_a_page_is_skipped_from_a_block_that_cannot_download(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "_folder_or_cause", lambda name: "no route")
    blocks = ["open('before', 'w').close()", '# downloads\n1 / "timm/resnet18.a1_in1k"', "1 / 0"]
    Path("page.md").write_text("".join(f"```python\n{block}\n```\n" for block in blocks))
    with pytest.raises(pytest.skip.Exception, match="no route"):
        run_blocks(Path("page.md"))
    assert Path("before").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    assert list(broken_links(page)) == []


def test_a_missing_page_or_heading_is_noticed(tmp_path):
    (tmp_path / "a.md").write_text("# On `cpu`, and off\n## Twice\n## Twice\n```\n# code\n```\n")
    good = ["a.md", "a.md#on-cpu-and-off", "a.md#twice-1", "#top"]
    bad = ["c.md", "c.md#top", "a.md#twice-2", "a.md#code", "#twice"]
    page = tmp_path / "b.md"
    page.write_text("# Top\n`f[0](x)`\n" + " ".join(f"[link]({link})" for link in good + bad))
    assert list(broken_links(page)) == bad


def test_the_readme_lists_every_page():
    table = "\n".join(line for line in read(README).splitlines() if line.startswith("|"))
    listed = {ROOT / link.partition("#")[0] for link in links(table)}
    assert [page.name for page in MANUAL if page not in listed] == []


def translations():
    """The first two cells of each row in the table of tensor functions for PyTorch's users."""
    section = read(ROOT / "docs" / "from-pytorch.md").split("\n## Tensors\n")[1].split("\n#")[0]
    for row in re.findall(r"^\| (`.*?) \| (.*?) \|", section, re.MULTILINE):
        yield from zip(*(re.findall(r"`(.*?)`", cell) for cell in row), strict=True)


@pytest.mark.parametrize(("theirs", "ours"), list(translations()))
def test_a_translation_from_pytorch_gives_the_same_result(theirs, ours):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, 4, 4), np.float32)
    arrays = {"x": x, "y": y, "mask": y > 0, "index": np.array([2, 0])}

    def evaluate(expression, package):
        tensors = {name: package.tensor(array) for name, array in arrays.items()}
        result = eval(expression, {package.__name__: package, "nn": singe.nn, "a": x, **tensors})
        if isinstance(result, tuple | list):
            return [np.asarray(part) for part in result]
        return [result.numpy() if hasattr(result, "numpy") else np.asarray(result)]

    for found, expected in zip(evaluate(ours, singe), evaluate(theirs, torch), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, strict=True)
