"""A transformer trained on batches of every size and length, and each entrant's step for it.

It has no dropout, so the entrants' losses can be compared, and PyTorch uses its fused attention.
"""

import numpy as np
import workloads

WORKLOAD = "texts"
BATCHES, MOST_TEXTS, SHORTEST, LONGEST = 200, 32, 5, 512
MODEL = workloads.Transformer(
    8000, length=LONGEST, layers=2, width=128, heads=4, feed_forward=512, dropout=0.0, classes=4
)
LR = 1e-4
PADDING = 0


def batches():
    """Token ids, padded to the batch's longest text, and labels."""
    rng, odds = np.random.default_rng(0), 0.5 ** np.arange(MODEL.classes)

    def batch(count, longest):
        lengths = np.append(longest, rng.integers(SHORTEST, longest + 1, count - 1))
        ids = rng.integers(PADDING + 1, MODEL.tokens, (count, longest))
        labels = rng.choice(MODEL.classes, count, p=odds / odds.sum())
        return np.where(np.arange(longest) < lengths[:, None], ids, PADDING), labels

    shapes = rng.integers((1, SHORTEST), (MOST_TEXTS, LONGEST), (BATCHES, 2), endpoint=True)
    return [batch(*shape) for shape in shapes]


def singe_model():
    import with_singe

    import singe

    singe.seed(0)
    return with_singe.Transformer(MODEL)


def logits(model, ids):
    """The same code serves singe and PyTorch."""
    is_token = ids != PADDING
    x = model.tokens(ids) + model.positions.weight[: ids.shape[1]]
    for layer in model.layers:
        x = layer(x, src_key_padding_mask=~is_token)
    return model.head((model.norm(x) * is_token[..., None]).sum(1) / is_token.sum(1)[:, None])


def with_singe(free=True):
    """A step from a batch to its loss, and what counts the programs compiled for it."""
    import singe
    from singe import nn, optim

    free_axes = {"ids": ("batch", "length"), "labels": ("batch",)} if free else {}

    @singe.jit(donate=("model", "optimizer"), free_axes=free_axes)
    def update(model, optimizer, ids, labels):
        loss = nn.cross_entropy(logits(model, ids), labels)
        return *optimizer.step(model, loss.backward()), loss

    model = singe_model()
    optimizer = optim.Adam(lr=LR).init(model)

    def step(ids, labels):
        nonlocal model, optimizer
        model, optimizer, loss = update(model, optimizer, ids, labels)
        return loss.item()

    return step, lambda: update.compilations


def with_pytorch():
    import torch
    import with_pytorch

    torch.set_flush_denormal(True)
    model, weights = with_pytorch.Transformer(MODEL), singe_model().tensors()
    model.load_state_dict({path: torch.tensor(x.numpy()) for path, x in weights.items()})
    optimizer = torch.optim.Adam(model.parameters(), LR, fused=True)

    def step(*batch):
        ids, labels = map(torch.from_numpy, batch)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(logits(model, ids), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step, lambda: 0


ENTRANTS = {
    "singe": with_singe,
    "singe, exact shapes": lambda: with_singe(free=False),
    "PyTorch": with_pytorch,
}
