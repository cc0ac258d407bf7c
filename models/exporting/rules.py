"""The ONNX form of each primitive.

A rule takes the translation, the primitive, the tensor that it gives and its operands' values. The result may have
a wider type. For a primitive with several results, it takes the indices that are read, and maps them to values.
"""

from collections.abc import Callable, Sequence
from typing import Any

from lamella.core import primitives as p
from lamella.core.dims import Shape, product, symbol, symbols
from lamella.core.dtypes import INTEGERS, is_float
from lamella.core.graph.scan import Scan
from lamella.core.scalar import Scalar, walk
from lamella.core.tensor import Tensor
from lamella.models.exporting.translation import NoForm, Translation
from lamella.models.exporting.values import Value, cast, constant, ints, node, pinned, transpose, wide

OPERATORS = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "negative": "Neg", "power": "Pow",
    "maximum": "Max", "minimum": "Min", "absolute": "Abs", "floor": "Floor", "rint": "Round", "sqrt": "Sqrt",
    "exp": "Exp", "log": "Log", "tanh": "Tanh", "erf": "Erf", "sin": "Sin", "cos": "Cos", "arcsin": "Asin",
    "arccos": "Acos", "arctan": "Atan", "relu": "Relu", "sigmoid": "Sigmoid", "less": "Less",
    "less_equal": "LessOrEqual", "equal": "Equal", "bitwise_and": "BitwiseAnd", "bitwise_or": "BitwiseOr",
    "bitwise_xor": "BitwiseXor", "invert": "BitwiseNot",
}  # fmt: skip
"""The elementwise primitives that are one operator."""

_STEPS = {
    "add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "neg": "Neg", "lt": "Less", "le": "LessOrEqual",
    "eq": "Equal", "and": "BitwiseAnd", "or": "BitwiseOr", "xor": "BitwiseXor", "shl": "LEFT", "shr": "RIGHT",
    "select": "Where",
}  # fmt: skip
"""The steps of the scalar expressions of other primitives on integers."""


def _apply(kind: str, *xs: Value) -> Value:
    if kind in ("LEFT", "RIGHT"):
        return node("BitShift", *xs, direction=kind)
    if kind.startswith("Bitwise"):
        return node(kind.removeprefix("Bitwise") if xs[0].dtype == "bool" else kind, *xs)
    result = node(kind, *(x if kind == "Where" and not i else wide(x) for i, x in enumerate(xs)))
    return result if result.dtype == "bool" else cast(result, xs[-1].dtype)


def _log1p(x: Value) -> Value:
    """Near 0, the factor makes up for what `1 + x` rounds away."""
    u = x + 1
    near = node("Where", node("Equal", u, 1), x, node("Log", u) * (x / (u - 1)))
    return node("Where", node("Less", node("Abs", x), 0.5), near, node("Log", u))


def _divmod(a: Value, b: Value) -> tuple[Value, Value]:
    rest = node("Mod", a, b, fmod=1)
    rounded_up = node("Less", node("Sign", rest) * node("Sign", b), 0)
    quotient = node("Round", (a - rest) / b) - cast(rounded_up, a.dtype)
    return node("Where", node("Equal", b, 0), a / b, quotient), node("Where", rounded_up, rest + b, rest)


FORMULAS: dict[str, Callable[..., Value]] = {
    "expm1": lambda x: node("Tanh", x / 2) * (node("Exp", x) + 1),
    "log1p": _log1p,
    "floor_divide": lambda a, b: _divmod(a, b)[0],
    "mod": lambda a, b: _divmod(a, b)[1],
}
"""For floats."""


def _elementwise(to: Translation, op: p.Elementwise, y: Tensor, *xs: Value) -> Value:
    integers = y.dtype in INTEGERS
    if op.name.startswith("cast_"):
        return xs[0]
    if op.name in OPERATORS and not (integers and op is p.RELU):
        return _apply(OPERATORS[op.name], *xs)
    if op.name in FORMULAS and not integers:
        return FORMULAS[op.name](*map(wide, xs))
    if not op.scalar:
        raise NoForm(op.name)
    operands = [Scalar("load", (), x.dtype, i) for i, x in enumerate(xs)]
    values = dict(zip(operands, xs, strict=True))
    for step in walk([root := op.scalar(*operands)]):
        args = [values[arg] for arg in step.args]
        if step.kind in _STEPS:
            values[step] = _apply(_STEPS[step.kind], *args)
        elif step.kind in ("constant", "cast"):
            values[step] = cast(args[0], step.dtype) if args else constant(step.data, step.dtype)
        elif step not in values:
            raise NoForm(op.name)
    return values[root]


def _slice(to: Translation, op: p.Slice, y: Tensor, x: Value) -> Value:
    axes = [axis for axis, step in enumerate(op.steps) if step != 1 or op.shape[axis] != x.shape[axis]]
    if not axes or 0 in op.shape:
        return to.full(op.shape, 0, x.dtype) if axes else x
    # An end of -1 would be the last element. Counted from the end, it lies before the first.
    ends = [op.starts[a] + op.steps[a] * op.shape[a] - (x.shape[a] if op.steps[a] < 0 else 0) for a in axes]
    starts, steps = ([field[axis] for axis in axes] for field in (op.starts, op.steps))
    return node("Slice", x, to.vector(starts), to.vector(ends), ints(axes), ints(steps))


