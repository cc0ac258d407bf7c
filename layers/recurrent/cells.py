"""The three classic cells, and the dropout masks that they keep for a whole sequence."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from lamella.core import ops, random
from lamella.core.dims import Size
from lamella.core.errors import require, require_fractions
from lamella.core.tensor import Tensor
from lamella.layers.activations import ActivationLike
from lamella.layers.constraints import ConstraintLike
from lamella.layers.initializers import InitializerLike
from lamella.layers.layer import Layer
from lamella.layers.recurrent.protocol import fitted_state, listed
from lamella.layers.regularizers import RegularizerLike
from lamella.layers.sizes import check_features, features_of, require_sizes

Masks: TypeAlias = list[Tensor]
"""Dropout's factors for a product: none, one for all gates, or one for each."""

_held: ContextVar[dict[Layer, tuple[Masks, Masks]]] = ContextVar("dropout masks")


class _Settings:
    """What the base class reads. Subclasses declare it, to have it first among their arguments."""

    units: Any


class Cell(Layer, _Settings):
    """A kernel, a recurrent kernel and a bias, each `gates * units` wide. Subclasses give the formula in `step`."""

    if TYPE_CHECKING:  # checkers do not know `_follows`, and would put these before a subclass's fields
        _: KW_ONLY
    activation: ActivationLike = "tanh"
    use_bias: bool = True
    kernel_initializer: InitializerLike = "glorot_uniform"
    recurrent_initializer: InitializerLike = "orthogonal"
    bias_initializer: InitializerLike = "zeros"
    kernel_regularizer: RegularizerLike = None
    recurrent_regularizer: RegularizerLike = None
    bias_regularizer: RegularizerLike = None
    kernel_constraint: ConstraintLike = None
    recurrent_constraint: ConstraintLike = None
    bias_constraint: ConstraintLike = None
    dropout: float = 0.0
    recurrent_dropout: float = 0.0
    seed: int | None = None

    gates: ClassVar[int] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_sizes(self, "units")
        require_fractions(self, "dropout", "recurrent_dropout", below_one=True)
        version = getattr(self, "implementation", 2)
        require(version in (1, 2), self, "implementation", version, "1 or 2")
        self.seed_generator = random.SeedGenerator(self.seed)
        self.output_size = self.units
        self.state_size: Any = self.units
        self._state_shape: tuple[Any, ...] = (self.units,)

    def build(self, input_shape: Any) -> None:
        self._add_weights(features_of(self, input_shape, "steps"))
        self._step_shape: tuple[Any, ...] = (input_shape[1],)

    def _add_weights(self, features: int, window: tuple[int, ...] = ()) -> None:
        width = self.gates * self.units
        self.kernel = self._add_named("kernel", (*window, features, width))
        self.recurrent_kernel = self._add_named("recurrent", (*window, self.units, width), name="recurrent_kernel")
        self.bias: Any = self._add_bias(width) if self.use_bias else None

    def _add_bias(self, width: int) -> Any:
        return self._add_named("bias", (width,))

    def get_initial_state(self, batch_size: Any = None) -> list[Tensor]:
        return [ops.zeros((batch_size, *self._state_shape), self.compute_dtype) for _ in listed(self.state_size)]

    def draw_masks(self, rows: Size) -> tuple[Masks, Masks]:
        """For the input and for the state. As in Keras, recurrent dropout gives each gate masks of its own."""
        count = self.gates if self.recurrent_dropout or getattr(self, "implementation", 2) == 1 else 1

        def draw(rate: float, shape: tuple[Any, ...]) -> Masks:
            ones = ops.ones((rows, *shape), self.compute_dtype)
            return [random.dropout(ones, rate, seed=self.seed_generator) for _ in range(count if rate else 0)]

        return draw(self.dropout, self._step_shape), draw(self.recurrent_dropout, self._state_shape)

    def _check_step(self, inputs: Tensor) -> None:
        check_features(self, inputs, self._step_shape[0], "steps")

    def call(self, inputs: Tensor, states: Any, training: bool = False) -> tuple[Tensor, Any]:
        self._check_step(inputs)
        like = [Tensor((inputs.shape[0], *self._state_shape), self.compute_dtype)] * len(listed(self.state_size))
        before = fitted_state(self, states, like, exact=True)
        masks = (_held.get({}).get(self) or self.draw_masks(inputs.shape[0])) if training else ([], [])
        after = self.step(inputs, before, *masks)
        return after[0], after if isinstance(states, list | tuple) else after[0]

    def step(self, x: Tensor, states: list[Tensor], x_masks: Masks, h_masks: Masks) -> list[Tensor]:
        """The new states, of which the first is the output."""
        raise NotImplementedError


@contextmanager
def holding_masks(cells: Iterable[Cell], rows: Size) -> Iterator[None]:
    """Draws each cell's dropout masks once, for all the steps that this thread takes in the block."""
    token = _held.set({cell: cell.draw_masks(rows) for cell in cells})
    try:
        yield
    finally:
        _held.reset(token)


def _dot(x: Tensor, kernel: Any, masks: Masks) -> Any:
    """`x @ kernel`, where each block of columns sees `x` through its mask."""
    if len(masks) < 2:
        return (x * masks[0] if masks else x) @ kernel
    blocks = ops.split(kernel, len(masks), axis=1)
    return ops.concatenate([(x * mask) @ block for mask, block in zip(masks, blocks, strict=True)], axis=1)


