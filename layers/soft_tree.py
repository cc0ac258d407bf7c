"""A decision tree whose branches are chances, so that it can learn by gradient descent."""

from typing import Any

import numpy as np

from lamella.core import ops, random
from lamella.core.errors import require
from lamella.core.tensor import Tensor
from lamella.layers.initializers import Constant
from lamella.layers.layer import Layer
from lamella.layers.sizes import check_features, features_of, require_sizes


class SoftDecisionTree(Layer):
    """The chance of reaching each leaf, if node `j` goes left with the chance `sigmoid(kernel[j] . x - bias[j])`.

    Maps `(batch, features)` to `(batch, 2**depth)`. The children of node `j` are `2j + 1` and `2j + 2`. A `Dense` after
    it gives each leaf a prediction. From Kontschieder et al., 2015.

    Args:
        features_per_node: Each node sees only this many features, which are drawn once and kept in `self.features`.
        routing: "soft", or "stochastic" to follow one path: a sampled one in training, and otherwise the likelier
            branch at each node. That path's leaf gets its chance, and the others 0.
        seed: Fixes the features and the sampled paths.

    >>> SoftDecisionTree(3)(ops.zeros((1, 5))).numpy()
    array([[0.125, 0.125, 0.125, 0.125, 0.125, 0.125, 0.125, 0.125]],
          dtype=float32)
    """

    depth: int
    features_per_node: int | None = None
    routing: str = "soft"
    seed: int | None = None

    supports_masking = True

    _precise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_sizes(self, "depth")
        require(self.depth <= 30, self, "depth", self.depth, "at most 30, as there are 2**depth leaves")
        require_sizes(self, "features_per_node", optional=True)
        require(self.routing in ("soft", "stochastic"), self, "routing", self.routing, "'soft' or 'stochastic'")
        self.seed_generator = random.SeedGenerator(self.seed)

    def build(self, input_shape: Any) -> None:
        self._width = width = features_of(self, input_shape)
        nodes, seen = 2**self.depth - 1, self.features_per_node or width
        require(seen <= width, self, "features_per_node", seen, f"at most the {width} features of its input")
        self.kernel = self.add_weight((nodes, seen), name="kernel")
        self.bias = self.add_weight((nodes,), "zeros", name="bias")
        if self.features_per_node:
            generator = np.random.default_rng(self.seed_generator.state.numpy())
            drawn = np.array([generator.choice(width, seen, replace=False) for _ in range(nodes)], "int32")
            self.features = self.add_weight(drawn.shape, Constant(drawn), "int32", trainable=False, name="features")

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        check_features(self, inputs, self._width)
        x = ops.cast(inputs, self.dtype)
        return self._all_paths(x) if self.routing == "soft" else self._one_path(x, training)

    def _all_paths(self, x: Tensor) -> Tensor:
        if self.features_per_node:
            scores = ops.sum(ops.take(x, self.features, 1) * self.kernel, -1) - self.bias
        else:
            scores = x @ ops.transpose(self.kernel) - self.bias
        reach = ops.ones((x.shape[0], 1), x.dtype)
        for level in ops.split(scores, [2**above - 1 for above in range(1, self.depth)], 1):
            children = ops.stack([reach * ops.sigmoid(level), reach * ops.sigmoid(-level)], -1)
            reach = ops.reshape(children, (x.shape[0], 2 * level.shape[1]))
        return reach

    def _one_path(self, x: Tensor, training: bool) -> Tensor:
        """Reads only the nodes on each row's path."""
        rows = x.shape[:1]

        def descend(carry: tuple[Tensor, Tensor], _: None) -> tuple[tuple[Tensor, Tensor], None]:
            node, reach = carry
            seen = ops.take_along_axis(x, ops.take(self.features, node, 0), 1) if self.features_per_node else x
            score = ops.sum(seen * ops.take(self.kernel, node, 0), 1) - ops.take(self.bias, node, 0)
            if training:
                left = random.uniform(rows, dtype=x.dtype, seed=self.seed_generator) < ops.sigmoid(score)
            else:
                left = score >= 0
            return (2 * node + 2 - ops.cast(left, "int32"), reach * ops.sigmoid(ops.where(left, score, -score))), None

        (node, reach), _ = ops.scan(descend, (ops.zeros(rows, "int32"), ops.ones(rows, x.dtype)), length=self.depth)
        leaves = 2**self.depth
        return ops.where(ops.one_hot(node - (leaves - 1), leaves, dtype="bool"), reach[:, None], 0)
