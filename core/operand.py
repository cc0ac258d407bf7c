"""Python's operators, for everything that stands for a tensor."""

from collections.abc import Callable, Iterator
from typing import Any

from lamella import core


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Any, *others: Any) -> Any:
        function = getattr(core.ops, name)
        return function(*others, self) if reflected else function(self, *others)

    return method


def _operators(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(name), _operator(name, reflected=True)


class Operand:
    """The base of `Tensor`, `Variable` and `KerasTensor`: each operator calls its function in `ops`."""

    __slots__ = ()
    __array_priority__ = 1000  # above CuPy's, so that `array + tensor` comes here
    shape: tuple[Any, ...]
    dtype: str

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("mod")
    __pow__, __rpow__ = _operators("power")
    __matmul__, __rmatmul__ = _operators("matmul")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __lt__, __gt__ = _operators("less")
    __le__, __ge__ = _operators("less_equal")
    __neg__ = _operator("negative")
    __abs__ = _operator("absolute")
    __invert__ = _operator("bitwise_invert")
    __getitem__ = _operator("get_item")
    astype = _operator("cast")
    real, imag = property(_operator("real")), property(_operator("imag"))

    def __eq__(self, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else core.ops.equal(self, other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else core.ops.not_equal(self, other)

    __hash__ = object.__hash__

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Any:
        return core.ops.transpose(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A scalar tensor has no length.")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))


class Concrete(Operand):
    """An operand that can be read as a NumPy array or a Python number."""

    __slots__ = ()

    def numpy(self) -> Any:
        raise NotImplementedError

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def item(self) -> Any:
        return self.numpy().item()

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        return int(self.numpy().__index__())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)
