"""Backbones, and the registry that builds them by name."""

from jaxgate.models.backbone import Backbone
from jaxgate.models.densenet import DenseNet
from jaxgate.models.preresnet import PreResNet
from jaxgate.models.registry import MODEL_NAMES, build_model, check_model, count_parameters, create_model
from jaxgate.models.resnet import ResNet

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
