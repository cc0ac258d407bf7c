"""Convolution, pooling, padding, cropping and upsampling."""

import inspect
import json

import numpy as np
import pytest

import lamella
from lamella import Input, errors, layers, ops
from lamella.core.compiler.fusion import is_native
from lamella.core.convert import with_mask
from tests.helpers import assert_close, floats
from tests.layers.parity import assert_like_keras, twins

FIRST = {"data_format": "channels_first"}
SHAPES = {"1": (2, 9, 4), "2": (2, 6, 7, 4), "3": (2, 4, 5, 3, 2)}
CASES = [
    ("Conv1D", (5, 3), {"activation": "tanh"}),
    ("Conv1D", (6, 3, 1, "causal"), {"dilation_rate": 2, "groups": 2}),
    ("Conv1D", (3, 2, 2, "causal"), {"use_bias": False}),
    ("Conv2D", (5, (3, 4), (2, 3), "same"), {}),
    ("Conv2D", (4, 2, 1, "SAME"), {"dilation_rate": (1, 3), "groups": 2, "activation": "softmax", **FIRST}),
    ("Conv2D", (3, 1, 2, "same"), {}),
    ("Conv3D", (3, (2, 3, 1), (1, 2, 2)), {}),
    ("Conv1DTranspose", (3, 2, 3), {}),
    ("Conv1DTranspose", (3, 3, 1, "same"), {"dilation_rate": 2, "use_bias": False}),
    ("Conv2DTranspose", (3, (3, 4), 2, "same"), {"activation": "tanh"}),
    ("Conv2DTranspose", (3, (3, 2), (2, 3), "same", (1, 2)), FIRST),
    ("Conv2DTranspose", (2, (1, 3), (3, 2), "valid", (2, 0)), {}),
    ("Conv3DTranspose", (2, (1, 2, 3), (2, 3, 1), "same"), {}),
    ("DepthwiseConv1D", (3, 2, "same", 2), FIRST),
    ("DepthwiseConv2D", (2,), {"dilation_rate": 2, "activation": "tanh"}),
    ("SeparableConv1D", (3, 3), {"dilation_rate": 2, "use_bias": False}),
    ("SeparableConv2D", (5, 3, 2, "same"), {"depth_multiplier": 2, **FIRST}),
    ("MaxPooling1D", (), {}),
    ("MaxPooling1D", (3, 5, "same"), FIRST),
    ("MaxPooling2D", ((2, 3), None, "same"), {}),
    ("MaxPooling2D", (3, (1, 2), "same"), {}),
    ("MaxPooling3D", (2, (2, 1, 1)), {}),
    ("AveragePooling1D", (4, 1, "same"), {}),
    ("AveragePooling2D", (2,), FIRST),
    ("AveragePooling2D", ((3, 2), (2, 3)), {}),
    ("AveragePooling3D", (2, None, "same"), {}),
    ("GlobalMaxPooling1D", (), {}),
    ("GlobalMaxPooling2D", (), {"keepdims": True, **FIRST}),
    ("GlobalMaxPooling3D", (), {}),
    ("GlobalAveragePooling1D", (), FIRST),
    ("GlobalAveragePooling2D", (), {}),
    ("GlobalAveragePooling3D", (), {"keepdims": True}),
    ("ZeroPadding1D", ((2, 0),), {}),
    ("ZeroPadding2D", ((1, 2),), FIRST),
    ("ZeroPadding3D", (((0, 1), (2, 0), (1, 1)),), {}),
    ("Cropping1D", (), {}),
    ("Cropping2D", (((2, 3), (1, 0)),), FIRST),
    ("Cropping3D", (), {}),
    ("UpSampling1D", (3,), {}),
    ("UpSampling2D", ((2, 3),), FIRST),
    ("UpSampling3D", (), {}),
]
each_case = pytest.mark.parametrize(("name", "args", "options"), CASES, ids=[f"{c[0]}{c[1]}" for c in CASES])


def shape_for(name):
    return SHAPES[name[name.index("D", 1) - 1]]


@each_case
def test_matches_keras(name, args, options):
    def make(framework):
        layer = getattr(framework.layers, name)(*args, **options)
        return type(layer).from_config(json.loads(json.dumps(layer.get_config())))

    assert_like_keras(make, np.round(2 * floats(*shape_for(name))) / 2)  # rounded, so that windows hold ties


