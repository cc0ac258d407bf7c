"""`Layer`, and the layers."""

from lamella.layers import preprocessing, recurrent, spatial
from lamella.layers.dense import Dense
from lamella.layers.inputs import Input, InputLayer
from lamella.layers.layer import Layer
from lamella.layers.neural_gpu import NeuralGPU, NeuralGPUCell
from lamella.layers.noise import Dropout
from lamella.layers.nonlinear import Activation, Maxout
from lamella.layers.normalization import BatchNormalization, LayerNormalization
from lamella.layers.preprocessing import *
from lamella.layers.recurrent import *
from lamella.layers.reshaping import Flatten, Reshape
from lamella.layers.segments import SegmentInput, UnsegmentInput
from lamella.layers.spatial import *
from lamella.layers.warping import WarpRBF

__all__ = ["Activation", "Dense", "Dropout", "Flatten", "Input", "InputLayer", "Layer", "Maxout", "Reshape"]
__all__ += ["NeuralGPU", "NeuralGPUCell", "SegmentInput", "UnsegmentInput", "WarpRBF"]
__all__ += ["BatchNormalization", "LayerNormalization"]
__all__ += preprocessing.__all__
__all__ += recurrent.__all__
__all__ += spatial.__all__
