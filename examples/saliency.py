"""Export a classifier together with its own gradient, as one ordinary ONNX file.

    python examples/saliency.py

The file takes images of digits, and gives their scores and how much each pixel supports the best
score. Any ONNX runtime can run it, with no autograd of its own.
"""

import argparse

import numpy as np
import onnxruntime
from sklearn.datasets import load_digits

import onnx_io
import singa_lite
from singa_lite import autograd, layer, model, opt


class Net(model.Model):
    def __init__(self):
        self.body = layer.Sequential(
            layer.Conv2d(16, 3, padding=1), layer.ReLU(), layer.Flatten(), layer.Linear(10)
        )

    def forward(self, images):
        return self.body(images)


class Saliency(model.Model):
    def __init__(self, net):
        self.net = net

    def forward(self, images):
        _, slopes = autograd.vjp(lambda x: self.net(x).max(1).sum(), images)
        return self.net(images), slopes * images


def without(images, ranking, count=8):
    """The images, each with the `count` pixels that `ranking` puts highest made blank."""
    pixels = images.reshape(len(images), -1).copy()
    np.put_along_axis(pixels, np.argsort(-ranking.reshape(pixels.shape))[:, :count], 0, axis=1)
    return pixels.reshape(images.shape)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--output", default="saliency.onnx")
    arguments = parser.parse_args()

    singa_lite.seed(0)
    digits = load_digits()
    images, labels = digits.images[:, None].astype(np.float32) / 16, digits.target
    net = Net()
    net.fit(
        images[:1500],
        labels[:1500],
        loss=autograd.softmax_cross_entropy,
        optimizer=opt.Adam(5e-3),
        epochs=arguments.epochs,
    )
    names = {"input_names": ["images"], "output_names": ["scores", "saliency"]}
    onnx_io.save(Saliency(net), arguments.output, [images[:4]], **names)
    print(f"Wrote {arguments.output}. In onnxruntime, on held-out digits:")

    session = onnxruntime.InferenceSession(arguments.output)
    images, labels = images[1500:], labels[1500:]
    (saliency,) = session.run(["saliency"], {"images": images})
    random_ink = np.random.default_rng(0).random(images.shape) * (images > 0)
    for title, shown in [
        ("Accuracy", images),
        ("Without 8 random pixels of ink", without(images, random_ink)),
        ("Without the 8 most salient", without(images, saliency)),
    ]:
        (scores,) = session.run(["scores"], {"images": shown})
        print(f"{title}: {(scores.argmax(1) == labels).mean():.3f}")


if __name__ == "__main__":
    main()
