"""The LLVM module of a program: a function for each kernel and stage, and `run`, which takes the steps.

The code holds no address. Everything comes through a frame: an array of int64 with one slot for
each size, buffer and setting.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache

from lamella.core.compiler.cpu.builder import Builder
from lamella.core.compiler.cpu.contraction import Contraction
from lamella.core.compiler.cpu.functions import expand
from lamella.core.compiler.cpu.loops import Loops
from lamella.core.compiler.cpu.nest import first_that_fits
from lamella.core.compiler.cpu.sparse import SparseContraction
from lamella.core.compiler.cpu.target import Target
from lamella.core.compiler.cpu.threads import flushing_denormals
from lamella.core.compiler.cpu.vectors import Vectors
from lamella.core.compiler.cpu.winograd import Winograd
from lamella.core.compiler.job import debugging
from lamella.core.compiler.kernel import Buffer, Kernel, Loop, Statement, buffers, in_buffer
from lamella.core.compiler.stages import CHUNK, Repeat, Stage, Step, stages_in
from lamella.core.dims import BATCH, Dim, Size, substitute, symbol
from lamella.core.state import current

PLAIN_NESTS = SparseContraction, Contraction, Loops

PART_LENGTH = 120_000
"""Characters of text."""


class Module:
    """`streamed` buffers move on by their own size at each step.

    Attributes:
        slots: The place in the frame of each symbol and buffer.
        timed: Whether each kernel adds the clock ticks that it takes to a slot of its own.
        workspaces: The bytes that each kernel needs for itself.
    """

    def __init__(self, target: Target, sizes: Mapping[str, int], streamed: set[Buffer]) -> None:
        self.target, self.sizes, self.streamed = target, sizes, streamed
        self.timed = debugging(3) or bool(current.ledger)
        self.slots: dict[Hashable, int] = {"failed": 0, "commit": 1}
        self.workspaces: list[Size] = []
        self._functions: dict[str, str] = {}
        self._kernels: dict[Hashable, tuple[str, list[str]]] = {}
        self._calls: dict[Kernel, tuple[str, list[str]]] = {}
        self._declarations: set[str] = set()
        self._sent = self._waiting = 0

    def parts(self, compute: Sequence[Step], commit: Sequence[Step]) -> Iterator[str]:
        """Several texts, so that LLVM can work on some while the next is written. The last has `run`.

        `run(frame, start, stop)` takes that range of steps. It returns `stop`, or the step whose check failed.
        """
        for stage in stages_in([*compute, *commit]):
            for kernel in stage.kernels:
                chunks = stage.chunks if kernel in stage.divided else 1
                self._calls[kernel] = self._kernel(kernel, self.sizes.get(stage.tile or "", 1), chunks)
                if self._waiting > PART_LENGTH:
                    yield self._part()
        yield self._part(self._run(compute, commit))

    def _part(self, *more: str) -> str:
        """The functions that are in no part yet."""
        functions = [
            f"declare void @{name}{rest.partition(' #0')[0]}" if index < self._sent else f"define void @{name}{rest}"
            for index, (rest, name) in enumerate(self._functions.items())
        ]
        self._sent, self._waiting = len(functions), 0
        attributes = f'nounwind "no-stack-arg-probe" "min-legal-vector-width"="{self.target.vector_bits}"'
        return "\n".join([*sorted(self._declarations), *functions, *more, f"attributes #0 = {{ {attributes} }}"])

    def _run(self, compute: Sequence[Step], commit: Sequence[Step]) -> str:
        code = Builder()
        with flushing_denormals(code, self.target) as restore, code.loop(symbol("start"), symbol("stop")) as step:
            self._set(code, "step", step)
            self._steps(code, compute, {"step": step})
            failed = code.new(f"load atomic i64, ptr {self._slot(code, 'failed')} monotonic, align 8")
            with code.when(code.new(f"icmp ne i64 {failed}, 0")):
                restore()
                code.leave(f"i64 {code.size(step)}")
            with code.when(code.compare("ne", symbol("commit"), 0)):
                self._steps(code, commit, {"step": step})
        self._declarations |= code.declarations
        body = code.text(self._prologue(code, {"start", "stop"}), "i64 %stop")
        return f"define i64 @run(ptr %frame, i64 %start, i64 %stop) #0 {body}"

    def _slot(self, code: Builder, key: Hashable) -> str:
        return code.pointer("i64", "%frame", self.slots.setdefault(key, len(self.slots)))

    def _get(self, code: Builder, key: Hashable) -> str:
        return code.pure(f"load ptr, ptr {self._slot(code, key)}")

    def _set(self, code: Builder, name: str, value: Size) -> None:
        code.do(f"store i64 {code.size(value)}, ptr {self._slot(code, name)}")

    def _prologue(self, code: Builder, parameters: set[str]) -> str:
        """Loads the symbols that a function used."""
        return "\n".join(
            f"%{name}.slot = getelementptr i64, ptr %frame, i64 {self.slots.setdefault(name, len(self.slots))}\n"
            f"%{name} = load i64, ptr %{name}.slot"
            for name in code.free
            if name not in parameters
        )

    def _define(self, prefix: str, code: Builder, parameters: str, prologue: str = "", hot: bool = True) -> str:
        """The name of the function. Identical ones are defined once, and only `hot` ones are optimized."""
        self._declarations |= code.declarations
        text = f"({parameters}) #0 {'' if hot else 'noinline optnone '}{code.text(prologue)}"
        self._waiting += 0 if text in self._functions else len(text)
        return self._functions.setdefault(text, f"{prefix}{len(self._functions)}")

    def _address(self, code: Builder, buffer: Buffer, values: Mapping[str, Size]) -> str:
        """Where a buffer that all threads share begins, at this step."""
        offset = values.get("step", symbol("step")) * buffer.bytes if buffer in self.streamed else 0
        return code.pointer("i8", self._get(code, buffer), offset)

    @contextmanager
    def _repeating(self, code: Builder, loop: Loop, values: dict[str, Size]) -> Iterator[dict[str, Size]]:
        """Runs the block for each step that is not skipped. Yields `values`, with the counter."""
        with code.loop(0, loop.length) as counter:
            values = values | {loop.counter: counter}
            if loop.guard:
                buffer, offset = loop.guard.data
                flag = code.pointer("i8", self._address(code, buffer, values), substitute(offset, values))
                going = code.new(f"icmp ne i8 {code.new(f'load i8, ptr {flag}')}, 0")
                if loop.stops and isinstance(counter, Dim):  # one of a single step has nothing to leave
                    code.break_unless(going, counter)
            with code.when(going) if loop.guard else nullcontext():
                yield values

    def _steps(self, code: Builder, steps: Sequence[Step], values: dict[str, Size]) -> None:
        for step in steps:
            if isinstance(step, Repeat):
                with self._repeating(code, step.loop, values) as inner:
                    self._set(code, step.loop.counter, inner[step.loop.counter])
                    self._steps(code, step.body, inner)
            elif step.chunks == 1:
                code.do(f"call void @{self._stage(step)}(ptr %frame, i64 0, i64 0)")
            else:
                pool, run_chunks = self._get(code, "pool"), self._get(code, "run_chunks")
                code.do(f"call void {run_chunks}(ptr {pool}, ptr @{self._stage(step)}, ptr %frame, i64 {step.chunks})")

    def _stage(self, stage: Stage) -> str:
        code = Builder()
        if stage.tile:
            start, stop = (code.integer("udiv", BATCH * (CHUNK + after), stage.chunks) for after in (0, 1))
            # A chunk with no rows still runs once, to clear its partial sums.
            with code.loop(
                start, code.choose(code.compare("eq", start, stop), stop + 1, stop), symbol(stage.tile)
            ) as first:
                tile = {"first": first, "count": code.smaller(symbol(stage.tile), stop - first), "done": first - start}
                self._statements(code, stage, stage.statements, tile | {"tile": symbol(stage.tile)})
        else:
            with code.when(code.compare("eq", CHUNK, 0)):
                self._statements(code, stage, stage.statements, {})
            for kernel in stage.divided:
                self._call(code, stage, kernel, {})
        prologue, loops = self._prologue(code, {"chunk", "thread"}), any(isinstance(x, Loop) for x in stage.statements)
        return self._define("stage", code, "ptr %frame, i64 %chunk, i64 %thread", prologue, hot=loops)

    def _statements(self, code: Builder, stage: Stage, statements: list[Statement], values: dict[str, Size]) -> None:
        for statement in statements:
            if isinstance(statement, Loop):
                with self._repeating(code, statement, values) as inner:
                    self._statements(code, stage, statement.body, inner)
            else:
                self._call(code, stage, statement, values)

    def _call(self, code: Builder, stage: Stage, kernel: Kernel, values: dict[str, Size]) -> None:
        used, (name, free) = buffers(kernel.reads + kernel.writes), self._calls[kernel]
        own = symbol("thread") * symbol("thread_bytes")
        arguments = [
            f"ptr {self._slot(code, 'failed')}",
            f"ptr {code.pointer('i8', self._get(code, 'workspace'), own)}",
        ]
        for buffer in used:
            shared = self._address(code, buffer, values)
            arguments.append(f"ptr {code.pointer('i8', shared, own if buffer in stage.private else 0)}")
        arguments += [f"i64 {code.size(substitute(symbol(name), values))}" for name in free]
        start = code.new(code.call("i64", "llvm.readcyclecounter")) if self.timed else None
        code.do(f"call void @{name}({', '.join(arguments)})")
        if start:
            ticks = code.new(f"sub i64 {code.new(code.call('i64', 'llvm.readcyclecounter'))}, {start}")
            code.new(f"atomicrmw add ptr {self._slot(code, kernel)}, i64 {ticks} monotonic")

    def _kernel(self, kernel: Kernel, rows: int, chunks: int) -> tuple[str, list[str]]:
        """The kernel's function, and the symbols that it takes. Kernels that differ only in their buffers share one."""
        used = buffers(kernel.reads + kernel.writes)
        generic = {buffer: _stand_in(index, buffer.dtype, buffer.density) for index, buffer in enumerate(used)}
        kernel = kernel.changed(lambda x: in_buffer(x, generic[x.data.buffer]) if x.kind == "load" else x)
        key = kernel.identity, rows, chunks
        if key not in self._kernels:
            pointers = {buffer: f"%buffer{index}" for index, buffer in enumerate(generic.values())}
            code = Vectors(dict(pointers), set(buffers(kernel.writes)))
            kernel, rest = kernel.changed(expand), (self.target, {**self.sizes, "count": rows, "tile": rows}, chunks)
            # Merging axes may join a window with the channels, so it comes second.
            nest = Winograd(code, kernel, *rest)
            (nest if nest.fits() else first_that_fits(PLAIN_NESTS, code, kernel.with_axes_merged(), *rest)).emit()
            self.workspaces += code.workspaces
            parameters = ["ptr %failed", *(f"ptr noalias {name}" for name in ("%workspace", *pointers.values()))]
            parameters += [f"i64 %{name}" for name in code.free]
            self._kernels[key] = self._define("kernel", code, ", ".join(parameters)), list(code.free)
        return self._kernels[key]


@cache
def _stand_in(index: int, dtype: str, density: float) -> Buffer:
    return Buffer(dtype, 0, density=density)
