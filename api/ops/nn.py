"""The building blocks of networks, which are also in `ops` itself."""

from lamella.core.ops import (
    average_pool, binary_crossentropy, categorical_crossentropy, conv, conv_transpose, depthwise_conv,
    dot_product_attention, elu, gelu, hard_sigmoid, leaky_relu, log_softmax, max_pool, normalize, one_hot, relu, relu6,
    selu, separable_conv, sigmoid, silu, softmax, softplus, softsign, sparse_categorical_crossentropy, swish,
)

__all__ = [
    "average_pool", "binary_crossentropy", "categorical_crossentropy", "conv", "conv_transpose", "depthwise_conv",
    "dot_product_attention", "elu", "gelu", "hard_sigmoid", "leaky_relu", "log_softmax", "max_pool", "normalize",
    "one_hot", "relu", "relu6", "selu", "separable_conv", "sigmoid", "silu", "softmax", "softplus", "softsign",
    "sparse_categorical_crossentropy", "swish",
]
