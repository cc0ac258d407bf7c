"""Sizes and scalar expressions as CUDA C."""

import struct
from collections.abc import Iterable, Mapping

from lamella.core.compiler.kernel import Axes, Buffer, Kernel, reduced
from lamella.core.dims import Quotient, Size, terms
from lamella.core.dtypes import INTEGERS, ITEMSIZE, is_float
from lamella.core.scalar import Scalar, walk

PRELUDE = """
template <class To, class From> __device__ inline To bits_as(From x) { union { From a; To b; } u = {x}; return u.b; }
typedef signed char int8; typedef short int16; typedef int int32; typedef long long int64;
typedef unsigned char uint8; typedef unsigned short uint16; typedef unsigned uint32; typedef unsigned long long uint64;
typedef float float32; typedef double float64;
__device__ inline Index quotient(Index a, Index b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }
template <class T> __device__ void add_at(T* to, T value) {
    if constexpr (sizeof(T) >= 4) atomicAdd(to, value);
    else {  // narrow integers have no atomic addition, so the word around them is swapped
        uint32* word = (uint32*)((uint64)to & ~3ULL);
        const uint32 shift = (uint64)to % 4 * 8, mask = ((1u << 8 * sizeof(T)) - 1) << shift;
        for (uint32 old = 0, seen;; old = seen)
            if ((seen = atomicCAS(word, old, (old & ~mask) | ((old + ((uint32)value << shift)) & mask))) == old) break;
    }
}
__device__ inline void add_at(int64* to, int64 value) { atomicAdd((uint64*)to, (uint64)value); }
__device__ inline void add_at(bool* to, bool value) { if (value) *to = true; }
"""

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "=="}
_OPERATORS |= {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_FUNCTIONS = {"abs": "fabs", "power": "pow"}  # the others have the same name in C


def formula(size: Size) -> str:
    def factor(name: str) -> str:
        return f"quotient({', '.join(map(formula, name.parts))})" if isinstance(name, Quotient) else name

    parts = ("*".join([str(count), *map(factor, factors)]) for factors, count in sorted(terms(size).items()))
    return f"({' + '.join(parts)})"


def unravel(flat: str, axes: Axes) -> str:
    """Defines each axis's position from a flat index."""
    rest, lines = flat, []
    for number, (axis, extent) in reversed(list(enumerate(axes.items()))):
        lines.append(f"const Index {axis} = {rest}{f' % {formula(extent)}' if number else ''};")
        rest = f"{rest} / {formula(extent)}"
    return " ".join(lines)


class Expressions:
    """Writes statements, each of which defines one variable."""

    def __init__(self, pointers: Mapping[Buffer, str]) -> None:
        self.pointers = pointers

    def define(self, roots: Iterable[Scalar], known: Mapping[Scalar, str] = {}) -> tuple[str, dict[Scalar, str]]:
        """The statements that compute the expressions, and the name of each."""
        names, lines = dict(known), []
        for x in walk(roots):
            if x not in names:
                names[x] = f"v{len(names)}"
                lines.append(f"const {x.dtype} {names[x]} = {self._render(x, [names[arg] for arg in x.args])};")
        return "\n".join(lines), names

    def element(self, x: Scalar, args: list[str]) -> str:
        return f"{self.pointers[x.data.buffer]}[{' + '.join([formula(x.data.offset), *args])}]"

    def _render(self, x: Scalar, args: list[str]) -> str:
        if x.kind in ("add", "sub", "mul", "neg") and x.dtype in INTEGERS:  # signed overflow must wrap
            args = [f"(uint{max(8 * ITEMSIZE[x.dtype], 32)}){arg}" for arg in args]
        match x.kind:
            case "constant" if is_float(x.dtype):
                return f"__longlong_as_double(0x{struct.pack('>d', x.data).hex()}ULL)"
            case "constant":
                return f"({x.dtype}){int(x.data) % 2**64}ULL"
            case "size":
                return formula(x.data)
            case "load":
                return self.element(x, args)
            case "neg":
                return f"-{args[0]}"
            case "cast":
                return f"({x.dtype}){args[0]}"
            case "bitcast":
                return f"bits_as<{x.dtype}>({args[0]})"
            case "select":
                return "{} ? {} : {}".format(*args)
            case kind if kind in _OPERATORS:
                return f"({x.dtype})({args[0]} {_OPERATORS[kind]} {args[1]})"
        return f"{_FUNCTIONS.get(x.kind, x.kind)}({', '.join(args)})"

    def value(self, x: Scalar, known: Mapping[Scalar, str] = {}) -> str:
        """One expression, with its statements inside a lambda."""
        lines, names = self.define([x], known)
        return f"[&] {{ {lines} return {names[x]}; }}()"

    def epilogue(self, kernel: Kernel, total: str) -> str:
        """The stores and the checks at one point, given the result of its fold."""
        if kernel.scatters:  # it adds to what is there, and points may collide
            ((target, added),) = kernel.stores.items()
            lines, names = self.define([*target.args, added.args[1]])
            return f"{lines}\nadd_at(&{self.element(target, [names[target.args[0]]])}, {names[added.args[1]]});"
        lines, names = self.define(kernel.results, {reduced(kernel.body.dtype): total} if kernel.body else {})
        stores = [f"{self.element(target, [])} = {names[value]};" for target, value in kernel.stores.items()]
        return "\n".join([lines, *stores, *(f"if (!{names[ok]}) frame[FAILED] = 1;" for ok in kernel.checks)])
