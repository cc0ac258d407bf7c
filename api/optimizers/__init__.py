"""Optimizers."""

from lamella.optim.kalman.filter import EKF, ExtendedKalmanFilter
from lamella.optim.optimizer import Optimizer, get
from lamella.optim.rules import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, Lion, Nadam, RMSprop
from lamella.optimizers import schedules

__all__ = [
    "EKF", "SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "ExtendedKalmanFilter", "Lion", "Nadam",
    "Optimizer", "RMSprop", "get", "schedules",
]
