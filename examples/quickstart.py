"""Train a CNN on handwritten digits, export it to ONNX, import the file and train it further.

The images are the UCI Optical Recognition of Handwritten Digits set (Alpaydin and Kaynak), which
scikit-learn ships.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import onnx_io
import singa_lite
from singa_lite import autograd, layer, model, opt


class Net(model.Model):
    def __init__(self):
        super().__init__()
        self.conv1, self.norm1 = layer.Conv2d(32, 3, padding=1), layer.BatchNorm2d()
        self.conv2, self.norm2 = layer.Conv2d(64, 3, padding=1), layer.BatchNorm2d()
        self.pool, self.dropout = layer.MaxPool2d(2), layer.Dropout(0.3)
        self.head = layer.Linear(10)

    def forward(self, x):
        x = autograd.relu(self.norm1(self.conv1(x)))
        x = self.pool(autograd.relu(self.norm2(self.conv2(x))))
        return self.head(self.dropout(autograd.flatten(x)))

    def train_one_batch(self, x, y):
        out = self.forward(x)
        loss = autograd.softmax_cross_entropy(out, y)
        self.optimizer(loss)
        return out, loss


def score(net, x, y):
    out = net.eval()(x)
    accuracy, loss = np.mean(out.numpy().argmax(1) == y), autograd.softmax_cross_entropy(out, y)
    return f"accuracy {accuracy:.2%}, loss {loss:.4f}"


def main():
    singa_lite.seed(0)
    digits, rng = load_digits(), np.random.default_rng(0)
    images = (digits.images[:, None] / 16).astype(np.float32)
    x, x_test, y, y_test = train_test_split(images, digits.target, test_size=0.25, random_state=0)

    net = Net()
    net.set_optimizer(opt.Adam(lr=2e-3))
    net.compile([x[:32]], is_train=True, use_graph=True)
    for _ in (progress := trange(20, desc="Training", unit="epoch")):
        order = rng.permutation(len(x))
        for rows in np.split(order, range(32, len(x), 32)):
            _, loss = net(x[rows], y[rows])
        net.optimizer.lr *= 0.9
        progress.set_postfix(loss=f"{loss:.4f}")
    print(f"Held-out images: {score(net, x_test, y_test)}")

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "digits.onnx")
        onnx_io.save(net, path, [x[:32]])
        (theirs,) = onnxruntime.InferenceSession(path).run(None, {"input": x_test[:7]})
        difference = np.abs(theirs - net(x_test[:7]).numpy()).max()
        print(f"onnxruntime, at batch 7 instead of 32, differs by at most {difference:.1e}")
        imported = onnx_io.load(path)

    print(f"Imported, on the training images: {score(imported, x, y)}")
    imported.fit(x, y, loss=autograd.softmax_cross_entropy, optimizer=opt.Adam(3e-4), epochs=10)
    print(f"Trained further: {score(imported, x, y)}")
    print(f"Held-out images: {score(imported, x_test, y_test)}")


if __name__ == "__main__":
    main()
