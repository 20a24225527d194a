"""Train a generative adversarial network on the digits, and save a picture of what it draws.

    python examples/gan.py

A classifier that saw only real digits then judges the drawings.
"""

import argparse

import numpy as np
from matplotlib import image
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import singa_lite
from singa_lite import autograd, layer, model, opt, tensor

NOISE, BATCH = 16, 64


def perceptron(outputs):
    return layer.Sequential(
        layer.Linear(256), layer.LeakyReLU(0.2), layer.Linear(256), layer.LeakyReLU(0.2),
        layer.Linear(outputs),
    )  # fmt: skip


def verdict_loss(logits, is_real):
    return autograd.binary_cross_entropy_with_logits(logits, tensor.full(logits.shape, is_real))


class GAN(model.Model):
    def __init__(self, steps):
        self.artist, self.critic = perceptron(64), perceptron(1)
        self.critic(self.artist(tensor.zeros((1, NOISE))))  # Creates the parameters.
        rate = opt.CosineDecay(1e-3, steps)
        self.artist_optimizer = opt.Adam(rate, beta_1=0.5, params=self.artist)
        self.critic_optimizer = opt.Adam(rate, beta_1=0.5, params=self.critic)

    def forward(self, noise):
        return autograd.sigmoid(self.artist(noise))

    def train_one_batch(self, real, noise):
        fake = self.forward(noise)
        on_real, on_fake = self.critic(real), self.critic(fake.detach())
        critic_loss = verdict_loss(on_real, 1) + verdict_loss(on_fake, 0)
        self.critic_optimizer(critic_loss)
        artist_loss = verdict_loss(self.critic(fake), 1)
        self.artist_optimizer(artist_loss)
        return critic_loss, artist_loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10000)
    parser.add_argument("--output", default="gan.png")
    arguments = parser.parse_args()

    singa_lite.seed(0)
    rng, digits = np.random.default_rng(0), load_digits()
    real = digits.data / 16
    gan = GAN(arguments.steps)
    gan.graph()
    for step in range(1, arguments.steps + 1):
        losses = gan(rng.choice(real, BATCH), rng.standard_normal((BATCH, NOISE)))
        if step % 1000 == 0:
            print("Step {}: critic {:.3f}, artist {:.3f}".format(step, *losses))

    drawn = gan.predict(rng.standard_normal((1000, NOISE)), batch_size=1000)
    tiles = np.pad(drawn[:100].reshape(10, 10, 8, 8), [(0, 0), (0, 0), (1, 1), (1, 1)])
    picture = np.kron(np.hstack(np.hstack(tiles)), np.ones((5, 5)))
    image.imsave(arguments.output, picture, cmap="gray_r")
    print(f"Wrote {arguments.output}.")

    judge = LogisticRegression(max_iter=1000).fit(real, digits.target)
    print("Drawings per digit:", *np.bincount(judge.predict(drawn), minlength=10))
    static = rng.random(drawn.shape)
    for title, shown in ("real digits", real), ("drawings", drawn), ("noise", static):
        print(f"The judge's confidence in {title}: {judge.predict_proba(shown).max(1).mean():.3f}")


if __name__ == "__main__":
    main()
