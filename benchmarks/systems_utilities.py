"""The utilities' cases for `python -m benchmarks.systems`. Those that take tensors are compiled."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import lamella
from lamella import layers, ops, random, utils

rng = np.random.default_rng(0)


def floats(*shape: int) -> Any:
    return rng.random(shape, "float32")


def counts(size: int) -> Any:
    return rng.integers(0, 8, size, "int32")


def words(size: int) -> list[str]:
    return [f"w{n}" for n in rng.zipf(1.2, size)]


def plain(function: Callable[..., Any], inputs: Callable[[int], list[Any]]) -> Callable[[int], Callable[[], object]]:
    def prepare(scale: int) -> Callable[[], object]:
        run = partial(function, *inputs(scale))
        run()
        return run

    return prepare


def compiled(function: Callable[..., Any], inputs: Callable[[int], list[Any]]) -> Callable[[int], Callable[[], object]]:
    return plain(lamella.jit(function), inputs)


def with_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    return lamella.value_and_grad(lambda *xs: ops.sum(function(*xs) ** 2))


def decoding(scale: int) -> list[Any]:
    model = lamella.Sequential([layers.Embedding(256, 64), layers.GRU(64), layers.Dense(256)])
    return [lamella.jit(model), np.ones((8, 1), "int32"), 30 * scale, True]


def summed(method: str) -> Callable[..., Any]:
    return with_gradient(lambda w, x: ops.map_reduce_sum(lambda row: ops.tanh(row @ w), x, method))


CASES: dict[str, Callable[[int], Callable[[], object]]] = {
    "average_shifted_histogram, 100,000 values": compiled(
        ops.average_shifted_histogram, lambda s: [floats(100_000 * s), 100, 10]
    ),
    "average_shifted_histogram, 100 bins and 10 shifts": compiled(
        ops.average_shifted_histogram, lambda s: [floats(100_000), 100 * s, 10 * s]
    ),
    "top_kth, 1,000 values a row": compiled(ops.top_kth, lambda s: [floats(64, 1000 * s), 10, True]),
    "unique_with_counts, 100 batches": plain(
        utils.unique_with_counts, lambda s: [[words(1000) for _ in range(100 * s)], 6]
    ),
    "build_vocab, 100,000 words": plain(utils.build_vocab, lambda s: [words(100_000 * s), 5000]),
    "matmul_chain and gradient, 500 matrices": compiled(
        with_gradient(ops.matmul_chain), lambda s: [rng.dirichlet(np.ones(32), (500 * s, 32)).astype("float32")]
    ),
    "from_cdf, 10,000 draws and classes": compiled(
        random.from_cdf, lambda s: [np.sort(floats(8, 10_000 * s)), 10_000 * s]
    ),
    "simplex_integral and gradient, 100,000 terms": compiled(
        with_gradient(ops.simplex_integral), lambda s: [floats(40 * s, 50, 50)]
    ),
    "greedy_decode of a GRU, 30 steps": plain(utils.greedy_decode, decoding),
    "gini_impurity, 20,000 nodes": compiled(ops.gini_impurity, lambda s: [floats(20_000 * s, 10)]),
    "variance_impurity, 20,000 nodes": compiled(
        ops.variance_impurity, lambda s: [counts(20_000 * s), floats(20_000 * s, 10), floats(20_000 * s, 10)]
    ),
    "average_impurity, 200,000 nodes": compiled(
        ops.average_impurity, lambda s: [floats(200_000 * s), counts(200_000 * s) > 3]
    ),
    "reorder_indices_by_phi, 10,000 boxes": compiled(
        ops.reorder_indices_by_phi, lambda s: [floats(2), floats(10_000 * s, 4) - 0.5]
    ),
    "draw_masks, 10 masks": plain(
        utils.draw_masks,
        lambda s: [np.zeros((480, 640, 3), "uint8"), rng.integers(0, 10, (10 * s, 480, 640), "uint8") == 0],
    ),
    "repeat and gradient, 20,000 rows": compiled(
        with_gradient(partial(ops.repeat, axis=0)), lambda s: [floats(20_000 * s, 8), counts(20_000 * s)]
    ),
    "ragged_range, 20,000 ranges": compiled(ops.ragged_range, lambda s: [counts(20_000 * s), counts(20_000 * s)]),
    **{
        f"map_reduce_sum by {method} and gradient, {rows:,} items": compiled(
            summed(method), lambda s, rows=rows: [floats(64, 64) - 0.5, floats(rows * s, 64)]
        )
        for method, rows in [("fold", 2000), ("map", 2000), ("vmap", 2000), ("unstack", 8)]
    },
    "edge_indices, 300 nodes": compiled(ops.edge_indices, lambda s: [floats(300 * s, 300 * s) < 0.05]),
    "invert_permutation, 50,000 positions": compiled(ops.invert_permutation, lambda s: [rng.permutation(50_000 * s)]),
    "flatten_outer_dims, 64 rows": compiled(ops.flatten_outer_dims, lambda s: [floats(64 * s, 50, 64)]),
}


def sorting(size: int) -> float:
    return 10 * math.log(10 * size) / math.log(size)


WORK: dict[str, float] = {
    "average_shifted_histogram, 100 bins and 10 shifts": 1,
    "top_kth, 1,000 values a row": sorting(1000),
    "from_cdf, 10,000 draws and classes": sorting(10_000),
    "greedy_decode of a GRU, 30 steps": 92,  # each step reads the whole prefix
    "reorder_indices_by_phi, 10,000 boxes": sorting(10_000),
    "edge_indices, 300 nodes": 100,
}
