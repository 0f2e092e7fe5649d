"""Learn one column of a CSV file from the others, and predict it for the rows of another file."""

import argparse
import csv
import math
import os
import sys
from collections import Counter
from typing import Any, Self

import numpy as np

import singe
from singe import data, nn, optim, train

BLANKS = ("", "NA", "N/A", "n/a", "NaN", "#N/A", "nan", "null", "NULL", "None", "-", "?")
MAX_CATEGORIES, MIN_ROWS = 50, 20
Rows = list[dict[str, Any]]


class Encoding(singe.Config):
    """How rows become standardised numbers. It is saved with the model."""

    target: str
    numbers: list[str]
    categories: dict[str, list[str | None]]
    decimal: str | None
    missing: list[str]
    mean: tuple[float, ...] = ()  # of each feature, and then of the target
    std: tuple[float, ...] = ()

    @classmethod
    def fit(cls, rows: Rows, table: data.CSV, target: str, missing: list[str]) -> Self:
        numbers, categories = [], {}
        for name, kind in table.types.items():
            if kind is str:  # a text that occurs once, such as an id, can only be memorised
                common = Counter(row[name] for row in rows).most_common(MAX_CATEGORIES)
                if repeated := [text for text, count in common if count > 1]:
                    categories[name] = repeated
            elif name != target:
                numbers.append(name)
        self = cls(
            target=target,
            numbers=numbers,
            categories=categories,
            decimal=table.decimal,
            missing=missing,
        )
        values = np.ma.masked_invalid([[*self.expand(row), float(row[target])] for row in rows])
        std = values.std(0) * (values.max(0) > values.min(0))  # exactly 0 for a constant
        return self.replace(mean=values.mean(0).filled(0).tolist(), std=std.filled(0).tolist())

    def expand(self, row: dict[str, Any]) -> list[float]:
        """Each number with a flag for blanks, then one-hot categories. New ones map to the mode."""
        values = []
        for name in self.numbers:
            values += [float(row[name]), 0] if is_number(row[name]) else [math.nan, 1]
        for name, known in self.categories.items():
            cell = row[name] if row[name] in known else known[0]
            values += [cell == text for text in known]
        return values

    def features(self, rows: Rows) -> np.ndarray:
        """Standardise the features. Blanks, and columns that were constant in training, give 0."""
        mean, std = np.array(self.mean[:-1]), np.array(self.std[:-1])
        values = np.reshape([self.expand(row) for row in rows], (len(rows), len(mean)))
        return np.nan_to_num((values - mean) / np.where(std > 0, std, np.inf))

    def arrays(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        targets = np.array([[row[self.target]] for row in rows], float)
        return self.features(rows), (targets - self.mean[-1]) / self.std[-1]


def is_number(cell: float | None) -> bool:
    return cell is not None and math.isfinite(cell)


def network(encoding: Encoding) -> nn.Module:
    layers = [nn.Linear(len(encoding.mean) - 1, 128), nn.ReLU()]
    for _ in range(2):
        layers += [nn.Linear(128, 128), nn.ReLU()]
    return nn.Sequential(singe.asinh, *layers, nn.Linear(128, 1))  # asinh compresses outliers


def fit(args: argparse.Namespace) -> None:
    path, target, epochs, missing = args.csv, args.target, args.epochs, [*BLANKS, *args.missing]
    table = data.CSV(path, missing=missing, decimal=args.decimal)
    if table.types.get(target) not in (int, float):
        choices = [name for name, kind in table.types.items() if kind is not str]
        sys.exit(f"error: {path} has no column of numbers called {target!r}, only {choices}.")
    rows = [row for row in table if is_number(row[target])]
    if len(rows) < MIN_ROWS:
        sys.exit(f"error: {path} has {len(rows)} rows with a target, and needs {MIN_ROWS}.")
    parts = [list(part) for part in data.split(rows, [0.7, 0.1, 0.2])]
    encoding = Encoding.fit(parts[0], table, target, missing)
    if not (encoding.std[-1] and any(encoding.std[:-1])):
        sys.exit(f"error: in {path}, {target!r} and at least one other column must vary.")
    (x, y), valid, (test_x, test_y) = map(encoding.arrays, parts)

    singe.seed(0)
    loader = data.DataLoader(data.ArrayDataset(x, y), batch_size=128, shuffle=True)
    rule = optim.AdamW(lr=optim.OneCycle(peak=0.01, total=epochs * len(loader)), weight_decay=0.1)
    learner = train.Learner(network(encoding), rule, step=train.regress, epochs=epochs)
    learner.fit(loader, data.DataLoader(data.ArrayDataset(*valid), batch_size=1024))
    model = learner.best()
    singe.save(model, args.model, metadata=encoding.to_dict())

    print(f"Saved {args.model}. Rows left out for a blank target: {len(table) - len(rows)}")
    used = [target, *encoding.numbers, *encoding.categories]
    print(f"Columns of numbers: {encoding.numbers}. Of categories: {list(encoding.categories)}.")
    print(f"Columns left out: {[name for name in table.types if name not in used]}")
    print(f"RMSE of {target} on {len(test_y)} held-out rows")
    # Features and targets have a mean of 0 in training, so least squares needs no intercept.
    for name, guess in {
        "network": model(singe.tensor(test_x)).numpy(),
        "least squares": test_x @ np.linalg.lstsq(x, y)[0],
        "mean": 0,
    }.items():
        print(f"  {name + ':':15}{np.sqrt(np.mean((guess - test_y) ** 2)) * encoding.std[-1]:,.6g}")


def predict(path: str, model_path: str) -> None:
    record = singe.load(model_path)
    if "target" not in record.metadata:
        sys.exit(f"error: {model_path} is not a model that `train` saved.")
    encoding = Encoding.from_dict(record.metadata)
    model = singe.from_record(record, like=network(encoding)).valid()
    # Reuse the column types from training: in a few rows, a postcode can look like a number.
    types = dict.fromkeys(encoding.numbers, float) | dict.fromkeys(encoding.categories, str)
    table = data.CSV(path, types=types, missing=encoding.missing, decimal=encoding.decimal)
    guesses = model(singe.tensor(encoding.features(list(table))))[:, 0].tolist()
    verbatim = data.CSV(path, types=dict.fromkeys(table.types, str))
    added = f"predicted_{encoding.target}"
    writer = csv.DictWriter(sys.stdout, list(table.types | {added: float}), lineterminator="\n")
    writer.writeheader()
    for row, guess in zip(verbatim, guesses, strict=True):
        writer.writerow(row | {added: guess * encoding.std[-1] + encoding.mean[-1]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    training = commands.add_parser("train", help="fit a model, measure it and save it")
    training.add_argument("--target", required=True, help="the column to learn")
    training.add_argument("--epochs", type=int, default=100)
    training.add_argument("--missing", nargs="+", default=[], help="more cells that mean a blank")
    training.add_argument("--decimal", choices=[".", ","], help="the decimal mark, if unclear")
    for command in (training, commands.add_parser("predict", help="print rows with predictions")):
        command.add_argument("csv", help="a file with a header")
        command.add_argument("--model", default="regression.safetensors", help="the model's file")
    args = parser.parse_args()
    if args.command == "predict":
        predict(args.csv, args.model)
    elif args.epochs < 1:
        parser.error("--epochs must be above 0")
    elif not args.model.endswith(".safetensors"):
        parser.error("--model must end in .safetensors")
    else:
        fit(args)


if __name__ == "__main__":
    try:
        main()
    except singe.SingeError as error:
        sys.exit(f"error: {error}")
    except BrokenPipeError:  # as after `| head`; a plain exit would try to flush again
        os._exit(141)
