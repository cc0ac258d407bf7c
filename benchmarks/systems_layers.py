"""One compiled training step of each research layer, at its usual size and with one size made ten times larger."""

from collections.abc import Callable

import numpy as np

import lamella
from lamella import layers


def training_step(layer: layers.Layer, *shape: int) -> Callable[[], object]:
    """Fits random targets, at a rate too small to change how the layer routes or halts."""
    generator, model = np.random.default_rng(0), lamella.Sequential([lamella.Input(shape[1:]), layer])
    x, y = (generator.standard_normal(sizes, "float32") for sizes in (shape, (shape[0], *model.output_shape[1:])))
    model.compile(lamella.optimizers.SGD(1e-9), "mse")
    for _ in range(2):
        model.train_on_batch(x, y)
    return lambda: model.train_on_batch(x, y)


def attention_cell(batch: int = 32, time: int = 20, slots: int = 8) -> Callable[[], object]:
    return training_step(layers.RNN(layers.AttentionCellWrapper(layers.LSTMCell(64), slots)), batch, time, 32)


def grouped_lstm(batch: int = 32, time: int = 20, groups: int = 4) -> Callable[[], object]:
    return training_step(layers.RNN(layers.GLSTMCell(32 * groups, groups)), batch, time, 32 * groups)


def time_freq_lstm(batch: int = 32, time: int = 20, bands: int = 9) -> Callable[[], object]:
    return training_step(layers.RNN(layers.TimeFreqLSTMCell(16, 8, 4, True)), batch, time, 4 + 4 * bands)


def transformer(batch: int = 16, time: int = 20, steps: int = 4) -> Callable[[], object]:
    return training_step(layers.UniversalTransformer(4, 128, steps), batch, time, 64)


def halting_transformer(used: int = 3, allowed: int = 6) -> Callable[[], object]:
    """Every position takes `used` steps."""
    layer = layers.UniversalTransformer(4, 128, allowed, "act")
    layer.build((None, None, 64))
    layer.halting.set_weights([np.zeros((64, 1)), [-np.log(used - 1)]])
    return training_step(layer, 16, 20, 64)


def tree(batch: int = 128, features: int = 64, depth: int = 6, **options: object) -> Callable[[], object]:
    return training_step(layers.SoftDecisionTree(depth, **options), batch, features)


def heads(batch: int = 256, count: int = 4) -> Callable[[], object]:
    logits = lamella.Input((32 * count,))
    parts = layers.SplitLogits([32] * count)(layers.Dense(32 * count)(logits[:, :32]))
    return training_step(lamella.Model(logits, layers.Add()([layers.Softmax()(x) for x in parts])), batch, 32 * count)


DEPTH = {1: 7, 10: 10}
"""Leaves come in powers of two, so the larger tree has 8 times as many."""

CASES: dict[str, Callable[[int], Callable[[], object]]] = {
    "AttentionCellWrapper, batch": lambda scale: attention_cell(batch=32 * scale),
    "AttentionCellWrapper, time": lambda scale: attention_cell(time=20 * scale),
    "AttentionCellWrapper, slots": lambda scale: attention_cell(slots=8 * scale),
    "GLSTMCell, batch": lambda scale: grouped_lstm(batch=32 * scale),
    "GLSTMCell, time": lambda scale: grouped_lstm(time=20 * scale),
    "GLSTMCell, groups of 32": lambda scale: grouped_lstm(groups=4 * scale),
    "TimeFreqLSTMCell, batch": lambda scale: time_freq_lstm(batch=32 * scale),
    "TimeFreqLSTMCell, time": lambda scale: time_freq_lstm(time=20 * scale),
    "TimeFreqLSTMCell, bands": lambda scale: time_freq_lstm(bands=9 * scale),
    "UniversalTransformer, batch": lambda scale: transformer(batch=16 * scale),
    "UniversalTransformer, time": lambda scale: transformer(time=20 * scale),
    "UniversalTransformer, steps": lambda scale: transformer(steps=4 * scale),
    "UniversalTransformer (act), steps used": lambda scale: halting_transformer(3 * scale, 6 * scale),
    "UniversalTransformer (act), steps allowed": lambda scale: halting_transformer(3, 6 * scale),
    "SoftDecisionTree, batch": lambda scale: tree(batch=128 * scale),
    "SoftDecisionTree, features": lambda scale: tree(features=64 * scale),
    "SoftDecisionTree, leaves": lambda scale: tree(depth=DEPTH[scale]),
    "SoftDecisionTree (8 features a node), leaves": lambda scale: tree(depth=DEPTH[scale], features_per_node=8),
    "SoftDecisionTree (stochastic), batch": lambda scale: tree(batch=128 * scale, routing="stochastic"),
    "SoftDecisionTree (stochastic), leaves": lambda scale: tree(depth=DEPTH[scale], routing="stochastic"),
    "SplitLogits, batch": lambda scale: heads(batch=256 * scale),
    "SplitLogits, heads": lambda scale: heads(count=4 * scale),
}

WORK = {
    # Products for each step of each row: 44,032, and 4,224 for each slot.
    "AttentionCellWrapper, slots": (44032 + 4224 * 80) / (44032 + 4224 * 8),
    # Products for each position: 32,768 in the projections, and 128 for each other position.
    "UniversalTransformer, time": 10 * (32768 + 128 * 200) / (32768 + 128 * 20),
    "UniversalTransformer (act), steps allowed": 1.0,
    "SoftDecisionTree, leaves": 8.0,
    "SoftDecisionTree (8 features a node), leaves": 8.0,
    # A path is only 10/7 as long, but the output and the update have an entry for each leaf.
    "SoftDecisionTree (stochastic), leaves": 8.0,
}
