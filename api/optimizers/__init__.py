"""Optimizers."""

from lamella.optim.kalman.filter import EKF, ExtendedKalmanFilter
from lamella.optim.optimizer import Optimizer, get
from lamella.optim.rules import SGD, Adam, Adamax, AdamW, RMSprop

__all__ = ["EKF", "SGD", "Adam", "AdamW", "Adamax", "ExtendedKalmanFilter", "Optimizer", "RMSprop", "get"]
