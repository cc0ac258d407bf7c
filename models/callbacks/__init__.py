"""Code that runs during training. The loop needs only these names; the built-in callbacks are in the modules."""

from lamella.models.callbacks.base import Callback, CallbackList, History, Logs, TerminateOnNaN

__all__ = ["Callback", "CallbackList", "History", "Logs", "TerminateOnNaN"]