@each_case
def test_any_size_runs_on_the_same_native_code(name, args, options, compiled):
    layer, shape = getattr(layers, name)(*args, **options), shape_for(name)
    channels = 1 if FIRST.items() <= options.items() else len(shape) - 1
    unknown = layer(Input([size if axis == channels else None for axis, size in enumerate(shape)][1:])).shape

    def step(x):
        with lamella.GradientTape() as tape:
            y = layer(x)
            total = ops.sum(y * y)
        return y, tape.gradient(total, [x, *layer.weights])

    jitted = lamella.jit(step, batched=1)
    for more in range(4):
        x = ops.array(floats(*(size + more * (axis != channels) for axis, size in enumerate(shape))))
        actual = jitted(x)
        assert_close(actual, step(x), 1e-3)
        assert all(size in (None, real) for size, real in zip(unknown, actual[0].shape, strict=True))
    assert len(compiled()) <= 2  # one for the first size, and one for all
    assert all(is_native(node) for executable in compiled() for node in executable.job.graph.operations)


@pytest.mark.parametrize("name", [*layers.spatial.__all__, "BatchNormalization", "LayerNormalization"])
def test_names_defaults_and_positions_are_those_of_keras(name, keras):
    ours, theirs = getattr(layers, name), getattr(keras.layers, name)
    assert ours.__name__ == theirs.__name__
    expected = [p for p in inspect.signature(theirs.__init__).parameters.values() if p.name not in ("self", "kwargs")]
    expected = [p for p in expected if not p.name.startswith(("renorm", "synchronized"))]
    for parameter in expected:
        assert set(np.ravel(parameter.default)) == {ours._parameters[parameter.name].default}
    positional = [name for name, p in ours._parameters.items() if p.kind is not p.KEYWORD_ONLY]
    if ours is not layers.Conv3DTranspose:  # Keras has two of its arguments the other way round
        assert positional[: len(expected)] == [p.name for p in expected][: len(positional)]


@pytest.mark.parametrize("padding", ["valid", "same"])
def test_transposed_convolution_is_the_gradient_of_convolution(padding):
    for size, stride, gap in np.ndindex(4, 3, 2):
        kernel, options = floats(size + 1, 2, 3), {"strides": stride + 1, "padding": padding, "dilation_rate": gap + 1}
        y = floats(2, 4, 3)
        x = ops.conv_transpose(y, kernel, **options)
        assert_close(x, lamella.grad(lambda x, k=kernel, o=options, y=y: ops.sum(ops.conv(x, k, **o) * y))(x))


@pytest.mark.parametrize("strides", [2, 1])
def test_max_pooling_passes_nan_on(strides, run):
    y = run(lambda x: ops.max_pool(x, 2, strides), np.float32([1, np.nan, 3, 2])[None, :, None])
    assert_close(ops.ravel(y), np.array([np.nan, 3] if strides == 2 else [np.nan, np.nan, 3]))


def test_max_pooling_has_gradients_in_a_loop_and_of_second_order():
    def looped(x):
        return ops.scan(lambda state, _: (ops.max_pool(ops.tanh(state), 2, 1, "same"), None), x, length=2)[0]

    x = floats(2, 4, 3, dtype="float64")
    lamella.check_gradients(looped, [x])
    lamella.check_gradients(lamella.grad(lambda x: ops.sum(ops.max_pool(x, 2) ** 3)), [x])
    gradient = lamella.grad(lambda x: ops.sum(looped(x)))
    assert_close(lamella.jit(gradient, batched=1)(x), gradient(x))


def test_branches_that_halve_an_unknown_size_can_be_added(compiled):
    x = Input((None, 2))
    y = layers.Conv1D(2, 3, 2, "same")(x) + layers.Conv1D(2, 1, 2, "same")(x) + layers.MaxPool1D(2, None, "same")(x)
    model = lamella.Model(x, y)
    assert [model.predict(floats(2, n, 2), verbose=0).shape[1] for n in (4, 5, 7)] == [2, 3, 4]
    assert len(compiled()) == 1


