"""The fast path: straight-line Python that is generated for one kind of call, once that repeats.

With a small model, Python's overhead is a large part of each step. The generated function compares
its arguments with the call's tokens, without building or hashing new ones, and builds the result
from the outputs. Whatever it does not expect, it leaves to the general path.
"""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from singe.backends import devices
from singe.core import tree
from singe.core.ids import ParamId
from singe.graph.sizes import Point
from singe.tensor.base import Tensor
from singe.tensor.random.stream import RandomState
from singe.transforms.jit.donation import Donation
from singe.transforms.jit.flatten import (
    FlatForm,
    Flattenable,
    Flattener,
    Mark,
    Structure,
    TensorToken,
    Unflattener,
    held_tensors,
)
from singe.transforms.jit.program import NO_DRAWS
from singe.transforms.jit.specialization import Specialization
from singe.transforms.jit.static import Static

MISS: Any = object()
"""What a fast path returns for another kind of call, of which it has changed nothing."""
FastPath = Callable[[Sequence[Any], dict[str, Any]], Any]

_KEPT = 4
_NAMES = {
    "MISS": MISS,
    "NO_DRAWS": NO_DRAWS,
    "Donation": Donation,
    "FlatForm": FlatForm,
    "Static": Static,
    "Unflattener": Unflattener,
    "array": np.array,
    "backend_of": devices.backend_of,
    "from_flat_form": Flattenable._from_flat_form,
    "held_tensors": held_tensors,
    "new_tuple": tuple.__new__,
    "release": Flattenable._release,
    "tensor_of": Tensor._of,
}


class Signature(NamedTuple):
    """A kind of call, which its specialization has accepted."""

    specialization: Specialization
    point: Point | None
    arity: int
    """The number of positional arguments."""
    keywords: tuple[str, ...]
    tokens: list[Any]
    ids: list[ParamId]
    """Those of the arguments, and then those of what the function captures."""
    classes: list[type]
    """Of the mutable arguments."""
    donated: list[int]
    uses_default_device: bool
    precisions: Hashable
    """The default float type, and the state of `autocast`."""


class _Unusual(Exception):
    """There is no code for this token."""


class FastPaths:
    """Those of one function's latest kinds of call. Lists are replaced, since threads read them."""

    def __init__(self) -> None:
        self.latest: list[tuple[Signature, FastPath]] = []
        self._seen: list[Signature] = []

    def note(self, signature: Signature) -> None:
        """After a call has taken the general path. One that is seen only once gets no code."""
        known = [pair for pair in self.latest if pair[0] == signature]
        if not known and signature in self._seen:
            known = [(signature, _generated(signature))]
        self._seen = [signature, *self._seen][:_KEPT]
        if known:
            others = (pair for pair in self.latest if pair is not known[0])
            self.latest = [known[0], *others][:_KEPT]


def _generated(signature: Signature) -> FastPath:
    source = _Source()
    try:
        _write_call(source, signature)
    except _Unusual:
        return lambda args, kwargs: MISS
    return source.function()


class _Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names = dict(_NAMES)
        self._numbers = itertools.count()

    def constant(self, value: Any) -> str:
        """The user's keys and values never appear in the source, so alike calls share the code."""
        name = f"c{next(self._numbers)}"
        self._names[name] = value
        return name

    def assign(self, expression: str) -> str:
        name = f"v{next(self._numbers)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def unpack(self, expression: str, count: int) -> list[str]:
        names = [f"v{next(self._numbers)}" for _ in range(count)]
        self.lines.append(f"[{', '.join(names)}] = {expression}")
        return names

    def miss_if(self, *conditions: str) -> None:
        self.lines.append(f"if {' or '.join(conditions)}: return MISS")

    def function(self) -> FastPath:
        body = "".join(f"    {line}\n" for line in self.lines)
        exec(_compiled(f"def call(args, kwargs):\n{body}"), self._names)
        function: FastPath = self._names.pop("call")  # or it would be part of a cycle
        return function


