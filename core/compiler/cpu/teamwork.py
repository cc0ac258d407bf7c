"""Deciding, as a program runs, whether other threads help it.

A step of a few microseconds is faster on two cores that share a cache, and slower on two that do
not, or that are busy. Only trying tells. The chunks, and so the results, are the same either way.
"""

SETTLE_SECONDS = 0.0004
TRIAL_SECONDS = 0.0004
RUN_SECONDS = 0.03
LONG_STEP_SECONDS = 0.001
"""Steps longer than this always have help."""


class Teamwork:
    """Goes round three phases: a run in the better way, then the other way to settle, and to be timed."""

    def __init__(self) -> None:
        self.together = True
        self._pace = self._best = RUN_SECONDS  # seconds a step: lately, and in the last run
        self._phase, self._seconds, self._steps = 0, 0.0, 0

    def _length(self) -> float:
        return (RUN_SECONDS, SETTLE_SECONDS, TRIAL_SECONDS)[self._phase]

    def steps_to_take(self) -> int:
        return int((self._length() - self._seconds) / self._pace) + 1

    def note(self, steps: int, seconds: float) -> None:
        self._seconds, self._steps, self._pace = self._seconds + seconds, self._steps + steps, seconds / steps + 1e-9
        if self._seconds < self._length():
            return
        pace, self._seconds, self._steps = self._seconds / self._steps, 0.0, 0
        if self._phase == 0:
            if pace > LONG_STEP_SECONDS and self.together:
                return
            self._best, self.together = pace, not self.together
        elif self._phase == 2 and pace > self._best:
            self.together = not self.together
        self._phase = (self._phase + 1) % 3