class TestMasks:
    @pytest.mark.parametrize("options", [{}, {"keepdims": True, **FIRST}])
    def test_the_average_matches_keras(self, options):
        mask = np.array([[1, 1, 0, 0], [0, 1, 1, 1]], bool)
        assert_like_keras(lambda k: k.layers.GlobalAveragePooling1D(**options), floats(2, 4, 4), mask)

    @pytest.mark.filterwarnings("error")
    @pytest.mark.parametrize(
        ("name", "value", "gradient"),
        [("GlobalAvgPool1D", -2, [0.5, 0.5, 0, 0]), ("GlobalMaxPool1D", -1, [1, 0, 0, 0])],
    )
    def test_padding_is_left_out_and_an_empty_row_gives_zero(self, name, value, gradient, run):
        x, mask = np.float32([[-1, -3, 9, np.nan]] * 2)[..., None], np.array([[1, 1, 0, 0], [0, 0, 0, 0]], bool)
        layer = getattr(layers, name)()
        assert layer(with_mask(ops.array(x), mask))._keras_mask is None
        assert_close(run(lambda x, m: layer(with_mask(x, m)), x, mask, batched=2), np.array([[value], [0]]))
        found = run(lamella.grad(lambda x, m: ops.sum(layer(x, mask=m))), x, mask, batched=2)
        assert_close(found[..., 0], np.array([gradient, [0] * 4]))

    def test_a_convolution_warns_that_it_drops_the_mask(self):
        with pytest.warns(UserWarning, match="Conv1D 'conv1d' drops the mask"):
            layers.Conv1D(1, 2)(with_mask(ops.ones((1, 4, 1)), [[1, 1, 0, 0]]))


def test_penalties_and_constraints_reach_their_weights():
    layer = layers.SeparableConv1D(2, 2, pointwise_regularizer="l1", depthwise_constraint="non_neg")
    layer.build((None, 4, 3))
    assert [(w.name, bool(w.regularizer), bool(w.constraint)) for w in layer.weights] == [
        ("depthwise_kernel", False, True),
        ("pointwise_kernel", True, False),
        ("bias", False, False),
    ]


def network(k):
    L = k.layers
    stack = [L.Conv2D(4, 3, use_bias=False), L.BatchNormalization(momentum=0.5), L.Activation("relu"), L.MaxPool2D()]
    stack += [L.SeparableConv2D(3, 2), L.Conv2DTranspose(4, 2, 2), L.DepthwiseConv2D(2), L.LayerNormalization()]
    return k.Sequential([k.Input((8, 8, 2)), *stack, L.GlobalAvgPool2D()])


def test_fit_matches_keras_and_weight_files_cross(tmp_path):
    x, y = floats(16, 8, 8, 2), floats(16, 4, seed=1)
    models = ours, theirs = twins(network, x)
    start = ours.get_weights()
    for model in models:
        model.compile("sgd", "mse")
    assert_close(*(model.fit(x, y, 8, 2, 0, shuffle=False).history["loss"] for model in models), 1e-4)
    assert_close(ours.get_weights(), theirs.get_weights(), 1e-4)
    for writer, reader in models, models[::-1]:
        writer.save_weights(tmp_path / "net.weights.h5")
        reader.set_weights(start)
        reader.load_weights(tmp_path / "net.weights.h5")
        assert_close(reader.get_weights(), writer.get_weights(), 0)


@pytest.mark.parametrize(
    ("function", "inputs", "upstream", "value", "gradients"),
    [
        (lambda x: ops.slice(x, [1], [-1]), [[1, 2, 3, 4]], [1, 1, 1], [2, 3, 4], [[0, 1, 1, 1]]),
        (lambda x: ops.pad(x, [(1, 2)]), [[7, 8]], [1, 2, 3, 4, 5], [0, 7, 8, 0, 0], [[2, 3]]),
        (
            ops.set_diag,
            [[[1, 1, 1], [1, 1, 1]], [7, 8]],
            [[1, 2, 3], [4, 5, 6]],
            [[7, 1, 1], [1, 8, 1]],
            [[[0, 2, 3], [4, 0, 6]], [1, 5]],
        ),
    ],
)
def test_indexing_gradients(function, inputs, upstream, value, gradients, run):
    inputs = list(map(np.float32, inputs))
    assert_close(run(function, *inputs), np.array(value))
    found = run(lamella.grad(lambda *xs: ops.sum(function(*xs) * upstream), range(len(inputs))), *inputs)
    assert_close(found, list(map(np.array, gradients)))


