"""Layers that average values, weighted by how well their keys match each query.

A query that may see no key has weights of zero.
"""

from dataclasses import KW_ONLY
from functools import reduce
from typing import TYPE_CHECKING, Any, ClassVar

from lamella.core import ops, random
from lamella.core.config import Configurable
from lamella.core.convert import as_tensor, with_mask
from lamella.core.dims import same, same_shape, static
from lamella.core.errors import ShapeError, require, require_count, require_fractions
from lamella.core.precision import full_precision
from lamella.core.tensor import Tensor
from lamella.layers.calling import listed_inputs
from lamella.layers.constraints import ConstraintLike
from lamella.layers.einsum_dense import EinsumDense
from lamella.layers.initializers import InitializerLike
from lamella.layers.layer import Layer
from lamella.layers.nonlinear import masked_softmax
from lamella.layers.regularizers import RegularizerLike


class _Settings:
    """What the base classes read. Each layer declares them as fields itself, in Keras's order."""

    dropout: float
    seed: int | None


class Attending(Layer, _Settings):
    """What all attention shares: masks, the softmax and dropout."""

    supports_masking = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fractions(self, "dropout")
        self.seed_generator = random.SeedGenerator(self.seed)

    def _check_shapes(self, query: Tensor, value: Tensor, key: Tensor) -> None:
        if not (query.ndim == value.ndim >= 3 and same_shape(key.shape[1:-1], value.shape[1:-1])):
            raise ShapeError(
                f"{self} got a query, a value and a key of shapes {[static(x.shape) for x in (query, value, key)]}, "
                "but expected (batch, steps, features) for each.\nPass them in that order, with a key for each value."
            )

    def _weights(self, scores: Tensor, masks: list[Any], causal: bool, window: Any = None, axes: Any = -1) -> Tensor:
        if causal or window:
            ahead = ops.arange(scores.shape[-1]) - ops.arange(scores.shape[-2])[:, None]
            masks = [*masks, ahead <= 0 if causal else None, abs(ahead) < window if window else None]
        given = [mask for mask in masks if mask is not None]
        weights = masked_softmax(scores, reduce(ops.logical_and, given) if given else None, axes)
        return as_tensor(weights, self._half)  # the scores are not rounded, since products of vectors overflow early

    def _dropped(self, weights: Tensor, training: Any) -> Tensor:
        return random.dropout(weights, self.dropout, seed=self.seed_generator) if training and self.dropout else weights


def _evenly_if_none(weights: Tensor, axes: Any) -> Any:
    return ops.where(
        ops.any(weights != 0, axes, keepdims=True), weights, 1 / ops.sum(ops.ones_like(weights), axes, True)
    )


class Unprojected(Attending):
    """Attention on `[query, value]` or `[query, value, key]` as they are. A masked query gives zeros."""

    def _scores(self, query: Tensor, key: Tensor) -> Any:
        raise NotImplementedError

    def call(
        self,
        inputs: Any,
        mask: Any = None,
        training: bool = False,
        return_attention_scores: bool = False,
        use_causal_mask: bool = False,
    ) -> Any:
        xs = listed_inputs(self, inputs, 2, 3)
        query, value, key = xs[0], xs[1], xs[-1]
        self._check_shapes(query, value, key)
        if not same(query.shape[-1], key.shape[-1]):
            raise ShapeError(
                f"{self} got queries of {query.shape[-1]} features and keys of {key.shape[-1]}, but expected as many.\n"
                "Put a `Dense` before one of them."
            )
        valid = mask is None or (isinstance(mask, list | tuple) and len(mask) in (2, 3))
        require(valid, self, "mask", mask, "a list: [query_mask, value_mask], and perhaps the key's")
        pairs = zip(mask or [None], (query, value, key), strict=False)
        asks, *answers = (None if m is None else ops.align_mask(m, x) for m, x in pairs)
        visible = [ops.swapaxes(m, -1, -2) for m in answers if m is not None]
        weights = self._dropped(self._weights(self._scores(query, key), visible, use_causal_mask), training)
        y = weights @ value if asks is None else ops.where(asks, weights @ value, 0)
        return (y, weights) if return_attention_scores else y

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return None if not previous_mask or previous_mask[0] is None else as_tensor(previous_mask[0], "bool")


