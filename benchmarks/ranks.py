"""Time one job on the ranks that mpiexec started, and print one line of JSON.

    LAMELLA_THREADS=1 mpiexec -n 2 python ranks.py JOB [WIDTH]

JOB is as in measure.py. One process and all ranks take turns, an epoch at a time, so both meet the same machine.

one_ms       a training step on rank 0 alone, while the others sleep: the median over the epochs
ranks_ms     the same step, divided among the ranks
waiting_ms   the part of that which rank 0 spent in messages, waiting for slower ranks included
messages     sums over the ranks in a step
message_kb   their size in all
"""

import json
import statistics
import sys
import time

from measure import builder

import lamella
from lamella.core.ranks import World, world

EPOCHS = 5


def main(name, width="1"):
    ranks, job = lamella.distribution.DataParallel(), builder(name)(lamella, float(width))
    steps, sent, add_up, one, many = len(job.x) // job.batch, [], World.add_up, [], []
    job.model.compile("adam", job.loss)

    def timed_add_up(self, array):
        start, total = time.perf_counter(), add_up(self, array)
        sent.append((time.perf_counter() - start, 1, array.nbytes))
        return total

    def epoch():
        """Seconds, then the totals of `sent`, for a step. What `fit` does before and after the epoch is left out."""
        marks = []
        begin, end = (
            lambda *_: (sent.clear(), marks.append(time.perf_counter())),
            lambda *_: marks.append(time.perf_counter()),
        )
        job.model.fit(job.x, job.y, job.batch, 2, 0, [lamella.callbacks.LambdaCallback(begin, end)])
        return [x / steps for x in (marks[-1] - marks[-2], *map(sum, zip((0, 0, 0), *sent, strict=True)))]

    World.add_up = timed_add_up
    for _ in range(EPOCHS):
        one += [epoch()[0]] if ranks.rank == 0 else []
        arrived = world().comm.Ibarrier()
        while not arrived.Test():
            time.sleep(0.01)
        with ranks.scope():
            many.append(epoch())
    if ranks.rank == 0:
        alone, (step, waiting, messages, size) = statistics.median(one), map(statistics.median, zip(*many, strict=True))
        figures = {"one_ms": 1e3 * alone, "ranks_ms": 1e3 * step, "speedup": alone / step, "waiting_ms": 1e3 * waiting}
        figures |= {"messages": round(messages), "message_kb": size / 1e3}
        print(
            json.dumps({"job": name, "ranks": ranks.num_processes} | {k: float(f"{x:.3g}") for k, x in figures.items()})
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
