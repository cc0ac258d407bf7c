"""The time of a training step under each dtype policy: `python benchmarks/precision.py convnet`."""

import sys
import time

import workloads

import lamella

STEPS = {"tabular": 1024}

for name in sys.argv[1:]:
    for policy in "float32", "mixed_bfloat16", "mixed_float16":
        lamella.mixed_precision.set_global_policy(policy)
        job, steps, times = getattr(workloads, name)(lamella), STEPS.get(name, 8), []
        job.model.compile("adam", job.loss)
        for _ in range(5):  # the first compiles
            start = time.perf_counter()
            job.model.fit(job.x[: steps * job.batch], job.y[: steps * job.batch], job.batch, verbose=0)
            times.append(time.perf_counter() - start)
        print(f"{name} {policy}: {1000 * min(times) / steps:.3g} ms a step, first fit {times[0]:.1f} s")
