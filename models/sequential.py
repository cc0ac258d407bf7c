"""A model that is a plain stack of layers."""

from collections.abc import Iterable, Mapping
from functools import wraps
from typing import Any, Self

from lamella.core.dtypes import working
from lamella.core.graph.symbolic import KerasTensor
from lamella.layers.calling import shapes_of, with_masks
from lamella.layers.inputs import Input, InputLayer
from lamella.layers.layer import Layer
from lamella.models.model import Model
from lamella.models.wiring import Wiring


class Sequential(Model):
    """Passes its input through each layer in turn. With an `Input` first, it is built at once.

    >>> from lamella.layers import Dense
    >>> Sequential([Input((4,)), Dense(8, "relu"), Dense(1)]).output_shape
    (None, 1)
    """

    _always_configured, _edited = ("name", "trainable"), False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if constructor := vars(cls).get("__init__"):

            @wraps(constructor)
            def construct(self: Sequential, *args: Any, **kwargs: Any) -> None:
                constructor(self, *args, **kwargs)
                self._edited = False  # it will add its own layers again

            cls.__init__ = construct  # type: ignore[method-assign]

    def __init__(self, layers: Iterable[Any] | None = None, trainable: bool = True, name: str | None = None) -> None:
        super().__init__(trainable=trainable, name=name)
        self._layers, self._declared, self.autocast = [], False, False
        self._tensors: list[Any] = []  # the symbolic input, then each layer's output
        self._extend(layers or ())

    def add(self, layer: Any) -> None:
        self._extend([layer])
        self._edited |= "_building" not in vars(self)

    def pop(self) -> Layer:
        """Removes the last layer, and returns it."""
        *self._layers, last = self._layers
        self._forget(last)
        self._edited = True
        self._tensors = self._tensors[: len(self._layers) + 1]
        self._connect()
        return last

    def _extend(self, more: Iterable[Any]) -> None:
        layers, tensors = list(self._layers), list(self._tensors)
        by_name = {layer.name: layer for layer in layers}
        for layer in more:
            layer = layer.origin.function if isinstance(layer, KerasTensor) and layer.origin else layer
            if not isinstance(layer, Layer):
                raise TypeError(f"{self} got {layer!r}, but expected a layer.\nPass an instance, such as `Dense(8)`.")
            if by_name.setdefault(layer.name, layer) is not layer:
                raise ValueError(f"{self} already has a layer named {layer.name!r}.\nGive each layer its own name.")
            if isinstance(layer, InputLayer):
                if layers or tensors:
                    raise ValueError(f"{self} got an `Input` after its start, but expected at most one, first.")
                tensors, self._declared = [layer.output], True
                continue
            if not layers and not tensors and layer._sample_shape is not None:
                tensors, self._declared = [Input(layer._sample_shape)], True
            if tensors:
                tensors.append(layer(tensors[-1]))
            if not self.trainable:
                layer.trainable = False
            layers.append(layer)
        self._layers, self._tensors = layers, tensors
        self._connect()

    def _connect(self) -> None:
        self.built = len(self._tensors) > 1
        self._wiring = Wiring(str(self), self._tensors[0], self._tensors[-1]) if self.built else None
        self.input_shape = shapes_of(self._tensors[0]) if self._tensors else None

    def build(self, input_shape: Any = None, dtype: Any = None) -> None:
        if not self._tensors and isinstance(input_shape, tuple | list) and not isinstance(input_shape[0], tuple | list):
            tensors = [Input(input_shape[1:], dtype=working(dtype))]
            for layer in self._layers:
                tensors.append(layer(tensors[-1]))
            self._tensors = tensors
            self._connect()

    def _build_for(self, inputs: Any, named: dict[str, Any]) -> None:
        if not self._layers:
            raise ValueError(f"{self} has no layers.\nAdd some before it is used.")
        self.build(shapes_of(inputs) if getattr(inputs, "ndim", 0) else None, getattr(inputs, "dtype", None))

    def _declared_inputs(self) -> list[Any]:
        return self._tensors[:1] if self._declared else []

    def call(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        x = self._wiring.checked(inputs, mask)[0] if self._wiring and self._declared else with_masks(inputs, mask)
        for layer in self._layers:
            x = layer(x)
        return x

    @property
    def _is_wired(self) -> bool:
        return type(self).__init__ is Sequential.__init__

    def get_config(self) -> dict[str, Any]:
        from lamella.models.saving.configs import serialize_keras_object

        by_fields = hasattr(type(self).__init__, "from_fields")
        if not (self._is_wired or by_fields):
            if self._edited:
                raise ValueError(
                    f"{self} had layers added or popped after its constructor, so that cannot make it again.\n"
                    "Put its `layers` in a plain `Sequential`, or use `save_weights`."
                )
            return super().get_config()
        layers = [x.origin.function for x in self._declared_inputs()] + self._layers
        own = {name: getattr(self, name) for name in self._parameters if name not in Sequential._parameters}
        return own | {"name": self.name, "trainable": self.trainable, "layers": serialize_keras_object(layers)}

    def get_build_config(self) -> dict[str, Any] | None:
        return {"input_shape": self.input_shape} if self._declared else super().get_build_config()

    @classmethod
    def _construct(cls, config: Mapping[str, Any]) -> Self:
        from lamella.models.saving.configs import deserialize_keras_object

        if cls.__init__ is not Sequential.__init__:
            return super()._construct(config)
        model = cls(deserialize_keras_object(config["layers"]), name=config.get("name"))
        return model._with_trainable(config.get("trainable", True))
