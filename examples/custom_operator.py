"""Write an operator in NumPy, check its gradient, and train through it with hooks.

    python examples/custom_operator.py

The operator is the Bessel function J0, which the library lacks. The job is to recover the amplitude
and the frequency of a noisy J0 wave.
"""

import numpy as np
from scipy import special

import singa_lite
from singa_lite import Parameter, Tensor, autograd, opt


class Bessel(autograd.Operator):
    """The Bessel function of the first kind, of a whole order."""

    def __init__(self, order):
        self.order = order

    def forward(self, x):
        return special.jv(self.order, x).astype(x.dtype)

    def backward(self, dy, y, x):
        # Written with the operator itself, so that it has derivatives of every order.
        return dy * (Bessel(self.order - 1)(x) - Bessel(self.order + 1)(x)) / 2


def main():
    j0 = Bessel(0)
    autograd.gradcheck(j0, Tensor([0.5, 2.0, 7.0], requires_grad=True), order=3)
    print("Three orders of gradient match finite differences.")

    t = np.linspace(0, 8, 200, dtype=np.float32)
    measured = 2.0 * special.j0(1.5 * t) + np.random.default_rng(0).normal(0, 0.05, t.shape)
    amplitude, frequency = Parameter(1.0), Parameter(1.2)

    slopes = []
    frequency.register_hook(lambda gradient: slopes.append(gradient.item()))  # Watches.
    frequency.register_hook(lambda gradient: autograd.clip(gradient, -0.2, 0.2))  # Replaces.
    optimizer = opt.SGD(lr=0.2, momentum=0.5)

    @singa_lite.jit  # The operator and the hooks still run on every call.
    def step():
        optimizer(autograd.mse_loss(amplitude * j0(frequency * t), measured))

    for _ in range(200):
        step()
    clipped = sum(abs(slope) > 0.2 for slope in slopes)
    print(f"The first hook saw {len(slopes)} gradients, and the second clipped {clipped}.")
    print(f"Amplitude, truly 2: {amplitude:.3f}")
    print(f"Frequency, truly 1.5: {frequency:.3f}")


if __name__ == "__main__":
    main()
