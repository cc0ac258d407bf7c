"""Trains Neural GPUs to add binary numbers of up to 20 bits, then tries them on 200 and 2,000.

The operands are aligned, low bit first: each token holds one bit of each.
"""

import argparse
import sys
import time

import numpy as np

import lamella
from lamella import layers
from lamella.models import NeuralGPUModel

VARIANTS = {"plain": {"dropout": 0.05}, "diagonal": {"dropout": 0.1, "diagonal": True}}
TRIALS = {20: 1000, 200: 200, 2000: 4}  # how many sums of each length are tried
LEAST_ACCURACY = {20: 0.99, 200: 0.90}


def sums(rng: np.random.Generator, count: int, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Tokens `1 + a + 2b`, with room for the last carry, and the bits of the sum plus 1. Token 0 is for padding."""
    a, b = np.pad(rng.integers(0, 2, (2, count, bits), "int32"), [(0, 0), (0, 0), (0, 1)])
    total = a + b
    for place in range(bits):
        total[:, place + 1] += total[:, place] // 2
    return 1 + a + 2 * b, 1 + total % 2


def train(variant: str, seed: int = 0) -> NeuralGPUModel:
    lamella.utils.set_random_seed(seed)
    rng = np.random.default_rng(seed)
    model = NeuralGPUModel(5, 3, **VARIANTS[variant])
    model.compile(
        lamella.optimizers.Adamax(0.01, global_clipnorm=1.0),
        lamella.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    for bits in rng.integers(1, 21, 500):  # the length is a symbol in the compiled step
        model.train_on_batch(*sums(rng, 32, bits))
    return model


def accuracy(model: NeuralGPUModel, bits: int) -> float:
    """The share of new sums in which every bit is right."""
    tokens, targets = sums(np.random.default_rng([bits, 1]), TRIALS[bits], bits)
    return float((model.predict(tokens, verbose=0).argmax(-1) == targets).all(1).mean())


def tape(model: NeuralGPUModel, tokens: np.ndarray) -> np.ndarray:
    """The probability of a 1 that the model would read at each position, after each step."""
    cell = layers.NeuralGPUCell(model.core.filters, diagonal=model.core.diagonal)
    states = [model.embedding(tokens[None])[:, :, None]]
    cell.build(states[0].shape)
    cell.set_weights(model.core.get_weights())
    for _ in tokens:
        states.append(cell(states[-1]))
    return lamella.ops.softmax(model.readout(lamella.ops.concatenate(states))).numpy()[:, :, 0, 2]


def draw(models: dict[str, NeuralGPUModel], path: str) -> None:
    from matplotlib.figure import Figure

    tokens = sums(np.random.default_rng(0), 1, 40)[0][0]
    tokens[10:26] = 4, *[2] * 14, 1  # 1 + 1, a run of 1 + 0 through which the carry must travel, then 0 + 0
    figure = Figure((11, 5), layout="constrained")
    for axes, (variant, model) in zip(figure.subplots(1, len(models)), models.items(), strict=True):
        image = axes.imshow(tape(model, tokens), "gray_r", vmin=0, vmax=1)
        axes.set(title=variant, xlabel="bit, lowest first", ylabel="step")
    figure.colorbar(image, label="probability of a 1")
    figure.suptitle("The tape during a 40-bit sum, in which a carry runs from bit 10 to bit 25")
    figure.savefig(path)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", metavar="PATH", help="draw the tapes there; needs matplotlib")
    options = parser.parse_args(arguments)
    models, passed = {}, True
    for variant in VARIANTS:
        start = time.perf_counter()
        models[variant] = train(variant, options.seed)
        print(f"The {variant} Neural GPU trained in {time.perf_counter() - start:.1f} s.")
        for bits, count in TRIALS.items():
            share = accuracy(models[variant], bits)
            print(f"  {bits:>5,} bits: {share:6.1%} of {count:,} sums wholly right")
            passed &= share >= LEAST_ACCURACY.get(bits, 0)
    if options.picture:
        draw(models, options.picture)
    if not passed:
        sys.exit(f"Expected at least these shares, by bits: {LEAST_ACCURACY}.")


if __name__ == "__main__":
    main()
