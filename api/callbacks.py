"""Code that runs during training."""

from lamella.models.callbacks.backup import BackupAndRestore
from lamella.models.callbacks.base import Callback, History, LambdaCallback, TerminateOnNaN
from lamella.models.callbacks.checkpoint import ModelCheckpoint
from lamella.models.callbacks.csv_logger import CSVLogger
from lamella.models.callbacks.monitor import EarlyStopping
from lamella.models.callbacks.rates import LearningRateScheduler, ReduceLROnPlateau
from lamella.models.callbacks.tensorboard import TensorBoard

__all__ = [
    "BackupAndRestore", "CSVLogger", "Callback", "EarlyStopping", "History", "LambdaCallback", "LearningRateScheduler",
    "ModelCheckpoint", "ReduceLROnPlateau", "TensorBoard", "TerminateOnNaN",
]
