"""Eager calls of lamella's own formulas, compiled once they have cost about as much as compiling will.

Work is counted and never timed, so a run compiles at the same call each time.
"""

import functools
import math
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from lamella.core.compiler.function import Function, never_compiles
from lamella.core.dtypes import floatx
from lamella.core.state import current, using
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable

Formula = TypeVar("Formula", bound=Callable[..., Any])

# Work is in elements that a primitive passes over.
PRIMITIVE_WORK = 1 << 15
"""The Python around one primitive."""
CALL_WORK = 4 * PRIMITIVE_WORK
"""Calling compiled code."""
COMPILING_WORK: float = 1 << 26
"""Compiling a formula: some tens of milliseconds."""
SHARED_WORK = 1 << 20
"""With less, a call wakes no worker, which would then spin in the way of the threads of BLAS."""

REUSED_BYTES = 32_000_000
"""Fresh pages cost more than arithmetic. Once a block of this size has been freed, glibc reuses smaller ones."""
MOST_KEPT = 1 << 25
"""After a call on more elements, the function is dropped, since its scratch memory may be as large."""


@dataclass
class _Account:
    work: float
    compiled: Function | None = None

    def charged(self, work: int, call: Callable[[], Any]) -> Any:
        """Runs the call eagerly. The formulas inside it keep no account, so that it changes over only once."""
        try:
            _thread.in_formula = True
            result = call()
        finally:
            _thread.in_formula = False
        self.work += work
        return result


_repeated = functools.lru_cache(128, typed=True)(lambda *signature, **named: _Account(0))
_at_once = functools.lru_cache(8, typed=True)(lambda *signature, **named: _Account(math.inf))
"""For calls so large that one pays for compiling. Few are kept, since each keeps its scratch memory."""


class _Thread(threading.local):
    in_formula = False


_thread = _Thread()


def forget_calls() -> None:
    """Starts every count again, so that what was called before has no bearing on rounding."""
    _repeated.cache_clear()
    _at_once.cache_clear()


def compiled_when_hot(passes: int, operands: int = 1, batched: int = 1) -> Callable[[Formula], Formula]:
    """For a formula whose first `operands` arguments are tensors, and which gives one. The rest are constants.

    Args:
        passes: About how many primitives it applies.
        batched: As for `jit`.
    """

    def decorate(formula: Any) -> Any:
        @functools.wraps(formula)
        def run(*args: Any, **kwargs: Any) -> Any:
            size = 0
            for x in args[:operands]:
                if type(x) is Tensor and x.array is not None and x.array.size > size:
                    size = x.array.size
            work = passes * (PRIMITIVE_WORK + size)
            if work < CALL_WORK or len(args) < operands or not _may_compile():
                return formula(*args, **kwargs)
            tensors, constants = [x.value if type(x) is Variable else x for x in args[:operands]], args[operands:]
            if not (account := _account(work, tensors, formula, floatx(), *constants, **kwargs)):
                return formula(*args, **kwargs)
            if account.work < COMPILING_WORK or never_compiles():
                return account.charged(work, functools.partial(formula, *args, **kwargs))
            if not (compiled := account.compiled):
                np.empty(REUSED_BYTES, "uint8")
                bound = functools.wraps(formula)(functools.partial(_applied, formula, constants, kwargs))
                compiled = Function(bound, batched if tensors[0].shape else 0)
            account.compiled = compiled if size <= MOST_KEPT else None
            with using(alone=passes * size < SHARED_WORK):
                return Tensor.of(compiled.steps(1, *tensors)[0, ...])

        return run

    return decorate


def _applied(formula: Any, constants: tuple[Any, ...], kwargs: dict[str, Any], *tensors: Tensor) -> Any:
    return formula(*tensors, *constants, **kwargs)


def _may_compile() -> bool:
    """A step that is run eagerly, as under `run_eagerly`, has a journal."""
    busy = current.trace or current.tapes or current.journal is not None or _thread.in_formula
    return not busy and current.device == "cpu"


def _account(work: int, tensors: list[Any], /, *constants: Any, **named: Any) -> _Account | None:
    """None for a call that stays eager."""
    for x in tensors:
        if type(x) is not Tensor or x.array is None or not x.array.flags.c_contiguous or x._keras_mask is not None:
            return None
    account, written = None, ""
    for value in *constants, *named.values():
        if isinstance(value, Tensor | Variable):  # it would be kept alive, and each new one compiled in
            return None
        if isinstance(value, float | np.floating | tuple):  # 0.0 equals -0.0, and (1, 2) equals (1.0, 2.0)
            written += repr(value)
    with suppress(TypeError):  # a list or an array cannot be a key
        if work >= COMPILING_WORK and tensors[0].shape[:1] > (1,):  # rows come alone when their sizes differ
            account = _at_once(*[(x.ndim, x.dtype) for x in tensors], written, *constants, **named)
        elif threading.current_thread() is threading.main_thread():  # others take their calls in no fixed order
            account = _repeated(*[(x.shape, x.dtype) for x in tensors], written, *constants, **named)
    return account


if hasattr(os, "register_at_fork"):  # another thread may have held a function's lock
    os.register_at_fork(after_in_child=forget_calls)
