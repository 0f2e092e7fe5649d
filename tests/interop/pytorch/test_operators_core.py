"""Every operator that PyTorch tags as core, called directly. Complex numbers are left out."""

import pytest
import torch
from support.intercepted import assert_matches, normal, run, with_gradients
from torch.utils import _pytree

import singe

aten = torch.ops.aten


def _operator(name):
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), overload or "default")


ALL = [_operator(x) for x in torch._C._dispatch_get_all_op_names() if x.startswith("aten::")]
CORE = sorted((x for x in ALL if torch.Tag.core in x.tags and "fft" not in x.name()), key=str)

ROW, MATRIX, CUBE = normal(4), normal(3, 4), normal(2, 3, 4)
IMAGES, VOLUMES = normal(2, 4, 5, 6), normal(2, 2, 4, 5, 4)
INDEX, ROWS = torch.tensor([[0, 2, 2, 1], [1, 2, 0, 1]]), torch.tensor([2, 0, 2, 1, 1])
SCALE, SHIFT, VARIANCE = ROW + 2, ROW.flip(0), ROW.exp()
POOLED, WINNERS = aten.max_pool2d_with_indices(IMAGES, [3, 3], [1, 2])
GROUPS = 2, 4, 30, 2
ARGUMENTS = {
    "_adaptive_avg_pool2d": (IMAGES, [3, 4]),
    "_adaptive_avg_pool2d_backward": (normal(2, 4, 3, 4), IMAGES),
    "_adaptive_avg_pool3d": (VOLUMES, [3, 2, 1]),
    "_cdist_forward": (CUBE, normal(2, 5, 4), 1.5, None),
    "_embedding_bag": (MATRIX, ROWS, torch.tensor([0, 2, 2]), False, 1),
    "_local_scalar_dense": (normal(),),
    "_log_softmax _softmax": (CUBE, 1, False),
    "_native_batch_norm_legit": (IMAGES, SCALE, SHIFT, ROW, VARIANCE, True, 0.1, 1e-5),
    "_native_batch_norm_legit.no_stats": (IMAGES, SCALE, SHIFT, True, 0.1, 1e-5),
    "_native_batch_norm_legit_no_training": (IMAGES, SCALE, SHIFT, ROW, VARIANCE, 0.1, 1e-5),
    "_pdist_forward": (MATRIX, 3.0),
    "acosh": (MATRIX.exp() + 1,),
    "adaptive_avg_pool1d avg_pool1d": (CUBE, [3]),
    "addmm": (ROW, normal(3, 5), normal(5, 4)),
    "amax amin any.dims flip mean.dim squeeze.dims sum.dim_IntList": (CUBE[:1], [0, 2]),
    "any.dim argmax argmin cumsum max.dim min.dim prod.dim_int sym_size.int": (CUBE, 1),
    "arange.start_step": (1, 8, 3),
    "as_strided": (MATRIX, [2, 3], [1, 2], 1),
    "avg_pool2d max_pool2d_with_indices": (IMAGES, [3, 2], [2, 1], [1, 0]),
    "avg_pool2d_backward": (normal(2, 4, 3, 3), IMAGES, [3, 2], [2, 2], [1, 0], True, False, None),
    "avg_pool3d max_pool3d_with_indices": (VOLUMES, [2, 3, 2]),
    "bmm": (CUBE, normal(2, 4, 5)),
    "cat": ([MATRIX, normal(2, 4)],),
    "clamp": (MATRIX, -0.5, 0.5),
    "clamp.Tensor": (MATRIX, ROW - 0.5, ROW + 0.5),
    "col2im": (normal(2, 8, 12), [4, 5], [2, 2], [1, 1], [0, 0], [1, 1]),
    "constant_pad_nd": (CUBE, [1, -1, 0, 2], 0.5),
    "convolution": (IMAGES, normal(4, 2, 3, 3), ROW, [1, 2], [1, 0], [1, 1], False, [0, 0], 2),
    "convolution_backward": (
        *(normal(2, 4, 5, 2), IMAGES, normal(4, 2, 3, 3), [4]),
        *([1, 2], [1, 0], [1, 1], False, [0, 0], 2, [True] * 3),
    ),
    "embedding": (MATRIX, INDEX, 1, True),
    "embedding_dense_backward": (normal(2, 4, 5), INDEX, 3, 1, True),
    "empty.memory_format rand randn": ([2, 3],),
    "empty_strided": ([2, 3], [1, 2]),
    "expand repeat": (MATRIX, [2, 3, 4]),
    "full": ([2, 3], 1.5),
    "gather": (MATRIX, 0, INDEX),
    "grid_sampler_2d": (IMAGES, normal(2, 3, 4, 2), 0, 2, False),
    "index.Tensor": (CUBE, [None, ROWS]),
    "index_put": (MATRIX, [ROWS], normal(5, 4), True),
    "index_select": (CUBE, 1, ROWS),
    "masked_scatter": (MATRIX, ROW > 0, CUBE),
    "max_pool2d_with_indices_backward": (
        *(POOLED, IMAGES, [3, 3], [1, 2], [0, 0], [1, 1], False, WINNERS),
    ),
    "mm": (MATRIX, normal(4, 5)),
    "native_dropout": (MATRIX, 0.5, False),
    "native_group_norm": (IMAGES, SCALE, SHIFT, *GROUPS, 1e-5),
    "native_group_norm_backward": (
        *(IMAGES.cos(), IMAGES, normal(2, 2), normal(2, 2).exp(), SCALE, *GROUPS, [True] * 3),
    ),
    "native_layer_norm": (CUBE, [4], SCALE, SHIFT, 1e-5),
    "native_layer_norm_backward": (
        *(MATRIX.cos(), MATRIX, [4], normal(3, 1), normal(3, 1).exp(), SCALE, SHIFT, [True] * 3),
    ),
    "permute": (CUBE, [2, 0, 1]),
    "randperm scalar_tensor": (5,),
    "reflection_pad1d": (CUBE, [1, 2]),
    "reflection_pad2d replication_pad2d": (IMAGES, [1, 2, 0, 3]),
    "reflection_pad3d replication_pad3d": (VOLUMES, [1, 2, 0, 3, 1, 1]),
    "resize_ view": (CUBE, [4, 6]),
    "scatter.src scatter_add": (MATRIX, 1, INDEX[:, :2], normal(2, 2)),
    "scatter.value": (MATRIX, 0, INDEX, 1.5),
    "scatter_reduce.two": (MATRIX, 0, INDEX, normal(2, 4), "amax"),
    "select.int slice.Tensor topk": (CUBE, 2, 1),
    "select_scatter": (MATRIX, ROW, 0, 1),
    "slice_scatter": (MATRIX, normal(3, 2), 1, 1, 4, 2),
    "split_with_sizes": (MATRIX, [1, 2]),
    "squeeze.dim sym_stride.int unsqueeze": (CUBE[:1], 0),
    "upsample_bilinear2d.vec": (IMAGES, [7, 4], True, None),
    "upsample_nearest2d.vec": (IMAGES, None, [1.5, 2.0]),
    "var.dim": (CUBE, [1]),
}
BY_NAME = {name: args for names, args in ARGUMENTS.items() for name in names.split()}
UNSPECIFIED = {"empty.memory_format", "empty_strided", "rand", "randn", "randperm"}
"""Their values are."""
WITHOUT_GRADIENTS = ("_backward", "_legit", "resize_", "copy", "atan2.out")
"""PyTorch has none, or none for some of the arguments."""
MAIN_RESULTS = {"_embedding_bag": 1, "native_group_norm": 1, "native_layer_norm": 1}
"""How many to differentiate. The others are there for PyTorch's backward pass."""


