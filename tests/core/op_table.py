"""Every op beside an independent reference. A new op is a new row."""

from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise, product

import numpy as np
from scipy import signal, special, stats

import lamella
from lamella import ops


@dataclass
class Case:
    op: object
    reference: object
    shapes: tuple = ((3, 5),)
    low: float = -2.0
    kind: str = "float"
    ragged: bool = False  # the data sets its size, so slices under `vmap` could differ, and are taken one by one

    def sample(self, dtype):
        rng = np.random.default_rng(0)
        values = [np.asarray(rng.uniform(self.low, 2, shape)) for shape in self.shapes]
        if self.kind == "float":
            return [x.astype(dtype) for x in values]
        return [x > 0 if self.kind == "bool" else np.asarray(np.round(x * 4), self.kind) for x in values]


PAIR = ((3, 1), (11,))
INDICES = np.array([[2, 0], [-1, 2]], "int32")
ALONG = np.array([[1, 1], [4, 0], [2, -1]], "int32")
NEIGHBORS = np.array([[[-1, 1], [2, -1]], [[0, 2], [-1, -1]], [[1, -1], [-1, 0]]], "int32")


def same_name(name, *args, shapes=((3, 5),), **kwargs):
    def calling(module):
        return lambda *xs: getattr(module, name)(*xs, *args, **kwargs)

    return Case(calling(ops), calling(np), shapes)