@functools.lru_cache(maxsize=256)
def _compiled(text: str) -> types.CodeType:
    return compile(text, "<fast path of singe.jit>", "exec")


class _Holder(NamedTuple):
    name: str
    token: Structure | TensorToken
    ids: list[ParamId]


class _Matcher:
    """Writes the tests that values would be flattened to these tokens and ids."""

    def __init__(self, source: _Source, signature: Signature, ids: Iterator[ParamId]) -> None:
        self._source, self._ids, self._classes = source, ids, signature.classes
        self._loose_ids: set[ParamId] = set()
        self._count = 0
        self.values: list[str] = []
        """The items of a list of the run-time values."""
        self.holders: dict[int, _Holder] = {}
        self.objects: list[str] = []
        self.flat_forms: list[str] = []

    def match(self, names: Sequence[str], tokens: Iterator[Any]) -> None:
        source, constant = self._source, self._source.constant
        for name in names:
            token = next(tokens)
            if type(token) is Static:
                source.miss_if(self._differs(name, token))
            elif token is Mark.FLOAT:
                source.miss_if(f"type({name}) is not float")
                self._add(name)
            elif token is Mark.OBJECT:
                source.miss_if(f"type({name}) is not {constant(self._classes[len(self.objects)])}")
                self.objects.append(name)
            elif type(token) is Structure:
                self._match_structure(name, token)
            elif type(token) is TensorToken:
                self._match_tensor(name, token)
            elif type(token) is tree.Form:
                self.match(self._children(name, token), tokens)
            else:
                raise _Unusual

    def _add(self, item: str, count: int = 1) -> None:
        self.values.append(item)
        self._count += count

    def _differs(self, name: str, token: Static) -> str:
        constant, cls = self._source.constant, type(token.value)
        other = f"{name} is not {constant(token.value)}"
        if cls not in (int, float, str):
            return other
        unequal = f"type({name}) is not {constant(cls)} or Static({name}) != {constant(token)}"
        return f"{other} and ({unequal})"

    def _match_structure(self, name: str, structure: Structure) -> None:
        source, constant = self._source, self._source.constant
        ids = list(itertools.islice(self._ids, structure.ids))
        source.miss_if(f"type({name}) is not {constant(structure.type)}")
        flat = source.assign(f"{name}._cached_flat_form or {name}._flat_form()")
        source.miss_if(f"{flat}[0] is not {constant(structure)}", f"{flat}[2] != {constant(ids)}")
        self.flat_forms.append(flat)
        if structure.values:
            self.holders[self._count] = _Holder(name, structure, ids)
            self._add(f"*{flat}[1]", structure.values)

    def _match_tensor(self, name: str, token: TensorToken) -> None:
        source, constant = self._source, self._source.constant
        if token.device is None:
            source.miss_if(
                f"type({name}) is not {constant(np.ndarray)}",
                f"{name}.shape != {constant(token.shape)}",
                f"{name}.dtype != {constant(token.dtype.numpy)}",
            )
            self._add(f"{name}.copy()")
            return
        key = next(self._ids) if token.has_id else None
        # Without an id of its own, a tracked tensor might be the same object as another.
        if token.type._holds_history or key in self._loose_ids or (token.settings and not key):
            raise _Unusual
        metadata = f"{name}._metadata() != {constant((key, token.settings))}"
        source.miss_if(
            f"type({name}) is not {constant(token.type)}",
            f"{name}._shape != {constant(token.shape)}",
            f"{name}._dtype is not {constant(token.dtype)}",
            f"{name}._backend is not {constant(devices.backend_of(token.device))}",
            f"{name}._node is not None" if token.type is Tensor and not key else metadata,
        )
        self._loose_ids.update([key] if key else [])
        self.holders[self._count] = _Holder(name, token, [])
        self._add(f"{name}._data")

    def _children(self, name: str, form: tree.Form) -> list[str]:
        source, constant, count = self._source, self._source.constant, len(form.keys)
        if issubclass(form.type, Flattenable):  # it holds history, and was not flattened whole
            raise _Unusual
        source.miss_if(f"type({name}) is not {constant(form.type)}")
        if issubclass(form.type, tuple | list):
            source.miss_if(f"len({name}) != {count}")
            return source.unpack(name, count)
        if form.type is dict:
            source.miss_if(f"tuple({name}) != {constant(form.keys)}")
            return source.unpack(f"{name}.values()", count)
        found, children = source.unpack(f"{constant(tree.split)}({name})", 2)
        source.miss_if(f"{found} != {constant(form)}")
        return source.unpack(children, count)


