"""`jvp`, `jacobian` and `hessian`, all from the tape's gradient rules.

A pullback is linear in the gradient that it is given. So the pullback of a pullback is the forward
derivative, and `vmap` of a pullback over a basis is the Jacobian.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from singe.core import tree
from singe.core.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError
from singe.core.ids import ParamId
from singe.tensor import checks, tape
from singe.tensor.autodiff import engine
from singe.tensor.autodiff.gradients import Gradients
from singe.tensor.base import Tensor
from singe.tensor.ops import creation, grids
from singe.tensor.tape import TapeNode
from singe.transforms.bodies.leaves import Leaves, Mismatch, device_of, strong
from singe.transforms.cond import require_callable
from singe.transforms.vmap import vmap


class _Taped:
    """One call of a function, with the floats in some of its arguments as variables."""

    def __init__(self, name: str, function: Callable[[Any], Any], primals: Any, label: str) -> None:
        self.primals = Leaves(primals, label, device_of([primals]))
        self._born = tape.next_serial()
        outer, engine.thread.is_differentiating = engine.thread.is_differentiating, True
        try:
            with ParamId._noting_fresh() as self._fresh:
                given = list(map(strong, self.primals.tensors))
                self.variables = {
                    n: v for n, x in enumerate(given) if (v := x._as_variable()) is not None
                }
                if not self.variables:
                    raise DTypeError(
                        f"{name}: only floats have derivatives, and {label} holds none."
                    )
                given = [self.variables.get(n, x) for n, x in enumerate(given)]
                self.returned = function(self.primals.rebuild(given))
        finally:
            engine.thread.is_differentiating = outer
        self._places = {x._metadata()[0]: n for n, x in self.variables.items()}

    def close(self) -> None:
        """Make the variables ordinary values, so that a later `backward` has no entry for them."""
        for x in self.variables.values():
            assert x._node is not None
            x._node.key = x._node.values = None

    def history(self, outputs: Iterable[Tensor]) -> list[TapeNode]:
        roots = [y._node for y in outputs if y._node]
        return engine.reachable(roots, lambda node: node.serial < self._born)

    def is_tracked_outside(self, outputs: Iterable[Tensor]) -> bool:
        """Whether the caller could want a gradient through these."""
        return any(
            node.serial < self._born or node.updates or (node.key and node.key not in self._fresh)
            for node in self.history(outputs)
        )

    def released(self, value: Any) -> Any:
        """Without the history that only the variables gave it."""

        def change(_: str, y: Any) -> Any:
            return y.detach() if type(y) is Tensor and not self.is_tracked_outside([y]) else y

        return tree.map_leaves(value, change)

    def pullback(
        self, seeds: Sequence[tuple[Tensor, Tensor]], create_graph: bool
    ) -> dict[int, Tensor]:
        """The gradient of each variable that is reached, by its place."""
        nodes = self.history(y for y, _ in seeds)
        targets = [x for x in nodes if x.key in self._places and x.serial > self._born]
        pairs = [(y._node, grad) for y, grad in seeds if y._node]
        found = engine.propagate(nodes, pairs, targets, create_graph, through_targets=False)
        totals: dict[int, Tensor] = {}
        for node, grad in found.items():
            n = self._places[node.key]
            grad = grad.astype(self.variables[n].dtype)
            totals[n] = totals[n] + grad if n in totals else grad
        return totals


def vjp(f: Callable[..., Tensor], primals: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    """The gradient of each of these float tensors, given that of `f(*primals)`."""
    taped = _Taped("vjp", lambda args: f(*args), primals, "primals")
    if taped.returned.shape != grad.shape:
        raise ShapeError(f"a gradient of shape {grad.shape} is not for {taped.returned.shape}.")
    keeps = grad.tracked or taped.is_tracked_outside([taped.returned])
    found = taped.pullback([(taped.returned, grad)], keeps)
    taped.close()
    return [taped.released(found[n]) for n in range(len(primals))]


def jvp(f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`f(*primals)`, and its derivative in the direction `tangents`.

    Both are tuples with an entry for each argument, nested alike. The tangent of a module is a
    module like it, or `Gradients`. A result that is no float has the tangent None.
    """
    require_callable("jvp", f)
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise ArgumentTypeError(
            "jvp: primals and tangents are tuples, with an entry for each argument of f. For one "
            "argument, use jvp(f, (x,), (v,))."
        )
    taped = _Taped("jvp", lambda args: f(*args), primals, "primals")
    directions = _directions(taped, primals, tangents)
    results = Leaves(taped.returned, "result", device_of([primals]))
    outputs = {n: strong(y) for n, y in enumerate(results.tensors) if y.dtype.is_float}
    keeps = taped.is_tracked_outside(outputs.values()) or any(
        x.tracked for x in directions.values()
    )

    born, probes = tape.next_serial(), dict[TapeNode, int]()
    seeds = []
    for n, y in outputs.items():
        probe = TapeNode(y)
        probes[probe] = n
        seeds.append((y, creation.zeros_like(y)._on_tape(probe)))
    grads = taped.pullback(seeds, create_graph=True)
    pairs = [(grad._node, directions[n]) for n, grad in grads.items() if grad._node]
    nodes = engine.reachable([node for node, _ in pairs], lambda node: node.serial < born)
    found = {probes[x]: y for x, y in engine.propagate(nodes, pairs, probes, keeps).items()}
    found = {n: creation.zeros_like(y) for n, y in outputs.items()} | found
    derivatives = results.rebuild(list(map(found.get, range(len(results.tensors)))))
    taped.close()
    return taped.released(taped.returned), taped.released(derivatives)


