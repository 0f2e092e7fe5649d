"""The model for tables that `singe.sklearn` and `singe train` share. This package is private.

    training = Training(columns, targets, Settings(), classes=3)
    learner = training.learner(directory=False, display="none")
    predictor = training.fit(learner)
    probabilities = predictor.predict(columns)

A table is a mapping from each column's name to its cells, in a list or an array.
"""

from singe.tabular.cells import Columns
from singe.tabular.encoding import Encoding
from singe.tabular.network import TableModel
from singe.tabular.predictor import Predictor
from singe.tabular.recipe import Settings
from singe.tabular.training import Training

__all__ = ["Columns", "Encoding", "Predictor", "Settings", "TableModel", "Training"]