def _plus(x: Any, bias: Any) -> Any:
    return x if bias is None else x + bias


class SimpleRNNCell(Cell):
    """One step of `h = activation(x @ kernel + h @ recurrent_kernel + bias)`.

    Args:
        dropout: The share of input features that training drops, the same at every step of a sequence.
        recurrent_dropout: Likewise for `h`.
    """

    units: int

    _follows = (("units", "input_dim"),)

    def step(self, x: Tensor, states: list[Tensor], x_masks: Masks, h_masks: Masks) -> list[Tensor]:
        scores = _dot(x, self.kernel, x_masks) + _dot(states[0], self.recurrent_kernel, h_masks)
        return [self.activation(_plus(scores, self.bias))]


def lstm_update(
    scores: Any,
    c: Tensor,
    forget_bias: float = 0.0,
    peepholes: Any = None,
    clip: float | None = None,
    gate: Any = ops.sigmoid,
    activation: Any = ops.tanh,
) -> list[Tensor]:
    """The new `[h, c]`, from the scores `(i, f, g, o)`. Through three `peepholes`, `i`, `f` and `o` also see `c`."""
    i, f, g, o = scores
    if peepholes is not None:
        i, f = i + peepholes[0] * c, f + peepholes[1] * c
    c = gate(f + forget_bias if forget_bias else f) * c + gate(i) * activation(g)
    c = c if clip is None else ops.clip(c, -clip, clip)
    return [gate(o if peepholes is None else o + peepholes[2] * c) * activation(c), c]


class LongMemory(Cell):
    """The gates and the two states of an LSTM, whatever its products are."""

    if TYPE_CHECKING:
        _: KW_ONLY
    recurrent_activation: ActivationLike = "sigmoid"
    unit_forget_bias: bool = True

    gates = 4
    _follows: ClassVar[tuple[tuple[str, str], ...]] = (
        ("recurrent_activation", "activation"),
        ("unit_forget_bias", "bias_initializer"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.state_size = [self.units, self.units]

    def _add_bias(self, width: int) -> Any:
        def open_forget_gate(shape: Any, dtype: Any) -> Tensor:
            before, after = (self.bias_initializer((gates * self.units,), dtype=dtype) for gates in (1, 2))
            return ops.concatenate([before, ops.ones(self.units, dtype), after])

        initializer = open_forget_gate if self.unit_forget_bias else self.bias_initializer
        return self._add_named("bias", (width,), initializer=initializer)

    def _remember(self, scores: Tensor, c: Tensor, axis: int) -> list[Tensor]:
        return lstm_update(ops.split(scores, 4, axis), c, gate=self.recurrent_activation, activation=self.activation)


class LSTMCell(LongMemory):
    """One step of a long short-term memory (Hochreiter and Schmidhuber, 1997), whose states are `[h, c]`.

    Args:
        recurrent_activation: That of the gates.
        unit_forget_bias: Starts the forget gate's bias at 1.
        implementation: With 1, each gate has its own input dropout mask.

    >>> output, (h, c) = LSTMCell(4)(ops.ones((2, 3)), [ops.zeros((2, 4)), ops.zeros((2, 4))])
    >>> output.shape
    (2, 4)
    """

    units: int
    _: KW_ONLY
    implementation: int = 2

    _follows = (("units", "input_dim"),)

    def step(self, x: Tensor, states: list[Tensor], x_masks: Masks, h_masks: Masks) -> list[Tensor]:
        scores = _dot(x, self.kernel, x_masks) + _dot(states[0], self.recurrent_kernel, h_masks)
        return self._remember(_plus(scores, self.bias), states[1], 1)


class GRUCell(Cell):
    """One step of a gated recurrent unit (Cho et al., 2014).

    Args:
        reset_after: Applies the reset gate after the recurrent product, which then has a bias of its own.
    """

    units: int
    recurrent_activation: ActivationLike = "sigmoid"
    reset_after: bool = True
    _: KW_ONLY
    implementation: int = 2

    gates = 3
    _follows = (("units", "input_dim"), ("recurrent_activation", "activation"), ("reset_after", "recurrent_dropout"))

    def _add_bias(self, width: int) -> Any:
        return self._add_named("bias", (2, width) if self.reset_after else (width,))

    def step(self, x: Tensor, states: list[Tensor], x_masks: Masks, h_masks: Masks) -> list[Tensor]:
        (h,), gate = states, self.recurrent_activation
        x_bias, h_bias = (self.bias[0], self.bias[1]) if self.reset_after and self.use_bias else (self.bias, None)
        x_z, x_r, x_g = ops.split(_plus(_dot(x, self.kernel, x_masks), x_bias), 3, axis=1)
        if self.reset_after:
            h_z, h_r, h_g = ops.split(_plus(_dot(h, self.recurrent_kernel, h_masks), h_bias), 3, axis=1)
            h_g = gate(x_r + h_r) * h_g
        else:
            for_gates, for_candidate = ops.split(self.recurrent_kernel, [2 * self.units], axis=1)
            h_z, h_r = ops.split(_dot(h, for_gates, h_masks[:2]), 2, axis=1)
            h_g = _dot(gate(x_r + h_r) * h, for_candidate, h_masks[2:])
        z = gate(x_z + h_z)
        return [z * h + (1 - z) * self.activation(x_g + h_g)]