def _pad(to: Translation, op: p.Pad, y: Tensor, x: Value) -> Value:
    x, before = wide(x), list(op.starts)
    for axis, step in enumerate(op.steps):
        if step != 1:  # each place takes its element, or a zero that is put after the last
            head, count, tail = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            places = to.range(count) * step + to.scalar(op.starts[axis])
            nowhere = node("Expand", to.scalar(count), to.size(op.shape[axis]))
            x = to.pad(x, (0,) * y.ndim, (*head, count + 1, *tail))
            x = node("Gather", x, node("ScatterElements", nowhere, places, to.range(count)), axis=axis)
            x, before[axis] = x.shaped((*head, op.shape[axis], *tail)), 0
    return to.pad(x, tuple(before), op.shape)


def _rows(to: Translation, shape: Shape, indices: Value, axis: int) -> tuple[Shape, Value]:
    """The shape of a matrix whose whole rows the indices name, and those rows' numbers."""
    split = 1 + max(i for i, size in enumerate(indices.shape) if size != 1 or i == axis)
    outer, indices = shape[:split], cast(to.reshape(indices, indices.shape[:split]), "int64")
    rows = node("Clip", indices, 0, to.scalar(shape[axis] - 1))  # as in the primitive: ONNX would wrap or raise
    rows = rows if (stride := product(outer[axis + 1 :])) == 1 else rows * to.scalar(stride)
    for i, size in enumerate(outer):
        if size != 1 and i != axis:
            rows += to.reshape(to.range(size), (size, *[1] * (split - i - 1))) * to.scalar(product(outer[i + 1 :]))
    return (product(outer), *shape[split:]), rows


def _gather(to: Translation, op: p.Gather, y: Tensor, x: Value, indices: Value) -> Value:
    shape, rows = _rows(to, x.shape, indices, op.axis)
    return node("Gather", to.reshape(x, shape), rows)


def _scatter_add(to: Translation, op: p.ScatterAdd, y: Tensor, updates: Value, indices: Value) -> Value:
    (count, *inner), rows = _rows(to, op.shape, indices, op.axis)
    others = (*op.shape[: op.axis], 1, *op.shape[op.axis + 1 :])
    shape = p.broadcast_shapes("scatter", others, indices.shape)
    rows = node("Unsqueeze", rows, ints(range(-len(inner), 0))) if inner else rows
    flat = product(shape[: len(shape) - len(inner)]), *inner
    rows, updates = (to.reshape(node("Expand", x, to.vector(shape)), flat) for x in (rows, wide(updates)))
    zeros = to.full((count, *inner), 0, updates.dtype)
    return to.reshape(node("ScatterElements", zeros, rows, updates, reduction="add"), op.shape)


def _argsort(to: Translation, op: p.Argsort, y: Tensor, x: Value) -> Value:
    def order(keys: Value) -> Value:
        return node("TopK", keys, to.size(x.shape[op.axis]), axis=op.axis, largest=0).results(keys.dtype, "int64")[1]

    if (keys := wide(x)).dtype in INTEGERS:
        return order(keys)
    nan = node("IsNaN", keys, dtype="bool")  # it sorts as infinity does, and a second pass puts it last
    first = order(node("Where", nan, constant(float("inf"), keys.dtype), keys))
    second = order(node("GatherElements", cast(nan, "int32"), first, axis=op.axis))
    return node("GatherElements", first, second, axis=op.axis)


def _positions(to: Translation, op: p.Positions, y: Tensor, times: Value) -> Value:
    """Each result is the number of runs that have ended by then."""
    times = to.reshape(times, (product(times.shape),))
    counts = cast(times, "int64")
    to.define(op.count, node("ReduceSum", counts))
    count, ends = symbol(op.count), node("CumSum", counts, 0)
    ones = to.full(times.shape, 1, "int64")
    ended = node("ScatterElements", to.full((count + 1,), 0, "int64"), ends, ones, reduction="add")
    return node("Slice", node("CumSum", ended, 0), [0], to.size(count))


def _reduce(to: Translation, op: p.Reduce, y: Tensor, x: Value) -> Value:
    def over_axes(kind: str, x: Value) -> Value:
        return node(kind, wide(x), ints(op.axes), keepdims=0, noop_with_empty_axes=1)

    if op.combine is p.AND:
        return node("Equal", over_axes("ReduceSum", node("Not", x)), 0)
    kinds = {p.ADD: "Sum", p.OR: "Sum", p.MULTIPLY: "Prod", p.MAXIMUM: "Max", p.MINIMUM: "Min"}
    result = over_axes(f"Reduce{kinds[op.combine]}", x)
    if op.combine in (p.MAXIMUM, p.MINIMUM) and is_float(x.dtype):  # ONNX lets these skip a NaN
        total = over_axes("ReduceSum", node("Abs", wide(x)))
        return node("Where", node("Equal", total, total), result, total)
    return result


