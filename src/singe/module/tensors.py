"""The kinds of tensor that a module holds."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple, Self

from singe.core import dtypes
from singe.core.callsite import warn
from singe.core.errors import DTypeError, ShapeError
from singe.core.ids import ParamId
from singe.tensor import checks, tape
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import arithmetic, creation, logic, movement


class _Held(Tensor):
    __slots__ = ()

    def __init__(self, tensor: Tensor) -> None:
        checks.tensors(type(self).__name__, tensor)
        self._backend = tensor._backend
        self._data = tensor._data
        self._shape = tensor._shape
        self._dtype = tensor._dtype
        self._node = None

    def _as_variable(self) -> Tensor | None:
        return None


class Constant(_Held):
    """A tensor that moves with its module but is not saved, such as a mask or a table."""

    __slots__ = ()

    @classmethod
    def _from_metadata(cls, values: Tensor, key: ParamId | None, settings: Any) -> Self:
        return cls(values)


class Identified(_Held):
    """A tensor with an id that survives steps, moves, saving and loading."""

    __slots__ = ("_id",)
    _id: ParamId

    @property
    def id(self) -> ParamId:
        """The key of its gradient or state update. Steps, moves, saving and loading all keep it."""
        return self._id

    def _metadata(self) -> tuple[ParamId, Hashable]:
        return self._id, None

    @classmethod
    def _from_metadata(cls, values: Tensor, key: ParamId | None, settings: Any) -> Self:
        assert key is not None
        self = cls._of(values._backend, values._data, values._shape, values._dtype)
        self._id = key
        return self

    def _renamed(self) -> Self:
        """The same values under a new id."""
        return self._from_metadata(self, ParamId.fresh(), self._metadata()[1])

    def __deepcopy__(self, memo: dict[Any, Any]) -> Self:
        copy = self._renamed()
        memo[self._id] = copy.id  # for an optimizer that is copied in the same call
        return copy


class Training(NamedTuple):
    tracked: bool
    frozen: bool


class Param(Identified):
    """A trainable tensor. Put one `Param` object at several places to tie them."""

    __slots__ = ("_frozen",)
    _frozen: bool

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor)
        _require_floats(tensor)
        _warn_if_cut(tensor)
        self._id = ParamId.fresh()
        self._frozen = False
        self._node = tape.leaf(self, self._id)

    @property
    def frozen(self) -> bool:
        """Whether `Module.freeze` has taken it out of training."""
        return self._frozen

    def _metadata(self) -> tuple[ParamId, Training]:
        return self._id, Training(self._node is not None, self._frozen)

    @classmethod
    def _from_metadata(cls, values: Tensor, key: ParamId | None, settings: Training) -> Self:
        _require_floats(values)
        self = super()._from_metadata(values, key, None)
        self._frozen = settings.frozen
        self._node = tape.leaf(self, key) if settings.tracked else None
        return self

    def _set(self, *, training: bool, frozen: bool) -> Param:
        return self._from_metadata(self, self._id, Training(training and not frozen, frozen))

    def _with_values(self, values: Tensor) -> Tensor:
        _warn_if_cut(values)
        return super()._with_values(values)

    def _as_variable(self) -> Tensor | None:
        # Under a new id, or other copies of this parameter would count as the variable too.
        source = self._alias()
        variable = self._computed_as(
            source if self.tracked else source._on_tape(tape.TapeNode(self))
        )
        assert variable._node is not None
        variable._node.is_higher_order = False
        return variable

    def _computed_as(self, values: Tensor) -> Param:
        """A parameter under a new id, whose gradient flows on into `values`."""
        kind = ComputedParam if values.tracked else Param
        return kind._from_metadata(values, ParamId.fresh(), self._metadata()[1])


class ComputedParam(Param):
    """A parameter that `with_params` makes from a tracked tensor, keeping that tensor's history.

    It has its own id, so `backward` gives gradients both for it and for the tensors it came from.
    """

    __slots__ = ()
    _holds_history = True

    def _metadata(self) -> tuple[ParamId, Training]:
        """The settings that apply once its history is dropped. Until then it is always tracked."""
        return self._id, Training(not self._frozen, self._frozen)

    @classmethod
    def _from_metadata(cls, values: Tensor, key: ParamId | None, settings: Training) -> Self:
        # Use a new id: a compiled function that returns its argument makes a separate copy.
        key = ParamId.fresh() if values.tracked else key
        self = super()._from_metadata(values, key, settings._replace(tracked=False))
        node = (tape.TapeNode if values.tracked else tape.LostHistory)(
            self, tape.identity_edges(values)
        )
        node.key, node.values, node.is_higher_order = key, self._data, True
        self._node = node
        return self

    def _set(self, *, training: bool, frozen: bool) -> Param:
        """Only `valid()` and a new `freeze` drop the history."""
        if not training or (frozen and not self._frozen):
            return self._without_history()._set(training=training, frozen=frozen)
        copy = self._of(self._backend, self._data, self._shape, self._dtype, self._node)
        copy._id, copy._frozen = self._id, frozen
        return copy

    def _renamed(self) -> Any:
        return self._without_history()._renamed()

    def _with_values(self, values: Tensor) -> Tensor:
        return self._without_history()._with_values(values)

    def _without_history(self) -> Param:
        return Param._from_metadata(self, *self._metadata())

    def __reduce__(self) -> tuple[Any, ...]:
        return self._without_history().__reduce__()


class State(Identified):
    """Running state, such as batch norm's mean. It is saved and moved, and never trained."""

    __slots__ = ()

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor)
        self._id = ParamId.fresh()

    def update(self, y: Tensor, *, scale: Operand = 1, add: Operand = 0) -> Tensor:
        """Return `y` with a pending update of this state to `scale * old + add` attached.

        `backward` collects the update from any loss computed from the result, and `optimizer.step`
        applies it.
        """
        return self._update(y, scale, add, averages=False)

    def _update(self, y: Tensor, scale: Operand, add: Operand, *, averages: bool) -> Tensor:
        checks.tensors("update", y)
        update = tape.StateUpdate(self._id, self._term(scale), self._term(add), averages)
        return tape.with_state_update(y, update)

    def _term(self, value: Operand) -> Tensor:
        fractional = value.dtype.is_float if isinstance(value, Tensor) else isinstance(value, float)
        if fractional and not self.dtype.is_float:
            raise DTypeError(f"update: state of type {self.dtype} cannot take a float.")
        term = creation.tensor(value, dtypes.widened(self.dtype), self.device)
        if checks.broadcast("update", self.shape, term.shape) != self.shape:
            raise ShapeError(f"update: shape {term.shape} doesn't fit state of shape {self.shape}.")
        return movement.broadcast_to(term, self.shape)  # so that vmap can stack it as the state

    def _after(self, updates: list[tape.StateUpdate]) -> Tensor:
        values = self.detach()
        earlier: Operand = 0
        for number, (_, scale, add, averages, terms, _) in enumerate(updates):
            scale, add = scale.to(self.device), add.to(self.device)
            if self.dtype is dtypes.bool_:
                values = (scale & values) | add
                continue
            # A scale of 0 replaces the old value, even an infinite one.
            new = scale * logic.where(scale == 0, 0, values) + add
            count = 1 if terms is None else terms.to(self.device)
            if averages and (number or terms is not None):
                # Its weight 1 / n must allow for all the other pending terms.
                others = arithmetic.maximum(creation.zeros_like(scale), earlier + count - 1)
                new = values + count * (new - values) / (1 + others * (1 - scale))
            values, earlier = new, earlier + count
        return self._with_values(values.astype(self.dtype))


def _warn_if_cut(values: Tensor) -> None:
    if tape.has_higher_order_history(values):
        warn(
            "a parameter's new values come from a create_graph gradient or from with_params, but "
            "map, replace and nn.Param cut their history, so no gradient will flow back through "
            "it. Use model.with_params({path: tensor}) to keep it, or detach() the values."
        )


def _require_floats(values: Tensor) -> None:
    if not values._dtype.is_float:
        raise DTypeError(f"a Param holds floats, not {values.dtype}. Use nn.State for counters.")
