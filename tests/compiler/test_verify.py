"""The verifier refuses each kind of broken result."""

import dataclasses

import pytest
from support.passes import results

import singe
from singe.compiler.ir.lowered_ops import Low
from singe.compiler.ir.strided import Strided
from singe.compiler.verify import verify_pass
from singe.core.ops import Op
from singe.graph.node import Graph, Node, Source
from singe.graph.verify import VerificationError

X = Node(Source.INPUT, (), (2, 3), singe.float32)


@pytest.fixture
def chain():
    return results(lambda x, w: (x @ w @ w @ w).exp(), (4, 16), (16, 16))


def refused(name, result, problem):
    with pytest.raises(VerificationError, match=problem):
        verify_pass(name, result)


@pytest.mark.parametrize(
    ("op", "operands", "shape", "dtype", "attrs", "problem"),
    [
        (Op.EXP, 1, (3, 2), singe.float32, None, "wrong shape"),
        (Op.EXP, 1, (2, 3), singe.float64, None, "wrong type"),
        (Op.LESS, 2, (2, 3), singe.float32, None, "wrong type"),
        (Op.WHERE, 3, (2, 3), singe.float32, None, "wrong type"),
        (Op.RESHAPE, 1, (7,), singe.float32, None, "wrong shape"),
        (Op.PERMUTE, 1, (2, 3), singe.float32, (1, 0), "wrong shape"),
        (Op.SLICE, 1, (2, 2), singe.float32, ((0, 2), (1, 1)), "wrong shape"),
        (Op.CONCAT, 2, (2, 6), singe.float32, 0, "wrong shape"),
        (Op.SUM, 1, (2,), singe.float32, (1,), "wrong shape"),
        (Op.MATMUL, 2, (2, 3), singe.float32, None, "wrong shape"),
        (Low.VIEW, 1, (6,), singe.float32, None, "no primitive"),
    ],
)
def test_a_node_that_does_not_follow_from_its_operands(op, operands, shape, dtype, attrs, problem):
    refused("trace", Graph((X,), (Node(op, (X,) * operands, shape, dtype, attrs),)), problem)


def test_an_input_that_is_not_listed():
    refused("trace", Graph((), (Node(Op.EXP, (X,), X.shape, X.dtype),)), "not among")


def test_a_view_past_the_end():
    view = Node(Low.VIEW, (X,), (3,), X.dtype, Strided.of([3], [2], 2))
    refused("lower", Graph((X,), (view,)), "reaches 2 to 6 of 6")


def test_a_primitive_that_lowering_left():
    refused("lower", Graph((X,), (Node(Op.RESHAPE, (X,), (6,), X.dtype),)), "not been lowered")


def test_stages_out_of_order_or_missing(chain):
    staged = chain["stage"]
    refused("stage", dataclasses.replace(staged, stages=staged.stages[::-1]), "too early")
    refused("stage", dataclasses.replace(staged, stages=staged.stages[:-1]), "unwritten")


def test_groups_out_of_order(chain):
    refused("fuse", chain["fuse"][::-1], "a later stage writes")


def test_a_kernel_that_leaves_its_buffer(chain):
    call = chain["build kernels"][0]
    moved = (call.operands[0]._replace(offset=1), *call.operands[1:])
    refused("build kernels", [call._replace(operands=moved)], "reaches 1 to 64 of 64")


def test_a_schedule_out_of_order(chain):
    plan = chain["plan memory"]
    refused("plan memory", plan._replace(schedule=plan.schedule[::-1]), "too early")


def test_live_buffers_in_one_place(chain):
    plan = chain["plan memory"]
    arena = plan.arena._replace(offsets=dict.fromkeys(plan.arena.offsets, 0))
    refused("plan memory", plan._replace(arena=arena), "overlap")