def _contract(to: Translation, op: p.Contract, y: Tensor, a: Value, b: Value) -> Value:
    split, batch = len(a.shape) - op.inner, a.shape[: op.batch]
    m, k, n = map(product, (a.shape[op.batch : split], a.shape[split:], b.shape[op.batch + op.inner :]))
    rows = a.shape[:split] if split and not batch else (*batch, m)  # a matrix multiplies any number of leading axes
    c = node("MatMul", wide(to.reshape(a, (*rows, k))), wide(to.reshape(b, (*batch, k, n))))
    return to.reshape(c.shaped((*rows, n)), y.shape)


def _convolve(to: Translation, op: p.Convolve, y: Tensor, x: Value, kernel: Value) -> Value:
    """ONNX puts channels first. Runtimes cancel the transposes between one convolution and the next."""
    (*window, groups, channels, filters), rank = kernel.shape, len(op.strides)
    x, pads = wide(to.reshape(x, (*x.shape[:-2], groups * channels))), [*op.before, *op.after]
    if symbols(*pads):
        space = map(sum, zip(op.before, x.shape[1:-1], op.after, strict=True))
        x, pads = to.pad(x, (0, *op.before, 0), (x.shape[0], *space, x.shape[-1])), []
    kernel = transpose(kernel, (rank, rank + 2, rank + 1, *range(rank)))
    kernel = wide(to.reshape(kernel, (groups * filters, channels, *window)))
    options = {"group": groups, "strides": op.strides, "dilations": op.dilations, "pads": pads or [0, 0] * rank}
    result = node("Conv", transpose(x, (0, rank + 1, *range(1, rank + 1))), kernel, **options)
    result.shaped((y.shape[0], groups * filters, *y.shape[1:-2]))
    return to.reshape(transpose(result, (0, *range(2, rank + 2), 1)), y.shape)


def _check(to: Translation, op: p.Check, y: Tensor, holds: Value, values: Value) -> Value:
    to.check(holds, f"{to.ledger.owner(y.born)} got a value that it refuses, such as an index out of range")
    return constant(True)


def _scan(to: Translation, op: Scan, wanted: Sequence[int], *operands: Value) -> dict[int, Value]:
    (indices, body), (first, sliced, captured) = op.needed(wanted), op.split(operands)
    carried, always = [i for i in indices if i < op.carries], constant(True)
    each_step = op.guard is not None and op.carries <= op.guard < op.carries + op.slices

    def run(slices: list[Value], going: Value, *held: Value) -> list[Value]:
        # What a branch computes stays inside, even if it is the same at every step.
        outer = [x if op.guard is None or x.kind == "constant" else pinned(x, to.depth) for x in slices + captured]
        outputs = to.graph(body, [*(dict(enumerate(first)) | dict(zip(carried, held, strict=True))).values(), *outer])
        return [outputs[carried.index(op.guard)] if op.guard in carried else going, *outputs]

    def step(index: Value, going: Value, *held: Value) -> list[Value]:
        index = to.scalar(op.length - 1) - index if op.reverse else index
        slices = [node("Gather", x, index).shaped(x.shape[1:]) for x in sliced]
        if op.guard is None or not each_step:
            return run(slices, going, *held)
        results = to.loop(1, slices[op.guard - op.carries], held, lambda _, *rest: run(slices, *rest))
        return [going, *results[: len(held)], *(to.reshape(y, y.shape[1:]) for y in results[len(held) :])]

    going = always if op.guard is None or each_step else operands[op.guard]
    results = to.loop(op.length, going, [first[i] for i in carried], step)
    backwards = [-1], [-(2**63)], [0], [-1]
    return {
        i: node("Slice", y, *map(ints, backwards)) if op.reverse and i >= op.carries else y
        for i, y in zip(indices, results, strict=True)
    }


RULES: dict[type, Callable[..., Any]] = {
    p.Elementwise: _elementwise,
    p.Broadcast: lambda to, op, y, x: node("Expand", wide(x), to.vector(op.shape)),
    p.Transpose: lambda to, op, y, x: transpose(x, op.axes),
    p.Reshape: lambda to, op, y, x: to.reshape(x, op.shape),
    p.Slice: _slice,
    p.Pad: _pad,
    p.Concatenate: lambda to, op, y, *parts: node("Concat", *parts, axis=op.axis),
    p.Iota: lambda to, op, y: to.range(op.size),
    p.SizeOf: lambda to, op, y: to.scalar(op.size),
    p.Gather: _gather,
    p.ScatterAdd: _scatter_add,
    p.Argsort: _argsort,
    p.Positions: _positions,
    p.Reduce: _reduce,
    p.CumulativeSum: lambda to, op, y, x: node("CumSum", wide(x), ints(op.axis)),
    p.Contract: _contract,
    p.Convolve: _convolve,
    p.Marker: lambda to, op, y, x, *others: x,
    p.CustomGradient: lambda to, op, wanted, *operands: operands,
    p.Item: lambda to, op, y, results: results[op.index],
    p.Check: _check,
    Scan: _scan,
}
"""A subclass has its parent's rule. `Eigenvectors` and `AllReduce`, which only training uses, have none."""
