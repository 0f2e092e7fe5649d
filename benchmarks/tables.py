"""A plain MLP through `singe.sklearn`, against scikit-learn's own."""

import time
import warnings

import numpy as np
import report
import turns

TARGET = report.Target(3, at_least=True)
SIZES = [  # rows, columns, classes, hidden layers, batch, epochs
    (20_000, 20, 2, (100,), 200, 10),
    (10_000, 54, 7, (256, 256), 256, 10),
    (10_000, 784, 10, (128, 128), 64, 10),
]


def measure(pace, rows, columns, classes, hidden, batch, epochs):
    """The seconds for an epoch in each round, as a whole `fit` over its epochs."""
    from sklearn import exceptions, neural_network

    import singe.sklearn

    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, columns), np.float32)
    y = (x @ rng.standard_normal((columns, classes))).argmax(1)
    shared = {
        "hidden_layer_sizes": hidden,
        "activation": "relu",
        "solver": "adam",
        "batch_size": batch,
        "learning_rate_init": 1e-3,
        "early_stopping": False,
        "n_iter_no_change": epochs,
        "random_state": 0,
    }
    plain = {"n_estimators": 1, "embedding_size": 0, "dropout": 0}
    models = {
        "singe": singe.sklearn.MLPClassifier(max_iter=epochs, **shared, **plain),
        "scikit-learn": neural_network.MLPClassifier(max_iter=epochs, **shared),
    }

    def epoch(model):
        time.sleep(0.1)  # for the other library's threads to stop spinning
        start = time.perf_counter()
        model.fit(x, y)
        return (time.perf_counter() - start) / model.n_iter_

    with warnings.catch_warnings(action="ignore", category=exceptions.ConvergenceWarning):
        first = epoch(models["singe"]) * epochs
        times = turns.alternate({n: lambda m=m: epoch(m) for n, m in models.items()}, pace.rounds)
    for name, model in models.items():
        if model.n_iter_ != epochs or model.score(x, y) < 0.8:
            raise report.Failure(f"{name} did not learn the table")
    return times, first


def compare(_, pace):
    report.heading(
        "Tables",
        "An epoch of one ReLU MLP with Adam on float32 rows, as a whole `fit` over its epochs, "
        "reading and scaling the table included. singe's first fit compiles, and is shown apart.",
    )
    rows = []
    for sizes, (times, first) in report.each(SIZES, lambda sizes: measure(pace, *sizes)).items():
        count, columns, classes, hidden, batch, epochs = sizes
        layers = "-".join(map(str, (columns, *hidden, classes)))
        figures = turns.compared(times["scikit-learn"], times["singe"], TARGET)
        rows.append((layers, f"{count:,}", batch, epochs, *figures, report.duration(first)))
    sizes = ("Layers", "Rows", "Batch", "Epochs")
    report.table((*sizes, "scikit-learn", "singe", "Ratio", "Target", "First fit"), rows)
