"""Layers for sequences: those that carry a state through one, their cells, and those that make masks."""

from lamella.layers.recurrent.attending import AttentionCellWrapper
from lamella.layers.recurrent.cells import GRUCell, LSTMCell, SimpleRNNCell
from lamella.layers.recurrent.convolutional import ConvLSTM2D
from lamella.layers.recurrent.embedding import Embedding, Masking
from lamella.layers.recurrent.factored import GLSTMCell, TimeFreqLSTMCell
from lamella.layers.recurrent.rnn import RNN
from lamella.layers.recurrent.shorthands import GRU, LSTM, SimpleRNN
from lamella.layers.recurrent.stacks import MultiRNNCell, StackedRNNCells
from lamella.layers.recurrent.wrappers import Bidirectional, TimeDistributed

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "AttentionCellWrapper",
    "Bidirectional",
    "ConvLSTM2D",
    "Embedding",
    "GLSTMCell",
    "GRUCell",
    "LSTMCell",
    "Masking",
    "MultiRNNCell",
    "SimpleRNN",
    "SimpleRNNCell",
    "StackedRNNCells",
    "TimeDistributed",
    "TimeFreqLSTMCell",
]
