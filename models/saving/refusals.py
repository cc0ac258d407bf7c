"""What no config may hold, whichever format it came in."""

from typing import Any

from lamella.core.holder import items_of

MOST_DEPTH = 128
"""Of lists and dicts in a config. A model inside another takes three."""
MOST_CALLS = 200_000
"""Of layers in one pass. Models that each call the next twice would ask for more than could ever be made."""
_NO_CODE = "lamella runs no code from a file.\nBuild the model in Python, and call `load_weights` with this file."


def check_entry(entry: Any) -> None:
    match entry:
        case {"class_name": "__lambda__"} | {"function_type": "lambda"} | {"output_shape_type": "lambda"}:
            raise ValueError(f"The config holds the code of a lambda, and {_NO_CODE}")
        case {"class_name": "TorchModuleWrapper" | "TFSMLayer" as name}:
            raise ValueError(f"The config has a {name}, which holds or names a program, and {_NO_CODE}")
        case {"class_name": str(name), "config": {"vocabulary": str()}}:
            if str(entry.get("module", "keras")).startswith(("keras", "tf_keras")):
                raise ValueError(f"The config of a {name} names a file of words, but may not lead to another file.")


def check_config(config: Any) -> None:
    """Looks at all of it, before anything is made."""
    calls_by_id: dict[str, int] = {}

    def calls(x: Any, depth: int) -> int:
        if not isinstance(x, dict | list):
            return 0
        if depth > MOST_DEPTH:
            raise ValueError(f"The config is nested over {MOST_DEPTH} deep, which is more than any model needs.")
        check_entry(x)
        count = sum(calls(item, depth + 1) for item in items_of(x))
        if isinstance(x, dict):
            if "shared_object_id" in x:
                count = calls_by_id.setdefault(str(x["shared_object_id"]), count)
            if isinstance(nodes := x.get("inbound_nodes"), list):
                count = max(count, 1) * max(len(nodes), 1)
            elif "name" in x and isinstance(x.get("layers"), list):
                count = max(count, len(x["layers"]))
        if count > MOST_CALLS:
            raise ValueError(f"The config asks for over {MOST_CALLS} calls of layers, more than any model needs.")
        return count

    calls(config, 0)
