"""Backbones, and the registry that builds them by name."""

from jaxgate.models.backbone import Backbone, DenseNet, PreResNet, ResNet
from jaxgate.models.registry import MODEL_NAMES, build_model, check_model, count_parameters, create_model

__all__ = [
    "MODEL_NAMES",
    "Backbone",
    "DenseNet",
    "PreResNet",
    "ResNet",
    "build_model",
    "check_model",
    "count_parameters",
    "create_model",
]
