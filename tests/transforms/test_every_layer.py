"""Every layer, loss, rule and model under `vmap` and `jvp`."""

import functools
import inspect
import itertools
import zlib
from typing import NamedTuple

import pytest
from support import loops
from support.loops import assert_same
from support.modes import MODES

import singe
from singe import models, nn, optim
from singe.core import tree
from singe.random import normal, randint, uniform

ITEMS = 2
ROWS, SEQUENCES, IMAGES = (3, 4), (3, 4, 4), (2, 4, 5, 6)
VOLUMES = (2, 4, 3, 3, 4)


class Row(NamedTuple):
    name: str
    build: object
    inputs: list
    """For each argument a shape, or a function that draws it."""
    draws: bool = False

    def __str__(self):
        return self.name

    def arguments(self):
        return [x() if callable(x) else normal(x) for x in self.inputs]


class Calling(nn.Module):
    def __init__(self, function, layer=None):
        self.function = function
        self.layer = layer

    def forward(self, *inputs):
        return self.function(*([] if self.layer is None else [self.layer]), *inputs)


def layer(name, inputs, *arguments, call=None, draws=False, **options):
    build = functools.partial(getattr(nn, name), *arguments, **options)
    inputs = inputs if isinstance(inputs, list) else [inputs]
    return Row(name, build if call is None else lambda: Calling(call, build()), inputs, draws)


def function(name, inputs, **options):
    return Row(name, lambda: Calling(functools.partial(getattr(nn, name), **options)), inputs)


def ints(shape, low, high):
    return lambda: randint(shape, low, high)


def shares():
    return uniform(ROWS, 0.1, 1)


def padding():
    return singe.arange(4) >= randint((3, 1), 1, 5)


def encoder_layer():
    return nn.TransformerEncoderLayer(4, 2, 6, 0.0)


def unpooled(unpool, x):
    pool = getattr(nn, f"max_pool{x.ndim - 2}d")
    return unpool(*pool(x, 2, return_indices=True), x.shape)


def decode(attention, x):
    """Two tokens, one at a time."""
    cache = attention.new_cache(len(x), 3)
    for position in range(2):
        token = x[:, position : position + 1]
        y, _, cache = attention(token, token, token, cache=cache)
    return y


ACTIVATIONS = (
    "CELU ELU GELU GLU SELU Hardsigmoid Hardswish Hardtanh Identity LeakyReLU LogSigmoid Mish "
    "PReLU ReLU ReLU6 SiLU Sigmoid Softplus Tanh"
)
LOSSES = "BCEWithLogitsLoss CrossEntropyLoss HuberLoss L1Loss MSELoss SmoothL1Loss"
SMALL_BERT = {"hidden_size": 4, "num_attention_heads": 2, "intermediate_size": 6}
ONE_LAYER = {**SMALL_BERT, "num_hidden_layers": 1}
SMALL_GPT2 = {"n_embd": 4, "n_layer": 1, "n_head": 2, "n_positions": 9, "eos_token_id": None}

