"""Loops that run as one launch: each block of threads takes one row of the batch through all the steps."""

from collections.abc import Mapping
from dataclasses import replace

from lamella.core.compiler.cuda.expressions import Expressions, formula
from lamella.core.compiler.cuda.schedules import ENOUGH_BLOCKS, Schedule, schedule
from lamella.core.compiler.kernel import ROW, Kernel, Loop, Statement, kernels_in
from lamella.core.compiler.rows import mixes_rows, sums_in, with_partial_sums
from lamella.core.compiler.stages import Repeat, Stage, Step
from lamella.core.dims import BATCH, product, resolve, symbol

TERMS_A_LAUNCH = 50_000
"""One block goes through about this many terms in the time that a small launch takes."""


def _has_rows(loop: Loop) -> bool:
    return any(ROW in kernel.axes | kernel.reduced for kernel in kernels_in([loop]))


def _one_row(kernel: Kernel) -> Kernel:
    axes, folded = ({axis: n for axis, n in part.items() if axis != ROW} for part in (kernel.axes, kernel.reduced))
    return replace(kernel, axes=axes, reduced=folded)


def launch_plan(statements: list[Statement], sizes: Mapping[str, int]) -> list[Step]:
    """A stage for each kernel, and for each loop whose kernels are too small to be worth their own launches."""
    steps: list[Step] = []
    for statement in statements:
        if isinstance(statement, Kernel):
            steps.append(Stage([statement]))
            continue
        sums, kernels = sums_in(statement, sizes), list(map(_one_row, kernels_in([statement])))
        terms = sum(resolve(product((kernel.axes | kernel.reduced).values()), sizes) for kernel in kernels)
        turns = -(-sizes["batch"] // (2 * ENOUGH_BLOCKS)) if _has_rows(statement) else 1
        if terms * turns > TERMS_A_LAUNCH * len(kernels) or (_has_rows(statement) and mixes_rows(statement, sums)):
            steps.append(Repeat(statement, launch_plan(statement.body, sizes)))
        else:
            before, loop, after = with_partial_sums(statement, sums, symbol(ROW), BATCH)
            parts: list[Statement] = [*before, loop, *after]
            steps += [Stage([x]) for x in parts]
    return steps


def resident(loop: Loop, code: Expressions, sizes: Mapping[str, int]) -> Schedule:
    def text(statement: Statement) -> str:
        if isinstance(statement, Loop):
            t, body = statement.counter, "\n".join(map(text, statement.body))
            return f"for (Index {t} = 0; {t} < {formula(statement.length)}; {t}++) {{\n{body}\n}}"
        body, blocks = schedule(_one_row(statement).with_axes_merged(), code, sizes, alone=True)
        return f"for (Index block = 0; block < {formula(blocks)}; block++) {{ {body} }} __syncthreads();"

    return Schedule(f"const Index {ROW} = block;\n{text(loop)}", BATCH if _has_rows(loop) else 1)
