"""A picture of how a model's layers connect, laid out in rows and drawn by Matplotlib."""

import os
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lamella.core import tree
from lamella.core.errors import require
from lamella.core.extras import optional
from lamella.core.ranks import on_first
from lamella.layers.calling import shapes_of

FONT, LETTER, LINE, GAP = 10, 6.1, 13, 36  # in points; the font's letters are all equally wide


@dataclass(eq=False)
class Box:
    """One call of a layer or an op. With no `function`, the place where an arrow crosses a row."""

    sources: list["Box"] = field(default_factory=list)
    function: Any = None
    key: str = ""
    inputs: Any = ()
    outputs: Any = ()
    scope: str = ""
    row: int = 0
    place: float = 0.0

    @property
    def kind(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)


def boxes_of(model: Any, expand_nested: bool = False) -> list[Box]:
    """Each box comes after its sources. A model that has no wiring is one box."""
    boxes: list[Box] = []
    used: Counter[str] = Counter()

    def add(function: Any, sources: list[Box], inputs: Any, outputs: Any, scope: str) -> Box:
        used[name := getattr(function, "name", None) or function.__name__] += 1
        key = name if used[name] == 1 else f"{name}.{used[name]}"
        boxes.append(Box(list(dict.fromkeys(sources)), function, key, inputs, outputs, scope))
        return boxes[-1]

    def follow(wiring: Any, given: list[Box], scope: str) -> list[Box]:
        made = dict(zip(wiring.flat_inputs, given, strict=True))
        for call in wiring.calls:
            sources, outputs = [made[x] for x in call.inputs], tree.flatten(call.outputs)
            inner = getattr(call.function, "_wiring", None)
            if expand_nested and inner and len(inner.flat_inputs) == len(sources):
                if call.args and isinstance(call.args[0], dict) and not isinstance(inner.inputs, dict):
                    sources = [made[call.args[0][x.name]] for x in inner.flat_inputs]
                results = follow(inner, sources, f"{scope}/{call.function.name}".lstrip("/"))
            else:
                results = [add(call.function, sources, call.inputs, outputs, scope)] * len(outputs)
            made = dict(zip(outputs, results, strict=True)) | made
        return [made[x] for x in wiring.flat_outputs]

    if wiring := model._wiring:
        follow(wiring, [add(x.origin.function, [], [], [x], "") for x in wiring.flat_inputs], "")
    else:
        add(model, [], [], [], "")
    return boxes


def _arrange(boxes: list[Box], width: float) -> list[list[Box]]:
    """Rows in which every arrow leads to the next row, and each box lies near its sources."""
    from scipy.optimize import isotonic_regression  # type: ignore[import-untyped, unused-ignore]

    rows: list[list[Box]] = [[] for _ in boxes]
    below: dict[Box, Box] = {}  # long arrows from one box share their way
    for box in boxes:
        box.row = max((source.row + 1 for source in box.sources), default=0)
        rows[box.row].append(box)
        for i, source in enumerate(box.sources):
            while source.row < box.row - 1:
                if source not in below:
                    below[source] = Box([source], row=source.row + 1)
                    rows[source.row + 1].append(below[source])
                box.sources[i] = source = below[source]
    for row in filter(None, rows):
        wanted = {box: float(np.mean([source.place for source in box.sources] or 0)) for box in row}
        row.sort(key=wanted.__getitem__)
        halves = np.array([(width * (box.function is not None) + GAP / 2) / 2 for box in row])
        packed = 2 * halves.cumsum() - halves
        # The places nearest to those wanted at which nothing overlaps.
        shifts = isotonic_regression([wanted[box] for box in row] - packed).x
        for box, place in zip(row, packed + shifts, strict=True):
            box.place = place
    return list(filter(None, rows))


