"""Code that runs during training."""

from lamella.models.callbacks import Callback, History, TerminateOnNaN

__all__ = ["Callback", "History", "TerminateOnNaN"]
