"""Models as scikit-learn estimators."""
# mypy: disable-error-code="import-untyped, misc"

import copy
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from scipy.special import expit, softmax
from sklearn import base
from sklearn.utils import check_random_state, class_weight, multiclass, validation

from lamella.core import tree
from lamella.core.config import made_from
from lamella.core.convert import as_tensor
from lamella.core.errors import ShapeError, require
from lamella.core.ops.entropy import known_logits
from lamella.core.random import _global, set_random_seed
from lamella.layers.layer import Layer
from lamella.models.cloning import clone_model
from lamella.models.model import Model
from lamella.models.saving.layout import layout
from lamella.models.saving.settings import apply_settings, settings_of

_ROWS = {"accept_sparse": "csr", "allow_nd": True}


@contextmanager
def _seeded(random_state: Any) -> Iterator[None]:
    """Fixes the global generators for the length of the block, and then puts them back."""
    if random_state is None:
        yield
        return
    seed = int(check_random_state(random_state).randint(2**31 - 1))
    python, numpy, own = random.getstate(), np.random.get_state(), _global.state.numpy()
    set_random_seed(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        _global.state.assign(own)


def _afresh(model: Model) -> Model:
    """Compiled alike, and with new weights, except in frozen layers: those could not learn theirs again."""
    clone, optimizer = clone_model(model), model.optimizer
    if model.compiled and optimizer:
        given = copy.deepcopy(vars(model)["_compile_arguments"])
        clone.compile(made_from(type(optimizer), optimizer.get_config()), **given, run_eagerly=model.run_eagerly)
        apply_settings(clone, settings_of(model))  # the optimizer has some too
    parts = layout(clone)
    for path, part in layout(model).items():
        if isinstance(part, Layer) and not part.trainable:
            for old, new in zip(part._own_variables(), parts[path]._own_variables(), strict=True):
                new.assign(old)
    return clone


class _Estimator(base.BaseEstimator):
    model_: Any
    _one_target = False

    def __init__(
        self,
        model: Any,
        warm_start: bool = False,
        model_kwargs: dict[str, Any] | None = None,
        fit_kwargs: dict[str, Any] | None = None,
        *,
        random_state: Any = None,
    ) -> None:
        """
        Args:
            model: A function `model(X=X, y=y, **model_kwargs)` that gives a compiled model. Or a compiled model, which
                is never changed: `fit` trains a copy with new weights, except in frozen layers.
            warm_start: Go on from the weights of the last `fit` or, at first, from those of the model given.
            fit_kwargs: For `Model.fit`. Those given to `fit` come first.
            random_state: Fixes the first weights, the shuffling and the dropout.
        """
        self.model, self.warm_start, self.random_state = model, warm_start, random_state
        self.model_kwargs, self.fit_kwargs = model_kwargs, fit_kwargs

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, **kwargs: Any) -> Self:
        """Trains `model_`, and keeps what its `fit` returns as `history_`. Other arguments go to `Model.fit`."""
        if first := not (self.warm_start and hasattr(self, "model_")):
            self.__dict__.pop("model_", None)  # if this fails, the old model must not be read with the new classes
        options = {"verbose": 0} | (self.fit_kwargs or {}) | kwargs
        X, y = self._data(X, y, first)
        if sample_weight is not None:
            options["sample_weight"] = validation._check_sample_weight(sample_weight, X, ensure_non_negative=True)
        with _seeded(self.random_state):
            model = self._new_model(X, y) if first else self.model_
            if (held_out := options.get("validation_data")) is not None:
                valid = isinstance(held_out, tuple | list) and len(held_out) in (2, 3)
                require(valid, type(self).__name__, "validation_data", type(held_out), "(X, y) or (X, y, weights)")
                other_X, other_y, *weights = held_out
                other_X, other_y = self._data(other_X, other_y, first=False)
                options["validation_data"] = other_X, self._targets(model, X, other_y), *weights
            self.history_ = model.fit(X, self._targets(model, X, y), **self._options(options, y))
        self.model_ = model
        return self

    def _new_model(self, X: Any, y: Any) -> Any:
        who = type(self).__name__
        model: Model | None
        if isinstance(self.model, Model):
            require(not self.model_kwargs, who, "model_kwargs", self.model_kwargs, "None, unless `model` is a function")
            model = copy.deepcopy(self.model) if self.warm_start else _afresh(self.model)
        else:
            model = self.model(X=X, y=y, **(self.model_kwargs or {})) if callable(self.model) else None
        valid = isinstance(model, Model) and model.compiled and model.optimizer
        require(valid, who, "model", self.model, "a compiled model, or a function that returns one")
        return model

    def _data(self, X: Any, y: Any, first: bool) -> tuple[Any, Any]:
        """Checked arrays, with the targets as a matrix."""
        if y is None and not self.__sklearn_tags__().target_tags.required:
            return validation.validate_data(self, X, reset=first, **_ROWS), None
        X, y = validation.validate_data(self, X, y, reset=first, multi_output=True, y_numeric=True, **_ROWS)
        self._one_target = y.ndim == 1 if first else self._one_target
        return X, y.reshape(len(y), -1)

    def _targets(self, model: Any, X: Any, y: Any) -> Any:
        return y

    def _options(self, options: dict[str, Any], y: Any) -> dict[str, Any]:
        return options

    def _outputs(self, X: Any) -> Any:
        validation.check_is_fitted(self)
        X = validation.validate_data(self, X, reset=False, **_ROWS)
        y = tree.flatten(self.model_.predict(X, verbose=0))[0]
        return y[:, None] if y.ndim == 1 else y


