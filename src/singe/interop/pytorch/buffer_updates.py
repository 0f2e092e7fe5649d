"""A buffer's new value as `scale * old + add`, which is how singe updates running state.

In that form the updates of several calls, items or ranks combine. A new value that is not an
affine function of the old one has a scale of 0, and replaces it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from singe.graph.free_sizes import same
from singe.module import State
from singe.tensor.base import Tensor
from singe.tensor.ops import creation
from singe.tensor.tape import StateUpdate

_UNCHANGED = ("clone", "detach", "alias")
_LINEAR_OPERANDS = {"add": 2, "sub": 1, "mul": 2, "div": 1, "lerp": 1}
"""How many of its first operands each op is affine in, given the others."""


class _Form(NamedTuple):
    state: State
    terms: Callable[[], tuple[Tensor, Tensor]]
    """Gives the scale and the addend. Most values that come from a buffer never return to it."""
    value: Tensor
    """Held, to keep the `id` of its storage."""


class AffineForms:
    def __init__(self) -> None:
        self._forms: dict[int, _Form] = {}

    def add_state(self, state: State) -> None:
        def terms() -> tuple[Tensor, Tensor]:
            return creation.ones_like(state), creation.zeros_like(state)

        self._forms[id(state._data)] = _Form(state, terms, state)

    def follow(
        self,
        name: str,
        function: Callable[..., Tensor],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        result: Tensor,
    ) -> None:
        """Note that `result` is `function(*args, **kwargs)`, for the op with this name."""
        if not self._forms or (name not in _LINEAR_OPERANDS and name not in _UNCHANGED):
            return
        found = [(place, form) for place, x in enumerate(args) if (form := self._form_of(x))]
        if len(found) != 1 or kwargs.get("rounding_mode"):
            return
        ((place, (state, terms, _)),) = found
        is_alike = result.dtype is state.dtype and same(result.shape, state.shape)
        if not is_alike or place >= _LINEAR_OPERANDS.get(name, 1):
            return

        def new_terms() -> tuple[Tensor, Tensor]:
            scale, add = terms()
            scaled, added = list(args), list(args)
            scaled[place], added[place] = scale, add
            if name in ("add", "sub", "lerp"):  # the other term is part of the addend
                scaled[1 - place] = creation.zeros_like(scale)
            return function(*scaled, **kwargs), function(*added, **kwargs)

        self._forms[id(result._data)] = _Form(state, new_terms, result)

    def update(self, state: State, new: Tensor) -> StateUpdate:
        form = self._form_of(new)
        scale, add = form.terms() if form and form.state is state else (None, new)
        scale = creation.zeros_like(state) if scale is None else scale
        return StateUpdate(state.id, state._term(scale.detach()), state._term(add.detach()))

    def _form_of(self, value: Any) -> _Form | None:
        return self._forms.get(id(value._data)) if isinstance(value, Tensor) else None
