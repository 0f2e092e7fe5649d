"""`Module`: a network, or a part of one, as an immutable value."""

from __future__ import annotations

import abc
import copy
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NoReturn, Self

from singe.backends import devices
from singe.core import dtypes, tree
from singe.core.callsite import returns_new_value
from singe.core.dtypes import DType
from singe.core.errors import (
    ArgumentError,
    ArgumentTypeError,
    DTypeError,
    ImmutableError,
    ShapeError,
)
from singe.core.ids import ParamId
from singe.core.keywords import reject_unknown
from singe.graph import tracing
from singe.module import modes, patterns, printing, substitution
from singe.module.modes import Mode
from singe.module.sealing import mark_held, sealed, warn_of_rounded_arrays
from singe.module.tensors import ComputedParam, Identified, Param
from singe.module.traversal import members, rewrite, state_changer
from singe.tensor import checks
from singe.tensor.autodiff import engine
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import conversion, logic
from singe.transforms.checkpoint import checkpoint
from singe.transforms.jit.flatten import Flattenable, attributes_of

_PYTORCH_HINTS = {
    "eval": "model = model.valid()",
    "zero_grad": "nothing: each loss.backward() returns new gradients",
    "cuda": 'model = model.to("cuda")',
    "cpu": 'model = model.to("cpu")',
    "half": "model = model.astype(singe.float16)",
    "float": "model = model.astype(singe.float32)",
    "double": "model = model.astype(singe.float64)",
    "state_dict": "singe.to_record(model)",
    "load_state_dict": "model = singe.from_record(record, like=model)",
    "named_parameters": "model.parameters().items()",
    "named_modules": "model.modules().items()",
    "requires_grad_": "model = model.freeze() or model.unfreeze()",
    "register_buffer": "an attribute that holds a tensor, nn.State or nn.Constant",
    "register_parameter": "an attribute that holds an nn.Param",
    "apply": "model = model.map(fn)",
    "children": "model.modules(), which has every module by its path",
    "named_children": "model.modules(), which has every module by its path",
    "buffers": "model.tensors(), which has parameters, state and other tensors by path",
    "named_buffers": "model.tensors(), which has parameters, state and other tensors by path",
    "add_module": "an attribute, set in __init__",
    "append": "a list of the layers, and then nn.Sequential(*layers)",
}
_changed_copy = returns_new_value("model = model.<method>(...)")


class _Sealing(abc.ABCMeta):
    """Makes a module immutable when its outermost `__init__` returns."""

    def __call__(cls: Any, *args: Any, **kwargs: Any) -> Any:
        module: Any = Flattenable.__new__(cls)
        contents = attributes_of(module)
        contents.update(_mode=Mode(), _building=True)
        try:
            module.__init__(*args, **kwargs)
        except TypeError:
            reject_unknown(cls.__name__, cls.__init__, kwargs)
            raise
        given = module._split()[1]
        contents.update({name: sealed(x, f"{cls.__name__}.{name}") for name, x in given.items()})
        warn_of_rounded_arrays(given, cls.__name__)
        del contents["_building"]
        return module