def _pair_sums(query: Tensor, key: Tensor) -> Tensor:
    return ops.add(ops.expand_dims(query, -2), ops.expand_dims(key, -3))


class Attention(Unprojected):
    """Scores `query . key` (Luong et al., 2015) or, with "concat", `w * sum(tanh(query + key))`.

    Args:
        use_scale: Learns a scalar that multiplies the product, or the argument of `tanh`.
        dropout: The share of the attention weights that training drops.
    """

    use_scale: bool = False
    score_mode: str = "dot"
    dropout: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.score_mode in ("dot", "concat"), self, "score_mode", self.score_mode, "'dot' or 'concat'")

    def build(self, input_shape: Any) -> None:
        self.scale = self.add_weight((), "ones", name="scale") if self.use_scale else None
        if self.score_mode == "concat":
            self.concat_score_weight = self.add_weight((), "ones", name="concat_score_weight")

    def _scores(self, query: Tensor, key: Tensor) -> Any:
        scale = 1 if self.scale is None else self.scale
        if self.score_mode == "dot":
            return full_precision(query) @ ops.swapaxes(key, -1, -2) * scale
        return self.concat_score_weight * ops.sum(ops.tanh(_pair_sums(query, key) * scale), -1)


class AdditiveAttention(Unprojected):
    """Scores `sum(scale * tanh(query + key))`, with a learned `scale` for each feature (Bahdanau et al., 2015)."""

    use_scale: bool = True
    dropout: float = 0.0
    _: KW_ONLY
    seed: int | None = None

    def build(self, input_shape: Any) -> None:
        valid = isinstance(input_shape[0], list | tuple)
        require(valid, self, "input_shape", input_shape, "a list of inputs: [query, value], and perhaps a key")
        self.scale = self.add_weight(input_shape[0][-1:], name="scale") if self.use_scale else None

    def _scores(self, query: Tensor, key: Tensor) -> Any:
        return ops.sum(ops.tanh(_pair_sums(query, key)) * (1 if self.scale is None else self.scale), -1)


