"""The training step that classifiers share."""

from singa_lite import Tensor, autograd, model


class Classifier(model.Model):
    """A model whose `forward` gives logits. A step takes (x, labels) and gives (logits, loss)."""

    def train_one_batch(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        out = self.forward(x)
        loss = autograd.softmax_cross_entropy(out, y)
        self.optimizer(loss)
        return out, loss
