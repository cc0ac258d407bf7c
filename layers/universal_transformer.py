"""The Universal Transformer: one block applied again and again, and a way for each position to stop early."""

from collections.abc import Callable
from typing import Any

from lamella.core import ops
from lamella.core.errors import ShapeError, require
from lamella.core.tensor import Tensor
from lamella.layers.attention import MultiHeadAttention
from lamella.layers.calling import step_mask
from lamella.layers.dense import Dense
from lamella.layers.layer import Layer
from lamella.layers.noise import Dropout
from lamella.layers.normalization import LayerNormalization
from lamella.layers.sizes import check_features, features_of, require_sizes

_AXES = "batch", "time"


class UniversalTransformer(Layer):
    """Repeats `s = block(s + P(position) + P(step))` from `s = x`, with one block, then normalizes the result.

    `P` is a sinusoidal signal. The block adds `f(normalized(s))` to `s` for each `f` in turn: self-attention, attention
    to `context` if that is given, and a ReLU feed-forward network. Maps `(batch, time, features)` to the same shape.
    Padding is neither attended to nor counted in the positions. From Dehghani et al., 2019.

    Args:
        num_heads: A divisor of the number of features, which must be even.
        ff_dim: The width of the feed-forward network.
        num_steps: The number of steps or, with "act", the most.
        recurrence: "basic", or "act" for adaptive computation time (Graves, 2016): each step gives each position a
            weight `w = sigmoid(halting(s))`, and `y = w * s + (1 - w) * y`. A position halts when its weights would
            pass `1 - act_epsilon`, and its last is the remainder `R` that brings them to 1.
        causal: A position attends only to itself and to earlier ones.
        dropout: The rate, in training, on each `f`.
        act_weight: The loss gains this times the mean of `N + R`, where `N` is a position's number of steps.
        act_accumulate: Makes it `y = w * s + y`.
        return_ponder: Gives `(y, N, R)`. The last two are `(batch, time)`.

    >>> y, steps, remainders = UniversalTransformer(2, 16, recurrence="act", return_ponder=True)(ops.ones((3, 5, 8)))
    >>> y.shape, steps.shape
    ((3, 5, 8), (3, 5))
    """

    num_heads: int
    ff_dim: int
    num_steps: int = 6
    recurrence: str = "basic"
    causal: bool = False
    dropout: float = 0.0
    act_epsilon: float = 0.01
    act_weight: float = 0.01
    act_accumulate: bool = False
    return_ponder: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_sizes(self, "num_heads", "ff_dim", "num_steps")
        require(self.recurrence in ("basic", "act"), self, "recurrence", self.recurrence, "'basic' or 'act'")
        for name, limit in ("dropout", 1), ("act_epsilon", 1), ("act_weight", float("inf")):
            value = getattr(self, name)
            require(hasattr(value, "__float__") and 0 <= value < limit, self, name, value, f"from 0 to below {limit}")
        for name in ("act_epsilon", "act_weight", "act_accumulate", "return_ponder") * (self.recurrence == "basic"):
            value, default = getattr(self, name), self._parameters[name].default
            require(value == default, self, name, value, f"{default}, or recurrence='act'")

    def build(self, x_shape: Any, context_shape: Any = None) -> None:
        self._features = width = features_of(self, x_shape, axes=_AXES)
        self._context_features = context_shape and features_of(self, context_shape, "a context", _AXES)
        if width % 2 or width % self.num_heads:
            raise ShapeError(
                f"{self} got {width} features, but expected an even number that num_heads={self.num_heads} divides.\n"
                "An `Embedding` or a `Dense` before it can make such a number."
            )

        def part(kind: type[Layer], name: str, shapes: list[Any], *args: Any, **options: Any) -> Any:
            layer = kind(*args, name=name, dtype=self.dtype_policy, trainable=self.trainable, **options)
            layer.build(*shapes)
            return layer

        heads = self.num_heads, width // self.num_heads
        self.self_norm = part(LayerNormalization, "self_norm", [x_shape])
        self.self_attention = part(MultiHeadAttention, "self_attention", [x_shape, x_shape], *heads)
        if context_shape:
            self.context_norm = part(LayerNormalization, "context_norm", [x_shape])
            self.context_attention = part(MultiHeadAttention, "context_attention", [x_shape, context_shape], *heads)
        self.ff_norm = part(LayerNormalization, "ff_norm", [x_shape])
        self.ff_hidden = part(Dense, "ff_hidden", [x_shape], self.ff_dim, "relu")
        self.ff_output = part(Dense, "ff_output", [(None, self.ff_dim)], width)
        self.output_norm = part(LayerNormalization, "output_norm", [x_shape])
        self.residual_dropout = part(Dropout, "dropout", [x_shape], self.dropout)
        if self.recurrence == "act":
            self.halting = part(Dense, "halting", [x_shape], 1, "sigmoid", bias_initializer="ones")

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return [None if previous_mask is None else step_mask(self, inputs, previous_mask)] * 3

    def call(
        self, x: Tensor, context: Any = None, mask: Any = None, context_mask: Any = None, training: bool = False
    ) -> Any:
        x, mask = self._unpadded(x, mask, self._features, "an input")
        if context is not None:
            expected = "none, as it was built without one; pass a context in its first call"
            require(self._context_features, self, "context.shape", context.shape, expected)
            context, context_mask = self._unpadded(context, context_mask, self._context_features, "a context")
        times = ops.arange(x.shape[1])  # with a mask, counted as a sum, since `cumsum` does not compile
        places = self._signal(times if mask is None else ops.sum(mask[:, None] & (times < times[:, None]), -1))
        steps, drop = self._signal(ops.arange(self.num_steps)), self.residual_dropout

        def block(s: Any) -> Any:
            z = self.self_norm(s)
            s += drop(self.self_attention(z, z, value_mask=mask, use_causal_mask=self.causal), training=training)
            if context is not None:
                z = self.context_attention(self.context_norm(s), context, value_mask=context_mask)
                s += drop(z, training=training)
            s += drop(self.ff_output(self.ff_hidden(self.ff_norm(s))), training=training)
            return s

        if self.recurrence == "basic":
            return self.output_norm(ops.foldl(lambda s, step: block(s + places + step), steps, x))
        valid = ops.ones(x.shape[:2], "bool") if mask is None else mask
        y, used, remainders = self._pondered(block, lambda s, n: s + places + ops.gather(steps, n, 0), x, valid)
        ponder = ops.sum(ops.cast(used, self.dtype) + remainders)
        self.add_loss(self.act_weight * ops.divide_no_nan(ponder, ops.sum(valid)))
        return (self.output_norm(y), used, remainders) if self.return_ponder else self.output_norm(y)

    def _unpadded(self, x: Tensor, mask: Any, features: int, what: str) -> tuple[Tensor, Any]:
        """With zeros for its padding, where a NaN would spread even at a weight of 0."""
        check_features(self, x, features, what, _AXES)
        x, mask = ops.cast(x, self.compute_dtype), None if mask is None else step_mask(self, x, mask)
        return x if mask is None else ops.where(mask[..., None], x, 0), mask

    def _signal(self, counts: Tensor) -> Tensor:
        rates = 10000.0 ** (ops.arange(self._features // 2, dtype=self.dtype) * (-2 / self._features))
        angles = ops.cast(counts, self.dtype)[..., None] * rates
        return ops.cast(ops.concatenate([ops.sin(angles), ops.cos(angles)], -1), self.compute_dtype)

    def _pondered(self, block: Callable[..., Tensor], timed: Callable[..., Tensor], x: Tensor, valid: Tensor) -> Any:
        """The weighted states, and each position's number of steps and remainder."""

        def step(running: Tensor, n: Tensor, s: Tensor, left: Tensor, used: Tensor, y: Tensor) -> tuple[Tensor, ...]:
            # `left` is 1 less the weights so far. It stays as it is from the step that halts, and so ends as `R`.
            s = timed(s, n)
            p = self.halting(s)[..., 0]
            goes_on = running & (left - p >= self.act_epsilon) & (n < self.num_steps - 1)
            w = ops.where(goes_on, p, ops.where(running, left, 0))[..., None]
            s = block(s)
            y = w * s + (y if self.act_accumulate else (1 - w) * y)
            return goes_on, n + 1, s, ops.where(goes_on, left - p, left), used + ops.cast(running, s.dtype), y

        whole = ops.cast(valid, x.dtype)
        start = valid, 0, x, whole, ops.zeros_like(whole), ops.zeros_like(x)
        *_, left, used, y = ops.while_loop(lambda running, *_: ops.any(running), step, start, self.num_steps)
        return y, used, left
