"""Train a small transformer to classify the texts of a CSV file, and compare it with naive Bayes.

python examples/classify_text.py reviews.csv --label stars --text title body
"""

import argparse
import re
import sys
import unicodedata
from collections import Counter

import numpy as np

import singe
from singe import Tensor, data, nn, optim, train

PADDING, UNKNOWN = 0, 1
MAX_WORDS, MAX_VOCABULARY = 128, 30_000
MARKS = "".join(c for c in map(chr, range(0x3100)) if unicodedata.category(c).startswith("M"))
# Scripts without spaces are read by character: Thai and Lao, Burmese, Khmer, kana and Han.
UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(rf"[{UNSPACED}]|(?:(?![{UNSPACED}])[\w{MARKS}])+")
Items = list[tuple[list[int], int]]  # word ids and a label


class Classifier(nn.Module):
    """Word ids [batch, length] -> logits [batch, classes]."""

    def __init__(self, words: int, classes: int, width: int = 64) -> None:
        self.embed = nn.Embedding(words, width).map(lambda _, table: table * 0.1)
        layer = nn.TransformerEncoderLayer(
            width, 4, 2 * width, norm_first=True, rotary=nn.RotaryPositions(width // 4, MAX_WORDS)
        )
        self.encoder = nn.TransformerEncoder(layer, num_layers=2, norm=nn.LayerNorm(width))
        self.head = nn.Linear(width, classes)

    def forward(self, ids: Tensor) -> Tensor:
        padding = ids == PADDING
        if self.training:  # word dropout, or the model memorises each text by its rare words
            ids = singe.where(singe.random.bernoulli(ids.shape, 0.5), UNKNOWN, ids)
        states = self.encoder(self.embed(ids), src_key_padding_mask=padding)
        total = singe.where(padding[..., None], 0, states).sum(1)
        return self.head(total / (~padding).sum(1, keepdims=True))


def read(args: argparse.Namespace) -> tuple[list[tuple[list[str], int]], list[str]]:
    """The (words, label) of each row that has both, and the names of the labels."""
    types = dict.fromkeys([args.label, *args.text], str)
    rows = data.CSV(args.csv, columns=args.columns, types=types)
    texts = [(" ".join(row[name] or "" for name in args.text), row[args.label]) for row in rows]
    pairs = [(WORD.findall(text.lower())[:MAX_WORDS], label) for text, label in texts]
    pairs = [(words, label) for words, label in pairs if words and label]
    classes = {name: index for index, name in enumerate(sorted({label for _, label in pairs}))}
    print(f"{len(pairs)} of {len(rows)} rows have a text and a label, in {len(classes)} classes")
    if len(classes) < 2 or len(pairs) < 10 * len(classes):
        sys.exit(f"error: in {args.csv}, {args.label!r} needs 2+ classes, and 10 rows per class.")
    return [(words, classes[label]) for words, label in pairs], list(classes)


def batcher(items: Items) -> tuple[Tensor, Tensor]:
    """Pad to a multiple of 32, since each new batch shape is compiled again."""
    ids, labels = zip(*items, strict=True)
    return data.pad(ids, PADDING, multiple_of=32), singe.tensor(labels)


def baselines(training: Items, test: Items, words: int, classes: int) -> tuple[float, float]:
    """The test accuracy of multinomial naive Bayes, and of always naming the commonest class."""
    counts, priors = np.ones((words, classes)), np.ones(classes)
    for ids, label in training:
        np.add.at(counts[:, label], ids, 1)
        priors[label] += 1
    evidence = np.log(counts / counts.sum(0))
    bayes = np.mean([(evidence[ids].sum(0) + np.log(priors)).argmax() == y for ids, y in test])
    return bayes, np.mean([priors.argmax() == y for _, y in test])


def main(args: argparse.Namespace) -> None:
    pairs, classes = read(args)
    parts = data.split(pairs, [0.7, 0.1, 0.2])
    counts = Counter(word for words, _ in parts[0] for word in words)
    known = [word for word, count in counts.most_common(MAX_VOCABULARY) if count > 1]
    vocabulary = {word: index for index, word in enumerate(known, start=2)}
    training, validation, test = (
        [([vocabulary.get(word, UNKNOWN) for word in words], label) for words, label in part]
        for part in parts
    )
    lengths = [len(ids) for ids, _ in training]  # texts of similar length need little padding
    loader = data.DataLoader(training, 32, shuffle=True, batcher=batcher, lengths=lengths)
    updates = args.epochs * len(loader)

    singe.seed(0)
    learner = train.Learner(
        Classifier(len(vocabulary) + 2, len(classes)),
        optim.AdamW(lr=optim.WarmupCosine(peak=3e-3, warmup=updates // 10, total=updates)),
        step=train.classify,
        metrics=[train.Accuracy()],
        monitor="valid/accuracy",
        epochs=args.epochs,
    )
    learner.fit(loader, data.DataLoader(validation, batch_size=32, batcher=batcher))

    best, predict = learner.best(), singe.jit(lambda model, ids: model(ids).argmax(-1))
    batches = data.DataLoader(test, batch_size=32, batcher=batcher)
    accuracy = singe.concat([predict(best, ids) == y for ids, y in batches]).mean().item()
    bayes, majority = baselines(training, test, len(vocabulary) + 2, len(classes))
    path = f"{learner.directory}/classifier.safetensors"
    singe.save(best, path, metadata={"words": ["", "?", *known], "classes": classes})
    print(f"Saved {path}, with {len(known)} words")
    print(f"Accuracy on {len(test)} held-out rows")
    print(f"  transformer     {accuracy:.1%}")
    print(f"  naive Bayes     {bayes:.1%}")
    print(f"  majority class  {majority:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv")
    parser.add_argument("--label", default="label", help="the column of classes")
    parser.add_argument("--text", nargs="+", default=["text"], help="the columns of text")
    parser.add_argument("--columns", nargs="+", help="names for the columns, if it has no header")
    parser.add_argument("--epochs", type=int, default=8)
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be above 0")
    try:
        main(args)
    except singe.SingeError as error:
        sys.exit(f"error: {error}")
