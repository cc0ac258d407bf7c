"""Optimizers."""

from lamella.optim.optimizer import Optimizer, get
from lamella.optim.rules import SGD, Adam, Adamax, AdamW, RMSprop

__all__ = ["SGD", "Adam", "AdamW", "Adamax", "Optimizer", "RMSprop", "get"]
