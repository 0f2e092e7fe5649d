"""Tidies the weights of a file in place, and picks the model's optional parts to fit them."""

import re
from typing import Any

import numpy as np

from singe.core.backend import Array
from singe.core.callsite import warn
from singe.core.errors import FormatError
from singe.models.base import PublishedModel
from singe.models.gpt2 import Gpt2
from singe.models.llama import Llama
from singe.models.roberta import MaskedTokenHead, Roberta
from singe.record.elements import same_bits

_GPT2_PROJECTION = re.compile(r"h\.\d+\.(attn|mlp)\.c_\w+\.weight")
_VIT_IN_MEMORY = {
    r"^layers\.": "encoder.layer.",
    r"\.q_proj\.": ".attention.query.",
    r"\.k_proj\.": ".attention.key.",
    r"\.v_proj\.": ".attention.value.",
    r"\.o_proj\.": ".output.dense.",
    r"\.mlp\.fc1\.": ".intermediate.dense.",
    r"\.mlp\.fc2\.": ".output.dense.",
}
"""transformers 5 has these names in a state dict, though not in the files that it writes."""


class FileWeights(dict[str, Array]):
    """The arrays of a model's files, by name."""

    def __init__(self, source: str) -> None:
        self.source = source

    def take(self, pattern: str) -> dict[str, Array]:
        """Remove the arrays whose whole name matches."""
        return {name: self.pop(name) for name in list(self) if re.fullmatch(pattern, name)}

    def move(self, old: str, new: str) -> None:
        if old != new and old in self:
            if new in self:
                raise FormatError(f"{self.source} holds both {old!r} and {new!r}.")
            self[new] = self.pop(old)

    def rename(self, pattern: str, replacement: str) -> None:
        for old in list(self):
            self.move(old, re.sub(pattern, replacement, old))

    def strip(self, prefix: str) -> None:
        """If the model's weights have a prefix, drop the others, which belong to a task's head."""
        outside = [name for name in self if not name.startswith(prefix)]
        if 0 < len(outside) < len(self):
            warn(
                f"pretrained: {self.source} was tuned for a task, whose head is left out: "
                f'{", ".join(outside)}. task="classify" or task="tag" keeps a head of that kind, '
                "and singe.load reads any tensors from there."
            )
            for name in outside:
                del self[name]
        self.rename(f"^{re.escape(prefix)}", "")

    def tie(self, name: str, copy: Array | None) -> None:
        """A tied weight may be stored under either of its names, or under both."""
        if copy is not None and not same_bits(self.setdefault(name, copy), copy):
            raise FormatError(
                f"{self.source} holds an lm_head that differs from {name.removesuffix('.weight')}, "
                'though its config ties them. Set "tie_word_embeddings" to false there.'
            )


def plain(model: PublishedModel, weights: FileWeights, prefix: str) -> PublishedModel:
    weights.strip(prefix)
    return model


def bert(model: Any, weights: FileWeights, prefix: str) -> PublishedModel:
    weights.take(r"(cls|vocab_(transform|layer_norm|projector))\..*")  # the pre-training heads
    weights.strip(prefix)
    weights.rename(r"LayerNorm\.gamma$", "LayerNorm.weight")
    weights.rename(r"LayerNorm\.beta$", "LayerNorm.bias")
    weights.take(r"embeddings\.(position|token_type)_ids")
    return _with_stored_pooler(model, weights)


def roberta(model: Roberta, weights: FileWeights, prefix: str) -> PublishedModel:
    head = weights.take(r"lm_head\..*")
    tidied = bert(model, weights, prefix)
    if not head or not model.config.tie_word_embeddings:
        return tidied
    weights.take(r"pooler\..*")  # pre-training never used it
    weights.update(head)
    weights.tie("embeddings.word_embeddings.weight", weights.pop("lm_head.decoder.weight", None))
    weights.tie("lm_head.bias", weights.pop("lm_head.decoder.bias", None))
    return model.replace({"pooler": None, "lm_head": MaskedTokenHead(model.config)})


def vit(model: PublishedModel, weights: FileWeights, prefix: str) -> PublishedModel:
    weights.strip(prefix)
    weights.take(r"embeddings\.mask_token")  # for pre-training
    for pattern, replacement in _VIT_IN_MEMORY.items():
        weights.rename(pattern, replacement)
    return _with_stored_pooler(model, weights)


def llama(model: Llama, weights: FileWeights, prefix: str) -> Llama:
    _strip_language_model(model, weights, prefix, "embed_tokens.weight")
    weights.take(r".*rotary_emb\.inv_freq")
    return model


def gpt2(model: Gpt2, weights: FileWeights, prefix: str) -> Gpt2:
    _strip_language_model(model, weights, prefix, "wte.weight")
    weights.take(r"h\.\d+\.attn\.(bias|masked_bias)")  # the causal mask
    # transformers stores projections as [in, out] and singe.save as [out, in]. Some are square, so
    # detect the layout from one that never is.
    width, probe = model.config.n_embd, weights.get("h.0.attn.c_attn.weight")
    if probe is not None and probe.shape == (width, 3 * width):
        transpose_gpt2(weights)
    return model


def transpose_gpt2(weights: dict[str, Array]) -> None:
    for path in filter(_GPT2_PROJECTION.fullmatch, list(weights)):
        weights[path] = np.ascontiguousarray(weights[path].T)


def _strip_language_model(
    model: Gpt2 | Llama, weights: FileWeights, prefix: str, table: str
) -> None:
    head = weights.take(r"lm_head\.(weight|bias)")
    weights.strip(prefix)
    if model.lm_head is None:
        weights.tie(table, head.pop("lm_head.weight", None))
    weights.update(head)


def _with_stored_pooler(model: PublishedModel, weights: FileWeights) -> PublishedModel:
    if hasattr(model, "pooler") and not any(name.startswith("pooler.") for name in weights):
        return model.replace({"pooler": None})
    return model
