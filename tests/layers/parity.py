"""Builds one layer or model in lamella and in Keras, gives both the same weights, and compares what they compute."""

import numpy as np
import pytest

import lamella
from lamella import ops
from lamella.core import tree
from lamella.core.convert import with_mask
from tests.helpers import assert_close, floats


def assert_like_keras(make, inputs, masks=None, training=None, tolerance=1e-4, **arguments):
    """Compares shapes, outputs, output masks, gradients and the non-trainable weights after one call.

    lamella runs twice, eagerly and compiled. Returns its layer and Keras's, with the weights they started from.

    Args:
        make: Takes `lamella` or `keras`, and gives a layer or a model.
        inputs: The first argument: an array or a structure of arrays, with the batch on axis 0.
        masks: A boolean array, or None, for each array of `inputs`, in the same structure.
        arguments: Passed on to the call by name, as constants.
    """
    ours, theirs = twins(make, inputs, **arguments)
    arguments |= {} if training is None else {"training": training}
    leaves = tree.flatten(inputs)
    masks = [None] * len(leaves) if masks is None else tree.take_apart(inputs)[1].flatten_up_to(masks)
    expected, start = _in_keras(theirs, inputs, masks, arguments), ours.get_weights()

    def step(leaves, masks):
        with lamella.GradientTape() as tape:
            outputs = ours(tree.pack_sequence_as(inputs, map(with_mask, leaves, masks)), **arguments)
            total = _projected(ops, outputs)

        def gradients(sources):
            found = tape.gradient(total, sources)
            return [ops.zeros_like(x) if dx is None else dx for x, dx in zip(sources, found, strict=True)]

        return {
            "outputs": outputs,
            "masks": [y._keras_mask for y in tree.flatten(outputs)],
            "input gradients": gradients([x for x in leaves if _is_float(x)]),
            "weight gradients": gradients(ours.trainable_weights),
        }

    for mode, function in {"eager": step, "compiled": lamella.jit(step, batched=2)}.items():
        actual = function(*tree.map_structure(ops.array, (leaves, masks)))
        actual["state"] = [weight.numpy() for weight in ours.non_trainable_weights]
        ours.set_weights(start)
        for part in expected:
            try:
                assert_close(actual[part], expected[part], tolerance)
                assert part != "masks" or [m is None for m in actual[part]] == [m is None for m in expected[part]]
            except (AssertionError, ValueError) as error:
                raise AssertionError(f"The {part} differ from Keras's ({mode}): {error}") from error
    return ours, theirs


def twins(make, inputs, **arguments):
    """lamella's layer and Keras's, built for `inputs`, with equal random weights."""
    keras, jax = pytest.importorskip("keras"), pytest.importorskip("jax")

    def output_shapes(framework, layer):
        symbolic = tree.map_structure(lambda x: framework.Input(x.shape[1:], dtype=str(x.dtype)), inputs)
        return [tuple(y.shape) for y in tree.flatten(layer(symbolic, **arguments))]

    def start_at_zero(weight, initializer):
        weight._initialize(jax.device_put(np.zeros(weight.shape, weight.dtype)))

    with pytest.MonkeyPatch.context() as patch:  # JAX would compile each initializer for each shape
        patch.setattr(keras.src.backend.common.variables.Variable, "_initialize_with_initializer", start_at_zero)
        ours, theirs = make(lamella), make(keras)
        assert output_shapes(lamella, ours) == output_shapes(keras, theirs)
    assert [w.shape for w in ours.weights] == [tuple(w.shape) for w in theirs.weights]
    values = [_random(weight, seed) for seed, weight in enumerate(ours.weights, 1)]
    ours.set_weights(values)
    theirs.set_weights(values)
    return ours, theirs


def _random(weight, seed):
    values = 0.5 * floats(*weight.shape, seed=seed)
    return np.exp(values) if "variance" in weight.name else values if _is_float(weight) else weight.numpy()


def _is_float(x):
    return "float" in str(x.dtype)


def _projected(ops, outputs):
    """A scalar whose gradient differs from one element of the outputs to the next."""
    return sum(ops.sum(ops.tanh(0.5 * y + 0.3 * i)) for i, y in enumerate(tree.flatten(outputs), 1) if _is_float(y))


def _in_keras(layer, inputs, masks, arguments):
    import jax
    import keras
    from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

    def total(reals, weights):
        reals = iter(reals)
        leaves = [next(reals) if _is_float(x) else jax.numpy.asarray(x) for x in tree.flatten(inputs)]
        for x, mask in zip(leaves, masks, strict=True):
            if mask is not None:
                set_keras_mask(x, jax.numpy.asarray(mask))
        with keras.StatelessScope(list(zip(layer.trainable_weights, weights, strict=True))) as scope:
            outputs = layer(tree.pack_sequence_as(inputs, leaves), **arguments)
            state = [scope.get_current_value(weight) for weight in layer.non_trainable_weights]
        state = [w.value if new is None else new for w, new in zip(layer.non_trainable_weights, state, strict=True)]
        found = {"outputs": outputs, "masks": list(map(get_keras_mask, tree.flatten(outputs))), "state": state}
        return _projected(jax.numpy, outputs), found

    sources = [x for x in tree.flatten(inputs) if _is_float(x)], [weight.value for weight in layer.trainable_weights]
    unoptimized = {"xla_backend_optimization_level": 0}  # compiling is most of the time
    (dx, dw), found = jax.jit(jax.grad(total, (0, 1), has_aux=True), compiler_options=unoptimized)(*sources)
    return found | {"input gradients": dx, "weight gradients": dw}
