"""Trains a variational autoencoder, with its own training and test steps, on scikit-learn's digits."""

import argparse
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

import lamella
from lamella import layers, ops

PIXELS, CODE_SIZE = 64, 8


class VAE(lamella.Model):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = lamella.Sequential(
            [lamella.Input((PIXELS,)), layers.Dense(128, "relu"), layers.Dense(2 * CODE_SIZE)]
        )
        self.decoder = lamella.Sequential(
            [lamella.Input((CODE_SIZE,)), layers.Dense(128, "relu"), layers.Dense(PIXELS)]
        )
        self.nats = lamella.metrics.Mean(name="nats")

    def surprise(self, images: lamella.Tensor) -> lamella.Tensor:
        """An upper bound on each image's negative log-likelihood."""
        mean, log_variance = ops.split(self.encoder(images), 2, axis=-1)
        code = mean + ops.exp(log_variance / 2) * lamella.random.normal(ops.shape(mean))
        mismatch = ops.binary_crossentropy(images, self.decoder(code), from_logits=True)
        divergence = (mean**2 + ops.exp(log_variance) - log_variance - 1) / 2
        return ops.sum(mismatch, -1) + ops.sum(divergence, -1)

    def train_step(self, images: Any) -> dict[str, Any]:
        with lamella.GradientTape() as tape:
            nats = self.surprise(images)
            loss = ops.mean(nats)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.nats.update_state(nats)
        return {"nats": self.nats.result()}

    def test_step(self, images: Any) -> dict[str, Any]:
        self.nats.update_state(self.surprise(images))
        return {"nats": self.nats.result()}


def train(seed: int = 0, verbose: int = 0) -> tuple[float, float]:
    """Nats per held-out image: the autoencoder's, and those of a model of independent pixels."""
    lamella.utils.set_random_seed(seed)
    images = np.random.default_rng(seed).permutation(load_digits().data > 7).astype("float32")
    known, held_out = np.split(images, [1500])

    vae = VAE()
    vae.compile(lamella.optimizers.Adam(2e-3))
    vae.fit(known, epochs=60, verbose=verbose)

    ink = (known.sum(0) + 1) / (len(known) + 2)
    independent = -np.log(np.where(held_out, ink, 1 - ink)).sum(1).mean()
    return vae.evaluate(held_out, verbose=0, return_dict=True)["nats"], float(independent)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    nats, independent = train(parser.parse_args().seed, verbose=2)
    print(f"{nats:.1f} nats for a held-out digit, against {independent:.1f} with independent pixels.")
