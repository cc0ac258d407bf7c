"""Models as scikit-learn estimators. scikit-learn is imported when one is first asked for."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lamella.core.extras import optional

if TYPE_CHECKING:
    from lamella.models.wrappers import SKLearnClassifier, SKLearnRegressor, SKLearnTransformer

__all__ = ["SKLearnClassifier", "SKLearnRegressor", "SKLearnTransformer"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    optional("sklearn", "sklearn")
    return getattr(import_module("lamella.models.wrappers"), name)
