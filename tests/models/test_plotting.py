"""Pictures of models."""

import sys
from itertools import pairwise
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from PIL import Image

from lamella import Input, Model, Sequential
from lamella.layers import Add, Dense
from lamella.models.plotting import _arrange, boxes_of
from lamella.utils import plot_model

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
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(Image=lambda filename: filename, SVG=None))
    stack, sizes = Sequential([Input((2,)), Dense(2), Dense(2)]), []
    for options in {"dpi": 40}, {"dpi": 80}, {"dpi": 40, "rankdir": "LR", "splines": "curved"}:
        with Image.open(plot_model(stack, tmp_path / "model.PNG", **options), formats=["PNG"]) as image:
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