class Projected(Attending):
    """Attention in several heads, each on its own projections of the query, the key and the value."""

    if TYPE_CHECKING:  # checkers do not know `_follows`, and would put these before a subclass's fields
        _: KW_ONLY
    dropout: float = 0.0
    use_bias: bool = True
    sliding_window: int | None = None
    flash_attention: bool | None = None
    kernel_initializer: InitializerLike = "glorot_uniform"
    bias_initializer: InitializerLike = "zeros"
    kernel_regularizer: RegularizerLike = None
    bias_regularizer: RegularizerLike = None
    activity_regularizer: RegularizerLike = None
    kernel_constraint: ConstraintLike = None
    bias_constraint: ConstraintLike = None
    use_gate: bool = False
    seed: int | None = None

    _public: ClassVar[tuple[str, ...]] = ()
    """The projections whose attributes have no underscore in Keras. Weight files follow these names."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if self.built and name.endswith(("_regularizer", "_constraint")):
            for projection in self._parts(EinsumDense):
                setattr(projection, name, value)

    def _require_positive(self, *fields: str) -> None:
        for field in fields + ("sliding_window",) * (self.sliding_window is not None):
            require_count(self, field, getattr(self, field))

    def _attribute(self, role: str) -> str:
        return f"{role}_dense" if role in self._public else f"_{role}_dense"

    def _add_projection(self, role: str, input_shape: Any, sizes: Any, summed: int = 1) -> None:
        """A map from the last `summed` axes to new ones of `sizes`."""
        options = {}
        for field in EinsumDense._parameters.keys() & self._parameters.keys():
            if field.startswith(("kernel", "bias", "activity")):
                given = getattr(self, field)  # an initializer repeats its values, so each projection needs a new one
                renew = field.endswith("initializer") and isinstance(given, Configurable)
                options[field] = type(given).from_config(given.get_config()) if renew else given
        old, new = "ab"[:summed], "cdefghij"[: len(sizes)]
        dense = EinsumDense(
            f"...{old},{old}{new}->...{new}",
            sizes,
            "sigmoid" if role == "gate" else None,
            new if self.use_bias else None,
            name="attention_output" if role == "output" else role,
            trainable=self.trainable,
            dtype=self.dtype_policy,
            **options,
        )
        dense.build(input_shape)
        setattr(self, self._attribute(role), dense)

    def _sizes(self) -> tuple[Any, ...]:
        """The heads of the query and of the key, the sizes of a key and of a value, and the output's shape if set."""
        raise NotImplementedError

    def build(self, query_shape: Any, value_shape: Any, key_shape: Any = None) -> None:  # type: ignore[override]
        heads, shared, key_size, value_size, output_shape = self._sizes()
        self._add_projection("query", query_shape, (heads, key_size))
        self._add_projection("key", key_shape or value_shape, (shared, key_size))
        if self.use_gate:
            self._add_projection("gate", query_shape, (heads, value_size))
        self._add_projection("value", value_shape, (shared, value_size))
        self._add_projection("output", (*query_shape[:-1], heads, value_size), output_shape or query_shape[-1:], 2)

    def _project(self, role: str, x: Tensor) -> Any:
        return getattr(self, self._attribute(role))(with_mask(x, None))

    def _attended(self, rank: int) -> tuple[int, ...]:
        return tuple(range(1, rank - 1))

    def call(
        self,
        query: Tensor,
        value: Tensor,
        key: Tensor | None = None,
        query_mask: Any = None,
        value_mask: Any = None,
        key_mask: Any = None,
        attention_mask: Any = None,
        return_attention_scores: bool = False,
        training: Any = None,
        use_causal_mask: bool = False,
    ) -> Any:
        key = value if key is None else key
        self._check_shapes(query, value, key)
        attended = self._attended(query.ndim)
        count, last = len(attended), tuple(range(-len(attended), 0))
        ordered = use_causal_mask or self.sliding_window
        require(count == 1 or not ordered, self, "attention_axes", attended, "one, for a causal mask or a window")

        def spread(mask: Any, x: Tensor, other_side: int) -> Any:
            """As the scores are: `(*other axes, heads, *queries, *keys)`. The features' axis stands for the heads'."""
            if mask is None:
                return None
            return ops.expand_dims(
                ops.moveaxis(ops.align_mask(mask, x), attended, last), [a + other_side for a in last]
            )

        masks = [spread(query_mask, query, 0), spread(value_mask, value, -count), spread(key_mask, key, -count)]
        q, k, v = self._project("query", query), self._project("key", key), self._project("value", value)
        if (repeats := q.shape[-2] // k.shape[-2]) > 1:
            k, v = ops.repeat(k, repeats, axis=-2), ops.repeat(v, repeats, axis=-2)
        rows = "abcdefghij"[: query.ndim]  # the last is the heads'
        columns = "".join(letter.upper() if axis in attended else letter for axis, letter in enumerate(rows))
        pairs = "".join([*filter(str.islower, columns), *(side[a] for side in (rows, columns) for a in attended)])
        scores = ops.einsum(f"{rows}z,{columns}z->{pairs}", full_precision(q) * q.shape[-1] ** -0.5, k)
        masks.append(None if attention_mask is None else self._fitted(attention_mask, scores, count))
        weights = self._weights(scores, masks, use_causal_mask, self.sliding_window, last)
        if "averages" in self._habits or ("averages unless scored" in self._habits and not return_attention_scores):
            weights = _evenly_if_none(weights, last)
        y = ops.einsum(f"{pairs},{columns}z->{rows}z", self._dropped(weights, training), v)
        y = with_mask(self._project("output", y * self._project("gate", query) if self.use_gate else y), query_mask)
        return (y, weights) if return_attention_scores else y

    def _fitted(self, attention_mask: Any, scores: Tensor, count: int) -> Tensor:
        given = mask = as_tensor(attention_mask, "bool")
        while 2 * count <= mask.ndim < scores.ndim:
            mask = ops.expand_dims(mask, -2 * count - 1)
        if mask.ndim != scores.ndim or not all(a == 1 or same(a, b) for a, b in zip(mask.shape, scores.shape)):  # noqa: B905
            raise ShapeError(
                f"{self} got an attention_mask of shape {static(given.shape)}, but expected (batch, queries, keys) for "
                f"scores of {static(scores.shape)}.\nFor a mask of the keys alone, pass `mask[:, None, :]`."
            )
        return mask


class MultiHeadAttention(Projected):
    """Scaled dot-product attention in `num_heads` heads (Vaswani et al., 2017), called as `layer(query, value)`.

    Args:
        key_dim: The size of each head's queries and keys, and of its values unless `value_dim` is given.
        dropout: The share of the attention weights that training drops.
        output_shape: Takes the place of the query's last axis in the output.
        attention_axes: Defaults to all but the batch and the features.
        sliding_window: A query sees only the keys less than this many steps away.
        flash_attention: A hint, which changes nothing.
        activity_regularizer: A penalty on each projection.
        use_gate: Multiplies each head's result by a sigmoid of one more projection of the query.

    >>> MultiHeadAttention(2, 4)(ops.ones((3, 5, 8)), ops.ones((3, 7, 6)), return_attention_scores=True)[1].shape
    (3, 2, 5, 7)
    """

    num_heads: int
    key_dim: int
    value_dim: int | None = None
    output_shape: Any = None
    attention_axes: Any = None

    _follows = (
        ("num_heads", "input_dim"),
        ("key_dim", "num_heads"),
        ("value_dim", "key_dim"),
        ("output_shape", "use_bias"),
        ("attention_axes", "output_shape"),
    )
    _public = "query", "key", "value", "output"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.value_dim = self.key_dim if self.value_dim is None else self.value_dim
        self._require_positive("num_heads", "key_dim", "value_dim")

    def _sizes(self) -> tuple[Any, ...]:
        output_shape = self.output_shape and ops.as_shape(self.output_shape)
        return self.num_heads, self.num_heads, self.key_dim, self.value_dim, output_shape

    def _attended(self, rank: int) -> tuple[int, ...]:
        axes = super()._attended(rank) if self.attention_axes is None else ops.as_axes(self.attention_axes, rank)
        valid = axes and not {0, rank - 1} & set(axes)
        require(valid, self, "attention_axes", self.attention_axes, "axes between the batch's and the features'")
        return axes

    def _penalize_activity(self, outputs: Any) -> None:
        """The last projection has done so."""


class GroupedQueryAttention(Projected):
    """`MultiHeadAttention` in which each head of keys and values serves several of queries (Ainslie et al., 2023)."""

    head_dim: int
    num_query_heads: int
    num_key_value_heads: int

    _follows = (("head_dim", "input_dim"), ("num_query_heads", "head_dim"), ("num_key_value_heads", "num_query_heads"))

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("head_dim", "num_query_heads", "num_key_value_heads")
        heads, shared = self.num_query_heads, self.num_key_value_heads
        require(heads % shared == 0, self, "num_query_heads", heads, f"a multiple of num_key_value_heads={shared}")

    def _sizes(self) -> tuple[Any, ...]:
        return self.num_query_heads, self.num_key_value_heads, self.head_dim, self.head_dim, None


GroupQueryAttention = GroupedQueryAttention