def _write_call(source: _Source, signature: Signature) -> None:
    specialization, constant, ids = signature.specialization, source.constant, iter(signature.ids)
    keywords = f"tuple(kwargs) != {constant(signature.keywords)}"
    source.miss_if(f"len(args) != {signature.arity}", keywords if signature.keywords else "kwargs")
    names = source.unpack("args", signature.arity)
    if signature.keywords:
        names += source.unpack("kwargs.values()", len(signature.keywords))
    given = _Matcher(source, signature, ids)
    given.match(names, iter(signature.tokens))
    if signature.uses_default_device:
        source.miss_if(f"backend_of(None) is not {constant(specialization.program.backend)}")
    source.lines.append(f"values = [{', '.join(given.values)}]")
    source.lines += [f"del {flat}" for flat in given.flat_forms]  # or no memory could be reused
    objects, captured_ids = f"[{', '.join(given.objects)}]", list(ids)

    if specialization.is_simple and specialization.captured.is_whole:
        start = len(source.lines)
        try:
            _write_guards(source, signature, objects, captured_ids)
            _write_run(source, signature, given.holders)
            return
        except _Unusual:
            del source.lines[start:]
    own_ids = signature.ids[: len(signature.ids) - len(captured_ids)]
    holders = ", ".join(f"{place}: {holder.name}" for place, holder in given.holders.items())
    general = constant(functools.partial(_call_generally, signature, own_ids))
    source.lines.append(f"return {general}(values, {{{holders}}}, {objects})")


def _write_guards(source: _Source, signature: Signature, objects: str, ids: list[ParamId]) -> None:
    """What `Specialization.accept` does, but for the tests of the free sizes and of the ids."""
    specialization, constant = signature.specialization, source.constant
    captured, aliases = specialization.captured, specialization.alias_guards
    found = source.assign(f"{constant(specialization.guards.check)}({objects})")
    source.miss_if(f"type({found}) is int")
    if count := len(specialization.guards.input_names):
        matcher = _Matcher(source, signature, iter(ids))
        matcher.match(source.unpack(found, count), iter(captured.tokens))
        values = source.assign(f"[{', '.join(matcher.values)}]")
        if not captured.admits_all:
            source.miss_if(f"not {constant(captured.admits)}({values})")
        source.lines += [f"values += {values}", f"del {', '.join([values, *matcher.flat_forms])}"]
    if aliases.reads_values:
        source.miss_if(f"not {constant(aliases.hold_for)}(values, {constant(signature.ids)})")


def _write_run(source: _Source, signature: Signature, holders: dict[int, _Holder]) -> None:
    """What `Specialization.__call__` does."""
    specialization, constant = signature.specialization, source.constant
    program, places = specialization.program, set(signature.donated)
    releases, donation = _write_donation(source, {n: holders[n] for n in holders if n in places})
    from_numpy, to_numpy = constant(program.backend.from_numpy), constant(program.backend.to_numpy)
    for place in specialization.host_inputs:
        value = f"values[{place}]"
        converted = f"array({value})" if place in specialization.float_inputs else value
        source.lines.append(f"{value} = {from_numpy}({converted})")
    state = (
        source.assign(f"{constant(program.reserve_draws)}()") if program.has_drawn else "NO_DRAWS"
    )
    reusable, point = (
        constant(specialization.reusable(signature.donated)),
        constant(signature.point),
    )
    steps = [
        *releases,
        f"outputs = {constant(program.run)}(values, {reusable}, {state}, {point})",
        *(f"outputs[{n}] = float({to_numpy}(outputs[{n}]))" for n in specialization.float_outputs),
        *_Result(source, signature).lines(),
    ]
    recover = constant(functools.partial(_recover, signature))
    source.lines += ["try:", *(f"    {step}" for step in steps), "except BaseException as error:"]
    source.lines += [f"    {recover}(error, {donation}, {state})", "    raise"]


