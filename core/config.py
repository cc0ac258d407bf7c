"""Objects whose annotated fields are their constructor, and whose config follows from it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from inspect import Parameter
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

from lamella.core.errors import ArgumentError, unknown
from lamella.core.state import Edits

T = TypeVar("T")
_MISSING = Parameter.empty


@dataclass_transform(eq_default=False)
class Configurable:
    """A subclass declares fields as a dataclass does, or writes its own `__init__`.

    Either way the arguments are remembered for `get_config`. Setting an attribute makes compiled
    code that may have read it stale.
    """

    _parameters: ClassVar[dict[str, Parameter]] = {}
    _follows: ClassVar[tuple[tuple[str, str], ...]] = ()
    """For a new field that does not come last among the arguments: its name, and the one that it follows."""

    def __init_subclass__(cls) -> None:
        declared = inspect.get_annotations(cls)
        for name, value in list(vars(cls).items()):
            if name in cls._parameters and name not in declared and not inspect.isdatadescriptor(value):
                cls._parameters = cls._parameters | {name: cls._parameters[name].replace(default=value)}
        if "__init__" in vars(cls):  # it takes its own positional arguments
            cls._parameters = {name: p.replace(kind=p.KEYWORD_ONLY) for name, p in cls._parameters.items()}
            return
        own: dict[str, Parameter] = {}
        kind: Any = Parameter.POSITIONAL_OR_KEYWORD
        for name, annotation in declared.items():
            if annotation in (KW_ONLY, "KW_ONLY"):
                kind = Parameter.KEYWORD_ONLY
            elif not name.startswith("_") and "ClassVar" not in str(annotation):
                own[name] = Parameter(name, kind, default=vars(cls).get(name, _MISSING))
        if own:
            inherited = cls._parameters
            cls._parameters = {name: p for name, p in inherited.items() if name not in own} | own
            for name, previous in vars(cls).get("_follows", ()):
                order = [key for key in cls._parameters if key != name]
                order.insert(order.index(previous) + 1, name)
                cls._parameters = {key: cls._parameters[key] for key in order}
            cls.__init__ = _constructor(cls, own, inherited)  # type: ignore[method-assign]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        given = [*map(_kept, args)], {name: _kept(value) for name, value in kwargs.items()}
        vars(self).update(_arguments=given, _made_at=Edits.traces)
        return self

    def __init__(self, **unexpected: Any) -> None:
        for name in unexpected:
            raise ArgumentError(f"{type(self).__name__}: {unknown('argument', name, self._parameters)}")
        self.__post_init__()

    def __post_init__(self) -> None:
        """Runs once the fields are set."""

    def __setattr__(self, name: str, value: Any) -> None:
        if vars(self).get(name, _MISSING) is not value:
            Edits.note(vars(self)["_made_at"])
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _made_at=Edits.traces)

    def get_config(self) -> dict[str, Any]:
        """The arguments that make an object like this one. Fields have their present values."""
        fields = {name: getattr(self, name) for name in self._parameters}
        constructor: Any = type(self).__init__
        if not hasattr(constructor, "from_fields"):
            signature, (args, kwargs) = inspect.signature(constructor), vars(self)["_arguments"]
            bound = signature.bind(self, *args, **kwargs)
            bound.apply_defaults()
            given: dict[str, Any] = {}
            for name, value in list(bound.arguments.items())[1:]:
                match signature.parameters[name].kind:
                    case Parameter.VAR_KEYWORD:
                        given |= value | {key: fields[key] for key in self._always_configured if key in fields}
                    case Parameter.VAR_POSITIONAL if value and type(self).get_config.__module__.startswith("lamella."):
                        raise NotImplementedError(f"{type(self).__name__} takes *{name}, so it must define get_config.")
                    case Parameter.POSITIONAL_OR_KEYWORD | Parameter.KEYWORD_ONLY:
                        given[name] = fields.get(name, value) if name in self._always_configured else value
            fields = given
        return {name: serialize(value) for name, value in fields.items()}

    _always_configured: ClassVar[tuple[str, ...]] = ("name", "trainable", "dtype")

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return cls._construct(config)

    @classmethod
    def _construct(cls, config: Mapping[str, Any]) -> Self:
        return cls(**{name: deserialize(value) for name, value in config.items()})

    def __str__(self) -> str:
        name = vars(self).get("name")
        return f"{type(self).__name__} {name!r}" if name else type(self).__name__

    def __repr__(self) -> str:
        args, kwargs = vars(self)["_arguments"]
        return f"{type(self).__name__}({', '.join([*map(repr, args), *(f'{k}={v!r}' for k, v in kwargs.items())])})"


def _kept(argument: Any) -> Any:
    """A constructor may change a container that it is given."""
    return argument.copy() if type(argument) in (list, dict) else argument


def _constructor(
    cls: type[Any], own: Mapping[str, Parameter], inherited: Mapping[str, Parameter]
) -> Callable[..., None]:
    """Sets the class's own fields, and passes the others up."""
    positional = [name for name, p in cls._parameters.items() if p.kind is not p.KEYWORD_ONLY]

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if len(args) > len(positional) or any(name in kwargs for name in positional[: len(args)]):
            raise ArgumentError(
                f"{type(self).__name__} got {len(args)} arguments by position, but expected each of "
                f"({', '.join(positional)}) at most once.\nPass the others by name."
            )
        kwargs |= dict(zip(positional, args, strict=False))
        for name in own:
            if kwargs.setdefault(name, self._parameters[name].default) is _MISSING:
                wrong = [key for key in kwargs if key not in self._parameters]
                hint = f" {unknown('argument', wrong[0], self._parameters)}" if wrong else ""
                raise ArgumentError(f"{type(self).__name__} needs the argument {name!r}.{hint}")
            if name not in inherited:
                setattr(self, name, kwargs.pop(name))
        super(cls, self).__init__(**kwargs)

    __init__.from_fields = True  # type: ignore[attr-defined]
    return __init__