def _by_schema(operator):
    """For the operators that any tensors and numbers suit."""
    is_bitwise = "bitwise" in operator.name()
    tensors = iter([INDEX, INDEX.flip(1)] if is_bitwise else [MATRIX, ROW, MATRIX.cos()])
    required = (
        x for x in operator._schema.arguments if not (x.has_default_value() or x.kwarg_only)
    )
    args = [next(tensors) if str(x.type) == "Tensor" else 2 for x in required]
    return [args[0] > 0, *args[1:]] if operator is aten.where.self else args


def test_the_list_is_whole():
    assert len(CORE) > 185
    assert set(BY_NAME) <= {operator.name().removeprefix("aten::") for operator in CORE}


@pytest.mark.parametrize("operator", CORE, ids=str)
def test_core_operator(operator):
    name = operator.name().removeprefix("aten::")
    leaves, nesting = _pytree.tree_flatten(BY_NAME.get(name) or _by_schema(operator))
    tensors = [x for x in leaves if torch.is_tensor(x)]

    def function(*given):
        given = iter(given)
        args = [next(given).clone() if torch.is_tensor(x) else x for x in leaves]
        args = _pytree.tree_unflatten(args, nesting)
        options = {"rounding_mode": "trunc"} if name.endswith("_mode") else {}
        options |= {"out": torch.zeros_like(args[0])} if name.endswith(".out") else {}
        results = _pytree.tree_leaves(operator(*args, **options))
        if name in UNSPECIFIED:
            return results[0].shape, results[0].new_zeros(())
        if count := MAIN_RESULTS.get(name):
            return results[:count], [y.detach() for y in results[count:] if y.is_floating_point()]
        return results, args if operator._schema.is_mutable else []

    assert_matches(function, tensors, gradients=not any(x in name for x in WITHOUT_GRADIENTS))


def test_a_backward_operator_has_a_gradient_of_its_own():
    *tensors, _ = (args := BY_NAME["convolution_backward"])[:4]

    def function(*tensors):
        return aten.convolution_backward(*tensors, *args[3:])

    assert_matches(function, tensors, singe.jit(with_gradients(function)))
    assert not any(y.tracked for y in run(function, *tensors))
