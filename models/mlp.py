"""The multilayer perceptron."""

from collections.abc import Sequence

from singa_lite import Tensor, autograd, layer

from .classifier import Classifier


class MLP(Classifier):
    """Samples (N, ...) to logits (N, num_classes), through ReLU layers of the `hidden` sizes."""

    def __init__(self, num_classes: int = 10, hidden: Sequence[int] = (100,)) -> None:
        self.hidden = [layer.Linear(size) for size in hidden]
        self.fc = layer.Linear(num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = autograd.flatten(x)
        for linear in self.hidden:
            x = autograd.relu(linear(x))
        return self.fc(x)
