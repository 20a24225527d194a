"""The small convolutional network of SINGA's MNIST example."""

from singa_lite import Tensor, autograd, layer

from .classifier import Classifier


class CNN(Classifier):
    """Images (N, C, H, W), at least 16 by 16, to logits (N, num_classes)."""

    def __init__(self, num_classes: int = 10) -> None:
        self.conv1 = layer.Conv2d(20, 5, activation="RELU")
        self.conv2 = layer.Conv2d(50, 5, activation="RELU")
        self.pool = layer.MaxPool2d(2)
        self.linear1 = layer.Linear(500)
        self.linear2 = layer.Linear(num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.pool(self.conv2(self.pool(self.conv1(x))))
        return self.linear2(autograd.relu(self.linear1(autograd.flatten(x))))
