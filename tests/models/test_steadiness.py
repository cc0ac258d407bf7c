"""Nothing piles up over many calls or many models, and the short way through `predict` is the long way's equal."""

import copy
import gc
import weakref

import numpy as np
import pytest

import lamella
from lamella import layers
from lamella.core.compiler import build, function
from lamella.models import trainer

x = np.random.default_rng(0).standard_normal((70, 3), "float32")


def test_a_dropped_model_is_collected_and_kept_code_is_bounded(compiled, monkeypatch):
    monkeypatch.setattr(build, "KEPT", 2)
    held = []
    for units in 2, 3, 4:
        model = lamella.Sequential([layers.Dense(units, activity_regularizer="l2"), layers.Dense(3, "softmax")])
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        model.fit(x[:64], np.zeros(64, "int32"), verbose=0)
        model.predict(x[:1], verbose=0), model(x)
        parts = [model, model.optimizer, *model.layers, *model.weights, *(w.storage() for w in model.weights)]
        held += map(weakref.ref, parts)
    del model, parts
    gc.collect()
    assert len(compiled()) == 2
    assert not [part for ref in held if (part := ref()) is not None]


def test_many_predictions_leave_no_objects_behind(monkeypatch):
    monkeypatch.setattr(function, "MAX_SHAPES", 8)
    model, counts = lamella.Sequential([lamella.Input((3,)), layers.Dense(2)]), []
    for _ in range(4):
        for rows in range(70, 0, -1):
            model.predict(x[:rows], verbose=0)
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert counts[-1] - counts[1] < 70
    assert len(model._function("predict")._ready) <= 9


@pytest.mark.parametrize("pack", [list, tuple, lambda pair: dict(zip("ab", pair, strict=True))])
def test_one_batch_is_predicted_as_in_the_loop(pack, capsys):
    a, b = lamella.Input((3,), name="a"), lamella.Input((3,), name="b")
    model, given = lamella.Model([a, b], {"sum": a + b, "first": a[:, 0]}), pack([x[:5], x[5:10, ::-1]])
    short, long = model.predict(given), model.predict(given, callbacks=[])
    for name, expected in {"sum": x[:5] + x[5:10, ::-1], "first": x[:5, 0]}.items():
        np.testing.assert_array_equal(short[name], expected, strict=True)
        np.testing.assert_array_equal(long[name], expected, strict=True)
    assert [line.split(" - ")[0] for line in capsys.readouterr().out.splitlines()] == ["1/1", "1/1"]
    with pytest.raises(ValueError, match="same number"):
        model.predict(pack([x[:5], x[:4]]))


def test_class_weights_trace_the_model_only_when_it_has_changed(monkeypatch):
    traces, infer = [], trainer.infer
    monkeypatch.setattr(trainer, "infer", lambda call: traces.append(1) or infer(call))
    model, y = lamella.Sequential([lamella.Input((3,)), layers.Dense(3, "softmax")]), np.zeros(70, "int32")
    model.compile("sgd", "sparse_categorical_crossentropy")
    for _ in range(5):
        model.train_on_batch(x, y, class_weight={2: 3.0})
    assert len(traces) <= 2
    copy.deepcopy(model)
    model.add(layers.Dense(2, "softmax"))
    with pytest.raises(ValueError, match="key 2 in class_weight"):
        model.train_on_batch(x, y, class_weight={2: 3.0})
