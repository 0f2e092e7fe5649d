"""A symbolic copy of a running frame's stack, updated one instruction at a time."""

from __future__ import annotations

import builtins
import ctypes
import operator
import sys
from collections.abc import Callable, Sequence
from types import CellType, FrameType
from typing import Any

from singe.transforms.jit.guards.bytecode import Instruction, decode
from singe.transforms.jit.guards.calls import CallModel, PendingFrame
from singe.transforms.jit.guards.kinds import CONTAINERS, Kind, kind_of, kind_of_class
from singe.transforms.jit.guards.operands import MISSING, UNKNOWN, Operand, Read, Unknown, reads_of

_NULL = Operand(Unknown())
"""The NULL that Python pushes for a call without a `self`."""
_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
}

_Handler = Callable[["ShadowFrame", Instruction], None]
_HANDLERS: dict[str, _Handler] = {}


def _handles(names: str) -> Callable[[_Handler], _Handler]:
    """Register a handler for these opcodes, which cover all supported versions of Python."""

    def register(handler: _Handler) -> _Handler:
        _HANDLERS.update(dict.fromkeys(names.split(), handler))
        return handler

    return register


def local_variables(frame: FrameType) -> Any:
    if sys.version_info >= (3, 13):
        return frame.f_locals
    # Python writes `f_locals` back when the trace function returns, which could overwrite a closure
    # variable that another thread has set by then. So write it back at once.
    write_back, reference = ctypes.pythonapi.PyFrame_LocalsToFast, ctypes.py_object(frame)
    variables = frame.f_locals
    write_back(reference, 0)
    return variables


