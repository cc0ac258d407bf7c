"""`SimpleRNN`, `LSTM` and `GRU`: an `RNN` that makes its own cell, and takes that cell's arguments."""

from inspect import Parameter, Signature
from typing import Any, ClassVar

from lamella.core.config import serialize
from lamella.core.errors import ArgumentError, require, unknown
from lamella.core.naming import snake_case
from lamella.layers.layer import Layer
from lamella.layers.recurrent.cells import Cell, GRUCell, LSTMCell, SimpleRNNCell
from lamella.layers.recurrent.rnn import RNN

_FLAGS = "return_sequences", "return_state", "go_backwards", "stateful"


class Shorthand(RNN):
    """The cell's arguments are also attributes of the layer, and setting one sets the cell's."""

    _cell_type: ClassVar[type[Cell]]
    _signature: ClassVar[Signature]

    def __init_subclass__(cls, cell: type[Cell] | None = None, last: tuple[str, ...] = ()) -> None:
        """`last` names the arguments that Keras puts after `stateful`."""
        super().__init_subclass__()
        if cell is None:
            return
        known = (
            cell._parameters
            | RNN._parameters
            | {"use_cudnn": Parameter("use_cudnn", Parameter.KEYWORD_ONLY, default="auto")}
        )
        order = [name for name, p in cell._parameters.items() if p.kind is not p.KEYWORD_ONLY and name not in last]
        order.insert(order.index("kernel_constraint"), "activity_regularizer")
        order += [*_FLAGS, *last]
        rest = [name for name in known if name not in (*order, "cell", "use_cudnn")]
        cls._cell_type, cls._signature = (
            cell,
            Signature(
                [known[name].replace(kind=Parameter.POSITIONAL_OR_KEYWORD) for name in order]
                + [known[name].replace(kind=Parameter.KEYWORD_ONLY) for name in rest]
            ),
        )
        for name in cell._parameters.keys() - Layer._parameters.keys():
            setattr(cls, name, _of_cell(name))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        who, known = type(self).__name__, self._signature.parameters
        for name in kwargs.keys() - known.keys():
            raise ArgumentError(f"{who}: {unknown('argument', name, known)}")
        try:
            given = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise ArgumentError(f"{who}: {error}.") from None
        if "use_cudnn" in known:
            self.use_cudnn = given.pop("use_cudnn", "auto")
            require(self.use_cudnn in ("auto", False), who, "use_cudnn", self.use_cudnn, "'auto' or False")
        options = {name: given.pop(name) for name in list(given) if name not in RNN._parameters}
        name = f"{given['name']}_cell" if given.get("name") else snake_case(self._cell_type.__name__)
        super().__init__(self._cell_type(**options, dtype=given.get("dtype"), name=name), **given)

    def get_config(self) -> dict[str, Any]:
        if type(self).__init__ is not Shorthand.__init__:
            return super().get_config()
        config = {name: serialize(getattr(self, name)) for name in self._signature.parameters}
        return config | {"dtype": self.dtype_policy.name}


def _of_cell(name: str) -> property:
    return property(lambda self: getattr(self.cell, name), lambda self, value: setattr(self.cell, name, value))


class SimpleRNN(Shorthand, cell=SimpleRNNCell, last=("unroll", "seed")):
    """`RNN(SimpleRNNCell(units))`, with the arguments of both."""


class LSTM(Shorthand, cell=LSTMCell, last=("unroll", "use_cudnn")):
    """`RNN(LSTMCell(units))`, with the arguments of both.

    >>> from lamella.core import ops
    >>> output, h, c = LSTM(4, return_sequences=True, return_state=True)(ops.ones((2, 5, 3)))
    >>> output.shape, c.shape
    ((2, 5, 4), (2, 4))
    """


class GRU(Shorthand, cell=GRUCell, last=("unroll", "reset_after", "use_cudnn")):
    """`RNN(GRUCell(units))`, with the arguments of both."""
