"""Write docs/reference.md from the signatures and docstrings of the public names: `make docs`."""

import ast
import dataclasses
import functools
import importlib
import inspect
import itertools
import re
import textwrap
from pathlib import Path

import singe

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
MODULES = [
    "singe",
    "singe.random",
    "singe.linalg",
    "singe.nn",
    "singe.nn.init",
    "singe.distributions",
    "singe.distributions.constraints",
    "singe.optim",
    "singe.data",
    "singe.data.augment",
    "singe.train",
    "singe.models",
    "singe.export",
    "singe.sklearn",
]
HEADER = """\
# API reference

Every public name, from its docstring. `make docs` writes this page, so edit the source, not this.

A class lists only the members that it adds to its base. Arguments after `*` are given by keyword, \
and the operands `x`, `x1` and `x2` of the tensor functions by position.
"""
# Only singe makes these, so their constructors are not for users.
GIVEN = {"DType", "Event", "Gradients", "Optimizer", "ParamId", "Record", "Tensor"}
# Only for annotations and isinstance, so its members are no promise.
OPAQUE = {"DType"}


@dataclasses.dataclass
class Entry:
    name: str
    signature: str = ""
    doc: str = ""
    base: str = ""
    call: str = ""
    """What a layer is called with, if that is more than one input."""
    members: list["Entry"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Section:
    name: str
    doc: str
    classes: list[Entry] = dataclasses.field(default_factory=list)
    functions: list[Entry] = dataclasses.field(default_factory=list)
    constants: list[str] = dataclasses.field(default_factory=list)
    aliases: list[tuple[str, str]] = dataclasses.field(default_factory=list)


# Reading the package.


def sections():
    modules = [importlib.import_module(name) for name in MODULES]
    homes = {}
    for module in modules:
        for path, value in exported(module):
            if inspect.isclass(value) or inspect.isroutine(value):
                homes.setdefault(value, path)

    found = []
    for module in modules:
        section = Section(module.__name__, docstring(module))
        for path, value in exported(module):
            if not (inspect.isclass(value) or inspect.isroutine(value)):
                section.constants.append(path)
            elif homes[value] != path:
                section.aliases.append((path, homes[value]))
            elif inspect.isclass(value):
                section.classes.append(class_entry(value, homes))
            else:
                section.functions.append(Entry(path, signature(value), docstring(value)))
        if module is singe:  # what jit returns has no public name, but has public members
            jit = next(entry for entry in section.functions if entry.name == "singe.jit")
            jit.members = list(members(type(singe.jit(print)), homes))
        found.append(section)
    return found


def exported(module):
    """Each name as programs spell it: `singe.exp`, but `nn.Linear`."""
    prefix = module.__name__
    if prefix not in ("singe.random", "singe.linalg", "singe.sklearn"):
        prefix = prefix.removeprefix("singe.")
    for name in sorted(module.__all__, key=lambda name: (name.lower(), name)):
        if not inspect.ismodule(value := getattr(module, name)):
            yield f"{prefix}.{name}", value


def class_entry(cls, homes):
    entry = Entry(homes[cls], doc=docstring(cls))
    entry.base = next((homes[base] for base in cls.__mro__[1:] if base in homes), "")
    if cls.__name__ not in GIVEN:
        entry.signature = constructor(cls)
    if cls.__name__ not in OPAQUE:
        entry.members = list(members(cls, homes))
    if issubclass(cls, singe.nn.Module) and cls is not singe.nn.Module:
        entry.base = "" if entry.base == "nn.Module" else entry.base  # it goes without saying
        call = signature(cls.forward)
        entry.call = call if "," in call and cls.forward is not singe.nn.Module.forward else ""
    return entry


def members(cls, homes):
    """Those of the class and its private bases. One that overrides is listed if it says more."""
    public_bases = [base for base in cls.__mro__[1:] if base in homes]
    covered = {base for parent in public_bases for base in parent.__mro__}
    seen = set()
    for owner in cls.__mro__:
        if owner in covered or not owner.__module__.startswith("singe"):
            continue
        notes = attribute_docstrings(owner)
        for name in dict.fromkeys([*notes, *method_names(owner), *vars(owner)]):
            if name.startswith("_") or name in seen:
                continue
            if type(vars(owner).get(name)).__module__.startswith("sklearn"):
                continue  # it adds methods to subclasses
            seen.add(name)
            entry = member(owner, name, notes)
            inherited = any(
                hasattr(base, name) or name in attribute_docstrings(base) for base in public_bases
            )
            if entry and (entry.doc or not (inherited or name in field_names(cls))):
                yield entry


def member(owner, name, notes):
    value = vars(owner).get(name)
    if isinstance(value, property):
        # A property that can be neither read nor set only explains a PyTorch habit.
        return None if value.fget is value.fset else Entry(name, doc=docstring(value.fget))
    if isinstance(value, functools.cached_property):
        return Entry(name, doc=docstring(value.func))
    if inspect.isfunction(value) or isinstance(value, classmethod | staticmethod):
        method = getattr(owner, name)
        name = name if inspect.isfunction(value) else f"{owner.__name__}.{name}"
        return Entry(name, signature(method), docstring(method))
    # A bare annotation may be there only for type checkers.
    return Entry(name, doc=notes.get(name, "")) if name in vars(owner) or notes[name] else None


def field_names(cls):
    """They are arguments of the constructor, which the class's own docstring explains."""
    if cls.__name__ in GIVEN:
        return ()
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return getattr(cls, "_fields", ())


def docstring(value):
    """Its own: not a base's, nor the signature that a dataclass or a named tuple makes up."""
    doc = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
    if not doc or (inspect.isclass(value) and doc.startswith(f"{value.__name__}(")):
        return ""
    return inspect.cleandoc(doc)


@functools.cache
def classes_in(file):
    tree = ast.parse(Path(file).read_text(encoding="utf-8"))
    return {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}


def body_of(cls):
    return classes_in(inspect.getfile(cls))[cls.__name__].body


def method_names(cls):
    """In the order of the source: that of `vars` changes when a member is patched and restored."""
    return [node.name for node in body_of(cls) if isinstance(node, ast.FunctionDef)]


def attribute_docstrings(cls):
    """Each attribute that the class's body declares, with the string below it, if any."""
    notes = {}
    for statement, following in itertools.pairwise([*body_of(cls), None]):
        match statement:
            case ast.AnnAssign(target=ast.Name(name)) | ast.Assign(targets=[ast.Name(name)]):
                match following:
                    case ast.Expr(ast.Constant(str(text))):
                        notes[name] = inspect.cleandoc(text)
                    case _:
                        notes[name] = ""
    return notes


def constructor(cls):
    if issubclass(cls, singe.Config):
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        parts = [field.name + default(field_default(field)) for field in fields]
        return f"({', '.join(['*', *parts])})" if parts else ""
    maker = cls.__new__ if issubclass(cls, tuple) else cls.__init__
    if not inspect.isfunction(maker) or maker.__module__ == "typing":  # a protocol has none
        return ""
    return signature(maker)


def field_default(field):
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return inspect.Parameter.empty if field.default is dataclasses.MISSING else field.default


def signature(function):
    """Names and defaults. Annotations are long, and each Python prints them differently."""
    parts, keywords_only = [], False
    for p in inspect.signature(function).parameters.values():
        if p.name == "self" or p.name.startswith("_"):
            continue
        if p.kind is p.KEYWORD_ONLY and not keywords_only:
            parts.append("*")
        keywords_only = p.kind in (p.VAR_POSITIONAL, p.KEYWORD_ONLY)
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        parts.append(stars + p.name + default(p.default))
    return f"({', '.join(parts)})"


def default(value):
    if value is inspect.Parameter.empty:
        return ""
    if type(value) is object:  # a sentinel, which would print its address
        return "=..."
    if inspect.isroutine(value) or inspect.isclass(value):
        return f"={value.__name__}"
    return "=" + repr(value).replace("'", '"')


# Writing Markdown.


def page(found):
    contents = ["| Module | Holds |", "|---|---|"]
    for section in found:
        anchor = section.name.replace(".", "")
        contents.append(f"| [{section.name}](#{anchor}) | {paragraphs(section.doc)[0]} |")
    blocks = [HEADER.strip(), "\n".join(contents)]
    for section in found:
        blocks += [f"## {section.name}", *paragraphs(section.doc)[1:]]
        if section.constants:
            blocks.append(f"Constants: {', '.join(f'`{name}`' for name in section.constants)}.")
        if section.aliases:
            blocks.append("\n".join(f"- `{a}` is `{b}`." for a, b in section.aliases))
        for title, entries in (("Classes", section.classes), ("Functions", section.functions)):
            if entries and section.classes and section.functions:
                blocks.append(f"### {title} of {section.name}")
            if entries:
                blocks.append("\n".join(map(item, entries)))
    return "\n\n".join(blocks) + "\n"


def item(entry):
    head = f"**{entry.name}**" + (f"`{entry.signature}`" if entry.signature else "")
    if entry.base:
        head += f", a subclass of `{entry.base}`"
    if entry.call:
        head += f", called with `{entry.call}`"
    first, *rest = paragraphs(entry.doc) or [""]
    text = "\n\n".join([f"{head}: {first}", *rest])
    text = "\n".join([text, *member_items(entry.members)])
    return "- " + textwrap.indent(text, "  ")[2:]


def member_items(entries):
    """An item for each, but one for all the methods that only point to a function of their name."""
    twins = {}
    for entry in entries:
        pointer = f"As `singe.{entry.name}`"
        if entry.doc.startswith(pointer) and "\n" not in entry.doc:
            twins.setdefault(entry.doc.removeprefix(pointer), []).append(entry.name)
        else:
            yield item(entry)
    for remark, names in twins.items():
        listed = ", ".join(f"**{name}**" for name in sorted(names))
        functions = f"`singe.{names[0]}`" if len(names) == 1 else "the functions of these names"
        yield f"- {listed}: As {functions}{remark}"


def paragraphs(doc):
    """Each on one line, except for indented ones, which are shown as they are."""
    return [
        f"```\n{textwrap.dedent(text)}\n```" if text.startswith(" ") else prose(text)
        for text in re.split(r"\n\n+", doc)
        if text
    ]


def prose(text):
    """With what Markdown would take for emphasis, a tag or a link escaped, outside code spans."""
    markup = r"(`[^`]*`)|(?<=[^\s*])\*|\*(?=[^\s*])|<(?=\w)|(?<=\])\(|(?<!\w)_"
    return re.sub(markup, lambda found: found[1] or "\\" + found[0], " ".join(text.split()))


if __name__ == "__main__":
    PAGE.write_text(page(sections()), encoding="utf-8", newline="\n")
