"""Layers and losses with free axes: values and gradients, and one program for every size."""

import functools

import pytest
from support.free_axes import interpreted, programs_needed, with_gradients

import singe
from singe import models, nn, optim, train

TEXT, IMAGE = ("b", "l", 4), ("b", 2, "h", "w")
VOLUME = ("b", 2, "l", "h", "w")
# The first point is traced. Sizes that are 1, or equal by chance, must leave no guard.
POINTS = [
    {"b": 1, "l": 1, "m": 1, "h": 4, "w": 4},
    {"b": 3, "l": 5, "m": 2, "h": 7, "w": 10},
    {"b": 4, "l": 4, "m": 4, "h": 9, "w": 5},
    {"b": 2, "l": 7, "m": 1, "h": 70, "w": 6},
]
sdpa = nn.scaled_dot_product_attention


def labels(x):
    return x.detach().argmax(-1)


def padding(x):
    """True at some tokens, but never at the first."""
    return (x[..., 0] > 0.5) & (singe.arange(x.shape[1]) > 0)


def layer(make, call=lambda model, *xs: model(*xs)):
    return lambda: functools.partial(call, make())


def function(f):
    return lambda: f


def decoded(model, x):
    cache = model.new_cache(x.shape[0], 2 * x.shape[1] + 1)
    first, _, cache = model(x, x, x, is_causal=True, cache=cache)
    return first, model(x, x, x, is_causal=True, cache=cache)[0]


def resizing(mode, **options):
    return function(lambda x: nn.interpolate(x, mode=mode, **options)), IMAGE


def unpooled(x):
    return nn.max_unpool2d(*nn.max_pool2d(x, 3, 2, 1, return_indices=True), 3, 2, 1, x.shape)


def warped(x, theta, *settings):
    return nn.grid_sample(x, nn.affine_grid(theta, x.shape), *settings)


def aligned(x, scores):
    """The CTC loss of [batch, time, classes], for targets and lengths that follow from scores."""
    frames, lengths = (~padding(x)).sum(1), (~padding(scores)).sum(1)
    log_probs = singe.swapaxes(nn.log_softmax(x), 0, 1)
    return nn.ctc_loss(log_probs, labels(scores[..., 1:]) + 1, frames, lengths, zero_infinity=True)


def measured(metric):
    def measure(x):
        same_shape = isinstance(metric, train.MAE | train.RMSE)
        output = train.Output(x.sum(), x, x * x if same_shape else labels(x * x))
        return metric.measure(output)

    return function(measure), TEXT


def bert():
    sizes = {"hidden_size": 4, "intermediate_size": 8, "num_attention_heads": 2}
    return models.BertConfig(vocab_size=4, num_hidden_layers=1, **sizes).init()


def gpt2():
    return models.Gpt2Config(vocab_size=4, n_positions=8, n_embd=4, n_layer=1, n_head=2).init()