def _directions(
    taped: _Taped, primals: Sequence[Any], tangents: Sequence[Any]
) -> dict[int, Tensor]:
    """The tangent of each variable, by its place."""
    mismatch = Mismatch("jvp", "in primals", "in tangents", "A tangent must be like its primal.")
    if len(primals) != len(tangents):
        raise ArgumentError(f"jvp: there are {len(primals)} primals but {len(tangents)} tangents.")
    device, leaves, found = device_of([primals]), taped.primals, {}
    given = Leaves(tangents, "tangents", device)
    by_path = {path: given.tensors[n] for path, n in given.places().items()}
    for n, x in taped.variables.items():
        path, tangent = leaves.paths[n], tangents[leaves.paths[n][0]]
        if isinstance(tangent, Gradients) and not isinstance(primals[path[0]], Gradients):
            direction = tangent.get(leaves.tensors[n], creation.zeros_like(x))
        elif (direction := by_path.get(path)) is None:
            raise ArgumentTypeError(mismatch.text(leaves.label(n), "is a tensor", "is missing"))
        assert direction is not None
        is_weak = given.places().get(path) in given.weak
        found[n] = strong(direction, x.dtype) if is_weak else direction._alias()
        mismatch.require_alike(leaves.label(n), x, found[n])
    return found


def jacobian(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives the derivatives of `f`'s result by the argument at `argnums`.

    For tensors the shape is `(*result.shape, *argument.shape)`. A nested result holds, in place of
    each tensor, derivatives nested like the argument. With several `argnums` those are a tuple.
    With `has_aux`, `f` returns `(result, aux)` and the function returns `(jacobian, aux)`.
    """
    return _jacobian("jacobian", f, argnums, has_aux)


def hessian(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """The `jacobian` of the `jacobian`: for a scalar `f` of shape `(*x.shape, *x.shape)`."""
    return _jacobian("hessian", _jacobian("hessian", f, argnums, has_aux), argnums, has_aux)


def _jacobian(
    name: str, f: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool
) -> Callable[..., Any]:
    require_callable(name, f)
    is_single = not isinstance(argnums, Sequence)
    given = argnums if isinstance(argnums, Sequence) else [argnums]
    numbers = [checks.integer(name, "argnums", n) for n in given]

    @functools.wraps(f, updated=())
    def derivatives(*args: Any, **kwargs: Any) -> Any:
        places = [n % len(args) for n in numbers if -len(args) <= n < len(args)]
        if len(set(places)) != len(numbers):
            raise ArgumentError(
                f"{name}: argnums {argnums} must name different ones of the call's {len(args)} "
                "positional arguments."
            )

        def call(chosen: Any) -> Any:
            new = dict(zip(places, [chosen] if is_single else chosen, strict=True))
            return f(*itertools.starmap(new.get, enumerate(args)), **kwargs)

        primals = args[places[0]] if is_single else tuple(args[n] for n in places)
        taped = _Taped(name, call, primals, "the argument")
        if has_aux and not (isinstance(taped.returned, tuple) and len(taped.returned) == 2):
            raise ArgumentTypeError(f"{name}: with has_aux, f must return a pair (result, aux).")
        results = Leaves(
            taped.returned[0] if has_aux else taped.returned, "result", device_of(args)
        )
        blocks = [_block(taped, strong(y)) if y.dtype.is_float else None for y in results.tensors]
        taped.close()
        found = taped.released(results.rebuild(blocks))
        return (found, taped.released(taped.returned[1])) if has_aux else found

    return derivatives


def _block(taped: _Taped, y: Tensor) -> Any:
    """The derivatives of one tensor, nested like the argument."""
    keeps = taped.is_tracked_outside([y])

    def row(grad: Tensor) -> dict[int, Tensor]:
        return taped.pullback([(y, grad)], keeps)

    if not y.shape:
        rows = row(creation.ones_like(y))
    else:
        basis = grids.eye(y.size, dtype=y.dtype, device=y.device)
        rows = vmap(row)(basis.reshape(y.size, *y.shape))
    found: list[Tensor | None] = [None] * len(taped.primals.tensors)
    for n, x in taped.variables.items():
        shape = (*y.shape, *x.shape)
        is_reached = n in rows
        found[n] = (
            rows[n].reshape(shape)
            if is_reached
            else creation.zeros(shape, dtype=x.dtype, device=x.device)
        )
    return taped.primals.rebuild(found)