def _write_donation(source: _Source, donated: dict[int, _Holder]) -> tuple[list[str], str]:
    """The lines that take the values, and an expression for the `Donation` that they amount to."""
    releases, names, tensors, flattenables = [], [], [], []
    for place, (name, token, ids) in donated.items():
        if isinstance(token, Structure):
            source.miss_if(f"{name}._is_child")
            releases.append(f"release({name})")
            flattenables.append(f"({place}, {name}, *{source.constant((token, ids))})")
        elif token.type is Tensor:
            source.miss_if(f"id({name}) in held_tensors")
            releases.append(f"del {name}._data")
            tensors.append(f"({place}, {name})")
        names.append(f"id({name})")
    if len(names) > 1:
        source.miss_if(f"len({{{', '.join(names)}}}) < {len(names)}")
    return releases, f"Donation(values, [{', '.join(tensors)}], [{', '.join(flattenables)}])"


class _Result:
    """Writes what an `Unflattener` would do with `outputs`."""

    def __init__(self, source: _Source, signature: Signature) -> None:
        self._constant, self._position, self._lines = source.constant, 0, list[str]()
        self._tokens = signature.specialization.tokens_of_result(signature.point)
        self._ids = signature.specialization.ids_of_result(signature.ids)

    def lines(self) -> list[str]:
        try:
            result = self._next(iter(self._tokens), iter(self._ids))
        except _Unusual:
            tokens, ids = self._constant(self._tokens), self._constant(self._ids)
            return [f"return Unflattener({tokens}, outputs, {ids}).next()"]
        return [*self._lines, f"return {result}"]

    def _next(self, tokens: Iterator[Any], ids: Iterator[ParamId]) -> str:
        token, start, constant = next(tokens), self._position, self._constant
        if type(token) is tree.Form:
            children = "".join(f"{self._next(tokens, ids)}, " for _ in token.keys)
            join = "" if token.type is tuple else constant(token.join)
            self._lines.append(f"r{len(self._lines)} = {join}(({children}))")
            return f"r{len(self._lines) - 1}"
        if type(token) is Static and not isinstance(token.value, np.ndarray):
            return constant(token.value)
        if type(token) is Structure:
            self._position += token.values
            own = constant(list(itertools.islice(ids, token.ids)))
            fields = f"{constant(token)}, outputs[{start}:{self._position}], {own}"
            return f"from_flat_form(new_tuple(FlatForm, ({fields})))"
        self._position += 1
        if token is Mark.FLOAT:
            return f"outputs[{start}]"
        if type(token) is not TensorToken or token.type is not Tensor or token.settings:
            raise _Unusual
        fields = ", ".join(map(constant, (token.shape, token.dtype)))
        backend = constant(devices.backend_of(token.device))
        return f"tensor_of({backend}, outputs[{start}], {fields})"


def _flattened(signature: Signature, values: list[Any], ids: list[ParamId]) -> Flattener:
    arguments = Flattener()
    arguments.values, arguments.ids, arguments.point = values, ids, signature.point
    return arguments


def _call_generally(
    signature: Signature,
    ids: list[ParamId],
    values: list[Any],
    holders: dict[int, Any],
    objects: list[Any],
) -> Any:
    arguments, specialization = _flattened(signature, values, ids), signature.specialization
    arguments.holders, arguments.objects = holders, objects
    return (
        specialization(arguments, signature.donated) if specialization.accept(arguments) else MISS
    )


def _recover(
    signature: Signature, error: BaseException, donation: Donation, state: RandomState
) -> None:
    arguments = _flattened(signature, donation.values, signature.ids)
    signature.specialization.recover(error, arguments, donation, state)
