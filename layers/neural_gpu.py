"""The Neural GPU: convolutional GRUs that rewrite a whole tape, once for each of its positions."""

from typing import Any

from lamella.core import ops, random
from lamella.core.convert import as_tensor
from lamella.core.dims import product
from lamella.core.errors import ShapeError, require, require_count, require_fractions, require_nonnegative
from lamella.core.state import current
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable
from lamella.layers.activations import saturating_sigmoid
from lamella.layers.calling import shapes_of, step_mask
from lamella.layers.initializers import Constant
from lamella.layers.layer import Layer

SATURATION_LIMIT = 0.9


class NeuralGPUCell(Layer):
    """One step of a Neural GPU: `s = u * s + (1 - u) * c`, for each of `num_layers` convolutional GRUs.

    The gates are `r = g(conv(s))` and `u = g(conv(s))`, the candidate is `c = tanh(conv(r * s))`, and `g` is
    `saturating_sigmoid`. Maps `(batch, time, filters)` or `(batch, time, width, filters)` to the same shape.
    Masked positions are held at zero. From Kaiser and Sutskever, 2016.

    Args:
        filters: The number of channels, which the input must already have.
        kernel_size: The reach along time. A pair, such as `(3, 3)`, also mixes the columns of a wide state.
        dropout: The rate, in training, on the state before each step or, if `diagonal`, on each `c`.
        diagonal: The variant of Freivalds and Liepins, 2017: `g` and `tanh` become clipped lines, and `u` keeps
            a state in which a third of the channels has moved one position forward, and a third back.
        saturation_weight: If `diagonal`, training adds this times the mean of `max(|z| - 0.9, 0)` to the loss,
            where `z` is what each convolution gives.

    >>> NeuralGPUCell(24)(ops.ones((2, 10, 24))).shape
    (2, 10, 24)
    """

    filters: int
    kernel_size: Any = 3
    num_layers: int = 1
    dropout: float = 0.0
    diagonal: bool = False
    saturation_weight: float = 0.01

    supports_masking = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._window = tuple(self.kernel_size) if isinstance(self.kernel_size, list | tuple) else (self.kernel_size,)
        valid = len(self._window) in (1, 2) and all(hasattr(n, "__index__") and n > 0 for n in self._window)
        require(valid, self, "kernel_size", self.kernel_size, "a positive integer, or a pair of them")
        require_count(self, "filters", self.filters, 3 if self.diagonal else 1)
        require_count(self, "num_layers", self.num_layers)
        require_fractions(self, "dropout", below_one=True)
        require_nonnegative(self, "saturation_weight")
        self.seed_generator = random.SeedGenerator()
        self._ranks = (3, 4) if len(self._window) == 1 else (4,)

    def build(self, input_shape: Any) -> None:
        self._check(input_shape)
        self._ranks = (len(input_shape),)
        shape = (*(*self._window, 1)[: len(input_shape) - 2], self.filters, self.filters)

        def convolution(name: str, bias: float) -> tuple[Variable, Variable]:
            kernel = self.add_weight(shape, name=f"{name}_kernel")
            return kernel, self.add_weight(shape[-1:], Constant(bias), name=f"{name}_bias")

        biases = {"reset": 0.5, "update": 0.7} if self.diagonal else {"reset": 1.0, "update": 1.0}
        self.grus = [
            [convolution(f"{name}_{index}", biases.get(name, 0.0)) for name in ("reset", "update", "candidate")]
            for index in range(self.num_layers)
        ]

    def _check(self, shape: Any) -> None:
        if not isinstance(shape, list | tuple) or len(shape) not in self._ranks or shape[-1] != self.filters:
            expected = " or ".join(f"(batch, time, {'width, ' * (rank - 3)}{self.filters})" for rank in self._ranks)
            raise ShapeError(
                f"{self} got an input of shape {shape}, but expected {expected}.\n"
                f"An `Embedding` or a `Dense` before it can make {self.filters} channels."
            )

    def call(self, inputs: Tensor, training: bool = False, mask: Any = None) -> Tensor:
        self._check(shapes_of(inputs))
        state = ops.cast(inputs, self.compute_dtype)
        valid = ops.ones(state.shape[:2], "bool") if mask is None else step_mask(self, inputs, mask)
        state, cost = self._step(_only(valid, state), valid, training, zero_padding=True)
        self._penalize(cost, valid, 1, state, training)
        return state

    def _step(self, state: Tensor, valid: Tensor, training: bool, zero_padding: bool) -> tuple[Tensor, Tensor]:
        """The next state, and each example's total saturation, which is 0 unless it is a loss."""
        gate, squash = (_hard_gate, _hard_tanh) if self.diagonal else (saturating_sigmoid, ops.tanh)
        cost = ops.zeros(state.shape[:1], self.dtype)
        state = self._dropped(state, training and not self.diagonal)
        for reset, update, candidate in self.grus:
            z_r, z_u = _convolve(state, *reset), _convolve(state, *update)
            z_c = _convolve(gate(z_r) * state, *candidate)
            u, c = gate(z_u), self._dropped(squash(z_c), training and self.diagonal)
            state = u * (_shifted(state) if self.diagonal else state) + (1 - u) * c
            state = _only(valid, state) if zero_padding else state
            if self._penalizes(training):
                excess: Any = sum(ops.relu(abs(z) - SATURATION_LIMIT) for z in (z_r, z_u, z_c))
                cost += ops.sum(ops.cast(_only(valid, excess), self.dtype), range(1, state.ndim))
        return state, cost

    def _dropped(self, x: Tensor, active: bool) -> Tensor:
        return random.dropout(x, self.dropout, seed=self.seed_generator) if active and self.dropout else x

    def _penalizes(self, training: bool) -> bool:
        return bool(training and self.diagonal and self.saturation_weight)

    def _penalize(self, cost: Tensor, valid: Tensor, steps: Any, state: Tensor, training: bool) -> None:
        """Adds the mean saturation to the loss, given each example's total and its number of steps."""
        if self._penalizes(training):
            visits = ops.sum(ops.sum(ops.cast(valid, cost.dtype), 1) * steps)
            terms = visits * product(state.shape[2:]) * (3 * self.num_layers)
            self.add_loss(self.saturation_weight * ops.divide_no_nan(ops.sum(cost), terms))