def plot_model(
    model: Any,
    to_file: str | os.PathLike[str] = "model.png",
    show_shapes: bool = False,
    show_dtype: bool = False,
    show_layer_names: bool = False,
    rankdir: str = "TB",
    expand_nested: bool = False,
    dpi: int = 200,
    show_layer_activations: bool = False,
    show_trainable: bool = False,
    splines: str = "ortho",
) -> Any:
    """Draws a box for each call of a layer, to a PNG, SVG or PDF file. In a notebook, it returns the picture.

    Args:
        rankdir: "TB" runs from top to bottom, and "LR" from left to right.
        expand_nested: Draw the layers of the models inside.
        splines: "ortho" for arrows with right angles, or "curved".
    """
    require(rankdir in ("TB", "LR"), "plot_model", "rankdir", rankdir, "'TB' or 'LR'")
    require(splines in ("ortho", "curved"), "plot_model", "splines", splines, "'ortho' or 'curved'")
    require(hasattr(model, "_wiring") and model.built, "plot_model", "model", model, "a model that has been built")

    def label(box: Box) -> list[str]:
        layer = box.function
        activation = getattr(layer, "activation", None)
        facts = {
            "In": box.scope,
            "Activation": show_layer_activations and activation and getattr(activation, "__name__", str(activation)),
            "Input": show_shapes and ", ".join(str(shapes_of(x)) for x in box.inputs),
            "Output": show_shapes and ", ".join(str(shapes_of(x)) for x in box.outputs),
            "Type": show_dtype and ", ".join(x.dtype for x in box.outputs if hasattr(x, "dtype")),
            "Trainable": show_trainable and getattr(layer, "weights", None) and ("yes" if layer.trainable else "no"),
        }
        title = f"{layer.name} ({box.kind})" if show_layer_names and hasattr(layer, "name") else box.kind
        return [title, *(f"{name}: {fact}" for name, fact in facts.items() if fact)]

    labels = {box: label(box) for box in boxes_of(model, expand_nested)}
    path, kind = save_figure("plot_model", _draw(labels, rankdir == "TB", splines == "curved"), to_file, dpi)
    display = sys.modules.get("IPython.display")
    return {"png": display.Image, "svg": display.SVG}[kind](path.read_bytes()) if display and kind != "pdf" else None


@on_first("saving a plot")
def save_figure(who: str, figure: Any, to_file: str | os.PathLike[str], dpi: int) -> tuple[Path, str]:
    """Gives the path and the format. In an SVG, text stays text."""
    path = Path(to_file).expanduser()
    kind = path.suffix[1:].lower() or "png"
    require(kind in ("png", "svg", "pdf"), who, "to_file", to_file, "a name ending in .png, .svg or .pdf")
    # Hinting would widen small letters, until they left their boxes.
    with optional("matplotlib", "plots").rc_context({"svg.fonttype": "none", "text.hinting": "none"}):
        figure.savefig(path, format=kind, dpi=dpi)
    return path, kind


def _draw(labels: dict[Box, list[str]], downward: bool, curved: bool) -> Any:
    figures, patches, paths = (optional(f"matplotlib.{name}", "plots") for name in ("figure", "patches", "path"))
    size = np.max([(LETTER * len(line), LINE * len(lines)) for lines in labels.values() for line in lines], 0) + 14
    turn = slice(None, None, 1 if downward else -1)  # from (across, along) to (x, y)
    width, depth = size[turn]
    rows = _arrange(list(labels), width)
    places = [box.place for row in rows for box in row]
    low = np.array([min(places) - width / 2, -depth / 2])[turn] - 8
    high = np.array([max(places) + width / 2, (len(rows) - 1) * (depth + GAP) + depth / 2])[turn] + 8
    figure = figures.Figure((high - low) / 72, facecolor="white")
    axes = figure.add_axes((0, 0, 1, 1), xlim=(low[0], high[0]), ylim=(high[1], low[1]))
    axes.set_axis_off()
    for box in (box for row in rows for box in row):
        top = box.row * (depth + GAP) - depth / 2
        if lines := labels.get(box):
            x, y = np.array([box.place, top + depth / 2])[turn]
            axes.add_artist(patches.Rectangle((x, y) - size / 2, *size, facecolor="#eef3fa", edgecolor="#34495e"))
            style = {"size": FONT, "family": "monospace", "color": "black", "ha": "center", "va": "center_baseline"}
            for i, line in enumerate(lines):
                down = LINE * (i - (len(lines) - 1) / 2)
                axes.text(x, y + down, line, weight="normal" if i else "bold", parse_math=False, usetex=False, **style)
        for source in box.sources:
            # Arrows from different boxes turn at different heights and arrive apart, so that none hides another.
            above = rows[source.row]
            bend = top - GAP * (0.85 - 0.5 * (above.index(source) + 0.5) / len(above))
            end = box.place + bool(lines) * width * 0.4 * np.tanh((source.place - box.place) / width / 2)
            way = [(source.place, top - GAP), (source.place, bend), (end, bend), (end, top)]
            way += [] if lines else [(end, top + depth)]
            codes = [paths.Path.MOVETO, *[paths.Path.CURVE4] * 3, paths.Path.LINETO][: len(way)] if curved else None
            arrow = {"arrowstyle": "-|>" if lines else "-", "mutation_scale": 10, "color": "#34495e"}
            axes.add_artist(patches.FancyArrowPatch(path=paths.Path(np.array(way)[:, turn], codes), **arrow))
    return figure
