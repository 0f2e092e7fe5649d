"""Compares published models with transformers, before and after `save_pretrained`.

Run it by hand, with the names to check or with none for all. It downloads about 4 GB.
"""

import sys
import tempfile

import numpy as np
import torch
import transformers
from PIL import Image

import singe
from singe import models

MODELS = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "text-classification",
    "dslim/bert-base-NER": "token-classification",
    "FacebookAI/roberta-base": "fill-mask",
    "FacebookAI/xlm-roberta-base": "fill-mask",
    "google/vit-base-patch16-224": "image-classification",
    "microsoft/resnet-50": "image-classification",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "text-generation",
    "openai-community/gpt2": "text-generation",
}
TASKS = {"text-classification": "classify", "token-classification": "tag"}
TEXTS = ["Ada took the ferry from Oslo at dawn, though fog lay over the harbour.", "My name is"]
TOLERANCE = 1e-3


def inputs_for(name, kind):
    if kind == "image-classification":
        return {"pixel_values": torch.rand(2, 3, 224, 224, generator=torch.manual_seed(0)) * 2 - 1}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    return {key: batch[key] for key in ("input_ids", "attention_mask")}


def in_transformers(source):
    cls = getattr(transformers, transformers.AutoConfig.from_pretrained(source).architectures[0])
    return cls.from_pretrained(source, dtype=torch.float32, output_loading_info=True)


def check(name, kind):
    model, inputs = models.pretrained(name, task=TASKS.get(kind)), inputs_for(name, kind)

    @singe.jit
    def logits(model, *inputs):
        return model.token_logits(model(*inputs)) if kind == "fill-mask" else model(*inputs)

    theirs = in_transformers(name)[0]
    expected = theirs(**inputs).logits.numpy()
    real = inputs["attention_mask"].numpy() == 1 if expected.ndim == 3 else ...
    actual = logits(model, *(x.numpy() for x in inputs.values())).numpy()
    error = np.abs(actual - expected)[real].max()
    print(f"{name}: largest error {error:.1e}, largest logit {np.abs(expected[real]).max():.0f}")
    assert error < TOLERANCE
    if kind == "text-generation":
        ids = inputs["input_ids"][:1]
        greedy = theirs.generate(ids, max_new_tokens=20, do_sample=False)
        assert model.generate(ids.numpy(), 20).tolist() == greedy.tolist()

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        back, report = in_transformers(folder)
        assert type(back) is type(theirs) and not any(report.values()), report
        np.testing.assert_array_equal(back(**inputs).logits.numpy(), expected)
        if kind == "image-classification":
            example = Image.new("RGB", (300, 200), "teal")
        else:
            example = TEXTS[0] + " <mask>" * (kind == "fill-mask")
        options = {"max_new_tokens": 5} if kind == "text-generation" else {}
        print(f"  pipeline: {transformers.pipeline(kind, folder)(example, **options)[0]!s:.140}")


if __name__ == "__main__":
    with torch.no_grad():
        for name in sys.argv[1:] or MODELS:
            check(name, MODELS[name])
