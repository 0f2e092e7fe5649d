"""Fine-tune any text model of transformers on a CSV file. Needs torch and transformers.

python examples/fine_tune_hub.py reviews.csv --label stars --text title body
"""

import argparse
import re
import sys
from collections import Counter
from functools import partial
from math import log
from pathlib import Path
from typing import Any

import transformers

import singe
from singe import Tensor, data, nn, optim, train

Items = list[tuple[str, int]]
Batch = dict[str, Tensor]


def batcher(tokenize: Any, items: Items) -> Batch:
    texts, labels = zip(*items, strict=True)
    fields = {**tokenize(list(texts)), "labels": labels}
    return {name: singe.tensor(values) for name, values in fields.items()}


def step(model: nn.Module, batch: Batch) -> train.Output:
    out = model(**batch)
    return train.Output(out.loss, out.logits, batch["labels"])


def naive_bayes(training: Items, texts: list[str]) -> list[int]:
    """Multinomial, with add-one smoothing."""
    sizes = Counter(label for _, label in training)
    counts = {label: Counter[str]() for label in sizes}
    for text, label in training:
        counts[label].update(re.findall(r"\w+", text.lower()))
    known = set().union(*counts.values())
    totals = {label: own.total() + len(known) for label, own in counts.items()}

    def score(text: str, label: int) -> float:
        words = filter(known.__contains__, re.findall(r"\w+", text.lower()))
        return log(sizes[label]) + sum(log((counts[label][w] + 1) / totals[label]) for w in words)

    return [max(sizes, key=partial(score, text)) for text in texts]


def main(args: argparse.Namespace) -> None:
    table = data.CSV(args.csv, columns=args.columns, types=dict.fromkeys(args.read, str))
    rows = [(" ".join(filter(None, map(row.get, args.text))), row[args.label]) for row in table]
    names = sorted({label for text, label in rows if text and label})
    items = [(text, names.index(label)) for text, label in rows if text and label]
    if not 1 < len(names) <= len(items) / 10:
        sys.exit(f"error: {args.label!r} needs two classes or more, and ten rows for each.")
    training, validation, test = map(list, data.split(items, [0.7, 0.1, 0.2]))

    transformers.set_seed(0)  # for the new head, which a resumed run must start from too
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.model)
        module = transformers.AutoModelForSequenceClassification.from_pretrained(
            args.model, id2label=dict(enumerate(names)), problem_type="single_label_classification"
        )
    except OSError as error:
        sys.exit(f"error: cannot load {args.model}: {error}")
    cut = {"truncation": True, "max_length": args.max_tokens}
    tokenize = partial(tokenizer, padding=True, **cut)
    loader = partial(data.DataLoader, batch_size=32, batcher=partial(batcher, tokenize))
    batches = loader(training, shuffle=True)
    updates = args.epochs * len(batches)
    learner = train.Learner(
        singe.from_torch(module),
        optim.AdamW(lr=optim.WarmupCosine(peak=args.lr, warmup=updates // 10, total=updates)),
        step=step,
        metrics=[train.Accuracy()],
        epochs=args.epochs,
        free_axes={**dict.fromkeys(tokenize(["a"]), ("texts", "tokens")), "labels": ("texts",)},
        directory=args.out / "run",
        checkpoint_every=25,
    )
    model = learner.fit(batches, loader(validation))
    singe.to_torch(model).save_pretrained(args.out / "model")
    tokenizer.save_pretrained(args.out / "model")

    texts, labels = [text for text, _ in test], [label for _, label in test]
    classify = transformers.pipeline("text-classification", str(args.out / "model"), device="cpu")
    tuned = [names.index(found["label"]) for found in classify(texts, batch_size=32, **cut)]
    print(f"Saved {args.out / 'model'}\nAccuracy on {len(test)} held-out rows")
    for name, guesses in {
        "its pipeline": tuned,
        "naive Bayes": naive_bayes(training, texts),
    }.items():
        print(f"  {name:14}{sum(map(int.__eq__, guesses, labels)) / len(test):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--out", type=Path, default="runs/tuned", help="a run there is continued")
    parser.add_argument("--text", nargs="+", default=["text"], help="the columns of text")
    parser.add_argument("--label", default="label", help="the column of classes")
    parser.add_argument("--columns", nargs="+", help="names for the columns, if it has no header")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--max-tokens", type=int, default=64, help="where longer texts are cut")
    args = parser.parse_args()
    args.read = [args.label, *args.text]
    if min(args.epochs, args.max_tokens - 2, args.lr) <= 0:
        parser.error("--epochs and --lr must be above 0, and --max-tokens above 2")
    try:
        main(args)
    except singe.SingeError as error:
        sys.exit(f"error: {error}")
