"""Writes one LLVM function as text: instructions, integer formulas, loops and branches."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from lamella.core.dims import Dim, Quotient, Size, symbol, terms


class Builder:
    """The symbol `n` in a formula is the i64 register `%n`.

    Attributes:
        free: The symbols that were used and never defined here, for the caller to supply.
        declarations: The intrinsics that were called.
    """

    def __init__(self) -> None:
        self.free: dict[str, None] = {}
        self.declarations: set[str] = set()
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._defined: set[str] = set()
        self._known: dict[str, str] = {}
        self._count = 0

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def new(self, instruction: str) -> str:
        """Emits an instruction, and returns its register."""
        register = f"%{self.name()}"
        self.do(f"{register} = {instruction}")
        return register

    def pure(self, instruction: str) -> str:
        """Like `new`, but reuses the same instruction if it has been emitted on the way here."""
        if instruction not in self._known:
            self._known[instruction] = self.new(instruction)
        return self._known[instruction]

    def name(self) -> str:
        self._count += 1
        self._defined.add(f"v{self._count}")
        return f"v{self._count}"

    def stack(self, kind: str) -> str:
        register = f"%{self.name()}"
        self._entry.append(f"{register} = alloca {kind}, align 64")
        return register

    def call(self, result: str, function: str, *arguments: tuple[str, str]) -> str:
        """The instruction that calls an intrinsic on (type, value) pairs."""
        self.declarations.add(f"declare {result} @{function}({', '.join(kind for kind, _ in arguments)})")
        return f"call {result} @{function}({', '.join(f'{kind} {value}' for kind, value in arguments)})"

    def size(self, size: Size) -> str:
        """The value of a formula."""
        total = None
        for factors, count in sorted(terms(size).items(), key=lambda term: (not term[0], term[0])):
            term, *rest = [*map(self._factor, factors), *([str(count)] if count != 1 or not factors else [])]
            for factor in rest:
                term = self.pure(f"mul nsw i64 {term}, {factor}")
            total = term if total is None else self.pure(f"add nsw i64 {total}, {term}")
        assert total
        return total

    def _factor(self, factor: str) -> str:
        if isinstance(factor, Quotient):
            a, b = map(self.size, factor.parts)
            rest = self.pure(f"srem i64 {a}, {b}")
            rounded_up = self.pure(f"icmp slt i64 {self.pure(f'mul i64 {rest}, {b}')}, 0")
            return self.pure(f"sub i64 {self.pure(f'sdiv i64 {a}, {b}')}, {self.pure(f'zext i1 {rounded_up} to i64')}")
        if factor not in self._defined:
            self.free[factor] = None
        return f"%{factor}"

    def integer(self, operation: str, a: Size, b: Size) -> Dim:
        """An instruction such as `udiv` on two formulas, as a symbol."""
        return symbol(self.pure(f"{operation} i64 {self.size(a)}, {self.size(b)}")[1:])

    def compare(self, relation: str, a: Size, b: Size) -> str:
        return self.pure(f"icmp {relation} i64 {self.size(a)}, {self.size(b)}")

    def choose(self, condition: str, a: Size, b: Size) -> Dim:
        return symbol(self.pure(f"select i1 {condition}, i64 {self.size(a)}, i64 {self.size(b)}")[1:])

    def smaller(self, a: Size, b: Size) -> Dim:
        return self.choose(self.compare("slt", a, b), a, b)

    def larger(self, a: Size, b: Size) -> Dim:
        return self.choose(self.compare("sgt", a, b), a, b)

    def pointer(self, kind: str, base: str, offset: Size) -> str:
        """`base + offset`, with the constant part last, where it becomes a displacement."""
        displacement = terms(offset).get((), 0)
        for part in offset - displacement, displacement:
            if part != 0:
                base = self.pure(f"getelementptr {kind}, ptr {base}, i64 {self.size(part)}")
        return base

    @contextmanager
    def _scope(self) -> Iterator[None]:
        outer = self._known.copy()
        yield
        self._known = outer

    @contextmanager
    def loop(self, start: Size, stop: Size, step: Size = 1) -> Iterator[Size]:
        """Runs the block for each value of `range(start, stop, step)`."""
        if isinstance(span := stop - start, int) and isinstance(step, int) and 0 < span <= step:
            yield start
            return
        first, last, stride, i = self.size(start), self.size(stop), self.size(step), self.name()
        self.do(f"br i1 {self.compare('slt', start, stop)}, label %{i}.enter, label %{i}.end")
        self.do(f"{i}.enter:\nbr label %{i}.body\n{i}.body:")
        self.do(f"%{i} = phi i64 [{first}, %{i}.enter], [%{i}.next, %{i}.again]")
        with self._scope():
            yield symbol(i)
        self.do(f"br label %{i}.again\n{i}.again:\n%{i}.next = add nsw i64 %{i}, {stride}")
        self.do(f"br i1 {self.new(f'icmp slt i64 %{i}.next, {last}')}, label %{i}.body, label %{i}.end\n{i}.end:")

    def break_unless(self, condition: str, counter: Size) -> None:
        """Leaves the loop that yielded `counter`."""
        label = self.name()
        self.do(f"br i1 {condition}, label %{label}.on, label %{counter}.end\n{label}.on:")

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        label = self.name()
        self.do(f"br i1 {condition}, label %{label}.then, label %{label}.end\n{label}.then:")
        with self._scope():
            yield
        self.do(f"br label %{label}.end\n{label}.end:")

    def unless(self, condition: str) -> AbstractContextManager[None]:
        return self.when(self.pure(f"xor i1 {condition}, true"))

    @contextmanager
    def forever(self) -> Iterator[None]:
        """Repeats the block until it leaves the function."""
        label = self.name()
        self.do(f"br label %{label}.body\n{label}.body:")
        with self._scope():
            yield
        self.do(f"br label %{label}.body\n{label}.end:")

    def leave(self, value: str = "void") -> None:
        self.do(f"ret {value}\n{self.name()}.after:")

    def text(self, prologue: str = "", result: str = "void") -> str:
        """The function's body, in braces."""
        return "\n".join(["{", prologue, *self._entry, *self._lines, f"ret {result}", "}"])
