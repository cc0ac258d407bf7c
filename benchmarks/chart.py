"""Draws the step times that compare.py saved: python benchmarks/chart.py PICTURE RESULTS.json ..."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from compare import ratios

picture, *files = sys.argv[1:]
by_width: dict[float, dict[str, float]] = {}
for file in files:
    for job, (ours, *peers) in json.loads(Path(file).read_text()).items():
        by_width.setdefault(ours["width"], {})[job] = ratios(ours, peers)["step_ms"]

figure, axes = plt.subplots(figsize=(7, 5.5), layout="constrained")
axes.barh(list(by_width[1]), list(by_width.pop(1).values()), color="#9ecae1", label="Width 1")
for (width, found), marker in zip(sorted(by_width.items()), "o^sD", strict=False):
    axes.plot(list(found.values()), list(found), marker, markersize=5, label=f"Width {width:g}")
axes.axvline(1, color="black", linewidth=1)
axes.axvline(2, color="gray", linewidth=1, linestyle=":")
axes.set(xlabel="Training step: times as fast as the best of Keras and PyTorch")
axes.invert_yaxis()
axes.legend(loc="lower right")
figure.savefig(picture, dpi=100)