TABLE = [
    *(layer(name, ROWS) for name in ACTIVATIONS.split()),
    *(layer(name, ROWS, 1) for name in ("Softmax", "LogSoftmax")),
    *(layer(name, ROWS, 4) for name in ("LayerNorm", "RMSNorm")),
    *(layer(name, ROWS, 4, 3) for name in ("Linear", "RNNCell", "GRUCell", "LSTMCell")),
    *(layer(name, IMAGES, draws=True) for name in ("Dropout", "Dropout2d", "Dropout3d")),
    layer("Dropout1d", SEQUENCES, draws=True),
    *(
        row
        for rank, shape in (("1d", (2, 4, 7)), ("2d", IMAGES), ("3d", VOLUMES))
        for row in (
            layer(f"Conv{rank}", shape, 4, 6, 3, 2, 1, groups=2),
            layer(f"Conv{rank}", shape, 4, 3, 2, padding="same", dilation=2),
            layer(f"ConvTranspose{rank}", shape, 4, 6, 3, 2, 1, 1, groups=2),
            layer(f"MaxPool{rank}", shape, 3, 2, 1, ceil_mode=True),
            layer(f"MaxUnpool{rank}", shape, 2, call=unpooled),
            layer(f"AvgPool{rank}", shape, 3, 2, 1, count_include_pad=False),
            layer(f"AdaptiveAvgPool{rank}", shape, 3),
            layer(f"AdaptiveMaxPool{rank}", shape, 3),
            layer(f"BatchNorm{rank}", shape, 4, momentum=0.1 if rank == "1d" else None),
            layer(f"InstanceNorm{rank}", shape, 4, affine=True, track_running_stats=True),
        )
    ),
    layer("GroupNorm", IMAGES, 2, 4),
    layer("Upsample", IMAGES, scale_factor=1.7, mode="bilinear"),
    layer("Upsample", SEQUENCES, size=7),
    layer("Upsample", IMAGES, (3, 8), mode="bicubic", antialias=True),
    layer("Flatten", IMAGES),
    layer("Unflatten", ROWS, 1, (2, 2)),
    layer("Embedding", ints(ROWS, 0, 5), 5, 3),
    layer("RNN", [SEQUENCES, (2, 3, 3)], 4, 3, 2),
    layer("GRU", SEQUENCES, 4, 3, 2, dropout=0.3, draws=True),
    layer(
        "LSTM",
        [SEQUENCES, ints(3, 0, 5)],
        *(4, 3),
        bidirectional=True,
        proj_size=2,
        call=lambda lstm, x, lengths: lstm(x, lengths=lengths),
    ),
    layer("RotaryPositions", [SEQUENCES, ints((), 0, 9)], 4),
    layer("SinusoidalPositions", [SEQUENCES, ints((), 0, 9)], 4),
    layer("MultiheadAttention", [SEQUENCES, padding], 4, 2, call=lambda f, x, m: f(x, x, x, m)),
    layer("MultiheadAttention", SEQUENCES, 4, 2, call=decode),
    layer("TransformerEncoderLayer", SEQUENCES, 4, 2, 6, draws=True),
    layer("TransformerDecoderLayer", [SEQUENCES, (3, 2, 4)], 4, 2, 6, 0.0),
    layer("Transformer", [SEQUENCES, (3, 2, 4)], 4, 2, 1, 1, 6, 0.0),
    Row("TransformerEncoder", lambda: nn.TransformerEncoder(encoder_layer(), 2), [SEQUENCES]),
    Row(
        "TransformerDecoder",
        lambda: nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 6, 0.0), 1),
        [SEQUENCES, SEQUENCES],
    ),
    Row("Sequential", lambda: nn.Sequential(*[nn.Linear(4, 4)] * 2, nn.Linear(4, 2)), [ROWS]),
    Row("LoRA", lambda: nn.LoRA(nn.Linear(4, 3), 2), [ROWS]),
    *(layer(name, [ROWS, shares]) for name in LOSSES.split()),
    layer("KLDivLoss", [ROWS, shares], reduction="batchmean"),
    layer("CrossEntropyLoss", [ROWS, ints(3, 0, 4)], label_smoothing=0.1),
    layer("NLLLoss", [ROWS, ints(3, 0, 4)], ignore_index=2, reduction="sum"),
    layer("CTCLoss", [(4, 3, 5), ints((3, 2), 1, 5), ints(3, 3, 5), ints(3, 0, 3)]),
    function("grid_sample", [IMAGES, (2, 3, 2, 2)]),
    function("affine_grid", [(2, 2, 3)], size=IMAGES),
    function("normalize", [ROWS]),
    function("cosine_similarity", [ROWS, ROWS]),
    function("one_hot", [ints(ROWS, 0, 5)], num_classes=5),
    function("scaled_dot_product_attention", [SEQUENCES] * 3, is_causal=True),
    *(function("pad", [IMAGES], pad=(1, 2, 2, 0), mode=m) for m in ("reflect", "circular")),
    Row(
        "Bert",
        models.BertConfig(vocab_size=9, num_hidden_layers=1, **SMALL_BERT).init,
        [ints(ROWS, 1, 9), lambda: (~padding()).astype(singe.int64)],
        draws=True,
    ),
    Row("Gpt2", models.Gpt2Config(vocab_size=9, **SMALL_GPT2).init, [ints(ROWS, 0, 9)], True),
    Row("Roberta", models.RobertaConfig(vocab_size=9, **ONE_LAYER).init, [ints(ROWS, 2, 9)], True),
    Row("Llama", models.LlamaConfig(vocab_size=9, **ONE_LAYER).init, [ints(ROWS, 0, 9)]),
    Row("Vit", models.VitConfig(image_size=4, patch_size=2, **ONE_LAYER).init, [(3, 3, 4, 4)]),
    Row(
        "DistilBert",
        models.DistilBertConfig(vocab_size=9, n_layers=1, n_heads=2, dim=4, hidden_dim=6).init,
        [ints(ROWS, 1, 9)],  # the row for padding gets no gradient
        draws=True,
    ),
    Row("ResNet", lambda: models.ResNet((1, 1, 1, 1), num_classes=3), [(3, 3, 12, 12)]),
]


def scrambled(model):
    return model.map(lambda _, x: x.detach() + 0.1 * normal(x.shape))


def tensors_in(value):
    return [x for _, x in tree.walk(value) if isinstance(x, singe.Tensor)]


