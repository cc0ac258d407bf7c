"""Values as the messages of an ONNX file."""

from collections.abc import Mapping
from itertools import count
from typing import Any

import numpy as np

from lamella.core.dims import Dim, symbols
from lamella.core.errors import OverBudgetError
from lamella.core.extras import optional
from lamella.models.exporting.values import Body, Value

MOST_BYTES = 2**31 - 2**24
"""Of constants. A protocol buffer ends at 2 GiB, and the nodes need room too."""


def serialized(name: str, inputs: Mapping[str, Value], outputs: Mapping[str, Value], opset: int) -> bytes:
    onnx, top = optional("onnx", "onnx"), Body([*inputs.values()], [*outputs.values()], 0)
    helper, numbers = onnx.helper, count()
    if (size := sum(x.data.nbytes for x in top.inside if x.kind == "constant")) > MOST_BYTES:
        raise OverBudgetError(
            f"export got {size / 2**30:.2f} GiB of weights in {name!r}, but expected under 2 GiB, which is all that "
            "an ONNX file holds.\nExport the model in parts."
        )
    names = dict(zip([*top.inputs, *top.outputs], [*inputs, *outputs], strict=True))
    prefix = "/" * (1 + max(own.count("/") for own in names.values()))  # so that none of those is met again
    known: dict[Any, str] = {}
    constants = []

    def declared(x: Value, outermost: bool) -> Any:
        sizes = [(str(n) if outermost and str(n) in symbols(n) else None) if isinstance(n, Dim) else n for n in x.shape]
        return helper.make_tensor_value_info(names[x], encoded(np.dtype(x.dtype)), sizes)

    def encoded(value: Any) -> Any:
        if isinstance(value, np.dtype):
            return helper.np_dtype_to_tensor_dtype(value)
        return graph(value) if isinstance(value, Body) else value

    def graph(body: Body) -> Any:
        nodes = []
        for x in [*body.inputs, *body.inside]:
            own = names.setdefault(x, f"{prefix}{next(numbers)}")
            if x.kind == "item":
                names[x] = f"{names[x.inputs[0]]}:{x.data}"
            elif x.kind == "constant":
                names[x] = known.setdefault((x.dtype, x.shape, x.data.tobytes() if x.data.size <= 16 else x), own)
                constants.extend([onnx.numpy_helper.from_array(x.data, own)] if names[x] == own else [])
            elif x.kind != "input":
                results = [f"{own}:{i}" for i in range(x.data)] if x.data else [own]
                attributes = {key: encoded(value) for key, value in x.attributes.items()}
                label = f"{x.label} {own}" if x.label else own
                nodes.append(helper.make_node(x.kind, [names[y] for y in x.inputs], results, label, **attributes))
        ends = ([declared(x, body is top) for x in side] for side in (body.inputs, body.outputs))
        return helper.make_graph(nodes, name, *ends, constants if body is top else None)

    opsets = [helper.make_opsetid("", opset)]
    model = helper.make_model_gen_version(graph(top), opset_imports=opsets, producer_name="lamella")
    return bytes(model.SerializeToString())
