"""What gets a launch. A small loop is one: each block of threads takes one row of the batch through all the steps."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from lamella.core.compiler.cuda.cublas import through_cublas
from lamella.core.compiler.cuda.expressions import Expressions, formula
from lamella.core.compiler.cuda.schedules import ENOUGH_BLOCKS, Schedule, schedule
from lamella.core.compiler.kernel import ROW, Buffer, Kernel, Loop, Statement, kernels_in, load
from lamella.core.compiler.rows import mixes_rows, sums_in, with_partial_sums
from lamella.core.compiler.stages import Repeat, Stage, Step
from lamella.core.dims import BATCH, ceiling, product, resolve, symbol
from lamella.core.ops.branches import ENDLESS
from lamella.core.scalar import Scalar, select

TERMS_A_LAUNCH = 50_000
"""One block goes through about this many terms in the time that a small launch takes."""


def _has_rows(loop: Loop) -> bool:
    return any(ROW in kernel.axes | kernel.reduced for kernel in kernels_in([loop]))


def _one_row(kernel: Kernel) -> Kernel:
    axes, folded = ({axis: n for axis, n in part.items() if axis != ROW} for part in (kernel.axes, kernel.reduced))
    return replace(kernel, axes=axes, reduced=folded)


@dataclass(eq=False)
class Guarded(Stage):
    """A launch that does nothing unless its `flag` is set."""

    flag: Scalar | None = None


def launch_plan(statements: list[Statement], sizes: Mapping[str, int], flag: Scalar | None = None) -> list[Step]:
    """A stage for each kernel, and for each loop whose kernels are too small to be worth their own launches."""
    steps: list[Step] = []
    for statement in statements:
        if isinstance(statement, Kernel):  # a call of cuBLAS could not be skipped
            steps += (not flag and through_cublas(statement, sizes)) or [Guarded([statement], flag=flag)]
            continue
        sums, kernels = sums_in(statement, sizes), list(map(_one_row, kernels_in([statement])))
        terms = sum(resolve(product((kernel.axes | kernel.reduced).values()), sizes) for kernel in kernels)
        turns = ceiling(sizes["batch"], 2 * ENOUGH_BLOCKS) if _has_rows(statement) else 1
        if terms * turns > TERMS_A_LAUNCH * len(kernels) or (_has_rows(statement) and mixes_rows(statement, sums)):
            steps.append(_repeat(statement, sizes, flag))
        else:
            before, loop, after = with_partial_sums(statement, sums, symbol(ROW), BATCH)
            parts: list[Statement] = [*before, loop, *after]
            steps += [Guarded([x], flag=flag) for x in parts]
    return steps


def _repeat(loop: Loop, sizes: Mapping[str, int], outer: Scalar | None) -> Repeat:
    """Each step of a guarded loop first notes whether it is taken, since it may go on to change its guard."""
    if not loop.guard:
        return Repeat(loop, launch_plan(loop.body, sizes, outer))
    flag = load(Buffer("bool", 1), 0)
    note = Kernel({}, {flag: select(outer, loop.guard, False) if outer else loop.guard})
    taken = Loop(f"{loop.counter}_taken", 1, loop.body, flag)  # as a guard, the flag keeps its memory to the end
    return Repeat(loop, [Stage([note]), Repeat(taken, launch_plan(loop.body, sizes, flag))])


def resident(loop: Loop, code: Expressions, sizes: Mapping[str, int]) -> Schedule:
    def text(statement: Statement) -> str:
        if isinstance(statement, Loop):
            t, body = statement.counter, "\n".join(map(text, statement.body))
            if statement.guard:  # every thread reads the guard before any can change it
                taken = code.element(statement.guard, []) + " && !frame[FAILED]" * statement.stops
                leave = "break" if statement.stops else "continue"
                body = f"const bool taken = {taken}; __syncthreads(); if (!taken) {leave};\n{body}"
            counter = "int64" if statement.length == ENDLESS else "Index"
            return f"for ({counter} {t} = 0; {t} < {formula(statement.length)}; {t}++) {{\n{body}\n}}"
        body, blocks = schedule(_one_row(statement).with_axes_merged(), code, sizes, alone=True)
        return f"for (Index block = 0; block < {formula(blocks)}; block++) {{ {body} }} __syncthreads();"

    return Schedule(f"const Index {ROW} = block;\n{text(loop)}", BATCH if _has_rows(loop) else 1)
