"""Datasets and loaders. A dataset is anything with `__len__` and `__getitem__`."""

from singe.data.arrays import ArrayDataset
from singe.data.dataset import Dataset
from singe.data.idx import read_idx
from singe.data.loader import DataLoader
from singe.data.randomness import rng

__all__ = ["ArrayDataset", "DataLoader", "Dataset", "read_idx", "rng"]