class SKLearnRegressor(base.RegressorMixin, _Estimator):
    """A model as a regressor. The model gets `y` as `(samples, targets)`."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def predict(self, X: Any) -> Any:
        y = self._outputs(X)
        return y.reshape(len(y)) if self._one_target else y.astype("float64")  # as scikit-learn requires of several


class SKLearnTransformer(base.ClassNamePrefixFeaturesOutMixin, base.TransformerMixin, _Estimator):
    """A model as a transformer: it is trained as a regressor is, and `transform` gives its output."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def _targets(self, model: Any, X: Any, y: Any) -> Any:
        self._n_features_out = _sample(model, X).shape[-1]
        return y

    def transform(self, X: Any) -> Any:
        return self._outputs(X)


def _sample(model: Any, X: Any) -> Any:
    """The model's output for one row."""
    return tree.flatten(model(as_tensor(X[:1]), training=False))[0]


def _formula(model: Any) -> tuple[str, dict[str, Any]]:
    """The name and the options of the model's loss, if it is a built-in one."""
    return next((loss.formula() for loss in tree.flatten(model._compiled_loss.losses)), None) or ("", {})


class SKLearnClassifier(base.ClassifierMixin, _Estimator):
    """A model as a classifier, for labels of any type. A function that makes the model gets `y` one-hot.

    The model has an output for each of `classes_` or, with two classes, may have just one for the second.
    """

    def _data(self, X: Any, y: Any, first: bool) -> tuple[Any, Any]:
        X, y = validation.validate_data(self, X, y, reset=first, **_ROWS)
        multiclass.check_classification_targets(y)
        if first:
            self.classes_ = np.unique(y)
        require(len(self.classes_) > 1, "SKLearnClassifier", "classes", self.classes_, "more than one class")
        return X, (self._numbers("y", y)[:, None] == np.arange(len(self.classes_))).astype("float32")

    def _numbers(self, name: str, labels: Any) -> Any:
        numbers = {label: number for number, label in enumerate(self.classes_.tolist())}
        unknown = set(labels := np.asarray(labels, object).tolist()) - numbers.keys()
        require(not unknown, "SKLearnClassifier", name, unknown, f"labels among {list(numbers)}")
        return np.array([numbers[label] for label in labels], "int32")

    def _targets(self, model: Any, X: Any, y: Any) -> Any:
        output, (name, options) = _sample(model, X), _formula(model)
        width, count = math.prod(output.shape), len(self.classes_)
        if width != count and (width, count) != (1, 2):
            raise ShapeError(
                f"SKLearnClassifier got a model with {width} outputs, but expected one for each of {count} classes.\n"
                "Make the model in a function, and end it with `Dense(y.shape[1], 'softmax')`."
            )
        # A loss with `from_logits` sees through a last softmax or sigmoid, which must not be applied twice.
        link = "sigmoid" if name.startswith("binary") else "softmax"
        raw = options.get("from_logits") and known_logits(output, link, False) is None
        self._link = link if raw else "hinge" if "hinge" in name else None
        return y.argmax(1) if name.startswith("sparse") else y[:, -width:]

    def _options(self, options: dict[str, Any], y: Any) -> dict[str, Any]:
        if not (weights := options.get("class_weight")):
            return options
        if weights == "balanced":
            numbers = np.flatnonzero(y.any(0))
            factors = class_weight.compute_class_weight(weights, classes=numbers, y=y.argmax(1))
        else:
            require(isinstance(weights, dict), "SKLearnClassifier", "class_weight", weights, "a dict or 'balanced'")
            numbers, factors = self._numbers("class_weight", list(weights)), weights.values()
        return options | {"class_weight": dict(zip(numbers.tolist(), factors, strict=True))}

    def predict(self, X: Any) -> Any:
        scores = self.decision_function(X)
        return self.classes_[scores.argmax(1) if scores.ndim == 2 else (scores > 0).astype(int)]

    def decision_function(self, X: Any) -> Any:
        """The model's outputs or, with two classes, one score that is positive for the second."""
        y = self._outputs(X)
        if y.shape[1] == 1:
            return y[:, 0] if self._link else 2 * y[:, 0] - 1
        return y[:, 1] - y[:, 0] if y.shape[1] == 2 else y

    def predict_proba(self, X: Any) -> Any:
        """The outputs, after the softmax or sigmoid of a loss with `from_logits`, scaled to add up to 1."""
        y = self._outputs(X)
        y = softmax(y, 1) if self._link == "softmax" else expit(y) if self._link == "sigmoid" else y
        if self._link == "hinge" or (abs(y - 0.5) > 0.501).any():
            raise ValueError(
                f"SKLearnClassifier got outputs from {y.min():.3g} to {y.max():.3g} that are not "
                "probabilities.\nEnd the model with a softmax, set `from_logits`, or use `decision_function`."
            )
        return np.hstack([1 - y, y]) if y.shape[1] == 1 else y / y.sum(1, keepdims=True)
