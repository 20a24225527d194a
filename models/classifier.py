"""The training step that classifiers share."""

from singa_lite import Tensor, autograd, model


class Classifier(model.Model):
    """A model whose `forward` gives logits (N, classes, ...).

    A step takes the inputs, then the labels (N, ...), and gives (logits, loss).
    """

    def train_one_batch(self, *batch: Tensor) -> tuple[Tensor, Tensor]:
        *inputs, labels = batch
        out = self.forward(*inputs)
        loss = autograd.softmax_cross_entropy(out, labels)
        self.optimizer(loss)
        return out, loss
