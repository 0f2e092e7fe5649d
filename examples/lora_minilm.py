"""Fine-tune MiniLM with LoRA to classify the texts of a CSV file. Needs singe[hub].

python examples/lora_minilm.py reviews.csv --label stars --text title body
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

import singe
from singe import Tensor, data, models, nn, optim, train

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
Tokens = tuple[Tensor, Tensor]


class Classifier(nn.Module):
    """(ids, mask), each [batch, length] -> logits [batch, classes]."""

    def __init__(self, encoder: nn.Module, head: nn.Module) -> None:
        self.encoder, self.head = encoder, head

    def forward(self, tokens: Tokens) -> Tensor:
        ids, mask = tokens
        total = (self.encoder(ids, mask) * mask[..., None]).sum(1)
        return self.head(total / mask.sum(1, keepdims=True))


def read(args: argparse.Namespace) -> tuple[list[tuple[str, int]], list[str]]:
    """The (text, label) of each row that has both, and the names of the labels."""
    types = dict.fromkeys([args.label, *args.text], str)
    rows = data.CSV(args.csv, columns=args.columns, types=types)
    pairs = [(" ".join(row[name] or "" for name in args.text), row[args.label]) for row in rows]
    pairs = [(text, label) for text, label in pairs if text.strip() and label]
    classes = {name: index for index, name in enumerate(sorted({label for _, label in pairs}))}
    print(f"{len(pairs)} of {len(rows)} rows have a text and a label, in {len(classes)} classes")
    if len(classes) < 2 or len(pairs) < 10 * len(classes):
        sys.exit(f"error: in {args.csv}, {args.label!r} needs 2+ classes, and 10 rows per class.")
    return [(text, classes[label]) for text, label in pairs], list(classes)


def load_tokenizer(model: str, max_tokens: int) -> Tokenizer:
    try:
        if (folder := Path(model).expanduser()).is_dir():
            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        else:
            tokenizer = Tokenizer.from_pretrained(model)
    except Exception as error:  # tokenizers raises nothing narrower
        sys.exit(f"error: cannot read the tokenizer.json of {model}: {error}")
    tokenizer.enable_truncation(max_tokens)
    tokenizer.enable_padding(pad_to_multiple_of=16)  # each shape of batch is compiled once
    return tokenizer


def batcher(tokenizer: Tokenizer, items: list[tuple[str, int]]) -> tuple[Tokens, Tensor]:
    texts, labels = zip(*items, strict=True)
    rows = tokenizer.encode_batch(texts)
    ids, mask = [row.ids for row in rows], [row.attention_mask for row in rows]
    return (singe.tensor(ids), singe.tensor(mask)), singe.tensor(labels)


@singe.jit
def predict(model: nn.Module, x: Tokens | Tensor) -> Tensor:
    return model(x)


def embedded(encoder: nn.Module, loader: data.DataLoader) -> data.ArrayDataset:
    """A dataset of each text's vector and label, so that a frozen encoder runs only once."""
    headless = Classifier(encoder, nn.Identity())
    vectors, labels = zip(*[(predict(headless, x), y) for x, y in loader], strict=True)
    return data.ArrayDataset(singe.concat(vectors), singe.concat(labels))


def accuracy(model: nn.Module, loader: data.DataLoader) -> float:
    return singe.concat([predict(model, x).argmax(-1) == y for x, y in loader]).mean().item()


def fit(
    model: nn.Module,
    training: data.DataLoader,
    validation: data.DataLoader,
    lr: float,
    epochs: int,
    **options: Any,
) -> train.Learner[Any]:
    updates = epochs * len(training)
    rule = optim.AdamW(lr=optim.WarmupCosine(peak=lr, warmup=updates // 10, total=updates))
    learner = train.Learner(model, rule, step=train.classify, epochs=epochs, **options)
    learner.fit(training, validation)
    return learner


def main(args: argparse.Namespace) -> None:
    pairs, classes = read(args)
    encoder = models.pretrained(args.model)
    if not isinstance(encoder, models.Bert):
        sys.exit(f"error: {args.model} is a {type(encoder).__name__}, not a Bert.")
    tokenize = partial(batcher, load_tokenizer(args.model, args.max_tokens))
    training, validation, test = texts = [
        data.DataLoader(part, batch_size=16, shuffle=True, batcher=tokenize)
        for part in data.split(pairs, [0.7, 0.1, 0.2])
    ]
    singe.seed(0)

    print("Fitting the baseline: a linear head on the frozen encoder")
    vectors = [data.DataLoader(embedded(encoder, part), 64, shuffle=True) for part in texts]
    head = nn.Linear(encoder.config.hidden_size, len(classes))
    head = fit(head, vectors[0], vectors[1], lr=0.01, epochs=20, display="none").best()

    # Start from the fitted head, so that a random head doesn't disturb the adapters.
    model = Classifier(nn.add_lora(encoder, "*.query", "*.value", rank=8, alpha=16), head)
    learner = fit(model, training, validation, args.lr, args.epochs, metrics=[train.Accuracy()])
    best = learner.best()
    merged = nn.merge_lora(best)
    assert learner.directory  # which `fit` has made
    metadata = {"classes": classes, "base": args.model, "max_tokens": args.max_tokens}
    for name, value in {"adapters": nn.lora_state(best), "merged": merged}.items():
        singe.save(value, learner.directory / f"{name}.safetensors", metadata=metadata)

    print(f"Saved adapters.safetensors and merged.safetensors in {learner.directory}")
    print(f"Accuracy on {len(test.dataset)} held-out rows")
    print(f"  LoRA, merged    {accuracy(merged, test):.1%}")
    print(f"  frozen encoder  {accuracy(head, vectors[2]):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv")
    parser.add_argument("--label", default="label", help="the column of classes")
    parser.add_argument("--text", nargs="+", default=["text"], help="the columns of text")
    parser.add_argument("--columns", nargs="+", help="names for the columns, if it has no header")
    parser.add_argument("--model", default=MINILM, help="a BERT's name on the Hub, or its folder")
    parser.add_argument("--max-tokens", type=int, default=48, help="where longer texts are cut")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--lr", type=float, default=1e-3)
    args = parser.parse_args()
    if args.epochs < 1 or args.max_tokens < 3 or not args.lr > 0:
        parser.error("--epochs and --lr must be above 0, and --max-tokens above 2")
    try:
        main(args)
    except singe.SingeError as error:
        sys.exit(f"error: {error}")