class Module(Flattenable, metaclass=_Sealing):
    """The base of layers and models. Set attributes in `__init__`, and define `forward`.

    Modules and tensors are found in attributes, lists, tuples and dicts. A built module cannot be
    changed: methods return changed copies, which share its tensors.
    """

    _mode: Mode

    def __init__(self) -> None:
        """Does nothing, but rejects extra arguments, which `object.__init__` would not here."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name, value in vars(cls).items():
            if isinstance(value, functools.cached_property):
                raise ImmutableError(
                    f"{cls.__name__}.{name} would keep its first value while the parameters "
                    "change. Make it a plain property."
                )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The computation, which a subclass defines. Run it by calling the module: `model(x)`."""
        raise ArgumentTypeError(f"{type(self).__name__} cannot be called: it defines no forward.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer = tracing.origin()
        if (trace := tracing.thread.trace) is not None:
            if trace.makes_modules_valid and not outer.layer:
                self = self.valid()
            if id(self) not in trace.layer_names:
                for path, part in tracing.unwatched(self.modules, ()).items():
                    trace.layer_names.setdefault(id(part), (path or type(part).__name__, part))
            tracing.attribute(trace.layer_names[id(self)][0], outer.activity)
        forward, mode = self.forward, self._mode
        if mode.checkpointed and mode.wanted:
            forward = checkpoint(forward)
        try:
            if trace is None:
                return forward(*args, **kwargs)
            return tracing.unwatched(lambda: forward(*args, **kwargs), (self, args, kwargs))
        except TypeError:
            reject_unknown(f"{type(self).__name__}.forward", self.forward, kwargs)
            raise
        finally:
            tracing.attribute(*outer)

    # Inspection.

    def parameters(self) -> dict[str, Param]:
        """The parameters by path. A tied one is listed once, under its first path."""
        return {path: x for path, x in self.tensors().items() if isinstance(x, Param)}

    def tensors(self) -> dict[str, Tensor]:
        """Parameters, state and other tensors by path. A tied one is listed once."""
        found: dict[Hashable, tuple[str, Tensor]] = {}
        for path, x in members(self):
            if isinstance(x, Tensor):
                found.setdefault(id(x) if isinstance(x, Identified) else path, (path, x))
        return dict(found.values())

    def modules(self) -> dict[str, Module]:
        """This module, under the path "", and those inside it."""
        return {path: part for path, part in members(self) if isinstance(part, Module)}

    def num_params(self) -> int:
        """The number of elements in all parameters, frozen ones too."""
        return sum(param.size for param in self.parameters().values())

    def param_ids(self) -> list[ParamId]:
        """The ids of `parameters()`, in the same order."""
        return [param.id for param in self.parameters().values()]

    def devices(self) -> list[str]:
        """The names of the devices that hold its tensors, each once."""
        return list(dict.fromkeys(x.device for x in self.tensors().values()))

    def __repr__(self) -> str:
        return printing.describe(self)

    # Changed copies.

    @_changed_copy
    def map(self, fn: Callable[[str, Param], Tensor]) -> Self:
        """Replace each parameter's values with `fn(path, param)`. Ids and ties are kept.

        The new values are detached. To differentiate through them, use `with_params`.
        """

        def change(path: str, x: Tensor) -> Tensor:
            if not isinstance(x, Param):
                return x
            values = fn(path, x)
            checks.tensors(f"map, at {path}", values)
            return values

        return self._map_values(change)

    @_changed_copy
    def with_params(self, params: Mapping[str, Tensor]) -> Self:
        """A copy that uses these tensors, by path, in place of its parameters.

        Gradients flow into the tensors and on to whatever they were computed from, as MAML and
        hypernetworks need. Each becomes a parameter with a new id, and ties are kept.
        """
        return substitution.with_params(self, params)

    @_changed_copy
    def lerp(self, other: Module, t: Operand) -> Self:
        """Interpolate parameters and float state a fraction `t` of the way towards `other`."""
        theirs = dict(members(other))

        def blend(path: str, x: Tensor) -> Tensor:
            if not isinstance(x, Identified) or not x.dtype.is_float:
                return x
            target = theirs.get(path)
            if not isinstance(target, Tensor) or target.shape != x.shape:
                found = f"shape {target.shape}" if isinstance(target, Tensor) else "no tensor"
                raise ShapeError(f"lerp: {path} has shape {x.shape}, and the other has {found}.")
            start, end = conversion.widen(x.detach()), conversion.widen(target.detach())
            gap = end - start  # measured from the nearer end, so that 0 and 1 are exact
            if isinstance(t, Tensor):
                return logic.where(t < 0.5, start + t * gap, end - (1 - t) * gap).astype(x.dtype)
            return (start + t * gap if t < 0.5 else end - (1 - t) * gap).astype(x.dtype)

        return self._map_values(blend)

    @_changed_copy
    def to(self, device: str) -> Self:
        """A copy with every tensor on this device."""
        if isinstance(device, DType):
            raise ArgumentTypeError(f"to: {device} is no device. Use model.astype({device!r}).")
        target = devices.backend_of(device).device
        return self._converted(lambda x: x.to(target))

    @_changed_copy
    def astype(self, dtype: DType) -> Self:
        """A copy with every float tensor in this float type."""
        target = dtypes.as_dtype(dtype)
        if not target.is_float:
            raise DTypeError(f"astype: a module's floats cannot become {target}.")
        return self._converted(lambda x: x.astype(target) if x.dtype.is_float else x)

    @_changed_copy
    def clone(self) -> Self:
        """A copy with the same values and new ids, which can be trained separately."""
        return rewrite(self, lambda _, x, mode: x._renamed() if isinstance(x, Identified) else x)

    @_changed_copy
    def replace(self, changes: Mapping[str, Any]) -> Self:
        """A copy with other modules, tensors or settings at these paths.

        A plain tensor given for a parameter or a state replaces its values, at all its tied paths.
        """
        result = self
        given = dict(changes)  # keeps the objects alive, since `follow` tracks them by `id`
        follow = functools.partial(modes.with_owner_mode, untracked={})
        for path, new in given.items():
            old = dict(members(result)).get(path)
            if isinstance(old, Identified) and type(new) is Tensor:
                result = result._with_tensor(old, new)
            else:
                part = functools.partial(follow, part=sealed(new, path))
                result = _replaced(result, path.split("."), part, path, result, result._mode)
        return result

    def _with_tensor(self, old: Tensor, values: Tensor) -> Self:
        return rewrite(self, lambda _, x, mode: x._with_values(values) if x is old else x)

    @_changed_copy
    def update_statistics(self, *inputs: Any, **options: Any) -> Self:
        """A copy whose running state is updated as by a training step on these inputs."""
        outputs = tree.walk(self(*inputs, **options))
        roots = [y._node for _, y in outputs if isinstance(y, Tensor) and y._node is not None]
        advance = state_changer(engine.state_updates(engine.reachable(roots)))
        return rewrite(self, lambda _, x, mode: advance(x))

    def _map_values(self, values_of: Callable[[str, Tensor], Tensor]) -> Self:
        return rewrite(self, lambda path, x, _: x._with_values(values_of(path, x)))

    def _converted(self, convert: Callable[[Tensor], Tensor]) -> Self:
        def change(_path: str, x: Tensor, _mode: Mode) -> Tensor:
            if isinstance(x, ComputedParam):
                return x._computed_as(convert(x))
            return x._with_values(convert(x.detach()))

        return rewrite(self, change)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Use the memo, to keep ties between modules that are copied together.
        return rewrite(
            self, lambda _, x, mode: copy.deepcopy(x, memo) if isinstance(x, Identified) else x
        )

    # Modes.

    @property
    def training(self) -> bool:
        """Whether dropout is on and batch statistics are used."""
        return self._mode.training

    @_changed_copy
    def valid(self) -> Self:
        """A copy for inference: parameters untracked, dropout off, running statistics used."""
        return modes.set_training(self, False)

    @_changed_copy
    def train(self, mode: bool = True) -> Self:
        """Undo `valid()`. Frozen parts stay frozen. As in PyTorch, `train(False)` is `valid()`."""
        return modes.set_training(self, bool(mode))

    @_changed_copy
    def freeze(self, *patterns: str, keep_mode: bool = False) -> Self:
        """Stop gradients and weight decay for the matching parameters, or for all of them.

        A module whose parameters are all frozen also goes into inference mode, unless `keep_mode`.
        """
        return modes.set_frozen(self, patterns, True, keep_mode)

    @_changed_copy
    def unfreeze(self, *patterns: str) -> Self:
        """Undo `freeze` for the matching parameters, or for all of them."""
        return modes.set_frozen(self, patterns, False, False)

    @_changed_copy
    def with_mode(
        self, *, training: bool, only: type[Module] | tuple[type[Module], ...] | None = None
    ) -> Self:
        """Set the mode of all layers, or of one class, without changing gradient tracking.

        It lasts until `train` or `valid` is called.
        """
        chosen = only or Module
        if not any(isinstance(part, chosen) for part in self.modules().values()):
            raise ArgumentError(f"with_mode: this {type(self).__name__} holds no {only}.")

        def mode_of(_: str, part: Module) -> Mode:
            return part._mode._replace(forced=training) if isinstance(part, chosen) else part._mode

        return rewrite(self, lambda _, x, mode: x, mode_of)

    def _mode_after(self, training: bool) -> Mode:
        """After `train()` or `valid()`."""
        return self._mode._replace(wanted=training, forced=None)

    def _checkpointed(self) -> Self:
        return self._join(self._mode._replace(checkpointed=True), self._split()[1])

    # Immutability and flattening.

    def __setattr__(self, name: str, value: Any) -> None:
        if "_building" not in attributes_of(self):
            self._refuse_change(name)
        if name in METHODS:
            raise ArgumentError(
                f"{type(self).__name__}.{name} would hide what every module has under that name. "
                "Choose another."
            )
        earlier = attributes_of(self).get(name)
        if isinstance(earlier, Identified) and type(value) is Tensor:
            value = earlier._with_values(value)  # as in self.weight = nn.init.zeros(self.weight)
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        if "_building" not in attributes_of(self):
            self._refuse_change(name)
        object.__delattr__(self, name)

    def _refuse_change(self, name: str) -> NoReturn:
        raise ImmutableError(
            f"a built {type(self).__name__} cannot be changed. Make a changed copy with "
            f"model = model.replace({{{name!r}: ...}}), or use nn.State for running values."
        )

    def _missing(self, name: str) -> Exception:
        if name in _PYTORCH_HINTS:
            return ImmutableError(f"modules have no {name}. Use {_PYTORCH_HINTS[name]}.")
        return super()._missing(name)

    def _flat_form(self) -> Any:
        if "_building" in attributes_of(self):
            raise ArgumentError(f"jit: this {type(self).__name__} is still being built.")
        return super()._flat_form()

    def _split(self) -> tuple[Hashable, dict[Any, Any]]:
        children = dict(self._contents())
        children.pop("_building", None)
        return children.pop("_mode"), children

    @classmethod
    def _join(cls, fixed: Any, children: dict[Any, Any]) -> Self:
        self: Self = Flattenable.__new__(cls)
        attributes_of(self).update(children, _mode=fixed)
        for child in children.values():
            mark_held(child)
        return self


METHODS = frozenset(name for name in vars(Module) if name[0] != "_") - {"forward"}


def _replaced(
    value: Any, steps: list[str], new: Callable[[Mode], Any], path: str, root: Module, mode: Mode
) -> Any:
    """`new` makes the part, given the mode of the module that will hold it."""
    if not steps:
        return new(mode)
    mode = value._mode if isinstance(value, Module) else mode
    form, children = tree.split(value) or (tree.Form(tuple, ()), ())
    names = [str(key) for key in form.keys]
    if steps[0] not in names:
        hint = patterns.suggest(path, dict(members(root)))
        raise ArgumentError(f"replace: there is nothing at {path!r}. {hint}")
    changed, index = list(children), names.index(steps[0])
    changed[index] = _replaced(changed[index], steps[1:], new, path, root, mode)
    return form.join(changed)
