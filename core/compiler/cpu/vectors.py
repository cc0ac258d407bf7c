"""Scalar expressions rendered on explicit vectors.

A vector is as wide as the lanes that exist, so a loop's tail is a narrower vector and nothing is
read or written out of bounds.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lamella.core.compiler.cpu.builder import Builder
from lamella.core.compiler.kernel import Buffer, offset_of, stride, whole_lines
from lamella.core.device import CACHE_LINE
from lamella.core.dims import Size, substitute
from lamella.core.dtypes import ITEMSIZE, is_float
from lamella.core.scalar import Scalar
from lamella.core.tree import topological

WIDEST_GAP = 6
"""Elements up to this far apart are loaded with all between them, and shuffled."""

# kind: the instruction for floats, signed integers and unsigned ones
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    **{kind: ("", kind, kind) for kind in ("and", "or", "xor")},
}
_INTRINSICS = {"sqrt": "sqrt", "floor": "floor", "rint": "rint", "abs": "fabs", "fma": "fmuladd"}


def _family(dtype: str) -> int:
    return 0 if is_float(dtype) else 1 if dtype.startswith("int") else 2


def _bits(dtype: str) -> int:
    return 1 if dtype == "bool" else 8 * ITEMSIZE[dtype]


def llvm_type(dtype: str, lanes: int = 1) -> str:
    element = {"float32": "float", "float64": "double"}.get(dtype, f"i{_bits(dtype)}")
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _in_memory(dtype: str) -> str:
    return "uint8" if dtype == "bool" else dtype


class Value(NamedTuple):
    """A register or a constant. One with a single lane holds for all lanes."""

    name: str
    dtype: str
    lanes: int = 1

    @property
    def type(self) -> str:
        return llvm_type(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


@dataclass
class Cell:
    """The points of a kernel that one vector covers: `point`, moved by each lane's `steps` along some axes."""

    point: dict[str, Size]
    steps: dict[str, Sequence[int]] = field(default_factory=dict)
    known: dict[Scalar, Value] = field(default_factory=dict)

    @property
    def lanes(self) -> int:
        return max(map(len, self.steps.values()), default=1)

    def at(self, point: dict[str, Size]) -> "Cell":
        return Cell(self.point | point, self.steps)

    def offsets(self, x: Scalar) -> tuple[Size, list[Any]]:
        """The formula in `x` at `point`, and what each lane adds to it: one number, if all add the same."""
        gaps: list[Size] = [0] * self.lanes
        for axis, steps in self.steps.items():
            if (apart := stride(x, axis)) != 0:
                gaps = [gap + step * apart for gap, step in zip(gaps, steps, strict=True)]
        return substitute(offset_of(x), self.point), gaps if any(gap != gaps[0] for gap in gaps) else gaps[:1]


def _are_constant(gaps: Sequence[Size]) -> bool:
    return all(isinstance(gap, int) for gap in gaps)


