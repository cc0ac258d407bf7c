"""What a layer gives to a file, and takes from one."""

from collections.abc import Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any

from lamella.core import tree
from lamella.core.device import to_host
from lamella.core.dtypes import standardize_dtype, working
from lamella.core.graph.symbolic import Call, infer
from lamella.core.holder import Holder, assign_all
from lamella.layers.calling import shapes_of, symbolic_inputs


class Storing(Holder):
    """Its one record of how it was built has `input_shape` if that says it all, and else `build`'s `arguments`."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "built" and value and "_first_rules" not in vars(self):  # a file must hold any set later
            vars(self)["_first_rules"] = {x: (x.regularizer, x.constraint) for x in vars(self)["_created"]}
        super().__setattr__(name, value)

    def _note_call(self, inputs: Any, named: Mapping[str, Any]) -> None:
        if "_build_record" not in vars(self):
            dtypes = [working(getattr(x, "dtype", "")) for x in tree.flatten(inputs)]
            enough = all(dtypes) and named.keys() - {"training", "mask"} == set(list(named)[:1])
            vars(self)["_build_record"] = {"input_shape": shapes_of(inputs), "dtypes": dtypes} if enough else {}

    def _note_build(self, *given: Any) -> None:
        args, kwargs = tree.map_structure(lambda n: n if isinstance(n, Integral | str) else None, given)  # no symbols
        record = vars(self).setdefault("_build_record", {"input_shape": args[0]} if len(args) == 1 else {})
        if kwargs or "input_shape" not in record or args != (record["input_shape"],):
            record["arguments"] = args, kwargs

    def get_build_config(self) -> dict[str, Any] | None:
        """What `build_from_config` needs: the shape of the first input, if that was the only argument."""
        return {key: x for key, x in vars(self).get("_build_record", {}).items() if key != "arguments"} or None

    def build_from_config(self: Any, config: Mapping[str, Any]) -> None:
        if "input_shape" not in config:
            return
        inputs = symbolic_inputs(config["input_shape"], self.dtype)
        for x, dtype in zip(tree.flatten(inputs), config.get("dtypes", ()), strict=False):
            x.dtype = standardize_dtype(dtype)
        with suppress(NotImplementedError):  # it is built by then, and needs no `call`
            infer(Call(self, (inputs,), {}))

    def save_own_variables(self, store: Any) -> None:
        """Puts arrays in a dict-like part of the file. Sublayers save their own."""
        for index, variable in enumerate(self._own_variables()):
            store[str(index)] = to_host(variable.storage()).astype(working(variable.dtype), copy=False)

    def load_own_variables(self, store: Mapping[str, Any]) -> None:
        variables = self._own_variables()
        assign_all(self, variables, [store[str(index)] for index in range(len(variables))])