def conv(x, kernel, strides=1, dilation=1, pad=((0, 0), (0, 0))):
    spread = np.zeros([(n - 1) * dilation + 1 for n in kernel.shape[:2]] + list(kernel.shape[2:]))
    spread[::dilation, ::dilation] = kernel
    x, (width, filters) = np.pad(x, [(0, 0), *pad, (0, 0)]), kernel.shape[2:]
    starts = [f // (filters * width // x.shape[-1]) * width for f in range(filters)]
    maps = [signal.correlate(x[..., s : s + width], spread[None, ..., f], "valid") for f, s in enumerate(starts)]
    return np.concatenate(maps, -1)[:, ::strides, ::strides]


def conv_transpose(x, kernel, stride):
    """Each input position adds a copy of the kernel to the output."""
    y = np.zeros((len(x), (x.shape[1] - 1) * stride + len(kernel), kernel.shape[1]))
    for t in range(x.shape[1]):
        y[:, t * stride : t * stride + len(kernel)] += np.einsum("bi,koi->bko", x[:, t], kernel)
    return y


def depthwise_conv(x, kernel):
    return np.concatenate([conv(x[..., [c]], kernel[:, :, [c]]) for c in range(x.shape[-1])], -1)


def pool(combine, x, window, stride, pad=((0, 0), (0, 0))):
    x = np.pad(x, [(0, 0), *pad, (0, 0)], constant_values=np.nan)
    return combine(np.lib.stride_tricks.sliding_window_view(x, (window,) * 2, (1, 2))[:, ::stride, ::stride], (-2, -1))


def set_diag(x, diagonal):
    y, along = x.copy(), range(diagonal.shape[-1])
    y[..., along, along] = diagonal
    return y


def recurrence(xs, w, reverse=False):
    h, ys = np.zeros(xs.shape[1:]), np.zeros(xs.shape)
    for t in range(len(xs))[:: -1 if reverse else 1]:
        ys[t] = h = np.tanh(h @ w + xs[t])
    return h, ys


def scanned(xs, w, reverse=False):
    return ops.scan(lambda h, x: (ops.tanh(h @ w + x),) * 2, ops.zeros(xs.shape[1:], w.dtype), xs, reverse=reverse)


def nested_scan(x):
    def outer(total, row):
        return ops.scan(lambda inner, item: (inner * 0.5 + item * total, None), total, row)[0], None

    return ops.scan(outer, ops.ones((), x.dtype), x)[0]


def nested_loops(x):
    total = 1.0
    for row in x:
        inner = total
        for item in row:
            inner = inner * 0.5 + item * total
        total = inner
    return total


def windows(sizes):
    return np.array([(b, t, min(t + 3, size)) for b, size in enumerate(sizes) for t in range(size)])


def written(x, key, values, add=False):
    y = x.copy()
    np.add.at(y, key, values) if add else y.__setitem__(key, values)
    return y


def traced(x, value):
    """An integer that compiled code knows only at run time."""
    return ops.sum(ops.isnan(x)) + value


def attention(q, k, v):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    scores = np.where(np.tri(q.shape[2], k.shape[2]), q @ k.swapaxes(2, 3) / q.shape[3] ** 0.5, -np.inf)
    return (special.softmax(scores, -1) @ v).swapaxes(1, 2)


def shifted_histogram(x, bins, shifts):
    x = np.asarray(x, "float64")
    edges, width = np.linspace(x.min(), x.max(), bins + 1), np.ptp(x) / bins
    deltas = np.linspace(-width / 2, width / 2, shifts) if shifts > 1 else [0]
    return sum(np.histogram(x, [-np.inf, *(edges[1:-1] + d), np.inf])[0] for d in deltas) / (x.size * shifts)


def simplex_integral(c):
    """Each monomial's integral is a Dirichlet distribution's normalizer."""
    return sum(
        c[a] / stats.dirichlet.pdf(at := [1 / (c.ndim + 1)] * (c.ndim + 1), [*np.add(a, 1), 1]) * at[0] ** sum(a)
        for a in np.ndindex(c.shape)
    )


def clockwise(anchor, boxes):
    centres = (boxes[:, 1] + boxes[:, 3]) + 1j * (boxes[:, 0] + boxes[:, 2])
    return np.argsort(np.angle(complex(*anchor) / centres) % (2 * np.pi), kind="stable")


def over_all_paths(init, trans, obs):
    paths = product(range(len(init)), repeat=len(obs))
    return special.logsumexp(
        [init[s[0]] + sum(trans[e] for e in pairwise(s)) + obs[range(len(s)), s].sum() for s in paths]
    )


def dereverberated(y, g):
    return y - sum(tap.T @ np.pad(y, [(0, 0), (1 + k, 0)])[:, : y.shape[1]] for k, tap in enumerate(g))


def blurred(v):
    for pairs in NEIGHBORS.swapaxes(0, 1):
        v = v + np.pad(v[pairs + 1].mean(1), [(1, 1), (0, 0)])
    return v


def from_features(x):
    ids = lamella.SparseTensor([[0, 0], [0, 1], [1, 0]], [2, 0, 1], (2, 2))
    return ops.sparse_from_features(ids, ids.with_values(x), (2, 3), densify=True, default=9)


@lamella.custom_gradient
def softplus_by_rule(x):
    return ops.log(1 + ops.exp(x)), lambda upstream: upstream * ops.sigmoid(x)


CASES = {
    **{
        name: same_name(name, shapes=PAIR)
        for name in ["add", "subtract", "multiply", "divide", "maximum", "minimum", "mod"]
    },
    **{name: same_name(name, shapes=PAIR) for name in ["floor_divide", "equal", "not_equal", "true_divide", "outer"]},
    **{name: same_name(name, shapes=PAIR) for name in ["less", "less_equal", "greater", "greater_equal"]},
    **{
        name: same_name(name)
        for name in ["negative", "abs", "absolute", "sign", "square", "floor", "ceil", "round", "reciprocal"]
    },
    **{
        name: same_name(name)
        for name in ["exp", "expm1", "tanh", "sin", "cos", "isnan", "isinf", "isfinite", "ravel", "transpose", "flip"]
    },
    **{name: same_name(name) for name in ["zeros_like", "ones_like", "sort", "argsort", "cumsum", "array"]},
    **{name: Case(getattr(ops, name), getattr(np, name), low=0.1) for name in ("sqrt", "log", "log1p")},
    **{
        f"{name}-{dtype}": Case(getattr(ops, name), np.errstate(all="ignore")(getattr(np, name)), PAIR, kind=dtype)
        for name in [
            "add",
            "subtract",
            "multiply",
            "floor_divide",
            "mod",
            "maximum",
            "less",
            "bitwise_and",
            "bitwise_or",
            "bitwise_xor",
        ]
        for dtype in ("int8", "int32", "int64")
    },
    **{
        f"{name}-bool": Case(getattr(ops, name), getattr(np, name), PAIR, kind="bool")
        for name in ["logical_and", "logical_or", "logical_xor", "add", "multiply", "maximum", "less", "equal"]
    },
    **{
        f"{name}-{axis}": same_name(name, axis, shapes=[(3, 4, 11)])
        for name in ["sum", "prod", "max", "min", "mean", "var", "std"]
        for axis in (None, 0, -1, (0, 2))
    },
    **{f"{name}-{axis}": same_name(name, axis) for name in ("argmax", "argmin") for axis in (None, 0, 1)},
    **{
        name: Case(lambda x, n=name: getattr(ops, n)(x, 0), lambda x, n=name: getattr(np, n)(x, 0), kind="bool")
        for name in ("all", "any")
    },
    **{name: same_name(name, 1, keepdims=True) for name in ("amax", "amin")},
    "logical_not": Case(ops.logical_not, np.logical_not, kind="bool"),
    "bitwise_invert": Case(ops.bitwise_invert, np.invert, kind="int32"),
    "mod-unsigned": Case(ops.mod, np.mod, PAIR, low=0.3, kind="uint8"),
    "sum-narrow": Case(lambda x: ops.sum(x * 30), lambda x: np.sum(x * 30), low=0, kind="uint8"),
    "sum-long": same_name("sum", shapes=[(203,)]),
    "sum-empty": same_name("sum", 0, shapes=[(0, 4)]),
    "maximum-empty": same_name("maximum", shapes=[(0, 4), (4,)]),
    "prod-zero": Case(lambda x: ops.prod(x - x[:, :1] * [1, 0, 0, 0, 0], 1), lambda x: np.zeros(3)),
    "power": Case(ops.power, np.power, PAIR, low=0.1),
    "power-whole": Case(lambda x: x**2 + x**3 + x**-1 + x**5, lambda x: x**2 + x**3 + x**-1 + x**5),
    "power-int": Case(ops.power, np.power, PAIR, low=0, kind="int32"),
    "rsqrt": Case(ops.rsqrt, lambda x: x**-0.5, low=0.1),
    "erf": Case(ops.erf, special.erf),
    "divide_no_nan": Case(lambda a, b: ops.divide_no_nan(a, b * [0, 1]), lambda a, b: a / b * [0, 1], [(3, 1), (2,)]),
    "where": Case(lambda a, b: ops.where(a > b, a * a, b), lambda a, b: np.where(a > b, a * a, b), PAIR),
    "clip": same_name("clip", -1, 0.5),
    "cast": Case(lambda x: ops.cast(ops.cast(x, "float64") * 3, "int16"), lambda x: (x * 3.0).astype("int16")),
    "cast-float": Case(lambda x: ops.cast(x, "float64"), lambda x: x),
    "stop_gradient": Case(lambda x: x + ops.stop_gradient(ops.floor(x)), lambda x: x + np.floor(x)),
    "custom_gradient": Case(softplus_by_rule, lambda x: np.logaddexp(0, x)),
    "logsumexp": Case(lambda x: ops.logsumexp(x, 1), lambda x: special.logsumexp(x, 1)),
    "relu": Case(ops.relu, lambda x: np.maximum(x, 0)),
    "relu6": Case(lambda x: ops.relu6(x * 5), lambda x: np.clip(x * 5, 0, 6)),
    "leaky_relu": Case(ops.leaky_relu, lambda x: np.maximum(x, 0.2 * x)),
    "elu": Case(ops.elu, lambda x: np.where(x > 0, x, np.expm1(x))),
    "selu": Case(ops.selu, lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x))),
    "sigmoid": Case(ops.sigmoid, special.expit),
    "hard_sigmoid": Case(lambda x: ops.hard_sigmoid(x * 2), lambda x: np.clip(x / 3 + 0.5, 0, 1)),
    **{name: Case(getattr(ops, name), lambda x: x * special.expit(x)) for name in ("silu", "swish")},
    "softplus": Case(lambda x: ops.softplus(x * [0, 1, 1, 1, 99]), lambda x: np.logaddexp(0, x * [0, 1, 1, 1, 99])),
    "softsign": Case(ops.softsign, lambda x: x / (1 + abs(x))),
    "gelu": Case(lambda x: ops.gelu(x, approximate=False), lambda x: x * special.ndtr(x)),
    "softmax": Case(ops.softmax, lambda x: special.softmax(x, -1)),
    "log_softmax": Case(lambda x: ops.log_softmax(x, 0), lambda x: special.log_softmax(x, 0)),
    "one_hot": Case(lambda x: ops.one_hot(x, 9), lambda x: np.eye(9)[x], low=0, kind="int32"),
    "maxout": Case(lambda x: ops.maxout(x, 4), lambda x: x.reshape(3, 4, 5).max(-1), [(3, 20)]),
    "reshape": same_name("reshape", (-1, 3)),
    "reshape-transposed": Case(lambda x: ops.reshape(x.T * 2, (3, 5)), lambda x: (x.T * 2).reshape(3, 5)),
    "transpose-blocks": same_name("transpose", (0, 2, 1), shapes=[(2, 19, 17)]),
    "moveaxis": same_name("moveaxis", 0, -1, shapes=[(2, 3, 4)]),
    "swapaxes": same_name("swapaxes", 0, 1, shapes=[(2, 3, 4)]),
    "expand_dims": same_name("expand_dims", (0, -1)),
    "squeeze": same_name("squeeze", shapes=[(3, 1, 2)]),
    "broadcast_to": same_name("broadcast_to", (2, 3, 4), shapes=[(3, 1)]),
    "tile": same_name("tile", (2, 1, 3)),
    "concatenate": Case(
        lambda *xs: ops.concatenate(xs, 1), lambda *xs: np.concatenate(xs, 1), [(3, 2), (3, 0), (3, 9)]
    ),
    "concatenate-rows": Case(lambda x: ops.concatenate([x, x * x]) * 2, lambda x: np.concatenate([x, x * x]) * 2),
    "stack": Case(lambda x: ops.stack([x, -x], -1), lambda x: np.stack([x, -x], -1)),
    "split": same_name("split", 5, 1),
    "split-at": same_name("split", [1, 3], 1),
    "unstack": Case(lambda x: ops.unstack(x, axis=1), lambda x: list(x.T)),
    "pad": same_name("pad", ((1, 0), (2, 3))),
    "pad-value": same_name("pad", 1, constant_values=7),
    "slice": Case(lambda x: ops.slice(x, (1, 2), (-1, 2)), lambda x: x[1:, 2:4]),
    **{
        f"get_item-{index}": Case(lambda x, k=key: ops.get_item(x, k), lambda x, k=key: x[k], [(3, 4, 5)])
        for index, key in enumerate(
            [
                np.s_[-1],
                np.s_[1:, ::-1],
                np.s_[..., None, 1::2],
                np.s_[:9, 3:0:-2],
                np.s_[2:1],
                np.s_[::-2],
                np.s_[:, INDICES],
                np.s_[0, :, INDICES],
            ]
        )
    },
    **{f"take-{axis}": same_name("take", INDICES, axis) for axis in (None, 0, 1)},
    "take-scalar": same_name("take", 1, 1),
    "take_along_axis": same_name("take_along_axis", ALONG, 1),
    **{
        f"matmul-{a}-{b}": same_name("matmul", shapes=[a, b])
        for a, b in [
            ((13, 7), (7, 21)),
            ((5, 1), (1, 6)),
            ((4, 9), (9, 1)),
            ((7,), (7,)),
            ((3, 0), (0, 5)),
            ((2, 3, 4), (4, 5)),
            ((2, 1, 3, 4), (3, 4, 5)),
            ((4,), (2, 4, 5)),
        ]
    },
    "matmul-int": Case(ops.matmul, np.matmul, [(3, 4), (4, 5)], kind="int32"),
    "dot": same_name("dot", shapes=[(2, 3), (4, 3, 5)]),
    "tensordot": same_name("tensordot", ([0, 2], [1, 0]), shapes=[(2, 3, 4), (4, 2, 5)]),
    **{
        f"einsum-{text}": Case(partial(ops.einsum, text), partial(np.einsum, text), shapes)
        for text, *shapes in [
            ("bqhd,bkhd->bhqk", (2, 3, 2, 4), (2, 5, 2, 4)),
            ("de,btd->bte", (4, 5), (2, 3, 4)),
            ("bhd,hde->bhe", (3, 2, 4), (2, 4, 5)),
            ("...ji, ...kj", (2, 1, 4, 3), (3, 5, 4)),
            ("ab,cd,bc,->da", (2, 3), (4, 5), (3, 4), ()),
            ("ijiki,j->ki", (3, 2, 3, 4, 3), (1,)),
            ("ii", (3, 3)),
            ("ab,ab,c->a", (3, 4), (3, 4), (2,)),
        ]
    },
    **{f"{name}-{k}": same_name(name, k, shapes=[(2, 3, 5)]) for name in ("tril", "triu") for k in (-1, 1)},
    **{f"repeat-{args}": same_name("repeat", *args) for args in [(2,), (3, 0), ([2, 0, 1, 1, 3], -1)]},
    **{
        name: Case(lambda x, n=name: getattr(ops, n)(x / 2.5), lambda x, n=name: getattr(np, n)(x / 2.5))
        for name in ("tan", "arcsin", "arccos", "arctan")
    },
    "linspace": Case(lambda a, b: ops.linspace(a, b, 4, axis=1), partial(np.linspace, num=4, axis=1), PAIR),
    "linspace-rows": Case(lambda x: x.T * ops.linspace(1, 2, x.shape[0]), lambda x: x.T * [1, 1.5, 2]),
    "meshgrid": same_name("meshgrid", shapes=[(3,), (2,), (4,)]),
    "top_k": Case(lambda x: ops.top_k(x, 2), lambda x: (-np.sort(-x)[:, :2], np.argsort(-x)[:, :2])),
    "roll": same_name("roll", (1, -7), (0, 1)),
    "norm": Case(lambda x: ops.norm(x, 3, 1), lambda x: np.linalg.norm(x, 3, 1)),
    "normalize": Case(ops.normalize, lambda x: x / np.linalg.norm(x, axis=1, keepdims=True)),
    "max-initial": same_name("max", 0, initial=0.5),
    **{f"pad-{mode}": same_name("pad", ((2, 7), (1, 0)), mode) for mode in ("reflect", "symmetric")},
    "where-alone": Case(ops.where, np.where, kind="bool"),
    "slice-moving": Case(lambda x: ops.slice(x, (traced(x, 1), traced(x, 2)), (2, 2)), lambda x: x[1:, 2:4]),
    "slice_update": Case(
        lambda x, y: ops.slice_update(x, (1, traced(x, 2)), y),
        lambda x, y: written(x, np.s_[1:, 2:4], y),
        [(3, 5), (2, 2)],
    ),
    **{
        f"scatter_update-{how}": Case(
            lambda x, y, how=how: ops.scatter_update(x, INDICES % 3 * traced(x, 1), y, how),
            lambda x, y, how=how: written(x, tuple(INDICES.T), y, how),
            [(3, 3, 2), (2, 2)],
        )
        for how in (None, "add")
    },
    "segment_sum": Case(
        lambda x: ops.segment_sum(x, [2, 0, 2], 4), lambda x: written(np.zeros((4, 5)), [2, 0, 2], x, add=True)
    ),
    "segment_sum-rows": Case(
        lambda x: ops.segment_sum(x, ops.arange(x.shape[0]) - 1, x.shape[0]), lambda x: np.pad(x[1:], [(0, 1), (0, 0)])
    ),
    "dot_product_attention": Case(
        partial(ops.dot_product_attention, is_causal=True), attention, [(2, 3, 2, 4), (2, 5, 1, 4), (2, 5, 1, 3)]
    ),
    "binary_crossentropy": Case(
        lambda x: ops.binary_crossentropy(x > 0, ops.sigmoid(x)), lambda x: -special.log_expit(abs(x))
    ),
    "categorical_crossentropy": Case(
        lambda x: ops.categorical_crossentropy(x * x, x, True), lambda x: -np.sum(x * x * special.log_softmax(x, 1), 1)
    ),
    "sparse_categorical_crossentropy": Case(
        lambda x: ops.sparse_categorical_crossentropy(ops.argmin(x, 1), ops.softmax(x)),
        lambda x: -special.log_softmax(x, 1).min(1),
    ),
    "conv": Case(ops.conv, conv, [(2, 5, 6, 2), (3, 2, 2, 5)]),
    "conv-strided": Case(
        lambda x, k: ops.conv(x, k, 2, "same"),
        lambda x, k: conv(x, k, 2, pad=[(1, 1), (0, 1)]),
        [(2, 5, 6, 2), (3, 3, 2, 4)],
    ),
    "conv-dilated-grouped": Case(
        lambda x, k: ops.conv(x, k, dilation_rate=2), lambda x, k: conv(x, k, dilation=2), [(2, 5, 4, 4), (2, 2, 2, 6)]
    ),
    "conv_transpose": Case(
        lambda x, k: ops.conv_transpose(x, k, 2), lambda x, k: conv_transpose(x, k, 2), [(2, 4, 3), (3, 5, 3)]
    ),
    "conv_transpose-same-first": Case(
        lambda x, k: ops.conv_transpose(x, k, 2, "same", data_format="channels_first"),
        lambda x, k: conv_transpose(x.swapaxes(1, 2), k, 2)[:, 1:-1].swapaxes(1, 2),
        [(2, 3, 4), (4, 2, 3)],
    ),
    "depthwise_conv": Case(ops.depthwise_conv, depthwise_conv, [(2, 4, 5, 3), (2, 3, 3, 2)]),
    "separable_conv-first": Case(
        lambda x, k, mix: ops.separable_conv(x, k, mix, data_format="channels_first"),
        lambda x, k, mix: np.moveaxis(depthwise_conv(np.moveaxis(x, 1, -1), k) @ mix[0, 0], -1, 1),
        [(2, 3, 4, 4), (2, 2, 3, 1), (1, 1, 3, 2)],
    ),
    **{
        f"{name}-{args}": Case(
            lambda x, n=name, a=args: getattr(ops, n)(x, *a),
            lambda x, r=combine, a=args, p=pad: pool(r, x, *a[:2], p),
            [(2, 5, 4, 3)],
        )
        for name, combine in [("max_pool", np.nanmax), ("average_pool", np.nanmean)]
        for args, pad in [((2, 2), [(0, 0), (0, 0)]), ((3, 2, "same"), [(1, 1), (0, 1)])]
    },
    "max_pool-int-first": Case(
        lambda x: ops.max_pool(x, 2, None, "same", "channels_first"),
        lambda x: np.maximum.reduceat(x, [0, 2, 4], -1),
        [(4, 3, 5)],
        kind="int8",
    ),
    "set_diag-wide": Case(ops.set_diag, set_diag, [(2, 3, 4), (2, 3)]),
    "set_diag-tall": Case(ops.set_diag, set_diag, [(2, 4, 3), (2, 3)]),
    "scan": Case(scanned, recurrence, [(4, 2, 3), (3, 3)]),
    "scan-reverse": Case(lambda x, w: scanned(x, w, True), lambda x, w: recurrence(x, w, True), [(4, 2, 3), (3, 3)]),
    "scan-empty": Case(scanned, recurrence, [(0, 2, 3), (3, 3)]),
    "scan-nested": Case(nested_scan, nested_loops),
    "scan-swap": Case(
        lambda a, b: ops.scan(lambda c, _: ((c[1].T, c[0] * 2), None), (a, b), length=2)[0],
        lambda a, b: (2 * a.T, 2 * b.T),
        [(3, 3)] * 2,
    ),
    "scan-evaluated": Case(
        lambda x: ops.scan(lambda c, r: (c + ops.sin(r), c), x[0], x)[0], lambda x: x[0] + np.sin(x).sum(0)
    ),
    "arange": Case(lambda x: x.T + ops.arange(ops.shape(x)[0]), lambda x: x.T + np.arange(3)),
    "eye": Case(lambda x: x * ops.eye(*x.shape, k=1), lambda x: x * np.eye(3, 5, 1)),
    "size": Case(lambda x: x * ops.size(x) + ops.ndim(x), lambda x: x * 15 + 2),
    "full": Case(lambda x: ops.full(x.shape, 3) * ops.ones(5) + ops.zeros(()) + x, lambda x: x + 3),
    "full_like": same_name("full_like", 4),
    "windowing": Case(
        lambda n: (ops.batch_indices_after_windowing(n, 3), ops.batch_sizes_after_windowing(n, 3)),
        lambda n: (windows(n), windows(n) @ [0, -1, 1]),
        [(5,)],
        low=0,
        kind="int32",
    ),
    **{
        f"average_shifted_histogram-{args}": Case(
            lambda x, a=args: ops.average_shifted_histogram(x, *a), lambda x, a=args: shifted_histogram(x, *a), [(23,)]
        )
        for args in [(5, 1), (7, 4)]
    },
    "top_kth": Case(lambda x: ops.top_kth(x, 2), lambda x: np.sort(x)[:, -2:-1], kind="int8"),
    "top_kth-distinct": Case(
        lambda x: ops.top_kth(x, 6, True), lambda x: np.array([np.unique(r)[-6:-5] for r in x]), [(3, 20)], kind="int32"
    ),
    "matmul_chain": Case(ops.matmul_chain, partial(reduce, np.matmul), [(4, 2, 3, 3)]),
    "simplex_integral": Case(ops.simplex_integral, simplex_integral, [(3, 2, 4)]),
    "gini_impurity": Case(
        lambda n: ops.gini_impurity(n, 0.5),
        lambda n: 1 - np.sum(((n + 0.5) / (n + 0.5).sum(1, keepdims=True)) ** 2, 1),
        low=0,
        kind="int32",
    ),
    "variance_impurity": Case(
        lambda y: ops.variance_impurity(ops.full(y.shape[:1], 5), ops.sum(y, 1), ops.sum(y * y, 1)),
        lambda y: y.var(1).sum(1),
        [(3, 5, 2)],
        kind="int32",
    ),
    "average_impurity": Case(lambda x: ops.average_impurity(x, x > 0), lambda x: x[x > 0].mean(), kind="int32"),
    "reorder_indices_by_phi": Case(
        lambda boxes, anchor: ops.reorder_indices_by_phi(anchor, boxes),
        lambda boxes, anchor: clockwise(anchor, boxes),
        [(30, 4), (2,)],
    ),
    "repeat-moving": Case(
        lambda x: ops.repeat(x, traced(x, [2, 0, 3]), 0), lambda x: x.repeat([2, 0, 3], 0), ragged=True
    ),
    "repeat-moving-one": Case(lambda x: ops.repeat(x, traced(x, 2), 1), lambda x: x.repeat(2, 1), ragged=True),
    "ragged_range": Case(
        lambda x: ops.ragged_range(x, traced(x, [2, 0, 3])),
        lambda x: x[[0, 0, 2, 2, 2]] + [0, 1, 0, 1, 2],
        [(3,)],
        ragged=True,
    ),
    **{
        f"map_reduce_sum-{method}": Case(
            lambda x, w, m=method: ops.map_reduce_sum(lambda row: ops.tanh(row @ w), x, m),
            lambda x, w: np.tanh(x @ w).sum(0),
            [(4, 3), (3, 2)],
        )
        for method in ("fold", "map", "vmap", "unstack")
    },
    "edge_indices": Case(ops.edge_indices, np.nonzero, [(6, 6)], kind="bool"),
    "invert_permutation": Case(lambda x: ops.invert_permutation(ops.argsort(x)), lambda x: x.argsort().argsort()),
    "flatten_outer_dims": Case(ops.flatten_outer_dims, lambda x: x.reshape(6, 4), [(2, 3, 4)]),
    **{
        name: Case(
            lambda x, n=name: ops.view_as_real(getattr(ops, n)(ops.view_as_complex(x)) * ops.view_as_complex([1, 2])),
            lambda x, n=name: (getattr(np, n)(x @ [[1], [1j]]) * (1 + 2j)).view("float64"),
            [(3, 2)],
        )
        for name in ("real", "imag", "conj", "conjugate")
    },
    "hmm_log_prob": Case(ops.hmm_log_prob, over_all_paths, [(3,), (3, 3), (4, 3)]),
    "wpe_filter": Case(partial(ops.wpe_filter, delay=1), dereverberated, [(2, 6), (3, 2, 2)]),
    "permutohedral_blur": Case(
        lambda x: ops.permutohedral_blur(ops.pad(x, [(1, 1), (0, 0)]), NEIGHBORS),
        lambda x: blurred(np.pad(x, [(1, 1), (0, 0)])),
    ),
    "sparse_from_features": Case(from_features, lambda x: np.array([[x[1], 9, x[0]], [9, x[2], 9]]), [(3,)]),
}
