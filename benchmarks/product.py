"""Times a large matrix product beside NumPy's BLAS: python benchmarks/product.py [SIZE]"""

import sys
import time

import numpy as np

import lamella

size = int(sys.argv[1]) if sys.argv[1:] else 4096
a, b = np.random.default_rng(0).standard_normal((2, size, size), dtype=np.float32)
ways = {"lamella": lamella.jit(lamella.ops.matmul), "NumPy": np.matmul}
best = dict.fromkeys(ways, np.inf)
for _ in range(6):
    for name, multiply in ways.items():
        time.sleep(0.3)  # lets the other's threads stop spinning
        start = time.perf_counter()
        multiply(a, b)
        best[name] = min(best[name], time.perf_counter() - start)
print(", ".join(f"{name} {2e-9 * size**3 / seconds:.0f} GFLOP/s" for name, seconds in best.items()))
