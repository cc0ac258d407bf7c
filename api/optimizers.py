"""Optimizers."""

from lamella.optim.optimizer import Optimizer, get
from lamella.optim.rules import SGD, Adam, AdamW, RMSprop

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "get"]
