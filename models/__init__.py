"""Ready architectures."""

from .classifier import Classifier
from .cnn import CNN
from .resnet import ResNet, resnet18

__all__ = ["CNN", "Classifier", "ResNet", "resnet18"]
