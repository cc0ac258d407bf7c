"""Optimizers."""

from lamella.optim.kalman.filter import EKF, ExtendedKalmanFilter
from lamella.optim.optimizer import Optimizer, get
from lamella.optim.rules import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, Lion, Nadam, RMSprop
from lamella.optim.scaling import LossScaleOptimizer
from lamella.optimizers import schedules

__all__ = [
    "EKF", "SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "ExtendedKalmanFilter", "Lion",
    "LossScaleOptimizer", "Nadam", "Optimizer", "RMSprop", "get", "schedules",
]
