"""Times saving and loading a large model in lamella and in Keras, each action in a fresh process.

python benchmarks/files.py [--megabytes 1024] [--repeats 3] [--folder DIR]

Files are read from the page cache. "Extra" is the peak resident memory beyond that at the start of the action, so
for `load_model` it includes the weights. It needs Linux.
"""

import argparse
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

WIDTHS = {"few large": 8192, "many small": 362}  # arrays of 256 MiB and of 0.5 MiB
ACTIONS = [
    ("save", "model.keras"),
    ("load_model", "model.keras"),
    ("save_weights", "model.weights.h5"),
    ("load_weights", "model.weights.h5"),
]


def status(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def timed(module, name, spent):
    function = getattr(module, name)

    def wrapper(*args):
        began = time.perf_counter()
        try:
            return function(*args)
        finally:
            spent[name] += time.perf_counter() - began

    setattr(module, name, wrapper)


def measure(library, width, megabytes, action, path):
    os.environ.update(KERAS_BACKEND="jax", JAX_PLATFORMS="cpu")
    k = importlib.import_module(library)
    k.Sequential([k.Input((1,)), k.layers.Dense(1)]).save(f"{path}.tiny.keras")  # so that imports are not timed
    k.saving.load_model(f"{path}.tiny.keras")

    def settled(model):  # JAX returns before its arrays are ready
        for weight in model.weights if library == "keras" else ():
            weight.value.block_until_ready()
        return model

    if action != "load_model":
        width = min(width, int((megabytes * 2**18) ** 0.5))
        count, start = round(megabytes * 2**18 / width**2), k.initializers.Constant(0.5)
        # Side by side, since Keras walks a deep model by recursion.
        x = k.Input((width,))
        model = settled(k.Model(x, [k.layers.Dense(width, kernel_initializer=start)(x) for _ in range(count)]))
    spent = {"crc32": 0.0, "fsync": 0.0}
    timed(zlib, "crc32", spent), timed(os, "fsync", spent)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, began, cpu = status("VmRSS"), time.perf_counter(), time.process_time()
    if action == "load_model":
        model = k.saving.load_model(path)
    else:
        getattr(model, action)(path)
    settled(model)
    times = {"wall": time.perf_counter() - began, "cpu": time.process_time() - cpu}
    print(json.dumps(spent | times | {"extra": status("VmHWM") - before}))


def best(repeats, *arguments):
    runs = []
    for _ in range(repeats):
        if arguments[-2].startswith("save"):
            Path(arguments[-1]).unlink(missing_ok=True)
        os.sync()
        command = [sys.executable, __file__, "--one", json.dumps(arguments)]
        runs.append(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1]))
    return min(runs, key=lambda run: run["wall"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="where the files go")
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        return measure(*options.one)
    print("| Arrays | Action | lamella, s | Checksum | Sync | The rest | Keras, s | CPU, s | Extra, MiB |")
    print("|---" * 9 + "|")
    for label, width in WIDTHS.items():
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            for action, name in ACTIONS:
                ours, theirs = (
                    best(options.repeats, library, width, options.megabytes, action, f"{folder}/{library}.{name}")
                    for library in ("lamella", "keras")
                )
                times = ours["wall"], ours["crc32"], ours["fsync"], ours["wall"] - ours["crc32"] - ours["fsync"]
                cells = [f"{x:.2f}" for x in (*times, theirs["wall"])]
                cells += [f"{ours['cpu']:.2f} / {theirs['cpu']:.2f}", f"{ours['extra']:.0f} / {theirs['extra']:.0f}"]
                print(f"| {label} | `{action}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
