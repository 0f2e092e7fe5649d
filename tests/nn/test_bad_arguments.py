"""Each mistake gets a SingeError that names the layer and the cause."""

import pytest

import singe
from singe import nn, ones
from singe.nn import init

ROWS, SEQUENCES, IMAGES = ones((2, 3)), ones((2, 3, 4)), ones((2, 3, 4, 4))
LABELS = singe.tensor([0, 1])
HALF = singe.float16

MISTAKES = {
    "ReLU has no argument inplace=": lambda: nn.ReLU(inplace=True),
    "silu has no argument inplace=": lambda: nn.silu(ROWS, inplace=True),
    "Softmax has no argument dim=. Use axis=": lambda: nn.Softmax(dim=1),
    "normalize has no argument dim=. Use axis=": lambda: nn.normalize(ROWS, dim=1),
    "elu: expected a float tensor": lambda: nn.elu(LABELS),
    "elu: alpha must be a number": lambda: nn.elu(ROWS, ROWS),
    "sigmoid: expected a tensor": lambda: nn.sigmoid([1.0]),
    "CELU: alpha cannot be 0": lambda: nn.CELU(0),
    "GELU: approximate must be 'none' or 'tanh'": lambda: nn.GELU("fast"),
    "hardtanh: max_val must be from 2": lambda: nn.hardtanh(ROWS, 2, 1),
    "glu: axis 1 .* cannot be cut in half": lambda: nn.glu(ROWS),
    "prelu: .* each of its 3 channels": lambda: nn.PReLU(2)(ROWS),
    "linear: the input is float16 and the weight float32": lambda: nn.Linear(3, 1)(
        ROWS.astype(HALF)
    ),
    "linear: .* the bias float16": lambda: nn.linear(ROWS, ROWS, ones(2, dtype=HALF)),
    "Unflatten: axis 1 .* doesn't split": lambda: nn.Unflatten(1, (2, -1))(ROWS),
    "Unflatten: .* at most one is -1": lambda: nn.Unflatten(1, (-1, -1)),
    "embedding: indices must be ints": lambda: nn.Embedding(3, 2)(ROWS),
    "embedding: the table must be": lambda: nn.embedding(LABELS, ones((0, 2))),
    "Embedding: padding_idx 3 is out of range": lambda: nn.Embedding(3, 2, 3),
    "Embedding has no argument max_norm=": lambda: nn.Embedding(3, 2, max_norm=1),
    "Conv1d: expected .batch, channels, length.": lambda: nn.Conv1d(3, 1, 1)(IMAGES),
    "Conv2d: .* has 3 channels.* takes 4": lambda: nn.Conv2d(4, 1, 1)(IMAGES),
    "Conv2d: .* smaller than the kernel": lambda: nn.Conv2d(3, 1, 5)(IMAGES),
    "Conv2d: the input is float32 and the weight float16": lambda: nn.Conv2d(3, 1, 1, dtype=HALF)(
        IMAGES
    ),
    "Conv2d: groups=2 must divide": lambda: nn.Conv2d(3, 2, 1, groups=2),
    "Conv2d: .* 'same' with stride 1": lambda: nn.Conv2d(3, 1, 3, 2, "same"),
    "Conv2d: padding_mode must be": lambda: nn.Conv2d(3, 1, 3, padding_mode="mirror"),
    "Conv1d: reflect padding of 4": lambda: nn.Conv1d(3, 1, 1, 1, 4, padding_mode="reflect")(
        SEQUENCES
    ),
    "conv2d: expected a weight with": lambda: nn.conv2d(IMAGES, SEQUENCES),
    "conv1d: groups=3 must divide": lambda: nn.conv1d(SEQUENCES, ones((2, 1, 1)), groups=3),
    "ConvTranspose1d: output_padding .* smaller": lambda: nn.ConvTranspose1d(3, 1, 2, 2, 0, 2),
    "ConvTranspose1d: padding must be given as sizes": lambda: nn.ConvTranspose1d(
        3, 1, 3, 1, "same"
    ),
    "ConvTranspose1d: padding_mode": lambda: nn.ConvTranspose1d(3, 1, 3, padding_mode="reflect"),
    "ConvTranspose1d: .* would give": lambda: nn.ConvTranspose1d(3, 1, 1, 1, 2)(SEQUENCES),
    "ConvTranspose1d: .* gives sizes from": lambda: nn.ConvTranspose1d(3, 1, 2, 2)(SEQUENCES, [7]),
    "MaxPool2d: padding .* at most half": lambda: nn.MaxPool2d(3, padding=2),
    "MaxPool2d: .* too small": lambda: nn.MaxPool2d(5)(IMAGES),
    "MaxPool2d: kernel_size must be an int or 2 ints": lambda: nn.MaxPool2d((2, 2, 2)),
    "MaxPool1d: return_indices must be True or": lambda: nn.MaxPool1d(2, return_indices=2),
    "Conv3d: expected .batch, channels, depth": lambda: nn.Conv3d(3, 1, 1)(SEQUENCES),
    "BatchNorm3d: expected .batch, 3, depth": lambda: nn.BatchNorm3d(3)(IMAGES),
    "max_unpool1d: indices must be ints": lambda: nn.max_unpool1d(ROWS, ROWS, 2),
    "MaxUnpool1d: indices need the shape": lambda: nn.MaxUnpool1d(2)(ROWS, LABELS),
    "max_unpool1d: output_size .* less than the stride": lambda: nn.max_unpool1d(
        ROWS, ROWS, 2, output_size=[8]
    ),
    "AvgPool2d: divisor_override must be at least 1": lambda: nn.AvgPool2d(2, divisor_override=0),
    "AdaptiveAvgPool2d: output_size must be at least 1": lambda: nn.AdaptiveAvgPool2d((0, 1)),
    "adaptive_max_pool1d: .* nothing to pool": lambda: nn.adaptive_max_pool1d(ones((2, 0)), 1),
    "Upsample: give either size or scale_factor": lambda: nn.Upsample(2, 2),
    "Upsample: mode must be": lambda: nn.Upsample(2, mode="cubic"),
    "Upsample: antialias is for": lambda: nn.Upsample(2, antialias=True),
    "grid_sample: .* needs a grid of shape": lambda: nn.grid_sample(IMAGES, IMAGES),
    "grid_sample: .* 2 or 3 spatial axes": lambda: nn.grid_sample(SEQUENCES, ones((2, 3, 1))),
    "grid_sample: padding_mode must be": lambda: nn.grid_sample(IMAGES, IMAGES, "nearest", "edge"),
    "grid_sample: .* the grid float16": lambda: nn.grid_sample(IMAGES, IMAGES.astype(HALF)),
    "grid_sample: .* not volumes": lambda: nn.grid_sample(
        IMAGES[None], ones((1, 1, 1, 1, 3)), "bicubic"
    ),
    "affine_grid: .* needs theta of shape": lambda: nn.affine_grid(SEQUENCES, IMAGES.shape),
    "affine_grid: size must be": lambda: nn.affine_grid(SEQUENCES, (4, 4)),
    "ctc_loss: blank 3 is out of range": lambda: nn.ctc_loss(ROWS, LABELS, 2, 2, 3),
    "ctc_loss: targets must be ints": lambda: nn.ctc_loss(ROWS, ROWS, 2, 2),
    "ctc_loss: .* need targets of shape .3,": lambda: nn.ctc_loss(SEQUENCES, LABELS[None], 2, 2),
    "ctc_loss: .* input_lengths must have shape": lambda: nn.ctc_loss(SEQUENCES, LABELS, [2], [2]),
    "ctc_loss: each of target_lengths must be an int": lambda: nn.ctc_loss(ROWS, LABELS, 2, [1.0]),
    "CTCLoss: reduction must be": lambda: nn.CTCLoss(reduction="all"),
    "Upsample: align_corners is for": lambda: nn.Upsample(2, align_corners=True),
    "Upsample: scale_factor must be positive": lambda: nn.Upsample(scale_factor=0),
    "interpolate: mode 'linear' takes": lambda: nn.interpolate(IMAGES, 2, mode="linear"),
    "interpolate: cannot resize": lambda: nn.interpolate(IMAGES, scale_factor=0.1),
    "interpolate: scale_factor .*static": lambda: singe.jit(nn.interpolate)(IMAGES, None, 2.0),
    "BatchNorm1d: expected .batch, 3. or .batch, 3, length.": lambda: nn.BatchNorm1d(3)(IMAGES),
    "BatchNorm1d: .* one value per channel": lambda: nn.BatchNorm1d(3)(ROWS[:1]),
    "BatchNorm2d: the input is float32 and the weight float16": lambda: nn.BatchNorm2d(
        3, dtype=HALF
    )(IMAGES),
    "batch_norm: .* nn.State": lambda: nn.batch_norm(ROWS, ones(3), ones(3), training=True),
    "batch_norm: .* needs running_mean": lambda: nn.batch_norm(ROWS, None, None),
    "InstanceNorm2d: .* has 3 channels, not 2": lambda: nn.InstanceNorm2d(2)(IMAGES),
    "InstanceNorm1d: .* one value per channel": lambda: nn.InstanceNorm1d(3)(ones((2, 3, 1))),
    "layer_norm: .* doesn't end in": lambda: nn.LayerNorm(2)(ROWS),
    "layer_norm: .* needs a weight of shape": lambda: nn.layer_norm(ROWS, 3, ones(1)),
    "RMSNorm: eps must be from 0": lambda: nn.RMSNorm(3, -1),
    "GroupNorm: 3 channels don't divide": lambda: nn.GroupNorm(2, 3),
    "GroupNorm: expected .batch, 6": lambda: nn.GroupNorm(3, 6, affine=False)(ROWS),
    "dropout needs training=": lambda: nn.dropout(ROWS, 0.1),
    "Dropout1d: p must be from 0 to 1": lambda: nn.Dropout1d(1.5),
    "dropout2d: .* use dropout1d": lambda: nn.Dropout2d()(SEQUENCES),
    "cross_entropy: which axis": lambda: nn.cross_entropy(SEQUENCES, SEQUENCES),
    "cross_entropy: .* labels must be ints": lambda: nn.cross_entropy(ROWS, ones(2)),
    "cross_entropy: .* need labels of shape": lambda: nn.cross_entropy(ROWS, LABELS[:, None]),
    "cross_entropy: ignore_index applies": lambda: nn.cross_entropy(ROWS, ROWS, ignore_index=0),
    "cross_entropy: 3 classes need a weight": lambda: nn.cross_entropy(ROWS, LABELS, ones(2)),
    "CrossEntropyLoss: label_smoothing": lambda: nn.CrossEntropyLoss(label_smoothing=2),
    "NLLLoss: expected a tensor": lambda: nn.NLLLoss([1.0, 2.0]),
    "nll_loss: labels must be ints": lambda: nn.nll_loss(ROWS, ROWS),
    "l1_loss: reduction must be": lambda: nn.l1_loss(ROWS, ROWS, reduction="batchmean"),
    "mse_loss: .* and the weight": lambda: nn.mse_loss(ROWS, ROWS, weight=ones(3)),
    "MSELoss has no argument size_average=": lambda: nn.MSELoss(size_average=False),
    "HuberLoss: delta cannot be 0": lambda: nn.HuberLoss(delta=0),
    "with_logits: a pos_weight of shape": lambda: nn.BCEWithLogitsLoss(pos_weight=ROWS)(
        ones(3), ones(3)
    ),
    "xavier_uniform: a weight has two axes": lambda: init.xavier_uniform(ones(3)),
    "kaiming_normal: mode must be": lambda: init.kaiming_normal(ROWS, mode="fan"),
    "kaiming_normal: only 'leaky_relu'": lambda: init.kaiming_normal(ROWS, 0.2, "fan_in", "relu"),
    "calculate_gain: no gain is known": lambda: init.calculate_gain("gelu"),
    "trunc_normal: .* a < b": lambda: init.trunc_normal(ROWS, a=1, b=0),
    "eye: .* not a matrix": lambda: init.eye(SEQUENCES),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake_is_explained(message):
    with pytest.raises(singe.SingeError, match=message):
        MISTAKES[message]()
