"""Datasets and loaders. A dataset is anything with `__len__` and `__getitem__`."""

from singe.data import augment
from singe.data.arrays import ArrayDataset
from singe.data.dataset import Dataset
from singe.data.loader.data_loader import DataLoader
from singe.data.padding import pad
from singe.data.randomness import rng
from singe.data.selection import sample, split, subset
from singe.data.sources.digits import Digits
from singe.data.sources.hugging_face.parquet import HuggingFace
from singe.data.sources.idx import read_idx
from singe.data.sources.images.folder import ImageFolder
from singe.data.sources.mnist import MNIST, FashionMNIST
from singe.data.sources.tables import CSV, JSONLines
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
    "augment",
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
