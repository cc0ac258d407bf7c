"""The base of all layers."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar

from lamella.core import ops, tree
from lamella.core.convert import TensorLike, as_tensor
from lamella.core.device import Array, is_array
from lamella.core.dtypes import is_float, standardize_dtype, working
from lamella.core.errors import DTypeError, OutOfRangeError, ShapeError, require
from lamella.core.graph.symbolic import Call, KerasTensor, infer, record
from lamella.core.holder import assign_all
from lamella.core.naming import auto_name
from lamella.core.precision import DTypePolicy, full_precision
from lamella.core.random import SeedGenerator
from lamella.core.state import using
from lamella.core.tensor import Tensor
from lamella.core.variable import Variable, trial
from lamella.layers import activations, constraints, habits, initializers, regularizers
from lamella.layers.calling import (
    as_tensors,
    by_name,
    completed,
    masks_of,
    parameters,
    scope,
    shapes_of,
    symbolic_inputs,
    with_masks,
)
from lamella.layers.input_spec import check_inputs
from lamella.layers.storing import Storing

_LOOKUPS: dict[str, Callable[[Any], Any]] = {
    "activation": activations.get,
    "initializer": initializers.get,
    "regularizer": regularizers.get,
    "constraint": constraints.get,
}


def _builds_once(build: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(build)
    def wrapper(self: Layer, *args: Any, **kwargs: Any) -> None:
        held = vars(self)
        if held.get("_building"):  # a parent's `build`, called by the subclass's
            return build(self, *args, **kwargs)
        if self.built:
            return None
        self._note_build(args, kwargs)
        held["_building"], before = True, len(held["_created"])
        try:
            with using(trace=None, tapes=0):  # weights are real even when first needed in a trace
                build(self, *args, **kwargs)
        except BaseException:
            self.built, held["_created"] = False, held["_created"][:before]
            raise
        finally:
            del held["_building"]
        self.built = True
        return None

    wrapper.builds_once = True  # type: ignore[attr-defined]
    return wrapper


class Layer(Storing):
    """A computation and its weights. Subclasses create weights in `build`, and compute in `call`.

    Weights and layers in attributes are tracked. `call` gets `training` and `mask` if it names them.

    Args:
        dtype: The type of the weights, or a mixed policy. Float inputs are cast to `compute_dtype`,
            unless `autocast` is off.
        activity_regularizer: A penalty on the output, averaged over the batch.
        input_shape: For the first layer of a `Sequential`, in place of an `Input`. So is `input_dim`.

    >>> class Scale(Layer):
    ...     start: float = 1.0
    ...
    ...     def build(self, input_shape):
    ...         self.gain = self.add_weight(input_shape[-1:], initializers.Constant(self.start))
    ...
    ...     def call(self, x):
    ...         return x * self.gain
    >>> Scale(2.0)([[1.0, 2.0]]).numpy()
    array([[2., 4.]], dtype=float32)
    """

    _: KW_ONLY
    name: Any = None
    trainable: bool = True
    dtype: Any = None
    autocast: bool = True
    activity_regularizer: regularizers.RegularizerLike = None
    input_shape: Any = None
    input_dim: int | None = None

    built = False
    supports_masking = False
    input_spec = None  # type: Any
    _habits = ()  # type: Sequence[str]
    _half = None  # type: str | None
    _precise: ClassVar[bool] = False
    """Whether it works in the type of its weights under a mixed policy too, and only its outputs are rounded."""
    _untracked: ClassVar[tuple[str, ...]] = ("_calls",)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.build is not Layer.build and not hasattr(cls.build, "builds_once"):  # its own, or a mixin's
            cls.build = _builds_once(cls.build)  # type: ignore[method-assign]
        if cls.compute_mask is not Layer.compute_mask and "supports_masking" not in vars(cls):
            cls.supports_masking = True

    def __post_init__(self) -> None:
        self.name = self.name or auto_name(type(self).__name__)
        valid = isinstance(self.name, str) and "/" not in self.name
        require(valid, type(self).__name__, "name", self.name, "a string without '/'")
        self._sample_shape = self.input_shape if self.input_dim is None else (self.input_dim,)
        self.dtype_policy = self.dtype
        self._calls: list[Call] = []
        for field in self._parameters:
            if (lookup := _LOOKUPS.get(field.rpartition("_")[2])) and field in vars(self):
                setattr(self, field, lookup(getattr(self, field)))

    def __setattr__(self, name: str, value: Any) -> None:
        role, _, kind = name.rpartition("_")
        if kind in ("regularizer", "constraint") and (weight := vars(self).get("_named", {}).get(role)) is not None:
            setattr(weight, kind, value := _LOOKUPS[kind](value))
        if self.built and name in vars(self) and (callable(value) or is_array(value)):
            vars(self).setdefault("_replaced", {})[name] = True  # so a file cannot leave it to the constructor
        super().__setattr__(name, value)
        if name == "trainable" and "_calls" in vars(self):
            for variable in self._own_variables():
                variable.trainable = bool(value) and variable.made_trainable
            for layer in self._parts(Layer):
                layer.trainable = value

    @property
    def dtype_policy(self) -> DTypePolicy:
        return DTypePolicy(f"mixed_{self._half}" if self._half else working(self.dtype))

    @dtype_policy.setter
    def dtype_policy(self, value: Any) -> None:
        policy = DTypePolicy(value)
        fits = policy.variable_dtype == self.dtype or not vars(self)["_created"]
        require(fits, self, "dtype_policy", policy, f"one for its weights, which are {self.dtype}")
        self.dtype = policy.variable_dtype
        self._half = None if policy.compute_dtype == self.dtype else policy.compute_dtype

    compute_dtype = property(lambda self: self._half or self.dtype)
    variable_dtype = property(lambda self: self.dtype)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        return config | {"dtype": self.dtype_policy.name} if self._half and "dtype" in config else config

    def _pass_on_freezing(self) -> None:
        """For when the parts are attached: `trainable=False` came too early to reach them."""
        if not self.trainable:
            self.trainable = False

    # For subclasses

    def build(self, input_shape: Any) -> None:
        """Creates the weights, before the first call. The batch size, and any other that varies, may be None."""
        self.built = True

    def call(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{self} must define `call`.")

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        """The output's mask. It is asked for only if `supports_masking` is set."""
        return previous_mask

    def add_weight(
        self,
        shape: Sequence[int] | None = None,
        initializer: initializers.InitializerLike = None,
        dtype: Any = None,
        trainable: bool = True,
        autocast: bool = True,
        regularizer: regularizers.RegularizerLike = None,
        constraint: constraints.ConstraintLike = None,
        name: str | None = None,
    ) -> Variable:
        """A new variable of this layer. Floats start Glorot-uniform by default, and other types as zeros.

        Under a mixed policy, `call` reads it in `compute_dtype` unless `autocast` is off.
        """
        require(not isinstance(shape, str), f"add_weight of {self}", "shape", shape, "a tuple; pass the name as name=")
        dtype = standardize_dtype(dtype or self.dtype)
        if initializer is None:
            initializer = "glorot_uniform" if is_float(dtype) else "zeros"
        weight = self._create(initializers.get(initializer), () if shape is None else shape, dtype, trainable, name)
        weight.regularizer, weight.constraint = regularizers.get(regularizer), constraints.get(constraint)
        weight.trainable, weight.autocast = trainable and self.trainable, autocast
        return weight

    add_variable = add_weight

    def _add_named(self, name: str, /, shape: Sequence[int], **overrides: Any) -> Variable:
        """A weight that follows the fields `{name}_initializer`, `{name}_regularizer` and `{name}_constraint`."""
        options = {kind: getattr(self, f"{name}_{kind}") for kind in ("initializer", "regularizer", "constraint")}
        options |= {"name": name} | overrides
        weight = vars(self).setdefault("_named", {})[name] = self.add_weight(shape, **options)
        return weight

    def add_loss(self, loss: TensorLike) -> None:
        """Inside `call`: adds a term to the model's loss."""
        scope.losses.setdefault(self, []).extend(full_precision(as_tensor(x)) for x in tree.flatten(loss))

    # Calling

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "_calls" not in vars(self):
            raise RuntimeError(f"{type(self).__name__} must call `super().__init__(**kwargs)` in its `__init__`.")
        if any(isinstance(x, KerasTensor) for x in tree.flatten((args, kwargs))):
            call = Call(self, args, kwargs)
            outputs = record(call, infer(call))
            self._calls.append(call)
            return outputs
        try:
            given = self._converted(args, kwargs)
            if self._habits:
                return habits.left(self._habits, given, self._apply(*habits.seen(self._habits, *given)))
            return self._apply(*given)
        except (ShapeError, DTypeError, OutOfRangeError) as error:
            if not hasattr(error, "layer"):  # the innermost layer names itself
                vars(error)["layer"] = self.name
                error.args = error.args if str(self) in str(error) else (f"In {self}: {error}",)
            raise

    def _converted(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args and isinstance(args[0], list | tuple) and tree.is_numbers(args[0]):
            args = as_tensor(args[0]), *args[1:]
        dtype = self.dtype if self._precise else self.compute_dtype
        return as_tensors((args, kwargs), dtype if self.autocast and is_float(dtype) else None)

    def _apply(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = type(self).call
        named = by_name(call, args, kwargs)
        inputs = args[0] if args else next((named[name] for name in [*parameters(call), *named] if name in named), None)
        if self.input_spec:
            check_inputs(self, self.input_spec, inputs)
        self._note_call(inputs, named)
        if not self.built:
            self._build_for(inputs, named)
        if scope.depth == 0 and scope.losses:
            for layer in self._flatten_layers():
                scope.losses.pop(layer, None)

        training = scope.training if named.get("training") is None else named["training"]
        mask = masks_of(inputs) if named.get("mask") is None else named["mask"]
        with scope.entering(training, None if self._precise else self._half):
            outputs = self.call(*args, **completed(call, named, kwargs, training, mask))
            outputs = tree.map_structure(lambda y: y.value if isinstance(y, Variable) else y, outputs)
        if self._precise and self._half:
            outputs = as_tensors(outputs, self._half)
        if self.activity_regularizer:
            self._penalize_activity(outputs)
        return self._masked(inputs, outputs, mask, "mask" in parameters(call))

    def _penalize_activity(self, outputs: Any) -> None:
        for y in tree.flatten(outputs):
            self.add_loss(ops.divide_no_nan(self.activity_regularizer(full_precision(y)), y.shape[0] if y.shape else 1))

    def stateless_call(
        self, trainable_variables: Any, non_trainable_variables: Any, *args: Any, return_losses: bool = False, **kw: Any
    ) -> tuple[Any, ...]:
        """Calls the layer with these values for its variables, and changes none. Gradients reach the values.

        Returns the outputs, the new non-trainable values and, if asked for, the losses.
        """
        if not self.built:
            raise ValueError(f"{self} has no variables to stand in for yet.\nCall it on some data, or call `build`.")
        trainable, state = self.trainable_variables, self.non_trainable_variables
        counts, expected = (len(trainable_variables), len(non_trainable_variables)), (len(trainable), len(state))
        require(counts == expected, self, "the numbers of trainable and other values", counts, str(expected))
        pairs = zip([*trainable, *state], [*trainable_variables, *non_trainable_variables], strict=True)
        given = {variable: as_tensor(value, variable.dtype) for variable, value in pairs}
        with trial():
            for variable, value in given.items():
                variable.assign(value)
            with using(stand_ins=given):
                results = self(*args, **kw), [variable._exact() for variable in state]
                return (*results, self.losses) if return_losses else results

    def _build_for(self, inputs: Any, named: dict[str, Any]) -> None:
        wanted = list(parameters(type(self).build))
        if len(wanted) == 1 and wanted[0].removesuffix("_shape") not in named:
            self.build(shapes_of(inputs))
        else:
            self.build(
                **{name: shapes_of(named[key]) for name in wanted if (key := name.removesuffix("_shape")) in named}
            )

    def _masked(self, inputs: Any, outputs: Any, mask: Any, consumed: bool) -> Any:
        if self.supports_masking:
            return with_masks(outputs, self.compute_mask(inputs, mask))
        if mask is not None and not consumed and masks_of(outputs) is None:
            warnings.warn(
                f"{self} drops the mask of its input, so later layers will treat padding as data. "
                "Set `supports_masking = True` on it, or define `compute_mask`.",
                stacklevel=4,
            )
        return outputs

    def compute_output_shape(self, input_shape: Any) -> Any:
        """The shape of the output, found by tracing `call`."""
        return shapes_of(infer(Call(self, (symbolic_inputs(input_shape, self.dtype),), {})))

    # What it holds

    def _flatten_layers(self) -> list[Layer]:
        """This layer and all those below it, each once, parents first."""
        found: dict[Layer, None] = {}
        pending: list[Layer] = [self]
        while pending:
            if (layer := pending.pop()) not in found:
                found[layer] = None
                pending += reversed(layer._parts(Layer))
        return list(found)

    @property
    def weights(self) -> list[Variable]:
        return list(dict.fromkeys(weight for layer in self._flatten_layers() for weight in layer._own_variables()))

    @property
    def variables(self) -> list[Variable]:
        """The weights, then the states of the random generators."""
        return self.weights + [seed.state for layer in self._flatten_layers() for seed in layer._parts(SeedGenerator)]

    @property
    def trainable_weights(self) -> list[Variable]:
        return [weight for weight in self.weights if weight.trainable] if self.trainable else []

    trainable_variables = trainable_weights

    @property
    def non_trainable_weights(self) -> list[Variable]:
        return [weight for weight in self.weights if not (weight.trainable and self.trainable)]

    @property
    def non_trainable_variables(self) -> list[Variable]:
        return [variable for variable in self.variables if not (variable.trainable and self.trainable)]

    @property
    def losses(self) -> list[Tensor]:
        """The terms added during the last call, then the penalties on trainable weights."""
        added = [loss for layer in self._flatten_layers() for loss in scope.losses.get(layer, ())]
        return added + [weight.regularizer(weight._exact()) for weight in self.trainable_weights if weight.regularizer]

    def get_weights(self) -> list[Array]:
        return [weight.numpy() for weight in self.weights]

    def set_weights(self, weights: Sequence[TensorLike]) -> None:
        """Assigns all the weights or, if one does not fit, none."""
        assign_all(self, self.weights, weights)

    def count_params(self) -> int:
        if not self.built:
            raise ValueError(f"{self} has no weights to count yet.\nCall it on some data, or call `build`.")
        return sum(math.prod(weight.shape) for weight in self.weights)

    @property
    def input(self) -> Any:
        """The symbolic input of the layer's first use in a functional model."""
        return self._first_call().args[0]

    @property
    def output(self) -> Any:
        return self._first_call().outputs

    def _first_call(self) -> Call:
        if not self._calls:
            raise AttributeError(f"{self} has no input or output: it has not been called on an `Input`.")
        return self._calls[0]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} name={vars(self).get('name')}, built={self.built}>"
