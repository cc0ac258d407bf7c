"""Pictures of models and of their training, and the table in a notebook."""

import io
import sys
from itertools import pairwise
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib import pyplot
from PIL import Image

from lamella import Input, Model, Sequential
from lamella.callbacks import History
from lamella.layers import Add, Dense
from lamella.models.plotting import _arrange, boxes_of
from lamella.utils import plot_model
from tests.helpers import assert_close, classifier, labelled

ODD = "$x^2$ <b>&amp;"


@pytest.fixture(scope="module")
def model():
    q, p = Input((2,), name="q"), Input((2,), name="p")
    inner = Model([q, p], Add(name="sum")([Dense(2, name="deep", trainable=False)(q), p]), name="inner")
    a, b, shared = Input((2,), name=ODD), Input((2,), name="b"), Dense(2, "relu", name="shared")
    return Model([a, b], [inner({"p": shared(a), "q": shared(b)}) * a, Dense(3, name="side")(b)])


def texts(model, tmp_path, **options):
    plot_model(model, tmp_path / "model.svg", **options)
    return [x.text for x in ElementTree.parse(tmp_path / "model.svg").iterfind(".//{*}text")]


@pytest.mark.parametrize(
    ("option", "added"),
    [
        ("show_layer_names", {f"{ODD} (InputLayer)", "shared (Dense)", "inner (Functional)"}),
        ("show_shapes", {"Input: (None, 2), (None, 2)", "Output: (None, 3)"}),
        ("show_dtype", {"Type: float32"}),
        ("show_layer_activations", {"Activation: relu"}),
        ("show_trainable", {"Trainable: yes"}),
        ("expand_nested", {"Add", "In: inner"}),
    ],
)
def test_options_add_plain_text(option, added, model, tmp_path):
    assert added <= set(texts(model, tmp_path, **{option: True})) - set(texts(model, tmp_path))


def test_arrows_follow_the_wiring_and_no_boxes_overlap(model):
    boxes = boxes_of(model, expand_nested=True)
    sources = {box.key: [x.key for x in box.sources] for box in boxes}
    from_a, from_b = (next(key for key in ("shared", "shared.2") if sources[key] == [name]) for name in (ODD, "b"))
    assert (sources["deep"], sources["sum"], sources["multiply"]) == ([from_b], ["deep", from_a], ["sum", ODD])
    for row in _arrange(boxes, 100):
        assert all(source.row == box.row - 1 for box in row for source in box.sources)
        assert all(b.place - a.place > 50 * (bool(a.key) + bool(b.key)) for a, b in pairwise(row))


def test_png_follows_rankdir_and_dpi_and_shows_in_a_notebook(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(Image=io.BytesIO, SVG=None))
    stack, sizes = Sequential([Input((2,)), Dense(2), Dense(2)]), []
    for name, options in {"a.PNG": {}, "b": {"dpi": 80}, "c.png": {"rankdir": "LR", "splines": "curved"}}.items():
        with Image.open(plot_model(stack, tmp_path / name, **{"dpi": 40} | options), formats=["PNG"]) as image:
            sizes.append(image.size)
    (width, height), doubled, sideways = sizes
    assert height > width and sideways[0] > sideways[1] and doubled == pytest.approx((2 * width, 2 * height), abs=1)


def test_a_subclass_is_one_box(tmp_path):
    class Twice(Model):
        def call(self, x):
            return 2 * x

    twice = Twice()
    twice.build((None, 2))
    assert texts(twice, tmp_path, show_shapes=True) == ["Twice"]


REFUSED = {"to_file": "model.dot", "rankdir": "up", "splines": "line", "model": Sequential([Dense(1)])}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name, model, tmp_path):
    with pytest.raises(ValueError, match=f"plot_model got {name}="):
        plot_model(**{"model": model, "to_file": tmp_path / "model.png", name: REFUSED[name]})


def logged(*epochs):
    history = History()
    for epoch, logs in enumerate(epochs):
        history.on_epoch_end(epoch, logs)
    return history


def test_curves_stand_at_their_own_epochs(tmp_path):
    model = classifier()
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"], run_eagerly=True)
    history = model.fit(*labelled(), epochs=6, initial_epoch=2, validation_split=0.2, validation_freq=2, verbose=0)
    panels = history.plot(tmp_path / "history.png")
    assert [axes.get_title() for axes in panels] == ["loss", "accuracy"]
    for axes in panels:
        name, (training, validation) = axes.get_title(), axes.lines
        assert_close(training.get_xydata(), np.c_[[3, 4, 5, 6], history.history[name]])
        assert_close(validation.get_xydata(), np.c_[[4, 6], history.history[f"val_{name}"]])
    Image.open(tmp_path / "history.png", formats=["PNG"]).close()


def test_the_names_of_metrics_stay_text_and_values_need_not_be_scalars(tmp_path):
    history = logged(*[{ODD: [1, 2, 3], r"_$\bad{$": np.nan, r"val__$\bad{$": 1, "note": "text"}] * 2)
    assert [len(axes.lines) for axes in history.plot(tmp_path / "history.svg")] == [3, 2]
    found = {x.text for x in ElementTree.parse(tmp_path / "history.svg").iterfind(".//{*}text")}
    assert {ODD, r"_$\bad{$", "training", "validation"} <= found


def test_only_curves_without_a_file_go_to_pyplot(tmp_path):
    pyplot.switch_backend("agg")
    history, before = logged({"loss": 1, "mae": 2}), pyplot.get_fignums()
    history.plot(tmp_path / "history.pdf")
    assert pyplot.get_fignums() == before
    (axes,) = history.plot(metrics=["mae"])
    assert axes.figure is pyplot.gcf() and axes.get_title() == "mae"
    pyplot.close()


def test_curves_of_nothing_are_refused():
    with pytest.raises(ValueError, match="Did you mean 'loss'"):
        logged({"loss": 1}).plot(metrics=["los"])
    with pytest.raises(ValueError, match="at least one"):
        logged().plot()


def test_a_notebook_shows_a_table_in_which_names_stay_text(model):
    page = ElementTree.fromstring(Sequential([model], name=ODD)._repr_html_())
    rows = [[cell.text for cell in row] for row in page.iter("tr")]
    assert [f"  {ODD} (InputLayer)", "(None, 2)", "0"] in rows and ["    deep (Dense)", "(None, 2)", "6"] in rows
    assert [x.text for x in page.iter("b")] == [ODD] and "mathjax_ignore" in page.get("class")
    assert "Non-trainable params: 6" in "".join(page.itertext())
    assert "0 (unbuilt)" in Sequential([Dense(1)])._repr_html_()
