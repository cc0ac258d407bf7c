"""Operations on tensors, with Keras's names."""

from lamella.core.graph.autodiff import custom_gradient
from lamella.core.ops.arithmetic import (
    abs, absolute, add, arccos, arcsin, arctan, bitwise_and, bitwise_invert, bitwise_or, bitwise_xor, cast, ceil, clip,
    cos, divide, divide_no_nan, equal, erf, exp, expm1, floor, floor_divide, greater, greater_equal, isfinite, isinf,
    isnan, less, less_equal, log, log1p, logical_and, logical_not, logical_or, logical_xor, maximum, minimum, mod,
    multiply, negative, not_equal, power, reciprocal, round, rsqrt, sign, sin, sqrt, square, stop_gradient, subtract,
    tan, tanh, true_divide, where,
)
from lamella.core.ops.attention import dot_product_attention
from lamella.core.ops.branches import cond, fori_loop, while_loop
from lamella.core.ops.complex import conj, conjugate, imag, real, view_as_complex, view_as_real
from lamella.core.ops.convolution import conv, conv_transpose, depthwise_conv, separable_conv
from lamella.core.ops.creation import (
    arange, array, convert_to_numpy, convert_to_tensor, eye, full, full_like, is_tensor, linspace, meshgrid, ones,
    ones_like, zeros, zeros_like,
)
from lamella.core.ops.einstein import einsum
from lamella.core.ops.entropy import binary_crossentropy, categorical_crossentropy, sparse_categorical_crossentropy
from lamella.core.ops.folds import map_reduce_sum, matmul_chain
from lamella.core.ops.geometry import reorder_indices_by_phi, simplex_integral
from lamella.core.ops.hmm import hmm_log_prob
from lamella.core.ops.indexing import (
    flip, get_item, invert_permutation, pad, repeat, roll, set_diag, slice, take, take_along_axis, tril, triu,
)
from lamella.core.ops.lattice import permutohedral_blur
from lamella.core.ops.loops import foldl, foldr, map, recurrent, scan, vectorized_map
from lamella.core.ops.nn import (
    elu, flatten_outer_dims, gelu, hard_sigmoid, leaky_relu, log_softmax, maxout, one_hot, relu, relu6, selu, sigmoid,
    silu, softmax, softplus, softsign, swish,
)
from lamella.core.ops.norms import norm, normalize
from lamella.core.ops.pooling import average_pool, max_pool
from lamella.core.ops.products import dot, matmul, outer, tensordot
from lamella.core.ops.ragged import (
    batch_indices_after_windowing, batch_sizes_after_windowing, edge_indices, flatnonzero, ragged_range,
)
from lamella.core.ops.reductions import (
    all, amax, amin, any, argmax, argmin, argsort, cumsum, logsumexp, max, mean, min, prod, sort, std, sum, top_k,
    top_kth, var,
)
from lamella.core.ops.scatter import scatter_update, segment_sum, slice_update
from lamella.core.ops.shapes import (
    broadcast_to, concatenate, expand_dims, moveaxis, ndim, ravel, reshape, shape, size, split, squeeze, stack,
    swapaxes, tile, transpose, unstack,
)
from lamella.core.ops.signals import wpe_filter
from lamella.core.ops.sparse import sparse_from_features
from lamella.core.ops.statistics import average_impurity, average_shifted_histogram, gini_impurity, variance_impurity
from lamella.ops import image, linalg, nn

__all__ = [
    "abs", "absolute", "add", "all", "amax", "amin", "any", "arange", "arccos", "arcsin", "arctan", "argmax", "argmin",
    "argsort", "array", "average_impurity", "average_pool", "average_shifted_histogram",
    "batch_indices_after_windowing", "batch_sizes_after_windowing", "binary_crossentropy", "bitwise_and",
    "bitwise_invert", "bitwise_or", "bitwise_xor", "broadcast_to", "cast", "categorical_crossentropy", "ceil", "clip",
    "concatenate", "cond", "conj", "conjugate", "conv", "conv_transpose", "convert_to_numpy", "convert_to_tensor",
    "cos", "cumsum", "custom_gradient", "depthwise_conv", "divide", "divide_no_nan", "dot", "dot_product_attention",
    "edge_indices", "einsum", "elu", "equal", "erf", "exp", "expand_dims", "expm1", "eye", "flatnonzero",
    "flatten_outer_dims", "flip", "floor", "floor_divide", "foldl", "foldr", "fori_loop", "full", "full_like", "gelu",
    "get_item", "gini_impurity", "greater", "greater_equal", "hard_sigmoid", "hmm_log_prob", "imag", "image",
    "invert_permutation", "is_tensor", "isfinite", "isinf", "isnan", "leaky_relu", "less", "less_equal", "linalg",
    "linspace", "log", "log1p", "log_softmax", "logical_and", "logical_not", "logical_or", "logical_xor", "logsumexp",
    "map", "map_reduce_sum", "matmul", "matmul_chain", "max", "max_pool", "maximum", "maxout", "mean", "meshgrid",
    "min", "minimum", "mod", "moveaxis", "multiply", "ndim", "negative", "nn", "norm", "normalize", "not_equal",
    "one_hot", "ones", "ones_like", "outer", "pad", "permutohedral_blur", "power", "prod", "ragged_range", "ravel",
    "real", "reciprocal", "recurrent", "relu", "relu6", "reorder_indices_by_phi", "repeat", "reshape", "roll", "round",
    "rsqrt", "scan", "scatter_update", "segment_sum", "selu", "separable_conv", "set_diag", "shape", "sigmoid", "sign",
    "silu", "simplex_integral", "sin", "size", "slice", "slice_update", "softmax", "softplus", "softsign", "sort",
    "sparse_categorical_crossentropy", "sparse_from_features", "split", "sqrt", "square", "squeeze", "stack", "std",
    "stop_gradient", "subtract", "sum", "swapaxes", "swish", "take", "take_along_axis", "tan", "tanh", "tensordot",
    "tile", "top_k", "top_kth", "transpose", "tril", "triu", "true_divide", "unstack", "var", "variance_impurity",
    "vectorized_map", "view_as_complex", "view_as_real", "where", "while_loop", "wpe_filter", "zeros", "zeros_like",
]
