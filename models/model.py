"""The base of all models."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, Self

from lamella.core.errors import require, unknown
from lamella.layers.calling import shapes_of
from lamella.layers.layer import Layer
from lamella.models.sources import source_of
from lamella.models.trainer import Trainer
from lamella.models.wiring import Wiring


class _FromWiring:
    """Unlike a property, it gives way to a subclass's own attribute of the same name."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, model: Model | None, _: type) -> Any:
        if model is None or model._wiring is None:
            raise AttributeError(f"{model} has no symbolic inputs or outputs: it was not built from an `Input`.")
        return getattr(model._wiring, self.name)


class Model(Trainer):
    """A layer that can be trained, and whose weights can be saved.

    Subclass it and define `call`, or wire one from symbolic tensors:

    >>> from lamella.layers import Dense, Input
    >>> x = Input((3,))
    >>> Model(x, Dense(2)(x)).count_params()
    8
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(Functional if cls is Model and (args or "inputs" in kwargs) else cls, *args, **kwargs)

    def __init__(self, inputs: Any = None, outputs: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        vars(self)["input_shape"] = None if inputs is None else shapes_of(inputs)
        self._wiring = None if inputs is None and outputs is None else Wiring(str(self), inputs, outputs)
        if self._wiring:
            self._layers, self.built, self.autocast = self._wiring.layers, True, False
            self._pass_on_freezing()

    def build(self, input_shape: Any) -> None:
        """Builds the layers by tracing `call` on inputs of this shape."""
        if type(self).build is Model.build:  # a subclass's own `build` may not have made its weights yet
            self.compute_output_shape(input_shape)

    def _build_for(self, inputs: Any, named: dict[str, Any]) -> None:
        if type(self).build is Model.build:  # the call that is under way builds the layers
            self.built = True
        else:
            super()._build_for(inputs, named)

    def call(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        if self._wiring is None:
            raise NotImplementedError(f"{self} must define `call`, or be made with `Model(inputs, outputs)`.")
        return self._wiring.run(inputs, mask)

    @property
    def _is_wired(self) -> bool:
        """Whether its layers and their calls, and not a constructor of its own, say what it is."""
        plain = type(self).__init__ is Model.__init__
        return self._wiring is not None and (plain or self._wiring.is_all_of(*vars(self)["_arguments"]))

    def get_config(self) -> dict[str, Any]:
        from lamella.models.saving.nodes import wiring_config

        if self._wiring and self._is_wired:
            return {"name": self.name, "trainable": self.trainable} | wiring_config(self._wiring)
        return super().get_config()

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Mapping[str, Any] | None = None) -> Self:
        from lamella.models.saving.names import custom_object_scope

        with custom_object_scope(custom_objects):
            return super().from_config(config)

    @classmethod
    def _construct(cls, config: Mapping[str, Any]) -> Self:
        from lamella.models.saving.configs import deserialize_keras_object, is_wiring
        from lamella.models.saving.nodes import wired

        if is_wiring(config):
            return cls(*wired(config), name=config.get("name"))._with_trainable(config.get("trainable", True))
        return cls(**deserialize_keras_object(dict(config)))

    def _with_trainable(self, trainable: bool) -> Self:
        vars(self)["trainable"] = trainable  # an assignment would pass it on to the layers, which have their own
        return self

    def get_build_config(self) -> dict[str, Any] | None:
        return None if self._declared_inputs() else super().get_build_config()

    def build_from_config(self, config: Mapping[str, Any]) -> None:
        if not self._declared_inputs():
            super().build_from_config(config)

    def get_compile_config(self) -> dict[str, Any] | None:
        """What `compile` was given. None for a model with a `compile` of its own, unless it also defines this."""
        from lamella.models.saving.configs import serialize_keras_object

        if not self.compiled or type(self).compile is not Trainer.compile:
            return None
        given = vars(self)["_compile_arguments"] | {"optimizer": self.optimizer, "run_eagerly": self.run_eagerly}
        return dict(serialize_keras_object(given))

    def compile_from_config(self, config: Mapping[str, Any]) -> None:
        from lamella.models.saving.configs import deserialize_keras_object

        if type(self).compile is Trainer.compile:
            self.compile(**deserialize_keras_object(config))

    def to_json(self, **options: Any) -> str:
        """The model without its weights, for `models.model_from_json`. The options are those of `json.dumps`."""
        from lamella.models.saving.configs import as_json, serialize_keras_object

        return as_json(serialize_keras_object(self), **options)

    @property
    def layers(self) -> list[Layer]:
        """The layers directly inside."""
        return self._parts(Layer)

    def get_layer(self, name: str | None = None, index: int | None = None) -> Layer:
        require((name is None) != (index is None), "get_layer", "(name, index)", (name, index), "exactly one")
        layers = self.layers
        if index is not None:
            require(-len(layers) <= index < len(layers), self, "index", index, f"one below {len(layers)}")
            return layers[index]
        by_name = {layer.name: layer for layer in layers}
        if name not in by_name:
            raise ValueError(unknown("layer", name, by_name))
        return by_name[name]

    input, output = _FromWiring("inputs"), _FromWiring("outputs")
    inputs, outputs = _FromWiring("flat_inputs"), _FromWiring("flat_outputs")

    @property
    def output_shape(self) -> Any:
        return shapes_of(self.output)

    @property
    def output_names(self) -> list[str] | None:
        return self._wiring.output_names if self._wiring else None

    def _declared_inputs(self) -> list[Any]:
        return self._wiring.flat_inputs if self._wiring else []

    def summary(
        self,
        line_length: int | None = None,
        *,
        print_fn: Callable[[str], Any] | None = None,
        expand_nested: bool = False,
        show_trainable: bool = False,
    ) -> None:
        """Prints the layers, with their output shapes and their numbers of weights."""
        from lamella.models.summary import summarize

        (print_fn or print)(summarize(self, line_length, expand_nested, show_trainable))

    def _repr_html_(self) -> str:
        from lamella.models.summary import as_html

        return as_html(self)

    def profile(self, x: Any, y: Any = None, batch_size: int = 32) -> dict[str, float]:
        """Each layer's share of the time of a training step on the first rows, greatest first. No weight changes."""
        from lamella.models.profiling import profile

        self._compiled("profile")
        return profile(self, next(source_of("profile", x, y, None, batch_size, 1).begin()).taken())

    def save(self, filepath: str | os.PathLike[str], overwrite: bool = True) -> None:
        """Writes the whole model to a `.keras` file, for `saving.load_model`. It is as safe as `save_weights`."""
        from lamella.models.saving.archive import save_model

        save_model(self, filepath, overwrite)

    def export(
        self,
        filepath: str | os.PathLike[str],
        format: str | None = None,
        verbose: bool | None = None,
        input_signature: Any = None,
        *,
        opset_version: int | None = None,
    ) -> None:
        """Writes what the model computes in inference to an ONNX file, which runs without lamella.

        Args:
            format: "onnx". It may be left out if the name ends in `.onnx`.
            input_signature: A list with an `InputSpec` or an example, or a structure of them, for each argument of
                the call. A size of None stays free. By default, the model's inputs, or those of its first call.
            opset_version: 18, or a later one.
        """
        from lamella.models.exporting.model import export

        named = format is None and os.fspath(filepath).endswith(".onnx")
        require(format == "onnx" or named, "export", "format", format, "'onnx', the only one")
        export(self, filepath, input_signature, opset_version)
        if verbose:
            print(f"Exported {self.name!r} to {os.fspath(filepath)}.")

    def save_weights(
        self, filepath: str | os.PathLike[str], overwrite: bool = True, max_shard_size: float | None = None
    ) -> None:
        """Writes the weights and the optimizer's state to a `.weights.h5` file, which Keras can read.

        The path holds the old file or the whole new one, whatever happens meanwhile.
        """
        from lamella.models.saving.weights import save_weights

        expected = "None: shards cannot be replaced all at once, and one file of any size needs no more memory"
        require(max_shard_size is None, "save_weights", "max_shard_size", max_shard_size, expected)
        save_weights(self, filepath, overwrite)

    def load_weights(self, filepath: str | os.PathLike[str], skip_mismatch: bool = False) -> None:
        """Reads the weights in any of Keras's files. If it is damaged or does not fit, nothing changes.

        With `skip_mismatch`, the layers that do not fit stay as they are, and a warning names them.
        """
        from lamella.models.saving.loading import load_weights

        load_weights(self, filepath, skip_mismatch)


class Functional(Model):
    """What `Model(inputs, outputs)` makes. Default names and weight files know it by this name."""
