from itertools import combinations_with_replacement, count

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import lamella
from lamella import Input, SparseTensor, layers, ops
from lamella.errors import DTypeError, ShapeError
from lamella.layers import PointCloudConv

each_form = pytest.mark.parametrize("form", ["edges", "factorized"])


def cloud(outputs=5, inputs=7, features=3, seed=0):
    rng = np.random.default_rng(seed)
    n = rng.random((outputs, inputs)) * (rng.random((outputs, inputs)) < 0.5)
    n[0] = 0
    shapes = (inputs, 2), (outputs, 2), (inputs, features)
    return [sparse.csr_array(n), *map(rng.standard_normal, shapes)]


def reference(n, x_in, x_out, f, kernel, order):
    offsets = np.float64(x_out)[:, None] - x_in
    terms = [list(t) for degree in range(order + 1) for t in combinations_with_replacement(range(2), degree)]
    return np.einsum("ij,mij,jf,mfo->io", n.toarray(), [offsets[..., t].prod(-1) for t in terms], f, kernel)


@each_form
def test_worked_example(form, run):
    inputs = [sparse.csr_array([[0.5, 0.5, 0], [0, 0.25, 0.75]]), *(np.c_[x] for x in ([0, 1, 3], [0, 2], [1, 2, 4]))]
    layer = PointCloudConv(1, form=form, kernel_initializer=lambda shape, dtype: ops.reshape([1.0, 2.0], shape))
    assert_allclose(run(layer, inputs), [[-0.5], [-1.5]], atol=1e-5)


@each_form
@pytest.mark.parametrize(("order", "filters", "sizes"), [(0, 2, (5, 7)), (2, 2, (7, 5)), (3, 4, (5, 7))])
def test_matches_the_formula(form, order, filters, sizes, run):
    inputs, layer = cloud(*sizes), PointCloudConv(filters, order, "tanh", form=form, dtype="float64")
    y = run(layer, inputs)
    assert_allclose(y, np.tanh(reference(*inputs, layer.kernel.numpy(), order)), atol=1e-9)
    assert not y.numpy()[0].any()


@each_form
@pytest.mark.parametrize("sizes", [(0, 3), (3, 0), (3, 3)])
def test_empty_clouds(form, sizes, run):
    inputs = [sparse.csr_array(sizes), np.ones((sizes[1], 2)), np.ones((sizes[0], 2)), np.ones((sizes[1], 3))]
    assert_allclose(run(PointCloudConv(2, form=form), inputs), np.zeros((sizes[0], 2), "float32"), strict=True)


@each_form
@pytest.mark.parametrize("filters", [2, 4])
def test_wide_clouds_far_from_the_origin_lose_no_precision(form, filters):
    n, x_in, x_out, f = cloud()
    both = [np.float32([*(x + 1e5), *(x + 1.01e5)]) for x in (x_in, x_out)]
    inputs, layer = [sparse.block_diag([n, n]), *both, np.r_[f, f]], PointCloudConv(filters, 3, form=form)
    assert_allclose(layer(inputs), reference(*inputs, layer.kernel.numpy(), 3), atol=1e-4)


@pytest.mark.parametrize(("form", "filters"), [("edges", 2), ("factorized", 1), ("factorized", 2)])
def test_gradients(form, filters):
    n, *dense = cloud(3, 4, 2)
    n, layer = ops.array(n), PointCloudConv(filters, 2, form=form, dtype="float64")

    def function(values, *dense):
        return layer([n.with_values(values), *dense])

    function(*(arguments := [n.values, *dense]))
    lamella.check_gradients(function, arguments, layer.weights)


def network(form="edges", width=None):
    inputs = [Input((width,), sparse=True), Input((2,)), Input((2,)), Input((1,))]
    model = lamella.Model(inputs, layers.Dense(1)(PointCloudConv(4, form=form)(inputs)))
    model.compile(lamella.optimizers.Adam(0.03), "mse")
    return model


def slopes(seed):
    """Clouds of any size, with a plane's heights at their points. The target is its slope along x."""
    for step in count():
        rng = np.random.default_rng([seed, step])
        x_out = rng.uniform(-0.5, 0.5, (rng.integers(5, 12), 2))
        x_in = (x_out[:, None] + [[1, 0], [-1, 0], [0, 1], [0, -1]]).reshape(-1, 2)
        n, slope = sparse.kron(sparse.eye(len(x_out)), np.ones((1, 4)) / 4), rng.standard_normal(2)
        yield [n, x_in, x_out, x_in @ slope[:, None]], np.full(len(x_out), slope[0])


@each_form
def test_learns_a_derivative_and_survives_saving(form, tmp_path, compiled):
    model = network(form)
    model.fit(slopes(0), steps_per_epoch=150, verbose=0)
    assert len(compiled()) <= 2
    assert model.evaluate(slopes(1), steps=20, verbose=0) < 0.01  # guessing 0 gives 1
    model.save(tmp_path / "model.keras")
    loaded = lamella.saving.load_model(tmp_path / "model.keras")
    x, y = next(slopes(2))
    assert_allclose(loaded.predict_on_batch(x), model(x), atol=1e-5)
    assert_allclose(loaded.train_on_batch(x, y), model.train_on_batch(x, y), atol=1e-6)


def test_a_cloud_is_never_cut_or_shuffled():
    model, y = network(width=7), np.arange(7.0)
    with pytest.raises(ShapeError, match="cannot be cut into rows"):
        model.fit(cloud(5, 7, 1), y[:5], verbose=0)
    square = cloud(7, 7, 1)
    for options in {"batch_size": 4}, {"validation_split": 0.3}:
        with pytest.raises(ShapeError, match="cannot be cut into rows"):
            model.fit(square, y, verbose=0, **options)
    with pytest.raises(DTypeError, match="dense neighbours"):
        model.fit([square[0].toarray(), *square[1:]], y, verbose=0)
    expected = model.test_on_batch(square, y)
    square[3] = sparse.csr_array(square[3])
    assert_allclose(model.fit(square, y, shuffle=True, verbose=0).history["loss"], [expected], rtol=1e-5)


@pytest.mark.parametrize("options", [{"filters": 0}, {"order": -1}, {"order": 1.5}, {"form": "dense"}])
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        PointCloudConv(**{"filters": 1} | options)


@pytest.mark.parametrize("change", [lambda x: x[:3], lambda x: x[1], lambda x: [x[0], x[2], x[1], x[3]]])
def test_bad_inputs(change, run):
    with pytest.raises(ShapeError, match="N_out, N_in"):
        run(PointCloudConv(1), change(cloud()))


def test_repeated_entries_add_up():
    n, *dense = cloud()
    layer, n = PointCloudConv(2), ops.array(n)
    twice = SparseTensor(ops.tile(n.indices, (2, 1)), ops.tile(n.values, 2), n.shape)
    assert_allclose(layer([twice, *dense]), 2 * layer([n, *dense]), atol=1e-5)
