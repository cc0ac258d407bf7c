"""The table that `Model.summary` prints, and that a notebook shows."""

import io
import math
import shutil
import sys
from collections.abc import Iterator, Sequence
from html import escape

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from lamella.core.dtypes import ITEMSIZE
from lamella.core.variable import Variable
from lamella.layers.calling import shapes_of
from lamella.layers.layer import Layer
from lamella.models.model import Model
from lamella.models.sequential import Sequential


def _total(label: str, variables: Sequence[Variable]) -> str:
    size = float(sum(math.prod(x.shape) * ITEMSIZE[x.dtype] for x in variables))
    power = min(int(math.log(max(size, 1), 1024)), 3)
    count, unit = sum(math.prod(x.shape) for x in variables), ("B", "KB", "MB", "GB")[power]
    return f" {label} params: {count:,} ({size / 1024**power:.2f} {unit})"


def _rows(model: Model, expand_nested: bool, depth: int = 0) -> Iterator[dict[str, str]]:
    for layer in model.layers:
        calls = [
            call for call in (model._wiring.calls if model._wiring else ()) if call.function is layer
        ] or layer._calls
        sources = [x.origin.function for call in calls for x in call.inputs if x.origin]
        yield {
            "Layer (type)": f"{'  ' * depth}{layer.name} ({type(layer).__name__})",
            "Output Shape": "\n".join(dict.fromkeys(str(shapes_of(call.outputs)) for call in calls)) or "?",
            "Param #": f"{layer.count_params():,}" if layer.built else "0 (unbuilt)",
            "Connected to": ", ".join(x.name if isinstance(x, Layer) else x.__name__ for x in sources) or "-",
            "Trainable": ("Y" if layer.trainable else "N") if layer.weights else "-",
        }
        if expand_nested and isinstance(layer, Model):
            yield from _rows(layer, expand_nested, depth + 1)


def _headers(model: Model, show_trainable: bool) -> list[str]:
    branches = bool(model._wiring) and not isinstance(model, Sequential)
    return ["Layer (type)", "Output Shape", "Param #", *["Connected to"] * branches, *["Trainable"] * show_trainable]


def _totals(model: Model) -> list[str]:
    groups = {"Trainable": model.trainable_weights, "Non-trainable": model.non_trainable_weights}
    if model.optimizer and model.optimizer.built:
        groups["Optimizer"] = model.optimizer.variables
    return [_total(*group) for group in ({"Total": [x for group in groups.values() for x in group]} | groups).items()]


def summarize(model: Model, width: int | None, expand_nested: bool, show_trainable: bool) -> str:
    headers = _headers(model, show_trainable)
    lines = box.HEAVY_HEAD if "utf" in (getattr(sys.stdout, "encoding", None) or "utf").lower() else box.ASCII
    table = Table(
        *(Column(name, justify="right" if name == "Param #" else "left", overflow="fold") for name in headers),
        box=lines,
    )
    for row in _rows(model, expand_nested):
        table.add_row(*(Text(row[name]) for name in headers))  # as `Text`, a name is never taken for markup
    text = io.StringIO()
    Console(file=text, width=width or shutil.get_terminal_size().columns, force_jupyter=False, color_system=None).print(
        table
    )
    return "\n".join([f'Model: "{model.name}"', text.getvalue().rstrip("\n"), *_totals(model)])


def as_html(model: Model) -> str:
    """It takes the notebook's own colours. The classes keep MathJax from reading `$` in a name."""
    headers = _headers(model, show_trainable=False)

    def row(tag: str, texts: Sequence[str]) -> str:
        sides = ("right" if name == "Param #" else "left" for name in headers)
        style = "padding: 0.2em 0.8em; white-space: pre-wrap; text-align: "
        cells = (f'<{tag} style="{style}{side}">{escape(x)}</{tag}>' for side, x in zip(sides, texts, strict=True))
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(row("td", [facts[name] for name in headers]) for facts in _rows(model, expand_nested=True))
    return (
        f'<div class="tex2jax_ignore mathjax_ignore">'
        f"<p><b>{escape(model.name)}</b> ({escape(type(model).__name__)})</p>"
        '<div style="max-height: 32em; overflow: auto"><table style="margin: 0; table-layout: auto">'
        f"<thead>{row('th', headers)}</thead><tbody>{body}</tbody></table></div>"
        f"<p>{'<br/>'.join(_totals(model))}</p></div>"
    )
