"""The common operators leave free axes free: one program serves every size."""

import pytest
import torch
from support.free_axes import interpreted
from support.intercepted import assert_matches, normal, with_gradients
from torch.nn import functional as F

import singe


def labels(x, classes=4):
    return (x.detach().abs() * 100).long() % classes


def images(x):
    return x.transpose(1, 2)[..., None] * x.transpose(1, 2)[:, :, None].cos()


def fixed(x, *shape):
    return torch.arange(torch.Size(shape).numel(), dtype=x.dtype).reshape(shape).sin()


def assigned(x):
    y = x.clone()
    y[:, 1:, :2] = x[:, :-1, 2:4]
    y[:, 0] *= 2
    return y


def ctc(x):
    frames = torch.full((x.shape[0],), x.shape[1]) - labels(x[:, 0, 0], 2)
    targets = labels(x[:, 0, :3], 5) + 1
    return F.ctc_loss(x.log_softmax(-1).transpose(0, 1), targets, frames, labels(x[:, 1, 0]))


# Each takes [batch, length, 6].
CASES = {
    "view": lambda x: x.view(x.size(0), -1, 2, 3).transpose(1, 2).contiguous().view(-1, 3),
    "reshape": lambda x: x.transpose(1, 2).reshape(x.shape[0], -1),
    "flatten": lambda x: x.flatten(0, 1).unflatten(-1, (2, 3)).flatten(1),
    "expand": lambda x: x[:, :1].expand(-1, x.shape[1], -1) + x[:1].expand_as(x),
    "squeeze": lambda x: x.unsqueeze(1).squeeze(1).movedim(0, -1).permute(1, 0, 2),
    "slice": lambda x: (x[:, 1:] - x[:, :-1], x[:, -1], x[:, ::2], x.narrow(1, 1, x.size(1) - 2)),
    "assign": assigned,
    "cat": lambda x: (torch.cat([x, x[:, :1]], 1), torch.stack([x, -x], -1)),
    "repeat": lambda x: (x.repeat(2, 1, 2), x.flip(1), x.roll(1, 1), x.tile(2)),
    "arange": lambda x: x * torch.arange(x.shape[1])[:, None] / x.shape[1] ** 0.5,
    "eye": lambda x: torch.eye(x.shape[1], dtype=x.dtype) @ x,
    "factories": lambda x: x.new_ones(x.shape[:2])[..., None] * torch.full_like(x, 2) * x,
    "index": lambda x: x[torch.arange(x.shape[0]), labels(x[:, 0, 0])],
    "index_select": lambda x: x.index_select(1, torch.arange(x.shape[1]) // 2),
    "index_put": lambda x: x.index_put((torch.arange(x.shape[0]) // 2,), x, accumulate=True),
    "index_add": lambda x: x.index_add(1, torch.arange(x.shape[1]) // 2, x),
    "index_fill": lambda x: x.index_fill(1, torch.tensor([0, 2]), 3),
    "gather": lambda x: (x.gather(1, labels(x)), x.take_along_dim(labels(x[..., :1]), 2)),
    "scatter": lambda x: (x.scatter(2, labels(x[..., :1]), 1.0), x.scatter_add(1, labels(x), x)),
    "scatter_reduce": lambda x: x.scatter_reduce(1, labels(x), -x, "amax", include_self=False),
    "masked_scatter": lambda x: x.masked_scatter(x > 0, -x),
    "embedding": lambda x: F.embedding(labels(x[..., 0]), x[0, :4], padding_idx=0),
    "embedding_bag": lambda x: F.embedding_bag(
        labels(x).flatten(), x[0, :4], torch.arange(x.size(0)) * 5
    ),
    "one_hot": lambda x: F.one_hot(labels(x), 4),
    "tril": lambda x: (
        (x @ x.mT).masked_fill(torch.ones(x.size(1), x.size(1)).triu(1) > 0, 0).tril()
    ),
    "diagonal": lambda x: (x @ x.mT).diagonal(dim1=1, dim2=2),
    "softmax": lambda x: (x.softmax(1), x.log_softmax(1), x.logsumexp(1)),
    "reductions": lambda x: (x.mean(1), x.var(1), x.std(), x.max(1), x.norm(dim=1), x.amin(0)),
    "var_mean": lambda x: (torch.var_mean(x, 1), torch.std_mean(x, 1)),
    "cumsum": lambda x: (x.cumsum(1), x.diff(dim=1)),
    "sort": lambda x: (x.sort(1), x.topk(2, 1), x.argmax(1), x.median(1)),
    "bucketize": lambda x: torch.bucketize(x, torch.tensor([-1.0, 0, 1])),
    "pad": lambda x: [F.pad(x.mT, (1, 2), mode) for mode in ("constant", "reflect", "replicate")],
    "nearest": lambda x: F.interpolate(images(x), scale_factor=2.0),
    "bilinear": lambda x: F.interpolate(images(x), (4, 4), mode="bilinear"),
    "bicubic": lambda x: F.interpolate(images(x), [2 * x.shape[1]] * 2, mode="bicubic"),
    "pixel_shuffle": lambda x: F.pixel_unshuffle(F.pixel_shuffle(images(x)[:, :4], 2), 2),
    "max_pool": lambda x: (F.max_pool2d(images(x), 3, 2, 1), F.max_pool1d(x.mT, 2)),
    "avg_pool": lambda x: (F.avg_pool2d(images(x), 2), F.adaptive_avg_pool2d(images(x), 1)),
    "adaptive_max_pool": lambda x: F.adaptive_max_pool1d(x.mT, 1),
    "conv": lambda x: F.conv2d(images(x), fixed(x, 2, 6, 3, 3), stride=2, padding=1),
    "conv_transpose": lambda x: F.conv_transpose1d(x.mT, fixed(x, 6, 2, 3), stride=2),
    "unfold": lambda x: (F.unfold(images(x), 2), x.unfold(1, 2, 1)),
    "einsum": lambda x: torch.einsum("bid,bjd->bij", x, x),
    "products": lambda x: (torch.bmm(x, x.mT), torch.outer(x[:, 0, 0], x[0, :, 0])),
    "linear": lambda x: (F.linear(x, fixed(x, 2, 6)), F.bilinear(x, x, fixed(x, 2, 6, 6))),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "split": lambda x: (x.chunk(3, -1), x.split([2, 4], 2), x.unbind(2), x.tensor_split(2, 2)),
    "repeat_interleave": lambda x: (x.repeat_interleave(2, 1), x.repeat_interleave(3)),
    "norms": lambda x: (F.layer_norm(x, (6,)), F.rms_norm(x, (6,)), F.group_norm(x.mT, 2)),
    "batch_norm": lambda x: (F.batch_norm(x.mT, None, None, training=True), F.instance_norm(x.mT)),
    "normalize": lambda x: (F.normalize(x, dim=1), F.cosine_similarity(x, x.cos(), 2)),
    "activations": lambda x: (F.glu(x), F.prelu(x.mT, x[0, 0]), F.selu(x), F.relu6(x)),
    "shrinks": lambda x: (F.softshrink(x), F.hardshrink(x), F.threshold(x, 0, 1), F.softsign(x)),
    "pointwise": lambda x: (x.addcmul(x, x), x.nan_to_num(), x.square(), x.sigmoid().logit()),
    "cross_entropy": lambda x: F.cross_entropy(x.view(-1, 6), labels(x[..., 0]).view(-1)),
    "nll_loss": lambda x: F.nll_loss(x.mT, labels(x[..., 0]), ignore_index=0),
    "regression": lambda x: [
        loss(x, x.cos()) for loss in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)
    ],
    "binary_cross_entropy": lambda x: (
        F.binary_cross_entropy(x.sigmoid(), x.cos().abs()),
        F.binary_cross_entropy_with_logits(x, x.cos().abs()),
    ),
    "kl_div": lambda x: F.kl_div(x.log_softmax(2), (-x).softmax(2), reduction="batchmean"),
    "margins": lambda x: (
        F.margin_ranking_loss(x, x.cos(), x.detach().sign()),
        F.triplet_margin_loss(x, x.cos(), x.sin()),
    ),
    "ctc_loss": ctc,
}


@pytest.mark.parametrize("name", CASES)
def test_one_program_serves_every_size(name, monkeypatch):
    function = CASES[name]
    with interpreted(monkeypatch):
        compiled = singe.jit(
            with_gradients(function), free_axes={"args.0": ["batch", "time", None]}
        )
        for shape in [(3, 7, 6), (5, 10, 6), (2, 9, 6)]:
            assert_matches(function, [normal(*shape)], compiled)
    assert compiled.compilations == 1


def test_a_decomposition_that_needs_exact_sizes_updates_its_arguments_once(monkeypatch):
    def function(x):
        mean, variance = x.new_zeros(6), x.new_ones(6)
        torch.ops.aten._native_batch_norm_legit(
            x.detach(), None, None, mean, variance, True, 0.5, 1
        )
        return mean, variance

    with interpreted(monkeypatch):
        compiled = singe.jit(
            with_gradients(function), free_axes={"args.0": ["batch", None, "time"]}
        )
        assert_matches(function, [normal(3, 6, 4)], compiled)
