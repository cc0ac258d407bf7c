"""`Layer`, and the layers."""

from lamella.layers.dense import Dense
from lamella.layers.inputs import Input, InputLayer
from lamella.layers.layer import Layer
from lamella.layers.noise import Dropout
from lamella.layers.nonlinear import Activation, Maxout
from lamella.layers.reshaping import Flatten, Reshape

__all__ = ["Activation", "Dense", "Dropout", "Flatten", "Input", "InputLayer", "Layer", "Maxout", "Reshape"]
