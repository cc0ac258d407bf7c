import numpy as np
import pytest

import lamella
from lamella import Input, Model, Sequential, layers
from lamella.models import clone_model
from tests.helpers import assert_close, classifier, floats


class Wrapped(Model):
    def __init__(self, inner, **kwargs):
        super().__init__(**kwargs)
        self.inner = inner

    def call(self, x):
        return self.inner(x)


def functional(layer):
    x = Input((3, 2))
    return Model(x, layer(x) * 2 + x)


@pytest.mark.parametrize("nest", [lambda layer: Sequential([layer]), layers.TimeDistributed, functional, Wrapped])
def test_a_layer_shared_across_nesting_stays_shared(nest):
    shared, x = layers.Dense(2), Input((3, 2))
    model = Model(x, shared(nest(shared)(x)))
    clone = clone_model(model)
    assert len(clone.weights) == 2 and not set(clone.weights) & set(model.weights)
    assert not np.allclose(clone.get_weights()[0], model.get_weights()[0])
    clone.set_weights(model.get_weights())
    assert_close(clone.predict(data := floats(4, 3, 2), verbose=0), model.predict(data, verbose=0))


def test_names_masks_and_freezing_are_kept():
    ids, extra = Input((None,), dtype="int32", name="ids"), Input((2,), name="extra")
    read = layers.Bidirectional(layers.LSTM(3))(layers.Embedding(5, 4, mask_zero=True, trainable=False)(ids))
    model = Model({"ids": ids, "extra": extra}, {"y": layers.Dense(1)(layers.concatenate([read, extra]))})
    clone = clone_model(model)
    assert [(x.name, x.trainable) for x in clone.layers] == [(x.name, x.trainable) for x in model.layers]
    clone.set_weights(model.get_weights())
    data = {"ids": np.array([[1, 2, 0], [3, 0, 0]]), "extra": floats(2, 2)}
    assert_close(clone.predict(data, verbose=0)["y"], model.predict(data, verbose=0)["y"])


@pytest.mark.parametrize("recursive", [False, True])
def test_the_functions_see_what_they_see_in_keras(recursive, keras):
    def seen_by(k):
        inner, x, seen = k.Input((2,)), k.Input((2,)), []
        nested = k.Model(inner, k.layers.Dense(2, name="a")(inner), name="nested")
        model = k.Model(x, k.layers.Dense(1, name="b")(nested(x)))

        def keep(layer):
            seen.append(("cloned", layer.name))
            return layer

        def call(layer, *args, **kwargs):
            seen.append(("called", layer.name))
            return layer(*args, **kwargs)

        clone = k.models.clone_model(model, clone_function=keep, call_function=call, recursive=recursive)
        assert all(a is b for a, b in zip(clone.weights, model.weights, strict=True))
        return sorted(seen)

    assert seen_by(lamella) == seen_by(keras)


def test_other_inputs_and_refusals():
    assert clone_model(classifier(), Input((9,))).weights[0].shape[0] == 9
    with pytest.raises(ValueError, match="1 of them"):
        clone_model(classifier(), [Input((6,)), Input((6,))])
    with pytest.raises(ValueError, match="functional one"):
        clone_model(classifier(), call_function=print)
    with pytest.raises(ValueError, match="sequential or functional"):
        clone_model(Wrapped(layers.Dense(1)), clone_function=print)


@pytest.mark.parametrize("function", [None, lambda layer: layer])
def test_a_stack_without_an_input_still_takes_any_length(function):
    (model := Sequential([layers.GRU(2)]))(floats(2, 3, 4))
    clone = clone_model(model, clone_function=function)
    assert clone.count_params() == model.count_params()
    assert clone(floats(2, 5, 4)).shape == (2, 2)
