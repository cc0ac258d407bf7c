"""The calls that lead from a functional model's inputs to its outputs, and their replay on real tensors."""

from collections import Counter
from functools import partial
from typing import Any

from lamella.core import ops, tree
from lamella.core.convert import as_tensor, with_mask
from lamella.core.dims import same, static
from lamella.core.dtypes import is_float, is_inexact
from lamella.core.errors import OutOfRangeError, ShapeError
from lamella.core.graph.symbolic import Call, KerasTensor
from lamella.core.naming import numbered
from lamella.core.primitives import check
from lamella.layers.calling import with_masks
from lamella.layers.inputs import InputLayer
from lamella.layers.layer import Layer


class Wiring:
    def __init__(self, who: str, inputs: Any, outputs: Any) -> None:
        self.who, self.inputs, self.outputs = who, inputs, outputs
        self.flat_inputs, self.flat_outputs = tree.flatten(inputs), tree.flatten(outputs)
        for name, tensors in ("inputs", self.flat_inputs), ("outputs", self.flat_outputs):
            if not tensors or not all(isinstance(x, KerasTensor) and x.origin for x in tensors):
                raise ValueError(f"{who} got {name}={tensors}, but expected symbolic tensors that come from `Input`.")
        if len(set(self.flat_inputs)) < len(self.flat_inputs):
            raise ValueError(f"{who} got the same input twice, but expected each once.")
        if isinstance(outputs, list | tuple) and len(outputs) == 1:
            self.outputs = outputs[0]
        self.calls = tree.topological(self._origins(self.flat_outputs), lambda call: self._origins(call.inputs))
        for call in self.calls:
            if isinstance(call.function, InputLayer):
                raise ValueError(f"{who} needs the input {call.function.name!r} for its outputs.\nAdd it to `inputs`.")
        self.layers, self.calls = self._in_keras_order()
        for name, count in Counter(layer.name for layer in self.layers).items():
            if count > 1:
                raise ValueError(f"{who} has {count} layers named {name!r}, but expected each name once.\nRename them.")

    def __getstate__(self) -> dict[str, Any]:
        return {"calls": self.calls} | vars(self)

    def is_all_of(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether a constructor that got these arguments has only passed them on."""
        given = tree.flatten((args, [x for name, x in kwargs.items() if name not in ("name", "trainable")]))
        return set(map(id, given)) == set(map(id, self.flat_inputs + self.flat_outputs))

    def _origins(self, tensors: list[KerasTensor]) -> list[Call]:
        given = set(self.flat_inputs)
        return [x.origin for x in tensors if x.origin and x not in given]

    def _in_keras_order(self) -> tuple[list[Layer], list[Call]]:
        """Layers and calls, deepest first. Weight files depend on the one order, and erased masks on the other."""
        starts = [x.origin for x in self.flat_inputs if isinstance(x.origin.function, InputLayer)]
        calls = {*starts, *self.calls}

        def operation(call: Call) -> Any:
            return call.function if isinstance(call.function, Layer) else call

        def parents(tensors: list[KerasTensor]) -> list[Call]:
            return [x.origin for x in tensors if x.origin in calls and x.origin]

        visited: dict[Call, None] = {}
        pending = parents(self.flat_outputs)[::-1]
        while pending:
            if (call := pending.pop()) not in visited:
                visited[call] = None
                pending += parents(call.inputs)[::-1]
        depth_of_call: Counter[Call] = Counter()
        depths: Counter[Any] = Counter()
        for call in reversed(starts + self.calls):
            depths[operation(call)] = depth_of_call[call] = depth = max(depths[operation(call)], depth_of_call[call])
            for parent in parents(call.inputs):
                depth_of_call[parent] = max(depth_of_call[parent], depth + 1)
        operations = dict.fromkeys(map(operation, [*(call for call in starts if call not in visited), *visited]))
        layers = [x for x in sorted(operations, key=lambda x: -depths[x]) if isinstance(x, Layer)]
        by_depth = sorted(depth_of_call, key=lambda call: -depth_of_call[call])
        steps = [call for call in by_depth if not isinstance(call.function, InputLayer)]
        return layers, steps

    @property
    def output_names(self) -> list[str]:
        used: Counter[str] = Counter()
        functions = [x.origin.function for x in self.flat_outputs]
        return [numbered(x.name if isinstance(x, Layer) else x.__name__, used) for x in functions]

    def run(self, inputs: Any, mask: Any = None) -> Any:
        return self.replay(self.checked(inputs, mask), self.calls)

    def replay(self, inputs: list[Any], calls: list[Call]) -> Any:
        """The outputs, from a value for each flat input. `calls` are this wiring's own, or stand for them."""
        values = dict(zip(self.flat_inputs, inputs, strict=True))
        for call in calls:
            results = tree.flatten(call.run(values.__getitem__))
            for output, result in zip(tree.flatten(call.outputs), results, strict=True):
                if isinstance(output, KerasTensor):
                    values.setdefault(output, result)  # one that is also an input keeps the value given
        return tree.map_structure(values.__getitem__, self.outputs)

    def checked(self, inputs: Any, mask: Any = None) -> list[Any]:
        """The inputs in order, each in its declared type and known to have its declared shape."""
        inputs = with_masks(inputs, mask)
        by_name = self.inputs if isinstance(self.inputs, dict) else {x.name: x for x in self.flat_inputs}
        if isinstance(inputs, dict):
            if missing := by_name.keys() - inputs.keys():
                raise ValueError(
                    f"{self.who} got the inputs {list(inputs)}, but expected {sorted(missing)} among them."
                )
            chosen = {name: inputs[name] for name in by_name}
            given = tree.flatten(chosen if isinstance(self.inputs, dict) else list(chosen.values()))
        elif isinstance(self.inputs, dict) and len(self.inputs) > 1:
            raise ValueError(f"{self.who} got inputs without names, but expected a dict with the keys {list(by_name)}.")
        else:
            given = tree.flatten(inputs)
        if len(given) != len(self.flat_inputs):
            raise ShapeError(
                f"{self.who} got {len(given)} inputs, but expected {len(self.flat_inputs)}: {list(by_name)}.\n"
                "Pass one array for each; `np.stack` makes one array from a list of rows."
            )
        return [self._fitted(as_tensor(x), declared) for x, declared in zip(given, self.flat_inputs, strict=True)]

    def _fitted(self, x: Any, declared: KerasTensor) -> Any:
        shape, mask = static(x.shape), x._keras_mask
        if x.ndim == declared.ndim - 1 and declared.shape[-1] == 1:
            x = x[..., None]
        elif x.ndim == declared.ndim + 1 and x.shape[-1] == 1:
            x = x[..., 0]
        pairs = zip(x.shape[1:], declared.shape[1:], strict=True)
        if x.ndim != declared.ndim or not all(size is None or same(given, size) for given, size in pairs):
            raise ShapeError(
                f"{self.who} got shape {shape} for its input {declared.name!r}, but expected {declared.shape}.\n"
                "Reshape the data, with one sample on each row, or change the `Input`."
            )
        if is_float(x.dtype) and not is_inexact(declared.dtype):
            check(x == ops.floor(x), x, partial(self._not_whole, declared))
        return with_mask(as_tensor(x, declared.dtype), mask)

    def _not_whole(self, declared: KerasTensor, value: float) -> Exception:
        return OutOfRangeError(
            f"{self.who} got {value} for its {declared.dtype} input {declared.name!r}, but expected whole numbers.\n"
            "Round the data, or begin the model with a float `Input`."
        )
