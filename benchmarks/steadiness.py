"""How a training step fares beside busy processes, and whether resident memory stays flat. For Linux.

python benchmarks/steadiness.py [contention] [predictions] [models]
"""

import gc
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import workloads

import lamella
from lamella import layers


def step_ms(job):
    times = []
    while len(times) < 3 or sum(times) < 2:
        start = time.perf_counter()
        job.model.fit(job.x, job.y, job.batch, verbose=0)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times) / (len(job.x) // job.batch)


def contention():
    print("| Job | Step alone, ms | With a busy process on each core, ms | Slowdown |\n|---|---|---|---|")
    for name in "tabular", "convnet", "stacked_lstm":
        job = getattr(workloads, name)(lamella)
        job.model.compile("adam", job.loss)
        alone = step_ms(job)
        spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
        try:
            for spinner, core in zip(spinners, os.sched_getaffinity(0), strict=True):
                os.sched_setaffinity(spinner.pid, {core})
            busy = step_ms(job)
        finally:
            for spinner in spinners:
                spinner.kill()
                spinner.wait()
        print(f"| {name} | {alone:.3g} | {busy:.3g} | {busy / alone:.2f} |", flush=True)


def resident_mb():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def track(what, count, action):
    sizes = {}
    for done in range(1, count + 1):
        action(done)
        if done in (count // 100, count // 4, count // 2, 3 * count // 4, count):
            sizes[f"{done:,}"] = f"{resident_mb():.1f}"
    print(f"| {what} | {' | '.join(sizes)} |\n{'|---' * 6}|\n| Resident MB | {' | '.join(sizes.values())} |")


def predictions():
    job = workloads.tabular(lamella)
    track("`predict` calls", 100_000, lambda i: job.model.predict(job.x[: 1 + i % 100], verbose=0))


def models():
    x, y = np.ones((8, 256), "float32"), np.ones((8, 1), "float32")

    def build_and_train(i):  # each has a width, and so code, of its own
        model = lamella.Sequential([layers.Dense(1000 + i, "relu"), layers.Dense(1)])
        model.compile("adam", "mse")
        model.train_on_batch(x, y)

    track("Models built, trained and dropped", 200, build_and_train)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["contention", "predictions", "models"]:
        globals()[part]()
        print()
