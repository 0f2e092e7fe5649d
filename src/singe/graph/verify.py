"""Checking that a graph is well formed. Tests do so after every pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from singe.core import dtypes
from singe.core.ops import ELEMENTWISE, REDUCTIONS, Op, Shape
from singe.graph.control_flow import LoopParts, bodies_of, results_of
from singe.graph.node import Graph, Nested, Node, Source

NodeCheck = Callable[[Node], None]

_COMPARISONS = (Op.EQUAL, Op.NOT_EQUAL, Op.LESS, Op.LESS_EQUAL)


class VerificationError(AssertionError):
    """A fault in singe, not in the user's program."""


def require(condition: object, where: object, problem: str) -> None:
    if not condition:
        raise VerificationError(f"{where}: {problem}")


def verify(graph: Graph, check_node: NodeCheck | None = None) -> None:
    """`check_node` replaces `check_primitive` for a graph with other ops."""
    arguments = set(graph.arguments)
    require(len(arguments) == len(graph.arguments), "the graph", "an argument is listed twice")
    for node in graph.nodes():
        require(all(x.serial < node.serial for x in node.inputs), node, "precedes an operand")
        if isinstance(node.op, Source):
            require(node in arguments, node, "is not among the graph's arguments")
        elif isinstance(node.op, Nested):
            _check_nested(node, check_node)
        else:
            (check_node or check_primitive)(node)
    for failed, witness, _ in graph.checks:
        require(failed.size == witness.size == 1, failed, "a check takes scalars")
        require(failed.dtype is dtypes.bool_, failed, "a check's condition must be a bool")


def _check_nested(node: Node, check_node: NodeCheck | None) -> None:
    def fits(found: Sequence[Node], wanted: Sequence[Node]) -> bool:
        """A graph with other ops is lowered, and so has only sizes left."""
        if check_node is None:
            return _types(found) == _types(wanted)
        return [(x.size, x.dtype) for x in found] == [(x.size, x.dtype) for x in wanted]

    if node.op is Nested.RESULT:
        (source,) = node.inputs
        has_results = bodies_of(source) or source.op is Nested.HOST
        require(has_results, node, "picks a result of something that is no call")
        wanted = bodies_of(source)[0].outputs if source.op is Nested.CALL else results_of(source)
        require(fits([node], wanted[node.attrs :][:1]), node, "is not the body's result")
        return
    operands, bodies = list(node.inputs), bodies_of(node)
    if node.op is Nested.CALL:
        require(fits([node], bodies[0].outputs[:1]), node, "is not the body's result")
    elif node.op is Nested.HOST:
        pairs = zip(node.attrs.operands, operands, strict=True)
        stated = [Node(Source.INPUT, (), shape, x.dtype) for shape, x in pairs]
        require(fits(operands, stated), node, "has operands of other shapes than it states")
    elif node.op is Nested.BRANCH:
        require(
            _types([operands.pop(0)]) in ([((), dtypes.bool_)], [((1,), dtypes.bool_)]),
            node,
            "has no predicate",
        )
        require(fits(*(body.outputs for body in bodies)), node, "has bodies that disagree")
    else:
        parts = LoopParts.of(node.attrs, operands)
        carried = [carry.inside for carry in parts.carries]
        require(fits(parts.outputs[: len(carried)], carried), node, "changes a carry")
        for outside, inside in parts.scanned:
            rows = Node(Source.INPUT, (), (node.attrs.length, *inside.shape), inside.dtype)
            require(fits([outside], [rows]), node, "has a sequence that does not fit")
        operands = [x.outside for x in parts.carries] + [x.inside for x in parts.scanned]
        operands += [x.outside for x in parts.captured]
    for body in bodies:
        require(fits(operands, body.inputs), node, "does not fit the body's inputs")
        require(not body.checks and not body.constants, node, "has checks or constants inside")
        verify(body, check_node)