class ShadowFrame:
    """Models each instruction before it runs. At an unknown one, the whole stack escapes."""

    def __init__(self, calls: CallModel, frame: FrameType, *, is_users_code: bool) -> None:
        self.closures: list[dict[str, CellType]] = []
        """The external cells that may hold the frame's free variables."""
        self.variables: dict[str, tuple[Read, ...]] = {}
        """The uncommitted reads that each local variable depends on."""
        self.pending: PendingFrame | None = None
        self.provisional: tuple[Read, ...] = ()
        self.returned: tuple[Read, ...] = ()
        self.is_output = False
        self._calls, self._reads = calls, calls.reads
        self._is_users_code = is_users_code
        self._code = frame.f_code
        self._instructions = decode(frame.f_code)
        self._frame: Any = None
        self._last: Instruction | None = None
        self._afterwards: tuple[Operand, Callable[[], Operand]] | None = None
        self._stack: list[Operand] = []
        self._keywords = 0

    def step(self, frame: FrameType) -> None:
        instruction, calls = self._instructions[frame.f_lasti], self._calls
        if instruction is self._last:  # reported twice when it has an EXTENDED_ARG
            return
        self._last, self._frame, calls.is_users_code = instruction, frame, self._is_users_code
        if self._afterwards:
            result, find = self._afterwards
            found = find()
            result.value = UNKNOWN if found.value is MISSING else found.value
            result.reads = found.reads
        if self.pending:  # no frame started and took over these reads
            self._reads.commit(reads_of(self.pending.args))
        while len(self._stack) > instruction.depth:
            calls.escape(self._stack.pop())
        self._stack += [Operand() for _ in range(instruction.depth - len(self._stack))]

        calls.pending, calls.afterwards, calls.provisional, calls.is_output = None, None, (), False
        try:
            _HANDLERS.get(instruction.name, ShadowFrame._escape_stack)(self, instruction)
        finally:
            self._frame = None  # avoid a reference cycle with the frame
        self.pending, self._afterwards = calls.pending, calls.afterwards
        if self.pending and self.pending.result not in self._stack:
            self.pending = self.pending._replace(result=None)
        self.provisional, self.is_output = calls.provisional, calls.is_output

    def unwind(self, error: BaseException) -> None:
        """The last instruction raised."""
        if self._last and self._last.name == "FOR_ITER" and type(error) is StopIteration:
            return
        self._reads.commit(self.provisional)
        self._afterwards, self._last, self.is_output = None, None, False
        self._escape_stack()
        if self._calls.observer:
            self._calls.observer.on_error(error)

    def _pop(self, count: int) -> list[Operand]:
        start = len(self._stack) - count
        popped, self._stack[start:] = self._stack[start:], []
        return popped

    def _push(self, operand: Operand) -> None:
        self._stack.append(Operand(UNKNOWN, operand.reads) if operand.value is MISSING else operand)

    def _push_callable(self, operand: Operand, slots: int) -> None:
        """Push a function, and the NULL for its `self` if the instruction pushes two slots."""
        self._push(operand)
        if slots == 2:
            self._stack.insert(len(self._stack) - (sys.version_info < (3, 13)), _NULL)

    def _escape_stack(self, _: Instruction | None = None) -> None:
        self._calls.escape(*self._stack)
        self._stack.clear()

    # The stack itself.

    @_handles("NOP RESUME PRECALL NOT_TAKEN FOR_ITER END_FOR POP_ITER DELETE_FAST LOAD_CLOSURE")
    @_handles("JUMP_FORWARD JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT MAKE_CELL COPY_FREE_VARS")
    def _nothing(self, _: Instruction) -> None:
        """Any value that these push is unknown, and `step` adds it to the stack."""

    @_handles("POP_TOP")
    def _drop(self, _: Instruction) -> None:
        self._pop(1)

    @_handles("COPY")
    def _copy(self, op: Instruction) -> None:
        self._stack.append(self._stack[-op.arg])

    @_handles("SWAP")
    def _swap(self, op: Instruction) -> None:
        self._stack[-1], self._stack[-op.arg] = self._stack[-op.arg], self._stack[-1]

    @_handles("PUSH_NULL")
    def _null(self, _: Instruction) -> None:
        self._push(_NULL)

    @_handles("LOAD_CONST LOAD_SMALL_INT")
    def _constant(self, op: Instruction) -> None:
        self._push(Operand(op.value))

    @_handles("LOAD_COMMON_CONSTANT")
    def _common_constant(self, op: Instruction) -> None:
        self._push(Operand({"None": None, "True": True, "False": False}.get(op.text, UNKNOWN)))

    @_handles("COMPARE_OP UNARY_INVERT UNARY_POSITIVE MAKE_FUNCTION SET_FUNCTION_ATTRIBUTE")
    def _opaque(self, op: Instruction) -> None:
        self._push(self._calls.escape(*self._pop(1 - op.effect)))

    @_handles("GET_ITER YIELD_VALUE")
    def _escape_top(self, _: Instruction) -> None:
        self._calls.escape(*self._pop(1))

    @_handles("RETURN_VALUE")
    def _return(self, _: Instruction) -> None:
        self.returned = self._pop(1)[0].reads

    # Variables.

    @_handles("LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_AND_CLEAR LOAD_FAST_BORROW")
    @_handles("LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW_LOAD_FAST_BORROW")
    def _load_local(self, op: Instruction) -> None:
        for name in op.value if type(op.value) is tuple else [op.value]:
            self._push(self._local(name))

    def _local(self, name: str) -> Operand:
        if name in self._code.co_cellvars or name in self._code.co_freevars:
            return Operand()  # the cell itself, for a closure
        return Operand(
            local_variables(self._frame).get(name, UNKNOWN), self.variables.get(name, ())
        )

    @_handles("STORE_FAST STORE_FAST_STORE_FAST")
    def _store_local(self, op: Instruction) -> None:
        for name in op.value if type(op.value) is tuple else [op.value]:
            self.variables[name] = self._pop(1)[0].reads

    @_handles("STORE_FAST_LOAD_FAST")
    def _store_and_load(self, op: Instruction) -> None:
        (stored, loaded), (operand,) = op.value, self._pop(1)
        self.variables[stored] = operand.reads
        if loaded != stored:
            operand = self._local(loaded)
        elif not operand.is_known:
            operand = Operand()
            self._calls.afterwards = operand, lambda: self._local(loaded)
        self._push(operand)

    @_handles("LOAD_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF")
    def _load_cell(self, op: Instruction) -> None:
        self._calls.escape(*self._pop(1 - op.effect))
        found = [
            self._reads.read(cell, "", getattr, "cell_contents", key="cell_contents")
            for cell in self._cells(op.value)
        ]
        self._push(Operand(local_variables(self._frame).get(op.value, UNKNOWN), reads_of(found)))
        if op.name != "LOAD_DEREF":
            self._calls.escape(*found)

    @_handles("STORE_DEREF")
    def _store_cell(self, op: Instruction) -> None:
        operands, cells = self._pop(1), self._cells(op.value)
        for cell in cells:
            self._reads.write(cell, "cell_contents", operands)
        if not cells:
            self._reads.use(operands[0])

    def _cells(self, name: str) -> list[CellType]:
        is_free = name in self._code.co_freevars
        return [cells[name] for cells in self.closures if is_free and name in cells]

    @_handles("LOAD_GLOBAL LOAD_NAME")
    def _load_global(self, op: Instruction) -> None:
        scopes, found = [self._globals(), self._frame.f_builtins], []
        if self._is_users_code:
            self._reads.root(scopes[1], "")
        if op.name == "LOAD_NAME":
            own = local_variables(self._frame)
            if not isinstance(own, dict):
                self._calls.escape(Operand(own))
            scopes.insert(0, own if isinstance(own, dict) else dict(own))
        for scope in scopes:
            is_guarded = self._is_users_code
            plain = Operand(dict.get(scope, op.value, MISSING))
            found.append(self._reads.item(scope, op.value, f".{op.value}") if is_guarded else plain)
            if found[-1].value is not MISSING:
                break
        self._push_callable(Operand(found[-1].value, reads_of(found)), op.effect)

    @_handles("STORE_GLOBAL")
    def _store_global(self, op: Instruction) -> None:
        self._reads.write(self._globals(), op.value, self._pop(1))

    def _globals(self) -> Any:
        if self._is_users_code:
            self._reads.root(self._frame.f_globals, "")
        return self._frame.f_globals

    @_handles("IMPORT_NAME")
    def _import(self, op: Instruction) -> None:
        level, names = (operand.value for operand in self._pop(2))
        scope, result = self._frame.f_globals, Operand()
        self._calls.afterwards = (
            result,
            lambda: Operand(builtins.__import__(op.value, scope, None, names, level)),
        )
        self._push(result)

    @_handles("IMPORT_FROM")
    def _import_from(self, op: Instruction) -> None:
        self._push(self._calls.attribute(self._stack[-1], op.value))

    # Attributes and items.

    @_handles("LOAD_ATTR LOAD_METHOD")
    def _load_attribute(self, op: Instruction) -> None:
        self._push_callable(self._calls.attribute(self._stack.pop(), op.value), op.effect + 1)

    @_handles("LOAD_SUPER_ATTR")
    def _load_from_super(self, op: Instruction) -> None:
        function, *args = self._pop(3)
        parent = self._calls.call(self._reads.use(function), args)
        self._push_callable(self._calls.attribute(parent, op.value), op.effect + 3)

    @_handles("STORE_ATTR")
    def _store_attribute(self, op: Instruction) -> None:
        new, owner = self._pop(2)
        self._calls.set_attribute(owner, op.value, new)

    @_handles("BINARY_SUBSCR")
    def _load_item(self, _: Instruction) -> None:
        self._push(self._calls.item(*self._pop(2)))

    @_handles("BINARY_SLICE")
    def _load_slice(self, _: Instruction) -> None:
        owner, *bounds = self._pop(3)
        self._push(self._calls.item(owner, self._calls.derive(bounds, slice)))

    @_handles("STORE_SUBSCR")
    def _store_item(self, _: Instruction) -> None:
        new, owner, key = self._pop(3)
        self._calls.set_item(owner, key, new)

    @_handles("CONTAINS_OP")
    def _contains(self, _: Instruction) -> None:
        key, owner = self._pop(2)
        self._push(self._calls.contains(owner, key))

    @_handles("UNPACK_SEQUENCE")
    def _unpack(self, op: Instruction) -> None:
        (operand,) = self._pop(1)
        if type(operand.value) in (tuple, list) and len(operand.value) == op.arg:
            self._reads.read_contents(self._reads.use(operand))
            self._stack += map(Operand, reversed(operand.value))
        else:
            self._calls.escape(operand)

    # Tests.

    @_handles("TO_BOOL UNARY_NOT JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP")
    @_handles("POP_JUMP_IF_TRUE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_BACKWARD_IF_TRUE")
    @_handles("POP_JUMP_IF_FALSE POP_JUMP_FORWARD_IF_FALSE POP_JUMP_BACKWARD_IF_FALSE")
    def _test_truth(self, op: Instruction) -> None:
        operand = self._stack[-1] if op.name.endswith("OR_POP") else self._stack.pop()
        self._reads.use(self._calls.length(operand, truth=True))

    @_handles("POP_JUMP_IF_NONE POP_JUMP_FORWARD_IF_NONE POP_JUMP_BACKWARD_IF_NONE")
    @_handles("POP_JUMP_IF_NOT_NONE POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_BACKWARD_IF_NOT_NONE")
    def _test_none(self, _: Instruction) -> None:
        self._reads.use(*self._pop(1))

    @_handles("IS_OP")
    def _test_identity(self, _: Instruction) -> None:
        self._push(self._calls.test_identity(self._pop(2)))

    @_handles("MATCH_SEQUENCE MATCH_MAPPING MATCH_CLASS")
    def _match(self, op: Instruction) -> None:
        subject = self._stack[-3 if op.name == "MATCH_CLASS" else -1]
        self._calls.test_type(subject)
        if op.name == "MATCH_CLASS" and (op.arg or self._stack[-1].value):
            self._calls.escape(subject, deeply=True)
            if not subject.is_known:
                self._reads.escape_all_deeply()
        self._escape_stack()

    # Making values.

    @_handles("BINARY_OP")
    def _binary(self, op: Instruction) -> None:
        if op.text == "[]":
            self._load_item(op)
            return
        left, right = self._pop(2)
        if op.text == "+=" and type(left.value) is list:
            self._calls.append(self._reads.use(left), [right], spread=True)
            self._push(Operand(left.value))
            return
        if self._is_users_code and self._calls.observer:
            self._calls.observer.on_operator(op.text.removesuffix("="), left.value, right.value)
        # Other operators could be slow or give huge results, which are rarely used as keys.
        compute = _OPERATORS.get(op.text.removesuffix("="), lambda *_: MISSING)
        self._push(self._calls.derive([left, right], compute))

    @_handles("UNARY_NEGATIVE")
    def _negative(self, _: Instruction) -> None:
        self._push(self._calls.derive(self._pop(1), operator.neg))

    @_handles("FORMAT_VALUE FORMAT_SIMPLE FORMAT_WITH_SPEC CONVERT_VALUE")
    def _format(self, op: Instruction) -> None:
        is_converted = op.name == "CONVERT_VALUE" or (op.name == "FORMAT_VALUE" and op.arg & 3)
        operands = self._pop(1 - op.effect)
        if operands[0].is_known:
            self._calls.test_type(operands[0])
        self._push(self._calls.derive(operands, None if is_converted else format))

    @_handles("BUILD_STRING")
    def _join(self, op: Instruction) -> None:
        self._push(self._calls.derive(self._pop(op.arg), lambda *parts: "".join(parts)))

    @_handles("BUILD_SLICE")
    def _slice(self, op: Instruction) -> None:
        self._push(self._calls.derive(self._pop(1 - op.effect), slice))

    @_handles("BUILD_TUPLE BUILD_LIST BUILD_MAP BUILD_CONST_KEY_MAP LIST_TO_TUPLE")
    def _build(self, op: Instruction) -> None:
        operands = self._pop(1 - op.effect)
        parts = tuple(operand.value for operand in operands)
        if op.name == "BUILD_MAP":
            self._calls.escape(*operands[::2])  # keys are hashed
        self._push(
            Operand(parts if op.name == "BUILD_TUPLE" else Unknown(parts), reads_of(operands))
        )

    @_handles("CALL_INTRINSIC_1")
    def _intrinsic(self, op: Instruction) -> None:
        (self._build if op.text == "INTRINSIC_LIST_TO_TUPLE" else self._opaque)(op)

    @_handles("LIST_APPEND LIST_EXTEND DICT_MERGE DICT_UPDATE")
    def _extend(self, op: Instruction) -> None:
        (new,) = self._pop(1)
        target = self._stack[-op.arg]
        self._reads.use(new)
        if op.name != "LIST_APPEND":
            self._spread(new)
        if type(target.value) is Unknown and target.value is not UNKNOWN:
            self._stack[-op.arg] = Operand(Unknown((target.value, new.value)), target.reads)
        else:
            self._calls.escape(new)

    def _spread(self, operand: Operand) -> None:
        """For `*` and `**`, which read every item of a container."""
        if kind_of(operand.value) in CONTAINERS:
            self._reads.read_contents(operand.value)
        elif kind_of_class(type(operand.value)) is not Kind.VALUE and operand.is_known:
            self._calls.escape(operand)

    # Calls.

    @_handles("KW_NAMES")
    def _keyword_names(self, op: Instruction) -> None:
        self._keywords = len(op.value)

    @_handles("CALL CALL_KW")
    def _call(self, op: Instruction) -> None:
        if op.name == "CALL_KW":
            self._keywords = len(self._pop(1)[0].value)
        callee, *args = [x for x in self._pop(op.arg + 2) if x is not _NULL]
        count, self._keywords = len(args) - self._keywords, 0
        self._push(self._called(self._reads.use(callee), args[:count], args[count:]))

    @_handles("CALL_FUNCTION_EX")
    def _call_with_stars(self, op: Instruction) -> None:
        callee, starred, *keywords = [x for x in self._pop(1 - op.effect) if x is not _NULL]
        for operand in (starred, *keywords):
            self._spread(operand)
        function = self._reads.use(callee)
        if type(starred.value) is tuple:
            args = list(map(Operand, self._reads.use(starred)))
            self._push(self._calls.call(function, args, keywords))
        else:
            self._push(self._calls.call(function, [], [starred, *keywords]))

    def _called(self, callee: Any, args: Sequence[Operand], keywords: Sequence[Operand]) -> Operand:
        """Model a call, including the builtins that inspect their caller's frame."""
        if callee is globals:
            return Operand(self._globals())
        if callee is super and not args:
            variables = local_variables(self._frame)
            names = "__class__", *self._code.co_varnames[:1]
            args = [Operand(variables.get(name, UNKNOWN)) for name in names]
        elif any(callee is function for function in (eval, exec, locals, vars)):
            for reads in self.variables.values():
                self._reads.commit(reads)
            if callee is not vars or not args:
                for name in self._code.co_freevars:
                    for cell in self._cells(name):
                        found = self._reads.read(cell, "", getattr, "cell_contents")
                        self._reads.use(found)
                self._calls.escape(Operand(Unknown(list(local_variables(self._frame).values()))))
        return self._calls.call(callee, args, keywords)
