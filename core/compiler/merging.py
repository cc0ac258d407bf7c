"""Joining kernels, and dropping the stores that are then never read."""

from collections import defaultdict
from dataclasses import replace

from lamella.core.compiler.kernel import (
    ROW,
    Axes,
    Buffer,
    Kernel,
    Loop,
    Place,
    Statement,
    buffers,
    dense_strides,
    moved,
)
from lamella.core.dims import Size, product, symbol
from lamella.core.scalar import walk
from lamella.core.tree import topological

MAX_OPERATIONS = 400
"""A kernel stops growing here: compile time grows faster than its size."""


def merge(statements: list[Statement]) -> list[Statement]:
    """Makes each elementwise kernel the epilogue of a kernel whose results it reads, where it can."""
    merged: list[Statement] = []
    needs: list[set[int]] = []
    writers: dict[Buffer, set[int]] = defaultdict(set)
    for statement in statements:
        earlier = {index for buffer in buffers(statement.reads + statement.writes) for index in writers[buffer]}
        for index in sorted(earlier, reverse=True):
            host, others = merged[index], earlier - {index}
            joined = _joined(host, statement)
            if joined and index not in topological(others, needs.__getitem__):
                merged[index] = joined
                needs[index] |= others
                break
        else:
            index = len(merged)
            merged.append(statement)
            needs.append(earlier)
        for buffer in buffers(statement.writes):
            writers[buffer].add(index)
    return [merged[index] for index in topological(range(len(merged)), lambda index: sorted(needs[index]))]


def _joined(host: Statement, guest: Statement) -> Kernel | None:
    if isinstance(host, Loop) or isinstance(guest, Loop) or guest.body or host.scatters or guest.scatters:
        return None
    if not (aligned := _over(guest, host.axes)):
        return None
    guest, written = aligned, set(buffers(host.writes))
    if any(x.data.buffer in written and x not in host.stores for x in guest.reads):
        return None
    inlined = replace(guest, stores={}, checks=list(guest.stores.values()) + guest.checks)
    values = inlined.changed(lambda x: host.stores.get(x, x)).checks
    stores = dict(zip(guest.stores, values, strict=False))
    joined = replace(host, stores=host.stores | stores, checks=host.checks + values[len(stores) :])
    return joined if len(walk(joined.results)) <= MAX_OPERATIONS else None


def _over(kernel: Kernel, axes: Axes) -> Kernel | None:
    """The same elementwise kernel on other axes, if those only split its own."""
    if list(kernel.axes.items()) == list(axes.items()):
        return kernel
    finer, index = list(axes.items()), dict[str, Size]()
    for axis, size in kernel.axes.items():
        position: Size = 0
        covered: Size = 1
        while covered != size and finer and (finer[0][0] == ROW) == (axis == ROW):
            name, extent = finer.pop(0)
            position, covered = position * extent + symbol(name), covered * extent
        if covered != size:
            return None
        index[axis] = position
    return None if finer else kernel.changed(lambda x: moved(x, index), axes=axes)


def in_place(assignments: list[Kernel]) -> tuple[list[Statement], list[Statement]]:
    """Makes kernels that overwrite each other's inputs safe. Gives (those to run first, the updates).

    Kernels that read each other's element at the same point become one. Any other that reads an
    overwritten buffer is computed beforehand, into scratch.
    """
    owner = {target.data.buffer: kernel for kernel in assignments for target in kernel.stores}
    staging: list[Statement] = []
    group = {kernel: [kernel] for kernel in assignments}
    safe = {kernel: kernel for kernel in assignments}
    for kernel in assignments:
        clashes = [(x, owner[x.data.buffer]) for x in kernel.reads if x.data.buffer in owner]
        if all(x in other.stores and other.axes == kernel.axes for x, other in clashes):
            for _, other in clashes:
                members = list(dict.fromkeys(group[other] + group[kernel]))
                group |= dict.fromkeys(members, members)
        else:
            ((target, value),), shape = kernel.stores.items(), tuple(kernel.axes.values())
            held = Place(Buffer(value.dtype, product(shape)), dense_strides(shape)).at(tuple(map(symbol, kernel.axes)))
            staging.append(replace(kernel, stores={held: value}))
            safe[kernel] = Kernel(kernel.axes, {target: held})
    return staging, [
        replace(members[0], stores={x: value for kernel in members for x, value in safe[kernel].stores.items()})
        for members in {id(members): members for members in group.values()}.values()
    ]


def drop_unread(compute: list[Statement], commit: list[Statement]) -> None:
    """Removes, in place, every store to scratch on which no output, update or check depends."""
    sources: dict[Buffer | None, list[Buffer]] = defaultdict(list)

    def note(statements: list[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, Loop):
                sources[None] += buffers(filter(None, [statement.guard]))
                note(statement.body)
                continue
            for target, value in statement.stores.items():
                buffer, alone = target.data.buffer, replace(statement, stores={target: value})
                sources[None if buffer.external else buffer] += buffers(alone.reads)
            if statement.checks:
                sources[None] += buffers(replace(statement, stores={}).reads)

    note(compute + commit)
    live = set(topological([None], lambda buffer: list[Buffer | None](sources[buffer])))

    def prune(statements: list[Statement]) -> list[Statement]:
        kept: list[Statement] = []
        for statement in statements:
            if isinstance(statement, Loop):
                if body := prune(statement.body):
                    kept.append(replace(statement, body=body))
            elif 0 not in statement.axes.values():
                stores = {
                    x: value for x, value in statement.stores.items() if x.data.buffer.external or x.data.buffer in live
                }
                if stores or statement.checks:
                    kept.append(replace(statement, stores=stores))
        return kept

    compute[:], commit[:] = prune(compute), prune(commit)
