"""Backbones, and the registry that builds them by name."""

from jaxgate.models.backbone import Backbone, DenseNet, PreResNet, ResNet, ScreenNet
from jaxgate.models.registry import MODEL_NAMES, build_model, check_model, count_parameters, create_model
from jaxgate.models.whitening import whiten

__all__ = [
    "MODEL_NAMES",
    "Backbone",
    "DenseNet",
    "PreResNet",
    "ResNet",
    "ScreenNet",
    "build_model",
    "check_model",
    "count_parameters",
    "create_model",
    "whiten",
]