def step(xp, row, axes, members, xs):
    """The results, the inputs' gradients, and the members after a step that shows theirs."""
    xs = [x.require_grad() if x.dtype.is_float else x for x in xs]
    if axes[0] is None:
        model = members[0]
        call, first, axes = lambda *xs: tensors_in(model(*xs)), [], axes[1:]
    elif xp is singe:
        model = nn.stack_modules(members)
        call, first = lambda member, *xs: tensors_in(member(*xs)), [model]
    else:
        model = nn.Sequential(*members)
        call, first = lambda n, *xs: tensors_in(members[int(n)](*xs)), [singe.arange(ITEMS)]
    ys = xp.vmap(call, axes, **({"draws": row.draws} if xp is loops else {}))(*first, *xs)
    terms = [(y * singe.arange(y.size).reshape(y.shape).cos()).sum() for y in ys if y.tracked]
    if not terms:
        return ys
    grads = sum(terms).backward()
    if members[0].parameters():
        model = optim.SGD(lr=1.0).init(model).step(model, grads)[0]
    stepped = [model] if not first else nn.unstack_modules(model) if xp is singe else list(model)
    return ys, [grads[x] for x in xs if x.tracked], [member.tensors() for member in stepped]


@pytest.mark.parametrize("row", TABLE, ids=str)
def test_vmap_equals_the_python_loop_with_any_arguments_mapped(row):
    singe.set_default_dtype(singe.float64)
    members = [scrambled(row.build()) for _ in range(ITEMS)]
    columns = list(zip(*(row.arguments() for _ in range(ITEMS)), strict=True))
    own = [0, None] if members[0].tensors() else [None]
    choices = [axes for axes in itertools.product(own, *[[0, None]] * len(columns)) if 0 in axes]
    # Compiling takes long, so the rows take turns at the devices and the choices.
    turn, compiled = zlib.crc32(row.name.encode()), [mode for mode in MODES if mode.compiled]
    runs = [(MODES[0], axes) for axes in choices]
    for mode, axes in [*runs, (compiled[turn % len(compiled)], choices[turn // 2 % len(choices)])]:
        singe.set_default_device(mode.device)
        xs = [
            (column[0] if axis is None else singe.stack(column)).to(mode.device)
            for axis, column in zip(axes[1:], columns, strict=True)
        ]
        loops.assert_as_in_python(
            mode,
            lambda xp, members, xs, axes=axes: step(xp, row, axes, members, xs),
            [member.to(mode.device) for member in members],
            xs,
            tolerance=1e-9,
        )


@pytest.mark.parametrize("row", TABLE, ids=str)
def test_jvp_matches_finite_differences(row):
    singe.set_default_dtype(singe.float64)
    model, xs, distance = scrambled(row.build()), row.arguments(), 1e-7
    primals = {"params": {k: p.detach() for k, p in model.parameters().items()}, "xs": xs}
    primals["unused"] = singe.ones(())
    tangents = tree.map_leaves(primals, lambda _, x: normal(x.shape))
    directions = dict(tree.walk(tangents))

    def call(primals):
        singe.seed(1)
        own = model.with_params(primals["params"]) if primals["params"] else model
        return [y for y in tensors_in(own(*primals["xs"])) if y.dtype.is_float]

    def moved(scale):
        return tree.map_leaves(
            primals, lambda path, x: x + scale * directions[path] if x.dtype.is_float else x
        )

    pairs = zip(call(moved(distance)), call(moved(-distance)), strict=True)
    expected = [(above - below) / (2 * distance) for above, below in pairs]
    assert_same(singe.jvp(call, (primals,), (tangents,))[1], expected)


def test_every_layer_has_a_row():
    public = {name: getattr(space, name) for space in (nn, models) for name in space.__all__}
    layers = {name for name, x in public.items() if inspect.isclass(x) and issubclass(x, nn.Module)}
    assert layers - {row.name for row in TABLE} == {"Module"}


RULES = [
    optim.SGD(lr=optim.Cosine(initial=0.1, total=5), momentum=0.9, clip_norm=0.5),
    optim.Adam(lr=0.1, amsgrad=True),
    optim.AdamW(lr=0.1),
    optim.RMSprop(lr=0.1, momentum=0.3, centered=True),
    optim.Adagrad(lr=0.1, lr_decay=0.1),
    optim.Muon(lr=0.1),
]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
def test_each_member_has_an_optimizer_of_its_own(mode, rule):
    singe.set_default_dtype(singe.float64)
    members, x = [nn.Linear(4, 3, bias=False) for _ in range(ITEMS)], normal(ROWS)

    def update(model, optimizer):
        return optimizer.step(model, (model(x) ** 2).sum().backward())

    def train(stack):
        first = singe.vmap(lambda model: update(model, rule.init(model)))(stack)
        return singe.vmap(update)(*first)[0]

    expected = [update(*update(member, rule.init(member)))[0] for member in members]
    assert_same(nn.unstack_modules(mode.run(train, nn.stack_modules(members))), expected, 1e-9)
