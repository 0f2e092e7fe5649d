"""transformers' architectures at small sizes, trained side by side in PyTorch and imported.

The suite runs a few. For all of them, or those named: python tests/support/architectures.py [name]
"""

import copy
import sys
import time
import warnings

import numpy as np
import torch
import transformers

import singe
from singe import optim

WORDS, RATE = 60, 0.02
TEXT = {
    "vocab_size": WORDS,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
DECODER = {**TEXT, "num_key_value_heads": 2, "pad_token_id": 0}
BART = {
    "vocab_size": WORDS,
    "d_model": 16,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 32 for side in ("encoder", "decoder")},
}
SERIES = {**BART, "prediction_length": 4, "context_length": 8, "lags_sequence": [1, 2]}
T5 = {"vocab_size": WORDS, "d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 4}
VIT = {**TEXT, "image_size": 32, "patch_size": 8}
PATCHES = {"num_input_channels": 3, "context_length": 32, "patch_length": 8, "patch_stride": 8}


def padded(batch, length):
    lengths = torch.randint(2, length + 1, (batch, 1))
    lengths[0], lengths[-1] = length, length - 2
    mask = (torch.arange(length) < lengths).long()
    return {"input_ids": torch.randint(3, WORDS, (batch, length)), "attention_mask": mask}


def classes(batch, length):
    return {**padded(batch, length), "labels": torch.randint(2, (batch,))}


def tokens(batch, length):
    inputs = padded(batch, length)
    return {
        **inputs,
        "labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100),
    }


def ended(batch, length):
    inputs = classes(batch, length)
    ends = inputs["attention_mask"].sum(1, keepdim=True) - 1
    return {**inputs, "input_ids": inputs["input_ids"].scatter(1, ends, 2)}


def pairs(batch, length):
    return {**padded(batch, length), "labels": torch.randint(3, WORDS, (batch, length - 1))}


def images(batch, _):
    return {"pixel_values": torch.randn(batch, 3, 32, 32), "labels": torch.randint(2, (batch,))}


def large_images(batch, _):
    return {**images(batch, _), "pixel_values": torch.randn(batch, 3, 64, 64)}


def masks(batch, _):
    return {**images(batch, _), "labels": torch.randint(2, (batch, 32, 32))}


def videos(batch, _):
    return {**images(batch, _), "pixel_values": torch.randn(batch, 4, 3, 32, 32)}


def captions(batch, length):
    return {
        **padded(batch, length),
        "pixel_values": torch.randn(batch, 3, 32, 32),
        "return_loss": True,
    }


def speech(batch, length):
    labels = torch.randint(3, WORDS, (batch, length))
    return {"input_features": torch.randn(batch, 8, 20), "labels": labels}


def waves(batch, length):
    return {"input_values": torch.randn(batch, 40 * length), "labels": torch.randint(2, (batch,))}


def series(batch, _):
    return {"past_values": torch.randn(batch, 32, 3), "future_values": torch.randn(batch, 4, 3)}


def dated_series(batch, _):
    return {
        "past_values": torch.randn(batch, 10),
        "past_time_features": torch.randn(batch, 10, 1),
        "past_observed_mask": (torch.rand(batch, 10) < 0.9).float(),
        "future_values": torch.randn(batch, 4),
        "future_time_features": torch.randn(batch, 4, 1),
    }


STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
ARCHITECTURES = {
    "RobertaForSequenceClassification": (classes, TEXT),
    "LlamaForCausalLM": (tokens, {**DECODER, "tie_word_embeddings": True}),
    "T5ForConditionalGeneration": (pairs, {**T5, "decoder_start_token_id": 0}),
    "ViTForImageClassification": (images, VIT),
    "ResNetForImageClassification": (images, {**STAGES, "embedding_size": 8}),
    "MobileNetV2ForImageClassification": (
        large_images,
        {"depth_multiplier": 0.1, "finegrained_output": False},
    ),
    "BertForMaskedLM": (tokens, TEXT),
    "DistilBertForSequenceClassification": (
        classes,
        {"vocab_size": WORDS, "dim": 16, "hidden_dim": 32, "n_layers": 2, "n_heads": 4},
    ),
    "AlbertForSequenceClassification": (classes, {**TEXT, "embedding_size": 8}),
    "ElectraForSequenceClassification": (classes, {**TEXT, "embedding_size": 8}),
    "DebertaV2ForSequenceClassification": (
        classes,
        {
            **TEXT,
            "pooler_hidden_size": 16,
            "relative_attention": True,
            "position_buckets": 8,
            "pos_att_type": ["p2c", "c2p"],
        },
    ),
    "MPNetForSequenceClassification": (classes, TEXT),
    "ModernBertForSequenceClassification": (
        classes,
        {**TEXT, "pad_token_id": 0, "local_attention": 4},
    ),
    "ConvBertForSequenceClassification": (classes, {**TEXT, "embedding_size": 16}),
    "XLNetForSequenceClassification": (
        classes,
        {"vocab_size": WORDS, "d_model": 16, "n_layer": 2, "n_head": 4, "d_inner": 32},
    ),
    "GPT2LMHeadModel": (tokens, {"vocab_size": WORDS, "n_embd": 16, "n_layer": 2, "n_head": 4}),
    "GPT2ForSequenceClassification": (
        classes,
        {"vocab_size": WORDS, "n_embd": 16, "n_layer": 2, "n_head": 4, "pad_token_id": 5},
    ),
    "GPTNeoXForCausalLM": (tokens, {**TEXT, "hidden_size": 32}),
    "OPTForCausalLM": (tokens, {**TEXT, "ffn_dim": 32, "word_embed_proj_dim": 16}),
    "BloomForCausalLM": (
        tokens,
        {"vocab_size": WORDS, "hidden_size": 16, "n_layer": 2, "n_head": 4},
    ),
    "MistralForCausalLM": (tokens, {**DECODER, "sliding_window": 4}),
    "MixtralForCausalLM": (
        tokens,
        {**DECODER, "num_local_experts": 4, "experts_implementation": "batched_mm"},
    ),
    "Qwen3ForCausalLM": (tokens, {**DECODER, "head_dim": 4}),
    "Gemma2ForCausalLM": (tokens, {**DECODER, "head_dim": 4, "sliding_window": 4}),
    "Phi3ForCausalLM": (tokens, DECODER),
    "MambaForCausalLM": (
        tokens,
        {"vocab_size": WORDS, "hidden_size": 16, "state_size": 4, "num_hidden_layers": 1},
    ),
    "BartForConditionalGeneration": (pairs, BART),
    "BartForSequenceClassification": (ended, {**BART, "num_labels": 2}),
    "MarianMTModel": (pairs, {**BART, "pad_token_id": 0, "decoder_start_token_id": 0}),
    "DeiTForImageClassification": (images, VIT),
    "BeitForImageClassification": (images, {**VIT, "use_relative_position_bias": True}),
    "Dinov2ForImageClassification": (large_images, VIT),
    "SwinForImageClassification": (
        images,
        {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
    ),
    "ConvNextForImageClassification": (images, {**STAGES, "num_stages": 2}),
    "RegNetForImageClassification": (images, {**STAGES, "embedding_size": 8, "groups_width": 4}),
    "EfficientNetForImageClassification": (
        large_images,
        {
            "width_coefficient": 0.1,
            "depth_coefficient": 0.2,
            "hidden_dim": 128,
            "drop_connect_rate": 0.0,
        },
    ),
    "MobileViTForImageClassification": (
        large_images,
        {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7},
    ),
    "SegformerForSemanticSegmentation": (
        masks,
        {
            **STAGES,
            "num_encoder_blocks": 2,
            "decoder_hidden_size": 8,
            "num_attention_heads": [1, 2],
        },
    ),
    "VideoMAEForVideoClassification": (videos, {**VIT, "num_frames": 4}),
    "CLIPModel": (captions, {"text_config": TEXT, "vision_config": VIT, "projection_dim": 8}),
    "WhisperForConditionalGeneration": (
        speech,
        {
            **BART,
            "num_mel_bins": 8,
            "max_source_positions": 10,
            "pad_token_id": 0,
            "decoder_start_token_id": 1,
        },
    ),
    "Wav2Vec2ForSequenceClassification": (
        waves,
        {
            **TEXT,
            "conv_dim": [8, 8],
            "conv_stride": [5, 4],
            "conv_kernel": [10, 4],
            "num_conv_pos_embeddings": 4,
            "num_conv_pos_embedding_groups": 2,
            "mask_time_prob": 0.0,
        },
    ),
    "PatchTSTForPrediction": (
        series,
        {**PATCHES, "prediction_length": 4, "d_model": 16, "ffn_dim": 32, "num_hidden_layers": 1},
    ),
    "PatchTSMixerForPrediction": (series, {**PATCHES, "prediction_length": 4, "num_layers": 1}),
    "TimeSeriesTransformerForPrediction": (dated_series, {**SERIES, "num_time_features": 1}),
    "InformerForPrediction": (
        dated_series,
        {**SERIES, "num_time_features": 1, "attention_type": "full"},
    ),
}


def built(name, **changes):
    """In training mode, with all dropout at 0."""
    torch.manual_seed(0)
    cls = getattr(transformers, name)
    config = cls.config_class(**copy.deepcopy(ARCHITECTURES[name][1]) | changes)
    for key, value in config.to_dict().items():
        if isinstance(value, float) and any(x in key for x in ("drop", "pdrop")):
            setattr(config, key, 0.0)
    return cls(config).train()


def as_arrays(batch):
    return {key: x.numpy() if torch.is_tensor(x) else x for key, x in batch.items()}


def as_tensors(batch):
    """Unlike arrays, these keep float64."""
    return {key: singe.from_dlpack(x) if torch.is_tensor(x) else x for key, x in batch.items()}


def step(model, optimizer, batch):
    loss = model(**batch).loss
    return *optimizer.step(model, loss.backward()), loss


def train_side_by_side(name, compiled_step, sizes=((4, 7), (3, 10))):
    """Two steps at each shape. Returns the worst errors of the losses and of the final tensors."""
    # This MobileNet's gradients are so large that four steps blow float32's rounding up.
    dtype = torch.float64 if name.startswith("MobileNetV2") else torch.float32
    module = built(name).to(dtype)
    model = singe.from_torch(module)
    optimizer = optim.SGD(lr=RATE).init(model)
    reference = torch.optim.SGD(module.parameters(), RATE)
    errors = []
    for size in sizes:
        for _ in range(2):
            batch = ARCHITECTURES[name][0](*size)
            for key, x in batch.items():
                batch[key] = x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x
            model, optimizer, loss = compiled_step(model, optimizer, as_tensors(batch))
            reference.zero_grad()
            expected = module(**batch).loss
            expected.backward()
            reference.step()
            errors.append(abs(loss.item() - expected.item()) / max(1, abs(expected.item())))
    ours, theirs = singe.to_torch(model).state_dict(), module.state_dict()
    assert ours.keys() == theirs.keys()
    gaps = [(ours[key] - x).abs().max() / x.abs().max().clamp(min=1) for key, x in theirs.items()]
    return np.max(errors), np.max([gap.item() for gap in gaps])


if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)
    transformers.logging.set_verbosity_error()
    for name in sys.argv[1:] or ARCHITECTURES:
        start = time.perf_counter()
        try:
            result = "loss {:.0e}, tensors {:.0e}".format(
                *train_side_by_side(name, singe.jit(step))
            )
        except Exception as error:
            if sys.argv[1:] == [name]:
                raise
            result = f"{type(error).__name__}: {error}"[:400]
        print(f"{name}: {result} ({time.perf_counter() - start:.0f} s)", flush=True)
