"""Every public name with its signature. To accept additions, run this file."""

import dataclasses
import importlib
import inspect
from pathlib import Path

import singe

LISTING = Path(__file__).parents[1] / "public_api.txt"
MODULES = [
    "singe",
    "singe.random",
    "singe.distributions",
    "singe.nn",
    "singe.optim",
    "singe.data",
    "singe.train",
    "singe.models",
    "singe.export",
    "singe.sklearn",
]
_MACHINERY = {"__init__", "__init_subclass__", "__post_init__", "__getattr__", "__new__"}


def signature(function):
    """Without annotations, which are no promise and print differently in each Python."""
    found = inspect.signature(function)
    parameters = [
        p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"
    ]
    for number, p in enumerate(parameters):
        if type(p.default) is object:  # a sentinel, which prints its address
            parameters[number] = p.replace(default=...)
        elif inspect.isroutine(p.default):
            parameters[number] = p.replace(default=p.default.__name__)
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def members(cls, public):
    """Those that it doesn't inherit from a class that is listed itself."""
    listed = {base for parent in cls.__mro__[1:] if parent in public for base in parent.__mro__}
    names = {
        name
        for base in cls.__mro__
        if base not in listed and base.__module__.startswith("singe")
        for name, value in vars(base).items()
        if not name.startswith("_") or (name.endswith("__") and inspect.isfunction(value))
        if not type(value).__module__.startswith("sklearn")  # which adds methods to subclasses
    }
    fields = (
        {field.name for field in dataclasses.fields(cls)}
        if dataclasses.is_dataclass(cls)
        else set()
    )
    return sorted(
        names - fields - _MACHINERY if not fields else {n for n in names - fields if n[0] != "_"}
    )


def describe(path, value, public):
    if value is singe.DType:  # only for annotations and isinstance
        yield f"class {path}"
    elif inspect.isclass(value):
        maker = value.__new__ if issubclass(value, tuple) else value.__init__
        yield f"class {path}{signature(maker) if inspect.isfunction(maker) else ''}"
        for name in members(value, public):
            member = getattr(value, name)
            yield f"{path}.{name}{signature(member) if callable(member) else ''}"
    elif inspect.isroutine(value):
        yield f"{path}{signature(value)}"
    elif inspect.ismodule(value) and path not in MODULES:
        for name in sorted(value.__all__):
            yield from describe(f"{path}.{name}", getattr(value, name), public)
    else:
        yield path


def lines():
    values = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in map(importlib.import_module, MODULES)
        for name in sorted(module.__all__)
    }
    public = {value for value in values.values() if inspect.isclass(value)}
    # What jit returns has no public name, but its members are a promise all the same.
    values["singe.jit()"] = type(singe.jit(print))
    return [line for path, value in values.items() for line in describe(path, value, public)]


if __name__ == "__main__":
    LISTING.write_text("\n".join(lines()) + "\n")