BUILT_IN: dict[str, Any] = {}


def serialize(value: Any) -> Any:
    """Plain data for lamella's own objects. Users' objects and other values stay as they are."""
    name = getattr(value, "__name__", type(value).__name__)
    if isinstance(value, Configurable) and BUILT_IN.get(name) is type(value):
        return {"class_name": name, "config": value.get_config()}
    return name if inspect.isfunction(value) and BUILT_IN.get(name) is value else value


def deserialize(value: Any) -> Any:
    """The object that `serialize` described. Only lamella's own classes are ever made."""
    if not (isinstance(value, dict) and {"class_name", "config"} <= value.keys()):
        return value
    classes = {name: item for name, item in BUILT_IN.items() if isinstance(item, type)}
    if value["class_name"] not in classes:
        raise ValueError(unknown("class", value["class_name"], classes))
    return classes[value["class_name"]].from_config(value["config"])  # type: ignore[attr-defined]


def made_from(kind: Any, config: Mapping[str, Any]) -> Any:
    """Like `from_config`, for a config whose parts are new already, and may be shared with others."""
    return (kind._construct if kind.from_config.__module__.startswith("lamella.") else kind.from_config)(config)


def _loose(name: str) -> str:
    return name.replace("_", "").lower()


class Registry:
    """The objects of one kind, such as initializers, that can be asked for by name."""

    by_kind: ClassVar[dict[str, Registry]] = {}

    def __init__(self, kind: str) -> None:
        self.kind, Registry.by_kind[kind] = kind, self
        self.known: dict[str, Any] = {}

    def add(self, item: T, *aliases: str) -> T:
        """Registers a class or a function. Case and underscores matter only to tell two names apart."""
        name: str = item.__name__  # type: ignore[attr-defined]
        for key in name, *aliases:
            self.known[key] = item
        BUILT_IN.setdefault(name, item)
        return item

    def get(self, identifier: Any) -> Any:
        """The object for a name, a config, a class, or the object itself. None stays None."""
        found = self.find(identifier)
        return found() if isinstance(found, type) else found

    def find(self, identifier: Any) -> Any:
        """Like `get`, but a class is not yet made into an object."""
        found = deserialize(identifier)
        if isinstance(found, str):
            loosely = {_loose(name): item for name, item in reversed(self.known.items())}
            if (found := self.known.get(found, loosely.get(_loose(found)))) is None:
                raise ValueError(unknown(self.kind, identifier, self.known))
        if found is not None and not callable(found) and not isinstance(found, Configurable):
            raise ArgumentError(f"Got {identifier!r} as the {self.kind}, but expected a name, a config or an object.")
        return found
