"""Data sources, splits and augmentation."""

from jaxgate.data.dataset import Dataset, Preprocessing, Split
from jaxgate.data.loading import load_dataset, load_labelled

__all__ = ["Dataset", "Preprocessing", "Split", "load_dataset", "load_labelled"]
