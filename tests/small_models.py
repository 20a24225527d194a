"""Small things to train and to differentiate, which several tests share."""

import numpy as np

import singa_lite
from singa_lite import autograd, layer, model, opt

X, Y = np.random.default_rng(0).standard_normal((6, 4)).astype("f"), np.array([0, 1, 2, 1, 0, 2])


class Net(model.Sequential):
    def __init__(self, width=5):
        singa_lite.seed(0)
        super().__init__(layer.Linear(width), layer.BatchNorm(), layer.Dropout(), layer.Linear(3))
        self.set_optimizer(opt.SGD(0.01, momentum=0.9))

    def train_one_batch(self, x, y):
        loss = autograd.softmax_cross_entropy(self.forward(x), y)
        self.optimizer(loss)
        return loss


class Square(autograd.Operator):
    def __init__(self, derivative):
        self.derivative = derivative

    def forward(self, x):
        return x * x

    def backward(self, dy, y, x):
        return dy * self.derivative(x)
