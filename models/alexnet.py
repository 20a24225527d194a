"""AlexNet, in its one-tower form (Krizhevsky, 2014)."""

from singa_lite import Tensor, layer

from .classifier import Classifier


class AlexNet(Classifier):
    """Images (N, C, H, W), at least 63 by 63, to logits (N, num_classes)."""

    def __init__(self, num_classes: int = 1000, dropout: float = 0.5) -> None:
        self.features = layer.Sequential(
            layer.Conv2d(64, 11, stride=4, padding=2, activation="RELU"),
            layer.MaxPool2d(3, 2),
            layer.Conv2d(192, 5, padding=2, activation="RELU"),
            layer.MaxPool2d(3, 2),
            *[layer.Conv2d(n, 3, padding=1, activation="RELU") for n in (384, 256, 256)],
            layer.MaxPool2d(3, 2),
            layer.AdaptiveAvgPool2d(6),
        )
        self.classifier = layer.Sequential(
            layer.Flatten(),
            *(layer.Dropout(dropout), layer.Linear(4096), layer.ReLU()),
            *(layer.Dropout(dropout), layer.Linear(4096), layer.ReLU()),
            layer.Linear(num_classes),
        )

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.features(x))
        return logits