def built(layer, *shape):
    layer(Input(shape))
    return layer


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: layers.Conv2D(0, 3), "Conv2D 'conv2d' got filters=0, but expected a positive integer"),
        (lambda: layers.Conv2D(4, (3, 3, 3)), r"kernel_size=\(3, 3, 3\), but expected .* a tuple of 2"),
        (lambda: layers.Conv2D(4, 3, "relu"), "strides='relu'"),
        (lambda: layers.Conv2D(4, 3, padding="causal"), "padding='causal'"),
        (lambda: layers.Conv2D(4, 3, data_format="NHWC"), "data_format='NHWC'"),
        (lambda: layers.Conv2D(4, 3, groups=3), "a divisor of filters=4"),
        (lambda: built(layers.Conv1D(4, 3, groups=2), 5, 3), "a divisor of its 3 channels"),
        (lambda: layers.Conv1DTranspose(4, 3, 2, output_padding=2), "output_padding=2, but expected less than"),
        (lambda: layers.Conv3DTranspose(4, 3, 2, "same", "channels_last"), "output_padding='channels_last'"),
        (lambda: layers.DepthwiseConv2D(3, depth_multiplier=1.5), "depth_multiplier=1.5"),
        (lambda: layers.MaxPooling2D(0), "pool_size=0"),
        (lambda: layers.AveragePooling2D(), "needs the argument 'pool_size'"),
        (lambda: layers.ZeroPadding2D((1, 2, 3)), r"padding=\(1, 2, 3\)"),
        (lambda: layers.Cropping1D(-1), "cropping=-1"),
        (lambda: layers.UpSampling2D(interpolation="lanczos3"), "expected one of"),
        (lambda: built(layers.Conv2D(4, 3), 28, 28), r"\(None, 28, 28\), but .* \(batch, height, width, channels\)"),
        (lambda: built(layers.MaxPooling1D(), 8, 8, 3), r"\(batch, steps, channels\)"),
        (lambda: layers.GlobalAvgPool1D()([Input((3, 3))] * 3), "expected one tensor"),
        (lambda: built(layers.Conv1D(4, 3), 5, None), "known number of channels"),
        (lambda: built(built(layers.Conv1D(4, 3), 5, 2), 5, 4), "the 2 channels it was built for"),
        (lambda: built(layers.Conv1D(4, 3), 2, 1), "In Conv1D 'conv1d': .* at least one window"),
        (lambda: built(layers.MaxPooling2D(3), 4, 2, 1), "In MaxPooling2D .* 2 elements on spatial axis 1"),
        (lambda: built(layers.Cropping1D(2), 4, 1), "Crop less"),
        (lambda: layers.GlobalMaxPool1D()(floats(2, 3, 4), mask=np.ones((2, 4), bool)), r"mask of shape \(2, 4\)"),
        (lambda: ops.conv(floats(1, 5, 3), floats(2, 2, 4)), "conv got 3 channels"),
        (lambda: ops.conv(floats(1, 5, 3), floats(2, 2, 3, 4)), "equal ranks"),
        (lambda: ops.depthwise_conv(floats(1, 5, 4), floats(2, 2, 2)), "depthwise_conv got 4 channels"),
        (lambda: ops.conv_transpose(floats(1, 5, 3), floats(2, 3, 4)), "filters, channels"),
        (lambda: ops.max_pool(floats(4, 4), 2), "axes for the batch, space and channels"),
        (lambda: ops.set_diag(floats(2, 3), floats(3)), r"set_diag got shapes \(2, 3\) and \(3,\)"),
        (lambda: ops.slice(floats(4), [2], [3]), "expected it to fit"),
    ],
)
def test_bad_input(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_an_input_that_is_too_short_for_compiled_code_is_refused():
    model = lamella.Sequential([Input((None, 1)), layers.Conv1D(1, 3), layers.MaxPooling1D()])
    assert model.predict(floats(2, 6, 1), verbose=0).shape == (2, 2, 1)
    for length, layer in (2, "Conv1D"), (3, "MaxPooling1D"):
        with pytest.raises(errors.ShapeError, match=f"In {layer} .* at least one window"):
            model.predict(floats(2, length, 1), verbose=0)


@pytest.mark.parametrize(("size", "stride", "extra"), [(2, 2, 1), (4, 2, 1), (3, 3, 2), (1, 3, 1)])
def test_output_padding_has_the_gradients_of_finite_differences(size, stride, extra):
    def transposed(x, kernel):
        return ops.conv_transpose(x, kernel, stride, "VALID", extra)

    inputs = floats(2, 2, 3, 2, dtype="float64"), floats(size, size, 3, 2, dtype="float64")
    lamella.check_gradients(transposed, inputs)
    gradients = lamella.grad(lambda *inputs: ops.sum(transposed(*inputs) ** 2), (0, 1))
    assert_close(lamella.jit(gradients, batched=1)(*inputs), gradients(*inputs), 1e-11)


def test_margins_in_an_array_are_one_for_each_axis():
    assert layers.ZeroPadding2D(np.array([1, 2]))(floats(1, 6, 6, 1)).shape == (1, 8, 10, 1)
