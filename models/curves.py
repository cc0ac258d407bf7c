"""A picture of how the loss and the metrics went during `fit`."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from lamella.core.errors import require, unknown
from lamella.core.extras import optional
from lamella.models.callbacks.base import History
from lamella.models.plotting import save_figure

COLUMNS, PANEL_INCHES, MOST_MARKS = 3, (4, 3), 30
STYLES = {
    "": {"label": "training", "color": "#1f6fb2", "marker": "o"},
    "val_": {"label": "validation", "color": "#d9730d", "marker": "s", "linestyle": "--"},
}
"""By the prefix of the name in the logs."""


def plot_history(history: History, to_file: str | os.PathLike[str] | None, metrics: Sequence[str] | None) -> list[Any]:
    logs = {name: y for name, values in history.history.items() if (y := np.asarray(values)).dtype.kind in "biuf"}
    known = sorted(dict.fromkeys(name.removeprefix("val_") for name in logs), key=lambda name: name != "loss")
    names = known if metrics is None else [metrics] if isinstance(metrics, str) else list(metrics)
    require(names, "History.plot", "metrics", names, "at least one that an epoch has logged")
    for name in set(names) - set(known):
        raise ValueError(unknown("metric", name, known))
    rows = math.ceil(len(names) / COLUMNS)
    columns = math.ceil(len(names) / rows)
    # pyplot keeps its figures until they are closed, which one for a file does not need.
    make = optional("matplotlib.figure", "plots").Figure if to_file else optional("matplotlib.pyplot", "plots").figure
    figure = make(figsize=np.multiply(PANEL_INCHES, (columns, rows)), layout="constrained")
    for position, name in enumerate(names, 1):
        axes, keys = figure.add_subplot(rows, columns, position), []
        for prefix, style in STYLES.items():
            if prefix + name in logs:
                y, epochs = logs[prefix + name], history._logged.get(prefix + name, ())
                x = np.add(epochs if len(epochs) == len(y) else range(len(y)), 1)  # the user may have edited `history`
                keys += axes.plot(x, y.reshape(len(y), -1), markersize=3.5 * (len(y) <= MOST_MARKS), **style)[:1]
        axes.set_title(name, parse_math=False, usetex=False)
        axes.set_xlabel("epoch")
        axes.locator_params("x", integer=True, min_n_ticks=1, nbins=6)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if f"val_{name}" in logs:
            axes.legend(handles=keys, frameon=False)
    if to_file:
        save_figure("History.plot", figure, to_file, 150)
    return list(figure.axes)