def _types(nodes: Sequence[Node]) -> list[tuple[Shape, dtypes.DType]]:
    return [(node.shape, node.dtype) for node in nodes]


def check_primitive(node: Node) -> None:
    """A node's shape and type must follow from its operands'."""
    require(isinstance(node.op, Op), node, "is no primitive")
    require(node.dtype is _dtype_of(node), node, f"has the wrong type for {node.inputs}")
    require(_has_right_shape(node), node, f"has the wrong shape for {node.inputs}")


def _dtype_of(node: Node) -> dtypes.DType | None:
    types = [x.dtype for x in node.inputs]
    match node.op:
        case Op.FULL | Op.CAST:
            return node.dtype
        case Op.BARRIER:
            return types[0]
        case Op.IOTA | Op.ARGSORT:
            return dtypes.int64
        case Op.RANDOM_BITS:
            return dtypes.int32
        case Op.WHERE if types.pop(0) is not dtypes.bool_:
            return None
        case Op.GATHER | Op.SCATTER | Op.SCATTER_ADD if types.pop(1) is not dtypes.int64:
            return None
    if len(set(types)) != 1:
        return None
    return dtypes.bool_ if node.op in _COMPARISONS else types[0]


def _has_right_shape(node: Node) -> bool:
    shape, attrs, shapes = node.shape, node.attrs, [x.shape for x in node.inputs]
    if node.op in ELEMENTWISE:
        return shape == _broadcast(*shapes)
    if node.op in REDUCTIONS:
        return shape == tuple(1 if axis in attrs else n for axis, n in enumerate(shapes[0]))
    match node.op:
        case Op.BARRIER:
            return shape == shapes[0]
        case Op.RESHAPE:
            return node.size == node.inputs[0].size
        case Op.BROADCAST:
            return shape == _broadcast(shape, *shapes)
        case Op.PERMUTE:
            is_permutation = sorted(attrs) == list(range(len(shapes[0])))
            return is_permutation and shape == tuple(shapes[0][axis] for axis in attrs)
        case Op.SLICE:
            return _lies_within(shapes[0], shape, *attrs)
        case Op.PLACE:
            return _lies_within(shape, shapes[0], *attrs)
        case Op.CONCAT:
            others = {(*own[:attrs], *own[attrs + 1 :]) for own in (shape, *shapes)}
            return len(others) == 1 and shape[attrs] == sum(own[attrs] for own in shapes)
        case Op.MATMUL:
            (*left, rows, inner), (*right, depth, columns) = shapes
            batch = _broadcast(tuple(left), tuple(right))
            return inner == depth and batch is not None and shape == (*batch, rows, columns)
        case Op.ARGSORT | Op.CUMULATIVE_SUM | Op.CUMULATIVE_PROD | Op.SCATTER | Op.SCATTER_ADD:
            return shape == shapes[0]
        case Op.GATHER | Op.CONV | Op.CONV_INPUT_GRAD | Op.CONV_WEIGHT_GRAD:
            return len({len(own) for own in (shape, *shapes)}) == 1
        case Op.UNFOLD | Op.FOLD:
            return shape[:2] == shapes[0][:2]
        case Op.RANDOM_BITS:
            return shapes == [shape[: len(shapes[0])]] * 2
    return not shapes


def _broadcast(*shapes: Shape) -> Shape | None:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    sizes = [set(column) - {1} or {1} for column in columns]
    return tuple(size.pop() for size in sizes) if all(len(size) == 1 for size in sizes) else None


def _lies_within(whole: Shape, counts: Shape, starts: Shape, steps: Shape) -> bool:
    """Sizes that are not known yet get the benefit of the doubt."""
    for size, count, start, step in zip(whole, counts, starts, steps, strict=True):
        ends = start, start + step * (count - 1)
        is_known = all(isinstance(n, int) for n in (size, *ends))
        if is_known and count and not all(0 <= end < size for end in ends):
            return False
    return True
