"""Datasets and loaders. A dataset is anything with `__len__` and `__getitem__`."""

from singe.data.arrays import ArrayDataset
from singe.data.dataset import Dataset
from singe.data.digits import Digits
from singe.data.hugging_face import HuggingFace
from singe.data.idx import read_idx
from singe.data.image_folder import ImageFolder
from singe.data.loader import DataLoader
from singe.data.mnist import MNIST, FashionMNIST
from singe.data.padding import pad
from singe.data.randomness import rng
from singe.data.selection import sample, split, subset
from singe.data.tables import CSV, JSONLines
from singe.data.transforms import concat, map, window

__all__ = [
    "CSV",
    "MNIST",
    "ArrayDataset",
    "DataLoader",
    "Dataset",
    "Digits",
    "FashionMNIST",
    "HuggingFace",
    "ImageFolder",
    "JSONLines",
    "concat",
    "map",
    "pad",
    "read_idx",
    "rng",
    "sample",
    "split",
    "subset",
    "window",
]
