"""Trains a generative adversarial network, with two optimizers in one compiled step, on points around a ring."""

import argparse
from typing import Any

import numpy as np

import lamella
from lamella import layers, ops

NOISE_SIZE = 8


def dense_network(inputs: int, outputs: int) -> lamella.Model:
    hidden = [layers.Dense(64, "leaky_relu") for _ in range(3)]
    return lamella.Sequential([lamella.Input((inputs,)), *hidden, layers.Dense(outputs)])


def disbelief(label: float, logits: lamella.Tensor) -> lamella.Tensor:
    return ops.mean(ops.binary_crossentropy(ops.full_like(logits, label), logits, from_logits=True))


class GAN(lamella.Model):
    def __init__(self) -> None:
        super().__init__()
        self.forger, self.judge = dense_network(NOISE_SIZE, 2), dense_network(2, 1)
        self.forger_optimizer = lamella.optimizers.Adam(1e-3, beta_1=0.5)
        self.judge_optimizer = lamella.optimizers.Adam(1e-3, beta_1=0.5)
        self.forger_loss = lamella.metrics.Mean(name="forger_loss")
        self.judge_loss = lamella.metrics.Mean(name="judge_loss")

    def forge(self, count: Any) -> lamella.Tensor:
        return self.forger(lamella.random.normal((count, NOISE_SIZE)))

    def train_step(self, real: Any) -> dict[str, Any]:
        forged = self.forge(real.shape[0])
        with lamella.GradientTape() as tape:
            loss = disbelief(1, self.judge(real)) + disbelief(0, self.judge(forged))
        self.judge_optimizer.apply(tape.gradient(loss, self.judge.trainable_weights), self.judge.trainable_weights)
        self.judge_loss.update_state(loss)

        with lamella.GradientTape() as tape:
            loss = disbelief(1, self.judge(self.forge(real.shape[0])))
        self.forger_optimizer.apply(tape.gradient(loss, self.forger.trainable_weights), self.forger.trainable_weights)
        self.forger_loss.update_state(loss)
        return {metric.name: metric.result() for metric in (self.forger_loss, self.judge_loss)}


def train(seed: int = 0, verbose: int = 0) -> tuple[float, float]:
    """The forged points' median distance from the ring, and the share of them in its emptiest eighth."""
    lamella.utils.set_random_seed(seed)
    rng = np.random.default_rng(seed)
    ring = rng.standard_normal((25_000, 2))
    ring *= rng.normal(1, 0.03, (len(ring), 1)) / np.linalg.norm(ring, axis=1, keepdims=True)

    gan = GAN()
    gan.compile()
    gan.fit(ring, batch_size=128, epochs=20, verbose=verbose)

    x, y = ops.convert_to_numpy(gan.forge(4000)).T
    eighths, _ = np.histogram(np.arctan2(y, x), 8, (-np.pi, np.pi))
    return float(np.median(abs(np.hypot(x, y) - 1))), float(eighths.min() / len(x))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    distance, share = train(parser.parse_args().seed, verbose=2)
    print(f"Forged points lie {distance:.3f} from the ring. Its emptiest eighth has {share:.1%} of them.")