class Vectors(Builder):
    """A builder that knows expressions. `pointers` names the buffers, of which `written` may change."""

    def __init__(self, pointers: dict[Buffer, str], written: set[Buffer]) -> None:
        super().__init__()
        self.pointers, self.written = pointers, written
        self.workspaces: list[Size] = []
        self.limits: dict[str, Size] = {}
        self._held: Size = 0

    @contextmanager
    def holding(self, *arrays: tuple[str, Size]) -> Iterator[list[Buffer]]:
        """Like `scratch`, but other buffers made within the block lie after these."""
        before, buffers = self._held, self.scratch(*arrays)
        self._held = self.workspaces[-1]
        yield buffers
        self._held = before

    def scratch(self, *arrays: tuple[str, Size]) -> list[Buffer]:
        """Buffers of (dtype, size) in the thread's workspace, in place of any before. Sizes count at their `limits`."""
        buffers, end = [Buffer(dtype, substitute(size, self.limits)) for dtype, size in arrays], self._held
        for buffer in buffers:
            self.pointers[buffer] = self.pointer("i8", "%workspace", end)
            end += whole_lines(buffer.bytes)
        self.written.update(buffers)
        self.workspaces.append(end)
        return buffers

    def value(self, root: Scalar, cell: Cell) -> Value:
        for x in topological([root], lambda x: () if x in cell.known else x.args):
            if x not in cell.known:
                cell.known[x] = self._render(x, [cell.known[arg] for arg in x.args], cell)
        return cell.known[root]

    def _render(self, x: Scalar, args: list[Value], cell: Cell) -> Value:
        if x.kind == "constant":
            return self.constant(x.data, x.dtype)
        if x.kind == "size":
            offset, gaps = cell.offsets(x)
            if len(gaps) == 1 or not _are_constant(gaps):
                return self.assemble([Value(self.size(offset + gap), "int64") for gap in gaps])
            added = Value(f"<{', '.join(f'i64 {gap}' for gap in gaps)}>", "int64", len(gaps))
            return self.apply("add", "int64", Value(self.size(offset), "int64"), added)
        if x.kind == "load":
            return self.load(x.data.buffer, *cell.offsets(x), *args)
        return self.apply(x.kind, x.dtype, *args)

    def constant(self, number: float, dtype: str) -> Value:
        return Value(f"0x{struct.pack('>d', number).hex()}" if is_float(dtype) else str(int(number)), dtype)

    def apply(self, kind: str, dtype: str, *args: Value) -> Value:
        """One operation, with a result of `dtype`."""
        lanes = max(arg.lanes for arg in args)
        a, *rest = (self.spread(arg, lanes) for arg in args)
        result = llvm_type(dtype, lanes)
        if kind in _INSTRUCTIONS:
            instruction = f"{_INSTRUCTIONS[kind][_family(a.dtype)]} {a}, {rest[0].name}"
        elif kind in _INTRINSICS:
            function = f"llvm.{_INTRINSICS[kind]}.{f'v{lanes}' * (lanes > 1)}f{_bits(dtype)}"
            instruction = self.call(result, function, *((x.type, x.name) for x in (a, *rest)))
        elif kind == "neg":
            instruction = f"fneg {a}" if is_float(dtype) else f"sub {result} zeroinitializer, {a.name}"
        elif kind == "select":
            instruction = f"select {a}, {rest[0]}, {rest[1]}"
        elif kind == "cast" and is_float(a.dtype) and not is_float(dtype):  # any integer will do for NaN
            converted = self.pure(f"{('', 'fptosi', 'fptoui')[_family(dtype)]} {a} to {result}")
            instruction = f"freeze {result} {converted}"
        else:
            instruction = f"{'bitcast' if kind == 'bitcast' else _conversion(a.dtype, dtype)} {a} to {result}"
        return Value(self.pure(instruction), dtype, lanes)

    def spread(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if not value.name.startswith("%"):
            return Value(f"splat ({value})", value.dtype, lanes)
        kind = llvm_type(value.dtype, lanes)
        return self.shuffle(
            Value(self.pure(f"insertelement {kind} poison, {value}, i32 0"), value.dtype, lanes), None, [0] * lanes
        )

    def shuffle(self, a: Value, b: Value | None, picks: Sequence[int]) -> Value:
        """The lanes `picks` of `a` followed by `b`."""
        if len(picks) == 1:
            return Value(self.pure(f"extractelement {a}, i32 {picks[0]}"), a.dtype) if a.lanes > 1 else a
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return Value(self.pure(f"shufflevector {a}, {b or f'{a.type} poison'}, {mask}"), a.dtype, len(picks))

    def assemble(self, parts: Sequence[Value]) -> Value:
        """A vector from its lanes."""
        vector = Value("poison", parts[0].dtype, len(parts))
        for lane, part in enumerate(parts):
            vector = self.with_lane(vector, lane, part)
        return vector

    def with_lane(self, vector: Value, lane: Size, value: Value) -> Value:
        if vector.lanes == 1:
            return value
        return vector._replace(name=self.pure(f"insertelement {vector}, {value}, i64 {self.size(lane)}"))

    def transposed(self, rows: list[Value]) -> list[Value]:
        """The columns of a square block, by swapping ever smaller blocks across the diagonal."""
        width, rows = len(rows), list(rows)
        for block in (1 << power for power in range(width.bit_length() - 1)):
            low = [lane + (width - block if lane & block else 0) for lane in range(width)]
            for upper in (row for row in range(width) if not row & block):
                a, b = rows[upper], rows[upper + block]
                rows[upper], rows[upper + block] = self.shuffle(a, b, low), self.shuffle(a, b, [n + block for n in low])
        return rows

    def _addresses(self, buffer: Buffer, offsets: list[Size], extra: Value | None) -> list[str]:
        kind = llvm_type(_in_memory(buffer.dtype))
        if extra is None:
            return [self.pointer(kind, self.pointers[buffer], offset) for offset in offsets]
        lanes = max(len(offsets), extra.lanes)
        bases = [
            self.pure(f"getelementptr {kind}, ptr {self.pointers[buffer]}, {self.shuffle(extra, None, [n])}")
            for n in range(lanes)
        ]
        return [self.pointer(kind, base, offsets[lane % len(offsets)]) for lane, base in enumerate(bases)]

    def load(self, buffer: Buffer, offset: Size, gaps: Sequence[Any] = (0,), extra: Value | None = None) -> Value:
        """One element for each lane, at `offset` plus its gap plus the computed `extra`."""
        dtype, regular = _in_memory(buffer.dtype), _are_constant(gaps) and (extra is None or extra.lanes == 1)

        def read(address: str, lanes: int) -> Value:
            instruction = f"load {llvm_type(dtype, lanes)}, ptr {address}, align {ITEMSIZE[dtype]}"
            name = (
                self.new(instruction) if buffer in self.written else self.pure(f"{instruction}, !invariant.load !{{}}")
            )
            return Value(name, dtype, lanes)

        if regular and (span := max(gaps) - min(gaps) + 1) <= WIDEST_GAP * len(gaps):
            value = read(self._addresses(buffer, [offset + min(gaps)], extra)[0], span)
            if list(gaps) != list(range(span)):
                value = self.shuffle(value, None, [gap - min(gaps) for gap in gaps])
        else:
            addresses = self._addresses(buffer, [offset + gap for gap in gaps], extra)
            value = self.assemble([read(address, 1) for address in addresses])
        if buffer.dtype == "bool":
            return Value(self.pure(f"icmp ne {value}, zeroinitializer"), "bool", value.lanes)
        return value

    def line(self, dtype: str) -> int:
        """Elements in a cache line."""
        return CACHE_LINE // ITEMSIZE[dtype]

    def prefetch(self, x: Scalar, point: dict[str, Size]) -> None:
        """Starts fetching the cache line of an element, which need not exist."""
        buffer = x.data.buffer
        offset = self.size(substitute(x.data.offset, point) * ITEMSIZE[buffer.dtype])
        address = self.pure(f"getelementptr i8, ptr {self.pointers[buffer]}, i64 {offset}")
        hints = int(buffer in self.written), 2, 1  # for writing; into the second-level cache; data
        self.do(self.call("void", "llvm.prefetch.p0", ("ptr", address), *(("i32", str(hint)) for hint in hints)))

    def store(self, target: Scalar, cell: Cell, value: Value) -> None:
        buffer, (offset, gaps) = target.data.buffer, cell.offsets(target)
        extra = self.value(target.args[0], cell) if target.args else None
        value = self.spread(self.apply("cast", "uint8", value) if value.dtype == "bool" else value, cell.lanes)
        if gaps == list(range(cell.lanes)) and (extra is None or extra.lanes == 1):
            parts, offsets = [value], [offset]
        else:
            parts, offsets = [self.shuffle(value, None, [n]) for n in range(cell.lanes)], [offset + gap for gap in gaps]
        for part, address in zip(parts, self._addresses(buffer, offsets, extra), strict=True):
            self.do(f"store {part}, ptr {address}, align {ITEMSIZE[part.dtype]}")


def _conversion(source: str, target: str) -> str:
    if is_float(source):
        return "fpext" if _bits(target) > _bits(source) else "fptrunc"
    if is_float(target):
        return ("", "sitofp", "uitofp")[_family(source)]
    if _bits(target) == _bits(source):
        return "bitcast"
    return "trunc" if _bits(target) < _bits(source) else ("", "sext", "zext")[_family(source)]


class Accumulator:
    """A vector that changes inside a loop. It lives on the stack until LLVM moves it to a register."""

    def __init__(self, code: Vectors, first: Value, lanes: int) -> None:
        self.code, self.like = code, Value("", first.dtype, lanes)
        self.address = code.stack(self.like.type)
        self.set(first)

    def get(self) -> Value:
        return self.like._replace(name=self.code.new(f"load {self.like.type}, ptr {self.address}"))

    def set(self, value: Value) -> None:
        self.code.do(f"store {self.code.spread(value, self.like.lanes)}, ptr {self.address}")
