"""`Layer`, and the layers."""

# The lists of names read better filled than one to a line.
# fmt: off
# ruff: noqa: I001, RUF022
from lamella.layers import merging, preprocessing, recurrent, spatial
from lamella.layers.attention import (
    AdditiveAttention, Attention, GroupedQueryAttention, GroupQueryAttention, MultiHeadAttention,
)
from lamella.layers.continuous_mps import ContinuousMPS
from lamella.layers.dense import Dense
from lamella.layers.einsum_dense import EinsumDense
from lamella.layers.functions import Identity, Lambda
from lamella.layers.input_spec import InputSpec
from lamella.layers.inputs import Input, InputLayer
from lamella.layers.layer import Layer
from lamella.layers.merging import *
from lamella.layers.neural_gpu import NeuralGPU, NeuralGPUCell
from lamella.layers.noise import (
    ActivityRegularization, AlphaDropout, Dropout, GaussianDropout, GaussianNoise, SpatialDropout1D, SpatialDropout2D,
)
from lamella.layers.nonlinear import ELU, Activation, LeakyReLU, Maxout, PReLU, ReLU, Softmax
from lamella.layers.normalization import (
    BatchNormalization, GroupNormalization, LayerNormalization, RMSNormalization, UnitNormalization,
)
from lamella.layers.point_cloud import PointCloudConv
from lamella.layers.preprocessing import *
from lamella.layers.recurrent import *
from lamella.layers.reshaping import Flatten, Permute, RepeatVector, Reshape, SplitLogits
from lamella.layers.segments import SegmentInput, UnsegmentInput
from lamella.layers.soft_tree import SoftDecisionTree
from lamella.layers.spatial import *
from lamella.layers.universal_transformer import UniversalTransformer
from lamella.layers.warping import WarpRBF

__all__ = [
    "Activation", "ActivityRegularization", "AdditiveAttention", "AlphaDropout", "Attention", "BatchNormalization",
    "ContinuousMPS", "Dense", "Dropout", "ELU", "EinsumDense", "Flatten", "GaussianDropout", "GaussianNoise",
    "GroupNormalization", "GroupQueryAttention", "GroupedQueryAttention", "Identity", "Input", "InputLayer",
    "InputSpec", "Lambda", "Layer", "LayerNormalization", "LeakyReLU", "Maxout", "MultiHeadAttention", "NeuralGPU",
    "NeuralGPUCell", "PReLU", "Permute", "PointCloudConv", "RMSNormalization", "ReLU", "RepeatVector", "Reshape",
    "SegmentInput", "SoftDecisionTree", "Softmax", "SpatialDropout1D", "SpatialDropout2D", "SplitLogits",
    "UnitNormalization", "UniversalTransformer", "UnsegmentInput", "WarpRBF",
]
__all__ += merging.__all__
__all__ += preprocessing.__all__
__all__ += recurrent.__all__
__all__ += spatial.__all__