class NeuralGPU(NeuralGPUCell):
    """Starts from `s = x`, takes the cell's step once for each position of `x`, and gives the last state.

    It has the arguments, the weights and the shapes of one `NeuralGPUCell`. An example skips a step for each
    position that is padding: by its mask or, without one, where `sum(|x|) < 1e-5`.

    Args:
        zero_padding: Hold padding at zero, so that it changes no result. False is as in tensor2tensor.
        recompute: Keep only the states for the gradient, and work out the rest again. It saves memory.

    >>> NeuralGPU(24, diagonal=True)(ops.ones((2, 10, 4, 24))).shape
    (2, 10, 4, 24)
    """

    zero_padding: bool = True
    recompute: bool = False

    def call(self, inputs: Tensor, training: bool = False, mask: Any = None) -> Tensor:
        self._check(shapes_of(inputs))
        x = ops.cast(inputs, self.compute_dtype)
        # Written so that a NaN counts as data, and shows in the result.
        valid = ~(ops.sum(abs(x), range(2, x.ndim)) < 1e-5) if mask is None else step_mask(self, inputs, mask)

        def step(carry: tuple[Tensor, Tensor], active: Tensor) -> tuple[tuple[Tensor, Tensor], None]:
            state, total = carry  # a total for each example: one over the batch would stop the loop being tiled
            new, cost = self._step(state, valid, training, self.zero_padding)
            return (_only(active, new, state), total + _only(active, cost)), None

        start = _only(valid, x) if self.zero_padding else x, ops.zeros(x.shape[:1], self.dtype)
        if self.recompute and current.tapes:  # with no gradient to take, no state needs keeping
            _, (state, total) = ops.recurrent(lambda _, carry, active: step(carry, active), (), start, valid.T)
        else:
            (state, total), _ = ops.scan(step, start, valid.T)
        self._penalize(total, valid, ops.sum(valid, 1), state, training)
        return as_tensor(state)


def _only(condition: Tensor, x: Tensor, otherwise: Any = 0) -> Tensor:
    """`where`, for a condition on the leading axes."""
    return ops.where(ops.expand_dims(condition, range(condition.ndim, x.ndim)), x, otherwise)


def _convolve(x: Tensor, kernel: Variable, bias: Variable) -> Tensor:
    return ops.add(ops.conv(x, kernel, padding="same"), bias)


def _hard_gate(z: Tensor) -> Tensor:
    return ops.clip((z + 1) / 2, 0, 1)


def _hard_tanh(z: Tensor) -> Tensor:
    return ops.clip(z, -1, 1)


def _shifted(state: Tensor) -> Tensor:
    """The last third of the channels read from the next position, and the third before it from the previous."""
    third = state.shape[-1] // 3
    padded = ops.pad(state, [(0, 0), (1, 1), *[(0, 0)] * (state.ndim - 2)])
    still, forward, back = state[..., : -2 * third], padded[..., -2 * third : -third], padded[..., -third:]
    return ops.concatenate([still, forward[:, :-2], back[:, 2:]], -1)