CASES = {
    "linear": (layer(lambda: nn.Linear(4, 3)), TEXT),
    "lora": (layer(lambda: nn.add_lora(nn.Sequential(nn.Linear(4, 3)), "0", rank=2)), TEXT),
    "embedding": (layer(lambda: nn.Embedding(4, 3, 0), lambda m, x: m(labels(x))), TEXT),
    "activations": (function(lambda x: nn.glu(nn.gelu(nn.softmax(x, 1)) + nn.silu(x))), TEXT),
    "prelu": (layer(lambda: nn.PReLU(2)), IMAGE),
    "dropout": (layer(nn.Dropout), TEXT),
    "dropout2d": (layer(nn.Dropout2d), IMAGE),
    "flatten": (layer(lambda: nn.Sequential(nn.Flatten(), nn.Unflatten(1, (-1, 2)))), TEXT),
    "layer_norm": (layer(lambda: nn.LayerNorm(4)), TEXT),
    "rms_norm": (layer(lambda: nn.RMSNorm(4)), TEXT),
    "group_norm": (layer(lambda: nn.GroupNorm(1, 2)), IMAGE),
    "batch_norm": (layer(lambda: nn.BatchNorm2d(2)), IMAGE),
    "instance_norm": (layer(lambda: nn.InstanceNorm2d(2, track_running_stats=True)), IMAGE),
    "cosine_similarity": (function(nn.cosine_similarity), TEXT, ("b", 1, 4)),
    "conv": (layer(lambda: nn.Conv2d(2, 3, 3, 2, 1)), IMAGE),
    "conv-reflect": (layer(lambda: nn.Conv2d(2, 2, 3, padding=2, padding_mode="reflect")), IMAGE),
    "conv-circular": (layer(lambda: nn.Conv2d(2, 2, 2, padding=1, padding_mode="circular")), IMAGE),
    "conv1d": (layer(lambda: nn.Conv1d(2, 2, 3, padding="same", groups=2)), ("b", 2, "l")),
    "conv_transpose": (layer(lambda: nn.ConvTranspose2d(2, 2, 3, 2, 1, 1)), IMAGE),
    "pad": (function(lambda x: nn.pad(x, (1, 2, 0, -x.shape[2] % 4), "replicate")), IMAGE),
    "max_pool": (layer(lambda: nn.MaxPool2d(3, 2, 1)), IMAGE),
    "max_pool-ceil": (layer(lambda: nn.MaxPool2d((2, 3), 3, 1, ceil_mode=True)), IMAGE),
    "avg_pool-ceil": (layer(lambda: nn.AvgPool2d(3, (2, 3), 1, ceil_mode=True)), IMAGE),
    "avg_pool-inside": (layer(lambda: nn.AvgPool2d(2, 3, 1, True, False)), IMAGE),
    "global_pool": (layer(lambda: nn.AdaptiveAvgPool2d(1)), IMAGE),
    "adaptive_avg_pool": (layer(lambda: nn.AdaptiveAvgPool2d((5, None))), IMAGE),
    "adaptive_max_pool": (layer(lambda: nn.AdaptiveMaxPool2d((3, 2))), IMAGE),
    "conv3d": (layer(lambda: nn.Conv3d(2, 3, 3, 2, 1)), VOLUME),
    "max_pool3d": (layer(lambda: nn.MaxPool3d(3, 2, 1, return_indices=True)), VOLUME),
    "adaptive-indices": (layer(lambda: nn.AdaptiveMaxPool2d((3, 2), True)), IMAGE),
    "unpool": (function(unpooled), IMAGE),
    "bicubic": resizing("bicubic", scale_factor=(1.125, 0.5)),
    "antialiased": resizing("bicubic", size=(7, 3), antialias=True),
    "antialiased-scaled": resizing("bilinear", scale_factor=(0.25, 1.125), antialias=True),
    "antialiased-corners": resizing("bilinear", size=(2, 9), align_corners=True, antialias=True),
    "trilinear": (layer(lambda: nn.Upsample(scale_factor=1.5, mode="trilinear")), VOLUME),
    "grid_sample": (function(warped), IMAGE, ("b", 2, 3)),
    "grid_sample-reflected": (
        function(lambda x, theta: warped(x, theta, "bicubic", "reflection", True)),
        IMAGE,
        ("b", 2, 3),
    ),
    "ctc_loss": (function(aligned), TEXT, ("b", "m", 4)),
    "nearest-doubled": resizing("nearest", scale_factor=2),
    "nearest-scaled": resizing("nearest", scale_factor=(3, 1.25)),
    "nearest-exact": resizing("nearest-exact", size=(7, 41)),
    "bilinear": resizing("bilinear", scale_factor=(1.125, 0.5)),
    "bilinear-corners": resizing("bilinear", size=(7, 1), align_corners=True),
    "resized-to-another": (
        function(lambda x: x + nn.interpolate(nn.avg_pool2d(x, 2), x.shape[2:], mode="bilinear")),
        IMAGE,
    ),
    "attention": (function(lambda q, k: sdpa(q, k, k, None, 0.2)), TEXT, ("b", "m", 4)),
    "attention-masked": (
        function(lambda q, k: sdpa(q, k, k, k[:, None, :, 0], is_causal="lower_right")),
        TEXT,
        ("b", "m", 4),
    ),
    "multihead": (
        layer(
            lambda: nn.MultiheadAttention(4, 2, add_bias_kv=True),
            lambda m, q, k, mask: m(q, k, k, padding(k), attn_mask=mask),
        ),
        TEXT,
        ("b", "m", 4),
        ("l", "m"),
    ),
    "cache": (
        layer(lambda: nn.MultiheadAttention(4, 2, rotary=nn.RotaryPositions(2, 16)), decoded),
        TEXT,
    ),
    "positions": (layer(lambda: nn.SinusoidalPositions(4, 16), lambda m, x: m(x, len(x))), TEXT),
    "transformer": (
        layer(
            lambda: nn.Transformer(4, 2, 1, 1, 8),
            lambda m, x, y: m(
                x,
                y,
                tgt_mask=m.generate_square_subsequent_mask(y.shape[1]),
                src_key_padding_mask=padding(x),
            ),
        ),
        TEXT,
        ("b", "m", 4),
    ),
    "rnn": (layer(lambda: nn.RNN(4, 3)), TEXT),
    "gru-cell": (layer(lambda: nn.GRUCell(4, 3)), ("b", 4)),
    "lstm": (
        layer(
            lambda: nn.LSTM(4, 3, 2, dropout=0.2, bidirectional=True),
            lambda m, x: m(x, lengths=(~padding(x)).sum(1)),
        ),
        TEXT,
    ),
    "cross_entropy": (
        function(lambda x: nn.cross_entropy(x, labels(x), label_smoothing=0.1, axis=-1)),
        TEXT,
    ),
    "cross_entropy-soft": (
        function(lambda x: nn.cross_entropy(x, nn.softmax(x * x), label_smoothing=0.1)),
        ("b", "l"),
    ),
    "in-batch-negatives": (
        function(lambda x: nn.cross_entropy(x @ x.T, singe.arange(len(x)))),
        ("b", 4),
    ),
    "kl_div": (function(lambda x: nn.kl_div(x, x * x, reduction="batchmean")), TEXT),
    "losses": (
        function(lambda x, y: nn.huber_loss(x, y) + nn.binary_cross_entropy_with_logits(x, y)),
        TEXT,
        TEXT,
    ),
    "bert": (layer(bert, lambda m, x: m(labels(x), ~padding(x))), TEXT),
    "gpt2": (layer(gpt2, lambda m, x: m(labels(x), ~padding(x))), TEXT),
    "accuracy": measured(train.Accuracy()),
    "top_k": measured(train.TopKAccuracy(2)),
    "f1": measured(train.F1()),
    "perplexity": measured(train.Perplexity()),
    "rmse": measured(train.RMSE()),
}


@pytest.fixture(autouse=True)
def _without_the_compiler(monkeypatch):
    with interpreted(monkeypatch):
        yield


@pytest.mark.parametrize("name", CASES)
def test_one_program_serves_every_size(name):
    make, *shapes = CASES[name]
    assert programs_needed(with_gradients(make()), shapes, POINTS).compilations == 1


def test_a_resnet_trains_at_any_image_size():
    model = models.resnet18(num_classes=2)
    optimizer = optim.SGD(lr=0.1).init(model)

    def step(images):
        new, _ = optimizer.step(model, model(images).sum().backward())
        return new.bn1.running_var.detach(), new.fc.weight.detach()

    points = [{"b": 2, "h": 8, "w": 8}, {"b": 3, "h": 35, "w": 9}]
    assert programs_needed(step, [("b", 3, "h", "w")], points).compilations == 1
