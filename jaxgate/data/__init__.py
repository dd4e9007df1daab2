"""Data sources, splits and augmentation."""

from jaxgate.data.dataset import Dataset, Preprocessing, Split, SplitDescription
from jaxgate.data.loading import load_dataset, load_labelled

__all__ = ["Dataset", "Preprocessing", "Split", "SplitDescription", "load_dataset", "load_labelled"]
