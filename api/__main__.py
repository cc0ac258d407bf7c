"""`python -m lamella script.py [args]` runs a script with `keras` and `tensorflow.keras` resolving to lamella."""

import os
import re
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import lamella


class Aliases:
    """Finds and loads Keras's modules as lamella's own, so that each is one object under all its names."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if match := re.fullmatch(r"(?:tensorflow\.)?keras(\..+)?", name):
            return ModuleSpec(name, self, loader_state=import_module("lamella" + (match[1] or "")))  # type: ignore[arg-type]
        if name != "tensorflow":
            return None
        real = PathFinder.find_spec(name)
        spec = real if real and real.loader else ModuleSpec(name, None, is_package=True)
        spec.loader, spec.loader_state = self, spec.loader  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        state = module.__spec__.loader_state
        if isinstance(state, ModuleType):
            sys.modules[module.__name__] = state
            return
        if state:
            module.__loader__ = module.__spec__.loader = state
            state.exec_module(module)
        else:
            module.__getattr__ = _needs_tensorflow
        sys.modules["tensorflow"].keras = lamella  # type: ignore[attr-defined]


def _needs_tensorflow(name: str) -> None:
    raise AttributeError(f"tensorflow.{name} needs TensorFlow, which is not installed. lamella is only its keras.")


def main() -> None:
    arguments = sys.argv[1:]
    if not arguments or not os.path.isfile(arguments[0]):
        asked = arguments[:1] in (["-h"], ["--help"])
        problem = f"There is no file {arguments[0]!r}.\n" if arguments and not asked else ""
        print(f"{problem}{__doc__}", file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    script = Path(arguments[0]).absolute()
    sys.argv = arguments
    if not sys.flags.safe_path:
        sys.path[0] = str(script.resolve().parent)
    sys.meta_path.insert(0, Aliases())
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = str(script)
    exec(compile(script.read_bytes(), script, "exec"), vars(module))


if __name__ == "__main__":
    main()
