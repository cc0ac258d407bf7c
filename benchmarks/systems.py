"""Time and memory of each system, at its usual size and at ten times that.

python -m benchmarks.systems [WORD ...]    only the cases whose names hold one of the words

Each `systems_*.py` has `CASES`, from a name to a function that takes the scale and gives a warmed-up run, and
may have `WORK`, the growth of the arithmetic where it is not 10. Memory is the peak that a case adds to a fresh
process in which the compiler is loaded, so it includes the inputs and the case's own compile.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np

import lamella

SECONDS = 0.3


def collected() -> dict[str, tuple[Callable[[int], Callable[[], object]], float]]:
    """Each case, with the growth of its arithmetic."""
    modules = [import_module(f"benchmarks.{file.stem}") for file in sorted(Path(__file__).parent.glob("systems_*.py"))]
    return {name: (case, getattr(m, "WORK", {}).get(name, 10)) for m in modules for name, case in m.CASES.items()}


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(name: str, scale: int, cpu: bool) -> tuple[float, float]:
    """The median milliseconds of a run, and the added MiB."""
    case, clock = collected()[name][0], time.process_time if cpu else time.perf_counter
    with tempfile.TemporaryDirectory() as cache:  # empty, so that memory does not depend on earlier runs
        os.environ["LAMELLA_CACHE"] = cache
        lamella.jit(lambda x: x @ x)(np.eye(2))
        before, times = peak_mib(), []
        run = case(scale)
        while len(times) < 3 or sum(times) < SECONDS:
            start = clock()
            run()
            times.append(clock() - start)
    return 1e3 * statistics.median(times), peak_mib() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--cpu", action="store_true", help="count processor time, for a machine that is busy")
    options = parser.parse_args()
    cases = {name: work for name, (_, work) in collected().items() if any(w in name for w in options.words or [""])}
    if not cases:
        parser.error(f"no case has any of {options.words} in its name")
    print(
        "| Case | ms at 1x | ms at 10x | Growth | Arithmetic | MiB at 1x | MiB at 10x | Growth |\n" + "|---" * 8 + "|"
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, work in cases.items():
            (small, low), (large, high) = (pool.submit(measure, name, n, options.cpu).result() for n in (1, 10))
            times = f"{small:,.2f} | {large:,.2f} | {large / small:.1f} | {work:.3g}"
            growth = f"{high / low:.1f}" if low >= 1 else "-"  # less is lost among the allocator's pages
            print(f"| {name} | {times} | {low:,.0f} | {high:,.0f} | {growth} |", flush=True)


if __name__ == "__main__":
    main()
