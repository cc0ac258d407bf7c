"""Tracing a model for the inputs that its ONNX file will take."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from lamella.core import random, tree
from lamella.core.compiler.function import _reason
from lamella.core.compiler.program import Program, impurity
from lamella.core.device import to_host
from lamella.core.dims import Dim, symbol
from lamella.core.dtypes import COMPLEX, floatx, standardize_dtype
from lamella.core.errors import NeedsSize, NeedsValue, ShapeError, Untraceable, require
from lamella.core.extras import optional
from lamella.core.graph.graph import Graph
from lamella.core.graph.splitting import has_complex, split
from lamella.core.graph.symbolic import KerasTensor
from lamella.core.graph.trace import Trace
from lamella.core.ledger import Ledger
from lamella.core.naming import numbered
from lamella.core.ranks import on_first
from lamella.core.sparse import densified
from lamella.core.state import using
from lamella.core.tensor import Spec, Tensor
from lamella.layers.calling import symbolic_inputs
from lamella.layers.input_spec import InputSpec
from lamella.models.exporting.file import serialized
from lamella.models.exporting.rules import RULES
from lamella.models.exporting.translation import Translation
from lamella.models.exporting.values import Value, cast, constant, node
from lamella.models.model import Model
from lamella.models.outputs import Outputs
from lamella.models.profiling import charging
from lamella.models.saving.durable import replacing

OPSET = 18


@on_first("saving as ONNX")
def export(model: Model, filepath: str | os.PathLike[str], signature: Any, opset: int | None) -> None:
    newest, opset = optional("onnx.defs", "onnx").onnx_opset_version(), OPSET if opset is None else opset
    require(opset in range(OPSET, newest + 1), "export", "opset_version", opset, f"one from {OPSET} to {newest}")
    if not model.built:
        raise ValueError(f"{model} has no weights to export yet.\nCall it on some data, or call `build`.")
    arguments, used, ledger = _arguments(model, signature), Counter[str](), Ledger(model)
    specs = _specs(model, arguments, used, guessed=signature is None)
    program, specs = _traced(model, arguments, specs, ledger)
    graph, to = program.job.graph, Translation(RULES, ledger, program.job.assumptions)
    ends = graph.inputs[: len(specs)] + program.job.results
    found = {x.dtype for x in ends} & COMPLEX.keys()
    require(not found, "export", "dtypes", found, "real inputs and outputs: use `ops.view_as_real`")
    graph = Graph(graph.inputs, program.job.results, graph.checks)
    if has_complex(graph):
        with using(trace=Trace()):
            graph = split(graph)

    inputs = {name: Value("input", dtype, shape=shape) for name, (shape, dtype) in specs.items()}
    for name, x in inputs.items():
        for axis, size in enumerate(x.shape):
            given = node("Shape", x, dtype="int64", start=axis, end=axis + 1)
            if isinstance(size, Dim) and str(size) in to.sizes:  # runtimes do not compare sizes that share a name
                to.check(node("Equal", given, to.size(size)), f"Axis {axis} of {name!r} must have the size {size}")
            elif isinstance(size, Dim):
                to.define(str(size), given)
    results = to.graph(graph, [*inputs.values(), *_state(model, program, graph, ledger)])
    names, results = Outputs.of(program.structure.unflatten(results), model.output_names)
    outputs = {_unique(name, used): to.if_passed(y) for name, y in zip(names, results, strict=True)}
    content = serialized(model.name, inputs, outputs, opset)
    with replacing(Path(filepath).expanduser()) as file:
        file.write(content)


def _unique(name: str, used: Counter[str]) -> str:
    name = name or "unnamed"  # to ONNX, an empty name means that a value is left out
    return found if (found := numbered(name, used)) == name else _unique(found, used)


def _arguments(model: Model, signature: Any) -> Sequence[Any]:
    """The arguments of the model's call, with something that has a shape and a dtype for each tensor."""
    if signature is not None:
        listed = isinstance(signature, list | tuple) and (len(signature) == 1 or not model._wiring)
        return list(signature) if listed else [signature]
    if model._wiring:
        return [model.input]
    first = model.get_build_config() or {}
    expected = f"a list with an `InputSpec` for each argument, since {model} does not declare its inputs"
    require("input_shape" in first, "export", "input_signature", signature, expected)
    inputs = symbolic_inputs(first["input_shape"], model.dtype)
    dtypes = iter(first.get("dtypes", ()))
    return [tree.map_structure(lambda x: InputSpec(next(dtypes, x.dtype), (None, *x.shape[1:])[: x.ndim]), inputs)]


