"""Datasets and loaders. A dataset is anything with `__len__` and `__getitem__`."""

from singe.data.arrays import ArrayDataset
from singe.data.dataset import Dataset
from singe.data.idx import read_idx
from singe.data.image_folder import ImageFolder
from singe.data.loader import DataLoader
from singe.data.mnist import MNIST, FashionMNIST
from singe.data.randomness import rng

__all__ = [
    "MNIST",
    "ArrayDataset",
    "DataLoader",
    "Dataset",
    "FashionMNIST",
    "ImageFolder",
    "read_idx",
    "rng",
]
