"""Give an ONNX image classifier a new head, fine-tune it, and export it.

    python examples/finetune_image_model.py [--model classifier.onnx] [--images FOLDER]

FOLDER has a subfolder of pictures for each class; without it, the job is the digits. Without a
model, it downloads timm/resnet18.a1_in1k (47 MB) and exports that to ONNX first.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from sklearn.datasets import load_digits

import onnx_io
import singa_lite
from singa_lite import autograd, data, images, layer, model, models, opt

IMAGENET_MEAN, IMAGENET_DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class Net(model.Model):
    def __init__(self, proto, classes):
        old_head = [node for node in proto.graph.node if node.op_type in ("Gemm", "MatMul")][-1]
        self.backbone = onnx_io.load(proto, outputs=[old_head.input[0]])
        self.head = layer.Linear(classes)

    def forward(self, x):
        return self.head(autograd.flatten(self.backbone(x)))


class Pictures:
    """A data set of (picture or path, label). A file is read when the loader asks for it."""

    def __init__(self, examples, size):
        self.examples = examples
        normalize = images.Normalize(IMAGENET_MEAN, IMAGENET_DEVIATION)
        self.prepare = images.Compose(
            [images.Resize(size, "bicubic"), images.CenterCrop(size), normalize]
        )

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        source, label = self.examples[index]
        picture = images.read_image(source) if isinstance(source, Path) else source
        return self.prepare(picture), label


def find_examples(folder):
    if folder is None:
        digits = load_digits()
        pictures = digits.images[:, None].repeat(3, 1) / 16
        return list(zip(pictures, digits.target)), digits.target_names
    found = images.ImageFolder(folder)
    if len(found.classes) < 2 or len(found) < 5:
        raise SystemExit(f"{folder} needs a subfolder of pictures for each of two or more classes.")
    return found.samples, found.classes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="takes (N, 3, size, size), and ends in a matrix product")
    parser.add_argument("--images", type=Path)
    parser.add_argument("--size", type=int, default=64, help="the side that pictures are scaled to")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=1e-3, help="the head's rate is ten times this")
    parser.add_argument("--output", default="tuned.onnx")
    arguments = parser.parse_args()

    singa_lite.seed(0)
    examples, classes = find_examples(arguments.images)
    np.random.default_rng(0).shuffle(examples)
    held_out = Pictures(examples[: len(examples) // 5], arguments.size)
    training = data.DataLoader(Pictures(examples[len(held_out) :], arguments.size), shuffle=True)
    sample = np.zeros((2, 3, arguments.size, arguments.size), np.float32)

    if arguments.model:
        proto = onnx.load(arguments.model)
    else:
        proto = onnx_io.to_onnx(models.ResNet.from_pretrained("timm/resnet18.a1_in1k"), [sample])
    net = Net(proto, len(classes))
    net.compile([sample])
    steps = arguments.epochs * len(training)
    groups = [
        {"params": net.backbone},
        {"params": net.head, "lr": opt.CosineDecay(10 * arguments.lr, steps)},
    ]
    net.fit(
        training,
        validation_data=held_out,
        loss=autograd.softmax_cross_entropy,
        optimizer=opt.AdamW(opt.CosineDecay(arguments.lr, steps), params=groups),
        epochs=arguments.epochs,
        metrics=["accuracy"],
        verbose=True,
    )

    onnx_io.save(net, arguments.output, [sample], input_names=["images"])
    print(f"Wrote {arguments.output}, which scores the classes", *classes)
    session = onnxruntime.InferenceSession(arguments.output)
    hits = [
        session.run(None, {"images": batch})[0].argmax(1) == labels
        for batch, labels in data.DataLoader(held_out)
    ]
    print(f"Held-out accuracy in onnxruntime: {np.concatenate(hits).mean():.3f}")


if __name__ == "__main__":
    main()
