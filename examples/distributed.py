"""Train a small convolutional network on the digits, on any number of processes.

    mpiexec -n 2 python examples/distributed.py --checkpoint digits.safetensors

Stop it at any point and run it again: it carries on from the checkpoint.
"""

import argparse

from sklearn.datasets import load_digits

import singa_lite
from singa_lite import autograd, layer, model, opt


class Net(model.Model):
    def __init__(self):
        self.body = layer.Sequential(
            layer.Conv2d(32, 3, padding=1, bias=False),
            layer.BatchNorm2d(),
            layer.ReLU(),
            layer.Conv2d(64, 3, padding=1),
            layer.ReLU(),
            layer.MaxPool2d(2),
            layer.Flatten(),
            layer.Dropout(0.3),
            layer.Linear(10),
        )

    def forward(self, x):
        return self.body(x)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--checkpoint", help="a file that every rank can read")
    arguments = parser.parse_args()

    optimizer = opt.DistOpt(opt.AdamW(lr=2e-3))
    singa_lite.seed(0)
    digits = load_digits()
    history = Net().fit(
        digits.images[:, None] / 16,
        digits.target,
        loss=autograd.softmax_cross_entropy,
        optimizer=optimizer,
        epochs=arguments.epochs,
        batch_size=64,
        validation_split=0.2,
        metrics=["accuracy"],
        checkpoint=arguments.checkpoint,
        resume=bool(arguments.checkpoint),
        verbose=True,
    )
    if optimizer.global_rank == 0:
        print(f"Ranks: {optimizer.world_size}")
        print(f"Held-out accuracy: {history['val_accuracy'][-1]:.3f}")


if __name__ == "__main__":
    main()
