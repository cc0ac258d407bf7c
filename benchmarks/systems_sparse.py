"""Sparse products, sparse data and `PointCloudConv`, at a usual size and at ten times that."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import sparse

import lamella
from lamella import layers, ops
from lamella.layers import PointCloudConv

Run = Callable[[], object]


def matrix(rows: int, width: int, each: int) -> sparse.csr_array:
    rng = np.random.default_rng(0)
    columns = rng.integers(width, size=rows * each, dtype="int32")
    return sparse.csr_array((rng.random(rows * each, "float32"), columns, np.arange(rows + 1) * each), (rows, width))


def normal(*shape: int) -> lamella.Tensor:
    return ops.array(np.random.default_rng(1).standard_normal(shape, "float32"))


def warmed(run: Run) -> Run:
    run()
    return run


def product(scale: int) -> Run:
    def loss(values, b, x):
        return ops.sum((x.with_values(values) @ b) ** 2)

    x = ops.array(matrix(2000 * scale, 10_000, 50))
    return warmed(partial(lamella.jit(lamella.value_and_grad(loss, (0, 1))), x.values, normal(10_000, 32), x))


def features(scale: int) -> Run:
    def loss(values, b, ids):
        return ops.sum((ops.sparse_from_features(ids, ids.with_values(values), (None, 10_000)) @ b) ** 2)

    x = ops.array(matrix(2000 * scale, 100, 50))
    ids = x.with_values(ops.cast(x.values * 9999, "int32"))
    return warmed(partial(lamella.jit(lamella.value_and_grad(loss, (0, 1))), x.values, normal(10_000, 32), ids))


def point_cloud(form: str, scale: int) -> Run:
    points, layer = 2000 * scale, PointCloudConv(16, 2, form=form)
    inputs = [ops.array(matrix(points, points, 16)), normal(points, 3), normal(points, 3), normal(points, 16)]
    layer.build([x.shape for x in inputs])

    def loss(kernel, dense, n):
        return ops.sum(layer([n, *dense]) ** 2)

    return warmed(partial(lamella.jit(lamella.value_and_grad(loss, (0, 1))), layer.kernel, inputs[1:], inputs[0]))


def wide_model(width: int) -> lamella.Model:
    model = lamella.Sequential([lamella.Input((width,), sparse=True), layers.Dense(16, "relu"), layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def fit(scale: int) -> Run:
    x = matrix(2560 * scale, 100_000, 50)
    return warmed(partial(wide_model(100_000).fit, x, np.ones(x.shape[0], "float32"), 128, verbose=0))


def predict(scale: int) -> Run:
    width = 100_000 * scale
    return warmed(partial(wide_model(width).predict, matrix(12_800, width, 50), 128, verbose=0))


CASES: dict[str, Callable[[int], Run]] = {
    "SparseTensor @ dense, by entries": product,
    "sparse_from_features, by entries": features,
    "PointCloudConv edges, by points": partial(point_cloud, "edges"),
    "PointCloudConv factorized, by points": partial(point_cloud, "factorized"),
    "fit on a sparse matrix, by rows": fit,
    "predict on a sparse matrix, by width": predict,
}
WORK = {"predict on a sparse matrix, by width": 1}