def _specs(model: Model, arguments: Sequence[Any], used: Counter[str], guessed: bool) -> dict[str, Spec]:
    """Each input by name, with a symbol for each size that is None. An example's first axis is one too."""
    leaves, declared = tree.with_paths(arguments[0] if len(arguments) == 1 else arguments), model._declared_inputs()
    by_name = {x.name: x for x in declared if not isinstance(model.input, dict)}
    precise = any(x.dtype == "float64" for x in [*declared, *model._flatten_layers()])
    specs = {}
    for i, (path, x) in enumerate(leaves.items()):
        shape: Any = getattr(x, "shape", None)
        valid = shape is not None and all(n is None or n >= 0 for n in shape)
        require(valid, "export", "input_signature", x, "a tensor, or an `InputSpec` with a shape of sizes and Nones")
        shape = (None, *shape[1:])[: len(shape)] if isinstance(x, Tensor | np.ndarray) else shape
        keyed = any(isinstance(key, str) for key in path)
        meant = by_name.get(path[0]) if keyed and by_name else declared[i] if len(declared) == len(leaves) else None
        own = None if keyed and isinstance(x, KerasTensor) else getattr(x, "name", None)
        require(by_name.get(own, meant) is meant, "export", f"input {i}", own, f"the model's order, {[*by_name]}")
        default = "_".join(map(str, path if keyed else ("input", *path))) if keyed or meant is None else meant.name
        name = _unique(own or default, used)
        sizes = (symbol(f"{name}_axis_{axis}" if axis else "batch") if n is None else n for axis, n in enumerate(shape))
        dtype = getattr(x.dtype, "name", x.dtype) or getattr(meant, "dtype", None)
        casual = dtype == "float64" and not precise and (guessed or isinstance(x, np.ndarray))  # as in `predict`
        specs[name] = Spec(tuple(sizes), standardize_dtype(floatx() if casual or not dtype else dtype))
    return specs


def _traced(
    model: Model, arguments: Sequence[Any], specs: dict[str, Spec], ledger: Ledger
) -> tuple[Program, dict[str, Spec]]:
    """Sizes that the model needs to be equal get one symbol."""

    def call(tensors: list[Tensor]) -> Any:
        return tree.map_structure(densified, model(*tree.pack_sequence_as(arguments, tensors), training=False))

    def trace() -> Program:
        return Program(call, [*specs.values()], 0)

    with ExitStack() as stack:
        for layer in model._flatten_layers():
            stack.enter_context(charging(ledger, layer, "call", layer))
        while True:
            try:
                if reason := impurity(program := trace(), trace):
                    raise Untraceable(reason)
                return program, specs
            except NeedsValue as error:
                raise ValueError(f"{ledger.owners[-1]} cannot be exported: {_reason(error)}.") from error
            except NeedsSize as error:
                tied = [n for x in specs.values() for n in x.shape if isinstance(n, Dim) and str(n) in error.symbols]
                if len(set(tied)) != 2:
                    raise ShapeError(
                        f"{ledger.owners[-1]} needs a number for {' and '.join(sorted(error.symbols))}, but the file "
                        "would take any.\nFix that size, as in `input_signature=[InputSpec(shape=(1, 28, 28))]`."
                    ) from error
                specs = {
                    name: Spec(tuple(tied[0] if n in tied else n for n in shape), dtype)
                    for name, (shape, dtype) in specs.items()
                }


def _state(model: Model, program: Program, graph: Graph, ledger: Ledger) -> list[Value]:
    """The value of each variable. A generator's is drawn by the runtime, anew for each run."""
    seeds = {random._global.state, *model.variables} - set(model.weights)
    read = {*graph.outputs, *(x for y in graph.operations for x in y.inputs)}
    job, values = program.job, []
    updates = dict(zip(job.updated, job.graph.outputs[len(job.results) :], strict=True))
    for position, (variable, assigned) in enumerate(program.variables, job.arguments):
        if assigned and variable in seeds:
            words = node("RandomUniform", dtype="float32", shape=variable.shape, high=2.0**24)
            values.append(cast(words, variable.dtype).shaped(variable.shape))
        elif assigned and graph.inputs[position] in read:
            owner = ledger.owner(updates[position].born)
            raise ValueError(
                f"{owner} changes {variable.path!r} at each call, but an ONNX file keeps no state.\n"
                "Make the state an input and an output, as with `initial_state` and `return_state`."
            )
        else:
            values.append(constant(to_host(variable.storage())))
    return values
